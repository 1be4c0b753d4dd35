"""ConnectX parameters, port by port: from mlxconfig's text or JSON, sysfs or debugfs."""

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from difffabric.control.knobs import KNOBS
from difffabric.errors import InputError, at
from difffabric.fabric.names import Devices
from difffabric.fabric.nics import servers_of
from difffabric.fabric.topology import Fabric
from difffabric.files import PathLike, read_json, read_text
from difffabric.units import number

BY_PARAMETER = {knob.sysfs: knob for knob in KNOBS.values() if knob.sysfs}
_OF_THE_CARD = (
    *("roce_cc_legacy_dcqcn", "roce_cc_legacy_dcqcn_sw", "user_programmable_cc", "pcc_int_en"),
    *("roce_cc_compatibility_mode", "roce_cc_dcqcn_compatibility_mode"),
    *("roce_adaptive_routing_en", "roce_control"),
)
_OF_A_PORT = (
    *("roce_cc_prio_mask", "roce_cc_algorithm", "roce_cc_shaper_coalesce", "link_type"),
    *("roce_cc_cnp_moderation", "clamp_tgt_rate_after_time_inc", "rpg_max_rate"),
    *("cnp_802p_prio", "cnp_res_prio_mode", "cnp_dscp", "cnp_dscp_mode"),
    *(f"roce_{point}/enable/{priority}" for point in ("rp", "np") for priority in range(8)),
)
# The upstream driver's names for the same parameters, in debugfs (Linux, mlx5/cong.c).
DEBUGFS = {name: f"rp_{name.removeprefix('rpg_')}" for name in (*BY_PARAMETER, "rpg_max_rate")} | {
    "min_time_between_cnps": "np_min_time_between_cnps",
    "clamp_tgt_rate_after_time_inc": "rp_clamp_tgt_rate_ati",
    "cnp_802p_prio": "np_cnp_prio",
    "cnp_res_prio_mode": "np_cnp_prio_mode",
    "cnp_dscp": "np_cnp_dscp",
}
_ROWS = {name: name for name in (*BY_PARAMETER, *_OF_THE_CARD, *_OF_A_PORT)}
_ROWS |= {word: name for name, word in DEBUGFS.items()}

_NAME = rf"(?<!\w)(?P<name>{'|'.join(_ROWS)})(?:_p(?P<port>\d))?(?!\w)"
# `mlxconfig set` takes a value's name alone, where a query prints `QCN(1)`.
_WORDS = {"false": 0, "true": 1, "ecn": 0, "qcn": 1, "dest_ip": 1, "ib": 1, "eth": 2}
_VALUE = rf"(?:\w++\(\d+\)|(?:{'|'.join(_WORDS)})(?![\w/])|[+-]?\d[\w.]*(?:,\d{{3}}(?![\d,]))?)"
_ROW = re.compile(
    rf"""{_NAME}(?:["']?[ \t]*+(?:<==)?[ \t:=;,|"]*+|(?:[ \t]*+<==|:)?[ \t]*+\n\s*+)"""
    rf"""(?P<values>{_VALUE}(?:[ \t;,|"]++{_VALUE})*)""",
    re.I,
)
_ECHO = re.compile(r"^[ \t]*+echo[ \t]+(\S+)[ \t]*>[ \t]*+(.*[^'\"\s])", re.M)
_DEVICE = re.compile(
    r"(?im)^(?:[\w.-]++: )?[^\w\n]{0,9}(?:device #\d+|(?:pci )?device:[ \t;,]++([^\s;,\"]+))"
    r"|m(?:lx|st)config\b.{0,20}? (?:-d|--dev) ['\"]?([\w/.:-]+)|/class/net/([^/\n]+)/"
    r"|(?<![^/\s])([^/\s]++)/(?:ecn/roce_|cc_params)"
)
_PROMPT = re.compile(r"\w@([\w.-]+)")
_PREFIX = re.compile(rf"(?i)([\w.-]++): [\s*]*+(?:{_NAME}|device\b|/sys/)")  # as pdsh prints it


@dataclass(eq=False)
class Port:
    """What one port holds, as the card writes it. mlxconfig and sysfs hold separate values."""

    source: str
    server: str  # empty, like `device`, if the dump does not name it
    device: str
    number: int
    tool: str  # mlxconfig or sysfs, which debugfs counts as
    repeat: int  # how often the file showed such a port before: those are other servers'
    held: dict[str, int] = field(default_factory=dict)
    pending: dict[str, int] = field(default_factory=dict)  # other values, at the next boot
    words: dict[str, str] = field(default_factory=dict)  # each row as the file spells it

    @property
    def is_debugfs(self) -> bool:
        return any(DEBUGFS.get(row) == word for row, word in self.words.items())

    @property
    def carries_roce(self) -> bool:
        return self.held.get("link_type") != 1 and self.held.get("roce_control") != 1


@dataclass(frozen=True)
class Dump:
    source: str
    ports: tuple[Port, ...]
    next_boot_only: bool = False


class _Row(NamedTuple):
    line: int | None
    server: str
    device: str
    word: str
    number: str | None  # of the port, as mlxconfig adds it
    values: list[str]  # default, current and next boot; or one of them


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


def shows_knobs(text: str) -> bool:
    """A surer sign than `is_dump`: a switch may well have a class named `CNP_DSCP`."""
    return any(_ROWS[row["name"].lower()] in BY_PARAMETER for row in _ROW.finditer(text))


def read_dump(path: PathLike, fabric: Fabric) -> Dump:
    """A port's server is the fabric's that the text names before it, or else the file's name."""
    text, servers = read_text(path), _servers(fabric)
    rows = list(_json_rows(path) if '"tlv_configuration"' in text else _text_rows(text, servers))
    in_path, card = _server_in(Path(path), servers), re.search(r"mlx5_\d+", Path(path).stem)
    ports = _ports(
        str(path),
        [
            row._replace(
                server=row.server if row.server in servers_of(fabric) else in_path or row.server,
                device=card[0] if card and not is_named(row.device) else row.device,
            )
            for row in rows
        ],
    )
    with at(path):
        if not any(port.held.keys() - {"link_type", *_OF_THE_CARD} for port in ports):
            raise InputError("no DCQCN parameter has a value; paste all of `mlxconfig -e -d DEV q`")
        if not (ports := [port for port in ports if port.carries_roce]):
            raise InputError("by LINK_TYPE or ROCE_CONTROL, no port of this dump carries RoCE")
    is_extended = any(len(row.values) == 3 for row in rows)
    next_boot = not is_extended and re.search(r"(?i)next[ _\t](boot|value)", text) is not None
    return Dump(str(path), tuple(ports), next_boot)


def _ports(source: str, rows: list[_Row]) -> list[Port]:
    """A file that gives a port two values is of several servers, and a repeated row begins one."""
    read, values = [], defaultdict(set)
    for row in rows:
        name = _ROWS[row.word.lower()]
        tool = "mlxconfig" if row.number or name in _OF_THE_CARD else "sysfs"
        key = row.server, row.device, 0 if name in _OF_THE_CARD else int(row.number or 1), tool
        with at(source, row.line):
            columns = row.values[1:] if len(row.values) == 3 else row.values[:1] * 2
            now, later = (_held(name, each) for each in columns)
            values[key, name].add(now)
            if row.server and len(values[key, name]) > 1:
                raise InputError(f"{row.word} has two values for one port of {row.server}")
        read.append((key, name, row.word, now, later))
    is_of_several = any(len(each) > 1 for each in values.values())
    shown: dict[tuple, list[Port]] = defaultdict(list)
    for key, name, word, now, later in read:
        repeats = shown[key]
        if not repeats or (is_of_several and name in repeats[-1].held and not key[0]):
            repeats.append(Port(source, *key, len(repeats)))
        port = repeats[-1]
        port.held[name], port.words[name] = now, word
        port.pending |= {name: later} if later != now else {}
    ports = [port for repeats in shown.values() for port in repeats if port.number]
    for port in ports:
        cards = shown.get((port.server, port.device, 0, "mlxconfig"), [])
        for card in cards[port.repeat : port.repeat + 1]:
            port.held, port.words = card.held | port.held, card.words | port.words
    return ports


def is_named(device: str) -> bool:
    return bool(device) and not device.startswith("#")


@lru_cache(maxsize=4)
def _servers(fabric: Fabric) -> Devices:
    return Devices(name for name in servers_of(fabric) if not name.isdigit())


def _server_in(path: Path, servers: Devices) -> str:
    """As in `gpu-07.txt`, `nics_gpu-07_mlx5_0.txt` or `gpu-07/nics.txt`."""
    words = list(re.finditer(r"[^\W_]+", path.stem))[:16]
    spans = combinations(range(len(words) + 1), 2)
    names = (path.stem[words[first].start() : words[end - 1].end()] for first, end in spans)
    found = sorted({*filter(None, map(servers.find, names))}, key=len)
    if found and all(each in found[-1] for each in found):
        return found[-1]
    return servers.find(path.absolute().parent.name) or ""


def _servers_by_line(text: str, servers: Devices) -> Iterator[str]:
    """A prompt, a heading or a line's prefix names the server of what follows."""
    server, find = "", cache(servers.find)
    for line in text.split("\n"):
        prompt = _PROMPT.search(line)
        rest = line[prompt.end() :] if prompt else line
        if named := {*filter(None, map(find, re.findall(r"\w[\w.-]*", rest)))}:
            server = named.pop() if len(named) == 1 else ""
        elif re.search(r"\b(ssh|pdsh|clush|ansible)\b", rest):
            server = ""
        elif host := prompt or _PREFIX.match(line):
            server = find(host[1]) or host[1]
        yield server


def _text_rows(text: str, servers: Devices) -> Iterator[_Row]:
    server_at = list(_servers_by_line(text, servers))
    text = _ECHO.sub(r"\2 \1", re.sub(r"(?m)^[ \t]*#.*", "", text))
    line_starts = [match.end() for match in re.finditer("\n", text)]
    device_of: dict[str, str] = {}  # pdsh mixes its servers' lines
    has_rows: dict[str, bool] = {}
    matches = sorted([*_DEVICE.finditer(text), *_ROW.finditer(text)], key=re.Match.start)
    for place, match in enumerate(matches):
        line = bisect(line_starts, match.start())
        server = server_at[line]
        if match.re is _ROW:
            values = re.findall(_VALUE, match["values"], re.I)
            device = device_of.get(server, "")
            yield _Row(line + 1, server, device, match["name"], match["port"], values)
        elif match.lastindex or has_rows.get(server):  # `Device #1` follows a command that names it
            device_of[server] = match[match.lastindex] if match.lastindex else f"#{place}"
        has_rows[server] = match.re is _ROW


def _json_rows(path: PathLike) -> Iterator[_Row]:
    document: Any = read_json(path)
    try:
        for place, card in enumerate(document.values()):
            for key, row in card["tlv_configuration"].items():
                if match := re.fullmatch(_NAME, key, re.I):
                    columns = ["current", "current"] * ("current_value" in row) + ["next"]
                    values = [str(row[f"{column}_value"]) for column in columns]
                    device = str(card.get("device", f"#{place}"))
                    yield _Row(None, "", device, match["name"], match["port"], values)
    except (AttributeError, KeyError, TypeError):
        with at(path):
            raise InputError("this is not as `mlxconfig -j FILE q` writes it") from None


def _held(name: str, text: str) -> int:
    text = re.sub(r"^\w+\((\d+)\)", r"\1", text).lower()
    text = str(_WORDS.get(text, text))
    held = int(text, 16) if re.fullmatch("0x[0-9a-f]+", text) else int(number(text, whole=True))
    low, high = limits(name) if name in BY_PARAMETER else (0, float("inf"))
    if not (low <= held <= high or (name, held) == ("rpg_byte_reset", 0)):
        raise InputError(f"{name} = {text} is outside {low:,.0f} to {high:,.0f}, the model's range")
    return held
