"""Fewer, larger messages that load each link as the whole traffic does.

A large all-to-all congests slowly, on the few links that ECMP overloads. Shortened, it ends
before DCQCN acts; sampled at random, it overloads links far more. So the sample is balanced.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from difffabric.errors import InputError
from difffabric.fabric.routing import NO_PORT, ecmp_routes
from difffabric.fabric.topology import Fabric
from difffabric.traffic.graph import NONE, Traffic

_PASSES = 6  # nearly all flips come in the first two


def thinned(traffic: Traffic, fabric: Fabric, messages: int, ecmp_seed: int = 0) -> Traffic:
    """About this many of the messages, on their routes, enlarged to each sender's whole load."""
    if traffic.has_dependencies or traffic.has_paths:
        raise InputError("only messages that wait for no others and name no path can be thinned")
    sent = np.flatnonzero(traffic.crosses & (traffic.bytes > 0))
    if len(sent) <= messages:
        return traffic
    src, dst, bytes = traffic.src[sent], traffic.dst[sent], traffic.bytes[sent]
    if messages < (least := 2 * len(np.unique(src))):
        raise InputError(f"keep two messages for each sender: {least:,} or more")
    queue_pair = traffic.queue_pair[sent]
    ports = ecmp_routes(fabric, src, dst, queue_pair.clip(min=0), ecmp_seed).data
    kept = _balanced(ports, bytes, messages / len(sent), fabric.ports)
    growth = np.bincount(src, bytes)[src[kept]] / np.bincount(src, bytes * kept)[src[kept]]
    start_us = np.maximum(traffic.start_us, traffic.gap_us)[sent]
    sample = Traffic.of(
        src[kept],
        dst[kept],
        bytes[kept] * growth,
        start_us=start_us[kept],
        queue_pair=queue_pair[kept],
        window_bytes=traffic.window_bytes[sent][kept] * growth,
        fixed_gbps=traffic.fixed_gbps[sent][kept] * growth,
    ).replace(classes=None if traffic.classes is None else traffic.classes[sent][kept])
    if fabric.has_parallel_links:
        return sample  # a path cannot tell parallel links apart, but the same hash can
    later = ports[kept, 1:]
    return sample.replace(path=np.where(later == NO_PORT, NONE, fabric.port_node[later]))


def _balanced(
    ports: Int[np.ndarray, "message hop"],
    bytes: Float[np.ndarray, " message"],
    share: float,
    port_count: int,
) -> Bool[np.ndarray, " message"]:
    """A random sample, mended until every port has nearly `share` of its bytes in it."""
    rng = np.random.default_rng(0)
    kept = rng.random(len(bytes)) < share
    hop_bytes = bytes[:, None] * (ports != NO_PORT)
    excess = np.zeros(port_count)
    np.add.at(excess, ports, hop_bytes * (kept - share)[:, None])
    batches = 8 * len(bytes) // port_count + 1  # so that two flips at once rarely share a port
    for _ in range(_PASSES):
        for batch in np.array_split(rng.permutation(len(bytes)), batches):
            change = np.where(kept[batch, None], -hop_bytes[batch], hop_bytes[batch])
            helps = (change * (2 * excess[ports[batch]] + change)).sum(axis=1) < 0  # in squares
            kept[batch[helps]] ^= True
            np.add.at(excess, ports[batch[helps]], change[helps])
    return kept
