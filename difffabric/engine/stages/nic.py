"""Stage 2, share the NIC: each connection sends at its rate, or its turn's worth of the port."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool

from difffabric.control.law import stalled_mbps
from difffabric.engine.compiling import only_if
from difffabric.engine.indexing import segment_sum, take
from difffabric.engine.network import (
    MBPS_PER_BYTE_PER_US,
    UNLIMITED,
    Network,
    PerConnection,
    PerPort,
    Scalar,
)
from difffabric.fusion import fusion_barrier
from difffabric.pytree import Pytree

if TYPE_CHECKING:
    from difffabric.engine.stages.budget import Budget
    from difffabric.engine.state import State

_MOST_STRETCH = 1e3


class Senders(Pytree):
    """A connection is one stream of bytes, headers included. Two places in it are kept here."""

    posted_bytes: PerConnection  # the end of its last message
    sent_bytes: PerConnection  # how far the NIC has come
    wait_us: PerConnection  # until the bytes between the two may begin to leave
    window_bytes: PerConnection  # the application's bound on unacknowledged bytes
    fixed_rate: PerConnection  # at which it sends whatever the law says; 0 for none
    rate: PerConnection  # in the last step
    turn: PerPort  # the rate that waiting for its turn alone would leave a connection

    @classmethod
    def idle(cls, network: Network, connections: int) -> Self:
        zero = jnp.zeros(connections)
        return cls(zero, zero, zero, zero + UNLIMITED, zero, zero, network.speed)

    @property
    def waiting_bytes(self) -> PerConnection:
        return self.posted_bytes - self.sent_bytes

    def active_us(self, dt: Scalar) -> PerConnection:
        """For how much of the coming step each connection may send."""
        return (self.waiting_bytes > 0) * jnp.clip(dt - self.wait_us, 0, dt)


class Sent(Pytree):
    """What left the NICs in this step."""

    bytes: PerConnection
    ran_dry: Bool[Array, " connection"]  # the last byte that was waiting is among them
    begin_us: PerConnection  # when the first of them left, from the start of the step
    end_us: PerConnection  # and the last
    burst_bytes: PerConnection  # that it sends between two pauses; 0 if it is not paused
    port_bytes: PerPort
    open_share: PerPort  # of the time, in which no pause held the NIC back


def paced_rate(network: Network, state: State, dt: Scalar) -> PerConnection:
    """The law's rate, less what a window holds back; or the message's fixed rate."""
    paths, queued = state.paths, state.backlog.total_bytes
    held_mbps = stalled_mbps(state.rates)
    rate_mbps = jnp.where(held_mbps > 0, held_mbps, state.rates.rate_mbps)
    share = jnp.minimum(rate_mbps / paths.line_mbps, 1)
    rate = share * paths.line_mbps / MBPS_PER_BYTE_PER_US * (1 + paths.speedup * share)
    rtt_us = paths.rtt_us + state.acks.wait_us + 1e-6  # outside the data's own queues

    def within(window_bytes: PerConnection) -> PerConnection:
        """The rate at which queued + rate × rtt fills the window. Where the round trip is shorter
        than the step, a queue is corrected over a step, since more would overshoot.
        """
        window_bytes = jnp.maximum(window_bytes, network.packet_bytes)
        clocked = jnp.where(queued > 0, state.delivered, window_bytes / rtt_us)
        spare_bytes = window_bytes - queued - clocked * rtt_us
        return jnp.clip(clocked + spare_bytes / jnp.maximum(rtt_us, dt), 0, rate)

    knob_bytes = paths.window_bytes * jnp.where(network.window_scales, share, 1)
    law_bytes = getattr(state.rates, "window_bytes", UNLIMITED)
    knob_rate = rate - state.at_senders(state.control.window) * (rate - within(knob_bytes))
    bound_rate = within(jnp.minimum(state.senders.window_bytes, law_bytes))
    lawful_rate, fixed_rate = (
        jnp.where(bound_rate < knob_rate, bound_rate, knob_rate),
        state.senders.fixed_rate,
    )
    return fusion_barrier(jnp.where(fixed_rate > 0, fixed_rate, lawful_rate))


def share_nic(network: Network, state: State, budget: Budget) -> tuple[State, Sent]:
    senders, nic, dt = state.senders, state.paths.data[0], budget.dt
    paced, active_us = paced_rate(network, state, dt), senders.active_us(dt)
    usable, turn = jnp.maximum(budget.usable - budget.ack_bytes, 0), take(senders.turn, nic)
    # Pacing earns no credit: a slow connection also waits, on average, half a round for its turn.
    claim = fusion_barrier(jnp.minimum(turn, paced * turn / (turn + paced / 2)))

    def unpaused_share() -> PerPort:
        offered = jnp.minimum(segment_sum(nic, paced * active_us, network.ports), usable)
        allowed = budget.allowance
        return jnp.where(allowed < offered, allowed / jnp.maximum(offered, 1e-3), 1)

    may_pause = (budget.allowance < usable).any()
    open_share = only_if(may_pause, unpaused_share, jnp.ones(network.ports))
    claimed = segment_sum(nic, claim * active_us, network.ports)
    stretch = jnp.where(claimed > 0, usable / (claimed + 1e-3), _MOST_STRETCH)
    unpaused_rate, opened = jnp.minimum(paced, claim * take(stretch, nic)), take(open_share, nic)
    rate = fusion_barrier(unpaused_rate * opened)
    burst_bytes = (opened < 1) * (unpaused_rate * state.paths.pause_lag_us + network.resume_bytes)

    waiting = senders.waiting_bytes
    ran_dry = (active_us > 0) & (rate * active_us >= waiting)
    sent = fusion_barrier(jnp.where(ran_dry, waiting, rate * active_us))
    begin_us = dt - active_us
    end_us = jnp.where(ran_dry, begin_us + ran_dry * waiting / jnp.maximum(rate, 1e-3), dt)
    most_turn = 4 * jnp.maximum(budget.capacity - budget.ack_bytes, 0) / dt + 1
    senders = senders.replace(
        sent_bytes=jnp.where(ran_dry, senders.posted_bytes, senders.sent_bytes + sent),
        wait_us=jnp.maximum(senders.wait_us - dt, 0),
        rate=sent / dt,
        turn=jnp.clip(senders.turn * jnp.minimum(stretch, _MOST_STRETCH), 1, most_turn),
    )
    port_bytes = segment_sum(nic, sent, network.ports)
    return state.replace(senders=senders), Sent(
        sent, ran_dry, begin_us, end_us, burst_bytes, port_bytes, open_share
    )
