"""`difffabric tune --out` on the bundled examples, from a cold start: time, memory and gain.

python experiments/tuning_large.py [--out DIR] [EXAMPLE...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

EXAMPLES = ["all-to-all", "dense-64", "moe-64", "dense-1024", "all-to-all-256"]


def row(name, out):
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "difffabric", "tune", name, "--out", out / name],
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache},
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - began
    if status:
        sys.exit(f"{name} was not tuned")
    summary = json.loads((out / name / "summary.json").read_text())
    (before,), (after,) = summary["before"], summary["after"]
    return {
        "example": name,
        "wall_s": wall_s,
        "GiB": usage.ru_maxrss / 2**20,
        "runs": summary["runs"],
        "gradients": summary["gradients"],
        "keep": summary["keep"],
        "gain": summary["gain"]["mean"],
        **{
            f"whole {key}": after[key] / before[key]
            for key in ("cost_us", "completion_us", "queue_delay_us")
        },
    }


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("examples", nargs="*", default=EXAMPLES)
parser.add_argument("--out", type=Path)
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    table = pd.DataFrame(row(name, arguments.out or Path(scratch)) for name in arguments.examples)
print(table.set_index("example").round(3).to_string())
