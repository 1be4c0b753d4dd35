"""What a job's ranks exchange, and how that becomes messages on a fabric."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Int

from difffabric.errors import InputError, unknown
from difffabric.fabric.topology import Fabric
from difffabric.traffic import collectives
from difffabric.traffic.compose import labelled, striped
from difffabric.traffic.graph import Collective, Traffic
from difffabric.traffic.nccl import Nccl, plan
from difffabric.traffic.patterns import Hosts, check_hosts, host_ids

Order = Literal["tp-dp-pp", "tp-pp-dp"]  # which degree varies fastest from host to host

# Each communicator has its own queue pairs, as in NCCL.
COMMUNICATORS = ("data", "tensor", "expert", "expert data", "forward", "backward")
QUEUE_PAIRS_EACH = 4  # a double tree's two directions


def communicators(
    hosts: Hosts, tensor: int, pipeline: int = 1, expert: int = 1, order: Order = "tp-dp-pp"
) -> dict[str, Int[np.ndarray, "stage group rank"]]:
    """Megatron's groups of hosts. Expert groups are cut from the data-parallel ones."""
    ids = host_ids(hosts).ravel()
    if min(tensor, pipeline, expert) < 1 or len(ids) % (tensor * pipeline * expert):
        raise InputError(
            f"{len(ids):,} GPUs do not divide by tensor {tensor} × pipeline {pipeline} "
            f"× expert {expert}: change a degree, or the job's hosts"
        )
    if order not in ("tp-dp-pp", "tp-pp-dp"):
        raise unknown("order", order, ("tp-dp-pp", "tp-pp-dp"))
    if order == "tp-dp-pp":
        grid = ids.reshape(pipeline, -1, tensor)
    else:
        grid = ids.reshape(-1, pipeline, tensor).swapaxes(0, 1)
    experts = grid.reshape(pipeline, -1, expert, tensor)
    stages = grid.reshape(pipeline, -1)
    return {
        "data": grid.swapaxes(1, 2),
        "tensor": grid,
        "expert": experts.swapaxes(2, 3).reshape(pipeline, -1, expert),
        "expert data": np.moveaxis(experts, 1, 3).reshape(pipeline, expert * tensor, -1),
        "forward": np.stack([stages[:-1], stages[1:]], axis=-1),
        "backward": np.stack([stages[1:], stages[:-1]], axis=-1),
    }


@dataclass(frozen=True, eq=False)
class Exchange:
    """A collective, or a pipeline's sends, that all the groups of one stage make at once."""

    name: str
    kind: str  # a collective's, or "send": from each group's first rank to its second
    communicator: str
    bytes: float
    algorithm: collectives.Algorithm = "ring"
    shares: Float[np.ndarray, "*sender receiver"] | None = None

    @property
    def pattern(self) -> tuple[str, str]:
        """Equal for exchanges that load the same connections alike, whatever their size."""
        direct = self.kind in ("all-to-all", "send")
        return self.communicator, self.name if direct else self.algorithm


@dataclass(frozen=True, eq=False)
class Placement:
    """A job's groups on a fabric, and how its collectives are sent.

    With `nccl` they go as NCCL sends them; without, in their plain form, with the options below.
    """

    fabric: Fabric
    groups: dict[str, Int[np.ndarray, "stage group rank"]]
    pxn: bool = True
    queue_pairs: int = 1
    rounds: int = 4  # the most messages into which a ring cuts a connection's bytes
    nccl: Nccl | None = None

    def __post_init__(self) -> None:
        check_hosts(self.groups["tensor"], self.fabric)
        if self.nccl and (self.pxn, self.queue_pairs, self.rounds) != (True, 1, Placement.rounds):
            raise InputError("with `nccl`, give pxn, queue_pairs and rounds inside `Nccl(...)`")

    def traffic(self, exchange: Exchange, stage: int | None = None, scale: float = 1) -> Traffic:
        """One stage's messages, or every stage's, with `scale` of the bytes."""
        groups = self.groups[exchange.communicator]
        groups = groups.reshape(-1, groups.shape[-1]) if stage is None else groups[stage]
        if self.nccl is not None:
            return self._as_nccl(exchange, groups, scale, self.nccl)
        bytes = exchange.bytes * scale
        if exchange.kind == "send":
            sizes = np.full(len(groups), bytes)
            traffic = collectives.sends(groups[:, 0], groups[:, 1], sizes, self.pxn, self.fabric)
        else:
            build = collectives.COLLECTIVES[exchange.kind]
            traffic = build(groups, bytes, fabric=self.fabric, **self._options(exchange, scale))
            label = Collective(exchange.name, exchange.kind, groups.shape[1], bytes)
            traffic = labelled(traffic, label)
        first = QUEUE_PAIRS_EACH * COMMUNICATORS.index(exchange.communicator)
        return striped(traffic.replace(queue_pair=first + traffic.queue_pair), self.queue_pairs)

    def _as_nccl(self, exchange: Exchange, groups: np.ndarray, scale: float, nccl: Nccl) -> Traffic:
        """NCCL chooses by the whole size, so that a scaled exchange keeps its connections."""
        if exchange.algorithm == "tree":
            nccl = nccl.forcing("tree")
        nccl = nccl.replace(rounds=math.ceil(nccl.rounds * scale))
        kind, shares = exchange.kind, exchange.shares
        planned = plan(kind, groups, exchange.bytes, self.fabric, nccl, shares=shares)
        traffic = planned.traffic(nccl, scale)
        label = Collective(exchange.name, kind, groups.shape[1], exchange.bytes * scale)
        own = traffic.queue_pair * len(COMMUNICATORS) + COMMUNICATORS.index(exchange.communicator)
        return labelled(traffic, label).replace(queue_pair=own)

    def _options(self, exchange: Exchange, scale: float) -> dict[str, Any]:
        if exchange.kind == "all-to-all":
            return {"shares": exchange.shares, "pxn": self.pxn}
        if exchange.algorithm == "tree":
            return {"algorithm": "tree"}
        return {"rounds": math.ceil(self.rounds * scale)}
