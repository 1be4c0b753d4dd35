"""Stage 1, share the NIC: each connection sends at its rate, or its turn's worth of the port."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from difffabric.engine.indexing import once, take, total_by
from difffabric.engine.network import MBPS_PER_BYTE_PER_US, Network, Paths, PerPort, PerSlot, Scalar

_MOST_STRETCH = 1e3


class Senders(NamedTuple):
    sending: Bool[Array, " slot"]  # has a message that has not all left, or not yet begun
    wait_us: PerSlot  # until it begins
    left_bytes: PerSlot
    owed_bytes: PerSlot  # sent, but lost to rounding from a large `left_bytes`
    rate: PerSlot  # in the last step
    turn: PerPort  # the rate that waiting for its turn alone would leave a connection

    @classmethod
    def idle(cls, network: Network, slots: int) -> "Senders":
        zero = jnp.zeros(slots)
        return cls(jnp.zeros(slots, bool), zero, zero, zero, zero, network.speed)


class Sent(NamedTuple):
    bytes: PerSlot
    last: Bool[Array, " slot"]  # the message's last byte was among them
    last_us: PerSlot  # when it left, from the start of the step
    port_bytes: PerPort
    open_share: PerPort  # of the step, in which no pause held the NIC back


def paced_rate(
    network: Network,
    paths: Paths,
    rate_mbps: PerSlot,
    window: Scalar,
    queued_bytes: PerSlot,
    ack_us: PerSlot,
) -> PerSlot:
    """The law's rate, less what the window holds back. `ack_us` is the round trip of a byte
    outside the data's queues, so `queued_bytes` + rate × `ack_us` are unacknowledged.
    """
    share = jnp.minimum(rate_mbps / paths.line_mbps, 1)
    rate = share * paths.line_mbps / MBPS_PER_BYTE_PER_US * (1 + paths.speedup * share)
    window_bytes = paths.window_bytes * jnp.where(network.window_scales, share, 1)
    window_bytes = jnp.maximum(window_bytes, network.payload_bytes + network.header_bytes)
    allowed = window_bytes / (ack_us + 1e-6) - queued_bytes / jnp.maximum(ack_us, network.step_us)
    return once(rate - window * (rate - jnp.clip(allowed, 0, rate)))


def share(
    senders: Senders, paths: Paths, paced: PerSlot, spare: PerPort, room: PerPort, dt: Scalar
) -> tuple[Senders, Sent]:
    """`spare` is the bytes that each port could send in this step, and `room` what PFC allows."""
    nic, ports = paths.data[0], len(spare)
    active_us = senders.sending * jnp.clip(dt - senders.wait_us, 0, dt)
    turn = take(senders.turn, nic)
    # Pacing earns no credit: a slow connection also waits, on average, half a round for its turn.
    claim = once(jnp.minimum(turn, paced * turn / (turn + paced / 2)))

    def exceptions() -> tuple[PerPort, PerPort]:
        """A NIC may have nothing to send for the first part of the step, or be paused for part."""
        usable = spare * jnp.zeros(ports).at[nic].max(active_us / dt)
        offered = jnp.minimum(total_by(nic, paced * active_us, ports), usable)
        return usable, jnp.where(room < offered, room / jnp.maximum(offered, 1e-3), 1)

    usable, open_share = jax.lax.cond(
        ((active_us > 0) & (active_us < dt)).any() | (room < spare).any(),
        exceptions,
        lambda: (spare, jnp.ones(ports)),
    )
    claimed = total_by(nic, claim * active_us, ports)
    stretch = jnp.where(claimed > 0, usable / (claimed + 1e-3), _MOST_STRETCH)
    rate = once(jnp.minimum(paced, claim * take(stretch, nic)) * take(open_share, nic))

    left_bytes = senders.left_bytes - senders.owed_bytes
    last = (active_us > 0) & (rate * active_us >= left_bytes)
    sent = once(jnp.where(last, left_bytes, rate * active_us))
    remaining = senders.left_bytes - (sent + senders.owed_bytes)
    last_us = senders.wait_us + jnp.where(last, left_bytes, 0) / jnp.maximum(rate, 1e-3)
    after = Senders(
        sending=senders.sending & ~last,
        wait_us=jnp.maximum(senders.wait_us - dt, 0),
        left_bytes=remaining,
        owed_bytes=(sent + senders.owed_bytes) - (senders.left_bytes - remaining),
        rate=sent / dt,
        turn=jnp.clip(senders.turn * jnp.minimum(stretch, _MOST_STRETCH), 1, 4 * spare / dt + 1),
    )
    return after, Sent(sent, last, last_us, total_by(nic, sent, ports), open_share)
