"""A scenario's `[fabric.names]`, and names where its other tables take node ids."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from difffabric.errors import InputError, unknown
from difffabric.fabric.names import Devices, port_key
from difffabric.fabric.topology import Fabric, Kind
from difffabric.formats.scenario.tables import Section, Table
from difffabric.formats.scenario.values import spelling

_Nic = tuple[str | None, str]  # its server, and its port
_NODE_KEYS = ("hosts", "senders", "receiver", "src", "dst", "workers", "servers", "groups", "links")


class _Names(Table):
    servers: list[str] = []  # noqa: RUF012
    nics: list[str] = []  # noqa: RUF012
    switches: list[str] = []  # noqa: RUF012


def nodes_named(name: str, fabric: Fabric) -> list[int]:
    """By `leaf1` or `gpu07/mlx5_1`; `gpu07` stands for all of a server's hosts."""
    devices, nodes, nics = _index(fabric)
    if whole := devices.find(name):
        return nodes[whole]
    server, nic = re.findall(r"([^/:]*).?(.*)", name, re.S)[0]
    if (node := nics.get((devices.find(server), port_key(nic)))) is None:
        raise unknown("host or switch", name, nodes)
    return [node]


@lru_cache(maxsize=1)
def _index(fabric: Fabric) -> tuple[Devices, dict[str, list[int]], dict[_Nic, int]]:
    nodes = defaultdict(list)
    nics: dict[_Nic, int] = {}
    for node, (device, name) in enumerate(zip(fabric.device_names, fabric.node_names, strict=True)):
        for each in dict.fromkeys((device, name)):
            nodes[each].append(node)
        if nic := name.partition("/")[2]:
            nics[device, port_key(nic)] = node
    for node, nic in zip(fabric.port_node.tolist(), fabric.interfaces, strict=False):
        if nic and fabric.kind[node] == Kind.HOST:
            nics[fabric.device_names[node], port_key(nic)] = node
    return Devices(nodes), nodes, nics


def with_names(section: Section, fabric: Fabric) -> Fabric:
    """Servers and switches are listed in the order of their ids, and NICs as in every server."""
    if not section.values:
        return fabric
    given, names = section.parse(_Names), list(fabric.names or [""] * fabric.nodes)
    servers: dict[str, list[int]] = defaultdict(list)
    for host in fabric.hosts.tolist():
        servers[fabric.device_names[host]].append(host)
    switches = np.flatnonzero(fabric.kind == Kind.SWITCH).tolist()
    counts = {
        "servers": len(servers),
        "nics": max(map(len, servers.values())),
        "switches": len(switches),
    }
    for key, listed in given.given().items():
        with section.at(key):
            if len(listed) != counts[key]:
                where = "a server" if key == "nics" else "the fabric"
                raise InputError(f"{len(listed):,} names, but {where} has {counts[key]:,}")
    for switch, name in zip(switches, given.switches, strict=False):
        names[switch] = name
    if given.servers or given.nics:
        for server, hosts in zip(given.servers or servers, servers.values(), strict=True):
            for place, host in enumerate(hosts):
                nic = given.nics[place] if given.nics else f"gpu{place}" * (len(hosts) > 1)
                names[host] = f"{server}/{nic}" if nic else server
    with section.at():
        return fabric.replace(names=tuple(names))


def with_ids(section: Section, fabric: Fabric) -> Section:
    """The table with each name replaced by its node's id; a server's, by those of its hosts."""
    values = dict(section.values)
    for key in (key for key in _NODE_KEYS if key in values):
        with section.at(key):
            is_name = isinstance(values[key], str)
            ids = values[key] = _ids(values[key], fabric)
            if key == "receiver" and isinstance(ids, list):
                if len(ids) != 1:
                    example = f': name one, as "{fabric.node_names[ids[0]]}"' if is_name else ""
                    raise InputError(f"the receiver is one host, not {len(ids)}{example}")
                values[key] = ids[0]
    return replace(section, values=values)


def _ids(value: Any, fabric: Fabric) -> Any:
    if isinstance(value, list):
        found = [(each, _ids(each, fabric)) for each in value]
        return [
            item
            for each, ids in found
            for item in (ids if isinstance(each, str) and ids is not each else [ids])
        ]
    if not isinstance(value, str) or spelling(value) in ("all", "uplinks"):
        return value
    if not re.search(r"[^\W\d]", re.sub("(?i)every", "", value)):
        return value
    return [node for name in value.split(",") for node in nodes_named(name.strip(), fabric)]
