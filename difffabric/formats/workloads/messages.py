"""Tables of messages, and distributions of their sizes."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from difffabric.errors import InputError, at, meant
from difffabric.fabric.classes import class_name, priority_name
from difffabric.fabric.topology import MAX_NODES, Fabric
from difffabric.files import PathLike
from difffabric.formats.scenario.names import nodes_named
from difffabric.formats.text.csv_table import (
    NOTHING,
    PLACEHOLDER,
    Extra,
    aliases_of,
    header_of,
    numbers,
    quantities,
    read_table,
    without_point,
)
from difffabric.formats.text.rows import data_rows
from difffabric.scenario import MAX_TIME_US
from difffabric.traffic.graph import MAX_MESSAGES, OWN_QUEUE_PAIR, Traffic
from difffabric.traffic.patterns import Sizes
from difffabric.units import number, size_bytes, time_us

_REQUIRED = ("src", "dst", "bytes")
_WITH_UNITS = ("bytes", "start", "gap")
_TEXTS = ("id", "label", "src", "dst", "after", "path", "ack_path", "class")
_OPTIONAL = ("id", "label", "start", "gap", "queue_pair", "after", "path", "ack_path", "class")
_ALIASES = aliases_of(
    src="source, src host, source host, sender, from",
    dst="destination, dest, dst host, destination host, receiver, to",
    bytes="size, message size, msg size, flow size",
    start="start time, start at, begin",
    after="depends on, depends, dependencies, deps, waits for, wait for, predecessors",
    queue_pair="qp",
    **{"class": "traffic class, priority, prio, pg, tc"},
    label="message id, msg id, flow id, task id, message, msg, flow, task, name, index, no, row",
)
# Words in the headings of other columns.
_OUTCOMES = "finish|finished|end|ideal|slowdown|fct|completion|throughput"
_BEARING = (
    r"after|before|dep|deps|depend\w*|wait\w*|parents?|pre(d|ds|decessor|req)\w*|trigger\w*|next"
    r"|requires|needs|follows|block\w*|start\w*|begin\w*|time|timestamp|when|delay|gap|units?"
    r"|rate|repeats?|enabled|disabled|active|skip|route|via|nic"
)
_CLASSES = "priority|prio|pg|class|tc|dscp"  # in a column that is not taken for the class
_LABELS = (
    r"comments?|notes?|remarks?|description|label|tag|name|id|index|no|row|unnamed|job|sender"
    r"|receiver|rack|owner|[sd]?port|ip|version"
)
_MAX_PATH = 64  # switches


def is_messages(text: str) -> bool:
    _, _, columns = header_of(text, _REQUIRED, _ALIASES, _WITH_UNITS)
    return {each.name for each in columns} >= set(_REQUIRED)


def read_messages(path: PathLike, fabric: Fabric | None = None) -> Traffic:
    """A row for each message. `after` names others by `id`, or by row from 0 if there is none.

    Hosts and switches are given by id, or by their names in the `fabric`.
    """
    table = read_table(
        path,
        _REQUIRED,
        _OPTIONAL,
        _ALIASES,
        _TEXTS,
        with_units=_WITH_UNITS,
        bears=_bears,
        most_rows=MAX_MESSAGES,
    )
    if table.empty:
        with at(path):
            raise InputError("the table has a header, but no messages")
    ids = _ids(table)
    row_of = {name: row for row, name in enumerate(ids or ())}

    def waited(name: str) -> int:
        name = name.removesuffix(".0") if name[:-2].isdecimal() else name
        if name in row_of or (not ids and name.isdecimal() and int(name[:18]) < len(table)):
            return row_of[name] if ids else int(name)
        raise InputError(f"no message has the id {name!r}")

    def within(column: str, values: np.ndarray, most: float, least: float = 0) -> np.ndarray:
        if (bad := (values < least) | (values > most)).any():
            with at(path, table.index[int(bad.argmax())]):
                span = f"from 0 to {most:,.0f}" if most < np.inf else "0 or more"
                heading = table.attrs["columns"][column].heading
                raise InputError(f"{heading} must be {span}, not {values[bad][0]:g}")
        return values

    pairs = numbers(table, "queue_pair", OWN_QUEUE_PAIR * ("queue_pair" in table), whole=True)
    with at(path):
        traffic = Traffic.of(
            within("src", _hosts(table, "src", fabric), MAX_NODES - 1),
            within("dst", _hosts(table, "dst", fabric), MAX_NODES - 1),
            within("bytes", quantities(table, "bytes", size_bytes, unit="B"), np.inf),
            start_us=within("start", quantities(table, "start", time_us, 0), MAX_TIME_US),
            gap_us=within("gap", quantities(table, "gap", time_us, 0), MAX_TIME_US),
            after=_lists(table, "after", waited),
            queue_pair=within("queue_pair", pairs, 2**15, OWN_QUEUE_PAIR),
            path=_lists(table, "path", lambda text: _node(text, fabric), _MAX_PATH),
            ack_path=_lists(table, "ack_path", lambda text: _node(text, fabric), _MAX_PATH),
            ids=ids,
        )
        _ = traffic.generations  # raises for messages that wait in a circle
    return _in_classes(traffic, table, fabric) if "class" in table else traffic


def _in_classes(traffic: Traffic, table: pd.DataFrame, fabric: Fabric | None) -> Traffic:
    """By priority, or by name. A fabric of one class takes any one name for its own."""
    cells = without_point(table["class"])
    if cells.nunique() == 1 and re.fullmatch(r"\d", cells.iloc[0]):
        return traffic.by_priority(cells.to_numpy(int), fabric)
    names = {cell: _class_in(cell) for cell in cells.unique()}
    if len({*names.values()}) == 1 and not (fabric and fabric.classes[1:]):
        return traffic
    traffic = traffic.replace(classes=cells.map(names).to_numpy(object))
    if fabric:
        _check_classes(table, cells.drop_duplicates(), traffic.with_its_priorities(fabric))
    return traffic


def _class_in(cell: str) -> str:
    if re.fullmatch(NOTHING, cell):
        return ""
    return priority_name(int(cell)) if re.fullmatch(r"\d", cell) else class_name(cell)


def _check_classes(table: pd.DataFrame, cells: pd.Series, fabric: Fabric) -> None:
    priorities = [each.priority for each in fabric.classes if each.priority is not None]
    for line, cell in cells.items():
        if _class_in(cell) not in ("", *fabric.class_names, *map(priority_name, priorities)):
            near = meant(class_name(cell), fabric.class_names)
            fix = f"did you mean {near!r}?" if near else "add a [[fabric.class]]"
            with at(table.attrs["path"], line, "class"):
                raise InputError(f"the fabric has no class {cell!r}; {fix}")


def _bears(extra: Extra) -> bool:
    """Any column of numbers or ids may be a time or a wait, unless its heading says otherwise."""
    if extra.says(_OUTCOMES) and not extra.says("after|wait|waits"):
        return False
    if extra.says(_CLASSES):
        return extra.cells.nunique() > 1
    if extra.says(_BEARING) or extra.says(_LABELS):
        return extra.says(_BEARING)
    return extra.has_numbers() or _items(extra.cells) <= set(extra.table.get("id", ()))


def _ids(table: pd.DataFrame) -> list[str] | None:
    """With no `id`, a column such as `name` serves if it has all that `after` asks for."""
    if "id" not in table:
        labels = without_point(table["label"]) if {"label", "after"} <= set(table) else None
        if labels is None or not labels.is_unique or not _items(table["after"]) <= set(labels):
            return None
        return labels.tolist()
    ids = without_point(table["id"])
    if (bad := ids.duplicated() | (ids == "")).any():
        with at(table.attrs["path"], table.index[int(bad.argmax())]):
            raise InputError(f"the id {ids[bad].iloc[0]!r} is empty or taken; give each its own")
    return ids.tolist()


def _hosts(table: pd.DataFrame, column: str, fabric: Fabric | None) -> np.ndarray:
    cells = table[column]
    is_name = ~cells.str.fullmatch(r"[\d.,' +-]*(e\+?\d+)?", case=False).to_numpy(bool)
    hosts, named = np.empty(len(table)), {}
    hosts[~is_name] = numbers(table[~is_name], column, whole=True)
    for line, name in cells[is_name].drop_duplicates().items():
        with at(table.attrs["path"], line, column):
            named[name] = _node(name, fabric)
    hosts[is_name] = cells[is_name].map(named)
    return hosts


def _node(text: str, fabric: Fabric | None) -> int:
    if fabric and re.search(r"[^\W\d]", text) and not re.fullmatch(PLACEHOLDER, text):
        if len(found := nodes_named(text, fabric)) > 1:
            raise InputError(f"{text} has {len(found)} hosts; name one of them, as {text}/NIC")
        return found[0]
    if not 0 <= (node := number(text, whole=True)) < MAX_NODES:
        raise InputError(f"{text} is no node's id")
    return int(node)


def _lists(
    table: pd.DataFrame, column: str, item: Callable[[str], int], most: float = np.inf
) -> Sequence[list[int]]:
    """A column whose cells list several things. Equal cells are read once."""
    if column not in table:
        return ()
    read: dict[str, list[int]] = {}
    for line, cell in table[column].drop_duplicates().items():
        with at(table.attrs["path"], line, column):
            read[cell] = [item(each) for each in _listed(cell)]
            if len(read[cell]) > most:
                raise InputError(f"over the limit of {most} entries")
    return [read[cell] for cell in table[column].tolist()]


def _listed(cell: str) -> list[str]:
    if cell.startswith("[") and cell.endswith("]"):  # as pandas writes a list
        cell = re.sub("[\"']", "", cell[1:-1])
    return [] if re.fullmatch(NOTHING, cell) else re.findall(r"[^\s,;|]+", cell)


def _items(cells: pd.Series) -> set[str]:
    items = [each for cell in cells.drop_duplicates().tolist() for each in _listed(cell)]
    return set(without_point(pd.Series(items, dtype=str)))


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
