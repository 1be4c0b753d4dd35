"""The model against nccl-tests on real clusters.

python experiments/nccl_logs.py public     # with no fit, 1 KiB to 32 MiB
python experiments/nccl_logs.py CHECKOUT   # of github.com/xxrjun/nccl-tests-cluster
"""

import re
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from difffabric import Scenario, Traffic
from difffabric.calibration.calibrate import calibrate, time_errors
from difffabric.calibration.forecast import Run
from difffabric.errors import InputError
from difffabric.fabric import gpu_cluster
from difffabric.formats.workloads.nccl_logs import read_measurements
from difffabric.formats.workloads.nccl_tests import hosts_of
from difffabric.traffic import Nccl


def cluster(servers, **nccl):
    """Each server has 8 GPUs with a NIC of 400 Gb/s. The traffic is only a placeholder."""
    return Scenario(gpu_cluster(servers), Traffic.of(0, 8, 1), nccl=Nccl(**nccl))


def public():
    table = pd.read_csv(Path(__file__).with_name("data") / "public_nccl_tests.csv")
    for _, log in table.groupby("source"):
        first = log.iloc[0]
        forced = {} if pd.isna(first.algorithm) else {"algorithms": (first.algorithm,)}
        scenario = cluster(int(first.servers), gpu=first.gpu, **forced)
        hosts = scenario.fabric.hosts
        runs = [Run(row.collective, hosts, row.bytes, row.measured_us) for row in log.itertuples()]
        forecasts = calibrate(scenario, runs, fitting=False).forecasts
        table.loc[log.index, "ratio"] = forecasts["forecast_us"].to_numpy() / log["measured_us"]
    table["factor"] = np.maximum(table["ratio"], 1 / table["ratio"])
    print(table.groupby("source")["factor"].agg(["size", "median", "max"]).round(2))
    print(table["factor"].agg(["size", "median", "max"]).round(2))


def loading(checkout):
    paths, sizes = sorted(checkout.rglob("*.log")), []
    for path in paths:
        try:
            sizes.append(len(read_measurements(path)))
        except InputError as refusal:
            rows = re.findall(r"^ +\d+ +\d+ +\w+ ", path.read_text(errors="replace"), re.MULTILINE)
            print(f"refused, with {len(rows)} rows: {refusal}")
    print(f"{len(sizes)} of {len(paths)} logs load, with {sum(sizes):,} sizes")


def one_cluster(checkout):
    loading(checkout)
    scenario = cluster(10)
    hosts = cache(lambda ranks: hosts_of(ranks, scenario.fabric))

    def runs(pattern):
        paths = sorted((checkout / "benchmarks/example-cluster01").rglob(pattern))
        found = [each for path in paths for each in read_measurements(path)]
        return [Run(m.kind, hosts(m.ranks), m.bytes, m.time_us) for m in found]

    def show(title, forecasts):
        errors = time_errors(forecasts)
        print(f"{title}: {len(errors)} sizes, {errors.median():.1%}, {errors.quantile(0.9):.1%}")
        signed = forecasts["forecast_us"] / forecasts["measured_us"] - 1
        by_test = signed.groupby([forecasts["ranks"], forecasts["collective"]]).median()
        print(by_test.unstack().round(3).to_string(), flush=True)

    one, eight = runs("nccl_N10_G1.log"), runs("nccl_N10_G8.log")
    both, alone = calibrate(scenario, one + eight), calibrate(scenario, one)
    print(both.unknowns, alone.unknowns, sep="\n")
    show("fitted on both", both.forecasts)
    for title, start, compared in (
        ("8 GPUs, not fitted", scenario, eight),
        ("8 GPUs, fitted on 1", alone.scenario, eight),
        ("10 servers of 2 and 4 GPUs, held out", both.scenario, runs("nccl_N10_G[24].log")),
        ("2 servers, held out", both.scenario, runs("nccl_N2_*.log")),
        ("1 server, held out", both.scenario, runs("nccl_N1_*.log")),
    ):
        show(title, calibrate(start, compared, fitting=False).forecasts)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    public() if sys.argv[1] == "public" else one_cluster(Path(sys.argv[1]))
