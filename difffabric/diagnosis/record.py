"""A recorded run on the host, and the load that its messages offer at one moment."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from difffabric.diagnosis.causes import Cause, unheeded
from difffabric.diagnosis.paths import Paths, PerPort, Routing
from difffabric.engine.results import Result
from difffabric.errors import InputError
from difffabric.fabric.buffers import BYTES_PER_US_PER_GBPS
from difffabric.fabric.classes import precedence
from difffabric.fabric.topology import Kind

SLOW = 0.95  # a link with less than this share of the usual speed is slow
_ONE_RECEIVER = 0.8  # a port with this share of its load for one host is part of an incast


class Record:
    """Per-port arrays have one more entry, of endless capacity, for the hops that a route lacks."""

    def __init__(self, result: Result) -> None:
        self.scenario = scenario = result._scenario()
        if result.series is None:
            raise InputError("a diagnosis needs a recorded run: call `simulate` with record=True")
        self.fabric, self.traffic, self.routing = (
            scenario.fabric,
            scenario.traffic,
            Routing(scenario),
        )
        self.end_us = float(result.elapsed_us)
        self.start_us, self.finish_us = (
            np.minimum(np.asarray(times, float), self.end_us)
            for times in (result.start_us, result.finish_us)
        )
        self.finished = np.isfinite(result.finish_us)
        self.ideal_us = np.asarray(result.ideal_us, float)
        # What makes senders slow down: marks, or under a law that heeds none, queues.
        in_switch_kb = np.asarray(result.port_peak_kb) * self.fabric.marks
        self.classes = self.traffic.class_on(self.fabric)
        _, marks, paused_us, self.sent_bytes, self.dropped_bytes = (
            np.pad(np.asarray(each, float), ((0, 0), (0, 1))) for each in result.by_class
        )
        queues = np.broadcast_to(np.append(in_switch_kb, [0]), marks.shape)
        self.signals = marks if scenario.setting.heeds_marks else queues
        self.pause_shares = paused_us / paused_us.sum(axis=0).clip(1e-9)
        self.is_slowed = ~unheeded(scenario) & (self.traffic.fixed_gbps == 0)  # by those
        series = result.series
        self.rows, self.row_us = len(series.time_us), float(series.time_us[0])
        self.queue_kb, self.paused, self.gbps = (
            np.pad(np.asarray(rows), ((0, 0), (0, 1)))
            for rows in (series.queue_kb, series.paused, series.gbps)
        )
        # A row in which no step ended lies within one long step, and has the next row's means.
        covered_us = pd.Series(np.asarray(series.covered_us))
        self.jump_us = covered_us.replace(0, np.nan).bfill().where(covered_us == 0, 0).to_numpy()
        self.usual_gbps = self._per_port(self.fabric.usual_gbps)
        # Steps do not end where rows do. Scaled so, each port's rows add up to its time paused.
        in_rows_us = self.paused.sum(axis=0, dtype=float) * self.row_us
        self.paused = self.paused * np.append(result.port_paused_us, [0]) / in_rows_us.clip(1e-9)

    def _per_port(self, link_gbps: np.ndarray) -> PerPort:
        return np.append(np.repeat(link_gbps, 2) * self.scenario.nic.efficiency, np.inf)

    def row(self, at_us: float) -> int:
        return min(int(at_us / max(self.row_us, 1e-9)), self.rows - 1)

    def is_silent(self, row: int, nic: int) -> bool:
        """Whether a NIC sent nothing, as while its senders wait for a timeout."""
        in_timeout = self.jump_us[row] > self.scenario.nic.retransmit_timeout_us / 2
        return bool(in_timeout or self.gbps[row, nic] == 0)

    def load(self, from_us: float, to_us: float) -> "Load":
        sending = (self.start_us <= to_us) & (self.finish_us > from_us) & self.traffic.crosses
        messages, change = np.flatnonzero(sending), self.routing.change(to_us)
        capacity_gbps = self._per_port(self.routing.link_gbps[change].clip(1e-4))
        drain_gbps = np.append(self.routing.drain_gbps[change].clip(1e-4), [np.inf])
        paths, is_drained = self.routing.paths(change).of(messages), drain_gbps < capacity_gbps
        return Load(self, messages, paths, np.minimum(capacity_gbps, drain_gbps), is_drained)

    @cached_property
    def wasted(self) -> Float[np.ndarray, "class port"]:
        """Of what each queue sent in the run, the share that was dropped or discarded later on."""
        nic, paths = self.scenario.nic, self.routing.paths(0)
        once = self.traffic.bytes * (nic.packet_bytes + nic.ack_bytes) / nic.payload_bytes
        needed = [paths.by_port(once * (self.classes == n)) for n in range(len(self.sent_bytes))]
        return (1 - np.array(needed) / self.sent_bytes.clip(1)).clip(0)

    @cached_property
    def weights(self) -> Float[np.ndarray, " class"]:
        weights = self.scenario.weights(self.scenario.setting)
        return np.array([*weights.values()]) * precedence(self.fabric.classes)

    def round_trip_us(self, paths: Paths) -> Float[np.ndarray, " message"]:
        """On the wires alone."""
        return 2 * paths.over_ports(np.maximum, np.append(self.fabric.port_delay_us, 0)).sum(axis=1)

    def wire_us(self, payload_bytes: Any, gbps: Any) -> Any:
        nic = self.scenario.nic
        return payload_bytes * nic.packet_bytes / nic.payload_bytes / gbps / BYTES_PER_US_PER_GBPS


@dataclass(frozen=True)
class Load:
    """The messages in flight. Each offers an even share of its NIC's usual speed."""

    record: Record
    messages: Int[np.ndarray, " flow"]
    paths: Paths
    capacity_gbps: PerPort
    is_drained: Bool[np.ndarray, " port"]  # it leads to a slow receiver

    def in_class(self, own: int) -> tuple["Load", "Load"]:
        """One class's messages: with all of each port, and with what the other classes leave."""
        classes, weights = self.record.classes[self.messages], self.record.weights
        if (classes == own).all():
            return self, self
        others = [n for n in range(len(weights)) if n != own]
        offered = np.array([self.paths.by_port(self.offered_gbps * (classes == n)) for n in others])
        by_weight = weights[own] / (weights[own] + weights[others] @ (offered > 0))
        left = np.maximum(by_weight * self.capacity_gbps, self.capacity_gbps - offered.sum(axis=0))
        alone = self._of(classes == own)
        return alone, replace(alone, capacity_gbps=left)

    def without_class(self, own: int) -> "Load":
        return self._of(self.record.classes[self.messages] != own)

    def _of(self, chosen: Bool[np.ndarray, " flow"]) -> "Load":
        return replace(self, messages=self.messages[chosen], paths=self.paths.of(chosen))

    def cause_of_slowness(self, port: int) -> Cause:
        return Cause.SLOW_RECEIVER if self.is_drained[port] else Cause.SLOW_LINK

    @cached_property
    def offered_gbps(self) -> Float[np.ndarray, " flow"]:
        nic = self.paths.hops[:, 0]
        return self.record.usual_gbps[nic] / np.bincount(nic)[nic]

    def through(self, port: int) -> Float[np.ndarray, " flow"]:
        """What each flow offers this port."""
        is_port = np.arange(len(self.capacity_gbps)) == port
        return self.offered_gbps * self.paths.mean(is_port).sum(axis=1)

    def jobs_through(self, port: int) -> Float[np.ndarray, " job"]:
        """Each job's share of the load on a port."""
        traffic = self.record.traffic
        load = np.bincount(traffic.job[self.messages], self.through(port), len(traffic.job_names))
        return load / max(load.sum(), 1e-9)

    def fair_share(self, flow: int) -> tuple[int, float]:
        """The flow's bottleneck port and its max-min fair rate, by progressive filling."""
        paths, free = self.paths, self.capacity_gbps
        rising = np.ones(len(self.messages), bool)
        while True:
            share = free / paths.by_port(rising).clip(1e-9)
            rate = paths.over_ports(np.minimum, share).min(axis=1)
            # A port is full once none of its flows is held lower somewhere else.
            lowest = paths.least_by_port(np.where(rising, rate, np.inf))
            full = np.isfinite(share) & (lowest >= share * (1 - 1e-9))
            settles = rising & paths.over_ports(np.maximum, full).any(axis=1)
            if settles[flow]:
                ports = paths.ports(flow)
                return int(ports[full[ports]][-1]), float(rate[flow])
            free = free - paths.by_port(settles * rate)
            rising &= ~settles

    def cause(self, port: int) -> Cause:
        """Why the port is offered more than it carries: whichever factor is the larger."""
        usual, (_, slowness) = self.record.usual_gbps[port], self.slowness(port)
        if slowness > 1 / SLOW and slowness >= self.through(port).sum() / usual:
            return self.cause_of_slowness(port)
        return self.cause_of_sharing(port)

    def slowness(self, port: int) -> tuple[int, float]:
        """The slow port that overloads this one, and the factor by which it does.

        Where packets are spread, that may be another, whose load this one has taken.
        """
        usual, slowness = (
            self.record.usual_gbps,
            self.record.usual_gbps[:-1] / self.capacity_gbps[:-1],
        )
        if self.record.fabric.routing == "ecmp" or slowness.max() <= 1:
            return port, float(slowness[port])
        healthy, through = self.record.routing.healthy.of(self.messages), self.through(port)
        taken = through.sum() / max(healthy.by_port(self.offered_gbps)[port], 1e-9 * usual[port])
        lost = healthy.by_port(through)[:-1] * (1 - 1 / slowness)
        if slowness[port] > 1 / SLOW or not lost.any():
            return port, float(slowness[port] * min(taken, 1))
        return int(lost.argmax()), float(taken)

    def cause_of_sharing(self, port: int) -> Cause:
        fabric, through = self.record.fabric, self.through(port)
        by_receiver = np.bincount(self.record.traffic.dst[self.messages], through, 1)
        to_host = fabric.kind[fabric.port_peer[port]] == Kind.HOST
        as_fast_as_a_host = fabric.usual_gbps[port // 2] >= fabric.host_gbps
        if to_host or (as_fast_as_a_host and by_receiver.max() > _ONE_RECEIVER * through.sum()):
            return Cause.INCAST
        if fabric.routing != "ecmp":
            return Cause.OVERSUBSCRIPTION
        # ECMP chooses among a switch's ports upwards, and so among the ports down into a switch.
        here, there = fabric.tier[fabric.port_node], fabric.tier[fabric.port_peer]
        shared_end = fabric.port_node if there[port] >= here[port] else fabric.port_peer
        beside = (shared_end == shared_end[port]) & (here == here[port]) & (there == there[port])
        offered, usual = self.paths.by_port(self.offered_gbps)[:-1], self.record.usual_gbps[:-1]
        if_even = max(offered[beside].sum() / usual[beside].sum(), 1)
        unevenness = offered[port] / usual[port] / if_even
        return Cause.COLLISION if unevenness > if_even else Cause.OVERSUBSCRIPTION
