"""Scenarios of different sizes as one pytree, for `vmap`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from difffabric.engine.model import Model, build
from difffabric.engine.skipping.sizes import Skipping
from difffabric.errors import InputError
from difffabric.fabric.routing import NO_PORT
from difffabric.scenario import Scenario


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
