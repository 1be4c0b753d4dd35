"""Stage 3, pause: a switch counts the bytes that came from each port, and stops that port
when they pass its share of the free buffer.

A pause can begin or end within a step, so what a port is given is room, in bytes.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from difffabric.engine.indexing import once, take, total_by
from difffabric.engine.network import UNLIMITED, Network, PerPort, Scalar
from difffabric.fabric.buffers import RESERVE_BYTES, RESUME_BYTES


class Ingress(NamedTuple):
    """The bytes of each port that its peer holds."""

    held: PerPort
    shared: PerPort  # those in the shared pool; the rest are in the port's reserve or headroom
    threshold: PerPort
    drain: PerPort  # the rate at which they left in the last step
    paused: Bool[Array, " port"]

    @classmethod
    def empty(cls, ports: int) -> "Ingress":
        zero = jnp.zeros(ports)
        return cls(zero, zero, zero, zero, jnp.zeros(ports, bool))


def room(network: Network, ingress: Ingress, dt: Scalar, smooth: bool) -> PerPort:
    """The bytes that each port may send in this step."""
    below = ingress.threshold + RESERVE_BYTES - ingress.held + ingress.drain * dt
    # A pause or a resume is felt a round trip of the link later.
    overshoot = 2 * network.delay_us * jnp.maximum(network.speed - ingress.drain, 0)
    undershoot = 2 * network.delay_us * ingress.drain + RESUME_BYTES
    if smooth:  # hover about the middle of the cycle
        allowed = below + (overshoot - undershoot) / 2
    else:
        allowed = jnp.where(ingress.paused & (below < undershoot), 0, below + overshoot)
    return once(jnp.where(ingress.held > RESERVE_BYTES, jnp.maximum(allowed, 0), UNLIMITED * dt))


def paused_share(
    network: Network, room: PerPort, capacity: PerPort, queue: PerPort, nic_open_share: PerPort
) -> PerPort:
    """The share of this step that each port spent paused."""
    short = (queue > 0) * jnp.maximum(capacity - room, 0) / (capacity + 1e-3)
    return once(jnp.where(room <= 0, 1, jnp.where(network.is_nic, 1 - nic_open_share, short)))


def count(
    network: Network,
    ingress: Ingress,
    held: PerPort,
    sent: PerPort,
    paused: Bool[Array, " port"],
    dt: Scalar,
) -> Ingress:
    pooled = jnp.maximum(held - RESERVE_BYTES, 0)
    shared = jnp.minimum(pooled, jnp.maximum(ingress.shared, ingress.threshold))
    used = total_by(network.peer_switch, shared, len(network.set_aside_bytes))
    free = jnp.maximum(network.buffer_bytes - network.set_aside_bytes - used, 0)
    return Ingress(
        held=held,
        shared=shared,
        threshold=network.pause_share * take(free, network.peer_switch),
        drain=jnp.maximum(ingress.held + sent - held, 0) / dt,
        paused=paused,
    )
