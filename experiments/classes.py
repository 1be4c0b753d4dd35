"""What classes and loss cost in time, and how far seeds alone limit a rank correlation.

python experiments/classes.py
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from benchmark_probes import warm

import difffabric
from difffabric.fabric import TrafficClass
from difffabric.formats.reference import case_folders, read_case

FIRST, SECOND = TrafficClass("first"), TrafficClass("second")
SEEDS, TOGETHER = 24, 3  # the reference has the mean of three


def times(example):
    """A run with every other sender in a second class, or with PFC off, over the plain run."""
    plain = difffabric.load(example)
    traffic = plain.traffic.in_class("second", plain.traffic.src % 2 == 1)
    lossy = plain.fabric.replace(classes=(replace(FIRST, lossless=False),))
    forms = {
        "plain": plain,
        "two classes": plain.replace(
            fabric=plain.fabric.replace(classes=(FIRST, SECOND)), traffic=traffic
        ),
        "lossy": plain.replace(fabric=lossy, nic=plain.nic.replace(retransmit_timeout_us=1000)),
    }
    run_s = pd.Series({k: warm(lambda s=s: difffabric.simulate(s))[0] for k, s in forms.items()})
    step_s = run_s / [int(difffabric.simulate(each).steps) for each in forms.values()]
    return pd.concat({"run": run_s / run_s["plain"], "step": step_s / step_s["plain"]})


def ranks(folder):
    case = read_case(folder)
    runs = difffabric.sweep(case.scenario, case.settings, seeds=SEEDS)
    truth = case.runs.groupby("setting")["cost_us"].mean()
    means = runs.pivot_table("cost_us", "setting", runs["seed"] // TOGETHER)
    among = means.corr("spearman").to_numpy()
    return {
        "three seeds, with the truth": means.corrwith(truth, method="spearman").mean(),
        "three seeds, with three others": among[np.triu_indices(len(among), 1)].mean(),
        "all seeds, with the truth": means.mean(axis=1).corr(truth, "spearman"),
    }


if __name__ == "__main__":
    examples = ("incast", "all-to-all", "all-reduce", "moe-64", "dense-1024")
    print(pd.DataFrame({each: times(each) for each in examples}).drop("plain", level=1).round(2))
    table = pd.DataFrame({each.name: ranks(each) for each in case_folders("reference/lossy")})
    print(table.assign(mean=table.mean(axis=1)).T.round(3).to_string())
