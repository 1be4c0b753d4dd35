"""Each command and its Python form, cold and cached, with peak memory.

python experiments/benchmark_commands.py [SCENARIO...] [--only NAME...]
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from benchmark_process import ROOT, python

# By name: the command's options, and the Python form on a scenario `s`.
USES = {
    "simulate": ((), "diagnose(d.simulate(s, record=True))"),
    "sweep": (("--seeds", "8"), "sweep(s, seeds=8)"),
    "compare": (("--vary", "ecmp_seed=1,2"), "compare(s, {'ecmp_seed': [1, 2]})"),
    "sensitivity": ((), "sensitivity(s)"),
    "tune": ((), "tune(s)"),
}
SCENARIOS = [ROOT / "reference/connectx/cx-incast-64/scenario.toml", "moe-64"]


def row(*arguments):
    with tempfile.TemporaryDirectory() as cache:
        cold, cached = (python(*arguments, cache=Path(cache), cores=slice(2)) for _ in range(2))
    return {"cold_s": cold.seconds, "cached_s": cached.seconds, "peak_mib": cold.peak_mib}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", default=SCENARIOS)
    parser.add_argument("--only", nargs="+", choices=USES, default=[*USES])
    given = parser.parse_args()
    for source in map(str, given.scenarios):
        rows = {}
        for name in given.only:
            options, call = USES[name]
            program = f"import difffabric as d; d.use_cache(); s = d.load({source!r}); d.{call}"
            rows[name, "command"] = row("-m", "difffabric", name, source, *options)
            rows[name, "Python"] = row("-c", program)
        print(f"\n## {source}\n{pd.DataFrame(rows).T.round(1).to_string()}", flush=True)
