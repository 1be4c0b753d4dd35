"""A message graph as arrays, with its messages laid on as few slots as can carry them.

Messages form chains, each of which holds one slot in turn. A queue pair's messages are a chain.
A message that opens its own queue pair follows one that must have finished before it starts.
Lone messages that wait only for the clock share a pool of slots.
"""

from dataclasses import dataclass, field
from typing import Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from difffabric.engine.network import to_device
from difffabric.traffic.graph import NONE, Traffic

_LEAST_POOL = 64
_POOL_SLOWDOWN = 6  # the pool has room for messages that take this many times their turn


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Schedule:
    """The last message and the last gate are stand-ins for none."""

    bytes: Float[Array, " message"]
    start_us: Float[Array, " message"]
    gap_us: Float[Array, " message"]
    gate: Int[Array, " message"]
    feeds: Int[Array, "feed message"]  # the gates that wait for it
    successor: Int[Array, " message"]  # on its slot
    fresh: Bool[Array, " message"]  # it opens a queue pair
    order: Int[Array, " real_message"]  # each after all that it waits for
    gate_size: Int[Array, " gate"]
    first: Int[Array, " slot"]
    pool: Int[Array, " lone"]  # the messages still without a slot, by start
    sequenced: bool = field(metadata={"static": True})  # false if all are placed at time 0

    @classmethod
    def of(
        cls, traffic: Traffic, queue_pair: np.ndarray, alone_us: np.ndarray, pool_scale: int = 1
    ) -> Self:
        """`queue_pair` numbers the lasting queue pairs, and is NONE for a message with its own."""
        count, gates = len(traffic), traffic.gates.shape[0]
        by_layer = np.concatenate(traffic.generations)
        order = by_layer[np.argsort(traffic.earliest_start_us(alone_us)[by_layer], kind="stable")]
        successor = np.full(count + 1, count)
        lasting = order[queue_pair[order] != NONE]
        lasting = lasting[np.argsort(queue_pair[lasting], kind="stable")]
        same = queue_pair[lasting[:-1]] == queue_pair[lasting[1:]]
        successor[lasting[:-1][same]] = lasting[1:][same]
        _follow_ancestors(traffic, order, queue_pair == NONE, successor)

        is_head = np.ones(count + 1, bool)
        is_head[successor] = False
        heads = order[is_head[order]]
        lone = (successor[heads] == count) & (traffic.gate[heads] == NONE)
        pool = heads[lone]
        placed = min(len(pool), pool_scale * _pool_size(traffic, pool, alone_us))
        first = np.sort(np.concatenate([heads[~lone], pool[:placed]]))

        def messages(values: np.ndarray, none: float) -> Array:
            return to_device(np.append(values, np.array(none, values.dtype)))

        return cls(
            bytes=messages(traffic.bytes, 0),
            start_us=messages(traffic.start_us, 0),
            gap_us=messages(traffic.gap_us, 0),
            gate=messages(np.where(traffic.gate == NONE, gates, traffic.gate), gates),
            feeds=to_device(_feeds(traffic)),
            successor=to_device(successor),
            fresh=messages(is_head[:-1] | (queue_pair == NONE), False),
            order=to_device(order),
            gate_size=to_device(np.append(np.diff(traffic.gates.indptr), 0)),
            first=to_device(first),
            pool=to_device(np.append(pool[placed:], count)),
            sequenced=traffic.has_dependencies or len(first) < count,
        )

    @property
    def messages(self) -> int:
        return self.bytes.shape[-1] - 1


def _feeds(traffic: Traffic) -> np.ndarray:
    by_message = traffic.gates.T.tocsr()
    counts = np.diff(by_message.indptr)
    feeds = np.full((counts.max(), len(traffic) + 1), traffic.gates.shape[0])
    message = np.repeat(np.arange(len(traffic)), counts)
    feeds[np.arange(len(message)) - by_message.indptr[message], message] = by_message.indices
    return feeds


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


def _pool_size(traffic: Traffic, lone: np.ndarray, alone_us: np.ndarray) -> int:
    """How many lone messages may be in flight at once, with a wide margin."""
    if len(lone) <= _LEAST_POOL:
        return len(lone)
    start_us, took_us = traffic.start_us[lone], alone_us[lone]
    turn_us = took_us.copy()
    for host in (traffic.src[lone], traffic.dst[lone]):  # were each host to serve them in turn
        by_host = np.argsort(host, kind="stable")
        for mine in np.split(by_host, np.flatnonzero(np.diff(host[by_host])) + 1):
            work_us = np.cumsum(took_us[mine])
            done_us = work_us + np.maximum.accumulate(start_us[mine] - work_us + took_us[mine])
            turn_us[mine] = np.maximum(turn_us[mine], done_us - start_us[mine])
    ended = np.searchsorted(np.sort(start_us + _POOL_SLOWDOWN * turn_us), start_us)
    return _LEAST_POOL + int((np.arange(len(lone)) - ended).max())
