"""Playing a message graph on the step: when a message finishes, which may be posted?"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Int

from difffabric.engine.clock import BLOCK_US, Time
from difffabric.engine.indexing import Table, Tree, computed_once, only_if, take, where, where_in
from difffabric.engine.orders import Posts, by_row, in_turn, open_queue_pairs, post
from difffabric.engine.paths import paths_at, paths_of
from difffabric.engine.types import (
    NEVER_US,
    NOT_YET,
    Bounds,
    Chains,
    Connections,
    Finished,
    Model,
    Network,
    Paths,
    Progress,
    Run,
    Scalar,
    Schedule,
    Stage,
    State,
)
from difffabric.pytree import Pytree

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
    bounds: Bounds | None


class Graph(Pytree):
    """What a run reads of its messages."""

    schedule: Schedule
    paths: Paths  # by message if connections reopen, and otherwise by connection
    candidates: Table | None  # by place in the sequence, as are the routes
    routes: Table | None

    @classmethod
    def of(cls, model: Model) -> Self:
        schedule, routes = model.schedule, (model.routes, model.forwarding)
        classes = schedule.traffic_class
        if not schedule.reopens:
            routes = jax.tree.map(lambda each: take(each.mT, schedule.first).mT, routes)
            classes = None if classes is None else take(classes, schedule.first)
        return cls.on(schedule, paths_of(model.network, *routes, classes))

    @classmethod
    def on(cls, schedule: Schedule, paths: Paths) -> Self:
        if not schedule.sequenced:
            return cls(schedule, paths, None, None)
        candidates = _Candidate(
            message=jnp.arange(len(schedule.gate)),
            gate=schedule.gate,
            fresh=schedule.fresh.astype(int),
            earliest=Time.of(schedule.start_us) + schedule.start_residual_us,
            gap_us=schedule.gap_us,
            bytes=schedule.bytes,
            slack_us=schedule.slack_us,
            bounds=schedule.bounds,
        )
        tables = Table.of(candidates), Table.of(paths) if schedule.reopens else None
        return cls(schedule, paths, *jax.tree.map(lambda rows: rows[schedule.sequence], tables))

    @property
    def first_paths(self) -> Paths:
        """Of each connection's first message."""
        return self.paths.take(self.schedule.first) if self.schedule.reopens else self.paths


def due_us(schedule: Schedule) -> tuple[Array, Array]:
    """When each message starts if it waits for no other, and what that lost to rounding."""
    by_clock = schedule.start_us > schedule.gap_us
    at_us = jnp.where(by_clock, schedule.start_us, schedule.gap_us)
    return at_us, jnp.where(by_clock, schedule.start_residual_us, 0)


def first_start(schedule: Schedule) -> tuple[Scalar, Scalar]:
    """The earliest of `due_us`."""
    at_us, residual_us = stop_gradient(due_us(schedule))
    free = jnp.arange(len(at_us)) < schedule.count
    if schedule.most_feeds:
        free &= take(schedule.gate_size, schedule.gate) == 0
    first_us = at_us.min(where=free, initial=jnp.inf)
    return first_us, residual_us.min(where=free & (at_us == first_us), initial=jnp.inf)


def times(network: Network, graph: Graph, run: Run) -> tuple[Time, Time]:
    """Each message's start and finish so far."""
    if run.progress:
        return run.progress.start, run.progress.finish
    assert run.finish
    at_us, residual_us = due_us(graph.schedule)
    start, connection = Time.of(at_us) + residual_us, graph.schedule.connection
    on_wire = take(graph.paths.on_wire(network), connection)
    on_wire &= jnp.arange(len(connection)) < graph.schedule.count
    return start, where(on_wire, _at(run.finish, connection), start)


# A schedule that is not sequenced.


def post_all(network: Network, schedule: Schedule, state: State) -> tuple[State, Time]:
    """Each connection's one message. Also: their finishes, of which none is known."""
    (at_us, residual_us), (first_us, first_residual_us) = due_us(schedule), first_start(schedule)
    wait_us = (at_us - first_us) + (residual_us - first_residual_us)
    wait_us = stop_gradient(wait_us) if state.gradient == "stable" else wait_us
    size, wait_us, bounds = jax.tree.map(
        lambda each: take(each, schedule.first), (schedule.bytes, wait_us, schedule.bounds)
    )
    wait_us = state.paths.on_wire(network) * (wait_us + network.startup_us)
    posts = Posts(jnp.ones((1, len(size)), bool), size[None], wait_us[None], bounds)
    return post(network, state, posts), _not_yet(len(size))


def note_lone_finishes(finish: Time, finished: Finished, now: Time) -> Time:
    return where(finished.slots, Time(now.block, now.us + finished.after_us), finish)


# A schedule that is.


def begin(schedule: Schedule, state: State) -> Progress:
    zero, rows = jnp.zeros(schedule.connections), (schedule.rows, schedule.connections)
    chains = Chains(
        cursor=schedule.begin,
        end=schedule.end,
        dry_us=zero,
        stalled_us=zero,
        message=jnp.full(rows, schedule.messages, int),
        slack_us=jnp.full(rows, NEVER_US, float),
        lead_us=jnp.zeros(rows),
    )
    return Progress(
        chains=chains,
        finished=Finished.none(state),
        missing=schedule.gate_size,
        opened=Time.of(jnp.zeros(len(schedule.gate_size))),
        pool_cursor=schedule.end.max(),
        overflowed=jnp.zeros((), bool),
        due=Time.of(0.0),
        unfinished=schedule.count,
        start=_not_yet(len(schedule.bytes)),
        finish=_not_yet(len(schedule.bytes)),
        behind=None if state.senders.goes_on is None else jnp.zeros(len(schedule.bytes), bool),
    )


def most_ticks(network: Network, state: State, progress: Progress, now: Time) -> Scalar:
    """How long the next step may be. It ends in time to post whatever is due, and is cut short if
    a message may finish within it, and another must start, before the tick is over.
    """
    to_due = jnp.maximum(jnp.ceil((progress.due - now) / network.step_us) - 1, 1)
    if state.part_tick is None:
        return to_due
    messages, rate = state.messages, state.delivered
    arrival_us = jnp.where(messages.clock_us > 0, messages.clock_us, NEVER_US)
    at_pace_us = state.undelivered_bytes / jnp.maximum(rate, 1e-3)
    arrival_us = jnp.where(rate > 0, jnp.maximum(at_pace_us, messages.clock_us), arrival_us)
    finish_us = jnp.where(messages.stage == Stage.ON_WIRES, messages.clock_us, NEVER_US)
    finish_us = jnp.where(
        messages.stage == Stage.SENDING, arrival_us + messages.wires_us, finish_us
    )
    to_start = (finish_us + progress.chains.slack_us).min() / network.step_us
    return jnp.where(to_start < 1, jnp.maximum(to_start, 1e-3), to_due)


def dispatch(
    network: Network, graph: Graph, state: State, progress: Progress, now: Time
) -> tuple[State, Progress]:
    """After a step: note what finished, and post what may start."""
    chains, dry = progress.chains, state.senders.waiting_bytes + state.senders.rate <= 0
    chains = chains.replace(dry_us=dry * (chains.dry_us + network.step_us))
    progress = progress.replace(chains=chains)
    served = partial(serve, network, graph, state, progress, now)
    if state.differentiable:  # a gradient would keep both branches' values
        return served()
    needed = progress.finished.slots.any() | (progress.due - now <= network.step_us)
    return only_if(needed, served, (state, progress))


def serve(
    network: Network, graph: Graph, state: State, progress: Progress, now: Time
) -> tuple[State, Progress]:
    """`dispatch`, whether or not anything has finished or is due."""
    progress = _note_finishes(graph.schedule, progress, now, state.gradient == "exact")
    return post_ready(network, graph, state, progress, now)


def post_ready(
    network: Network, graph: Graph, state: State, progress: Progress, now: Time
) -> tuple[State, Progress]:
    """Post each connection's next messages, as far as they are due and it has rows for them."""
    assert graph.candidates
    schedule, idle = graph.schedule, ~state.busy
    progress, drawn = _draw_from_pool(schedule, progress, idle)
    chains, turn = progress.chains, jnp.arange(schedule.rows)[:, None]
    in_chain = chains.cursor + turn < chains.end
    place = jnp.where(in_chain, chains.cursor + turn, schedule.messages)
    message, gate, fresh, earliest, gap_us, size, slack_us, bounds = graph.candidates.take(place)
    paths = paths_at(network, graph.routes.take(place[0]), now) if graph.routes else state.paths
    fresh, local = fresh > 0, ~paths.on_wire(network)
    has_row = in_turn(state, state.messages.stage) == Stage.NONE
    ready, opened = in_chain & has_row & (~fresh | (idle & (turn == 0))), Time.of(0.0)
    if schedule.most_feeds:
        ready, opened = ready & (take(progress.missing, gate) == 0), _at(progress.opened, gate)

    start = (opened + gap_us).later(earliest)
    start = stop_gradient(start) if state.gradient == "stable" else start
    until_us, local = computed_once((start - now, local))
    wait_us = until_us + ~local * network.startup_us
    soon = local | (wait_us <= network.step_us)
    posted = computed_once(jax.lax.associative_scan(jnp.logical_and, ready & soon))
    next_in_turn = turn == posted.sum(axis=0)
    next_us = stop_gradient(jnp.where(next_in_turn & ready, wait_us, NEVER_US).min())

    filled, lead_us = by_row(state, posted), local * until_us
    late_us = stop_gradient(-wait_us[0] * posted[0] * ~local)
    stalled_us = (late_us > network.step_us) * ~fresh[0] * jnp.minimum(late_us, chains.dry_us)
    progress = progress.replace(
        chains=chains.replace(
            cursor=chains.cursor + posted.sum(axis=0),
            stalled_us=chains.stalled_us + stalled_us,
            message=jnp.where(filled, by_row(state, message), chains.message),
            slack_us=jnp.where(filled, by_row(state, slack_us + lead_us), chains.slack_us),
            lead_us=jnp.where(filled, lead_us[0], chains.lead_us),
        ),
        overflowed=progress.overflowed | (drawn & (late_us > 1e-3)).any(),
        due=now + next_us * (1 - 2**-20),  # early by more than a long wait is rounded
        start=_noted(progress.start, message, posted, start),
    )
    if progress.behind is not None:
        state, progress = _note_succession(schedule, state, progress, message, posted, gate)
    if graph.routes:
        state = open_queue_pairs(network, state, posted[0] & fresh[0], paths)
    wait_us, bounds = ~local * jnp.where(wait_us < 0, 0, wait_us), jax.tree.map(_first, bounds)
    return post(network, state, Posts(posted, size, wait_us, bounds)), progress


def _note_succession(
    schedule: Schedule, state: State, progress: Progress, message: Array, posted: Array, gate: Array
) -> tuple[State, Progress]:
    """What `gradient/starts.py` asks, given each connection's next messages and their gates."""
    assert progress.behind is not None
    is_behind = (state.senders.waiting_bytes > 0) | (jnp.arange(len(posted)) > 0)[:, None]
    behind = progress.behind.at[where_in(posted & is_behind, message)].set(True, **_DROP)
    held = progress.chains.message
    fed = take(schedule.feed_gate, take(schedule.first_feed, held))
    feeds_next = ((fed == gate[0]) & (take(schedule.feed_count, held) > 0)).any(axis=0)
    goes_on = feeds_next & (take(schedule.gate_size, gate[0]) == 1)
    state = state.replace(senders=state.senders.replace(goes_on=goes_on))
    return state, progress.replace(behind=behind)


def over_fed_gates(
    schedule: Schedule,
    progress: Progress,
    visit: Callable[[Tree, Int[Array, "row connection"], Bool[Array, "row connection"]], Tree],
    carry: Tree,
    every_feed: bool = False,
) -> Tree:
    """`visit(carry, gates, is_fed)` for the first gate that each message of the last step's
    finishes feeds, then for its second, and so on. Only a loop over `every_feed` has a gradient.
    """
    message = progress.chains.message
    first, count = take(schedule.first_feed, message), take(schedule.feed_count, message)
    count *= progress.finished.slots.reshape(message.shape)

    def next_feed(feed: Array, carry: Tree) -> Tree:
        gates = take(schedule.feed_gate, jnp.where(feed < count, first + feed, 0))
        return visit(carry, gates, feed < count)

    is_static = every_feed or schedule.most_feeds == 1
    return jax.lax.fori_loop(0, schedule.most_feeds if is_static else count.max(), next_feed, carry)


def _note_finishes(schedule: Schedule, progress: Progress, now: Time, exact: bool) -> Progress:
    message = progress.chains.message
    slots, after_us = (each.reshape(message.shape) for each in progress.finished)
    ends = slots & (message != schedule.messages)
    finish = Time(now.block, now.us + jnp.where(ends, after_us + progress.chains.lead_us, 0))
    progress = progress.replace(
        finish=_noted(progress.finish, message, ends, finish),
        unfinished=progress.unfinished - ends.sum(),
    )
    if not schedule.most_feeds:
        return progress
    finish = finish if exact else stop_gradient(finish)

    def feed(carry: tuple[Array, Time], gates: Array, is_fed: Array) -> tuple[Array, Time]:
        """A gate's time is counted from the present block, so that one maximum finds the latest."""
        (missing, opened), fed = carry, where_in(is_fed, gates)
        before = _at(opened, gates)
        us = opened.us.at[fed].set((before.block - now.block) * BLOCK_US + before.us, **_DROP)
        block = opened.block.at[fed].set(now.block, **_DROP)
        return missing.at[fed].add(-1, **_DROP), Time(block, us.at[fed].max(finish.us, **_DROP))

    gates = progress.missing, progress.opened
    missing, opened = over_fed_gates(schedule, progress, feed, gates, every_feed=exact)
    return progress.replace(missing=missing, opened=opened)


def _draw_from_pool(
    schedule: Schedule, progress: Progress, idle: Connections
) -> tuple[Progress, Connections]:
    """Each connection that is through with its chain takes the pool's next message."""
    if not schedule.has_pool:
        return progress, jnp.zeros_like(idle)
    chains = progress.chains
    free = idle & (chains.cursor == chains.end) & (schedule.end > 0)
    place = progress.pool_cursor + jnp.cumsum(free) - 1
    drawn = free & (place < schedule.count)
    chains = chains.replace(
        cursor=jnp.where(drawn, place, chains.cursor), end=jnp.where(drawn, place + 1, chains.end)
    )
    return progress.replace(chains=chains, pool_cursor=progress.pool_cursor + drawn.sum()), drawn


def _first(by_turn: Array) -> Array:
    return by_turn[0]


def _not_yet(count: int) -> Time:
    return Time(jnp.full(count, NOT_YET, int), jnp.zeros(count))


def _at(times: Time, index: Array) -> Time:
    return Time(take(times.block, index), take(times.us, index))


def _noted(times: Time, message: Array, chosen: Array, time: Time) -> Time:
    """Each message is noted once, so adding is setting, and has a cheaper gradient."""
    message = where_in(chosen, message)
    return Time(
        times.block.at[message].set(time.block, **_DROP), times.us.at[message].add(time.us, **_DROP)
    )
