"""Settings from a preset's name, our `setting.toml`, a dump, an ns-3 config or a table."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tomli_w

from difffabric.control.laws import EVERY_KNOB, LAW_KNOBS, LAW_OF_PRESET, law_named
from difffabric.control.setting import Setting
from difffabric.errors import InputError, at, unknown, warn
from difffabric.fabric.buffers import set_aside_bytes
from difffabric.fabric.topology import Fabric
from difffabric.files import PathLike, read_text, read_toml, write_text
from difffabric.formats.devices.connectx.dump import Dump, is_dump, read_dump
from difffabric.formats.devices.switches import Switch, system_of
from difffabric.formats.devices.switches.reading import read_thresholds
from difffabric.formats.ns3 import config as ns3_config
from difffabric.formats.text.csv_table import numbers, read_table
from difffabric.scenario import Scenario
from difffabric.units import in_unit

VERSION = 1
Sources = Setting | PathLike | Sequence[PathLike]


class Reading(NamedTuple):
    """The knobs that one source gives, and what a verdict must repeat about it."""

    values: dict[str, Any]
    cautions: tuple[str, ...] = ()
    device: Dump | Switch | None = None


def read_setting(sources: Sources | None, scenario: Scenario) -> Setting:
    """The scenario's current setting, overlaid in turn with what each source gives."""
    return adopt(scenario, sources).setting


def adopt(scenario: Scenario, sources: Sources | None) -> Scenario:
    """The scenario with the sources as its current setting, and with their cautions."""
    if isinstance(sources, Setting):
        return scenario.replace(setting=sources)
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources or ():
        scenario = overlaid(scenario, source, read_source(source, scenario))
    return scenario


def overlaid(scenario: Scenario, source: PathLike, reading: Reading) -> Scenario:
    for caution in reading.cautions:
        warn(caution)
    with at(source):
        setting = scenario.setting.overlaid(reading.values, scenario)
        nic, fabric, device = scenario.nic, scenario.fabric, reading.device
        earlier = [each for each in scenario.sources if not _is_dump_in(each, source)]
        return scenario.replace(
            setting=setting,
            nic=nic.replace(**device.cnp_gap()) if isinstance(device, Dump) else nic,
            fabric=_with_pfc(fabric, device) if isinstance(device, Switch) else fabric,
            cautions=scenario.cautions + reading.cautions,
            sources=(*earlier, device or reading.values),
        )


def _is_dump_in(known: object, file: PathLike) -> bool:
    """A file that the scenario names and `--current` names again is one device, with one plan."""
    return isinstance(known, Dump | Switch) and Path(known.source).resolve() == Path(file).resolve()


def _with_pfc(fabric: Fabric, switch: Switch) -> Fabric:
    if (pfc := switch.pfc(fabric)) is None:
        return fabric
    try:
        set_aside_bytes(fabric.replace(pfc=pfc))
    except InputError as error:
        warn(f"{switch.source}: its PFC headroom is not used, since {error}")
        pfc = replace(pfc, headroom_bytes=fabric.pfc.headroom_bytes)
    return fabric.replace(pfc=pfc)


def read_source(source: PathLike, scenario: Scenario) -> Reading:
    path = Path(source)
    if not os.path.isfile(path) and str(source).lower() in LAW_OF_PRESET:  # noqa: PTH113
        return Reading(Setting.preset(str(source), scenario).to_dict())
    if not os.path.lexists(path) and re.fullmatch(r"[\w-]*", str(source)):
        raise unknown("preset or file", str(source), LAW_OF_PRESET)
    if os.path.isdir(path):  # noqa: PTH112
        path = path / "setting.toml"
    text = read_text(path)
    if path.suffix.lower() == ".toml" or re.search(r"(?m)^(format_version\b|\[setting\])", text):
        return Reading(_read_ours(path, scenario))
    if ns3_config.is_config(text):
        return Reading(ns3_config.Config(path).knobs(scenario.fabric))
    if system := system_of(text):
        with at(path):
            switch = system.read(path)
            return Reading(*read_thresholds(switch, scenario.fabric), switch)
    if is_dump(text):
        dump = read_dump(path)
        return Reading(dump.knobs(), dump.cautions(), dump)
    with at(path):
        raise InputError(
            f"this is {'no setting' if text.strip() else 'empty'}; give a setting.toml, "
            "the output of `mlxconfig -e q`, a sysfs dump, a switch's configuration "
            "or an ns-3 config"
        )


def _read_ours(path: Path, scenario: Scenario) -> dict[str, Any]:
    document = {key.lower(): value for key, value in read_toml(path).items()}
    with at(path):
        if str(version := document.pop("format_version", VERSION)) != str(VERSION):
            raise InputError(
                f"format_version is {version!r}, and this difffabric reads {VERSION}; upgrade it"
            )
        if isinstance(document.get("setting"), dict):
            document |= {key.lower(): value for key, value in document.pop("setting").items()}
        if not document:
            raise InputError("the file sets no knob")
        preset = document.pop("preset", None)
        values = {} if preset is None else Setting.preset(str(preset), scenario).to_dict()
    for name, written in document.items():
        with at(path, key=name):
            values[name] = knob_value(name, written)
    return values


def read_settings(path: PathLike, scenario: Scenario) -> dict[str, Setting]:
    """A setting a row, by its `setting` cell or its line. Empty cells keep the current value."""
    table = read_table(path, (), ("setting", *EVERY_KNOB), aliases={"name": "setting"})
    columns = {name: numbers(table, name, default=np.nan) for name in EVERY_KNOB if name in table}
    if not (columns and len(table)):
        with at(path):
            raise InputError("the table needs a column for a knob, and a row for a setting")
    current, settings = scenario.setting.to_dict(), {}
    for row, line in enumerate(table.index):
        name = (table["setting"].iloc[row] if "setting" in table else "") or f"line {line}"
        given = {knob: cells[row] for knob, cells in columns.items() if not np.isnan(cells[row])}
        with at(path, line):
            if name in settings:
                raise InputError(f"two settings are named {name!r}")
            settings[name] = Setting.from_dict(current | given)
    return settings


def knob_value(name: str, written: Any) -> Any:
    """A knob's number, or its numbers by group. Text may carry a unit, as `"1.5 MB"` does."""
    if name == "law":
        return law_named(written)
    if name not in EVERY_KNOB:
        raise unknown("knob", name, EVERY_KNOB)
    if isinstance(written, dict):
        return {group: knob_value(name, each) for group, each in written.items()}
    value = in_unit(written, EVERY_KNOB[name].unit) if isinstance(written, str) else written
    if isinstance(value, int | float):
        EVERY_KNOB[name].check(value)
    return value


def setting_text(setting: Setting) -> str:
    values, knobs = setting.to_dict(), EVERY_KNOB | LAW_KNOBS[setting.law]
    lines = [f"format_version = {VERSION}", "", "[setting]"]
    for name, value in values.items():
        if not isinstance(value, dict):
            meaning = f"  # {knobs[name].meaning}" if name in knobs else ""
            lines.append(f"{tomli_w.dumps({name: value}).strip():<32}{meaning}".rstrip())
    grouped = {name: value for name, value in values.items() if isinstance(value, dict)}
    return "\n".join([*lines, "\n" + tomli_w.dumps({"setting": grouped}) if grouped else ""])


def write_setting(path: PathLike, setting: Setting, force: bool = False) -> None:
    write_text(path, setting_text(setting), force)
