"""Files with no header: a row of fields on each line, often a count first, and prose around."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from difffabric.errors import InputError, at, warn
from difffabric.files import PathLike, read_text
from difffabric.unmodelled import not_modelled

# What a spreadsheet shows for a failed formula, such as #N/A or #REF!. It is a cell, no comment.
SHEET_ERROR = r"#(?:N/[ABD]\b|NV\b|[A-ZÀ-Ý¡¿][A-ZÀ-Ý/0]*[!?])"
_COMMENT = re.compile(rf"(?:^|\s)(?:(?!{SHEET_ERROR})#|//).*")
_NOTE = re.compile(r"(?<![^\s\d;,])\{[^{}]*\}?")  # as in HPCC's config_doc.txt
_SPARE_ROWS = 100


class Row(NamedTuple):
    line: int
    fields: list[str]


def read_rows(path: PathLike) -> Iterator[Row]:
    """Each line's fields, less blank lines, comments and {notes}. Lazy: a file may be long."""
    lines = enumerate(re.finditer("(?m)^.*", read_text(path)), start=1)
    return (Row(line, fields) for line, match in lines if (fields := split(match[0])))


def split(line: str) -> list[str]:
    """Fields parted by blanks or semicolons, or by commas on a line that uses neither."""
    if not re.search(r'[,;"#/{]', line):
        return line.split()
    line = _COMMENT.sub("", _NOTE.sub(" ", line)).strip()
    line = re.sub(r'^"([^"]*)"[,;]*$', r"\1", line)  # a sheet that holds each line in one cell
    by_comma = not re.search(r"[;\t]|\d +\d", line.replace(", ", ","))
    parting = r"\s;," if by_comma else r"\s;"
    fields = re.findall(rf'"([^"]*)"|([^{parting}]+)', line)
    return [field for quoted, bare in fields if (field := quoted.strip() or bare.strip(","))]


def is_data(row: Row) -> bool:
    first = row.fields[0]
    return first.isdecimal() or bool(re.fullmatch(r"'?[+-]?\d[\d.,]*(e\+?\d+)?", first, re.I))


def data_rows(path: PathLike) -> Iterator[Row]:
    """A file's rows from the first that starts with a number."""
    rows = read_rows(path)
    if header := next(filter(is_data, rows), None):
        return chain([header], rows)
    with at(path):
        raise InputError("the file holds no numbers")


def counted(path: PathLike, rows: Iterator[Row], count: int, what: str) -> Iterator[Row]:
    """The first `count` rows, which are all that ns-3 reads.

    HPCC's own files hold hundreds of spare rows, of which the count picks a few. Any other
    surplus is more likely a count that was not brought up to date.
    """
    found, prose = 0, None
    for row in rows:
        if found < count and re.match(SHEET_ERROR, row.fields[0]):
            with at(path, row.line):
                raise InputError(f"{row.fields[0]!r} is a spreadsheet's error, not a number")
        if not is_data(row):
            prose = row
            break
        if (found := found + 1) <= count:
            yield row
    counts = f"the header counts {count:,} {what}, but there are {found:,}"
    if found > 2 * count + _SPARE_ROWS:
        warn(f"{path}: {counts}; only the first {count:,} are read, as in ns-3")
    elif found > count:
        with at(path):
            cause = f"{counts}, so ns-3 would leave out the last {found - count:,}"
            not_modelled("surplus", cause, "correct the count")
    elif found < count:
        line = prose.line if prose and any(map(is_data, rows)) else None
        with at(path, line):
            where = " before this line, which is not one" if line else ""
            raise InputError(f"{counts}{where}; correct the count or the rows")
