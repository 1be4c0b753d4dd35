"""Time series of a run, in a bounded number of rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from difffabric.engine.model import Model
from difffabric.engine.network import MBPS_PER_BYTE_PER_US, Scalar
from difffabric.engine.state import State

_MOST_ROWS, _MOST_CELLS = 2000, 2**23


class Series(NamedTuple):
    """Means over the row's stretch of time, which ends at `time_us`."""

    time_us: Float[Array, " row"]
    queue_kb: Float[Array, "row port"]
    paused: Float[Array, "row port"]  # the share of the time
    gbps: Float[Array, "row port"]
    rate_gbps: Float[Array, "row connection"]  # what the rate law allows; 0 while it is idle
    covered_us: Float[Array, " row"]  # by the steps that ended in the row

    @classmethod
    def blank(cls, model: Model, span_us: Scalar) -> "Series":
        ports, connections = model.network.ports - 1, len(model.schedule.first)
        rows = max(min(_MOST_ROWS, _MOST_CELLS // (ports + connections)), 50)
        time_us = jnp.arange(1, rows + 1) * span_us / rows
        per_port = jnp.zeros((rows, ports))
        rates = jnp.zeros((rows, connections))
        return cls(time_us, per_port, per_port, per_port, rates, jnp.zeros(rows))

    def add(self, before: State, after: State) -> "Series":
        dt = after.now - before.now
        row = jnp.ceil(after.now.total_us / self.time_us[0]).astype(int) - 1
        grown = jax.tree.map(lambda a, b: (a - b)[:-1], after.totals, before.totals)
        sums = (
            grown.queue_byte_us / 1000,
            grown.paused_us,
            grown.sent_bytes * MBPS_PER_BYTE_PER_US / 1000,
            before.rates.rate_mbps / 1000 * (after.senders.rate > 0) * dt,
            dt,
        )
        slots, every = after.working_set, (row, slice(None))
        port, connection = (
            ((row, slots.ports[:-1]), (row, slots.connections)) if slots else (every, every)
        )
        added = (
            rows.at[cells].add(more, mode="drop")
            for rows, cells, more in zip(
                self[1:], (port, port, port, connection, row), sums, strict=True
            )
        )
        return Series(self.time_us, *added)

    def averaged(self, model: Model) -> "Series":
        """Sums become means. A row in which no step ended lies within the next row's step."""
        rows = len(self.time_us)
        source = jnp.where(self.covered_us > 0, jnp.arange(rows), rows - 1)
        source = jax.lax.cummin(source, reverse=True)
        covered_us = jnp.maximum(self.covered_us, 1e-9)[source, None]
        queue_kb, paused, gbps, rate_gbps = (sums[source] / covered_us for sums in self[1:-1])
        rate_gbps = rate_gbps[:, model.schedule.first.argsort()]
        return Series(self.time_us, queue_kb, paused, gbps, rate_gbps, self.covered_us)
