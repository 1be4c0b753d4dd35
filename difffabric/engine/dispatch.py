"""The message graph as a source of orders: when a slot finishes, who may start?"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from difffabric.engine.finish import Finished
from difffabric.engine.indexing import take
from difffabric.engine.network import Paths, PerSlot, Scalar
from difffabric.engine.schedule import Schedule
from difffabric.engine.state import Orders

PerMessage = Float[Array, " message"]
NOT_YET = -1.0


class Progress(NamedTuple):
    message: Int[Array, " slot"]  # in flight, or next
    waiting: Bool[Array, " slot"]  # it has not been ordered yet
    late_us: PerSlot  # it was ordered this long after its time, which its finish gets back
    missing: Int[Array, " gate"]
    opened_us: Float[Array, " gate"]
    pooled: Int[Array, ""]  # how many of the pool have had a slot
    crowded: Bool[Array, ""]  # one of them found none in time
    start_us: PerMessage
    finish_us: PerMessage

    @classmethod
    def before(cls, schedule: Schedule) -> "Progress":
        slots, not_yet = len(schedule.first), jnp.full_like(schedule.bytes, NOT_YET)
        return cls(
            message=schedule.first,
            waiting=jnp.ones(slots, bool),
            late_us=jnp.zeros(slots),
            missing=schedule.gate_size,
            opened_us=jnp.zeros(len(schedule.gate_size)),
            pooled=jnp.zeros((), int),
            crowded=jnp.zeros((), bool),
            start_us=not_yet,
            finish_us=not_yet,
        )


def note_finishes(
    schedule: Schedule, progress: Progress, finished: Finished, now_us: Scalar
) -> tuple[Progress, PerSlot]:
    """Tell the gates, and move each finished slot on. Also: from when each slot is free."""
    none, no_gate = schedule.messages, len(schedule.gate_size) - 1
    finish_us = jnp.where(finished.slots, now_us + finished.after_us - progress.late_us, 0)
    done = jnp.where(finished.slots, progress.message, none)
    gates = take(schedule.feeds, done)
    message = jnp.where(finished.slots, take(schedule.successor, done), progress.message)
    progress = progress._replace(
        finish_us=progress.finish_us.at[done].add(finished.slots * (finish_us - NOT_YET)),
        missing=progress.missing.at[gates].add(-1 * (gates != no_gate)),
        opened_us=progress.opened_us.at[gates].max(finish_us * (gates != no_gate)),
        waiting=progress.waiting | finished.slots,
        message=message,
    )
    if len(schedule.pool) == 1:
        return progress, finish_us
    free = message == none
    drawn = schedule.pool[
        jnp.minimum(progress.pooled + jnp.cumsum(free) - 1, len(schedule.pool) - 1)
    ]
    due_us = take(schedule.start_us + schedule.gap_us, drawn)
    return progress._replace(
        message=jnp.where(free, drawn, message),
        pooled=jnp.minimum(progress.pooled + free.sum(), len(schedule.pool)),
        crowded=progress.crowded | (free & (drawn != none) & (due_us < finish_us)).any(),
    ), jnp.where(free, 0, finish_us)


def order_starts(
    schedule: Schedule,
    paths: Paths,
    progress: Progress,
    free_us: PerSlot,
    now_us: Scalar,
    exact: bool,
) -> tuple[Progress, Orders]:
    """Order every message whose gate has opened. Unless `exact`, its start has no gradient."""
    message, none = progress.message, schedule.messages
    gate = take(schedule.gate, message)
    start = progress.waiting & (message != none) & (take(progress.missing, gate) == 0)
    start_us = take(progress.opened_us, gate) + take(schedule.gap_us, message)
    start_us = jnp.maximum(jnp.maximum(start_us, take(schedule.start_us, message)), free_us)
    start_us = start_us if exact else jax.lax.stop_gradient(start_us)
    progress = progress._replace(
        waiting=progress.waiting & ~start,
        late_us=jnp.where(start, jnp.maximum(now_us - start_us, 0), progress.late_us),
        start_us=progress.start_us.at[message].add(start * (start_us - NOT_YET)),
    )
    return progress, Orders(
        start=start,
        bytes=take(schedule.bytes, message),
        wait_us=start_us - now_us,
        fresh=take(schedule.fresh, message),
        paths=paths.take(message),
    )
