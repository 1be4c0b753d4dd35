"""Completion against ns-3 under a rate floor of 1 Mb/s, which the reference sets do not have.

python experiments/accuracy_floor.py --ns3 BINARY [--seeds FROM TO]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import gmean

from difffabric import Scenario, Traffic, simulate
from difffabric.fabric import leaf_spine
from difffabric.formats.ns3.run import run_ns3

PRESETS = ("hpcc", "hpcc-paper-timers", "dcqcn-2015", "simai", "sonic", "cumulus")


def drawn(seed, megabytes):
    """Eight messages among eight hosts: to one, two, four or any of the receivers."""
    random = np.random.default_rng(seed)
    buffer_bytes, gbps = random.choice([2, 4, 16]) * 2**20, random.choice([25.0, 100.0])
    fabric = leaf_spine(2, 4, spines=2, gbps=gbps, buffer_bytes=buffer_bytes)
    dst = random.choice(random.permutation(8)[: random.choice([1, 2, 4, 8])], 8)
    src, sizes = (dst + random.integers(1, 8, 8)) % 8, random.uniform(0.3, 1.7, 8) * megabytes * 1e6
    traffic = Traffic.of(src, dst, sizes.round(-3), start_us=random.uniform(0, 50, 8).round())
    return Scenario(fabric, traffic, str(random.choice(PRESETS)), "hpcc-ns3", name=f"seed {seed}")


def ratio(seed, binary):
    """Ours over ns-3's, for a random scenario with random thresholds and timer."""
    random = np.random.default_rng(seed)
    scenario = drawn(100 + seed, random.choice([1, 2.5]))
    kmin_kb = np.exp(random.uniform(np.log(100), np.log(1500))).round()
    setting = scenario.setting.replace(
        increase_timer_us=random.choice([20, 55, 300]),
        kmin_kb=kmin_kb,
        kmax_kb=round(kmin_kb * random.uniform(1, 3)),
        pmax=random.choice([0.05, 0.2, 1]),
        min_rate_mbps=1,
        decrease_interval_us=4,
        alpha_interval_us=1,
    )
    with tempfile.TemporaryDirectory() as name:
        true = [run_ns3(scenario, setting, binary, Path(name), 3000.0, seed=n) for n in range(2)]
    ours = [simulate(scenario, setting, seed=n) for n in range(6)]
    return np.divide(*(gmean([float(run.completion_us) for run in runs]) for runs in (ours, true)))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ns3", type=Path, required=True)
parser.add_argument("--seeds", type=int, nargs=2, default=(50, 100), metavar=("FROM", "TO"))
given = parser.parse_args()
ratios = np.array([ratio(seed, given.ns3) for seed in range(*given.seeds)])
print(f"median error {np.median(np.abs(ratios - 1)):.1%} over {len(ratios)} scenarios")
print(f"{(ratios < 1 / 1.5).sum()} too low and {(ratios > 1.5).sum()} too high, by 1.5 times")
