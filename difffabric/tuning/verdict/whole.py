"""The whole traffic has the last word: each job's time, over seeds and ECMP draws.

Phases start with fresh rates and never overlap, so a setting that gains on them can gain nothing
on the whole, or pause much more.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import stdtrit

from difffabric.control.setting import Setting
from difffabric.diagnosis.jobs import Job, jobs_of, times_us
from difffabric.engine.model import build
from difffabric.engine.results import Result
from difffabric.scenario import Scenario
from difffabric.traffic.compose import repeat
from difffabric.tuning.conditions import Condition
from difffabric.tuning.evaluation.evaluator import Evaluator
from difffabric.tuning.evaluation.parts import Part
from difffabric.tuning.evaluation.scores import CONFIDENCE, Gain
from difffabric.tuning.optimizers.effort import run_seconds

JOB_COLUMNS = ["scenario", "job", "time_of", "before_us", "after_us", "gain", "low", "high", "runs"]
STEADY, FIRST, ITERATION, TRANSFER = "steady iteration", "first iteration", "iteration", "transfer"
ANY_PATHS = Condition("other ECMP draws", other_paths=True)
ROUND_S = 200  # of one core, roughly, for each round on the whole traffic
LEAST_RUNS = 4  # finalists or draws in a round, however long a run is
_MOST_DRAWS = 24
_LEAST_TO_GIVE_UP = 3  # draws


class Confirmation(NamedTuple):
    """Runs under the current setting and under the answer, on the same seeds and ECMP draws."""

    jobs: pd.DataFrame
    figures: Float[np.ndarray, "2 draw scenario figure"]
    finished: tuple[bool, bool]

    def change(self, evaluator: Evaluator) -> Float[np.ndarray, "scenario figure"]:
        """Logarithms of the ratios of the mean figures; less is better."""
        before, after = evaluator.objective.losses(self.figures.mean(axis=1))
        return after - before

    def gain(self, evaluator: Evaluator) -> Gain:
        before, after = evaluator.objective.losses(self.figures)
        return mean_gain(
            -np.expm1((after - before) @ evaluator.objective.weights @ evaluator.weights)
        )


def mean_gain(gains: Float[np.ndarray, " draw"]) -> Gain:
    """The mean, with Student's interval."""
    with np.errstate(invalid="ignore"):
        error = gains.std(ddof=1) / np.sqrt(len(gains))
    mean, half = float(gains.mean()), float(stdtrit(len(gains) - 1, (1 + CONFIDENCE) / 2) * error)
    return Gain(mean + 0.0, mean - half, mean + half)


def is_needed(scenario: Scenario) -> bool:
    """Whether the search saw less than each job's time: only phases, or the last finish."""
    jobs = jobs_of(scenario.traffic)
    return bool(scenario.phases) or len(jobs) > 1 or len(jobs[0].iterations) > 0


def single_runs(evaluator: Evaluator, answer: Setting | None) -> list[Result]:
    """One run of each scenario's whole traffic as given."""
    own = {part.scenario: part for part in evaluator.parts}
    parts = [own.get(each) or Part(each, owner) for owner, each in enumerate(evaluator.scenarios)]
    jobs = [(part, answer, 0) for part in parts]
    answers = evaluator.run(
        jobs, lambda i: build(parts[i].scenario, pool_scale=parts[i].pool_scale, skip="idle")
    )
    return [
        replace(result, scenario=part.scenario)
        for part, (_, result) in zip(parts, answers, strict=True)
    ]


def confirmed(
    evaluator: Evaluator,
    answer: Setting,
    before: Sequence[Result],
    most_draws: int = _MOST_DRAWS,
    cannot_win: Callable[[Confirmation], bool] = lambda so_far: False,
) -> Confirmation:
    """`before` are `single_runs`, whose lengths set the number of draws."""
    parts = [Part(in_steady_state(each), owner) for owner, each in enumerate(evaluator.scenarios)]
    pair_s = sum(
        2 * run_seconds(build(run._scenario()), float(run.steps)) * _repeats(run._scenario())
        for run in before
    )
    count = int(np.clip(ROUND_S / pair_s, LEAST_RUNS, np.clip(most_draws, LEAST_RUNS, _MOST_DRAWS)))
    seeds, runs = [seed for _, seed in evaluator.draws(count, 0)], list[_Timed]()
    at_once = max(evaluator.width_of(parts) // 2, 1)  # draws; their results are large
    for done in range(at_once, count + at_once, at_once):
        runs += _timed_runs(evaluator, parts, answer, seeds[done - at_once : done])
        if done >= _LEAST_TO_GIVE_UP and cannot_win(_confirmation(evaluator.scenarios, runs)):
            break
    return _confirmation(evaluator.scenarios, runs)


class _Timed(NamedTuple):
    figures: Float[np.ndarray, " figure"]
    finished: bool
    times_us: Float[np.ndarray, " job"]


def _timed_runs(
    evaluator: Evaluator, parts: Sequence[Part], answer: Setting, seeds: Sequence[int]
) -> list[_Timed]:
    """For each seed, the current setting's run of each part, and then the answer's."""
    jobs = [(part, setting, seed) for seed in seeds for setting in (None, answer) for part in parts]
    model = cache(lambda part, seed, pool_scale: part.model(ANY_PATHS, seed))
    answers = evaluator.run(jobs, lambda i: model(jobs[i][0], jobs[i][2], jobs[i][0].pool_scale))
    evaluator.runs += 2 * len(seeds)
    return [
        _Timed(figures, bool(result.finished), times_us(own, result.start_us, result.finish_us))
        for (part, _, _), (figures, result) in zip(jobs, answers, strict=True)
        for own in [[job for _, job in timed(evaluator.scenarios[part.owner])]]
    ]


def _confirmation(scenarios: Sequence[Scenario], runs: Sequence[_Timed]) -> Confirmation:
    figures, finished, times = zip(*runs, strict=True)
    rows, each_draw = [], 2 * len(scenarios)
    for owner, scenario in enumerate(scenarios):
        old, new = (np.array(times[first::each_draw]) for first in (owner, owner + len(scenarios)))
        with np.errstate(invalid="ignore", divide="ignore"):
            gains = 1 - new / old
        rows += [
            (scenario.name, job.name, what, old[:, i].mean(), new[:, i].mean(), *gain, len(old))
            for i, (what, job) in enumerate(timed(scenario))
            for gain in [mean_gain(gains[:, i])]
        ]
    shape = (len(runs) // each_draw, 2, len(scenarios))
    was, now = np.reshape(finished, shape).all(axis=(0, 2)).tolist()
    by_setting = np.reshape(figures, (*shape, -1)).swapaxes(0, 1).astype(float)
    return Confirmation(pd.DataFrame(rows, columns=JOB_COLUMNS), by_setting, (was, now))


def _repeats(scenario: Scenario) -> int:
    """Queue pairs that last carry their rates into a training job's next iteration."""
    once = any(len(job.iterations) == 1 for job in jobs_of(scenario.traffic))
    return 2 if once and scenario.nic.behaviours.lasting_queue_pairs else 1


def in_steady_state(scenario: Scenario) -> Scenario:
    """The whole traffic; twice in a row, where the first pass leaves something to the second."""
    if _repeats(scenario) == 1:
        return scenario.replace(phases=()) if scenario.phases else scenario
    limit_us = scenario.limit_us and min(2 * scenario.limit_us, 3.6e9)
    return scenario.replace(traffic=repeat(scenario.traffic, 2), limit_us=limit_us)


def timed(scenario: Scenario) -> list[tuple[str, Job]]:
    """What is timed in a run of `in_steady_state(scenario)`."""
    found, later = [], len(scenario.traffic) * (_repeats(scenario) - 1)
    for job in jobs_of(scenario.traffic):
        second = Job(job.name, job.messages + later, job.iterations + later)
        if not len(job.iterations):
            found.append((TRANSFER, second))
        elif later or len(job.iterations) > 1:
            found += [(STEADY, second), (FIRST, job._replace(iterations=job.iterations[:1]))]
        else:
            found.append((ITERATION, job))
    return found
