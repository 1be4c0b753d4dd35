"""What every optimizer works with: a space, an evaluator, a budget, and the candidates so far."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from heapq import nsmallest
from typing import NamedTuple

import numpy as np
import pandas as pd

from difffabric.control.knobs import KNOBS
from difffabric.control.setting import Setting
from difffabric.tuning.evaluation.evaluator import Evaluator
from difffabric.tuning.evaluation.scores import Draw, Scores
from difffabric.tuning.optimizers.effort import GRADIENT_RUNS, Effort
from difffabric.tuning.space import Space

PENALTY = 3.0  # at first, 1% over a limit weighs as 3% of the objective


class Candidate(NamedTuple):
    setting: Setting
    change: float  # the logarithm of the objective's ratio to the current setting's
    fault: float  # by how much it breaks limits
    stage: str
    start: int
    step: int
    runs: int  # so far, when it had been scored
    gradients: int
    seconds: float


@dataclass
class Search:
    evaluator: Evaluator
    space: Space
    random: np.random.Generator
    effort: Effort = Effort(0)  # noqa: RUF009
    report: Callable[[float, str], None] = lambda done, stage: None
    on_best: Callable[[Setting], None] = lambda setting: None
    tried: list[Candidate] = field(default_factory=list)
    nominees: list[Setting] = field(default_factory=list)  # an optimizer's own answers, best last
    penalty: float = PENALTY
    binding: list[int] = field(default_factory=list)  # conditions that a good candidate lost under
    trusted: int = 0  # candidates before this one did not meet all of those
    began: float = field(default_factory=time.perf_counter)

    @property
    def spent(self) -> float:
        return self.evaluator.runs + GRADIENT_RUNS * self.evaluator.gradients

    @property
    def left(self) -> float:
        return self.effort.search_runs - self.spent

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.began

    def announce(self, stage: str) -> None:
        self.report(min(self.spent / max(1.05 * self.effort.runs, 1), 0.99), stage)

    def draws(self) -> list[Draw]:
        """New draws for one comparison of candidates: conditions in turn, and all that bind."""
        evaluator = self.evaluator
        draws = (
            evaluator.survey(1)
            if evaluator.summary == "worst"
            else evaluator.draws(self.effort.draws)
        )
        missing = [each for each in self.binding if each not in [d.condition for d in draws]]
        return draws + [evaluator.draws(1, each)[0] for each in missing]

    def score(
        self, settings: Sequence[Setting], stage: str, step: int, draws: Sequence[Draw] = ()
    ) -> Scores:
        """Score the settings in sampled mode on the same draws, and note them."""
        self.announce(stage)
        evaluator, before = self.evaluator, self.best_within_limits()
        scores = evaluator.score(settings, draws or self.draws())
        if newly := [each for each in scores.binding if each not in self.binding]:
            self.binding, self.trusted = self.binding + newly, len(self.tried)
        changes = scores.comparable_change
        self.tried += [
            Candidate(*found, stage, place, step, evaluator.runs, evaluator.gradients, self.seconds)
            for place, found in enumerate(zip(settings, changes, scores.fault(), strict=True))
        ]
        best = self.best_within_limits()
        if best and (not before or best[0].change < before[0].change):
            self.on_best(best[0].setting)
        return scores

    def losses(self, scores: Scores) -> np.ndarray:
        return scores.change + self.penalty * scores.fault()

    def adapt(self, scores: Scores) -> None:
        """Raise the penalty while breaking a limit pays, and lower it again when it does not."""
        leaders = np.argsort(self.losses(scores))[:3]
        pays = np.median(scores.fault()[leaders]) > 0
        self.penalty = float(np.clip(self.penalty * (1.4 if pays else 0.8), PENALTY, 1000))

    def best(self, count: int = 1, stage: str | None = None) -> list[Candidate]:
        def of_stage(candidates: list[Candidate]) -> list[Candidate]:
            return [each for each in candidates if stage in (None, each.stage)]

        among = of_stage(self.tried[self.trusted :]) or of_stage(self.tried)
        return nsmallest(count, among, key=lambda each: each.change + self.penalty * each.fault)

    def best_within_limits(self, count: int = 1) -> list[Candidate]:
        among = [each for each in self.tried[self.trusted :] if each.change < 0 and not each.fault]
        return nsmallest(count, among, key=lambda each: each.change)

    def history(self) -> pd.DataFrame:
        """A row for each candidate. A loss of 1 is the current setting's; a threshold that differs
        from port to port is given as its median.
        """
        rows = [
            {name: getattr(each, name) for name in Candidate._fields[3:]}
            | {"loss": np.exp(each.change + PENALTY * each.fault), "within_limits": not each.fault}
            | {name: np.median(each.setting[name]) for name in (*KNOBS, *each.setting.own)}
            for each in self.tried
        ]
        return pd.DataFrame(rows)


def distinct(settings: Sequence[Setting]) -> list[Setting]:
    return list({repr(each.to_dict()): each for each in settings}.values())
