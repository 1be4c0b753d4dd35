"""Stage 3, move the queues: first in, first out.

A port's queue is a row of pages, and bytes mix only within a page:

    out <- [ head ] [ closed ] [ closed ] ... [ tail ] <- in

The closed pages lie in a ring. A step touches the head, the page after it, and the open tail. Old
bytes leave first. What a port then has to spare carries ACKs and then new data, hop after hop, so
that an empty path is crossed within the step.

Where switches spread packets, a connection's hop may be a trunk of several ports. The trunk has a
part in each port's pages, and pages of its own, in which its connections have their parts.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from difffabric.engine.adjoint import rings
from difffabric.engine.indexing import put, segment_sum, take
from difffabric.engine.network import UNLIMITED, Network, PerConnection, PerPort, Scalar
from difffabric.engine.routing.passage import Passage
from difffabric.engine.routing.trunks import PerLane, Trunks
from difffabric.fusion import fusion_barrier
from difffabric.pytree import Pytree

if TYPE_CHECKING:
    from difffabric.engine.stages.budget import Budget
    from difffabric.engine.stages.nic import Sent
    from difffabric.engine.state import State

PerHop = Float[Array, "hop connection"]  # a route's switch ports: its hops after the NIC
PAGES = 64  # of a ring
_NO_PAGE = PAGES  # a spare cell beside the ring
_TAIL_SHARE = 4 / PAGES  # the tail closes at this share of the queue, or at a tick's service
_PLACE_BITS = 7
_SLACK = 1 + 1e-5  # so that rounding does not decide for a port or a page that is exactly full


class PortQueues(Pytree):
    """Each port's bytes, ACKs included."""

    head: PerPort
    closed: PerPort
    tail: PerPort
    ring: Float[Array, " page*port"]
    ring_tick: Int[Array, " page*port"]  # when each page closed
    head_tick: Int[Array, " port"]
    first: Int[Array, " port"]  # the place of the page after the head
    last: Int[Array, " port"]  # where the tail will go
    age_us: PerPort  # how long the bytes now leaving have waited

    @classmethod
    def empty(cls, ports: int) -> Self:
        zero, place = jnp.zeros(ports), jnp.zeros(ports, int)
        ring = jnp.zeros(PAGES * ports)
        return cls(zero, zero, zero, ring, ring.astype(int), place, place, place, zero)

    @property
    def bytes(self) -> PerPort:
        return self.head + self.closed + self.tail

    def emptied(self, chosen: Array) -> Self:
        cleared = ("head", "closed", "tail", "age_us")
        return self.replace(
            first=jnp.where(chosen, self.last, self.first),
            **{name: jnp.where(chosen, 0, getattr(self, name)) for name in cleared},
        )


class ConnectionBacklog(Pytree):
    """Each connection's part in the pages of each port on its route."""

    head: PerHop
    closed: PerHop
    tail: PerHop
    ring: Float[Array, " page*hop*connection"]
    # The closed pages from `first` to `last` hold its bytes. Other cells are stale.
    first: Int[Array, "hop connection"]
    last: Int[Array, "hop connection"]
    total_bytes: PerConnection

    @classmethod
    def empty(cls, hops: int, connections: int) -> Self:
        zero, none = jnp.zeros((hops, connections)), jnp.full((hops, connections), _NO_PAGE, int)
        return cls(zero, zero, zero, jnp.zeros((PAGES + 1) * zero.size), none, none, zero[0])

    @property
    def bytes(self) -> PerHop:
        return self.head + self.closed + self.tail

    def without(self, gone: Array) -> Self:
        """With no bytes for these connections, or at these of their hops."""
        by_hop = gone.ndim == 2
        left = jnp.where(gone, 0, self.bytes if by_hop else self.total_bytes)
        return self.replace(
            head=jnp.where(gone, 0, self.head),
            closed=jnp.where(gone, 0, self.closed),
            tail=jnp.where(gone, 0, self.tail),
            first=jnp.where(gone, _NO_PAGE, self.first),
            total_bytes=left.sum(axis=0) if by_hop else left,
        )


class TrunkQueues(Pytree):
    order: PortQueues  # each trunk's bytes, in the order in which they began to wait
    lanes: ConnectionBacklog  # the same bytes, by the port at which they wait
    held: PerLane  # of the bytes that have left a lane, those in the next switch

    @classmethod
    def empty(cls, trunks: Trunks) -> Self:
        lanes, order = len(trunks.lanes.port), PortQueues.empty(trunks.count)
        return cls(order, ConnectionBacklog.empty(1, lanes), jnp.zeros(lanes))

    def joined(self, passage: Passage) -> Self:
        return self.replace(
            order=self.order.replace(tail=self.order.tail + passage.trunk_stayed),
            lanes=self.lanes.replace(tail=self.lanes.tail + passage.stayed),
        )


class Departures(Pytree):
    """What left the ports in this step."""

    delivered: PerConnection  # bytes that left the last port
    port_bytes: PerPort  # ACKs included
    service: PerPort  # the bytes that each port could have sent
    queue_before: PerPort
    queue_after: PerPort
    passage: Passage | None  # through the trunks

    @property
    def mean_queue(self) -> PerPort:
        return (self.queue_before + self.queue_after) / 2

    def by_hop(self, per_port: PerPort) -> Array:
        """With each trunk's mean, if there are trunks."""
        return self.passage.mean_by_hop(per_port) if self.passage else per_port


class _PageMoves(Pytree):
    """What each port did with its pages."""

    served: PerPort  # in pages: up to 1 of the head, and up to 1 more of the next
    # Whether the tail became the head, the place that was read, and the place that was written:
    # three numbers in one, since a gather is dear.
    places: Int[Array, " port"]


def move_queues(
    network: Network, state: State, budget: Budget, sent: Sent
) -> tuple[State, Departures]:
    ports, before, acks = state.paths.hops[1:], state.queues.bytes, budget.ack_bytes
    unpausable = network.is_nic & network.acks_pass_pause
    service = jnp.where(unpausable, budget.usable, jnp.minimum(budget.usable, budget.allowance))
    service = fusion_barrier(service)
    queues, moves = _serve_ports(
        network, state.queues, service, network.speed, state.tick, budget.dt
    )
    trunk_queues, passage = state.trunk_queues, None
    if trunk_queues:
        trunk_queues, passage, moves = _serve_trunks(network, state, moves, budget.dt)
    backlog, old_bytes = _serve_connections(state.backlog, moves, ports)

    spare = fusion_barrier(jnp.maximum(service - before, 0))
    arrived, stayed = acks, (1 - _passing_share(spare, acks)) * acks
    flow, joined = sent.bytes, []
    for hop, (port, old_here) in enumerate(zip(ports, old_bytes, strict=True), 1):
        arriving = segment_sum(port, flow, network.hop_count)
        if passage:
            arriving, entering = passage.split(hop, arriving, before + arrived - service)
        staying = fusion_barrier(1 - _passing_share(jnp.maximum(spare - arrived, 0), arriving))
        arrived, stayed = arrived + arriving, stayed + staying * arriving
        if passage:
            passage, staying = passage.join(hop, entering, staying)
        joined.append(flow * take(staying, port))
        flow = fusion_barrier(flow - joined[-1] + old_here)

    queues = queues.replace(tail=fusion_barrier(queues.tail + stayed))
    after = fusion_barrier(queues.bytes)
    held_up = (after > 0) | (service <= 0)
    age_us = jnp.where(spare > 0, budget.dt * after / (arrived + 1e-3), queues.age_us * held_up)
    backlog = backlog.replace(tail=backlog.tail + jnp.stack(joined))
    backlog = backlog.replace(total_bytes=fusion_barrier(sum(backlog.bytes, jnp.zeros_like(flow))))
    port_bytes = fusion_barrier(jnp.minimum(service, before) + arrived - stayed + sent.port_bytes)
    state = state.replace(queues=queues.replace(age_us=age_us), backlog=backlog)
    if trunk_queues and passage:
        state = state.replace(trunk_queues=trunk_queues.joined(passage))
    return state, Departures(flow, port_bytes, service, before, after, passage)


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
    closes = fusion_barrier(full & ~takes_tail & (_following(queues.last) != queues.first))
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
    # Most steps read and write the spare cell alone, which keeps them in the cache.
    places = takes_tail.astype(int)
    for is_needed, place in ((takes_page, queues.first), (closes, queues.last)):
        places = places << _PLACE_BITS | jnp.where(is_needed, place, _NO_PAGE)
    return after, _PageMoves(of_head + of_page, places)


def _serve_connections(
    backlog: ConnectionBacklog, moves: _PageMoves, ports: Int[Array, "hop connection"]
) -> tuple[ConnectionBacklog, PerHop]:
    """Each connection's part in what its ports did. Also: its old bytes that left each hop."""
    places, served, mask = take(moves.places, ports), take(moves.served, ports), 2**_PLACE_BITS - 1
    written, read = places & mask, places >> _PLACE_BITS & mask
    takes_tail, closes = places >> 2 * _PLACE_BITS > 0, written != _NO_PAGE
    ring, stored = rings.read(
        rings.write(backlog.ring, _cells(written), backlog.tail), _cells(read)
    )
    takes_page = (read == backlog.first) & (read != _NO_PAGE)
    closed_page = jnp.where(takes_page, stored, 0)
    page = jnp.where(takes_tail, backlog.tail, closed_page)

    first = jnp.where(read == backlog.last, _NO_PAGE, _following(read))
    first = jnp.where(takes_page, first, backlog.first)
    closed = jnp.where(first == _NO_PAGE, 0, backlog.closed - closed_page)
    adds_page = closes & (backlog.tail > 0)
    of_head = jnp.where(served >= 1, 1, served)
    of_page = served - of_head
    after = backlog.replace(
        head=(1 - of_head) * backlog.head + ((served >= 1) - of_page) * page,
        closed=closed + closes * backlog.tail,
        tail=jnp.where(closes | takes_tail, 0, backlog.tail),
        ring=ring,
        first=jnp.where(adds_page & (first == _NO_PAGE), written, first),
        last=jnp.where(adds_page, written, backlog.last),
    )
    return after, fusion_barrier(of_head * backlog.head + of_page * page)


def _following(place: Array) -> Array:
    return (place + 1) & PAGES - 1


def _cells(place: Int[Array, "*owner"]) -> Int[Array, "*owner"]:
    """Where in a flat ring each owner's page at this place is."""
    return place * place.size + jnp.arange(place.size).reshape(place.shape)


def _passing_share(spare: PerPort, arriving: PerPort) -> PerPort:
    """The share of new bytes that need not queue."""
    return jnp.where(arriving <= spare * _SLACK, 1, spare / jnp.maximum(arriving, 1e-3))


def _fraction(part: PerPort, whole: PerPort) -> PerPort:
    """part / whole, at most 1; and 1 of nothing."""
    return jnp.where(part >= whole, 1, part / jnp.maximum(whole, 1e-3))
