"""`--join`: one command, run by several processes that share its work."""

import os
import re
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
    from jax.experimental.multihost_utils import sync_global_devices

    match = re.fullmatch(r"(\d+)/(\d+)@(\S+:(\d+))", text)
    if match and int(match[1]) < int(match[2]) and 0 < int(match[4]) < 2**16:
        jax.distributed.initialize(
            match[3],
            num_processes=int(match[2]),
            process_id=int(match[1]),
            cluster_detection_method="deactivate",
            # JAX's own default is to listen on every interface.
            coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", match[3]),
        )
    elif text == "auto":
        try:
            jax.distributed.initialize()
        except ValueError:
            raise InputError(
                "--join auto found no Slurm, Open MPI or TPU job; start the command with srun or "
                "mpirun, or give RANK/COUNT@HOST:PORT"
            ) from None
    else:
        raise InputError(
            f"--join {text!r}: write `auto`, or RANK/COUNT@HOST:PORT with ranks from 0, "
            "as in 0/2@node1:7700"
        )
    # Connect now: later, a process that has waited half a minute for a slower one gives up.
    # The CPU's transport greets on stdout, which belongs to the command's answer.
    stdout = os.dup(1)
    try:
        os.dup2(2, 1)
        sync_global_devices("difffabric")
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
    return jax.process_index() == 0
