"""The tuner's two compiled programs: a scored run, and a gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from difffabric import batch
from difffabric.batch.grouping import run_in_groups, shape_of
from difffabric.control.law import RateLaw
from difffabric.control.setting import Setting
from difffabric.engine import loop
from difffabric.engine.model import Model
from difffabric.engine.results import Result
from difffabric.errors import InputError
from difffabric.tuning.objectives import Custom, losses, measure

_STACK_BYTES = 2**28  # of the jobs that are stacked at once


class Job(NamedTuple):
    model: Model
    setting: Setting  # as the engine takes it
    seed: int
    weights: np.ndarray | None = None  # of the figures, for a gradient


def ending_at_once(model: Model) -> Model:
    """For a run that is made only to compile its program."""
    no_time: Any = np.zeros(())
    return model._replace(limit_us=no_time)


def differentiable_form(law: RateLaw) -> RateLaw:
    twin = law if law.smooth else law.differentiable_form()
    if twin is None:
        raise InputError(
            f"{law!r} has no gradient: give it a `differentiable_form`, or use method='cma'"
        )
    return twin


def scored(
    job: Job, law: RateLaw, customs: tuple[Custom, ...]
) -> tuple[Float[Array, " f"], Result]:
    result = loop.run(job.model, job.setting, job.seed, law)
    return measure(job.model, result, customs), result


def differentiated(job: Job, law: RateLaw, customs: tuple[Custom, ...]) -> Setting:
    def loss(setting: Setting) -> Float[Array, ""]:
        figures, _ = scored(job._replace(setting=setting), law, customs)
        return (job.weights * losses(figures, customs)).sum()

    return jax.grad(loss)(job.setting)


def run_all(
    program: Callable[..., Any],
    job_of: Callable[[int, int], Job],
    count: int,
    law: RateLaw,
    customs: tuple[Custom, ...],
    widen: bool = False,
) -> list[Any]:
    """The answer to each `job_of(index, pool_scale)`. With `widen`, `scored` runs get the room that
    they need.
    """
    jobs = [job_of(index, 1) for index in range(count)]
    answers: list[Any] = [None] * count

    def model_of(index: int, pool_scale: int) -> Model:
        if pool_scale > 1:
            jobs[index] = job_of(index, pool_scale)
        return jobs[index].model

    def run(indices: list[int], _: list[Model]) -> tuple[None, Any]:
        job_bytes = 4 * sum(map(np.size, jax.tree.leaves(jobs[indices[0]])))
        most = max(_STACK_BYTES // job_bytes, len(batch.lanes()))
        for first in range(0, len(indices), most):
            some = indices[first : first + most]
            members = batch.stack([jobs[i] for i in some])
            stacked = batch.spread(program, members, law, customs=customs)
            for place, index in enumerate(some):
                answers[index] = batch.take(stacked, place)
        return None, [widen and bool(answers[index][1].needs_room) for index in indices]

    run_in_groups(run, model_of, [shape_of(job.setting) for job in jobs])
    return answers
