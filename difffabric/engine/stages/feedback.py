"""Mark, and bring the feedback home: RED on each switch port, telemetry, and the ACKs' way back.

A mark rides behind the data through the rest of its route, and then returns. So a sender looks up
what was delivered, and how ports were marking, that long ago.
"""

from functools import reduce
from operator import mul

import jax.numpy as jnp
from jaxtyping import Array, Int

from difffabric.control.law import Hops
from difffabric.engine.delay_line import DelayLine
from difffabric.engine.gradient.stable import refreshed
from difffabric.engine.indexing import scan_hops, segment_sum
from difffabric.engine.multipath import mean_by_hop
from difffabric.engine.types import (
    Acks,
    Budget,
    Departures,
    Echo,
    History,
    Network,
    PerConnection,
    PerHop,
    PerPort,
    Red,
    Sent,
    Stage,
    Stamps,
    State,
    Waits,
)

EVERY = 4  # steps between two looks at how long bytes waited, which changes slowly
# A differentiable fabric's marks; docs/gradients.md says how both were chosen.
RAMP = 1.1  # the jump at kmax is spread over this share of kmax
BLUR = 0.9  # the queue is taken to lie anywhere within this share of its length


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


def mark(
    network: Network, state: State, budget: Budget, sent: Sent, moved: Departures
) -> tuple[State, PerPort]:
    """Note this step's marks, waits and deliveries. Also: each port's marking probability."""
    history = state.history
    now = history.now + (state.part_tick.is_new if state.part_tick else 1)
    if state.differentiable:
        probability = blurred_marking_probability(state.control.red, moved)
    else:
        probability = marking_probability(state.control.red, moved.mean_queue)

    def noted(line: DelayLine, per_port: PerPort) -> DelayLine:
        return line.write(now, mean_by_hop(moved.passage, per_port))

    if stamps := history.stamps:  # a port knows its link's present speed, but not its pauses
        capacity = jnp.maximum(budget.capacity * network.rated / network.speed, 1)
        stamps = Stamps(
            load=noted(stamps.load, moved.port_bytes / capacity),
            queue_us=noted(stamps.queue_us, moved.mean_queue / capacity * budget.dt),
        )
    history = history.replace(
        now=now,
        marking=noted(history.marking, probability),
        age_us=noted(history.age_us, state.queues.age_us),
        stamps=stamps,
        delivered=history.delivered.write(now, state.delivered),
        burst_bytes=history.burst_bytes.write(now, sent.burst_bytes),
    )
    return state.replace(history=history), probability


def update_acks(network: Network, state: State) -> State:
    """ACKs are a light load on each return route, and wait in its queues. Both change slowly, so a
    busy fabric works them out only every few steps, and while a message awaits its last ACK.
    """

    def anew(state: State) -> tuple[History, Acks]:
        ports, now_us = state.paths.ack, jnp.zeros_like(state.delivered)
        load = segment_sum(ports, state.delivered, network.ports) * network.ack_cost
        history, wait_us, _ = _trace_back(network, state.history, ports, now_us)
        return history, Acks(load, wait_us)

    awaited = (state.messages.stage == Stage.ACK_QUEUED).any()
    history, acks = refreshed(_is_due(state) | awaited, anew, state, state.acks)
    return state.replace(history=history, acks=acks)


def delay_feedback(network: Network, state: State) -> tuple[State, Echo]:
    ports, each = state.paths.hops[1:], jnp.arange(len(state.delivered))

    def anew(state: State) -> tuple[History, Waits]:
        return_us = _return_us(network, state)
        history, sent_us, left_us = _trace_back(network, state.history, ports, return_us)
        line, burst_bytes = history.burst_bytes.read(history.now, _in_ticks(network, sent_us), each)
        return history.replace(burst_bytes=line), Waits(
            total_us=sent_us - return_us,
            mark_lag=_in_ticks(network, left_us),
            burst_packets=jnp.maximum(burst_bytes / network.packet_bytes, 1),
        )

    if state.law.fresh_rtt:
        history, waits = anew(state)
    else:
        history, waits = refreshed(_is_due(state), anew, state, state.history.waits)
    marking, marks = history.marking.read(history.now, waits.mark_lag, ports)
    # Feedback that is held up stops, and then comes in a burst; it is never heard twice.
    lag = jnp.minimum(_in_ticks(network, _return_us(network, state)), history.lag + 1)
    delivered, acknowledged = history.delivered.read(history.now, lag, each)
    is_own = lag <= history.now - history.opened  # and not an earlier queue pair's
    marked, notified = 1 - reduce(mul, 1 - marks), state.control.notified
    echo = Echo(
        acknowledged=is_own * acknowledged * (1 + history.lag - lag),
        marked=marked if notified is None else marked * notified,
        rtt_us=state.paths.rtt_us + state.acks.wait_us + waits.total_us,
    )
    history = history.replace(marking=marking, delivered=delivered, lag=lag, waits=waits)
    return state.replace(history=history), echo


def read_stamps(state: State) -> Hops | None:
    """Those on the packets now being acknowledged. A new rate acts only in the next step, which
    is one tick of their way home.
    """
    if not (stamps := state.history.stamps):
        return None
    now, ports = state.history.now, state.paths.hops[1:]
    lag = jnp.maximum(state.history.waits.mark_lag - 1, 0)
    lines = stamps.load, stamps.queue_us
    return Hops(*(line.read(now, lag, ports)[1] for line in lines))


def _is_due(state: State) -> Array:
    return (state.steps & EVERY - 1 == 0) | (state.calm_us > 0)


def _return_us(network: Network, state: State) -> PerConnection:
    """From a byte's delivery to the sender's reaction to its mark."""
    wait_us = 0 if network.behaviours.cnps_pass_queues else state.acks.wait_us
    return state.paths.rtt_us + wait_us + network.cnp_delay_us


def _trace_back(
    network: Network, history: History, ports: Int[Array, "hop connection"], ago_us: PerConnection
) -> tuple[History, PerConnection, PerHop]:
    """For a byte that left the last port `ago_us` ago: how long ago it began, and left each port.

    It waited in each queue as long as bytes did then, which is less than now where queues grow.
    """

    def through(carry: tuple[DelayLine, Array], port: Array) -> tuple[tuple, Array]:
        line, left_us = carry
        line, waited_us = line.read(history.now, _in_ticks(network, left_us), port)
        return (line, left_us + waited_us), left_us

    (line, began_us), left_us = scan_hops(through, (history.age_us, ago_us), ports)
    return history.replace(age_us=line), began_us, left_us


def _in_ticks(network: Network, delay_us: Array) -> Array:
    return jnp.minimum(delay_us * (1 / network.step_us) + 0.5, 2**30).astype(int)
