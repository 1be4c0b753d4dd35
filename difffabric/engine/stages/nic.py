"""Share the NIC: each connection sends at its rate, or its turn's worth of the port."""

import jax.numpy as jnp

from difffabric.engine.gradient.starts import withhold
from difffabric.engine.indexing import kept, only_if, segment_max, segment_sum, take
from difffabric.engine.stages import pfc
from difffabric.engine.types import (
    MBPS_PER_BYTE_PER_US,
    UNLIMITED,
    Budget,
    Network,
    PerConnection,
    PerPort,
    Scalar,
    Sent,
    Stall,
    State,
)
from difffabric.fabric.buffers import BYTES_PER_US_PER_GBPS

_MOST_STRETCH = 1e3
_STALL_US = 100.0  # a shorter wait for the next packet is left to the fluid


def port_budgets(network: Network, state: State, dt: Scalar) -> Budget:
    capacity, ack_bytes = network.capacity(state.now) * dt, state.acks.load * dt
    active_us = state.senders.active_us(dt)

    def idle_share() -> PerPort:
        """A port cannot spend the first part of a step on a message that starts later in it."""
        hops = state.paths.hops
        used = jnp.where(state.backlog.total_bytes > 0, 1, active_us / dt)
        used = segment_max(hops, used, network.hop_count)
        used = network.trunks.max_over_hops(used) if network.trunks else used
        return jnp.where((used > 0) & (state.queues.bytes <= 0), 1 - used, 0)

    starts_within = ((active_us > 0) & (active_us < dt)).any()
    idle = kept(only_if(starts_within, idle_share, jnp.zeros(network.ports)))
    return Budget(
        dt=dt,
        capacity=capacity,
        allowance=pfc.allowance_bytes(network, state, dt),
        ack_bytes=ack_bytes,
        usable=capacity - idle * jnp.maximum(capacity - ack_bytes, 0),
        idle_us=idle * dt,
    )


def paced_rate(network: Network, state: State, dt: Scalar) -> PerConnection:
    """The law's rate, less what a window holds back; or the message's fixed rate."""
    paths, queued, rate_mbps = state.paths, state.backlog.total_bytes, state.rates.rate_mbps
    if stall := state.senders.stall:
        rate_mbps = jnp.where(stall.rate_mbps > 0, stall.rate_mbps, rate_mbps)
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
    paced = rate - state.control.window * (rate - within(knob_bytes))
    if hasattr(state.rates, "window_bytes"):
        paced = _lower(within(state.rates.window_bytes), paced)
    if bounds := state.senders.bounds:
        headers = network.packet_bytes / network.payload_bytes
        own_bytes = jnp.where(bounds.window_bytes > 0, bounds.window_bytes * headers, UNLIMITED)
        fixed = bounds.fixed_gbps * (BYTES_PER_US_PER_GBPS * headers)
        paced = jnp.where(fixed > 0, fixed, _lower(within(own_bytes), paced))
    return paced


def share_nic(network: Network, state: State, budget: Budget) -> tuple[State, Sent]:
    senders, nic, dt = state.senders, state.paths.data[0], budget.dt
    paced, active_us = paced_rate(network, state, dt), senders.active_us(dt)
    usable, turn = jnp.maximum(budget.usable - budget.ack_bytes, 0), take(state.turn, nic)
    # Pacing earns no credit: a slow connection also waits, on average, half a round for its turn.
    claim = jnp.minimum(turn, paced * turn / (turn + paced / 2))

    def unpaused_share() -> PerPort:
        offered = jnp.minimum(segment_sum(nic, paced * active_us, network.ports), usable)
        allowed = budget.allowance
        return jnp.where(allowed < offered, allowed / jnp.maximum(offered, 1e-3), 1)

    may_pause = (budget.allowance < usable).any()
    open_share = only_if(may_pause, unpaused_share, jnp.ones(network.ports))
    claimed = segment_sum(nic, claim * active_us, network.ports)
    stretch = jnp.where(claimed > 0, usable / (claimed + 1e-3), _MOST_STRETCH)
    unpaused_rate, opened = jnp.minimum(paced, claim * take(stretch, nic)), take(open_share, nic)
    rate = unpaused_rate * opened
    burst_bytes = (opened < 1) * (unpaused_rate * state.paths.pause_lag_us + network.resume_bytes)

    waiting = senders.waiting_bytes
    ran_dry = (active_us > 0) & (rate * active_us >= waiting)
    sent = jnp.where(ran_dry, waiting, rate * active_us)
    if senders.goes_on is not None:
        state, sent = withhold(state, sent, ran_dry)
    most_turn = 4 * jnp.maximum(budget.capacity - budget.ack_bytes, 0) / dt + 1
    senders = senders.replace(
        sent_bytes=jnp.where(ran_dry, senders.posted_bytes, senders.sent_bytes + sent),
        wait_us=jnp.maximum(senders.wait_us - dt, 0),
        rate=sent / dt,
    )
    next_turn = jnp.clip(state.turn * jnp.minimum(stretch, _MOST_STRETCH), 1, most_turn)
    port_bytes = segment_sum(nic, sent, network.ports)
    return state.replace(senders=senders, turn=next_turn), Sent(
        sent, ran_dry, dt - active_us, rate, burst_bytes, port_bytes, open_share
    )


def stall_packets(network: Network, state: State, dt: Scalar) -> State:
    """ns-3 fixes a packet's time by the rate at which it sends the one before. So a sender that
    meets a floor of 1 Mb/s then stalls for 8 ms, however soon its rate recovers.
    """
    if not (stall := state.senders.stall):
        return state
    late_us, rate_mbps = dt - stall.wait_us, state.rates.rate_mbps
    gap_us = MBPS_PER_BYTE_PER_US * network.packet_bytes / rate_mbps
    sends = late_us >= 0
    stall = Stall(
        wait_us=jnp.where(sends, (jnp.floor(late_us / gap_us) + 1) * gap_us, 0) - late_us,
        rate_mbps=jnp.where(sends, (gap_us > _STALL_US) * rate_mbps, stall.rate_mbps),
    )
    return state.replace(senders=state.senders.replace(stall=stall))


def _lower(bound: PerConnection, rate: PerConnection) -> PerConnection:
    """Where the two tie, the rate keeps its whole gradient."""
    return jnp.where(bound < rate, bound, rate)
