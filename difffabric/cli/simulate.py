"""`difffabric simulate`: one run, as figures, a diagnosis, tables and plots."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from difffabric.cli import output, shared
from difffabric.writing import csv_text

if TYPE_CHECKING:
    import pandas as pd

    from difffabric.diagnosis import Diagnosis
    from difffabric.engine.results import Result
    from difffabric.scenario import Scenario

VERSION = 1  # of summary.json, and of the tables beside it
_FILES = ("summary.json", "messages.csv", "ports.csv", "collectives.csv", "fct.txt", "run.png")
_DIAGNOSIS_FILES = ("jobs.csv", "findings.csv", "spells.csv", "report.html")
_MOST_ROWS = 12


def command(
    source: shared.Input,
    setting: shared.SettingOption = None,
    seed: shared.Seed = 0,
    mode: shared.Mode = "sampled",
    draws: Annotated[
        int | None,
        typer.Option(min=2, max=1000, metavar="N", help="Add each job's spread over N ECMP draws."),
    ] = None,
    no_diagnosis: Annotated[
        bool, typer.Option("--no-diagnosis", help="Save the second, recorded run that it needs.")
    ] = False,
    no_skip: Annotated[
        bool, typer.Option("--no-skip", help="Step every tick, connection and port, as a check.")
    ] = False,
    topology: shared.TopologyOption = None,
    traffic: shared.TrafficOption = None,
    as_dcqcn: shared.AsDcqcn = False,
    out: shared.Out = None,
    details: shared.Details = False,
    force: shared.Force = False,
    ignore: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Run a scenario once, and say what delayed each job. --out adds tables and a report."""
    from difffabric.batch.spreading import in_background
    from difffabric.control.laws import law_of
    from difffabric.diagnosis import diagnose
    from difffabric.diagnosis.jobs import job_table
    from difffabric.simulation import simulate
    from difffabric.traffic import iterations

    scenario = shared.load_input(source, topology, traffic, as_dcqcn, setting)
    law_of(mode, scenario.setting)  # a mistake comes before any progress
    names = (*_FILES, *_DIAGNOSIS_FILES * (not no_diagnosis))
    folder = shared.folder(out, names, force, kin=_DIAGNOSIS_FILES)
    with output.progress("Compiling a run") as update:
        options: dict[str, Any] = {"record": bool(out) or not no_diagnosis, "skip": not no_skip}
        running = partial(update, description="Simulating")
        result = in_background(
            partial(simulate, scenario, seed=seed, mode=mode, progress=running, **options)
        )
        spread = _spread(scenario, draws, seed, mode, update) if draws else None
    diagnosis = None if no_diagnosis else diagnose(result)
    summary = {
        "format_version": VERSION,
        "scenario": scenario.name,
        "seed": seed,
        "mode": mode,
        **result.summary(),
        "idle_reason": result.idle_reason if result.finished else None,
        "jobs": diagnosis.jobs if diagnosis else job_table(result),
        "iterations": iterations(scenario.traffic, result.finish_us),
        "spread": spread,
        "diagnosis": diagnosis,
        "cautions": scenario.cautions,
        "setting": scenario.setting,
    }
    written = []
    if folder:
        written = folder.write(dict(zip(names, _contents(result, diagnosis, summary), strict=True)))
    if json:
        arrays = {"finish_us": result.finish_us, "collectives": result.collectives()}
        output.emit(summary | arrays | {"written": written})
    else:
        _show(result, diagnosis, summary, out, details)
    output.fail_unless_finished(result)


def _spread(
    scenario: "Scenario", draws: int, seed: int, mode: str, update: output.Update
) -> "pd.DataFrame":
    import numpy as np

    from difffabric.comparison.running import over_draws

    update(0, f"Running {draws} draws")
    runs = over_draws(scenario, (seed + np.arange(draws)) % 2**31, mode, update)
    figures: Any = {"draws": "size", "mean_us": "mean", "least_us": "min", "most_us": "max"}
    return runs.groupby("job", sort=False)["time_us"].agg(**figures).reset_index()


def _show(
    result: "Result",
    diagnosis: "Diagnosis | None",
    summary: dict[str, Any],
    out: Path | None,
    details: bool,
) -> None:
    from difffabric.report import tables
    from difffabric.report.verdict import of_a_run

    answer = output.wrapped(*of_a_run(result, summary["jobs"], summary["spread"]))
    facts = [f"{key + ':':<9}{text}" for key, text in tables.facts(result._scenario()).items()]
    notes = [f"{result.idle_reason}."] if summary["idle_reason"] else []
    notes += diagnosis.sentences() if diagnosis else []
    last = f"The tables and pictures are in {out}." if out else "--out DIR writes a report."
    output.show_screen([*answer, "", *output.wrapped(*facts)], notes, last, details)
    if details:
        _show_tables(result, diagnosis, summary)


def _show_tables(result: "Result", diagnosis: "Diagnosis | None", summary: dict[str, Any]) -> None:
    from difffabric.report import tables

    output.show_table(tables.figures(result))
    if result._scenario().fabric.classes[1:]:
        output.show_table(result.classes(), "Classes")
    if summary["iterations"]:
        output.show_table(summary["iterations"], "Training iterations")
    if len(ports := tables.hottest_ports(result)):
        output.show_table(ports.drop(columns="sent_bytes"), "The hottest ports")
    if len(collectives := tables.collectives(result)):
        rest = f", the {_MOST_ROWS} longest" if len(collectives) > _MOST_ROWS else ""
        longest = collectives.nlargest(_MOST_ROWS, "time_us").sort_index()
        output.show_table(longest, f"Collectives{rest}")
    shown = tables.diagnosis_tables(diagnosis, 5) if diagnosis else {"Jobs": summary["jobs"]}
    for title, table in shown.items():
        output.show_table(table, title)
    if summary["spread"] is not None:
        output.show_table(summary["spread"], "Over ECMP draws and seeds")


def _contents(
    result: "Result", diagnosis: "Diagnosis | None", summary: dict[str, Any]
) -> list[str | bytes]:
    """In the order of the files' names."""
    from difffabric.formats.ns3.flows import fct_text
    from difffabric.report.canvas import png
    from difffabric.report.page import run_page
    from difffabric.report.tables import with_delays_as_text

    times = result.start_us, result.finish_us, result.ideal_us
    contents: list[str | bytes] = [
        output.json_text(summary),
        *(
            csv_text(table().round(4))
            for table in (result.messages, result.ports, result.collectives)
        ),
        fct_text(result._scenario().traffic, *times),
        png(result.plot()),
    ]
    if diagnosis:
        tables = (diagnosis.jobs, diagnosis.findings, diagnosis.spells)
        contents += [csv_text(with_delays_as_text(table).round(4)) for table in tables]
        contents.append(run_page(diagnosis))
    return contents
