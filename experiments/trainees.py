"""What neural_law.py and controller.py share: scoring a law or a controller by sampled runs, and
training it with no gradient.
"""

import time

import jax
import numpy as np
import optax
import pandas as pd
from jax.flatten_util import ravel_pytree

import difffabric
from difffabric import batch
from difffabric.control.laws import law_of
from difffabric.engine.padding import padded
from difffabric.tuning.objectives import extrapolated

PAIRS, LIMIT_US = 4, 50_000.0


def runs_of(scenarios):
    """In one size, so that all share a program."""
    models = padded([difffabric.build(each) for each in scenarios])
    return [
        batch.Run(model._replace(limit_us=np.float32(LIMIT_US)), each.setting, place)
        for place, (model, each) in enumerate(zip(models, scenarios, strict=True))
    ]


def log_figures(trainee, runs):
    """A row for each run. The trainee is a law, a controller, a setting or None."""
    is_law = isinstance(trainee, difffabric.RateLaw)
    if not is_law:
        part = "setting" if isinstance(trainee, difffabric.Setting) else "controller"
        runs = [run._replace(**{part: trainee}) for run in runs]
    results = batch.run_many(runs, trainee if is_law else law_of("sampled"))
    ended = [extrapolated(run.model, each) for run, each in zip(runs, results, strict=True)]
    names = "cost_us", "completion_us"
    return pd.DataFrame({name: np.log([getattr(each, name) for each in ended]) for name in names})


def log_cost(trainee, runs):
    return log_figures(trainee, runs)["cost_us"].mean()


def reseeded(runs, times):
    """With marks that no training has met."""
    return [run._replace(seed=2**31 + seed) for seed, run in enumerate(runs * times)]


def evolved(trainee, runs, sigma, seconds, random):
    """Antithetic evolution strategies with Adam (Salimans et al. 2017), for so much CPU time.

    As in training by gradient, the rate falls, and the best of eleven checks counts.
    """
    weights, unravel = ravel_pytree(trainee)
    optimizer, unravel = optax.scale_by_adam(), jax.jit(unravel)
    state, update = optimizer.init(weights), jax.jit(optimizer.update)
    checked = [(log_cost(jax.device_get(unravel(weights)), runs), trainee)]
    began = time.process_time()
    while (done := (time.process_time() - began) / seconds) < 1:
        noise, rises = random.standard_normal((PAIRS, len(weights)), np.float32), []
        for each in noise:
            drawn = [runs[random.integers(len(runs))]._replace(seed=random.integers(2**30))]
            up, down = (jax.device_get(unravel(weights + s * sigma * each)) for s in (1, -1))
            rises.append(log_cost(up, drawn) - log_cost(down, drawn))
        step, state = update(np.float32(rises / (np.abs(rises).mean() + 1e-9)) @ noise, state)
        weights -= sigma / 3 * (0.05 + 0.95 * np.cos(done * np.pi / 2) ** 2) * step
        if (time.process_time() - began) / seconds >= len(checked) / 10:
            latest = jax.device_get(unravel(weights))
            checked.append((log_cost(latest, runs), latest))
    return min(checked, key=lambda each: each[0])[1]


def timed(train, *arguments, **options):
    """What it trains, and its CPU time after the first step, which compiles."""
    ticks = []
    trained, _ = train(*arguments, **options, progress=lambda _: ticks.append(time.process_time()))
    return trained, (ticks[-1] - ticks[0]) * len(ticks) / (len(ticks) - 1)
