"""Speed and scale, as tables.

    python experiments/benchmark.py [--ns3 BINARY] [--release CHECKOUT] [PART...]

By default it runs `PARTS`, and with a release's checkout `BESIDE_RELEASE` too. Every measurement is
a fresh process with no compilation cache. `h100` needs the plug-in that benchmark_h100.py names.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import benchmark_release
import pandas as pd
from benchmark_process import ROOT, held_to, python
from scipy.stats import gmean

import difffabric
from difffabric.formats.ns3.export import ns3_files

# Seconds for one run under `hpcc`, measured with the reference on one core of a 2.6 GHz Xeon.
NS3_S = {
    "reference/incast-8": 0.47,
    "reference/incast-32": 0.47,
    "reference/staggered-4": 0.33,
    "reference/all-to-all-16": 1.49,
    "reference/rings-16": 1.26,
    "reference/ps-8x2": 0.5,
    "reference/pfc-victim": 0.88,
    "reference/moe-400g": 1.11,
    "reference/websearch-16": 0.78,
    "reference/all-to-all-12-50g": 1.06,
    "reference/three-tier-16": 1.0,
    "reference/large/rings-128": 61,
    "reference/large/all-to-all-64": 47,
    "reference/large/permutation-256": 112,
}
SMALL = [case for case in NS3_S if "large" not in case]
LARGE = [case for case in NS3_S if "large" in case]
RATIOS = ("times_ns3", "times_recorded")


def measure(what, *arguments, cores=1):
    probes = Path(__file__).resolve().with_name("benchmark_probes.py")
    return json.loads(python(probes, what, *arguments, cores=slice(cores)).printed)


def seconds(command, repeats, **options):
    def once():
        began = time.perf_counter()
        subprocess.run(
            command, check=True, capture_output=True, preexec_fn=held_to(slice(1)), **options
        )
        return time.perf_counter() - began

    return min(once() for _ in range(repeats))


def ns3_seconds(binary, cases):
    """Stock ns-3 runs no dependencies. Those cases take their recorded time, scaled as the rest."""
    recorded, timed = pd.Series(NS3_S)[cases], {}
    for case in cases if binary else ():
        scenario = difffabric.load(ROOT / case / "scenario.toml")
        if scenario.traffic.has_dependencies:
            continue
        with tempfile.TemporaryDirectory() as folder:
            for name, text in ns3_files(scenario, scenario.setting).items():
                Path(folder, name).write_text(text)
            libraries = os.environ | {"LD_LIBRARY_PATH": str(binary.parent.parent)}
            repeats = 3 if case in SMALL else 1
            timed[case] = seconds([binary, "config.txt"], repeats, cwd=folder, env=libraries)
    timed = pd.Series(timed, dtype=float).reindex(cases)
    scale = gmean((timed / recorded).dropna()) if binary else 1
    return pd.DataFrame({"ns3_s": timed.fillna(scale * recorded), "ns3_timed": timed.notna()})


def with_ratios(table, ms):
    """How many times as fast as ns-3 in this run, and as its recorded times."""
    recorded_s = pd.Series(NS3_S)[table.index]
    return table.assign(times_ns3=1000 * table["ns3_s"] / ms, times_recorded=1000 * recorded_s / ms)


def each(what, cases, **options):
    return pd.DataFrame([measure(what, ROOT / case, **options) for case in cases], cases)


def show(title, table, *averaged):
    print(f"\n## {title}\n{table.to_string(float_format='{:.4g}'.format)}")
    for column in averaged:
        print(f"geometric mean of {column}: {gmean(table[column]):.3g}", flush=True)


def against_ns3(binary, cases):
    table = ns3_seconds(binary, cases).join(each("one_run", cases))
    return with_ratios(table, table["run_ms"])


def small(binary):
    show("One sampled run", against_ns3(binary, SMALL), *RATIOS)


def large(binary):
    show("One sampled run, large cases", against_ns3(binary, LARGE), *RATIOS)


def sweep(binary):
    one, two = (each("sweep", SMALL, cores=cores) for cores in (1, 2))
    table = with_ratios(ns3_seconds(binary, SMALL).join(one), one["ms_a_setting"])
    table["two_cores"] = one["ms_a_setting"] / two["ms_a_setting"]
    show("A sweep of 256 random settings", table, *RATIOS, "two_cores")


def gradient(_):
    show("A gradient, in smooth runs", each("gradient", SMALL), "forward_runs")


def memory(_):
    rows = {f"{mb} MB": measure("gradient_memory", str(mb)) for mb in (2, 20, 200)}
    show("A gradient's memory, as an incast's messages grow", pd.DataFrame(rows).T)


def scale(_):
    rows = {name: measure("whole", name, cores=2) for name in ("dense-1024", "all-to-all-256")}
    show("Large examples on two cores", pd.DataFrame(rows).T)


def routing(_):
    rows = {kind: measure("whole", "dense-1024", kind) for kind in ("ecmp", "adaptive")}
    table = pd.DataFrame(rows, dtype=float).T
    table.loc["ratio"] = table.iloc[1] / table.iloc[0]
    show("dense-1024 under each routing", table)


def growth(_):
    table = pd.DataFrame([measure("grown", str(leaves)) for leaves in (16, 160)], dtype=float)
    table.loc["ratio"] = table.iloc[1] / table.iloc[0]
    show("Ten times the connections", table)


def messages(_):
    rows = [measure("small_messages", str(count)) for count in (20_000, 200_000)]
    table = pd.DataFrame(rows, dtype=float)
    table.loc["ratio"] = table.iloc[1] / table.iloc[0]
    show("Ten times the small messages, at one load", table)


def bound(_):
    show("A step against its operations and bytes", each("step_bound", [SMALL[3], *LARGE]))


def start(_):
    help_s = seconds([sys.executable, "-m", "difffabric", "--help"], repeats=5)
    print(f"\n## Start-up\ndifffabric --help: {help_s:.2f} s")


def huge(_):
    show("16,384 GPUs on two cores", pd.DataFrame([measure("whole", "dense-16384", cores=2)]))


def vmap(_):
    show("A user's vmap over 256 settings", each("vmapped", [SMALL[0], SMALL[3]]), "over_sweep")


def h100(_):
    print("\n## A step under a vmap of 4,096, compiled for an H100", flush=True)
    subprocess.run([sys.executable, Path(__file__).with_name("benchmark_h100.py")], check=True)


def ratios(release, probe):
    sources = {case: ROOT / case / "scenario.toml" for case in SMALL}
    tables = {k: benchmark_release.probed(release, probe, each) for k, each in sources.items()}
    table = pd.DataFrame({case: each.unstack() for case, each in tables.items()}).T
    show(probe, table, ("first_s", "ratio"), ("later_s", "ratio"))


def runs(release):
    ratios(release, "one_run")


def gradients(release):
    ratios(release, "one_gradient")


def tune(release):
    table = benchmark_release.tuned(release, "all-to-all", ("uncached_s", "cached_s"))
    show("all-to-all: tune", table)


def dense_tune(release):
    show("dense-1024: tune", benchmark_release.tuned(release, "dense-1024", ("uncached_s",)))


def moe_tune(release):
    source = ROOT / "experiments/data/moe-64-gpus.toml"
    show("64 GPUs: tune", benchmark_release.tuned(release, source, ("uncached_s",)))


def huge_run(release):
    show("dense-16384: a run", benchmark_release.probed(release, "only_run", "dense-16384"))


def by_name(*parts):
    return {each.__name__: each for each in parts}


BESIDE_RELEASE = by_name(runs, gradients, tune, dense_tune, moe_tune, huge_run)
PARTS = by_name(small, large, sweep, gradient, memory, scale, routing, growth, messages, bound)
PARTS |= by_name(start, huge, vmap)
ON_REQUEST = by_name(h100)

if __name__ == "__main__":
    every = PARTS | BESIDE_RELEASE | ON_REQUEST
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(every))
    parser.add_argument("--ns3", type=lambda path: Path(path).resolve(), help="HPCC's simulator")
    parser.add_argument("--release", type=lambda path: Path(path).resolve(), help="a checkout")
    given = parser.parse_args()
    if strays := set(given.parts) - set(every):
        parser.error(f"no part {', '.join(strays)}; there are {', '.join(every)}")
    if not given.release and set(given.parts) & set(BESIDE_RELEASE):
        parser.error(f"{', '.join(BESIDE_RELEASE)} need --release")
    print(measure("platform"))
    for part in given.parts or PARTS | (BESIDE_RELEASE if given.release else {}):
        every[part](given.release if part in BESIDE_RELEASE else given.ns3)
