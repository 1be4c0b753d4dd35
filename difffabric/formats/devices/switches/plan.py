"""The plans that give every switch of a fabric its thresholds."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from difffabric.control.setting import Setting
from difffabric.errors import InputError, warn
from difffabric.fabric.topology import Fabric, Kind
from difffabric.formats.devices import thresholds
from difffabric.formats.devices.plan import Plan, Target, comment, some
from difffabric.formats.devices.switches.reading import cabled_queues, held_ecn, own_ports
from difffabric.formats.devices.switches.switch import ROCE_CLASS, Queue, Switch, Wanted
from difffabric.formats.devices.thresholds import Ecn, Profile
from difffabric.scenario import Scenario

ByPort = dict[int, Profile]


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
    if any(each.ecn.kmin_kb * 1000 > fabric.buffer_bytes for each in by_port.values()):
        warn("a threshold lies above the buffer: if a switch refuses it, turn ECN off instead")
    for name in (fabric.interfaces[port] for port in by_port if fabric.interfaces):
        if not re.fullmatch(r"[\w/.:-]+( \d[\w/.:-]*)?", name):
            raise InputError(f"{name!r} cannot stand in a command as a switch's port")
    given = [each for each in switches if isinstance(each, system)]
    plans = [_for_configuration(each, fabric, by_port, target) for each in given]
    covered = {each.hostname.lower() for each in given}
    nodes = np.flatnonzero(fabric.kind == Kind.SWITCH).tolist()
    rest = [node for node in nodes if fabric.node_names[node].lower() not in covered]
    if not given or len(rest) < len(nodes):
        return plans + _for_unknown(system({}), rest, fabric, by_port, target)
    if len(given) < len(nodes):
        warn(
            f"the fabric has {len(nodes):,} switches, and --current the configuration of "
            f"{len(given)}: its plan suits another switch only if that is configured alike"
        )
    return plans


def _for_configuration(switch: Switch, fabric: Fabric, by_port: ByPort, target: Target) -> Plan:
    by_port = _on_grid(by_port, switch.step_bytes(fabric))
    own = own_ports(switch.hostname, fabric).tolist()
    choices = list(dict.fromkeys(by_port[port] for port in own or by_port))
    wanted, skipped = [], []
    for queue, port in cabled_queues(switch, fabric, target.traffic_class):
        profile = _suiting(queue, choices, fabric) if port is None else by_port[port]
        if profile:
            wanted.append((queue, profile))
        else:
            skipped.append(queue.port)
    new = dict(switch.statements)
    if not _holds(switch, wanted, fabric):
        new = switch.changed(wanted, fabric)
    subject = switch.hostname or f"the switch of {switch.source}"
    notes = [f"For {subject}."]
    if priorities := switch.lossless():
        notes.append(f"Its lossless priorities are {', '.join(map(str, priorities))}.")
    if unbound := [each for each in choices if each not in {profile for _, profile in wanted}]:
        number = ROCE_CLASS if target.traffic_class is None else target.traffic_class
        new |= {k: v for k, v in switch.defined(unbound, number, fabric).items() if k not in new}
        names = some([each.name for each in unbound])
        notes.append(f"{switch.source} has no queue known to suit {names}; bind it by hand.")
        warn(notes[-1])
    if skipped:
        notes.append(f"Left as they are: {some(list(dict.fromkeys(skipped)))}.")
    old, back = switch.statements, [f"Back to {switch.source}, for {subject}."]
    return Plan(
        name=switch.hostname or Path(switch.source).stem,
        subject=subject,
        save=switch.save,
        apply=switch.commands(old, new, notes),
        verify=_verify(switch, [profile for _, profile in wanted] + unbound),
        way_back=switch.commands(new, old, back),
    )


def _holds(switch: Switch, wanted: Wanted, fabric: Fabric) -> bool:
    """Whether every queue marks as wanted already, in whatever words its configuration says so."""
    try:
        return all(
            (ecn := held_ecn(switch, place, profile.gbps, fabric))
            and all(map(math.isclose, ecn, profile.ecn))
            for place, profile in {(queue.place, profile) for queue, profile in wanted}
        )
    except InputError:  # thresholds that cannot be read, such as those in segments
        return False


def _verify(switch: Switch, profiles: Sequence[Profile]) -> list[str]:
    """The commands, and what they should show."""
    expected = [
        f"At {gbps:g} Gb/s{f' ({group})' * bool(group)}, RoCE's queues should mark from about "
        f"{1000 * ecn.kmin_kb:,.0f} B to {1000 * ecn.kmax_kb:,.0f} B, up to {ecn.pmax:.0%}."
        for gbps, group, ecn in sorted(set(profiles))
    ]
    return [*(comment(each, switch.mark) for each in expected), *switch.verify]


def _suiting(queue: Queue, choices: list[Profile], fabric: Fabric) -> Profile | None:
    """The one profile for the queue's speed. A port of unknown speed counts as a host's."""
    gbps = queue.gbps or (choices[0].gbps if len(choices) == 1 else fabric.host_gbps)
    suiting = [each for each in choices if each.gbps == gbps]
    return suiting[0] if len(suiting) == 1 else None


def _for_unknown(
    blank: Switch, nodes: list[int], fabric: Fabric, by_port: ByPort, target: Target
) -> list[Plan]:
    """Switches that are cabled alike share a plan; with no ports' names, all do."""
    by_port = _on_grid(by_port, blank.step_bytes(fabric))
    number = ROCE_CLASS if target.traffic_class is None else target.traffic_class
    ports_of = defaultdict(list)
    for port, profile in by_port.items():
        if fabric.interfaces:
            ports_of[fabric.port_node[port]].append((fabric.interfaces[port], profile))
    alike = defaultdict(list)
    for node in nodes:
        alike[tuple(sorted(ports_of[node]))].append(fabric.node_names[node])
    plans = []
    for ports, names in alike.items():
        profiles = sorted({profile for _, profile in ports} or set(by_port.values()))
        queues = {q.port: q for q in blank.queues(number, [port for port, _ in ports])}
        wanted = [(queues[port], profile) for port, profile in ports if port in queues]
        notes = [f"For {some(names)}."]
        if wanted:
            new = blank.changed(wanted, fabric)
        else:
            new = blank.defined(profiles, number, fabric)
            notes += [
                f"{each.name} is for queue {number} on ports of {each.gbps:g} Gb/s"
                + (f" ({each.group})" if each.group else "")
                + "".join(
                    f": {some(own, 64)}" for own in [[p for p, q in ports if q == each]] if own
                )
                for each in profiles
            ]
            notes.append("Bind each by hand, or give the configuration with --current.")
        apply = blank.commands({}, new, notes)
        plans.append(Plan(names[0], some(names), blank.save, apply, _verify(blank, profiles), {}))
    return plans


def _on_grid(by_port: ByPort, step_bytes: float) -> ByPort:
    """The chip would round up, so the nearest step is written."""
    if step_bytes == 1:
        return by_port
    moved = {}
    for profile in dict.fromkeys(by_port.values()):
        low, high = (max(round(kb * 1000 / step_bytes), 1) * step_bytes for kb in profile.ecn[:2])
        moved[profile] = profile._replace(ecn=Ecn(low / 1000, high / 1000, profile.ecn.pmax))
        if not all(map(math.isclose, moved[profile].ecn, profile.ecn)):
            warn(
                f"{profile.name}'s thresholds are exported as {low:,.0f} and {high:,.0f} B: "
                f"the switch holds multiples of {step_bytes:,.0f} B"
            )
    return {port: moved[profile] for port, profile in by_port.items()}
