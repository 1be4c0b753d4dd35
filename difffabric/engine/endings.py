"""Whether a run has ended, and how. It is asked after each chunk of steps."""

import operator
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from difffabric.engine.clock import Time
from difffabric.engine.indexing import take
from difffabric.engine.types import (
    NEVER_US,
    UNLIMITED,
    Count,
    Model,
    Network,
    Outcome,
    Progress,
    Run,
    Scalar,
    Stage,
    State,
)
from difffabric.scenario import MAX_TIME_US


def outcome(model: Model, run: Run, other_due: Time | None, is_whole: Bool[Array, ""]) -> Count:
    """`other_due` is the next start outside the working set. `is_whole` is said of the chunk."""
    network, state, progress = model.network, run.state, run.progress
    links_settled = state.now.total_us > network.change_us[-1]
    is_deadlocked, is_watched = _is_deadlocked(state) & links_settled & is_whole, jnp.array(False)
    if network.watchdog_us is not None:
        is_watched = (_is_held_up(state) & (network.watchdog_us < NEVER_US)).any()
    found = jnp.where(state.now.total_us >= model.limit_us, Outcome.OUT_OF_TIME, Outcome.RUNNING)
    for each, holds in {  # the last that holds stands
        Outcome.DEADLOCKED: is_deadlocked & ~is_watched,
        Outcome.STRANDED: _is_stranded(model, run, other_due) & links_settled,
        Outcome.WATCHDOG: not network.drops
        and (_caught(network, run).any() | is_deadlocked & is_watched),
        Outcome.FINISHED: is_over(state, progress),
        Outcome.INVALID: _has_nan([state.rates.rate_mbps, run.steering and run.steering.answers]),
        Outcome.OVERFLOWED: progress is not None and progress.overflowed,
    }.items():
        found = jnp.where(holds, each, found)
    return found.astype(int)


def is_over(state: State, progress: Progress | None) -> Bool[Array, ""]:
    return progress.unfinished == 0 if progress else ~state.busy.any()


def with_pauses_timed(network: Network, run: Run, chunk_us: Scalar) -> Run:
    """A watchdog times a switch's port for as long as it holds bytes and sends none.

    Once the time is up, the port discards.
    """
    if run.stuck_us is None:
        return run
    stuck = _is_held_up(run.state) & (run.state.totals.sent_bytes <= 1) & ~network.is_nic
    run = run.replace(stuck_us=jax.lax.stop_gradient(stuck * (run.stuck_us + chunk_us)))
    if not (losses := run.state.losses):
        return run
    losses = losses.replace(discarding=losses.discarding | _caught(network, run))
    return run.replace(state=run.state.replace(losses=losses))


def stuck_ports(network: Network, run: Run) -> Bool[Array, " port"]:
    """Those that are paused with bytes waiting; or those that a watchdog has caught."""
    caught = _caught(network, run)
    return network.by_port(jnp.where(caught.any(), caught, _is_held_up(run.state))) > 0


def _has_nan(tree: Any) -> Bool[Array, ""]:
    return reduce(operator.or_, (jnp.isnan(each).any() for each in jax.tree.leaves(tree)))


def _caught(network: Network, run: Run) -> Bool[Array, "*port"]:
    if run.stuck_us is None or network.watchdog_us is None:
        return jnp.array(False)
    return run.stuck_us >= network.watchdog_us


def _is_held_up(state: State) -> Bool[Array, " port"]:
    return state.ingress.paused & (state.queues.bytes > 0)


def _is_deadlocked(state: State) -> Bool[Array, ""]:
    """Paused ports hold bytes, and no port that holds any has sent in this chunk."""
    moves = ((state.queues.bytes > 0) & (state.totals.sent_bytes > 1)).any()
    return _is_held_up(state).any() & ~moves & (state.delivered.sum() < 1e-3)


def _is_stranded(model: Model, run: Run, other_due: Time | None) -> Bool[Array, ""]:
    """No message can start, and each under way is on a dead route or would outlast any run."""
    network, state, progress = model.network, run.state, run.progress
    trunks = jnp.full(network.hop_count - network.ports, UNLIMITED)
    by_hop = jnp.append(network.speed * network.capacity_share[-1], trunks)
    speed = take(by_hop, state.paths.hops).min(axis=0)
    outlasts = (model.limit_us >= MAX_TIME_US) & (state.undelivered_bytes > speed * MAX_TIME_US)
    hopeless = ((speed <= 0) | outlasts) & (state.messages.stage != Stage.ON_WIRES)
    stranded = (hopeless.any(axis=0, where=state.messages.stage != Stage.NONE) == state.busy).all()
    if progress:
        due = progress.due.earlier(other_due) if other_due else progress.due
        stranded &= ~progress.finished.slots.any() & (due - state.now > MAX_TIME_US)
    return stranded & state.busy.any()
