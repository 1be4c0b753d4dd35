"""`--join`: one command, run by several processes that share its work."""

import os
import re
import sys
from typing import Annotated

import typer

from difffabric.errors import InputError

Join = Annotated[
    str | None,
    typer.Option(
        "--join",
        metavar="RANK/COUNT@HOST:PORT",
        help="Share the work with other processes, whose rank 0 listens at HOST:PORT. "
        "`auto` asks Slurm, Open MPI or the TPU runtime.",
    ),
]


def join(text: str | None) -> bool:
    """Call this before JAX computes. True for the one process that is to print and write."""
    if text is None:
        return True
    import jax

    from difffabric.batch import processes

    match = re.fullmatch(r"(\d+)/(\d+)@(\S+:(\d+))", text)
    if match and int(match[1]) < int(match[2]) and 0 < int(match[4]) < 2**16:
        place = processes.Place(match[3], int(match[2]), int(match[1]))
    elif text == "auto":
        place = processes.Place.from_launcher()
    else:
        raise InputError(
            f"--join {text!r}: write `auto`, or RANK/COUNT@HOST:PORT with ranks from 0, "
            "as in 0/2@node1:7700"
        )
    # The CPU's transport greets on descriptor 1, so the command's answer takes a copy of it.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(2, 1)
    processes.join(place)
    return jax.process_index() == 0
