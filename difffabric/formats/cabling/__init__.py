"""A cabling table as a fabric: a row for each cable, with the devices and ports at its ends."""

from collections import defaultdict

import numpy as np

from difffabric.errors import InputError, at
from difffabric.fabric.builders import NVLINK_DELAY_US
from difffabric.fabric.names import natural_order
from difffabric.fabric.topology import MAX_NODES, Fabric, Kind
from difffabric.files import PathLike
from difffabric.formats.cabling.devices import Cable, End, fastest_network, kinds_of
from difffabric.formats.cabling.table import is_cabling, read_cables

__all__ = ["is_cabling", "read_cabling"]


def read_cabling(
    path: PathLike, *, delay_us: float = 1, nvlink_gbps: float = 2880, dual_homed: bool = False
) -> Fabric:
    """Each port of a server is a host, or with `dual_homed` each two; they share an NVSwitch.

    Hosts take their ids in the order of their names. A cable may be listed from both ends.
    Unused ports, links that are down and the management network are left out.
    """
    cables, roles = read_cables(path, delay_us)
    with at(path):
        kinds = kinds_of(cables, roles)
        if not (cables := fastest_network(cables, kinds)):
            raise InputError("the table has no cable in use")
        return _fabric(cables, kinds, delay_us, 1 + dual_homed, nvlink_gbps)


def _fabric(
    cables: list[Cable],
    kinds: dict[str, Kind],
    delay_us: float,
    ports_a_host: int,
    nvlink_gbps: float,
) -> Fabric:
    ports: dict[str, list[str]] = defaultdict(list)
    for device, port in (end for cable in cables for end in cable.ends):
        ports[device].append(port)
    kinds = {device: kind for device, kind in kinds.items() if device in ports}
    names: list[str] = []
    node_of: dict[End, int] = {}
    servers: dict[str, range] = {}
    for server in (device for device, kind in kinds.items() if kind == Kind.HOST):
        own, first = sorted(ports[server], key=natural_order), len(names)
        node_of |= {End(server, port): first + i // ports_a_host for i, port in enumerate(own)}
        nics = own[::ports_a_host]
        names += [f"{server}/{nic}" for nic in nics] if len(nics) > 1 else [server]
        if len(nics) > 1:
            servers[server] = range(first, len(names))
    hosts = len(names)
    links = [
        (host, hosts + place, nvlink_gbps, NVLINK_DELAY_US)
        for place, members in enumerate(servers.values())
        for host in members
    ]
    interfaces = [""] * (2 * len(links))
    names += [f"{server}/nvswitch" for server in servers]
    for switch in (device for device, kind in kinds.items() if kind == Kind.SWITCH):
        node_of |= {End(switch, port): len(names) for port in ports[switch]}
        names.append(switch)
    if len(names) > MAX_NODES:
        raise InputError(f"{len(names):,} hosts and switches is over the limit of {MAX_NODES:,}")
    # In the order of the nodes, so that the order of the rows changes no route.
    upwards: list[tuple[End, End, Cable]] = []
    for cable in cables:
        a, b = sorted(cable.ends, key=node_of.__getitem__)
        upwards.append((a, b, cable))
    upwards.sort(key=lambda each: (node_of[each[0]], node_of[each[1]], natural_order(each[0].port)))
    for a, b, cable in upwards:
        late_us = delay_us if np.isnan(cable.delay_us) else cable.delay_us
        links.append((node_of[a], node_of[b], cable.gbps, late_us))
        interfaces += [a.port, b.port]
    fabric = Fabric.of(
        links,
        nvswitches=np.arange(hosts, hosts + len(servers)).tolist(),
        switches=np.arange(hosts + len(servers), len(names)).tolist(),
    )
    return fabric.replace(names=tuple(names), interfaces=tuple(interfaces))
