"""The one step: share the NIC, move the queues, end messages, pause, mark, react.

It knows no message graph. It is told what connections send or cancel, and answers what finished.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from difffabric.engine.network import Network, PerPort, Scalar
from difffabric.engine.orders import Orders, give
from difffabric.engine.routing.detours import follow_routes
from difffabric.engine.skipping.quiet import is_calm, is_steady, step_ticks
from difffabric.engine.stages.acks import update_acks
from difffabric.engine.stages.budget import port_budgets
from difffabric.engine.stages.marking import delay_feedback, mark
from difffabric.engine.stages.messages import Finished, end_messages
from difffabric.engine.stages.nic import Sent, share_nic
from difffabric.engine.stages.pfc import pause
from difffabric.engine.stages.queues import Departures, move_queues
from difffabric.engine.stages.react import react
from difffabric.engine.stages.telemetry import stamp
from difffabric.engine.state import State, Totals


def step(
    network: Network, state: State, orders: Orders | None = None, *, most_ticks: ArrayLike = 1
) -> tuple[State, Finished]:
    """Move on by one tick; or by up to `most_ticks`, as far as nothing changes.

    A `most_ticks` between 0 and 1 cuts the step short.
    """
    state = state if orders is None else give(network, state, orders)
    before = state = follow_routes(network, state)
    ticks = step_ticks(network, state, most_ticks)
    dt = ticks * network.step_us

    state = update_acks(network, state)
    budget = port_budgets(network, state, dt)
    state, sent = share_nic(network, state, budget)
    state, moved = move_queues(network, state, budget, sent)
    state, finished = end_messages(network, state, budget, sent, moved)
    state, paused_share = pause(network, state, budget, sent, moved)
    state, marking = mark(state, sent, moved)
    state = stamp(network, state, budget, moved)
    state, feedback = delay_feedback(network, state)
    state = react(network, state, sent, feedback, dt)

    state = _add_up(state, sent, moved, paused_share * dt, marking, dt)
    whole_ticks = jnp.floor(state.fraction + ticks % 1) + jnp.floor(ticks)
    return state.replace(
        now=state.now + dt,
        tick=state.tick + whole_ticks.astype(int),
        fraction=(state.fraction + ticks % 1) % 1,
        last_tick=state.tick,
        steps=state.steps + 1,
        calm_us=jnp.where(is_calm(network, moved, marking + paused_share), state.calm_us + dt, 0),
        steady=~sent.ran_dry & is_steady(before, state),
    ), finished


def advance(
    network: Network, state: State, orders: Orders | None = None, *, until_tick: ArrayLike
) -> tuple[State, Finished]:
    """Step until a message finishes, or `until_tick` is reached."""
    if orders is not None:
        state = give(network, state, orders)
    return jax.lax.while_loop(
        lambda carry: (carry[0].tick < until_tick) & ~carry[1].slots.any(),
        lambda carry: step(network, carry[0], most_ticks=until_tick - carry[0].tick),
        (state, Finished.none(state)),
    )


def _add_up(
    state: State, sent: Sent, moved: Departures, paused_us: PerPort, marking: PerPort, dt: Scalar
) -> State:
    more = Totals(
        queue_byte_us=moved.mean_queue * dt,
        paused_us=paused_us,
        sent_bytes=moved.port_bytes,
        marked_bytes=marking * moved.port_bytes,
        data_bytes=sent.bytes,
    )
    return state.replace(
        totals=jax.tree.map(jnp.add, state.totals, more),
        peak_bytes=jnp.maximum(state.peak_bytes, moved.queue_after),
    )
