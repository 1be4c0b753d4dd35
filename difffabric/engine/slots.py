"""The sizes of a large job's working sets, from a trial with no congestion. NumPy, on the host."""

import numpy as np
import pandas as pd

from difffabric.engine.padding import EDGE_PORTS, size_class
from difffabric.engine.types import Network, Schedule, Slots
from difffabric.fabric.routing import NO_PORT, Routes
from difffabric.traffic.graph import Traffic

_MARGIN = 1.25  # over the connections that are busy in the trial
_LEAST_SLOTS = 128
_PORTS_A_CONNECTION = 3  # a connection costs a step as much time as this many ports
_LEAST_SAVED = 3e8  # steps times ports, which take about as long as one more size's compilation
_RECOVERY_US = 2000.0  # that routes which collide at their start add to a message's time
_QUIET_STEPS = 1 / 32  # for each tick in which no route may collide with another
_STRAGGLERS = 1 / 16  # of connections that may collide; they take as long again


def slots_for(
    traffic: Traffic, schedule: Schedule, routes: Routes, alone_us: np.ndarray, network: Network
) -> tuple[Slots, ...]:
    """The sizes that repay their compilation, each within half of the one before.

    They follow from the traffic and the routes' lengths, so that all ECMP draws share one program.
    """
    if not schedule.sequenced or schedule.reopens or schedule.connections < 4 * _LEAST_SLOTS:
        return ()
    steps = _steps_by_size(traffic, schedule, routes, alone_us, network)
    needed = np.array(steps.index.tolist())
    fits = (needed[:, None] <= needed).all(axis=2)  # [a, b]: a is within b
    cost = needed @ [_PORTS_A_CONNECTION, 1]
    nested = fits & (2 * cost[:, None] <= cost)
    present = np.full(len(needed), _PORTS_A_CONNECTION * schedule.connections + network.ports)
    nests = np.ones(len(needed), bool)
    chosen: list[Slots] = []
    while True:
        saved = nests * (steps.to_numpy() @ (fits * np.maximum(present[:, None] - cost, 0)))
        if saved[best := saved.argmax()] < _LEAST_SAVED:
            return tuple(sorted(chosen, reverse=True))
        chosen.append(Slots(*needed[best].tolist()))
        present = np.where(fits[:, best], np.minimum(present, cost[best]), present)
        nests &= nested[best] | nested[:, best]


def _steps_by_size(
    traffic: Traffic, schedule: Schedule, routes: Routes, alone_us: np.ndarray, network: Network
) -> pd.Series:
    """About how many steps need each size class of connections and of ports."""
    message = np.asarray(schedule.sequence)[:-1]
    connection = np.asarray(schedule.connection)[message]
    start_us = traffic.earliest_start_us(alone_us)[message]
    finish_us = start_us + alone_us[message]
    times_us = np.unique([start_us, finish_us])
    span = times_us.searchsorted([start_us, finish_us])

    def busy(owner: np.ndarray, weight: np.ndarray | int) -> np.ndarray:
        """From each time to the next: the weight of the owners that have a message under way."""
        begin, end = (np.resize(each, len(owner)) for each in span)
        order = np.lexsort((begin, owner))
        owner, weights = owner[order], np.broadcast_to(weight, owner.shape)[order]
        latest = pd.Series(end[order]).groupby(owner).cummax()
        begin = np.maximum(begin[order], latest.groupby(owner).shift(fill_value=0))
        rises, falls = (np.bincount(each, weights, len(times_us)) for each in (begin, latest))
        return (rises - falls).cumsum()[:-1]

    data, ack = routes.data[message], routes.ack[message]
    inner = ((data != NO_PORT).sum(axis=1) + (ack != NO_PORT).sum(axis=1) - EDGE_PORTS).clip(0)
    connections, inner_ports = busy(connection, 1), busy(connection, inner)
    ports = inner_ports + busy(np.concatenate([data[:, 0], ack[:, 0]]), 2)
    collides, starting = inner_ports > 0, np.bincount(span[0], inner, len(times_us))[:-1]
    lasts_us = np.diff(times_us) + _RECOVERY_US * np.minimum(starting / inner_ports.clip(1), 1)
    ticks = lasts_us / float(network.step_us)
    table = pd.DataFrame(
        {
            "connections": _MARGIN * np.append(connections, _STRAGGLERS * connections),
            "ports": np.append(ports, _STRAGGLERS * ports),
            "steps": np.append(ticks * np.where(collides, 1, _QUIET_STEPS), ticks * collides),
        }
    )
    for name, every in {"connections": schedule.connections, "ports": network.ports}.items():
        sizes = {each: min(size_class(each, _LEAST_SLOTS), every) for each in table[name].unique()}
        table[name] = table[name].map(sizes)
    return table.groupby(["connections", "ports"])["steps"].sum()
