"""What every optimizer works with: a space, a judge, a budget, and a record of what was tried."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from difffabric.dcqcn.knobs import KNOBS
from difffabric.dcqcn.setting import Setting
from difffabric.tuning.effort import GRADIENT_RUNS, Effort
from difffabric.tuning.judge import Judge
from difffabric.tuning.scores import Draw, Scores
from difffabric.tuning.space import Space


class Candidate(NamedTuple):
    setting: Setting
    loss: float
    stage: str
    start: int
    step: int
    runs: int  # so far, when it had been scored
    gradients: int
    seconds: float


@dataclass
class Search:
    judge: Judge
    space: Space
    random: np.random.Generator
    effort: Effort = Effort(0)  # noqa: RUF009
    report: Callable[[float, str], None] = lambda done, stage: None
    on_best: Callable[[Setting], None] = lambda setting: None
    tried: list[Candidate] = field(default_factory=list)
    nominees: list[Setting] = field(default_factory=list)  # an optimizer's own answers, best last
    began: float = field(default_factory=time.perf_counter)

    @property
    def spent(self) -> float:
        return self.judge.runs + GRADIENT_RUNS * self.judge.gradients

    @property
    def left(self) -> float:
        return self.effort.search_runs - self.spent

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.began

    def announce(self, stage: str) -> None:
        self.report(min(self.spent / max(1.05 * self.effort.runs, 1), 0.99), stage)

    def draws(self) -> list[Draw]:
        """New draws for one comparison of candidates."""
        judge = self.judge
        return judge.survey(1) if judge.summary == "worst" else judge.draws(self.effort.draws)

    def score(
        self, settings: Sequence[Setting], stage: str, step: int, draws: Sequence[Draw] = ()
    ) -> Scores:
        """Score the settings in sampled mode on the same draws, and note them."""
        self.announce(stage)
        judge, before = self.judge, self.best()
        scores = judge.score(settings, draws or self.draws())
        self.tried += [
            Candidate(setting, loss, stage, i, step, judge.runs, judge.gradients, self.seconds)
            for i, (setting, loss) in enumerate(zip(settings, scores.loss, strict=True))
        ]
        if (best := self.best()[0]).loss < min([0, *(each.loss for each in before)]):
            self.on_best(best.setting)
        return scores

    def best(self, count: int = 1, stage: str | None = None) -> list[Candidate]:
        among = [each for each in self.tried if stage in (None, each.stage)]
        return sorted(among, key=lambda each: each.loss)[:count]

    def history(self) -> pd.DataFrame:
        """A row for each candidate. A loss of 1 is the current setting's; a threshold that differs
        from port to port is given as its median.
        """
        rows = [
            {name: value for name, value in each._asdict().items() if name != "setting"}
            | {"loss": np.exp(each.loss)}
            | {name: np.median(each.setting[name]) for name in (*KNOBS, *each.setting.own)}
            for each in self.tried
        ]
        return pd.DataFrame(rows, columns=None if rows else list(Candidate._fields[1:]))


def distinct(settings: Sequence[Setting]) -> list[Setting]:
    return list({repr(each.to_dict()): each for each in settings}.values())
