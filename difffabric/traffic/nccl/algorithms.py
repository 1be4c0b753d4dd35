"""Rings, chains and trees: which servers each channel joins, and what its steps cost.

A channel enters and leaves every server by the same NIC, and channels take the NICs in turn.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from difffabric.traffic.collectives import tree_parents
from difffabric.traffic.compose import check_count
from difffabric.traffic.graph import Collective
from difffabric.traffic.nccl import constants
from difffabric.traffic.nccl.communicator import Communicator
from difffabric.traffic.nccl.constants import PAYLOAD_SHARE, RING, SLOTS, TREE
from difffabric.traffic.nccl.options import Nccl
from difffabric.traffic.nccl.plan import Connections, Plan, Work, matching
from difffabric.traffic.nccl.tuner import Choice, network_hop_us, ring_steps

_SLOTS_PER_SIMPLE_RING_CHUNK = 4


class Edges(NamedTuple):
    """A channel's connections, as servers by their place, and the payload that each carries."""

    src: np.ndarray
    dst: np.ndarray
    bytes: np.ndarray | float


def in_one_server(label: Collective, comm: Communicator, choice: Choice, nccl: Nccl) -> Plan:
    """Nothing else meets it on NVLink, so NCCL's own estimate stands."""
    nvlink_us = choice.time_us(label.bytes) - choice.latency_us
    return Plan(label, comm, *choice[:2], 0, None, Work(choice.latency_us), nvlink_us=nvlink_us)


def ring(label: Collective, comm: Communicator, choice: Choice, nccl: Nccl) -> Plan:
    """Each rank sends a chunk a step, and every step waits for a hop over the network.

    A buffer too large for one chunk a rank goes round the ring several times.
    """
    protocol, ranks = choice.protocol, comm.size
    # An LL ring takes a channel only if each of its ranks has work on it.
    channels = _channels(label.bytes / (ranks if protocol == "ll" else 1), protocol, comm, nccl)
    slots = _SLOTS_PER_SIMPLE_RING_CHUNK if protocol == "simple" else 1
    share_bytes = label.bytes / channels / ranks
    loops = max(math.ceil(share_bytes / (slots * _slot_bytes(protocol, nccl))), 1)
    steps, channel_bytes = loops * ring_steps(label.kind, ranks), label.bus_bytes / channels

    servers = np.arange(comm.servers)
    edges = Edges(servers, np.roll(servers, -1), channel_bytes)
    window_bytes = min(SLOTS // slots * share_bytes, SLOTS * _slot_bytes(protocol, nccl))
    hop_us, crossings = network_hop_us(protocol, comm), loops * ring_steps(label.kind, comm.servers)
    wires_us = (ring_steps(label.kind, comm.servers) - 1) * comm.wire_delay_us
    return Plan(
        label,
        comm,
        "ring",
        protocol,
        channels,
        _connections(comm, [edges] * channels, protocol, window_bytes, steps),
        lead=Work(RING[protocol].base + hop_us, steps=1),
        beside_wire=Work((steps - 1) * hop_us + wires_us, crossings - 1, channel_bytes),
        nvlink_us=_nvlink_us(label.bus_bytes, comm),
    )


def chain(label: Collective, comm: Communicator, choice: Choice, nccl: Nccl) -> Plan:
    """A broadcast passes along the ring from the first rank, and a reduction towards it."""
    protocol = choice.protocol
    channels = _channels(label.bytes, protocol, comm, nccl)
    channel_bytes = label.bytes / channels
    chunk_bytes = min(channel_bytes, _slot_bytes(protocol, nccl))
    order = np.arange(comm.servers)
    order = order if label.kind == "broadcast" else np.roll(order, -1)
    edges = Edges(order[:-1], order[1:], channel_bytes)
    hop_us, crossings = network_hop_us(protocol, comm), comm.servers - 1
    lead = _filling(comm, protocol, crossings, comm.size - comm.servers, chunk_bytes, channels)
    latency_us = RING[protocol].base + crossings * hop_us
    latency_us += (comm.size - comm.servers) * RING[protocol].nvlink
    sends = channel_bytes / chunk_bytes
    return Plan(
        label,
        comm,
        "ring",
        protocol,
        channels,
        _connections(comm, [edges] * channels, protocol, SLOTS * chunk_bytes, sends),
        lead=lead._replace(us=lead.us + latency_us),
        beside_wire=Work(channel_bytes=channel_bytes),
        nvlink_us=_nvlink_us(label.bytes, comm),
    )


def tree(label: Collective, comm: Communicator, choice: Choice, nccl: Nccl) -> Plan:
    """Chunks are reduced up a binary tree of servers, and broadcast down it.

    A server's GPUs form a chain. Half of the channels use each tree of the double binary tree.
    """
    protocol, depth = choice.protocol, math.ceil(math.log2(comm.servers))
    channels = _channels(label.bytes, protocol, comm, nccl)
    channel_bytes = label.bytes / channels
    chunk_bytes = _slot_bytes(protocol, nccl)
    if protocol == "ll128":  # NCCL shrinks the chunk until there are enough to fill the tree
        enough = (1 + int(math.log2(comm.servers))) / comm.gpus_per_server + 0.1
        for chunks, least_bytes in ((64 * enough, 2**17), (16 * enough, 2**15)):
            while channel_bytes / chunk_bytes < chunks and chunk_bytes > least_bytes:
                chunk_bytes /= 2
    chunk_bytes = min(chunk_bytes, channel_bytes)

    trees = _double_tree(comm.servers, channel_bytes)
    edges = [trees[channel // comm.nics_per_server % 2] for channel in range(channels)]
    base_us, nvlink_us, network_us = TREE[protocol]
    inside = 2 * (comm.gpus_per_server - 1)
    lead = _filling(comm, protocol, 2 * depth, inside, chunk_bytes, channels)
    return Plan(
        label,
        comm,
        "tree",
        protocol,
        channels,
        _connections(comm, edges, protocol, SLOTS * chunk_bytes, channel_bytes / chunk_bytes),
        lead=lead._replace(us=lead.us + base_us + inside * nvlink_us + 2 * depth * network_us),
        beside_wire=Work(choice.time_us(label.bytes) - choice.latency_us),
        nvlink_us=_nvlink_us(2 * label.bytes, comm),
    )


def nvls_tree(label: Collective, comm: Communicator, choice: Choice, nccl: Nccl) -> Plan:
    """The NVSwitch reduces within a server, and every NIC has a tree on every channel."""
    depth, heads = math.ceil(math.log2(comm.servers)), comm.nics_per_server
    channels, chunk_bytes = _nvls_tuning(comm, nccl)
    lanes = channels * heads
    lane_bytes = label.bytes / lanes
    for chunks, smaller_bytes in ((32, 2**18), (16, 2**17), (4, 2**16), (1, 2**15)):
        if lane_bytes < chunks * chunk_bytes:
            chunk_bytes = min(chunk_bytes, smaller_bytes)
    chunk_bytes = min(chunk_bytes, lane_bytes)

    trees = _double_tree(comm.servers, lane_bytes)
    edges = [trees[lane // heads % 2] for lane in range(lanes)]
    lead = _filling(comm, "simple", 2 * depth, 0, chunk_bytes, lanes)
    latency_us = 2 * (constants.NVLS_LATENCY_US + depth * constants.NVLS_NETWORK_US)
    return Plan(
        label,
        comm,
        "nvlstree",
        "simple",
        channels,
        _connections(comm, edges, "simple", SLOTS * chunk_bytes, lane_bytes / chunk_bytes),
        lead=lead._replace(us=lead.us + latency_us),
        beside_wire=Work(choice.time_us(label.bytes) - choice.latency_us),
    )


def pat(label: Collective, comm: Communicator, choice: Choice, nccl: Nccl) -> Plan:
    """Parallel aggregated trees: each rank's share spreads by a binomial tree of its own."""
    ranks, channels = comm.size, _channels(label.bytes, "simple", comm, nccl)
    distances = 2 ** np.arange(math.ceil(math.log2(ranks)))
    shares = np.ceil((ranks - distances) / (2 * distances))
    src = np.tile(np.arange(ranks), len(distances))
    way = 1 if label.kind == "all-gather" else -1
    dst = (src + way * np.repeat(distances, ranks)) % ranks
    edges = Edges(src, dst, np.repeat(shares, ranks) * label.bytes / ranks / channels)
    hops_us = len(distances) * TREE["simple"].network + (len(distances) - 1) * comm.wire_delay_us
    return Plan(
        label,
        comm,
        "pat",
        "simple",
        channels,
        _connections(comm, [edges] * channels, "simple", nccl.buffer_bytes, shares[0]),
        lead=Work(max(choice.latency_us, constants.PAT_BASE_US + hops_us), len(distances)),
        beside_wire=Work(choice.time_us(label.bytes) - choice.latency_us),
    )


def _nvls_tuning(comm: Communicator, nccl: Nccl) -> tuple[int, float]:
    """The channels of NVLSTree, and its largest chunk (`transport/nvls.cc`)."""
    gbps, gpus = comm.fabric.host_gbps, comm.gpus_per_server
    shares_pci_switch = nccl.cpu != "grace"  # a GPU with its NIC
    if nccl.generation != "blackwell" or gbps < 384:
        channels, kib = 32 if nccl.generation == "blackwell" else 16, None
    elif comm.servers == 2:
        small = gpus >= 16 or (gpus <= 8 and shares_pci_switch and gbps < 768)
        channels, kib = 32, 256 if gpus <= 4 else 64 if small else 128
    elif gbps >= 768:
        channels, kib = (24, 256) if gpus <= 8 else (32, 128 if gpus < 32 else 64)
    else:
        channels, kib = 24, 64 if shares_pci_switch else 128
    chunk_bytes = nccl.nvls_chunk_bytes or 1024 * max(kib or 0, 128)
    most_bytes = 1024 * kib if kib else 2**16 if comm.servers >= 4 else chunk_bytes
    channels = min(max(nccl.nvls_channels or channels, nccl.min_ctas), nccl.max_ctas)
    return channels, min(chunk_bytes, nccl.nvls_tree_chunk_bytes or most_bytes)


def _channels(bytes: float, protocol: str, comm: Communicator, nccl: Nccl) -> int:
    return max(min(comm.channels(nccl), int(bytes / constants.LEAST_CHANNEL_BYTES[protocol])), 1)


def _slot_bytes(protocol: str, nccl: Nccl) -> float:
    """The payload of one slot of a connection's buffer."""
    return constants.buffer_bytes(protocol, nccl) / SLOTS * PAYLOAD_SHARE[protocol]


def _nvlink_us(bytes: float, comm: Communicator) -> float:
    """All but one of a server's GPUs pass these bytes on by NVLink."""
    return bytes * (1 - 1 / comm.gpus_per_server) / comm.nvlink_bytes_per_us


def _filling(
    comm: Communicator, protocol: str, crossings: int, inside: int, chunk_bytes: float, lanes: int
) -> Work:
    """What the first chunk needs to pass along a pipeline, beyond NCCL's latencies.

    A NIC forwards only whole chunks, one for each of its lanes. So does a GPU under the Simple
    protocol; the others stream over NVLink. The simulation itself supplies one crossing.
    """
    on_nic_bytes = math.ceil(lanes / comm.nics_per_server) * chunk_bytes / PAYLOAD_SHARE[protocol]
    crossing_us = on_nic_bytes / comm.nic_bytes_per_us + comm.wire_delay_us
    copied_bytes = inside * chunk_bytes if protocol == "simple" else 0
    return Work((crossings - 1) * crossing_us, crossings, copied_bytes)


def _double_tree(servers: int, bytes: float) -> list[Edges]:
    """Two trees, up and down. A server that forwards in one is a leaf of the other."""
    child, parent, first = np.arange(1, servers), tree_parents(servers), np.arange(servers)
    second = np.roll(first, -1) if servers % 2 else first[::-1]
    src, dst = np.concatenate([child, parent]), np.concatenate([parent, child])
    return [Edges(order[src], order[dst], bytes) for order in (first, second)]


def _connections(
    comm: Communicator, lanes: Sequence[Edges], protocol: str, window_bytes: float, sends: float
) -> Connections:
    """Every group's connections. One forwards what its server has received in the same lane."""
    groups, count = len(comm.ranks), len(lanes[0].src)
    check_count(groups * len(lanes) * count, "the collective", "use fewer hosts or channels")
    group, lane, _ = np.indices((groups, len(lanes), count)).reshape(3, -1)
    src, dst, bytes = (
        np.tile(np.concatenate([np.broadcast_to(each, count) for each in column]), groups)
        for column in zip(*lanes, strict=True)
    )
    nic, first_of_lane = lane % comm.nics_per_server, (group * len(lanes) + lane) * comm.servers
    return Connections(
        src=comm.nics[group, src, nic],
        dst=comm.nics[group, dst, nic],
        bytes=bytes / PAYLOAD_SHARE[protocol],
        window_bytes=np.full(len(src), window_bytes / PAYLOAD_SHARE[protocol]),
        awaited=matching(first_of_lane + src, first_of_lane + dst),
        pipelined=True,
        sends=sends,
    )
