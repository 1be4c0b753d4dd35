"""The one step: share the NIC, move the queues, recover, end messages, pause, mark, react.

It knows no message graph. It is told what connections send or cancel, and answers what finished.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from difffabric.engine import quiet
from difffabric.engine.gradient import stable
from difffabric.engine.indexing import Tree, computed_once, kept
from difffabric.engine.multipath import follow_routes
from difffabric.engine.orders import Orders, give
from difffabric.engine.stages import classes
from difffabric.engine.stages.counters import count
from difffabric.engine.stages.feedback import delay_feedback, mark, update_acks
from difffabric.engine.stages.loss import recover
from difffabric.engine.stages.messages import end_messages
from difffabric.engine.stages.nic import port_budgets, share_nic, stall_packets
from difffabric.engine.stages.pfc import pause
from difffabric.engine.stages.queues import move_queues
from difffabric.engine.stages.react import react
from difffabric.engine.types import Finished, Network, PartTick, Scalar, State, Totals


def step(
    network: Network, state: State, orders: Orders | None = None, *, most_ticks: ArrayLike = 1
) -> tuple[State, Finished]:
    """Move on by one tick; or by up to `most_ticks`, as far as nothing changes.

    A `most_ticks` between 0 and 1 cuts the step short.
    """
    state = state if orders is None else give(network, state, orders)
    before = state = follow_routes(network, state)
    ticks = kept(computed_once(quiet.step_ticks(network, state, most_ticks)))
    dt = ticks * network.step_us

    state = update_acks(network, state)
    budget = computed_once(classes.share_nics(network, state, port_budgets(network, state, dt)))
    state, sent = _handed_on(share_nic(network, state, budget))
    budget = classes.share_switches(network, state, budget, sent)
    state, moved = _handed_on(move_queues(network, state, budget, sent))
    state = recover(network, state, sent, moved, dt)
    state, finished = end_messages(network, state, budget, sent, moved)
    state, paused_share = _handed_on(pause(network, state, budget, sent, moved))
    state, marking = _handed_on(mark(network, state, budget, sent, moved))
    state, echo = _handed_on(delay_feedback(network, state))
    state = stable.faded(state, react(network, state, sent, echo, dt), dt)
    state = stall_packets(network, state, dt)

    more = Totals(
        queue_byte_us=moved.mean_queue * dt,
        paused_us=paused_share * dt,
        sent_bytes=moved.port_bytes,
        marked_bytes=marking * moved.port_bytes,
        data_bytes=sent.port_bytes,
    )
    state = count(network, state, more, echo, dt)
    is_calm = quiet.is_calm(network, moved, marking + paused_share)
    state = state.replace(
        totals=jax.tree.map(jnp.add, state.totals, more),
        peak_bytes=jnp.maximum(
            state.peak_bytes, network.by_queue(network.by_port(moved.queue_after))
        ),
        calm_us=jnp.where(is_calm, state.calm_us + dt, 0),
        steady=~sent.ran_dry & quiet.is_steady(before, state),
    )
    return stable.detached(_later(state, ticks, dt)), finished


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


def _handed_on(answer: tuple[State, Tree]) -> tuple[State, Tree]:
    return answer[0], computed_once(answer[1])


def _later(state: State, ticks: Scalar, dt: Scalar) -> State:
    whole, part_tick = jnp.floor(ticks), state.part_tick
    if part_tick:
        fraction = part_tick.fraction + (ticks - whole)
        whole += jnp.floor(fraction)
        part_tick = PartTick(fraction - jnp.floor(fraction), is_new=whole > 0)
    return state.replace(
        now=state.now + dt,
        tick=state.tick + whole.astype(int),
        part_tick=part_tick,
        steps=state.steps + 1,
    )
