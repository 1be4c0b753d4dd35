"""The `difffabric` command. Commands import the library when they run, so `--help` is quick."""

import atexit
import errno
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from difffabric import backend, files
from difffabric.cli import (
    calibrate,
    compare,
    counters,
    examples,
    export,
    sensitivity,
    shared,
    simulate,
    sweep,
    sync,
    tune,
    validate,
    verify,
)
from difffabric.cli.output import INTERRUPTED, note
from difffabric.errors import InputError, InputWarning

_NOTICE_S = 2.0  # for the main thread to take up a Ctrl-C, so that `tune` can keep its best
_PURPOSES = {
    "See what delays your jobs": ("examples", "simulate", "sensitivity"),
    "Find a better setting, and apply it": ("tune", "export", "counters"),
    "Try other designs": ("compare", "sweep"),
    "Check the model": ("calibrate", "verify", "validate"),
    "Synchronize a parameter server's workers": ("sync",),
}
_CACHE_FAULTS = {
    "reading": "a program in the compilation cache was damaged, so it is compiled again",
    "writing": "the compilation cache cannot be written (is its disk full?); going on without it",
}


class _Command(TyperCommand):
    """Refuses two values for an option that takes one: the parser would drop the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            repeatable = option.multiple or getattr(option, "is_flag", False)
            if given.count(option) > 1 and not repeatable:
                raise InputError(f"{option.opts[0]} is given more than once, but takes one value")
        return super().parse_args(ctx, args)


class _ByPurpose(TyperGroup):
    """Lists the commands by what a user came to do."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        summaries = {
            name: (command.help or "").partition("\n")[0] for name, command in self.commands.items()
        }
        for purpose, names in _PURPOSES.items():
            with formatter.section(purpose):
                formatter.write_dl([(f"{name:<11}", summaries[name]) for name in names])


app = typer.Typer(
    cls=_ByPurpose,
    help="Simulate a GPU cluster's RoCE network, and tune its congestion control.",
    epilog="To begin: difffabric tune incast --out tuned",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)
for module in (
    tune,
    simulate,
    sensitivity,
    sweep,
    compare,
    export,
    counters,
    verify,
    calibrate,
    validate,
    examples,
):
    app.command(module.__name__.rpartition(".")[2])(module.command)
app.add_typer(sync.app, name="sync")
for registered in (*app.registered_commands, *sync.app.registered_commands):
    registered.cls = _Command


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


@contextmanager
def _ending_at_ctrl_c() -> Iterator[None]:
    """Python would wait for every thread that is compiling, and for the main one even to notice."""
    noticed, (signals, wake_up) = threading.Event(), socket.socketpair()

    def interrupt(*_: Any) -> None:
        noticed.set()
        raise KeyboardInterrupt

    def watch() -> None:
        while number := signals.recv(1):
            if number[0] == signal.SIGINT and not noticed.wait(_NOTICE_S):
                try:
                    shared.held.close()  # its lock, and a folder that it left empty
                finally:
                    _end_at_once()
            noticed.clear()

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job has none
        signal.signal(signal.SIGINT, interrupt)
        wake_up.setblocking(False)
        signal.set_wakeup_fd(wake_up.detach())
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except SystemExit as stop:
        if stop.code == INTERRUPTED:
            _end_at_once()
        raise


def _end_at_once() -> None:
    note("Interrupted.")
    atexit._run_exitfuncs()
    os._exit(INTERRUPTED)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 1 for a run that did not finish, 2 for a user's mistake, and 130 after Ctrl-C."""
    files.read_so_far.clear()
    said: set[str] = set()
    show_other = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *rest: Any) -> None:
        if fault := backend.CACHE_FAULT.match(str(message)):
            if fault[1] == "reading":
                backend.drop_program(fault[2])
            message = _CACHE_FAULTS[fault[1]]
        elif not issubclass(category, InputWarning):
            show_other(message, category, *rest)
            return
        if str(message) not in said:
            said.add(str(message))
            note(f"warning: {message}")

    is_whole_process = arguments is None
    with (
        _ending_at_ctrl_c() if is_whole_process else nullcontext(),
        shared.held,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("always", InputWarning)
        warnings.filterwarnings("always", backend.CACHE_FAULT.pattern)
        warnings.showwarning = show_warning  # type: ignore[assignment]
        try:
            try:
                app(args=arguments, prog_name="difffabric")
            finally:
                sys.stdout.flush()
        except InputError as error:
            note(f"error: {error}")
            sys.exit(2)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            note(f"error: {error.filename or 'the output'} cannot be written: {error.strerror}")
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # else Python tries again as it exits
            sys.exit(2)
