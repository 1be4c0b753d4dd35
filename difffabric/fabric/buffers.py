"""How a switch divides its buffer among the ports that send to it."""

import numpy as np
from jaxtyping import Float

from difffabric.errors import InputError
from difffabric.fabric.topology import Fabric, Kind

RESERVE_BYTES = 4096  # each port's own, outside the shared pool
RESUME_BYTES = 3072  # a pause ends this far below the threshold
HEADROOM_DELAYS = 3  # kept for what arrives after a pause is sent, in link delays at line rate
BYTES_PER_US_PER_GBPS = 125.0


def set_aside_bytes(fabric: Fabric) -> Float[np.ndarray, " node"]:
    """The part of each switch's buffer that is not shared: reserves and headroom."""
    headroom = HEADROOM_DELAYS * fabric.port_gbps * BYTES_PER_US_PER_GBPS * fabric.port_delay_us
    aside = np.bincount(fabric.port_node, headroom + RESERVE_BYTES, fabric.nodes)
    aside[fabric.kind == Kind.HOST] = 0
    if aside.max() >= fabric.buffer_bytes:
        raise InputError(
            f"switch {aside.argmax()} needs {aside.max() / 2**20:.2f} MiB of PFC headroom for its "
            f"links, but has a buffer of {fabric.buffer_bytes / 2**20:g} MiB: raise the buffer"
        )
    return aside


def pause_share(fabric: Fabric) -> Float[np.ndarray, " port"]:
    """The share of its peer's free buffer that a port may fill before it is paused.

    An eighth at host speed, doubled for each doubling of speed, up to all of it.
    """
    doublings = np.ceil(np.log2(fabric.port_gbps / fabric.host_gbps) - 1e-9)
    return 2.0 ** (doublings.clip(0, 3) - 3)
