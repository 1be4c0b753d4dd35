"""A sweep's runs, listed and checked before any is made."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from difffabric import batch
from difffabric.batch.fingerprint import fingerprint
from difffabric.control.controller import Controller
from difffabric.control.knobs import KNOBS, THRESHOLDS, Knob, class_knob
from difffabric.control.law import RateLaw
from difffabric.control.laws import EVERY_KNOB, LAW_KNOBS, law_of
from difffabric.control.setting import Setting
from difffabric.diagnosis.jobs import Job, jobs_of
from difffabric.engine import loop
from difffabric.engine.build import build, per_port
from difffabric.engine.padding import for_model
from difffabric.errors import InputError, warn
from difffabric.scenario import Scenario, check_scenario
from difffabric.simulation import Given, model_of, setting_of, under_law
from difffabric.sweeps import axes as sweep_axes
from difffabric.sweeps.axes import FABRIC_NUMBERS, Grid, Ranges, check_size, with_numbers

Settings = Setting | str | Iterable[Given] | Mapping[str, Given] | None


class Run(NamedTuple):
    scenario: Scenario
    setting: Setting
    seed: int


@dataclass(frozen=True)
class Plan:
    """Each point is a base setting with some numbers changed. It runs once for each seed."""

    scenario: Scenario
    mode: str | RateLaw
    bases: dict[Any, Setting | str]  # presets stay names, since some depend on the buffer
    points: pd.DataFrame
    seeds: np.ndarray
    controller: Controller | None = None

    @classmethod
    def of(
        cls,
        scenario: Scenario,
        mode: str | RateLaw,
        settings: Settings,
        seeds: int | Iterable[int],
        grid: Grid,
        sample: Ranges,
        draws: int,
        draw_seed: int,
    ) -> Self:
        check_scenario(scenario)
        law = law_of(mode)
        bases, seed_list = _bases(scenario, law, settings), _seeds(seeds)
        settled = {name: setting_of(scenario, base) for name, base in bases.items()}
        axes = _shared_knobs(settled.values()) | {k.name: k for k in law.knobs} | FABRIC_NUMBERS
        axes |= {name: knob for name in (*grid, *sample) if (knob := class_knob(name))}
        on_grid = sweep_axes.grid_points(grid, axes)
        drawn = sweep_axes.random_points(sample, draws, draw_seed, axes, scenario.fabric.host_gbps)
        if twice := [name for name in drawn if name in on_grid]:
            raise InputError(f"{twice[0]} is both on the grid and sampled; choose one")
        check_size(len(bases) * len(on_grid) * len(drawn) * len(seed_list))
        points = pd.DataFrame({"setting": list(bases)}).merge(on_grid, how="cross")
        points = points.merge(drawn, how="cross")
        plan = cls(scenario, mode, bases, _ordered_thresholds(points, settled), seed_list)
        plan._check(settled.values())
        return plan

    def __len__(self) -> int:
        return len(self.points) * len(self.seeds)

    @property
    def numbers(self) -> list[str]:
        """The fabric's numbers that vary."""
        return [name for name in self.points.columns if name in FABRIC_NUMBERS]

    @cached_property
    def jobs(self) -> list[Job]:
        """Those whose times get a column. A lone job's would repeat the completion time."""
        jobs = jobs_of(self.scenario.traffic)
        return jobs if len(jobs) > 1 or len(jobs[0].iterations) else []

    def runs(self, rows: np.ndarray) -> Iterator[Run]:
        points, seeds = np.divmod(rows, len(self.seeds))
        used, numbers = np.unique(points), self.numbers
        values = self.points.iloc[used].to_dict("index")
        own = {knob.name: np.asarray(knob.default, float) for knob in law_of(self.mode).knobs}

        @cache
        def variant(*each: float) -> Scenario:
            return with_numbers(self.scenario, dict(zip(numbers, each, strict=True)))

        @cache
        def base(scenario: Scenario, name: Any) -> Setting:
            setting = setting_of(scenario, self.bases[name])
            return replace(setting, own=own | setting.own) if own else setting

        @cache
        def point(index: int) -> tuple[Scenario, Setting]:
            knobs: Any = values[index]
            scenario = variant(*map(knobs.pop, numbers))
            setting = base(scenario, knobs.pop("setting"))
            if setting.groups or setting.own or setting.nics or scenario.fabric.classes[1:]:
                return scenario, setting.replace(**knobs)
            return scenario, replace(setting, **knobs)  # ten times quicker, and runs are short

        for index, seed in zip(points.tolist(), self.seeds[seeds].tolist(), strict=True):
            scenario, setting = point(index)
            yield Run(under_law(scenario, setting), setting, seed)

    def table(self) -> pd.DataFrame:
        """What tells the runs apart: the setting's name, the numbers that differ, and the seed."""
        settings = [_columns(setting_of(self.scenario, base)) for base in self.bases.values()]
        knobs = pd.DataFrame(settings, list(self.bases))
        swept = [name for name in knobs.columns if {name, name.split(".")[0]} & {*self.points}]
        differing = knobs.loc[:, knobs.nunique(dropna=False) > 1]
        points = self.points.join(differing.drop(columns=swept, errors="ignore"), on="setting")
        return points.merge(pd.DataFrame({"seed": self.seeds}), how="cross")

    def fingerprint(self) -> str:
        """The same for two plans only if their runs give the same rows."""
        scenario = self.scenario
        settings = [setting_of(scenario, base) for base in self.bases.values()]
        firsts = self.points.drop_duplicates("setting").index.to_numpy() * len(self.seeds)
        by_law = {run.setting.law: run for run in self.runs(firsts)}
        numbers = pd.util.hash_pandas_object(self.points).to_numpy(), self.seeds, build(scenario)
        names = [*self.bases, *self.points], self.jobs, scenario.fabric.port_names
        return fingerprint(
            lambda runs: [loop.run(**run) for run in runs],
            [self._as_the_loop_takes(run) for run in by_law.values()],
            besides=(
                numbers,
                names,
                astuple(scenario.nic),
                repr([each.to_dict() for each in settings]),
            ),
        )

    def for_engine(self, run: Run) -> batch.Run:
        model = model_of(run.scenario, self.controller)
        setting = per_port(run.scenario, run.setting)
        return batch.Run(model, setting, run.seed, controller=self.controller)

    def _as_the_loop_takes(self, run: Run) -> dict[str, Any]:
        model, setting, seed, _, controller = self.for_engine(run)
        given = {"seed": seed, "mode": law_of(self.mode, setting), "controller": controller}
        return given | {"model": model._replace(origin=None), "setting": for_model(setting, model)}

    def _check(self, settings: Iterable[Setting]) -> None:
        """Meet a bad number now, not hours into the sweep."""
        for setting in settings:
            law_of(self.mode, setting)
        groupings = {(each.by, each.groups): each for each in settings}.values()
        ends = self.points[self.numbers].drop_duplicates()
        extremes = {*ends.idxmin(), *ends.idxmax()} if self.numbers else {0}
        for index in extremes:
            numbers = {name: self.points.at[index, name] for name in self.numbers}
            variant = with_numbers(self.scenario, numbers)  # type: ignore[arg-type]
            build(variant)
            for setting in groupings:
                variant.group_of_ports(setting)
        for setting in settings:
            swept = {name: 1 for name in map(str, self.points) if class_knob(name)}
            setting.replace(**swept).check_classes(self.scenario.fabric.class_names)
        nic = self.scenario.nic
        for law, setting in {each.law: each for each in settings}.items():
            if idle := [
                k for k in self.points if k in EVERY_KNOB.keys() - setting.acting_knobs(nic)
            ]:
                under = f"the NIC profile {nic.name}" if law == "dcqcn" else law.upper()
                warn(f"{idle[0]} does nothing under {under}")


def _shared_knobs(settings: Iterable[Setting]) -> dict[str, Knob]:
    """Those that every setting holds. Under one law, they have that law's ranges."""
    laws = {each.law for each in settings}
    return KNOBS | LAW_KNOBS[laws.pop()] if len(laws) == 1 else KNOBS


def _bases(scenario: Scenario, law: RateLaw, settings: Settings) -> dict[Any, Setting | str]:
    if settings is None:
        return {"current": scenario.setting}
    if isinstance(settings, Mapping):
        named = list(settings.items())
    else:
        listed = [settings] if isinstance(settings, Setting | str) else list(settings)
        names = [each if isinstance(each, str) else i for i, each in enumerate(listed)]
        unique = len(set(names)) == len(names)
        named = list(zip(names if unique else range(len(names)), listed, strict=True))
    if not named:
        raise InputError("the list of settings is empty")
    by_number = all(isinstance(name, Real) for name, _ in named)
    bases: dict[Any, Setting | str] = {}
    for name, base in named:
        if isinstance(base, Mapping):
            base = setting_of(scenario, base, law.knobs)
        if not isinstance(base, Setting | str):
            raise InputError(
                f"setting {name!r} must be a Setting, a preset's name or a dict of knobs, not "
                f"{base!r}; values for one knob go in `grid`"
            )
        if isinstance(base, Setting) and any(np.ndim(base[k]) > bool(base.groups) for k in KNOBS):
            raise InputError(
                f"setting {name!r} holds a batch; give a list of settings, or a `grid`"
            )
        bases[name if by_number else str(name)] = base
    return bases


def _columns(setting: Setting) -> dict[str, Any]:
    names = *LAW_KNOBS[setting.law], *THRESHOLDS, *setting.own, *setting.of_classes
    values = {name: setting[name] for name in names}
    for name in THRESHOLDS if setting.groups else ():
        values |= zip([f"{name}.{each}" for each in setting.groups], values.pop(name), strict=True)
    return {"law": setting.law} | {name: float(value) for name, value in values.items()}


def _seeds(seeds: int | Iterable[int]) -> np.ndarray:
    if isinstance(seeds, Integral):
        check_size(int(seeds))
        seeds = range(seeds)
    listed = list(seeds) if isinstance(seeds, Iterable) else []
    if not listed or not all(isinstance(s, Integral) and 0 <= int(s) < 2**31 for s in listed):
        raise InputError("seeds must be a count from 1, or a list of whole numbers from 0 to 2^31")
    return np.array(listed, np.int64)


def _ordered_thresholds(points: pd.DataFrame, settings: dict[Any, Setting]) -> pd.DataFrame:
    """Less the points at which the sweep puts kmin above kmax."""
    if "kmin_kb" not in points and "kmax_kb" not in points:
        return points
    low = {name: np.max(each.kmin_kb) for name, each in settings.items()}
    high = {name: np.min(each.kmax_kb) for name, each in settings.items()}
    names = points["setting"]
    crossed = points.get("kmin_kb", names.map(low)) > points.get("kmax_kb", names.map(high))
    if crossed.all():
        raise InputError("kmin_kb is above kmax_kb at every point of the sweep")
    if crossed.any():
        warn(f"leaving out {crossed.sum():,} of {len(points):,} points: kmin_kb is above kmax_kb")
    return points[~crossed].reset_index(drop=True)
