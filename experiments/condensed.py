"""Do a scenario's phases rank settings as its whole traffic does?

python experiments/condensed.py [SCENARIO...]
"""

import sys

import pandas as pd

import difffabric
from difffabric.control.laws import LAW_PRESETS

FIGURES = ["completion_us", "cost_us"]


def figures(scenario):
    rows = [difffabric.simulate(scenario, preset).summary() for preset in LAW_PRESETS["dcqcn"]]
    return pd.DataFrame(rows, index=LAW_PRESETS["dcqcn"])[FIGURES]


for name in sys.argv[1:] or ["dense-64", "moe-64"]:
    scenario = difffabric.load(name)
    whole = figures(scenario)
    phases = sum(w * figures(scenario.replace(traffic=phase)) for w, phase in scenario.phases)
    print(f"\n{name}\n{pd.concat({'whole': whole, 'phases': phases}, axis=1).round()}")
    for figure in FIGURES:
        rank = whole[figure].corr(phases[figure], method="spearman")
        loss = whole[figure][phases[figure].idxmin()] / whole[figure].min() - 1
        print(
            f"{figure}: rank correlation {rank:.2f}; the phases' choice is {loss:.1%} off the best"
        )
