"""The options that commands share, and the input that they name."""

from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from difffabric import files, writing
from difffabric.cli import output
from difffabric.cli.output import emit as emit
from difffabric.cli.output import fail_unless_finished as fail_unless_finished
from difffabric.cli.output import json_text as json_text
from difffabric.cli.output import note as note
from difffabric.cli.output import progress as progress
from difffabric.cli.output import show as show
from difffabric.cli.output import show_table as show_table
from difffabric.unmodelled import ignoring

if TYPE_CHECKING:
    from difffabric.formats.settings import Sources
    from difffabric.scenario import Scenario

_INPUT = "A scenario file, an ns-3 config, or a bundled example's name."
_SETTINGS = (
    "A preset, a setting.toml, `mlxconfig -e q` output, a sysfs dump, a switch's configuration "
    "or an ns-3 config. Repeat it to combine NIC and switch files."
)


def _file(name: str, text: str) -> Any:
    return typer.Option(name, metavar="FILE", help=text)


Input = Annotated[str, typer.Argument(metavar="INPUT", help=_INPUT, show_default=False)]
Inputs = Annotated[list[str], typer.Argument(metavar="INPUT...", help=_INPUT, show_default=False)]
SettingOption = Annotated[
    list[str] | None, typer.Option("--setting", metavar="PRESET_OR_FILE", help=_SETTINGS)
]
CurrentOption = Annotated[
    list[str] | None,
    typer.Option("--current", metavar="PRESET_OR_FILE", help=f"What runs today. {_SETTINGS}"),
]
TopologyOption = Annotated[Path | None, _file("--topology", "An ns-3 topology or a cabling CSV.")]
TrafficOption = Annotated[
    Path | None,
    _file("--traffic", "Flows, messages, AICB, Chakra or nccl-tests output to use instead."),
]
Evidence = Annotated[
    list[Path] | None,
    _file("--evidence", "nccl-tests output from this cluster, to fit the model to. Repeatable."),
]
AsDcqcn = Annotated[
    bool, typer.Option("--as-dcqcn", help="Read a config with another CC_MODE as DCQCN.")
]
Mode = Annotated[
    str, typer.Option("--mode", metavar="MODE", help="sampled, smooth or, for DCQCN, classic.")
]
Seed = Annotated[int, typer.Option("--seed", min=0, max=2**31 - 1, metavar="N", help="The seed.")]
Out = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="The folder to write to.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an earlier result.")]
Details = Annotated[bool, typer.Option("--details", help="Print every note and table.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


held = ExitStack()  # until the command ends


def _ignore(names: list[str] | None) -> None:
    output.ignoring.names = names or []
    output.ignoring.left_out = held.enter_context(ignoring(*names or ()))
    held.callback(output.ignoring.left_out.clear)


Ignore = Annotated[
    list[str] | None,
    typer.Option(
        "--ignore",
        metavar="NAME",
        callback=_ignore,
        expose_value=False,
        help="Go on without something that a file says and the model lacks. Its refusal names it.",
    ),
]


def folder(
    out: Path | None, names: Collection[str], force: bool, kin: Collection[str] = ()
) -> writing.Folder | None:
    """`--out`, held until the command ends. Call it once the input is read, and before any work.

    `kin` are patterns for the files that the command writes under other options.
    """
    from difffabric.batch.processes import by_first

    if out is None:
        return None
    claimed = writing.Folder(out, force, kin, files.read_so_far)

    def hold() -> None:
        writing.claim([out / writing.RECORD], force=True)
        held.enter_context(writing.locked(out))
        claimed.claim(names)

    by_first(hold)
    return claimed


def load_input(
    source: str,
    topology: Path | None = None,
    traffic: Path | None = None,
    as_dcqcn: bool = False,
    setting: "Sources | None" = None,
    **more: Any,
) -> "Scenario":
    from difffabric.formats.loading import load

    return load(
        source, topology=topology, traffic=traffic, as_dcqcn=as_dcqcn, setting=setting, **more
    )
