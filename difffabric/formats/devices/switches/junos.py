"""Junos: `class-of-service`, in braces or as `set` commands. Thresholds are shares of a buffer."""

import math
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Self

from difffabric.errors import InputError, warn
from difffabric.fabric.pfc import Pfc
from difffabric.fabric.topology import Fabric
from difffabric.files import PathLike
from difffabric.formats.devices.plan import UNCONFIRMED, comment, on_grid, script
from difffabric.formats.devices.switches.junos_text import TOP, active_lines, applied_groups
from difffabric.formats.devices.switches.switch import (
    GIVE_THRESHOLDS,
    ROCE_CLASS,
    Balancing,
    Change,
    Key,
    LackError,
    Queue,
    Statements,
    Switch,
    Wanted,
    Weights,
    by_holder,
    check_one_switch,
    configuration_text,
    is_ours,
    new_name,
    shaped,
    unused_name,
)
from difffabric.formats.devices.thresholds import Ecn, Profile
from difffabric.units import natural
from difffabric.units import number as parse

_OTHER = "/"  # heads the keys of the few statements that are read from outside `class-of-service`
_POINTS = ("fill-level", "drop-probability")
_PFC = "congestion-notification-profile"
_ECN = "explicit-congestion-notification"
_VALUED = (
    *("drop-profile", "scheduler", "scheduler-map", "queue-num", "pfc-priority", _PFC),
    *("output-traffic-control-profile", "dynamic-threshold", "poll-interval", "detection"),
)
# RoCE's loss priority is low. Older QFX switches have no `any`.
_LOW_LOSS = ("drop-profile-map", "loss-priority", "low", "protocol", "any", "drop-profile")
_RATE = ("transmit-rate", "percent")
_SECTIONS = "drop-profiles|schedulers|scheduler-maps"
_BUILT_IN = {"fcoe": 3, "no-loss": 4}  # lossless classes that need no statement


class Junos(Switch):
    """Keys leave out `class-of-service`. A queue's place is a scheduler map and a class."""

    system = "junos"
    marking_word = "drop-profile"
    pfc_words = f"a `no-loss` class, and a `{_PFC}` on its ports"
    binds_unseen = False
    suffix = ".set"
    save = ("show configuration | display set",)
    verify = (
        f"show configuration {TOP}",
        "configure",
        "commit and-quit",
        comment(f"That commit confirms the change. The first line is {UNCONFIRMED}."),
    )

    @staticmethod
    def recognizes(text: str) -> bool:
        signs = rf"set\s+(groups\s+\S+\s+)?{TOP}\s|({TOP}|{_SECTIONS})\s*\{{"
        return bool(re.search(rf"(?m)^[ \t]*+({signs})", text))

    @classmethod
    def read(cls, path: PathLike) -> Self:
        text = configuration_text(path)
        lines, inherited = list(active_lines(text)), Statements()
        check_one_switch(words[-1] for words in lines if words[:2] == ("system", "host-name"))
        for group in applied_groups(lines):
            inherited = _statements(group) | inherited
        own = _statements(lines)
        if _PFC in text or any(words[0] == "version" for words in lines):
            own[_OTHER, "shows-pfc"] = ""
        return cls(own, str(path), is_ours(text), inherited)

    @property
    def hostname(self) -> str:
        return self.row(_OTHER).get("host-name", "")

    @cached_property
    def _bound(self) -> list[str]:
        """The ports and patterns that have a scheduler map or PFC, the most particular first."""
        words = {"scheduler-map", "output-traffic-control-profile", _PFC}
        names = dict.fromkeys(key[0] for key in self.under("interfaces") if key[-1] in words)
        return sorted(names, key=lambda name: ("*" in name, -len(name)))

    @cached_property
    def _patterns(self) -> list[str]:
        return [name for name in self._bound if "*" in name]

    def ports(self) -> list[str]:
        members = self.row(_OTHER, "802.3ad")
        bundles = set(members.values())
        own = [name for name in self._bound if not (name in bundles or (members and name == "ae*"))]
        return list(dict.fromkeys([*own, *(port for port in members if self._rows(port))]))

    def own_name(self, cabled: str) -> str | None:
        name = cabled.lower().removesuffix(".0")
        return super().own_name(cabled) or (name if self._rows(name) else None)

    def _rows_of(self, interface: str) -> Statements:
        rows: Statements = {}
        for name in [*(p for p in self._patterns[::-1] if fnmatchcase(interface, p)), interface]:
            rows |= self.under("interfaces", name)
        return rows

    def _ae(self, port: str) -> str:
        return self.under(_OTHER, "802.3ad").get((port,), port)

    def _rows(self, port: str) -> Statements:
        """What is set on a port: by a pattern, by name, or by its bundle, which prevails."""
        return self._rows_of(port) | self._rows_of(self._ae(port))

    def bundle(self, port: str) -> str:
        return self._ae(port) if ("scheduler-map",) in self._rows_of(self._ae(port)) else port

    @cached_property
    def _classes(self) -> dict[str, dict[str, str]]:
        used = {key[2] for key in self.under("scheduler-maps") if key[2:]}
        rows = {c: {"queue-num": str(n), "no-loss": ""} for c, n in _BUILT_IN.items() if c in used}
        path = ("forwarding-classes", "class")
        return rows | {name: self.row(*path, name) for name in self.names(*path)}

    @cached_property
    def _no_loss(self) -> dict[int, int]:
        """The priority of each lossless queue."""
        rows = [row for row in self._classes.values() if {"no-loss", "queue-num"} <= row.keys()]
        return {
            natural(r["queue-num"]): natural(r.get("pfc-priority", r["queue-num"])) for r in rows
        }

    def _pfc_rows(self, port: str) -> Statements:
        return self.under(_PFC, self._rows(port).get((_PFC,), ""))

    def lossless_queues(self, port: str) -> list[int]:
        """Part of a configuration may leave the congestion notification profiles out."""
        rows, is_bound = self._pfc_rows(port), (_PFC,) in self._rows(port)
        pauses = any("pfc" in key for key in rows) if rows else is_bound
        return list(self._no_loss) if pauses or "shows-pfc" not in self.row(_OTHER) else []

    def lossless(self) -> list[int]:
        is_on = any(map(self.lossless_queues, self.ports() or [""]))
        return sorted(set(self._no_loss.values())) if is_on else []

    def queue_of(self, port: str, priority: int) -> int:
        return next((n for n, each in self._no_loss.items() if each == priority), priority)

    def weight(self, queue: Queue) -> float | None:
        rows = self.under("schedulers", self._scheduler(queue.place)) if queue.place[1:] else {}
        if ("priority", "strict-high") in rows:
            return math.inf
        return parse(rows[_RATE]) if _RATE in rows else None

    def weighted(self, weights: Weights) -> Statements:
        """Copies of the schedulers, which other classes may share."""
        new, taken = dict(self.statements), set(self.names("schedulers"))
        for place, weight in {queue.place: weight for queue, weight in weights}.items():
            taken.add(name := unused_name(f"DIFFFABRIC_W{weight}", taken))
            rows = self.under("schedulers", self._scheduler(place)) | {_RATE: str(weight)}
            new |= {("schedulers", name, *key): value for key, value in rows.items()}
            new["scheduler-maps", place[0], "forwarding-class", place[1], "scheduler"] = name
        return new

    def place(self, port: str, number: int) -> Key:
        rows = self._rows(port)
        maps = [value for key, value in rows.items() if key[-1] == "scheduler-map"]
        maps += [
            self.row("traffic-control-profiles", value).get("scheduler-map", "")
            for key, value in rows.items()
            if key[-1] == "output-traffic-control-profile"
        ]
        classes = [
            name for name, row in self._classes.items() if row.get("queue-num") == str(number)
        ]
        if not self._classes and maps and number == ROCE_CLASS:
            classes = self.names("scheduler-maps", maps[0], "forwarding-class")
        places = [(name, each) for name in maps or [""] for each in classes or [""]]
        return (*filter(self.marks, places), *filter(self._scheduler, places), *places)[0]

    def _scheduler(self, place: Key) -> str:
        return self.row("scheduler-maps", place[0], "forwarding-class", place[1]).get(
            "scheduler", ""
        )

    def _drop_map(self, place: Key) -> tuple[Key, str]:
        """The scheduler's statement for packets of low loss priority, and the profile in it."""
        rows = self.under("schedulers", self._scheduler(place))
        maps = [k for k in rows if k[-1] == "drop-profile" and k[2:3] in (("low",), ("any",))]
        key = min(maps, key=lambda key: key[2] != "low", default=_LOW_LOSS)
        return key, rows.get(key, "")

    def _drop_profile(self, place: Key) -> str:
        """A drop profile that no scheduler map reaches is a place by itself."""
        return place[0] if len(place) == 1 else self._drop_map(place)[1]

    def marks(self, place: Key) -> bool:
        is_on = len(place) == 1 or _ECN in self.row("schedulers", self._scheduler(place))
        return is_on and bool(self._drop_profile(place))

    def profiles(self) -> dict[str, Key]:
        places: list[Key] = [(key[0], key[2]) for key in self.under("scheduler-maps") if key[2:]]
        if not places:
            return {name: (name,) for name in self.names("drop-profiles")}
        return {f"{self._drop_profile(p)} in {' '.join(p)}": p for p in places if self.marks(p)}

    def _ramp(self, place: Key) -> tuple[float, float, float]:
        """The fill levels at which marking starts and is at its most, and that probability."""
        name = self._drop_profile(place)
        row = self.row("drop-profiles", name, "interpolate")
        fill, chance = (sorted(map(parse, row.get(key, "").split())) for key in _POINTS)
        points = list(zip(fill, chance, strict=True)) if len(fill) == len(chance) else []
        while points[2:] and points[1][1] == 0:
            points.pop(0)
        while points[2:] and points[-2][1] == 100:
            points.pop()
        slopes = {round((d - b) / max(c - a, 1e-9), 6) for (a, b), (c, d) in pairwise(points)}
        if len(slopes) != 1 or points[0][1]:
            cause = f"the drop profile {name!r} is no straight line from 0 by `interpolate`"
            raise LackError("drop-profiles", f"{cause}, as the model's is", GIVE_THRESHOLDS)
        return points[0][0], points[-1][0], points[-1][1]

    def ecn(self, place: Key, gbps: float, fabric: Fabric) -> Ecn:
        low, high, percent = self._ramp(place)
        return Ecn(low * _percent_kb(fabric), high * _percent_kb(fabric), percent / 100)

    @cached_property
    def _lossless_buffer(self) -> dict[str, str]:
        return self.row("shared-buffer", "ingress", "buffer-partition", "lossless")

    def pfc(self, queue: Queue) -> Pfc:
        rows = self._pfc_rows(queue.port)
        said = self._lossless_buffer | {key[-1]: value for key, value in rows.items()}
        share, watchdog_us = None, None
        if level := said.get("dynamic-threshold"):
            share = 2.0 ** (min(natural(level), 10) - 7)
            warn(
                f"{Path(self.source).name}: dynamic-threshold {level} is read as {share:g} times "
                "the free buffer, which no source of ours confirms"
            )
        if any("pfc-watchdog" in key for key in rows):
            watchdog_us = (
                1000 * parse(said.get("poll-interval", 100)) * parse(said.get("detection", 2))
            )
        return Pfc(share, watchdog_us=watchdog_us)

    def lacks(self, queue: Queue, fabric: Fabric) -> Iterator[LackError]:
        scheduler = self._scheduler(queue.place) if queue.place[1:] else ""
        for key in (*self.under("schedulers", scheduler), *self._rows(queue.port)):
            if key[0] == "shaping-rate" or (key[0], key[-1]) == ("transmit-rate", "exact"):
                yield shaped(key[0], " ".join(key))

    def balancing(self) -> Balancing | None:
        modes = self.names(_OTHER, "ecmp-dlb")
        return Balancing("ecmp-dlb", "per-packet" in modes) if modes else None

    def rounded(self, change: Change, fabric: Fabric) -> Change:
        def size(name: str, kb: float | None, least: int) -> float | None:
            if kb is None:
                return None
            unit = _percent_kb(fabric)
            return unit * on_grid(f"{name} in % of queue_buffer", kb / unit, least, least + 99)

        low, high = size("kmin_kb", change.kmin_kb, 0), size("kmax_kb", change.kmax_kb, 1)
        if high is not None and high == low:  # the two points must differ
            high += _percent_kb(fabric)
        return Change(low, high, super().rounded(Change(pmax=change.pmax), fabric).pmax)

    def changed(self, wanted: Wanted, fabric: Fabric) -> Statements:
        """Lossy classes may share a drop profile or a scheduler, so both are copied."""
        new = dict(self.statements)
        taken = {name for section in _SECTIONS.split("|") for name in self.names(section)}
        speeds = {(queue.place, change): queue.gbps for queue, change in wanted}

        def schedule(in_map: str, place: Key, change: Change) -> None:
            if not all(place):
                raise InputError("RoCE's class has no scheduler map on its ports; bind one first")
            taken.add(name := new_name(speeds[place, change], taken))
            ramp = self._ramp(place) if None in change else (0, 0, 0)
            new.update(_drop_profile(name, ramp, change, fabric))
            rows = self.under("schedulers", self._scheduler(place))
            rows = rows | {self._drop_map(place)[0]: name, (_ECN,): ""}
            new.update({("schedulers", name, *key): value for key, value in rows.items()})
            new["scheduler-maps", in_map, "forwarding-class", place[1], "scheduler"] = name

        for usual, others in by_holder(wanted):
            for place, change in usual:
                schedule(place[0], place, change)
            for changes, queues in others.items():
                taken.add(copy := new_name(queues[0].gbps, taken))
                rows = self.under("scheduler-maps", queues[0].place[0])
                new |= {("scheduler-maps", copy, *key): value for key, value in rows.items()}
                for place, change in changes:
                    schedule(copy, place, change)
                for port in (queue.port for queue in queues):
                    if ("scheduler-map",) not in (rows := self._rows_of(port)):
                        raise InputError(
                            f"{port} needs other thresholds: give it its own map first"
                        )
                    # A port's own statement may hide the pattern's, so the rest goes with it.
                    rows = {
                        k: v for k, v in rows.items() if k not in self.under("interfaces", port)
                    }
                    rows[("scheduler-map",)] = copy
                    new |= {("interfaces", port, *key): value for key, value in rows.items()}
        return new

    def defined(self, profiles: Sequence[Profile], number: int, fabric: Fabric) -> Statements:
        new: Statements = {}
        for profile in profiles:
            new |= _drop_profile(profile.name, (0, 0, 0), Change(*profile.ecn), fabric)
        return new

    def by_hand(self, profile: Profile, number: int) -> str:
        return (
            f"Name {profile.name} in the drop-profile-map of queue {number}'s scheduler on "
            f"{profile.ports}, which must have {_ECN}."
        )

    def commands(self, old: Statements, new: Statements, notes: Sequence[str]) -> dict[str, str]:
        """Only our own objects go whole: another may hold statements that were not read."""
        kept = {key[:depth] for key in new for depth in (2, 4)}

        def deleted(key: Key) -> Key:
            if key[1].startswith("DIFFFABRIC_") and key[:2] not in kept:
                return key[:2]
            return key[:4] if key[0] == "scheduler-maps" and key[:4] not in kept else key

        gone = [deleted(key) for key in old if key not in new]
        lines = [f"delete {TOP} {_spelt(key)}" for key in dict.fromkeys(gone)]
        for key, value in new.items():
            if old.get(key) != value:
                shown = f"[ {value} ]" if key[-1] in _POINTS else _spelt([value] * bool(value))
                lines.append(f"set {TOP} {_spelt(key)} {shown}".rstrip())
        notes = [*notes, f"It reverts in 10 minutes unless confirmed. `delete` is {UNCONFIRMED}."]
        if not lines:
            return {self.suffix: script(comment("Nothing to change."))}
        return {self.suffix: script(*map(comment, notes), "configure", *lines, "commit confirmed")}


def _percent_kb(fabric: Fabric) -> float:
    if fabric.queue_bytes is None:
        raise InputError(
            "Junos gives thresholds in percent of a queue's buffer, and nothing gives its size: "
            'add `queue_buffer = "4 MB"`, with your own size, under [fabric.ecn]'
        )
    return fabric.queue_bytes / 100_000


def _drop_profile(name: str, ramp: Sequence[float], change: Change, fabric: Fabric) -> Statements:
    units = (_percent_kb(fabric), _percent_kb(fabric), 0.01)
    parts = zip(ramp, change, units, strict=True)
    low, high, percent = (round(old if new is None else new / unit) for old, new, unit in parts)
    if low >= high:
        raise InputError(f"both thresholds would be {low}% of queue_buffer; set them further apart")
    path = ("drop-profiles", name, "interpolate")
    return {(*path, "fill-level"): f"{low} {high}", (*path, "drop-probability"): f"0 {percent}"}


def _spelt(words: Sequence[str]) -> str:
    """In double quotes the CLI takes any name as text."""
    if odd := [word for word in words if not word.isprintable() or re.search(r'["\\]', word)]:
        raise InputError(f"{odd[0]!r} cannot stand as a name in a command")
    return " ".join(word if re.fullmatch(r"[\w/.:*-]+", word) else f'"{word}"' for word in words)


def _statements(lines: Sequence[Key]) -> Statements:
    statements: Statements = {}
    for top, *words in lines:
        if "apply-groups" in words or "apply-groups-except" in words or not words:
            continue
        if top == TOP:
            _add(statements, words)
        elif (top, words[0]) == ("system", "host-name"):
            statements[_OTHER, "host-name"] = words[-1]
        elif top == "interfaces" and words[2:3] == ["802.3ad"] and words[-1].startswith("ae"):
            statements[_OTHER, "802.3ad", words[0]] = words[-1]
        elif top == "forwarding-options" and words[1:2] == ["ecmp-dlb"]:
            statements[_OTHER, "ecmp-dlb", (*words, "")[2]] = ""
    return statements


def _add(statements: Statements, words: list[str]) -> None:
    if words[:2] == ["forwarding-classes", "queue"] and words[3:]:  # the older form
        statements["forwarding-classes", "class", words[3], "queue-num"] = words[2]
    elif words[:2] == ["forwarding-classes", "class"]:  # several attributes share a line
        for word, value in zip(words[3:], [*words[4:], ""], strict=False):
            if word in (*_VALUED, "no-loss"):
                statements[*words[:3], word] = value if word in _VALUED else ""
    elif words[2:3] == ["interpolate"] and words[3:]:
        key = (*words[:3], words[3])
        for word in words[3:]:
            if word in _POINTS:
                key = (*words[:3], word)
            else:
                statements[key] = f"{statements.get(key, '')} {word}".strip()
    elif words[2:] and (words[-2] in _VALUED or tuple(words[-3:-1]) == _RATE):
        statements[tuple(words[:-1])] = words[-1]
    else:
        statements[tuple(words)] = ""
