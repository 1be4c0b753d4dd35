"""DCQCN as a NIC runs it: real timers, whole packets and random marks. The law that we trust."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from difffabric.control.dcqcn.parameters import Dcqcn, Parameters
from difffabric.control.dcqcn.smooth import Smooth
from difffabric.control.law import Feedback, PerConnection, RateLaw

Flags = Bool[Array, " connection"]
_NUDGE_US = 1e-3  # decides ties between timers, and keeps rounding from hiding a tick


class State(NamedTuple):
    rate_mbps: PerConnection
    target_mbps: PerConnection
    alpha: PerConnection
    packet: PerConnection  # how much of the next packet has been acknowledged
    notified: Flags  # the first CNP has come, so the alpha and cut timers run
    alpha_due: Flags  # a CNP came since the last alpha update
    cut_due: Flags  # a CNP came since the last cut
    alpha_clock_us: PerConnection
    cut_clock_us: PerConnection
    increase_clock_us: PerConnection  # negative until the first cut
    stage: PerConnection  # increases by the timer since the last cut
    sent_bytes: PerConnection  # since the last cut; ConnectX only
    gap_clock_us: PerConnection  # since the last CNP; ConnectX only


class Cnps(NamedTuple):
    """Whether a CNP arrived in this step, and the packets that could have raised one."""

    arrived: Flags
    packets: PerConnection
    log_unmarked: PerConnection
    chance: PerConnection

    def share_of(
        self, p: Parameters, periods: PerConnection, period_us: Float[Array, ""]
    ) -> PerConnection:
        """Of several periods that end in this step, how many had a CNP, given that one did."""
        each = self.packets / jnp.maximum(periods, 1)
        hit = jnp.minimum(each, 1) * (1 - jnp.exp(jnp.maximum(each, 1) * self.log_unmarked))
        share = self.arrived * jnp.minimum(hit / jnp.maximum(self.chance, 1e-30), 1)
        if p.nic.limits_cnps:
            share = jnp.minimum(share, period_us / jnp.maximum(p.gap_us, period_us))
        return jnp.maximum(share, 1 / jnp.maximum(periods, 1))


class Sampled(Dcqcn):
    smooth = False

    def init(self, p: Parameters, line_mbps: PerConnection) -> State:
        zero, no = jnp.zeros_like(line_mbps), jnp.zeros(line_mbps.shape, bool)
        return State(
            rate_mbps=line_mbps,
            target_mbps=line_mbps,
            alpha=zero + p.first_alpha,
            packet=zero,
            notified=no,
            alpha_due=no,
            cut_due=no,
            alpha_clock_us=zero,
            cut_clock_us=zero + p.cut_us * p.nic.cuts_at_once,
            increase_clock_us=zero - 1e30,
            stage=zero,
            sent_bytes=zero,
            gap_clock_us=zero + p.gap_us,
        )

    def react(self, p: Parameters, s: State, feedback: Feedback) -> State:
        s, cnps = receive_cnp(p, s, feedback)
        running_us = s.notified * feedback.elapsed_us
        if not p.nic.alpha_per_cnp:
            s = update_alpha(p, s, cnps, running_us)
        s, cuts = check_cut_timer(p, s, cnps, running_us)
        # An increase that was due before the cut comes first.
        before_cut_us = feedback.elapsed_us - (cuts > 0) * (s.cut_clock_us + 2 * _NUDGE_US)
        s = increase_rate(p, s, feedback, before_cut_us)
        s = decrease_rate(p, s, cuts)
        if p.nic.alpha_per_cnp:
            s = update_alpha_2015(p, s, cnps, running_us)
        return s._replace(notified=s.notified | cnps.arrived)

    def differentiable_form(self) -> RateLaw:
        return Smooth()

    def steady_us(
        self, p: Parameters, s: State, line_mbps: PerConnection, sending: Flags
    ) -> PerConnection:
        until_us = p.increase_us - s.increase_clock_us
        if p.nic.byte_counter:
            to_go_bytes = p.increase_bytes - s.sent_bytes % p.increase_bytes
            until_us = jnp.minimum(until_us, 8 * to_go_bytes / s.rate_mbps)
        rising = sending & (s.rate_mbps < 0.9999 * line_mbps)
        until_us = jnp.where(rising, until_us, jnp.inf)
        return jnp.where(s.cut_due, 0, until_us)


def _ticks(
    clock_us: PerConnection, period_us: Float[Array, ""]
) -> tuple[PerConnection, PerConnection]:
    """How often a periodic timer has fired, and its clock afterwards."""
    fired = jnp.maximum(jnp.floor((clock_us + _NUDGE_US) / period_us), 0)
    return fired, clock_us - fired * period_us


def receive_cnp(p: Parameters, s: State, feedback: Feedback) -> tuple[State, Cnps]:
    """Of n packets, each marked with probability m, one is with probability 1 - (1 - m)^n. It
    raises a CNP, unless the receiver's last was less than `min_time_between_cnps` ago.
    """
    arriving, log_unmarked = feedback.cnp_chances()
    packets = jnp.floor(s.packet + arriving)
    chance = 1 - jnp.exp(packets * log_unmarked)
    arrived = feedback.uniform < chance
    s = s._replace(packet=s.packet + arriving - packets)
    if p.nic.limits_cnps:
        clock_us = s.gap_clock_us + feedback.elapsed_us
        arrived &= clock_us + _NUDGE_US >= p.gap_us
        clock_us = jnp.minimum(clock_us - arrived * p.gap_us, jnp.maximum(p.gap_us - 1, 0))
        s = s._replace(gap_clock_us=clock_us)
    if p.nic.shapes_cuts:
        first = arrived & ~s.notified & (p.first_mbps > 0)
        rate_mbps = jnp.where(first, jnp.minimum(p.first_mbps, s.rate_mbps), s.rate_mbps)
        s = s._replace(rate_mbps=rate_mbps, target_mbps=jnp.where(first, rate_mbps, s.target_mbps))
    return s, Cnps(arrived, packets, log_unmarked, chance)


def update_alpha(p: Parameters, s: State, cnps: Cnps, running_us: PerConnection) -> State:
    """Every `alpha_interval_us`: alpha <- (1 - g) alpha + g [a CNP came]."""
    updates, clock_us = _ticks(s.alpha_clock_us + running_us, p.alpha_us)
    due = s.alpha_due | (cnps.arrived & s.notified)
    aim = due * cnps.share_of(p, updates, p.alpha_us)
    alpha = aim + (s.alpha - aim) * jnp.exp(updates * p.log_keep)
    return s._replace(alpha=alpha, alpha_clock_us=clock_us, alpha_due=due & (updates == 0))


def update_alpha_2015(p: Parameters, s: State, cnps: Cnps, running_us: PerConnection) -> State:
    """At a CNP, alpha <- (1 - g) alpha + g; after an interval with none, alpha <- (1 - g) alpha."""
    decays, clock_us = _ticks(s.alpha_clock_us + running_us, p.alpha_us)
    alpha = s.alpha * jnp.exp(decays * p.log_keep)
    return s._replace(
        alpha=jnp.where(cnps.arrived, 1 - (1 - alpha) * jnp.exp(p.log_keep), alpha),
        alpha_clock_us=jnp.where(cnps.arrived, 0, clock_us),
    )


def check_cut_timer(
    p: Parameters, s: State, cnps: Cnps, running_us: PerConnection
) -> tuple[State, PerConnection]:
    """How many cuts fall in this step: one for each decrease interval in which a CNP came."""
    due = s.cut_due | cnps.arrived
    checks, clock_us = _ticks(s.cut_clock_us + running_us, p.cut_us)
    cut = due & (checks > 0)
    if p.nic.cuts_at_once:  # the interval is a least gap: once it has passed, the timer waits
        clock_us = jnp.where(cut | (checks == 0), clock_us, p.cut_us - 1)
        clock_us = jnp.where(s.notified | cut, clock_us, p.cut_us)
    cuts = cut * checks * cnps.share_of(p, checks, p.cut_us)
    return s._replace(cut_clock_us=clock_us, cut_due=due & ~cut), cuts


def decrease_rate(p: Parameters, s: State, cuts: PerConnection) -> State:
    """target <- rate, if clamped or if the rate has risen; rate <- rate (1 - alpha / 2)."""
    cut, kept = cuts > 0, jnp.maximum(1 - s.alpha * p.cut_gain, jnp.maximum(p.least_kept, 1e-6))
    rate_mbps = jnp.maximum(s.rate_mbps * jnp.exp(cuts * jnp.log(kept)), p.floor_mbps)
    clamp = (p.clamp > 0) | (s.stage > 0) | (s.sent_bytes >= p.increase_bytes)
    return s._replace(
        target_mbps=jnp.where(cut & clamp, s.rate_mbps, s.target_mbps),
        rate_mbps=jnp.where(cut, rate_mbps, s.rate_mbps),
        stage=jnp.where(cut, 0, s.stage),
        sent_bytes=jnp.where(cut, 0, s.sent_bytes) if p.nic.byte_counter else s.sent_bytes,
        increase_clock_us=jnp.where(cut, s.cut_clock_us, s.increase_clock_us),
    )


def increase_rate(p: Parameters, s: State, feedback: Feedback, elapsed_us: PerConnection) -> State:
    """At each timer or byte event the target rises by 0 (fast recovery), `ai_mbps` or `hai_mbps`,
    and rate <- (rate + target) / 2. In closed form, since a long step may hold many events.
    """
    events, clock_us = _ticks(s.increase_clock_us + elapsed_us, p.increase_us)

    def split(stage: PerConnection, events: PerConnection) -> tuple[PerConnection, PerConnection]:
        """Of the events from `stage` on, how many are past fast recovery, and past additive."""
        past = stage + events - p.recovery_steps
        return jnp.clip(past, 0, events), jnp.clip(past - 1, 0, events)

    rising, hyper = split(s.stage, events)
    s = s._replace(stage=s.stage + events, increase_clock_us=clock_us)
    if p.nic.byte_counter:  # recovery lasts until either count passes the threshold; hyper, both
        sent_bytes = s.sent_bytes + (clock_us > -1e20) * feedback.sent_bytes
        byte_stage = jnp.floor(s.sent_bytes / p.increase_bytes)
        byte_events = jnp.floor(sent_bytes / p.increase_bytes) - byte_stage
        byte_rising, byte_hyper = split(byte_stage, byte_events)
        rising = jnp.where(byte_stage >= p.recovery_steps, events, rising)
        rising += jnp.where(s.stage >= p.recovery_steps, byte_events, byte_rising)
        hyper = hyper * (byte_stage > p.recovery_steps) + byte_hyper * (s.stage > p.recovery_steps)
        events += byte_events
        s = s._replace(sent_bytes=sent_bytes)
    rise_mbps = (rising - hyper) * p.ai_mbps + hyper * p.hai_mbps
    target_mbps = jnp.minimum(s.target_mbps + rise_mbps, feedback.line_mbps)
    # Each event halves the rate's distance from a target that rose by an equal part before it.
    left = jnp.exp(-math.log(2) * events)
    part_mbps = (target_mbps - s.target_mbps) / jnp.maximum(events, 1)
    behind_mbps = (s.target_mbps - s.rate_mbps) * left + part_mbps * (1 - left)
    rate_mbps = jnp.where(events > 0, target_mbps - behind_mbps, s.rate_mbps)
    return s._replace(rate_mbps=rate_mbps, target_mbps=target_mbps)
