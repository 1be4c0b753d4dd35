"""Many runs on cores, devices and machines."""

from difffabric.batch.processes import Place, join
from difffabric.batch.runs import Run, gradients, run_many
from difffabric.batch.sizing import width
from difffabric.batch.spreading import lanes, on_cpu, spread, stack, take

__all__ = [
    "Place",
    "Run",
    "gradients",
    "join",
    "lanes",
    "on_cpu",
    "run_many",
    "spread",
    "stack",
    "take",
    "width",
]
