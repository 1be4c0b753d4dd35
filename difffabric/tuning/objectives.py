"""What to make better, and what must not get worse."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from difffabric.diagnosis.jobs import Job, jobs_of
from difffabric.engine.results import Result, cost_us
from difffabric.engine.types import Model
from difffabric.errors import InputError, unknown
from difffabric.scenario import Scenario

Custom = Callable[[Result], Any]
ObjectiveSpec = str | Custom | Mapping[Any, float]
Limits = Mapping[Any, float | Literal["current"] | None]

JOB_PREFIX = "job:"
_UNFINISHED = 1.5  # an unfinished run counts as this much slower than its pace so far suggests


class Figure(NamedTuple):
    label: str
    floor: float = 0.0  # added before a ratio is taken, so that 2 us of pauses is not twice 1 us
    sign: int = 1  # -1 where more is better
    over_phases: Literal["sum", "mean", "max"] = "mean"


FIGURES = {
    "cost_us": Figure("cost", over_phases="sum"),
    "completion_us": Figure("completion time", over_phases="sum"),
    "queue_delay_us": Figure("queueing delay", floor=1.0),
    "peak_queue_kb": Figure("peak queue", floor=10.0, over_phases="max"),
    "paused_us": Figure("time paused", floor=10.0, over_phases="sum"),
    "mean_slowdown": Figure("mean slowdown"),
    "p99_slowdown": Figure("99th-percentile slowdown"),
    "fairness": Figure("fairness", sign=-1),
    "throughput_gbps": Figure("throughput", sign=-1),
    "dropped_share": Figure("share dropped", floor=1e-3),
}
COMPLETION = list(FIGURES).index("completion_us")


def measure(model: Model, result: Result, customs: tuple[Custom, ...] = ()) -> Any:
    """`FIGURES`, then the user's own, from a result in NumPy or in JAX.

    They are finite in any run, and slope towards finishing.
    """
    xp, result = result.finish_us.__array_namespace__(), extrapolated(model, result)
    payload_bytes, on_wire = (
        xp.asarray(model.schedule.bytes)[: len(result.finish_us)],
        result.ideal_us > 1e-3,
    )
    took_us = on_wire * (result.finish_us - result.start_us)
    slowdown = xp.maximum(result.slowdown, 1e-3)
    count, speed = xp.maximum(on_wire.sum(), 1), on_wire / slowdown
    ranked = xp.sort(xp.where(on_wire, slowdown, 1))[::-1]
    derived = {
        "mean_slowdown": 1 + (on_wire * (slowdown - 1)).sum() / count,
        "p99_slowdown": ranked[count // 100],
        "fairness": (speed.sum() ** 2 + 1e-9) / (count * (speed**2).sum() + 1e-9),  # Jain's index
        "throughput_gbps": 8e-3 * (on_wire * payload_bytes).sum() / (took_us.sum() + 1e-9),
    }
    values = [derived[name] if name in derived else getattr(result, name) for name in FIGURES]
    for custom in customs:
        as_given = result if isinstance(custom, JobTime) else jax.tree.map(jnp.asarray, result)
        values.append(xp.asarray(custom(as_given), float))
        if values[-1].shape:
            raise InputError(f"the objective {_name(custom)} must return one number")
    return xp.stack(values)


def extrapolated(model: Model, result: Result) -> Result:
    """An unfinished run's messages end when its pace so far suggests, or somewhat later."""
    xp = result.finish_us.__array_namespace__()
    forecast_us = _UNFINISHED * result.elapsed_us / xp.clip(result.sent_share, 0.01, 1)
    end_us = xp.where(result.finished, result.elapsed_us, forecast_us)
    return result.replace(
        completion_us=end_us,
        cost_us=cost_us(end_us, result.queue_delay_us, result.paused_us, xp.asarray(model.hosts)),
        start_us=xp.where(xp.isfinite(result.start_us), result.start_us, result.elapsed_us),
        finish_us=xp.where(xp.isfinite(result.finish_us), result.finish_us, end_us),
    )


@dataclass(frozen=True)
class WeightedLoss:
    """For `batch.gradients`: the figures' logarithms, each times its weight."""

    customs: tuple[Custom, ...]

    def __call__(self, model: Model, result: Result, weights: Float[Array, " figure"]) -> Array:
        return weights @ losses(measure(model, result, self.customs), self.customs)


@dataclass(frozen=True)
class JobTime:
    """The figure `job:NAME`. It is equal for the same messages, so tunings share their programs."""

    job: Job = field(compare=False)
    key: tuple[str, bytes, bytes]

    @property
    def __name__(self) -> str:
        return JOB_PREFIX + self.job.name

    def __call__(self, result: Result) -> Any:
        return self.job.time_us(result.start_us, result.finish_us)


def _figure_named(key: Any, scenarios: Sequence[Scenario]) -> Any:
    if not str(key).lower().startswith(JOB_PREFIX):
        return key
    if len(scenarios) != 1:
        raise InputError(f"{key} is a figure of one scenario; put the jobs in one file")
    jobs, name = (
        {job.name.lower(): job for job in jobs_of(scenarios[0].traffic)},
        key[len(JOB_PREFIX) :].strip(),
    )
    if (job := jobs.get(name.lower())) is None:
        raise unknown("job", name, [each.name for each in jobs.values()])
    return JobTime(job, (job.name, job.messages.tobytes(), job.iterations.tobytes()))


@dataclass(frozen=True, eq=False)
class Objective:
    """A weighted geometric mean of figures, each over its value under the current setting."""

    customs: tuple[Custom, ...]
    weights: Float[np.ndarray, " figure"]  # they sum to 1
    limits: dict[int, float | None]  # by figure; None is its value under the current setting

    @classmethod
    def of(
        cls,
        spec: ObjectiveSpec = "cost_us",
        limits: Limits | None = None,
        scenarios: Sequence[Scenario] = (),
    ) -> Self:
        """Completion time, pauses and drops may not grow, unless `limits` say otherwise."""
        weighted = dict(spec) if isinstance(spec, Mapping) else {spec: 1.0}
        may_drop = any(each.fabric.may_drop for each in scenarios)
        usual = ["completion_us", "paused_us", *["dropped_share"] * may_drop]
        limited = dict.fromkeys(usual, "current") | dict(limits or {})
        weighted = {_figure_named(key, scenarios): value for key, value in weighted.items()}
        limited = {_figure_named(key, scenarios): value for key, value in limited.items()}
        customs = tuple(dict.fromkeys(key for key in (*weighted, *limited) if callable(key)))
        keys = [*FIGURES, *customs]
        for key in (*weighted, *limited):
            if key not in keys:
                raise unknown("figure", str(key), FIGURES)
        weights = shares([weighted.get(key, 0) for key in keys], "an objective's weights")
        for key, value in limited.items():
            if value not in ("current", None) and (isinstance(value, str) or not value >= 0):
                raise InputError(
                    f"the limit on {_name(key)} is 'current' or a number from 0, not {value!r}"
                )
        return cls(
            customs,
            weights,
            {
                keys.index(key): None if value == "current" else float(value)
                for key, value in limited.items()
                if value is not None
            },
        )

    @property
    def names(self) -> list[str]:
        return [*FIGURES, *map(_name, self.customs)]

    @property
    def figures(self) -> list[Figure]:
        return all_figures(self.customs)

    @property
    def label(self) -> str:
        labels = [f.label for f, weight in zip(self.figures, self.weights, strict=True) if weight]
        return labels[0] if len(labels) == 1 else f"the weighted mean of {' and '.join(labels)}"

    @property
    def fits_phases(self) -> bool:
        """Condensed phases hold no job's time, and a limit in numbers is not meant for them."""
        has_jobs = any(isinstance(each, JobTime) for each in self.customs)
        return not has_jobs and all(most is None for most in self.limits.values())


def all_figures(customs: tuple[Custom, ...]) -> list[Figure]:
    return [*FIGURES.values(), *(Figure(_name(custom)) for custom in customs)]


def losses(values: Any, customs: tuple[Custom, ...]) -> Any:
    """Logarithms in which less is better, so that a difference is a relative change."""
    _, floors, signs, _ = map(np.array, zip(*all_figures(customs), strict=True))
    xp = values.__array_namespace__()
    return signs * xp.log(xp.maximum(values + floors, 1e-9))


def shares(weights: Any, what: str) -> np.ndarray:
    weights = np.asarray(weights, float)
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.sum() > 0):
        raise InputError(f"{what} must be 0 or more, and not all 0")
    return weights / weights.sum()


def _name(key: Any) -> str:
    return key if isinstance(key, str) else getattr(key, "__name__", "objective").strip("<>")
