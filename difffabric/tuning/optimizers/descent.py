"""Adam on the smooth model's gradient, from several starts at once."""

from collections.abc import Sequence

import jax
import numpy as np
import optax
from jaxtyping import Float

from difffabric.control.knobs import THRESHOLDS
from difffabric.control.setting import Setting
from difffabric.tuning.evaluation.evaluator import Evaluator
from difffabric.tuning.evaluation.gradients import gradients_by_part
from difffabric.tuning.evaluation.parts import Part
from difffabric.tuning.evaluation.scores import Draw, Scores
from difffabric.tuning.optimizers.effort import GRADIENT_RUNS
from difffabric.tuning.optimizers.search import PENALTY, Search
from difffabric.tuning.space import Point, Space

RATE = 0.08  # of each knob's range, in the first step
_LAST_RATE = 0.01
_DITHER, _SCATTER = 0.04, 0.15  # likewise: of the point of a gradient, and of a further start
_RACE, _KEPT_STARTS = 0.4, 2  # after this share of the steps, only so many starts go on
_adam = optax.scale_by_adam(b1=0.7, b2=0.95)
_init, _update = jax.jit(_adam.init), jax.jit(_adam.update)

Points = Float[np.ndarray, "start coordinate"]
Weights = Float[np.ndarray, "start scenario figure"]


class Descent:
    """Each iterate is put on the grid, so the gradient is taken where a device could be."""

    def __init__(
        self, evaluator: Evaluator, space: Space, starts: Sequence[Setting], steps: int
    ) -> None:
        self.evaluator, self.space = evaluator, space
        self.points: Points = np.array([space.encode(each) for each in starts])
        self._rates = iter(np.linspace(RATE, _LAST_RATE, steps))
        self._state = _init(self.points)

    @property
    def settings(self) -> list[Setting]:
        return [self.space.snap(point) for point in self.points]

    def gradients(self, weights: Weights, draw: Draw, points: Points | None = None) -> Points:
        points = self.points if points is None else points
        by_start = gradients_by_part(self.evaluator, [*map(self.space.snap, points)], weights, draw)
        self.evaluator.gradients += len(by_start)
        by_value = [sum(self._by_value(*each) for each in parts) for parts in by_start]
        return np.nan_to_num(by_value, posinf=0, neginf=0) * [*map(self.space.stretch, points)]

    def step(self, weights: Weights, draw: Draw) -> None:
        """The gradient is taken a little way off, so that momentum averages its ripples out."""
        random, axis_of = np.random.default_rng(draw.seed), self.space.axis_of
        nearby = _DITHER * random.standard_normal((len(self.points), axis_of.max() + 1))[:, axis_of]
        gradients = self.gradients(weights, draw, np.clip(self.points + nearby, 0, 1))
        gradients *= ~((self.points <= 0) & (gradients > 0) | (self.points >= 1) & (gradients < 0))
        direction, self._state = _update(_directions(gradients), self._state)
        self.points = np.clip(self.points - next(self._rates) * np.asarray(direction), 0, 1)

    def keep(self, starts: np.ndarray) -> None:
        self.points = self.points[starts]
        self._state = jax.tree.map(lambda x: x[starts] if x.ndim else x, self._state)

    def _by_value(self, part: Part, gradient: Setting) -> Point:
        """The engine's gradient by each port's thresholds, summed over the ports of a group."""
        base, gradients = self.space.base, []
        group = np.append(part.scenario.group_of_ports(base), 0)
        scale = self.evaluator.for_engine(part, base.replace(**dict.fromkeys(THRESHOLDS, 1)))
        for name in self.space.names:
            each = np.atleast_1d(gradient[name])
            if len(each) > 1:
                each = np.bincount(group, each * scale[name], np.size(base[name]))
            gradients.append(each)
        return np.concatenate(gradients)


def scattered(search: Search, starts: Sequence[Setting]) -> list[Setting]:
    """The starts, and random ones near each, so that they fill the search's breadth."""
    space = search.space
    points = np.tile([*map(space.encode, starts)], (search.effort.breadth - 1, 1))
    moves = search.random.normal(0, _SCATTER, (len(points), len(space.names)))[:, space.axis_of]
    return [*starts, *map(space.snap, np.clip(points + moves, 0, 1))]


def descend(search: Search, starts: Sequence[Setting], runs: float) -> None:
    """The smooth law gives the direction. The sampled one scores each iterate, and a limit that
    it finds broken joins the next gradient's objective. Starts that fall behind are dropped.
    """
    objective, step_runs = search.evaluator.objective, GRADIENT_RUNS + search.effort.draws
    kept = min(len(starts), _KEPT_STARTS * search.effort.breadth)
    steps = max(int(runs / step_runs / (_RACE * len(starts) + (1 - _RACE) * kept)), 2)
    descent, losses = Descent(search.evaluator, search.space, starts, steps), np.zeros(len(starts))
    for step in range(steps + 1):
        draws = search.draws()
        scores = search.score(descent.settings, "descent", step, draws)
        losses = 0.7 * losses + search.losses(scores)
        if step < steps:
            broken = np.minimum(scores.excess() / 0.03, 1)  # eased in, lest the descent zigzag
            descent.step(objective.weights + PENALTY * broken, _neediest(scores, draws, step))
        else:
            search.nominees.append(descent.settings[losses.argmin()])
        if step == int(_RACE * steps):
            leaders = np.argsort(losses)[:kept]
            descent.keep(leaders)
            losses = losses[leaders]


def _neediest(scores: Scores, draws: Sequence[Draw], step: int) -> Draw:
    """A draw of the condition that must gain and loses most; if none does, each draw in turn."""
    if not (losing := scores.losing.max(axis=0)).any():
        return draws[step % len(draws)]
    return draws[scores.strata[losing.argmax()].argmax()]


def gradient_shares(
    evaluator: Evaluator, space: Space, answer: Setting, points: int
) -> dict[str, float]:
    """Each knob's share of the fall in the loss that gradients forecast, along the line from the
    current setting to the answer. A single gradient would show the ripples of the smooth model.
    """
    begin, end = space.encode(space.base), space.encode(answer)
    along = [space.snap(begin + (end - begin) * (n + 0.5) / points) for n in range(points)]
    weights = np.tile(evaluator.objective.weights, (points, len(evaluator.scenarios), 1))
    gradients = Descent(evaluator, space, along, steps=1).gradients(
        weights, evaluator.draws(1, 0)[0]
    )
    shares = np.bincount(space.axis_of, _directions(gradients).sum(axis=0) * (begin - end))
    return dict(zip(space.names, shares / (np.abs(shares).sum() + 1e-30), strict=True))


def _directions(gradients: Points) -> Points:
    """Norms span five orders of magnitude within one descent, so only the direction counts."""
    return gradients / (np.linalg.norm(gradients, axis=1, keepdims=True) + 1e-30)
