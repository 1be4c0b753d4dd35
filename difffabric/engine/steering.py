"""A controller in the loop: the devices' counters are read, and its answers act after its delay.

It has no clock but its readings, so only the sum of its two delays bears on the run.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.typing import ArrayLike
from jaxtyping import Array

from difffabric.control.controller import Controller, Readings
from difffabric.control.knobs import KNOBS, THRESHOLDS
from difffabric.control.laws import LAW_KNOBS
from difffabric.control.setting import Setting
from difffabric.engine.indexing import only_if, where
from difffabric.engine.initial import control_of
from difffabric.engine.types import Control, Counters, Network, Scalar, State, Steering
from difffabric.errors import InputError, unknown
from difffabric.fabric.buffers import BYTES_PER_US_PER_GBPS


def begin(network: Network, state: State, controller: Controller) -> tuple[State, Steering]:
    """The state with counters, and with a value by port for each knob that will be answered."""
    setting, now = state.control.setting, stop_gradient(state.now)
    setting = setting.replace(**{k: _by_port(network, k, setting[k]) for k in THRESHOLDS})
    state = state.replace(counters=Counters.zero(network))
    idle = _readings(network, state, setting, jnp.asarray(controller.period_us, float))
    memory = jax.tree.map(_strong, controller.init(idle))
    shapes = jax.eval_shape(lambda: _answer(network, state, controller, idle, memory)[0])
    first = {name: jnp.broadcast_to(setting[name], each.shape) for name, each in shapes.items()}
    waiting, count = int(controller.delay_us // controller.period_us) + 2, jnp.zeros((), int)
    control = _control(network, state, setting.replace(**first))
    return state.replace(control=control), Steering(
        controller=controller,
        memory=memory,
        setting=setting,
        answers={name: jnp.zeros((waiting, *each.shape)) for name, each in shapes.items()},
        answered=count,
        applied=count,
        last_reading=now,
        next_reading=now + controller.period_us,
        next_action=now + (controller.period_us + controller.delay_us),
    )


def steer(network: Network, state: State, steering: Steering) -> tuple[State, Steering]:
    """Before a step: show the controller its readings, and apply an answer, if either is due."""
    period_us, now = steering.controller.period_us, stop_gradient(state.now)
    reads, acts = (
        due - now <= network.step_us / 2 for due in (steering.next_reading, steering.next_action)
    )

    def answered() -> tuple[Any, ...]:
        readings = _readings(network, state, steering.setting, now - steering.last_reading)
        knobs, memory = _answer(network, state, steering.controller, readings, steering.memory)
        answers = jax.tree.map(
            lambda rows, new: rows.at[steering.answered % len(rows)].set(new),
            steering.answers,
            knobs,
        )
        return answers, memory, jax.tree.map(jnp.zeros_like, state.counters)

    answers, memory, counters = only_if(
        reads, answered, (steering.answers, steering.memory, state.counters)
    )

    def applied() -> Control:
        knobs = {name: rows[steering.applied % len(rows)] for name, rows in answers.items()}
        return _control(network, state, steering.setting.replace(**knobs))

    state = state.replace(counters=counters, control=only_if(acts, applied, state.control))
    return state, steering.replace(
        memory=memory,
        answers=answers,
        answered=steering.answered + reads,
        applied=steering.applied + acts,
        last_reading=where(reads, now, steering.last_reading),
        next_reading=steering.next_reading + reads * period_us,
        next_action=steering.next_action + acts * period_us,
    )


def most_ticks(network: Network, state: State, steering: Steering) -> Scalar:
    """How long the next step may be."""
    until_us = steering.next_reading.earlier(steering.next_action) - state.now
    return jnp.maximum(jnp.round(until_us / network.step_us), 1)


def _readings(network: Network, state: State, setting: Setting, elapsed_us: Scalar) -> Readings:
    """Without the port that pads short routes."""
    assert state.counters
    counters, ports = jax.tree.map(network.by_port, state.counters), network.fabric_ports
    readings = Readings(
        time_us=state.now.total_us,
        elapsed_us=elapsed_us,
        setting=setting.by_nic(network.fabric_ports),
        gbps=network.rated[:ports] / BYTES_PER_US_PER_GBPS,
        is_nic=network.is_nic[:ports],
        queue_kb=network.by_port(state.queues.bytes) / 1000,
        sent_bytes=counters.sent_bytes,
        marked_bytes=counters.marked_bytes,
        paused_us=counters.paused_us,
        cnps=counters.cnps,
        rate_mbps=counters.rate_mbps_us / jnp.maximum(counters.busy_us, 1e-3),
    )
    return jax.tree.map(lambda each: each[:-1] if each.ndim else each, readings)


def _answer(
    network: Network, state: State, controller: Controller, readings: Readings, memory: Any
) -> tuple[dict[str, Array], Any]:
    """As devices would take it: within each knob's range, and by port where it can be."""
    law, setting = state.law, state.control.setting
    table = {k: KNOBS[k] for k in THRESHOLDS} | LAW_KNOBS[setting.law]
    table |= {knob.name: knob for knob in law.knobs}
    match controller.act(readings, memory):
        case (Mapping() as knobs, memory) if knobs:
            pass
        case _:
            raise InputError("a controller's `act` returns a dict of knobs, and then its memory")
    held = {}
    for name, given in knobs.items():
        if name not in table:
            raise unknown("knob", name, table)
        value = jnp.clip(jnp.asarray(given, float), *map(float, table[name].limits))
        may_differ = name in THRESHOLDS or law.knobs_by_nic
        if value.shape not in ((), (network.fabric_ports - 1,) * may_differ):
            shapes = f" or one for each of {network.fabric_ports - 1} ports" * may_differ
            raise InputError(f"answer {name} with one number{shapes}, not with shape {value.shape}")
        value = jnp.append(value, value[-1]) if value.ndim else value
        held[name] = _by_port(network, name, value) if may_differ else value
    return held, jax.tree.map(_strong, memory)


def _by_port(network: Network, name: str, value: Array) -> Array:
    scales = name in THRESHOLDS and KNOBS[name].scales and not value.ndim
    return (
        value
        * (network.threshold_scale if scales else jnp.ones(network.ports))[: network.fabric_ports]
    )


def _control(network: Network, state: State, setting: Setting) -> Control:
    """A kmin above kmax takes kmax along."""
    setting = setting.replace(kmax_kb=jnp.maximum(setting.kmin_kb, setting.kmax_kb))
    return control_of(network, setting, state.law, state.paths)


def _strong(value: ArrayLike) -> Array:
    """A Python number would change its type in the loop."""
    return jnp.asarray(value, jnp.result_type(value))
