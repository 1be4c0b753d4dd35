"""What a user waits for, beside a checkout of an earlier release: parts of benchmark.py.

Run as a script it is their probe, which uses only names that every release has.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import difffabric

HERE = Path(__file__).resolve()


def timed(function):
    began = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - began


def first_and_again(function):
    first_s, again_s = timed(function), min(timed(function), timed(function))
    return {"compile_s": first_s - again_s, "run_s": again_s}


def one_run(source):
    scenario = difffabric.load(source)
    return first_and_again(lambda: difffabric.simulate(scenario).cost_us)


def one_gradient(source):
    scenario = difffabric.load(source)
    gradient = jax.jit(jax.grad(lambda s: difffabric.simulate(scenario, s, mode="smooth").cost_us))
    return first_and_again(lambda: gradient(scenario.setting))


def python(tree, cache, *arguments):
    """A fresh process on that tree's package: its seconds, and what it printed."""
    variables = os.environ | {"PYTHONPATH": str(tree), "JAX_COMPILATION_CACHE_DIR": str(cache)}
    began = time.perf_counter()
    printed = subprocess.check_output([sys.executable, *arguments], env=variables, cwd=tree)
    return time.perf_counter() - began, printed


def beside(release, measure):
    """`measure(tree, an empty folder)` for the release and for this checkout, and their ratio."""
    rows = {}
    for name, tree in {"release": release, "now": HERE.parent.parent}.items():
        with tempfile.TemporaryDirectory() as folder:
            rows[name] = measure(tree, Path(folder))
    table = pd.DataFrame(rows).T
    table.loc["ratio"] = table.loc["now"] / table.loc["release"]
    return table


def probed(release, probe, source):
    return beside(release, lambda *where: json.loads(python(*where, HERE, probe, source)[1]))


def tuned(release, example, repeats):
    """The command's seconds, report included, and its answer's cost in this checkout's model."""

    def measure(tree, folder):
        command = ("-m", "difffabric", "tune", example, "--out", folder / "out", "--force")
        times = {name: python(tree, folder / "cache", *command)[0] for name in repeats}
        answer = difffabric.load(example, setting=folder / "out")
        costs = [difffabric.simulate(answer, seed=seed).cost_us for seed in range(4)]
        return times | {"cost_us": np.mean(costs)}

    return beside(release, measure)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
