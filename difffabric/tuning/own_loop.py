"""For an optimizer of your own: a loss, knobs as unconstrained numbers, and a gradient's check."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.core import Tracer
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from difffabric.control.controller import Controller
from difffabric.control.law import RateLaw
from difffabric.control.laws import law_of
from difffabric.control.setting import By, Setting
from difffabric.engine.initial import seed_bits
from difffabric.errors import InputError
from difffabric.scenario import Scenario, check_scenario
from difffabric.simulation import Given, setting_of, simulate, under_law
from difffabric.tuning.descent import slopes_at
from difffabric.tuning.evaluation import draw, evaluate
from difffabric.tuning.objectives import Objective
from difffabric.tuning.problem import Problem
from difffabric.tuning.space import Bounds, Space, squashed, unsquashed


def log_cost(
    scenario: Scenario,
    setting: Given | None = None,
    *,
    seed: ArrayLike = 0,
    runs: int = 4,
    mode: str | RateLaw = "sampled",
    controller: Controller | None = None,
) -> Array:
    """A loss whose value is true: the log of the mean cost of some sampled `runs`, with the seeds
    from `seed` × `runs` on. Its gradient is that of the smooth model's log cost.
    """
    if not (isinstance(runs, Integral) and runs >= 1):
        raise InputError(f"`runs` is a whole number from 1, not {runs!r}")
    check_scenario(scenario)
    setting = setting_of(scenario, setting, law_of(mode).knobs)
    law, seeds = law_of(mode, setting), seed_bits(seed) * runs + jnp.arange(runs, dtype=jnp.uint32)

    def cost_us(given: tuple, seed: ArrayLike, differentiable: bool) -> Array:
        setting, law, controller = given
        options: Any = {"mode": law, "controller": controller, "differentiable": differentiable}
        return jnp.asarray(simulate(scenario, setting, seed=seed, **options).cost_us)

    plain = jax.lax.stop_gradient((setting, law, controller))
    sampled_us = jax.vmap(lambda seed: cost_us(plain, seed, False))(seeds).mean()
    smooth_us = cost_us((setting, law.differentiable_form() or law, controller), seeds[0], True)
    smooth = jnp.log(jnp.where(jnp.isfinite(smooth_us), smooth_us, 1))
    return jnp.log(sampled_us) + (smooth - jax.lax.stop_gradient(smooth))


@dataclass(frozen=True, eq=False)
class Unconstrained:
    """A map between settings and vectors of any real numbers.

    Each number's sigmoid places a knob on a log scale within its search range, which is widened to
    hold the scenario's value. So no step of an optimizer gives an invalid setting, and a step of
    0.3 is a sensible one for every knob.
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
        space = Space.of([scenario], knobs=knobs, bounds=bounds, by=by, own=law_of(mode).knobs)
        return cls(space.widened())

    @property
    def names(self) -> list[str]:
        """The knob of each number."""
        return [self.space.names[axis] for axis in self.space.axis_of]

    def encode(self, setting: Setting) -> Float[np.ndarray, " number"]:
        """A knob beyond your `bounds` is moved to them. Any other out of reach is refused."""
        space, point = self.space, self.space.encode(setting)
        nearest, reached = space.adopt(setting), space.snap(point)
        for knob, low, high, is_bounded in space.axes:
            if not is_bounded and not np.allclose(nearest[knob.name], reached[knob.name]):
                raise InputError(
                    f"{knob.name} lies outside its range of {low.min():g} to {high.max():g}: give "
                    "wider `bounds`, or make this the scenario's setting"
                )
        return np.asarray(unsquashed(point), float)

    def decode(self, numbers: Float[Array, " number"]) -> Setting:
        """Differentiable. Counts and timers may come out between whole numbers."""
        return self.space.decode(squashed(numbers))

    def rounded(self, numbers: Float[Array, " number"]) -> Setting:
        """The nearest setting that devices can hold. Under `grad` it has `decode`'s slopes."""
        if isinstance(point := squashed(numbers), Tracer):
            return self.space.rounded(point, jnp)
        return self.space.rounded(np.asarray(point, float), np)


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
