"""From figures on many draws to one loss, its interval, and the limits that are broken."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import stdtrit

from difffabric.tuning.conditions import Condition
from difffabric.tuning.objectives import Objective

SLACK = 0.002  # a figure this near its limit keeps it: the model resolves no less
CONFIDENCE = 0.95

PerSetting = Float[np.ndarray, " setting"]


class Draw(NamedTuple):
    condition: int
    seed: int


class Gain(NamedTuple):
    """The share by which the objective is better than under the current setting."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Scores:
    """Changes are logarithms of ratios to the current setting, and less is better."""

    figures: Float[np.ndarray, "setting draw scenario figure"]
    finished: Bool[np.ndarray, "setting draw"]
    current: Float[np.ndarray, "draw scenario figure"]
    condition: Int[np.ndarray, " draw"]
    conditions: tuple[Condition, ...]
    weights: Float[np.ndarray, " scenario"]
    objective: Objective
    worst: bool

    def of_setting(self, setting: int) -> Self:
        return replace(self, figures=self.figures[[setting]], finished=self.finished[[setting]])

    def with_draws_of(self, other: Self) -> Self:
        """`other` are the same settings' scores on further draws."""
        return replace(
            self,
            figures=np.concatenate([self.figures, other.figures], axis=1),
            finished=np.hstack([self.finished, other.finished]),
            current=np.concatenate([self.current, other.current]),
            condition=np.concatenate([self.condition, other.condition]),
        )

    @cached_property
    def changes(self) -> Float[np.ndarray, "setting draw"]:
        losses = self.objective.losses
        change = (losses(self.figures) - losses(self.current)) @ self.objective.weights
        return np.nan_to_num(change @ self.weights, nan=10.0)

    @cached_property
    def strata(self) -> Float[np.ndarray, "condition draw"]:
        """Each row takes the mean under one of the conditions that were drawn."""
        drawn = np.unique(self.condition)[:, None] == self.condition
        return drawn / drawn.sum(axis=1, keepdims=True)

    @property
    def drawn(self) -> list[Condition]:
        return [self.conditions[index] for index in np.unique(self.condition)]

    @cached_property
    def shares(self) -> Float[np.ndarray, " draw"]:
        """Each draw's part in the mean. A search's few draws are already dealt by weight, but for
        those of conditions that must gain, which it may take every time.
        """
        weights = np.array([each.weight for each in self.conditions])
        shares = weights[np.unique(self.condition)] / weights.sum() @ self.strata
        dealt = np.array([not self.conditions[each].must_gain for each in self.condition])
        if len(self.drawn) < len(self.conditions) and dealt.any():
            shares[dealt] = (1 - shares[~dealt].sum()) / dealt.sum()
        return shares / shares.sum()

    @property
    def change(self) -> PerSetting:
        """The mean over conditions, or the worst."""
        if self.worst:
            return (self.changes @ self.strata.T).max(axis=1)
        return self.changes @ self.shares

    @property
    def comparable_change(self) -> PerSetting:
        """Gains differ from one condition to the next. So where only some were drawn, the change
        under the given one is what compares with other scores.
        """
        partial = len(self.drawn) < len(self.conditions) and 0 in self.condition
        return self.changes @ self.strata[0] if partial else self.change

    def excess(self, errors: float = 0.0) -> Float[np.ndarray, "setting scenario figure"]:
        """How far each figure is over its limit, with `errors` standard errors added.

        A limit holds under the first condition and in the mean; or, judging by the worst, in each.
        """
        losses = self.objective.losses
        excess = self.objective.excess(losses(self.figures), losses(self.current))
        means = self.strata if self.worst else np.stack([self.strata[0], self.shares])
        spread = excess[:, self.strata[0] > 0].std(axis=1)[:, None]
        error = spread * np.linalg.norm(means, axis=1)[:, None, None]
        over = np.einsum("md,sdcf->smcf", means, excess) + errors * error
        return np.maximum(over.max(axis=1) - SLACK, 0)

    @property
    def losing(self) -> Float[np.ndarray, "setting condition"]:
        """The loss under each condition that must gain."""
        must = np.array([each.must_gain for each in self.drawn])
        return must * np.maximum(self.changes @ self.strata.T - SLACK, 0)

    @property
    def binding(self) -> list[int]:
        """The conditions that must gain, and lose under the setting that is best without them."""
        change = self.changes @ self.strata[0]
        loses = self.losing[change.argmin()] > 0
        return np.unique(self.condition)[loses & (change.min() < 0)].tolist()

    def fault(self, errors: float = 0.0) -> PerSetting:
        """0 for a setting that keeps every limit, and finishes."""
        broken = self.excess(errors).sum(axis=(1, 2)) + self.losing.sum(axis=1)
        return broken + 0.1 * (~self.finished).mean(axis=1)

    def gain(self, setting: int, condition: int | None = None) -> Gain:
        """With Student's interval, under one condition or as the loss takes them together."""
        changes = self.changes[setting]
        if condition is None and self.worst:
            condition = int((self.strata @ changes).argmax())
        shares = self.shares if condition is None else self.strata[condition]
        used, counts = self.strata @ shares > 0, (self.strata > 0).sum(axis=1)
        mean = float(shares @ changes)
        if counts[used].min() > 1:  # the conditions are fixed: only what varies within them counts
            residual = changes - (self.strata @ changes) @ (self.strata > 0)
            parts = self.strata @ (shares * residual) ** 2 * counts**2 / np.maximum(counts - 1, 1)
            variance = parts.sum()
            freedom = (variance**2 + 1e-30) / ((parts**2 / np.maximum(counts - 1, 1)).sum() + 1e-30)
        else:
            freedom = (shares > 0).sum() - 1
            variance = (
                shares @ (changes - mean) ** 2 * (shares @ shares) * (1 + 1 / max(freedom, 1))
            )
        half = stdtrit(freedom, (1 + CONFIDENCE) / 2) * np.sqrt(variance) if freedom else np.nan
        return Gain(*(float(-np.expm1(each)) + 0.0 for each in (mean, mean + half, mean - half)))

    def given(self, setting: int) -> Float[np.ndarray, "scenario figure"]:
        """The mean figures under the first condition."""
        return np.einsum("d,dcf->cf", self.strata[0], self.figures[setting])
