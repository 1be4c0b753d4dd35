"""`sweep`: many runs of a scenario, as a table."""

import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pandas as pd

from difffabric import batch
from difffabric.batch.processes import all_have, by_first, first_says
from difffabric.control.controller import Controller, check_controller
from difffabric.control.law import RateLaw
from difffabric.control.laws import law_of
from difffabric.diagnosis.jobs import Job, times_us
from difffabric.engine.build import build
from difffabric.engine.compiling import device_for
from difffabric.engine.results import SCALARS, Result
from difffabric.engine.types import Outcome
from difffabric.errors import InputError
from difffabric.files import PathLike
from difffabric.scenario import Scenario
from difffabric.simulation import Report
from difffabric.sweeps.axes import Grid, Ranges
from difffabric.sweeps.file import SweepFile, unpacked
from difffabric.sweeps.plan import Plan, Run, Settings

CHUNK_BYTES = 2**28  # of models and results held at once
KEEP_EVERY_S = 10.0  # about what a kill loses, where runs are short
_MOST_RUNS_A_LANE = 4096
_LEAST_RUNS_A_CORE = 4  # with fewer, cores stand idle at the end of every chunk


def sweep(
    scenario: Scenario,
    settings: Settings = None,
    *,
    seeds: int | Iterable[int] = 1,
    grid: Grid | None = None,
    sample: Ranges | None = None,
    draws: int = 64,
    draw_seed: int = 0,
    mode: str | RateLaw = "sampled",
    controller: Controller | None = None,
    results: bool = False,
    out: PathLike | None = None,
    force: bool = False,
    progress: Report | None = None,
) -> pd.DataFrame:
    """A row for each setting, point of the grid, random draw and seed, in that order.

    `settings` are `Setting`s, presets' names or dicts of knobs, in a list or by name; by default,
    the current one. `grid` gives values, and `sample` ranges, for knobs and fabric numbers.
    A `controller` acts in every run, beginning from that run's setting.
    `seeds` is a count or a list. `results` adds each run's whole `Result` as a column.
    `out` is a CSV or Parquet file: a killed sweep goes on from where it was when called again.
    `progress` is called with the share that is done.
    """
    if results and out is not None:
        raise InputError("a file holds no whole results: leave out `results` or `out`")
    plan = Plan.of(scenario, mode, settings, seeds, grid or {}, sample or {}, draws, draw_seed)
    check_controller(controller, scenario.step_us)
    plan = replace(plan, controller=controller)
    is_joined = jax.process_count() > 1
    fingerprint = plan.fingerprint() if is_joined or out is not None else ""
    if not all_have(fingerprint.encode()):
        raise InputError("the processes were given different sweeps; give each the same input")
    with (
        nullcontext() if out is None else SweepFile(out, fingerprint, force) as file,
        device_for(build(scenario).schedule.connections, len(plan) // jax.process_count()),
    ):
        return _table(plan, file, results, progress)


def _table(
    plan: Plan, file: SweepFile | None, whole: bool, progress: Report | None
) -> pd.DataFrame:
    kept = by_first(file.resume) if file else None
    parts = [unpacked(kept)] if kept else []
    to_do = np.setdiff1d(np.arange(len(plan)), parts[0].index if parts else [])

    done = len(plan) - len(to_do)

    def count(runs: float) -> None:
        if progress:
            progress(min((done + runs) / len(plan), 1))

    for rows in _chunks(plan, to_do, short=file is not None):
        parts.append(_rows(plan, rows, whole, count))
        done += len(rows)
        if file:
            by_first(partial(file.keep, parts[-1]))
    figures = pd.concat(parts)
    table = plan.table().join(figures[~figures.index.duplicated()])
    if file:
        by_first(partial(file.finish, table))
    return table


def _chunks(plan: Plan, rows: np.ndarray, short: bool) -> Iterator[np.ndarray]:
    """Chunks that fit memory; `short` ones also end about every `KEEP_EVERY_S`."""
    run_bytes = 4 * sum(leaf.nbytes for leaf in jax.tree.leaves(build(plan.scenario)))
    workers = first_says(len(batch.lanes())) * jax.process_count()
    most = max(min(CHUNK_BYTES // run_bytes, _MOST_RUNS_A_LANE * workers), workers)
    # An accelerator compiles for each width, so there the size stays put.
    size = least = min(_LEAST_RUNS_A_CORE * workers, most) if short and batch.on_cpu() else most
    while len(rows):
        began = time.monotonic()
        yield rows[:size]
        fitting = size * min(KEEP_EVERY_S / (time.monotonic() - began), 8)
        rows, size = rows[size:], first_says(int(fitting))
        size = min(max(size, least), most)


def _rows(plan: Plan, rows: np.ndarray, whole: bool, count: Report) -> pd.DataFrame:
    """The figures of some of the plan's runs."""
    runs = [*plan.runs(rows)]
    results: dict[int, Result] = {}

    def run_under(law: str) -> None:
        own = {place: run for place, run in enumerate(runs) if run.setting.law == law}
        jobs = [*map(plan.for_engine, own.values())]
        form, done = law_of(plan.mode, jobs[0].setting), len(results)
        found = batch.run_many(jobs, form, lambda share: count(done + share * len(own)), None)
        results.update(zip(own, found, strict=True))

    for law in dict.fromkeys(run.setting.law for run in runs):
        run_under(law)
    return _figures(
        [results[place] for place in range(len(runs))], runs, plan.jobs, whole
    ).set_axis(rows)


def _figures(results: list[Result], runs: list[Run], jobs: list[Job], whole: bool) -> pd.DataFrame:
    def named(place: int) -> Result:
        return results[place].replace(scenario=runs[place].scenario).precise()

    def column(name: str) -> np.ndarray:
        return np.array([getattr(result, name) for result in results])

    table = pd.DataFrame({name: column(name) for name in SCALARS}, dtype=float)
    if runs[0].scenario.fabric.may_drop:
        table["dropped_share"] = column("dropped_share")
    if jobs:
        names = [f"job:{job.name}" for job in jobs]
        table[names] = times_us(jobs, column("start_us"), column("finish_us"))
    table["finished"] = finished = column("outcome") == Outcome.FINISHED
    table["status"] = ["finished" if ok else named(i).status for i, ok in enumerate(finished)]
    if whole:
        table["result"] = table.index.map(named)
    return table
