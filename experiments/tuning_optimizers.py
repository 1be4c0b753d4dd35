"""Cost against wall time and against simulator calls, for every optimizer on an equal budget.

    python experiments/tuning_optimizers.py [CASE...] [--runs N] [--seeds N] [--plot FILE]

All start from the current setting alone, on the fabric as given. At each checkpoint the best
candidate so far is run on new seeds. A gradient is charged as GRADIENT_RUNS runs; the time is the
clock's, compilation apart.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import pandas as pd

import difffabric
from difffabric.formats.reference import case_folders
from difffabric.report.canvas import canvas, label, png
from difffabric.tuning import tuner
from difffabric.tuning.effort import GRADIENT_RUNS, Effort
from difffabric.tuning.heuristics import BASELINES
from difffabric.tuning.judge import Judge
from difffabric.tuning.objectives import Objective
from difffabric.tuning.search import Search
from difffabric.tuning.space import Space

CHECKPOINTS = np.array([0.03, 0.06, 0.1, 0.15, 0.22, 0.33, 0.5, 0.7, 1.0])  # of the budget
UNSEEN = 4


def curve(scenario, space, method, seed, runs):
    objective = Objective.of(limits={"completion_us": None})
    judge = Judge([scenario], None, objective, [], seed=seed, grouped=bool(space.base.groups))
    judge.size_up()
    search = Search(judge, space, np.random.default_rng([seed, 1]), Effort.of_search(runs))
    search.score([scenario.setting], "start", 0)
    tuner.optimize(search, method)
    rows, draws, costs = [], judge.draws(UNSEEN), {}
    spent = np.array([each.runs + GRADIENT_RUNS * each.gradients for each in search.tried])
    for share in CHECKPOINTS:
        so_far = search.tried[: max(np.searchsorted(spent, share * spent[-1], "right"), 1)]
        best = min(so_far, key=lambda each: each.change + each.fault)
        if id(best) not in costs:
            costs[id(best)] = judge.score([best.setting], draws).given(0)[0, 0]
        rows.append((share, spent[len(so_far) - 1], so_far[-1].seconds, costs[id(best)]))
    table = pd.DataFrame(rows, columns=["share", "runs", "seconds", "cost_us"])
    return table.assign(method=method)


def compare(scenario, by, runs, seeds):
    space = Space.of([scenario], by=by)
    curve(scenario, space, "gradient", 0, 40)  # compiles
    pairs = itertools.product(range(seeds), tuner.METHODS)
    table = pd.concat(curve(scenario, space, method, seed, runs) for seed, method in pairs)
    means = table.groupby(["method", "share"], sort=False).mean()
    final = table[table["share"] == 1].groupby("method", sort=False)
    summary = final.mean().drop(columns="share").assign(sd=final["cost_us"].std())
    rival = summary.loc[summary.loc[list(BASELINES), "cost_us"].idxmin()]
    for method, rows in means.groupby("method"):
        reached = rows[rows["cost_us"] <= rival["cost_us"]]
        for unit in ("seconds", "runs"):
            summary.loc[method, f"{unit} to match"] = reached[unit].min() / rival[unit]
    title = f"{scenario.name}, {space.size} knobs"
    print(f"\n{title}; 'to match' is a share of what {rival.name} took")
    print(summary.round(2).to_string(), flush=True)
    return title, means


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="*", default=["three-tier-16"])
parser.add_argument("--runs", type=int, default=600)
parser.add_argument("--seeds", type=int, default=5)
parser.add_argument("--plot", type=Path)
arguments = parser.parse_args()
scenarios = [difffabric.load(case_folders(name)[0]) for name in arguments.cases]
found = [
    compare(scenario, by, arguments.runs, arguments.seeds)
    for scenario in scenarios
    for by in ("fabric", "port")
]
if arguments.plot:
    figure, axes = canvas(len(found), 2)
    panels = itertools.product(found, ("seconds", "runs"))
    for panel, ((title, means), unit) in zip(axes, panels, strict=True):
        for method, rows in means.groupby("method", sort=False):
            panel.plot(rows[unit], rows["cost_us"], ".-", label=method)
        label(panel, title, unit, "cost on new seeds, us")
    arguments.plot.write_bytes(png(figure, dpi=90))
