"""Stage 7, react: the rate law is shown its feedback, and answers with the next rates."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from difffabric.control.law import Feedback, Hops
from difffabric.engine.adjoint.fading import faded
from difffabric.engine.compiling import only_if
from difffabric.engine.indexing import segment_sum, take
from difffabric.engine.network import MBPS_PER_BYTE_PER_US, Network, PerConnection, Scalar
from difffabric.engine.stages.telemetry import read_stamps
from difffabric.fusion import fusion_barrier

if TYPE_CHECKING:
    from difffabric.engine.stages.marking import DelayedFeedback
    from difffabric.engine.stages.nic import Sent
    from difffabric.engine.state import State


def react(network: Network, state: State, sent: Sent, heard: DelayedFeedback, dt: Scalar) -> State:
    packet_rate, nic_port = heard.acknowledged / network.packet_bytes, state.paths.data[0]
    feedback = Feedback(
        elapsed_us=dt,
        packets=packet_rate * dt,
        marked=heard.marked,
        sent_bytes=sent.bytes,
        rtt_us=heard.rtt_us,
        line_mbps=state.paths.line_mbps,
        uniform=_uniform(state),
        cnp_share=cnp_share(network, state, packet_rate * heard.marked),
        nic_port=take(state.working_set.ports, nic_port) if state.working_set else nic_port,
        burst_packets=heard.burst_packets,
        packet_bytes=network.packet_bytes,
        base_rtt_us=_base_rtt_us(network, state),
        hops=read_stamps(state),
    )
    rates = faded(state.rates, dt) if state.gradient == "stable" else state.rates
    return state.replace(rates=state.law.react(state.parameters, rates, feedback))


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
    return state.replace(rates=state.law.react(state.parameters, state.rates, feedback))


def cnp_share(network: Network, state: State, mark_rate: PerConnection) -> PerConnection:
    """The share of a connection's marks that other connections leave free to raise a CNP.

    A receiver that keeps the gap per port sends M / (1 + M × gap) CNPs for M marked packets a
    microsecond, each to the sender of the first marked packet after a gap.
    """

    def per_port() -> PerConnection:
        receiver = state.paths.ack[0]
        others = take(segment_sum(receiver, mark_rate, network.ports), receiver) - mark_rate
        gap_us = state.at_senders(state.control.cnp_gap_us)
        return 1 / (1 + network.cnp_gap_per_port * gap_us * others)

    all_free = jnp.ones_like(mark_rate)
    if not network.behaviours.limits_cnps:
        return all_free
    return only_if(network.cnp_gap_per_port > 0, per_port, all_free)


def _base_rtt_us(network: Network, state: State) -> PerConnection:
    payload_bytes = state.paths.window_bytes * network.payload_bytes / network.packet_bytes
    return jnp.maximum(payload_bytes * MBPS_PER_BYTE_PER_US / state.paths.line_mbps, 1e-3)


def _uniform(state: State) -> PerConnection:
    """A number in [0, 1) that depends on the seed, the time and the connection alone."""
    u = jnp.uint32

    def mixed(bits: jax.Array) -> jax.Array:  # the finalizer of MurmurHash3
        bits = (bits ^ bits >> 16) * u(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * u(0xC2B2AE35)
        return bits ^ bits >> 16

    time = state.tick.astype(u) + (state.fraction * 2.0**31).astype(u)
    stream = fusion_barrier(mixed(mixed(state.seed + u(1)) + time))
    slots = state.working_set
    connection = slots.connections if slots else jnp.arange(len(state.delivered))
    bits = mixed(stream + connection.astype(u) * u(0x9E3779B9)) >> 8
    return fusion_barrier(bits.astype(jnp.int32).astype(float) / 2**24)
