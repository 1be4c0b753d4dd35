"""How a switch divides its buffer among the ports that send to it."""

import numpy as np
from jaxtyping import Float

from difffabric.errors import InputError
from difffabric.fabric.topology import Fabric, Kind

RESERVE_BYTES = 4096  # each port's own, outside the shared pool
HEADROOM_DELAYS = 3  # kept for what arrives after a pause is sent, in link delays at line rate
BYTES_PER_US_PER_GBPS = 125.0


def _configured(fabric: Fabric, name: str) -> Float[np.ndarray, " port"]:
    """One of PFC's numbers at each port, for what that port receives; 0 where none is given."""
    values = [getattr(each, name) or 0.0 for each in fabric.pfc.by_port or (fabric.pfc,)]
    return np.array(values) * np.ones(fabric.ports)


def _at_peer(values: Float[np.ndarray, " port"]) -> Float[np.ndarray, " port"]:
    return values[np.arange(len(values)) ^ 1]


def headroom_bytes(fabric: Fabric) -> Float[np.ndarray, " port"]:
    """What each switch port keeps for the bytes that arrive after it has sent a pause."""
    on_wire = fabric.port_gbps * BYTES_PER_US_PER_GBPS * fabric.port_delay_us * ~fabric.is_nic
    given = _configured(fabric, "headroom_bytes") * ~fabric.is_nic
    headroom = np.where(given > 0, given, HEADROOM_DELAYS * on_wire)
    if headroom[port := (2 * on_wire - headroom).argmax()] < 2 * on_wire[port]:
        raise InputError(
            f"port {fabric.port_labels[port]} receives {2 * on_wire[port]:,.0f} B after it sends "
            f"a pause, but has {given[port]:,.0f} B of headroom. It would drop packets, "
            "which a lossless class may not: raise the headroom"
        )
    return headroom


def reserved_bytes(fabric: Fabric) -> Float[np.ndarray, " node"]:
    """What each switch's ports need for themselves: each lossless class's reserve and headroom."""
    needed = np.bincount(fabric.port_node, headroom_bytes(fabric) + RESERVE_BYTES, fabric.nodes)
    return needed * (fabric.kind != Kind.HOST) * sum(each.lossless for each in fabric.classes)


def set_aside_bytes(fabric: Fabric) -> Float[np.ndarray, " node"]:
    """The part of each switch's buffer that is not shared. It must leave some that is."""
    aside, buffer = reserved_bytes(fabric), fabric.node_buffer_bytes
    if aside[node := (aside - buffer).argmax()] >= buffer[node]:
        raise InputError(
            f"{fabric.node_names[node]} needs {aside[node] / 2**20:.2f} MiB of PFC "
            f"headroom for its links, but has a buffer of {buffer[node] / 2**20:g} MiB: "
            "raise the buffer"
        )
    return aside


def longest_step_us(fabric: Fabric) -> float:
    """In a longer step, all of a switch's ports could fill most of its buffer, or one of them pass
    a static threshold, before a pause could act.
    """
    speed, switch = fabric.port_gbps * BYTES_PER_US_PER_GBPS, fabric.kind != Kind.HOST
    inflow = np.bincount(fabric.port_node, speed, fabric.nodes)[switch]
    space_bytes = (fabric.node_buffer_bytes - set_aside_bytes(fabric) / 2)[switch]
    filled_us = (0.75 * space_bytes / inflow.clip(min=1)).min(initial=1e9)
    return float(min(filled_us, pause_bytes(fabric).min() / speed.max()))


def pause_bytes(fabric: Fabric) -> Float[np.ndarray, " port"]:
    """The static threshold at which its peer pauses a port; infinite where there is none."""
    given = _at_peer(_configured(fabric, "threshold_bytes") * ~fabric.is_nic)
    return np.where(given > 0, given, np.inf)


def pause_share(fabric: Fabric) -> Float[np.ndarray, " port"]:
    """The share of its peer's free buffer that a port may fill before it is paused."""
    share, static = (_at_peer(_configured(fabric, name)) for name in ("share", "threshold_bytes"))
    doublings = np.ceil(np.log2(fabric.port_gbps / fabric.host_gbps) - 1e-9)
    # A static threshold may take all of it.
    return np.select([share > 0, static > 0], [share, 1.0], 2.0 ** (doublings.clip(0, 3) - 3))


def watchdog_us(fabric: Fabric) -> Float[np.ndarray, " port"]:
    """After how long a pause a switch discards what waits at each port; infinite for never."""
    given = _configured(fabric, "watchdog_us") * ~fabric.is_nic
    return np.where(given > 0, given, np.inf)
