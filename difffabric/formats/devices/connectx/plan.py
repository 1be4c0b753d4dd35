"""What must change on each NIC of a server to give it a setting, and to take it back."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from difffabric.control.setting import OTHER_NICS, Setting
from difffabric.errors import InputError, warn
from difffabric.fabric.nics import EVERY_NIC, NicPort, servers_of
from difffabric.formats.devices.connectx.dump import (
    BY_PARAMETER,
    DEBUGFS,
    Dump,
    Port,
    is_named,
    knob_value,
    limits,
)
from difffabric.formats.devices.connectx.placing import (
    Ports,
    by_server,
    matched,
    port_number,
    ports_in_use,
)
from difffabric.formats.devices.plan import (
    Plan,
    Target,
    comment,
    on_grid,
    quoted,
    shell_script,
    some,
)
from difffabric.scenario import Scenario
from difffabric.unmodelled import not_modelled

# All that a card holds, unless it has 32-bit fields (mstflint's parameter database).
_NARROW = {name: 131_071 for name, knob in BY_PARAMETER.items() if knob.unit == "Mb/s"}
_NARROW["rpg_byte_reset"] = 32_767
_HOW = {
    "mlxconfig": "As root. Takes effect after a firmware reset or a reboot.",
    "sysfs": "As root. Needs NVIDIA's driver stack, and is lost at reboot.",
    "debugfs": "As root. Needs debugfs mounted, and is lost at reboot.",
}
_LEGACY = "The knobs may do nothing while ROCE_CC_LEGACY_DCQCN is false."

# The RDMA devices of Linux's other drivers. `mlx4` is the ConnectX-3, which has other parameters.
_OTHER_MAKERS = (
    r"(?i)(bnxt|bng_re|irdma|i40iw|ice\d|ionic|efa|rdmap\d|erdma|qedr|cxgb|hns|mana|hfi1|qib"
    r"|ocrdma|usnic|vmw_pvrdma|rxe|siw|iwp\d|xsc|mlx4|mthca)"
)
_USABLE = {"mlxconfig": r"mlx5_\w+", "sysfs": r"(eth|en|rdma|roce|rail)\w*"}

Held = dict[tuple[str, int], dict[str, int]]  # parameters by device and port


class _Change(NamedTuple):
    device: str
    number: int
    dumped: Port | None
    nics: Sequence[int]  # those of the server that it may be


def nic_plans(scenario: Scenario, setting: Setting, tool: str, target: Target) -> list[Plan]:
    """A plan for each server. Those of one file that need the same commands share one."""
    _check_makers(scenario, target)
    if "window" in target.knobs and (setting.window or setting.own_values("window")):
        not_modelled("window", "the setting has window = 1, and a ConnectX has no such parameter")
    dumps = [each for each in scenario.sources if isinstance(each, Dump) and each.ports]
    if others := [each.source for each in dumps if all(port.tool != tool for port in each.ports)]:
        warn(f"{some(others)} does not show what {tool} holds, so it gives no way back")
    planner, alike = _Planner(scenario, setting, tool, target), defaultdict(list)
    for server in planner.servers(by_server(dumps, tool)):
        commands = planner.commands(server)
        alike[repr(commands), *(port.source for port in server.dumped[:1])].append(
            (server, commands)
        )
    return [planner.plan([server for server, _ in each], *each[0][1]) for each in alike.values()]


def _check_makers(scenario: Scenario, target: Target) -> None:
    cabled = {nic.interface for nics in servers_of(scenario.fabric).values() for nic in nics}
    if not cabled:
        raise InputError("the fabric has no NIC, so there is nothing to export")
    given = [*target.devices, *target.interfaces]
    for name in sorted(filter(_is_another_makers, {*cabled, *given})):
        cause = f"the plan is for a ConnectX, and {name} is another kind of NIC"
        if name in given or all(map(_is_another_makers, cabled)):
            raise InputError(f"{cause}; only the switches' plans can be written")
        if not given:
            not_modelled(name, cause, "name the others with --device or --interface")


@dataclass(frozen=True)
class _Server:
    """One server, or several of which the same is known."""

    name: str
    subject: str
    nics: list[NicPort]
    dumped: Ports


@dataclass(frozen=True)
class _Planner:
    scenario: Scenario
    setting: Setting
    tool: str
    target: Target

    @cached_property
    def now(self) -> Setting:
        return self.scenario.at_nics(self.scenario.setting)

    @cached_property
    def new(self) -> Setting:
        return self.scenario.at_nics(self.setting)

    @cached_property
    def stated(self) -> dict[str, Any]:
        """Knobs that the user says the NICs hold, though no dump shows them."""
        given = [each for each in self.scenario.sources if isinstance(each, dict)]
        return {name: value for each in given for name, value in each.items()}

    def servers(self, dumped: Sequence[Ports]) -> Iterator[_Server]:
        """A dump that names no server of the fabric may be of any that has none of its own."""
        servers = {
            server: usable
            for server, nics in servers_of(self.scenario.fabric).items()
            if (usable := [nic for nic in nics if not _is_another_makers(nic.interface)])
        }
        every, named = servers_of(self.scenario.fabric), {ports[0].server for ports in dumped}
        rest = self._alike({k: nics for k, nics in servers.items() if k not in named})
        for ports in dumped:
            if (server := ports[0].server) in servers:
                yield _Server(server, server, servers[server], ports)
        unplaced = [ports for ports in dumped if ports[0].server not in every]
        for ports in unplaced:
            file = Path(ports[0].source)
            subject = ports[0].server or f"the server of {file.name}"
            for names in rest or self._alike(servers)[:1]:
                among = f" among {some(names)}" * (len(rest) > 1 or len(servers) < len(every))
                name = ports[0].server or file.stem
                yield _Server(
                    name, f"{subject}, and those set alike{among}", servers[names[0]], ports
                )
        # The others' values are unknown, but their cards are taken to be like the dumped ones.
        like = [replace(port, held={}, pending={}) for ports in dumped[:1] for port in ports]
        for names in () if unplaced else rest:
            subject = "every server" if len(names) == len(every) else some(names)
            name = "others" if dumped and len(rest) == 1 else names[0]
            yield _Server(name, subject, servers[names[0]], like)

    def _alike(self, servers: Mapping[str, list[NicPort]]) -> list[list[str]]:
        """Those whose NICs have the same names, and hold and need the same values."""
        alike = defaultdict(list)
        by_nic = [self.new[knob] for knob, _ in self.setting.nics if knob in self.target.knobs]
        by_nic += [self.now[knob] for knob, _ in self.scenario.setting.nics if knob in self.stated]
        for server, nics in servers.items():
            key = [(nic.interface, *(values[nic.port] for values in by_nic)) for nic in nics]
            alike[tuple(key)].append(server)
        return list(alike.values())

    def commands(self, server: _Server) -> tuple[Held, Held, list[str]]:
        """The values to write, those to write back, and notes."""
        hosts = {self.scenario.fabric.port_node[nic.port] for nic in server.nics}
        interfaces = [nic.interface for nic in server.nics]
        changes, notes = _changes_of(self.tool, self.target, interfaces, len(hosts), server.dumped)
        apply, back = {}, {}
        for change in changes:
            key, nics = change[:2], [server.nics[i] for i in change.nics]
            apply[key], back[key] = self._values(change, nics)
        # The change needs a reset, which would also bring in whatever else waits for the next boot.
        for change in changes if any(apply.values()) else ():
            if (port := change.dumped) and port.pending:
                kept = {name: port.held[name] for name in port.pending}
                for values in (apply, back):
                    values[change[:2]] = kept | values[change[:2]]
                notes.append("It also cancels other values that wait for the next boot.")
        if any(port.held for port in server.dumped) and not any(each.dumped for each in changes):
            devices, file = (
                [*dict.fromkeys(each.device for each in changes)],
                server.dumped[0].source,
            )
            warn(
                f"the plan is for {some(devices)}, and {Path(file).name} shows none of them: "
                "dump every NIC, or name the ones to change"
            )
        off = {*self.scenario.nic.ignore_cnps} & {EVERY_NIC, *(nic.name for nic in server.nics)}
        notes += ["DCQCN is off for RoCE's priority, and the plan does not turn it on."] * bool(off)
        if not all(each.dumped and "roce_cc_legacy_dcqcn" in each.dumped.held for each in changes):
            notes.append(_LEGACY)
        is_known = self.stated or any(each.dumped and each.dumped.held for each in changes)
        return apply, back if is_known else {}, list(dict.fromkeys(notes))

    def _values(
        self, change: _Change, nics: list[NicPort]
    ) -> tuple[dict[str, int], dict[str, int]]:
        held = change.dumped.held if change.dumped else {}
        is_whole = all(knob.name in self.target.knobs for knob in BY_PARAMETER.values())
        apply: dict[str, int] = {}
        back: dict[str, int] = {}
        for parameter, knob in BY_PARAMETER.items():
            if (name := knob.name) not in self.target.knobs:
                continue
            (new, *others), now = (_at(each, name, nics) for each in (self.new, self.now))
            if others:
                raise InputError(
                    f"{name} differs between the NICs of {nics[0].server}, and nothing says which "
                    f"of them {change.device} is: name them in the cabling as {self.tool} does"
                )
            old = self._stated(name, nics[0])
            old = knob_value(parameter, held[parameter]) if parameter in held else old
            # A whole setting, or one by NIC, also has values that nobody meant to change.
            is_idle = is_whole and (bool(held) or name not in self.scenario.nic.knobs)
            is_unmeant = np.ndim(self.new[name]) or (is_idle and old is None)
            if new == old or ([new] == now and is_unmeant):
                continue
            value, before = self._as_held(parameter, new, held), held.get(parameter)
            if before is None and old is not None:
                before = self._as_held(parameter, old, held)
            if value != before:
                apply[parameter] = value
                back |= {} if before is None else {parameter: before}
        return apply, back

    def _stated(self, knob: str, nic: NicPort) -> float | None:
        value = self.stated.get(knob)
        return value.get(nic.name, value.get(OTHER_NICS)) if isinstance(value, dict) else value

    def _as_held(self, parameter: str, value: float, held: Mapping[str, int]) -> int:
        low, high = limits(parameter)
        if parameter == "rpg_byte_reset" and value == high:
            return 0  # off
        is_wide = any(held.get(name, 0) > most for name, most in _NARROW.items())
        is_capped = self.tool == "mlxconfig" or parameter == "rpg_byte_reset"
        if is_capped and not is_wide and round(value) > _NARROW.get(parameter, np.inf):
            raise InputError(
                f"{BY_PARAMETER[parameter].name} = {value:,.0f} is above {_NARROW[parameter]:,}, "
                f"the limit of {parameter.upper()} unless a dump shows that the card holds more"
            )
        value = (1 - value) * 1024 if parameter == "dce_tcp_g" else value
        return on_grid(parameter, value, 1 if parameter == "rpg_threshold" else low, high)

    def plan(self, servers: list[_Server], apply: Held, back: Held, notes: Collection[str]) -> Plan:
        devices = list(dict.fromkeys(device for device, _ in apply))
        subject = (
            f"{some(devices, 16)} of {some([*dict.fromkeys(each.subject for each in servers)], 64)}"
        )
        how = _HOW["debugfs" if self.tool == "sysfs" and _in_debugfs(devices[0]) else self.tool]
        doubts = [each for each in self.scenario.cautions if each.startswith("The NIC dump")]
        lost = [
            f"NOT RESTORED on {device}, port {number}, as nothing shows what it held: "
            + ", ".join(names)
            for (device, number), values in back.items()
            if (names := [name for name in apply[device, number] if name not in values])
        ]
        if lost:
            warn(f"--current lacks values of {len(lost)} of {len(apply)} ports: no way back there")
        files = sorted(
            {Path(port.source).name for each in servers for port in each.dumped if port.held}
        )
        there = map(comment, (f"For {subject}. {how}", *notes, *doubts))
        again = map(comment, (f"Back to {some(files) or '--current'}, for {subject}. {how}", *lost))
        return Plan(
            name=servers[0].name,
            subject=subject,
            save=_save_commands(self.tool, devices),
            saved_as="nics.txt",
            apply={".sh": shell_script(*there, *_set_commands(self.tool, apply))},
            verify=_verify_commands(self.tool, apply),
            way_back={".sh": shell_script(*again, *_set_commands(self.tool, back))} if back else {},
        )


def _at(setting: Setting, knob: str, nics: Sequence[NicPort]) -> list[float]:
    """The knob's distinct values on these NICs."""
    values = np.asarray(setting[knob])
    held = values[[nic.port for nic in nics]] if values.ndim else values
    return [float(str(each)) for each in np.unique(held)]


def _is_another_makers(name: str) -> bool:
    return re.match(_OTHER_MAKERS, name) is not None


def _changes_of(
    tool: str, target: Target, interfaces: Sequence[str], cards: int, dumped: Ports
) -> tuple[list[_Change], list[str]]:
    """The ports to change on a server with so many cards, and what is assumed of them."""
    devices, notes = _devices(tool, target, interfaces, cards, dumped)
    shown = dict.fromkeys(port.device for port in dumped)
    by_nic = matched(dumped, interfaces) if dumped else []
    is_lone = len(devices) == len(shown) == 1 and not is_named(*shown)
    changes = []
    for place, device in enumerate(devices):
        own = [port for port in dumped if is_lone or port.device == device]
        numbers: Sequence[int] = [1]  # in sysfs each port is an interface of its own
        if tool == "mlxconfig":
            numbers = target.ports or _numbers(device, own, dumped, interfaces, cards, notes)
        for number in numbers:
            port = next((each for each in own if each.number == number), None)
            nics = [i for i, name in enumerate(interfaces) if name == device]
            nics = nics or [i for i, ports in enumerate(by_nic) if port in ports]
            if not nics and not any(interfaces) and len(devices) == len(interfaces):
                nics = [place]
            changes.append(_Change(device, number, port, nics or range(len(interfaces))))
    return changes, list(dict.fromkeys(notes))


def _devices(
    tool: str, target: Target, interfaces: Sequence[str], cards: int, dumped: Ports
) -> tuple[list[str], list[str]]:
    if given := target.devices if tool == "mlxconfig" else target.interfaces:
        return list(dict.fromkeys(given)), []
    cabled = [name for name in interfaces if re.fullmatch(_USABLE[tool], name)]
    shown = list(dict.fromkeys(port.device for port in dumped if is_named(port.device)))
    if any(port.is_debugfs for port in dumped):
        if not shown:
            raise InputError(
                f"{dumped[0].source} is of debugfs, and does not say of which device: dump with "
                "`grep -r . /sys/kernel/debug/mlx5/*/cc_params`, or pass its PCI address as "
                "--interface"
            )
        rest = [f"The dump shows {len(shown)} of {len(interfaces)} NICs, and only those change."]
        return shown, rest * (len(shown) < len(interfaces))
    # A dump may name the cabled NICs in another way, such as by their PCI addresses.
    is_other_way = not any(re.fullmatch(_USABLE[tool], name) for name in shown)
    is_whole = len(shown) <= len(interfaces) <= len(dumped)
    if cabled and not (shown and is_other_way and is_whole):
        return cabled, []
    count = cards if tool == "mlxconfig" else len(interfaces)
    if shown and (len(shown) >= count or is_whole):
        rest = [f"The dump has more NICs than the fabric: keep only those of {some(shown)} on it."]
        return shown, rest * (len(shown) > len(interfaces))
    second = [name for name in interfaces if port_number(name, ()) == 2]
    if second and tool == "mlxconfig":
        raise InputError(
            f"{second[0]} is a card's second port, and mlxconfig needs the card's own name: "
            "pass --device and --port, or give the server's dump as --current"
        )
    names = [f"{'mlx5_' if tool == 'mlxconfig' else 'eth'}{i}" for i in range(count)]
    return names, ["The NICs' names and ports are assumed: check them with ibdev2netdev."]


def _numbers(
    device: str, own: Ports, dumped: Ports, interfaces: Sequence[str], cards: int, notes: list[str]
) -> Sequence[int]:
    """mlxconfig's `_P1` is the card's first port, whichever of its devices names the card."""
    is_cabled = any(interfaces)
    if own and (not is_cabled or len(dumped) == len(interfaces)):
        return [port.number for port in own]
    if own and len(used := ports_in_use(own[0].device, dumped, interfaces)) == 1:
        return [used[0].number]
    if not is_cabled and cards < len(interfaces):
        return [1, 2]
    if not own and (number := port_number(device, dumped)):
        return [number]
    if not own and (notes or not device.startswith("mlx5_")):  # its very name is a guess, or opaque
        notes += ["The first port of each card is assumed."] * (not notes)
        return [1]
    raise InputError(
        f"{device} may be the first or the second port of its card: pass --port (twice, if both "
        "are cabled), or give `mlxconfig -e q` of all the server's devices as --current"
    )


def _in_debugfs(device: str) -> bool:
    """There a device goes by its PCI address, which no interface can be named."""
    return re.fullmatch(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.\d+", device) is not None


def _folder(device: str) -> str:
    if "/" in device or not device.strip("."):
        raise InputError(f"{device!r} is no interface's name")
    if _in_debugfs(device):
        return f"/sys/kernel/debug/mlx5/{device}/cc_params"
    return f"/sys/class/net/{device}/ecn"


def _path(device: str, parameter: str) -> str:
    point = "roce_np" if parameter == "min_time_between_cnps" else "roce_rp"
    file = DEBUGFS[parameter] if _in_debugfs(device) else f"{point}/{parameter}"
    return quoted(f"{_folder(device)}/{file}")


def _pairs(changes: Held) -> dict[str, list[str]]:
    """mlxconfig's `NAME_P1=VALUE` for each device that has any."""
    pairs: dict[str, list[str]] = {}
    for (device, number), held in changes.items():
        for name, value in held.items():
            pairs.setdefault(device, []).append(f"{name.upper()}_P{number}={value}")
    return pairs


def _set_commands(tool: str, changes: Held) -> list[str]:
    if not any(changes.values()):
        return [comment("Nothing to change.")]
    if tool == "mlxconfig":
        return [
            " \\\n  ".join([f"mlxconfig -y -d {quoted(device)} set", *pairs])
            for device, pairs in _pairs(changes).items()
        ]
    return [
        f"echo {value} > {_path(device, name)}"
        for (device, _), held in changes.items()
        for name, value in held.items()
    ]


def _save_commands(tool: str, devices: list[str]) -> list[str]:
    """The server's name comes first, so that the dump says whose it is."""
    if tool == "sysfs":
        return ["uname -n", f"grep -r . {' '.join(quoted(_folder(each)) for each in devices)}"]
    names = " ".join(map(quoted, devices))
    return ["uname -n", f'for nic in {names}; do mlxconfig -e -d "$nic" q; done']


def _verify_commands(tool: str, changes: Held) -> list[str]:
    if tool == "sysfs":
        return [
            f"grep -Hvx {value} {_path(device, name)}"
            for (device, _), held in changes.items()
            for name, value in held.items()
        ] + [comment("These print only the values that are wrong.")]
    return [
        line
        for device, pairs in _pairs(changes).items()
        for line in (
            f"mlxconfig -e -d {quoted(device)} q {' '.join(each.split('=')[0] for each in pairs)}",
            comment(f"After the reset, Current should read {' '.join(pairs)}"),
        )
    ]
