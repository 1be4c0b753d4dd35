"""Default `tune` on each reference case: its time from a cold start, and its cost in ns-3.

    python experiments/tuning_reference.py [--ns3 BINARY] [--out DIR] [CASE...]

Stock ns-3 runs only the cases without dependencies; the others show the forecast alone. With
--out, tunings are kept in DIR, and those that are there already are not made again.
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

from difffabric import Setting
from difffabric.dcqcn.presets import PRESETS
from difffabric.formats.ns3_run import run_ns3
from difffabric.formats.reference import case_folders, read_case

SEEDS = range(3)  # those of the reference


def tuned(folder, out):
    """The command as a user runs it, with nothing compiled beforehand."""
    kept = out / f"{folder.name}.json"
    if not kept.exists():
        command = [sys.executable, "-m", "difffabric", "tune", folder / "scenario.toml", "--json"]
        environment = os.environ | {"XDG_CACHE_HOME": str(out / "cache")}
        began = time.perf_counter()
        done = subprocess.run(command, env=environment, capture_output=True, check=True)
        summary = json.loads(done.stdout) | {"wall_s": time.perf_counter() - began}
        kept.write_text(json.dumps(summary))
    return json.loads(kept.read_text())


def in_ns3(scenario, setting, binary, expected_us):
    def run(seed):
        with tempfile.TemporaryDirectory() as folder:
            return run_ns3(scenario, setting, binary, Path(folder), expected_us, seed=seed)

    with ThreadPoolExecutor(2) as pool:
        runs = pd.DataFrame(each.summary() for each in pool.map(run, SEEDS))
    return runs[["cost_us", "completion_us"]].mean(skipna=False)


def row(folder, binary, out):
    case, summary = read_case(folder), tuned(folder, out)
    known = case.runs.groupby("setting").mean()
    after = {each["figure"]: each["after"] for each in summary["figures"]}
    stages = {each["setting"]: each["cost_us"] for each in summary["rivals"]}
    figures = {
        "case": case.name,
        "wall_s": summary["wall_s"],
        "best start": stages["best start"],
        "descent": stages["after descent"],
        "forecast": after["cost_us"],
        "ns3-search": known["cost_us"]["ns3-search"],
    }
    if binary and not case.scenario.traffic.has_dependencies:
        setting = Setting.from_dict(summary["setting"])
        true = in_ns3(case.scenario, setting, binary, after["completion_us"])
        figures |= {
            "ns-3": true["cost_us"],
            "over ns3-search": true["cost_us"] / figures["ns3-search"],
            "over best preset": true["cost_us"] / known["cost_us"].reindex(PRESETS).min(),
            "completion over hpcc": true["completion_us"] / known["completion_us"]["hpcc"],
        }
    return figures


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="*")
parser.add_argument("--ns3")
parser.add_argument("--out", type=Path)
arguments = parser.parse_args()
folders = [each for name in arguments.cases or [None] for each in case_folders(name)]
with tempfile.TemporaryDirectory() as scratch:
    out = arguments.out or Path(scratch)
    out.mkdir(exist_ok=True)
    table = pd.DataFrame(row(folder, arguments.ns3, out) for folder in folders).set_index("case")
print(table.round(3).to_string())
if "ns-3" in table:
    ratios = table["over ns3-search"].dropna()
    mean = np.exp(np.log(ratios).mean())
    print(f"over ns3-search: geometric mean {mean:.3f}, worst {ratios.max():.3f}")
