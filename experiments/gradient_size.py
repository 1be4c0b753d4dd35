"""Is the stable gradient finite, and of a sensible size, for any setting, law and length?

    python experiments/gradient_size.py [--cases N] [LAW...]

Each seed gives a fabric, incasts of 1 ms to 1 s, and a setting: from the searched ranges, from far
beyond them, or the defaults under low thresholds. The figure is the log cost's steepest slope by
the log of a knob.
"""

import argparse

import jax
import numpy as np
import pandas as pd

import difffabric
from difffabric import Scenario, Traffic, batch, fabric
from difffabric.control.laws import LAW_KNOBS, LAWS, law_of
from difffabric.engine.padding import padded
from difffabric.tuning.objectives import Objective, WeightedLoss


def scenario(seed, law, longest_us=1e6):
    random = np.random.default_rng(seed)
    gbps, count = random.choice([25, 100, 200, 400]), random.integers(2, 9)
    options = {"delay_us": random.choice([1, 1, 5]), "buffer_bytes": random.choice([4, 32]) * 2**20}
    cluster = fabric.leaf_spine(2, 4, spines=1, gbps=gbps, **options)
    dst = random.choice(random.choice(8, random.integers(1, 3)), count)
    shares = random.uniform(0.5, 1.5, count) if seed % 3 else np.ones(count)
    lasts_us = np.exp(random.uniform(np.log(1000), np.log(longest_us)))
    sizes = (shares * lasts_us * 125 * gbps / count).round()
    src = (dst + random.integers(1, 8, count)) % 8
    given = Scenario(cluster, Traffic.of(src, dst, sizes, queue_pair=np.arange(count)))
    usual = given.setting.overlaid({"law": law}, given)
    knobs = {}
    for name, knob in LAW_KNOBS[law].items():
        if knob.search and (seed % 2 == 0 or random.random() < 0.3):
            low, high = np.multiply(knob.search, gbps / 100 if knob.scales else 1)
            value = low * (high / low) ** random.random() if low else random.uniform(low, high)
            beyond = np.exp(random.normal(0, 2)) if seed % 4 == 2 else 1
            knobs[name] = np.clip(value * beyond, *knob.limits)
    if seed % 2:
        knobs |= {"kmin_kb": np.exp(random.uniform(0, 5)), "pmax": random.uniform(0.1, 1)}
    knobs["kmax_kb"] = min(knobs.get("kmin_kb", usual.kmin_kb) * random.choice([1, 3, 10]), 1e7)
    return given.replace(setting=usual.replace(**knobs), limit_us=max(1.5 * lasts_us, 5e4))


def steepest_slopes(scenarios):
    """Of each. A run that meets its time limit counts with the cost that its pace suggests."""
    models, weights = padded([*map(difffabric.build, scenarios)]), Objective.of().weights
    runs = [batch.Run(m, s.setting, 0, weights) for m, s in zip(models, scenarios, strict=True)]
    found = batch.gradients(WeightedLoss(()), runs, law_of("smooth", scenarios[0].setting))
    elasticities = (
        jax.tree.map(np.multiply, each.by["setting"], run.setting)
        for each, run in zip(found, runs, strict=True)
    )
    return np.array([np.abs(jax.tree.leaves(each)).max() for each in elasticities])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("laws", nargs="*", default=[*LAWS])
    parser.add_argument("--cases", type=int, default=100)
    arguments = parser.parse_args()
    difffabric.use_cache()
    for name in arguments.laws:
        slopes = pd.Series(steepest_slopes([scenario(n, name) for n in range(arguments.cases)]))
        figures = {"finite": np.isfinite(slopes).sum(), "over 100": (slopes > 100).sum()}
        figures |= {"median": slopes.median(), "most": slopes.max(), "at seed": slopes.idxmax()}
        print(name, pd.Series(figures).round(2).to_dict(), flush=True)
