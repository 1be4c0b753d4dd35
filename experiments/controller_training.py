"""A controller trained through the fabric, beside a tuned setting, a tuned hand-written controller,
and evolution strategies on the same network.

    python experiments/controller_training.py [--steps N] [--seeds N] [--out DIR]

All learn on the same 16 scenarios. They are judged on 24 others, on fabrics of other shapes, with
random marks. Reports and actions each take 50 us. Controllers begin from the tuned setting,
but for the last.
Evolution strategies get the gradient's CPU time, at the best of three step sizes on the first seed.
--out keeps what was trained, and trains nothing again that is there.
No packet-level run backs any of this.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import cma
import jax.numpy as jnp
import numpy as np
import pandas as pd
from trainees import evolved, log_cost, log_figures, reseeded, runs_of, timed

import difffabric
from difffabric import NeuralController, Scenario, Setting, fabric, traffic
from difffabric.control.knobs import KNOBS, THRESHOLDS
from difffabric.tuning import Unconstrained, train_controller
from difffabric.tuning.neural_controller import STEERABLE

SEEN = [(2, 6), (3, 4), (4, 3), (3, 5)]  # leaves, and hosts on each
UNSEEN = [(2, 8), (4, 4), (5, 3), (3, 6)]
GBPS, SIGMAS, GENERATIONS = 400, (0.01, 0.03, 0.1), 50


def scenario(seed, shapes):
    """An incast on 1 to 8 queue pairs a sender, an all-to-all and a ring, in a random order. Each
    takes 0.5 to 2 ms alone.
    """
    random = np.random.default_rng(seed)
    leaves, per_leaf = shapes[seed % len(shapes)]
    cluster = fabric.leaf_spine(
        leaves,
        per_leaf,
        spines=int(random.integers(2, per_leaf + 1)),
        gbps=GBPS,
        delay_us=random.choice([1, 2]),
        buffer_bytes=int(random.choice([12, 32])) * 2**20,
    )

    def some(least, most):
        hosts = random.permutation(leaves * per_leaf)[: random.integers(least, most + 1)]
        return hosts, 125 * GBPS * random.uniform(500, 2000)

    (receiver, *senders), incast_bytes = some(4, leaves * per_leaf)
    (peers, peer_bytes), (ring, ring_bytes) = some(5, 8), some(4, 8)
    incast = traffic.incast(senders, receiver, round(incast_bytes / len(senders)))
    phases = [
        traffic.striped(incast, int(random.integers(1, 9))),
        traffic.all_to_all(peers, round(peer_bytes)),
        traffic.all_reduce(ring, round(ring_bytes / 2)),
    ]
    ordered = traffic.sequence([phases[n] for n in random.permutation(len(phases))])
    return Scenario(cluster, ordered, name=f"shifting-{seed}", ecmp_seed=seed)


class TwoRegimes(difffabric.Controller):
    """Each device has a setting for congestion and one for calm. A port is congested by its queue,
    and a NIC by its CNPs. It moves the knobs that the network does, within the same ranges.
    """

    def __init__(self, numbers):
        self.numbers = np.asarray(numbers, np.float32)

    def act(self, readings, memory):
        (queue, cnps), (calm, congested) = self.numbers[:2], self.numbers[2:].reshape(2, -1)
        at_port, at_nic = readings.queue_kb > 100 * jnp.exp(queue), readings.cnps > jnp.exp(cnps)
        knobs = {}
        for name, low, high in zip(STEERABLE, calm, congested, strict=True):
            factor = jnp.exp(jnp.where(at_port if name in THRESHOLDS else at_nic, high, low))
            scale = GBPS / 100 if KNOBS[name].scales else 1
            knobs[name] = jnp.clip(
                readings.setting[name] * factor, *np.multiply(KNOBS[name].search, scale)
            )
        return knobs, memory


def searched(trainee_of, start, sigma, runs):
    """By CMA-ES. Each generation meets new marks, and the best generation's mean counts."""
    strategy, means = cma.CMAEvolutionStrategy(start, sigma, {"seed": 1, "verbose": -9}), [start]
    for generation in range(GENERATIONS):
        points, drawn = strategy.ask(), [run._replace(seed=100 + generation) for run in runs]
        strategy.tell(points, [log_cost(trainee_of(each), drawn) for each in points])
        means.append(strategy.result.xfavorite)
    return min(means, key=lambda each: log_cost(trainee_of(each), runs))


def best_setting(scenarios):
    """The tuner's best with no limits, and then CMA-ES from there on the very cost that counts."""
    limits = {"completion_us": None, "paused_us": None}
    tuned = difffabric.tune(scenarios, limits=limits, conditions=[], share=1).best
    knobs = Unconstrained.of(scenarios[0].replace(setting=tuned))
    return knobs.rounded(searched(knobs.rounded, knobs.encode(tuned), 0.7, runs_of(scenarios)))


def kept(path, make):
    if not path.exists():
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())


def trained(path, make):
    """A controller, and the CPU time that it took."""

    def saved():
        controller, seconds = make()
        controller.save(path.with_suffix(".safetensors"), force=True)
        return seconds

    seconds = kept(path.with_suffix(".json"), saved)
    return NeuralController.load(path.with_suffix(".safetensors")), seconds


def contenders(training, given, out):
    runs, start = runs_of(training), np.zeros(2 + 2 * len(STEERABLE))
    numbers = kept(out / "hand.json", lambda: searched(TwoRegimes, start, 0.7, runs).tolist())
    yield "hand-written, tuned", TwoRegimes(numbers), None
    sigmas = SIGMAS
    for seed in range(given.seeds):

        def by_gradient(period_us, seed=seed):
            untrained = NeuralController(period_us=period_us, seed=seed)
            options = {"steps": given.steps, "seed": seed}
            return trained(
                out / f"gradient-{period_us}-{seed}",
                lambda: timed(train_controller, untrained, training, **options),
            )

        def by_evolution(sigma, seconds, seed=seed):
            untrained, random = NeuralController(seed=seed), np.random.default_rng(seed)
            return trained(
                out / f"evolution-{round(100 * sigma)}-{seed}",
                lambda: (evolved(untrained, runs, sigma, seconds, random), seconds),
            )[0]

        controller, seconds = by_gradient(100)
        yield "by gradient", controller, seconds
        yield "by gradient, at a period of 1 ms", *by_gradient(1000)
        rivals = {sigma: by_evolution(sigma, seconds) for sigma in sigmas}
        sigmas = [min(rivals, key=lambda sigma: log_cost(rivals[sigma], runs))]
        yield "by evolution strategies", rivals[sigmas[0]], seconds


def main(given, out):
    training = [scenario(seed, SEEN) for seed in range(16)]
    setting = Setting.from_dict(kept(out / "fixed.json", lambda: best_setting(training).to_dict()))
    training = [each.replace(setting=setting) for each in training]
    unseen = [scenario(seed, UNSEEN).replace(setting=setting) for seed in range(100, 124)]
    runs, rows = reseeded(runs_of(unseen), 4), []
    fixed = log_figures(None, runs)

    def judge(name, controller, seconds=None, runs=runs):
        by_scenario = (log_figures(controller, runs) - fixed).groupby(lambda n: n % len(unseen))
        changes = by_scenario.mean()
        margins = (2.07 * changes.sem()).add_prefix("± ")  # 95%, over 24 scenarios
        rows.append({"name": name, **np.exp(changes.mean()), **margins, "cpu_s": seconds})
        print(rows[-1], flush=True)

    for each in contenders(training, given, out):
        judge(*each)
    untuned = [scenario(seed, SEEN) for seed in range(16)]
    from_defaults = [run._replace(setting=untuned[0].setting) for run in runs]
    judge("the NIC's defaults", None, runs=from_defaults)
    for seed in range(given.seeds):
        options = {"steps": given.steps, "seed": seed}
        train = partial(timed, train_controller, NeuralController(seed=seed), untuned, **options)
        found = trained(out / f"from-defaults-{seed}", train)
        judge("the NIC's defaults, with a controller by gradient", *found, from_defaults)
    print(f"\nOver the tuned setting, whose figures are {np.exp(fixed.mean()).round().to_dict()}")
    print(pd.DataFrame(rows).sort_values("name", kind="stable").round(3).to_string(index=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    difffabric.use_cache()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.out or Path(scratch)).mkdir(exist_ok=True)
        main(arguments, folder)
