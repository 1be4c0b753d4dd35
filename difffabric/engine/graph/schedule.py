"""A message graph as arrays, with its messages laid on connections."""

from typing import ClassVar, Self

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from difffabric.engine.graph import chains
from difffabric.engine.network import to_device
from difffabric.pytree import Pytree, static
from difffabric.traffic.graph import NONE, Traffic

PerMessage = Float[Array, " message"]
NEVER_US = 4e9  # later than any run may last
_NEAR_US = 2.0**14  # a float32 wait of up to this is exact to a nanosecond


class Schedule(Pytree):
    """The last message and the last gate are stand-ins for none."""

    bytes: PerMessage
    start_us: PerMessage
    start_residual_us: PerMessage  # what `start_us` lost to rounding
    gap_us: PerMessage
    window_bytes: PerMessage
    fixed_gbps: PerMessage
    slack_us: PerMessage  # from its finish to the earliest start of anything that waits for it
    gate: Int[Array, " message"]
    feeds: Int[Array, "feed message"]  # the gates that wait for it
    fresh: Bool[Array, " message"]  # it opens a queue pair
    order: Int[Array, " real_message"]  # each after all that it waits for
    gate_size: Int[Array, " gate"]
    sequence: Int[Array, " message"]  # each connection's chain in turn, then the pool by start
    begin: Int[Array, " connection"]  # where its chain lies in the sequence
    end: Int[Array, " connection"]
    first: Int[Array, " connection"]  # its first message
    count: Int[Array, ""]  # of messages; fewer than the arrays hold if they are padded
    pool_scale: Int[Array, ""]
    may_deepen: Bool[Array, ""]  # some queue pair has more messages than rows
    rows: int = static()  # the unfinished messages that a connection can hold
    has_pool: bool = static()
    sequenced: bool = static()  # false if each connection carries one message, posted at the outset

    BY_MESSAGE: ClassVar = (
        *("bytes", "start_us", "start_residual_us", "gap_us", "window_bytes", "fixed_gbps"),
        *("slack_us", "gate", "feeds", "fresh", "sequence"),
    )

    @classmethod
    def of(
        cls,
        traffic: Traffic,
        queue_pair: np.ndarray,
        times: chains.Durations,
        step_us: float,
        pool_scale: int = 1,
        pooled: bool = True,
    ) -> Self:
        """`queue_pair` numbers the lasting queue pairs, and is NONE for a message with its own."""
        count, gates = len(traffic), traffic.gates.shape[0]
        by_layer, due_us = np.concatenate(traffic.generations), traffic.start_us + traffic.gap_us
        start_us = traffic.earliest_start_us(times.alone_us)
        order = by_layer[np.argsort(start_us[by_layer], kind="stable")]
        chain = chains.chain_of(traffic, order, queue_pair)

        lone = order[((np.bincount(chain)[chain] == 1) & (traffic.gate == NONE))[order]]
        placed = pool_scale * chains.pool_size(traffic, lone, times, step_us) if pooled else count
        pool = lone[placed:]
        laid = order[~np.isin(order, pool)]
        laid = laid[np.argsort(chain[laid], kind="stable")]
        begin = np.flatnonzero(np.diff(chain[laid], prepend=NONE))
        # Sums by port are quicker when neighbours in the arrays use different ports.
        shuffled = np.random.default_rng(0).permutation(len(begin))
        begin, end = begin[shuffled], np.append(begin[1:], len(laid))[shuffled]
        fresh = queue_pair == NONE
        fresh[laid[begin]] = fresh[pool] = True

        longest = min(int(np.bincount(queue_pair + 1)[1:].max(initial=1)), chains.MOST_ROWS)
        rows = chains.rows_needed(traffic, order, queue_pair, times, step_us)
        rows = min(pool_scale * rows, longest)

        def messages(values: np.ndarray, none: float) -> Array:
            return to_device(np.append(values, np.array(none, values.dtype)))

        held_us = messages(traffic.start_us, 0)
        return cls(
            bytes=messages(traffic.bytes, 0),
            start_us=held_us,
            start_residual_us=messages(traffic.start_us - np.asarray(held_us)[:-1], 0),
            gap_us=messages(traffic.gap_us, 0),
            window_bytes=messages(traffic.window_bytes, 0),
            fixed_gbps=messages(traffic.fixed_gbps, 0),
            slack_us=messages(_slack_us(traffic), NEVER_US),
            gate=messages(np.where(traffic.gate == NONE, gates, traffic.gate), gates),
            feeds=to_device(_feeds(traffic)),
            fresh=messages(fresh, False),
            order=to_device(order),
            gate_size=to_device(np.append(np.diff(traffic.gates.indptr), 0)),
            sequence=messages(np.concatenate([laid, pool]), count),
            begin=to_device(begin),
            end=to_device(end),
            first=to_device(laid[begin]),
            count=to_device(count),
            pool_scale=to_device(pool_scale),
            may_deepen=to_device(rows < longest),
            rows=rows,
            has_pool=len(pool) > 0,
            sequenced=bool(
                traffic.has_dependencies or len(begin) < count or np.ptp(due_us) > _NEAR_US
            ),
        )

    @property
    def messages(self) -> int:
        """Also the index of the stand-in."""
        return self.bytes.shape[-1] - 1

    def after_idle(self, connections: int) -> Self:
        """The same, with so many connections that it leaves alone before its own."""
        padding = {"begin": 0, "end": 0, "first": self.messages}
        return self.replace(
            **{
                name: to_device(np.append(np.full(connections, value), getattr(self, name)))
                for name, value in padding.items()
            },
            sequenced=True,
        )


def _slack_us(traffic: Traffic) -> np.ndarray:
    by_gate = np.full(traffic.gates.shape[0] + 1, NEVER_US)
    np.minimum.at(by_gate, traffic.gate, traffic.gap_us)
    gate, message = traffic.gates.nonzero()
    slack_us = np.full(len(traffic), NEVER_US)
    np.minimum.at(slack_us, message, by_gate[gate])
    return slack_us


def _feeds(traffic: Traffic) -> np.ndarray:
    by_message = traffic.gates.T.tocsr()
    counts = np.diff(by_message.indptr)
    feeds = np.full((counts.max(), len(traffic) + 1), traffic.gates.shape[0])
    message = np.repeat(np.arange(len(traffic)), counts)
    feeds[np.arange(len(message)) - by_message.indptr[message], message] = by_message.indices
    return feeds
