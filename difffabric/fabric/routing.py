"""Routes: shortest by hops over the links that are up, with ECMP among equals; or as given."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt32
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from difffabric.errors import InputError
from difffabric.fabric.topology import Fabric, Kind

NO_PORT = -1
FAR = 200  # hops; more than any route has
FIRST_SOURCE_PORT, DESTINATION_PORT = 10_000, 100  # the UDP ports of HPCC's ns-3
_BLOCK = 2**22  # candidate next hops held at once

Nodes = Int[np.ndarray, " flow"]
Ports = Int[np.ndarray, "flow hop"]
Up = Bool[np.ndarray, " link"]  # false for a link that has failed; None stands for all true


class Routes(NamedTuple):
    """The ports that each flow's data and its ACKs leave by, NIC first, padded with NO_PORT."""

    data: Ports
    ack: Ports


def address(node: Nodes) -> UInt32[np.ndarray, " flow"]:
    """A host's IPv4 address, as the ns-3 family numbers them."""
    return (0x0B000001 + 256 * np.asarray(node)).astype(np.uint32)


def ecmp_routes(
    fabric: Fabric, src: Nodes, dst: Nodes, flow: Nodes, seed: int = 0, up: Up | None = None
) -> Routes:
    """Routes by hash. `flow` tells a pair's flows apart, as their UDP source port does.

    A flow with no way round the links that are not `up` keeps its route through them.
    """
    source_port = (FIRST_SOURCE_PORT + flow).astype(np.uint32)
    there = source_port | np.uint32(DESTINATION_PORT << 16)
    back = source_port << np.uint32(16) | np.uint32(DESTINATION_PORT)

    def walked(flows: np.ndarray | slice, up: Up | None) -> np.ndarray:
        ways = ((src, dst, there), (dst, src, back))
        return np.stack(
            [_walk(fabric, a[flows], b[flows], udp[flows], seed, up) for a, b, udp in ways]
        )

    routes = walked(slice(None), None)
    if up is not None and not up.all() and (joined := is_joined(fabric, src, dst, up)).any():
        detours = walked(joined, up)
        hops = max(routes.shape[2], detours.shape[2])
        routes = padded(routes, hops)
        routes[:, joined] = padded(detours, hops)
    return Routes(*routes)


def is_joined(fabric: Fabric, src: Nodes, dst: Nodes, up: Up) -> Bool[np.ndarray, " flow"]:
    """Whether the links that are up leave each flow a route."""
    targets, target = np.unique(dst, return_inverse=True)
    return hops_to(fabric, targets, up)[target, src] < FAR


def padded(ports: np.ndarray, hops: int) -> np.ndarray:
    """Routes, with room for so many hops."""
    more = [(0, 0)] * (ports.ndim - 1) + [(0, hops - ports.shape[-1])]
    return np.pad(ports, more, constant_values=NO_PORT)


def capacity_schedule(fabric: Fabric) -> tuple[np.ndarray, np.ndarray]:
    """The times of change, from 0, and each link's share of its speed from each of them on."""
    spells = [(each.from_us, each.until_us) for each in fabric.slow_receivers]
    change_us = np.unique([0.0, *(change.at_us for change in fabric.schedule), *np.ravel(spells)])
    change_us = change_us[np.isfinite(change_us)]
    shares = np.ones((len(change_us), len(fabric.ends)))
    for change in sorted(fabric.schedule, key=lambda change: change.at_us):
        shares[np.ix_(change_us >= change.at_us, np.array(change.links, int))] = change.share
    return change_us, shares


def drain_gbps(fabric: Fabric) -> np.ndarray:
    """From each time of change on, the most that each port's peer takes; infinite for most."""
    change_us = capacity_schedule(fabric)[0]
    gbps = np.full((len(change_us), fabric.ports), np.inf)
    for each in fabric.slow_receivers:
        lasts = (each.from_us <= change_us) & (change_us < each.until_us)
        cells = np.ix_(lasts, fabric.port_peer == each.host)
        gbps[cells] = np.minimum(gbps[cells], each.gbps)
    return gbps


def link_states(
    fabric: Fabric,
) -> tuple[Bool[np.ndarray, "state link"], Int[np.ndarray, " change"]]:
    """Each different set of links that is up, the first at time 0; and each change's set."""
    up = capacity_schedule(fabric)[1] > 0
    numbers: dict[bytes, int] = {}
    state = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in up])
    return up[np.unique(state, return_index=True)[1]], state


def given_ports(
    fabric: Fabric, src: Nodes, switches: Int[np.ndarray, "flow hop"], dst: Nodes
) -> Ports:
    """The ports along given switches (padded with -1)."""
    nodes = np.column_stack([src, switches, np.full(len(src), -1)])
    nodes[np.arange(len(src)), 1 + (switches >= 0).sum(axis=1)] = dst
    here, there = nodes[:, :-1], nodes[:, 1:]
    keys, first = np.unique(fabric.port_node << 32 | fabric.port_peer, return_index=True)
    wanted = here << 32 | there
    at = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    for flow, hop in np.argwhere((there >= 0) & (keys[at] != wanted))[:1]:
        raise InputError(
            f"the path from host {src[flow]} to {dst[flow]} goes from node {here[flow, hop]} "
            f"to {there[flow, hop]}, which no link joins"
        )
    for flow, hop in np.argwhere(np.isin(switches, fabric.hosts))[:1]:
        raise InputError(
            f"the path from host {src[flow]} to {dst[flow]} passes host {switches[flow, hop]}, "
            "but hosts do not forward: list only switches"
        )
    return np.where(there >= 0, first[at], NO_PORT)


def hops_to(fabric: Fabric, targets: Nodes, up: Up | None = None) -> Int[np.ndarray, "target node"]:
    """Hops from every node to each target through switches alone; FAR or more if no way."""
    count, inner = fabric.nodes, ~fabric.is_nic & (fabric.kind[fabric.port_peer] != Kind.HOST)
    inner &= _port_is_up(fabric, up)
    switches = np.flatnonzero(fabric.kind != Kind.HOST)
    links = (np.ones(inner.sum()), (fabric.port_node[inner], fabric.port_peer[inner]))
    among = dijkstra(csr_array(links, (count, count))[switches][:, switches], unweighted=True)
    # One more row and column stand for no switch, to which a host's padding leads.
    among = np.pad(among.clip(max=FAR), (0, 1), constant_values=FAR).astype(np.uint8)
    place = np.full(count + 1, len(switches))
    place[switches] = np.arange(len(switches))
    exits = exits_of(fabric, up)[fabric.hosts]
    exits = exits[:, : (exits != NO_PORT).sum(axis=1).max(initial=1)]
    peers = np.where(exits == NO_PORT, count, fabric.port_peer[exits])

    target = np.searchsorted(fabric.hosts, targets)
    to_switch = among[place[peers[target]]].min(axis=1) + 1
    hops = np.empty((count, len(targets)), np.uint8)
    hops[switches] = to_switch.T[:-1]
    hops[fabric.hosts] = np.ascontiguousarray(to_switch.T)[place[peers]].min(axis=1) + 1
    row, column = np.nonzero(place[peers[target]] == len(switches))  # links from host to host
    direct = peers[target][row, column]
    hops[direct[direct < count], row[direct < count]] = 1
    hops[targets, np.arange(len(targets))] = 0
    return hops.T


def _walk(
    fabric: Fabric, src: Nodes, dst: Nodes, udp_ports: np.ndarray, seed: int, up: Up | None
) -> Ports:
    targets, target = np.unique(dst, return_inverse=True)
    hops = hops_to(fabric, targets, up)
    length = hops[target, src].astype(int)
    for flow in np.flatnonzero(length >= FAR)[:1]:
        raise InputError(
            f"there is no route from host {src[flow]} to host {dst[flow]}: "
            "no chain of switches joins them, and hosts do not forward"
        )
    exits = exits_of(fabric, up)
    words = np.stack([address(src), address(dst), udp_ports])
    route = np.full((len(src), length.max(initial=1)), NO_PORT)
    node = src.copy()
    for hop in range(route.shape[1]):
        moving = np.flatnonzero(length > hop)
        for flows in np.array_split(moving, 1 + len(moving) * exits.shape[1] // _BLOCK):
            ports = exits[node[flows]]
            peer = fabric.port_peer[ports]
            kind = fabric.kind[peer]
            nearer = (ports >= 0) & (hops[target[flows, None], peer] < length[flows, None] - hop)
            nearer &= (kind != Kind.HOST) | (peer == dst[flows, None])
            nvlink = nearer & (kind == Kind.NVSWITCH)
            nearer = np.where(nvlink.any(axis=1, keepdims=True), nvlink, nearer)
            draw = _murmur3(words[:, flows], node[flows] + seed % 2**32 * 65_537) % nearer.sum(1)
            chosen = (nearer.cumsum(axis=1) > draw[:, None]).argmax(axis=1)
            route[flows, hop] = ports[np.arange(len(flows)), chosen]
            node[flows] = fabric.port_peer[route[flows, hop]]
    return route


def exits_of(fabric: Fabric, up: Up | None = None) -> Int[np.ndarray, "node exit"]:
    """Each node's ports from its highest peer down, as ns-3 has them, padded with NO_PORT."""
    order = np.lexsort((-fabric.port_peer, fabric.port_node))
    order = order[_port_is_up(fabric, up)[order]]
    node = fabric.port_node[order]
    place = np.arange(len(order)) - np.searchsorted(node, node)
    exits = np.full((fabric.nodes, place.max(initial=0) + 1), NO_PORT)
    exits[node, place] = order
    return exits


def _port_is_up(fabric: Fabric, up: Up | None) -> Bool[np.ndarray, " port"]:
    return np.ones(fabric.ports, bool) if up is None else np.repeat(up, 2)


def _murmur3(words: UInt32[np.ndarray, "3 flow"], seed: Nodes) -> UInt32[np.ndarray, " flow"]:
    """MurmurHash3, which ns-3's switches take of a packet's addresses and ports."""
    u = np.uint32

    def rotated(value: np.ndarray, bits: int) -> np.ndarray:
        return value << u(bits) | value >> u(32 - bits)

    state = seed.astype(u)
    for word in words:
        state ^= rotated(word * u(0xCC9E2D51), 15) * u(0x1B873593)
        state = rotated(state, 13) * u(5) + u(0xE6546B64)
    state ^= u(4 * len(words))
    state = (state ^ state >> u(16)) * u(0x85EBCA6B)
    state = (state ^ state >> u(13)) * u(0xC2B2AE35)
    return state ^ state >> u(16)
