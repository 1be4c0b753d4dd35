"""`difffabric simulate`: one run, as figures, a diagnosis, tables and plots."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from difffabric.cli import output, shared
from difffabric.files import claim, csv_text, write_files

if TYPE_CHECKING:
    from difffabric.diagnosis import Diagnosis
    from difffabric.engine.results import Result

VERSION = 1  # of summary.json, and of the tables beside it
_FILES = ("summary.json", "messages.csv", "ports.csv", "collectives.csv", "fct.txt", "run.png")
_DIAGNOSIS_FILES = ("jobs.csv", "findings.csv", "spells.csv", "report.html")
_MOST_ROWS = 12


def command(
    source: shared.Input,
    setting: shared.SettingOption = None,
    seed: shared.Seed = 0,
    mode: shared.Mode = "sampled",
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
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Run a scenario once, and say what delayed each job. --out adds tables and a report."""
    from difffabric.diagnosis import diagnose
    from difffabric.diagnosis.jobs import job_table
    from difffabric.simulation import simulate
    from difffabric.traffic import iterations

    names = (*_FILES, *_DIAGNOSIS_FILES * (not no_diagnosis))
    paths = [out / name for name in names] if out else []
    claim(paths, force)
    scenario = shared.load_input(source, topology, traffic, as_dcqcn, setting)
    with output.progress("Simulating") as update:
        record = bool(out) or not no_diagnosis
        result = simulate(
            scenario, seed=seed, mode=mode, record=record, progress=update, skip=not no_skip
        )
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
        "diagnosis": diagnosis,
        "cautions": scenario.cautions,
        "setting": scenario.setting,
    }
    if out:
        write_files(dict(zip(paths, _contents(result, diagnosis, summary), strict=True)), force)
    if json:
        details = {"finish_us": result.finish_us, "collectives": result.collectives()}
        output.emit(summary | details | {"written": paths})
    else:
        _show(result, diagnosis, summary)
        if out:
            output.show(f"\nWrote {', '.join(names)} in {out}")
    output.fail_unless_finished(result)


def _show(result: "Result", diagnosis: "Diagnosis | None", summary: dict[str, Any]) -> None:
    from difffabric.report import tables

    output.show(summary["scenario"])
    for key, text in tables.facts(result._scenario()).items():
        output.show(f"  {key:<8} {text}")
    output.show_table(tables.figures(result))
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
    if diagnosis:
        output.show("\n- ".join(["\nDiagnosis", *diagnosis.sentences()]))
    if result.finished and result.idle_reason:
        output.show(f"\n{result.idle_reason}.")


def _contents(
    result: "Result", diagnosis: "Diagnosis | None", summary: dict[str, Any]
) -> list[str | bytes]:
    """In the order of the files' names."""
    from difffabric.formats.ns3.fct import fct_text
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
