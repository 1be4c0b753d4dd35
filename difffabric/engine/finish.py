"""When a message ends: its last byte, and then that byte's ACK, are followed through the queues."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from difffabric.engine.network import Paths, PerPort, PerSlot, Scalar, take
from difffabric.engine.nic import Sent

_NOWHERE = -1


class LastByte(NamedTuple):
    hop: Int[Array, " slot"]  # along the round trip; one past its end once only wires remain
    ahead_us: PerSlot  # of its port's service before it leaves; past the end, until the finish

    @classmethod
    def none(cls, slots: int) -> "LastByte":
        return cls(jnp.full(slots, _NOWHERE), jnp.zeros(slots))

    @property
    def under_way(self) -> Bool[Array, " slot"]:
        return self.hop != _NOWHERE

    def without(self, slots: Bool[Array, " slot"]) -> "LastByte":
        return self._replace(hop=jnp.where(slots, _NOWHERE, self.hop))


class Finished(NamedTuple):
    """The slots whose messages end by the end of the next step. They are free at once, so that
    what waits for them can start on time.
    """

    slots: Bool[Array, " slot"]
    after_us: PerSlot  # when they end, from now


def follow(
    byte: LastByte,
    paths: Paths,
    sent: Sent,
    wait_us: PerPort,
    open_share: PerPort,
    dt: Scalar,
    step_us: Scalar,
) -> tuple[LastByte, Finished]:
    """`wait_us` is each port's queue over its full speed, and `open_share` what it had of that."""
    trip = jnp.concatenate([paths.data, paths.ack])
    end, nowhere = len(trip), len(wait_us) - 1
    port = jnp.where(jnp.arange(end)[:, None] == byte.hop, trip, nowhere).min(axis=0)
    pace = jnp.where(port == nowhere, 1, take(open_share, port))
    # From here on the clock counts from the end of this step: at 0 or less, the byte moves on.
    ahead_us = byte.ahead_us - pace * dt
    clock_us = jnp.where(ahead_us > 0, ahead_us, ahead_us / jnp.maximum(pace, 1e-6))
    clock_us = jnp.where(sent.last, sent.last_us - dt, clock_us)
    hop = jnp.where(sent.last, 0, byte.hop)
    for place, delay_us in enumerate([*take(wait_us, trip[1:]), paths.rtt_us]):
        moves = (hop == place) & (clock_us <= 0)
        hop, clock_us = hop + moves, clock_us + moves * delay_us
    done = (hop == end) & (clock_us <= step_us)
    after = LastByte(hop, jnp.where(hop == _NOWHERE, 0, clock_us)).without(done)
    return after, Finished(done, clock_us)
