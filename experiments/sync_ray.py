"""Wall-clock times on Ray, against the simulator's forecast from the recorded step times.

python experiments/sync_ray.py [gradients] [local_steps] [--out DIR]

Each seed draws its own stragglers. The steps of its first rule's run are the only measurement that
the forecasts of all rules are given; their models and batches are not the real runs'.
"""

import numpy as np
import pandas as pd
from sync_results import best_pairs, main

from difffabric import load_job, sync
from difffabric.sync.comparison import judge
from difffabric.sync.env.cluster import STEPS_DRAWN
from difffabric.sync.env.episode import Candidate
from difffabric.sync.ray_server import pool

SEEDS, FORECASTS = range(4), 16


def _measured(job, served):
    """Each worker's log, repeated to one length, so that every forecast shares its compilation."""
    cluster = served.cluster()
    rows = [np.resize(row[np.isfinite(row)], STEPS_DRAWN) for row in cluster.measured_ms]
    return job.replace(cluster=cluster.replace(measured_ms=np.array(rows)), network=None)


def _runs(job, candidates, stretch):
    rows = []
    with pool(job) as workers:
        for seed in SEEDS:
            real = {
                name: workers.run(job.at_rate(rate), rule, seed=seed, stretch=stretch)
                for name, (rule, rate, _) in candidates.items()
            }
            measured = _measured(job, next(iter(real.values())))
            forecast = judge(measured, candidates, FORECASTS, 1000 + seed)
            means = forecast.groupby("policy")[["time_ms", "pushes"]].mean()
            for name, served in real.items():
                facts = (served.reached, served.time_ms, len(served.steps), served.server_ms)
                rows.append((name, seed, *facts, *means.loc[name]))
    columns = ["reached", "time_ms", "pushes", "server_ms", "forecast_ms", "forecast_pushes"]
    return pd.DataFrame(rows, columns=["policy", "seed", *columns])


def _show(runs):
    runs = runs.drop(columns=["seed", "device"]).groupby("policy", sort=False)
    table = runs.mean().assign(spread_ms=runs.time_ms.std())
    print(table.assign(ratio=table.time_ms / table.forecast_ms).round(2).to_string())


def gradients(results):
    """Four workers, of which one straggles, on the task of `rlp-paper`."""
    job = load_job("rlp-paper").with_workers(4)
    job = job.replace(cluster=job.cluster.replace(stragglers=1, straggler_chance=0.0))

    def runs():
        rate, best = job.task.learning_rate, next(iter(best_pairs(job).items()))
        learned = Candidate(results.policies("ray", job, seeds=(0,))["seed-0"], rate)
        candidates = {"asp": Candidate(sync.Protocol.named("asp"), rate), best[0]: best[1]}
        return _runs(job, candidates | {"learned": learned}, stretch=3.0)

    _show(results.table("ray/gradients", runs))


def local_steps(results):
    """The workers of `diloco-sites`, and the policy that `sync_gain.py sites` trains for it."""
    job = load_job("diloco-sites")

    def runs():
        rules = {"diloco": sync.Protocol.named("diloco")}
        rules["learned"] = results.policies(job.name, job)["seed-0"]
        candidates = {name: Candidate(rule, job.task.learning_rate) for name, rule in rules.items()}
        return _runs(job, candidates, stretch=1.5)

    _show(results.table("ray/local-steps", runs))


if __name__ == "__main__":
    main(__doc__, gradients, local_steps)
