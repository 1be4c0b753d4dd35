"""The trade-off between completion time and queueing, as a front."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from difffabric.control.setting import Setting
from difffabric.errors import InputError
from difffabric.scenario import Scenario
from difffabric.tuning.descent import descend
from difffabric.tuning.evaluation import Draw, draw, evaluate
from difffabric.tuning.objectives import FIGURES, Objective
from difffabric.tuning.problem import JOB_TOLERANCE, Problem
from difffabric.tuning.search import Search, distinct
from difffabric.tuning.space import Bounds, Space
from difffabric.tuning.starts import presets, quick_starts
from difffabric.tuning.tuner import begin
from difffabric.tuning.verdict import other_traffic

_QUEUE_WEIGHTS = (0.02, 0.3)  # one descent for each; completion time has the rest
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
    both that and completion time. `other_traffic` is the worst change in time of the traffic that
    guards a tuning, and a setting is `safe` if that is no slower.

    Descents that weigh queueing differently find first points, and the front then evolves from its
    own members. All that were ever on it, the presets and `also` end in one batch, on new draws.
    """
    if not 0 < effort <= 1000:
        raise InputError("the effort must be above 0 and at most 1,000")
    progress = progress or (lambda done: None)
    unlimited = Objective.of(limits={"completion_us": None, "paused_us": None})
    problem = Problem.of([scenario], unlimited).condensed.as_given
    random = np.random.default_rng([seed, 1])
    space = Space.of([scenario], knobs=knobs, freeze=freeze, bounds=bounds)
    search = begin(problem, space, [scenario.setting], "descent", effort, random)
    named = {"current": scenario.setting, **presets(scenario), **(also or {})}
    draws, candidates = draw(problem, [0, 0], random), search.budget.candidates
    count = max(int(0.6 * candidates / _GENERATIONS / len(draws)), 2)

    best: list[Setting] = []
    found: list[Setting] = []
    figures = np.empty((0, 2))
    young = [*map(space.adopt, named.values()), *_descended(search, 0.3 * candidates)]
    for generation in range(_GENERATIONS):
        progress((generation + 1) / (_GENERATIONS + 2))
        figures = np.vstack([figures, _scored(problem, young, draws)[_AXES]])
        kept = np.flatnonzero(_unbeaten(figures))
        best, figures = [(best + young)[place] for place in kept], figures[kept]
        found += best
        parents = np.array([*map(space.encode, best or young)])
        young = [*map(space.snap, _children(parents, count, random))]

    known = [each.to_dict() for each in named.values()]
    settings = [*named.values(), *(each for each in distinct(found) if each.to_dict() not in known)]
    table = _scored(problem, settings, draw(problem, [0] * 3, random))
    table.insert(0, "name", [*named, *[""] * (len(settings) - len(named))])
    table.insert(1, "on_front", _unbeaten(table[_AXES].to_numpy()))
    table.insert(2, "other_traffic", worst := other_traffic(scenario, settings, 2, random))
    table.insert(3, "safe", worst <= JOB_TOLERANCE)
    table = table.join(pd.DataFrame([each.to_dict() for each in settings]))
    return table.dropna(subset=_AXES).sort_values(_AXES, ignore_index=True)


def _descended(search: Search, candidates: float) -> list[Setting]:
    found: list[Setting] = []
    for weight in _QUEUE_WEIGHTS:
        weights = Objective.of({"completion_us": 1 - weight, "queue_delay_us": weight}).weights
        objective = replace(search.problem.objective, weights=weights)
        own = replace(search, problem=replace(search.problem, objective=objective), tried=[])
        descend(own, quick_starts(search.space.scenarios[0])[:2], candidates / len(_QUEUE_WEIGHTS))
        found += [each.setting for each in own.tried]
    return distinct(found)


def _scored(problem: Problem, settings: Sequence[Setting], draws: Sequence[Draw]) -> pd.DataFrame:
    """Mean figures. A setting that leaves a run unfinished has none."""
    scores = evaluate(problem, settings, draws)
    means = scores.figures.mean(axis=1)[:, : len(FIGURES)]
    finished = scores.finished.all(axis=1, keepdims=True)
    return pd.DataFrame(np.where(finished, means, np.nan), columns=list(FIGURES))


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
