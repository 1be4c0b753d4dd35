"""Settings in, figures out: over a mix of scenarios, their phases, conditions and seeds."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, product
from typing import Any, Literal

import jax
import numpy as np

from difffabric import batch
from difffabric.control.law import RateLaw
from difffabric.control.modes import is_built_in, law_of
from difffabric.control.setting import Setting
from difffabric.engine.model import Model, per_port
from difffabric.engine.results import Outcome, Result
from difffabric.errors import InputError, unknown
from difffabric.scenario import Scenario
from difffabric.tuning.conditions import Condition, around, out_of_step, with_given
from difffabric.tuning.evaluation import runs
from difffabric.tuning.evaluation.parts import Part
from difffabric.tuning.evaluation.runs import Job
from difffabric.tuning.evaluation.scores import Draw, Scores
from difffabric.tuning.objectives import COMPLETION, Objective, shares
from difffabric.tuning.optimizers.effort import run_seconds

PATIENCE = 4  # a candidate is cut off at this many times the current setting's completion
_POOLED = 24  # runs of the current setting under one condition, beyond which more tell nothing


class Evaluator:
    """Runs settings and scores them. `None` for a setting stands for each scenario's own.

    `grouped` settings have thresholds by port. A search needs `jittered` starts: see `out_of_step`.
    """

    def __init__(
        self,
        scenarios: Sequence[Scenario],
        weights: Sequence[float] | None,
        objective: Objective,
        conditions: Sequence[Condition] | None = None,
        summary: Literal["mean", "worst"] = "mean",
        mode: str | RateLaw = "sampled",
        seed: int = 0,
        grouped: bool = False,
        jittered: bool = False,
    ) -> None:
        if not scenarios or not all(isinstance(each, Scenario) for each in scenarios):
            raise InputError("give a scenario or a list of them; `load` reads one from a file")
        if weights is not None and len(weights) != len(scenarios):
            raise InputError(f"there are {len(weights)} weights for {len(scenarios)} scenarios")
        if summary not in ("mean", "worst"):
            raise unknown("way to judge", summary, ("mean", "worst"))
        self.scenarios, self.objective, self.summary = _named_apart(scenarios), objective, summary
        self.weights = shares(
            np.ones(len(scenarios)) if weights is None else weights, "the scenarios' weights"
        )
        named = around(self.scenarios) if conditions is None else with_given(conditions)
        self.conditions = out_of_step(named) if jittered else named
        if len(laws := {each.setting.law for each in scenarios}) > 1:
            raise InputError(f"one setting cannot serve {' and '.join(sorted(laws))}: give one law")
        self.law = law_of(mode, scenarios[0].setting)
        self.parts = [
            Part(each.replace(traffic=traffic) if each.phases else each, owner, weight)
            for owner, each in enumerate(self.scenarios)
            for weight, traffic in each.phases or [(1.0, each.traffic)]
        ]
        self.runs = self.gradients = 0  # of the whole mix
        self._grouped = grouped or any(each.setting.groups for each in scenarios)
        self._random = np.random.default_rng([seed, 0])
        self._turns = cycle(_interleaved([each.weight for each in self.conditions]))
        self._current: dict[int, dict[Draw, np.ndarray]] = defaultdict(dict)

    @property
    def is_built_in(self) -> bool:
        return is_built_in(self.law)

    @property
    def is_dcqcn(self) -> bool:
        return self.is_built_in and self.scenarios[0].setting.law == "dcqcn"

    def on_whole(self) -> "Evaluator":
        """For the whole traffic as given. A limit in numbers is the phases', so it goes."""
        limits = {figure: None for figure, most in self.objective.limits.items() if most is None}
        return Evaluator(
            [each.replace(phases=()) for each in self.scenarios],
            self.weights.tolist(),
            replace(self.objective, limits={**limits}),
            conditions=[],
            mode=self.law,
            seed=int(self._random.integers(2**31)),
            grouped=self._grouped,
        )

    def width_of(self, parts: Sequence[Part]) -> int:
        """How many runs all devices take at once, if they are accelerators; else 1."""
        jobs = (Job(p.model(Condition(), 0), self.for_engine(p, None), 0) for p in parts)
        each = min(runs.width(job, self.law) for job in jobs)
        return each if batch.on_cpu() else each * jax.device_count()

    def size_up(self, known: Sequence[Result] = ()) -> float:
        """Run the current setting once, unless each part's result is `known`. Gives a run's rough
        time, from its count of steps.
        """
        jobs, seconds = [(part, None, 0) for part in self.parts], 0.0
        if known:
            answers = [(float(result.completion_us), result) for result in known]
        else:
            found = self.run(jobs, lambda place: self.parts[place].model(Condition(), 0))
            answers = [(float(figures[COMPLETION]), result) for figures, result in found]
        for part, (completion_us, result) in zip(self.parts, answers, strict=True):
            part.current_us = completion_us
            part.congestion = _congestion(result) if part.scenario.setting.heeds_marks else 1.0
            seconds += run_seconds(part.model(Condition(), 0), float(result.steps))
        return seconds

    def draws(self, count: int, condition: int | None = None) -> list[Draw]:
        """Draws that no earlier call has given: under one condition, or under each in turn."""
        chosen = [next(self._turns) if condition is None else condition for _ in range(count)]
        return [Draw(each, int(self._random.integers(2**31))) for each in chosen]

    def survey(self, count: int) -> list[Draw]:
        """About `count` new draws, with every condition among them."""
        total = sum(each.weight for each in self.conditions)
        return [
            draw
            for index, each in enumerate(self.conditions)
            for draw in self.draws(max(round(count * each.weight / total), 1), index)
        ]

    def score(self, settings: Sequence[Setting], draws: Sequence[Draw]) -> Scores:
        """Beside the current setting: on the same draw, or its mean where the fabric is fixed."""
        known = self._current
        new = [
            draw
            for draw in draws
            if draw not in known[draw.condition]
            and (self.conditions[draw.condition].varies or len(known[draw.condition]) < _POOLED)
        ]
        pairs = [*product([None], new), *product(settings, draws)]
        figures, finished = self._measure(pairs)
        for draw, values in zip(new, figures, strict=False):
            known[draw.condition][draw] = values
        current = [
            known[draw.condition][draw]
            if self.conditions[draw.condition].varies
            else np.mean([*known[draw.condition].values()], axis=0)
            for draw in draws
        ]
        return self._scores(draws, figures[len(new) :], finished[len(new) :], np.array(current))

    def compare(self, settings: Sequence[Setting], draws: Sequence[Draw]) -> Scores:
        """The current setting and then the others, each on the same draws, for an interval."""
        figures, finished = self._measure([*product([None, *settings], draws)])
        return self._scores(draws, figures, finished, figures[: len(draws)])

    def compile_runs(self) -> None:
        """Under every condition, by runs that end at once."""
        reshaping = {(each.nic, each.fan_in): each for each in self.conditions}.values()
        jobs = [
            Job(runs.ending_at_once(part.model(condition, 0)), self.for_engine(part, None), 0)
            for condition, part in product(reshaping, self.parts)
        ]
        runs.run_all(runs.scored, lambda i, _: jobs[i], len(jobs), self.law, self.objective.customs)

    def run(
        self,
        jobs: Sequence[tuple[Part, Setting | None, int]],
        model_of: Callable[[int], Model],
        widen: bool = True,
    ) -> list[tuple[np.ndarray, Result]]:
        """Figures and result for each part, setting and seed, on `model_of(its place)`."""

        def job_of(place: int, pool_scale: int) -> Job:
            part, setting, seed = jobs[place]
            part.pool_scale = max(part.pool_scale, pool_scale)
            return Job(model_of(place), self.for_engine(part, setting), seed)

        return runs.run_all(runs.scored, job_of, len(jobs), self.law, self.objective.customs, widen)

    def for_engine(self, part: Part, setting: Setting | None) -> Setting:
        """All settings take one form, so that they share one program."""
        scenario = part.scenario
        setting = scenario.setting if setting is None else setting
        own = {
            knob.name: setting.own.get(knob.name, float(knob.default)) for knob in self.law.knobs
        }
        if setting.groups or not self._grouped:
            return per_port(scenario, replace(setting, own=own))
        scale = np.append(scenario.fabric.port_gbps / scenario.fabric.host_gbps, 1)
        kmin, kmax, pmax = (
            setting.kmin_kb * scale,
            setting.kmax_kb * scale,
            setting.pmax + 0 * scale,
        )
        return replace(setting, kmin_kb=kmin, kmax_kb=kmax, pmax=pmax, own=own, by="port")

    def combined(self, by_part: np.ndarray) -> np.ndarray:
        """From `[..., part, figure]` to `[..., scenario, figure]`."""
        how = np.array([figure.over_phases for figure in self.objective.figures])
        combined = []
        for owner in range(len(self.scenarios)):
            mine = [index for index, part in enumerate(self.parts) if part.owner == owner]
            values = by_part[..., mine, :]
            weights = np.array([[self.parts[index].weight] for index in mine])
            time_us = weights * values[..., [COMPLETION]] + 1e-9
            mean = (time_us * values).sum(axis=-2) / time_us.sum(axis=-2)
            total, most = (weights * values).sum(axis=-2), values.max(axis=-2)
            combined.append(np.select([how == "sum", how == "max"], [total, most], mean))
        return np.stack(combined, axis=-2)

    def cut_off(self, part: Part, condition: Condition, model: Model) -> Model:
        """The model with a time limit that only a candidate which cannot win will reach."""
        patience = PATIENCE if COMPLETION in self.objective.limits else 4 * PATIENCE
        most_us = patience * (part.current_us / condition.least_speed + condition.jitter_us)
        limit_us: Any = np.minimum(model.limit_us, most_us)
        return model._replace(limit_us=limit_us)

    def _measure(self, pairs: Sequence[tuple[Setting | None, Draw]]) -> tuple[Any, Any]:
        """Figures `[pair, scenario, figure]`, and whether each pair's runs all finished."""
        keys = [(part, draw, setting is not None) for setting, draw in pairs for part in self.parts]
        models: dict[tuple[Part, Draw, int], Model] = {}

        def model_of(place: int) -> Model:
            part, draw, cut_off = keys[place]
            condition = self.conditions[draw.condition]
            if (key := (part, draw, part.pool_scale)) not in models:
                models[key] = part.model(condition, draw.seed)
            return self.cut_off(part, condition, models[key]) if cut_off else models[key]

        jobs = [(part, setting, draw.seed) for setting, draw in pairs for part in self.parts]
        figures, results = zip(*self.run(jobs, model_of), strict=True)
        self.runs += len(pairs)
        shape = (len(pairs), len(self.parts))
        finished = np.reshape([result.outcome == Outcome.FINISHED for result in results], shape)
        return self.combined(np.reshape(figures, (*shape, -1)).astype(float)), finished.all(axis=1)

    def _scores(self, draws: Sequence[Draw], figures: Any, finished: Any, current: Any) -> Scores:
        return Scores(
            figures=figures.reshape(-1, len(draws), *figures.shape[1:]),
            finished=finished.reshape(-1, len(draws)),
            current=current,
            condition=np.array([draw.condition for draw in draws]),
            conditions=self.conditions,
            weights=self.weights,
            objective=self.objective,
            worst=self.summary == "worst",
        )


def _congestion(result: Result) -> float:
    """Without marks the gradient is 0, though lower thresholds may come to mark a queue."""
    if result.marked_packets > 0 or result.paused_us > 0:
        return 1.0
    return 1e-3 if result.peak_queue_kb > 1 else 0.0


def _interleaved(weights: Sequence[int]) -> list[int]:
    """Each index as often as it weighs, at even distances, beginning with the heaviest."""
    credit, order = np.zeros(len(weights)), []
    for _ in range(sum(weights)):
        credit += weights
        order.append(int(credit.argmax()))
        credit[order[-1]] -= sum(weights)
    return order


def _named_apart(scenarios: Sequence[Scenario]) -> tuple[Scenario, ...]:
    names = [each.name for each in scenarios]
    return tuple(
        each.replace(name=f"{each.name} ({place + 1})") if names.count(each.name) > 1 else each
        for place, each in enumerate(scenarios)
    )
