"""What a user can set of NCCL, and what a cluster's servers add to its times."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

from difffabric.errors import InputError, unknown

ALGORITHMS = ("ring", "tree", "nvls", "nvlstree", "pat")
PROTOCOLS = ("ll", "ll128", "simple")
GPUS = ("ampere", "hopper", "blackwell")
CPUS = ("intel", "amd", "grace")
MAX_CHANNELS = 64
MAX_QUEUE_PAIRS = 128

ByKind = tuple[tuple[str, tuple[str, ...]], ...]  # some collectives, each with a list of its own


@dataclass(frozen=True, kw_only=True)
class Nccl:
    """NCCL's variables, with its defaults, and a server's four properties, which are fitted."""

    algorithms: tuple[str, ...] = ALGORITHMS  # NCCL_ALGO: those that it may choose from
    protocols: tuple[str, ...] = PROTOCOLS  # NCCL_PROTO
    algorithms_by_kind: ByKind = ()  # as in "ring;allreduce:tree"
    protocols_by_kind: ByKind = ()
    falls_back_to_ring: bool = False  # where those allow nothing, as NCCL did before 2.24
    min_channels: int = 1  # NCCL_MIN_NCHANNELS
    max_channels: int = MAX_CHANNELS  # NCCL_MAX_NCHANNELS
    min_ctas: int = 1  # NCCL_MIN_CTAS, which bounds the channels of NVLS too
    max_ctas: int = MAX_CHANNELS  # NCCL_MAX_CTAS
    min_send_channels: int = 1  # NCCL_MIN_P2P_NCHANNELS
    max_send_channels: int = MAX_CHANNELS  # NCCL_MAX_P2P_NCHANNELS
    channels_per_peer: int | None = None  # NCCL_NCHANNELS_PER_NET_PEER
    buffer_bytes: float = 4 * 2**20  # NCCL_BUFFSIZE: of one connection, under the Simple protocol
    ll_buffer_bytes: float = 512 * 2**10  # NCCL_LL_BUFFSIZE
    ll128_buffer_bytes: float = 4800 * 2**10  # NCCL_LL128_BUFFSIZE
    peer_chunk_bytes: float = 128 * 2**10  # NCCL_P2P_NET_CHUNKSIZE
    queue_pairs: int = 1  # NCCL_IB_QPS_PER_CONNECTION
    split_on_queue_pairs: bool = False  # NCCL_IB_SPLIT_DATA_ON_QPS
    pxn: bool = True  # the opposite of NCCL_PXN_DISABLE
    pat: bool = True  # NCCL_PAT_ENABLE
    nvls: bool = True  # NCCL_NVLS_ENABLE
    nvls_channels: int | None = None  # NCCL_NVLS_NCHANNELS
    nvls_chunk_bytes: float | None = None  # NCCL_NVLS_CHUNKSIZE
    nvls_tree_chunk_bytes: float | None = None  # NCCL_NVLSTREE_MAX_CHUNKSIZE
    # Those that a file set, as it gave them: the model lacks some, which only some traffic meets.
    variables: tuple[tuple[str, str], ...] = field(default=(), compare=False, repr=False)

    gpu: str | None = None  # the generation, which selects NCCL's tuning constants
    cpu: str = "intel"  # the maker, which selects some more
    rounds: int = 4  # the most messages into which a connection's bytes are cut
    bundle: int = 1  # so many connections between two NICs are simulated as one

    step_latency_us: float = 0.0  # what a crossing of the network takes beyond NCCL's own estimate
    channel_gbps: float = 192  # one channel's copy rate; NCCL runs two for each 48 GB/s
    peer_channel_gbps: float = 112  # the same for sends and receives; NCCL assumes 14 GB/s
    chunk_overhead_us: float = 0.0  # the NIC's idle time for each chunk of a send

    def __post_init__(self) -> None:
        for what, given, known in (
            ("algorithm", self.algorithms, ALGORITHMS),
            ("protocol", self.protocols, PROTOCOLS),
            ("GPU", (self.generation,), GPUS),
            ("CPU", (self.cpu,), CPUS),
        ):
            if isinstance(given, str) or not given:
                raise InputError(f"NCCL needs a tuple of {what}s, from {', '.join(known)}")
            for name in given:
                if name not in known:
                    raise unknown(what, name, known)
        for name, least, most in (
            ("min_channels", 1, MAX_CHANNELS),
            ("max_channels", 1, MAX_CHANNELS),
            ("min_ctas", 1, MAX_CHANNELS),
            ("max_ctas", 1, MAX_CHANNELS),
            ("min_send_channels", 1, MAX_CHANNELS),
            ("max_send_channels", 1, MAX_CHANNELS),
            ("channels_per_peer", 1, MAX_CHANNELS),
            ("nvls_channels", 1, MAX_CHANNELS),
            ("queue_pairs", 1, MAX_QUEUE_PAIRS),
            ("bundle", 1, 1000),
            ("rounds", 1, 1000),
            ("buffer_bytes", 4096, 2**30),
            ("ll_buffer_bytes", 4096, 2**30),
            ("ll128_buffer_bytes", 4096, 2**30),
            ("peer_chunk_bytes", 512, 2**30),
            ("nvls_chunk_bytes", 512, 2**30),
            ("nvls_tree_chunk_bytes", 512, 2**30),
            ("step_latency_us", 0, 10_000),
            ("chunk_overhead_us", 0, 10_000),
            ("channel_gbps", 0.1, 100_000),
            ("peer_channel_gbps", 0.1, 100_000),
        ):
            value = getattr(self, name)
            if value is not None and not (math.isfinite(value) and least <= value <= most):
                raise InputError(f"NCCL's {name} must be from {least:,} to {most:,}, not {value:g}")

    @property
    def generation(self) -> str:
        return self.gpu or "hopper"

    def allowed(self, kind: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The algorithms and the protocols that a collective may take."""
        return (
            dict(self.algorithms_by_kind).get(kind, self.algorithms),
            dict(self.protocols_by_kind).get(kind, self.protocols),
        )

    def forcing(self, algorithm: str) -> Self:
        return self.replace(algorithms=(algorithm,), algorithms_by_kind=())

    def changes(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(Nccl, name)}

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)
