"""For an optimizer of your own: knobs as unconstrained numbers, and a check of the gradient."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Float
from scipy.special import logit

from difffabric.control.law import RateLaw
from difffabric.control.laws import law_of
from difffabric.control.setting import By, Setting
from difffabric.errors import InputError
from difffabric.scenario import Scenario, check_scenario
from difffabric.simulation import Given, setting_of, under_law
from difffabric.tuning.descent import slopes_at
from difffabric.tuning.evaluation import draw, evaluate
from difffabric.tuning.objectives import Objective
from difffabric.tuning.problem import Problem
from difffabric.tuning.space import Bounds, Space

_EDGE = 0.02  # of a range; a knob at its end is moved in by this, so that it can move at all


@dataclass(frozen=True, eq=False)
class Unconstrained:
    """A map between settings and vectors of any real numbers.

    Each number's sigmoid places a knob within its search range, on a log scale. So no step of an
    optimizer gives an invalid setting, and a step of 0.3 is a sensible one for every knob.
    """

    space: Space

    @classmethod
    def of(
        cls,
        scenario: Scenario,
        knobs: Iterable[str] | None = None,
        *,
        bounds: Bounds | None = None,
        by: By = "fabric",
        mode: str | RateLaw = "sampled",
    ) -> Self:
        """The arguments are those of `tune`. Other knobs keep the scenario's values."""
        check_scenario(scenario)
        return cls(Space.of([scenario], knobs=knobs, bounds=bounds, by=by, own=law_of(mode).knobs))

    @property
    def names(self) -> list[str]:
        """The knob of each number."""
        return [self.space.names[axis] for axis in self.space.axis_of]

    def encode(self, setting: Setting) -> Float[np.ndarray, " number"]:
        return logit(self.space.encode(setting).clip(_EDGE, 1 - _EDGE))

    def decode(self, numbers: Float[Array, " number"]) -> Setting:
        """Differentiable. Counts and timers may come out between whole numbers."""
        return self.space.decode(jax.nn.sigmoid(numbers))

    def rounded(self, numbers: Float[Array, " number"]) -> Setting:
        """The nearest setting that devices can hold."""
        return self.space.snap(np.asarray(jax.nn.sigmoid(numbers)))


class GradientCheck(NamedTuple):
    """`slopes` has the log cost's slope by each knob, over its whole range: from the `gradient`,
    and fitted to `sampled` runs. The fit is noisy, so a `cosine` of 0.9 is as good as any.
    """

    cosine: float
    slopes: pd.DataFrame


def check_gradient(
    scenario: Scenario,
    setting: Given | None = None,
    knobs: Iterable[str] | None = None,
    *,
    mode: str | RateLaw = "sampled",
    pairs: int = 96,
    width: float = 0.08,
    seed: int = 0,
) -> GradientCheck:
    """Does the gradient point the way that the sampled cost rises?

    The sampled slope is fitted to `pairs` of opposite random steps, of `width` times each range.
    """
    check_scenario(scenario)
    setting = setting_of(scenario, setting, law_of(mode).knobs)
    scenario = under_law(scenario, setting).replace(setting=setting)
    numbers = Unconstrained.of(scenario, knobs, mode=mode)
    space = numbers.space
    if pairs < 2 * space.size or not 0 < width <= 0.5:
        raise InputError(f"give at least {2 * space.size} pairs, and a width from 0 to 0.5")
    objective, random = Objective.of(limits={"completion_us": None}), np.random.default_rng(seed)
    problem = Problem.of([scenario], objective, conditions=[], mode=mode).condensed
    point, draws = space.encode(setting), draw(problem, [0], random)
    (gradient,) = slopes_at(problem, space, [(point, draws[0], objective.weights)])

    steps = width * random.standard_normal((pairs, space.size))
    ends = np.clip([point + steps, point - steps], 0, 1)
    scores = evaluate(problem, [*map(space.snap, ends.reshape(-1, space.size))], draws)
    rises = np.subtract(*scores.goal.reshape(2, pairs))
    ended = scores.finished.reshape(2, pairs).all(axis=0)
    sampled = np.linalg.lstsq((ends[0] - ends[1])[ended], rises[ended])[0]
    cosine = gradient @ sampled / (np.linalg.norm(gradient) * np.linalg.norm(sampled) + 1e-30)
    slopes = pd.DataFrame({"gradient": gradient, "sampled": sampled}, index=numbers.names)
    return GradientCheck(float(cosine), slopes)
