"""Settings from a preset's name, our `setting.toml`, a dump, an ns-3 config or a table."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from difffabric.control.knobs import KNOBS, THRESHOLDS, class_knob
from difffabric.control.laws import EVERY_KNOB, LAW_KNOBS, LAW_OF_PRESET, knob_named, law_named
from difffabric.control.setting import Setting
from difffabric.errors import InputError, at, unknown
from difffabric.files import PathLike, read_text, read_toml
from difffabric.formats.devices.connectx.dump import (
    BY_PARAMETER,
    Dump,
    is_dump,
    read_dump,
    shows_knobs,
)
from difffabric.formats.devices.connectx.placing import superseded
from difffabric.formats.devices.connectx.reading import with_behaviours, with_nics
from difffabric.formats.devices.switches import Switch, system_of
from difffabric.formats.devices.switches.reading import with_switches
from difffabric.formats.ns3 import config as ns3_config
from difffabric.scenario import Scenario
from difffabric.units import in_unit
from difffabric.unmodelled import ignoring
from difffabric.writing import write_text

VERSION = 1
Sources = Setting | PathLike | Sequence[PathLike]


def read_setting(sources: Sources | None, scenario: Scenario) -> Setting:
    """The scenario's current setting, overlaid in turn with what each source gives."""
    return adopt(scenario, sources).setting


def adopt(scenario: Scenario, sources: Sources | None) -> Scenario:
    """The scenario with the sources as its current setting, and with their cautions.

    Sources overlay each other in turn. All NICs' dumps take one turn, and so do all switches'.
    """
    if isinstance(sources, Setting):
        return scenario.replace(setting=sources)
    paths = [sources] if isinstance(sources, str | os.PathLike) else sources or ()
    earlier = scenario
    with ignoring() as left_out:
        readings = [read_source(path, scenario) for path in paths]
        dumps = [each for each in readings if isinstance(each, Dump)]
        switches = [each for each in readings if isinstance(each, Switch)]
        for path, reading in zip(paths, readings, strict=True):
            if isinstance(reading, dict):
                with at(path):
                    setting = scenario.setting.overlaid(reading, scenario)
                    scenario = scenario.replace(
                        setting=setting, sources=(*scenario.sources, reading)
                    )
            elif dumps and reading is dumps[0]:
                scenario = with_nics(_knowing(scenario, dumps), dumps)
            elif switches and reading is switches[0]:
                scenario = with_switches(_knowing(scenario, switches), switches)
        if (dumps or switches) and any(isinstance(each, Dump) for each in scenario.sources):
            scenario = with_behaviours(scenario, earlier)
    return scenario.with_cautions(left_out)


def stated_knobs(sources: Sequence[PathLike], scenario: Scenario) -> set[str]:
    """The knobs that the sources ask for by name. A preset asks for all. A file with every knob,
    such as `tune` writes, names none: it asks for those in which it differs from the scenario.
    """
    stated: set[str] = set()
    for source in sources:
        match read_source(source, scenario):
            case dict(values) if _is_preset(source) or not KNOBS.keys() <= values.keys():
                stated |= values.keys()
            case Dump(ports=ports):
                rows = {row for port in ports for row in port.held}
                stated |= {BY_PARAMETER[row].name for row in rows & BY_PARAMETER.keys()}
            case Switch():
                stated |= set(THRESHOLDS)
    return stated


def _knowing(scenario: Scenario, devices: Sequence[Dump | Switch]) -> Scenario:
    """A file that is named again, or a NIC that is dumped again, is one device, with one plan."""
    dumps = [each for each in devices if isinstance(each, Dump)]
    files = {Path(each.source).resolve(): each for each in devices}
    earlier = [
        superseded(each, dumps, scenario.fabric) if isinstance(each, Dump) else each
        for each in scenario.sources
        if isinstance(each, dict) or Path(each.source).resolve() not in files
    ]
    return scenario.replace(sources=(*earlier, *files.values()))


def read_source(source: PathLike, scenario: Scenario) -> dict[str, Any] | Dump | Switch:
    """A device's dump, or the knobs that the source gives."""
    path = Path(source)
    if _is_preset(source):
        return Setting.preset(str(source), scenario).to_dict()
    if not os.path.lexists(path) and re.fullmatch(r"[\w-]*", str(source)):
        raise unknown("preset or file", str(source), LAW_OF_PRESET)
    if os.path.isdir(path):  # noqa: PTH112
        path = path / "setting.toml"
    text = read_text(path)
    if path.suffix.lower() == ".toml" or re.search(r"(?m)^(format_version\b|\[setting\])", text):
        return _read_ours(path, scenario)
    if ns3_config.is_config(text):
        return ns3_config.Config(path).knobs(scenario.fabric)
    if system := system_of(text):
        with at(path):
            if shows_knobs(text):
                raise InputError("this has a switch's and a NIC's values; give each its own file")
            return system.read(path)
    if is_dump(text):
        return read_dump(path, scenario.fabric)
    with at(path):
        raise InputError(
            f"this is {'no setting' if text.strip() else 'empty'}; give a setting.toml, "
            "the output of `mlxconfig -e q`, a sysfs dump, a switch's configuration "
            "or an ns-3 config"
        )


def _is_preset(source: PathLike) -> bool:
    return not os.path.isfile(source) and str(source).lower() in LAW_OF_PRESET  # noqa: PTH113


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
    for name, written in with_class_knobs(document).items():
        with at(path, key=name):
            values[name] = knob_value(name, written)
    return values


def with_class_knobs(table: dict[str, Any]) -> dict[str, Any]:
    """TOML reads `storage.weight = 2` as a table `storage`; here it is one knob again."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_class = isinstance(value, dict) and key not in EVERY_KNOB and not class_knob(key)
        flat |= {f"{key}.{k}": each for k, each in value.items()} if is_class else {key: value}
    return flat


def knob_value(name: str, written: Any) -> Any:
    """A knob's number, or its numbers by group. Text may carry a unit, as `"1.5 MB"` does."""
    if name == "law":
        return law_named(written)
    knob = knob_named(name)
    if isinstance(written, dict):
        return {group: knob_value(name, each) for group, each in written.items()}
    value = in_unit(written, knob.unit) if isinstance(written, str) else written
    if isinstance(value, int | float):
        knob.check(value)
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
