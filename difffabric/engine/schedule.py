"""A message graph as arrays, with its messages laid on connections. NumPy, on the host."""

from typing import Any

import jax
import numpy as np

from difffabric.engine import chains
from difffabric.engine.types import NEVER_US, Bounds, Schedule
from difffabric.errors import InputError
from difffabric.traffic.graph import NONE, Traffic

_NEAR_US = 2.0**14  # a float32 wait of up to this is exact to a nanosecond
_FIRST_ROWS = 1024  # more are slow, so they are for a run that has shown that it needs them
_MOST_IN_FLIGHT = 2**22  # rows times connections


def schedule_of(
    traffic: Traffic, queue_pair: np.ndarray, times: chains.Durations, step_us: float, pooled: bool
) -> Schedule:
    """`queue_pair` numbers the lasting queue pairs, and is NONE for a message with its own.

    Unless `pooled`, each lone message has a connection to itself.
    """
    count, gates = len(traffic), traffic.gates.shape[0]
    by_layer, due_us = np.concatenate(traffic.generations), traffic.start_us + traffic.gap_us
    start_us = traffic.earliest_start_us(times.alone_us)
    order = by_layer[np.argsort(start_us[by_layer], kind="stable")]
    chain = chains.chain_of(traffic, order, queue_pair)

    lone = order[((np.bincount(chain)[chain] == 1) & (traffic.gate == NONE))[order]]
    pool = lone[chains.pool_size(traffic, lone, times, step_us) if pooled else count :]
    laid = order[~np.isin(order, pool)]
    laid = laid[np.argsort(chain[laid], kind="stable")]
    begin = np.flatnonzero(np.diff(chain[laid], prepend=NONE))
    end = np.append(begin[1:], [len(laid)])
    # Sums by port are quicker when neighbours in the arrays use different ports.
    shuffled = np.random.default_rng(0).permutation(len(begin))
    connection = np.zeros(count, int)
    connection[laid] = np.repeat(shuffled.argsort(), end - begin)
    begin, end = begin[shuffled], end[shuffled]
    follows = queue_pair == NONE  # another message on its connection, with a new queue pair
    follows[laid[begin]] = False
    on_wire = np.bincount(chain, traffic.crosses)[chain] > 0
    fresh = follows.copy()
    fresh[laid[begin]] = fresh[pool] = True

    feeds, turn = traffic.gates.T.tocsr()[order], order.argsort()
    feed_count = np.diff(feeds.indptr)
    most_rows = int(np.bincount(queue_pair + 1)[1:].max(initial=1))
    rows = min(chains.rows_needed(traffic, order, queue_pair, times, step_us), _FIRST_ROWS)
    bounds = Bounds(*(_ended(each, 0) for each in (traffic.window_bytes, traffic.fixed_gbps)))
    held_us = traffic.start_us.astype(jax.dtypes.canonicalize_dtype(float))
    return Schedule(
        bytes=_ended(traffic.bytes, 0),
        start_us=_ended(held_us, 0),
        start_residual_us=_ended(traffic.start_us - held_us, 0),
        gap_us=_ended(traffic.gap_us, 0),
        slack_us=_ended(_slack_us(traffic), NEVER_US),
        gate=_ended(np.where(traffic.gate == NONE, gates, traffic.gate), gates),
        first_feed=_ended(feeds.indptr[turn], 0),
        feed_count=_ended(feed_count[turn], 0),
        fresh=_ended(fresh, False),
        turn=_ended(turn, count),
        connection=_ended(connection, 0),
        sequence=_ended(np.concatenate([laid, pool]), count),
        bounds=bounds if np.any(bounds) else None,
        traffic_class=None,
        feed_message=_ended(np.repeat(order, feed_count), count),
        feed_gate=_ended(feeds.indices, gates),
        gate_size=_ended(np.diff(traffic.gates.indptr), 0),
        begin=_array(begin),
        end=_array(end),
        first=laid[begin],
        count=_array(count),
        most_rows=_array(most_rows),
        rows=min(rows, most_rows),
        most_feeds=int(feed_count.max()),
        has_pool=len(pool) > 0,
        reopens=bool(len(pool) or (follows & on_wire).any()),
        sequenced=bool(traffic.has_dependencies or len(begin) < count or np.ptp(due_us) > _NEAR_US),
    )


def with_more_room(schedule: Schedule, scale: int) -> Schedule:
    """For so many times the messages in flight: on each queue pair, and on those of the pool."""
    waiting = int(schedule.count - schedule.end.max())
    more = min((scale - 1) * schedule.connections, waiting) * schedule.has_pool
    most_rows = max(_MOST_IN_FLIGHT // schedule.connections, _FIRST_ROWS)
    rows = max(min(scale * schedule.rows, int(schedule.most_rows), most_rows), schedule.rows)
    if not more and rows == schedule.rows < schedule.most_rows:
        raise InputError(
            f"a queue pair has more messages in flight than the limit, which is {rows:,} beside "
            f"{schedule.connections:,} connections: join small messages that follow each other"
        )
    idle = {"begin": schedule.end.max(), "end": schedule.end.max(), "first": schedule.messages}
    return schedule.replace(
        **{k: np.append(getattr(schedule, k), np.full(more, v, np.int32)) for k, v in idle.items()},
        rows=rows,
    )


def after_idle(schedule: Schedule, connections: int) -> Schedule:
    """With so many connections that it leaves alone before its own. It may be played again."""
    idle = {"begin": 0, "end": 0, "first": schedule.messages}
    return schedule.replace(
        **{k: np.append(np.full(connections, v), getattr(schedule, k)) for k, v in idle.items()},
        sequenced=True,
        reopens=True,
    )


def _ended(values: np.ndarray, stand_in: float) -> Any:
    return np.append(values, np.array(stand_in, values.dtype))


def _array(value: Any) -> Any:
    return np.asarray(value)


def _slack_us(traffic: Traffic) -> np.ndarray:
    by_gate = np.full(traffic.gates.shape[0] + 1, NEVER_US)
    np.minimum.at(by_gate, traffic.gate, traffic.gap_us)
    gate, message = traffic.gates.nonzero()
    slack_us = np.full(len(traffic), NEVER_US)
    np.minimum.at(slack_us, message, by_gate[gate])
    return slack_us
