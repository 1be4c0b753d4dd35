"""Config files of HPCC's ns-3 simulator and of SimAI, ASTRA-sim and ConWeave, which build on it."""

import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from difffabric.control.knobs import THRESHOLDS
from difffabric.control.laws import EVERY_KNOB, LAW_PRESETS
from difffabric.control.nic import Nic
from difffabric.control.setting import Setting
from difffabric.errors import InputError, at, meant
from difffabric.fabric.topology import CapacityChange, Fabric
from difffabric.files import PathLike
from difffabric.formats.devices import thresholds
from difffabric.formats.ns3.topology import rate_gbps, refuse_loss, with_units
from difffabric.formats.text.rows import Row, read_rows
from difffabric.scenario import MAX_TIME_US
from difffabric.units import natural, number, time_us
from difffabric.unmodelled import ignoring, is_ignored, not_modelled

T = TypeVar("T")

# What the simulator calls each law and its knobs.
CC_MODES = {"dcqcn": 1, "hpcc": 3, "timely": 7, "dctcp": 8}

_EVERY_LAW = {"MIN_RATE": "min_rate_mbps", "HAS_WIN": "window"}
KNOB_KEYS = {
    "dcqcn": {
        "EWMA_GAIN": "g",
        "ALPHA_RESUME_INTERVAL": "alpha_interval_us",
        "RATE_DECREASE_INTERVAL": "decrease_interval_us",
        "RP_TIMER": "increase_timer_us",
        "FAST_RECOVERY_TIMES": "fast_recovery_steps",
        "RATE_AI": "ai_mbps",
        "RATE_HAI": "hai_mbps",
        "CLAMP_TARGET_RATE": "clamp_target",
        **_EVERY_LAW,
    },
    "dctcp": {"EWMA_GAIN": "g", "DCTCP_RATE_AI": "ai_mbps", **_EVERY_LAW},
    "timely": {"RATE_AI": "ai_mbps", "RATE_HAI": "hai_mbps", **_EVERY_LAW},
    "hpcc": {
        "RATE_AI": "ai_mbps",
        "U_TARGET": "target_utilization",
        "MI_THRESH": "max_stage",
        "FAST_REACT": "fast_react",
        **_EVERY_LAW,
    },
}

MAP_KEYS = dict(zip(("KMIN_MAP", "KMAX_MAP", "PMAX_MAP"), THRESHOLDS, strict=True))

# What HPCC's simulator takes for a key that a config leaves out.
_DEFAULTS = {
    "CC_MODE": "1",
    "ENABLE_QCN": "1",
    "ALPHA_RESUME_INTERVAL": "55",
    "RATE_DECREASE_INTERVAL": "4",
    "FAST_RECOVERY_TIMES": "5",
    "MIN_RATE": "100Mb/s",
    "CLAMP_TARGET_RATE": "0",
    "HAS_WIN": "1",
    "GLOBAL_T": "1",
    "VAR_WIN": "0",
    "ACK_HIGH_PRIO": "0",
    "PACKET_PAYLOAD_SIZE": "1000",
    "BUFFER_SIZE": "16",
    "ERROR_RATE_PER_LINK": "0",
    "LINK_DOWN": "0",
    "MULTI_RATE": "1",
    "L2_ACK_INTERVAL": "1",
    "DCTCP_RATE_AI": "1000Mb/s",
    "U_TARGET": "0.95",
    "MI_THRESH": "5",
    "FAST_REACT": "1",
}
# The only value of each key that is modelled, and what any other asks for.
_MODELLED = {
    "RATE_BOUND": (1, "senders that ignore their rate"),
    "ENABLE_PFC": (1, "the way in which that simulator drops"),
    "ENABLE_IRN": (0, "IRN's loss recovery"),
    "LB_MODE": (0, "load balancing other than ECMP"),
    "NIC_TOTAL_PAUSE_TIME": (0, "a NIC that pauses itself"),
}
_MODELLED_OF_HPCC = {
    "MULTI_RATE": (0, "a rate for each hop"),
    "SAMPLE_FEEDBACK": (0, "feedback only from hops that queue"),
}
_STOP = "SIMULATOR_STOP_TIME"
_READ = {*KNOB_KEYS["dcqcn"], *MAP_KEYS, *_DEFAULTS, *_MODELLED, *_MODELLED_OF_HPCC}
_READ |= {_STOP, "TOPOLOGY_FILE", "FLOW_FILE"}
# Keys of ns3-rdma, from which HPCC's simulator grew, that HPCC's dropped.
_NS3_RDMA = {"KMIN", "KMAX", "PMAX", "CNP_INTERVAL", "BYTE_COUNTER", "APP_START_TIME"}
# Those of what a run records, of a mode that is refused by its own key, or that ns-3 does not use.
_HARMLESS = re.compile(
    r"(.*_)?(MON|MONITOR|MONITORING|OUTPUT|TRACE|TRACING|LOG|PRINT|DEBUG|VERBOSE|ANIM)(_.*)?"
    r"|.*_INPUT_FILE|(L2|PINT|CONWEAVE|FLOWGEN|DCTCP)_.*|USE_DYNAMIC_PFC_THRESHOLD"
    r"|INT_MULTI|PAUSE_TIME|DATA_RATE|LINK_DELAY|RANDOM_SEED|LOAD"
)

_ALGORITHMS = {mode: law.upper() for law, mode in CC_MODES.items()} | {10: "HPCC-PINT"}
_LINK_DOWN_FROM_S = 2  # ns-3 counts a link's failure from this time


def is_config(text: str) -> bool:
    return re.search(rf"^[^\w\n]*+({'|'.join(_READ)})\b", text, re.I | re.M) is not None


class Config:
    """A config's `KEY value` rows. Of two with the same key the later counts, as in ns-3."""

    def __init__(self, path: PathLike, as_dcqcn: bool = False) -> None:
        self.path, self._as_dcqcn = Path(path), as_dcqcn
        self.rows = {key: Row(0, [value]) for key, value in _DEFAULTS.items()}
        rows = []
        for line, fields in read_rows(path):
            key, *glued = re.split("[=:]", fields[0], maxsplit=1)
            values = [each for each in (*glued, *fields[1:]) if each not in ("", "=", ":")]
            rows.append((key.upper(), Row(line, values)))
        self._refuse_ns3_rdma(dict(rows))
        self.rows |= {key: row for key, row in rows if key in _READ}
        self._others = {key: row for key, row in rows if key not in _READ}

    def _refuse_ns3_rdma(self, rows: dict[str, Row]) -> None:
        theirs = [key for key in rows if key in _NS3_RDMA]
        if theirs and not rows.keys() & MAP_KEYS:
            with at(self.path, rows[theirs[0]].line):
                raise InputError(
                    f"{theirs[0]} is a key of ns3-rdma, whose NIC and flow files differ from "
                    "HPCC's and are not read. Write a scenario instead: KMIN, KMAX, PMAX and "
                    "DCTCP_GAIN are kmin_kb, kmax_kb, pmax and g, and a flow's size is its packets "
                    "times their payload"
                )

    def value(self, key: str, parse: Callable[[str], T]) -> T:
        line, fields = self.rows[key]
        with at(self.path, line, key):
            if not fields:
                raise InputError("no value")
            return parse(" ".join(fields))

    @cached_property
    def law(self) -> str:
        """The law to run. Whatever else the config asks for that is not modelled is refused."""
        self._refuse_the_unmodelled(law := self._selected_law())
        return law

    def _selected_law(self) -> str:
        mode = self.value("CC_MODE", natural)
        law = next((law for law, own in CC_MODES.items() if own == mode), None)
        as_dcqcn = self._as_dcqcn or is_ignored("CC_MODE")
        if law == "dcqcn" or (law and not as_dcqcn):
            return law
        modelled = ", ".join(f"{own} ({law.upper()})" for law, own in CC_MODES.items())
        cause = f"CC_MODE {mode} selects {_ALGORITHMS.get(mode, 'no congestion control')}, "
        cause += "but it is read as DCQCN" if as_dcqcn else f"and only {modelled} are modelled"
        with at(self.path, self.rows["CC_MODE"].line), ignoring(*["CC_MODE"] * as_dcqcn):
            not_modelled("CC_MODE", cause, "pass --as-dcqcn to read the file as DCQCN")
        return "dcqcn"

    def cautions(self) -> tuple[str, ...]:
        if self.law != "hpcc" or (self.value("HAS_WIN", _flag) and self.value("VAR_WIN", _flag)):
            return ()
        return ("Without HAS_WIN 1 and VAR_WIN 1, HPCC queues more in ns-3 than is forecast.",)

    def _refuse_the_unmodelled(self, law: str) -> None:
        demands = _MODELLED | (_MODELLED_OF_HPCC if law == "hpcc" else {})
        loss = "ERROR_RATE_PER_LINK"
        self.value(loss, lambda text: refuse_loss(loss, number(text)))
        for key in [key for key in demands if key in self.rows]:
            (modelled, asked), line = demands[key], self.rows[key].line
            given = self.value(key, lambda text: number(text.partition(" ")[0]))
            if given != modelled:
                with at(self.path, line):
                    cause = f"{key} {given:g}{'' if line else ' by default'}: {asked}"
                    not_modelled(key, f"{cause} is not modelled", f"set {key} {modelled}")
        key, payload = "L2_ACK_INTERVAL", self.value("PACKET_PAYLOAD_SIZE", natural)
        if not 0 < self.value(key, natural) <= payload:
            with at(self.path, self.rows[key].line):
                not_modelled(key, "only an ACK for every packet is modelled", f"set {key} 1")
        for key, row in self._others.items():
            if _may_bear(key, row.fields):
                near = meant(key, _READ)
                with at(self.path, row.line):
                    cause = f"the key {key[:60]!r} is unknown, and may change ns-3's run"
                    not_modelled(key, cause, f"write {near} if you meant that" if near else "")

    def file(self, key: str, flag: str) -> Path:
        """ns-3 counts paths from where it was started: often the config's folder, or above it."""
        if key not in self.rows:
            with at(self.path):
                raise InputError(f"the config has no {key}; give the file with {flag}")
        named = Path(self.value(key, str).replace("\\", "/"))
        folder = self.path.parent
        for candidate in (folder / named, folder / ".." / named, named, folder / named.name):
            if candidate.is_file():
                return candidate
        with at(self.path, self.rows[key].line):
            raise InputError(f"{key} {named} does not exist; give the file with {flag}")

    def nic(self) -> Nic:
        with at(self.path):
            return Nic.named("hpcc-ns3").replace(
                payload_bytes=self.value("PACKET_PAYLOAD_SIZE", natural),
                acks_pass_pause=self.value("ACK_HIGH_PRIO", _flag),
                window_per_pair=not self.value("GLOBAL_T", _flag),
                window_scales=self.value("VAR_WIN", _flag),
            )

    def limit_us(self, origin_s: float) -> float | None:
        """When the run stops, counted from the first flow's start. Over an hour means never."""
        if _STOP not in self.rows:
            return None
        limit_us = round(self.value(_STOP, lambda text: time_us(text, "s")) - origin_s * 1e6, 4)
        if limit_us <= 0:
            with at(self.path, self.rows[_STOP].line):
                raise InputError(f"{_STOP} is not after the first flow's start, at {origin_s:g} s")
        return limit_us if limit_us <= MAX_TIME_US else None

    def with_link_down(self, fabric: Fabric, origin_s: float) -> Fabric:
        """`LINK_DOWN T A B`: the link from A to B fails T microseconds after 2 s; never, for 0."""

        def parse(text: str) -> Fabric:
            after_us, *ends = map(natural, text.split()[:3])
            if after_us == 0:
                return fabric
            if len(ends) < 2:
                raise InputError("give a time in microseconds, and the link's two nodes")
            links = np.flatnonzero((np.sort(fabric.ends) == sorted(ends)).all(axis=1)).tolist()
            if not links:
                raise InputError(f"no link joins {ends[0]} and {ends[1]}")
            at_us = max(round(after_us + (_LINK_DOWN_FROM_S - origin_s) * 1e6, 4), 0)
            return fabric.replace(schedule=(CapacityChange(at_us, tuple(links), 0.0),))

        return self.value("LINK_DOWN", parse)

    def buffer_bytes(self) -> float:
        return self.value("BUFFER_SIZE", number) * 2**20

    def knobs(self, fabric: Fabric) -> dict[str, Any]:
        """The config's setting. Keys with no default in ns-3 take the usual preset's values."""
        marking, keys, usual = (
            self.value("ENABLE_QCN", _flag),
            KNOB_KEYS[self.law],
            LAW_PRESETS[self.law][0],
        )
        preset = Setting.preset(usual, fabric)
        values: dict[str, Any] = {"law": self.law} | {
            name: float(preset[name]) for name in (*keys.values(), *THRESHOLDS)
        }
        values |= {name: self._knob(key, name) for key, name in keys.items() if key in self.rows}
        if not preset.heeds_marks:
            return values
        if not marking:
            never = Setting.preset("pfc-only", fabric).to_dict()
            values |= {name: never[name] for name in THRESHOLDS}
        elif speeds := thresholds.marking_speeds(fabric):
            values |= thresholds.from_speeds(self._ecn(speeds, fabric, values), fabric.host_gbps)
        return values

    def _knob(self, key: str, name: str) -> float:
        knob = EVERY_KNOB[name]

        def parse(text: str) -> float:
            if knob.unit == "Mb/s":
                value = round(rate_gbps(text) * 1000, 6)
            elif knob.unit == "us":
                value = time_us(text, "us")
            else:
                value = _flag(text) if knob.limits == (0, 1) else number(text)
            knob.check(value)
            return float(value)

        return self.value(key, parse)

    def _ecn(
        self, speeds: list[float], fabric: Fabric, preset: dict[str, Any]
    ) -> dict[float, thresholds.Ecn]:
        maps = {
            key: self.value(key, _read_map)
            if key in self.rows
            else {fabric.host_gbps: preset[name]}
            for key, name in MAP_KEYS.items()
        }
        whole = {key: _with_speeds(key, given, speeds) for key, given in maps.items()}
        if lacking := [key for key in maps if key in self.rows and whole[key] != maps[key]]:
            absent = sorted({gbps for key in lacking for gbps in speeds if gbps not in maps[key]})
            lines = "".join(f"\n  {map_line(key, whole[key])}" for key in lacking)
            with at(self.path, self.rows[lacking[0]].line):
                raise InputError(
                    f"the fabric has switch ports of {', '.join(f'{s:g}' for s in absent)} Gb/s, "
                    f"a speed missing from {', '.join(lacking)}. These lines add it, scaled from "
                    f"the nearest speed:{lines}"
                )
        return {gbps: thresholds.Ecn(*(whole[key][gbps] for key in MAP_KEYS)) for gbps in speeds}


def _may_bear(key: str, values: list[str]) -> bool:
    """ns-3 skips words that it does not know, so a config may hold prose. A fork's key is none."""
    has_values = values if "_" in key else re.fullmatch(r"[\d.]+", " ".join(values))
    is_key = re.fullmatch(r"[A-Z]\w*", key) and has_values
    is_off = re.match("ENABLE_|USE_", key) and values == ["0"] and not meant(key, _READ)
    return bool(is_key and not is_off and not _HARMLESS.fullmatch(key))


def _flag(text: str) -> bool:
    words = {"true": True, "false": False}
    return words[text.lower()] if text.lower() in words else number(text) != 0


def _read_map(text: str) -> dict[float, float]:
    """The count rules, as it does in ns-3."""
    count, *pairs = with_units(text.split()) or [""]
    if not 0 < 2 * natural(count) <= len(pairs):
        raise InputError(f"it counts {count} speeds, but has {len(pairs) // 2} `rate value` pairs")
    return {rate_gbps(pairs[2 * i]): number(pairs[2 * i + 1]) for i in range(natural(count))}


def _with_speeds(key: str, given: dict[float, float], speeds: list[float]) -> dict[float, float]:
    """The map with any other of these speeds, scaled from the nearest that it has."""

    def guess(gbps: float) -> float:
        near = min(given, key=lambda each: abs(each - gbps))
        return given[near] if key == "PMAX_MAP" else round(given[near] * gbps / near)

    return {gbps: guess(gbps) for gbps in speeds} | given


def map_line(key: str, by_gbps: dict[float, float]) -> str:
    pairs = (f"{gbps * 1e9:.0f} {value:.12g}" for gbps, value in sorted(by_gbps.items()))
    return f"{key} {len(by_gbps)} {' '.join(pairs)}"
