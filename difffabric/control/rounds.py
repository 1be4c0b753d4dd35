"""Rounds, which take the place of timers in laws that ACKs clock.

A round ends at the first ACK of data that was sent after it began, so queues stretch it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool

from difffabric.control.law import Feedback, PerConnection, RateLaw

if TYPE_CHECKING:
    from difffabric.control.setting import Setting

_NO_PACKETS = 1e-6


def hears_acks(feedback: Feedback) -> Bool[Array, " connection"]:
    return feedback.packets > _NO_PACKETS


def round_us(feedback: Feedback, rate_mbps: PerConnection) -> PerConnection:
    """A round trip, after the wait for the next packet: half the gap between two, on average."""
    gap_us = 8 * feedback.packet_bytes / rate_mbps
    return jnp.maximum(feedback.rtt_us + gap_us / 2, gap_us)


def rounds_in_step(feedback: Feedback, rate_mbps: PerConnection) -> PerConnection:
    """How many rounds a step holds, as a fraction, for a law that spreads its updates evenly."""
    return hears_acks(feedback) * feedback.elapsed_us / round_us(feedback, rate_mbps)


class Round(NamedTuple):
    opened: Bool[Array, " connection"]  # the first ACK ends no round, but opens one
    age_us: PerConnection  # until then, since the first byte was sent
    length_us: PerConnection  # as it seemed in the step before

    @classmethod
    def unopened(cls, like: PerConnection) -> Self:
        return cls(jnp.zeros(like.shape, bool), jnp.zeros_like(like), jnp.zeros_like(like))

    def advance(
        self, feedback: Feedback, rate_mbps: PerConnection
    ) -> tuple["Round", PerConnection]:
        """The round one step later, and how many ended in the step.

        While a queue grows, a round's age gains only slowly on its length, and an error in its
        start comes back magnified in its end. So the moment at which they meet is interpolated.
        """
        dt, length_us = feedback.elapsed_us, round_us(feedback, rate_mbps)
        age_us = self.age_us + dt * (self.opened | (self.age_us + feedback.sent_bytes > 0))
        over_us, short_us = age_us - length_us, jnp.maximum(self.length_us - self.age_us, 0)
        past_us = dt * jnp.maximum(over_us, 0) / (jnp.maximum(over_us, 1e-6) + short_us)
        ends = self.opened & hears_acks(feedback) & (over_us >= 0)
        ended = ends * (1 + jnp.floor(past_us / length_us))
        age_us = jnp.where(ends, past_us - (ended - 1) * length_us, age_us)

        first_us = jnp.where(self.age_us > 0, jnp.minimum(self.length_us, length_us), length_us)
        opens = ~self.opened & (age_us >= first_us)
        return Round(self.opened | opens, age_us - opens * first_us, length_us), ended


class AckClocked(RateLaw):
    """A law with no timers. It is given the `Setting` itself, and rests while it sends nothing."""

    fresh_rtt = independent = sleeps = knobs_by_nic = True

    def bounded(self, p: Setting, rate_mbps: PerConnection, feedback: Feedback) -> PerConnection:
        return jnp.minimum(jnp.maximum(rate_mbps, p.min_rate_mbps), feedback.line_mbps)

    def steady_us(
        self, p: Setting, s: Any, line_mbps: PerConnection, sending: Bool[Array, " connection"]
    ) -> PerConnection:
        return jnp.where(sending & (s.rate_mbps < 0.9999 * line_mbps), 0, jnp.inf)
