"""What the files of the ns-3 family share: a count, that many rows, and any prose around them."""

import re
from collections.abc import Sequence
from itertools import dropwhile, takewhile

from difffabric import units
from difffabric.errors import InputError
from difffabric.files import PathLike, Row, at, number, read_rows, warn


def is_data(row: Row) -> bool:
    return re.fullmatch(r"'?[+-]?\d[\d.,]*(e\+?\d+)?", row.fields[0], re.I) is not None


def data_rows(path: PathLike) -> list[Row]:
    """A file's rows from the first that starts with a number."""
    rows = list(dropwhile(lambda row: not is_data(row), read_rows(path)))
    if not rows:
        with at(path):
            raise InputError("the file holds no numbers")
    return rows


def counted(path: PathLike, rows: Sequence[Row], count: int, what: str) -> list[Row]:
    """The first `count` rows. The count rules, as it does in ns-3."""
    found = list(takewhile(is_data, rows))
    if len(found) < count:
        cut_off = any(map(is_data, rows[len(found) :]))
        with at(path, rows[len(found)].line if cut_off else None):
            where = " before this line, which is not one" if cut_off else ""
            raise InputError(
                f"the header counts {count:,} {what}, but there are {len(found):,}{where}; "
                "correct the count or the rows"
            )
    if len(found) > count:
        warn(
            f"{path}: the header counts {count:,} {what}, but there are {len(found):,}; "
            f"only the first {count:,} are read, as in ns-3"
        )
    return found[:count]


def natural(text: str) -> int:
    value = number(text, whole=True)
    if value < 0:
        raise InputError(f"{text} must be 0 or more")
    return int(value)


def with_units(fields: Sequence[str]) -> list[str]:
    """The fields, with a unit that stands apart (`100 Gb/s`) joined to its number."""
    joined: list[str] = []
    for field in fields:
        if joined and field[0].isalpha() and joined[-1][-1].isdigit():
            joined[-1] += field
        else:
            joined.append(field)
    return joined


def rate_gbps(text: str) -> float:
    """ns-3 reads a bare number as bits a second; a small one is surely meant otherwise."""
    gbps = units.gbps(text, "bps")
    return gbps if gbps >= 1e-3 else units.gbps(text)


def delay_us(text: str) -> float:
    """ns-3 reads a bare number as seconds; a large one is surely meant otherwise."""
    time_us = units.time_us(text, "s")
    return time_us if time_us < 1e5 else units.time_us(text)


def refuse_loss(error_rate: str) -> None:
    if number(error_rate) != 0:
        raise InputError(f"an error rate of {error_rate}: loss is not modelled, so set it to 0")
