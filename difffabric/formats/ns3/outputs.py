"""The files that a run of ns-3 writes: finishes, pauses and queues."""

from pathlib import Path

import numpy as np
import pandas as pd

from difffabric.fabric.routing import FIRST_SOURCE_PORT
from difffabric.formats.ns3.fct import read_fct
from difffabric.formats.ns3.flows import flow_order
from difffabric.scenario import Scenario

_SAMPLE_US = 0.1  # how often ns-3 samples its queues


def read_finishes(scenario: Scenario, path: Path, start_us: np.ndarray) -> np.ndarray:
    """ns-3 numbers each pair's flows as they start, in their source ports."""
    traffic, order = scenario.traffic, flow_order(scenario.traffic)
    flows = pd.DataFrame({"src": traffic.src[order], "dst": traffic.dst[order]})
    flows["sport"] = (FIRST_SOURCE_PORT + flows.groupby(["src", "dst"]).cumcount()) % 2**16
    keys = list(flows)
    took_ns = flows.merge(read_fct(path).drop_duplicates(keys), on=keys, how="left")["fct_ns"]
    finish_us = start_us.copy()
    finish_us[order] += took_ns.fillna(np.inf).to_numpy(float) / 1000
    return finish_us


def read_paused_us(path: Path) -> float:
    """A row is `time_ns node kind port paused`; a pause may be repeated before its end."""
    since: dict[tuple[int, int], int] = {}
    total_ns = 0
    with path.open() as rows:
        for time_ns, node, _, port, paused in (map(int, row.split()) for row in rows):
            if paused:
                since.setdefault((node, port), time_ns)
            else:
                total_ns += time_ns - since.pop((node, port), time_ns)
    return total_ns / 1000


def read_queues(path: Path) -> tuple[float, float]:
    """The integral of all switch queues, and their peak. A row is `node port`, then how many
    samples found 0, 1, 2... whole KB; the last dump holds all samples.
    """
    text = path.read_text() if path.exists() else ""
    rows = [np.array(row.split()[2:], float) for row in text.split("time:")[-1].splitlines()[1:]]
    if not rows:
        return np.nan, np.nan
    kb = sum((counts[1:] * (np.arange(1, len(counts)) + 0.5)).sum() for counts in rows)
    return float(1000 * kb * _SAMPLE_US), float(max(map(len, rows)) - 1)
