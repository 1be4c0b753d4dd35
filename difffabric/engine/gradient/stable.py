"""The stable gradient, which follows a cost's trend where the exact one follows its ripples.

Values are untouched: everything here changes the derivative alone. docs/gradients.md says how the
constants were chosen.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array

from difffabric.engine.indexing import Tree, kept, only_if, where
from difffabric.engine.types import (
    Finished,
    History,
    LastBytes,
    PerMessage,
    Run,
    Scalar,
    Stage,
    State,
)

MEMORY_US = 150.0  # of a change in a sender's rate
_HELD = 1e-5  # of a rate in a microsecond; one that changes by less fades in proportion
LAST_SHARE = 0.015  # of a message, whose mean arrival time stands for its finish
SOFTNESS = 0.1  # finishes within about this share of the time scale count as ties


def faded(before: State, state: State, dt: Scalar) -> State:
    """An old change in a sender's rate counts for less than a new one.

    Senders and queues oscillate. The exact gradient remembers a change for ever, as a shift in the
    phase of that oscillation, and so follows the phase at which the run happens to end. Random
    marks wash the phase out, so the sampled cost has no such ripples. A rate that a law holds has
    no phase, and keeps its gradient.
    """
    if state.gradient != "stable":
        return state
    rate_mbps = state.rates.rate_mbps
    if not state.law.mean_field:  # whose steady rate is the mean of ones that oscillate
        dt = jnp.minimum(
            dt, jnp.abs(rate_mbps - before.rates.rate_mbps) / (_HELD * rate_mbps + 1e-30)
        )
    plain, kept = stop_gradient((rate_mbps, jnp.exp(-dt / MEMORY_US)))
    return eqx.tree_at(lambda s: s.rates.rate_mbps, state, plain + kept * (rate_mbps - plain))


def detached(state: State) -> State:
    """With no gradient through what the stable one takes as given."""
    if state.gradient != "stable":
        return state
    return eqx.tree_at(_taken_as_given, state, stop_gradient(_taken_as_given(state)))


def _taken_as_given(state: State) -> tuple[Any, ...]:
    """A change in `drain` would return through the queue, ever larger."""
    history = state.history
    waits = state.queues.age_us, history.age_us, history.burst_bytes, history.waits, state.acks
    return state.ingress.drain, *(() if _follows_waits(state) else waits)


def _follows_waits(state: State) -> bool:
    """Waits in queues only delay the feedback of a law that does not read its round trip."""
    return state.gradient == "exact" or (state.differentiable and state.law.reads_rtt)


def refreshed(
    due: Array, anew: Callable[[State], tuple[History, Tree]], state: State, otherwise: Tree
) -> tuple[History, Tree]:
    """`only_if`, for what is read from the history. A gradient through a branch would copy it."""
    if _follows_waits(state):
        history, found = anew(state)
        return history, where(due, found, otherwise)
    return state.history, kept(only_if(due, lambda: stop_gradient(anew(state)[1]), otherwise))


def unmoved(run: Run, fabric_varies: bool) -> tuple[Any, ...]:
    """The parts of a run that have no gradient unless they had one at its start."""
    state, progress = run.state, run.progress
    parts: list[Any] = [state.law, run.lost]
    if steering := run.steering:
        parts += [steering.controller, steering.setting, steering.last_reading]
        parts += [steering.next_reading, steering.next_action]
    else:
        parts += [state.control]
    if is_stable := state.gradient == "stable":
        parts += [_taken_as_given(state), progress and (progress.chains, progress.opened)]
        parts += [progress and (progress.start, progress.due)]
    if not fabric_varies:
        parts += [state.paths, state.now, state.part_tick, state.calm_us, state.messages.wires_us]
        parts += [state.senders.bounds, state.senders.wait_us if is_stable else None]
    return tuple(parts)


def time_last_bytes(
    before: State, after: State, last: LastBytes, finished: Finished
) -> tuple[LastBytes, Finished]:
    """After a step: the same finishes, with the gradient of their last bytes' mean arrival time.

    The exact one is that of the last byte alone, so it follows whatever the rate happened to be in
    one step. A byte with U bytes ahead of it, delivered at a rate r, arrives later by dU / r.
    """
    was, now = before.undelivered_bytes, after.undelivered_bytes
    under_way = after.messages.stage == Stage.SENDING
    from_bytes, to_bytes, dt = stop_gradient((was, now, after.now - before.now))
    count = jnp.where(last.count > 0, last.count, LAST_SHARE * jnp.maximum(from_bytes, 1))
    timed = under_way * (jnp.minimum(from_bytes, count) - jnp.minimum(to_bytes, count))
    # Of the step's time, the share in which its last bytes were arriving, or were held up.
    within = jnp.where(from_bytes <= count, 1, timed / jnp.maximum(from_bytes - to_bytes, 1e-3))
    ahead = (was + now - stop_gradient(was + now)) / 2
    timed_share = last.timed_share + timed / count
    shift_us = last.shift_us + under_way * within * dt / count * ahead

    exact_us = finished.after_us.reshape(count.shape)
    after_us = exact_us - timed_share * (exact_us - stop_gradient(exact_us)) + shift_us
    held = after.messages.stage != Stage.NONE
    last = LastBytes(held * count, held * timed_share, held * shift_us)
    return last, Finished.of_rows(finished.slots.reshape(count.shape), after_us)


def latest(finish_us: PerMessage) -> Scalar:
    """The maximum, with a gradient that is shared among near ties."""
    plain = stop_gradient(finish_us)
    weight = jax.nn.softmax(plain / (SOFTNESS * jnp.abs(plain).max() + 1e-3))
    return plain.max() + weight @ (finish_us - plain)
