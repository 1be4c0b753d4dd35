"""What the files of the ns-3 family share: a count, that many rows, and any prose around them."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain

from difffabric import units
from difffabric.errors import InputError
from difffabric.files import PathLike, Row, at, each_row, number, warn


def is_data(row: Row) -> bool:
    first = row.fields[0]
    return first.isdecimal() or bool(re.fullmatch(r"'?[+-]?\d[\d.,]*(e\+?\d+)?", first, re.I))


def data_rows(path: PathLike) -> Iterator[Row]:
    """A file's rows from the first that starts with a number."""
    rows = each_row(path)
    if header := next(filter(is_data, rows), None):
        return chain([header], rows)
    with at(path):
        raise InputError("the file holds no numbers")


def counted(path: PathLike, rows: Iterator[Row], count: int, what: str) -> Iterator[Row]:
    """The first `count` rows. The count rules, as it does in ns-3."""
    found, prose = 0, None
    for row in rows:
        if not is_data(row):
            prose = row
            break
        if (found := found + 1) <= count:
            yield row
    counts = f"the header counts {count:,} {what}, but there are {found:,}"
    if found > count:
        warn(f"{path}: {counts}; only the first {count:,} are read, as in ns-3")
    elif found < count:
        line = prose.line if prose and any(map(is_data, rows)) else None
        with at(path, line):
            where = " before this line, which is not one" if line else ""
            raise InputError(f"{counts}{where}; correct the count or the rows")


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
