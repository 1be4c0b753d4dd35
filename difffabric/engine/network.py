"""A fabric and its NICs as arrays. NumPy, on the host."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Array

from difffabric.control.nic import Nic
from difffabric.engine import delay_line
from difffabric.engine.compiling import to_device
from difffabric.engine.types import NEVER_US, UNLIMITED, Classes, Lanes, Network, Trunks
from difffabric.errors import InputError
from difffabric.fabric import buffers
from difffabric.fabric.classes import TrafficClass, precedence
from difffabric.fabric.nics import ports_named
from difffabric.fabric.routing import FAR, capacity_schedule, drain_gbps, ecmp_routes, hops_to
from difffabric.fabric.topology import Fabric, Kind
from difffabric.fabric.trunks import NONE

_QUEUED_BUFFERS = 8  # the delay lines hold a wait behind this many full buffers, or more
_OF_THE_NIC = ("efficiency", "cnp_delay_us", "startup_us", "payload_bytes", "header_bytes")


@lru_cache(maxsize=4)  # ECMP draws and a tuning's guards share it
def network_of(fabric: Fabric, nic: Nic, step_us: float) -> Network:
    rated = fabric.port_gbps * buffers.BYTES_PER_US_PER_GBPS
    packet_us, ack_us = nic.packet_bytes / rated, nic.ack_bytes / rated
    if not nic.exact_packet_times:  # ns-3 cuts a packet's time down to whole nanoseconds
        packet_us = np.maximum(np.floor(packet_us * 1e3 + 1e-6), 1) / 1e3
        ack_us = np.floor(ack_us * 1e3 + 1e-6) / 1e3
    switches = np.flatnonzero(fabric.kind != Kind.HOST)
    switch_of = np.full(fabric.nodes, len(switches))
    switch_of[switches] = np.arange(len(switches))
    change_us, shares = capacity_schedule(fabric)
    inflow = np.bincount(fabric.port_peer, rated, fabric.nodes)[fabric.port_peer]
    opposite = np.arange(fabric.ports) ^ 1
    numbers = {name: getattr(nic, name) for name in _OF_THE_NIC} | {
        "resume_bytes": fabric.pfc.resume_bytes,
        "window_bytes": 0 if nic.window_per_pair else _largest_window(fabric, nic),
        "step_us": step_us,
    }

    def ports(values: np.ndarray, padding: float) -> Any:
        pad = np.full((*values.shape[:-1], 1), padding, values.dtype)
        return np.concatenate([values, pad], axis=-1)

    arrays: dict[str, Any] = dict(
        rated=ports(rated, UNLIMITED),
        speed=ports(nic.packet_bytes / packet_us, UNLIMITED),
        capacity_share=ports(np.repeat(shares, 2, axis=1), 1),
        change_us=change_us,
        delay_us=ports(fabric.port_delay_us.astype(float), 0),
        ack_cost=ports(ack_us / packet_us, 0),
        is_nic=ports(fabric.is_nic, False),
        marks=ports(fabric.marks, False),
        threshold_scale=ports(fabric.port_gbps / fabric.host_gbps, 1),
        peer_switch=ports(switch_of[fabric.port_peer], len(switches)),
        pause_share=ports(buffers.pause_share(fabric), 1),
        pause_bytes=ports(buffers.pause_bytes(fabric).clip(max=1e30), 1e30),
        headroom_bytes=ports(buffers.headroom_bytes(fabric)[opposite].astype(float), 0),
        inflow_share=ports(rated / inflow, 1),
        buffer_bytes=np.append(fabric.node_buffer_bytes[switches], float(fabric.buffer_bytes)),
        set_aside_bytes=np.append(buffers.set_aside_bytes(fabric)[switches], -1e30),
        **{name: np.asarray(value, float) for name, value in numbers.items()},
        window_scales=np.asarray(nic.window_scales),
        acks_pass_pause=np.asarray(nic.acks_pass_pause),
        cnp_gap_per_port=np.ones(()) if nic.cnp_gap == "port" else None,
    )
    if np.isfinite(watchdog_us := buffers.watchdog_us(fabric)).any():
        arrays["watchdog_us"] = ports(watchdog_us.clip(max=NEVER_US), NEVER_US)
    if fabric.slow_receivers:
        drain = drain_gbps(fabric) * buffers.BYTES_PER_US_PER_GBPS
        arrays["drain"] = ports(drain.clip(max=UNLIMITED), UNLIMITED)
    if fabric.is_lossy or len(fabric.classes) > 1:
        arrays["classes"] = _classes(fabric.classes)
    if fabric.is_lossy:
        arrays |= {"switch": ports(switch_of[fabric.port_node], len(switches)), "drops": True}
    if fabric.may_drop:
        arrays["timeout_us"] = np.asarray(nic.retransmit_timeout_us, float)
        arrays["selective"] = nic.recovery == "selective"
    if any(off := (nic.ignore_cnps, nic.send_no_cnps)):
        arrays["cnps"] = ports(1.0 - np.array([ports_named(fabric, each) for each in off]), 1)
    levels = _delay_levels(fabric, nic, step_us)
    return Network(**arrays, behaviours=nic.behaviours, delay_levels=levels)


def _classes(classes: Sequence[TrafficClass]) -> Classes:
    arrays: dict[str, Any] = {
        "weight": np.array([each.weight for each in classes], float),
        "precedence": precedence(classes),
        "drop_share": np.array(
            [0 if each.lossless else each.drop_share for each in classes], float
        ),
        "pause_share": np.array([each.pause_share or 0 for each in classes], float),
    }
    return Classes(**arrays, names=tuple(each.name for each in classes))


def with_trunks(network: Network, lanes: pd.DataFrame, hops: int, adaptive: bool) -> Network:
    no_outlet = int(lanes["outlet"].max()) + 1
    lanes = lanes.assign(
        inlet=lanes["inlet"].replace(NONE, no_outlet),
        even=1 / (lanes.groupby(["hop", "group"])["place"].transform("max") + 1),
        sole_outlet=lanes["outlet"].where(lanes["converges"], no_outlet),
    )

    def choices(hop: int) -> Array:
        place, group, port = lanes[lanes["hop"] == hop][["place", "group", "port"]].to_numpy().T
        table = np.full((place.max(initial=0) + 1, group.max(initial=0) + 1), NONE)
        table[place, group] = port
        return to_device(table)

    trunks = Trunks(
        lanes=Lanes(*(to_device(lanes[name]) for name in Lanes._fields)),
        sole_outlet=to_device(lanes.groupby("trunk")["sole_outlet"].first()),
        choices=tuple(map(choices, range(hops))),
        first_lane=tuple(np.searchsorted(lanes["hop"], np.arange(hops + 1)).tolist()),
        outlets=no_outlet + 1,
        adaptive=to_device(adaptive),
    )
    return network.replace(trunks=trunks)


def _delay_levels(fabric: Fabric, nic: Nic, step_us: float) -> int:
    """Enough for the wires, the CNP's delay and a long wait in queues."""
    wires_us = 16 * fabric.delay_us.max() + nic.cnp_delay_us
    slowest = fabric.port_gbps.min() * buffers.BYTES_PER_US_PER_GBPS
    waits_us = _QUEUED_BUFFERS * fabric.buffer_bytes / slowest
    levels = delay_line.levels_for((wires_us + waits_us) / step_us)
    if wires_us > delay_line.longest_lag(levels) * step_us:
        raise InputError(
            f"feedback may take {wires_us:,.0f} us, which is too long for steps of {step_us:g} us: "
            "shorten the links' or the CNPs' delay, or lengthen the step"
        )
    return levels


def _largest_window(fabric: Fabric, nic: Nic) -> float:
    """The largest bandwidth-delay product among up to 96 hosts, spread over the fabric."""
    hosts = np.unique(np.quantile(fabric.hosts, np.linspace(0, 1, 96), method="nearest"))
    to, start = np.nonzero(hops_to(fabric, hosts)[:, hosts] < FAR)
    route = ecmp_routes(fabric, hosts[start], hosts[to], np.zeros_like(to)).data
    rated = fabric.port_gbps * buffers.BYTES_PER_US_PER_GBPS
    rtt_us = np.append(2 * fabric.port_delay_us + nic.payload_bytes / rated, 0)[route].sum(axis=1)
    return float((rtt_us * np.append(rated, UNLIMITED)[route].min(axis=1)).max())
