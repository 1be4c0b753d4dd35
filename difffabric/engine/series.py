"""Recording: time series of a run, in a bounded number of rows.

A run's length is not known in advance, so whenever it outgrows the rows, they are joined in pairs.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from difffabric.engine.indexing import only_if
from difffabric.engine.types import MBPS_PER_BYTE_PER_US, Model, Network, Scalar, Series, State

_MOST_ROWS, _MOST_CELLS = 2000, 2**23
_FIRST_ROW = 1 / 8  # of a tick


def blank(model: Model) -> Series:
    ports, connections = model.network.ports - 1, model.schedule.connections
    rows = max(min(_MOST_ROWS, _MOST_CELLS // (ports + connections)), 50)
    time_us = np.arange(1, rows + 1) * (float(model.network.step_us) * _FIRST_ROW)
    per_port, rates = np.zeros((rows, ports), np.float32), np.zeros((rows, connections), np.float32)
    columns = time_us, per_port, per_port, per_port, rates, np.zeros(rows)
    arrays = jax.device_put([each.astype(jnp.result_type(float)) for each in columns])
    return Series._make([*arrays, {}])


def with_knobs(series: Series, names: Iterable[str]) -> Series:
    return series._replace(knobs=dict.fromkeys(names, series.queue_kb))


def reaching(series: Series, until_us: Scalar) -> Series:
    """With rows that are long enough to reach this time."""
    until_us, rows = jax.lax.stop_gradient(until_us), len(series.time_us)

    def joined() -> Series:
        doublings = jnp.ceil(jnp.log2(until_us / series.time_us[-1])).clip(1, 31).astype(int)
        row = jnp.arange(rows) >> doublings
        sums = jax.tree.map(lambda each: jnp.zeros_like(each).at[row].add(each), series[1:])
        return Series(jnp.ldexp(series.time_us, doublings), *sums)

    return only_if(until_us > series.time_us[-1], joined, series)


def recorded(
    network: Network, series: Series, before: State, after: State, goes_on: Array
) -> Series:
    """With one more step, unless the run is over."""
    series = reaching(series, goes_on * after.now.total_us)
    dt = after.now - before.now
    row = jnp.ceil(after.now.total_us / series.time_us[0]).astype(int) - 1
    row = jnp.where(goes_on, row, len(series.time_us))
    grown = jax.tree.map(lambda a, b: network.by_port(a - b)[:-1], after.totals, before.totals)
    sums = (
        grown.queue_byte_us / 1000,
        grown.paused_us if network.queues_a_port == 1 else jnp.minimum(grown.paused_us, dt),
        grown.sent_bytes * MBPS_PER_BYTE_PER_US / 1000,
        before.rates.rate_mbps / 1000 * (after.senders.rate > 0) * dt,
        dt,
    )
    slots, every = after.working_set, (row, slice(None))
    port, connection = (
        ((row, slots.ports[: network.fabric_ports - 1]), (row, slots.connections))
        if slots
        else (every, every)
    )
    added = (
        rows.at[cells].add(more, mode="drop")
        for rows, cells, more in zip(
            series[1:-1], (port, port, port, connection, row), sums, strict=True
        )
    )
    held = {
        name: jnp.broadcast_to(after.control.setting[name], network.fabric_ports)
        for name in series.knobs
    }
    knobs = {
        k: rows.at[row].add(held[k][:-1] * dt, mode="drop") for k, rows in series.knobs.items()
    }
    return Series._make([series.time_us, *added, knobs])


def averaged(series: Series, model: Model, elapsed_us: Scalar) -> Series:
    """Sums become means. A row in which no step ended lies within the next row's step."""
    series, rows = reaching(series, elapsed_us), len(series.time_us)
    source = jnp.where(series.covered_us > 0, jnp.arange(rows), rows - 1)
    source = jax.lax.cummin(source, reverse=True)
    covered_us = jnp.maximum(series.covered_us, 1e-9)[source, None]
    queue_kb, paused, gbps, rate_gbps = (sums[source] / covered_us for sums in series[1:5])
    held = jnp.minimum(source, jnp.where(series.covered_us > 0, jnp.arange(rows), 0).max())
    knobs = {k: sums[held] / series.covered_us[held, None] for k, sums in series.knobs.items()}
    rate_gbps = rate_gbps[:, model.schedule.first.argsort()]
    return Series(series.time_us, queue_kb, paused, gbps, rate_gbps, series.covered_us, knobs)


def until(series: Series, elapsed_us: float) -> Series:
    """Without the rows after the run's end, in NumPy."""
    rows = np.asarray(series.time_us).searchsorted(elapsed_us) + 1
    return jax.tree.map(lambda each: np.asarray(each)[:rows], series)
