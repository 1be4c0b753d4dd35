"""From a collective's kind and size to the way that NCCL runs it."""

import math

import numpy as np
from numpy.typing import ArrayLike

from difffabric.errors import InputError, unknown
from difffabric.fabric.topology import Fabric
from difffabric.traffic.collectives import pair_shares, rank_groups
from difffabric.traffic.graph import Collective, Traffic
from difffabric.traffic.nccl import algorithms
from difffabric.traffic.nccl.communicator import Communicator
from difffabric.traffic.nccl.direct import direct
from difffabric.traffic.nccl.options import Nccl
from difffabric.traffic.nccl.plan import Plan
from difffabric.traffic.nccl.tuner import choose
from difffabric.traffic.patterns import Hosts

TUNED = ("all-reduce", "all-gather", "reduce-scatter", "broadcast", "reduce")
KINDS = (*TUNED, "all-to-all", "send-receive", "gather", "scatter")

_ALGORITHMS = {
    "ring": algorithms.ring,
    "tree": algorithms.tree,
    "nvlstree": algorithms.nvls_tree,
    "pat": algorithms.pat,
}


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
        return algorithms.in_one_server(label, comm, choice, nccl)
    if kind in ("broadcast", "reduce"):
        return algorithms.chain(label, comm, choice, nccl)
    return _ALGORITHMS[choice.algorithm](label, comm, choice, nccl)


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
