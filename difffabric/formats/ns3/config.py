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
from difffabric.formats.ns3 import units as ns3_units
from difffabric.formats.ns3.ecn_maps import MAP_KEYS, map_line, read_map, with_speeds
from difffabric.formats.ns3.keys import (
    DEFAULTS,
    HARMLESS,
    MODELLED,
    MODELLED_OF_HPCC,
    NS3_RDMA,
    READ,
    STOP,
)
from difffabric.formats.ns3.laws import CC_MODES, KNOB_KEYS
from difffabric.formats.ns3.units import rate_gbps
from difffabric.formats.text.rows import Row, read_rows
from difffabric.scenario import MAX_TIME_US
from difffabric.units import natural, number, time_us
from difffabric.unmodelled import ignoring, is_ignored, not_modelled

T = TypeVar("T")


_ALGORITHMS = {mode: law.upper() for law, mode in CC_MODES.items()} | {10: "HPCC-PINT"}
_LINK_DOWN_FROM_S = 2  # ns-3 counts a link's failure from this time


def is_config(text: str) -> bool:
    return re.search(rf"^[^\w\n]*+({'|'.join(READ)})\b", text, re.I | re.M) is not None


class Config:
    """A config's `KEY value` rows. Of two with the same key the later counts, as in ns-3."""

    def __init__(self, path: PathLike, as_dcqcn: bool = False) -> None:
        self.path, self._as_dcqcn = Path(path), as_dcqcn
        self.rows = {key: Row(0, [value]) for key, value in DEFAULTS.items()}
        rows = []
        for line, fields in read_rows(path):
            key, *glued = re.split("[=:]", fields[0], maxsplit=1)
            values = [each for each in (*glued, *fields[1:]) if each not in ("", "=", ":")]
            rows.append((key.upper(), Row(line, values)))
        self._refuse_ns3_rdma(dict(rows))
        self.rows |= {key: row for key, row in rows if key in READ}
        self._others = {key: row for key, row in rows if key not in READ}

    def _refuse_ns3_rdma(self, rows: dict[str, Row]) -> None:
        theirs = [key for key in rows if key in NS3_RDMA]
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
        demands = MODELLED | (MODELLED_OF_HPCC if law == "hpcc" else {})
        loss = "ERROR_RATE_PER_LINK"
        self.value(loss, lambda text: ns3_units.refuse_loss(loss, number(text)))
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
                near = meant(key, READ)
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
        if STOP not in self.rows:
            return None
        limit_us = round(self.value(STOP, lambda text: time_us(text, "s")) - origin_s * 1e6, 4)
        if limit_us <= 0:
            with at(self.path, self.rows[STOP].line):
                raise InputError(f"{STOP} is not after the first flow's start, at {origin_s:g} s")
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
            key: self.value(key, read_map) if key in self.rows else {fabric.host_gbps: preset[name]}
            for key, name in MAP_KEYS.items()
        }
        whole = {key: with_speeds(key, given, speeds) for key, given in maps.items()}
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
    is_off = re.match("ENABLE_|USE_", key) and values == ["0"] and not meant(key, READ)
    return bool(is_key and not is_off and not HARMLESS.fullmatch(key))


def _flag(text: str) -> bool:
    words = {"true": True, "false": False}
    return words[text.lower()] if text.lower() in words else number(text) != 0
