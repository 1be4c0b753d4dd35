"""Adam on the smooth model's gradient, from several starts at once."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from difffabric.control.knobs import THRESHOLDS
from difffabric.control.setting import Setting
from difffabric.engine.build import per_port
from difffabric.scenario import Scenario
from difffabric.tuning.evaluation import Draw, gradients
from difffabric.tuning.problem import Problem
from difffabric.tuning.search import Search
from difffabric.tuning.space import Point, Space

# As shares of each knob's range: the first and the last step, how far from its iterate a gradient
# is taken, and how far a further start lies from a given one.
_FIRST_RATE, _LAST_RATE, _DITHER, _SCATTER = 0.1, 0.015, 0.04, 0.15
_MOMENTUM, _SCALE_MEMORY = 0.7, 0.95  # Adam's two decays
_STEP_BACK = 0.4  # of the way
_MOST_STEPS = 24  # of one descent; a larger budget goes to more starts

Points = Float[np.ndarray, "start coordinate"]
Weights = Float[np.ndarray, "start case figure"]


def descend(search: Search, starts: Sequence[Setting], candidates: float) -> None:
    """The smooth law gives the direction, and the sampled law scores each iterate.

    A check that an iterate fails joins its next gradient. The smooth law cannot see every failure,
    so such an iterate also steps back towards the last one that passed.
    """
    space, budget = search.space, search.budget
    iterates = candidates / (1 + budget.gradient_cost * (1.5 if search.problem.guards else 1))
    count = int(np.clip(iterates // _MOST_STEPS, 2, 8))
    points = np.resize([*map(space.encode, starts)], (count, space.size))
    points[len(starts) :] += _noise(search, _SCATTER, count - len(starts[:count]))
    mean, square = np.zeros_like(points), np.zeros_like(points)
    passed = np.full_like(points, np.nan)
    rates = np.linspace(_FIRST_RATE, _LAST_RATE, max(int(iterates / count) - 1, 2))
    for step, rate in enumerate(rates):
        draws = search.draws(step)
        settings = [*map(space.snap, points)]
        scores = search.score(settings, "descent", step, draws)
        passed = np.where(scores.passes()[:, None], [*map(space.encode, settings)], passed)
        nearby = np.clip(points + _noise(search, _DITHER, count), 0, 1)
        slopes, taken = directions(
            search.problem, space, nearby, scores.loss_weights(), draws, search.random
        )
        search.gradients += taken
        slopes *= ~((points <= 0) & (slopes > 0) | (points >= 1) & (slopes < 0))
        mean += (1 - _MOMENTUM) / (1 - _MOMENTUM ** (step + 1)) * (slopes - mean)
        square += (1 - _SCALE_MEMORY) / (1 - _SCALE_MEMORY ** (step + 1)) * (slopes**2 - square)
        points += _STEP_BACK * ~scores.passes()[:, None] * np.nan_to_num(passed - points)
        points = np.clip(points - rate * mean / (np.sqrt(square) + 1e-8), 0, 1)
    search.score([*map(space.snap, points)], "descent", len(rates))


def directions(
    problem: Problem,
    space: Space,
    points: Points,
    weights: Weights,
    draws: Sequence[Draw],
    random: np.random.Generator,
) -> tuple[Points, int]:
    """Which way the loss rises at each point, and how many gradients that took.

    One is of the given traffic and one of a guard, each on a draw picked in proportion to its
    weight. Their norms span five orders of magnitude, so only their directions count.
    """
    is_guard = np.array([problem.cases[each.case].is_guard for each in draws])
    weights = weights[:, [each.case for each in draws], : len(problem.objective.weights)]
    wanted = []
    for start, own in enumerate(np.abs(weights).sum(axis=-1)):
        for part in (own * ~is_guard, own * is_guard):
            if part.any():
                place = random.choice(len(draws), p=part / part.sum())
                wanted.append((start, place, min(part.sum() / own[~is_guard].sum(), 2)))
    found = slopes_at(problem, space, [(points[s], draws[p], weights[s, p]) for s, p, _ in wanted])
    total = np.zeros_like(points)
    for (start, _, weight), slope in zip(wanted, found, strict=True):
        total[start] += weight * slope / (np.linalg.norm(slope) + 1e-30)
    return total, len(wanted)


def slopes_at(
    problem: Problem, space: Space, wanted: Sequence[tuple[Point, Draw, np.ndarray]]
) -> list[Point]:
    """The gradient of weighted figures by each coordinate, at the nearest point on the grid."""
    found = gradients(problem, [(space.snap(point), each, w) for point, each, w in wanted])
    return [
        np.nan_to_num(_by_value(space, scenario, gradient), posinf=0, neginf=0)
        * space.stretch(point)
        for (point, draw, _), gradient in zip(wanted, found, strict=True)
        for scenario in [problem.scenarios[problem.cases[draw.case].owner]]
    ]


def gradient_shares(
    problem: Problem, space: Space, answer: Setting, draws: Sequence[Draw]
) -> dict[str, float]:
    """Each knob's share of the fall in the objective that gradients forecast, along the line from
    today's setting to the answer. A single gradient would show the ripples of the smooth model.
    """
    begin, end = space.encode(space.base), space.encode(answer)
    along = np.linspace(begin, end, 2 * len(draws) + 1)[1::2]
    weights = [problem.objective.weights] * len(draws)
    slopes = np.array(slopes_at(problem, space, [*zip(along, draws, weights, strict=True)]))
    slopes /= np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-30
    shares = np.bincount(space.axis_of, slopes.sum(axis=0) * (begin - end))
    return dict(zip(space.names, shares / (np.abs(shares).sum() + 1e-30), strict=True))


def _by_value(space: Space, scenario: Scenario, gradient: Setting) -> Point:
    """The engine's gradient by each port's thresholds, summed over the ports of a group."""
    base, slopes = space.base, {name: np.atleast_1d(gradient[name]) for name in space.names}
    if np.ndim(gradient.pmax):
        group = scenario.group_of_ports(base)
        scale = per_port(scenario, base.replace(**dict.fromkeys(THRESHOLDS, 1)), spelled_out=True)
        for name in slopes.keys() & THRESHOLDS:
            by_port = slopes[name][: len(group)] * scale[name][: len(group)]
            slopes[name] = np.bincount(group, by_port, len(base.groups))
    return np.concatenate([*slopes.values()])


def _noise(search: Search, scale: float, count: int) -> Points:
    """The same for all of a knob's ports."""
    space = search.space
    return search.random.normal(0, scale, (count, len(space.names)))[:, space.axis_of]
