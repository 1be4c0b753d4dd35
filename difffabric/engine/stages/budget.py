"""Stage 1: how many bytes each port may send in this step."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp

from difffabric.engine.compiling import only_if
from difffabric.engine.indexing import segment_max
from difffabric.engine.network import Network, PerPort, Scalar
from difffabric.engine.stages import pfc
from difffabric.fusion import fusion_barrier
from difffabric.pytree import Pytree

if TYPE_CHECKING:
    from difffabric.engine.state import State


class Budget(Pytree):
    dt: Scalar  # the step's length, in microseconds
    capacity: PerPort  # the bytes that the link could carry in that time
    allowance: PerPort  # the bytes that PFC lets it send
    ack_bytes: PerPort  # what ACKs take of the capacity
    usable: PerPort  # the capacity, less the time before its first data can arrive
    idle_us: PerPort  # that time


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
    idle = only_if(starts_within, idle_share, jnp.zeros(network.ports))
    return Budget(
        dt=dt,
        capacity=capacity,
        allowance=pfc.allowance_bytes(network, state, dt),
        ack_bytes=ack_bytes,
        usable=fusion_barrier(capacity - idle * jnp.maximum(capacity - ack_bytes, 0)),
        idle_us=idle * dt,
    )
