"""Stage 4, end messages. A message is a stretch of its connection's bytes.

It ends when the connection has delivered its bytes up to that stretch's end, and the last ACK has
passed the queues and the wires of the way back. So no message can outrun a port. A connection
holds its unfinished messages in a few rows, which it fills in turn.
"""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from difffabric.engine.compiling import only_if
from difffabric.engine.indexing import take
from difffabric.engine.network import Network, PerConnection
from difffabric.pytree import Pytree

if TYPE_CHECKING:
    from difffabric.engine.stages.budget import Budget
    from difffabric.engine.stages.nic import Sent
    from difffabric.engine.stages.queues import Departures
    from difffabric.engine.state import State

PerRow = Float[Array, "row connection"]
CRUMB_BYTES = 0.5  # less than this of a message counts as none
_SPAN_BYTES = 2.0**20  # places in a stream move back by whole spans, so that float32 holds them


class Stage(IntEnum):
    NONE = 0
    SENDING = 1  # some of its bytes wait at the NIC or in a queue
    ACK_QUEUED = 2  # all are delivered; `clock_us` is the time since
    ON_WIRES = 3  # only the wires' delay is left; `clock_us` is the time to go


class Messages(Pytree):
    stage: Int[Array, "row connection"]
    end_bytes: PerRow  # its end in the connection's stream
    clock_us: PerRow  # while SENDING: until it could be delivered, were the fabric its own
    wires_us: PerRow  # its last packet's round trip, with no queues
    next_row: Int[Array, " connection"]
    trunks_us: PerRow | None  # how long its last byte waited in trunks, if there are any

    @classmethod
    def none(cls, rows: int, connections: int, trunks: bool = False) -> Self:
        zero = jnp.zeros((rows, connections))
        next_row = jnp.zeros(connections, int)
        return cls(zero.astype(int), zero, zero, zero, next_row, zero if trunks else None)

    def in_turn(self, by_row: Array) -> Array:
        """From the order of the rows to the order in which they are next filled."""
        return _rotated(by_row, self.next_row)

    def by_row(self, in_turn: Array) -> Array:
        return _rotated(in_turn, -self.next_row)


class Finished(NamedTuple):
    """The connections whose messages end by the end of the next step. They are free at once, so
    that what waits for them can start on time.
    """

    slots: Bool[Array, "*row connection"]
    after_us: Float[Array, "*row connection"]  # when they end, from now

    @classmethod
    def none(cls, state: State) -> Finished:
        zero = jnp.zeros_like(state.messages.clock_us)
        return cls.of_rows(zero > 0, zero)

    @classmethod
    def of_rows(cls, ends: Bool[Array, "row connection"], after_us: PerRow) -> Finished:
        """With one row, there is no axis for it."""
        return cls(ends[0], after_us[0]) if len(ends) == 1 else cls(ends, after_us)


def undelivered_bytes(state: State) -> PerRow:
    """Of each message and those before it."""
    return state.messages.end_bytes - state.senders.sent_bytes + state.backlog.total_bytes


def end_messages(
    network: Network, state: State, budget: Budget, sent: Sent, moved: Departures
) -> tuple[State, Finished]:
    messages, senders, dt = state.messages, state.senders, budget.dt
    arrives = (messages.stage == Stage.SENDING) & (undelivered_bytes(state) <= CRUMB_BYTES)
    queued = messages.stage == Stage.ACK_QUEUED
    clock_us = messages.clock_us + jnp.where(queued, dt, -dt)

    def follow_acks() -> tuple[Array, PerRow, PerRow | None]:
        arrival_us = _arrival_us(state, budget, sent, moved)
        since_us = jnp.where(arrives, dt - arrival_us, clock_us)
        # Queues keep order, so its ACK is through once those that come home set out after it.
        wait_us, trunks_us = state.acks.wait_us, messages.trunks_us
        if trunks_us is not None:  # likewise its packets on the slowest paths
            in_order_us, longest_us = _trunk_waits_us(network, state)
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


def _trunk_waits_us(network: Network, state: State) -> PerRow:
    """How long the bytes now leaving a route's trunks waited: in order, and at the worst ports."""
    trunks, queues = network.trunks, state.trunk_queues
    assert trunks and queues
    longest_us = trunks.max((queues.lanes.bytes[0] > 1) * trunks.of_ports(state.queues.age_us))
    by_hop = jnp.pad(jnp.stack([queues.order.age_us, longest_us]), ((0, 0), (network.ports, 0)))
    return take(by_hop, state.paths.hops).sum(axis=1)


def _arrival_us(state: State, budget: Budget, sent: Sent, moved: Departures) -> PerRow:
    """When in this step a message's last byte was delivered, given that it was."""
    got_bytes = jnp.maximum(moved.delivered, 1e-3)
    begin_us = jnp.where(moved.delivered > sent.bytes + CRUMB_BYTES, 0, sent.begin_us)
    begin_us = jnp.where(sent.bytes > 0, begin_us, 0)
    # Just over 1 if a crumb is left, so that a finish at the step's very end keeps its slope.
    share = jnp.clip(1 + undelivered_bytes(state) / got_bytes, 0, 1.01)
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
    port_end_us = moved.passage.max_by_hop(port_end_us) if moved.passage else port_end_us
    ports_us = take(port_end_us, state.paths.hops[1:]).max(axis=0)
    pace_us = moved.delivered / jnp.maximum(state.delivered, 1e-3)
    end_us = jnp.where(state.delivered > 1e-3, jnp.minimum(pace_us, ports_us), ports_us)
    end_us = jnp.maximum(end_us, sent.ran_dry * sent.end_us)
    more_follow = state.senders.waiting_bytes * (sent.bytes > 0) + state.backlog.total_bytes
    return jnp.where(more_follow > CRUMB_BYTES, dt, end_us)


def _rotated(values: Array, by: Int[Array, " connection"]) -> Array:
    rows, connections = values.shape
    if rows == 1:
        return values
    row = (jnp.arange(rows)[:, None] + by) % rows
    return take(values.ravel(), row * connections + jnp.arange(connections))
