"""The last test, on draws that nothing was chosen on. It gives the one before and after."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from difffabric.control.setting import Setting
from difffabric.engine.results import Result
from difffabric.scenario import Scenario
from difffabric.tuning.evaluation import Draw, draw, evaluate, run_all, scores_of, survey
from difffabric.tuning.objectives import COMPLETION, FIGURES, Objective
from difffabric.tuning.problem import Check, Problem
from difffabric.tuning.scores import Gain, Scores

_CASE_S, _LEAST_DRAWS, _MOST_DRAWS = 0.17, 3, 10  # for each case
_BRIEF_S, _MORE_DRAWS = 0.05, 24  # a guard's single runs can differ by 15%, and cost little
_CHECKS = ["scenario", "kind", "name", "in_numbers", "change", "low", "high", "passes"]

Refusal = Literal["nothing finishes", "unfinished", "fails a check", "no sure gain"]


@dataclass(frozen=True, eq=False)
class Verdict:
    """One setting beside today's. Gains are shares: 0.3 is 30% better."""

    problem: Problem
    draws: list[Draw]
    results: list[tuple[Result, ...]]  # the setting's, for each draw
    scores: Scores
    worth: float

    @classmethod
    def of(
        cls, problem: Problem, setting: Setting, worth: float, random: np.random.Generator
    ) -> Self:
        draws = survey(problem, _CASE_S, _LEAST_DRAWS, _MOST_DRAWS, random)
        brief = {each.case for each in draws if each.seconds.sum() < _BRIEF_S}
        guards = [place for place in sorted(brief) if problem.cases[place].is_guard]
        draws += draw(problem, guards * _MORE_DRAWS, random)
        results = run_all(problem, [setting], draws)
        return cls(problem, draws, results[0], scores_of(problem, draws, results), worth)

    @cached_property
    def gain(self) -> Gain:
        """The objective's, on the fabric as given."""
        return self.scores.gain(0, self.problem.goal_under(self.problem.conditions[:1]))

    @cached_property
    def refusal(self) -> Refusal | None:
        """Why today's setting should stay, or None if the other should take its place."""
        scores = self.scores
        if not scores.finished.all():
            return "unfinished" if scores.today_finished.all() else "nothing finishes"
        if scores.excess().any():
            return "fails a check"
        if not scores.today_finished[scores.case < len(self.problem.scenarios)].all():
            return None
        return "no sure gain" if not self.gain.low >= self.worth else None

    def checks(self) -> pd.DataFrame:
        """Every limit and guard. A `change` is a share, and less is better."""
        scores, checks = self.scores, self.problem.checks
        return pd.DataFrame(
            {"scenario": self._name(check), "kind": check.kind, "name": check.name}
            | {"in_numbers": check.level is not None, "passes": excess == 0}
            | {"change": -gain.mean, "low": -gain.high, "high": -gain.low}
            for check, excess in zip(checks, scores.excess()[0], strict=True)
            for gain in [scores.gain(0, check)]
        ).reindex(columns=_CHECKS)

    def figures(self) -> pd.DataFrame:
        """Each scenario's mean figures as given."""
        problem = self.problem
        return pd.DataFrame(
            {"scenario": scenario.name, "figure": name} | self._before_and_after(case, figure)
            for case, scenario in enumerate(problem.scenarios)
            for figure, name in enumerate(problem.objective.names)
        )

    def jobs(self) -> pd.DataFrame:
        """Each job's mean time on the whole traffic as given."""
        problem, first = self.problem, len(self.problem.objective.names)
        rows = [
            {"scenario": scenario.name, "job": job.name, "time_of": time_of}
            | self._before_and_after(case, first + place)
            | {"runs": self.scores.counts[case]}
            for case, scenario in enumerate(problem.scenarios)
            for place, (time_of, job) in enumerate(problem.cases[case].jobs)
        ]
        return pd.DataFrame(rows).rename(columns={"before": "before_us", "after": "after_us"})

    def conditions(self) -> pd.DataFrame:
        """The objective's gain under each, with the least and the most of single runs."""
        problem, scores, rows = self.problem, self.scores, []
        changes = problem.losses(scores.figures[0]) - problem.losses(scores.today)
        for condition in problem.conditions:
            goal = problem.goal_under([condition])
            gains = -np.expm1(changes[goal.cases[scores.case] > 0] @ goal.figures) + 0.0
            gain = scores.gain(0, goal).mean
            rows.append((condition.name, len(gains), gain, gains.min(), gains.max()))
        return pd.DataFrame(rows, columns=["condition", "runs", "gain", "least", "most"])

    def typical(self, case: int) -> Draw:
        """The draw of a case whose before and after lie nearest their means."""
        own = np.flatnonzero(self.scores.case == case)
        times = np.log(
            [self.scores.today[own, COMPLETION], self.scores.figures[0, own, COMPLETION]]
        )
        distance = ((times - times.mean(axis=1, keepdims=True)) ** 2).sum(axis=0)
        return self.draws[own[distance.argmin()]]

    def _before_and_after(self, case: int, figure: int) -> dict[str, Any]:
        """The figures of a run that did not finish are guesses, which only a search may use."""
        problem, scores = self.problem, self.scores
        own, is_time = scores.case == case, figure <= COMPLETION or figure >= len(FIGURES)
        means = {
            name: figures[own, figure].mean() if ended[own].all() else np.inf if is_time else np.nan
            for name, figures, ended in (
                ("before", scores.today, scores.today_finished),
                ("after", scores.figures[0], scores.finished[0]),
            )
        }
        gain = scores.gain(0, problem.figure_of(case, figure))
        known = gain if np.isfinite([*means.values()]).all() else [np.nan] * 3
        return means | dict(zip(("gain", "low", "high"), known, strict=True))

    def _name(self, check: Check) -> str:
        return "" if check.kind == "condition" else self.problem.scenarios[check.owner].name


def other_traffic(
    scenario: Scenario, settings: Sequence[Setting], draws: int, random: np.random.Generator
) -> Float[np.ndarray, " setting"]:
    """For settings that were found in another way: each one's worst change in a guard's time."""
    problem = Problem.of([scenario], Objective.of()).condensed
    guards = [place for place, case in enumerate(problem.cases) if case.is_guard]
    if not guards:
        return np.zeros(len(settings))
    scores = evaluate(problem, settings, draw(problem, guards * draws, random))
    return np.expm1(scores.changes(problem.guards).max(axis=1))
