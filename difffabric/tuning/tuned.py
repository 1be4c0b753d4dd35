"""What a tuning found, and the evidence for it. It is data, which `report/` puts into words."""

import time
from dataclasses import dataclass, fields
from typing import Any, Self

import pandas as pd

from difffabric.control.laws import is_users
from difffabric.control.setting import Setting
from difffabric.engine.results import SCALARS, Result
from difffabric.scenario import Scenario
from difffabric.shown import Shown
from difffabric.tuning import evidence, rollout
from difffabric.tuning.choice import Choice
from difffabric.tuning.evaluation import Draw, survey, whole_run
from difffabric.tuning.scores import Gain
from difffabric.tuning.search import Search
from difffabric.tuning.starts import presets
from difffabric.tuning.verdict import Refusal, Verdict

_FEW_S, _FEW = 0.5, 3  # the draws behind a table that only compares: their time, and at most


@dataclass(frozen=True, eq=False, repr=False)
class Tuned(Shown):
    """With `keep`, `setting` is the current one. `best`, `gain`, `jobs`, `checks` and `conditions`
    then describe the finalist that was refused. Gains, losses and changes are shares: 0.3 is 30%.
    """

    setting: Setting
    best: Setting
    full_setting: Setting  # the search's winner, before any knob was put back
    found_by: str  # the stage that found it
    refusal: Refusal | None
    interrupted: bool
    scenarios: tuple[Scenario, ...]
    objective: str
    worth: float
    has_own_law: bool

    # From the test on fresh draws.
    gain: Gain  # the objective's, on the fabric as given
    figures: pd.DataFrame  # scenario, figure, before, after, gain, low, high
    jobs: pd.DataFrame  # scenario, job, time_of, before_us, after_us, gain, low, high, runs
    checks: pd.DataFrame  # scenario, kind, name, in_numbers, change, low, high, passes
    conditions: pd.DataFrame  # condition, runs, gain, least, most
    before: tuple[Result, ...]  # for each scenario, the run that lies nearest the means
    after: tuple[Result, ...]
    seeds: tuple[int, ...]  # of those runs

    # As given; on the condensed phases, where there are any.
    changes: pd.DataFrame  # knob, before, after, loss_if_reverted, gradient_share
    baselines: pd.DataFrame  # the current setting, the answer, each stage's best and the presets
    what_if: pd.DataFrame  # scenario, what_if, completion_us, saved
    rollout: pd.DataFrame  # half-done stages, in two orders
    by_size: pd.DataFrame  # the gain by the knobs changed
    at_edges: tuple[str, ...]  # knobs at an end of the range that was searched

    history: pd.DataFrame  # a row for each candidate that was scored
    runs: int  # of the search
    gradients: int
    seconds: float

    @classmethod
    def of(cls, search: Search, choice: Choice, verdict: Verdict, interrupted: bool) -> Self:
        """After an interruption, the evidence that would need more runs is left out."""
        whole, space, keep = verdict.problem, search.space, verdict.refusal is not None
        problem, first = search.problem.as_given, whole.scenarios[0]
        answer = first.setting if keep else choice.setting
        typical = [*map(verdict.typical, whole.given)]
        before = tuple(whole_run(whole, None, each) for each in typical)

        figures = verdict.figures()
        if keep:
            figures = figures.assign(after=figures["before"], gain=0.0, low=0.0, high=0.0)

        search.report(1, "gathering the evidence")
        draws = [] if interrupted else _as_given(search, verdict)
        few = _few(draws)
        settings = {"best found" if keep else "tuned": choice.setting}
        if choice.winner.setting != choice.setting:
            settings["every knob tuned"] = choice.winner.setting
        settings |= {_leader(stage): each for stage, each in choice.leaders.items()}
        settings |= presets(first)
        stages = pd.DataFrame(columns=rollout.COLUMNS)
        if few and not keep and problem.has_knobs_by_nic:
            stages = rollout.stages(problem, answer, few)
        return cls(
            setting=answer,
            best=choice.setting,
            full_setting=choice.winner.setting,
            found_by=choice.winner.stage,
            refusal=verdict.refusal,
            interrupted=interrupted,
            scenarios=whole.scenarios,
            objective=whole.objective.label,
            worth=verdict.worth,
            has_own_law=is_users(whole.law),
            gain=verdict.gain,
            figures=figures,
            jobs=verdict.jobs(),
            checks=verdict.checks(),
            conditions=verdict.conditions(),
            before=before,
            after=before if keep else tuple(whole_run(whole, answer, each) for each in typical),
            seeds=tuple(each.seed for each in typical),
            changes=evidence.changes(problem, space, answer, few, search.gradients > 0),
            baselines=evidence.baselines(problem, settings, draws) if draws else pd.DataFrame(),
            what_if=evidence.what_if(problem, answer, few),
            rollout=stages,
            by_size=choice.by_size,
            at_edges=tuple(space.at_edges(answer)),
            history=search.history(),
            runs=search.runs,
            gradients=search.gradients,
            seconds=time.perf_counter() - search.began,
        )

    @property
    def keep(self) -> bool:
        return self.refusal is not None

    @property
    def verdict(self) -> str:
        """A line each for time, for pauses and queueing, and for other traffic."""
        return "\n".join(self._as("verdict"))

    @property
    def reasons(self) -> tuple[str, ...]:
        return tuple(self._as("reasons"))

    @property
    def cautions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._as("cautions")))

    def to_dict(self) -> dict[str, Any]:
        """Plain values, without the history. `before` and `after` have the test's means."""
        names = ["verdict", "keep", "reasons", "cautions", *(each.name for each in fields(self))]
        values = {name: getattr(self, name) for name in names if name != "history"}
        return (
            values
            | {k: v.to_dict("records") for k, v in values.items() if isinstance(v, pd.DataFrame)}
            | {k: v.to_dict() for k, v in values.items() if isinstance(v, Setting)}
            | {"before": self._summaries("before"), "gain": self.gain._asdict()}
            | {"after": self._summaries("after")}
            | {"scenarios": [each.name for each in self.scenarios]}
        )

    def _summaries(self, when: str) -> list[dict[str, Any]]:
        means = self.figures.set_index(["scenario", "figure"])[when]
        return [
            result.summary() | {k: v for k, v in means[scenario.name].items() if k in SCALARS}
            for scenario, result in zip(self.scenarios, getattr(self, when), strict=True)
        ]

    def __repr__(self) -> str:
        return f"Tuned({self.verdict!r})"


def _as_given(search: Search, verdict: Verdict) -> list[Draw]:
    """The test's own draws, so that a table's figures are the verdict's; or draws of the phases."""
    if search.problem is verdict.problem:
        return [each for each in verdict.draws if each.case in search.problem.given]
    return survey(search.problem.as_given, _FEW_S, 1, _FEW, search.random)


def _few(draws: list[Draw]) -> list[Draw]:
    return [
        each
        for place, each in enumerate(draws)
        for earlier in [sum(other.case == each.case for other in draws[:place])]
        if earlier < _FEW and earlier * each.seconds.sum() < _FEW_S
    ]


def _leader(stage: str) -> str:
    return "best start" if stage == "start" else f"after {stage}"
