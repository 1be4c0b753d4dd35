"""Does the interval that `tune` gave for each job hold the mean gain of 20 fresh draws?

First run `difffabric tune storm --out DIR`.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd

import difffabric
from difffabric import backend
from difffabric.diagnosis.jobs import times_us
from difffabric.tuning.objectives import Objective
from difffabric.tuning.problem import Problem

FRESH = range(1000, 1020)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    summary = json.loads((parser.parse_args().folder / "summary.json").read_text())
    scenario, best = difffabric.load("storm"), difffabric.Setting.from_dict(summary["best"])
    (case,) = Problem.of([scenario], Objective.of(), conditions=[]).cases
    steady, jobs, gains = case.parts[0].scenario, [job for _, job in case.jobs], []
    for seed in FRESH:  # by plain `simulate`, each with an ECMP draw of its own
        drawn = steady.replace(ecmp_seed=seed)
        runs = (difffabric.simulate(drawn, each, seed=seed) for each in (None, best))
        before, after = (times_us(jobs, run.start_us, run.finish_us) for run in runs)
        gains.append(1 - after / before)
        print(seed, gains[-1].round(4), flush=True)
    table = pd.DataFrame(summary["jobs"]).assign(fresh=np.mean(gains, axis=0))
    table["within"] = table["fresh"].between(table["low"], table["high"])
    print(summary["verdict"], table.round(4).to_string(index=False), sep="\n")


if __name__ == "__main__":
    backend.prepare()
    main()
