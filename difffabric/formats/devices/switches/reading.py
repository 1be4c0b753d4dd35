"""Switches' configurations as a scenario's thresholds, classes, PFC, buffers and routing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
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
from difffabric.formats.devices.switches.placing import (
    NEVER,
    Aspect,
    Placed,
    Reading,
    at_each_port,
    headroom_of,
    marking_of,
    pausing_of,
    placeable,
    placed,
    pool_of,
    watchdog_of,
)
from difffabric.formats.devices.switches.switch import Switch
from difffabric.formats.devices.thresholds import Ecn, Profile
from difffabric.scenario import Scenario
from difffabric.unmodelled import is_ignored, not_modelled

_JUMBO_FRAME_BYTES = 9216


def with_switches(scenario: Scenario, switches: Sequence[Switch]) -> Scenario:
    """The scenario with each of these switches as it is set, and the others set like them."""
    fabric = scenario.fabric
    scenario, known = _beside_earlier(scenario, switches)
    if not (readings := placeable(_checked(known, fabric, scenario.priority), fabric)):
        return scenario
    cautions = [caution for each in readings for caution in each.cautions()]

    def said(aspect: Aspect, of_class: list[Reading] = readings) -> dict[int, Any]:
        return at_each_port(aspect, of_class, scenario.fabric, cautions)

    if unknown := [each for each in fabric.classes[1:] if each.priority is None]:
        raise InputError(
            f"nothing says which of the switches' queues is the class {unknown[0].name}: "
            "give it a `priority`"
        )
    known = [each.where for each in readings]
    later = {own.name: _checked(known, fabric, own.priority) for own in fabric.classes[1:]}
    _refuse_shared_queues(fabric, [readings, *later.values()])
    fabric = fabric.replace(classes=_classes([readings, *later.values()], scenario, cautions))
    fabric = _with_pfc(
        fabric, readings, said(pausing_of), said(headroom_of), said(pool_of), said(watchdog_of)
    )
    fabric = fabric.replace(routing=_routing(readings, fabric))
    configured = scenario.replace(fabric=fabric)
    knobs = _exported_groups(readings) or _knobs(configured, said(marking_of))
    setting = scenario.setting.overlaid(knobs, scenario)
    for name, own in later.items():
        setting = setting.replace(**_class_knobs(configured, name, said(marking_of, own)))
    for caution in dict.fromkeys(cautions):
        warn(caution)
    return scenario.replace(
        setting=setting,
        fabric=fabric,
        cautions=(*scenario.cautions, *cautions),
        sources=scenario.sources,
    )


def _checked(known: Sequence[Placed], fabric: Fabric, priority: int | None) -> list[Reading]:
    readings = [Reading(each, fabric, priority) for each in known]
    for each in readings:
        with at(each.switch.source):
            each.check()
    return readings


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


def _refuse_shared_queues(fabric: Fabric, by_class: list[list[Reading]]) -> None:
    """A switch may map several priorities to one queue. In the model each class has its own."""
    for of_switch in zip(*by_class, strict=True):
        owners: dict[tuple[str, int], str] = {}
        for name, reading in zip(fabric.class_names, of_switch, strict=True):
            for port, number, *_ in reading.queues_of_ports:
                if (other := owners.setdefault((port, number), name)) != name:
                    of_switch[0].refuse(
                        "shared-queue",
                        f"the classes {other} and {name} are both in queue {number}",
                        "make them one class, or map their priorities to two queues",
                    )


def _classes(
    by_class: list[list[Reading]], scenario: Scenario, cautions: list[str]
) -> tuple[TrafficClass, ...]:
    """The fabric's classes, each as the switches treat it. They must all treat it alike."""
    classes: list[TrafficClass] = []
    weights: dict[str, float | None] = {}
    for own, readings in zip(scenario.fabric.classes, by_class, strict=True):
        queues = [(each.switch, queue) for each in readings for queue in each.queues_of_ports]
        one = partial(_one_value, own.name, readings[0])
        kinds = set().union(*(each.is_lossless() for each in readings))
        own = replace(own, lossless=one("lossy", "PFC", kinds, own.lossless))
        if not own.lossless:
            shares = {switch.drop_share(queue) for switch, queue in queues}
            own = replace(own, drop_share=one("drop_share", "limit", shares, own.drop_share))
            cautions.append(_assumed_of_loss(own, scenario.nic, shares <= {None}))
        if len(by_class) > 1:
            weight = one("weight", "weight", {s.weight(q) for s, q in queues}, None)
            weights[own.name] = weight
            if weight is not None:
                weight = 1 if (strict := weight == math.inf) else max(weight, 0.01)
                own = replace(own, weight=weight, strict=strict)
        if classes and own.lossless:
            shares = {switch.pfc(queue).share for switch, queue in queues}
            if shares != {each.pfc(queue).share for each in by_class[0] for queue in each.in_run}:
                own = replace(own, pause_share=one("pfc", "PFC threshold", shares, own.pause_share))
        classes.append(own)
    if {*weights.values()} - {None, math.inf}:
        cautions += [
            f"The switches give some classes a weight, but not {each.name}, so it keeps the "
            f"scenario's {each.weight:g}: give it a `weight` on the same scale."
            for each in classes
            if weights[each.name] is None and not each.strict
        ]
    return tuple(classes)


def _one_value(owner: str, reading: Reading, name: str, what: str, values: set, usual: Any) -> Any:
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


def _exported_groups(readings: list[Reading]) -> dict[str, Any]:
    """Our own export by tier or port names its profiles so. A tier's are given at host speed."""
    switch, fabric, by_group = readings[0].switch, readings[0].fabric, {}
    for name, place in switch.profiles().items() if not switch.ports() else ():
        if (ours := Profile.parse(name)) and ours.group:
            scale = fabric.host_gbps / ours.gbps if "tier" in ours.group else 1
            by_group[ours.group] = switch.ecn(place, ours.gbps, fabric).scaled(scale)
    return thresholds.from_groups(by_group) if by_group else {}


def _with_pfc(
    fabric: Fabric,
    readings: list[Reading],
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


def _routing(readings: list[Reading], fabric: Fabric) -> str:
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
