"""Descent beside black-box searches: cost against time after compilation, from the same starts.

    python experiments/tuning_optimizers.py [CASE[:port]...] [--method NAME]... [--out DIR]

A case is a reference case, or one of uneven.py's. All begin from the tuner's usual starts, on the
fabric as given. At each checkpoint the best candidate so far is run on new seeds, the same for
every optimizer. A gradient is charged as GRADIENT_RUNS runs; the time is the clock's.
--out keeps the curves, makes none again that is there, and draws them.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from uneven import load

from difffabric.batch.runs import GRADIENT_RUNS
from difffabric.report.canvas import canvas, label, png
from difffabric.tuning import starts, tuner
from difffabric.tuning.evaluation import draw, evaluate
from difffabric.tuning.objectives import Objective
from difffabric.tuning.problem import Problem
from difffabric.tuning.search import Budget
from difffabric.tuning.space import Space

CHECKPOINTS = np.array([0.06, 0.1, 0.14, 0.19, 0.25, 0.33, 0.42, 0.55, 0.75, 1.0])  # of the budget
CASES = ["all-to-all-16", "incast-32", "three-tier-16", "pfc-victim", "websearch-16"]
CASES += ["uneven-16", "uneven-16:port", "uneven-144", "uneven-144:port"]
UNSEEN = 6


def curve(scenario, space, method, seed, runs):
    objective = Objective.of(limits={"completion_us": None, "paused_us": None})
    problem = Problem.of([scenario], objective, conditions=[])
    unseen = draw(problem, [0] * UNSEEN, np.random.default_rng(seed))
    origins = [scenario.setting, *starts.usual(scenario)]
    search = tuner.begin(problem, space, origins, "cma", 1, np.random.default_rng([seed, 1]))
    search.budget = Budget(runs, GRADIENT_RUNS)
    tuner.optimize(search, method)
    rows, costs = [], {}
    spent = np.array([each.runs + GRADIENT_RUNS * each.gradients for each in search.tried])
    for share in CHECKPOINTS:
        so_far = search.tried[: np.searchsorted(spent, max(share * spent[-1], spent[0]), "right")]
        best = min(so_far, key=lambda each: each.loss)
        if id(best) not in costs:
            costs[id(best)] = evaluate(problem, [best.setting], unseen).figures[0, :, 0].mean()
        rows.append((share, spent[len(so_far) - 1], so_far[-1].seconds, costs[id(best)]))
    table = pd.DataFrame(rows, columns=["share", "runs", "seconds", "cost_us"])
    return table.assign(method=method)


def curves(scenario, space, given, kept):
    if not kept.exists():
        curve(scenario, space, "gradient", 0, 60)  # compiles
        pairs = itertools.product(range(given.seeds), given.method or ["descent", "cma"])
        found = [curve(scenario, space, method, seed, given.runs) for seed, method in pairs]
        pd.concat(found).to_csv(kept, index=False)
    return pd.read_csv(kept)


def compare(case, given, out):
    name, _, by = case.partition(":")
    scenario, by = load(name), by or "fabric"
    space = Space.of([scenario], by=by)
    table = curves(scenario, space, given, out / f"{scenario.name}-{by}.csv")
    means = table.groupby(["method", "share"], sort=False).mean()
    final = table[table["share"] == 1].groupby("method", sort=False)
    summary = final.mean().drop(columns="share").assign(sd=final["cost_us"].std())
    cma = summary.loc["cma"]
    for method, rows in means.groupby("method"):
        in_time = rows[rows["seconds"] <= cma["seconds"]]
        reached = rows[rows["cost_us"] <= cma["cost_us"]]
        summary.loc[method, "cost in its time"] = in_time["cost_us"].iloc[-1]
        summary.loc[method, "share of it to match"] = reached["seconds"].min() / cma["seconds"]
    title = f"{scenario.name}, {space.size:,} knobs"
    print(f"\n{title}, beside CMA-ES\n{summary.round(2).to_string()}", flush=True)
    return title, means


def plot(found):
    figure, axes = canvas(-(-len(found) // 3), 3, panel_inches=(3.3, 2.2))
    for panel, (title, means) in zip(axes, found, strict=False):
        label(panel, title, "seconds", "cost on new seeds, us")
        for method, rows in means.groupby("method", sort=False):
            panel.plot(rows["seconds"], rows["cost_us"], ".-", label=method)
    figure.legend(handles=list(axes[0].lines), loc="outside upper center", ncols=6, frameon=False)
    return png(figure, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--method", action="append", choices=tuner.METHODS, help="with cma")
    parser.add_argument("--runs", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        out.mkdir(exist_ok=True)
        found = [compare(case, arguments, out) for case in arguments.cases]
        (out / "optimizers.png").write_bytes(plot(found))
