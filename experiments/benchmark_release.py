"""What a user waits for, beside a checkout of an earlier release: parts of benchmark.py.

Run as a script it is their probe, which uses only names that every release has.
"""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from benchmark_process import python

import difffabric

HERE = Path(__file__).resolve()


def timed(function):
    began = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - began


def first_and_later(function):
    """A later call is the quickest of five, or of as many as take half a second."""
    first_s, later = timed(function), [timed(function)]
    while len(later) < 5 or sum(later) < 0.5:
        later.append(timed(function))
    return {"first_s": first_s, "later_s": min(later)}


def one_run(source):
    scenario = difffabric.load(source)
    return first_and_later(lambda: difffabric.simulate(scenario).cost_us)


def one_gradient(source):
    scenario = difffabric.load(source)
    gradient = jax.jit(jax.grad(lambda s: difffabric.simulate(scenario, s, mode="smooth").cost_us))
    return first_and_later(lambda: gradient(scenario.setting))


def only_run(source):
    scenario = difffabric.load(source)
    return {"first_s": timed(lambda: difffabric.simulate(scenario).cost_us)}


def beside(release, measure, at_once):
    """`measure(tree, an empty folder, cores)` for the release and for this checkout; their ratio.

    `at_once` gives each a core of its own, so that both meet the same noise.
    """

    def row(place, tree):
        with tempfile.TemporaryDirectory() as folder:
            return measure(tree, Path(folder), slice(place, place + 1) if at_once else slice(2))

    with ThreadPoolExecutor(2 if at_once else 1) as pool:
        rows = pool.map(row, (0, 1), (release, HERE.parent.parent))
    table = pd.DataFrame(rows, ["release", "now"])
    table.loc["ratio"] = table.loc["now"] / table.loc["release"]
    return table


def probed(release, probe, source):
    def measure(tree, cache, cores):
        return json.loads(python(HERE, probe, source, tree=tree, cache=cache, cores=cores).printed)

    return beside(release, measure, at_once=(os.cpu_count() or 1) > 1)


def tuned(release, example, repeats):
    """The command's seconds, report included, and its peak memory."""

    def measure(tree, folder, cores):
        command = ("-m", "difffabric", "tune", example, "--out", folder / "out", "--force")
        ended = {name: python(*command, tree=tree, cache=folder, cores=cores) for name in repeats}
        most_mib = np.max([each.peak_mib for each in ended.values()])
        return {name: each.seconds for name, each in ended.items()} | {"peak_mib": most_mib}

    return beside(release, measure, at_once=False)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
