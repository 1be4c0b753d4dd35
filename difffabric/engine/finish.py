"""When a message ends: its last byte, and then that byte's ACK, are followed through the queues."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from difffabric.engine.indexing import once, take
from difffabric.engine.network import Network, Paths, PerPort, PerSlot, Scalar
from difffabric.engine.nic import Sent

_NOWHERE = -1


class LastByte(NamedTuple):
    hop: Int[Array, " slot"]  # along the round trip; one past its end once only wires remain
    ahead_us: PerSlot  # of its port's service before it leaves; past the end, until the finish

    @classmethod
    def none(cls, slots: int) -> "LastByte":
        return cls(jnp.full(slots, _NOWHERE, int), jnp.zeros(slots))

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
    network: Network,
    byte: LastByte,
    paths: Paths,
    sent: Sent,
    queues: tuple[PerPort, PerPort],
    service: PerPort,
    dt: Scalar,
) -> tuple[LastByte, Finished]:
    """`queues` are each port's bytes before and after the step; `service`, what it could send."""
    end, nowhere = len(paths.data) + len(paths.ack), network.ports - 1

    def onwards() -> LastByte:
        trip, speed = jnp.concatenate([paths.data, paths.ack]), network.speed * network.efficiency
        port = jnp.full_like(byte.hop, nowhere)
        for place, ports in enumerate(trip):
            port = jnp.where(byte.hop == place, ports, port)
        pace = jnp.where(port == nowhere, 1, take(service / (speed * dt), port))
        # From here on the clock counts from the end of this step: at 0 or less, the byte moves on.
        ahead_us = byte.ahead_us - pace * dt
        clock_us = jnp.where(ahead_us > 0, ahead_us, ahead_us / jnp.maximum(pace, 1e-6))
        clock_us = jnp.where(sent.last, sent.last_us - dt, clock_us)
        hop, clock_us = once((jnp.where(sent.last, 0, byte.hop), clock_us))
        first, under_way = hop, hop != _NOWHERE
        # Bytes that join a queue later in the step are behind the last one.
        before_us, after_us = (take(queue / speed, trip[1:]) for queue in queues)
        wait_us = after_us + (after_us - before_us) * jnp.clip(clock_us / dt, -1, 0)
        for place, delay_us in enumerate([*wait_us, paths.rtt_us]):
            moves = under_way & (first <= place) & (clock_us <= 0)
            hop, clock_us = hop + moves, clock_us + jnp.where(moves, delay_us, 0)
        return LastByte(hop, jnp.where(under_way, clock_us, 0))

    byte = jax.lax.cond((sent.last | byte.under_way).any(), onwards, lambda: byte)
    done = (byte.hop == end) & (byte.ahead_us <= network.step_us)
    return byte.without(done), Finished(done, byte.ahead_us)
