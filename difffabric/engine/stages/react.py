"""React: the rate law is shown its feedback, and answers with the next rates."""

import jax
import jax.numpy as jnp

from difffabric.control.law import Feedback, Hops
from difffabric.engine.indexing import computed_once, only_if, segment_sum, take
from difffabric.engine.stages.feedback import read_stamps
from difffabric.engine.types import (
    MBPS_PER_BYTE_PER_US,
    Echo,
    Network,
    PerConnection,
    Scalar,
    Sent,
    State,
)
from difffabric.errors import InputError


def react(network: Network, state: State, sent: Sent, heard: Echo, dt: Scalar) -> State:
    packet_rate = heard.acknowledged / network.packet_bytes
    nic_port = network.port_of(state.paths.data[0])
    feedback = Feedback(
        elapsed_us=dt,
        packets=packet_rate * dt,
        marked=heard.marked,
        sent_bytes=sent.bytes,
        rtt_us=heard.rtt_us,
        line_mbps=state.paths.line_mbps,
        uniform=uniform(state),
        cnp_share=cnp_share(network, state, packet_rate * heard.marked),
        nic_port=take(state.working_set.ports, nic_port) if state.working_set else nic_port,
        burst_packets=state.history.waits.burst_packets,
        packet_bytes=network.packet_bytes,
        base_rtt_us=_base_rtt_us(network, state),
        hops=read_stamps(state),
    )
    return _reacted(state, feedback)


def react_to_silence(network: Network, state: State, dt: Scalar) -> State:
    """Every connection's law, after a time in which it sent and heard nothing."""
    paths, zero = state.paths, jnp.zeros_like(state.delivered)
    by_hop = jnp.zeros(paths.data[1:].shape)
    feedback = Feedback(
        elapsed_us=dt,
        packets=zero,
        marked=zero,
        sent_bytes=zero,
        rtt_us=paths.rtt_us,
        line_mbps=paths.line_mbps,
        uniform=zero + 0.5,
        packet_bytes=network.packet_bytes,
        base_rtt_us=_base_rtt_us(network, state),
        hops=Hops(by_hop, by_hop),
    )
    return _reacted(state, feedback)


def cnp_share(network: Network, state: State, mark_rate: PerConnection) -> PerConnection:
    """The share of a connection's marks that other connections leave free to raise a CNP.

    A receiver that keeps the gap per port sends M / (1 + M × gap) CNPs for M marked packets a
    microsecond, each to the sender of the first marked packet after a gap.
    """
    all_free, per_port = jnp.ones_like(mark_rate), network.cnp_gap_per_port
    if per_port is None or not network.behaviours.limits_cnps:
        return all_free

    def shared() -> PerConnection:
        receiver = network.port_of(state.paths.ack[0])
        others = take(segment_sum(receiver, mark_rate, network.ports), receiver) - mark_rate
        return 1 / (1 + per_port * state.control.cnp_gap_us * others)

    return only_if(per_port > 0, shared, all_free)


def _reacted(state: State, feedback: Feedback) -> State:
    rates = state.law.react(state.control.parameters, state.rates, feedback)
    was, now = (jax.tree.map(jnp.shape, each) for each in (state.rates, rates))
    if was != now:
        raise InputError(
            f"{type(state.law).__name__}.react must keep its state's shapes, {was}, but gives "
            f"{now}: in `init`, make each field from `line_mbps`"
        )
    return state.replace(rates=rates)


def _base_rtt_us(network: Network, state: State) -> PerConnection:
    payload_bytes = state.paths.window_bytes * network.payload_bytes / network.packet_bytes
    return jnp.maximum(payload_bytes * MBPS_PER_BYTE_PER_US / state.paths.line_mbps, 1e-3)


def uniform(state: State) -> PerConnection:
    """A number in [0, 1) that depends on the seed, the time and the connection alone."""
    u = jnp.uint32

    def mixed(bits: jax.Array) -> jax.Array:  # the finalizer of MurmurHash3
        bits = (bits ^ bits >> 16) * u(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * u(0xC2B2AE35)
        return bits ^ bits >> 16

    time = state.tick.astype(u)
    if state.part_tick:
        time += (state.part_tick.fraction * 2.0**31).astype(u)
    stream = computed_once(mixed(mixed(state.seed + u(1)) + time))
    slots = state.working_set
    connection = slots.connections if slots else jnp.arange(len(state.delivered))
    bits = mixed(stream + connection.astype(u) * u(0x9E3779B9)) >> 8
    return bits.astype(jnp.int32).astype(float) / 2**24
