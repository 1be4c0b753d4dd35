"""`difffabric calibrate`: nccl-tests beside the model's forecast, and the model fitted to it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from difffabric.cli import output, shared
from difffabric.errors import warn
from difffabric.unmodelled import names_of
from difffabric.writing import csv_text

if TYPE_CHECKING:
    from difffabric.calibration.calibrate import Calibration
    from difffabric.scenario import Scenario

VERSION = 2  # of calibration.json, and of the table beside it
SCOPE = "These tests show how NCCL sends on these servers. They are no evidence about DCQCN."
_FILES = ("scenario.toml", "calibration.json", "forecasts.csv", "busbw.png")


def command(
    source: shared.Input,
    evidence: Annotated[
        list[Path], typer.Argument(metavar="NCCL_OUTPUT...", help="What nccl-tests printed.")
    ],
    current: shared.CurrentOption = None,
    topology: shared.TopologyOption = None,
    as_dcqcn: shared.AsDcqcn = False,
    out: shared.Out = None,
    force: shared.Force = False,
    ignore: shared.Ignore = None,
    json: shared.Json = False,
    no_fit: Annotated[
        bool, typer.Option("--no-fit", help="Only compare, with the scenario as it stands.")
    ] = False,
) -> None:
    """Compare the model with nccl-tests on your cluster, and fit its unknowns."""
    from difffabric.formats.scenario.writing import relative_to, with_current
    from difffabric.report import calibration as report
    from difffabric.report.canvas import png

    scenario = shared.load_input(source, topology, evidence[0], as_dcqcn, current)
    folder = shared.folder(out, _FILES, force)
    fit = _calibrated(scenario, evidence, fitting=not no_fit)
    document = {
        "format_version": VERSION,
        "unknowns": fit.unknowns,
        "forecasts": fit.forecasts,
        **report.errors(fit),
        "scope": SCOPE,
        "cautions": fit.scenario.cautions,
    }
    written = []
    if folder:
        tables = _tables(source, topology, fit.scenario)
        tables = with_current(tables, fit.scenario, current) if current else tables
        if ignored := [*names_of(tables.get("ignore", ())), *output.ignoring.names]:
            tables |= {"ignore": [*dict.fromkeys(ignored)]}  # or the new file would be refused
        contents: list[str | bytes] = [
            report.scenario_file(fit, relative_to(tables, folder.path)),
            output.json_text(document),
            csv_text(fit.forecasts.round(4)),
            png(report.plot(fit)),
        ]
        written = folder.write(dict(zip(_FILES, contents, strict=True)))
    if json:
        output.emit(document | {"written": written})
        return
    output.show_table(report.forecasts(fit), "Bus bandwidth in GB/s")
    output.show(f"\n{report.summary(fit)}\n{SCOPE}")
    if not no_fit:
        output.show_table(report.unknowns(fit), "The unknowns")
        output.show("\nPut these in the scenario, or let --out write it:\n")
        output.show(report.scenario_lines(fit))
    if out:
        output.show(f"\nWrote {', '.join(_FILES)} in {out}")


def with_evidence(
    scenario: "Scenario",
    evidence: Sequence[Path] | None,
    load: "Callable[..., Scenario] | None" = None,
) -> "Scenario":
    """The scenario, fitted to the output of nccl-tests if there is any.

    `load(nccl=...)` reads it again, so that traffic which NCCL sends takes the fitted speeds.
    """
    if not evidence:
        return scenario
    from difffabric.report.calibration import unknowns

    fit = _calibrated(scenario, evidence, fitting=True)
    fitted = (f"{row['unknown']} {row['after']}" for row in unknowns(fit))
    output.note(f"Fitted to nccl-tests: {', '.join(fitted)}. {SCOPE}")
    if scenario.nccl is None or load is None:
        output.note("Only link efficiency acts on this traffic: the rest needs an [nccl] table.")
        return fit.scenario
    return load(nccl=fit.scenario.nccl).replace(
        nic=fit.scenario.nic, cautions=fit.scenario.cautions
    )


def _calibrated(scenario: "Scenario", evidence: Sequence[Path], fitting: bool) -> "Calibration":
    from difffabric.calibration.calibrate import calibrate
    from difffabric.formats.workloads.nccl_tests import read_evidence

    scenario, runs = read_evidence(evidence, scenario)
    with output.progress("Comparing with nccl-tests") as update:
        fit = calibrate(scenario, runs, update, fitting=fitting)
    for caution in fit.scenario.cautions[len(scenario.cautions) :]:
        warn(caution)
    return fit


def _tables(source: str, topology: Path | None, scenario: "Scenario") -> dict[str, Any]:
    """The input as the tables of a scenario file, whatever its own format."""
    from difffabric.formats.detect import Format, detect
    from difffabric.formats.loading import located
    from difffabric.formats.ns3.config import Config
    from difffabric.formats.scenario import writing

    path = located(source)
    form = detect(path)
    if form is Format.SCENARIO:
        tables = writing.document_of_file(path)
        return writing.with_topology(tables, topology) if topology else tables
    if form is Format.CONFIG:
        path = topology or Config(path, as_dcqcn=True).file("TOPOLOGY_FILE", "--topology")
    return writing.document_of(scenario, path)
