"""The bundled policy: its training, and its times on jobs that were held out of it.

python experiments/sync_transfer.py [train] [table] [--out DIR]

`train` writes DIR/policies/polished, which is the bundled file. `table` judges the bundled one, and
beside it the policy before its polish, if DIR has that.
"""

import equinox as eqx
import jax
import numpy as np
import optax
from sync_results import comparison, gain, main, mean_time, show

from difffabric import load_job, sync
from difffabric.sync.env import episode

PAPER = load_job("rlp-paper")
RIVALS = ["asp", "k-idle", "k-busy"]
JOBS_A_SHAPE, ROUNDS = 5, 200
POLISH_ROUNDS, SPREAD, PATIENCE = 110, 0.35, 3.0


def training_jobs():
    """No count of workers and no model here is in the table. Rates and stragglers are random."""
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
        rate = between(0.06, 0.32)
        task = sync.Task.mlp(data, hidden, learning_rate=rate, target_accuracy=target)
        network = sync.IdealNetwork(between(2e5, 8e6), 100.0) if networked else None
        return sync.Job(cluster, task, network)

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


def shifted(policy, shift):
    """With other slopes of the best weight by each feature, another offset, and another wish to
    release every idle worker: a few of the numbers in the Q-network's last layer.
    """
    params = jax.tree.map(np.array, policy.params)
    kernel, bias = params["head"]["kernel"], params["head"]["bias"]
    kernel.get_value()[2 - len(shift) :, 1] += shift[:-2]
    bias.get_value()[[1, 3]] += shift[-2:]
    return eqx.tree_at(lambda each: each.params, policy, params)


def polished(policy, jobs):
    """Evolution strategies on whole runs' times. Q-learning sees thirty pushes ahead, and so not
    the lasting harm that large first steps do to a deep model.
    """
    random, shift = np.random.default_rng(0), np.zeros(policy.agent.inputs(2) + 2)
    adam = optax.adam(optax.linear_schedule(0.15, 0.01, POLISH_ROUNDS))
    state, usual_ms = adam.init(shift), np.array([800 * float(job.push_ms) for job in jobs])
    jobs, run = [jax.device_put(job) for job in jobs], jax.jit(episode.run)

    def log_time(job, shift, seed, most_ms):
        outcome = run(job, shifted(policy, shift), jax.random.key(seed), most_ms)
        return np.log(min(outcome.time_ms, most_ms) if outcome.reached else most_ms)

    for done in range(POLISH_ROUNDS):
        steps = SPREAD * random.standard_normal((len(jobs), len(shift)))
        trials = zip(jobs, steps, random.integers(2**31, size=len(jobs)), usual_ms, strict=True)
        times = np.array(
            [
                [log_time(job, shift + sign * step, seed, PATIENCE * ms) for sign in (1, -1)]
                for job, step, seed, ms in trials
            ]
        )
        usual_ms = np.minimum(usual_ms**0.8 * np.exp(0.2 * times.min(axis=1)), 1.05 * usual_ms)
        change, state = adam.update((times[:, 0] - times[:, 1]) @ steps, state)
        shift += np.asarray(change)
        print(done, times.mean().round(3), flush=True)
    return shifted(policy, shift)


def train(results):
    jobs = training_jobs()
    (learned,) = results.policies("general", jobs, seeds=(0,), rounds=ROUNDS).values()
    polished(learned, jobs).save(results.folder / "policies" / "polished", force=True)


def row(results, job, policies):
    best = results.searched(job, names=RIVALS, clusters=8, finalists=2)
    compared = comparison(job, [results.learned(job, "general", policies)], [best])
    figures = {"best baseline, ms": mean_time(compared, [compared.best()])}
    for name in policies:
        figures |= {f"{name}, ms": mean_time(compared, [name]), name: gain(compared, [name])}
    print(job.name, figures, flush=True)
    return figures


def table(results):
    policies = {"general": sync.Policy.load("general")}
    if (unpolished := results.folder / "policies" / "general" / "0").exists():
        policies["unpolished"] = sync.Policy.load(unpolished)
    show("Held-out jobs", {job.name: row(results, job, policies) for job in held_out_jobs()})


if __name__ == "__main__":
    main(__doc__, train, table)
