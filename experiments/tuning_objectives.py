"""What each objective leads to: one tuning for each, and every figure of its answer.

python experiments/tuning_objectives.py [CASE]
"""

import sys

import pandas as pd

import difffabric
from difffabric.formats.reference import case_folders
from difffabric.tuning.objectives import FIGURES

EFFORT = 0.3

scenario = difffabric.load(case_folders(sys.argv[1] if sys.argv[1:] else "pfc-victim")[0])
rows = {}
for name in FIGURES:
    tuned = difffabric.tune(scenario, objective=name, effort=EFFORT)
    figures = tuned.figures.set_index("figure")
    rows.setdefault("(current)", figures["before"])
    rows[name + " (kept)" * tuned.keep] = figures["after"]
print(pd.DataFrame(rows).T.round(2).to_string())
