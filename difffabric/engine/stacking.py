"""Padding: scenarios of different sizes as one pytree for `vmap`, or as one compiled program."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from difffabric.control.setting import Setting
from difffabric.engine.graph.chains import MOST_ROWS
from difffabric.engine.graph.schedule import Schedule
from difffabric.engine.model import Model, build
from difffabric.engine.network import Network
from difffabric.engine.results import Result
from difffabric.engine.skipping.sizes import Skipping, rounded_up
from difffabric.errors import InputError
from difffabric.fabric.routing import NO_PORT
from difffabric.scenario import Scenario

_LEAST_PADDED, _MOST_PADDED = 32, 512  # ports or messages


def stack(scenarios: Sequence[Scenario | Model]) -> Model:
    """The scenarios' models, padded to one size, along a new first axis.

    Padding is idle: a run's figures are as they were, and its arrays by message or by port go on
    with zeros. All must have the same kind of NIC and of routing.
    """
    models = [each if isinstance(each, Model) else build(each) for each in scenarios]
    if not models:
        raise InputError("there is nothing to stack")
    return jax.tree.map(lambda *leaves: np.stack(leaves), *padded(models))


def padded(models: Sequence[Model]) -> list[Model]:
    """The same models, with one structure and one shape."""
    common = {
        "rows": max(each.schedule.rows for each in models),
        "has_pool": any(each.schedule.has_pool for each in models),
        "sequenced": any(each.schedule.sequenced for each in models),
    }
    levels = max(each.network.delay_levels for each in models)
    models = [
        each._replace(
            network=each.network.replace(delay_levels=levels),
            schedule=each.schedule.replace(**common),
            skipping=Skipping(quiet_time=each.skipping.quiet_time),
        )
        for each in models
    ]
    if len({*map(jax.tree.structure, models)}) > 1:
        raise InputError("scenarios can be stacked only if their NICs and routing behave alike")
    largest = jax.tree.map(_largest, *models)
    return [_padded(each, largest) for each in models]


def in_usual_size(model: Model) -> Model:
    """Padded to one of a few sizes, so that an edited scenario finds its program in the cache.

    `trimmed` takes the padding off the result.
    """
    network, schedule = model.network, model.schedule
    sizes = network.ports, schedule.messages
    if not is_small(model):
        return model

    def with_last(size: int, leaf: Any) -> np.ndarray:
        return np.empty((*leaf.shape[:-1], size))

    def grown(tree: Any, names: Sequence[str], size: int) -> Any:
        return tree.replace(**{name: with_last(size, getattr(tree, name)) for name in names})

    ports, messages = map(usual_size, sizes)
    like = grown(schedule, Schedule.BY_MESSAGE, messages + 1)
    like = grown(grown(like, ["order"], messages), ["gate_size"], usual_size(len(like.gate_size)))
    like_network = grown(network, ["set_aside_bytes"], usual_size(len(network.set_aside_bytes)))
    like_model = model._replace(
        network=grown(like_network, Network.BY_PORT, ports),
        schedule=grown(like, ["begin", "end", "first"], usual_size(len(schedule.first))),
        routes=jax.tree.map(lambda each: np.empty((messages + 1, each.shape[1])), model.routes),
    )
    return _padded(model, like_model)


def is_small(model: Model) -> bool:
    """Whether padding it saves more time in compiling than it costs in running."""
    is_plain = not (model.forwarding or model.skipping.in_use)
    return is_plain and max(model.network.ports, model.schedule.messages) <= _MOST_PADDED


def shared_size(models: Sequence[Model]) -> Model:
    """A size in which all these models run as one program."""
    return in_usual_size(padded(models)[0])


def resized(model: Model, like: Model | None) -> Model:
    return model if like is None else padded([model, like])[0]


def with_more_room(model: Model) -> Model:
    """Four times the messages in flight: on each queue pair, and on those of the pool."""
    schedule = model.schedule
    more = 3 * len(schedule.first) * schedule.has_pool
    idle = {"begin": schedule.end.max(), "end": schedule.end.max(), "first": schedule.messages}
    rows = min(4 * schedule.rows, MOST_ROWS) if schedule.may_deepen else schedule.rows
    schedule = schedule.replace(
        **{k: np.append(getattr(schedule, k), np.full(more, v, np.int32)) for k, v in idle.items()},
        rows=rows,
        may_deepen=np.asarray(schedule.may_deepen & (rows < MOST_ROWS)),
    )
    return model._replace(schedule=schedule, skipping=Skipping(model.skipping.quiet_time))


def for_ports(setting: Setting, ports: int) -> Setting:
    """With any knobs by port padded or cut to so many."""

    return jax.tree.map(
        lambda each: each.take(np.arange(ports), mode="clip") if np.ndim(each) else each, setting
    )


def trimmed(result: Result, model: Model) -> Result:
    """A result of `in_usual_size(model)`, as that of `model`, in NumPy."""
    ports, schedule, result = model.network.ports - 1, model.schedule, jax.device_get(result)
    arrays = {
        name: values[: ports if name.startswith("port_") else schedule.messages]
        for name, values in vars(result).items()
        if isinstance(values, np.ndarray) and values.ndim
    }
    if series := result.series:
        by_port = {
            name: getattr(series, name)[:, :ports] for name in ("queue_kb", "paused", "gbps")
        }
        series = series._replace(**by_port, rate_gbps=series.rate_gbps[:, : len(schedule.first)])
    return result.replace(**arrays, series=series)


def usual_size(size: int) -> int:
    """32, 48, 64, 96, 128 and so on."""
    return rounded_up(size, _LEAST_PADDED, sizes=2)


def _largest(*leaves: Any) -> jax.ShapeDtypeStruct:
    shape = np.max([np.shape(leaf) for leaf in leaves], axis=0).astype(int)
    return jax.ShapeDtypeStruct(tuple(shape.tolist()), leaves[0].dtype)


def _padded(model: Model, like: Model) -> Model:
    """Most axes end with a stand-in for none, which is simply repeated."""
    schedule, wanted = model.schedule, like.schedule
    no_gate, no_message = wanted.gate_size.shape[0] - 1, wanted.bytes.shape[0] - 1
    filled = {
        name: _grown(getattr(schedule, name), getattr(wanted, name), value)
        for name, value in {"begin": 0, "end": 0, "first": no_message, "order": no_message}.items()
    }
    for name in ("gate", "feeds"):
        gates = np.asarray(getattr(schedule, name))
        gates = np.where(gates == len(schedule.gate_size) - 1, no_gate, gates)
        filled[name] = _grown(gates, getattr(wanted, name), no_gate)
    routes = jax.tree.map(lambda ports, to: _grown(ports, to, NO_PORT), model.routes, like.routes)
    model = model._replace(schedule=schedule.replace(**filled), routes=routes)
    return jax.tree.map(_grown, model, like)


def _grown(values: Any, like: Any, fill: int | None = None) -> np.ndarray:
    values = np.asarray(values)
    more = [(0, wanted - size) for size, wanted in zip(values.shape, like.shape, strict=True)]
    if values.shape == like.shape:
        return values
    if fill is None:
        return np.pad(values, more, "edge")
    return np.pad(values, more, constant_values=fill)
