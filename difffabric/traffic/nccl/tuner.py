"""NCCL's choice of algorithm and protocol: the least latency + bytes / bandwidth, by its model.

This follows `graph/tuning.cc`. It only chooses; the time that a choice takes is forecast elsewhere.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from difffabric.errors import InputError
from difffabric.traffic.nccl import constants
from difffabric.traffic.nccl.communicator import Communicator
from difffabric.traffic.nccl.constants import CEILINGS, RING, TREE
from difffabric.traffic.nccl.options import Nccl

_RING_PLATEAU = 1.4  # on the latency of a Simple ring's all-reduce
_PAT_SHARE = 0.75  # of a ring's bandwidth
_WIDEST_NVLINK_PATH = 60.0  # GB/s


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
            constants.LL_CEILING_ONE_SERVER[nccl.generation],
        )
        ll128_ceiling = math.inf
    else:
        bus = comm.paths * comm.path_gbytes_s
        ll_ceiling = constants.LL_CEILING[nccl.cpu][comm.servers > 2]
        ll128_ceiling = comm.paths * CEILINGS[nccl.generation].ring_ll128
    if protocol == "ll":
        bus = min(bus / 2, ll_ceiling)
    elif protocol == "ll128":
        bus = min(0.92 * bus, ll128_ceiling)

    base_us, nvlink_us, _ = RING[protocol]
    if comm.servers > 1:
        nvlink_us = max(nvlink_us, constants.posting_us(protocol, nccl))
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
        yield Choice("nvls", "simple", constants.NVLS_LATENCY_US, efficiency * bus * share)
    if kind == "all-reduce":
        ll_bus = min(0.92 * bus / 3.8, constants.LL_CEILING_ONE_SERVER[nccl.generation])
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
            latency_us = constants.NVLS_LATENCY_US + 2 * levels * constants.NVLS_NETWORK_US
            yield Choice("nvlstree", "simple", latency_us, _nvls_tree_gbytes_s(bytes, comm, nccl))
    elif kind in ("all-gather", "reduce-scatter") and comm.gpus_per_server == 1 and nccl.pat:
        latency_us = constants.PAT_BASE_US + levels * TREE["simple"].network / 3.5
        latency_us += comm.size * constants.PAT_RANK_US
        yield Choice("pat", "simple", latency_us, _PAT_SHARE * comm.paths * comm.path_gbytes_s)


def _tree_gbytes_s(protocol: str, bytes: float, comm: Communicator, nccl: Nccl) -> float:
    ceilings, many = CEILINGS[nccl.generation], comm.servers > 2
    path = comm.path_gbytes_s
    if not many and comm.gpus_per_server > 1:  # two servers send half as much as more do
        path = min(2 * path, _WIDEST_NVLINK_PATH)
    bus = comm.paths * min(0.92 * path, ceilings.tree[many])
    if protocol == "ll":
        bus = min(bus / 3.8, constants.LL_CEILING[nccl.cpu][many])
    elif protocol == "ll128":
        bus = min(bus * constants.PAYLOAD_SHARE["ll128"], comm.paths * ceilings.tree_ll128[many])
    return bus / 2 * _tree_share(protocol, bytes)


def _tree_share(protocol: str, bytes: float) -> float:
    tenths, doublings = constants.TREE_TENTHS[protocol], int(math.log2(max(bytes / 64, 1)))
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
