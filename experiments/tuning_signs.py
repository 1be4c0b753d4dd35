"""How often does the smooth model's gradient have the sign of a difference in sampled mode?

    python experiments/tuning_signs.py [CASE...]

At random points of the search space, each knob moves a tenth of its range either way (a flag, all
of it), on several seeds. A difference counts if it is over 0.5% and over twice its standard error.
"""

import sys

import numpy as np
import pandas as pd

import difffabric
from difffabric.formats.reference import case_folders
from difffabric.tuning.descent import Descent
from difffabric.tuning.judge import Judge
from difffabric.tuning.objectives import Objective
from difffabric.tuning.space import Space

POINTS, SEEDS, REACH = 6, 4, 0.1


def signs(scenario):
    objective, space = Objective.of(limits={"completion_us": None}), Space.of([scenario])
    judge = Judge([scenario], None, objective, conditions=[])
    judge.size_up()
    points = np.random.default_rng(list(scenario.name.encode())).random((POINTS, space.size))
    descent = Descent(judge, space, [space.snap(point) for point in points], steps=1)
    slopes = descent.slopes(np.tile(objective.weights, (POINTS, 1, 1)), *judge.draws(1))
    whole = [(axis.high - axis.low) / axis.knob.grid for axis in space.axes]
    moves = np.diag(np.maximum(REACH, 1 / np.array(whole)))
    for point, slope in zip(descent.points, slopes, strict=True):
        settings = [space.snap(point + sign * move) for sign in (1, -1) for move in moves]
        up, down = np.split(judge.score(settings, judge.draws(SEEDS)).changes, 2)
        mean, error = (up - down).mean(axis=1), (up - down).std(axis=1, ddof=1) / np.sqrt(SEEDS)
        yield pd.DataFrame(
            {
                "case": scenario.name,
                "knob": space.names,
                "clear": np.abs(mean) > np.maximum(2 * error, 0.005),
                "agrees": np.sign(mean) == np.sign(slope),
            }
        )


folders = [each for name in sys.argv[1:] or [None] for each in case_folders(name)]
table = pd.concat(part for folder in folders for part in signs(difffabric.load(folder)))
clear = table[table["clear"]]
for key in ("knob", "case"):
    print(clear.groupby(key, sort=False)["agrees"].agg(clear="size", agree="mean").round(2))
print(f"{clear['agrees'].mean():.0%} of {len(clear)} clear differences, among {len(table)}")
