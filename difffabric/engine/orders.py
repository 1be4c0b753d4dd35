"""Telling connections what to send. No time passes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from difffabric.engine.indexing import take, where
from difffabric.engine.initial import control_of, knobs_by_nic
from difffabric.engine.types import UNLIMITED, Bounds, Connections, Network, Paths, Stage, State
from difffabric.pytree import Pytree


class Orders(NamedTuple):
    """What connections are to do. A start replaces whatever its connection held."""

    start: Connections
    bytes: ArrayLike  # of payload
    wait_us: ArrayLike = 0.0  # from now until the message is posted
    cancel: ArrayLike = False  # send no more, and report no finish
    fresh: ArrayLike | None = None  # open a new queue pair; by default, as the NIC profile does
    paths: Paths | None = None  # for the new queue pairs; by default, the connections' own
    window_bytes: ArrayLike = 0.0  # the most unacknowledged payload; 0 for no bound
    fixed_gbps: ArrayLike = 0.0  # a payload rate that no law and no window holds back; 0 for none


class Posts(Pytree):
    """Messages to send back to back, behind those that each connection already holds."""

    posted: Bool[Array, "turn connection"]  # true for a connection's first few turns
    bytes: Float[Array, "turn connection"]  # of payload
    wait_us: Float[Array, "turn connection"]  # until it may begin to leave
    bounds: Bounds | None  # by connection


def give(network: Network, state: State, orders: Orders) -> State:
    """The state once the orders are given."""
    start, shape = orders.start, state.messages.stage.shape
    fresh = not network.behaviours.lasting_queue_pairs if orders.fresh is None else orders.fresh
    state = cancel(state, start | orders.cancel)
    state = open_queue_pairs(network, state, start & fresh, orders.paths)
    startup_us = state.paths.on_wire(network) * network.startup_us
    posts = Posts(
        posted=start & (jnp.arange(shape[0]) == 0)[:, None],
        bytes=jnp.broadcast_to(jnp.asarray(orders.bytes, float), shape),
        wait_us=jnp.broadcast_to(jnp.maximum(orders.wait_us, 0) + startup_us, shape),
        bounds=Bounds(
            jnp.asarray(orders.window_bytes, float), jnp.asarray(orders.fixed_gbps, float)
        ),
    )
    return post(network, state, posts)


def cancel(state: State, chosen: Connections) -> State:
    """Drop these connections' messages. Bytes that have left the NIC go on through the fabric."""
    senders, messages = state.senders, state.messages
    return state.replace(
        senders=senders.replace(
            posted_bytes=jnp.where(chosen, senders.sent_bytes, senders.posted_bytes)
        ),
        messages=messages.replace(
            stage=jnp.where(chosen, Stage.NONE, messages.stage),
            next_row=jnp.where(chosen, 0, messages.next_row),
        ),
        steady=state.steady & ~chosen,
        losses=state.losses and state.losses.without(chosen),
    )


def open_queue_pairs(
    network: Network, state: State, chosen: Connections, paths: Paths | None = None
) -> State:
    """Give these connections a new queue pair at line rate, on new routes if any are given."""
    control, senders, history = state.control, state.senders, state.history
    if paths is not None:
        rerouted = chosen & (paths.hops != state.paths.hops).any(axis=0)
        backlog = state.backlog.without(rerouted)
        state = state.replace(paths=where(chosen, paths, state.paths), backlog=backlog)
        if knobs_by_nic(control.setting) or network.cnps is not None:
            control = control_of(network, control.setting, state.law, state.paths)
    rates = state.law.init(control.parameters, state.paths.line_mbps)
    stall = jax.tree.map(lambda each: jnp.where(chosen, 0, each), senders.stall)
    return state.replace(
        control=control,
        rates=where(chosen, rates, state.rates),
        senders=senders.replace(stall=stall),
        history=history.replace(opened=jnp.where(chosen, history.now + 1, history.opened)),
    )


def post(network: Network, state: State, posts: Posts) -> State:
    """Add messages to their connections' streams, in rows that must be free.

    Only the first message of an idle connection holds its bytes back for its wait. So post another
    no sooner than a step ahead.
    """
    senders, messages, paths = state.senders, state.messages, state.paths
    on_wire, any_posted = paths.on_wire(network), posts.posted[0]
    wire_bytes = posts.posted * on_wire * network.wire_bytes(posts.bytes)
    added_bytes = jax.lax.associative_scan(jnp.add, wire_bytes)
    # An idle connection's stream begins again at 0.
    origin = jnp.where(any_posted & ~state.busy, senders.sent_bytes, 0)
    posted_bytes = senders.posted_bytes - origin

    # Alone on the fabric, each would be delivered its own time after its wait or the one before.
    sending = messages.stage == Stage.SENDING
    before_us = jnp.where(sending, messages.clock_us, -UNLIMITED).max(axis=0)
    lead_us = posts.wait_us - (added_bytes - wire_bytes) / paths.bottleneck
    lead_us = jnp.maximum(jax.lax.associative_scan(jnp.maximum, lead_us), before_us)

    filled = by_row(state, posts.posted)

    def stored(new: Array, old: Array) -> Array:
        return jnp.where(filled, by_row(state, new), old)

    resumes = any_posted & (senders.waiting_bytes <= 0)
    bounds = posts.bounds or Bounds(*jnp.zeros(2))
    return state.replace(
        messages=messages.replace(
            stage=jnp.where(
                filled, jnp.where(on_wire, Stage.SENDING, Stage.ON_WIRES), messages.stage
            ),
            end_bytes=stored(posted_bytes + added_bytes, messages.end_bytes),
            clock_us=stored(lead_us + added_bytes / paths.bottleneck, messages.clock_us),
            wires_us=stored(paths.wires_us(network, wire_bytes), messages.wires_us),
            next_row=(messages.next_row + posts.posted.sum(axis=0)) % len(filled),
        ),
        senders=senders.replace(
            posted_bytes=posted_bytes + added_bytes[-1],
            sent_bytes=senders.sent_bytes - origin,
            wait_us=jnp.where(resumes, posts.wait_us[0], senders.wait_us),
            bounds=senders.bounds and where(any_posted, bounds, senders.bounds),
        ),
        delivered=jnp.where(resumes & (state.backlog.total_bytes <= 0), 0, state.delivered),
        steady=state.steady & ~resumes,
    )


def in_turn(state: State, values: Array) -> Array:
    """From the order of a connection's rows to the order in which they are next filled."""
    return _rotated(values, state.messages.next_row)


def by_row(state: State, values: Array) -> Array:
    return _rotated(values, -state.messages.next_row)


def _rotated(values: Array, by: Int[Array, " connection"]) -> Array:
    rows, connections = values.shape
    if rows == 1:
        return values
    row = (jnp.arange(rows)[:, None] + by) % rows
    return take(values.ravel(), row * connections + jnp.arange(connections))
