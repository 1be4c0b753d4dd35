"""Move the queues: first in, first out.

A port's queue is a row of pages, and bytes mix only within a page:

    out <- [ head ] [ closed ] [ closed ] ... [ tail ] <- in

The closed pages lie in a ring. A step touches the head, the page after it, and the open tail. Old
bytes leave first. What a port then has to spare carries ACKs and then new data, hop after hop, so
that an empty path is crossed within the step.

Where switches spread packets, a connection's hop may be a trunk of several ports. The trunk has a
part in each port's pages, and pages of its own, in which its connections have their parts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from difffabric.engine import multipath
from difffabric.engine.gradient import rings
from difffabric.engine.indexing import put, segment_sum, take, take_small
from difffabric.engine.stages import loss
from difffabric.engine.types import (
    NO_PAGE,
    PAGES,
    UNLIMITED,
    Backlog,
    Budget,
    Departures,
    Drops,
    Network,
    Passage,
    PerHop,
    PerPort,
    PortQueues,
    Scalar,
    Sent,
    State,
    TrunkQueues,
)

_TAIL_SHARE = 4 / PAGES  # the tail closes at this share of the queue, or at a tick's service
_SLACK = 1 + 1e-5  # so that rounding does not decide for a port or a page that is exactly full


class _PageMoves(NamedTuple):
    """What each port did with its pages. Most steps read and write the spare cell alone."""

    served: PerPort  # in pages: up to 1 of the head, and up to 1 more of the next
    write_slot: Int[Array, " port"]  # where the tail went, if it closed
    read_slot: Int[Array, " port"]  # of the page that became the head, if one did
    tail_promoted: Bool[Array, " port"]  # the tail became the head


def move_queues(
    network: Network, state: State, budget: Budget, sent: Sent
) -> tuple[State, Departures]:
    ports, before, acks = state.paths.hops[1:], state.queues.bytes, budget.ack_bytes
    unpausable = network.is_nic & network.acks_pass_pause
    service = jnp.where(unpausable, budget.usable, jnp.minimum(budget.usable, budget.allowance))
    queues, moves = _serve_ports(
        network, state.queues, service, network.speed, state.tick, budget.dt
    )
    trunk_queues, passage = state.trunk_queues, None
    if trunk_queues:
        trunk_queues, passage, moves = _serve_trunks(network, state, moves, budget.dt)
    backlog, old_bytes = _serve_connections(state.backlog, moves, ports)

    spare = jnp.maximum(service - before, 0)
    arrived, stayed = acks, (acks_stayed := (1 - _passing_share(spare, acks)) * acks)
    flow, joined, queuing = sent.bytes, [], []
    for hop, (port, old_here) in enumerate(zip(ports, old_bytes, strict=True), 1):
        arriving = segment_sum(port, flow, network.hop_count)
        if passage:
            arriving, entering = multipath.split(passage, hop, arriving, before + arrived - service)
        staying = 1 - _passing_share(jnp.maximum(spare - arrived, 0), arriving)
        arrived, stayed = arrived + arriving, stayed + staying * arriving
        if passage:
            passage, staying = multipath.join(passage, hop, entering, staying)
        queuing.append(take(staying, port))
        joined.append(flow * queuing[-1])
        flow = flow - joined[-1] + old_here

    kept, port_kept, drops = jnp.stack(joined), stayed, None
    if state.losses:
        at_port = by_hop = loss.dropped_share(network, state, queues.bytes, stayed)
        if passage:
            passage, by_hop = multipath.dropped(passage, at_port)
        share = take(by_hop, ports)
        # ACKs are never dropped, but are too few to keep apart.
        lost_bytes = at_port * jnp.maximum(stayed - acks_stayed, 0)
        drops = Drops(kept * share, kept * (1 - share), jnp.stack(queuing) * share, lost_bytes)
        kept, port_kept = drops.kept_bytes, stayed * (1 - at_port)
    queues = queues.replace(tail=queues.tail + port_kept)
    after = queues.bytes
    held_up = (after > 0) | (service <= 0)
    age_us = jnp.where(spare > 0, budget.dt * after / (arrived + 1e-3), queues.age_us * held_up)
    backlog = backlog.replace(tail=backlog.tail + kept)
    backlog = backlog.replace(total_bytes=sum(backlog.bytes, jnp.zeros_like(flow)))
    port_bytes = jnp.minimum(service, before) + arrived - stayed + sent.port_bytes
    state = state.replace(queues=queues.replace(age_us=age_us), backlog=backlog)
    if trunk_queues and passage:
        state = state.replace(trunk_queues=multipath.queued(trunk_queues, passage))
    moved = Departures(flow, port_bytes, service, before, after, passage, drops)
    return loss.discard(network, state, budget, moved)


def _serve_trunks(
    network: Network, state: State, moves: _PageMoves, dt: Scalar
) -> tuple[TrunkQueues, Passage, _PageMoves]:
    """A trunk lets go of as many of its oldest bytes as its ports did. Its moves follow theirs.

    It turns one page in a step at most, and what it then owes, it makes up in the next.
    """
    trunks, before = network.trunks, state.trunk_queues
    assert trunks and before
    lanes, (old_bytes,) = _serve_connections(before.lanes, moves, trunks.lanes.port[None])
    waiting = trunks.sum(lanes.bytes[0])
    service = jnp.where(waiting > 0, jnp.maximum(before.order.bytes - waiting, 0), UNLIMITED)
    per_byte = trunks.of_ports(network.speed / jnp.maximum(state.queues.bytes, 1))
    speed = trunks.sum(per_byte * before.lanes.bytes[0]) + 1
    order, own_moves = _serve_ports(network, before.order, service, speed, state.tick, dt)
    return (
        before.replace(order=order, lanes=lanes),
        Passage(trunks, old_bytes, jnp.zeros_like(old_bytes), jnp.zeros_like(waiting)),
        jax.tree.map(jnp.append, moves, own_moves),
    )


def _serve_ports(
    network: Network,
    queues: PortQueues,
    service: PerPort,
    speed: PerPort,
    tick: Int[Array, ""],
    dt: Scalar,
) -> tuple[PortQueues, _PageMoves]:
    written, read = _cells(queues.last), _cells(queues.first)
    ring, page = rings.read(rings.write(queues.ring, written, queues.tail), read)
    ring_tick = put(queues.ring_tick, written, jnp.full_like(written, tick))
    page_tick = take(ring_tick, read)

    head_ends, next_is_tail = service >= queues.head, queues.first == queues.last
    of_head = _fraction(service, queues.head)
    of_page = head_ends * _fraction(service - queues.head, page)
    takes_page, takes_tail = head_ends & ~next_is_tail, head_ends & next_is_tail
    # A closed page outlasts a step, so the head ends at most once in one.
    full = queues.tail * _SLACK >= jnp.maximum(speed * network.step_us, queues.bytes * _TAIL_SHARE)
    closes = full & ~takes_tail & (_following(queues.last) != queues.first)
    first, last = (queues.first + takes_page) & PAGES - 1, (queues.last + closes) & PAGES - 1

    oldest_us = queues.age_us + dt
    head_us = jnp.minimum((tick - queues.head_tick) * network.step_us + dt, oldest_us)
    page_us = (tick - page_tick) * network.step_us + dt
    after = PortQueues(
        head=(1 - of_head) * queues.head + (head_ends - of_page) * page,
        closed=(first != last) * (queues.closed + closes * queues.tail - takes_page * page),
        tail=~(closes | takes_tail) * queues.tail,
        ring=ring,
        ring_tick=ring_tick,
        head_tick=jnp.where(head_ends, page_tick, queues.head_tick),
        first=first,
        last=last,
        age_us=oldest_us + of_head * (head_us - oldest_us) + of_page * (page_us - head_us),
    )
    return after, _PageMoves(
        served=of_head + of_page,
        write_slot=jnp.where(closes, queues.last, NO_PAGE),
        read_slot=jnp.where(takes_page, queues.first, NO_PAGE),
        tail_promoted=takes_tail,
    )


def _serve_connections(
    backlog: Backlog, moves: _PageMoves, ports: Int[Array, "hop connection"]
) -> tuple[Backlog, PerHop]:
    """Each connection's part in what its ports did. Also: its old bytes that left each hop."""
    served, (written, read, promoted) = take(moves.served, ports), take_small(moves[1:], ports)
    takes_tail, closes = promoted > 0, written != NO_PAGE
    ring, stored = rings.read(
        rings.write(backlog.ring, _cells(written), backlog.tail), _cells(read)
    )
    takes_page = (read == backlog.first) & (read != NO_PAGE)
    closed_page = jnp.where(takes_page, stored, 0)
    page = jnp.where(takes_tail, backlog.tail, closed_page)

    first = jnp.where(read == backlog.last, NO_PAGE, _following(read))
    first = jnp.where(takes_page, first, backlog.first)
    closed = jnp.where(first == NO_PAGE, 0, backlog.closed - closed_page)
    adds_page = closes & (backlog.tail > 0)
    of_head = jnp.where(served >= 1, 1, served)
    of_page = served - of_head
    after = backlog.replace(
        head=(1 - of_head) * backlog.head + ((served >= 1) - of_page) * page,
        closed=closed + closes * backlog.tail,
        tail=jnp.where(closes | takes_tail, 0, backlog.tail),
        ring=ring,
        first=jnp.where(adds_page & (first == NO_PAGE), written, first),
        last=jnp.where(adds_page, written, backlog.last),
    )
    return after, of_head * backlog.head + of_page * page


def _following(slot: Array) -> Array:
    return (slot + 1) & PAGES - 1


def _cells(slot: Int[Array, "*owner"]) -> Int[Array, "*owner"]:
    """Where in a flat ring each owner's page in this slot is."""
    return slot * slot.size + jnp.arange(slot.size).reshape(slot.shape)


def _passing_share(spare: PerPort, arriving: PerPort) -> PerPort:
    """The share of new bytes that need not queue."""
    return jnp.where(arriving <= spare * _SLACK, 1, spare / jnp.maximum(arriving, 1e-3))


def _fraction(part: PerPort, whole: PerPort) -> PerPort:
    """part / whole, at most 1; and 1 of nothing."""
    return jnp.where(part >= whole, 1, part / jnp.maximum(whole, 1e-3))
