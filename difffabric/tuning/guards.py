"""Other traffic that the same fabric will carry, and that a new setting must not slow.

A setting serves a whole fabric for months. Tuned for one job alone, it pins senders at that job's
fair share. So every candidate also meets these guards, which are made from the fabric itself.

All guards use the same connections and differ only in their bytes, so they share a program.
"""

from itertools import permutations
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from difffabric.fabric.buffers import BYTES_PER_US_PER_GBPS
from difffabric.fabric.routing import FAR, hops_to
from difffabric.fabric.topology import Fabric, Kind
from difffabric.scenario import Scenario
from difffabric.traffic.graph import Traffic

_HOSTS = 16

Flow = tuple[int, int, int]  # the sender's and the receiver's place in the ring, and a queue pair
Flows = dict[Flow, float]  # each one's size, as milliseconds at the hosts' speed


class Guards(NamedTuple):
    scenario: Scenario  # with a message for every connection of any guard
    bytes: dict[str, Float[np.ndarray, " message"]]  # by guard


def guards_of(scenario: Scenario) -> list[Guards]:
    """For each class; none if the network joins no two hosts."""
    fabric, traffic = scenario.fabric, scenario.traffic
    received = np.bincount(traffic.dst, traffic.bytes * traffic.crosses, fabric.nodes)
    hosts = _ring(fabric, int(fabric.hosts[received[fabric.hosts].argmax()]))
    if len(hosts) < 2:
        return []
    patterns = _patterns(len(hosts))
    flows = sorted({flow for pattern in patterns.values() for flow in pattern})
    bytes_a_ms = 1000 * fabric.host_gbps * BYTES_PER_US_PER_GBPS
    sizes = {
        name: np.array([round(bytes_a_ms * pattern.get(flow, 0)) for flow in flows], float)
        for name, pattern in patterns.items()
    }
    src, dst, queue_pair = np.transpose(flows)
    most = np.max([*sizes.values()], axis=0)
    lasting = tuple(change for change in fabric.schedule if change.at_us == 0 and change.share > 0)
    traffic = Traffic.of(hosts[src], hosts[dst], most, queue_pair=queue_pair)
    fabric = fabric.replace(schedule=lasting, slow_receivers=())
    first = Guards(scenario.replace(fabric=fabric, traffic=traffic, limit_us=None), sizes)
    return [first] + [
        Guards(
            first.scenario.replace(traffic=traffic.in_class(each)),
            {f"{name}, in {each}": own for name, own in sizes.items()},
        )
        for each in fabric.class_names[1:]
    ]


def _patterns(hosts: int) -> dict[str, Flows]:
    def incast(senders: int, ms: float) -> Flows:
        """Where there are too few hosts, some send on several queue pairs."""
        flows = [(1 + n % (hosts - 1), 0, n // (hosts - 1)) for n in range(senders)]
        return dict.fromkeys(flows, ms / senders)

    def all_to_all(ranks: int, ms: float) -> Flows:
        pairs = permutations(range(ranks := min(ranks, hosts)), 2)
        return {(src, dst, 0): ms / (ranks - 1) for src, dst in pairs}

    def ring(ms: float) -> Flows:
        return {(n, (n + 1) % hosts, 0): ms for n in range(hosts)}

    return {
        "a few senders with long messages": incast(2, 3),
        "an all-to-all of a few hosts": all_to_all(6, 2),
        "an all-to-all with a popular host": all_to_all(6, 0.5) | incast(5, 1.5),
        "a ring across the fabric": ring(2),
        "a burst, and then a long transfer": incast(8, 1) | incast(1, 2),
        "many senders to one": incast(24, 2),
        "a long burst": incast(8, 0.7),
        "a short burst": incast(6, 0.2),
        "a very short burst": incast(4, 0.05),
        "two messages to one host": incast(2, 0.4),
        "two short messages to one host": incast(2, 0.12),
        "a message that meets a short one": incast(2, 0.04) | incast(1, 0.12),
    }


def _ring(fabric: Fabric, first: int) -> Int[np.ndarray, " host"]:
    """Hosts near the first and hosts far from it, in turn, so that every hop crosses every tier."""
    is_network = ~(fabric.kind[fabric.ends] == Kind.NVSWITCH).any(axis=1)

    def nearest(host: int) -> list[int]:
        hops = hops_to(fabric, np.array([host]), is_network)[0, fabric.hosts]
        order = np.lexsort([abs(fabric.hosts - host), hops])
        return fabric.hosts[order[hops[order] < FAR]].tolist()

    near = nearest(first)
    in_turn = np.column_stack([near, nearest(near[-1])[: len(near)]]).ravel()
    return np.array([*dict.fromkeys(in_turn.tolist())][:_HOSTS])
