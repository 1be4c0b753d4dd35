"""`difffabric validate`: the model against packet-level cases and published measurements."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from difffabric.cli import cluster, output, shared
from difffabric.writing import csv_text

if TYPE_CHECKING:
    import pandas as pd

    from difffabric.validation import Validation

VERSION = 1
_TABLES = ("overall", "cases", "settings", "hardware")
# Each figure in words, and its heading in the table of cases, if it is shown there.
_FIGURES = {
    "settings": ("settings", None),
    "unfinished": ("settings with an unfinished run", None),
    "completion_error_median": ("completion time: median error", "time"),
    "completion_error_p90": ("completion time: 90th percentile", "p90"),
    "cost_rank_correlation": ("cost: rank correlation, mean over cases", "rank"),
    "cost_error_median": ("cost: median error", None),
    "cost_surprises": ("cost: settings truly over 1.5 x the forecast", ">1.5x"),
    "queue_delay_error_median": ("queueing delay: median error", "delay"),
    "peak_queue_error_median": ("peak queue: median error", "peak"),
    "message_error_median": ("a message's time: median error", "message"),
    "message_error_p90": ("a message's time: 90th percentile", None),
    "paused_settings": ("pauses: settings that truly pause", None),
    "pause_error_median": ("pauses: median error on those", "pause"),
    "pauses_missed": ("pauses: settings where they are missed", None),
    "pauses_invented": ("pauses: settings where they are invented", None),
    "class_error_median": ("a class's finish: median error", None),
    "class_error_p90": ("a class's finish: 90th percentile", None),
    "dropped_factor_median": ("drops over 1%: median factor of error", None),
}


def command(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DIR]", help="A case, a folder of cases, or `hardware`; else all bundled ones."
        ),
    ] = None,
    mode: Annotated[
        list[str] | None,
        typer.Option(metavar="LAW", help="sampled, smooth or classic; repeat it. Else all three."),
    ] = None,
    join: cluster.Join = None,
    out: shared.Out = None,
    force: shared.Force = False,
    ignore: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Compare the model with packet-level results and with hardware."""
    first = cluster.join(join)
    from difffabric.validation import MODES, validate

    names = [f"{name}.csv" for name in _TABLES]
    target = shared.folder(out, names, force, kin=names)
    with output.progress("Validating") as update:
        validation = validate(folder, modes=mode or MODES, progress=update if first else None)
    if not first:
        return
    tables = {name: getattr(validation, name) for name in _TABLES}
    texts = {
        f"{name}.csv": csv_text(table.assign(format_version=VERSION))
        for name, table in tables.items()
        if len(table)
    }
    written = target.write(texts) if target else []
    if json:
        output.emit(tables | {"written": written})
    else:
        if len(validation.overall):
            _show(validation)
        if len(validation.hardware):
            _show_hardware(validation.hardware)
        if out:
            output.show(f"\nWrote {', '.join(texts)} in {out}")
    if not len(validation.settings):
        return
    for row in validation.settings.query("not finished").head(1).itertuples():
        output.note(
            f"Some runs did not finish, and count as infinitely wrong; the first is {row.case} "
            f"under {row.setting}, in {row.mode} mode."
        )
        raise typer.Exit(1)


def _show(validation: "Validation") -> None:
    for mode, cases in validation.cases.groupby("mode", sort=False):
        rows = [
            {"case": case["case"]}
            | {short: _cell(name, case[name]) for name, (_, short) in _FIGURES.items() if short}
            for case in cases.to_dict("records")
        ]
        output.show_table(rows, f"Errors in {mode} mode (medians, but for p90, rank and >1.5x)")
    modes = validation.overall.to_dict("records")
    rows = [
        {"figure": words} | {mode["mode"]: _cell(name, mode[name]) for mode in modes}
        for name, (words, _) in _FIGURES.items()
        if validation.overall[name].notna().any()
    ]
    output.show_table(rows, "Over all cases")


def _show_hardware(figures: "pd.DataFrame") -> None:
    rows = [
        {
            "case": row["case"] + "*" * (not row["complete"]),
            "source": row["source"],
            "figure": f"{row['figure']} ({row['unit']})",
            "published": f"{row['bound']} {row['published']:g}".removeprefix("about "),
            "model": f"{row['forecast']:.4g}",
            "near": "yes" if row["met"] else "MISS",
        }
        for row in figures.to_dict("records")
    ]
    output.show_table(rows, "Published measurements on hardware")
    cases = figures.groupby("case")["met"].all()
    output.show(
        f"\n{figures['met'].sum()} of {len(figures)} figures, and all those of {cases.sum()} of "
        f"{len(cases)} cases, are near: a throughput within 15%, a queue within a factor of 1.5.\n"
        "* The source lacks a size or a setting, which is assumed."
    )


def _cell(name: str, value: Any) -> str:
    form = ".1%" if "_error_" in name else "," if isinstance(value, int) else ".3f"
    return ("-" if math.isnan(value) else format(value, form)).rjust(6)
