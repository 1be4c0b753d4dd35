"""How NCCL runs a collective: which servers each channel joins, and what its steps cost.

In a ring, a chain or a tree, a channel enters and leaves every server by the same NIC, and
channels take the NICs in turn. `direct.py` has the collectives that are made of sends.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from difffabric.errors import InputError, unknown
from difffabric.fabric.topology import Fabric
from difffabric.traffic.collectives import pair_shares, rank_groups, tree_parents
from difffabric.traffic.compose import check_count
from difffabric.traffic.graph import Collective, Traffic
from difffabric.traffic.nccl import tuner
from difffabric.traffic.nccl.communicator import Communicator
from difffabric.traffic.nccl.direct import direct
from difffabric.traffic.nccl.options import Nccl
from difffabric.traffic.nccl.plan import Connections, Plan, Work, matching
from difffabric.traffic.nccl.tuner import (
    PAYLOAD_SHARE,
    RING,
    SLOTS,
    TREE,
    Choice,
    choose,
    network_hop_us,
    ring_steps,
)
from difffabric.traffic.patterns import Hosts

TUNED = ("all-reduce", "all-gather", "reduce-scatter", "broadcast", "reduce")
KINDS = (*TUNED, "all-to-all", "send-receive", "gather", "scatter")

_SLOTS_PER_SIMPLE_RING_CHUNK = 4


def collective(
    kind: str,
    hosts: Hosts,
    bytes: float,
    fabric: Fabric,
    nccl: Nccl | None = None,
    *,
    shares: ArrayLike | None = None,
) -> Traffic:
    """A collective as NCCL sends it, on one list of hosts in rank order or on several at once.

    `bytes` is one rank's whole buffer, as nccl-tests counts it, and the first rank is the root.
    In a `"send-receive"` each rank sends to the next. `shares` is as `all_to_all` takes it.
    """
    nccl = nccl or Nccl()
    return plan(kind, hosts, bytes, fabric, nccl, shares=shares).traffic(nccl)


def plan(
    kind: str,
    hosts: Hosts | Communicator,
    bytes: float,
    fabric: Fabric,
    nccl: Nccl,
    *,
    shares: ArrayLike | None = None,
) -> Plan:
    """The algorithm, protocol and connections. A `"send"` goes from rank 0 to rank 1."""
    if kind not in (*KINDS, "send"):
        raise unknown("collective", kind, KINDS)
    if not 0 < bytes < math.inf:
        raise InputError(f"a collective needs a size above 0, not {bytes:g}")
    if shares is not None and kind != "all-to-all":
        raise InputError("only an all-to-all takes `shares`")
    if isinstance(hosts, Communicator):
        comm = hosts
    else:
        comm = Communicator.of(rank_groups(hosts, fabric), fabric)
    label = Collective(kind, kind, comm.size, bytes)
    if kind not in TUNED:
        sender, receiver, share = _sends(kind, comm, shares)
        return direct(label, comm, sender, receiver, bytes * share, nccl)
    choice = choose(kind, bytes, comm, nccl)
    if comm.servers == 1:
        return _in_one_server(label, comm, choice, nccl)
    if kind in ("broadcast", "reduce"):
        return _chain(label, comm, choice, nccl)
    algorithms = {"ring": _ring, "tree": _tree, "nvlstree": _nvls_tree, "pat": _pat}
    return algorithms[choice.algorithm](label, comm, choice, nccl)


def _sends(
    kind: str, comm: Communicator, shares: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rank that sends, the one that receives, and the share of the buffer between them."""
    ranks = np.arange(comm.size)
    if kind == "all-to-all":
        return pair_shares(comm.ranks, shares)
    if kind == "send-receive":
        return ranks, np.roll(ranks, -1), np.ones(comm.size)
    if kind == "send":
        return ranks[:1], ranks[1:2], np.ones(1)
    others, root = ranks[1:], np.zeros(comm.size - 1, int)
    src, dst = (others, root) if kind == "gather" else (root, others)
    return src, dst, np.full(comm.size - 1, 1 / comm.size)


class Edges(NamedTuple):
    """A channel's connections, as servers by their place, and the payload that each carries."""

    src: np.ndarray
    dst: np.ndarray
    bytes: np.ndarray | float


def _in_one_server(label: Collective, comm: Communicator, choice: Choice, nccl: Nccl) -> Plan:
    """Nothing else meets it on NVLink, so NCCL's own estimate stands."""
    nvlink_us = choice.time_us(label.bytes) - choice.latency_us
    return Plan(label, comm, *choice[:2], 0, None, Work(choice.latency_us), nvlink_us=nvlink_us)


def _ring(label: Collective, comm: Communicator, choice: Choice, nccl: Nccl) -> Plan:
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


def _chain(label: Collective, comm: Communicator, choice: Choice, nccl: Nccl) -> Plan:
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


def _tree(label: Collective, comm: Communicator, choice: Choice, nccl: Nccl) -> Plan:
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


def _nvls_tree(label: Collective, comm: Communicator, choice: Choice, nccl: Nccl) -> Plan:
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
    latency_us = 2 * (tuner.NVLS_LATENCY_US + depth * tuner.NVLS_NETWORK_US)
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


def _pat(label: Collective, comm: Communicator, choice: Choice, nccl: Nccl) -> Plan:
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
        lead=Work(max(choice.latency_us, tuner.PAT_BASE_US + hops_us), len(distances)),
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
    return max(min(comm.channels(nccl), int(bytes / tuner.LEAST_CHANNEL_BYTES[protocol])), 1)


def _slot_bytes(protocol: str, nccl: Nccl) -> float:
    """The payload of one slot of a connection's buffer."""
    return tuner.buffer_bytes(protocol, nccl) / SLOTS * PAYLOAD_SHARE[protocol]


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
