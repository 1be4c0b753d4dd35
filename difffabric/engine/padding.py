"""Models of different sizes as one pytree for `vmap`, or as one compiled program.

A model is fitted to a size: the ports that no message crosses go, and idle ports, messages and
connections are added. `restored` takes its result back to the scenario. NumPy, on the host.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from difffabric.control.setting import Setting
from difffabric.engine.results import Result
from difffabric.engine.types import (
    NEVER_US,
    UNLIMITED,
    Bounds,
    Model,
    Network,
    Origin,
    Schedule,
    Skipping,
)
from difffabric.errors import InputError
from difffabric.fabric.routing import NO_PORT

_LEAST_PADDED, _MOST_PADDED = 32, 512  # ports or messages
_LEAST_SAVED = 256  # ports, for which a model that is not padded is narrowed
EDGE_PORTS = 4  # of a connection and its ACKs: both ways of the links of its two hosts


def size_class(count: float, least: int = _LEAST_PADDED) -> int:
    """One of four sizes in each doubling, so that similar scenarios share a program."""
    count = max(count, least)
    unit = 2 ** math.floor(math.log2(count)) // 4
    return unit * math.ceil(count / unit)


def fitted(model: Model, like: Model | None = None) -> Model:
    """In the size `like`; or without the ports that it leaves idle, if there are many."""
    if like is not None:
        alike = [narrowed(model), like] if like.origin else [*map(_with_origin, (model, like))]
        model = next(_all_padded(alike))
        return model if model.schedule.reopens else model._replace(skipping=like.skipping)
    ports = model.network.ports
    if ports > _LEAST_SAVED and _ports_in_use(model)[1] <= min(0.6 * ports, ports - _LEAST_SAVED):
        return narrowed(model)
    return model


def cells(model: Model) -> int:
    """Its connections' hops and its ports in use, which a step's time follows."""
    return model.schedule.connections * model.routes.data.shape[1] + _ports_in_use(model)[1]


def is_small(model: Model) -> bool:
    """Whether padding it saves more time in compiling than it costs in running."""
    is_plain = model.forwarding is None and model.schedule.messages <= _MOST_PADDED
    return is_plain and _ports_in_use(model)[1] <= _MOST_PADDED


def shared_size(models: Sequence[Model]) -> Model:
    """A size class in which all these models run as one program, under any ECMP draw."""
    model = next(_all_padded([*map(narrowed, models)]))
    network, schedule = model.network, model.schedule
    messages = size_class(schedule.messages) + 1

    def grown(tree: Any, **sizes: int) -> Any:
        def shaped(leaf: Any, size: int) -> np.ndarray:
            return np.empty((*leaf.shape[:-1], size))

        return tree.replace(
            **{
                name: jax.tree.map(lambda leaf, size=size: shaped(leaf, size), getattr(tree, name))
                for axis, size in sizes.items()
                for name in getattr(tree, f"BY_{axis.upper()}")
            }
        )

    ports: Any = np.empty(size_class(network.ports))
    like = model._replace(
        network=grown(
            network, port=size_class(network.ports), switch=size_class(network.switches, 16)
        ),
        schedule=grown(
            schedule,
            message=messages,
            connection=size_class(schedule.connections),
            gate=size_class(len(schedule.gate_size)),
            feed=size_class(len(schedule.feed_gate)),
        ),
        routes=jax.tree.map(lambda each: np.empty((messages, each.shape[1])), model.routes),
        origin=model.origin and model.origin._replace(port=ports),
    )
    return _padded(model, like)


def narrowed(model: Model) -> Model:
    """With only the ports and switches that it may use, in a number that no ECMP draw changes."""
    if model.origin is not None or model.forwarding is not None:
        return model
    model = jax.tree.map(np.asarray, model)
    (used, count), last = _ports_in_use(model), model.network.ports - 1
    ports = np.append(used, np.full(count - len(used), last))
    slot = np.full(last + 1, NO_PORT, np.int32)
    slot[used] = np.arange(len(used))
    network = model.network.on_ports(ports)
    switches, peer_switch = np.unique(network.peer_switch, return_inverse=True)
    if network.switch is not None:  # the last, that of all hosts, is always among them
        network = network.replace(switch=switches.searchsorted(network.switch))
    switches = np.resize(switches, min(network.switches, count))
    by_switch = {
        name: np.broadcast_to(getattr(network, name), network.switches)[switches]
        for name in Network.BY_SWITCH
    }
    sizes = (each._replace(ports=min(each.ports, count)) for each in model.skipping.working_sets)
    origin: Any = ports, np.asarray(model.schedule.connections)
    return model._replace(
        network=network.replace(peer_switch=peer_switch, **by_switch),
        routes=jax.tree.map(slot.take, model.routes),
        skipping=model.skipping.replace(working_sets=tuple(sizes)),
        origin=Origin(*origin),
    )


def with_bytes(model: Model, sizes: np.ndarray) -> Model:
    """A model whose messages all start at the outset, with other sizes. Those of 0 are left out."""
    model = jax.tree.map(np.asarray, model)
    schedule, kept = model.schedule, np.flatnonzero(sizes)
    rows, place = np.append(kept, [schedule.messages]), np.arange(len(kept))
    first = np.argsort(schedule.connection[kept])
    schedule = schedule.replace(
        **{
            k: jax.tree.map(lambda each: each[rows], getattr(schedule, k))
            for k in Schedule.BY_MESSAGE
        }
    ).replace(
        bytes=np.append(sizes[kept], [0]),
        connection=np.append(first.argsort(), [0]),
        sequence=np.append(first, [len(kept)]),
        begin=place,
        end=place + 1,
        first=first,
        count=np.asarray(len(kept)),
    )
    routes, forwarding = jax.tree.map(
        lambda each: np.take(each, rows, axis=-2), (model.routes, model.forwarding)
    )
    return model._replace(schedule=schedule, routes=routes, forwarding=forwarding)


def for_model(setting: Setting, model: Model, batched: bool = False) -> Setting:
    """With its values by port at the model's ports. If `batched`, the setting has a first axis."""
    ports = np.asarray(model.origin.port) if model.origin else np.arange(model.network.ports)

    def at_ports(values: Any) -> Any:
        if np.ndim(values) == batched:
            return values
        rows = (np.arange(len(values))[:, None],) if batched else ()
        return values[*rows, np.minimum(ports, values.shape[-1] - 1)]

    return jax.tree.map(at_ports, setting)


def to_fabric_ports(origin: Origin) -> Callable[[Any], Any]:
    """From the model's ports to the fabric's, on the last axis. Those that were left out get 0."""
    ports = np.asarray(origin.port)
    slot = np.full(ports[-1] + 1, NO_PORT)
    slot[ports] = np.arange(len(ports))
    slot, is_held = np.maximum(slot[:-1], 0), slot[:-1] != NO_PORT
    return lambda values: values[..., slot] * is_held


def restored(result: Result, model: Model) -> Result:
    """The result of a fitted model, as that of the model that it was made from."""
    if model.origin is None:
        return result
    count, by_port = int(model.schedule.count), to_fabric_ports(model.origin)
    arrays = {
        name: by_port(values) if name.startswith("port_") else values[:count]
        for name, values in vars(result).items()
        if getattr(values, "ndim", 0)
    }
    if series := result.series:
        series = series._replace(
            **{k: by_port(getattr(series, k)) for k in ("queue_kb", "paused", "gbps")},
            rate_gbps=series.rate_gbps[:, : int(model.origin.connections)],
        )
    port_classes = jax.tree.map(by_port, result.port_classes)
    return result.replace(**arrays, port_classes=port_classes, series=series)


def padded(models: Sequence[Model]) -> list[Model]:
    """The same models, with one structure and one shape: all have what any of them uses."""
    return [*_all_padded(models)]


def _all_padded(models: Sequence[Model]) -> Iterator[Model]:
    common = {
        name: max(getattr(each.schedule, name) for each in models)
        for name in ("rows", "most_feeds", "has_pool", "reopens", "sequenced")
    }
    levels = max(each.network.delay_levels for each in models)
    has_bounds = any(each.schedule.bounds for each in models)
    neutral = {"cnp_gap_per_port": 0.0, "cnps": np.ones((2, 1))}
    neutral |= {"watchdog_us": [NEVER_US], "timeout_us": NEVER_US, "drain": [[UNLIMITED]]}
    neutral = {
        name: np.asarray(value)
        for name, value in neutral.items()
        if any(getattr(each.network, name) is not None for each in models)
    }

    def alike(model: Model) -> Model:
        network, schedule = model.network, model.schedule
        lacking = {name: value for name, value in neutral.items() if getattr(network, name) is None}
        if has_bounds and not schedule.bounds:
            schedule = schedule.replace(bounds=Bounds._make(np.zeros((2, *schedule.bytes.shape))))
        return model._replace(
            network=network.replace(delay_levels=levels, **lacking),
            schedule=schedule.replace(**common),
            skipping=Skipping(quiet_time=model.skipping.quiet_time),
        )

    models = [*map(alike, models)]
    if len({*map(jax.tree.structure, models)}) > 1:
        raise InputError(
            "scenarios can be stacked only if their NICs, routing and classes are alike"
        )
    largest = jax.tree.map(_largest, *models)
    return (_padded(each, largest) for each in models)


def _with_origin(model: Model) -> Model:
    origin: Any = np.arange(model.network.ports), np.asarray(model.schedule.connections)
    return model._replace(origin=Origin(*origin))


def _ports_in_use(model: Model) -> tuple[np.ndarray, int]:
    """Those that its messages cross; and a count that holds them and the last under any draw."""
    schedule, every = model.schedule, model.network.ports
    if model.forwarding is not None:
        return np.arange(every - 1), every
    routes = np.hstack(model.routes)[
        slice(None) if schedule.reopens else np.asarray(schedule.first)
    ]
    used = np.flatnonzero(np.bincount(routes.ravel() - NO_PORT)[1:])
    nics = np.flatnonzero(np.bincount(routes[:, [0, routes.shape[1] // 2]].ravel() - NO_PORT)[1:])
    inner = ((routes != NO_PORT).sum(axis=1) - EDGE_PORTS).clip(0).sum()
    return used, min(max(2 * len(nics) + int(inner), len(used)) + 1, every)


def _largest(*leaves: Any) -> np.ndarray:
    """An array of the largest shape, which holds nothing."""
    return np.empty(tuple(map(max, zip(*map(np.shape, leaves), strict=True))), [])


def _padded(model: Model, like: Model) -> Model:
    """Most axes end with a stand-in for none, which is simply repeated."""
    schedule, wanted = model.schedule, like.schedule
    filled = {
        name: _grown(getattr(schedule, name), getattr(wanted, name), value)
        for name, value in {"begin": 0, "end": 0, "first": wanted.bytes.shape[0] - 1}.items()
    }
    routes = jax.tree.map(lambda ports, to: _grown(ports, to, NO_PORT), model.routes, like.routes)
    model = model._replace(schedule=schedule.replace(**filled), routes=routes)
    return jax.tree.map(_grown, model, like)


def _grown(values: Any, like: Any, fill: int | None = None) -> np.ndarray:
    values = np.asarray(values)
    if values.shape == like.shape:
        return values
    if fill is not None:
        grown = np.full(like.shape, fill, values.dtype)
        grown[*map(slice, values.shape)] = values
        return grown
    for axis, size in enumerate(like.shape):
        values = values.take(np.arange(size), axis, mode="clip")
    return values
