"""Playing a message graph on the step: when a message finishes, which may be posted?"""

from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from difffabric.engine.clock import BLOCK_US, Time
from difffabric.engine.compiling import only_if
from difffabric.engine.graph.schedule import NEVER_US, Schedule
from difffabric.engine.indexing import Table, take, where_in
from difffabric.engine.network import Network, Paths, PerConnection, Scalar
from difffabric.engine.orders import Posts, open_queue_pairs, post
from difffabric.engine.stages.messages import Finished, PerRow, Stage, undelivered_bytes
from difffabric.engine.state import State
from difffabric.pytree import Pytree

NOT_YET = -1  # as a time's block
_DROP: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


class _Candidate(NamedTuple):
    """What it takes to post a message."""

    message: Array
    gate: Array
    fresh: Array
    earliest: Time
    gap_us: Array
    bytes: Array
    slack_us: Array


class Graph(Pytree):
    """What a run reads of its messages."""

    schedule: Schedule
    paths: Paths
    earliest: Time
    candidates: Table  # by place in the sequence, as are the routes
    routes: Table
    turn: Int[Array, " message"]  # its place in the schedule's order
    port_slot: Int[Array, " port"] | None = None  # each port's place in the working set

    @classmethod
    def of(cls, schedule: Schedule, paths: Paths) -> Self:
        earliest = Time.of(schedule.start_us) + schedule.start_residual_us
        candidates = _Candidate(
            message=jnp.arange(len(schedule.gate)),
            gate=schedule.gate,
            fresh=schedule.fresh.astype(int),
            earliest=earliest,
            gap_us=schedule.gap_us,
            bytes=schedule.bytes,
            slack_us=schedule.slack_us,
        )
        routes = (paths, schedule.window_bytes, schedule.fixed_gbps)
        tables = (Table.of(candidates), Table.of(routes))
        in_sequence = jax.tree.map(lambda rows: rows[schedule.sequence], tables)
        turn = jnp.full(len(schedule.gate), schedule.messages)
        turn = turn.at[schedule.order].set(jnp.arange(len(schedule.order)))
        return cls(schedule, paths, earliest, in_sequence[0], in_sequence[1], turn)

    @property
    def first_start(self) -> Time:
        schedule = self.schedule
        start = self.earliest.later(Time.of(schedule.gap_us))
        free = (schedule.gate_size[schedule.gate] == 0) & (
            jnp.arange(len(schedule.gate)) < schedule.count
        )
        nearly = start[jnp.where(free, start.total_us, jnp.inf).argmin()]
        return jax.lax.stop_gradient(start[jnp.where(free, start - nearly, jnp.inf).argmin()])


class Progress(Pytree):
    """How far a run has come through its graph."""

    cursor: Int[Array, " connection"]  # the place of its next message in the sequence
    end: Int[Array, " connection"]
    dry_us: PerConnection  # since it last had bytes waiting
    stalled_us: PerConnection  # in all, for want of a row
    message: Int[Array, "row connection"]
    slack_us: PerRow
    lead_us: PerRow  # a message that crosses no link is reported this long before it ends
    missing: Int[Array, " gate"]  # of the messages that it waits for
    opened: Time  # of each gate: the last finish so far
    pool_cursor: Int[Array, ""]
    crowded: Bool[Array, ""]  # a message of the pool found no connection in time
    due: Time  # when a message that waits only for the clock may next be sent
    unfinished: Int[Array, ""]
    start: Time  # of each message
    finish: Time

    @classmethod
    def before(cls, schedule: Schedule) -> Self:
        zero, rows = jnp.zeros(len(schedule.begin)), (schedule.rows, len(schedule.begin))
        not_yet = Time(jnp.full(len(schedule.bytes), NOT_YET, int), jnp.zeros(len(schedule.bytes)))
        return cls(
            cursor=schedule.begin,
            end=schedule.end,
            dry_us=zero,
            stalled_us=zero,
            message=jnp.full(rows, schedule.messages, int),
            slack_us=jnp.full(rows, NEVER_US, float),
            lead_us=jnp.zeros(rows),
            missing=schedule.gate_size,
            opened=Time.of(jnp.zeros(len(schedule.gate_size))),
            pool_cursor=schedule.end.max(),
            crowded=jnp.zeros((), bool),
            due=Time.of(0.0),
            unfinished=schedule.count,
            start=not_yet,
            finish=not_yet,
        )


def most_ticks(network: Network, state: State, progress: Progress, now: Time) -> Scalar:
    """How long the next step may be. It ends in time to post whatever is due, and is cut short if
    a message may finish within it, and another must start, before the tick is over.
    """
    messages, rate = state.messages, state.delivered
    arrival_us = jnp.where(messages.clock_us > 0, messages.clock_us, NEVER_US)
    at_pace_us = undelivered_bytes(state) / jnp.maximum(rate, 1e-3)
    arrival_us = jnp.where(rate > 0, jnp.maximum(at_pace_us, messages.clock_us), arrival_us)
    finish_us = jnp.select(
        [messages.stage == Stage.SENDING, messages.stage == Stage.ON_WIRES],
        [arrival_us + messages.wires_us, messages.clock_us],
        NEVER_US,
    )
    to_start = (finish_us + progress.slack_us).min() / network.step_us
    to_due = jnp.maximum(jnp.ceil((progress.due - now) / network.step_us) - 1, 1)
    return jnp.where(to_start < 1, jnp.maximum(to_start, 1e-3), to_due)


def dispatch(
    network: Network, graph: Graph, state: State, progress: Progress, finished: Finished, now: Time
) -> tuple[State, Progress]:
    """After a step: note what finished, and post what may start."""
    dry = state.senders.waiting_bytes + state.senders.rate <= 0
    progress = progress.replace(dry_us=dry * (progress.dry_us + network.step_us))
    served = partial(serve, network, graph, state, progress, finished, now)
    if state.differentiable:  # a gradient would keep both branches' values
        return served()
    needed = finished.slots.any() | (progress.due - now <= network.step_us)
    return only_if(needed, served, (state, progress))


def serve(
    network: Network, graph: Graph, state: State, progress: Progress, finished: Finished, now: Time
) -> tuple[State, Progress]:
    """`dispatch`, whether or not anything has finished or is due."""
    finished = Finished(*(each.reshape(progress.message.shape) for each in finished))
    progress = _note_finishes(graph.schedule, progress, finished, now)
    return post_ready(network, graph, state, progress, now)


def post_ready(
    network: Network, graph: Graph, state: State, progress: Progress, now: Time
) -> tuple[State, Progress]:
    """Post each connection's next messages, as far as they are due and it has rows for them."""
    schedule, rows, idle = graph.schedule, state.messages, ~state.busy
    progress, drawn = _draw_from_pool(schedule, progress, idle)
    turn = jnp.arange(schedule.rows)[:, None]
    in_chain = progress.cursor + turn < progress.end
    place = jnp.where(in_chain, progress.cursor + turn, schedule.messages)
    message, gate, fresh, earliest, gap_us, size, slack_us = graph.candidates.take(place)
    (paths, window_bytes, fixed_gbps), fresh = graph.routes.take(place[0]), fresh > 0
    paths = paths.at(network, now) if graph.port_slot is None else paths.renumbered(graph.port_slot)
    has_row = (rows.in_turn(rows.stage) == Stage.NONE) & (~fresh | (idle & (turn == 0)))
    ready = in_chain & has_row & (take(progress.missing, gate) == 0)

    start = (_at(progress.opened, gate) + gap_us).later(earliest)
    start = jax.lax.stop_gradient(start) if state.gradient == "stable" else start
    local = ~paths.on_wire(network)
    wait_us = start - now + ~local * network.startup_us
    soon = local | (wait_us <= network.step_us) | (not schedule.sequenced)
    posted = jax.lax.associative_scan(jnp.logical_and, ready & soon)
    next_in_turn = turn == posted.sum(axis=0)
    due_us = jax.lax.stop_gradient(jnp.where(next_in_turn & ready, wait_us, NEVER_US).min())

    filled, lead_us = rows.by_row(posted), local * wait_us
    late_us = jax.lax.stop_gradient(-wait_us[0] * posted[0] * ~local)
    stalled_us = (late_us > network.step_us) * ~fresh[0] * jnp.minimum(late_us, progress.dry_us)
    progress = progress.replace(
        cursor=progress.cursor + posted.sum(axis=0),
        stalled_us=progress.stalled_us + stalled_us,
        message=jnp.where(filled, rows.by_row(message), progress.message),
        slack_us=jnp.where(filled, rows.by_row(slack_us + lead_us), progress.slack_us),
        lead_us=jnp.where(filled, lead_us[0], progress.lead_us),
        crowded=progress.crowded | (drawn & (late_us > 1e-3)).any(),
        due=now + due_us * (1 - 2**-20),  # early by more than a long wait is rounded
        start=_noted(progress.start, message, posted, start),
    )
    posts = Posts(
        posted=posted,
        bytes=size,
        wait_us=~local * jnp.where(wait_us < 0, 0, wait_us),
        window_bytes=window_bytes,
        fixed_gbps=fixed_gbps,
    )
    return post(network, open_queue_pairs(state, posted[0] & fresh[0], paths), posts), progress


def note_lone_finishes(progress: Progress, finished: Finished, now: Time) -> Progress:
    """`dispatch` for a schedule that is not sequenced. Its times stay in the connections' order."""
    ends = jnp.append(finished.slots, False)
    finish = now + jnp.append(finished.after_us + progress.lead_us[0], 0)
    return progress.replace(
        finish=jax.tree.map(lambda a, b: jnp.where(ends, a, b), finish, progress.finish),
        unfinished=progress.unfinished - ends.sum(),
    )


def by_message(schedule: Schedule, progress: Progress) -> Progress:
    """At the end of a run: with the finishes in the messages' order."""
    if schedule.sequenced:
        return progress
    connection = (
        jnp.arange(schedule.messages + 1).at[schedule.first].set(jnp.arange(schedule.messages))
    )
    return progress.replace(finish=progress.finish[connection])


def _note_finishes(
    schedule: Schedule, progress: Progress, finished: Finished, now: Time
) -> Progress:
    ends = finished.slots & (progress.message != schedule.messages)
    after_us = jnp.where(ends, finished.after_us + progress.lead_us, 0)
    gates = take(schedule.feeds, progress.message)
    # A gate's time is counted from the present block, so that one maximum finds the latest.
    before = _at(progress.opened, gates)
    fed = where_in(ends & (gates != len(schedule.gate_size) - 1), gates)
    before_us = (before.block - now.block) * BLOCK_US + before.us
    opened_us = progress.opened.us.at[fed].set(before_us, **_DROP)
    return progress.replace(
        finish=_noted(progress.finish, progress.message, ends, now + after_us),
        unfinished=progress.unfinished - ends.sum(),
        missing=progress.missing.at[fed].add(-1, **_DROP),
        opened=Time(
            progress.opened.block.at[fed].set(now.block, **_DROP),
            opened_us.at[fed].max(jnp.broadcast_to(now.us + after_us, fed.shape), **_DROP),
        ),
    )


def _draw_from_pool(
    schedule: Schedule, progress: Progress, idle: Bool[Array, " connection"]
) -> tuple[Progress, Bool[Array, " connection"]]:
    """Each connection that is through with its chain takes the pool's next message."""
    if not schedule.has_pool:
        return progress, jnp.zeros_like(idle)
    free = idle & (progress.cursor == progress.end) & (schedule.end > 0)
    place = progress.pool_cursor + jnp.cumsum(free) - 1
    drawn = free & (place < schedule.count)
    return progress.replace(
        cursor=jnp.where(drawn, place, progress.cursor),
        end=jnp.where(drawn, place + 1, progress.end),
        pool_cursor=progress.pool_cursor + drawn.sum(),
    ), drawn


def _at(times: Time, index: Array) -> Time:
    return Time(take(times.block, index), take(times.us, index))


def _noted(times: Time, message: Array, chosen: Array, time: Time) -> Time:
    """Each message is noted once, so adding is setting, and has a cheaper gradient."""
    message = where_in(chosen, message)
    return Time(
        times.block.at[message].set(time.block, **_DROP), times.us.at[message].add(time.us, **_DROP)
    )
