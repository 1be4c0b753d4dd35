"""Laying a graph's messages on as few connections as can carry them. NumPy, on the host.

Messages form chains, each of which holds one connection. A lasting queue pair's messages are a
chain. A message that opens its own queue pair follows one that must have finished before it
starts. Lone messages that wait only for the clock share a pool of connections.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from difffabric.traffic.graph import NONE, Traffic

_LEAST_POOL = 64
_POOL_SLOWDOWN = 6  # the pool has room for messages that take this many times their turn


class Durations(NamedTuple):
    """Each message's time alone on the fabric, in two parts."""

    sending_us: np.ndarray  # at its slowest port
    latency_us: np.ndarray  # its start-up and its round trip

    @property
    def alone_us(self) -> np.ndarray:
        return self.sending_us + self.latency_us


def chain_of(traffic: Traffic, order: np.ndarray, queue_pair: np.ndarray) -> np.ndarray:
    """Each message's chain. `queue_pair` is NONE for a message that opens its own."""
    count = len(traffic)
    successor = np.arange(count)
    lasting = by_queue_pair(order, queue_pair)
    same = queue_pair[lasting[:-1]] == queue_pair[lasting[1:]]
    successor[lasting[:-1][same]] = lasting[1:][same]
    _follow_ancestors(traffic, order, queue_pair == NONE, successor)
    links = csr_array((np.ones(count, bool), (np.arange(count), successor)), (count, count))
    return connected_components(links, directed=False)[1]


def by_queue_pair(order: np.ndarray, queue_pair: np.ndarray) -> np.ndarray:
    """The messages of lasting queue pairs, each pair's together and in order."""
    lasting = order[queue_pair[order] != NONE]
    return lasting[np.argsort(queue_pair[lasting], kind="stable")]


def rows_needed(
    traffic: Traffic, order: np.ndarray, queue_pair: np.ndarray, times: Durations, step_us: float
) -> int:
    """How many unfinished messages a queue pair must hold so that it never idles for want of one.

    That is no more than are ready at once, in a trial with random durations, and no more than fill
    a round trip and two steps. A run that finds it too few says so, and is given more.
    """
    lasting = by_queue_pair(order, queue_pair)
    pair = queue_pair[lasting]
    if not (pair[1:] == pair[:-1]).any():
        return 1
    took_us = 2 * times.alone_us * np.random.default_rng(0).lognormal(0, 0.5, len(traffic))
    start_us = traffic.earliest_start_us(took_us)[lasting]
    finish_us = start_us + took_us[lasting]
    apart_us = pair * (finish_us.max() + 1)
    posted_us = pd.Series(start_us).groupby(pair).cummax().to_numpy() + apart_us
    ready = np.searchsorted(posted_us, finish_us + apart_us - 1e-3)
    sent_us = np.cumsum(times.sending_us[lasting])
    in_flight = 1 + np.searchsorted(sent_us, sent_us + times.latency_us[lasting] + 2 * step_us)
    return max(int((np.minimum(ready, in_flight) - np.arange(len(pair))).max()), 1)


def pool_size(traffic: Traffic, lone: np.ndarray, times: Durations, step_us: float) -> int:
    """How many lone messages may be in flight at once, with a wide margin."""
    if len(lone) <= _LEAST_POOL:
        return len(lone)
    start_us, sending_us = (traffic.start_us + traffic.gap_us)[lone], times.sending_us[lone]
    turn_us = sending_us.copy()
    for host in (traffic.src[lone], traffic.dst[lone]):  # were each host to serve them in turn
        by_host = np.argsort(host, kind="stable")
        for mine in np.split(by_host, np.flatnonzero(np.diff(host[by_host])) + 1):
            work_us = np.cumsum(sending_us[mine])
            done_us = work_us + np.maximum.accumulate(start_us[mine] - work_us + sending_us[mine])
            turn_us[mine] = np.maximum(turn_us[mine], done_us - start_us[mine])
    held_us = _POOL_SLOWDOWN * turn_us + times.latency_us[lone] + 2 * step_us
    ended = np.searchsorted(np.sort(start_us + held_us), start_us)
    return _LEAST_POOL + int((np.arange(len(lone)) - ended).max())


def _follow_ancestors(
    traffic: Traffic, order: np.ndarray, own: np.ndarray, successor: np.ndarray
) -> None:
    """Put each message with its own queue pair behind an ancestor that nothing follows yet."""
    members, bounds = traffic.gates.indices.tolist(), traffic.gates.indptr.tolist()
    gate_of, free = traffic.gate.tolist(), own.tolist()
    direct, deep = bounds[:-1], bounds[:-1]  # how far each gate, and its ancestry, is used up

    def ancestor(gate: int) -> int | None:
        trail = [gate]
        while trail:
            gate = trail[-1]
            while direct[gate] < bounds[gate + 1]:
                if free[members[direct[gate]]]:
                    return members[direct[gate]]
                direct[gate] += 1
            if deep[gate] == bounds[gate + 1]:
                trail.pop()
            elif (above := gate_of[members[deep[gate]]]) == NONE or deep[above] == bounds[
                above + 1
            ]:
                deep[gate] += 1
            else:
                trail.append(above)
        return None

    for message in order[own[order] & (traffic.gate[order] != NONE)].tolist():
        if (earlier := ancestor(gate_of[message])) is not None:
            successor[earlier], free[earlier] = message, False
