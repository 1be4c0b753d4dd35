"""What commands print: text, tables and JSON on stdout; notes and progress on stderr."""

import json
import math
import re
import sys
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

import typer
from rich.console import Console

if TYPE_CHECKING:
    import pandas as pd

INTERRUPTED = 130
LINES, COLUMNS = 30, 100  # of a screen
LOG_EVERY_S = 10.0  # progress, where stderr is no terminal

# What `--ignore` named in the command that is running, and what that or its files left out.
ignoring = SimpleNamespace(names=[], left_out=[])


class Update(Protocol):
    def __call__(self, done: float, description: str | None = None, detail: str = "") -> None: ...


def _console(stderr: bool = False) -> Console:
    """Users' text stays text; a pipe gets whole lines, whatever the terminal's width."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000
    return console


def _printable(text: Any) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", str(text))


def show(text: str = "") -> None:
    _console().print(_printable(text), soft_wrap=True)


def note(text: str) -> None:
    print(_printable(text), file=sys.stderr)


def wrapped(*paragraphs: str, bullet: str = "") -> list[str]:
    indents = {"initial_indent": bullet, "subsequent_indent": "  "}
    wrapper = textwrap.TextWrapper(COLUMNS, break_on_hyphens=False, **indents)  # type: ignore[arg-type]
    return [line for each in paragraphs for line in wrapper.wrap(each)]


def show_screen(answer: Sequence[str], notes: Sequence[str], last: str, details: bool) -> None:
    """The answer's lines, and as many of the notes as a screen then holds; with `details`, all."""
    more = "--details has every note and table."
    lines, closing = [*answer, ""], wrapped(last if details else f"{last} {more}")
    for each in (wrapped(text, bullet="- ") for text in notes):
        if not details and len(lines) + len(each) + len(closing) >= LINES:
            break
        lines += each
    show("\n".join([*lines, *[""] * bool(lines[-1]), *closing]))


def show_table(
    rows: "pd.DataFrame | Sequence[Mapping[str, Any]]", title: str | None = None
) -> None:
    show(f"\n{title}" if title else "")
    print(table_text(rows), end="")


def table_text(rows: "pd.DataFrame | Sequence[Mapping[str, Any]]") -> str:
    from rich import box
    from rich.table import Table

    from difffabric.report.text import cell, columns_of, records_of

    records = records_of(rows)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    columns = columns_of(records)
    for column, side in columns.items():
        table.add_column(_printable(column), justify=side, overflow="fold")
    for record in records:
        table.add_row(*(_printable(cell(record.get(column))) for column in columns))
    with (console := _console()).capture() as captured:
        console.print(table)
    return re.sub(r"(?m) +$", "", captured.get())


def emit(document: Mapping[str, Any]) -> None:
    print(json_text(document), end="")


def json_text(document: Mapping[str, Any]) -> str:
    """Strict JSON: a number that is not finite becomes null. It names what was `ignored`."""
    if ignored := [*dict.fromkeys(ignoring.left_out)]:
        cautions = [*dict.fromkeys([*document.get("cautions", ()), *ignored])]
        document = {**document, "cautions": cautions, "ignored": ignored}
    return json.dumps(_plain(document), indent=2, allow_nan=False) + "\n"


def _plain(value: Any) -> Any:
    if hasattr(value, "columns"):
        return _plain(value.to_dict("records"))
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if hasattr(value, "to_dict"):
        return _plain(value.to_dict())
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


@contextmanager
def progress(title: str = "") -> Iterator[Update]:
    """A bar with the time left on stderr; in a log, a line for each stage, and now and then."""
    from rich import progress as bars

    console = _console(stderr=True)
    if not console.is_interactive:
        yield _logger(title)
        return
    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.TextColumn("{task.fields[detail]}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        "left:",
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, speed_estimate_period=120
    ) as bar:
        task = bar.add_task(title, total=1, detail="")

        def update(done: float, description: str | None = None, detail: str = "") -> None:
            bar.update(task, completed=float(done), description=description, detail=detail)

        yield update


def _logger(title: str) -> Update:
    logged = time.monotonic()
    first: tuple[float, float] | None = None  # the pace counts from here, past the compilation
    if title:
        note(title)

    def update(done: float, description: str | None = None, detail: str = "") -> None:
        nonlocal first, logged, title
        now = time.monotonic()
        if description and description != title:
            note(title := description)
            logged = now
        first = first or ((now, done) if done else None)
        began, done_then = first or (now, done)
        if now - max(logged, began) >= LOG_EVERY_S and done_then < done < 1:
            logged, left_s = now, (now - began) * (1 - done) / (done - done_then)
            left = timedelta(seconds=round(min(left_s, 1e9)))
            note(f"{title}: {done:.0%}, about {left} left")

    return update


def fail_unless_finished(result: Any) -> None:
    if not result.finished:
        note(f"The run did not finish: {result.status}")
        raise typer.Exit(1)
