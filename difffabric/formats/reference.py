"""Packet-level reference cases: a scenario, settings, and what a simulator measured under each."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from difffabric.control.setting import Setting
from difffabric.engine.results import SCALARS
from difffabric.errors import InputError, at
from difffabric.files import PathLike
from difffabric.formats.loading import load
from difffabric.formats.settings_table import read_settings
from difffabric.formats.text.csv_table import numbers, read_table
from difffabric.scenario import Scenario

_PACKAGE = Path(__file__).parent.parent


@dataclass(frozen=True)
class Case:
    name: str
    scenario: Scenario
    settings: dict[str, Setting]  # those that have runs
    runs: pd.DataFrame  # setting, seed and the scalars
    finish_us: pd.DataFrame | None  # [message, setting], mean over seeds


def bundled(*names: str) -> Path:
    """The cases that come with difffabric: inside a wheel, and beside the package in a checkout.

    DCQCN's on ns-3's own NIC lie directly in it, and each other set in a folder.
    """
    inside = _PACKAGE / "reference"
    return (inside if inside.is_dir() else _PACKAGE.with_name("reference")).joinpath(*names)


def case_folders(folder: PathLike | None = None) -> list[Path]:
    """One case's folder, or the cases in a folder. The name of a bundled case or set will do."""
    if folder is None:
        return [*case_folders(bundled()), *case_folders(bundled("connectx"))]
    path = Path(folder)
    if not path.exists() and not path.is_absolute():
        ours = (bundled(), *bundled().glob("*/"), *bundled().glob("*/*/"))
        path = next((each for each in ours if each.parts[-len(path.parts) :] == path.parts), path)
    with at(path):
        if not path.is_dir():
            raise InputError("no such folder; name a reference case, or a folder of them")
        if _is_case(path):
            return [path]
        if folders := sorted(filter(_is_case, path.iterdir())):
            return folders
        raise InputError("holds no case: a folder with scenario.toml, settings.csv and runs.csv")


def read_case(folder: Path) -> Case:
    scenario = load(folder / "scenario.toml")
    settings = read_settings(folder / "settings.csv", scenario)
    runs = _runs(folder / "runs.csv", settings)
    measured = {name: each for name, each in settings.items() if name in set(runs["setting"])}
    finishes = folder / "finish_us.csv"
    finish_us = _finishes(finishes, scenario, list(settings)) if finishes.exists() else None
    return Case(folder.resolve().name, scenario, measured, runs, finish_us)


def _is_case(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("scenario.toml", "runs.csv"))


def _runs(path: Path, settings: dict[str, Setting]) -> pd.DataFrame:
    table = read_table(path, ("setting", "seed", *SCALARS), ("dropped_share",))
    for line, name in table["setting"][~table["setting"].isin(settings)].items():
        with at(path, line):
            raise InputError(f"settings.csv has no setting {name!r}")
    if not len(table):
        with at(path):
            raise InputError("the table has no runs")
    runs = table[["setting"]].assign(seed=numbers(table, "seed", whole=True).astype(int))
    runs = runs.assign(**{name: numbers(table, name) for name in SCALARS})
    return runs.assign(dropped_share=numbers(table, "dropped_share", 0)).reset_index(drop=True)


def _finishes(path: Path, scenario: Scenario, settings: list[str]) -> pd.DataFrame:
    table, traffic = read_table(path, ("id",), settings), scenario.traffic
    ids = [traffic.name(i) for i in range(len(traffic))]
    if sorted(table["id"]) != sorted(ids):
        with at(path):
            raise InputError(f"needs one row for each of the scenario's {len(ids):,} message ids")
    times = {name: numbers(table, name, np.nan) for name in settings if name in table}
    return pd.DataFrame(times, index=table["id"]).loc[ids]
