"""Runs of policies and baselines on clusters that none of them has seen."""

from collections.abc import Mapping

import pandas as pd

from difffabric.sync.env import episode
from difffabric.sync.env.episode import Entrant, Purpose
from difffabric.sync.env.job import Job
from difffabric.sync.evaluation.ablations import Ablated


def judge(
    job: Job, entrants: Mapping[str, Entrant], episodes: int, seed: int, ablation: str | None = None
) -> pd.DataFrame:
    """A row for each entrant and unseen cluster."""
    running = [
        each._replace(rule=Ablated.of(each.rule, ablation)) if ablation else each
        for each in entrants.values()
    ]
    outcomes = episode.run_entrants(job, running, Purpose.JUDGING.keys(seed, episodes))
    tables = []
    for name, outcome in zip(entrants, outcomes, strict=True):
        columns = {"policy": name, "cluster": range(episodes), **outcome._asdict()}
        mix = columns.pop("mix")._asdict()
        tables.append(pd.DataFrame(columns | mix).astype(dict.fromkeys(["time_ms", *mix], float)))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
