"""Cost against wall time and against simulator calls, for every optimizer on an equal budget.

    python experiments/tuning_optimizers.py [CASE[:port]...] [--runs N] [--seeds N] [--out DIR]

A case is a reference case, or `fat-tree`: an all-to-all of 16 hosts over 80 switch ports.
All begin from the tuner's usual starts, on the fabric as given. At each checkpoint the best
candidate so far is run on new seeds, the same for every optimizer.
A gradient is charged as GRADIENT_RUNS runs; the time is the clock's, compilation apart.
--out keeps the curves, makes none again that is there, and draws them.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import difffabric
from difffabric.formats.reference import case_folders
from difffabric.report.canvas import canvas, label, png
from difffabric.tuning import starts, tuner
from difffabric.tuning.effort import GRADIENT_RUNS, Effort
from difffabric.tuning.heuristics import BASELINES
from difffabric.tuning.judge import Judge
from difffabric.tuning.objectives import Objective
from difffabric.tuning.search import Search
from difffabric.tuning.space import Space

CHECKPOINTS = np.array([0.06, 0.1, 0.15, 0.22, 0.33, 0.5, 0.7, 1.0])  # of the budget
CASES = ["all-to-all-16", "incast-32", "three-tier-16", "three-tier-16:port", "fat-tree:port"]
UNSEEN = 6


def load(name):
    if name != "fat-tree":
        return difffabric.load(case_folders(name)[0])
    fabric = difffabric.fabric.fat_tree(4, buffer_bytes=16 * 2**20)
    traffic = difffabric.traffic.all_to_all(16, 8e6)
    return difffabric.Scenario(fabric, traffic, nic="hpcc-ns3", name=name)


def curve(scenario, space, method, seed, runs):
    objective = Objective.of(limits={"completion_us": None})
    judge = Judge([scenario], None, objective, [], seed=seed, grouped=bool(space.base.groups))
    judge.size_up()
    unseen = judge.draws(UNSEEN)
    search = Search(judge, space, np.random.default_rng([seed, 1]), Effort.of_search(runs))
    tuner.begin(search, [scenario.setting, *starts.usual(scenario)], 1, sloped=False)
    tuner.optimize(search, method)
    rows, costs = [], {}
    spent = np.array([each.runs + GRADIENT_RUNS * each.gradients for each in search.tried])
    for share in CHECKPOINTS:
        so_far = search.tried[: np.searchsorted(spent, max(share * spent[-1], spent[0]), "right")]
        best = min(so_far, key=lambda each: each.change + each.fault)
        if id(best) not in costs:
            costs[id(best)] = judge.score([best.setting], unseen).given(0)[0, 0]
        rows.append((share, spent[len(so_far) - 1], so_far[-1].seconds, costs[id(best)]))
    table = pd.DataFrame(rows, columns=["share", "runs", "seconds", "cost_us"])
    return table.assign(method=method)


def curves(scenario, space, runs, seeds, kept):
    if not kept.exists():
        curve(scenario, space, "gradient", 0, 60)  # compiles
        pairs = itertools.product(range(seeds), tuner.METHODS)
        found = [curve(scenario, space, method, seed, runs) for seed, method in pairs]
        pd.concat(found).to_csv(kept, index=False)
    return pd.read_csv(kept)


def compare(case, runs, seeds, out):
    name, _, by = case.partition(":")
    scenario, by = load(name), by or "fabric"
    space = Space.of([scenario], by=by)
    table = curves(scenario, space, runs, seeds, out / f"{scenario.name}-{by}.csv")
    means = table.groupby(["method", "share"], sort=False).mean()
    final = table[table["share"] == 1].groupby("method", sort=False)
    summary = final.mean().drop(columns="share").assign(sd=final["cost_us"].std())
    summary["cost at a third"] = means["cost_us"].xs(0.33, level="share")
    rival = summary.loc[summary.loc[list(BASELINES), "cost_us"].idxmin()]
    for method, rows in means.groupby("method"):
        reached = rows[rows["cost_us"] <= rival["cost_us"]]
        for unit in ("seconds", "runs"):
            summary.loc[method, f"{unit} to match"] = reached[unit].min() / rival[unit]
    title = f"{scenario.name}, {space.size} knobs"
    print(f"\n{title}; 'to match' is a share of what {rival.name} took")
    print(summary.round(2).to_string(), flush=True)
    return title, means


def plot(found):
    figure, axes = canvas(len(found), 2, panel_inches=(4.4, 2.2))
    panels = itertools.product(found, ("seconds", "runs"))
    for panel, ((title, means), unit) in zip(axes, panels, strict=True):
        label(panel, title, unit, "cost on new seeds, us")
        for method, rows in means.groupby("method", sort=False):
            panel.plot(rows[unit], rows["cost_us"], ".-", label=method)
    figure.legend(handles=list(axes[0].lines), loc="outside upper center", ncols=6, frameon=False)
    return png(figure, dpi=90)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="*", default=CASES)
parser.add_argument("--runs", type=int, default=400)
parser.add_argument("--seeds", type=int, default=5)
parser.add_argument("--out", type=Path)
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    out = arguments.out or Path(scratch)
    out.mkdir(exist_ok=True)
    found = [compare(case, arguments.runs, arguments.seeds, out) for case in arguments.cases]
    (out / "optimizers.png").write_bytes(plot(found))
