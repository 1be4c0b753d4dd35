"""Nominal against robust tuning, when a quarter of the uplinks drop to half speed.

    python experiments/tuning_robustness.py [CASE...]

Each answer is run on the healthy fabric and on degraded ones, whose slow links are drawn anew.
"""

import sys

import numpy as np
import pandas as pd

import difffabric
from difffabric.formats.reference import case_folders
from difffabric.tuning import Condition
from difffabric.tuning.evaluation import draw, evaluate
from difffabric.tuning.objectives import Objective
from difffabric.tuning.problem import Problem

EFFORT, SEEDS, DRAWS = 0.3, 2, 12
DEGRADED = Condition("degraded", slow_links=0.25, slow_to=0.5)
WAYS = {
    "nominal": {"conditions": []},
    "default conditions": {},
    "given and degraded": {"conditions": [DEGRADED]},
}

for name in sys.argv[1:] or ["three-tier-16", "all-to-all-16"]:
    scenario = difffabric.load(case_folders(name)[0])
    answers = [
        difffabric.tune(scenario, seed=seed, effort=EFFORT, **options).setting
        for options in WAYS.values()
        for seed in range(SEEDS)
    ]
    problem = Problem.of([scenario], Objective.of(), conditions=[DEGRADED])
    table = pd.DataFrame(index=["current", *np.repeat(list(WAYS), SEEDS)])
    for index, fabric in enumerate(("healthy", "degraded")):
        draws = draw(problem, [index] * DRAWS, np.random.default_rng(SEEDS))
        figures = evaluate(problem, answers, draws).with_today_first().figures.mean(axis=1)
        table[[f"{fabric} cost_us", f"{fabric} completion_us"]] = figures[:, :2]
    print(f"\n{name}\n{table.groupby(level=0, sort=False).mean().round().to_string()}", flush=True)
