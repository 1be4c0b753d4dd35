"""The default learner against the best tuned baseline, and against its constants fitted by CMA-ES.

python experiments/sync_gain.py [paper order spells star changing shared sites] [--out DIR]
"""

from dataclasses import replace

import jax
import numpy as np
from sync_results import (
    CLUSTER_SEED,
    CLUSTERS,
    ablated_gain,
    against,
    best_pairs,
    gain,
    main,
    mean_ms,
)

from difffabric import load_job
from difffabric.sync import search
from difffabric.sync.env.episode import Candidate


def figures(results, job, clusters):
    """The baseline is the best of a search of its own, and of the one that training began with."""
    policies, pairs = results.policies(job.name, job), best_pairs(job)
    begun = policies["seed-0"].baseline
    rate = job.task.learning_rate * begun.rate_factor
    pairs["the policy's+start"] = Candidate(replace(begun, rate_factor=1.0), rate, begun.parameter)
    best = against(job, {}, pairs, clusters).best()
    fitted = search.fitted(jax.device_put(job), pairs[best], CLUSTER_SEED)
    compared = against(job, policies, {best: pairs[best], "fitted": fitted}, clusters)
    return {
        "policies, ms": mean_ms(compared, compared.at_best_rates),
        "baseline": f"{best}, {pairs[best].parameter}, at {pairs[best].learning_rate:.3g}",
        "its local steps, and the fitted": f"{_local(pairs[best])}; {_local(fitted)}",
        "baseline and fitted, ms": mean_ms(compared, [best, "fitted"]),
        "over the baseline": gain(compared, best),
        "over fitted": gain(compared, "fitted"),
    } | {f"with the baseline's {k}": ablated_gain(compared, k, best) for k in compared.powers}


def _local(candidate):
    return np.round(candidate.rule.local or (), 2)


def _show(results, job, clusters=CLUSTERS):
    results.row(f"gain/{job.name}", lambda: figures(results, job, clusters))


def paper(results):
    _show(results, load_job("rlp-paper"))


def order(results):
    _show(results, load_job("rlp-order"))


def spells(results):
    job = load_job("rlp-order")
    cluster = job.cluster.replace(server_ms=1.2, spell_slowdown=5.0)
    _show(results, job.replace(cluster=cluster, name="slow-spells"))


def star(results):
    _show(results, load_job("ps-on-fabric"))


def changing(results):
    _show(results, load_job("ps-changing"))


def shared(results):
    _show(results, load_job("ps-shared-fabric"))


def sites(results):
    _show(results, load_job("diloco-sites"), clusters=64)


if __name__ == "__main__":
    main(__doc__, paper, order, spells, star, changing, shared, sites)
