"""The fluid model of the DCQCN paper (Zhu et al., SIGCOMM 2015), for comparison.

It takes each event's rate from the present marking probability, as if that had always held.
"""

from typing import NamedTuple

import jax.numpy as jnp

from difffabric.control.dcqcn.parameters import Dcqcn, Parameters
from difffabric.control.dcqcn.smooth import cnp_chance, per_gap
from difffabric.control.law import Feedback, PerConnection


class State(NamedTuple):
    rate_mbps: PerConnection
    target_mbps: PerConnection
    alpha: PerConnection


class Classic(Dcqcn):
    mean_field = True

    def init(self, p: Parameters, line_mbps: PerConnection) -> State:
        return State(line_mbps, line_mbps, jnp.zeros_like(line_mbps) + p.first_alpha)

    def react(self, p: Parameters, s: State, feedback: Feedback) -> State:
        dt = feedback.elapsed_us
        cuts = jnp.minimum(cnp_chance(p, feedback, p.cut_us) * dt / p.cut_us, 1)
        marks = -feedback.packets * jnp.log1p(-0.9999 * feedback.marked)
        events = rising = jnp.zeros_like(marks)
        counters = [dt / p.increase_us] + [
            feedback.sent_bytes / p.increase_bytes
        ] * p.nic.byte_counter
        for periods in counters:
            marks_a_period = marks / (periods + 1e-9)
            fired = periods * per_gap(marks_a_period, marks_a_period)
            events += fired
            rising += fired * jnp.exp(-p.recovery_steps * marks_a_period)
        gap_mbps = s.target_mbps - s.rate_mbps
        rate_mbps = s.rate_mbps * (1 - cuts * s.alpha / 2) + jnp.minimum(events / 2, 1) * gap_mbps
        # Alpha rests until the first cut, as a NIC's timer does.
        pull = -jnp.expm1(dt / p.alpha_us * p.log_keep) * (s.rate_mbps < feedback.line_mbps)
        return State(
            rate_mbps=jnp.maximum(rate_mbps, p.floor_mbps),
            target_mbps=jnp.minimum(
                s.target_mbps - cuts * gap_mbps + rising * p.ai_mbps, feedback.line_mbps
            ),
            alpha=s.alpha + pull * (cnp_chance(p, feedback, p.alpha_us) - s.alpha),
        )
