"""Which switch of a fabric a configuration is, and what it says at each of the fabric's ports."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from difffabric.errors import InputError, at
from difffabric.fabric.names import Devices
from difffabric.fabric.pfc import Pfc
from difffabric.fabric.topology import Fabric, Kind
from difffabric.formats.devices.plan import some
from difffabric.formats.devices.switches.switch import ROCE_CLASS, Key, LackError, Queue, Switch
from difffabric.formats.devices.thresholds import Ecn, Profile
from difffabric.unmodelled import is_ignored, not_modelled

NEVER = Ecn(math.inf, math.inf, 1)

PortKind = tuple[float, bool]  # its speed, and whether it leads to a host
# One thing that a configuration says of a queue on a port of some speed; None if it is silent.
Aspect = Callable[["Reading", Queue, float], Any]


@dataclass(frozen=True, eq=False)
class Placed:
    switch: Switch
    node: int | None  # None if the fabric has no switch of its name
    ports: Sequence[int]  # that switch's, in the fabric
    cabled: dict[int, str]  # the configuration's name for each of those that the cabling names

    @property
    def file(self) -> str:
        return Path(self.switch.source).name

    @property
    def name(self) -> str:
        return self.switch.hostname or Path(self.switch.source).stem

    @cached_property
    def roce_ports(self) -> list[str]:
        """The ports in use that have PFC; failing those, the ones that mark; failing those, all."""
        switch = self.switch
        ports = [port for port in switch.ports() if switch.is_in_use(port)] or switch.ports()
        return (
            [port for port in ports if switch.lossless_queues(port)]
            or [port for port in ports if switch.marks(switch.queues(port)[0].place)]
            or ports
        )


def placed(switches: Sequence[Switch], fabric: Fabric) -> list[Placed]:
    """By host name, or else by the name of the file or its folder. Their order changes nothing."""
    nodes = {fabric.node_names[n]: n for n in np.flatnonzero(fabric.kind == Kind.SWITCH).tolist()}
    devices, ports_of, found = Devices(nodes), defaultdict(list), []
    for port in np.flatnonzero(fabric.marks).tolist():
        ports_of[fabric.port_node[port]].append(port)
    for switch in sorted(switches, key=lambda each: (each.hostname, each.source)):
        path = Path(switch.source)
        with at(path):
            names = map(devices.find, filter(None, (switch.hostname, path.stem, path.parent.name)))
            node = nodes.get(next(filter(None, names), ""))
        ports = [] if node is None else ports_of[node]
        interfaces = {port: fabric.interfaces[port] for port in ports if fabric.interfaces}
        own = {port: switch.own_name(name) for port, name in interfaces.items() if name}
        found.append(Placed(switch, node, ports, {k: v for k, v in own.items() if v}))
    return found


def held_ecn(switch: Switch, place: Key, gbps: float, fabric: Fabric) -> Ecn:
    """The thresholds as the chip holds them: rounded up to its grid."""
    if not switch.marks(place):
        return NEVER
    ecn, step = switch.ecn(place, gbps, fabric), switch.step_bytes(fabric)
    if step == 1:
        return ecn
    low, high = (math.ceil(round(kb * 1000) / step) * step / 1000 for kb in ecn[:2])
    return Ecn(low, high, ecn.pmax)


class Reading:
    """One configuration, as the fabric's ports see it in one class. With no `priority`, that is
    the class of the lossless queues, or else of one that marks.
    """

    def __init__(self, where: Placed, fabric: Fabric, priority: int | None) -> None:
        self.priority = priority
        self.where, self.switch, self.fabric = where, where.switch, fabric
        self._refused: set[str] = set()
        self.queue, self.alike = cache(self._queue), cache(self._alike)
        self.marking, self.pfc = cache(self._marking), cache(self.switch.pfc)

    def refuse(self, name: str, cause: str, way_on: str = "") -> None:
        if name not in self._refused:
            self._refused.add(name)
            with at(self.switch.source):  # a refusal names the file, and so must a caution
                not_modelled(name, f"in {self.where.file}, " * is_ignored(name) + cause, way_on)

    @cached_property
    def in_run(self) -> list[Queue]:
        """RoCE's queue on each port that counts. With no port listed, each profile is one."""
        if ports := list(self.where.cabled.values()) or self.where.roce_ports:
            return [*map(self.queue, ports)]
        return [
            Queue("", ROCE_CLASS, place, ours.gbps if (ours := Profile.parse(name)) else 0)
            for name, place in self.switch.profiles().items()
        ]

    @property
    def queues_of_ports(self) -> list[Queue]:
        """Less those that only stand for a profile."""
        return [queue for queue in self.in_run if queue.port or self.switch.has_default_port]

    def check(self) -> None:
        switch = self.switch
        if not self.in_run or (switch.is_excerpt and not switch.profiles()):
            what = "WRED_PROFILE" if switch.system == "sonic" else "queue or profile"
            raise InputError(f"no {what} marks with ECN, and none has PFC; is it cut short?")
        for queue in self.in_run:
            self.pfc(queue), switch.pool_bytes(queue)  # so that a bad number's error names the file
            for lack in switch.lacks(queue, self.fabric):
                self.refuse(lack.name, str(lack), lack.way_on)

    def is_lossless(self) -> set[bool]:
        """What its ports say; an excerpt says nothing."""
        switch = self.switch
        if switch.is_excerpt or is_ignored("lossy"):
            return set()
        if not (queues := [queue for queue in self.in_run if queue.port]):
            return {
                self.priority in switch.lossless()
                or (self.priority is None and bool(switch.lossless()))
            }
        lossy = [q.port for q in queues if q.number not in switch.lossless_queues(q.port)]
        if 0 < len(lossy) < len(queues):
            cause = f"this switch has no PFC on {some(lossy)}, and a class has it on all or none"
            self.refuse("lossy", cause, f"give those ports {switch.pfc_words}")
        return {not lossy}

    def cautions(self) -> list[str]:
        unused = self.switch.profiles()
        if not unused or any(self.switch.marks(queue.place) for queue in self.in_run):
            return []
        return [
            f"In {self.where.file} RoCE is taken to use queue {self.in_run[0].number}, which has "
            f"none of the profiles that mark ({some(list(unused))}), so nothing is marked there."
        ]

    def _queue(self, port: str) -> Queue:
        """Where nothing says which of its lossless queues is the class's, they must mark alike."""
        number = None if self.priority is None else self.switch.queue_of(port, self.priority)
        queues, gbps = self.switch.queues(port, number), self.switch.gbps(port)
        first, *others = [q for q in queues if not is_ignored(f"queue-{q.number}")] or queues[:1]
        speed = gbps or self.fabric.host_gbps
        for other in others:
            if self.marking(other.place, speed) != self.marking(first.place, speed):
                self.refuse(
                    f"queue-{other.number}",
                    f"the lossless queues {first.number} and {other.number} mark differently, "
                    "and nothing says which one the traffic uses",
                    "give a `priority` under [nic], or to each [[fabric.class]]",
                )
        return first._replace(gbps=gbps or 0)

    def _marking(self, place: Key, gbps: float) -> Ecn | None:
        with at(self.switch.source):
            try:
                ecn = held_ecn(self.switch, place, gbps, self.fabric)
            except LackError as lack:
                self.refuse(lack.name, str(lack), lack.way_on)
                return None
            if ecn.kmin_kb > ecn.kmax_kb:
                raise InputError(
                    f"in `{' '.join(place)}` the minimum threshold, {ecn.kmin_kb:g} KB, "
                    f"is above the maximum, {ecn.kmax_kb:g} KB"
                )
            return ecn

    def _alike(self, kind: PortKind) -> tuple[list[Queue], bool]:
        """The queues most like one on a port that it does not name; and if they have its speed."""
        cabled = [
            (_kind(self.fabric, p), self.queue(name)) for p, name in self.where.cabled.items()
        ]
        others = [*map(self.queue, self.where.roce_ports)] or self.in_run
        found = (
            [queue for own, queue in cabled if own == kind]
            or [queue for own, queue in cabled if own[0] == kind[0]]
            or [queue for queue in others if queue.gbps == kind[0]]
            or [queue for queue in others if not queue.gbps and not cabled]
        )
        return found or self.in_run, bool(found)


def marking_of(reading: Reading, queue: Queue, gbps: float) -> Ecn | None:
    return reading.marking(queue.place, gbps)


def pausing_of(reading: Reading, queue: Queue, gbps: float) -> Pfc | None:
    pfc = reading.pfc(queue)
    return (
        Pfc(pfc.share, pfc.threshold_bytes, None, 0) if pfc.share or pfc.threshold_bytes else None
    )


def headroom_of(reading: Reading, queue: Queue, gbps: float) -> float | None:
    return reading.pfc(queue).headroom_bytes if queue.gbps in (0, gbps) else None


def watchdog_of(reading: Reading, queue: Queue, gbps: float) -> float | None:
    """Infinite where a whole configuration has none."""
    return reading.pfc(queue).watchdog_us or (None if reading.switch.is_excerpt else math.inf)


def pool_of(reading: Reading, queue: Queue, gbps: float) -> float | None:
    return reading.switch.pool_bytes(queue)


_ASPECTS: dict[Aspect, str] = {
    marking_of: "ECN thresholds",
    pausing_of: "PFC thresholds",
    headroom_of: "headroom",
    pool_of: "shared buffer",
    watchdog_of: "PFC watchdog",
}


def _kind(fabric: Fabric, port: int) -> PortKind:
    return float(fabric.port_gbps[port]), bool(fabric.is_nic[port ^ 1])


def _values(aspect: Aspect, readings: Iterable[Reading], kind: PortKind) -> Counter[Any]:
    """What these switches have on such a port, with the number of ports that have each."""
    queues = [(each, *each.alike(kind)) for each in readings]
    queues = [each for each in queues if each[2]] or queues
    values = Counter(aspect(each, q, kind[0]) for each, alike, _ in queues for q in alike)
    if aspect is headroom_of:  # it follows each cable's length, and the longest is safe for all
        return Counter([max(filter(None, values), default=None)])
    if aspect is watchdog_of:  # where ports cannot be told apart, the first to discard counts
        return Counter([min(filter(None, values), default=None)])
    return values


def placeable(readings: list[Reading], fabric: Fabric) -> list[Reading]:
    """One that is no switch of the fabric can only stand for all, so all must agree with it."""
    unplaced = [each for each in readings if each.where.node is None]
    if not unplaced or len(readings) == 1:
        return readings
    for kind in sorted({_kind(fabric, port) for port in np.flatnonzero(fabric.marks).tolist()}):
        suiting = [each for each in readings if each.alike(kind)[1]] or readings
        for aspect in (marking_of, pausing_of, pool_of):
            if len({frozenset(_values(aspect, [each], kind)) for each in suiting}) == 1:
                continue
            switches = [fabric.node_names[n] for n in np.unique(fabric.port_node[fabric.marks])]
            for each in unplaced:
                not_modelled(
                    each.where.name,
                    f"{some([each.where.file for each in suiting])} differ in their "
                    f"{_ASPECTS[aspect]}, and {each.where.file} is of {each.where.name}, "
                    f"which is none of the fabric's switches ({some(switches)})",
                    "name the switches in a cabling table or [fabric.names], "
                    "or name the file after its switch",
                )
            return [each for each in readings if each.where.node is not None]
    return readings


def at_each_port(
    aspect: Aspect, readings: list[Reading], fabric: Fabric, cautions: list[str]
) -> dict[int, Any]:
    """Its value at each port for which one is known."""
    on_node, in_tier = defaultdict(list), defaultdict(list)
    for each in readings:
        if (node := each.where.node) is not None:
            on_node[node].append(each)
            in_tier[fabric.tier[node]].append(each)
    unknown: dict[str, None] = {}

    @cache
    def own(reading: Reading, kind: PortKind) -> Any:
        values = _values(aspect, [reading], kind)
        if len(values) > 1:
            reading.refuse(
                reading.switch.marking_word if aspect is marking_of else "pfc",
                f"ports that may run at {kind[0]:g} Gb/s differ in their {_ASPECTS[aspect]}, "
                "and nothing says which are the fabric's",
                f"give a cabling table that names the ports of {reading.where.name}",
            )
        return max(values, key=lambda value: (value != NEVER, values[value], repr(value)))

    @cache
    def of_the_others(tier: int, kind: PortKind) -> list[Any]:
        if not on_node:
            return [own(next((r for r in readings if r.alike(kind)[1]), readings[0]), kind)]
        return list(_values(aspect, in_tier[tier] or readings, kind))

    def value(reading: Reading, port: int, kind: PortKind) -> Any:
        if name := reading.where.cabled.get(port):
            return aspect(reading, reading.queue(name), kind[0])
        return own(reading, kind)

    found = {}
    for port in np.flatnonzero(fabric.marks).tolist():
        node, kind = fabric.port_node[port], _kind(fabric, port)
        if node in on_node:
            values = list({value(each, port, kind) for each in on_node[node]})
            if len(values) > 1:
                raise InputError(
                    f"{some([each.switch.source for each in on_node[node]])} are all of "
                    f"{fabric.node_names[node]}, and differ in their {_ASPECTS[aspect]}; give one"
                )
        elif len(values := of_the_others(fabric.tier[node], kind)) > 1:
            unknown[fabric.node_names[node]] = None
            continue
        if values[0] is not None:
            found[port] = values[0]
    if unknown:
        cautions.append(
            f"No configuration is given for {some(list(unknown))}, and the others' "
            f"{_ASPECTS[aspect]} differ, so the scenario's own hold there."
        )
    return found
