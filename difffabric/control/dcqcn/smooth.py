"""DCQCN in expectation: the sampled law with chances for its flags, so that it has a gradient."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy.special import ndtri

from difffabric.control.dcqcn.parameters import Dcqcn, Parameters
from difffabric.control.law import Feedback, PerConnection

PHASES = 4  # of the increase timer
EARLIEST = 0.7  # the share of the timer before which it never fires; one value, tried on four cases
RECENT_US = 1000.0  # over which a connection's cuts are counted; docs/gradients.md says why
_GOLDEN_RATIO = (1 + 5**0.5) / 2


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
    recent_cuts: PerConnection  # in about the last `RECENT_US`
    byte_stage: PerConnection  # ConnectX only


class Increases(NamedTuple):
    expected: PerConnection  # in this step
    rising: PerConnection  # the chance that one is past fast recovery
    hyper: PerConnection  # and past additive increase


class Smooth(Dcqcn):
    mean_field = True

    def init(self, p: Parameters, line_mbps: PerConnection) -> State:
        zero = jnp.zeros_like(line_mbps)
        phases = [zero] * PHASES
        alpha = zero + p.first_alpha
        return State(line_mbps, line_mbps, alpha, zero, zero, phases, phases, *[zero] * 4)

    def react(self, p: Parameters, s: State, feedback: Feedback) -> State:
        dt = feedback.elapsed_us
        feedback = feedback._replace(packets=feedback.packets * unevenness(s.recent_cuts))
        first = (1 - s.notified) * cnp_chance(p, feedback, dt)
        s = update_alpha(p, s, feedback)
        s, cut = check_cut_timer(p, s, feedback)
        s, increases = advance_increase_timer(p, s, cut, dt)
        if p.nic.byte_counter:
            s, increases = advance_byte_counter(p, s, cut, increases, feedback.sent_bytes)
        s = update_target(p, s, cut, increases, feedback.line_mbps)
        s = increase_rate(decrease_rate(p, s, dt), increases)
        rate_mbps, target_mbps = s.rate_mbps, s.target_mbps
        if p.nic.shapes_cuts:
            drop = first * (p.first_mbps > 0) * jnp.maximum(feedback.line_mbps - p.first_mbps, 0)
            rate_mbps, target_mbps = rate_mbps - drop, target_mbps - drop
        return s._replace(
            rate_mbps=jnp.maximum(rate_mbps, p.floor_mbps),
            target_mbps=target_mbps,
            notified=s.notified + first,
        )

    def steady_us(
        self, p: Parameters, s: State, line_mbps: PerConnection, sending: Bool[Array, " connection"]
    ) -> PerConnection:
        until_us = jnp.where(s.rate_mbps >= 0.9999 * line_mbps, jnp.inf, p.increase_us / PHASES)
        return jnp.where(s.cut_due > 1e-6, 0, until_us)


def update_alpha(p: Parameters, s: State, feedback: Feedback) -> State:
    """Every `alpha_interval_us`: alpha <- (1 - g) alpha + g [the chance that a CNP came]."""
    weight = -jnp.expm1(feedback.elapsed_us / p.alpha_us * p.log_keep)
    aim = cnp_chance(p, feedback, p.alpha_us)
    return s._replace(alpha=s.alpha + s.notified * (aim - s.alpha) * weight)


def check_cut_timer(p: Parameters, s: State, feedback: Feedback) -> tuple[State, PerConnection]:
    """The chance of a cut in this step. A CNP waits half an interval for its cut, on average."""
    dt = feedback.elapsed_us
    weight = jnp.minimum(2 * dt / (p.cut_us + dt), 1)
    due = s.cut_due + weight * (cnp_chance(p, feedback, p.cut_us) - s.cut_due)
    cut = jnp.minimum(due * dt / p.cut_us, 1)
    recent_cuts = s.recent_cuts * jnp.exp(-dt / RECENT_US) + cut
    return s._replace(cut_due=due, recent_cuts=recent_cuts, age_us=(s.age_us + dt) * (1 - cut)), cut


def advance_increase_timer(
    p: Parameters, s: State, cut: PerConnection, dt: Float[Array, ""]
) -> tuple[State, Increases]:
    """The timer is a row of phases, and a cut sends it back to the first.

    Cuts slow the phases by just so much that steady cuts give the true rate of increases. After a
    burst of cuts no timer fires early, though some of its phases have run ahead.
    """
    periods, due = p.increase_us / p.cut_us, s.cut_due
    # Periodic cuts leave fewer long gaps than random ones would.
    periodic = -jnp.log1p(-0.99 * due) - 0.99 * due
    hazard = due * periods + periodic * jnp.maximum(periods - 0.5, 0)
    phases_a_period = per_gap(due * periods / PHASES, hazard / PHASES) * PHASES
    moving = jnp.minimum(phases_a_period / p.increase_us * dt, 1)
    elapsed = (s.age_us + dt) * (cut / dt + 1 / p.increase_us)
    may_fire = jnp.clip((elapsed - EARLIEST) / (1 - EARLIEST), 0, 1)
    phase, fired = _advanced(s.phase, cut, moving, may_fire)
    stage, fired_stage = _advanced(s.stage, cut, moving, may_fire)
    phase[0], stage[0] = phase[0] + cut, stage[0] + fired
    at_stage = fired_stage / (fired + 1e-12)
    s = s._replace(phase=phase, stage=stage, risen=s.risen * (1 - cut) + fired / (1 + at_stage))
    return s, Increases(fired, *_beyond_recovery(p, at_stage))


def advance_byte_counter(
    p: Parameters, s: State, cut: PerConnection, by_timer: Increases, sent_bytes: PerConnection
) -> tuple[State, Increases]:
    """Fast recovery lasts until either count passes the threshold; hyper increase needs both."""
    counted = s.notified * sent_bytes / p.increase_bytes
    cuts_a_period = cut / (counted + 1e-9)
    fired = counted * per_gap(cuts_a_period, cuts_a_period)
    byte_stage = s.byte_stage * (1 - cut) + fired
    rising, hyper = _beyond_recovery(p, byte_stage)
    rising = 1 - (1 - by_timer.rising) * (1 - rising)
    increases = Increases(by_timer.expected + fired, rising, by_timer.hyper * hyper)
    return s._replace(byte_stage=byte_stage), increases


def update_target(
    p: Parameters, s: State, cut: PerConnection, increases: Increases, line_mbps: PerConnection
) -> State:
    """At a cut, target <- rate, if clamped or if the rate has risen. At an increase it rises by 0,
    `ai_mbps` or `hai_mbps`.
    """
    expected, rising, hyper = increases
    clamped = cut * (p.clamp + (1 - p.clamp) * jnp.minimum(s.risen, 1))
    target_mbps = s.target_mbps + clamped * (s.rate_mbps - s.target_mbps)
    target_mbps += expected * ((rising - hyper) * p.ai_mbps + hyper * p.hai_mbps)
    return s._replace(target_mbps=jnp.minimum(target_mbps, line_mbps))


def decrease_rate(p: Parameters, s: State, dt: Float[Array, ""]) -> State:
    """In each decrease interval with a CNP: rate <- rate (1 - alpha / 2)."""
    taken = s.cut_due * jnp.minimum(s.alpha * p.cut_gain, 1 - p.least_kept)
    return s._replace(rate_mbps=s.rate_mbps * jnp.exp(dt / p.cut_us * jnp.log1p(-taken)))


def increase_rate(s: State, increases: Increases) -> State:
    """rate <- (rate + target) / 2, on the logarithm: a few great increases would lift a plain mean
    far above the rate that most senders have.
    """
    log_factor = jnp.log((1 + s.target_mbps / s.rate_mbps) / 2)
    return s._replace(
        rate_mbps=s.rate_mbps * jnp.exp(jnp.minimum(increases.expected, 1) * log_factor)
    )


def cnp_chance(p: Parameters, feedback: Feedback, period_us: Float[Array, ""]) -> PerConnection:
    """The chance of a CNP within a period, were packets and marks to go on as in this step."""
    packets, log_unmarked = feedback.cnp_chances()
    packets *= period_us / feedback.elapsed_us
    chance = jnp.minimum(packets, 1) * (1 - jnp.exp(jnp.maximum(packets, 1) * log_unmarked))
    return chance * period_us / jnp.maximum(p.gap_us, period_us) if p.nic.limits_cnps else chance


def per_gap(cuts: PerConnection, hazard: PerConnection) -> PerConnection:
    """Events in one period of a timer that `cuts` restart, and that survives with e^-hazard."""
    return (cuts + 1e-4) / jnp.expm1(jnp.minimum(hazard, 30) + 1e-4)


def unevenness(cuts: PerConnection) -> PerConnection:
    """A factor on each connection's chances of a CNP. A run ends with its unluckiest sender.

    Of n expected cuts, a sender gets n + z √n, with a normal z. Each connection keeps one quantile
    z, so its cuts come faster by a share of z / 2√n.
    """
    evenly_spread = (np.arange(len(cuts)) / _GOLDEN_RATIO + 0.5) % 1
    return jnp.exp(ndtri(evenly_spread.clip(0.002, 0.998)) / (2 * jnp.sqrt(cuts + 0.5)))


def _advanced(
    by_phase: list[PerConnection],
    cut: PerConnection,
    moving: PerConnection,
    may_fire: PerConnection,
) -> tuple[list[PerConnection], PerConnection]:
    """Of what no cut took, a share moving on to the next phase. Also: what left the last one."""
    kept = [each * (1 - cut) for each in by_phase]
    out = [*(moving * each for each in kept[:-1]), moving * may_fire * kept[-1]]
    return [each + (out[i - 1] - out[i]) for i, each in enumerate(kept)], out[-1]


def _beyond_recovery(p: Parameters, stage: PerConnection) -> tuple[PerConnection, PerConnection]:
    """Given the mean stage, the chances of being past fast recovery, and past additive increase.
    Random cuts make stages geometric.
    """
    goes_on = (stage + 1e-6) / (stage + 1)
    past_recovery = jnp.exp(p.recovery_steps * jnp.log(goes_on))
    return past_recovery, past_recovery * goes_on
