"""Where messages go at each time: by one port at each hop, or spread over a trunk of several."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.sparse import csr_array, eye_array, vstack

from difffabric.engine.build import route
from difffabric.fabric.routing import NO_PORT, Up, capacity_schedule, drain_gbps
from difffabric.fabric.trunks import NONE, trunks_of
from difffabric.scenario import Scenario

PerPort = Float[np.ndarray, " port"]  # with one more entry, for the hops that a short route lacks
PerHop = Float[np.ndarray, "message hop"]


@dataclass(frozen=True)
class Paths:
    """A hop is a port, under its own number, or a trunk."""

    hops: Int[np.ndarray, "message hop"]
    shares: csr_array  # [hop, port]: of the hop's bytes

    def of(self, messages: np.ndarray) -> Self:
        return type(self)(self.hops[messages], self.shares)

    def by_port(self, per_message: np.ndarray) -> PerPort:
        """The sum of what each message brings to the ports on its way."""
        per_hop = np.repeat(per_message, self.hops.shape[1])
        return np.bincount(self.hops.ravel(), per_hop, self.shares.shape[0]) @ self.shares

    def mean(self, per_port: PerPort) -> PerHop:
        return (self.shares @ per_port)[self.hops]

    def over_ports(self, reduction: np.ufunc, per_port: PerPort) -> PerHop:
        return reduction.reduceat(per_port[self.shares.indices], self.shares.indptr[:-1])[self.hops]

    def least_by_port(self, per_message: np.ndarray) -> PerPort:
        """The least value of any message that crosses each port."""
        by_hop, by_port = (np.full(count, np.inf) for count in self.shares.shape)
        np.minimum.at(by_hop, self.hops.ravel(), np.repeat(per_message, self.hops.shape[1]))
        np.minimum.at(by_port, self.shares.indices, np.repeat(by_hop, np.diff(self.shares.indptr)))
        return by_port

    def ports(self, message: int) -> Int[np.ndarray, " port"]:
        """From its NIC on."""
        ends, hops = self.shares.indptr, self.hops[message]
        ports = np.concatenate([self.shares.indices[ends[hop] : ends[hop + 1]] for hop in hops])
        return ports[ports < self.shares.shape[1] - 1]

    @property
    def first(self) -> Self:
        return type(self)(self.hops[:, :1], self.shares)

    @property
    def last(self) -> Self:
        length = (self.hops != self.shares.shape[1] - 1).sum(axis=1, keepdims=True)
        return type(self)(np.take_along_axis(self.hops, length - 1, axis=1), self.shares)


class Routing:
    """A scenario's paths and its links' speeds, from each of its changes of capacity on."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.change_us, speed_shares = capacity_schedule(scenario.fabric)
        self.link_gbps = scenario.fabric.gbps * speed_shares
        self.drain_gbps = drain_gbps(scenario.fabric)
        self._known: dict[bytes, tuple[np.ndarray, pd.DataFrame | None]] = {}
        self.paths = cache(lambda change: self._over(self.link_gbps[change]))

    def change(self, at_us: float) -> int:
        return int(np.searchsorted(self.change_us, at_us, side="right")) - 1

    @cached_property
    def healthy(self) -> Paths:
        """Were every link up, at the usual speed."""
        return self._over(self.scenario.fabric.usual_gbps)

    def _over(self, link_gbps: Float[np.ndarray, " link"]) -> Paths:
        fabric, up = self.scenario.fabric, link_gbps > 0
        if (key := up.tobytes()) not in self._known:
            self._known[key] = self._hops(up)
        (hops, lanes), shares = self._known[key], eye_array(fabric.ports + 1, format="csr")
        if lanes is not None:
            # Short queues draw packets, so under load each port takes as much as it carries.
            draw = np.repeat(link_gbps.clip(1e-6) ** (fabric.routing == "adaptive"), 2)
            shares = vstack([shares, _trunk_shares(lanes, draw)], format="csr")
        return Paths(hops, shares)

    def _hops(self, up: Up) -> tuple[np.ndarray, pd.DataFrame | None]:
        fabric = self.scenario.fabric
        ports = route(self.scenario, up).data
        hops, dst = np.where(ports == NO_PORT, fabric.ports, ports), self.scenario.traffic.dst
        if fabric.routing == "ecmp" or not (found := trunks_of(fabric, ports[None], dst, up[None])):
            return hops, None
        trunk = found.trunk[0]
        return np.where(trunk == NONE, hops, fabric.ports + 1 + trunk), found.lanes


def _trunk_shares(lanes: pd.DataFrame, draw: Float[np.ndarray, " port"]) -> csr_array:
    """Each switch splits what the hop before brought it, as its ports draw packets."""
    weight = pd.Series(draw[lanes["port"]])
    share = weight / weight.groupby([lanes["trunk"], lanes["group"]]).transform("sum")
    at_outlet = np.append(np.zeros(lanes["outlet"].max() + 1), 1)  # the last is for NONE
    for _, own in lanes.groupby("hop"):
        entering = share[own.index] * at_outlet[own["inlet"]]
        share[own.index] = entering / entering.groupby(own["trunk"]).transform("sum")
        np.add.at(at_outlet, own["outlet"], share[own.index])
    shape = lanes["trunk"].max() + 1, len(draw) + 1
    return csr_array((share, (lanes["trunk"], lanes["port"])), shape)
