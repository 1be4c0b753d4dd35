"""`difffabric export`: a setting as commands for devices, or as ns-3's files."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from difffabric.cli import output, shared
from difffabric.errors import warn
from difffabric.files import claim, write_text

if TYPE_CHECKING:
    from difffabric.formats.exports import Export


def command(
    source: shared.Input,
    to: Annotated[
        str, typer.Option(metavar="FORMAT", help="mlxconfig, sysfs, sonic, cumulus or ns3.")
    ],
    setting: shared.SettingOption = None,
    current: shared.CurrentOption = None,
    way_back: Annotated[
        bool, typer.Option("--way-back", help="Print what restores the current setting instead.")
    ] = False,
    device: Annotated[str, typer.Option(metavar="NAME", help="The NIC, for mlxconfig.")] = "mlx5_0",
    port: Annotated[
        int, typer.Option(min=1, max=8, metavar="N", help="Its port, for mlxconfig.")
    ] = 1,
    interface: Annotated[
        str, typer.Option(metavar="NAME", help="The interface, for sysfs.")
    ] = "eth0",
    traffic_class: Annotated[
        int, typer.Option(min=0, max=7, metavar="N", help="RoCE's, for cumulus.")
    ] = 3,
    topology: shared.TopologyOption = None,
    traffic: shared.TrafficOption = None,
    as_dcqcn: shared.AsDcqcn = False,
    out: shared.Out = None,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Print a setting as commands to review and apply. No device is touched."""
    from difffabric.formats import exports, settings

    scenario = shared.load_input(source, topology, traffic, as_dcqcn)
    given: set[str] = set()
    config_db = None
    for each in current or ():
        reading = settings.read_source(each, scenario)
        scenario = settings.overlaid(scenario, each, reading)
        given, config_db = given | set(reading.values), reading.config_db or config_db
    chosen = settings.adopt(scenario, setting)
    target = exports.Target(device, port, interface, traffic_class, config_db)
    export = exports.export(scenario.replace(cautions=chosen.cautions), chosen.setting, to, target)
    if current and (assumed := [knob for knob in export.knobs if knob not in given]):
        warn(f"--current gives no {', '.join(assumed)}: the way back has the scenario's values")
    written = _write(export, out, force) if out else []
    if "sonic.json" in export.files and not config_db:
        output.note(
            "Bind each profile in QUEUE to the lossless queues of its ports; "
            "--current config_db.json does that for profiles by speed."
        )
    if json:
        texts = {"text": export.text, "way_back": export.way_back_text, "files": export.files}
        output.emit({"format": to, "setting": chosen.setting, **texts, "written": written})
    elif way_back:
        typer.echo(export.way_back_text, nl=False)
    else:
        _print(export, "the current setting" if current else "the scenario's own setting", written)


def _write(export: "Export", out: Path, force: bool) -> list[Path]:
    files = {out / name: text for name, text in (export.files | export.way_back).items()}
    claim(files, force)
    for path, text in files.items():
        write_text(path, text, force)
    return list(files)


def _print(export: "Export", origin: str, written: list[Path]) -> None:
    typer.echo(export.text, nl=False)
    name = next(iter(export.files))
    if name.endswith(".sh") and export.text != export.way_back_text:
        commands = [line for line in export.way_back_text.splitlines() if line[0] != "#"]
        typer.echo("\n# ".join([f"\n# The way back, to {origin}:", *commands]))
    elif not (written or name.endswith(".sh")):
        output.note(f"--way-back prints the way back, to {origin}; --out DIR writes every file.")
    if written:
        output.note(f"Wrote {', '.join(map(str, written))}")
