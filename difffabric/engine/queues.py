"""Stage 2, move the queues: first in, first out.

A port's queue is a ring of pages, and bytes mix only within a page. A step touches the head page,
the one after it, and the open tail. Old bytes leave first; what a port then has to spare carries
ACKs and then new data, hop after hop, so that an empty path is crossed within the step.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from difffabric.engine.indexing import once, put, take, total_by
from difffabric.engine.network import Network, PerPort, PerSlot, Scalar

PerHop = Float[Array, "hop slot"]  # a route's switch ports: its hops after the NIC
_SLACK = 1 + 1e-5  # so that rounding leaves no queue at a port that is exactly full
_PLACE_BITS = 7  # so a ring has at most 64 pages, and one to spare
_OLD = 2**15  # ticks; no page is taken for older


class Pages(NamedTuple):
    """The ports' side: all their bytes, ACKs included."""

    head: PerPort
    closed: PerPort
    tail: PerPort
    ring: Float[Array, " page*port"]
    ring_tick: Int[Array, " page*port"]  # when each page closed
    head_tick: Int[Array, " port"]
    first: Int[Array, " port"]  # the page after the head
    last: Int[Array, " port"]  # the tail's place
    age_us: PerPort  # how long the bytes now leaving have waited

    @classmethod
    def empty(cls, ports: int, pages: int) -> "Pages":
        zero, place = jnp.zeros(ports), jnp.zeros(ports, int)
        ring = jnp.zeros(pages * ports)
        return cls(zero, zero, zero, ring, ring.astype(int), place, place, place, zero)

    @property
    def bytes(self) -> PerPort:
        return self.head + self.closed + self.tail


class Shares(NamedTuple):
    """The connections' side: whose the data in those pages is."""

    head: PerHop
    tail: PerHop
    ring: Float[Array, " page*hop*slot"]
    queued: PerHop

    @classmethod
    def empty(cls, hops: int, slots: int, pages: int) -> "Shares":
        zero = jnp.zeros((hops, slots))
        return cls(zero, zero, jnp.zeros((pages + 1) * hops * slots), zero)


class Moved(NamedTuple):
    pages: Pages
    shares: Shares
    delivered: PerSlot  # bytes
    forwarded: PerPort  # bytes that left, but for a NIC's own data


class _Turn(NamedTuple):
    """What each port did with its old bytes."""

    served: PerPort  # in pages: up to 1 of the head, and up to 1 more of the next
    places: Int[Array, " port"]  # four numbers in one, since a gather is dear


def move(
    network: Network,
    pages: Pages,
    shares: Shares,
    ports: Int[Array, "hop slot"],
    route_ticks: Int[Array, " slot"],
    service: PerPort,
    acks: PerPort,
    sent: PerSlot,
    tick: Int[Array, ""],
    dt: Scalar,
) -> Moved:
    """`service`, `acks` and `sent` are this step's bytes; `route_ticks` is each route's age."""
    before = pages.bytes
    pages, turn = _serve_ports(network, pages, service, tick, dt)
    shares, old = _serve_shares(shares, turn, ports, route_ticks)

    spare = once(jnp.maximum(service - before, 0))
    arrived, stayed = acks, (1 - _passing(spare, acks)) * acks
    flow, joined = sent, []
    for at, old_here in zip(ports, old, strict=True):
        arriving = total_by(at, flow, network.ports)
        staying = once(1 - _passing(jnp.maximum(spare - arrived, 0), arriving))
        arrived, stayed = arrived + arriving, stayed + staying * arriving
        joined.append(flow * take(staying, at))
        flow = once(flow - joined[-1] + old_here)
    pages = pages._replace(tail=once(pages.tail + stayed))
    queue, new = pages.bytes, jnp.stack(joined)
    age_us = jnp.where(spare > 0, dt * queue / (arrived + 1e-3), pages.age_us * (queue > 0))
    return Moved(
        pages=pages._replace(age_us=age_us),
        shares=shares._replace(tail=shares.tail + new, queued=shares.queued + new),
        delivered=flow,
        forwarded=jnp.minimum(service, before) + arrived - stayed,
    )


def _serve_ports(
    network: Network, pages: Pages, service: PerPort, tick: Int[Array, ""], dt: Scalar
) -> tuple[Pages, _Turn]:
    size = len(pages.ring) // network.ports
    written, read = _cells(pages.last), _cells(pages.first)
    ring = put(pages.ring, written, pages.tail)
    ring_tick = put(pages.ring_tick, written, jnp.full_like(written, tick))
    page, page_tick = take(ring, read), take(ring_tick, read)

    turns, is_tail = service >= pages.head, pages.first == pages.last
    of_head = _fraction(service, pages.head)
    of_page = turns * _fraction(jnp.maximum(service - pages.head, 0), page)
    # A closed page outlasts a step, so the head turns at most once in one.
    full = pages.tail >= jnp.maximum(network.speed * network.step_us, pages.bytes * (4 / size))
    closes = once(full & ~(turns & is_tail) & ((pages.last + 1) & (size - 1) != pages.first))
    advances, tail_gone = turns & ~is_tail, closes | (turns & is_tail)
    first, last = (pages.first + advances) & (size - 1), (pages.last + closes) & (size - 1)

    oldest_us = pages.age_us + dt
    head_us = jnp.minimum((tick - pages.head_tick) * network.step_us + dt, oldest_us)
    page_us = (tick - page_tick) * network.step_us + dt
    after = Pages(
        head=(1 - of_head) * pages.head + (turns - of_page) * page,
        closed=(first != last) * (pages.closed + closes * pages.tail - advances * page),
        tail=~tail_gone * pages.tail,
        ring=ring,
        ring_tick=ring_tick,
        head_tick=jnp.where(turns, page_tick, pages.head_tick),
        first=first,
        last=last,
        age_us=oldest_us + of_head * (head_us - oldest_us) + of_page * (page_us - head_us),
    )
    places = jnp.minimum(tick - page_tick, _OLD) << 1 | tail_gone
    # A tail that stays open goes to the spare page and back, which keeps most steps in the cache.
    for is_needed, place in ((advances, pages.first), (closes, pages.last)):
        places = places << _PLACE_BITS | jnp.where(is_needed, place, size)
    return after, _Turn(of_head + of_page, places)


def _serve_shares(
    shares: Shares, turn: _Turn, ports: Int[Array, "hop slot"], route_ticks: Int[Array, " slot"]
) -> tuple[Shares, PerHop]:
    """Each connection's part in what its ports did. Also: its old bytes that left each hop."""
    places, served, mask = take(turn.places, ports), take(turn.served, ports), 2**_PLACE_BITS - 1
    written, read = places & mask, places >> _PLACE_BITS & mask
    tail_gone, page_ticks = places >> 2 * _PLACE_BITS & 1, places >> 2 * _PLACE_BITS + 1
    ring = put(shares.ring, _cells(written), shares.tail)
    # A page that is older than the route holds an earlier route's bytes.
    page = jnp.where(page_ticks < route_ticks, take(ring, _cells(read)), 0)
    of_head = jnp.where(served >= 1, 1, served)
    of_page = served - of_head
    old = once(of_head * shares.head + of_page * page)
    after = Shares(
        head=(1 - of_head) * shares.head + ((served >= 1) - of_page) * page,
        tail=jnp.where(tail_gone, 0, shares.tail),
        ring=ring,
        queued=jnp.where(served >= 2, 0, jnp.maximum(shares.queued - old, 0)),
    )
    return after, old


def _cells(place: Int[Array, "*owner"]) -> Int[Array, "*owner"]:
    """Where in a flat ring each owner's page at this place is."""
    return place * place.size + jnp.arange(place.size).reshape(place.shape)


def _passing(spare: PerPort, arriving: PerPort) -> PerPort:
    """The share of new bytes that need not queue."""
    return jnp.where(arriving <= spare * _SLACK, 1, spare / jnp.maximum(arriving, 1e-3))


def _fraction(part: PerPort, whole: PerPort) -> PerPort:
    """part / whole, at most 1; and 1 of nothing."""
    return jnp.where(part >= whole, 1, part / jnp.maximum(whole, 1e-3))
