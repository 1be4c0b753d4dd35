"""Pause (IEEE 802.1Qbb): a switch counts the bytes that came from each port, and stops that port
when they pass a threshold.

A pause can begin or end within a step, so what a port is given is an allowance, in bytes.
"""

import jax.numpy as jnp

from difffabric.engine import multipath
from difffabric.engine.indexing import segment_sum, take
from difffabric.engine.types import (
    Budget,
    Departures,
    Ingress,
    Network,
    PerPort,
    PerSwitch,
    Scalar,
    Sent,
    State,
)
from difffabric.fabric.buffers import RESERVE_BYTES


def threshold_bytes(network: Network, ingress: Ingress) -> PerPort:
    return jnp.minimum(network.pause_share * ingress.free, network.pause_bytes)


def allowance_bytes(network: Network, state: State, dt: Scalar) -> PerPort:
    """The bytes that each port may send in this step."""
    ingress = state.ingress
    below = threshold_bytes(network, ingress) + RESERVE_BYTES - ingress.held + ingress.drain * dt
    # A pause or a resume is felt a round trip of the link later.
    overshoot = 2 * network.delay_us * jnp.maximum(network.speed - ingress.drain, 0)
    undershoot = 2 * network.delay_us * ingress.drain + network.resume_bytes
    if state.differentiable:  # hover about the middle of the cycle
        gap = below - ingress.drain * dt + (overshoot - undershoot) / 2
        allowed = ingress.drain * dt + gap - _threshold_fall(network, ingress, gap, dt)
    else:
        allowed = jnp.where(ingress.paused & (below < undershoot), 0, below + overshoot)
    # What the peer could still hold, were all its ports to fill it at once.
    own_space = RESERVE_BYTES + network.headroom_bytes - (ingress.held - ingress.shared)
    space = jnp.maximum(own_space, 0) + network.inflow_share * ingress.free
    # A step is longer than a tick only while nothing queues.
    fits = space * jnp.maximum(dt / network.step_us, 1) + ingress.drain * dt
    allowed = jnp.where(ingress.held > RESERVE_BYTES, jnp.clip(allowed, 0, fits), fits)
    if network.is_lossy is not None:
        allowed = jnp.where(network.is_lossy, network.speed * dt, allowed)
    if network.drain is not None:
        allowed = jnp.minimum(allowed, network.drain_bytes(state.now, dt))
    return allowed


def _threshold_fall(network: Network, ingress: Ingress, gap: PerPort, dt: Scalar) -> PerPort:
    """How far a dynamic threshold falls in this step, as the ports near it close their gaps to it.

    Ports that all aimed at the present threshold would overshoot, and then swing for ever.
    """

    def over_switch(each: PerPort) -> PerPort:
        summed = segment_sum(network.peer_switch, nearness * each, network.switches)
        return network.pause_share * take(summed, network.peer_switch)

    threshold = threshold_bytes(network, ingress)
    nearness = jnp.minimum(ingress.shared / (threshold + 1), 1)
    growth = jnp.clip(gap, -network.speed * dt, network.speed * dt)
    is_dynamic = threshold < network.pause_bytes
    return is_dynamic * over_switch(growth) / (1 + over_switch(jnp.ones_like(gap)))


def pause(
    network: Network, state: State, budget: Budget, sent: Sent, moved: Departures
) -> tuple[State, PerPort]:
    """Count what each switch now holds. Also: the share of this step that each port was paused."""
    allowed, capacity = budget.allowance, budget.capacity
    queued = (moved.queue_before > 0) | (moved.queue_after > 0)
    if network.trunks:  # under adaptive routing, what a pause holds back takes another port
        queued |= network.trunks.adaptive & (moved.port_bytes >= 0.999 * allowed)
    closed = queued * jnp.maximum(capacity - allowed, 0) / (capacity + 1e-3)
    closed = jnp.where(network.is_nic, 1 - sent.open_share, closed)
    # A port that runs out of bytes within the step is not paused for the rest of it.
    sending = jnp.where(moved.port_bytes < 0.999 * allowed, moved.port_bytes / (allowed + 1e-3), 1)
    paused_share = jnp.where(allowed <= 0, 1, closed * sending)
    if network.is_lossy is not None:  # a slow receiver holds it back, but cannot pause it
        paused_share *= ~network.is_lossy

    held = segment_sum(state.paths.hops[:-1], state.backlog.bytes, network.hop_count)
    if moved.passage:
        state, held = multipath.held_by_port(state, moved.passage, held)
    shared = _shared_bytes(network, state, held)
    if network.is_lossy is not None:
        shared = jnp.where(network.is_lossy, held, shared)
    ingress = Ingress(
        held=held,
        shared=shared,
        free=take(free_bytes(network, shared), network.peer_switch),
        drain=jnp.maximum(state.ingress.held + moved.port_bytes - held, 0) / budget.dt,
        paused=paused_share > 0,
    )
    return state.replace(ingress=ingress), paused_share


def free_bytes(network: Network, shared: PerPort) -> PerSwitch:
    """Of each switch's shared pool."""
    used = segment_sum(network.peer_switch, shared, network.switches)
    return jnp.maximum(network.buffer_bytes - network.set_aside_bytes - used, 0)


def _shared_bytes(network: Network, state: State, held: PerPort) -> PerPort:
    """Bytes fill a port's reserve, then the shared pool up to the threshold, then its headroom."""
    ingress, over_reserve = state.ingress, jnp.maximum(held - RESERVE_BYTES, 0)
    if state.differentiable:  # a port that hovers about its threshold leaves its headroom alone
        return over_reserve
    most = jnp.maximum(ingress.shared, threshold_bytes(network, ingress))
    return jnp.maximum(jnp.minimum(over_reserve, most), over_reserve - network.headroom_bytes)
