"""NCCL 2.30's figures for its protocols and algorithms, from `init.cc` and `graph/tuning.cc`."""

from typing import NamedTuple

from difffabric.traffic.nccl.options import PROTOCOLS, Nccl

SLOTS = 8  # of a connection's buffer, each of which holds one send until it is acknowledged
NVLS_LATENCY_US = 25.0  # of one reduction or broadcast in the NVSwitch
NVLS_NETWORK_US = 20.9
PAT_BASE_US = 8.0
PAT_RANK_US = 2.8
PEERS_PER_BATCH = 8  # sends that one channel serves side by side
PEER_SLOTS = 16  # chunks in flight for all of a channel's sends together
PEER_CHANNEL_GBPS = 112  # a peer gets a channel for each 14 GB/s of its NIC
NIC_SHARE = 0.96  # NCCL plans with 48 GB/s for a NIC of 400 Gb/s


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
