"""What a tuning is asked: the cases that a setting runs on, its goal, and the checks to pass.

A case is one kind of run: a scenario under a condition, or a guard on a scenario's fabric.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self, TypeVar

import numpy as np
from jaxtyping import Float

from difffabric.control.law import RateLaw
from difffabric.control.laws import law_of
from difffabric.diagnosis.jobs import Job, jobs_of
from difffabric.engine.padding import cells, shared_size, with_bytes
from difffabric.engine.types import Model, Network
from difffabric.errors import InputError, unknown
from difffabric.scenario import MAX_TIME_US, Scenario
from difffabric.traffic.compose import repeat
from difffabric.tuning.conditions import Condition, conditions_for
from difffabric.tuning.guards import guards_of
from difffabric.tuning.objectives import COMPLETION, Objective, losses, shares

RESOLUTION = 0.002  # a figure this near its limit keeps it: the model resolves no less
JOB_TOLERANCE = 0.02  # a job that is slower by less counts as no slower: its seeds differ by more

STEADY, FIRST, ITERATION, TRANSFER = "steady iteration", "first iteration", "iteration", "transfer"
_MOST_WASTE = 2.5  # a run is padded to at most this many times its cells, to share a program
_FEW_CELLS = 250  # up to this many, a run takes too little time for that to matter
Key = TypeVar("Key")
_ANY_PATHS = Condition(other_paths=True, jitter_us=10)


class Part(NamedTuple):
    """One run of a case: its whole traffic, or one of its condensed phases."""

    scenario: Scenario
    weight: float = 1.0
    sizes: Float[np.ndarray, " message"] | None = None  # of a guard; those of 0 are left out
    size: Model | None = None  # to which it is padded, so that it shares a program
    gradient_size: Model | None = None  # a gradient compiles slowly, so all parts share that
    is_whole_job: bool = False  # that has phases, and so is run only a few times


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    owner: int  # its scenario's place in the mix
    condition: Condition
    parts: tuple[Part, ...]
    jobs: tuple[tuple[str, Job], ...] = ()  # that are timed, each with what its time is of

    @property
    def is_guard(self) -> bool:
        return self.parts[0].sizes is not None


class Check(NamedTuple):
    """A weighted mean of changes from today, over cases and figures, and the most that it may be.

    A change is the logarithm of a ratio, and less is better.
    """

    kind: Literal["goal", "limit", "condition", "job", "other traffic"]
    name: str
    owner: int
    cases: Float[np.ndarray, " case"]
    figures: Float[np.ndarray, " figure"]
    tolerance: float = RESOLUTION
    level: float | None = (
        None  # a logarithm that takes the place of today's, for a limit in numbers
    )


@dataclass(frozen=True, eq=False)
class Problem:
    """The first cases are the scenarios as given, in their order."""

    scenarios: tuple[Scenario, ...]
    weights: Float[np.ndarray, " scenario"]
    objective: Objective
    conditions: tuple[Condition, ...]
    by_worst: bool
    law: RateLaw
    cases: tuple[Case, ...]

    @classmethod
    def of(
        cls,
        scenarios: Sequence[Scenario],
        objective: Objective,
        weights: Sequence[float] | None = None,
        conditions: Sequence[Condition] | None = None,
        judge: str = "mean",
        mode: str | RateLaw = "sampled",
    ) -> Self:
        """With no condition but the given one, there are no guards either."""
        if weights is not None and len(weights) != len(scenarios):
            raise InputError(f"there are {len(weights)} weights for {len(scenarios)} scenarios")
        if judge not in ("mean", "worst"):
            raise unknown("way to judge", judge, ("mean", "worst"))
        if len(laws := {each.setting.law for each in scenarios}) > 1:
            raise InputError(f"one setting cannot serve {' and '.join(sorted(laws))}: give one law")
        if len({each.fabric.class_names for each in scenarios}) > 1:
            raise InputError("one setting cannot serve fabrics whose classes differ")
        scenarios = _named_apart(scenarios)
        if not objective.fits_phases:
            scenarios = tuple(each.replace(phases=()) for each in scenarios)
        given, *others = conditions = conditions_for(scenarios, conditions)
        cases = [_as_given(each, owner, given) for owner, each in enumerate(scenarios)]
        for owner, scenario in enumerate(scenarios):
            cases += [Case(c.name, owner, c, _phases(scenario, c)) for c in others]
            cases += _guard_cases(scenario, owner) if others else []
        return cls(
            scenarios=scenarios,
            weights=shares([1] * len(scenarios) if weights is None else weights, "the weights"),
            objective=objective,
            conditions=conditions,
            by_worst=judge == "worst",
            law=law_of(mode, scenarios[0].setting),
            cases=tuple(cases),
        )._with_shared_sizes()

    @cached_property
    def condensed(self) -> Self:
        """With phases in place of the whole traffic, where there are any."""
        if not any(each.phases for each in self.scenarios):
            return self
        given = [
            replace(case, parts=_phases(each, case.condition), jobs=()) if each.phases else case
            for case, each in zip(self.cases, self.scenarios, strict=False)
        ]
        return replace(self, cases=(*given, *self.cases[len(given) :]))._with_shared_sizes()

    @cached_property
    def as_given(self) -> Self:
        """Without the other conditions and the guards."""
        return replace(self, conditions=self.conditions[:1], cases=self.cases[: len(self.given)])

    @property
    def given(self) -> range:
        """The places of the cases as given."""
        return range(len(self.scenarios))

    @property
    def has_knobs_by_nic(self) -> bool:
        """Whether NICs may differ in their knobs, as they do in a half-done rollout."""
        return self.law.knobs_by_nic

    @property
    def guards(self) -> list[Check]:
        return [each for each in self.checks if each.kind == "other traffic"]

    @cached_property
    def figure_count(self) -> int:
        """The objective's figures, and then the jobs' times."""
        return len(self.objective.weights) + max(len(case.jobs) for case in self.cases)

    def losses(self, figures: Float[np.ndarray, "... figure"]) -> Float[np.ndarray, "... figure"]:
        """Logarithms in which less is better."""
        own, times_us = np.split(figures, [len(self.objective.weights)], axis=-1)
        return np.concatenate([losses(own, self.objective.customs), np.log(times_us + 1e-9)], -1)

    def goal_under(self, conditions: Sequence[Condition]) -> Check:
        """The objective, over the whole mix, in the mean over these conditions."""
        cases = self.weights @ np.array([self._mean(owner, conditions) for owner in self.given])
        figures = np.zeros(self.figure_count)
        figures[: len(self.objective.weights)] = self.objective.weights
        return Check("goal", conditions[0].name, 0, cases, figures)

    def figure_of(self, case: int, figure: int | None = None) -> Check:
        """One figure of one case; by default, its objective."""
        figures = np.eye(self.figure_count)[figure or 0]
        if figure is None:
            figures[: len(self.objective.weights)] = self.objective.weights
        own = self.cases[case]
        return Check("goal", own.name, own.owner, np.eye(len(self.cases))[case], figures)

    @cached_property
    def goals(self) -> list[Check]:
        """A search lowers the largest of these."""
        if self.by_worst:
            return [self.goal_under([each]) for each in self.conditions]
        return [self.goal_under(self.conditions)]

    @cached_property
    def checks(self) -> list[Check]:
        must_gain = [each for each in self.conditions if each.must_gain]
        return [
            *(check for owner in self.given for check in self._limits(owner)),
            *(self.goal_under([each])._replace(kind="condition") for each in must_gain),
            *self._no_job_slower(),
        ]

    def _limits(self, owner: int) -> Iterator[Check]:
        """Each holds as given and in the mean; or, judging by the worst, under each condition."""
        objective, every = self.objective, self.conditions
        groups = [[each] for each in every] if self.by_worst else [every[:1], every][: len(every)]
        for figure, most in objective.limits.items():
            numbers = np.full(self.figure_count, most or 0.0)
            level = None if most is None else self.losses(numbers)[figure]
            for group in groups:
                cases, figures = self._mean(owner, group), np.eye(self.figure_count)[figure]
                yield Check("limit", objective.names[figure], owner, cases, figures, level=level)

    def _no_job_slower(self) -> Iterator[Check]:
        """A user who lifts the limit on completion lifts that on each of the scenario's jobs."""
        is_limited = self.objective.limits.get(COMPLETION, "lifted") is None
        for place, case in enumerate(self.cases):
            if case.is_guard:
                check = self.figure_of(place, COMPLETION)
                yield check._replace(kind="other traffic", tolerance=JOB_TOLERANCE)
            for figure, (time_of, job) in enumerate(case.jobs, len(self.objective.weights)):
                if is_limited and len(case.jobs) > 1 and time_of != FIRST:
                    check = self.figure_of(place, figure)
                    yield check._replace(kind="job", name=job.name, tolerance=JOB_TOLERANCE)

    def _mean(self, owner: int, conditions: Sequence[Condition]) -> Float[np.ndarray, " case"]:
        chosen = [
            case.owner == owner and not case.is_guard and case.condition in conditions
            for case in self.cases
        ]
        weights = np.array([case.condition.weight for case in self.cases]) * chosen
        return weights / weights.sum()

    def _with_shared_sizes(self) -> Self:
        """Runs are padded so that they share programs, unless a user's own code would see that."""
        if not self.law.independent:
            return self
        models = {
            (case, place): model if part.sizes is None else with_bytes(model, part.sizes)
            for case in self.cases
            for place, part in enumerate(case.parts)
            if case.is_guard or not self.objective.customs
            if not part.is_whole_job
            for model in [case.condition.model(part.scenario, 0)]
            if not model.forwarding
        }
        sizes = _shared_sizes(models, _MOST_WASTE)
        gradient_sizes = _shared_sizes(sizes, np.inf)

        def sized(case: Case) -> Case:
            parts = (
                part._replace(size=sizes.get(key), gradient_size=gradient_sizes.get(key))
                for place, part in enumerate(case.parts)
                for key in [(case, place)]
            )
            return replace(case, parts=tuple(parts))

        return replace(self, cases=tuple(map(sized, self.cases)))


def _shared_sizes(models: Mapping[Key, Model], most_waste: float) -> dict[Key, Model]:
    """For each model, a size that it shares with those that have up to so many times its cells."""
    left, sizes = sorted(models, key=lambda key: -cells(models[key])), dict[Key, Model]()
    while left:
        largest = models[left[0]]
        alike = [
            key
            for key in left
            if _kind(models[key].network) == _kind(largest.network)
            and most_waste * max(cells(models[key]), _FEW_CELLS) >= cells(largest)
        ]
        sizes |= dict.fromkeys(alike, shared_size([models[key] for key in alike]))
        left = [key for key in left if key not in sizes]
    return sizes


def _kind(network: Network) -> tuple:
    return network.behaviours, network.drops, network.selective


def _as_given(scenario: Scenario, owner: int, condition: Condition) -> Case:
    """Lasting queue pairs carry their rates into a training job's next iteration. So where a job
    has only one, all the traffic runs twice, and the second pass is the steady state.
    """
    jobs = jobs_of(scenario.traffic)
    has_one = any(len(job.iterations) == 1 for job in jobs)
    part, later = Part(scenario), 0
    if has_one and scenario.nic.behaviours.lasting_queue_pairs:
        limit_us = scenario.limit_us and min(2 * scenario.limit_us, MAX_TIME_US)
        twice = scenario.replace(traffic=repeat(scenario.traffic, 2), limit_us=limit_us)
        part, later = Part(twice, weight=0.5), len(scenario.traffic)
    part = part._replace(is_whole_job=bool(scenario.phases))
    timed: list[tuple[str, Job]] = []
    for job in jobs:
        last_pass = Job(job.name, job.messages + later, job.iterations + later)
        if not len(job.iterations):
            timed.append((TRANSFER, last_pass))
        elif later or len(job.iterations) > 1:
            timed += [(STEADY, last_pass), (FIRST, job._replace(iterations=job.iterations[:1]))]
        else:
            timed.append((ITERATION, job))
    return Case(condition.name, owner, condition, (part,), tuple(timed))


def _phases(scenario: Scenario, condition: Condition) -> tuple[Part, ...]:
    parts = [Part(scenario.replace(traffic=each), weight) for weight, each in scenario.phases]
    return tuple(
        part._replace(scenario=condition.scenario(part.scenario))
        for part in parts or [Part(scenario)]
    )


def _guard_cases(scenario: Scenario, owner: int) -> list[Case]:
    return [
        Case(name, owner, _ANY_PATHS, (Part(guards.scenario, sizes=sizes),))
        for guards in guards_of(scenario)
        for name, sizes in guards.bytes.items()
    ]


def _named_apart(scenarios: Sequence[Scenario]) -> tuple[Scenario, ...]:
    names = [each.name for each in scenarios]
    return tuple(
        each.replace(name=f"{each.name} ({place + 1})") if names.count(each.name) > 1 else each
        for place, each in enumerate(scenarios)
    )
