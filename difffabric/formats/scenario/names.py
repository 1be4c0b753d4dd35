"""A scenario's `[fabric.names]`, and names where its other tables take node ids."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from difffabric.errors import InputError, unknown
from difffabric.fabric.topology import Fabric, Kind
from difffabric.formats.scenario.tables import Section, Table
from difffabric.formats.scenario.values import spelling

_NODE_KEYS = ("hosts", "senders", "receiver", "src", "dst", "workers", "servers", "groups", "links")


class _Names(Table):
    servers: list[str] = []  # noqa: RUF012
    nics: list[str] = []  # noqa: RUF012
    switches: list[str] = []  # noqa: RUF012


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
    nodes: dict[str, list[int]] = defaultdict(list)
    for node, names in enumerate(zip(fabric.node_names, fabric.device_names, strict=True)):
        for name in set(names):
            nodes[name].append(node)
    wanted = [name.strip() for name in value.split(",")]
    for name in wanted:
        if name not in nodes:
            raise InputError(f"{unknown('host or switch', name, nodes)!s:.300}")
    return [node for name in wanted for node in nodes[name]]
