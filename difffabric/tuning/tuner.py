"""`tune`: the search from end to end."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from difffabric.batch.grouping import run_concurrently
from difffabric.control.knobs import THRESHOLDS
from difffabric.control.law import RateLaw
from difffabric.control.setting import By, Setting
from difffabric.errors import InputError, InputWarning, unknown
from difffabric.scenario import Scenario
from difffabric.simulation import setting_of
from difffabric.tuning.conditions import Condition
from difffabric.tuning.evaluation.evaluator import Evaluator
from difffabric.tuning.evaluation.gradients import compile_gradients
from difffabric.tuning.job_figures import with_jobs
from difffabric.tuning.objectives import Limits, Objective, ObjectiveSpec
from difffabric.tuning.optimizers import starts as known
from difffabric.tuning.optimizers.black_box import BASELINES, polish
from difffabric.tuning.optimizers.descent import descend, scattered
from difffabric.tuning.optimizers.effort import Effort
from difffabric.tuning.optimizers.search import Search, distinct
from difffabric.tuning.space import Bounds, Space
from difffabric.tuning.tuned import Tuned
from difffabric.tuning.verdict import conclude, rollout

METHODS = ("gradient", "descent", *BASELINES)
_DESCENT_SHARE = 0.75  # of the search's runs; the polish gets the rest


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
    progress: Callable[[float, str], None] | None = None,
    on_best: Callable[[Setting], None] | None = None,
    share: float = 0.9,
) -> Tuned:
    """One setting for a scenario, or for a mix with `weights`, and whether it is worth adopting.

    `objective` is a figure's name, a JAX function of a `Result` (positive; less is better), or a
    dict of those with weights. `limits` maps figures to a number, `"current"` or None (no limit);
    completion time and pauses are limited to the current setting's unless they are named there.
    `"job:NAME"` is a figure too: that job's time.

    `knobs` are tuned (by default all that the NIC has, but `window`), less those in `freeze`,
    within `bounds`. Thresholds are for the whole fabric, or `by` speed, tier or port.

    Candidates are judged as given and under `conditions` (by default a set around the given one;
    `[]` for none), by their mean or their worst. A change is advised if the gain's whole interval
    lies above the share `worth`. It has the fewest knobs that give `share` of the best gain.

    The search starts from the current setting and from `starts` (by default the presets and a few
    quick settings). `method` is `"gradient"` (descent, then polish), `"descent"` alone, or a
    baseline: `"cma"`, `"annealing"`, `"evolution"`, `"random"`. `mode` may be a rate law of your
    own. `effort` multiplies the number of runs. `on_best` is shown each best setting so far, and
    Ctrl-C ends the search with it.
    """
    scenarios = (scenario,) if isinstance(scenario, Scenario) else tuple(scenario)
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    if not (0 < effort <= 1000 and 0 <= worth < 1):
        raise InputError("the effort must be above 0 and at most 1,000, and `worth` from 0 to 1")
    if not 0 < share <= 1:
        raise InputError("the share of the gain must be above 0 and at most 100%")
    scenarios, objective, limits = with_jobs(scenarios, objective, limits)
    wanted = Objective.of(objective, limits)
    evaluator = Evaluator(
        scenarios, weights, wanted, conditions, judge, mode, seed, by != "fabric", jittered=True
    )
    if knobs is None and not evaluator.is_built_in:
        knobs = [*THRESHOLDS, *(knob.name for knob in evaluator.law.knobs if knob.search)]
    space = Space.of(
        scenarios, knobs=knobs, freeze=freeze, bounds=bounds, by=by, own=evaluator.law.knobs
    )
    if method not in BASELINES and not (
        evaluator.law.smooth or evaluator.law.differentiable_form()
    ):
        message = f"{evaluator.law!r} has no `differentiable_form`, so it is tuned by CMA-ES"
        warnings.warn(message, InputWarning, stacklevel=2)
        method = "cma"
    search = Search(evaluator, space, np.random.default_rng([seed, 1]))
    search.report, search.on_best = progress or search.report, on_best or search.on_best

    presets = known.presets(scenarios[0])
    starts = known.usual(scenarios[0]) if starts is None else starts
    origins = [setting_of(scenarios[0], each) for each in (None, *starts)]
    if strays := [each.law for each in origins if each.law != origins[0].law]:
        raise InputError(f"a start is one of {strays[0].upper()}, not of {origins[0].law.upper()}")
    try:
        begin(search, origins, effort, method)
        optimize(search, method)
        return conclude(search, presets, worth, interrupted=False, share=share)
    except KeyboardInterrupt:
        if not search.tried:
            raise
        search.effort = Effort(min(search.effort.runs, 300))
        return conclude(search, presets, worth, interrupted=True)


def retune(
    scenario: Scenario | Sequence[Scenario], setting: Setting | str | None = None, **options: Any
) -> Tuned:
    """Once the fabric or its traffic has changed: tune from the setting that runs today, and
    advise a change only if it gains 3% for sure. `options` are those of `tune`.
    """
    scenarios = [scenario] if isinstance(scenario, Scenario) else scenario
    today = [each.replace(setting=setting_of(each, setting)) for each in scenarios]
    return tune(today, **{"starts": (), "worth": 0.03, **options})


def begin(search: Search, origins: Sequence[Setting], effort: float, method: str) -> None:
    """Size the effort and score the starts, while the gradient compiles."""
    evaluator = search.evaluator
    gradient = [] if method in BASELINES else [partial(compile_gradients, evaluator)]

    def size() -> None:
        search.announce("compiling")
        if not search.effort.runs:
            in_turn = method == "annealing"  # it tries one setting at a time
            width = 1 if in_turn else evaluator.width_of(evaluator.parts)
            search.effort = Effort.of(evaluator.size_up(), effort, width)

    def screen() -> None:
        size()
        search.score(distinct([*map(search.space.adopt, origins)]), "start", 0)
        evaluator.compile_runs()
        if gradient and evaluator.is_dcqcn and len(evaluator.parts) == 1:  # there is time to spare
            rollout.compile_stages(evaluator)

    if len(evaluator.parts) > 1:
        size()  # which tells the phases that are worth a gradient
    run_concurrently([screen, *gradient])


def optimize(search: Search, method: str) -> None:
    starts = [each.setting for each in search.best(search.effort.starts)]
    if method in BASELINES:
        BASELINES[method](search, starts)
    elif method == "descent":
        descend(search, scattered(search, starts), search.left)
    else:
        descend(search, scattered(search, starts), _DESCENT_SHARE * search.left)
        polish(search, search.best()[0].setting)
