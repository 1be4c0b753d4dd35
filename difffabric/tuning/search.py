"""What every optimizer works with: a problem, a space, a budget, and the candidates so far."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from difffabric.batch.runs import GRADIENT_RUNS
from difffabric.control.knobs import KNOBS
from difffabric.control.setting import Setting
from difffabric.tuning.evaluation import Draw, evaluate, heaviest_part
from difffabric.tuning.problem import Problem
from difffabric.tuning.scores import Scores
from difffabric.tuning.space import Space

Progress = Callable[[float, str], None]  # told the share that is done, and the stage

# For a candidate's rough time, how many a search scores.
_CANDIDATE_S, _CANDIDATES = (0.004, 0.1, 1.0, 10.0), (1000, 145, 70, 24)


class Budget(NamedTuple):
    """Counted in candidates, each of which meets every case once."""

    candidates: float
    gradient_cost: float = 1.0

    @classmethod
    def of(cls, problem: Problem, draws: Sequence[Draw], effort: float) -> Self:
        """`draws` has one of each case."""
        seconds = sum(each.seconds.sum() for each in draws)
        count = effort * np.exp(np.interp(np.log(seconds), *np.log([_CANDIDATE_S, _CANDIDATES])))
        gradient_s = GRADIENT_RUNS * draws[0].seconds[heaviest_part(problem.cases[0], draws[0])]
        return cls(count, gradient_s / seconds)


class Candidate(NamedTuple):
    setting: Setting
    loss: float  # the goal's change from today, with a penalty for each check that fails
    passes: bool
    stage: str
    start: int
    step: int
    runs: int  # so far, when it had been scored
    gradients: int
    seconds: float


@dataclass
class Search:
    """`samples` each have a draw of every case. The candidates of one step meet one of them."""

    problem: Problem
    space: Space
    samples: Sequence[Sequence[Draw]]
    budget: Budget
    random: np.random.Generator
    report: Progress
    on_best: Callable[[Setting], None]
    began: float  # by `time.perf_counter`
    tried: list[Candidate] = field(default_factory=list)
    gradients: int = 0

    @property
    def left(self) -> float:
        return self.budget.candidates - len(self.tried) - self.gradients * self.budget.gradient_cost

    @property
    def runs(self) -> int:
        return len(self.tried) * sum(len(each.models) for each in self.samples[0])

    def draws(self, step: int) -> list[Draw]:
        """The step's sample, with new marks."""
        seed = int(self.random.integers(2**31))
        return [each._replace(seed=seed) for each in self.samples[step % len(self.samples)]]

    def score(
        self, settings: Sequence[Setting], stage: str, step: int, draws: Sequence[Draw] = ()
    ) -> Scores:
        """Score the settings on the same draws, and note them."""
        self.report(max(1 - self.left / self.budget.candidates, 0), stage)
        scores = evaluate(self.problem, settings, draws or self.draws(step))
        least = min((each.loss for each in self.tried if each.passes), default=0.0)
        runs = self.runs + len(settings) * sum(len(each.models) for each in self.samples[0])
        spent = runs, self.gradients, time.perf_counter() - self.began
        found = zip(settings, scores.loss(), scores.passes(), strict=True)
        self.tried += [Candidate(*each, stage, n, step, *spent) for n, each in enumerate(found)]
        passing = [each for each in self.tried if each.passes and each.loss < least]
        if passing:
            self.on_best(min(passing, key=lambda each: each.loss).setting)
        return scores

    def history(self) -> pd.DataFrame:
        """A row for each candidate. A loss of 1 is the current setting's; a threshold that differs
        from port to port is given as its median.
        """
        return pd.DataFrame(
            {name: getattr(each, name) for name in Candidate._fields[3:]}
            | {"loss": np.exp(min(each.loss, 20)), "within_limits": each.passes}
            | {
                name: _median(each.setting[name])
                for name in (*KNOBS, *each.setting.own, *each.setting.of_classes)
            }
            for each in self.tried
        )


def best_of(candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    """Those with the least loss, each with another setting."""
    found: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda each: each.loss):
        if len(found) < count and all(candidate.setting != each.setting for each in found):
            found.append(candidate)
    return found


def distinct(settings: Sequence[Setting]) -> list[Setting]:
    return list({repr(each.to_dict()): each for each in settings}.values())


def _median(values: np.ndarray) -> float:
    return float(np.median(values) if np.ndim(values) else values)
