"""`train_law` and `train_controller`: a rate law's or a controller's arrays, trained through the
fabric. The differentiable fabric gives each step, and sampled runs judge it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

from difffabric import batch
from difffabric.control.controller import Controller, check_controller
from difffabric.control.law import RateLaw
from difffabric.control.laws import law_of
from difffabric.engine import explain
from difffabric.engine.build import build, per_port
from difffabric.engine.padding import padded
from difffabric.engine.types import Outcome
from difffabric.errors import InputError
from difffabric.scenario import Scenario, check_scenario
from difffabric.tuning.evaluation import differentiable_form
from difffabric.tuning.objectives import Objective, ObjectiveSpec, WeightedLoss, losses, measure

_PATIENCE = 3  # a run is cut off at this many times its time before training
_CHECKS = 10  # of the arrays so far, on every scenario


class Options(TypedDict, total=False):
    steps: int
    batch_size: int
    optimizer: optax.GradientTransformation | None
    objective: ObjectiveSpec
    seed: int
    progress: Callable[[float], None] | None


class TrainedLaw(NamedTuple):
    """`history` has each step's mean log objective in sampled runs, less that before training."""

    law: RateLaw
    history: pd.Series


class TrainedController(NamedTuple):
    """`history` is as a `TrainedLaw`'s."""

    controller: Controller
    history: pd.Series


def train_law(
    law: RateLaw, scenarios: Sequence[Scenario], **options: Unpack[Options]
) -> TrainedLaw:
    """Train every array that the law holds, such as a Flax module's, for 200 `steps` on random
    batches of `batch_size` 4. Switches mark by each scenario's own setting.

    The default `optimizer` is Adam, falling from a rate of 0.01. The `objective` is as `tune`'s.
    The answer is the best of eleven checks on all the scenarios, of which the first is untrained.
    """
    return TrainedLaw(*_train(law, None, scenarios, **options))


def train_controller(
    controller: Controller,
    scenarios: Sequence[Scenario],
    mode: str | RateLaw = "sampled",
    **options: Unpack[Options],
) -> TrainedController:
    """As `train_law`, for a controller's arrays. It begins from each scenario's own setting."""
    for scenario in scenarios:
        check_scenario(scenario)
        check_controller(controller, scenario.step_us)
    laws = {law_of(mode, each.setting) for each in scenarios}
    if len(laws) > 1:
        raise InputError("the scenarios' settings name different laws; train on one at a time")
    return TrainedController(*_train(controller, next(iter(laws), None), scenarios, **options))


def _train(
    trained: Any,
    law: RateLaw | None,
    scenarios: Sequence[Scenario],
    *,
    steps: int = 200,
    batch_size: int = 4,
    optimizer: optax.GradientTransformation | None = None,
    objective: ObjectiveSpec = "cost_us",
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
) -> tuple[Any, pd.Series]:
    """`law` is that under a controller, and None if the law itself is trained."""
    if not jax.tree.leaves(trained):
        raise InputError(f"{trained!r} holds no arrays to train; `tune` is for knobs")
    if steps < 1 or batch_size < 1 or not scenarios:
        raise InputError("training needs at least one step, and one scenario in a batch")
    trained = jax.tree.map(np.asarray, trained)  # a weak type would turn strong, and compile again
    wanted, random, count = Objective.of(objective), np.random.default_rng(seed), len(scenarios)
    models, part = padded([*map(build, scenarios)]), "controller" if law else "law"
    runs = [
        batch.Run(model, per_port(each, each.setting), place, wanted.weights)
        for place, (model, each) in enumerate(zip(models, scenarios, strict=True))
    ]

    def under(trained: Any, runs: list[batch.Run]) -> list[batch.Run]:
        return [run._replace(controller=trained) for run in runs] if law else runs

    def judged(trained: Any, runs: list[batch.Run]) -> tuple[np.ndarray, list[Any]]:
        results = batch.run_many(under(trained, runs), law or trained)
        pairs = zip(runs, results, strict=True)
        figures = np.array([measure(run.model, each, wanted.customs) for run, each in pairs])
        loss = np.nan_to_num(losses(figures, wanted.customs)) @ wanted.weights
        # An invalid run ends at once, and so would seem the best.
        loss[[each.outcome == Outcome.INVALID for each in results]] = np.inf
        return loss, [each.elapsed_us for each in results]

    def slopes(trained: Any, runs: list[batch.Run]) -> list[Any]:
        loss, form = WeightedLoss(wanted.customs), differentiable_form(law) if law else trained
        return [
            each.by[part] for each in batch.gradients(loss, under(trained, runs), form, (part,))
        ]

    before, took_us = judged(trained, runs)
    if np.isinf(before).any():
        raise InputError(f"before any training, {explain.PLAIN[Outcome.INVALID]}")
    runs = [
        run._replace(model=run.model._replace(limit_us=_PATIENCE * us))
        for run, us in zip(runs, took_us, strict=True)
    ]
    optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(0.01, steps, 0.05))

    @jax.jit
    def update(trained: Any, state: Any, gradients: list[Any]) -> tuple[Any, Any]:
        mean = jax.tree.map(lambda *each: sum(each) / len(each), *map(_of_norm_1, gradients))
        changes, state = optimizer.update(mean, state, trained)
        return optax.apply_updates(trained, changes), state

    state, history, checked = optimizer.init(trained), [], [(before.mean(), trained)]
    for step in range(steps):
        chosen = random.choice(count, batch_size, replace=batch_size > count)
        seeds = random.integers(2**31, size=batch_size).tolist()
        drawn = [runs[n]._replace(seed=s) for n, s in zip(chosen, seeds, strict=True)]
        history.append(np.mean(judged(trained, drawn)[0] - before[chosen]))
        trained, state = jax.device_get(update(trained, state, slopes(trained, drawn)))
        if (step + 1) * _CHECKS // steps > step * _CHECKS // steps:
            checked.append((judged(trained, runs)[0].mean(), trained))
        if progress:
            progress((step + 1) / steps)
    best = min(checked, key=lambda each: each[0])[1]
    return best, pd.Series(history, name="loss").rename_axis("step")


def _of_norm_1(gradient: Any) -> Any:
    """So that no one run decides a step."""
    scale = 1 / (optax.tree.norm(gradient) + 1e-12)
    return jax.tree.map(lambda each: jnp.nan_to_num(each * scale), gradient)
