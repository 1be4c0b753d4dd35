"""A recorded run on the host, and the load that its messages offer at one moment."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from difffabric.diagnosis.causes import Cause
from difffabric.engine.build import route
from difffabric.engine.results import Result
from difffabric.errors import InputError
from difffabric.fabric.topology import Kind

PerPort = Float[np.ndarray, " port"]

SLOW = 0.95  # a link with less than this share of the usual speed is slow
_ONE_RECEIVER = 0.8  # a port with this share of its load for one host is part of an incast


class Record:
    """Per-port arrays have one more entry, of endless capacity, which NO_PORT indexes."""

    def __init__(self, result: Result) -> None:
        self.scenario = scenario = result._scenario()
        if result.series is None:
            raise InputError("a diagnosis needs a recorded run: call `simulate` with record=True")
        self.fabric, self.traffic, self.ports = (
            scenario.fabric,
            scenario.traffic,
            route(scenario).data,
        )
        self.end_us = float(result.elapsed_us)
        self.start_us, self.finish_us = (
            np.minimum(np.asarray(times, float), self.end_us)
            for times in (result.start_us, result.finish_us)
        )
        self.finished = np.isfinite(result.finish_us)
        self.ideal_us = np.asarray(result.ideal_us, float)
        self.marks = np.append(result.port_marks, 0)
        series = result.series
        self.rows, self.row_us = len(series.time_us), float(series.time_us[0])
        self.queue_kb, self.paused, self.gbps = (
            np.pad(np.asarray(rows), ((0, 0), (0, 1)))
            for rows in (series.queue_kb, series.paused, series.gbps)
        )
        self.usual_gbps = self._per_port(self.fabric.usual_gbps)
        # Steps do not end where rows do. Scaled so, each port's rows add up to its time paused.
        in_rows_us = self.paused.sum(axis=0, dtype=float) * self.row_us
        self.paused = self.paused * np.append(result.port_paused_us, 0) / in_rows_us.clip(1e-9)

    def _per_port(self, link_gbps: np.ndarray) -> PerPort:
        return np.append(np.repeat(link_gbps, 2) * self.scenario.nic.efficiency, np.inf)

    def row(self, at_us: float) -> int:
        return min(int(at_us / max(self.row_us, 1e-9)), self.rows - 1)

    def capacity_gbps(self, at_us: float) -> PerPort:
        share = np.ones(len(self.fabric.ends))
        for change in sorted(self.fabric.schedule, key=lambda change: change.at_us):
            if change.at_us <= at_us:
                share[list(change.links)] = max(change.share, 1e-6)
        return self._per_port(self.fabric.gbps * share)

    def load(self, from_us: float, to_us: float) -> "Load":
        sending = (self.start_us <= to_us) & (self.finish_us > from_us) & self.traffic.crosses
        return Load(self, np.flatnonzero(sending), self.capacity_gbps(to_us))


@dataclass(frozen=True)
class Load:
    """The messages in flight. Each offers an even share of its NIC's usual speed."""

    record: Record
    messages: Int[np.ndarray, " flow"]
    capacity_gbps: PerPort

    @cached_property
    def ports(self) -> Int[np.ndarray, "flow hop"]:
        return self.record.ports[self.messages] % len(self.capacity_gbps)

    @cached_property
    def offered_gbps(self) -> Float[np.ndarray, " flow"]:
        nic = self.ports[:, 0]
        return self.record.usual_gbps[nic] / np.bincount(nic)[nic]

    def by_port(self, values: np.ndarray) -> PerPort:
        per_hop = np.repeat(values, self.ports.shape[1])
        return np.bincount(self.ports.ravel(), per_hop, len(self.capacity_gbps))

    def through(self, port: int) -> Float[np.ndarray, " flow"]:
        """What each flow offers this port."""
        return self.offered_gbps * (self.ports == port).any(axis=1)

    def jobs_through(self, port: int) -> Float[np.ndarray, " job"]:
        """Each job's share of the load on a port."""
        traffic = self.record.traffic
        load = np.bincount(traffic.job[self.messages], self.through(port), len(traffic.job_names))
        return load / max(load.sum(), 1e-9)

    def fair_share(self, flow: int) -> tuple[int, float]:
        """The flow's bottleneck port and its max-min fair rate, by progressive filling."""
        free, rising = self.capacity_gbps.copy(), np.ones(len(self.messages), bool)
        while True:
            share = free / self.by_port(rising).clip(1e-9)
            rate = share[self.ports].min(axis=1)
            # A port is full once none of its flows is held lower somewhere else.
            held = (rising[:, None] & (rate[:, None] < share[self.ports] * (1 - 1e-9))).ravel()
            full = np.bincount(self.ports.ravel(), held, len(free)) == 0
            settles = rising[:, None] & full[self.ports] & np.isfinite(share[self.ports])
            if settles[flow].any():
                return int(self.ports[flow, settles[flow]][-1]), float(rate[flow])
            free = free - self.by_port(settles.any(axis=1) * rate)
            rising &= ~settles.any(axis=1)

    def cause(self, port: int) -> Cause:
        """Why the port is offered more than it carries: whichever factor is the larger."""
        usual, slowness = self.record.usual_gbps[port], self.slowness(port)
        if slowness > 1 / SLOW and slowness >= self.through(port).sum() / usual:
            return Cause.SLOW_LINK
        return self.cause_of_sharing(port)

    def slowness(self, port: int) -> float:
        return float(self.record.usual_gbps[port] / self.capacity_gbps[port])

    def cause_of_sharing(self, port: int) -> Cause:
        fabric, through = self.record.fabric, self.through(port)
        by_receiver = np.bincount(self.record.traffic.dst[self.messages], through, 1)
        to_host = fabric.kind[fabric.port_peer[port]] == Kind.HOST
        as_fast_as_a_host = fabric.usual_gbps[port // 2] >= fabric.host_gbps
        if to_host or (as_fast_as_a_host and by_receiver.max() > _ONE_RECEIVER * through.sum()):
            return Cause.INCAST
        # ECMP chooses among a switch's ports upwards, and so among the ports down into a switch.
        here, there = fabric.tier[fabric.port_node], fabric.tier[fabric.port_peer]
        shared_end = fabric.port_node if there[port] >= here[port] else fabric.port_peer
        beside = (shared_end == shared_end[port]) & (here == here[port]) & (there == there[port])
        offered, usual = self.by_port(self.offered_gbps)[:-1], self.record.usual_gbps[:-1]
        if_even = max(offered[beside].sum() / usual[beside].sum(), 1)
        unevenness = offered[port] / usual[port] / if_even
        return Cause.COLLISION if unevenness > if_even else Cause.OVERSUBSCRIPTION
