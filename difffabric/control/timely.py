"""TIMELY (Mittal et al., SIGCOMM 2015), as HPCC's ns-3 simulator runs it.

Once a round it looks at one round-trip time. Below `t_low_us` the rate rises, above `t_high_us` it
is cut, and between the two it follows the round trip's gradient.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from difffabric.control.knobs import KNOBS, Knob, borrowed
from difffabric.control.law import Feedback, Law, PerConnection, RateLaw, Values, usual_thresholds
from difffabric.control.rounds import AckClocked, Round

if TYPE_CHECKING:
    from difffabric.control.setting import Setting

_PLAIN_INCREASES = 5  # in a row, before the hyper step
_SOFTNESS = 0.02  # the smooth form blurs a threshold over this share of its scale

_DELAY = (0.1, 1e6)
# The defaults are those of HPCC's ns-3 simulator and its run script, for 100 Gb/s hosts.
# fmt: off
_KNOBS = (
    borrowed("ai_mbps", 100, "increase in each of five rounds in a row", search=(20, 5_000)),
    borrowed("hai_mbps", 500, "increase in each round after those"),
    borrowed("min_rate_mbps", 1_000),
    borrowed("window", 0),
    Knob("t_low_us", "us", 50, _DELAY, 0.1, (5, 200), "round trip below which the rate rises"),
    Knob("t_high_us", "us", 500, _DELAY, 0.1, (20, 1_000), "round trip above which it is cut"),
    Knob("beta", "", 0.8, (0.01, 1), 0.01, (0.05, 1), "gain of a cut"),
    Knob("rtt_gain", "", 0.875, (0.001, 1), 0.001, (0.02, 1),
         "weight of the newest round in the round trip's gradient"),
    Knob("min_rtt_us", "us", 20, _DELAY, 0.1, (5, 200),
         "rise of the round trip that counts as a gradient of 1"),
)
# fmt: on


class State(NamedTuple):
    rate_mbps: PerConnection
    round: Round
    step_rtt_us: PerConnection  # in the step before
    last_rtt_us: PerConnection  # when the last round ended
    rtt_diff_us: PerConnection
    increases: PerConnection  # since the last cut


class Timely(AckClocked):
    smooth = False
    knobs = tuple(knob for knob in _KNOBS if knob.name not in KNOBS)

    def init(self, p: Setting, line_mbps: PerConnection) -> State:
        zero = jnp.zeros_like(line_mbps)
        return State(line_mbps, Round.unopened(zero), zero, zero, zero, zero)

    def react(self, p: Setting, s: State, feedback: Feedback) -> State:
        round, ended = s.round.advance(feedback, s.rate_mbps)
        # The round ended within the step, and its ACK's round trip lies between two steps'.
        since = jnp.minimum(round.age_us / feedback.elapsed_us, 1)
        rtt_us = feedback.rtt_us + since * (s.step_rtt_us - feedback.rtt_us)
        diff_us = s.rtt_diff_us + p["rtt_gain"] * (rtt_us - s.last_rtt_us - s.rtt_diff_us)

        gradient = diff_us / p["min_rtt_us"]
        late = self.positive(rtt_us / p["t_low_us"] - 1)
        too_late = self.positive(rtt_us / p["t_high_us"] - 1)
        cut = late * (too_late + (1 - too_late) * self.positive(gradient))
        excess = too_late * (1 - p["t_high_us"] / jnp.maximum(rtt_us, 1e-3))
        excess += (1 - too_late) * gradient
        step_mbps = jnp.where(s.increases < _PLAIN_INCREASES, p.ai_mbps, p.hai_mbps)
        rate_mbps = s.rate_mbps * (1 - cut * jnp.clip(p["beta"] * excess, 0, 1))
        rate_mbps += (1 - cut) * ended * step_mbps

        ends = ended > 0
        return State(
            rate_mbps=jnp.where(ends, self.bounded(p, rate_mbps, feedback), s.rate_mbps),
            round=round,
            step_rtt_us=feedback.rtt_us,
            last_rtt_us=jnp.where(ends | ~s.round.opened, rtt_us, s.last_rtt_us),
            rtt_diff_us=jnp.where(ends, diff_us, s.rtt_diff_us),
            increases=jnp.where(ends, (cut < 0.5) * (s.increases + ended), s.increases),
        )

    def positive(self, value: PerConnection) -> PerConnection:
        return (value > 0).astype(float)

    def differentiable_form(self) -> RateLaw:
        return SmoothTimely()


class SmoothTimely(Timely):
    """The same rounds, with each choice between two cases blurred into a mix of them."""

    smooth = mean_field = True

    def positive(self, value: PerConnection) -> PerConnection:
        return jax.nn.sigmoid(value / _SOFTNESS)


def _presets(host_gbps: float, never_kb: float) -> dict[str, Values]:
    usual = usual_thresholds(host_gbps) | {"ai_mbps": host_gbps, "hai_mbps": 5 * host_gbps}
    return {"timely": usual, "timely-window": usual | {"window": 1}}


LAW = Law(
    knobs={knob.name: knob for knob in _KNOBS},
    forms={"sampled": Timely(), "smooth": SmoothTimely()},
    presets=_presets,
    starts=({"t_low_us": 15, "t_high_us": 100, "beta": 0.3, "ai_mbps": 500, "hai_mbps": 2000},),
    header_bytes=8,  # a timestamp
)
