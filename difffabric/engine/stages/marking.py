"""Stage 6, mark: RED on each switch port, and the feedback's way back to the senders.

A mark rides behind the data through the rest of its route, and then returns. So a sender looks up
what was delivered, and how ports were marking, that long ago.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from operator import mul
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from difffabric.control.setting import Setting
from difffabric.engine.compiling import Tree, only_if
from difffabric.engine.delay_line import DelayLine
from difffabric.engine.network import Network, PerConnection, PerPort
from difffabric.fusion import fusion_barrier
from difffabric.pytree import Pytree

if TYPE_CHECKING:
    from difffabric.engine.stages.nic import Sent
    from difffabric.engine.stages.queues import Departures
    from difffabric.engine.state import State

EVERY = 4  # steps between two looks at how long bytes waited, which changes slowly
_NEVER_BYTES = 1e15
# A differentiable fabric's marks; docs/gradients.md says how both were chosen.
RAMP = 1.1  # the jump at kmax is spread over this share of kmax
BLUR = 0.9  # the queue is taken to lie anywhere within this share of its length


class Red(Pytree):
    """Each port's ECN thresholds."""

    kmin_bytes: PerPort
    kmax_bytes: PerPort
    pmax: PerPort

    @classmethod
    def of(cls, network: Network, setting: Setting) -> Self:
        """From scalars at host speed, or from arrays with an entry for every port."""

        def in_bytes(kb: Array) -> PerPort:
            scale = network.threshold_scale if jnp.ndim(kb) == 0 else 1
            return jnp.where(network.marks, 1000 * kb * scale, _NEVER_BYTES)

        pmax = jnp.broadcast_to(jnp.where(setting.pmax > 1, 1, setting.pmax), network.marks.shape)
        kmin_bytes = in_bytes(setting.kmin_kb)
        kmin_bytes = jnp.where(kmin_bytes < network.buffer_bytes, kmin_bytes, _NEVER_BYTES)
        return cls(kmin_bytes, in_bytes(setting.kmax_kb), pmax)


class Waits(Pytree):
    """How the data that is now being acknowledged came through the fabric."""

    total_us: PerConnection  # in its queues
    mark_lag: Int[Array, "hop connection"]  # the ticks since it left each switch port
    burst_packets: PerConnection  # in which it was sent


class History(Pytree):
    """The past that feedback is read from."""

    now: Int[Array, ""]  # the row last written: it counts ticks, but a jump as one
    marking: DelayLine  # each port's marking probability, and then each trunk's mean
    age_us: DelayLine  # how long the bytes that left each port had waited
    delivered: DelayLine  # each connection's bytes a microsecond
    burst_bytes: DelayLine  # that each connection sent between two pauses
    lag: Int[Array, " connection"]  # the ticks from a delivery to its feedback, last time
    opened: Int[Array, " connection"]  # when its queue pair was opened
    waits: Waits

    @classmethod
    def empty(cls, network: Network, hops: int, connections: int) -> Self:
        per_port = DelayLine.empty(network.delay_levels, network.hop_count)
        own = DelayLine.empty(network.delay_levels, connections)
        zero = jnp.zeros(connections, int)
        waits = Waits(
            jnp.zeros(connections), jnp.zeros((hops, connections), int), jnp.ones(connections)
        )
        return cls(jnp.zeros((), int), per_port, per_port, own, own, zero, zero, waits)


class DelayedFeedback(Pytree):
    """The ACKs and ECN marks that reach each sender in this step."""

    acknowledged: PerConnection  # bytes a microsecond
    marked: PerConnection  # the probability that they were marked
    rtt_us: PerConnection
    burst_packets: PerConnection


def marking_probability(red: Red, queue_bytes: PerPort) -> PerPort:
    """RED: 0 below Kmin, rising to Pmax at Kmax, then 1 (Zhu et al. 2015)."""
    kmin, kmax = red.kmin_bytes, red.kmax_bytes
    slope = red.pmax * jnp.clip((queue_bytes - kmin) / jnp.maximum(kmax - kmin, 1), 0, 1)
    return jnp.where(queue_bytes > kmax, 1, slope)


def blurred_marking_probability(red: Red, moved: Departures) -> PerPort:
    """RED without its corners and its jump: the mean over a range of queues about this one.

    Under random marks a queue wanders about its mean, which a model of means would not show.
    """
    queue = moved.mean_queue
    width = jnp.abs(moved.queue_after - moved.queue_before) / 2 + BLUR * queue + 10

    def mean_of_ramp(low: PerPort, high: PerPort) -> PerPort:
        begin, end = (jnp.clip(each, low, high) for each in (queue - width, queue + width))
        rising = (end - begin) * ((begin + end) / 2 - low) / (high - low)
        return (rising + jnp.clip(queue + width - high, 0, 2 * width)) / (2 * width)

    kmin = jnp.minimum(red.kmin_bytes, 1e9)  # so that float32 tells it from kmax
    kmax = jnp.clip(red.kmax_bytes, kmin + 1000, 2e9)
    below, above = mean_of_ramp(kmin, kmax), mean_of_ramp(kmax, (1 + RAMP) * kmax)
    return (queue > 0) * jnp.clip(red.pmax * below + (1 - red.pmax) * above, 0, 1)


def mark(state: State, sent: Sent, moved: Departures) -> tuple[State, PerPort]:
    """Note this step's marks, waits and deliveries. Also: each port's marking probability."""
    history = state.history
    now = history.now + jnp.minimum(state.tick - state.last_tick, 1)
    if state.differentiable:
        probability = blurred_marking_probability(state.control.red, moved)
    else:
        probability = marking_probability(state.control.red, moved.mean_queue)
    probability = fusion_barrier(probability)
    history = history.replace(
        now=now,
        marking=history.marking.write(now, moved.by_hop(probability)),
        age_us=history.age_us.write(now, moved.by_hop(state.queues.age_us)),
        delivered=history.delivered.write(now, state.delivered),
        burst_bytes=history.burst_bytes.write(now, sent.burst_bytes),
    )
    return state.replace(history=history), probability


def delay_feedback(network: Network, state: State) -> tuple[State, DelayedFeedback]:
    history, ports = state.history, state.paths.hops[1:]
    ack_us = state.paths.rtt_us + state.acks.wait_us
    return_us = state.paths.rtt_us if network.behaviours.cnps_pass_queues else ack_us
    return_us += network.cnp_delay_us
    each = jnp.arange(len(return_us))

    def anew() -> tuple[History, Waits]:
        read, (sent_us, *left_us) = trace_back(network, history, ports, return_us)
        line, burst_bytes = read.burst_bytes.read(read.now, _in_ticks(network, sent_us), each)
        return read.replace(burst_bytes=line), Waits(
            total_us=sent_us - return_us,
            mark_lag=_in_ticks(network, jnp.stack(left_us)),
            burst_packets=jnp.maximum(burst_bytes / network.packet_bytes, 1),
        )

    due = (state.steps % EVERY == 0) | (state.calm_us > 0)
    history, waits = anew() if state.law.fresh_rtt else read_if(due, anew, state, history.waits)
    marking, marks = history.marking.read(history.now, waits.mark_lag, ports)
    # Feedback that is held up stops, and then comes in a burst; it is never heard twice.
    lag = fusion_barrier(jnp.minimum(_in_ticks(network, return_us), history.lag + 1))
    delivered, acknowledged = history.delivered.read(history.now, lag, each)
    is_own = lag <= history.now - history.opened  # and not an earlier queue pair's
    feedback = DelayedFeedback(
        acknowledged=fusion_barrier(is_own * acknowledged * (1 + history.lag - lag)),
        marked=fusion_barrier(1 - reduce(mul, 1 - marks)),
        rtt_us=ack_us + waits.total_us,
        burst_packets=waits.burst_packets,
    )
    history = history.replace(marking=marking, delivered=delivered, lag=lag, waits=waits)
    return state.replace(history=history), feedback


def read_if(
    due: Array, anew: Callable[[], tuple[History, Tree]], state: State, otherwise: Tree
) -> tuple[History, Tree]:
    """`only_if`, for what is read from the history. A gradient through a branch would copy it."""
    if not state.differentiable:
        return state.history, only_if(due, lambda: anew()[1], otherwise)
    history, found = anew()
    return history, jax.tree.map(partial(jnp.where, due), found, otherwise)


def trace_back(
    network: Network, history: History, ports: Int[Array, "hop connection"], ago_us: PerConnection
) -> tuple[History, list[PerConnection]]:
    """For a byte that left the last port `ago_us` ago: how long ago it began, and left each port.

    It waited in each queue as long as bytes did then, which is less than now where queues grow.
    """
    line, times_us = history.age_us, [ago_us]
    for port in list(ports)[::-1]:
        line, waited_us = line.read(history.now, _in_ticks(network, times_us[0]), port)
        times_us.insert(0, times_us[0] + waited_us)
    return history.replace(age_us=line), times_us


def _in_ticks(network: Network, delay_us: Array) -> Array:
    return jnp.minimum(delay_us * (1 / network.step_us) + 0.5, 2**30).astype(int)
