"""The tuner's two compiled programs: a scored run, and a gradient."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from difffabric import batch
from difffabric.batch.grouping import run_in_groups, shape_of
from difffabric.control.law import RateLaw
from difffabric.control.modes import is_independent
from difffabric.control.setting import Setting
from difffabric.engine import loop
from difffabric.engine.model import Model
from difffabric.engine.results import Result
from difffabric.engine.stacking import for_ports, in_usual_size, trimmed
from difffabric.errors import InputError
from difffabric.tuning.objectives import Custom, losses, measure
from difffabric.tuning.optimizers.effort import GRADIENT_RUNS

_STACK_BYTES = 2**28  # of the jobs that are stacked at once
_WIDEST = 256  # runs; the host would take longer to prepare more than a device to run them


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


def width(job: Job, law: RateLaw) -> int:
    """How many such runs each device takes at once."""
    return batch.width(partial(loop.state_shapes, job.model, job.setting, law), _WIDEST)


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
        found = _run_alike(program, [jobs[index] for index in indices], law, customs)
        for index, answer in zip(indices, found, strict=True):
            answers[index] = answer
        return None, [widen and bool(answers[index][1].needs_room) for index in indices]

    run_in_groups(run, model_of, [shape_of(job.setting) for job in jobs])
    return answers


def _run_alike(
    program: Callable[..., Any], jobs: list[Job], law: RateLaw, customs: tuple[Custom, ...]
) -> Iterator[Any]:
    """Jobs of one shape. Their batches all have one width, so that one program serves."""
    pads = is_independent(law) and not customs  # a user's objective would see the padding
    padded = _in_usual_size(jobs) if pads else jobs
    at_once = width(jobs[0], law)
    at_once = max(at_once // GRADIENT_RUNS, 1) if program is differentiated else at_once
    job_bytes = 4 * sum(map(np.size, jax.tree.leaves(padded[0])))
    most = max(_STACK_BYTES // job_bytes, at_once * len(batch.lanes()))
    for first in range(0, len(jobs), most):
        members = batch.stack(padded[first : first + most])
        stacked = batch.spread(program, members, law, width=at_once, customs=customs)
        for place, job in enumerate(jobs[first : first + most]):
            answer = batch.take(stacked, place)
            yield _trimmed(answer, job.model) if pads else answer


def _in_usual_size(jobs: list[Job]) -> list[Job]:
    """Jobs on one draw share a model, but for its time limit, so each is padded once."""

    def arrays(model: Model) -> tuple[int, ...]:
        return id(model.network), id(model.schedule), id(model.routes)

    distinct = {arrays(job.model): job.model for job in jobs}
    padded = {key: in_usual_size(model) for key, model in distinct.items()}
    return [
        job._replace(
            model=model._replace(limit_us=job.model.limit_us),
            setting=for_ports(job.setting, model.network.ports),
        )
        for job in jobs
        for model in [padded[arrays(job.model)]]
    ]


def _trimmed(answer: Any, model: Model) -> Any:
    if isinstance(answer, Setting):
        return for_ports(answer, model.network.ports)
    figures, result = answer
    return figures, trimmed(result, model)
