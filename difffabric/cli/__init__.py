"""The `difffabric` command. Commands import the library when they run, so `--help` is quick."""

import sys
import warnings
from collections.abc import Sequence
from inspect import getdoc
from typing import Annotated, Any

import typer

from difffabric.cli import (
    backend,
    calibrate,
    examples,
    export,
    simulate,
    sweep,
    sync,
    tune,
    validate,
    verify,
)
from difffabric.cli.output import note
from difffabric.errors import InputError, InputWarning

app = typer.Typer(
    help="Simulate a RoCE fabric, and tune DCQCN on it by gradient descent.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)
for module in (tune, simulate, sweep, export, verify, calibrate, validate, examples):
    name, summary = (
        module.__name__.rpartition(".")[2],
        (getdoc(module.command) or "").partition("\n")[0],
    )
    app.command(name, short_help=summary)(module.command)  # else Typer cuts it short
app.add_typer(sync.app, name="sync")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"difffabric {version('difffabric')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print it and exit."
        ),
    ] = False,
) -> None:
    backend.prepare()


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0, with 1 for a run that did not finish, or with 2 for a user's mistake."""
    said: set[str] = set()
    show_other = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *rest: Any) -> None:
        if not issubclass(category, InputWarning):
            show_other(message, category, *rest)
        elif str(message) not in said:
            said.add(str(message))
            note(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", InputWarning)
        warnings.showwarning = show_warning  # type: ignore[assignment]
        try:
            app(args=arguments, prog_name="difffabric")
        except InputError as error:
            note(f"error: {error}")
            sys.exit(2)
