"""`difffabric export`: a setting as a plan for devices, or as ns-3's files."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from difffabric.cli import output, shared
from difffabric.unmodelled import ignoring

if TYPE_CHECKING:
    from difffabric.formats.exports import Export

_FORMATS = "mlxconfig, sysfs, sonic, cumulus, eos, nxos, junos or ns3."


def _each(text: str, **limits: Any) -> Any:
    metavar = "N" if limits else "NAME"
    return typer.Option(metavar=metavar, help=f"{text} Repeat it for more.", **limits)


def command(
    source: shared.Input,
    to: Annotated[str, typer.Option(metavar="FORMAT", help=_FORMATS)],
    setting: shared.SettingOption = None,
    current: shared.CurrentOption = None,
    way_back: Annotated[
        bool, typer.Option("--way-back", help="Print what restores --current instead.")
    ] = False,
    device: Annotated[list[str] | None, _each("A NIC, for mlxconfig; by default all.")] = None,
    port: Annotated[list[int] | None, _each("Its port, for mlxconfig.", min=1, max=8)] = None,
    interface: Annotated[list[str] | None, _each("An interface, for sysfs.")] = None,
    traffic_class: Annotated[
        int | None,
        typer.Option(min=0, max=7, metavar="N", help="RoCE's queue: the lossless ones, or else 3."),
    ] = None,
    forecast: Annotated[
        bool, typer.Option("--forecast", help="Simulate, and add how the counters should move.")
    ] = False,
    topology: shared.TopologyOption = None,
    traffic: shared.TrafficOption = None,
    as_dcqcn: shared.AsDcqcn = False,
    out: shared.Out = None,
    force: shared.Force = False,
    ignore: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Print a setting as a plan to review and apply. No device is touched."""
    from difffabric.formats import exports, settings
    from difffabric.formats.devices.connectx.reading import PLACES

    settled = [f"queue-{n}" for n in range(8) if traffic_class not in (None, n)]
    settled += [PLACES] * (to.lower() != "ns3" and not forecast)
    with ignoring(*settled):
        scenario = shared.load_input(source, topology, traffic, as_dcqcn, current)
    chosen = settings.adopt(scenario, setting)
    knobs = settings.stated_knobs(setting or (), scenario)
    target = exports.Target(device or (), port or (), interface or (), traffic_class, knobs)
    export = exports.export(scenario.replace(cautions=chosen.cautions), chosen.setting, to, target)
    steps = export.steps
    if forecast:
        from difffabric.report.tables import counters_text
        from difffabric.simulation import simulate

        steps += counters_text(simulate(scenario), simulate(scenario, chosen.setting))
    files = export.files | export.way_back | ({"plan.txt": steps} if steps else {})
    kin = [
        "way-back-*",
        *(f"{to}*.{end}" for to in exports.FORMATS for end in ("sh", "cfg", "set")),
    ]
    folder = shared.folder(out, files, force, kin=kin)
    written = folder.write(files) if folder else []
    if json:
        texts = {"text": export.text, "way_back": export.way_back_text, "files": export.files}
        texts |= {"way_back_files": export.way_back, "plan": steps}
        output.emit({"format": to, "setting": chosen.setting, **texts, "written": written})
    elif way_back:
        _print_way_back(export)
    else:
        _print(export, steps, written)


def _print_way_back(export: "Export") -> None:
    typer.echo(export.way_back_text, nl=False)
    if len(export.way_back) > 1:
        output.note(f"--out DIR writes all of {', '.join(export.way_back)}, which go together.")


def _print(export: "Export", steps: str, written: list[Path]) -> None:
    """Only the first file is live on stdout, so that it can be piped or pasted."""
    typer.echo(export.text, nl=False)
    name = next(iter(export.files))
    if name.endswith((".sh", ".cfg", ".set")):
        mark = export.text[0]
        commands = [line for line in export.way_back_text.splitlines() if line[0] != mark]
        if commands:
            typer.echo(f"\n{mark} ".join([f"\n{mark} The way back, to --current:", *commands]))
    output.note(f"\n{steps}{export.how_to_save}".rstrip())
    if written:
        output.note(f"Wrote {', '.join(map(str, written))}")
    elif len(export.files) > 1:
        output.note(f"Only {name} is printed; --out DIR writes every file.")
