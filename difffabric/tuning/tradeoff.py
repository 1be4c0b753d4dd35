"""The trade-off between completion time and queueing, as a front."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from difffabric.control.setting import Setting
from difffabric.errors import InputError
from difffabric.scenario import Scenario
from difffabric.tuning.evaluation.evaluator import Evaluator
from difffabric.tuning.evaluation.scores import Draw
from difffabric.tuning.objectives import FIGURES, Objective
from difffabric.tuning.optimizers.descent import Descent
from difffabric.tuning.optimizers.effort import GRADIENT_RUNS, Effort
from difffabric.tuning.optimizers.search import distinct
from difffabric.tuning.optimizers.starts import presets, quick_starts
from difffabric.tuning.space import Bounds, Space

_QUEUE_WEIGHTS = (0.0, 0.02, 0.08, 0.3)  # one descent for each; completion time has the rest
_AXES = ["queue_delay_us", "completion_us"]
_GENERATIONS = 10
_SCATTER = 0.15  # of a knob's range


def front(
    scenario: Scenario,
    *,
    seed: int = 0,
    knobs: Iterable[str] | None = None,
    freeze: Iterable[str] = (),
    bounds: Bounds | None = None,
    also: Mapping[str, Setting] | None = None,
    effort: float = 1.0,
    progress: Callable[[float], None] | None = None,
) -> pd.DataFrame:
    """A row for each setting, by queueing delay; `on_front` marks those that no other beats in
    both that and completion time.

    Descents that weigh queueing differently find first points, and the front is then bred from its
    own members. All that were ever on it, the presets and `also` end in one batch, on new seeds.
    """
    if not 0 < effort <= 1000:
        raise InputError("the effort must be above 0 and at most 1,000")
    progress = progress or (lambda done: None)
    evaluator = Evaluator([scenario], None, Objective.of(), conditions=[], seed=seed, jittered=True)
    space = Space.of([scenario], knobs=knobs, freeze=freeze, bounds=bounds)
    runs = Effort.of(evaluator.size_up(), effort).runs
    named = {"current": scenario.setting, **presets(scenario), **(also or {})}
    random, draws = np.random.default_rng([seed, 1]), evaluator.draws(2)
    brood = max(int(0.6 * runs / _GENERATIONS / len(draws)), 2)

    best: list[Setting] = []
    found: list[Setting] = []
    figures = np.empty((0, 2))
    young = [*map(space.adopt, named.values()), *_descended(evaluator, space, 0.2 * runs)]
    for generation in range(_GENERATIONS):
        progress((generation + 1) / (_GENERATIONS + 2))
        figures = np.vstack([figures, _scored(evaluator, young, draws)[_AXES]])
        kept = np.flatnonzero(_unbeaten(figures))
        best, figures = [(best + young)[place] for place in kept], figures[kept]
        found += best
        parents = np.array([*map(space.encode, best or young)])
        young = [*map(space.snap, _children(parents, brood, random))]

    known = [each.to_dict() for each in named.values()]
    settings = [*named.values(), *(each for each in distinct(found) if each.to_dict() not in known)]
    table = _scored(evaluator, settings, evaluator.draws(3))
    table.insert(0, "name", [*named, *[""] * (len(settings) - len(named))])
    table.insert(1, "on_front", _unbeaten(table[_AXES].to_numpy()))
    table = table.join(pd.DataFrame([each.to_dict() for each in settings]))
    return table.dropna(subset=_AXES).sort_values(_AXES, ignore_index=True)


def _descended(evaluator: Evaluator, space: Space, runs: float) -> list[Setting]:
    objectives = [{"completion_us": 1 - each, "queue_delay_us": each} for each in _QUEUE_WEIGHTS]
    weights = np.array([[Objective.of(each).weights] for each in objectives])
    quick, _, deep = quick_starts(space.scenarios[0])
    steps = max(int(runs / len(weights) / GRADIENT_RUNS), 1)
    descent = Descent(evaluator, space, [deep, deep, quick, quick], steps)
    points = [*descent.points]
    for draw in evaluator.draws(steps):
        descent.step(weights, draw)
        points += [*descent.points]
    return distinct([*map(space.snap, points)])


def _scored(
    evaluator: Evaluator, settings: Sequence[Setting], draws: Sequence[Draw]
) -> pd.DataFrame:
    """Mean figures. A setting that leaves a run unfinished has none."""
    scores = evaluator.score(settings, draws)
    means = np.where(
        scores.finished.all(axis=1, keepdims=True), scores.figures.mean(axis=1)[:, 0], np.nan
    )
    return pd.DataFrame(means, columns=list(FIGURES))


def _unbeaten(figures: Float[np.ndarray, "setting 2"]) -> Bool[np.ndarray, " setting"]:
    """Of equal rows, only the first."""
    order = np.lexsort(figures.T[::-1])
    second = np.nan_to_num(figures[order, 1], nan=np.inf)
    least_before = np.minimum.accumulate([np.inf, *second[:-1]])
    return (second < least_before)[np.argsort(order)]


def _children(parents: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Each lies between two parents, but for some of its knobs, which are scattered."""
    first, second = random.choice(parents, (2, count))
    moved = random.random(first.shape) < 0.4
    between = first + 0.5 * random.random((count, 1)) * (second - first)
    return between + moved * random.normal(0, _SCATTER, first.shape)
