"""`difffabric examples`: the bundled scenarios."""

from pathlib import Path
from typing import Annotated

import typer

from difffabric.cli import output, shared
from difffabric.errors import unknown
from difffabric.files import read_text
from difffabric.writing import write_text


def command(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="The one to copy.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A folder or a .toml file. [default: .]")
    ] = None,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """List the bundled scenarios, or copy one out as a starting point."""
    from difffabric import examples

    catalog = examples.catalog()
    if name is None:
        rows = [{"name": each, "description": text} for each, text in catalog.items()]
        if json:
            output.emit({"examples": rows})
        else:
            output.show_table(rows)
            output.show("\nRun one by its name, or copy it out: difffabric examples NAME")
        return
    if name.lower() not in catalog:
        raise unknown("example", name, catalog)
    source = examples.path(name.lower())
    copy = out if out and out.suffix == ".toml" else (out or Path()) / source.name
    write_text(copy, read_text(source), force)
    if json:
        output.emit({"name": source.stem, "written": [copy]})
    else:
        output.show(f"Wrote {copy}")
