"""From figures on many draws to a loss, a gain with its interval, and the checks that fail."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import stdtrit

from difffabric.tuning.problem import Check, Problem

CONFIDENCE = 0.95
PENALTY = 10.0  # 1% over a limit weighs as 10% of the objective
_EASING = 0.03  # a broken check joins a gradient gradually over this excess, lest a descent zigzag

PerSetting = Float[np.ndarray, " setting"]
PerCheck = Float[np.ndarray, "setting check"]


class Gain(NamedTuple):
    """The share by which a figure is better than under the current setting, and its interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Scores:
    """A change is the logarithm of a mean figure over today's on the same draws; less is better."""

    problem: Problem
    case: Int[np.ndarray, " draw"]
    today: Float[np.ndarray, "draw figure"]
    today_finished: Bool[np.ndarray, " draw"]
    figures: Float[np.ndarray, "setting draw figure"]
    finished: Bool[np.ndarray, "setting draw"]

    def of(self, settings: Sequence[int] | np.ndarray) -> Self:
        return replace(self, figures=self.figures[settings], finished=self.finished[settings])

    def joined(self, other: Self) -> Self:
        """With further settings, which met the same draws."""
        figures = np.concatenate([self.figures, other.figures])
        return replace(self, figures=figures, finished=np.vstack([self.finished, other.finished]))

    def with_today_first(self) -> Self:
        return replace(self, figures=self.today[None], finished=self.today_finished[None]).joined(
            self
        )

    @cached_property
    def counts(self) -> Int[np.ndarray, " case"]:
        return np.bincount(self.case, minlength=len(self.problem.cases))

    def by_case(self, values: Float[np.ndarray, "... draw figure"]) -> np.ndarray:
        """Means over each case's draws; 0 for a case with none."""
        is_drawn = np.arange(len(self.counts))[:, None] == self.case
        return (is_drawn / np.maximum(self.counts, 1)[:, None]) @ values

    def changes(self, checks: Sequence[Check]) -> PerCheck:
        cases, figures = _weights(checks, self.problem)
        after, before = (self.problem.losses(self.by_case(x)) for x in (self.figures, self.today))
        today = np.einsum("kc,cf,kf->k", cases, before, figures)
        levels = [
            own if each.level is None else each.level
            for each, own in zip(checks, today, strict=True)
        ]
        return np.nan_to_num(np.einsum("kc,scf,kf->sk", cases, after, figures) - levels, nan=10.0)

    def errors(self, checks: Sequence[Check]) -> tuple[PerCheck, PerCheck]:
        """The changes' standard errors, from paired draws, and Welch's degrees of freedom."""
        cases, figures = _weights(checks, self.problem)
        is_paired = np.array([each.level is None for each in checks])
        after, before = (self._deviations(x) @ figures.T for x in (self.figures, self.today))
        freedom = np.maximum(self.counts - 1, 1)[:, None]
        parts = self.by_case((after - is_paired * before) ** 2) / freedom * cases.T**2
        variance = parts.sum(axis=1)
        return np.sqrt(variance), (variance**2 + 1e-30) / ((parts**2 / freedom).sum(axis=1) + 1e-30)

    def gain(self, setting: int, check: Check) -> Gain:
        """With Student's interval."""
        change = self.changes([check])[setting, 0]
        error, freedom = (each[setting, 0] for each in self.errors([check]))
        half = stdtrit(freedom, (1 + CONFIDENCE) / 2) * error
        ends = (change, change + half, change - half)
        return Gain(*(float(-np.expm1(each)) + 0.0 for each in ends))

    @cached_property
    def goal(self) -> PerSetting:
        return self.changes(self.problem.goals).max(axis=1)

    def excess(self, errors: float = 0.0) -> PerCheck:
        """How far each check is beyond its tolerance, with so many standard errors added."""
        return np.maximum(self._worse(errors) - [each.tolerance for each in self.problem.checks], 0)

    def passes(self, errors: float = 0.0) -> Bool[np.ndarray, " setting"]:
        """Every check, with every run finished."""
        return ~self.excess(errors).any(axis=1) & self.finished.all(axis=1)

    def loss(self, errors: float = 0.0) -> PerSetting:
        """It knows no tolerance, so that a search leaves that for the test's noise."""
        over = np.maximum(self._worse(errors), 0).sum(axis=1)
        return self.goal + PENALTY * over + (~self.finished).mean(axis=1)

    def loss_weights(self) -> Float[np.ndarray, "setting case figure"]:
        """The loss's slope by each case's change in each figure."""
        problem = self.problem
        worst_goal = np.eye(len(problem.goals))[self.changes(problem.goals).argmax(axis=1)]
        broken = PENALTY * np.clip(self.changes(problem.checks) / _EASING, 0, 1)
        cases, figures = _weights([*problem.goals, *problem.checks], problem)
        return np.einsum("sk,kc,kf->scf", np.hstack([worst_goal, broken]), cases, figures)

    def _worse(self, errors: float) -> PerCheck:
        checks = self.problem.checks
        return self.changes(checks) + (errors and errors * self.errors(checks)[0])

    def _deviations(self, figures: np.ndarray) -> np.ndarray:
        """What each draw adds to the loss of its case's mean, to first order."""
        means = self.by_case(figures)[..., self.case, :]
        nudged = means + 1e-4 * (figures - means)
        return 1e4 * (self.problem.losses(nudged) - self.problem.losses(means))


def _weights(checks: Sequence[Check], problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    cases = np.reshape([each.cases for each in checks], (-1, len(problem.cases)))
    return cases, np.reshape([each.figures for each in checks], (-1, problem.figure_count))
