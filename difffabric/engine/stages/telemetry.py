"""In-band telemetry, for a law that asks for it: each switch port's load and queue, as an ACK
brings them home. For any other law this stage holds and does nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

import jax.numpy as jnp

from difffabric.control.law import Hops
from difffabric.engine.delay_line import DelayLine
from difffabric.engine.network import Network
from difffabric.pytree import Pytree

if TYPE_CHECKING:
    from difffabric.engine.stages.budget import Budget
    from difffabric.engine.stages.queues import Departures
    from difffabric.engine.state import State


class Stamps(Pytree):
    """What each port has stamped on its packets, and then each trunk's mean."""

    load: DelayLine
    queue_us: DelayLine

    @classmethod
    def empty(cls, network: Network) -> Self:
        line = DelayLine.empty(network.delay_levels, network.hop_count)
        return cls(line, line)


def stamp(network: Network, state: State, budget: Budget, moved: Departures) -> State:
    """A port knows the speed that its link has now, but not the time that it was paused."""
    if state.stamps is None:
        return state
    capacity = jnp.maximum(budget.capacity * network.rated / network.speed, 1)
    stamps, now = state.stamps, state.history.now
    load, queue_us = moved.port_bytes / capacity, moved.mean_queue / capacity * budget.dt
    return state.replace(
        stamps=Stamps(
            load=stamps.load.write(now, moved.by_hop(load)),
            queue_us=stamps.queue_us.write(now, moved.by_hop(queue_us)),
        )
    )


def read_stamps(state: State) -> Hops | None:
    """Those on the packets now being acknowledged. A new rate acts only in the next step, which
    is one tick of their way home.
    """
    if state.stamps is None:
        return None
    now, ports = state.history.now, state.paths.hops[1:]
    lag = jnp.maximum(state.history.waits.mark_lag - 1, 0)
    lines = state.stamps.load, state.stamps.queue_us
    return Hops(*(line.read(now, lag, ports)[1] for line in lines))
