"""A switch's configuration as the thresholds of a setting."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from difffabric.control.knobs import THRESHOLDS
from difffabric.control.setting import Setting
from difffabric.errors import InputError, at, warn
from difffabric.fabric.buffers import set_aside_bytes
from difffabric.fabric.topology import Fabric
from difffabric.formats.devices import thresholds
from difffabric.formats.devices.plan import some
from difffabric.formats.devices.switches.switch import Key, Queue, Switch, port_key
from difffabric.formats.devices.thresholds import Ecn, Profile
from difffabric.scenario import Scenario


def own_ports(name: str, fabric: Fabric) -> np.ndarray:
    """The ports of the fabric's switch of this name; none if it has no such switch."""
    nodes = [i for i, each in enumerate(fabric.node_names) if each.lower() == name.lower()]
    return np.flatnonzero(np.isin(fabric.port_node, nodes) & fabric.marks)


def cabled_queues(
    switch: Switch, fabric: Fabric, number: int | None = None
) -> list[tuple[Queue, int | None]]:
    """RoCE's queues, with the fabric's port and its speed where a cabling table names them."""
    ports = own_ports(switch.hostname, fabric).tolist() if fabric.interfaces else []
    cabled = {port_key(fabric.interfaces[port]): port for port in ports}
    queues = switch.queues(number, [fabric.interfaces[port] for port in ports])
    return [
        (queue if port is None else queue._replace(gbps=float(fabric.port_gbps[port])), port)
        for queue in queues
        for port in [cabled.get(port_key(queue.port))]
    ]


def read_thresholds(switch: Switch, fabric: Fabric) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The knobs, and cautions. Bytes hold at any speed, so they are read by speed."""
    queues, profiles = [queue for queue, _ in cabled_queues(switch, fabric)], switch.profiles()
    if not profiles:
        what = "WRED_PROFILE" if switch.system == "sonic" else "queue or profile"
        raise InputError(f"no {what} marks with ECN; for such a switch, use the preset pfc-only")
    ours = {name: parsed for name in profiles if (parsed := Profile.parse(name))}
    if not queues and ours and all(each.group for each in ours.values()):
        return _by_group(switch, fabric, ours), ()
    speeds = thresholds.marking_speeds(fabric) or [fabric.host_gbps]
    places = {gbps: _place(switch, queues, gbps) for gbps in speeds}
    found = {gbps: held_ecn(switch, place, gbps, fabric) for gbps, place in places.items()}
    never = Setting.preset("pfc-only", fabric).to_dict()
    unmarked = Ecn(*(never[name] for name in THRESHOLDS))
    by_gbps = {gbps: ecn or unmarked.scaled(gbps / fabric.host_gbps) for gbps, ecn in found.items()}
    cautions = [
        f"In {switch.source} no lossless queue of {gbps:g} Gb/s uses a profile that marks "
        f"({some(list(profiles))}), so nothing is marked there, as under pfc-only."
        for gbps, ecn in found.items()
        if ecn is None
    ]
    return thresholds.from_speeds(by_gbps, fabric.host_gbps), tuple(cautions)


def held_ecn(switch: Switch, place: Key, gbps: float, fabric: Fabric) -> Ecn | None:
    """The thresholds as the chip holds them: rounded up to its grid."""
    ecn, step = switch.ecn(place, gbps, fabric), switch.step_bytes(fabric)
    if ecn is None or step == 1:
        return ecn
    low, high = (math.ceil(round(kb * 1000) / step) * step / 1000 for kb in ecn[:2])
    return Ecn(low, high, ecn.pmax)


def _place(switch: Switch, queues: list[Queue], gbps: float) -> Key:
    """What holds the thresholds for most queues of this speed."""
    profiles = switch.profiles()
    alike = [q for q in queues if q.gbps == gbps] or [q for q in queues if q.gbps is None]
    ours = profiles.get(Profile(gbps, "", Ecn(0, 0, 0)).name)
    if ours and not any(queue.gbps == gbps for queue in queues):
        return ours
    if alike:
        marking = [queue for queue in alike if queue.place in profiles.values()]
        if 0 < len(marking) < len(alike):
            bare = [f"{q.port}|{q.number}" for q in alike if q.place not in profiles.values()]
            warn(f"{switch.source}: the lossless queues {some(bare)} do not mark; the others do")
        used = Counter(queue.place for queue in marking or alike)
        names = [
            name for place, _ in used.most_common() for name in profiles if profiles[name] == place
        ]
        if len(names) > 1:
            warn(f"{gbps:g} Gb/s ports use the profiles {some(names)}; {names[0]} is read")
        return used.most_common(1)[0][0]
    used = Counter(queue.place for queue in queues)
    names = [name for name, place in profiles.items() if place in used or not queues]
    if len(names) > 1:
        raise InputError(
            f"nothing says which of the profiles {some(names)} serves {gbps:g} Gb/s ports; "
            "include the ports and queues of a switch that has some, or keep one profile"
        )
    return profiles[names[0]] if names else queues[0].place


def _by_group(switch: Switch, fabric: Fabric, ours: dict[str, Profile]) -> dict[str, Any]:
    """Our own export by tier or port. A tier's thresholds are given at host speed."""
    by_group = {}
    for name, (gbps, group, _) in ours.items():
        if ecn := switch.ecn(switch.profiles()[name], gbps, fabric):
            by_group[group] = ecn.scaled(fabric.host_gbps / gbps if "tier" in group else 1)
    return thresholds.from_groups(by_group)


def with_switches(scenario: Scenario, switches: Sequence[Switch]) -> Scenario:
    """The scenario with these switches as they are set."""
    for switch in switches:
        with at(switch.source):
            thresholds, cautions = read_thresholds(switch, scenario.fabric)
            for caution in cautions:
                warn(caution)
            scenario = scenario.replace(
                setting=scenario.setting.overlaid(thresholds, scenario),
                fabric=_with_pfc(scenario.fabric, switch),
                cautions=scenario.cautions + cautions,
                sources=scenario.sources,
            )
    return scenario


def _with_pfc(fabric: Fabric, switch: Switch) -> Fabric:
    if (pfc := switch.pfc(fabric)) is None:
        return fabric
    try:
        set_aside_bytes(fabric.replace(pfc=pfc))
    except InputError as error:
        warn(f"{switch.source}: its PFC headroom is not used, since {error}")
        pfc = replace(pfc, headroom_bytes=fabric.pfc.headroom_bytes)
    return fabric.replace(pfc=pfc)
