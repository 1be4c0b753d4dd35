"""Adam on the smooth model's gradient, from several starts at once."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Float

from difffabric.dcqcn.setting import Setting
from difffabric.tuning.effort import GRADIENT_RUNS
from difffabric.tuning.judge import Judge, Part
from difffabric.tuning.scores import PENALTY, Draw
from difffabric.tuning.search import Search
from difffabric.tuning.space import Space

RATE = 0.08  # of each knob's range, in the first step
_LAST_RATE = 0.25  # as a share of the first

Points = Float[np.ndarray, "start coordinate"]
Weights = Float[np.ndarray, "start scenario figure"]


class Descent:
    """Each iterate is put on the grid, so the gradient is taken where a device could be."""

    def __init__(self, judge: Judge, space: Space, starts: Sequence[Setting], steps: int) -> None:
        self.judge, self.space = judge, space
        self.points: Points = np.array([space.encode(each) for each in starts])
        adam = optax.adam(optax.linear_schedule(RATE, _LAST_RATE * RATE, steps), b1=0.7, b2=0.95)
        self._state, self._update = jax.jit(adam.init)(self.points), jax.jit(adam.update)
        self._chain = cache(lambda part: jax.jit(jax.grad(lambda *both: self._dot(part, *both))))

    @property
    def settings(self) -> list[Setting]:
        return [self.space.snap(point) for point in self.points]

    def slopes(self, weights: Weights, draw: Draw) -> Points:
        slopes = np.zeros_like(self.points)
        for start, parts in enumerate(self.judge.slopes(self.settings, weights, draw)):
            for part, slope in parts:
                by_point = self._chain(part)(self.points[start], slope)
                slopes[start] += np.nan_to_num(by_point)
        self.judge.gradients += len(slopes)
        return slopes

    def step(self, weights: Weights, draw: Draw) -> None:
        slopes = self.slopes(weights, draw)
        slopes *= ~((self.points <= 0) & (slopes > 0) | (self.points >= 1) & (slopes < 0))
        # Norms span five orders of magnitude within one descent, so only the direction counts.
        slopes /= np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-30
        moves, self._state = self._update(slopes, self._state)
        self.points = np.clip(self.points + np.asarray(moves), 0, 1)

    def _dot(self, part: Part, point: jax.Array, slope: Setting) -> Any:
        """Its gradient by the point carries a slope by the engine's setting into the space."""
        setting = self.judge.for_engine(part, self.space.decode(point))
        return sum((setting[name] * slope[name]).sum() for name in self.space.names)


def descend(search: Search, starts: Sequence[Setting], runs: float) -> None:
    """The smooth law gives the direction. The sampled one scores each iterate, and a limit that
    it finds broken joins the next gradient's objective.
    """
    judge, objective = search.judge, search.judge.objective
    steps = max(int(runs / len(starts) / (GRADIENT_RUNS + search.effort.draws)), 2)
    descent = Descent(judge, search.space, starts, steps)
    for step in range(steps + 1):
        draws = search.draws()
        scores = search.score(descent.settings, "descent", step, draws)
        if step < steps:
            broken = np.minimum(scores.excess() / 0.03, 1)  # eased in, lest the descent zigzag
            descent.step(objective.weights + PENALTY * broken, draws[step % len(draws)])


def elasticities(judge: Judge, names: Sequence[str], draw: Draw) -> dict[str, float]:
    """At the current setting: the objective's relative change for a knob's relative change."""
    weights = np.tile(judge.objective.weights, (1, len(judge.scenarios), 1))
    (parts,) = judge.slopes([None], weights, draw)

    def terms(name: str) -> Iterator[float]:
        for part, slope in parts:
            yield np.nansum(judge.for_engine(part, None)[name] * slope[name])

    return {name: float(sum(terms(name))) for name in names}
