"""How many connections and ports a step must hold. NumPy, on the host.

The sizes follow from the traffic and the routes' lengths, never from an ECMP draw, so that all
draws share one program.
"""

import math
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from difffabric.engine.graph.schedule import Schedule
from difffabric.fabric.routing import NO_PORT, Routes
from difffabric.pytree import Pytree, static
from difffabric.traffic.graph import Traffic

_MARGIN = 1.25  # over what is busy in a trial with no congestion
_EDGE_PORTS = 4  # of a connection and its ACKs: both ways of the links of its two hosts
_LEAST_SLOTS = 128
_LEAST_SAVED = 512  # ports or connections; fewer would not repay the longer compilation


class Slots(NamedTuple):
    """The size of a working set."""

    connections: int
    ports: int


class Skipping(Pytree):
    """What a run leaves out."""

    quiet_time: bool = static(default=True)
    in_use: Slots | None = static(default=None)  # enough for every message at once
    usual: Slots | None = static(default=None)  # enough for most of the run

    @classmethod
    def of_idle(
        cls, traffic: Traffic, schedule: Schedule, routes: Routes, alone_us: np.ndarray, ports: int
    ) -> Self:
        """Idle connections and ports are left out only where each connection keeps one route."""
        first, fresh = np.asarray(schedule.first), np.array(schedule.fresh)[:-1]
        fresh[first] = False
        if schedule.has_pool or (fresh & traffic.crosses).any():
            return cls()
        own_ports = (np.hstack(routes)[first] != NO_PORT).sum(axis=1)
        hosts = np.union1d(traffic.src[first], traffic.dst[first])
        in_use = rounded_up(2 * len(hosts) + (own_ports - _EDGE_PORTS).clip(0).sum() + 1)
        skipping = cls(in_use=Slots(len(first), in_use) if _saves(in_use, ports) else None)
        if not (schedule.sequenced and _saves(_LEAST_SLOTS, len(first))):
            return skipping
        weights = np.stack([np.ones_like(own_ports), own_ports])
        busy, busy_ports = _busy_at_starts(traffic, schedule, alone_us, weights)
        connections = _cheapest(_MARGIN * busy, len(first))
        usual = Slots(
            connections, min(rounded_up(busy_ports[_MARGIN * busy <= connections].max()), ports)
        )
        return skipping.replace(usual=usual) if _saves(connections, len(first)) else skipping


def _busy_at_starts(
    traffic: Traffic, schedule: Schedule, alone_us: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """As each message starts: each row of `weights`, summed over the connections that are busy."""
    message, begin = np.asarray(schedule.sequence)[:-1], np.asarray(schedule.begin)
    by_place = begin.argsort()
    connection = np.repeat(by_place, (np.asarray(schedule.end) - begin)[by_place])
    start_us = traffic.earliest_start_us(alone_us)[message]
    finish_us = pd.Series(start_us + alone_us[message]).groupby(connection).cummax()
    start_us = np.fmax(start_us, finish_us.groupby(connection).shift())
    times_us = np.concatenate([finish_us, start_us])
    events = np.argsort(times_us)
    sums = np.hstack([-weights[:, connection], weights[:, connection]])[:, events].cumsum(axis=1)
    return sums[:, np.searchsorted(times_us[events], start_us, side="right") - 1]


def _cheapest(needed: np.ndarray, every: int) -> int:
    """The count of slots that makes steps cheapest. A step that needs more costs `every`."""
    counts = {rounded_up(each) for each in np.unique(needed)}
    return min(counts, key=lambda count: np.where(needed <= count, count, every).mean())


def _saves(slots: int, every: int) -> bool:
    return slots <= min(0.6 * every, every - _LEAST_SAVED)


def rounded_up(count: float, least: int = _LEAST_SLOTS, sizes: int = 4) -> int:
    """To one of so many `sizes` in each doubling, so that similar scenarios share a program."""
    count = max(count, least)
    unit = 2 ** math.floor(math.log2(count)) // sizes
    return unit * math.ceil(count / unit)
