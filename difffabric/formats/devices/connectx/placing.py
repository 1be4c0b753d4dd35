"""Which of a fabric's NICs each port of the dumps is."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from difffabric.fabric.names import natural_order
from difffabric.fabric.nics import servers_of
from difffabric.fabric.topology import Fabric
from difffabric.formats.devices.connectx.dump import Dump, Port, is_named

Ports = Sequence[Port]


class Place(NamedTuple):
    """Some NICs of which the dumps say the same."""

    nics: list[str]
    layers: list[Ports]  # the ports that they may be; the first layer that shows a row decides
    neighbours: Ports  # the others of their server


def superseded(earlier: Dump, later: Sequence[Dump], fabric: Fabric) -> Dump:
    """The dump less the ports that were dumped again."""

    def key(port: Port) -> tuple[str, int, str]:
        return port.server * (port.server in servers_of(fabric)), port.number, port.tool

    again = defaultdict(set)
    for port in (port for dump in later for port in dump.ports):
        again[key(port)].add(port.device * is_named(port.device))

    def is_stale(port: Port) -> bool:
        devices = again[key(port)]
        return bool(devices & {port.device, ""} if is_named(port.device) else devices)

    return replace(earlier, ports=tuple(port for port in earlier.ports if not is_stale(port)))


def by_server(dumps: Iterable[Dump], tool: str) -> list[Ports]:
    """Files that name no server are of one, unless two of them show the same NIC."""
    ports = [port for dump in dumps for port in dump.ports if port.tool == tool]
    ports.sort(key=lambda port: (natural_order(port.device), port.number, port.source))
    unnamed = [(port.device, port.number) for port in ports if not port.server]
    apart, servers = len(set(unnamed)) < len(unnamed), defaultdict(list)
    for port in ports:
        file = port.source * (apart and not port.server)
        servers[port.server, file, port.repeat].append(port)
    return [servers[key] for key in sorted(servers)]


def port_number(device: str, ports: Ports) -> int | None:
    """Which port of its card a device is, if its name and its server's dumps tell.

    mlxconfig shows all of a card's ports, whichever of its devices it is given.
    """
    if function := re.search(r"(?:[\d.]\.|\df|np)([01])$", device):
        return int(function[1]) + 1
    if not (mlx5 := re.fullmatch(r"mlx5_(\d{1,3})", device)):
        return 1 if re.search(r"_pci(conf|_cr)\d+$", device) else None
    first = 0  # the driver numbers a card's ports in a row
    while first < int(mlx5[1]):
        if not (numbers := [port.number for port in ports if port.device == f"mlx5_{first}"]):
            return None
        first += max(numbers)
    return 1 if first == int(mlx5[1]) else 2


def ports_in_use(device: str, ports: Ports, interfaces: Sequence[str]) -> Ports:
    """The device's own port, or all that it may be. A server's one cable tells best."""
    shown = [port for port in ports if port.device == device]
    is_telling = len(interfaces) == 1 and re.search(r"^mlx5_|(\df|np)[01]$", interfaces[0])
    number = port_number(interfaces[0] if is_telling else device, ports)
    return [port for port in shown if port.number == number] or shown


def matched(ports: Ports, interfaces: Sequence[str]) -> list[Ports]:
    """For each NIC of a server, the ports that it may be; nothing if their names do not tell.

    Where no cabling names the NICs, they are taken in order.
    """
    devices = list(dict.fromkeys(port.device for port in ports))
    names = interfaces
    if not any(interfaces):
        if len(ports) == len(interfaces) > len(devices):
            return [[port] for port in ports]
        usual = "mlx5_" if ports[0].tool == "mlxconfig" else "eth"
        in_order = len(devices) == len(interfaces)
        names = devices if in_order else [f"{usual}{i}" for i in range(len(interfaces))]
        if not set(devices) <= set(names):
            return []
    if not set(names) & set(filter(None, devices)):
        return []
    return [ports_in_use(name, ports, interfaces) for name in names]


def places(dumps: Sequence[Dump], fabric: Fabric) -> list[Place]:
    """A server's own dumps come before those that name none, and what runs before mlxconfig's."""
    servers, dumped = servers_of(fabric), defaultdict(list)
    for tool in ("sysfs", "mlxconfig"):
        for ports in by_server(dumps, tool):
            dumped[ports[0].server * (ports[0].server in servers), tool].append(ports)
    named, alike = {server for server, _ in dumped}, defaultdict(list)
    for server, nics in servers.items():
        alike[server * (server in named), tuple(nic.interface for nic in nics)].append(nics)
    found = []
    for (server, interfaces), members in alike.items():
        kinds = [
            dumped[each, tool] for each in {server: 0, "": 0} for tool in ("sysfs", "mlxconfig")
        ]
        layers = [list(_layers(each, interfaces)) for each in kinds]
        own = [port for layer in layers[:2] for ports in layer for port in ports]
        found += [
            Place([nics[i].name for nics in members], [layer[i] for layer in layers], own)
            for i in range(len(interfaces))
        ]
    return found


def _layers(servers: Sequence[Ports], interfaces: Sequence[str]) -> Iterator[Ports]:
    """For each NIC, all that these servers' dumps may show of it."""
    shown = []
    for ports in servers:
        devices = dict.fromkeys(port.device for port in ports)
        any_of = [port for each in devices for port in ports_in_use(each, ports, interfaces)]
        shown.append(matched(ports, interfaces) or [any_of] * len(interfaces))
    for i in range(len(interfaces)):
        yield [port for each in shown for port in each[i]]
