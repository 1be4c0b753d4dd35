"""All that is claimed of an accelerator, beside one CPU core. It is sized for ten minutes on a GPU.

    python experiments/benchmark_accelerator.py [--widths N...] [--only PART...]

With no accelerator it runs on the CPU, which checks the script and shows nothing else.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from benchmark_process import python

PROBES = Path(__file__).resolve().with_name("benchmark_probes.py")
TESTS = ("tests/batch", "tests/engine/test_step.py", "tests/engine/test_pfc.py")
ONE_CORE = {"cores": slice(1), "JAX_PLATFORMS": "cpu"}
SHARED = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # among the tests' processes
CASE = "reference/all-to-all-16"


def probe(*arguments, **where):
    return json.loads(python(PROBES, *map(str, arguments), **where).printed)


def tests(_):
    return python("-m", "pytest", "-q", *TESTS, **SHARED).printed.decode()[-200:]


def widths(given):
    """Sums in a fixed order make one seed give one answer, and cost time."""
    source = f"{CASE}/scenario.toml"
    rows = {("one core", 1): probe("wide", source, 1, **ONE_CORE)}
    rows |= {("fixed order", each): probe("wide", source, each) for each in given.widths}
    rows["any order", given.widths[-1]] = probe("wide", source, given.widths[-1], "any order")
    table = pd.DataFrame(rows).T
    return table.assign(times_a_core=table["runs_a_second"] / table["runs_a_second"].iloc[0])


def alone(_):
    """What a lone run's step and a gradient take on each, which `compiling.device_for` rests on."""
    uses = {name: ("a_step", name) for name in ("all-to-all", "dense-1024", "all-to-all-256")}
    uses["a gradient"] = "gradient", CASE
    rows = {}
    for name, use in uses.items():
        figure = "gradient_ms" if "gradient" in use else "step_us"
        both = probe(*use)[figure], probe(*use, **ONE_CORE)[figure]
        rows[f"{name}, {figure}"] = dict(zip(("device", "one core"), both, strict=True))
    return pd.DataFrame(rows).T


def commands(_):
    """Seconds, with nothing cached."""
    with TemporaryDirectory() as folder:
        uses = {
            "tune": ("tune", "incast"),
            "sweep": ("sweep", "all-to-all", "--seeds", "4096", "--out", f"{folder}/a.csv"),
            "sync train": ("sync", "train", "rlp-paper", "--out", f"{folder}/policy"),
        }
        return pd.Series({k: python("-m", "difffabric", *v).seconds for k, v in uses.items()})


PARTS = {each.__name__: each for each in (tests, widths, alone, commands)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--widths", nargs="+", type=int, default=[256, 4096, 16384])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[*PARTS])
    given = parser.parse_args()
    print(probe("platform"))
    for name in given.only:
        print(f"\n## {name}\n{PARTS[name](given)}", flush=True)
