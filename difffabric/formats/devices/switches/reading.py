"""Switches' configurations as a scenario's thresholds, classes, PFC, buffers and routing."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain
from typing import Any

import numpy as np

from difffabric.control.knobs import THRESHOLDS
from difffabric.control.nic import Nic
from difffabric.control.setting import Setting
from difffabric.errors import InputError, at, warn
from difffabric.fabric import buffers
from difffabric.fabric.classes import TrafficClass
from difffabric.fabric.pfc import Pfc
from difffabric.fabric.topology import BUFFER_BYTES, Fabric
from difffabric.formats.devices import thresholds
from difffabric.formats.devices.plan import some
from difffabric.formats.devices.switches.placing import Placed, placed
from difffabric.formats.devices.switches.switch import ROCE_CLASS, Key, LackError, Queue, Switch
from difffabric.formats.devices.thresholds import Ecn, Profile
from difffabric.scenario import Scenario
from difffabric.unmodelled import is_ignored, not_modelled

NEVER = Ecn(math.inf, math.inf, 1)
_JUMBO_FRAME_BYTES = 9216

PortKind = tuple[float, bool]  # its speed, and whether it leads to a host
# One thing that a configuration says of a queue on a port of some speed; None if it is silent.
Aspect = Callable[["_Reading", Queue, float], Any]


def with_switches(scenario: Scenario, switches: Sequence[Switch]) -> Scenario:
    """The scenario with each of these switches as it is set, and the others set like them."""
    fabric = scenario.fabric
    scenario, known = _beside_earlier(scenario, switches)
    readings = [_Reading(each, fabric, scenario.priority) for each in known]
    for each in readings:
        with at(each.switch.source):
            each.check()
    if not (readings := _placeable(readings, fabric)):
        return scenario
    cautions = [caution for each in readings for caution in each.cautions()]

    def said(aspect: Aspect) -> dict[int, Any]:
        return _by_port(aspect, readings, scenario.fabric, cautions)

    if unknown := [each for each in fabric.classes[1:] if each.priority is None]:
        raise InputError(
            f"nothing says which of the switches' queues is the class {unknown[0].name}: "
            "give it a `priority`"
        )
    by_class = [readings] + [
        [_Reading(each.where, fabric, own.priority) for each in readings]
        for own in fabric.classes[1:]
    ]
    for each in chain(*by_class[1:]):
        with at(each.switch.source):
            each.check()
    fabric = fabric.replace(classes=_classes(by_class, scenario, cautions))
    fabric = _with_pfc(
        fabric, readings, said(_pausing), said(_headroom), said(_pool), said(_watchdog)
    )
    fabric = fabric.replace(routing=_routing(readings, fabric))
    knobs = _exported_groups(readings) or _knobs(scenario.replace(fabric=fabric), said(_marking))
    setting = scenario.setting.overlaid(knobs, scenario)
    for name, own in zip(fabric.class_names[1:], by_class[1:], strict=True):
        marking = _by_port(_marking, own, scenario.fabric, cautions)
        setting = setting.replace(**_class_knobs(scenario.replace(fabric=fabric), name, marking))
    for caution in dict.fromkeys(cautions):
        warn(caution)
    return scenario.replace(
        setting=setting,
        fabric=fabric,
        cautions=(*scenario.cautions, *cautions),
        sources=scenario.sources,
    )


def held_ecn(switch: Switch, place: Key, gbps: float, fabric: Fabric) -> Ecn:
    """The thresholds as the chip holds them: rounded up to its grid."""
    if not switch.marks(place):
        return NEVER
    ecn, step = switch.ecn(place, gbps, fabric), switch.step_bytes(fabric)
    if step == 1:
        return ecn
    low, high = (math.ceil(round(kb * 1000) / step) * step / 1000 for kb in ecn[:2])
    return Ecn(low, high, ecn.pmax)


def _beside_earlier(scenario: Scenario, given: Sequence[Switch]) -> tuple[Scenario, list[Placed]]:
    """A switch that the scenario's file names keeps its configuration, unless it is given anew."""
    new, files = placed(given, scenario.fabric), {each.source for each in given}
    nodes, names = {each.node for each in new}, {each.name for each in new}
    others = [s for s in scenario.sources if isinstance(s, Switch) and s.source not in files]
    earlier = placed(others, scenario.fabric)
    stale = {id(e.switch) for e in earlier if e.node in nodes - {None} or e.name in names}
    scenario = scenario.replace(sources=[s for s in scenario.sources if id(s) not in stale])
    kept = [each for each in earlier if each.node is not None and id(each.switch) not in stale]
    return scenario, new if None in nodes else new + kept


class _Reading:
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


def _marking(reading: _Reading, queue: Queue, gbps: float) -> Ecn | None:
    return reading.marking(queue.place, gbps)


def _pausing(reading: _Reading, queue: Queue, gbps: float) -> Pfc | None:
    pfc = reading.pfc(queue)
    return (
        Pfc(pfc.share, pfc.threshold_bytes, None, 0) if pfc.share or pfc.threshold_bytes else None
    )


def _headroom(reading: _Reading, queue: Queue, gbps: float) -> float | None:
    return reading.pfc(queue).headroom_bytes if queue.gbps in (0, gbps) else None


def _watchdog(reading: _Reading, queue: Queue, gbps: float) -> float | None:
    """Infinite where a whole configuration has none."""
    return reading.pfc(queue).watchdog_us or (None if reading.switch.is_excerpt else math.inf)


def _pool(reading: _Reading, queue: Queue, gbps: float) -> float | None:
    return reading.switch.pool_bytes(queue)


_ASPECTS: dict[Aspect, str] = {
    _marking: "ECN thresholds",
    _pausing: "PFC thresholds",
    _headroom: "headroom",
    _pool: "shared buffer",
    _watchdog: "PFC watchdog",
}


def _kind(fabric: Fabric, port: int) -> PortKind:
    return float(fabric.port_gbps[port]), bool(fabric.is_nic[port ^ 1])


def _values(aspect: Aspect, readings: Iterable[_Reading], kind: PortKind) -> Counter[Any]:
    """What these switches have on such a port, with the number of ports that have each."""
    queues = [(each, *each.alike(kind)) for each in readings]
    queues = [each for each in queues if each[2]] or queues
    values = Counter(aspect(each, q, kind[0]) for each, alike, _ in queues for q in alike)
    if aspect is _headroom:  # it follows each cable's length, and the longest is safe for all
        return Counter([max(filter(None, values), default=None)])
    if aspect is _watchdog:  # where ports cannot be told apart, the first to discard counts
        return Counter([min(filter(None, values), default=None)])
    return values


def _placeable(readings: list[_Reading], fabric: Fabric) -> list[_Reading]:
    """One that is no switch of the fabric can only stand for all, so all must agree with it."""
    unplaced = [each for each in readings if each.where.node is None]
    if not unplaced or len(readings) == 1:
        return readings
    for kind in sorted({_kind(fabric, port) for port in np.flatnonzero(fabric.marks).tolist()}):
        suiting = [each for each in readings if each.alike(kind)[1]] or readings
        for aspect in (_marking, _pausing, _pool):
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


def _by_port(
    aspect: Aspect, readings: list[_Reading], fabric: Fabric, cautions: list[str]
) -> dict[int, Any]:
    """Its value at each port for which one is known."""
    on_node, in_tier = defaultdict(list), defaultdict(list)
    for each in readings:
        if (node := each.where.node) is not None:
            on_node[node].append(each)
            in_tier[fabric.tier[node]].append(each)
    unknown: dict[str, None] = {}

    @cache
    def own(reading: _Reading, kind: PortKind) -> Any:
        values = _values(aspect, [reading], kind)
        if len(values) > 1:
            reading.refuse(
                reading.switch.marking_word if aspect is _marking else "pfc",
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

    def value(reading: _Reading, port: int, kind: PortKind) -> Any:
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


def _knobs(scenario: Scenario, said: dict[int, Ecn]) -> dict[str, Any]:
    if not said:
        return {}
    never = thresholds.at_ports(scenario, Setting.preset("pfc-only", scenario))
    marking = {port: never[port] if ecn == NEVER else ecn for port, ecn in said.items()}
    return thresholds.from_ports(
        thresholds.at_ports(scenario, scenario.setting) | marking, scenario
    )


def _class_knobs(scenario: Scenario, name: str, said: dict[int, Ecn]) -> dict[str, Any]:
    """The thresholds of a class after the first."""
    never = thresholds.at_ports(scenario, Setting.preset("pfc-only", scenario))
    held = thresholds.of_class(scenario, scenario.setting, name)
    marking = held | {port: never[port] if ecn == NEVER else ecn for port, ecn in said.items()}
    columns = zip(THRESHOLDS, np.array([*marking.values()]).T, strict=True)
    return {f"{name}.{knob}": scenario.class_threshold(knob, each) for knob, each in columns}


def _classes(
    by_class: list[list[_Reading]], scenario: Scenario, cautions: list[str]
) -> tuple[TrafficClass, ...]:
    """The fabric's classes, each as the switches treat it. They must all treat it alike."""
    classes: list[TrafficClass] = []
    for own, readings in zip(scenario.fabric.classes, by_class, strict=True):
        queues = [
            (each.switch, queue)
            for each in readings
            for queue in each.in_run
            if queue.port or each.switch.has_default_port
        ]
        one = partial(_one_value, own.name, readings[0])
        kinds = set().union(*(each.is_lossless() for each in readings))
        own = replace(own, lossless=one("lossy", "PFC", kinds, own.lossless))
        if not own.lossless:
            shares = {switch.drop_share(queue) for switch, queue in queues}
            own = replace(own, drop_share=one("drop_share", "limit", shares, own.drop_share))
            cautions.append(_assumed_of_loss(own, scenario.nic, shares <= {None}))
        if len(by_class) > 1:
            weight = one("weight", "weight", {s.weight(q) for s, q in queues}, None)
            if weight is not None:
                weight = 1 if (strict := weight == math.inf) else max(weight, 0.01)
                own = replace(own, weight=weight, strict=strict)
        if classes and own.lossless:
            shares = {switch.pfc(queue).share for switch, queue in queues}
            if shares != {each.pfc(queue).share for each in by_class[0] for queue in each.in_run}:
                own = replace(own, pause_share=one("pfc", "PFC threshold", shares, own.pause_share))
        classes.append(own)
    return tuple(classes)


def _one_value(owner: str, reading: _Reading, name: str, what: str, values: set, usual: Any) -> Any:
    """If the user ignores that they differ, the largest."""
    if len(said := values - {None}) > 1:
        cause = f"the switches' ports differ in the {what} of the class {owner}"
        reading.refuse(name, f"{cause}, and the model has one for all", "set them alike")
    return max(said, default=usual)


def _assumed_of_loss(lossy: TrafficClass, nic: Nic, limit_is_unknown: bool) -> str:
    limit = f"at a `drop_share` of {lossy.drop_share:g}, " * limit_is_unknown
    return (
        f"The switches have no PFC for the class {lossy.name}, so it drops: {limit}with "
        f"{nic.recovery} recovery and a `retransmit_timeout` of {nic.retransmit_timeout_us:,.0f} "
        "us. No dump shows those, so give your own."
    )


def _exported_groups(readings: list[_Reading]) -> dict[str, Any]:
    """Our own export by tier or port names its profiles so. A tier's are given at host speed."""
    switch, fabric, by_group = readings[0].switch, readings[0].fabric, {}
    for name, place in switch.profiles().items() if not switch.ports() else ():
        if (ours := Profile.parse(name)) and ours.group:
            scale = fabric.host_gbps / ours.gbps if "tier" in ours.group else 1
            by_group[ours.group] = switch.ecn(place, ours.gbps, fabric).scaled(scale)
    return thresholds.from_groups(by_group) if by_group else {}


def _with_pfc(
    fabric: Fabric,
    readings: list[_Reading],
    pausing: dict[int, Pfc],
    headroom: dict[int, float],
    pools: dict[int, float],
    watchdogs: dict[int, float],
) -> Fabric:
    every = {each.pfc(queue) for each in readings for queue in each.in_run}
    watchdogs = {
        k: us for k, us in watchdogs.items() if us < math.inf and not is_ignored("watchdog")
    }
    resume_bytes = _resume_bytes({each.resume_bytes for each in every}, fabric)
    base = replace(fabric.pfc, resume_bytes=resume_bytes, by_port=())

    @cache
    def one(pause: Pfc, headroom_bytes: float | None, watchdog_us: float | None) -> Pfc:
        return Pfc(pause.share, pause.threshold_bytes, headroom_bytes, resume_bytes, watchdog_us)

    def with_headroom(headroom: dict[int, float]) -> Fabric:
        by_port = [
            one(
                pausing.get(port, old),
                headroom.get(port, old.headroom_bytes),
                watchdogs.get(port, old.watchdog_us),
            )
            for port, old in enumerate(fabric.pfc.by_port or (base,) * fabric.ports)
        ]
        first, *others = {by_port[port] for port in np.flatnonzero(fabric.marks)} or {base}
        pfc = replace(base, by_port=tuple(by_port)) if others else first
        changed = _with_pools(fabric.replace(pfc=pfc), pools)
        if headroom:
            buffers.set_aside_bytes(changed)
        return changed

    try:
        return with_headroom(headroom)
    except InputError as error:
        if not headroom:
            raise
        cause = str(error).rpartition(":")[0]
        way_on = "give the fabric its true `delay` and `buffer`"
        not_modelled("xoff", f"with the `xoff` that the switches have, {cause}", way_on)
        return with_headroom({})


def _resume_bytes(values: set[float], fabric: Fabric) -> float:
    """The model has one. A difference of less than a packet cannot show."""
    said = values - {Pfc.resume_bytes}
    if said and max(values) - min(values) > _JUMBO_FRAME_BYTES:
        cause = f"pauses end from {min(values):,.0f} to {max(values):,.0f} B below their thresholds"
        not_modelled("resume", f"the switches' {cause}, and the model has one distance for all")
    return min(said, default=fabric.pfc.resume_bytes)


def _with_pools(fabric: Fabric, pools: dict[int, float]) -> Fabric:
    """A buffer that the scenario gives comes first."""
    if not pools or (fabric.buffer_bytes != BUFFER_BYTES and not fabric.buffer_shares):
        return fabric
    sizes, nodes = fabric.node_buffer_bytes.copy(), fabric.port_node[list(pools)]
    sizes[nodes] = np.array([*pools.values()]) + buffers.reserved_bytes(fabric)[nodes]
    largest = float(sizes[fabric.port_node[~fabric.is_nic]].max())
    shares = np.minimum(sizes / largest, 1)
    return fabric.replace(buffer_bytes=largest, buffer_shares=tuple(shares.tolist()))


def _routing(readings: list[_Reading], fabric: Fabric) -> str:
    """Only a switch with several ports to tiers above it, or to one neighbour, has a choice."""
    upward = fabric.marks & (fabric.tier[fabric.port_peer] >= fabric.tier[fabric.port_node])
    choosing = np.bincount(fabric.port_node[upward], minlength=fabric.nodes) > 1
    pairs, links = np.unique(fabric.ends[fabric.uplinks], axis=0, return_counts=True)
    choosing[pairs[links > 1]] = True
    if fabric.routing != "ecmp" or not choosing.any():
        return fabric.routing
    # A spine's configuration shows how the fabric routes, unless a leaf's does.
    deciding = [each for each in readings if each.where.node is None or choosing[each.where.node]]
    modes = {each: each.switch.balancing() for each in deciding or readings}
    by_hash = [each.where.file for each, mode in modes.items() if not mode]
    way_on = 'set routing = "adaptive" under [fabric], to balance each packet at every switch'
    routing = "ecmp"
    for each, mode in modes.items():
        if mode and (by_hash or not mode.per_packet or is_ignored(mode.name)):
            how = f"unlike {some(by_hash)}" if by_hash else "by flowlet" * (not mode.per_packet)
            cause = f"`{mode.name}` turns adaptive routing on {how}".rstrip()
            each.refuse(mode.name, cause + ", and that is not modelled" * bool(how), way_on)
        elif mode:
            routing = "adaptive"
    return routing
