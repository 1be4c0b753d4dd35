"""Many runs on cores, devices and machines."""

from difffabric.batch.sizing import width
from difffabric.batch.spreading import lanes, on_cpu, spread, stack, take

__all__ = ["lanes", "on_cpu", "spread", "stack", "take", "width"]
