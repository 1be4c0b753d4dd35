"""NCCL's environment variables, read as NCCL 2.30 reads them.

Each is modelled, or refused where the traffic meets it, or cannot bear on the result: one for
logging, set-up or timeouts, or one that NCCL does not have.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from difffabric import units
from difffabric.errors import InputError, unknown
from difffabric.fabric.topology import Fabric
from difffabric.traffic.graph import Traffic
from difffabric.traffic.nccl.algorithms import KINDS, TUNED
from difffabric.traffic.nccl.communicator import Communicator
from difffabric.traffic.nccl.options import ALGORITHMS, MAX_CHANNELS, PROTOCOLS, Nccl
from difffabric.unmodelled import not_modelled

Options = dict[str, Any]  # fields of `Nccl`

_UNSET = ("", "-2")
_COLLNET = ("collnet", "collnetchain", "collnetdirect")  # never chosen without NCCL_COLLNET_ENABLE
_FUNCTIONS = {kind.replace("-", ""): kind for kind in TUNED}
_SENDS = {*KINDS, "send"} - {*TUNED}


def _lists(what: str, known: tuple[str, ...], text: str) -> Options:
    """Reads `"Ring,Tree"`, `"^LL128"` for all but that, or `"Ring;allreduce:Tree"`."""
    general, by_kind = known, {}
    for place, entry in enumerate(filter(str.strip, text.lower().replace("_", "").split(";"))):
        function, _, listed = (part.strip() for part in entry.rpartition(":"))
        names = re.findall(r"[^\s,^]+", listed)
        for name in names:
            if name not in known and not (what == "algorithm" and name in _COLLNET):
                raise unknown(what, name, known)
        left = tuple(name for name in known if (name in names) != listed.startswith("^"))
        if function in _FUNCTIONS:
            by_kind[_FUNCTIONS[function]] = left
        elif function:
            raise unknown("collective", function, _FUNCTIONS)
        elif place:
            raise InputError("part one list with commas; a semicolon starts `collective:list`")
        elif not (general := left):
            raise InputError(f"this leaves no {what} that is modelled: {', '.join(known)} are")
    return {f"{what}s": general, f"{what}s_by_kind": tuple(sorted(by_kind.items()))}


def _whole(text: str) -> int:
    words = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0}
    if re.fullmatch(r"(?i)0x[\da-f]{1,15}", text):
        return int(text, 16)
    return words[text.lower()] if text.lower() in words else int(units.number(text, whole=True))


def _channels(option: str) -> Callable[[str], Options]:
    return lambda text: {option: min(max(_whole(text), 1), MAX_CHANNELS)}


def _channels_above_0(option: str) -> Callable[[str], Options]:
    return lambda text: _channels(option)(text) if _whole(text) > 0 else {}


def _bytes(option: str) -> Callable[[str], Options]:
    """NCCL counts bytes, with no unit; a scenario may give one."""
    bare = r"(?i)\d+|0x[\da-f]+"
    return lambda text: {option: (_whole if re.fullmatch(bare, text) else units.size_bytes)(text)}


def _flag(option: str) -> Callable[[str], Options]:
    return lambda text: {option: _whole(text) != 0}


# Of two that set the same option, the later counts.
MODELLED: dict[str, Callable[[str], Options]] = {
    "NCCL_ALGO": lambda text: _lists("algorithm", ALGORITHMS, text),
    "NCCL_PROTO": lambda text: _lists("protocol", PROTOCOLS, text),
    "NCCL_MIN_NRINGS": _channels("min_channels"),
    "NCCL_MAX_NRINGS": _channels("max_channels"),
    "NCCL_MIN_NCHANNELS": _channels("min_channels"),
    "NCCL_MAX_NCHANNELS": _channels("max_channels"),
    "NCCL_MIN_CTAS": _channels_above_0("min_ctas"),
    "NCCL_MAX_CTAS": _channels_above_0("max_ctas"),
    "NCCL_MIN_P2P_NCHANNELS": _channels("min_send_channels"),
    "NCCL_MAX_P2P_NCHANNELS": _channels("max_send_channels"),
    "NCCL_NCHANNELS_PER_NET_PEER": _channels_above_0("channels_per_peer"),
    "NCCL_BUFFSIZE": _bytes("buffer_bytes"),
    "NCCL_LL_BUFFSIZE": _bytes("ll_buffer_bytes"),
    "NCCL_LL128_BUFFSIZE": _bytes("ll128_buffer_bytes"),
    "NCCL_P2P_NET_CHUNKSIZE": _bytes("peer_chunk_bytes"),
    "NCCL_IB_QPS_PER_CONNECTION": lambda text: {"queue_pairs": _whole(text)},
    "NCCL_IB_SPLIT_DATA_ON_QPS": _flag("split_on_queue_pairs"),
    "NCCL_PXN_DISABLE": lambda text: {"pxn": not _whole(text)},
    "NCCL_P2P_PXN_LEVEL": lambda text: {} if _whole(text) else {"pxn": False},
    # At 0 a send leaves on its receiver's rail even without PXN (`graph/search.cc`).
    "NCCL_CROSS_NIC": lambda text: {} if _whole(text) else {"pxn": True},
    "NCCL_PAT_ENABLE": _flag("pat"),
    "NCCL_NVLS_ENABLE": _flag("nvls"),
    "NCCL_NVLS_NCHANNELS": _channels_above_0("nvls_channels"),
    "NCCL_NVLS_CHUNKSIZE": _bytes("nvls_chunk_bytes"),
    "NCCL_NVLSTREE_MAX_CHUNKSIZE": _bytes("nvls_tree_chunk_bytes"),
}


class _Lacking(NamedTuple):
    asks_for: str
    met_by: str  # the traffic that it changes: a key of `meets` below
    usual: str = ""  # a pattern for the values under which NCCL does as the model does


_TCP, _NO_NVLINK = "a transport other than RDMA", "a server's GPUs that do not use NVLink"
_NO_GDR, _THREADS = "copies through the host's memory", "another number of threads in a channel"
_SCHEDULE, _MERGED = "another schedule of sends", "several NICs for one GPU"
LACKING = {
    "NCCL_IB_DISABLE": _Lacking(_TCP, "network", "0"),
    "NCCL_NET": _Lacking(_TCP, "network", r"g?ib\w*"),
    "NCCL_NET_GDR_LEVEL": _Lacking(_NO_GDR, "network", "[1-9]|pix|pxb|phb|sys"),
    "NCCL_IB_GDR_LEVEL": _Lacking(_NO_GDR, "network", "[1-9]|pix|pxb|phb|sys"),
    "NCCL_NET_GDR_READ": _Lacking(_NO_GDR, "network", "1"),
    "NCCL_COLLNET_ENABLE": _Lacking("reduction in the switches", "network", "0"),
    "NCCL_NET_OVERHEAD": _Lacking("another time to post a send", "network", "1000"),
    "NCCL_NET_FORCE_MERGE": _Lacking(_MERGED, "rails"),
    "NCCL_NET_MERGE_LEVEL": _Lacking(_MERGED, "rails", "loc|port"),
    "NCCL_NETDEVS_POLICY": _Lacking(_MERGED, "rails", "auto|max:1"),
    "NCCL_CROSS_NIC": _Lacking("rings that change rails", "rails", "0|2"),
    "NCCL_PAT_ENABLE": _Lacking("PAT with several GPUs in a server", "rails", "0|2"),
    "NCCL_MNNVL_ENABLE": _Lacking("NVLink between servers", "rails", "0|2"),
    "NCCL_P2P_DISABLE": _Lacking(_NO_NVLINK, "nvlink", "0"),
    "NCCL_P2P_LEVEL": _Lacking(_NO_NVLINK, "nvlink", "[1-9]|nvl|nvb|pix|pxb|phb|sys"),
    "NCCL_TUNER_PLUGIN": _Lacking("a plugin's choice of algorithm", "collectives", "none"),
    "NCCL_GRAPH_FILE": _Lacking("rings and trees from a file", "collectives"),
    "NCCL_CHUNK_SIZE": _Lacking("another size of chunk", "collectives", "0"),
    "NCCL_NTHREADS": _Lacking(_THREADS, "collectives", "512"),
    "NCCL_LL128_NTHREADS": _Lacking(_THREADS, "collectives", "640"),
    "NCCL_THREAD_THRESHOLDS": _Lacking(_THREADS, "collectives", r"(-2\s*)+"),
    "NCCL_NET_SHARED_BUFFERS": _Lacking("a buffer for each peer", "sends", "1"),
    "NCCL_NET_SHARED_COMMS": _Lacking("a connection for each rank under PXN", "sends", "1"),
    "NCCL_ALLOC_P2P_NET_LL_BUFFERS": _Lacking("sends under LL", "sends", "0"),
    "NCCL_P2P_PER_CHANNEL_NET_BW": _Lacking(_SCHEDULE, "sends", "14"),
    "NCCL_P2P_MAX_PEERS": _Lacking(_SCHEDULE, "sends"),
    "NCCL_P2P_SCHEDULE_GROUP_SIZE": _Lacking(_SCHEDULE, "sends", "8"),
}


def options_of(variables: Mapping[str, str]) -> Options:
    options: Options = {}
    for name, read in MODELLED.items():
        if (value := variables.get(name, "")) not in _UNSET:
            options |= read(value)
    return options


def refuse_unmodelled(
    variables: Mapping[str, str], kinds: Collection[str], comm: Communicator
) -> None:
    """Those that would change collectives of these kinds on these GPUs."""
    network = comm.servers > 1
    meets = {
        "network": network,
        "rails": network and comm.nics_per_server > 1,
        "nvlink": comm.gpus_per_server > 1,
        "collectives": any(kind in TUNED for kind in kinds),
        "sends": network and any(kind in _SENDS for kind in kinds),
    }
    for name, (asks_for, met_by, usual) in LACKING.items():
        value = variables.get(name, "")
        if meets[met_by] and value not in _UNSET and not re.fullmatch(usual, value, re.I):
            not_modelled(name, f"{name}={value:.60} asks for {asks_for}, which is not modelled")
    # A name such as `mlx5` or `mlx5_bond` is a prefix, and a list after `^` is of those left out.
    nics = variables.get("NCCL_IB_HCA", "").removeprefix("=").split(",")
    named = all(re.fullmatch(r"\s*\w+_\w*\d[:\d]*", each) for each in nics)
    if network and named and len(nics) < comm.nics_per_server:
        cause = f"NCCL_IB_HCA names only {len(nics)} of a server's {comm.nics_per_server} NICs"
        not_modelled("NCCL_IB_HCA", cause, "give the fabric only those, as by `nics_per_server`")


def refuse_for_traffic(nccl: Nccl, traffic: Traffic, fabric: Fabric) -> None:
    """The variables that would change this traffic, some of which NCCL sends."""
    if nccl.variables:
        kinds = {each.kind for each in traffic.collectives}
        refuse_unmodelled(dict(nccl.variables), kinds, Communicator.of(fabric.hosts[None], fabric))


def refuse_unused(nccl: Nccl, followed: Collection[str] = ()) -> None:
    """The variables that shape any connection, for traffic that does not go through NCCL."""
    ways = {
        "queue_pairs": "set `queue_pairs` in the traffic's table",
        "buffer_bytes": "bound a `send` by `in_flight`",
    } | dict.fromkeys(
        ("channels_per_peer", "peer_chunk_bytes", "min_send_channels", "max_send_channels"),
        'use traffic of the kind "send-receive"',
    )
    for name, value in nccl.variables:
        for option in options_of({name: value}).keys() & nccl.changes().keys() & ways.keys():
            if option not in followed:
                cause = f"{name} is set, but none of this traffic goes through NCCL"
                not_modelled(name, cause, f"remove it and {ways[option]}")
