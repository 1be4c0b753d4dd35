"""ACKs: a light load on each return route, and a wait in its queues.

Both change slowly, so a busy fabric works them out only every few steps, and whenever a message
is waiting for its last ACK.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

import jax.numpy as jnp

from difffabric.engine.indexing import segment_sum
from difffabric.engine.network import Network, PerConnection, PerPort
from difffabric.engine.stages.marking import EVERY, History, read_if, trace_back
from difffabric.engine.stages.messages import Stage
from difffabric.pytree import Pytree

if TYPE_CHECKING:
    from difffabric.engine.state import State


class Acks(Pytree):
    load: PerPort  # bytes a microsecond
    wait_us: PerConnection  # that the ACKs now coming home spent in queues

    @classmethod
    def none(cls, ports: int, connections: int) -> Self:
        return cls(jnp.zeros(ports), jnp.zeros(connections))


def update_acks(network: Network, state: State) -> State:
    """From what the last step delivered, and how long its bytes had waited."""

    def anew() -> tuple[History, Acks]:
        ports, now_us = state.paths.ack, jnp.zeros_like(state.delivered)
        load = segment_sum(ports, state.delivered, network.ports) * network.ack_cost
        history, (wait_us, *_) = trace_back(network, state.history, ports, now_us)
        return history, Acks(load, wait_us)

    awaited = (state.messages.stage == Stage.ACK_QUEUED).any()
    due = (state.steps % EVERY == 0) | (state.calm_us > 0) | awaited
    history, acks = read_if(due, anew, state, state.acks)
    return state.replace(history=history, acks=acks)
