"""`difffabric sensitivity`: what each link, buffer, threshold and knob is worth."""

from typing import Annotated

import typer

from difffabric.cli import output, shared
from difffabric.cli import tune_options as options
from difffabric.writing import csv_text

VERSION = 1
_FILES = ("sensitivity.csv", "sensitivity.png", "report.html")
_MOST_ROWS = 12


def command(
    source: shared.Input,
    setting: shared.SettingOption = None,
    objective: options.Objective = None,
    confirm: Annotated[
        int, typer.Option(min=0, max=100, metavar="N", help="Rows to check by sampled runs.")
    ] = 5,
    topology: shared.TopologyOption = None,
    traffic: shared.TrafficOption = None,
    out: shared.Out = None,
    force: shared.Force = False,
    ignore: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Rank links, buffers, thresholds and knobs by their effect. --out adds a picture."""
    from difffabric.tuning.sensitivities import sensitivity

    scenario = shared.load_input(source, topology, traffic, setting=setting)
    folder = shared.folder(out, _FILES, force)
    with output.progress("Taking the gradient") as update:
        wanted = options.objective(objective)
        found = sensitivity(scenario, objective=wanted, confirm=confirm, progress=update)
    table, written = found.table, []
    if folder:
        from difffabric.report.canvas import png
        from difffabric.report.page import sensitivity_page

        rows = csv_text(table.assign(format_version=VERSION))
        contents: list[str | bytes] = [rows, png(found.plot()), sensitivity_page(found)]
        written = folder.write(dict(zip(_FILES, contents, strict=True)))
    if json:
        summary = {"format_version": VERSION, "scenario": scenario.name}
        output.emit(summary | {"objective": found.objective, "rows": table, "written": written})
        return
    shown = table[(table.index < _MOST_ROWS) | table["sampled"].notna()].drop(columns="index")
    output.show_table(shown, f"{scenario.name}: % change in {found.objective} for 1% more")
    if out:
        output.show(f"\nWrote {', '.join(_FILES)} in {out}")
