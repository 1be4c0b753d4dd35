"""Slopes where messages wait for one another, and share bottlenecks.

    python experiments/gradient_dependent.py

The figure is the stable gradient of the completion time by all messages' size, over the slope of
sampled runs at 20% more and less, on 16 seeds. Each case runs under three settings.
"""

import jax
import numpy as np
import pandas as pd
from scipy.stats import gmean

import difffabric
from difffabric import Scenario, Traffic, batch, fabric, traffic
from difffabric.control.laws import law_of
from difffabric.engine.padding import padded
from difffabric.tuning import starts

STEP, SEEDS = 0.2, 16


def chains(senders, length, seed, depth=1):
    """Each sender's messages wait for one another, and all go to one host."""
    count, random = senders * length, np.random.default_rng(seed)
    after = [[n - depth * senders] if n >= depth * senders else [] for n in range(count)]
    sizes = random.uniform(0.5e6, 4e6, count).round()
    return Traffic.of(1 + np.arange(count) % senders, 0, sizes, after=after)


def cases():
    star, tiers = fabric.star(9), fabric.leaf_spine(3, 4, spines=2)
    spread = [0, 4, 8, 1, 5, 9]
    background = traffic.incast([7, 8], 0, 40e6)
    return {
        "chains of 2, four senders": Scenario(star, chains(4, 2, 0)),
        "chains of 8, four senders": Scenario(star, chains(4, 8, 1)),
        "chains of 16, two senders": Scenario(star, chains(2, 16, 2)),
        "a chain beside long flows": Scenario(star, [chains(1, 12, 3), background]),
        "incasts in sequence": Scenario(star, traffic.repeat(traffic.incast(8, 8, 2e6), 3)),
        "parameter server": Scenario(
            tiers, traffic.parameter_server(range(2, 10), [0, 1], 4e6, iterations=2, jitter_us=300)
        ),
        "ring across leaves": Scenario(tiers, traffic.all_reduce(spread, 12e6)),
        "two rings": Scenario(
            tiers, [traffic.all_reduce(spread, 12e6), traffic.all_reduce([2, 6, 10, 3], 12e6)]
        ),
        "tree": Scenario(tiers, traffic.all_reduce(spread, 12e6, algorithm="tree")),
        "a pipeline of depth 3": Scenario(star, chains(2, 18, 4, depth=3)),
    }


def with_sizes(model, factor):
    return model._replace(schedule=model.schedule.replace(bytes=factor * model.schedule.bytes))


@jax.jit
@jax.grad
def slope(factor, model, setting):
    return difffabric.run(with_sizes(model, factor), setting, 0, "smooth").completion_us


def sampled_slope(model, setting):
    sized = [with_sizes(model, np.float32(1 + step)) for step in (STEP, -STEP)]
    runs = [batch.Run(each, setting, seed) for each in sized for seed in range(SEEDS)]
    times_us = [each.completion_us for each in batch.run_many(runs, law_of("sampled"))]
    return np.subtract(*np.reshape(times_us, (2, -1)).mean(axis=1)) / (2 * STEP)


if __name__ == "__main__":
    difffabric.use_cache()
    scenarios, rows = cases(), {}
    models = padded([difffabric.build(each, pool_scale=4) for each in scenarios.values()])
    for (name, scenario), model in zip(scenarios.items(), models, strict=True):
        settings = {"defaults": scenario.setting, "quick": starts.usual(scenario)[0]}
        settings["PFC alone"] = difffabric.Setting.preset("pfc-only", scenario)
        rows[name] = {
            label: float(slope(1.0, model, setting)) / sampled_slope(model, setting)
            for label, each in settings.items()
            for setting in [jax.tree.map(np.float32, each)]
        }
    table = pd.DataFrame(rows).T
    print(table.round(2).to_string())
    print("typical factor:", gmean(np.maximum(table.abs(), 1 / table.abs())).round(2))
