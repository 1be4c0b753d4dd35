"""What the synchronization experiments share: policies and runs, kept in one folder.

Each script makes only what the folder lacks, so they reuse each other's work and resume after an
interruption. Delete the folder after changing the code or an example.
"""

import argparse
from pathlib import Path

import jax
import pandas as pd

from difffabric import sync
from difffabric.formats.settings import read_setting, write_setting
from difffabric.sync.env.episode import TUNING_EPISODES, Entrant, Purpose
from difffabric.sync.evaluation import search
from difffabric.sync.evaluation.ablations import ABLATIONS, Ablated
from difffabric.sync.evaluation.baselines import catalog
from difffabric.sync.evaluation.comparison import Comparison
from difffabric.sync.evaluation.judging import judge
from difffabric.writing import write_csv

SEEDS = (0, 1, 2)  # of training
CLUSTERS, CLUSTER_SEED = 64, 2020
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

    def policies(self, name, job, seeds=SEEDS, **options):
        """A policy for each training seed, by name."""
        folders = {f"{name}-{seed}": self.folder / "policies" / name / str(seed) for seed in seeds}
        if not all(folder.exists() for folder in folders.values()):
            checkpoint = self.folder / "policies" / f"{name}.safetensors"
            trained = sync.train(job, seed=seeds, checkpoint=checkpoint, **options)
            trained.history.to_csv(checkpoint.with_suffix(".csv"))
            for folder, setting in zip(folders.values(), trained.settings, strict=False):
                write_setting(folder / "setting.toml", setting, force=True)
            for folder, policy in zip(folders.values(), trained.policies, strict=True):
                policy.save(folder, force=True)
        return {each: sync.Policy.load(folder) for each, folder in folders.items()}

    def setting(self, policy, job):
        """The DCQCN setting that was co-designed with this policy."""
        name, _, seed = policy.rpartition("-")
        return read_setting(self.folder / "policies" / name / seed, job.network.scenario)

    def runs(self, job, group, entrants):
        """The runs of `entrants()` on the unseen clusters."""

        def make():
            found = entrants()
            about = [(name, each.learning_rate, each.parameter) for name, each in found.items()]
            about = pd.DataFrame(about, columns=["policy", "learning_rate", "parameter"])
            return judge(jax.device_put(job), found, CLUSTERS, CLUSTER_SEED).merge(about)

        return self.table(f"runs/{job.name}/{group}", make)

    def shared_rate(self, job, names=CLASSIC):
        """These baselines at the job's own learning rate."""
        rate, baselines = job.task.learning_rate, catalog(job.cluster.workers, names)
        entrants = {name: each.at(rate, each.usual) for name, each in baselines.items()}
        return self.runs(job, "+".join(names), lambda: entrants)

    def searched(self, job, how=search.best_pairs, names=None, clusters=TUNING_EPISODES, **options):
        """What a search finds on clusters of its own. Its names end in `-tuned`."""
        keys = Purpose.TUNING.keys(CLUSTER_SEED, clusters)

        def entrants():
            found = how(jax.device_put(job), catalog(job.cluster.workers, names), keys, **options)
            return {f"{name}-tuned": each for name, each in found.items()}

        return self.runs(job, how.__name__, entrants)

    def learned(self, job, group, policies, ablations=()):
        """The policies; and with each ablation, as `NAME/ABLATION`."""
        entrants = {
            name + f"/{ablation}" * (ablation in ABLATIONS): Entrant(
                Ablated.of(policy, ablation), job.task.learning_rate
            )
            for ablation in ("whole", *ablations)
            for name, policy in policies.items()
        }
        return self.runs(job, group, lambda: entrants)


def comparison(job, learned, baselines):
    """Tables of runs as one `Comparison`. It has no rules, so no timelines."""
    runs = pd.concat([*learned, *baselines], ignore_index=True)
    entrants = {
        row.policy: Entrant(None, row.learning_rate, row.parameter)
        for row in runs.drop_duplicates("policy").itertuples()
    }
    names = tuple(pd.concat(baselines).policy.unique())
    return Comparison(job, CLUSTER_SEED, entrants, names, runs)


def gain(compared, policies, among=None):
    """How many times as fast `policies` are as the best of `among`, with the 95% interval."""
    best = compared.best(among)
    return "{:.2f} ({:.2f}-{:.2f}) over {}".format(*compared.speedup(policies, best), best)


def gain_over_ablation(compared, policies, ablation):
    """The same over the policies' own ablations, whose seeds count by their mean."""
    runs = compared.runs[compared.runs.policy.str.endswith(f"/{ablation}")]
    mean = runs.groupby("cluster", as_index=False).time_ms.mean().assign(policy=ablation)
    both = pd.concat([compared.runs, mean], ignore_index=True)
    entrants = compared.entrants | {ablation: None}
    return gain(Comparison(compared.job, CLUSTER_SEED, entrants, (ablation,), both), policies)


def mean_time(compared, policies):
    """Their mean in ms, and the share of their runs that missed the target, if any did."""
    runs = compared.runs[compared.runs.policy.isin(list(policies))]
    missed = 1 - runs.reached.mean()
    return f"{runs.time_ms.mean():.4g}" + f" ({missed:.1%} missed)" * bool(missed)


def show(title, rows):
    print(f"\n{title}\n{pd.DataFrame(rows).T.fillna('').to_string()}\n", flush=True)


def show_runs(compared):
    mix = compared.runs.groupby("policy")[["released_nobody", "mean_busy", "mean_weight"]].mean()
    table = compared.table.merge(mix.reset_index()).drop(columns=["median_ms", "diverged"])
    print(f"\n{compared.job.name}\n{table.round(2).to_string(index=False)}\n", flush=True)
