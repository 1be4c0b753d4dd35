"""The policies trained on `rlp-paper`, on other jobs, with no retraining.

python experiments/sync_transfer.py [workers] [patterns] [tasks] [rates] [--out DIR]
"""

from sync_results import CLASSIC, Results, gain, mean_time, show

from difffabric import load_job, sync

job = load_job("rlp-paper")


def cluster(**effects):
    """The example's workers, with these effects for its stragglers."""
    return job.replace(cluster=job.cluster.replace(**{"straggler_chance": 0.0} | effects))


def task(data, hidden, target=job.task.target_accuracy):
    rate = job.task.learning_rate
    return job.replace(task=sync.Task.mlp(data, hidden, learning_rate=rate, target_accuracy=target))


JOBS = {
    "workers": {f"{count} workers": job.with_workers(count) for count in (2, 5, 8, 16, 32)},
    "patterns": {
        "heavy tails": cluster(tail=1.5),
        "mixed speeds": cluster(speeds=(1.0, 1.0, 0.5, 0.25)),
        "slow spells": cluster(spell_slowdown=4.0, spell_ms=50.0, between_spells_ms=150.0),
        "most straggle": cluster(straggler_chance=0.7),
    },
    "tasks": {
        **{f"{depth} hidden layers": task(job.task.data, [32] * depth) for depth in (0, 2, 3, 6)},
        "digits, to 95 percent": task("digits", [32], target=0.95),
    },
}

# At the example's rate nothing converges on these two, so they are run again at a quarter of it.
JOBS["rates"] = {
    "32 workers at 0.04": JOBS["workers"]["32 workers"].at_rate(0.04),
    "6 hidden layers at 0.04": JOBS["tasks"]["6 hidden layers"].at_rate(0.04),
}

results = Results(__doc__, list(JOBS))
ours = results.policies("learned", job)
for part in results.parts:
    rows = {}
    for name, other in JOBS[part].items():
        comparison = results.compare(name, other, ours, CLASSIC, tuned=False)
        rows[name] = {
            "learned, ms": mean_time(comparison, ours),
            "best of BSP, ASP, SSP, ms": mean_time(comparison, [comparison.best()]),
            "gain": gain(comparison, ours),
        }
    show(f"Other {part}", rows)
