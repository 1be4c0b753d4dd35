"""NCCL's choice of algorithm and protocol: the least latency + bytes / bandwidth, by its model.

This follows NCCL 2.30's `graph/tuning.cc` and `init.cc`, with their figures. It only chooses; the
time that a choice takes is forecast elsewhere.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from difffabric.errors import InputError
from difffabric.traffic.nccl.communicator import Communicator
from difffabric.traffic.nccl.options import PROTOCOLS, Nccl

SLOTS = 8  # of a connection's buffer, each of which holds one send until it is acknowledged
NVLS_LATENCY_US = 25.0  # of one reduction or broadcast in the NVSwitch
NVLS_NETWORK_US = 20.9
PAT_BASE_US = 8.0
PAT_RANK_US = 2.8

_RING_PLATEAU = 1.4  # on the latency of a Simple ring's all-reduce
_PAT_SHARE = 0.75  # of a ring's bandwidth
_WIDEST_NVLINK_PATH = 60.0  # GB/s


class Latencies(NamedTuple):
    """In microseconds: of the whole operation, of a hop over NVLink, and over the network."""

    base: float
    nvlink: float
    network: float


RING = {
    "ll": Latencies(6.6, 0.6, 2.7),
    "ll128": Latencies(14.0, 1.9, 4.0),
    "simple": Latencies(8.4, 3.4, 14.0),
}
TREE = {
    "ll": Latencies(6.8, 0.6, 5.0),
    "ll128": Latencies(14.0, 1.25, 8.5),
    "simple": Latencies(8.4, 4.0, 14.0),
}
PAYLOAD_SHARE = {"ll": 1 / 2, "ll128": 120 / 128, "simple": 1.0}  # the rest is flags
LEAST_CHANNEL_BYTES = {"ll": 4096, "ll128": 5120, "simple": 32768}  # or fewer channels are used


def buffer_bytes(protocol: str, nccl: Nccl) -> float:
    """Of one connection, flags included."""
    sizes = nccl.ll_buffer_bytes, nccl.ll128_buffer_bytes, nccl.buffer_bytes
    return sizes[PROTOCOLS.index(protocol)]


def posting_us(protocol: str, nccl: Nccl) -> float:
    """The proxy thread's work for one send."""
    return (3.0 if protocol == "simple" else 1.0) * (2 if nccl.cpu == "amd" else 1)


class Ceilings(NamedTuple):
    """A GPU generation's limits in GB/s for each NIC; pairs are for two servers, and for more."""

    ring_ll128: float
    tree_ll128: tuple[float, float]
    tree: tuple[float, float]
    nvls_tree: tuple[float, float]
    nvls_efficiency: float  # 0 where the NVSwitch cannot reduce


CEILINGS = {
    "ampere": Ceilings(20.0, (20.0, 20.0), (23.6, 17.8), (0, 0), 0),
    "hopper": Ceilings(36.7, (36.7, 29.0), (41.4, 36.0), (57.7, 45.5), 0.85),
    "blackwell": Ceilings(40.0, (31.67, 20.0), (42.8, 24.0), (96.0, 80.0), 0.74),
}
# GB/s of a whole server, by its CPU
LL_CEILING = {"intel": (39.0, 20.4), "amd": (22.5, 19.0), "grace": (39.0, 20.4)}
LL_CEILING_ONE_SERVER = {"ampere": 87.7, "hopper": 141.0, "blackwell": 282.0}

# The tenths of its bandwidth that a tree reaches, for each doubling of size from 64 B.
TREE_TENTHS = {
    "ll": (10, 10, 10, 10, 9, 8, 7, 7, 7, 7, 6, 5, 4, 4, 5, 6, 7, 8, 9, 10, 10, 10, 10),
    "ll128": (10, 10, 10, 10, 10, 9, 8, 8, 8, 7, 6, 6, 6, 6, 6, 6, 8, 9, 9, 9, 9, 10, 10),
    "simple": (9, 9, 9, 9, 9, 9, 9, 8, 7, 6, 6, 5, 5, 5, 5, 6, 7, 8, 7, 7, 8, 9, 9),
}


class Choice(NamedTuple):
    algorithm: str
    protocol: str
    latency_us: float
    gbytes_s: float  # of the buffer: nccl-tests' algbw

    def time_us(self, bytes: float) -> float:
        return self.latency_us + bytes / (1000 * self.gbytes_s)


def choose(kind: str, bytes: float, comm: Communicator, nccl: Nccl) -> Choice:
    """The best that the options allow."""
    algorithms, protocols = nccl.allowed(kind)
    rings = [_ring(kind, protocol, comm, nccl) for protocol in protocols]
    others = _in_one_server if comm.servers == 1 else _across_servers
    able = [*rings, *(e for e in others(kind, bytes, comm, nccl) if e.protocol in protocols)]
    allowed = [each for each in able if each.algorithm in algorithms]
    if not (allowed := allowed or rings * nccl.falls_back_to_ring):
        raise InputError(
            f"NCCL_ALGO and NCCL_PROTO leave this {kind} no algorithm, and NCCL fails with "
            f'ncclInvalidUsage; allow it one, as by adding ";{kind.replace("-", "")}:ring" '
            "to NCCL_ALGO"
        )
    return min(allowed, key=lambda each: each.time_us(bytes))


def ring_steps(kind: str, ranks: int) -> int:
    return 2 * (ranks - 1) if kind == "all-reduce" else ranks - 1


def network_hop_us(protocol: str, comm: Communicator) -> float:
    """With one GPU in each server, no work on NVLink hides any of a hop."""
    return (TREE if comm.gpus_per_server == 1 else RING)[protocol].network


def _ring(kind: str, protocol: str, comm: Communicator, nccl: Nccl) -> Choice:
    if comm.servers == 1:
        bus, ll_ceiling = (
            comm.nvlink_bytes_per_us / 1000,
            LL_CEILING_ONE_SERVER[nccl.generation],
        )
        ll128_ceiling = math.inf
    else:
        bus = comm.paths * comm.path_gbytes_s
        ll_ceiling = LL_CEILING[nccl.cpu][comm.servers > 2]
        ll128_ceiling = comm.paths * CEILINGS[nccl.generation].ring_ll128
    if protocol == "ll":
        bus = min(bus / 2, ll_ceiling)
    elif protocol == "ll128":
        bus = min(0.92 * bus, ll128_ceiling)

    base_us, nvlink_us, _ = RING[protocol]
    if comm.servers > 1:
        nvlink_us = max(nvlink_us, posting_us(protocol, nccl))
    steps, crossings = ring_steps(kind, comm.size), ring_steps(kind, comm.servers)
    latency_us = base_us + (steps - crossings) * nvlink_us
    latency_us += crossings * network_hop_us(protocol, comm)
    if kind == "all-reduce" and protocol == "simple" and comm.servers > 1:
        latency_us *= _RING_PLATEAU
    is_chain = kind in ("broadcast", "reduce")
    return Choice("ring", protocol, latency_us, bus if is_chain else bus * comm.size / steps)


def _in_one_server(kind: str, bytes: float, comm: Communicator, nccl: Nccl) -> Iterator[Choice]:
    """Under NVLS a GPU sends its buffer to the switch once, and then its own reduced share."""
    bus = comm.nvlink_bytes_per_us / 1000
    efficiency = nccl.nvls * CEILINGS[nccl.generation].nvls_efficiency
    if efficiency and kind not in ("broadcast", "reduce"):
        share = 1 / (1 + 1 / comm.size) if kind == "all-reduce" else 1 - 1 / comm.size
        yield Choice("nvls", "simple", NVLS_LATENCY_US, efficiency * bus * share)
    if kind == "all-reduce":
        ll_bus = min(0.92 * bus / 3.8, LL_CEILING_ONE_SERVER[nccl.generation])
        buses = {"ll": ll_bus, "ll128": 0.92 * bus * 7 / 9, "simple": 0.92 * bus}
        for protocol, (base_us, nvlink_us, _) in TREE.items():
            gbytes_s = buses[protocol] / 2 * _tree_share(protocol, bytes)
            yield Choice("tree", protocol, base_us + 2 * (comm.size - 1) * nvlink_us, gbytes_s)


def _across_servers(kind: str, bytes: float, comm: Communicator, nccl: Nccl) -> Iterator[Choice]:
    levels = int(math.log2(comm.servers))
    if kind == "all-reduce":
        for protocol, (base_us, nvlink_us, network_us) in TREE.items():
            one_way_us = (comm.gpus_per_server - 1) * nvlink_us + levels * network_us
            latency_us = base_us + 2 * one_way_us
            yield Choice("tree", protocol, latency_us, _tree_gbytes_s(protocol, bytes, comm, nccl))
        if nccl.nvls and CEILINGS[nccl.generation].nvls_efficiency and comm.nics_per_server > 1:
            latency_us = NVLS_LATENCY_US + 2 * levels * NVLS_NETWORK_US
            yield Choice("nvlstree", "simple", latency_us, _nvls_tree_gbytes_s(bytes, comm, nccl))
    elif kind in ("all-gather", "reduce-scatter") and comm.gpus_per_server == 1 and nccl.pat:
        latency_us = PAT_BASE_US + levels * TREE["simple"].network / 3.5
        latency_us += comm.size * PAT_RANK_US
        yield Choice("pat", "simple", latency_us, _PAT_SHARE * comm.paths * comm.path_gbytes_s)


def _tree_gbytes_s(protocol: str, bytes: float, comm: Communicator, nccl: Nccl) -> float:
    ceilings, many = CEILINGS[nccl.generation], comm.servers > 2
    path = comm.path_gbytes_s
    if not many and comm.gpus_per_server > 1:  # two servers send half as much as more do
        path = min(2 * path, _WIDEST_NVLINK_PATH)
    bus = comm.paths * min(0.92 * path, ceilings.tree[many])
    if protocol == "ll":
        bus = min(bus / 3.8, LL_CEILING[nccl.cpu][many])
    elif protocol == "ll128":
        bus = min(bus * PAYLOAD_SHARE["ll128"], comm.paths * ceilings.tree_ll128[many])
    return bus / 2 * _tree_share(protocol, bytes)


def _tree_share(protocol: str, bytes: float) -> float:
    tenths, doublings = TREE_TENTHS[protocol], int(math.log2(max(bytes / 64, 1)))
    return tenths[doublings] / 10 if doublings < len(tenths) else 1


def _nvls_tree_gbytes_s(bytes: float, comm: Communicator, nccl: Nccl) -> float:
    ceilings, many, heads = CEILINGS[nccl.generation], comm.servers > 2, comm.nics_per_server
    nvlink_path = min(2 * comm.path_gbytes_s, _WIDEST_NVLINK_PATH)
    inside = 2 * nvlink_path * ceilings.nvls_efficiency * (heads - 1) / heads
    between = comm.path_gbytes_s * (1 if many else 2)
    bus = comm.paths * min(inside, between, ceilings.nvls_tree[many])
    if nccl.generation == "blackwell" and nccl.cpu != "grace":
        bus *= 0.9 if 2**29 <= bytes < 2**30 else _tree_share("simple", bytes)  # one doubling more
    return bus * comm.size / ring_steps("all-reduce", comm.size)
