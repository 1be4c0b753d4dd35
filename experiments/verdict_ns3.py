"""Is an advised change ever worse in ns-3, in completion or pauses, beyond the noise of its seeds?

Each scenario is drawn from its seed, tuned, and then run in ns-3 under both settings.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import t

import difffabric
from difffabric import Scenario, Traffic, backend
from difffabric.fabric import leaf_spine
from difffabric.formats.ns3.run import run_ns3

PRESETS = ("hpcc", "hpcc-paper-timers", "dcqcn-2015", "simai", "sonic", "cumulus")
SEEDS = range(3)


def drawn(seed, megabytes):
    """Eight messages among eight hosts: to one, two, four or any of the receivers."""
    random = np.random.default_rng(seed)
    buffer_bytes, gbps = random.choice([2, 4, 16]) * 2**20, random.choice([25.0, 100.0])
    fabric = leaf_spine(2, 4, spines=2, gbps=gbps, buffer_bytes=buffer_bytes)
    dst = random.choice(random.permutation(8)[: random.choice([1, 2, 4, 8])], 8)
    src, sizes = (dst + random.integers(1, 8, 8)) % 8, random.uniform(0.3, 1.7, 8) * megabytes * 1e6
    traffic = Traffic.of(src, dst, sizes.round(-3), start_us=random.uniform(0, 50, 8).round())
    return Scenario(fabric, traffic, str(random.choice(PRESETS)), "hpcc-ns3", name=f"seed {seed}")


def in_ns3(scenario, setting, binary):
    """Completion and pauses, by seed. ns-3 is stopped at 90 times the forecast."""
    expected_us = float(difffabric.simulate(scenario, setting).completion_us)
    with tempfile.TemporaryDirectory() as name:
        runs = [run_ns3(scenario, setting, binary, Path(name), expected_us, seed=n) for n in SEEDS]
    return np.array([(run.completion_us, run.paused_us) for run in runs])


def is_worse(before, after):
    """By Student's one-sided test at 95%, and by more than 1 us. A run that hangs is worse."""
    error = np.sqrt((before.var(axis=0, ddof=1) + after.var(axis=0, ddof=1)) / len(SEEDS))
    noise = t.ppf(0.95, 2 * len(SEEDS) - 2) * error + 1
    return not (after.mean(axis=0) - before.mean(axis=0) <= noise).all()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ns3", type=Path, required=True, help="HPCC's build/scratch/third")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 30), metavar=("FROM", "TO"))
    parser.add_argument("--megabytes", type=float, default=1, help="a message's mean size")
    parser.add_argument("--effort", type=float, default=1)
    options, counts = parser.parse_args(), {"keep": 0, "no worse": 0, "worse": 0}
    for seed in range(*options.seeds):
        scenario = drawn(seed, options.megabytes)
        tuned, outcome, figures = difffabric.tune(scenario, effort=options.effort), "keep", ""
        if not tuned.keep:
            runs = [
                in_ns3(scenario, each, options.ns3) for each in (scenario.setting, tuned.setting)
            ]
            outcome = "worse" if is_worse(*runs) else "no worse"
            figures = " to ".join(str(each.T.round().tolist()) for each in runs)
            figures = f"{len(tuned.changes)} knobs; completion and pauses in us, {figures}"
        counts[outcome] += 1
        print(seed, outcome, figures or tuned.verdict, counts, f"{tuned.seconds:.0f} s", flush=True)


if __name__ == "__main__":
    backend.prepare()
    main()
