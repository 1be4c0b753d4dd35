"""The seconds of a default `sync train` on two cores, with nothing compiled.

python experiments/sync_speed.py [EXAMPLE ...] [--compare]

With `--compare`, a `sync compare` of the policy with ASP, `k-busy` and their pairs is timed too.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmark_process import python


def seconds(example, compare):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "out"
        uses = {"train": ("train", example, "--out", out)}
        if compare:
            baselines = ("--baseline", "asp", "--baseline", "k-busy")
            uses["compare"] = ("compare", example, "--policy", out, *baselines)
        command = partial(python, "-m", "difffabric", "sync", cache=folder, cores=slice(2))
        return {name: round(command(*arguments).seconds, 1) for name, arguments in uses.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("examples", nargs="*", default=["rlp-paper", "ps-on-fabric"])
    parser.add_argument("--compare", action="store_true")
    given = parser.parse_args()
    for example in given.examples:
        print(example, seconds(example, given.compare), flush=True)
