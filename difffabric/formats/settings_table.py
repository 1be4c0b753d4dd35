"""A table with a setting on each row: one's own, or what `sweep` and `tune` write."""

import re
from typing import Any

import numpy as np
import pandas as pd

from difffabric.control.knobs import CLASS_KNOBS, THRESHOLDS, class_knob
from difffabric.control.laws import EVERY_KNOB
from difffabric.control.setting import Setting
from difffabric.errors import InputError, at
from difffabric.fabric.classes import NAME as CLASS_NAME
from difffabric.fabric.names import numbered
from difffabric.files import PathLike
from difffabric.formats.text.csv_table import NOTHING, Extra, quantities, read_table
from difffabric.scenario import Scenario
from difffabric.units import in_unit

MAX_ROWS = 1_000_000

_BY_GROUP = rf"(?i)({'|'.join(THRESHOLDS)})\.(?!\d+$)(.+)"  # as in `kmin_kb.tier 1`
_OF_A_CLASS = rf"{CLASS_NAME}\.(?:{'|'.join(CLASS_KNOBS)})"  # as in `storage.weight`
# Words in the headings of columns that say how a setting did, and of those that say what it is.
_OUTCOMES = (
    r"completion|queue delay|peak|paused|dropped|cost|job|slowdown|other traffic|loss|score|rank"
    r"|version|^(start|step|runs|gradients|seconds)$|id|index|no|row|unnamed|date|notes?|comments?|ticket"
    r"|throughput|fairness|finished|safe|on front|within limits"
)
_BEARING = "preset|base|mode|algorithm|cc|ecn|pfc|enabled?|units?"


def read_settings(path: PathLike, scenario: Scenario) -> dict[str, Setting]:
    """A setting a row, by its `setting` cell or its line. Empty cells keep the current value."""
    table = read_table(
        path,
        (),
        ("setting", "law", "seed", *EVERY_KNOB),
        {"name": "setting"},
        ("setting", "law"),
        further=f"{_BY_GROUP}|{_OF_A_CLASS}",
        bears=_bears,
        most_rows=MAX_ROWS,
    )
    knobs = [name for name in table.columns if name not in ("setting", "law", "seed")]
    if not ((knobs or "law" in table) and len(table)):
        with at(path):
            raise InputError("the table needs a column for a knob, and a row for a setting")
    values = pd.DataFrame({name: _knob_column(table, name) for name in knobs}, table.index)
    values["law"], values["setting"] = table.get("law", ""), table.get("setting", "")
    if "seed" in table:  # a sweep has a row for each seed, and one name for all points of a grid
        values = values.drop_duplicates()
        values["setting"] = numbered([name or "setting" for name in values["setting"]])
    settings: dict[str, Setting] = {}
    for line, row in zip(values.index, values.to_dict("records"), strict=True):
        with at(path, line):
            if (name := row.pop("setting") or f"line {line}") in settings:
                raise InputError(f"two settings are named {name!r}")
            settings[name] = _setting(row, scenario)
    return settings


def _bears(extra: Extra) -> bool:
    is_flag = bool(extra.cells.str.fullmatch("true|false|on|off|yes|no", case=False).all())
    return not extra.says(_OUTCOMES) and (is_flag or extra.has_numbers() or extra.says(_BEARING))


def _knob_column(table: pd.DataFrame, name: str) -> np.ndarray:
    unit = (class_knob(name) or EVERY_KNOB[name.partition(".")[0].lower()]).unit
    return quantities(table, name, lambda text, _: in_unit(text, unit), np.nan, unit="")


def _setting(row: dict[Any, Any], scenario: Scenario) -> Setting:
    law, current = row.pop("law"), scenario.setting
    given: dict[str, Any] = {"law": current.law if re.fullmatch(NOTHING, law) else law}
    by_group: dict[str, dict[str, float]] = {}
    for heading, value in row.items():
        if np.isnan(value):
            continue
        if parts := re.fullmatch(_BY_GROUP, heading):
            by_group.setdefault(parts[1].lower(), {})[parts[2]] = value
        else:
            given[heading] = value
    if twice := given.keys() & by_group.keys():
        raise InputError(f"{min(twice)} is given both for all ports and by group; empty one")
    return current.overlaid(given | by_group, scenario)
