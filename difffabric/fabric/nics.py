"""A fabric's NICs by name, for what differs from one to the next."""

import re
from collections import Counter
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from difffabric.fabric.names import natural_order
from difffabric.fabric.topology import Fabric, Kind

EVERY_NIC = "*"


class NicPort(NamedTuple):
    """A host's port on the network."""

    name: str  # its host's, such as `gpu07` or `gpu07/mlx5_1`; of a host's two ports, each has one
    port: int
    server: str
    interface: str  # empty if no cabling table names it


@lru_cache(maxsize=4)
def servers_of(fabric: Fabric) -> dict[str, list[NicPort]]:
    """Each server's NICs, in the order of their names."""
    ports = np.flatnonzero(fabric.is_nic & (fabric.kind[fabric.port_peer] != Kind.NVSWITCH))
    hosts = fabric.port_node[ports].tolist()
    links, seen = Counter(hosts), Counter[int]()
    servers: dict[str, list[NicPort]] = {}
    for host, port in sorted(zip(hosts, ports.tolist(), strict=True)):
        name, server = fabric.node_names[host], fabric.device_names[host]
        interface = fabric.interfaces[port] if fabric.interfaces else name.partition("/")[2]
        interface = re.sub(r"^gpu\d+$", "", interface)  # a host's usual name within its server
        seen[host] += 1
        if links[host] > 1:
            name = f"{server}/{interface}" if fabric.interfaces else f"{name}#{seen[host]}"
        servers.setdefault(server, []).append(NicPort(name, port, server, interface))
    return {
        server: sorted(nics, key=lambda nic: natural_order(nic.interface))
        for server, nics in servers.items()
    }


@lru_cache(maxsize=4)
def nics_of(fabric: Fabric) -> dict[str, NicPort]:
    return {nic.name: nic for nics in servers_of(fabric).values() for nic in nics}


def ports_named(fabric: Fabric, names: Collection[str]) -> Bool[np.ndarray, " port"]:
    named = np.zeros(fabric.ports, bool)
    named[[nic.port for nic in nics_of(fabric).values() if nic.name in names]] = True
    return fabric.is_nic if EVERY_NIC in names else named
