"""DCQCN in expectation: the sampled law with chances for its flags, so that it has a gradient."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy.constants import golden_ratio
from scipy.special import ndtri

from difffabric.control.dcqcn.parameters import Parameters
from difffabric.control.law import Feedback, PerConnection, RateLaw
from difffabric.control.nic import Behaviours
from difffabric.control.setting import Setting
from difffabric.fusion import fusion_barrier

PHASES = 4  # of the increase timer
RIPE = 0.7  # the share of the timer before which it never fires; one value, tried on four cases
LUCK_US = 1000.0  # over which a connection's cuts are counted; docs/gradients.md says why


class State(NamedTuple):
    rate_mbps: PerConnection
    target_mbps: PerConnection
    alpha: PerConnection  # given that a CNP has come
    notified: PerConnection  # the chance that one has
    cut_due: PerConnection  # the chance that one comes within a decrease interval
    phase: list[PerConnection]  # the chance that the increase timer is in each phase
    stage: list[PerConnection]  # that chance times the increases since the last cut
    risen: PerConnection  # the chance that there has been an increase since the last cut
    age_us: PerConnection  # the mean time since the last cut
    recent_cuts: PerConnection  # in about the last `LUCK_US`
    byte_stage: PerConnection  # ConnectX only


class Smooth(RateLaw):
    def configure(self, setting: Setting, nic: Behaviours) -> Parameters:
        return Parameters.of(setting, nic)

    def init(self, p: Parameters, line_mbps: PerConnection) -> State:
        zero = jnp.zeros_like(line_mbps)
        phases = [zero] * PHASES
        alpha = zero + p.first_alpha
        return State(line_mbps, line_mbps, alpha, zero, zero, phases, phases, *[zero] * 4)

    def react(self, p: Parameters, s: State, feedback: Feedback) -> State:
        dt = feedback.elapsed_us
        feedback = feedback._replace(packets=feedback.packets * luck(s.recent_cuts))
        first = (1 - s.notified) * cnp_chance(p, feedback, dt)
        aim = cnp_chance(p, feedback, p.alpha_us)
        alpha = s.alpha - s.notified * (aim - s.alpha) * jnp.expm1(dt / p.alpha_us * p.log_keep)
        # A CNP waits half an interval for its cut, on average.
        lag = jnp.minimum(2 * dt / (p.cut_us + dt), 1)
        due = s.cut_due + lag * (cnp_chance(p, feedback, p.cut_us) - s.cut_due)
        due, cut = fusion_barrier((due, jnp.minimum(due * dt / p.cut_us, 1)))

        # Cuts slow the timer's phases by just so much that steady cuts give the true rate of
        # increases. Periodic cuts leave fewer long gaps than random ones would.
        periods = p.increase_us / p.cut_us
        regular = -jnp.log1p(-0.99 * due) - 0.99 * due
        hazard = due * periods + regular * jnp.maximum(periods - 0.5, 0)
        pace = per_gap(due * periods / PHASES, hazard / PHASES) * PHASES / p.increase_us
        moves = fusion_barrier(jnp.minimum(pace * dt, 1))
        # After a burst of cuts no timer fires early, though some of its phases have run ahead.
        age_us = (s.age_us + dt) * (1 - cut)
        ripe = jnp.clip(((age_us + dt) * (cut / dt + 1 / p.increase_us) - RIPE) / (1 - RIPE), 0, 1)
        phase, events = _advanced(s.phase, cut, moves, ripe)
        stage, event_stage = _advanced(s.stage, cut, moves, ripe)
        phase[0], stage[0] = phase[0] + cut, stage[0] + events
        risen = s.risen * (1 - cut)
        risen += events / (1 + event_stage / (events + 1e-12))

        at_stage = event_stage / (events + 1e-12)
        rising, hyper = _beyond(at_stage, p.recovery_steps), _beyond(at_stage, p.recovery_steps + 1)
        all_events, byte_stage = events, s.byte_stage
        if p.nic.byte_counter:
            counted = s.notified * feedback.sent_bytes / p.increase_bytes
            spacing = cut / (counted + 1e-9)
            byte_events = counted * per_gap(spacing, spacing)
            byte_stage = s.byte_stage * (1 - cut) + byte_events
            rising = 1 - (1 - rising) * (1 - _beyond(byte_stage, p.recovery_steps))
            hyper *= _beyond(byte_stage, p.recovery_steps + 1)
            all_events = events + byte_events

        all_events, rising, hyper = fusion_barrier((all_events, rising, hyper))
        clamped = cut * (p.clamp + (1 - p.clamp) * jnp.minimum(risen, 1))
        target_mbps = s.target_mbps + clamped * (s.rate_mbps - s.target_mbps)
        target_mbps += all_events * ((rising - hyper) * p.ai_mbps + hyper * p.hai_mbps)
        target_mbps = fusion_barrier(jnp.minimum(target_mbps, feedback.line_mbps))
        taken = due * jnp.minimum(alpha * p.cut_gain, 1 - p.least_kept)
        rate_mbps = s.rate_mbps * jnp.exp(dt / p.cut_us * jnp.log1p(-taken))
        # Increases act on the logarithm too: a few great leaps would lift a plain mean far above
        # the rate that most senders have.
        leap = jnp.log((1 + target_mbps / rate_mbps) / 2)
        rate_mbps *= jnp.exp(jnp.minimum(all_events, 1) * leap)
        if p.nic.connectx:
            drop = first * (p.first_mbps > 0) * jnp.maximum(feedback.line_mbps - p.first_mbps, 0)
            rate_mbps, target_mbps = rate_mbps - drop, target_mbps - drop
        return State(
            rate_mbps=jnp.maximum(rate_mbps, p.floor_mbps),
            target_mbps=target_mbps,
            alpha=alpha,
            notified=s.notified + first,
            cut_due=due,
            phase=phase,
            stage=stage,
            risen=risen,
            age_us=age_us,
            recent_cuts=s.recent_cuts * jnp.exp(-dt / LUCK_US) + cut,
            byte_stage=byte_stage,
        )

    def steady_us(
        self, p: Parameters, s: State, line_mbps: PerConnection, sending: Bool[Array, " connection"]
    ) -> PerConnection:
        until_us = jnp.where(s.rate_mbps >= 0.9999 * line_mbps, jnp.inf, p.increase_us / PHASES)
        return jnp.where(s.cut_due > 1e-6, 0, until_us)


def cnp_chance(p: Parameters, feedback: Feedback, period_us: Float[Array, ""]) -> PerConnection:
    """The chance of a CNP within a period, were packets and marks to go on as in this step."""
    packets, log_unmarked = feedback.cnp_chances()
    packets *= period_us / feedback.elapsed_us
    chance = jnp.minimum(packets, 1) * (1 - jnp.exp(jnp.maximum(packets, 1) * log_unmarked))
    return chance * period_us / jnp.maximum(p.gap_us, period_us) if p.nic.limits_cnps else chance


def per_gap(cuts: PerConnection, hazard: PerConnection) -> PerConnection:
    """Events in one period of a timer that `cuts` restart, and that survives with e^-hazard."""
    return (cuts + 1e-4) / jnp.expm1(jnp.minimum(hazard, 30) + 1e-4)


def luck(cuts: PerConnection) -> PerConnection:
    """A factor on each connection's chances of a CNP. A run ends with its unluckiest sender.

    Of n expected cuts, a sender gets n + z √n, with a normal z. Each connection keeps one quantile
    z, so its cuts come faster by a share of z / 2√n.
    """
    evenly_spread = (np.arange(len(cuts)) / golden_ratio + 0.5) % 1
    return jnp.exp(ndtri(evenly_spread.clip(0.002, 0.998)) / (2 * jnp.sqrt(cuts + 0.5)))


def _advanced(
    by_phase: list[PerConnection], cut: PerConnection, moves: PerConnection, ripe: PerConnection
) -> tuple[list[PerConnection], PerConnection]:
    """Of what no cut took, a share moves on to the next phase. Also: what left the last one."""
    kept = [each * (1 - cut) for each in by_phase]
    out = [*(moves * each for each in kept[:-1]), moves * ripe * kept[-1]]
    return [each + (out[i - 1] - out[i]) for i, each in enumerate(kept)], out[-1]


def _beyond(mean_stage: PerConnection, steps: Float[Array, ""]) -> PerConnection:
    """The chance of a stage of `steps` or more. Random cuts make stages geometric."""
    return jnp.exp(steps * jnp.log((mean_stage + 1e-6) / (mean_stage + 1)))
