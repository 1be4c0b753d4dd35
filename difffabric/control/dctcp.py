"""DCTCP (Alizadeh et al., SIGCOMM 2010), on a rate, as HPCC's ns-3 simulator runs it.

Alpha follows the share of marked ACKs. One mark cuts the rate by alpha / 2, and the next cut waits
a round. A round that ends with no cut to wait for adds `ai_mbps`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp

from difffabric.control.knobs import borrowed
from difffabric.control.law import Feedback, Law, PerConnection, RateLaw, Values
from difffabric.control.rounds import AckClocked, Round, hears_acks, round_us, rounds_in_step

if TYPE_CHECKING:
    from difffabric.control.setting import Setting

# The defaults are those of HPCC's ns-3 simulator and its run script, for 100 Gb/s hosts.
# fmt: off
_KNOBS = (
    borrowed("g", 1 / 16, "weight of the newest round in alpha", search=(1 / 256, 1 / 2)),
    borrowed("ai_mbps", 615, "increase after a round with no cut", search=(20, 5_000)),
    borrowed("min_rate_mbps", 1_000),
    borrowed("kmin_kb", 300),
    borrowed("kmax_kb", 300, search=(10, 1_600)),
    borrowed("pmax", 1),
    borrowed("window", 1),
)
# fmt: on


class State(NamedTuple):
    rate_mbps: PerConnection
    alpha: PerConnection
    round: Round
    packets: PerConnection  # acknowledged in this round
    marks: PerConnection  # among them
    since_cut_us: PerConnection


class Dctcp(AckClocked):
    smooth = False

    def init(self, p: Setting, line_mbps: PerConnection) -> State:
        zero = jnp.zeros_like(line_mbps)
        return State(line_mbps, zero + 1, Round.unopened(zero), zero, zero, zero + jnp.inf)

    def react(self, p: Setting, s: State, feedback: Feedback) -> State:
        dt, length_us = feedback.elapsed_us, round_us(feedback, s.rate_mbps)
        round, ended = s.round.advance(feedback, s.rate_mbps)
        packets = s.packets + feedback.packets
        marks = s.marks + feedback.packets * feedback.marked
        alpha = updated_alpha(p, s.alpha, marks / jnp.maximum(packets, 1e-9), ended)

        free_us = s.since_cut_us + dt - length_us  # since the last cut's hold ended
        marked = hears_acks(feedback) & (feedback.uniform < any_mark(feedback, feedback.packets))
        cut = marked & (free_us >= 0)
        rate_mbps = jnp.where(cut, s.rate_mbps * (1 - alpha / 2), s.rate_mbps)
        rate_mbps += ((free_us >= 0) & ~cut) * ended * p.ai_mbps
        return State(
            rate_mbps=self.bounded(p, rate_mbps, feedback),
            alpha=alpha,
            round=round,
            packets=(ended == 0) * packets,
            marks=(ended == 0) * marks,
            since_cut_us=jnp.where(cut, jnp.minimum(free_us, dt), s.since_cut_us + dt),
        )

    def differentiable_form(self) -> RateLaw:
        return SmoothDctcp()


class SmoothState(NamedTuple):
    rate_mbps: PerConnection
    alpha: PerConnection


class SmoothDctcp(AckClocked):
    """Each step takes its share of a round's expected cut and increase."""

    mean_field = True

    def init(self, p: Setting, line_mbps: PerConnection) -> SmoothState:
        return SmoothState(line_mbps, jnp.ones_like(line_mbps))

    def react(self, p: Setting, s: SmoothState, feedback: Feedback) -> SmoothState:
        rounds = rounds_in_step(feedback, s.rate_mbps)
        alpha = updated_alpha(p, s.alpha, feedback.marked, rounds)
        cut = any_mark(feedback, feedback.packets / jnp.maximum(rounds, 1e-6))
        rate_mbps = s.rate_mbps * jnp.exp(jnp.minimum(rounds, 1) * jnp.log1p(-cut * alpha / 2))
        rate_mbps += rounds * (1 - cut) * p.ai_mbps
        return SmoothState(self.bounded(p, rate_mbps, feedback), alpha)


def updated_alpha(
    p: Setting, alpha: PerConnection, marked: PerConnection, rounds: PerConnection
) -> PerConnection:
    """Once a round: alpha <- (1 - g) alpha + g [the share of its ACKs that were marked]."""
    return marked + (alpha - marked) * jnp.exp(rounds * jnp.log1p(-0.999999 * p.g))


def any_mark(feedback: Feedback, packets: PerConnection) -> PerConnection:
    """The chance of a mark among so many packets, or on the one that so small a part is of."""
    log_unmarked = jnp.log(1 - 0.999999 * feedback.marked)
    return jnp.minimum(packets, 1) * -jnp.expm1(jnp.maximum(packets, 1) * log_unmarked)


def _presets(host_gbps: float, never_kb: float) -> dict[str, Values]:
    return {"dctcp": {"kmin_kb": 3 * host_gbps, "kmax_kb": 3 * host_gbps}}


LAW = Law(
    knobs={knob.name: knob for knob in _KNOBS},
    forms={"sampled": Dctcp(), "smooth": SmoothDctcp()},
    presets=_presets,
    starts=({"kmin_kb": 60, "kmax_kb": 60},),
)
