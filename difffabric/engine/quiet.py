"""How far one step goes: while no queue and no rate changes, up to the next event."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from difffabric.engine.clock import Time
from difffabric.engine.indexing import only_if
from difffabric.engine.types import Departures, Network, PerPort, Scalar, Stage, State

_MOST_TICKS = 2**20  # so that float32 still counts a step's microseconds
_TRACE_US = 0.25  # the longest wait in a queue that counts as none
_STANDING = 1e-6  # of a step's service: a change in a queue that is only rounding
_PARTS, _LEAST_PARTS = 64, 4  # a step that is cut short takes whole parts of a tick


def step_ticks(network: Network, state: State, most_ticks: ArrayLike) -> Scalar:
    """The coming step's length. A `most_ticks` of 0 or less counts as 1."""
    network, state, most = jax.lax.stop_gradient((network, state, jnp.asarray(most_ticks, float)))
    quiet = only_if(state.calm_us > 0, lambda: _ticks_to_event(network, state), jnp.ones(()))
    whole = jnp.floor(jnp.clip(jnp.minimum(quiet, most), 1, _MOST_TICKS))
    if state.part_tick is None:
        return whole
    short = jnp.maximum(jnp.floor(most * _PARTS), _LEAST_PARTS) / _PARTS
    return jnp.where((most > 0) & (most < 1), short, whole)


def is_calm(network: Network, moved: Departures, acting: PerPort) -> Bool[Array, ""]:
    """Whether every queue is empty, or is a trace that stands still and is not `acting` on senders.

    A port that is offered exactly its speed, as in a ring, never drains the trace of a start.
    """
    before, after = moved.queue_before, moved.queue_after
    stands = jnp.abs(after - before) <= _STANDING * moved.service
    is_trace = stands & (after <= _TRACE_US * network.speed) & (acting <= 0)
    return ((after <= 0) | is_trace).all()


def is_steady(before: State, after: State) -> Bool[Array, " connection"]:
    """Whether a connection sent as in the step before, and its law lets it do so again."""
    sent_rate, rate_mbps = after.senders.rate, after.rates.rate_mbps
    same_pace = jnp.abs(sent_rate - before.senders.rate) <= 1e-4 * sent_rate
    same_rate = jnp.abs(rate_mbps - before.rates.rate_mbps) <= 1e-5 * rate_mbps
    if after.senders.stall and before.senders.stall:
        same_rate &= after.senders.stall.rate_mbps == before.senders.stall.rate_mbps
    return same_pace & (same_rate | (sent_rate == 0))


def _ticks_to_event(network: Network, state: State) -> Scalar:
    senders, messages, step_us = state.senders, state.messages, network.step_us
    waiting = senders.waiting_bytes > 0
    sending = waiting & (senders.wait_us <= 0)
    sent_us = jnp.where(sending, state.undelivered_bytes / (senders.rate + 1e-9), senders.wait_us)
    if losses := state.losses:  # with all sent, a gap leaves only the timer to wait for
        leaves_us = jnp.where(sending, senders.waiting_bytes / (senders.rate + 1e-9), jnp.inf)
        sent_us = jnp.where(
            losses.has_gap, jnp.minimum(leaves_us, losses.due_us - step_us), sent_us
        )
    until_us = jnp.where(messages.stage == Stage.ON_WIRES, messages.clock_us - step_us, 0)
    until_us = jnp.where(messages.stage == Stage.SENDING, sent_us, until_us)
    until_us = jnp.where(messages.stage == Stage.NONE, jnp.inf, until_us).min(axis=0)
    parameters, line_mbps = state.control.parameters, state.paths.line_mbps
    law_us = state.law.steady_us(parameters, state.rates, line_mbps, sending)
    if stall := senders.stall:
        is_stalled = sending & (stall.rate_mbps > 0)
        law_us = jnp.where(is_stalled, jnp.minimum(law_us, stall.wait_us), law_us)
    keeps_state = sending | network.behaviours.lasting_queue_pairs
    until_us = jnp.where(keeps_state, jnp.minimum(until_us, law_us), until_us)
    # Marks from before the calm must have come home, and a start must have shown its rate.
    settled = (
        state.steady
        & (state.calm_us > (state.history.lag + 1) * step_us)
        & (sending == (senders.rate > 0))
    )
    if network.trunks:  # a trunk may owe its connections bytes that have left its ports
        settled &= state.backlog.total_bytes <= 0
    to_change_us = Time.of(network.change_us[1:]) - state.now
    to_change_us = jnp.where(to_change_us > -2 * step_us, to_change_us, jnp.inf)
    return jnp.append(jnp.where(settled, until_us, 0), to_change_us).min() / step_us
