"""A ConnectX's parameters, port by port: from mlxconfig's text or JSON, sysfs or debugfs."""

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from difffabric.control.knobs import KNOBS
from difffabric.errors import InputError, at, warn
from difffabric.files import PathLike, read_json, read_text
from difffabric.scenario import Scenario
from difffabric.units import number

BY_PARAMETER = {knob.sysfs: knob for knob in KNOBS.values() if knob.sysfs}
NEXT_BOOT = (
    "The NIC dump shows only Next Boot, which may not be what runs now: "
    "query with `mlxconfig -e` for the Current column."
)
_OTHER_ALGORITHM = "the card may run another algorithm, and then these knobs do nothing."
_GAP = "roce_cc_cnp_moderation"
# Rows that are no knob: the value that the model assumes, and the caution for any other.
_ASSUMED = {
    "roce_cc_legacy_dcqcn": (1, f"ROCE_CC_LEGACY_DCQCN false: {_OTHER_ALGORITHM}"),
    "user_programmable_cc": (0, f"USER_PROGRAMMABLE_CC true: {_OTHER_ALGORITHM}"),
    "clamp_tgt_rate_after_time_inc": (
        1,
        "CLAMP_TGT_RATE_AFTER_TIME_INC false, and the model has it true.",
    ),
    "rpg_max_rate": (0, "RPG_MAX_RATE above 0, and the model ends limiting at port speed."),
}
_MASK = "roce_cc_prio_mask"
# The upstream driver's debugfs prefixes the same names, and drops their `rpg_`.
_NAMES = {
    spelling: name
    for name in (*BY_PARAMETER, *_ASSUMED, _GAP, _MASK)
    for spelling in (name, f"rp_{name.removeprefix('rpg_')}", f"np_{name}")
}
_NAME = rf"(?<!\w)(?P<name>{'|'.join(_NAMES)}|roce_[rn]p/enable/[0-7])(?:_p(?P<port>\d))?(?!\w)"
_VALUE = r"(?:\w++\(\d+\)|true|false|[+-]?\d[\w.]*(?:,\d{3}(?![\d,]))?)"
_ROW = re.compile(
    rf"""{_NAME}(?:["']?[ \t]*+(?:<==)?[ \t:=;,|"]*+|(?:[ \t]*<==|:)?[ \t]*\n\s*+)"""
    rf"""(?P<values>{_VALUE}(?:[ \t;,|"]++{_VALUE})*)""",
    re.I,
)
_ECHO = re.compile(r"^[ \t]*+echo[ \t]+(\S+)[ \t]*>[ \t]*(.*?)['\"]?[ \t]*$", re.M)
_DEVICE = re.compile(
    r"(?im)^\W{0,9}device #\d+|^\W{0,9}device:[ \t;,]+([^\s;,\"]+)|mlxconfig\b.{0,20}? -d (\S+)"
    r"|/class/net/([^/\n]+)/|/mlx5/([^/\n]+)/cc_params"
)


class Port(NamedTuple):
    device: str  # empty if the dump does not name it
    number: int


@dataclass(frozen=True)
class Dump:
    """What each port holds now, as the card writes it. mlxconfig and sysfs hold separate values."""

    source: str
    tool: Literal["mlxconfig", "sysfs"]
    ports: dict[Port, dict[str, int]]
    next_boot_only: bool = False
    pending: dict[Port, dict[str, int]] = field(default_factory=dict)  # other values at Next Boot

    def knobs(self) -> dict[str, float]:
        """Those of the first port."""
        held: dict[str, int] = {}
        differing = {}
        for port in sorted(self.ports, key=lambda port: port.number):
            for name, value in self.ports[port].items():
                if name in BY_PARAMETER and held.setdefault(name, value) != value:
                    differing[name] = value
        if differing:
            names = ", ".join(differing)
            warn(f"{self.source}: its ports or cards differ in {names}; the first is simulated")
        return {BY_PARAMETER[name].name: knob_value(name, value) for name, value in held.items()}

    def cnp_gap(self) -> dict[str, str]:
        """The NIC behaviour that the dump settles, if it does."""
        first = next((held[_GAP] for held in self.ports.values() if _GAP in held), 0)
        return {"cnp_gap": {1: "port", 2: "queue-pair"}[first]} if first in (1, 2) else {}

    def cautions(self) -> tuple[str, ...]:
        found = [
            f"The NIC dump shows {text}"
            for held in self.ports.values()
            for name, (assumed, text) in _ASSUMED.items()
            if held.get(name, assumed) != assumed
        ]
        found += filter(None, map(_turned_off, self.ports.values()))
        return (*dict.fromkeys(found), *[NEXT_BOOT] * self.next_boot_only)


def _turned_off(held: dict[str, int]) -> str:
    off = {prio: "ROCE_CC_PRIO_MASK" for prio in range(8) if not held.get(_MASK, 255) >> prio & 1}
    off |= {int(name[-1]): name[:-2] for name in held if "/enable/" in name and not held[name]}
    if not off:
        return ""
    where = "every priority" if len(off) == 8 else f"priority {', '.join(map(str, sorted(off)))}"
    return (
        f"The NIC dump shows DCQCN turned off for {where}, by "
        f"{' and '.join(dict.fromkeys(off.values()))}. Senders there never slow, as under the "
        "preset pfc-only, but the forecast has DCQCN on."
    )


def knob_value(parameter: str, held: int) -> float:
    if parameter == "dce_tcp_g":
        return 1 - held / 1024  # the card holds what alpha keeps
    if parameter == "rpg_byte_reset" and not held:
        return limits(parameter)[1]  # 0 turns the byte counter off
    return held


def limits(parameter: str) -> tuple[float, float]:
    return (1, 1023) if parameter == "dce_tcp_g" else BY_PARAMETER[parameter].limits


def is_dump(text: str) -> bool:
    return re.search(_NAME, text, re.I) is not None


def read_dump(path: PathLike) -> Dump:
    text = read_text(path)
    rows = _json_rows(path) if '"tlv_configuration"' in text else _text_rows(text)
    ports: dict[Port, dict[str, int]] = defaultdict(dict)
    pending: dict[Port, dict[str, int]] = defaultdict(dict)
    columns = set()
    for line, port, name, values in rows:
        with at(path, line):
            held = [_held(name, each) for each in values]
        current = held[1] if len(held) == 3 else held[0]  # default, current, next boot
        if ports[port].setdefault(name, current) != current:
            warn(f"{path}: {name} has two values for one port; the first is read")
        columns.add(len(held))
        if len(held) == 3 and held[2] != current and name in BY_PARAMETER:
            pending[port][name] = held[2]
    if not any(name in BY_PARAMETER for held in ports.values() for name in held):
        with at(path):
            raise InputError("no DCQCN parameter has a value; paste all of `mlxconfig -e -d DEV q`")
    if names := ", ".join(dict.fromkeys(name for held in pending.values() for name in held)):
        warn(f"{path}: {names} will change at the next boot; what runs now is read")
    by_mlxconfig = re.search(r"(?i)_p\d\b", text) is not None
    next_boot = 3 not in columns and re.search(r"(?i)next[ _\t](boot|value)", text) is not None
    tool: Literal["mlxconfig", "sysfs"] = "mlxconfig" if by_mlxconfig else "sysfs"
    return Dump(Path(path).name, tool, dict(ports), next_boot, dict(pending))


Row = tuple[int | None, Port, str, list[str]]  # its line, port, parameter and columns


def _text_rows(text: str) -> Iterator[Row]:
    text = _ECHO.sub(r"\2 \1", re.sub(r"(?m)^[ \t]*#.*", "", text))
    marks = list(_DEVICE.finditer(text))
    starts = [mark.start() for mark in marks]
    devices = ["", *(next(filter(None, mark.groups()), f"#{i}") for i, mark in enumerate(marks))]
    line_starts = [match.end() for match in re.finditer("\n", text)]
    for match in _ROW.finditer(text):
        port = Port(devices[bisect(starts, match.start())], int(match["port"] or 1))
        name = _NAMES.get(match["name"].lower(), match["name"].lower())
        values = re.findall(_VALUE, match["values"], re.I)
        yield bisect(line_starts, match.start()) + 1, port, name, values


def _json_rows(path: PathLike) -> Iterator[Row]:
    document: Any = read_json(path)
    try:
        for place, card in enumerate(document.values()):
            for key, row in card["tlv_configuration"].items():
                if match := re.fullmatch(_NAME, key, re.I):
                    port = Port(str(card.get("device", f"#{place}")), int(match["port"] or 1))
                    columns = ["current", "current"] * ("current_value" in row) + ["next"]
                    values = [str(row[f"{column}_value"]) for column in columns]
                    yield None, port, _NAMES[match["name"].lower()], values
    except (AttributeError, KeyError, TypeError):
        with at(path):
            raise InputError("this is not as `mlxconfig -j FILE q` writes it") from None


def _held(name: str, text: str) -> int:
    text = re.sub(r"^\w+\((\d+)\)", r"\1", text).lower()
    text = {"true": "1", "false": "0"}.get(text, text)
    held = int(text, 16) if re.fullmatch("0x[0-9a-f]+", text) else int(number(text, whole=True))
    low, high = limits(name) if name in BY_PARAMETER else (0, float("inf"))
    if not (low <= held <= high or (name, held) == ("rpg_byte_reset", 0)):
        raise InputError(f"{name} = {text} is outside {low:,.0f} to {high:,.0f}, the model's range")
    return held


def with_nics(scenario: Scenario, dumps: Sequence[Dump]) -> Scenario:
    """The scenario with these dumps' NICs as they are set."""
    for dump in dumps:
        for caution in dump.cautions():
            warn(caution)
        with at(dump.source):
            scenario = scenario.replace(
                setting=scenario.setting.overlaid(dump.knobs(), scenario),
                nic=scenario.nic.replace(**dump.cnp_gap()),
                cautions=scenario.cautions + dump.cautions(),
                sources=scenario.sources,
            )
    return scenario
