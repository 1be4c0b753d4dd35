"""`tune`: search for candidates, choose one, and test it on fresh draws."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from difffabric.batch.spreading import run_concurrently
from difffabric.control.knobs import THRESHOLDS
from difffabric.control.law import RateLaw
from difffabric.control.laws import is_users
from difffabric.control.setting import By, Setting
from difffabric.errors import InputError, unknown
from difffabric.scenario import Scenario, check_scenario
from difffabric.simulation import setting_of
from difffabric.tuning import starts as known
from difffabric.tuning.black_box import BASELINES, polish
from difffabric.tuning.choice import choose
from difffabric.tuning.conditions import Condition
from difffabric.tuning.descent import descend
from difffabric.tuning.evaluation import compile_gradients, draw
from difffabric.tuning.objectives import Limits, Objective, ObjectiveSpec
from difffabric.tuning.problem import Problem
from difffabric.tuning.search import Budget, Progress, Search, best_of, distinct
from difffabric.tuning.space import Bounds, Space
from difffabric.tuning.tuned import Tuned
from difffabric.tuning.verdict import Verdict

METHODS = ("gradient", "descent", *BASELINES)
FIRST_STAGE = "compiling a run"
_DESCENT_SHARE = 0.75  # of the search's runs; the polish gets the rest
_SAMPLES = 4  # of every case, which the steps of a search meet in turn


def tune(
    scenario: Scenario | Sequence[Scenario],
    *,
    seed: int = 0,
    weights: Sequence[float] | None = None,
    objective: ObjectiveSpec = "cost_us",
    limits: Limits | None = None,
    knobs: Iterable[str] | None = None,
    freeze: Iterable[str] = (),
    bounds: Bounds | None = None,
    by: By = "fabric",
    conditions: Sequence[Condition] | None = None,
    judge: Literal["mean", "worst"] = "mean",
    worth: float = 0.01,
    starts: Sequence[Setting | str] | None = None,
    method: str = "gradient",
    mode: str | RateLaw = "sampled",
    effort: float = 1.0,
    progress: Progress | None = None,
    on_best: Callable[[Setting], None] | None = None,
    share: float = 0.9,
) -> Tuned:
    """One setting for a scenario, or for a mix with `weights`, and whether it is worth adopting.

    `objective` is a figure's name, a JAX function of a `Result` (positive; less is better), or a
    dict of those with weights. `limits` maps figures to a number, `"current"` or None (no limit);
    completion time, pauses and drops are limited to today's unless they are named there.
    `"job:NAME"` is a figure too: that job's time.

    `knobs` are tuned (by default all that the NIC has, but `window`), less those in `freeze`,
    within `bounds`. Thresholds are for the whole fabric, or `by` speed, tier or port. Each class
    after the first has its own, and a weight: `"storage.kmin_kb"`, `"storage.weight"`.

    Candidates are judged as given and under `conditions` (by default a set around the given one),
    by their mean or their worst. They must also slow no other traffic on the same fabric;
    `conditions=[]` lifts that guard too. A change is advised if the gain's whole interval lies
    above the share `worth`. It has the fewest knobs that give `share` of the best gain.

    The search starts from the current setting and from `starts` (by default a few that recover
    quickly). `method` is `"gradient"` (descent, then polish), `"descent"` alone, or a
    baseline: `"cma"`, `"annealing"`, `"evolution"`, `"random"`. `mode` may be a rate law of your
    own; CMA-ES tunes one that has no gradient. `effort` multiplies the number of runs. `on_best`
    is shown each best setting so far, and Ctrl-C ends the search with it.
    """
    scenarios = (scenario,) if isinstance(scenario, Scenario) else tuple(scenario)
    scenarios = tuple(map(_with_class_knobs, scenarios))
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    if not (0 < effort <= 1000 and 0 <= worth < 1):
        raise InputError("the effort must be above 0 and at most 1,000, and `worth` from 0 to 1")
    if not 0 < share <= 1:
        raise InputError("the share of the gain must be above 0 and at most 100%")
    wanted = Objective.of(objective, limits, scenarios)
    problem = Problem.of(scenarios, wanted, weights, conditions, judge, mode)
    law, first = problem.law, scenarios[0]
    if knobs is None and is_users(law):
        knobs = [*THRESHOLDS, *(knob.name for knob in law.knobs if knob.search)]
    space = Space.of(scenarios, knobs=knobs, freeze=freeze, bounds=bounds, by=by, own=law.knobs)
    if method == "gradient" and not (law.smooth or law.differentiable_form()):
        method = "cma"
    starts = known.usual(first) if starts is None else starts
    origins = [setting_of(first, each) for each in (None, *starts)]
    if strays := [each.law for each in origins if each.law != first.setting.law]:
        raise InputError(f"a start is one of {strays[0].upper()}, not of {origins[0].law.upper()}")

    random = np.random.default_rng([seed, 1])
    report, keep = progress or (lambda done, stage: None), on_best or (lambda setting: None)
    search = begin(problem.condensed, space, origins, method, effort, random, report, keep)
    try:
        optimize(search, method)
        choice, interrupted = choose(problem, search, share), False
    except KeyboardInterrupt:
        search.report(1, "interrupted; testing the best so far")
        choice, interrupted = choose(problem, search, share=None), True
    search.report(1, "testing on fresh draws")
    verdict = Verdict.of(problem, choice.setting, worth, random)
    return Tuned.of(search, choice, verdict, interrupted)


def retune(
    scenario: Scenario | Sequence[Scenario], setting: Setting | str | None = None, **options: Any
) -> Tuned:
    """Once the fabric or its traffic has changed: tune from the setting that runs today, and
    advise a change only if it gains 3% for sure. `options` are those of `tune`.
    """
    scenarios = [scenario] if isinstance(scenario, Scenario) else scenario
    today = [each.replace(setting=setting_of(each, setting)) for each in scenarios]
    return tune(today, **{"starts": (), "worth": 0.03, **options})


def begin(
    problem: Problem,
    space: Space,
    starts: Sequence[Setting],
    method: str,
    effort: float,
    random: np.random.Generator,
    report: Progress = lambda done, stage: None,
    on_best: Callable[[Setting], None] = lambda setting: None,
) -> Search:
    """A search that has scored its starts. Its gradient compiles meanwhile."""
    began, count, descends = time.perf_counter(), len(problem.cases), method not in BASELINES

    def started() -> Search:
        report(0, FIRST_STAGE)
        draws = draw(problem, [*range(count)] * _SAMPLES, random)
        samples = [draws[first : first + count] for first in range(0, len(draws), count)]
        budget = Budget.of(problem, samples[0], effort)
        search = Search(problem, space, samples, budget, random, report, on_best, began)
        search.score(distinct([*map(space.adopt, starts)]), "start", 0)
        if descends:
            report(0, "compiling the gradient")
        return search

    compiling = [partial(compile_gradients, problem, space.adopt(space.base))] if descends else []
    return run_concurrently([started, *compiling])[0]


def _with_class_knobs(scenario: Scenario) -> Scenario:
    check_scenario(scenario)
    if (setting := scenario.by_class(scenario.setting)) is scenario.setting:
        return scenario
    return scenario.replace(setting=setting, sources=scenario.sources)


def optimize(search: Search, method: str) -> None:
    """From the best of the starts, until the budget is spent."""
    starts = [each.setting for each in best_of(search.tried, 8)]
    if method in BASELINES:
        BASELINES[method](search, starts)
    elif method == "descent":
        descend(search, starts, search.left)
    else:
        descend(search, starts, _DESCENT_SHARE * search.left)
        polish(search, best_of(search.tried, 1)[0].setting)
