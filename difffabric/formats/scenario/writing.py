"""A scenario's file, written again with other values."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from difffabric.control.nic import Nic
from difffabric.files import PathLike, read_text
from difffabric.formats.cabling import is_cabling
from difffabric.formats.scenario.fabric import BESIDE_TOPOLOGY
from difffabric.formats.scenario.nic import NicNumbers
from difffabric.formats.scenario.tables import Section
from difffabric.formats.scenario.values import spelling
from difffabric.scenario import Scenario

Document = dict[str, Any]

_NAMING_FILES = (
    *("topology", "cabling", "file"),
    *("messages", "flows", "nccl_tests", "workload", "chakra", "sizes"),
)
_UNITS = {"bytes": "B", "us": "us"}


def document_of_file(path: PathLike) -> Document:
    """A scenario file's tables. The files that it names are named in full, so that it can move."""
    top = Section.read(path)
    tables = _with_files(top.values, lambda name: str(top.file(name).resolve()))
    return {"format_version": top.version} | tables


def relative_to(document: Document, folder: Path) -> Document:
    """With its files named from `folder`, so that the two can move together."""
    start = folder.resolve()
    return _with_files(document, lambda name: Path(os.path.relpath(name, start)).as_posix())


def _with_files(value: Any, change: Callable[[str], str], key: str = "") -> Any:
    if isinstance(value, dict):
        return {k: _with_files(each, change, spelling(k, "_")) for k, each in value.items()}
    if isinstance(value, list):
        return [_with_files(each, change, key) for each in value]
    return change(value) if key in _NAMING_FILES and isinstance(value, str) else value


def document_of(scenario: Scenario, topology: PathLike) -> Document:
    """The tables, but for traffic, of a scenario that came from a topology file."""
    nic, profile = {"profile": scenario.nic.name}, Nic.named(scenario.nic.name)
    for name, field in NicNumbers.model_fields.items():
        if (value := getattr(scenario.nic, name, None)) != getattr(profile, name, None):
            unit = _UNITS.get(name.rpartition("_")[2])
            nic[field.alias or name] = f"{value} {unit}" if unit else value  # type: ignore[assignment]
    fabric = {"buffer": f"{scenario.fabric.buffer_bytes:.0f} B"}
    document = {"format_version": 1, "fabric": fabric, "nic": nic}
    return with_topology(document, topology) | {"setting": scenario.setting.to_dict()}


def with_topology(document: Document, topology: PathLike) -> Document:
    key = "cabling" if is_cabling(read_text(topology)) else "topology"
    given = document.get("fabric", {}).items()
    fabric = {name: value for name, value in given if spelling(name, "_") in BESIDE_TOPOLOGY}
    return document | {"fabric": {key: str(Path(topology).resolve())} | fabric}


def with_current(document: Document, scenario: Scenario, sources: Sequence[str]) -> Document:
    """With the scenario's knobs as its setting. Dumps stay named, for their PFC and their ports."""
    own = document.get("setting", {}).get("file", [])
    files = [own] if isinstance(own, str) else list(own)
    files += [str(Path(source).resolve()) for source in sources if Path(source).exists()]
    return document | {"setting": ({"file": files} if files else {}) | scenario.setting.to_dict()}


def with_keys(document: Document, tables: Mapping[str, Mapping[str, Any]]) -> Document:
    """With these keys in place of the file's own, however it spelt them."""
    changed = dict(document)
    for name, new in tables.items():
        old = document.get(name, {}).items()
        kept = {k: v for k, v in old if re.sub("^nccl_", "", spelling(k, "_")) not in new}
        changed[name] = kept | dict(new)
    return changed


def scenario_text(document: Document, heading: str) -> str:
    """Traffic comes last, as `[[traffic]]` tables, so that more can be added at the end."""
    traffic = document.get("traffic", [])
    rest = {key: value for key, value in document.items() if key != "traffic"}
    tables = [
        f"[[traffic]]\n{tomli_w.dumps(each)}"
        for each in (traffic if isinstance(traffic, list) else [traffic])
    ]
    return "\n".join([f"# {heading}\n{tomli_w.dumps(rest)}", *tables])
