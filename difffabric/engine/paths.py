"""From routes to paths: each one's round trip, speeds and window, from the network's numbers."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from difffabric.engine.clock import Time
from difffabric.engine.indexing import take
from difffabric.engine.types import MBPS_PER_BYTE_PER_US, ByHop, Forwarding, Network, Paths, PerPort
from difffabric.fabric.routing import NO_PORT, Routes
from difffabric.fabric.trunks import NONE


def paths_of(network: Network, routes: Routes, forwarding: Forwarding | None = None) -> Paths:
    """`forwarding` takes the place of `routes`, if there is any."""
    if forwarding is None:
        return _along(network, *routes, None)
    by_state = jax.vmap(partial(_along, network))(*forwarding)
    most = jnp.broadcast_to(by_state.bottleneck.max(axis=0), by_state.bottleneck.shape)
    by_state = by_state._replace(bottleneck=most)
    first = jax.tree.map(lambda each: each[0], by_state)
    return first._replace(by_state=by_state if len(forwarding.data) > 1 else None)


def paths_at(network: Network, paths: Paths, now: Time) -> Paths:
    """Over the links that are up at this time."""
    if paths.by_state is None or network.link_state is None:
        return paths
    state = network.link_state[network.changes_by(now)]
    return jax.tree.map(lambda each: each[state], paths.by_state)._replace(by_state=paths.by_state)


def _along(network: Network, data: Any, ack: Any, trunk: Array | None) -> Paths:
    data, ack = (jnp.where(each == NO_PORT, network.ports - 1, each).T for each in (data, ack))
    hops = data if trunk is None else jnp.where(trunk.T == NONE, data, network.ports + trunk.T)
    packet_us = network.packet_bytes / network.speed
    by_hop = [
        *(_with_trunks(network, "max", each) for each in (packet_us, network.delay_us)),
        *(_with_trunks(network, "sum", each) for each in (network.rated, network.speed)),
        _with_trunks(network, "sum", network.speed * network.capacity_share.max(0, initial=1)),
    ]
    forward_us, delay_us, rated, speed, fastest = take(jnp.stack(by_hop), hops)
    ack_us = take(network.delay_us + packet_us * network.ack_cost, ack).sum(axis=0)
    window_us = take(2 * network.delay_us + network.payload_bytes / network.rated, data).sum(axis=0)
    window = jnp.where(network.window_bytes > 0, network.window_bytes, window_us * rated.min(0))
    return Paths(
        data=data,
        ack=ack,
        rtt_us=delay_us.sum(axis=0) + forward_us[1:].sum(axis=0) + ack_us,
        line_mbps=rated[0] * MBPS_PER_BYTE_PER_US,
        speedup=speed[0] / rated[0] - 1,
        window_bytes=window * network.packet_bytes / network.payload_bytes,
        forward_us=forward_us[1:].sum(axis=0),
        slowest=speed.min(axis=0) * network.efficiency,
        bottleneck=fastest.min(axis=0) * network.efficiency,
        pause_lag_us=2 * delay_us[0] + forward_us[0],
        trunked=None if trunk is None else hops,
    )


def _with_trunks(network: Network, reduction: str, per_port: PerPort) -> ByHop:
    if not (trunks := network.trunks):
        return per_port
    return jnp.append(per_port, getattr(trunks, reduction)(trunks.of_ports(per_port)))
