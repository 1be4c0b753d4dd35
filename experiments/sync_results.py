"""What the synchronization experiments share: policies and tables, kept in one folder.

Each script makes only what the folder lacks, so it resumes after an interruption. Delete the folder
after changing the code or an example.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import jax
import pandas as pd

from difffabric import sync, use_cache
from difffabric.sync import search
from difffabric.sync.baselines import catalog
from difffabric.sync.comparison import Comparison, judge
from difffabric.sync.env.episode import TUNING_EPISODES, Purpose
from difffabric.writing import write_csv

SEEDS = (0, 1, 2)  # of training
CLUSTERS, CLUSTER_SEED = 128, 2020
CLASSIC = ["bsp", "asp", "ssp-2", "ssp-5", "ssp-8"]


def main(description, *parts):
    """Runs the parts that the command line names, or all. Each is a function of `Results`."""
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(named))
    parser.add_argument("--out", type=Path, default=Path("sync-results"), metavar="DIR")
    arguments = parser.parse_args()
    if strangers := set(arguments.parts) - set(named):
        parser.error(f"no part {min(strangers)!r}; choose from {', '.join(named)}")
    use_cache()
    for name in arguments.parts or named:
        named[name](Results(arguments.out))


class Results:
    def __init__(self, folder):
        self.folder = Path(folder)

    def table(self, name, make):
        """The stored table of this name; `make()` if there is none yet."""
        if not (file := self.folder / f"{name}.csv").exists():
            write_csv(file, make().assign(device=jax.devices()[0].device_kind), force=True)
        return pd.read_csv(file)

    def row(self, name, make):
        """Prints the stored figures of this name; `make()` if there are none yet."""
        row = self.table(name, lambda: pd.DataFrame([make()])).iloc[0]
        print(f"\n{name}\n{row.to_string()}", flush=True)
        return row

    def policies(self, name, job, seeds=SEEDS, **options):
        """A policy for each training seed, by name."""
        folders = {f"seed-{seed}": self.folder / "policies" / name / str(seed) for seed in seeds}
        if not all(folder.exists() for folder in folders.values()):
            trained = sync.train(job, seed=seeds, **options)
            print(trained, trained.verdicts, sep="\n", flush=True)
            for folder, policy in zip(folders.values(), trained.policies, strict=True):
                policy.save(folder, force=True)
        return {each: sync.Policy.load(folder) for each, folder in folders.items()}


def best_pairs(job):
    """The search of `compare`, over every release rule and weight rule."""
    keys = Purpose.TUNING.keys(CLUSTER_SEED, TUNING_EPISODES)
    return search.best_pairs(jax.device_put(job), catalog(job), keys)


def against(job, policies, baselines, clusters=CLUSTERS, tuned=True):
    """`compare`, with just these candidates for baselines. If they are `tuned`, so are the
    policies' rates.
    """
    runs = judge(jax.device_put(job), baselines, clusters, CLUSTER_SEED)
    theirs = Comparison(job, CLUSTER_SEED, baselines, [], tuple(baselines), runs, tuned)
    return sync.compare(job, policies, episodes=clusters, seed=CLUSTER_SEED, baselines=theirs)


def mean_ms(compared, names):
    """Each one's mean, and the share of their runs that missed the target, if any did."""
    table = compared.table.set_index("policy").loc[list(names)]
    missed = 1 - table.reached.mean()
    return ", ".join(f"{ms:.4g}" for ms in table.time_ms) + f" ({missed:.1%} missed)" * bool(missed)


def gain(compared, over):
    """How many times as fast the policies are as this baseline, with the 95% interval."""
    return "{:.2f} ({:.2f} to {:.2f})".format(*compared.speedup(compared.at_best_rates, over))


def ablated_gain(compared, power, over):
    """The same, with one of the policies' powers left to that baseline."""
    runs = pd.concat([compared.ablated(power, over), compared.runs[compared.runs.policy == over]])
    candidates = {name: compared.candidates[name] for name in (*compared.policies, over)}
    return gain(replace(compared, candidates=candidates, baselines=(over,), runs=runs), over)
