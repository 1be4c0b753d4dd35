"""The bundled policy: its training, and its times on jobs that were held out of it.

python experiments/sync_transfer.py [train] [table] [--out DIR]

`train` writes DIR/policies/general/0, which is the bundled file. `table` judges the bundled one.
"""

import numpy as np
from sync_results import against, best_pairs, gain, main, mean_ms

from difffabric import load_job, sync
from difffabric.sync import search
from difffabric.sync.baselines import Baseline
from difffabric.sync.env.episode import Purpose

PAPER = load_job("rlp-paper")
JOBS_A_SHAPE, ROUNDS = 5, 100


def training_jobs():
    """No count of workers and no model here is in the table. Stragglers are random, and each rate
    lies at random around the best one of the policy's baseline.
    """
    rng, mnist = np.random.default_rng(0), sync.Dataset.named("mnist")
    coarse, fine = mnist.pooled(4), mnist.pooled(2)
    shapes = [  # workers, data, hidden layers, target, whether a network lies between
        (3, fine, [48], 0.88, False),
        (6, coarse, [], 0.77, False),
        (9, coarse, [24] * 5, 0.72, False),
        (11, fine, [40] * 4, 0.86, False),
        (12, fine, [24], 0.87, True),
        (28, coarse, [48, 48], 0.8, False),
    ]

    def between(low, high):
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    def job(workers, data, hidden, target, networked):
        cluster = sync.Cluster(
            workers,
            jitter_ms=between(0.03, 0.3),
            tail=float(rng.choice([np.inf, np.inf, 2.0])),
            speeds=(1.0, 1.0, float(rng.choice([1, 1, 0.4]))),
            straggler_chance=float(rng.choice([0, 0.2, 0.5])),
            sleep_ms=between(1, 4),
            sleep_jitter_ms=between(0.3, 2),
            spell_slowdown=float(rng.choice([1, 1, 3])),
            spell_ms=20.0,
            between_spells_ms=80.0,
            server_ms=0.0 if networked or rng.random() < 0.7 else between(0.1, 0.6),
        )
        task = sync.Task.mlp(data, hidden, target_accuracy=target)
        network = sync.IdealNetwork(between(2e5, 8e6), 100.0) if networked else None
        made, baseline = sync.Job(cluster, task, network), {"": Baseline("asp", weights="adaptive")}
        (tuned,) = search.tune(made, baseline, Purpose.TUNING.keys(0, 6)).values()
        return made.at_rate(tuned.learning_rate * between(0.7, 1.4))

    return [job(*shape) for shape in shapes for _ in range(JOBS_A_SHAPE)]


def held_out_jobs():
    """Variations of `rlp-paper`, all at its learning rate."""

    def cluster(**effects):
        return PAPER.replace(cluster=PAPER.cluster.replace(**{"straggler_chance": 0.0} | effects))

    def task(data, hidden, target=PAPER.task.target_accuracy):
        return PAPER.replace(task=sync.Task.mlp(data, hidden, target_accuracy=target))

    jobs = {
        "rlp-paper": PAPER,
        **{f"{count} workers": PAPER.with_workers(count) for count in (32, 16, 8, 5, 2)},
        "heavy tails": cluster(tail=1.5),
        "mixed speeds": cluster(speeds=(1.0, 1.0, 0.5, 0.25)),
        "slow spells": cluster(spell_slowdown=4.0, spell_ms=50.0, between_spells_ms=150.0),
        "most straggle": cluster(straggler_chance=0.7),
        **{f"{depth} hidden layers": task(PAPER.task.data, [32] * depth) for depth in (0, 2, 3, 6)},
        "digits": task("digits", [32], target=0.95),
    }
    return [job.replace(name=name) for name, job in jobs.items()]


def train(results):
    results.policies("general", training_jobs(), seeds=(0,), rounds=ROUNDS)


def _figures(job):
    compared = against(job, {"general": sync.Policy.load("general")}, best_pairs(job))
    best, (row,) = compared.best(), compared.at_best_rates
    return {
        "baseline": f"{best}, {mean_ms(compared, [best])} ms",
        "general": f"{mean_ms(compared, [row])} ms at {compared.candidates[row].learning_rate:.2g}",
        "gain": gain(compared, best),
        "ratio": compared.speedup(row, best)[0],
        "at the job's rate": compared.speedup("general", best)[0],
    }


def table(results):
    ratios = [
        results.row(f"transfer/{job.name}", lambda job=job: _figures(job)).ratio
        for job in held_out_jobs()
    ]
    print(f"Least {min(ratios):.3f}; geometric mean {np.exp(np.log(ratios).mean()):.3f}")


if __name__ == "__main__":
    main(__doc__, train, table)
