"""Gradients of an evaluator's loss, taken on the phases that carry most of it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from difffabric.control.setting import Setting
from difffabric.tuning.conditions import Condition
from difffabric.tuning.evaluation import runs
from difffabric.tuning.evaluation.evaluator import Evaluator
from difffabric.tuning.evaluation.parts import Part
from difffabric.tuning.evaluation.runs import Job
from difffabric.tuning.evaluation.scores import Draw

_HEAVY_SHARE = 0.6  # a gradient is taken on the heaviest phases, up to this share of the time


def gradients_by_part(
    evaluator: Evaluator, settings: Sequence[Setting], weights: np.ndarray, draw: Draw
) -> list[list[tuple[Part, Setting]]]:
    """For each setting and heavy part, the gradient by the setting that the engine takes.

    `weights[setting, scenario]` weighs the figures' logarithms. More fan-in would need another
    program, so here each connection stands for as many, with their floors and steps together.
    """
    fan_in = evaluator.conditions[draw.condition].fan_in
    settings = [_rates_times(fan_in, each) for each in settings]
    condition = replace(evaluator.conditions[draw.condition], nic=None, fan_in=1)
    parts = _heavy_parts(evaluator)
    models = [evaluator.cut_off(p, condition, p.model(condition, draw.seed)) for p, _ in parts]
    jobs = [
        Job(model, evaluator.for_engine(part, setting), draw.seed, share * weights[i, part.owner])
        for i, setting in enumerate(settings)
        for (part, share), model in zip(parts, models, strict=True)
    ]
    found = (_rates_times(fan_in, each) for each in _differentiated(evaluator, jobs))
    return [[(part, next(found)) for part, _ in parts] for _ in settings]


def compile_gradients(evaluator: Evaluator) -> None:
    """By runs that end at once."""
    weights = evaluator.objective.weights
    jobs = [
        Job(runs.ending_at_once(model), evaluator.for_engine(part, None), 0, weights)
        for part, _ in _heavy_parts(evaluator)
        for model in [part.model(Condition(), 0)]
    ]
    _differentiated(evaluator, jobs)


def _differentiated(evaluator: Evaluator, jobs: Sequence[Job]) -> list[Setting]:
    law, customs = runs.differentiable_form(evaluator.law), evaluator.objective.customs
    return runs.run_all(runs.differentiated, lambda i, _: jobs[i], len(jobs), law, customs)


def _heavy_parts(evaluator: Evaluator) -> list[tuple[Part, float]]:
    """The parts that are worth compiling a gradient for, with their shares of the loss."""
    chosen = []
    for owner, weight in enumerate(evaluator.weights):
        mine = [part for part in evaluator.parts if part.owner == owner]
        time_us = np.array([p.weight * p.congestion * min(p.current_us, 1e12) for p in mine])
        time_us += 1e-9
        order = np.argsort(-time_us, kind="stable")
        count = 1 + np.searchsorted(np.cumsum(time_us[order]), _HEAVY_SHARE * time_us.sum())
        kept = order[:count]
        chosen += [(mine[i], weight * time_us[i] / time_us[kept].sum()) for i in kept]
    return chosen


def _rates_times(factor: int, setting: Setting) -> Setting:
    rates = ("min_rate_mbps", "ai_mbps", "hai_mbps")
    return setting.replace(**{name: factor * setting[name] for name in rates})
