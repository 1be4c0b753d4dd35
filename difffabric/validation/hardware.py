"""The model beside published measurements of real NICs and switches.

`reference/hardware/README.md` says how each figure is taken from a run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from difffabric.engine.results import Result
from difffabric.formats.loading import load
from difffabric.formats.reference import bundled
from difffabric.simulation import simulate

THROUGHPUT_TOLERANCE = 0.15
QUEUE_FACTOR = 1.5

_STATISTICS: dict[str, Callable[..., Any]] = {
    "mean": np.mean,
    "median": np.median,
    "p95": partial(np.percentile, q=95),
    "min": np.min,
    "max": np.max,
}
_SHOWN = ["case", "source", "figure", "complete", "unit", "bound", "published", "forecast", "met"]


def published_figures() -> pd.DataFrame:
    return pd.read_csv(bundled("hardware") / "figures.csv").fillna({"preset": ""})


def against_hardware(
    figures: pd.DataFrame | None = None, progress: Callable[[float], None] = lambda done: None
) -> pd.DataFrame:
    """A row for each published figure, with the sampled model's, and whether that is near it."""
    table = (published_figures() if figures is None else figures).assign(forecast=np.nan)
    runs = table.groupby(["case", "preset", "draws"], sort=False)
    for done, (_, rows) in enumerate(runs):
        first = rows.iloc[0]
        scenario = load(bundled("hardware") / f"{first['case']}.toml")
        setting = first["preset"] or None
        results = [
            simulate(scenario.replace(ecmp_seed=draw), setting, seed=draw, record=True)
            for draw in range(first["draws"])
        ]
        for index, figure in zip(rows.index, rows.itertuples(), strict=True):
            taken = [_taken(figure, result) for result in results]
            table.loc[index, "forecast"] = _STATISTICS[str(figure.over_draws)](taken)
        progress((done + 1) / runs.ngroups)
    unit = np.where(table["quantity"] == "queue_kb", "KB", "Gb/s")
    table["unit"] = np.where(table["before_from_ms"].isna(), unit, "share")
    return table.assign(met=is_met(table), complete=table["complete"] > 0)[_SHOWN]


def is_met(table: pd.DataFrame) -> pd.Series:
    """Where the source gives only a bound, any figure on the right side of it is near enough."""
    ratio, is_queue = table["forecast"] / table["published"], table["unit"] == "KB"
    low = np.where(is_queue, 1 / QUEUE_FACTOR, 1 - THROUGHPUT_TOLERANCE)
    high = np.where(is_queue, QUEUE_FACTOR, 1 + THROUGHPUT_TOLERANCE)
    not_low = (ratio >= low) | (table["bound"] == "at most")
    return not_low & ((ratio <= high) | (table["bound"] == "at least"))


def _taken(figure: Any, result: Result) -> float:
    scenario, series = result.scenario, result.series
    assert scenario is not None and series is not None
    ends = zip(scenario.fabric.port_node, scenario.fabric.port_peer, strict=True)
    names = [f"{node}>{peer}" for node, peer in ends]
    ports = [names.index(name) for name in figure.ports.split()]
    values = np.asarray(series.queue_kb if figure.quantity == "queue_kb" else series.gbps, float)
    if figure.quantity == "goodput_gbps":
        values = values * scenario.nic.payload_bytes / scenario.nic.packet_bytes
    time_ms = np.asarray(series.time_us, float) / 1000
    if not np.isnan(figure.after_message):
        time_ms = time_ms - float(result.finish_us[int(figure.after_message)]) / 1000

    def within(from_ms: float, to_ms: float) -> float:
        rows = values[(from_ms < time_ms) & (time_ms <= to_ms)][:, ports]
        if not len(rows):  # the message that it follows never finished
            return np.nan
        return _STATISTICS[figure.over_ports](_STATISTICS[figure.over_time](rows, axis=0))

    value = within(figure.from_ms, figure.to_ms)
    if np.isnan(figure.before_from_ms):
        return value
    return value / within(figure.before_from_ms, figure.before_to_ms)
