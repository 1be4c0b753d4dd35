"""HPCC (Li et al., SIGCOMM 2019), as its own ns-3 simulator runs it.

Switches stamp their load and queue on each packet. The sender scales a reference rate so that the
busiest hop runs at `target_utilization`. It does so at every ACK, but moves the reference only
once a round, so that cuts within a round do not compound.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from difffabric.control.knobs import KNOBS, Knob, borrowed
from difffabric.control.law import Feedback, Law, PerConnection, RateLaw, Values, usual_thresholds
from difffabric.control.rounds import AckClocked, Round, hears_acks, rounds_in_step

if TYPE_CHECKING:
    from difffabric.control.setting import Setting

# The defaults are those of HPCC's ns-3 simulator and its run script, for 100 Gb/s hosts.
# fmt: off
_KNOBS = (
    borrowed("ai_mbps", 40, "added to the rate in each round"),
    borrowed("min_rate_mbps", 1_000),
    borrowed("window", 1),
    Knob("target_utilization", "", 0.95, (0.01, 2), 0.001, (0.7, 1),
         "load at which the busiest hop is held"),
    Knob("max_stage", "", 0, (0, 1_000), 1, None,
         "additive rounds before the rate is scaled up"),
    Knob("fast_react", "", 1, (0, 1), 1, None, "1: react to every ACK; 0: once a round"),
)
# fmt: on


class State(NamedTuple):
    rate_mbps: PerConnection
    reference_mbps: PerConnection
    utilization: PerConnection  # the paper's U
    stage: PerConnection  # additive rounds in a row
    round: Round


class Hpcc(AckClocked):
    smooth = False
    telemetry = True
    knobs = tuple(knob for knob in _KNOBS if knob.name not in KNOBS)

    def init(self, p: Setting, line_mbps: PerConnection) -> State:
        zero = jnp.zeros_like(line_mbps)
        return State(line_mbps, line_mbps, zero + 1, zero, Round.unopened(zero))

    def react(self, p: Setting, s: State, feedback: Feedback) -> State:
        assert feedback.hops is not None
        hops, hears, base_us = feedback.hops, hears_acks(feedback), feedback.base_rtt_us
        busiest = (hops.load + hops.queue_us / base_us).max(axis=0)
        weight = hears * -jnp.expm1(-feedback.elapsed_us / base_us)
        utilization = s.utilization + weight * (busiest - s.utilization)

        scale = p["target_utilization"] / jnp.maximum(utilization, 1e-3)
        scales = (scale <= 1) | (s.stage >= p["max_stage"] - 0.5)
        rate_mbps = s.reference_mbps * jnp.where(scales, scale, 1) + p.ai_mbps
        rate_mbps = self.bounded(p, rate_mbps, feedback)

        round, ended = self.rounds(s, feedback)
        ended = jnp.minimum(ended, 1)  # a step brings one measurement, however many rounds it holds
        reference_mbps = s.reference_mbps + ended * (rate_mbps - s.reference_mbps)
        rate_mbps = reference_mbps + p["fast_react"] * (rate_mbps - reference_mbps)
        return State(
            rate_mbps=jnp.where(hears, rate_mbps, s.rate_mbps),
            reference_mbps=reference_mbps,
            utilization=utilization,
            stage=s.stage + ended * jnp.where(scales, -s.stage, 1),
            round=round,
        )

    def rounds(self, s: State, feedback: Feedback) -> tuple[Round, PerConnection]:
        return s.round.advance(feedback, s.rate_mbps)

    def steady_us(
        self, p: Setting, s: State, line_mbps: PerConnection, sending: Bool[Array, " connection"]
    ) -> PerConnection:
        """HPCC settles below line rate, and rests once its rate has met its reference."""
        settled = jnp.abs(s.rate_mbps - s.reference_mbps) <= 1e-6 * s.rate_mbps
        return jnp.where(sending & ~settled, 0, jnp.inf)

    def differentiable_form(self) -> RateLaw:
        return SmoothHpcc()


class SmoothHpcc(Hpcc):
    """Each step moves the reference by its share of a round."""

    smooth = mean_field = True

    def rounds(self, s: State, feedback: Feedback) -> tuple[Round, PerConnection]:
        return s.round, rounds_in_step(feedback, s.rate_mbps)


def _presets(host_gbps: float, never_kb: float) -> dict[str, Values]:
    usual = usual_thresholds(host_gbps) | {"ai_mbps": 10 * (host_gbps / 25)}
    return {"hpcc-int": usual, "hpcc-int-paper": usual | {"max_stage": 5}}


LAW = Law(
    knobs={knob.name: knob for knob in _KNOBS},
    forms={"sampled": Hpcc(), "smooth": SmoothHpcc()},
    presets=_presets,
    starts=({"target_utilization": 0.99, "ai_mbps": 200},),
    header_bytes=42,  # the telemetry of five hops
    ack_bytes=88,
)
