"""The stable gradient of a message's finish.

The exact one is that of the last byte alone, so it follows whatever the rate happened to be in one
step. The stable one is that of the mean arrival time of the message's last bytes. A byte that has
U bytes ahead of it, which are delivered at a rate r, arrives later by dU / r.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

import jax.numpy as jnp
from jax.lax import stop_gradient

from difffabric.engine.stages.messages import Finished, PerRow, Stage, undelivered_bytes
from difffabric.pytree import Pytree

if TYPE_CHECKING:
    from difffabric.engine.state import State

LAST_SHARE = 0.015  # of a message; docs/gradients.md says how it was chosen


class LastBytes(Pytree):
    count: PerRow  # 0 until the message's first step
    timed_share: PerRow  # of those, the share that arrived before its last step
    shift_us: PerRow  # 0, with the gradient of their arrival times

    @classmethod
    def none(cls, shape: tuple[int, ...]) -> Self:
        return cls(*[jnp.zeros(shape)] * 3)


def time_last_bytes(
    before: State, after: State, last: LastBytes, finished: Finished
) -> tuple[LastBytes, Finished]:
    """After a step: the same finishes, with the stable gradient."""
    was, now = undelivered_bytes(before), undelivered_bytes(after)
    under_way = after.messages.stage == Stage.SENDING
    from_bytes, to_bytes, dt = stop_gradient((was, now, after.now - before.now))
    count = jnp.where(last.count > 0, last.count, LAST_SHARE * jnp.maximum(from_bytes, 1))
    timed = under_way * (jnp.minimum(from_bytes, count) - jnp.minimum(to_bytes, count))
    # Of the step's time, the share in which its last bytes were arriving, or were held up.
    within = jnp.where(from_bytes <= count, 1, timed / jnp.maximum(from_bytes - to_bytes, 1e-3))
    ahead = (was + now - stop_gradient(was + now)) / 2
    timed_share = last.timed_share + timed / count
    shift_us = last.shift_us + under_way * within * dt / count * ahead

    exact_us = finished.after_us.reshape(count.shape)
    after_us = exact_us - timed_share * (exact_us - stop_gradient(exact_us)) + shift_us
    held = after.messages.stage != Stage.NONE
    last = LastBytes(held * count, held * timed_share, held * shift_us)
    return last, Finished.of_rows(finished.slots.reshape(count.shape), after_us)
