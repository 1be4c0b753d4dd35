"""The one step: share the NIC, move the queues, pause, mark, react.

It knows no message graph. It is told which slots start or cancel, and answers which finished.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from difffabric.dcqcn.law import Feedback
from difffabric.engine import finish, marking, nic, pfc, queues
from difffabric.engine.finish import Finished
from difffabric.engine.network import Network, PerPort, PerSlot, Scalar, take, total_by
from difffabric.engine.quiet import quiet_ticks
from difffabric.engine.state import Orders, State, Totals, give


def step(
    network: Network, state: State, orders: Orders | None = None, *, most_ticks: ArrayLike = 1
) -> tuple[State, Finished]:
    """Move on by one tick; or by up to `most_ticks`, as far as nothing changes."""
    if orders is not None:
        state = give(network, state, orders)
    ticks = jnp.clip(quiet_ticks(network, state), 1, jnp.maximum(most_ticks, 1))
    dt = ticks * network.step_us
    paths, control, smooth = state.paths, state.control, state.law.smooth
    capacity = network.capacity(state.tick * network.step_us) * dt
    room = pfc.room(network, state.ingress, dt, smooth)

    # Old bytes leave first, then ACKs, then the NICs' new data.
    service = jnp.where(
        network.is_nic & network.acks_pass_pause, capacity, jnp.minimum(capacity, room)
    )
    pages, turn = queues.serve_old(network, state.pages, service, state.tick, dt)
    acks = total_by(paths.ack, jnp.broadcast_to(state.delivered, paths.ack.shape), network.ports)
    acks *= network.ack_cost * dt
    pages, spare, _ = queues.pass_on(pages, turn.spare, acks)

    ack_us = paths.rtt_us + take(state.pages.age_us, paths.ack).sum(axis=0)
    queued = state.shares.queued.sum(axis=0)
    paced = nic.paced_rate(network, paths, state.rates.rate_mbps, control.window, queued, ack_us)
    nic_spare = jnp.maximum(capacity - acks, 0)
    senders, sent = nic.share(state.senders, paths, paced, nic_spare, room, dt)

    pages, shares, delivered, arrived = queues.forward(
        pages,
        state.shares,
        turn._replace(spare=spare),
        paths.data[1:],
        state.opened_tick,
        sent.bytes,
    )
    queue = pages.bytes
    fresh = acks + arrived
    age_us = jnp.where(turn.spare > 0, dt * queue / (fresh + 1e-3), pages.age_us * (queue > 0))
    pages = pages._replace(age_us=age_us)
    mean_queue = (state.pages.bytes + queue) / 2
    port_sent = state.pages.bytes + fresh - queue
    port_sent += total_by(paths.data[0], sent.bytes, network.ports)

    wanted = jnp.where(network.is_nic, sent.offered_bytes, (queue > 0) * capacity)
    paused_share = jnp.maximum(wanted - room, 0) / (wanted + 1e-3)
    held = total_by(paths.data[:-1], shares.queued, network.ports)
    paused = (paused_share > 0) | (room <= 0)
    ingress = pfc.count(network, state.ingress, held, port_sent, paused, dt)
    paused_share = jnp.where(room <= 0, 1, paused_share)

    chance = marking.chance(control.thresholds, mean_queue, smooth)
    history = marking.remember(state.history, state.steps, chance, delivered / dt)
    return_us = (paths.rtt_us if network.connectx else ack_us) + network.cnp_delay_us
    history, acknowledged, marked, waited_us = marking.recall(
        network, history, state.steps, paths, age_us, return_us, smooth
    )
    ours = state.tick - history.lag >= state.opened_tick  # not an earlier queue pair's feedback
    feedback = Feedback(
        elapsed_us=dt,
        packets=ours * acknowledged * dt / (network.payload_bytes + network.header_bytes),
        marked=marked,
        sent_bytes=sent.bytes,
        rtt_us=ack_us + waited_us,
        line_mbps=paths.line_mbps,
        uniform=_uniform(state.seed, state.tick, len(marked)),
    )
    rates = state.law.react(control.parameters, state.rates, feedback)

    full_speed = network.speed * network.efficiency
    last_byte, finished = finish.follow(
        state.last_byte,
        paths,
        sent,
        mean_queue / full_speed,
        service / (full_speed * dt),
        dt,
        network.step_us,
    )
    totals = state.totals
    return state.replace(
        tick=state.tick + ticks,
        steps=state.steps + 1,
        calm_steps=jnp.where((queue > 0).any(), 0, state.calm_steps + 1),
        rates=rates,
        senders=senders,
        last_byte=last_byte,
        delivered=delivered / dt,
        steady=~sent.last
        & (jnp.abs(senders.rate - state.senders.rate) <= 1e-4 * senders.rate)
        & (
            (senders.rate == 0)
            | (jnp.abs(rates.rate_mbps - state.rates.rate_mbps) <= 1e-5 * rates.rate_mbps)
        ),
        pages=pages,
        shares=shares,
        ingress=ingress,
        history=history,
        totals=Totals(
            queue_byte_us=totals.queue_byte_us + mean_queue * dt,
            peak_bytes=jnp.maximum(totals.peak_bytes, queue),
            paused_us=totals.paused_us + paused_share * dt,
            sent_bytes=totals.sent_bytes + port_sent,
            marked_bytes=totals.marked_bytes + chance * port_sent,
            data_bytes=totals.data_bytes + sent.bytes,
        ),
    ), finished


def advance(
    network: Network, state: State, orders: Orders | None = None, *, until_tick: ArrayLike
) -> tuple[State, Finished]:
    """Step until a message finishes, or `until_tick` is reached."""
    if orders is not None:
        state = give(network, state, orders)
    nobody = Finished(jnp.zeros_like(state.steady), jnp.zeros_like(state.delivered))
    return jax.lax.while_loop(
        lambda carry: (carry[0].tick < until_tick) & ~carry[1].slots.any(),
        lambda carry: step(network, carry[0], most_ticks=until_tick - carry[0].tick),
        (state, nobody),
    )


def _uniform(seed: Array, tick: Int[Array, ""], slots: int) -> PerSlot:
    """A number in [0, 1) that depends on (seed, tick, slot) alone."""
    u = jnp.uint32

    def mixed(bits: Array) -> Array:  # the finalizer of MurmurHash3
        bits = (bits ^ bits >> 16) * u(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * u(0xC2B2AE35)
        return bits ^ bits >> 16

    stream = mixed(mixed(seed + u(1)) + tick.astype(u))
    return (mixed(stream + jnp.arange(slots, dtype=u) * u(0x9E3779B9)) >> 8).astype(float) / 2**24
