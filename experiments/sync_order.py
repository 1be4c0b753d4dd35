"""The search for a setup in which the baselines come out in the RLP paper's order.

python experiments/sync_order.py [small] [wide] [--out DIR]

No learned policy takes part. A setup qualifies if every run reaches the target, ASP is slower
than BSP, and BSP is slower than the best SSP. Of those, the nearest to the paper's ratios wins.
"""

from itertools import product

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from sync_results import CLASSIC, main

from difffabric import batch, load_job, sync
from difffabric.sync.baselines import catalog
from difffabric.sync.env import episode

PAPER_RATIOS = np.array([1.86, 1.56]) / 1.44  # ASP's and BSP's time over the best SSP's
RATES, SLEEPS, SERVER_MS = (0.08, 0.16), (1.0, 0.25), (0.0, 1.5, 3.0, 4.5)
MOST_PUSHES = 2500  # at the server's pace, or 1 ms each; a run that needs more has missed
PAPER = load_job("rlp-paper")


def _run(member, job):
    (rate, sleep, server_ms), protocol, key = member
    cluster = job.cluster
    job = eqx.tree_at(
        lambda job: (job.cluster.sleep_ms, job.cluster.sleep_jitter_ms, job.cluster.server_ms),
        job.at_rate(rate),
        (sleep * cluster.sleep_ms, sleep * cluster.sleep_jitter_ms, server_ms),
    )
    return episode.run(job, protocol, key, MOST_PUSHES * jnp.maximum(server_ms, 1.0))[:2]


def _grid(task, clusters, rates=RATES, sleeps=SLEEPS):
    job = PAPER.replace(task=task, time_cap_ms=MOST_PUSHES * max(SERVER_MS))
    protocols = {
        name: each.at(1, each.usual).rule for name, each in catalog(PAPER, CLASSIC).items()
    }
    columns = ["rate", "sleep", "server_ms", "policy", "cluster"]
    runs = pd.DataFrame(
        product(rates, sleeps, SERVER_MS, CLASSIC, range(clusters)), columns=columns
    )
    members = (
        tuple(runs[name].to_numpy() for name in columns[:3]),
        batch.stack([protocols[name] for name in runs.policy]),
        episode.Purpose.TUNING.keys(1, clusters)[runs.cluster.to_numpy()],
    )
    time_ms, reached = batch.spread(_run, members, job)
    return runs.assign(time_ms=time_ms, reached=reached)


def ranked(runs):
    setups = runs.groupby(["rate", "sleep", "server_ms"])
    table = runs.pivot_table("time_ms", ["rate", "sleep", "server_ms"], "policy")
    table["reached"] = setups.reached.mean()
    ratios = table[["asp", "bsp"]].div(table[CLASSIC[2:]].min(axis=1), axis=0)
    table[["asp/ssp", "bsp/ssp"]] = ratios
    table["qualifies"] = (table.reached == 1) & (ratios.asp > ratios.bsp) & (ratios.bsp > 1)
    table["distance"] = np.abs(np.log(ratios / PAPER_RATIOS)).sum(axis=1)
    return table.sort_values(["qualifies", "distance"], ascending=[False, True])


def _show(runs):
    print(ranked(runs).round(2).to_string())


def small(results):
    """The model of `rlp-paper`."""
    _show(results.table("order/small", lambda: _grid(PAPER.task, 16)))


def wide(results):
    """One of the paper's own models: whole images, and a layer of 256."""
    _show(
        results.table("order/wide", lambda: _grid(sync.Task.mlp("mnist", [256]), 3, [0.16], [1.0]))
    )


if __name__ == "__main__":
    main(__doc__, small, wide)
