"""From routes to paths: each one's queues, round trip, speeds and window."""

from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from difffabric.engine.clock import Time
from difffabric.engine.indexing import take
from difffabric.engine.types import (
    MBPS_PER_BYTE_PER_US,
    ByHop,
    Forwarding,
    Lanes,
    Network,
    Paths,
    PerPort,
    Trunks,
)
from difffabric.fabric.routing import NO_PORT, Routes
from difffabric.fabric.trunks import NONE


def with_queues(network: Network) -> Network:
    """With a port for each class at each of the fabric's, as a step takes it."""
    classes, ports = network.classes, network.ports
    if not classes or network.queues_a_port == (count := len(classes.names)) > 1:
        return network
    network = network.on_ports(jnp.tile(jnp.arange(ports), count)).replace(queues_a_port=count)
    own_share = network.of_class(classes.pause_share)
    return network.replace(
        pause_share=jnp.where(own_share > 0, own_share, network.pause_share),
        inflow_share=network.inflow_share / count,
        trunks=network.trunks and _for_each_class(network.trunks, count, ports),
    )


def _for_each_class(trunks: Trunks, count: int, ports: int) -> Trunks:
    """Each class has trunks of its own. A hop's lanes stay together."""
    spans = [np.arange(*span) for span in pairwise(trunks.first_lane)]
    source = np.concatenate([np.tile(span, count) for span in spans])
    of_lane = np.concatenate([np.repeat(np.arange(count), len(span)) for span in spans])
    groups = np.repeat(
        [each.shape[1] for each in trunks.choices], count * np.diff(trunks.first_lane)
    )
    lanes, outlets = Lanes(*(each[source] for each in trunks.lanes)), trunks.outlets

    def outlet(values: Array, of_class: np.ndarray) -> Array:
        return values + outlets * jnp.where(values == outlets - 1, count - 1, of_class)

    def choices(table: Array) -> Array:
        return jnp.hstack([jnp.where(table == NONE, NONE, table + n * ports) for n in range(count)])

    of_trunk = np.repeat(np.arange(count), trunks.count)
    return trunks.replace(
        lanes=lanes._replace(
            port=lanes.port + of_lane * ports,
            trunk=lanes.trunk + of_lane * trunks.count,
            outlet=outlet(lanes.outlet, of_lane),
            inlet=outlet(lanes.inlet, of_lane),
            group=lanes.group + of_lane * groups,
        ),
        sole_outlet=outlet(jnp.tile(trunks.sole_outlet, count), of_trunk),
        choices=tuple(map(choices, trunks.choices)),
        first_lane=tuple(count * each for each in trunks.first_lane),
        outlets=count * outlets,
    )


def paths_of(
    network: Network,
    routes: Routes,
    forwarding: Forwarding | None = None,
    traffic_class: Int[Array, " connection"] | None = None,
) -> Paths:
    """Through the queues of these classes, or of the first. `forwarding` takes the place of
    `routes`, if there is any.
    """
    along = partial(_along, with_queues(network), traffic_class)
    if forwarding is None:
        return along(*routes, None)
    by_state = jax.vmap(along)(*forwarding)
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


def _along(
    network: Network, traffic_class: Array | None, data: Any, ack: Any, trunk: Array | None
) -> Paths:
    def of_class(index: Array, count: int) -> Array:
        """Among `count` queues or trunks of all classes."""
        if traffic_class is None:
            return index.T
        return index.T + traffic_class * (count // network.queues_a_port)

    data, ack = (
        jnp.where(each.T == NO_PORT, network.ports - 1, of_class(each, network.ports))
        for each in (data, ack)
    )
    hops = data
    if trunk is not None and network.trunks:
        hops = jnp.where(
            trunk.T == NONE, data, network.ports + of_class(trunk, network.trunks.count)
        )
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
