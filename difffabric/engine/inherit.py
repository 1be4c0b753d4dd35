"""The stabilized gradient through message dependencies.

The true derivative of a start time feeds back into the queues, and explodes along a chain of
messages. So the dynamics see each start as a constant, and a finish then inherits the gradient of
the finishes that it waited for, through a soft maximum. Values are untouched: this is a surrogate
for the derivative alone.
"""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array

from difffabric.engine.dispatch import PerMessage, Progress
from difffabric.engine.network import Scalar
from difffabric.engine.schedule import Schedule

_SOFTNESS = 0.02  # finishes within about this share of the time scale count as ties


def inherited_finish_us(schedule: Schedule, progress: Progress) -> PerMessage:
    finish_us, start_us, opened_us = stop_gradient(
        (progress.finish_us, progress.start_us, progress.opened_us)
    )
    scale_us = _SOFTNESS * (finish_us - start_us).max() + 1e-3
    weight = jnp.exp(jnp.minimum(finish_us - opened_us[schedule.feeds], 0) / scale_us)
    weight /= jnp.zeros_like(opened_us).at[schedule.feeds].add(weight)[schedule.feeds] + 1e-30
    none = len(finish_us) - 1
    before = jnp.full(none + 1, none).at[schedule.successor].set(jnp.arange(none + 1))
    by_gate = start_us <= opened_us[schedule.gate] + schedule.gap_us + 1e-3
    by_gate &= schedule.gate < len(opened_us) - 1
    by_slot = ~by_gate & (start_us <= finish_us[before] + 1e-3)

    def visit(carry: tuple[Array, Array], m: Array) -> tuple[tuple[Array, Array], None]:
        shift, gate_shift = carry
        mine = shift[m] + by_gate[m] * gate_shift[schedule.gate[m]] + by_slot[m] * shift[before[m]]
        gate_shift = gate_shift.at[schedule.feeds[:, m]].add(weight[:, m] * mine)
        return (shift.at[m].set(mine), gate_shift), None

    own_shift = progress.finish_us - finish_us  # zero, but it carries the gradient
    (shift, _), _ = jax.lax.scan(visit, (own_shift, jnp.zeros_like(opened_us)), schedule.order)
    return finish_us + shift


def latest(finish_us: PerMessage) -> Scalar:
    """The maximum, with a gradient that is shared among near ties."""
    plain = stop_gradient(finish_us)
    weight = jax.nn.softmax(plain / (_SOFTNESS * jnp.abs(plain).max() + 1e-3))
    return plain.max() + weight @ (finish_us - plain)
