"""What DCQCN cannot mend: the bandwidth bound, and runs with one other trouble taken away."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from difffabric.diagnosis.paths import Routing
from difffabric.engine.build import build, route
from difffabric.engine.compiling import to_device
from difffabric.engine.types import Model
from difffabric.fabric.routing import NO_PORT, Routes
from difffabric.scenario import Scenario
from difffabric.traffic.graph import NONE

_ROUTE_DRAWS = 8
_MOST_BALANCED = 200_000  # messages


def bound_us(scenario: Scenario, ideal_us: ArrayLike) -> float:
    """No setting finishes sooner on these routes: not before the longest chain of messages, each
    alone on the fabric, nor before a port or trunk has carried all that is released from a time on.
    """
    traffic, routing, ideal_us = scenario.traffic, Routing(scenario), np.asarray(ideal_us, float)
    network, paths = build(scenario).network, routing.paths(0)
    release_us = traffic.earliest_start_us(ideal_us)
    latest_first = np.argsort(-release_us, kind="stable")
    best_share = np.asarray(network.capacity_share).max(axis=0).clip(1e-9)
    speed = paths.over_ports(
        np.add, np.asarray(network.speed) * scenario.nic.efficiency * best_share
    )
    hops, none = paths.hops, scenario.fabric.ports
    if not routing.link_gbps.all():  # only the hosts' links are then sure to carry a message
        hops = np.where((hops == paths.first.hops) | (hops == paths.last.hops), hops, none)
    message, place = np.nonzero(hops[latest_first] != none)
    message = latest_first[message]
    port, speed = hops[message, place], speed[message, place]
    packets = np.ceil(traffic.bytes / scenario.nic.payload_bytes)
    work_us = (traffic.bytes + packets * scenario.nic.header_bytes)[message] / speed
    port_us = release_us[message] + pd.Series(work_us).groupby(port).cumsum().to_numpy()
    return float(max((release_us + ideal_us).max(), port_us.max(initial=0)))


def _without_collisions(scenario: Scenario) -> Model | None:
    """Each connection takes, of several ECMP draws, the route that is least loaded so far."""
    traffic, model = scenario.traffic, build(scenario)
    if (
        scenario.fabric.routing != "ecmp"
        or not len(scenario.fabric.uplinks)
        or len(traffic) > _MOST_BALANCED
    ):
        return None
    free = traffic.replace(path=traffic.path[:, :0], ack_path=traffic.ack_path[:, :0])
    drawn = [route(scenario.replace(traffic=free, ecmp_seed=n + 1)) for n in range(_ROUTE_DRAWS)]
    if all((each.data == drawn[0].data).all() for each in drawn):
        return None
    data, ack = (np.stack(each, axis=1) for each in zip(*drawn, strict=True))
    keys = np.column_stack([traffic.src, traffic.dst, traffic.queue_pair])
    pairs = np.unique(keys, axis=0, return_inverse=True)[1]
    connection = pairs if scenario.nic.lasting_queue_pairs else np.arange(len(traffic))
    size = np.bincount(connection, traffic.bytes)
    per_byte = np.append(1 / scenario.fabric.port_gbps, 0)
    load, choice = np.zeros(len(per_byte)), np.full(len(size), NONE)
    for message in np.argsort(traffic.earliest_start_us(traffic.bytes), kind="stable").tolist():
        if choice[mine := connection[message]] == NONE:
            choice[mine] = (load[data[message]] ** 2).sum(axis=1).argmin()
            ports = data[message, choice[mine]]
            load[ports] += size[mine] * per_byte[ports]
    routes = np.full((2, *model.routes.data.shape), NO_PORT, np.int32)
    chosen = np.arange(len(traffic)), choice[connection]
    routes[:, :-1, : data.shape[2]] = data[chosen], ack[chosen]
    return model._replace(routes=Routes(*routes))


def _without_slow_links(scenario: Scenario) -> Model | None:
    """No link is degraded, or slower than most of those between the same two tiers."""
    fabric, usual = scenario.fabric, scenario.fabric.usual_gbps
    if (fabric.gbps >= usual).all() and all(change.share == 1 for change in fabric.schedule):
        return None
    schedule = tuple(replace(change, share=1.0) for change in fabric.schedule)
    mended = fabric.replace(gbps=usual, schedule=schedule)
    if scenario.setting.groups and scenario.setting.by == "speed":
        scenario = scenario.replace(setting=scenario.nic.preset)  # which no model holds
    return build(scenario.replace(fabric=mended))


def _without_slow_receivers(scenario: Scenario) -> Model | None:
    if not scenario.fabric.slow_receivers:
        return None
    return build(scenario.replace(fabric=scenario.fabric.replace(slow_receivers=())))


def _with_more_buffer(scenario: Scenario) -> Model | None:
    model = build(scenario)
    buffer_bytes = 4 * np.asarray(model.network.buffer_bytes)
    return model._replace(network=model.network.replace(buffer_bytes=buffer_bytes))


def _without_skew(scenario: Scenario) -> Model | None:
    """The messages of a collective, or all that are in none, share its bytes equally."""
    traffic, model = scenario.traffic, build(scenario)
    groups = [traffic.collective, traffic.src == traffic.dst]
    even = pd.Series(traffic.bytes).groupby(groups).transform("mean").to_numpy()
    if np.allclose(even, traffic.bytes, rtol=0.05):
        return None
    return model._replace(schedule=replace(model.schedule, bytes=to_device(np.append(even, [0]))))


# Each gives None where the scenario has no such trouble.
WHAT_IF: dict[str, Callable[[Scenario], Model | None]] = {
    "no ECMP collisions": _without_collisions,
    "no slow links": _without_slow_links,
    "no slow receivers": _without_slow_receivers,
    "four times the buffer": _with_more_buffer,
    "no skew in the traffic": _without_skew,
}
