"""`difffabric sweep`: grids and random samples over settings, seeds and the fabric's numbers."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from difffabric import files
from difffabric.cli import cluster, output, shared
from difffabric.errors import InputError
from difffabric.writing import claim, label

if TYPE_CHECKING:
    import pandas as pd

    from difffabric.control.setting import Setting
    from difffabric.scenario import Scenario

_BEST = 10
_MOST_NUMBERS = 6  # of those that vary, in the table on screen


def _many(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{text} Repeat it for more.")


def command(
    source: shared.Input,
    setting: Annotated[
        list[str] | None,
        _many("PRESET_OR_FILE", "A setting to run, a CSV file of them, or `presets` for all."),
    ] = None,
    grid: Annotated[
        list[str] | None,
        _many("NAME=VALUES", "A knob or fabric number, with 1,2,5 or LOW:HIGH:COUNT[:log]."),
    ] = None,
    sample: Annotated[
        list[str] | None,
        _many("NAME[=LOW:HIGH]", "One to draw at random, or `all` knobs in their usual ranges."),
    ] = None,
    draws: Annotated[int, typer.Option(min=1, metavar="N", help="How many, for --sample.")] = 64,
    seeds: Annotated[
        int, typer.Option(min=1, max=10**6, metavar="N", help="Runs at each point, from --seed up.")
    ] = 1,
    seed: shared.Seed = 0,
    mode: shared.Mode = "sampled",
    current: shared.CurrentOption = None,
    topology: shared.TopologyOption = None,
    traffic: shared.TrafficOption = None,
    as_dcqcn: shared.AsDcqcn = False,
    join: cluster.Join = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .csv or .parquet file, or a folder for sweep.csv."),
    ] = None,
    force: shared.Force = False,
    ignore: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Run many settings, seeds or fabrics. With --out, a killed sweep resumes when run again."""
    first = cluster.join(join)
    from difffabric.batch.processes import by_first
    from difffabric.sweeps.axes import parse_grid, parse_ranges
    from difffabric.sweeps.running import sweep

    scenario = shared.load_input(source, topology, traffic, as_dcqcn, current)
    if out and (out.is_dir() or not out.suffix):
        out /= "sweep.csv"
    on_grid = parse_grid(grid or ())
    acting = scenario.setting.acting_knobs(scenario.nic)
    ranges = parse_ranges(sample or (), (knob for knob in acting if knob not in on_grid))
    settings = _settings(setting, scenario) if setting else None
    if out:
        by_first(partial(claim, [out], force, files.read_so_far))
    with output.progress("Sweeping") as update:
        table = sweep(
            scenario,
            settings,
            seeds=range(seed, seed + seeds),
            grid=on_grid,
            sample=ranges,
            draws=draws,
            draw_seed=seed,
            mode=mode,
            out=out,
            force=force,
            progress=update if first else None,
        )
    if not first:
        return
    if json:
        about = {"scenario": scenario.name, "mode": mode}
        output.emit(about | {"runs": table, "written": [out] if out else []})
    else:
        _show(table, [*on_grid, *ranges], seeds)
        output.show(f"\nWrote {len(table):,} rows to {out}" if out else "\n--out keeps every row.")
    if len(unfinished := table[~table["finished"]]):
        output.note(
            f"{len(unfinished):,} of {len(table):,} runs did not finish. "
            f"The first: {unfinished['status'].iloc[0]}"
        )
    if len(unfinished) == len(table):
        raise typer.Exit(1)


def _settings(sources: list[str], scenario: "Scenario") -> dict[str, "Setting | str"]:
    from difffabric.control.laws import LAW_OF_PRESET, LAW_PRESETS
    from difffabric.formats.settings import read_setting
    from difffabric.formats.settings_table import read_settings

    settings: dict[str, Setting | str] = {}
    for source in sources:
        word = "" if Path(source).is_file() else source.lower()
        if word in LAW_OF_PRESET:
            settings[word] = word
        elif word == "presets":
            settings |= {name: name for name in LAW_PRESETS[scenario.setting.law]}
        elif word == "current":
            settings[word] = scenario.setting
        elif Path(source).suffix.lower() in (".csv", ".tsv"):
            rows = read_settings(source, scenario)
            if twice := [name for name in rows if name in settings]:
                raise InputError(f"{source}: an earlier --setting is named {twice[0]!r} too")
            settings |= rows
        else:
            settings[label(source)] = read_setting(source, scenario)
    return settings


def _show(table: "pd.DataFrame", varied: list[str], seeds: int) -> None:
    from difffabric.engine.results import SCALARS

    varied = varied[:_MOST_NUMBERS]
    names = ["setting"] if table["setting"].nunique() > 1 or not varied else []
    points = table.iloc[::seeds][names + varied]
    figures = [
        *SCALARS,
        *table.filter(["dropped_share"]),
        *table.filter(regex="^job:").columns[:_MOST_NUMBERS],
    ]
    points[figures] = table[figures].to_numpy().reshape(len(points), seeds, -1).mean(1)
    cheapest = f"The {_BEST} cheapest of " if len(points) > _BEST else ""
    title = f"{cheapest}{len(points):,} point{'s' * (len(points) > 1)}"
    output.show_table(
        points.sort_values("cost_us", kind="stable").head(_BEST),
        title + (f", means of {seeds:,} seeds" if seeds > 1 else ""),
    )
