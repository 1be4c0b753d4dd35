"""Settings in, scores out. Nothing here keeps any state."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from difffabric import batch
from difffabric.control.law import RateLaw
from difffabric.control.setting import Setting
from difffabric.diagnosis.jobs import times_us
from difffabric.engine.build import per_port
from difffabric.engine.padding import fitted, with_bytes
from difffabric.engine.results import Result
from difffabric.engine.types import Model
from difffabric.errors import InputError
from difffabric.scenario import Scenario
from difffabric.tuning.conditions import Condition
from difffabric.tuning.objectives import COMPLETION, WeightedLoss, extrapolated, measure
from difffabric.tuning.problem import Case, Part, Problem
from difffabric.tuning.scores import Scores

PATIENCE = 3  # a candidate's run is cut off at this many times the time of today's
_STEP_S, _CELL_S = 6e-6, 3e-8  # on one core: a step's time, and more for each port and hop


class Draw(NamedTuple):
    """One instance of a case, with its own routes, slow links and start times."""

    case: int
    seed: int  # of the marks
    models: tuple[Model, ...]  # of the case's parts
    today: tuple[Result, ...]  # their runs under the current setting

    @property
    def seconds(self) -> Float[np.ndarray, " part"]:
        """Each run's rough time. It comes from counts and never from a clock, so that a seed gives
        the same answer on any machine with the same kind of device.
        """
        cells = [
            m.schedule.connections * m.routes.data.shape[1] + m.network.ports for m in self.models
        ]
        return np.array([each.steps for each in self.today]) * (_STEP_S + _CELL_S * np.array(cells))


def draw(problem: Problem, cases: Sequence[int], random: np.random.Generator) -> list[Draw]:
    """A new draw for each entry of `cases`."""
    draws = _instances(problem, cases, random)
    (today,) = run_all(problem, [None], draws)
    return [each._replace(today=results) for each, results in zip(draws, today, strict=True)]


def _instances(problem: Problem, cases: Sequence[int], random: np.random.Generator) -> list[Draw]:
    by_round = random.integers(2**30, size=len(cases)).tolist()
    seeds = [by_round[cases[:place].count(case)] for place, case in enumerate(cases)]

    built = cache(Condition.model)  # the guards of a round share their routes

    def model_of(case: Case, part: Part, seed: int) -> Model:
        model = built(case.condition, part.scenario, seed)
        return fit(
            problem, case, model if part.sizes is None else with_bytes(model, part.sizes), part
        )

    return [
        Draw(place, seed, tuple(model_of(case, part, seed) for part in case.parts), ())
        for place, seed in zip(cases, seeds, strict=True)
        for case in [problem.cases[place]]
    ]


def fit(problem: Problem, case: Case, model: Model, part: Part) -> Model:
    """In the part's size. A user's own objective is shown every port, where it was."""
    return fitted(model, part.size) if case.is_guard or not problem.objective.customs else model


def survey(
    problem: Problem, seconds: float, least: int, most: int, random: np.random.Generator
) -> list[Draw]:
    """New draws of every case: as many as run in about this time, but from `least` to `most`.

    The cases as given get twice the time, since their figures are the ones that a user reads.
    """
    first = draw(problem, range(len(problem.cases)), random)
    shares = [2 if each.case in problem.given else 1 for each in first]
    counts = [
        int(np.clip(share * seconds / each.seconds.sum(), least * (share + 2) // 3, share * most))
        for each, share in zip(first, shares, strict=True)
    ]
    more = [case for n in range(1, max(counts)) for case, count in enumerate(counts) if n < count]
    return first + draw(problem, more, random)


def evaluate(problem: Problem, settings: Sequence[Setting], draws: Sequence[Draw]) -> Scores:
    """Every setting on every draw, beside today's."""
    return scores_of(problem, draws, run_all(problem, settings, draws))


def run_all(
    problem: Problem, settings: Sequence[Setting | None], draws: Sequence[Draw]
) -> list[list[tuple[Result, ...]]]:
    """By setting, draw and part. None stands for each scenario's own setting."""
    runs, models = [], [_cut_off(problem, each) for each in draws]
    for setting in settings:
        forms = [for_engine(problem, scenario, setting) for scenario in problem.scenarios]
        for each, own in zip(draws, models, strict=True):
            form = forms[problem.cases[each.case].owner]
            runs += [batch.Run(model, form, each.seed) for model in own]
    results = iter(batch.run_many(runs, problem.law))
    return [[tuple(next(results) for _ in each.models) for each in draws] for _ in settings]


def scores_of(
    problem: Problem, draws: Sequence[Draw], results: Sequence[Sequence[tuple[Result, ...]]]
) -> Scores:
    rows = [[each.today for each in draws], *results]
    figures = np.array([[*map(_figures, [problem] * len(draws), draws, row)] for row in rows])
    finished = np.array([[all(run.finished for run in runs) for runs in row] for row in rows])
    case = np.array([each.case for each in draws])
    return Scores(problem, case, figures[0], finished[0], figures[1:], finished[1:])


def gradients(
    problem: Problem, wanted: Sequence[tuple[Setting, Draw, Float[np.ndarray, " figure"]]]
) -> list[Setting]:
    """Of each setting's weighted figures, on the heaviest part of its draw that congests.

    They are by the setting as the engine takes it: with thresholds by port, unless it has scalars.
    """
    by_loss: dict[WeightedLoss, dict[int, batch.Run]] = {}
    for place, (setting, each, weights) in enumerate(wanted):
        case = problem.cases[each.case]
        loss = WeightedLoss(() if case.is_guard else problem.objective.customs)
        count = len(problem.objective.weights) - len(problem.objective.customs) + len(loss.customs)
        part = heaviest_part(case, each)
        model, size = _cut_off(problem, each)[part], case.parts[part].gradient_size
        model = fitted(model, size) if size else model
        form = per_port(problem.scenarios[case.owner], setting)
        by_loss.setdefault(loss, {})[place] = batch.Run(model, form, each.seed, weights[:count])
    found: dict[int, Setting] = {}
    for loss, runs in by_loss.items():
        slopes = batch.gradients(loss, [*runs.values()], differentiable_form(problem.law))
        found |= zip(runs, (each.by["setting"] for each in slopes), strict=True)
    return [found[place] for place in range(len(wanted))]


def compile_gradients(problem: Problem, setting: Setting) -> None:
    """By runs that end at once. Which of several phases needs one is not known yet."""
    cases = [place for place, case in enumerate(problem.cases) if len(case.parts) == 1]
    draws = [
        each._replace(models=(_ending_by(model, 1e-3),))
        for each in _instances(problem, cases, np.random.default_rng(0))
        for model in each.models
    ]
    gradients(problem, [(setting, each, problem.objective.weights) for each in draws])


def whole_run(problem: Problem, setting: Setting | None, draw: Draw) -> Result:
    """A draw of a scenario as given, as `simulate` would return it."""
    case = problem.cases[draw.case]
    scenario = problem.scenarios[case.owner]
    model = fitted(case.condition.model(scenario, draw.seed), like=draw.models[0])
    form = for_engine(problem, scenario, setting)
    (result,) = batch.run_many([batch.Run(model, form, draw.seed)], problem.law)
    ran = case.condition.routed(scenario, draw.seed)
    ran = ran if setting is None else ran.replace(setting=setting)
    return result.replace(scenario=ran).precise()


def heaviest_part(case: Case, draw: Draw) -> int:
    """Without marks or pauses a gradient is 0, so a part that has them comes first."""

    def weight(place: int) -> tuple[bool, float]:
        today = draw.today[place]
        congests = bool(today.marked_packets > 0 or today.paused_us > 0)
        return congests, case.parts[place].weight * float(today.elapsed_us)

    return max(range(len(draw.today)), key=weight, default=0)


def differentiable_form(law: RateLaw) -> RateLaw:
    twin = law if law.smooth else law.differentiable_form()
    if twin is None:
        raise InputError(
            f"{law!r} has no gradient: give it a `differentiable_form`, or use method='cma'"
        )
    return twin


def for_engine(problem: Problem, scenario: Scenario, setting: Setting | None) -> Setting:
    """With the law's own knobs, and by port, so that all settings share a program."""
    setting = scenario.setting if setting is None else setting
    defaults = {knob.name: np.asarray(float(knob.default)) for knob in problem.law.knobs}
    own = {name: setting.own.get(name, default) for name, default in defaults.items()}
    setting = per_port(scenario, replace(setting, own=own), spelled_out=True)
    return setting.by_nic(len(setting.pmax)) if problem.has_knobs_by_nic else setting


def _cut_off(problem: Problem, draw: Draw) -> Sequence[Model]:
    """Its models, with time limits that only a candidate which cannot win will reach."""
    if not draw.today:
        return draw.models
    is_limited = COMPLETION in problem.objective.limits or problem.cases[draw.case].is_guard
    patience = PATIENCE if is_limited else 5 * PATIENCE
    return [
        _ending_by(model, patience * today.completion_us)
        for model, today in zip(draw.models, draw.today, strict=True)
    ]


def _ending_by(model: Model, us: Any) -> Model:
    limit_us: Any = np.minimum(model.limit_us, us)
    return model._replace(limit_us=limit_us)


def _figures(problem: Problem, draw: Draw, results: Sequence[Result]) -> np.ndarray:
    """The objective's figures over the case's parts, and then each job's time."""
    case, objective = problem.cases[draw.case], problem.objective
    customs = () if case.is_guard else objective.customs
    by_part = np.array([measure(*each, customs) for each in zip(draw.models, results, strict=True)])
    weights = np.array([[part.weight] for part in case.parts])
    time_us = weights * by_part[:, [COMPLETION]] + 1e-9
    over_parts = {
        "sum": (weights * by_part).sum(axis=0),
        "max": by_part.max(axis=0),
        "mean": (time_us * by_part).sum(axis=0) / time_us.sum(),
    }
    figures = np.ones(problem.figure_count)
    for place, figure in enumerate(objective.figures[: by_part.shape[1]]):
        figures[place] = over_parts[figure.over_phases][place]
    if case.jobs:
        ended, first = extrapolated(draw.models[0], results[0]), len(objective.weights)
        jobs = [job for _, job in case.jobs]
        figures[first : first + len(jobs)] = times_us(jobs, ended.start_us, ended.finish_us)
    return figures
