"""Tables of messages, and distributions of their sizes."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd

from difffabric.errors import InputError, at
from difffabric.fabric.topology import MAX_NODES, Fabric
from difffabric.files import PathLike
from difffabric.formats.text.csv_table import numbers, read_table
from difffabric.formats.text.rows import data_rows
from difffabric.scenario import MAX_TIME_US
from difffabric.traffic.arrivals import Sizes
from difffabric.traffic.compose import check_count
from difffabric.traffic.graph import OWN_QUEUE_PAIR, Traffic
from difffabric.units import number

T = TypeVar("T")

_REQUIRED = ("src", "dst", "bytes")
_LISTS = ("after", "path", "ack_path")
_OPTIONAL = ("id", "start_us", "gap_us", "queue_pair", *_LISTS)
_ALIASES = {
    "source": "src",
    "sender": "src",
    "destination": "dst",
    "dest": "dst",
    "receiver": "dst",
    "size_bytes": "bytes",
}
_MAX_PATH = 64  # switches


def read_messages(path: PathLike, fabric: Fabric | None = None) -> Traffic:
    """A row for each message. `after` names others by `id`, or by row from 0 if there is none."""
    table = read_table(path, _REQUIRED, _OPTIONAL, _ALIASES, _LISTS)
    with at(path):
        if table.empty:
            raise InputError("the table has a header, but no messages")
        check_count(len(table), "the table", "split it")
    ids = _ids(table)
    row_of = {name: row for row, name in enumerate(ids)}

    def waited(name: str) -> int:
        if (row := row_of.get(_plain(name))) is None:
            raise InputError(f"no message has the id {name!r}")
        return row

    with at(path):
        traffic = Traffic.of(
            _within(table, "src", MAX_NODES - 1, whole=True),
            _within(table, "dst", MAX_NODES - 1, whole=True),
            _within(table, "bytes", np.inf, whole=True),
            start_us=_within(table, "start_us", MAX_TIME_US, default=0),
            gap_us=_within(table, "gap_us", MAX_TIME_US, default=0),
            after=_lists(table, "after", waited),
            queue_pair=_within(table, "queue_pair", 2**15, default=OWN_QUEUE_PAIR, whole=True)
            if "queue_pair" in table
            else 0,
            path=_lists(table, "path", _switch, _MAX_PATH),
            ack_path=_lists(table, "ack_path", _switch, _MAX_PATH),
            ids=ids if "id" in table else None,
        )
        _ = traffic.generations  # raises for messages that wait in a circle
    return traffic


def _plain(name: str) -> str:
    """A spreadsheet or pandas may have saved the id 7 as `7.0`."""
    return name[:-2] if name.endswith(".0") and name[:-2].isdigit() else name


def _ids(table: pd.DataFrame) -> list[str]:
    if "id" not in table:
        return [str(row) for row in range(len(table))]
    ids = table["id"].map(_plain)
    if (bad := ids.duplicated() | (ids == "")).any():
        with at(table.attrs["path"], table.index[int(bad.argmax())]):
            raise InputError(f"the id {ids[bad].iloc[0]!r} is empty or taken; give each its own")
    return ids.tolist()


def _within(
    table: pd.DataFrame, column: str, most: float, default: int | None = None, whole: bool = False
) -> np.ndarray:
    values = numbers(table, column, default, whole)
    if (bad := ((values < 0) & (values != default)) | (values > most)).any():
        with at(table.attrs["path"], table.index[int(bad.argmax())]):
            span = f"from 0 to {most:,.0f}" if most < np.inf else "0 or more"
            raise InputError(f"{column} must be {span}, not {values[bad][0]:g}")
    return values


def _lists(
    table: pd.DataFrame, column: str, item: Callable[[str], T], most: float = np.inf
) -> Sequence[list[T]]:
    """A column whose cells list several things. Equal cells are read once."""
    if column not in table:
        return ()
    read: dict[str, list[T]] = {}
    for line, cell in table[column].drop_duplicates().items():
        with at(table.attrs["path"], line, column):
            read[cell] = [item(each) for each in re.findall(r"[^\s,;|]+", cell)]
            if len(read[cell]) > most:
                raise InputError(f"over the limit of {most} entries")
    return [read[cell] for cell in table[column].tolist()]


def _switch(text: str) -> int:
    if not 0 <= (node := number(text, whole=True)) < MAX_NODES:
        raise InputError(f"{text} is no node's id")
    return int(node)


def read_sizes(path: PathLike) -> Sizes:
    """Rows of `bytes cumulative_percent`."""
    points = []
    for row in data_rows(path):
        with at(path, row.line):
            if len(row.fields) != 2:
                raise InputError("a row is a size in bytes and its cumulative percentage")
            points.append([number(field.removesuffix("%")) for field in row.fields])
    with at(path):
        return Sizes.of(*np.array(points).T)
