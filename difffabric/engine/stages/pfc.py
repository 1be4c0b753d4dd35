"""Stage 5, pause (IEEE 802.1Qbb): a switch counts the bytes that came from each port, and stops
that port when they pass a threshold.

A pause can begin or end within a step, so what a port is given is an allowance, in bytes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool

from difffabric.engine.indexing import segment_sum, take
from difffabric.engine.network import Network, PerPort, Scalar
from difffabric.fabric.buffers import RESERVE_BYTES
from difffabric.fusion import fusion_barrier
from difffabric.pytree import Pytree

if TYPE_CHECKING:
    from difffabric.engine.stages.budget import Budget
    from difffabric.engine.stages.nic import Sent
    from difffabric.engine.stages.queues import Departures
    from difffabric.engine.state import State


class Ingress(Pytree):
    """The bytes of each port that its peer holds."""

    held: PerPort
    shared: PerPort  # those in the shared pool; the rest are in the port's reserve or headroom
    threshold: PerPort
    space: PerPort  # the more that the peer could hold, were all its ports to fill it at once
    drain: PerPort  # the rate at which they left in the last step
    paused: Bool[Array, " port"]

    @classmethod
    def empty(cls, network: Network) -> Ingress:
        zero = jnp.zeros(network.ports)
        return _counted(network, cls(zero, zero, zero, zero, zero, zero > 0), zero)


def allowance_bytes(network: Network, state: State, dt: Scalar) -> PerPort:
    """The bytes that each port may send in this step."""
    ingress = state.ingress
    if state.gradient == "stable":  # a change in `drain` returns through the queue, ever larger
        ingress = ingress.replace(drain=stop_gradient(ingress.drain))
    below = ingress.threshold + RESERVE_BYTES - ingress.held + ingress.drain * dt
    # A pause or a resume is felt a round trip of the link later.
    overshoot = 2 * network.delay_us * jnp.maximum(network.speed - ingress.drain, 0)
    undershoot = 2 * network.delay_us * ingress.drain + network.resume_bytes
    if state.differentiable:  # hover about the middle of the cycle
        gap = below - ingress.drain * dt + (overshoot - undershoot) / 2
        allowed = ingress.drain * dt + gap - _threshold_fall(network, ingress, gap, dt)
    else:
        allowed = jnp.where(ingress.paused & (below < undershoot), 0, below + overshoot)
    # A step is longer than a tick only while nothing queues.
    fits = ingress.space * jnp.maximum(dt / network.step_us, 1) + ingress.drain * dt
    allowed = jnp.where(ingress.held > RESERVE_BYTES, jnp.clip(allowed, 0, fits), fits)
    return fusion_barrier(allowed)


def _threshold_fall(network: Network, ingress: Ingress, gap: PerPort, dt: Scalar) -> PerPort:
    """How far a dynamic threshold falls in this step, as the ports near it close their gaps to it.

    Ports that all aimed at the present threshold would overshoot, and then swing for ever.
    """

    def over_switch(each: PerPort) -> PerPort:
        summed = segment_sum(network.peer_switch, nearness * each, len(network.set_aside_bytes))
        return network.pause_share * take(summed, network.peer_switch)

    nearness = jnp.minimum(ingress.shared / (ingress.threshold + 1), 1)
    growth = jnp.clip(gap, -network.speed * dt, network.speed * dt)
    is_dynamic = ingress.threshold < network.pause_bytes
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
    paused_share = fusion_barrier(jnp.where(allowed <= 0, 1, closed * sending))

    held = segment_sum(state.paths.hops[:-1], state.backlog.bytes, network.hop_count)
    if moved.passage and (queues := state.trunk_queues):
        by_lane = moved.passage.held_by_lane(held, queues.lanes.bytes[0], queues.held)
        held = held[: network.ports].at[moved.passage.trunks.lanes.port].add(by_lane)
        state = state.replace(trunk_queues=queues.replace(held=by_lane))
    ingress = _counted(network, state.ingress, held, state.differentiable).replace(
        drain=jnp.maximum(state.ingress.held + moved.port_bytes - held, 0) / budget.dt,
        paused=paused_share > 0,
    )
    return state.replace(ingress=ingress), paused_share


def _counted(network: Network, ingress: Ingress, held: PerPort, hovers: bool = False) -> Ingress:
    """Bytes fill a port's reserve, then the shared pool up to the threshold, then its headroom.

    A port that hovers about its threshold leaves its headroom alone.
    """
    over_reserve = jnp.maximum(held - RESERVE_BYTES, 0)
    shared = jnp.minimum(over_reserve, jnp.maximum(ingress.shared, ingress.threshold))
    shared = over_reserve if hovers else jnp.maximum(shared, over_reserve - network.headroom_bytes)
    used = segment_sum(network.peer_switch, shared, len(network.set_aside_bytes))
    free = jnp.maximum(network.buffer_bytes - network.set_aside_bytes - used, 0)
    free = take(free, network.peer_switch)
    own_space = RESERVE_BYTES + network.headroom_bytes - (held - shared)
    return ingress.replace(
        held=held,
        shared=shared,
        threshold=jnp.minimum(network.pause_share * free, network.pause_bytes),
        space=jnp.maximum(own_space, 0) + network.inflow_share * free,
    )
