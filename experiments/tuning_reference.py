"""`tune` on each reference case, by default and by descent alone: its cost in ns-3, and its time.

    python experiments/tuning_reference.py [--ns3 BINARY] [--out DIR] [--seed N] [CASE...]

Stock ns-3 runs only the cases without dependencies. On all of them the answer also meets
`ns3-search` and the presets in sampled mode, which favours the answer: it was tuned there.
The default runs with nothing compiled. Descent has the freedom that `ns3-search` had: it tunes for
the fabric as given, and keeps every knob that gains.
With --out, each tuning is kept in DIR, and one that is there already is not made again.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from difffabric import Setting, sweep
from difffabric.control.laws import LAW_PRESETS
from difffabric.formats.ns3.run import run_ns3
from difffabric.formats.reference import case_folders, read_case

NS3_SEEDS, MODEL_SEEDS = 3, 8  # the first as in the reference
METHODS = {
    "default": [],
    "descent": ["--method", "descent", "--condition", "none", "--share", "100%"],
}


def tuned(folder, seed, method, cache):
    """The command as a user runs it."""
    arguments = ["tune", folder / "scenario.toml", "--seed", str(seed), *METHODS[method]]
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "difffabric", *arguments, "--json"],
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache},
        capture_output=True,
        check=True,
    )
    return json.loads(done.stdout), time.perf_counter() - began


def in_ns3(scenario, setting, binary, expected_us):
    def run(seed):
        with tempfile.TemporaryDirectory() as folder:
            return run_ns3(scenario, setting, binary, Path(folder), expected_us, seed=seed)

    with ThreadPoolExecutor(2) as pool:
        runs = pd.DataFrame(each.summary() for each in pool.map(run, range(NS3_SEEDS)))
    return runs[["cost_us", "completion_us"]].mean(skipna=False)


def measured(case, binary, summary, wall_s):
    stages = {each["setting"]: each["cost_us"] for each in summary["baselines"]}
    figures = {
        "setting": summary["setting"],
        "wall_s": wall_s,
        "knobs": len(summary["changes"]),
        "best start": stages["best start"],
        "descent": stages["after descent"],
    }
    if binary and not case.scenario.traffic.has_dependencies:
        setting = Setting.from_dict(summary["setting"])
        true = in_ns3(case.scenario, setting, binary, summary["after"][0]["completion_us"])
        today_us = case.runs.query("setting == 'hpcc'")["completion_us"].mean()
        figures |= {"ns-3": true["cost_us"], "ns-3: completion": true["completion_us"] / today_us}
    return figures


def ratios(where, cost_us, rivals_us):
    """A window is no knob of a ConnectX, so the preset that has one stands apart."""
    presets_us = rivals_us.reindex(list(LAW_PRESETS["dcqcn"])).drop("simai-window")
    return {
        f"{where}: search": cost_us / rivals_us["ns3-search"],
        f"{where}: preset": cost_us / presets_us.min(),
        f"{where}: window": cost_us / rivals_us["simai-window"],
    }


def rows(folder, binary, seed, out):
    case = read_case(folder)
    with tempfile.TemporaryDirectory() as cache:
        for method in METHODS:
            if not (kept := out / f"{case.name}-{method}-{seed}.json").exists():
                found = measured(case, binary, *tuned(folder, seed, method, cache))
                kept.write_text(json.dumps(found))
            yield compared(
                case, {"case": case.name, "method": method, **json.loads(kept.read_text())}
            )


def compared(case, figures):
    settings = {
        k: v for k, v in case.settings.items() if k in (*LAW_PRESETS["dcqcn"], "ns3-search")
    }
    settings["tuned"] = Setting.from_dict(figures.pop("setting"))
    runs = sweep(case.scenario, settings, seeds=MODEL_SEEDS)
    model_us, true_us = (each.groupby("setting")["cost_us"].mean() for each in (runs, case.runs))
    figures |= {"forecast": model_us["tuned"]} | ratios("model", model_us["tuned"], model_us)
    return figures | ratios("ns-3", figures.get("ns-3", np.nan), true_us)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="*")
parser.add_argument("--ns3")
parser.add_argument("--out", type=Path)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
folders = [each for name in arguments.cases or [None] for each in case_folders(name)]
with tempfile.TemporaryDirectory() as scratch:
    out = arguments.out or Path(scratch)
    out.mkdir(exist_ok=True)
    table = pd.DataFrame(
        row for each in folders for row in rows(each, arguments.ns3, arguments.seed, out)
    )
for method, own in table.groupby("method", sort=False):
    print(f"\n{method}\n{own.drop(columns='method').set_index('case').round(3).to_string()}")
    for column in own.filter(like="search"):
        mean = np.exp(np.log(own[column]).mean())
        print(f"{column}: geometric mean {mean:.3f}, worst {own[column].max():.3f}")
