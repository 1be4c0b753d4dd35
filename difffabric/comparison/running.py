"""`compare`: every variant, on the same draws."""

import math
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from difffabric import batch
from difffabric.comparison.outcome import Comparison, summarized
from difffabric.comparison.variants import Inputs, Vary, variants_of
from difffabric.control.controller import Controller
from difffabric.control.law import RateLaw
from difffabric.control.laws import law_of
from difffabric.diagnosis.jobs import jobs_of, times_us
from difffabric.engine.build import build, per_port
from difffabric.errors import InputError, at
from difffabric.scenario import Scenario
from difffabric.simulation import Report, model_of
from difffabric.tuning import tuner

MAX_SEEDS = 1000
_AT_ONCE = 16  # draws; each has a model of its own in memory
_TUNING_SHARE = 0.9  # of a tuned variant's time


def compare(
    inputs: Inputs,
    vary: Vary | None = None,
    *,
    seeds: int = 8,
    seed: int = 0,
    tune: bool | Mapping[str, Any] = False,
    mode: str | RateLaw = "sampled",
    controller: Controller | None = None,
    progress: Callable[[float, str], None] | None = None,
) -> Comparison:
    """Each job's time under each variant, and its change from the first variant.

    `inputs` are scenarios, files or examples' names: one, a list, or a dict by name. `vary` gives
    values for keys, as in `{"law": ["dcqcn", "hpcc"], "fabric.oversubscription": [1, 2]}`.
    A rate law of your own may be among the laws. A `controller` acts in every variant; to see
    what it gains, vary `{"controller": [None, yours]}`.
    Every variant runs `seeds` times, each with other marks and another ECMP hash.

    `tune` tunes each variant first, and may be a dict of `tune`'s options. To set tuned variants
    beside untuned ones, vary `tuned` over False and True.
    """
    if not (isinstance(seeds, Integral) and 2 <= seeds <= MAX_SEEDS):
        raise InputError(f"an interval takes 2 to {MAX_SEEDS:,} seeds, not {seeds!r}")
    variants = variants_of(inputs, vary or {}, mode, controller)
    draws = (seed + np.arange(seeds)) % 2**31
    for variant in variants:  # meet a fault now, not after the others have run
        with at(variant.name):
            law_of(variant.mode, variant.scenario.setting)
            build(variant.scenario)
    options = {"seed": seed, **(tune if isinstance(tune, Mapping) else {})}
    tables, settings, notes = [], {}, []
    for done, (name, scenario, tuned, form, steered) in enumerate(variants):
        steps = _Steps(progress, name, done / len(variants), 1 / len(variants))
        if tune is not False if tuned is None else tuned:
            tuning, steps = steps.split(_TUNING_SHARE)
            answer = tuner.tune(scenario, **{"mode": form} | options, progress=tuning.report)
            scenario = scenario.replace(setting=answer.setting)
            notes.append(f"{name}: {' '.join(answer.verdict.splitlines())}")
        runs = over_draws(scenario, draws, form, steps.report, steered)
        tables.append(runs.assign(variant=name)[["variant", *runs]])
        settings[name] = scenario.setting
        notes += [f"{name}: {status}" for status in runs.loc[~runs["finished"], "status"][:1]]
    runs = pd.concat(tables, ignore_index=True)
    notes += dict.fromkeys(caution for each in variants for caution in each.scenario.cautions)
    return Comparison(summarized(runs), runs, settings, tuple(notes))


def over_draws(
    scenario: Scenario,
    seeds: np.ndarray,
    mode: str | RateLaw,
    report: Report,
    controller: Controller | None = None,
) -> pd.DataFrame:
    """A row for each seed and job. Each seed has other marks, and another ECMP hash."""
    parts = np.array_split(seeds, math.ceil(len(seeds) / _AT_ONCE))
    steps = _Steps(lambda done, _: report(done), "", 0, 1)
    rows: list[dict[str, Any]] = []
    for place, part in enumerate(parts):
        running, steps = steps.split(1 / (len(parts) - place))
        rows += _rows(scenario, part, mode, controller, running.report)
    return pd.DataFrame(rows)


class _Steps(NamedTuple):
    """A stretch of the whole comparison's progress."""

    progress: Callable[[float, str], None] | None
    name: str
    start: float
    length: float

    def report(self, share: float, _stage: str = "") -> None:
        if self.progress:
            self.progress(self.start + share * self.length, self.name)

    def split(self, share: float) -> tuple["_Steps", "_Steps"]:
        first = self._replace(length=share * self.length)
        return first, self._replace(
            start=self.start + first.length, length=self.length - first.length
        )


def _rows(
    scenario: Scenario,
    seeds: np.ndarray,
    mode: str | RateLaw,
    controller: Controller | None,
    report: Report,
) -> Iterator[dict[str, Any]]:
    """One for each seed and job."""
    setting, law = per_port(scenario, scenario.setting), law_of(mode, scenario.setting)
    hashed = [scenario.replace(ecmp_seed=(scenario.ecmp_seed + int(s)) % 2**31) for s in seeds]
    runs = [
        batch.Run(model_of(each, controller), setting, s, controller=controller)
        for each, s in zip(hashed, seeds.tolist(), strict=True)
    ]
    results, jobs = batch.run_many(runs, law, report, widest=None), jobs_of(scenario.traffic)
    for result, ran, seed in zip(results, hashed, seeds.tolist(), strict=True):
        result = result.replace(scenario=ran).precise()
        for job, time_us in zip(
            jobs, times_us(jobs, result.start_us, result.finish_us), strict=True
        ):
            yield {"job": job.name, "seed": seed, "time_us": float(time_us)} | result.summary()
