"""The trade-off between completion time and queueing, as a front."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import pandas as pd

from difffabric.dcqcn.setting import Setting
from difffabric.errors import InputError
from difffabric.scenario import Scenario
from difffabric.tuning.descent import Descent
from difffabric.tuning.effort import GRADIENT_RUNS, Effort
from difffabric.tuning.judge import Judge
from difffabric.tuning.objectives import FIGURES, Objective
from difffabric.tuning.search import distinct
from difffabric.tuning.space import Bounds, Space
from difffabric.tuning.starts import presets, quick_starts

_QUEUE_WEIGHTS = (0.0, 0.02, 0.08, 0.3)  # one descent for each; completion time has the rest
_SCATTER = 0.12  # of a knob's range, around the descents' iterates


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

    Descents that weigh queueing differently go side by side. Their iterates, points around those,
    the presets and `also` are then run as one batch in sampled mode, on the fabric as given.
    """
    if not 0 < effort <= 1000:
        raise InputError("the effort must be above 0 and at most 1,000")
    progress = progress or (lambda done: None)
    judge = Judge([scenario], None, Objective.of(), conditions=[], seed=seed)
    space = Space.of([scenario], knobs=knobs, freeze=freeze, bounds=bounds)
    runs = Effort.of(judge.size_up(), effort).runs / 2
    wishes = [{"completion_us": 1 - each, "queue_delay_us": each} for each in _QUEUE_WEIGHTS]
    weights = np.array([[Objective.of(wish).weights] for wish in wishes])
    quick, _, deep = quick_starts(scenario)
    steps = max(int(runs / len(weights) / GRADIENT_RUNS / 2), 1)
    descent = Descent(judge, space, [deep, deep, quick, quick], steps)
    points = [*descent.points]
    for step, draw in enumerate(judge.draws(steps)):
        progress(0.5 * step / steps)
        descent.step(weights, draw)
        points += [*descent.points]

    random, draws = np.random.default_rng([seed, 1]), judge.draws(3)
    near = random.choice(points, int(runs / len(draws)))
    found = [*map(space.snap, [*points, *random.normal(near, _SCATTER)])]
    named = {"current": scenario.setting, **presets(scenario), **(also or {})}
    settings = [*named.values(), *distinct(found)]
    progress(0.5)
    scores = judge.score(settings, draws)
    table = pd.DataFrame(scores.figures.mean(axis=1)[:, 0], columns=list(FIGURES))
    table.insert(0, "name", [*named, *[""] * (len(settings) - len(named))])
    table = table.join(pd.DataFrame([each.to_dict() for each in settings]))
    table = table[scores.finished.all(axis=1)]
    table = table.sort_values(["queue_delay_us", "completion_us"], ignore_index=True)
    fastest_before = table["completion_us"].cummin().shift(fill_value=np.inf)
    table.insert(1, "on_front", table["completion_us"] < fastest_before)
    return table
