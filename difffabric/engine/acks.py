"""ACKs: a light load on each return route, and a wait in its queues.

Both change slowly, so a busy fabric works them out only every few steps.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from difffabric.engine.indexing import total_by
from difffabric.engine.marking import History, trace_back
from difffabric.engine.network import Network, Paths, PerPort, PerSlot

EVERY = 4  # steps


class Acks(NamedTuple):
    load: PerPort  # bytes a microsecond
    wait_us: PerSlot

    @classmethod
    def none(cls, ports: int, slots: int) -> "Acks":
        return cls(jnp.zeros(ports), jnp.zeros(slots))

    @classmethod
    def of(
        cls,
        network: Network,
        paths: Paths,
        history: History,
        steps: Int[Array, ""],
        age_us: PerPort,
        delivered: PerSlot,
    ) -> "Acks":
        """From what the step before `steps` left behind."""
        load = total_by(paths.ack, delivered, network.ports) * network.ack_cost
        now = jnp.zeros_like(delivered)
        return cls(load, trace_back(network, history, steps - 1, age_us, paths.ack, now)[0])
