"""How many runs an accelerator should take at once."""

from collections.abc import Callable
from typing import Any

import jax

from difffabric.batch.processes import first_says
from difffabric.engine.compiling import backend, on_cpu

# Of a device's memory, for the states of one batch. A gradient needs some forty times as much.
_STATE_SHARE = 1 / 128
_USUAL_BYTES = 16 * 2**30  # of a device that does not tell


def width(state: Callable[[], Any], most: int) -> int:
    """A power of two up to `most`; on a CPU, 1. `state` gives one run's arrays, or their shapes.

    An accelerator waits for the host to launch each kernel, so a batch of small runs takes
    hardly longer than one.
    """
    if on_cpu():
        return 1
    state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state()))
    fitting = min(max(int(_STATE_SHARE * device_bytes() / state_bytes), 1), most)
    return first_says(1 << fitting.bit_length() - 1)


def device_bytes() -> int:
    """The memory of the smallest of this process's devices."""
    known = (device.memory_stats() or {} for device in jax.local_devices(backend=backend()))
    return min(each.get("bytes_limit", _USUAL_BYTES) for each in known)
