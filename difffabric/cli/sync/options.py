"""The arguments that the `sync` commands share."""

from typing import Annotated

import typer

Input = Annotated[
    str,
    typer.Argument(
        metavar="INPUT", help="A job's file, or an example such as rlp-paper.", show_default=False
    ),
]
Workers = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="This many workers, for INPUT's own.")
]
