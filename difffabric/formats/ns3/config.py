"""Config files of HPCC's ns-3 simulator and of SimAI, ASTRA-sim and ConWeave, which build on it."""

import re
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from difffabric.control.knobs import THRESHOLDS
from difffabric.control.laws import EVERY_KNOB, LAW_PRESETS
from difffabric.control.nic import Nic
from difffabric.control.setting import Setting
from difffabric.errors import InputError, at, warn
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

T = TypeVar("T")


_ALGORITHMS = {mode: law.upper() for law, mode in CC_MODES.items()} | {10: "HPCC-PINT"}
_LINK_DOWN_FROM_S = 2  # ns-3 counts a link's failure from this time


def is_config(text: str) -> bool:
    return re.search(rf"^[^\w\n]*+({'|'.join(READ)})\b", text, re.I | re.M) is not None


class Config:
    """A config's `KEY value` rows. Whatever it asks for that is not modelled is refused."""

    def __init__(self, path: PathLike, as_dcqcn: bool = False) -> None:
        self.path = Path(path)
        self.rows = {key: Row(0, [value]) for key, value in DEFAULTS.items()}
        rows = []
        for line, fields in read_rows(path):
            key, *glued = re.split("[=:]", fields[0], maxsplit=1)
            values = [each for each in (*glued, *fields[1:]) if each not in ("", "=", ":")]
            rows.append((key.upper(), Row(line, values)))
        self._refuse_ns3_rdma(dict(rows))
        for key, row in rows:
            self._add(key, row)
        self.law, self.cautions = self._law(as_dcqcn)
        self._refuse_the_unmodelled()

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

    def _add(self, key: str, row: Row) -> None:
        place = f"{self.path}, line {row.line}"
        if key in READ:
            earlier = self.rows.get(key, Row(0, []))
            if earlier.line and earlier.fields != row.fields:
                warn(f"{place}: {key} is also on line {earlier.line}; the later one is read")
            self.rows[key] = row
        elif not HARMLESS.fullmatch(key):
            near = get_close_matches(key, READ, n=1, cutoff=0.75)
            hint = f"; did you mean {near[0]}?" if near else ""
            warn(f"{place}: ignoring the unknown key {key[:60]!r}{hint}")

    def value(self, key: str, parse: Callable[[str], T]) -> T:
        line, fields = self.rows[key]
        with at(self.path, line, key):
            if not fields:
                raise InputError("no value")
            return parse(" ".join(fields))

    def _law(self, as_dcqcn: bool) -> tuple[str, tuple[str, ...]]:
        """The law to run, and what a verdict must repeat about it."""
        mode = self.value("CC_MODE", natural)
        law = next((law for law, own in CC_MODES.items() if own == mode), None)
        selects = f"CC_MODE {mode} selects {_ALGORITHMS.get(mode, 'no congestion control')}"
        if as_dcqcn and law != "dcqcn":
            caution = f"{selects}, but the config was read as DCQCN: set CC_MODE 1 to run the same."
            return "dcqcn", (caution,)
        if law is None:
            modelled = ", ".join(f"{own} ({law.upper()})" for law, own in CC_MODES.items())
            with at(self.path, self.rows["CC_MODE"].line):
                raise InputError(
                    f"{selects}, and only the modes {modelled} are modelled; "
                    "pass --as-dcqcn to read the file as DCQCN all the same"
                )
        if law != "hpcc":
            return law, ()
        cautions = {
            "HPCC ran with one rate, not one for each hop: add MULTI_RATE 0 to run the same.": (
                "MULTI_RATE" not in self.rows
            ),
            "Without HAS_WIN 1 and VAR_WIN 1, HPCC queues more in ns-3 than is forecast.": not (
                self.value("HAS_WIN", _flag) and self.value("VAR_WIN", _flag)
            ),
        }
        return law, tuple(text for text, applies in cautions.items() if applies)

    def _refuse_the_unmodelled(self) -> None:
        self.value("ERROR_RATE_PER_LINK", ns3_units.refuse_loss)
        demands = MODELLED | (MODELLED_OF_HPCC if self.law == "hpcc" else {})
        for key in [key for key in demands if key in self.rows]:
            modelled, asked = demands[key]
            given = self.value(key, lambda text: number(text.partition(" ")[0]))
            if given != modelled:
                with at(self.path, self.rows[key].line):
                    raise InputError(f"{key} {given:g}: {asked} is not modelled; set {modelled}")

    def file(self, key: str, flag: str) -> Path:
        """ns-3 counts paths from where it was started: often the config's folder, or above it."""
        if key not in self.rows:
            with at(self.path):
                raise InputError(f"the config has no {key}; give the file with {flag}")
        named = Path(self.value(key, str).replace("\\", "/"))
        folder = self.path.parent
        for candidate in (folder / named, folder / ".." / named, named):
            if candidate.is_file():
                return candidate
        if (folder / named.name).is_file():
            warn(f"{self.path}: {named} does not exist; reading {folder / named.name} instead")
            return folder / named.name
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
        needed = (*keys, *MAP_KEYS) if preset.heeds_marks else keys
        if missing := [key for key in needed if key not in self.rows]:
            warn(f"{self.path}: no {', '.join(missing)}; taking the {usual} preset's values")
        if not preset.heeds_marks:
            return values
        if not marking:
            warn(f"{self.path}: ENABLE_QCN 0 turns marking off, so the thresholds are pfc-only's")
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


def _flag(text: str) -> bool:
    words = {"true": True, "false": False}
    return words[text.lower()] if text.lower() in words else number(text) != 0
