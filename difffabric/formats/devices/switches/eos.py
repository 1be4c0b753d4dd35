"""Arista EOS: thresholds under a `tx-queue`, of a QoS profile or of an interface."""

import math
import re
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property

from difffabric import units
from difffabric.fabric.pfc import Pfc
from difffabric.fabric.topology import Fabric
from difffabric.formats.devices.plan import UNCONFIRMED, comment
from difffabric.formats.devices.switches.indented import BANDWIDTH, Indented, with_modes
from difffabric.formats.devices.switches.switch import (
    GIVE_THRESHOLDS,
    QUEUES,
    Balancing,
    DropsError,
    Key,
    LackError,
    Queue,
    Statements,
    Wanted,
    by_holder,
    expanded,
    shaped,
)
from difffabric.formats.devices.thresholds import Profile

_ECN = "random-detect ecn"
_PFC = "priority-flow-control"
_WATCHDOG = f"{_PFC} pause watchdog"
_BUFFERS = "platform trident mmu queue profile"


class Eos(Indented):
    """A queue's place is a profile or an interface, and a `tx-queue` in it."""

    system = "eos"
    pfc_words = f"`{_PFC} on` and a `no-drop` priority"
    replaceable = re.compile(rf"{_ECN}(?= minimum)|{BANDWIDTH}")
    indent = "   "
    marking, chance_word = _ECN, "max-mark-probability"
    usual_unit = "bytes"  # sources leave open whether a kbyte has 1000 of them
    limits_bytes = (1, 256_000_000)
    save = ("show running-config",)
    verify = (
        "show running-config section random-detect",
        comment(f"That is {UNCONFIRMED}. Then confirm the session, as its file says.", "!"),
    )

    @staticmethod
    def recognizes(text: str) -> bool:
        signs = rf"(uc-)?tx-queue[ \t]+\d|qos[ \t]+profile[ \t]|{_PFC} priority \d|! device: .*EOS"
        return bool(re.search(rf"(?m)^[ \t]*+({signs})", text))

    def ports(self) -> list[str]:
        return self.listed_ports

    def _modes_of(self, interface: str) -> list[Key]:
        """Where an interface's QoS is set: on itself, which prevails, and in its profile."""
        own = (f"interface {interface}",)
        return [own, *((f"qos profile {p}",) for p in self.matches(own, r"service-profile (\S+)"))]

    def _modes(self, port: str) -> list[Key]:
        return list(dict.fromkeys(self._modes_of(self.channel(port)) + self._modes_of(port)))

    def bundle(self, port: str) -> str:
        channel = self.channel(port)
        is_set = self.matches((f"interface {channel}",), r"(service-profile|(uc-)?tx-queue) .*")
        return channel if is_set else port

    def gbps(self, port: str) -> float | None:
        speed = self.first([(f"interface {port}",)], r"speed (?:forced |auto )?(\d+)g.*")
        return float(speed) if speed else None

    @cached_property
    def _global(self) -> str:
        """The statements for the whole switch that bear on RoCE."""
        return "\n".join(self.matches((), rf"((?:{_PFC}|qos map|qos random|platform|ip hard).*)"))

    def _no_drop(self, modes: Sequence[Key]) -> list[int]:
        switch = self.first(modes, rf"({_PFC} (?:mode )?o(?:n|ff)|no {_PFC}(?: mode)?(?: on)?)")
        if not re.fullmatch(f"{_PFC}.* on", switch) or f"{_PFC} all off" in self._global:
            return []
        said = [x for mode in modes[::-1] for x in self.matches(mode, rf"{_PFC} priority (.+drop)")]
        kinds = {each: line.split()[-1] for line in said for each in expanded(line)}
        return [priority for priority, kind in kinds.items() if kind == "no-drop"]

    def lossless(self) -> list[int]:
        modes = [*map(self._modes, self.ports())]
        modes = modes or [[(name,)] for name in self.matches((), r"(qos profile \S+)")]
        return sorted({priority for each in modes for priority in self._no_drop(each)})

    def lossless_queues(self, port: str) -> list[int]:
        return [self.queue_of(port, each) for each in self._no_drop(self._modes(port))]

    def queue_of(self, port: str, priority: int) -> int:
        for source, to in (("cos", "traffic-class"), ("traffic-class", "(?:uc-)?tx-queue")):
            maps = re.findall(rf"(?m)^qos map {source} ([\d ,-]+) to {to} (\d)$", self._global)
            to_new = {each: int(new) for old, new in maps for each in expanded(old)}
            priority = to_new.get(priority, priority)  # of two lines, the later prevails
        return priority

    @cached_property
    def _has_unicast_queues(self) -> bool:
        return any(key[-1].startswith("uc-tx-queue") for key in self.statements)

    def _places(self, port: str, number: int) -> list[Key]:
        spellings = [f"uc-tx-queue {number}", f"tx-queue {number}"]
        spellings = spellings if self._has_unicast_queues else spellings[::-1]
        return [(*mode, queue) for mode in self._modes(port) for queue in spellings]

    def place(self, port: str, number: int) -> Key:
        """Where it marks. New marking goes where the queue is set, in a profile if it has one."""
        places, own = self._places(port, number), f"interface {self.bundle(port)}"
        in_profile = [place for place in places if place[0].startswith("qos profile")]
        free = in_profile or [place for place in places if place[0] == own]
        present = [place for place in free if place in self.statements]
        return (*filter(self.marks, places), *present, *free)[0]

    def scheduling(self, queue: Queue) -> list[Key]:
        return self._places(queue.port, queue.number)

    def weight(self, queue: Queue) -> float | None:
        """Queues are strict, but for one that says `no priority` and all below it."""
        for number in range(queue.number, len(QUEUES)):
            places = self._places(queue.port, number)
            if self.first(places, "(no priority|priority strict)") == "no priority":
                return self.percent(queue)
        return math.inf

    def marking_lines(self, place: Key) -> list[str]:
        return self.matches(place, rf"({_ECN} (?!count|delay).*)")

    def profiles(self) -> dict[str, Key]:
        places = [key[:-1] for key in self.statements if key[-1] == _ECN and len(key) == 3]
        return {f"{place[0].split(maxsplit=2)[-1]} {place[1]}": place for place in places}

    def pfc(self, queue: Queue) -> Pfc:
        modes = self._modes(queue.port)
        default = re.search(rf"{_WATCHDOG} default timeout (\S+)", self._global)
        seconds = self.first(modes, rf"{_WATCHDOG} port timer timeout (\S+).*")
        seconds = seconds or (default[1] if default else "0")
        if self.first(modes, rf"(no {_WATCHDOG}|{_WATCHDOG} port action notify-only)"):
            seconds = "0"
        applied = [(name,) for name in re.findall(rf"({_BUFFERS} \S+) apply", self._global)]
        share = self.first(applied, r"ingress threshold (\d+(?:/\d+)?)")
        watchdog_us = 1e6 * units.number(seconds) or None
        return Pfc(units.share(share) if share else None, watchdog_us=watchdog_us)

    def lacks(self, queue: Queue, fabric: Fabric) -> Iterator[LackError]:
        yield from self.averaging(queue.place)
        places = [queue.place, *self._places(queue.port, queue.number)]
        if not self.marks(queue.place) and (line := self.first(places, "(random-detect drop .*)")):
            yield DropsError("drop", line)
        modes = [*places, *self._modes(queue.port)]
        if line := self.first(modes, f"({_ECN} delay .*)"):
            cause = f"`{line}` marks by each packet's delay, and that is not modelled"
            yield LackError("delay", cause, f"{GIVE_THRESHOLDS}, in place of this file")
        if line := self.first(modes, "(shape rate .*)"):
            yield shaped("shape", line)
        if whole := re.search(rf"qos {_ECN} global-buffer .*", self._global):
            cause = f"`{whole[0]}` marks by the whole buffer's use, and that is not modelled"
            yield LackError("global-buffer", cause)

    def balancing(self) -> Balancing | None:
        is_on = "load-balance distribution dynamic" in self._global
        return Balancing("load-balance", per_packet=False) if is_on else None

    def changed(self, wanted: Wanted, fabric: Fabric) -> Statements:
        """Ports that want other thresholds than their profile's get them on the interface."""
        new = dict(self.statements)
        for usual, others in by_holder(wanted):
            for place, change in usual:
                new |= with_modes((*place, _ECN), self.rewritten(place, change))
            for changes, queues in others.items():
                for port, (place, change) in ((q.port, each) for q in queues for each in changes):
                    line = self.rewritten(place, change)
                    new |= with_modes((f"interface {port}", place[1], _ECN), line)
        return new

    def by_hand(self, profile: Profile, number: int) -> str:
        where = f"the QoS profile that {profile.ports} have, under tx-queue {number}"
        return f"In {where}, put {self.line_for(profile)}."

    def session(self, lines: Sequence[str]) -> tuple[list[str], list[str]]:
        """Each session has a name of its own, as a switch remembers those that are completed."""
        session = f"configure session difffabric-{zlib.crc32(' '.join(lines).encode()):08x}"
        notes = [
            f"It reverts in 10 minutes, unless you confirm it: `{session} commit`.",
            "It is lost at a reload, until `copy running-config startup-config`.",
            f"These two, the session, its timer and each `no` are {UNCONFIRMED}.",
        ]
        return notes, [session, *lines, "commit timer 00:10:00"]
