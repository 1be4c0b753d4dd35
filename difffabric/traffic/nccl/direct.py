"""Sends and receives between ranks, of which NCCL makes all-to-alls, gathers and scatters.

Ranks form groups of up to 8 in a server, and a round sends to the group a fixed distance on.
The distance picks the channels. A channel serves a batch of up to 8 rounds at once, and its
batches one after another, so the sends go out in waves (`init.cc`, `enqueue.cc`).
"""

import math

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from difffabric.traffic.compose import check_count
from difffabric.traffic.graph import Collective
from difffabric.traffic.nccl.communicator import Communicator
from difffabric.traffic.nccl.options import Nccl
from difffabric.traffic.nccl.plan import Connections, Plan, Work, matching
from difffabric.traffic.nccl.tuner import RING, SLOTS, posting_us
from difffabric.traffic.servers import Servers

PEERS_PER_BATCH = 8  # sends that one channel serves side by side
PEER_SLOTS = 16  # chunks in flight for all of a channel's sends together
PEER_CHANNEL_GBPS = 112  # a peer gets a channel for each 14 GB/s of its NIC

Ranks = Int[np.ndarray, " send"]


def direct(
    label: Collective,
    comm: Communicator,
    sender: Ranks,
    receiver: Ranks,
    bytes: Float[np.ndarray, " send"],
    nccl: Nccl,
) -> Plan:
    """These sends, between ranks by number, in every group at once."""
    sends = _placed(comm, sender, receiver, bytes, nccl)
    nvlink_us = _busiest_on_nvlink(sends) / comm.nvlink_bytes_per_us
    remote = sends[~sends["inside"] & (sends["bytes"] > 0)]
    base_us, nvlink_hop_us, network_hop_us = RING["simple"]
    if remote.empty:
        lead = Work(base_us + nvlink_hop_us)
        return Plan(label, comm, "direct", "simple", 0, None, lead, nvlink_us=nvlink_us)

    doubled = nccl.generation == "blackwell" and nccl.cpu == "grace"
    chunk_bytes = min(nccl.peer_chunk_bytes * (2 if doubled else 1), nccl.buffer_bytes / SLOTS)
    channels, most_per_peer = _channels(comm, nccl)
    per_peer = min(most_per_peer, _power_of_two(remote["bytes"].max() / chunk_bytes))
    check_count(len(remote) * per_peer, f"the {label.kind}", "use fewer hosts or channels")
    remote = _scheduled(remote, comm, channels // most_per_peer)
    remote["bytes"] /= per_peer
    remote["window_bytes"] = remote["depth"] * chunk_bytes
    remote["chunks"] = np.ceil(remote["bytes"] / chunk_bytes)

    # A send that has fewer chunks in flight than a channel's 8 is slower in proportion.
    slowest = (remote["bytes"] * SLOTS / remote["depth"]).groupby([remote["lane"], remote["wave"]])
    waves, peers = remote["wave"].max() + 1, remote.groupby(["group", "src"]).size().max()
    chunks = per_peer * max(remote.groupby(end)["chunks"].sum().max() for end in ("out", "into"))
    posts_us = peers * posting_us("simple", nccl)
    return Plan(
        label,
        comm,
        "direct",
        "simple",
        per_peer,
        _connections(remote, per_peer, nccl),
        lead=Work(base_us + waves * network_hop_us + posts_us, waves, chunks=chunks),
        beside_wire=Work(peer_channel_bytes=slowest.max().groupby(level="lane").sum().max()),
        nvlink_us=nvlink_us,
    )


def _placed(
    comm: Communicator, sender: Ranks, receiver: Ranks, bytes: np.ndarray, nccl: Nccl
) -> pd.DataFrame:
    """A row for each send: its GPUs, their places in the communicator, and its NICs."""
    servers, groups = Servers.of(comm.fabric), len(comm.ranks)
    in_order = comm.gpus.reshape(groups, -1)
    place = np.take_along_axis(in_order.argsort(), comm.ranks.argsort().argsort(), axis=1)
    src, dst = comm.ranks[:, sender].ravel(), comm.ranks[:, receiver].ravel()
    return pd.DataFrame(
        {
            "group": np.repeat(np.arange(groups), len(sender)),
            "src": src,
            "dst": dst,
            "src_place": place[:, sender].ravel(),
            "dst_place": place[:, receiver].ravel(),
            "bytes": np.tile(bytes, groups),
            "inside": servers.server[src] == servers.server[dst],
            "out": servers.nic[servers.relay(src, dst) if nccl.pxn else src],
            "into": servers.nic[dst],
        }
    )


def _busiest_on_nvlink(sends: pd.DataFrame) -> float:
    """The most bytes that a GPU sends or receives by NVLink, to a peer or to another's NIC."""
    end = sends["dst"].where(sends["inside"], sends["out"])
    bytes = sends["bytes"] * (end != sends["src"])
    return float(max(bytes.groupby(each).sum().max() for each in (sends["src"], end)))


def _power_of_two(least: float) -> int:
    return 2 ** math.ceil(math.log2(max(least, 1)))


def _channels(comm: Communicator, nccl: Nccl) -> tuple[int, int]:
    """All the channels, and a peer's: halved until every peer has some (`graph/paths.cc`)."""
    channels = min(comm.channels(nccl), nccl.max_send_channels)
    channels = _power_of_two(max(channels, nccl.min_send_channels))
    if nccl.channels_per_peer:
        return channels, min(_power_of_two(nccl.channels_per_peer), channels)
    per_peer = _power_of_two(comm.fabric.host_gbps / PEER_CHANNEL_GBPS)
    while per_peer > 1 and per_peer * math.ceil(comm.size / PEERS_PER_BATCH) > channels:
        per_peer //= 2
    return channels, per_peer


def distances(groups: int) -> Int[np.ndarray, " round"]:
    """The order in which a rank sends to the groups: 0, 1, 3, 6, 10... modulo a power of two."""
    size = _power_of_two(groups)
    triangular = np.cumsum(np.arange(size)) % size
    return triangular[triangular < groups]


def _scheduled(sends: pd.DataFrame, comm: Communicator, lanes: int) -> pd.DataFrame:
    """With each send's lane (its set of channels), its wave there, and its chunks in flight."""
    size = math.gcd(PEERS_PER_BATCH, comm.gpus_per_server)
    distance = (sends["dst_place"] // size - sends["src_place"] // size) % (comm.size // size)
    first_round = size * distances(comm.size // size).argsort()[distance]
    sends = sends.assign(lane=distance % lanes, batch=first_round // PEERS_PER_BATCH)
    sends["wave"] = sends.groupby("lane")["batch"].rank(method="dense").astype(int) - 1
    sending, receiving = [
        sends.groupby(["group", end, "lane", "wave"])["bytes"].transform("size")
        for end in ("src", "dst")
    ]
    return sends.assign(depth=(PEER_SLOTS // np.maximum(sending, receiving)).clip(1, SLOTS))


def _connections(sends: pd.DataFrame, per_peer: int, nccl: Nccl) -> Connections:
    """Under PXN, the ranks of a server share their connection to a receiver."""
    sharing = ["group", "out", "into", "dst", "lane", "wave", *(() if nccl.pxn else ("src",))]
    shared = sends.groupby(sharing, as_index=False)[["bytes", "window_bytes", "chunks"]].sum()
    each = shared.merge(pd.DataFrame({"channel": range(per_peer)}), how="cross")

    def wave_before(nic: str) -> csr_array:
        stream = each.groupby(["group", nic, "lane", "channel"]).ngroup().to_numpy()
        key = stream * (each["wave"].max() + 2) + each["wave"].to_numpy()
        return matching(key - 1, key)

    return Connections(
        src=each["out"].to_numpy(),
        dst=each["into"].to_numpy(),
        bytes=each["bytes"].to_numpy(),
        window_bytes=each["window_bytes"].to_numpy(float),
        awaited=wave_before("out") + wave_before("into"),
        pipelined=False,
        sends=each["chunks"].max(),
        wave=each["wave"].to_numpy(),
    )
