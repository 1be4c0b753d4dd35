"""A scenario file's tables, with one key set to another value."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from difffabric.errors import InputError, unknown
from difffabric.formats.scenario import fabric, traffic
from difffabric.formats.scenario.nic import NicNumbers
from difffabric.formats.scenario.tables import Section, Table
from difffabric.formats.scenario.values import spelling

_TABLES = ("traffic", "fabric", "nic", "nccl", "run")


def with_key(top: Section, key: str, value: Any) -> Section:
    """A key is written in full, as `fabric.pfc.share`, or bare where that is clear.

    `traffic.KEY` is set in every traffic table, and `traffic.NAME.KEY` or `traffic.2.KEY` in one.
    """
    path = key.split(".") if "." in key else [_table_of(top, key), key]
    if path[0] not in _TABLES:
        raise unknown("table", path[0], _TABLES)
    return replace(top, values=_set(top.values, path, value))


def _table_of(top: Section, key: str) -> str:
    written = [name for name in _TABLES if any(key in each.values for each in top.tables(name))]
    usual = {
        "traffic": _keys((*traffic.KINDS.values(), *traffic.FILES.values())),
        "fabric": _keys(fabric.KINDS.values()),
        "nic": _keys([NicNumbers]),
    }
    if not (tables := written or [name for name, keys in usual.items() if key in keys]):
        raise InputError(f"no table is known to have {key}; write it with its table, as nccl.{key}")
    if len(tables) > 1:
        raise InputError(f"{key} could be {' or '.join(f'{name}.{key}' for name in tables)}")
    return tables[0]


def _keys(models: Iterable[type[Table]]) -> set[str]:
    return {field.alias or name for model in models for name, field in model.model_fields.items()}


def _set(table: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    if isinstance(table, list):
        chosen = range(len(table)) if len(path) == 1 else [_place(table, path[0])]
        rest = path[1:] or path
        return [_set(each, rest, value) if i in chosen else each for i, each in enumerate(table)]
    if not isinstance(table, dict):
        raise InputError(f"{table!r:.60} is no table, so it has no key {path[0]}")
    spelt = {spelling(name, "_"): each for name, each in table.items()}
    return spelt | {path[0]: _set(spelt.get(path[0], {}), path[1:], value)}


def _place(tables: list[Any], word: str) -> int:
    places = {str(place + 1): place for place in range(len(tables))}
    for place, table in enumerate(tables):
        if isinstance(table, dict) and "name" in table:
            places[spelling(str(table["name"]), "_")] = place
    if word not in places:
        raise unknown("table", word, places)
    return places[word]
