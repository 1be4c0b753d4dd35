"""Cisco NX-OS: thresholds under a class of a queuing policy, of the system or of an interface."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from difffabric.errors import InputError
from difffabric.fabric.pfc import Pfc
from difffabric.fabric.topology import Fabric
from difffabric.formats.devices.plan import UNCONFIRMED, comment
from difffabric.formats.devices.switches.indented import BANDWIDTH, Indented, with_modes
from difffabric.formats.devices.switches.switch import (
    Balancing,
    DropsError,
    Key,
    LackError,
    Queue,
    Statements,
    Wanted,
    by_holder,
    expanded,
    new_name,
    shaped,
)
from difffabric.formats.devices.thresholds import Profile

_ECN = "random-detect"
_PFC = "priority-flow-control"
_POLICY = "policy-map type queuing"
_BINDING = "service-policy type queuing output"
_SYSTEM = ("system qos",)
_WATCHDOG = f"{_PFC} watch-dog-interval"


class Nxos(Indented):
    """A queue's place is a queuing policy and a class in it."""

    system = "nxos"
    pfc_words = "`pause pfc-cos` in the system's network-qos policy"
    replaceable = re.compile(rf"{_ECN}(?= minimum| threshold)|{_BINDING}|{BANDWIDTH}")
    indent = "  "
    marking, chance_word, ending, usual_unit = _ECN, "drop-probability", " weight 0 ecn", "kbytes"
    limits_bytes = (1, 4 * 10**9)
    binds_unseen = False
    has_default_port = True
    save = ("show running-config",)
    verify = ("show running-config ipqos", comment(f"That is {UNCONFIRMED}.", "!"))

    @staticmethod
    def recognizes(text: str) -> bool:
        signs = r"policy-map\s+type\s+(queuing|network-qos)\s|!Command: show running-config"
        return bool(re.search(rf"(?m)^[ \t]*+({signs})", text))

    def ports(self) -> list[str]:
        return self.listed_ports or [""]

    def _modes(self, port: str) -> list[Key]:
        """Where a port's QoS is set, with what prevails first."""
        modes: list[Key] = []
        for name in dict.fromkeys((self.channel(port), port)):
            modes.append(own := (f"interface {name}",))
            for profile in self.matches(own, r"inherit port-profile (\S+)"):
                kinds = ("", "type ethernet ", "type port-channel ")
                modes += [(f"port-profile {kind}{profile}",) for kind in kinds]
        return modes

    def bundle(self, port: str) -> str:
        return self.channel(port)

    def gbps(self, port: str) -> float | None:
        mbps = self.first(self._modes(port), r"speed (\d+)")
        return int(mbps) / 1000 if mbps else None

    def _pfc_mode(self, port: str) -> str:
        """The default, `auto`, is on if the peer asks for it."""
        return self.first(self._modes(port), rf"{_PFC} mode (\w+).*") or "auto"

    @cached_property
    def _turns_pfc_on(self) -> bool:
        return "on" in map(self._pfc_mode, self.listed_ports)

    def is_in_use(self, port: str) -> bool:
        return super().is_in_use(port) and (self._pfc_mode(port) == "on" or not self._turns_pfc_on)

    @cached_property
    def _network_classes(self) -> dict[int, Key]:
        """The classes of the system's network-qos policy, by queue."""
        name = self.first([_SYSTEM], r"service-policy type network-qos (\S+)")
        return self._classes(f"policy-map type network-qos {name}")

    def _classes(self, policy: str) -> dict[int, Key]:
        names = self.matches((policy,), r"(class type \S+ \S+)")
        return {self._queue_of(name): (policy, name) for name in names}

    def _queue_of(self, line: str) -> int:
        """A class of the user's matches a group. A built-in one's name ends in its queue."""
        kind, _, name = line.removeprefix("class type ").partition(" ")
        maps = [(f"class-map type {kind} {how}{name}",) for how in ("", "match-any ", "match-all ")]
        number = self.first(maps, r"match qos-group (\d).*") or name[-1:]
        return int(number) if number.isdecimal() else 0

    @cached_property
    def _pauses(self) -> dict[int, str]:
        if (f"{_PFC} override-interface mode off",) in self.statements:
            return {}
        if self.first([_SYSTEM], r"service-policy type network-qos (default-fcoe\S+)"):
            return {1: "pause pfc-cos 3"}  # a built-in policy, which is not printed
        lines = {n: self.first([mode], "(pause.*)") for n, mode in self._network_classes.items()}
        return {number: line for number, line in lines.items() if line and "receive" not in line}

    def lossless(self) -> list[int]:
        if not any(map(self.lossless_queues, self.ports())):
            return []
        said = [expanded(line.partition("pfc-cos")[2]) or [n] for n, line in self._pauses.items()]
        return sorted({priority for each in said for priority in each})

    def lossless_queues(self, port: str) -> list[int]:
        return [] if self._pfc_mode(port) == "off" else list(self._pauses)

    def queue_of(self, port: str, priority: int) -> int:
        """The one that pauses for it; or else that of its number."""
        said = {n: expanded(line.partition("pfc-cos")[2]) for n, line in self._pauses.items()}
        return next((number for number, each in said.items() if priority in each), priority)

    def scheduling(self, queue: Queue) -> list[Key]:
        return [self.place(queue.port, queue.number)]

    def weight(self, queue: Queue) -> float | None:
        return (
            math.inf if self.first(self.scheduling(queue), "(priority.*)") else self.percent(queue)
        )

    def place(self, port: str, number: int) -> Key:
        name = self.first([*self._modes(port), _SYSTEM], rf"{_BINDING} (\S+).*")
        classes = self._classes(policy := f"{_POLICY} {name}")
        has_four = classes and not any("8q" in each for _, each in classes.values())
        usual = f"class type queuing c-out-{'' if has_four else '8q-'}q{number or '-default'}"
        return classes.get(number, (policy, usual))

    def marking_lines(self, place: Key) -> list[str]:
        """Without `ecn`, the same statements drop. Older switches mark under network-qos."""
        modes = [place, self._network_classes.get(self._queue_of(place[-1]), ("",))]
        marking = r"((?!no ).* ecn(?:-threshold)?(?: .*)?)"
        return [line for mode in modes for line in self.matches(mode, marking)]

    def profiles(self) -> dict[str, Key]:
        places = [key[:-1] for key in self.statements if key[2:] == (_ECN,)]
        return {f"{p[0].split()[-1]} {p[1].split()[-1]}": p for p in places if self.marks(p)}

    @cached_property
    def _watchdog(self) -> tuple[str, float]:
        """Whether it is on for the whole switch, and its time."""
        state = self.first([()], rf"{_WATCHDOG} (on|off)")
        interval_ms = self.first([()], rf"{_WATCHDOG} (?:on )?(\d+)") or 100
        intervals = self.first([()], rf"{_PFC} watch-dog shutdown-multiplier (\d+)") or 1
        return state, 1000.0 * int(interval_ms) * int(intervals)

    def pfc(self, queue: Queue) -> Pfc:
        modes, (state, time_us) = self._modes(queue.port), self._watchdog
        own = self.first(modes, rf"{_WATCHDOG} (.*)")
        is_watched = state != "off" and (own or state) and not re.search("off|disable-action", own)
        watchdog_us = time_us if is_watched else None
        name = self.first([*modes, _SYSTEM], r"service-policy type queuing input (\S+).*")
        ingress = self._classes(f"{_POLICY} {name}").get(queue.number, ("",))
        line = self.first([ingress], "(pause .*)") or self._pauses.get(queue.number, "")
        if not (match := re.search(r"pause-threshold (\d+) resume-threshold (\d+)", line)):
            return Pfc(watchdog_us=watchdog_us)
        return Pfc(None, int(match[1]), None, int(match[1]) - int(match[2]), watchdog_us)

    def lacks(self, queue: Queue, fabric: Fabric) -> Iterator[LackError]:
        yield from self.averaging(queue.place)
        line = self.first([queue.place], rf"((?:{_ECN}|afd)(?! non-ecn).*)")
        if line and not self.marks(queue.place):
            yield DropsError(line.split()[0], line)
        if line := self.first([queue.place], "(shape .*)"):
            yield shaped("shape", line)

    def balancing(self) -> Balancing | None:
        lines = self.row("hardware profile dlb").values()
        return Balancing("dlb", any("per-packet" in line for line in lines)) if lines else None

    def changed(self, wanted: Wanted, fabric: Fabric) -> Statements:
        """Ports that want other thresholds than the rest get a copy of their policy."""
        new, taken = dict(self.statements), set(self.matches((), rf"{_POLICY} (\S+)"))
        if any(queue.place[:1] not in new for queue, _ in wanted):
            raise InputError(
                "RoCE's ports have a built-in queuing policy, which cannot be changed: bind a copy "
                "(`qos copy policy-map type queuing`), and save the configuration again"
            )
        for usual, others in by_holder(wanted):
            for place, change in usual:
                new |= with_modes((*place, _ECN), self.rewritten(place, change))
            for changes, queues in others.items():
                taken.add(copy := new_name(queues[0].gbps, taken))
                mode = f"{_POLICY} {copy}"
                new[(mode,)] = mode
                new |= {(mode, *key): line for key, line in self.under(queues[0].place[0]).items()}
                for place, change in changes:
                    new |= with_modes((mode, place[1], _ECN), self.rewritten(place, change))
                for queue in queues:
                    new |= with_modes((f"interface {queue.port}", _BINDING), f"{_BINDING} {copy}")
        return new

    def by_hand(self, profile: Profile, number: int) -> str:
        where = f"the queuing policy that {profile.ports} have, under the class of queue {number}"
        return f"In {where}, put {self.line_for(profile)}."

    def session(self, lines: Sequence[str]) -> tuple[list[str], list[str]]:
        notes = [
            "It is lost at a reload, until `copy running-config startup-config`.",
            f"That and `no {_ECN}` are {UNCONFIRMED}. The other syntax is second-hand.",
        ]
        return notes, ["configure terminal", *lines, "end"]
