"""End messages. A message is a stretch of its connection's bytes.

It ends when the connection has delivered its bytes up to that stretch's end, and the last ACK has
passed the queues and the wires of the way back. So no message can outrun a port.
"""

import jax.numpy as jnp
from jaxtyping import Array

from difffabric.engine import multipath
from difffabric.engine.indexing import only_if, take
from difffabric.engine.types import (
    TOLERANCE_BYTES,
    Budget,
    Departures,
    Finished,
    Network,
    PerConnection,
    PerRow,
    Sent,
    Stage,
    State,
)

_SPAN_BYTES = 2.0**20  # places in a stream move back by whole spans, so that float32 holds them


def end_messages(
    network: Network, state: State, budget: Budget, sent: Sent, moved: Departures
) -> tuple[State, Finished]:
    messages, senders, dt = state.messages, state.senders, budget.dt
    arrives = (messages.stage == Stage.SENDING) & (state.undelivered_bytes <= TOLERANCE_BYTES)
    queued = messages.stage == Stage.ACK_QUEUED
    clock_us = messages.clock_us + jnp.where(queued, dt, -dt)

    def follow_acks() -> tuple[Array, PerRow, PerRow | None]:
        arrival_us = _arrival_us(state, budget, sent, moved)
        since_us = jnp.where(arrives, dt - arrival_us, clock_us)
        # Queues keep order, so its ACK is through once those that come home set out after it.
        wait_us, trunks_us = state.acks.wait_us, messages.trunks_us
        if trunks_us is not None:  # likewise its packets on the slowest paths
            in_order_us, longest_us = multipath.trunk_waits_us(network, state)
            trunks_us = jnp.where(arrives, in_order_us, trunks_us)
            wait_us += jnp.maximum(longest_us - trunks_us, 0)
        through = (arrives | queued) & (wait_us <= jnp.maximum(since_us, 0))
        to_go_us = messages.wires_us - jnp.minimum(since_us - wait_us, dt)
        stage = jnp.where(arrives, Stage.ACK_QUEUED, messages.stage)
        stage = jnp.where(through, Stage.ON_WIRES, stage)
        return stage, jnp.where(through, to_go_us, since_us), trunks_us

    stage, clock_us, trunks_us = only_if(
        (arrives | queued).any(), follow_acks, (messages.stage, clock_us, messages.trunks_us)
    )
    ends = (stage == Stage.ON_WIRES) & (clock_us <= network.step_us)
    spans = jnp.floor(senders.sent_bytes * (1 / _SPAN_BYTES)) * _SPAN_BYTES
    return state.replace(
        messages=messages.replace(
            stage=jnp.where(ends, Stage.NONE, stage),
            end_bytes=messages.end_bytes - spans,
            clock_us=clock_us,
            trunks_us=trunks_us,
        ),
        senders=senders.replace(
            posted_bytes=senders.posted_bytes - spans, sent_bytes=senders.sent_bytes - spans
        ),
        delivered=moved.delivered / dt,
    ), Finished.of_rows(ends, clock_us)


def _arrival_us(state: State, budget: Budget, sent: Sent, moved: Departures) -> PerRow:
    """When in this step a message's last byte was delivered, given that it was."""
    got_bytes = jnp.maximum(moved.delivered, 1e-3)
    begin_us = jnp.where(moved.delivered > sent.bytes + TOLERANCE_BYTES, 0, sent.begin_us)
    begin_us = jnp.where(sent.bytes > 0, begin_us, 0)
    # Just over 1 if a little is left, so that a finish at the step's very end keeps its slope.
    share = jnp.clip(1 + state.undelivered_bytes / got_bytes, 0, 1.01)
    fluid_us = begin_us + share * (_delivery_end_us(state, budget, sent, moved) - begin_us)
    alone_us = state.messages.clock_us
    return jnp.where(alone_us > fluid_us + 1e-3, alone_us, fluid_us)


def _delivery_end_us(state: State, budget: Budget, sent: Sent, moved: Departures) -> PerConnection:
    """When a connection's last byte of this step was delivered. If more follow, that is the step's
    end. Otherwise it kept its pace, unless all its ports were done sooner.
    """
    dt, acks = budget.dt, budget.ack_bytes
    busy_share = (moved.port_bytes - acks) / jnp.maximum(moved.service - acks, 1e-3)
    port_end_us = budget.idle_us + (dt - budget.idle_us) * jnp.clip(busy_share, 0, 1)
    port_end_us = port_end_us.at[-1].set(0)
    port_end_us = multipath.max_by_hop(moved.passage, port_end_us)
    ports_us = take(port_end_us, state.paths.hops[1:]).max(axis=0)
    pace_us = moved.delivered / jnp.maximum(state.delivered, 1e-3)
    end_us = jnp.where(state.delivered > 1e-3, jnp.minimum(pace_us, ports_us), ports_us)
    sent_us = sent.begin_us + sent.ran_dry * sent.bytes / jnp.maximum(sent.rate, 1e-3)
    end_us = jnp.maximum(end_us, sent.ran_dry * sent_us)
    more_follow = state.senders.waiting_bytes * (sent.bytes > 0) + state.backlog.total_bytes
    return jnp.where(more_follow > TOLERANCE_BYTES, dt, end_us)
