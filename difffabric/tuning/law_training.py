"""`train_law`: a rate law's arrays, trained through the fabric."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

from difffabric import batch
from difffabric.control.law import RateLaw
from difffabric.engine.build import build, per_port
from difffabric.engine.padding import padded
from difffabric.errors import InputError
from difffabric.scenario import Scenario
from difffabric.tuning.objectives import Objective, ObjectiveSpec, WeightedLoss

_PATIENCE = 3  # a run is cut off at this many times its time under the law that was given


class TrainedLaw(NamedTuple):
    """`history` has each step's mean log objective, less that under the law that was given."""

    law: RateLaw
    history: pd.Series


def train_law(
    law: RateLaw,
    scenarios: Sequence[Scenario],
    *,
    steps: int = 200,
    batch_size: int = 4,
    optimizer: optax.GradientTransformation | None = None,
    objective: ObjectiveSpec = "cost_us",
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
) -> TrainedLaw:
    """Train every array that the law holds, such as a Flax module's, on random batches.

    Switches mark by each scenario's own setting. Each run's gradient is scaled to a norm of 1, so
    that no one run decides a step. The default optimizer is Adam, falling from a rate of 0.01.
    """
    if not jax.tree.leaves(law):
        raise InputError(f"{law!r} holds no arrays to train; `tune` is for a law's knobs")
    if steps < 1 or batch_size < 1:
        raise InputError("training needs at least one step, and one scenario in a batch")
    law = jax.tree.map(np.asarray, law)  # a weak type would turn strong, and compile again
    wanted, random, count = Objective.of(objective), np.random.default_rng(seed), len(scenarios)
    slopes_of = partial(batch.gradients, WeightedLoss(wanted.customs), by=("law",))
    models = padded([*map(build, scenarios)])
    runs = [
        batch.Run(model, per_port(each, each.setting), place, wanted.weights)
        for place, (model, each) in enumerate(zip(models, scenarios, strict=True))
    ]
    before = slopes_of(runs, law)
    runs = [
        run._replace(model=run.model._replace(limit_us=_PATIENCE * first.elapsed_us))
        for run, first in zip(runs, before, strict=True)
    ]
    optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(0.01, steps, 0.05))

    @jax.jit
    def update(law: RateLaw, state: Any, gradients: list[RateLaw]) -> tuple[Any, Any]:
        mean = jax.tree.map(lambda *each: sum(each) / len(each), *map(_of_norm_1, gradients))
        changes, state = optimizer.update(mean, state, law)
        return optax.apply_updates(law, changes), state

    state, losses = optimizer.init(law), []
    for step in range(steps):
        chosen = random.choice(count, batch_size, replace=batch_size > count)
        seeds = random.integers(2**31, size=batch_size).tolist()
        found = slopes_of(
            [runs[n]._replace(seed=s) for n, s in zip(chosen, seeds, strict=True)], law
        )
        law, state = update(law, state, [each.by["law"] for each in found])
        losses.append(
            np.mean([each.loss - before[n].loss for each, n in zip(found, chosen, strict=True)])
        )
        if progress:
            progress((step + 1) / steps)
    return TrainedLaw(law, pd.Series(losses, name="loss").rename_axis("step"))


def _of_norm_1(gradient: RateLaw) -> RateLaw:
    scale = 1 / (optax.tree.norm(gradient) + 1e-12)
    return jax.tree.map(lambda each: jnp.nan_to_num(each * scale), gradient)
