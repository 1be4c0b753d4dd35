"""How the stable gradient carries a delay from one message to those that wait for it.

The true derivative of a start time goes through the senders' oscillations, and explodes along a
chain of messages. So the run sees each start as a constant, and afterwards a finish inherits the
gradient of the finishes that it waited for. No delay may then be counted in the run as well.

A *shift* is 0, with the gradient of a time.
"""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from difffabric.engine.clock import Time
from difffabric.engine.gradient import rings
from difffabric.engine.gradient.stable import SOFTNESS
from difffabric.engine.types import (
    Connections,
    PerConnection,
    PerMessage,
    Progress,
    Schedule,
    State,
)


def withhold(
    state: State, sent: PerConnection, ran_dry: Connections
) -> tuple[State, PerConnection]:
    """The same bytes, without the gradient of a message's last ones where the next message on
    its connection waits for it alone.

    A message that ends later takes more of its bottleneck from the others. But if the next one
    starts later by as much, they lose nothing. The message itself stays as late as it was.
    In a ring or at a barrier, the others have mostly ended before the next one starts.
    """
    assert state.senders.goes_on is not None
    late_bytes = (ran_dry & state.senders.goes_on) * (sent - stop_gradient(sent))
    messages = state.messages.replace(end_bytes=state.messages.end_bytes + late_bytes)
    return state.replace(messages=messages), sent - late_bytes


def inherited_finish_us(
    schedule: Schedule, start: Time, finish: Time, progress: Progress | None
) -> PerMessage:
    """The finishes, with their own gradient and that of their starts."""
    own_us, gate = finish.total_us, schedule.gate
    finish_us, start_us = stop_gradient((own_us, start.total_us))
    opened = stop_gradient(progress.opened) if progress else Time.of(jnp.zeros(1))
    earliest = Time.of(schedule.start_us) + schedule.start_residual_us
    waits = opened[gate if progress else 0] + schedule.gap_us - earliest >= 0
    due_us = jnp.where(waits, schedule.gap_us, schedule.start_us)
    due = due_us - stop_gradient(due_us)
    if not (progress and progress.behind is not None):
        return own_us + due
    waits &= schedule.gate_size[gate] > 0
    weight = _soft_maximum(schedule, start_us, finish_us, opened.total_us)
    return own_us + _start_shifts(schedule, waits, progress.behind, weight, own_us - finish_us, due)


def _soft_maximum(
    schedule: Schedule, start_us: PerMessage, finish_us: PerMessage, opened_us: Array
) -> Float[Array, " feed"]:
    """Each feed's share in the opening of its gate."""
    fed, scale_us = schedule.feed_gate, SOFTNESS * (finish_us - start_us).max() + 1e-3
    weight = jnp.exp(jnp.minimum(finish_us[schedule.feed_message] - opened_us[fed], 0) / scale_us)
    return weight / (jnp.zeros_like(opened_us).at[fed].add(weight)[fed] + 1e-30)


def _start_shifts(
    schedule: Schedule, waits: Array, behind: Array, weight: Array, own: PerMessage, due: PerMessage
) -> PerMessage:
    """Each message's is its gate's, and each gate's is the mean of its feeds' finishes.

    A message that was posted `behind` unsent bytes has their delay in its own shift already. It
    takes only the start's shift of the message before it.
    """
    count, feeding = len(own), schedule.feed_message
    before = jnp.zeros(count, int).at[schedule.sequence[1:]].set(schedule.sequence[:-1])
    source = jnp.where(behind, before, count + schedule.gate)
    messages = jnp.arange(count), source, 1.0 * (waits | behind), 2 * schedule.turn
    feeds = count + schedule.feed_gate, feeding, weight, 2 * schedule.turn[feeding] + 1
    *terms, turn = map(jnp.concatenate, zip(messages, feeds, strict=True))

    def add(shifts: Array, term: list[Array]) -> tuple[Array, None]:
        to, source, share = term
        shifts, (so_far, more) = rings.read(shifts, jnp.stack([to, source]))
        return rings.write(shifts, to[None], (so_far + share * more)[None]), None

    of_gates = jnp.zeros(len(schedule.gate_size)).at[schedule.feed_gate].add(weight * own[feeding])
    order, shifts = turn.argsort(), jnp.append(~behind * due, of_gates)
    return jax.lax.scan(add, shifts, [each[order] for each in terms])[0][:count]
