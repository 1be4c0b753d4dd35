"""The plans that give every switch of a fabric the thresholds and weights that were asked for."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from difffabric.control.knobs import THRESHOLDS, is_weight
from difffabric.control.setting import Setting
from difffabric.errors import InputError, at, warn
from difffabric.fabric.classes import TrafficClass
from difffabric.fabric.topology import Fabric, Kind
from difffabric.formats.devices import thresholds
from difffabric.formats.devices.plan import Plan, Target, comment, script, some
from difffabric.formats.devices.switches.placing import NEVER, Placed, held_ecn, placed
from difffabric.formats.devices.switches.switch import (
    KEEP,
    ROCE_CLASS,
    Change,
    DropsError,
    Key,
    LackError,
    Queue,
    Statements,
    Switch,
    Wanted,
    is_listed,
)
from difffabric.formats.devices.thresholds import Ecn, Profile
from difffabric.scenario import Scenario

ByPort = dict[int, Profile]
Ports = tuple[tuple[str, Profile], ...]  # of one switch, by name; with none, where it is not known


class _Marking(NamedTuple):
    """One class's thresholds, and which of them are to change."""

    by_port: ByPort
    target: Target
    name: str = ""  # the class's; empty if the fabric has only one


def switch_plans(
    scenario: Scenario,
    setting: Setting,
    system: type[Switch],
    target: Target,
    switches: Sequence[Switch],
) -> list[Plan]:
    """A plan for each switch whose configuration was given, and with no way back for the rest."""
    fabric, by_port = scenario.fabric, thresholds.port_profiles(scenario, setting)
    if not by_port:
        raise InputError("the fabric has no switch, so there are no thresholds to export")
    for name in (fabric.interfaces[port] for port in by_port if fabric.interfaces):
        if not re.fullmatch(r"\w[\w/.:-]*( \d[\w/.:-]*)?", name):
            raise InputError(f"{name!r} cannot stand in a command as a switch's port")
    known, plans = placed(switches, fabric), []
    given = [each for each in known if isinstance(each.switch, system)]
    target = replace(target, priority=scenario.priority)
    first = fabric.class_names[0] if fabric.classes[1:] else ""
    markings = [_Marking(by_port, target, first), *_later_classes(scenario, setting, target)]
    weights = _weights(scenario, setting, target)
    for each in given:
        with at(each.switch.source):
            plans.append(_for_configuration(each, fabric, markings, weights))
    covered = {each.node for each in known}
    nodes = np.flatnonzero(fabric.kind == Kind.SWITCH).tolist()
    rest = [node for node in nodes if node not in covered]
    if not (given or rest):
        raise InputError(f"the switches run {known[0].switch.system}, not {system.system}")
    if not given or any(each.node is not None for each in given):
        lacking = _unasked(target)
        lacking += [f"{each.name}.{k}" for each in markings[1:] for k in _unasked(each.target)]
        if known and rest and lacking:
            return [*plans, _held_back(system({}), [fabric.node_names[n] for n in rest], lacking)]
        return plans + _for_unknown(system({}), rest, fabric, markings, weights)
    if len(given) < len(nodes):
        warn(
            f"the fabric has {len(nodes):,} switches, and --current the configuration of "
            f"{len(given)}: its plan suits another switch only if that is configured alike"
        )
    return plans


def _later_classes(scenario: Scenario, setting: Setting, target: Target) -> Iterator[_Marking]:
    """Those whose thresholds are to change."""
    for each in scenario.fabric.classes[1:]:
        if knobs := [name for name in THRESHOLDS if f"{each.name}.{name}" in target.knobs]:
            by_port = thresholds.of_class(scenario, setting, each.name)
            with at(f"the class {each.name}"):
                own = Setting.from_dict(thresholds.from_ports(by_port, scenario))
            profiles = thresholds.port_profiles(scenario, own).items()
            group = f"Q{_priority(each)}"
            named = {port: p._replace(group=f"{group} {p.group}".strip()) for port, p in profiles}
            yield _Marking(named, Target(priority=each.priority, knobs=knobs), each.name)


def _weights(scenario: Scenario, setting: Setting, target: Target) -> dict[int, float]:
    """By priority, for the classes that share by weight; none unless one is to change."""
    (first, *others), weights = scenario.fabric.classes, scenario.weights(setting)
    if not any(is_weight(name) for name in target.knobs):
        return {}
    first = replace(first, priority=ROCE_CLASS if scenario.priority is None else scenario.priority)
    return {_priority(each): weights[each.name] for each in (first, *others) if not each.strict}


def _priority(own: TrafficClass) -> int:
    if own.priority is None:
        raise InputError(
            f"a plan must know the queue of the class {own.name}: give it a `priority`"
        )
    return own.priority


def _for_configuration(
    where: Placed, fabric: Fabric, markings: Sequence[_Marking], weights: dict[int, float]
) -> Plan:
    switch, subject = where.switch, where.switch.hostname or f"the switch of {where.file}"
    notes, expected, changed = [f"For {subject}."], list[str](), where
    if priorities := switch.lossless():
        notes.append(f"Its lossless priorities are {', '.join(map(str, priorities))}.")
    for marking in markings:
        new, more, shown = _with_marking(changed, fabric, marking)
        changed = replace(where, switch=replace(switch, statements=new))
        notes, expected = notes + more, expected + _expected(marking, shown)
    if weights:
        new, shown_weights = _with_weights(changed, weights)
        expected += shown_weights
    old = switch.statements
    return Plan(
        name=where.name if where.node is None else fabric.node_names[where.node],
        subject=subject,
        save=switch.save,
        apply=switch.commands(old, new, notes),
        verify=_verify(switch, expected),
        way_back=switch.commands(new, old, [f"Back to {where.file}, for {subject}."]),
        saved_as=switch.saved_as,
    )


def _with_marking(
    where: Placed, fabric: Fabric, marking: _Marking
) -> tuple[Statements, list[str], list[Profile]]:
    """The configuration with one class's new thresholds; notes on it; and what should then show."""
    (by_port, target, _), switch, notes = marking, where.switch, []
    choices = sorted({by_port[port] for port in where.ports} or set(by_port.values()))
    wanted, unbound = _wanted(where, fabric, by_port, choices, target)
    moving = any(change != KEEP for _, change in wanted)
    new = switch.changed(wanted, fabric) if moving else dict(switch.statements)
    if moving and (left := [queue.port for queue, change in wanted if change == KEEP]):
        notes.append(f"Left as they are: {some(list(dict.fromkeys(left)))}.")
    if unbound := [_rounded(switch, each, fabric) for each in unbound if _asked(target)]:
        taken = {key[:-1] for key in new}
        defined = switch.defined(unbound, _number(target), fabric)
        new |= {key: value for key, value in defined.items() if key[:-1] not in taken}
        notes += [switch.by_hand(each, _number(target)) for each in unbound]
        names = some([each.name for each in unbound])
        warn(f"{where.file} has no queue known to suit {names}; bind it as the plan says")
    return new, notes, _outcomes(switch, wanted, fabric) + unbound


def _with_weights(where: Placed, weights: dict[int, float]) -> tuple[Statements, list[str]]:
    """The configuration with new weights, and what should then show.

    The classes' queues keep their sum, so that the port's other queues keep their shares.
    """
    switch, wanted = where.switch, []
    for port in where.cabled.values() or where.roce_ports:
        queues = [switch.queues(port, switch.queue_of(port, each))[0] for each in weights]
        old = [switch.weight(queue) or math.inf for queue in queues]
        if math.inf in old:
            number = queues[old.index(math.inf)].number
            raise InputError(
                f"queue {number} has no weight for a plan to change: give it one first"
            )
        new = _whole_parts([*weights.values()], round(sum(old)))
        if np.ptp(np.log(np.divide(new, [*weights.values()]))) > 0.1:
            warn(f"the weights are exported as {new}: whole parts of the sum that they now have")
        wanted += [
            (q, weight) for q, weight, was in zip(queues, new, old, strict=True) if weight != was
        ]
    shown = sorted({(queue.number, weight) for queue, weight in wanted})
    return switch.weighted(wanted), [f"Queue {n} should have a weight of {w}." for n, w in shown]


def _whole_parts(weights: Sequence[float], total: int) -> list[int]:
    """In the weights' ratio, as nearly as whole numbers from 1 with this sum can be."""
    parts = np.maximum(np.round(np.divide(weights, sum(weights)) * total), 1).astype(int)
    parts[parts.argmax()] = max(parts.max() + total - parts.sum(), 1)
    return parts.tolist()


def _wanted(
    where: Placed, fabric: Fabric, by_port: ByPort, choices: list[Profile], target: Target
) -> tuple[Wanted, list[Profile]]:
    """The change for each of RoCE's queues, and the profiles for which no queue can be told.

    A port that the cabling does not name goes by its speed, which is the hosts' if none is given.
    Beside cabled ports it changes only as they do.
    """
    switch, change_of = where.switch, _changer(where.switch, fabric, target)
    wanted: dict[tuple[str, int], tuple[Queue, Change]] = {}
    at_speed, unclear, moving = defaultdict(list), set(), set()
    for each in choices:
        at_speed[each.gbps].append(each)

    def want(queue: Queue, gbps: float, change: Change) -> Change:
        queue = queue._replace(port=switch.bundle(queue.port), gbps=gbps)
        return wanted.setdefault((queue.port, queue.number), (queue, change))[1]

    for port, name in where.cabled.items():
        for queue in _queues(switch, name, target):
            change = change_of(queue.place, by_port[port])
            if want(queue, by_port[port].gbps, change) != change:
                raise InputError(f"the members of {switch.bundle(name)} need the same thresholds")
            moving |= {by_port[port].gbps} if change != KEEP else set()
    cabled, unsaid_gbps = set(where.cabled.values()), fabric.host_gbps
    unsaid_gbps = choices[0].gbps if len(at_speed) == 1 else unsaid_gbps
    by_speed = cache(lambda place, gbps: {change_of(place, each) for each in at_speed[gbps]})
    for name in where.roce_ports:
        if name in cabled or (cabled and not is_listed(name)):
            continue
        gbps = switch.gbps(name) or unsaid_gbps
        for queue in _queues(switch, name, target):
            changes = by_speed(queue.place, gbps) if gbps in moving or not cabled else ()
            want(queue, gbps, next(iter(changes)) if len(changes) == 1 else KEEP)
            if len(changes) > 1 and not cabled:
                unclear.add(gbps)
    suited = any(at_speed[queue.gbps] for queue, _ in wanted.values())
    return [*wanted.values()], [each for each in choices if each.gbps in unclear or not suited]


def _changer(switch: Switch, fabric: Fabric, target: Target) -> Callable[[Key, Profile], Change]:
    """What must change in a place, for it to have the asked-for knobs of a profile."""

    @cache
    def change_of(place: Key, profile: Profile) -> Change:
        asked = {name: getattr(profile.ecn, name) for name in _asked(target)}
        own = _own(switch, place, profile.gbps, fabric)
        if not asked or (own == NEVER and profile.ecn.kmin_kb * 1000 > fabric.buffer_bytes):
            return KEEP
        if own is None or own == NEVER:
            if own is None and (missing := _unasked(target)):
                raise InputError(
                    f"RoCE's queue has no thresholds in bytes to keep: give {some(missing)} too"
                )
            for lack in switch.lacks(Queue("", _number(target), place), fabric):
                if isinstance(lack, DropsError):
                    raise InputError(f"{lack}. A plan would change what it drops, so none is made")
            return switch.rounded(Change(*profile.ecn), fabric)
        if _same(own, own._replace(**asked)):
            return KEEP
        change = switch.rounded(Change(**asked), fabric)
        if (new := _after(own, change)).kmin_kb > new.kmax_kb:
            raise InputError(
                f"kmin_kb would be {new.kmin_kb:g}, above kmax_kb of {new.kmax_kb:g}; give both"
            )
        _check_reach(new, fabric)
        return KEEP if _same(own, new) else change

    return change_of


def _asked(target: Target) -> list[str]:
    return [name for name in THRESHOLDS if name in target.knobs]


def _unasked(target: Target) -> list[str]:
    """Where only some thresholds are to change, the others."""
    return [name for name in THRESHOLDS if name not in target.knobs] if _asked(target) else []


def _number(target: Target) -> int:
    return next(n for n in (target.traffic_class, target.priority, ROCE_CLASS) if n is not None)


def _queues(switch: Switch, port: str, target: Target) -> list[Queue]:
    if target.traffic_class is None and target.priority is not None:
        return switch.queues(port, switch.queue_of(port, target.priority))
    return switch.queues(port, target.traffic_class)


def _own(switch: Switch, place: Key, gbps: float, fabric: Fabric) -> Ecn | None:
    """None where they cannot be read, as in segments."""
    try:
        return held_ecn(switch, place, gbps, fabric)
    except LackError:
        return None


def _after(own: Ecn, change: Change) -> Ecn:
    return Ecn(*(old if new is None else new for old, new in zip(own, change, strict=True)))


def _same(one: Ecn, other: Ecn) -> bool:
    return all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(one, other, strict=True))


def _rounded(switch: Switch, profile: Profile, fabric: Fabric) -> Profile:
    _check_reach(profile.ecn, fabric)
    return profile._replace(ecn=_after(profile.ecn, switch.rounded(Change(*profile.ecn), fabric)))


def _check_reach(ecn: Ecn, fabric: Fabric) -> None:
    if ecn.kmin_kb * 1000 > fabric.buffer_bytes:
        warn("a threshold lies above the buffer: if a switch refuses it, turn ECN off instead")


def _outcomes(switch: Switch, wanted: Wanted, fabric: Fabric) -> list[Profile]:
    return [
        Profile(gbps, "", _after(_own(switch, place, gbps, fabric) or NEVER, change))
        for place, gbps, change in {(q.place, q.gbps, change) for q, change in wanted}
    ]


def _expected(marking: _Marking, profiles: Sequence[Profile]) -> list[str]:
    queues = f"the queues of the class {marking.name}" if marking.name else "RoCE's queues"
    return [
        f"At {gbps:g} Gb/s{f' ({group})' * bool(group)}, {queues} should mark from about "
        f"{1000 * ecn.kmin_kb:,.0f} B to {1000 * ecn.kmax_kb:,.0f} B, up to {ecn.pmax:.0%}."
        for gbps, group, ecn in sorted(set(profiles))
        if ecn != NEVER
    ]


def _verify(switch: Switch, expected: Sequence[str]) -> list[str]:
    """What should show, and the commands that show it."""
    return [*(comment(each, switch.mark) for each in expected), *switch.verify]


def _held_back(blank: Switch, names: list[str], lacking: list[str]) -> Plan:
    """The scenario's thresholds came of other switches, and a plan must not spread those."""
    said = (
        f"{some(names)} will not be changed, as nothing shows the {some(lacking)} to keep there: "
        "give the configuration with --current, or all three thresholds in the setting"
    )
    warn(said)
    apply = {blank.suffix: script(comment(f"{said}.", blank.mark), mark=blank.mark)}
    return Plan(names[0], some(names), blank.save, apply, blank.verify, {}, blank.saved_as)


def _for_unknown(
    blank: Switch,
    nodes: list[int],
    fabric: Fabric,
    markings: Sequence[_Marking],
    weights: dict[int, float],
) -> list[Plan]:
    """Switches that are cabled alike share a plan; with no ports' names, all do."""
    by_class = [_ports_by_switch(blank, nodes, fabric, each) for each in markings]
    alike = defaultdict(list)
    for node in nodes:
        alike[tuple(each[node] for each in by_class)].append(fabric.node_names[node])
    plans = []
    for ports_by_class, names in alike.items():
        new, notes, expected = Statements(), [f"For {some(names)}."], []
        for ports, marking in zip(ports_by_class, markings, strict=True):
            new, more = _with_unseen(replace(blank, statements=new), ports, fabric, marking.target)
            notes += more
            expected += _expected(marking, [profile for _, profile in ports])
        if weights:
            shares = zip(weights, _whole_parts([*weights.values()], 100), strict=True)
            said = ", ".join(f"{percent}% for queue {number}" for number, percent in shares)
            notes.append(f"By hand, divide the weight that these queues have: {said}.")
        apply, verify = blank.commands({}, new, [*dict.fromkeys(notes)]), _verify(blank, expected)
        plans.append(Plan(names[0], some(names), blank.save, apply, verify, {}, blank.saved_as))
    return plans


def _ports_by_switch(
    blank: Switch, nodes: list[int], fabric: Fabric, marking: _Marking
) -> dict[int, Ports]:
    rounded = cache(lambda profile: _rounded(blank, profile, fabric))
    ports_of: dict[int, list[tuple[str, Profile]]] = {node: [] for node in nodes}
    for port, profile in marking.by_port.items():
        if _asked(marking.target) and fabric.port_node[port] in ports_of:
            name = fabric.interfaces[port] if fabric.interfaces else ""
            ports_of[fabric.port_node[port]].append((name, rounded(profile)))
    unnamed = {each for ports in ports_of.values() for each in ports if not each[0]}
    return {node: tuple(sorted(unnamed or ports)) for node, ports in ports_of.items()}


def _with_unseen(
    switch: Switch, ports: Ports, fabric: Fabric, target: Target
) -> tuple[Statements, list[str]]:
    """What the plan has so far, with one more class's thresholds; and notes on those."""
    number, blank, notes = _number(target), type(switch)({}), []
    if others := _unasked(target):
        notes.append(f"Nothing shows its {some(others)}, so the scenario's stand in.")
    if blank.binds_unseen and all(name for name, _ in ports):
        queues = [Queue(p, number, switch.place(p, number), each.gbps) for p, each in ports]
        changes = [Change(*profile.ecn) for _, profile in ports]
        notes.append("It replaces the marking that these queues have; with --current it is kept.")
        return switch.changed([*zip(queues, changes, strict=True)], fabric), notes
    profiles = sorted({profile for _, profile in ports})
    for each in profiles:
        own = some([port for port, profile in ports if port and profile == each], 64)
        notes.append(blank.by_hand(each, number) + f" They are {own}." * bool(own))
    notes.append("Or give the configuration with --current, for the whole change.")
    return switch.statements | blank.defined(profiles, number, fabric), notes
