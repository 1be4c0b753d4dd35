"""What must change on each NIC of a server to give it a setting, and to take it back."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from difffabric.control.setting import Setting
from difffabric.errors import warn
from difffabric.fabric.names import natural_order
from difffabric.fabric.topology import Fabric, Kind
from difffabric.formats.devices.connectx.commands import (
    Held,
    save_commands,
    set_commands,
    verify_commands,
)
from difffabric.formats.devices.connectx.dump import BY_PARAMETER, Dump, Port, knob_value, limits
from difffabric.formats.devices.grids import on_grid
from difffabric.formats.devices.plan import Plan, Target, comment, script, some
from difffabric.scenario import Scenario

_MLXCONFIG_MAX_RATE = 131_071
_NOTES = {
    "mlxconfig": "As root. Takes effect after a firmware reset or a reboot.",
    "sysfs": "As root. Needs NVIDIA's driver stack, and is lost at reboot.",
}
_LEGACY = "The knobs may do nothing while ROCE_CC_LEGACY_DCQCN is false."


def nic_plans(
    scenario: Scenario,
    setting: Setting,
    tool: str,
    target: Target,
    dumps: Sequence[Dump],
    stated: Mapping[str, Any],
) -> list[Plan]:
    """A plan for each server whose dumps were given, or one for all.

    `stated` are knobs that the user says every port holds, though no dump shows them.
    """
    if setting.window:
        warn("the setting has window = 1, which a ConnectX has no parameter for")
    if others := [dump.source for dump in dumps if dump.tool != tool]:
        warn(f"{some(others)} does not show what {tool} holds, so it gives no way back")
    servers = _by_server([dump for dump in dumps if dump.tool == tool])
    return [_plan(scenario, setting, tool, target, each, stated) for each in servers or [[]]]


def _by_server(dumps: Sequence[Dump]) -> list[list[Dump]]:
    """Dumps of different NICs are of one server; a NIC's name again begins another."""
    servers: list[list[Dump]] = []
    for dump in dumps:
        if not servers or any(dump.ports.keys() & each.ports for each in servers[-1]):
            servers.append([])
        servers[-1].append(dump)
    return servers


def _plan(
    scenario: Scenario,
    setting: Setting,
    tool: str,
    target: Target,
    dumps: list[Dump],
    stated: Mapping[str, Any],
) -> Plan:
    dumped = {port: held for dump in dumps for port, held in dump.ports.items()}
    ports, assumed = _ports(scenario.fabric, tool, target, list(dumped))
    in_dumps = _in_dumps(ports, list(dumped))
    before = {port: _held(stated, tool) | dumped.get(in_dumps[port], {}) for port in ports}
    apply = _changes(scenario, setting, tool, before)
    # The change needs a reset, which would also bring in whatever else waits for the next boot.
    pending = {port: held for dump in dumps for port, held in dump.pending.items()}
    kept = {port: pending.get(in_dumps[port], {}) for port in ports if any(apply.values())}
    for port, names in kept.items():
        apply[port] = {name: before[port][name] for name in names} | apply[port]
    if dumped and not any(each in dumped for each in in_dumps.values()):
        warn(
            f"the plan is for {some([*dict.fromkeys(port.device for port in ports)])}, and "
            f"{dumps[0].source} shows none of them: dump every NIC, or name the ones to change"
        )
    back = {port: {k: before[port][k] for k in apply[port] if k in before[port]} for port in ports}
    devices = list(dict.fromkeys(port.device for port in ports))
    sources = some([dump.source for dump in dumps]) or "--current"
    subject = f"{some(devices, 16)} of " + (
        f"the server of {sources}, and of those set alike" if dumps else "every server"
    )
    notes = [f"For {subject}. {_NOTES[tool]}"]
    notes += ["The NICs' names are assumed: check them with ibdev2netdev."] * assumed
    notes += ["It also cancels other values that wait for the next boot."] * any(kept.values())
    notes += _what_is_new(scenario, setting) * (not all(before.values()))
    notes += [each for each in scenario.cautions if each.startswith("The NIC dump")] or [_LEGACY]
    lost = [
        f"NOT RESTORED on {port.device}, port {port.number}, as nothing shows what it held: "
        + ", ".join(name for name in apply[port] if name not in back[port])
        for port in ports
        if len(back[port]) < len(apply[port])
    ]
    is_known = any(before.values())
    if is_known and lost:
        warn(f"--current lacks values of {len(lost)} of {len(ports)} ports: no way back for those")
    way_back = [comment(each) for each in (f"Back to {sources}. {_NOTES[tool]}", *lost)]
    return Plan(
        name=Path(dumps[0].source).stem if dumps else "",
        subject=subject,
        save=save_commands(tool, devices),
        apply={".sh": script(*map(comment, notes), *set_commands(tool, apply))},
        verify=verify_commands(tool, apply),
        way_back={".sh": script(*way_back, *set_commands(tool, back))} if is_known else {},
    )


def _ports(
    fabric: Fabric, tool: str, target: Target, dumped: list[Port]
) -> tuple[list[Port], bool]:
    """The ports to change, and whether their devices' names are only the usual ones."""
    cabled = np.flatnonzero(fabric.is_nic & (fabric.kind[fabric.port_peer] != Kind.NVSWITCH))
    links = Counter(fabric.port_node[cabled].tolist())
    nics = max(Counter(fabric.device_names[host] for host in links).values(), default=1)
    ports_a_nic = min(max(links.values(), default=1), 2)
    named = {fabric.names[host].partition("/")[2] for host in links if fabric.names}
    named |= {fabric.interfaces[port] for port in cabled if fabric.interfaces}
    usable = r"mlx5_\w+" if tool == "mlxconfig" else r"(eth|en|rdma|roce|rail)\w*"
    in_fabric = sorted((name for name in named if re.fullmatch(usable, name)), key=natural_order)
    in_dumps = [name for name in dict.fromkeys(port.device for port in dumped) if _is_name(name)]
    if tool == "sysfs":  # there each port is an interface of its own
        known = target.interfaces or in_fabric or in_dumps * (len(in_dumps) >= nics * ports_a_nic)
        names = known or [f"eth{i}" for i in range(nics * ports_a_nic)]
        return [Port(name, 1) for name in dict.fromkeys(names)], not known
    known = target.devices or in_dumps * (len(in_dumps) >= nics) or in_fabric
    numbers = target.ports or sorted({port.number for port in dumped})
    if not numbers:
        numbers = [1] if in_fabric else list(range(1, ports_a_nic + 1))
    names = known or [f"mlx5_{i}" for i in range(nics)]
    return [Port(name, n) for name in dict.fromkeys(names) for n in numbers], not known


def _is_name(device: str) -> bool:
    return bool(device) and not device.startswith("#")


def _in_dumps(ports: list[Port], dumped: list[Port]) -> dict[Port, Port]:
    """What the dumps call each port. A dump of one unnamed NIC serves only a plan for one NIC."""
    devices, names = ({port.device for port in each} for each in (ports, dumped))
    if len(devices) == len(names) == 1 and not _is_name(*names):
        return {port: port._replace(device=dumped[0].device) for port in ports}
    return {port: port for port in ports}


def _what_is_new(scenario: Scenario, setting: Setting) -> list[str]:
    """A NIC with no dump gets every knob, so a reviewer must be told which are the change."""
    new, now = setting.to_dict(), scenario.setting.to_dict()
    names = [name for name, knob in BY_PARAMETER.items() if new[knob.name] != now[knob.name]]
    return [
        f"Only {', '.join(names)} differ{'s' * (len(names) == 1)} from today's setting."
        if names
        else "No NIC knob differs from today's setting.",
        "A NIC with no dump gets every knob, as the forecast assumed it.",
    ]


def _changes(scenario: Scenario, setting: Setting, tool: str, before: Held) -> Held:
    """A port with a dump gets what differs from it. Any other gets every knob that was scored."""
    new, now = setting.to_dict(), scenario.setting.to_dict()
    scored = {name for name in new if name in scenario.nic.knobs or new[name] != now[name]}
    changes = {}
    for port, held in before.items():
        today = now | {
            BY_PARAMETER[name].name: knob_value(name, value)
            for name, value in held.items()
            if name in BY_PARAMETER
        }
        differing = {name: new[name] for name in scored if not held or new[name] != today[name]}
        changes[port] = {k: v for k, v in _held(differing, tool).items() if held.get(k) != v}
    return changes


def _held(knobs: Mapping[str, Any], tool: str) -> dict[str, int]:
    """Knobs as the card holds them, by parameter."""
    held = {}
    for parameter, knob in BY_PARAMETER.items():
        if knob.name in knobs:
            value = (1 - knobs["g"]) * 1024 if knob.name == "g" else knobs[knob.name]
            low, high = limits(parameter)
            low = 1 if parameter == "rpg_threshold" else low
            high = _MLXCONFIG_MAX_RATE if (knob.unit, tool) == ("Mb/s", "mlxconfig") else high
            off = parameter == "rpg_byte_reset" and value == high
            held[parameter] = 0 if off else on_grid(parameter, value, low, high)
    return held
