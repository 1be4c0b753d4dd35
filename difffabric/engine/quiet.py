"""How far one step may go: while nothing queues and no rate changes, up to the next event."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from difffabric.engine.network import Network, PerSlot
from difffabric.engine.state import State

_MOST_TICKS = 2**20  # so that float32 still counts a step's microseconds


def quiet_ticks(network: Network, state: State) -> Int[Array, ""]:
    frozen = jax.lax.stop_gradient((network, state))
    return jax.lax.cond(state.calm_steps > 0, lambda: _until_event(*frozen), lambda: 1)


def is_steady(before: State, sent_rate: PerSlot, rate_mbps: PerSlot) -> Bool[Array, " slot"]:
    """Whether a slot sent as in the step before, and its law lets it do so again."""
    same_pace = jnp.abs(sent_rate - before.senders.rate) <= 1e-4 * sent_rate
    same_rate = jnp.abs(rate_mbps - before.rates.rate_mbps) <= 1e-5 * rate_mbps
    return same_pace & (same_rate | (sent_rate == 0))


def _until_event(network: Network, state: State) -> Int[Array, ""]:
    senders, step_us = state.senders, network.step_us
    under_way = senders.sending & (senders.wait_us <= 0)
    until_us = jnp.where(under_way, senders.left_bytes / (senders.rate + 1e-9), senders.wait_us)
    until_us = jnp.where(senders.sending, until_us, jnp.inf)
    until_us = jnp.where(state.last_byte.under_way, state.last_byte.ahead_us - step_us, until_us)
    law_us = state.law.steady_us(
        state.control.parameters, state.rates, state.paths.line_mbps, under_way
    )
    until_us = jnp.where(network.connectx | under_way, jnp.minimum(until_us, law_us), until_us)
    # Marks from before the calm must have come home, and a start must have shown its rate.
    settled = (
        state.steady
        & (state.calm_steps > state.history.lag + 1)
        & (under_way == (senders.rate > 0))
    )
    until_us = jnp.where(settled, until_us, 0).min()

    to_change_us = network.change_us - state.tick * step_us
    until_us = jnp.minimum(
        until_us, jnp.where(to_change_us > -2 * step_us, to_change_us, jnp.inf).min()
    )
    return jnp.clip(until_us / step_us, 1, _MOST_TICKS).astype(int)
