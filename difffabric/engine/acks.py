"""ACKs: a light load on each return route, and a wait in its queues.

Both change slowly, so a busy fabric works them out only every few steps.
"""

from typing import NamedTuple

import jax.numpy as jnp

from difffabric.engine.indexing import take, total_by
from difffabric.engine.network import Network, Paths, PerPort, PerSlot

EVERY = 4  # steps


class Acks(NamedTuple):
    load: PerPort  # bytes a microsecond
    wait_us: PerSlot

    @classmethod
    def none(cls, ports: int, slots: int) -> "Acks":
        return cls(jnp.zeros(ports), jnp.zeros(slots))

    @classmethod
    def of(cls, network: Network, paths: Paths, delivered: PerSlot, age_us: PerPort) -> "Acks":
        load = total_by(paths.ack, delivered, network.ports) * network.ack_cost
        return cls(load, sum(take(age_us, paths.ack), jnp.zeros_like(delivered)))
