"""Stage 2, move the queues: first in, first out.

A port's queue is a ring of pages, and bytes mix only within a page. A step touches the head page,
the one after it, and the open tail. Old bytes leave first; what a port then has to spare carries
new bytes, hop after hop, so that an empty path is crossed within the step.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from difffabric.engine.network import Network, PerPort, PerSlot, Scalar, take, total_by

PerHop = Float[Array, "hop slot"]  # a route's switch ports: its hops after the NIC
_SLACK = 1 + 1e-5  # so that rounding leaves no queue at a port that is exactly full
_IN_BOUNDS = {"mode": "promise_in_bounds", "wrap_negative_indices": False, "unique_indices": True}


class Pages(NamedTuple):
    """The ports' side: all their bytes, ACKs included."""

    head: PerPort
    closed: PerPort
    tail: PerPort
    ring: Float[Array, "page port"]
    ring_tick: Int[Array, "page port"]  # when each page closed
    head_tick: Int[Array, " port"]
    first: Int[Array, " port"]  # the page after the head
    last: Int[Array, " port"]  # the tail's place
    age_us: PerPort  # how long the bytes now leaving have waited

    @classmethod
    def empty(cls, ports: int, pages: int) -> "Pages":
        zero, place = jnp.zeros(ports), jnp.zeros(ports, int)
        ring = jnp.zeros((pages, ports))
        return cls(zero, zero, zero, ring, ring.astype(int), place, place, place, zero)

    @property
    def bytes(self) -> PerPort:
        return self.head + self.closed + self.tail


class Shares(NamedTuple):
    """The connections' side: whose the data in those pages is."""

    head: PerHop
    tail: PerHop
    ring: Float[Array, "page hop slot"]
    queued: PerHop

    @classmethod
    def empty(cls, hops: int, slots: int, pages: int) -> "Shares":
        zero = jnp.zeros((hops, slots))
        return cls(zero, zero, jnp.zeros((pages, hops, slots)), zero)


class Turn(NamedTuple):
    """What each port did with its old bytes."""

    served: PerPort  # in pages: up to 1 of the head, and up to 1 more of the next
    read: Int[Array, " port"]
    read_tick: Int[Array, " port"]
    written: Int[Array, " port"]
    tail_gone: Bool[Array, " port"]
    spare: PerPort  # bytes of service left for new arrivals


def serve_old(
    network: Network, pages: Pages, service: PerPort, tick: Int[Array, ""], dt: Scalar
) -> tuple[Pages, Turn]:
    size, port = len(pages.ring), jnp.arange(network.ports)
    ring = pages.ring.at[pages.last, port].set(pages.tail, **_IN_BOUNDS)
    ring_tick = pages.ring_tick.at[pages.last, port].set(tick, **_IN_BOUNDS)
    page = ring.at[pages.first, port].get(**_IN_BOUNDS)
    page_tick = ring_tick.at[pages.first, port].get(**_IN_BOUNDS)

    turns, is_tail = service >= pages.head, pages.first == pages.last
    of_head = _fraction(service, pages.head)
    of_page = turns * _fraction(jnp.maximum(service - pages.head, 0), page)
    # A closed page outlasts a step, so the head turns at most once in one.
    full = pages.tail >= jnp.maximum(network.speed * network.step_us, pages.bytes * 4 / size)
    closes = full & ~(turns & is_tail) & ((pages.last + 1) & (size - 1) != pages.first)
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
    spare = jnp.maximum(service - pages.bytes, 0)
    return after, Turn(of_head + of_page, pages.first, page_tick, pages.last, tail_gone, spare)


def pass_on(pages: Pages, spare: PerPort, arriving: PerPort) -> tuple[Pages, PerPort, PerPort]:
    """New bytes take what is spare, and the rest join the tail. Also: the share that passed."""
    passed = jnp.where(arriving <= spare * _SLACK, 1, _fraction(spare, arriving))
    pages = pages._replace(tail=pages.tail + (1 - passed) * arriving)
    return pages, jnp.maximum(spare - arriving, 0), passed


def forward(
    pages: Pages,
    shares: Shares,
    turn: Turn,
    ports: Int[Array, "hop slot"],
    routed_tick: Int[Array, " slot"],
    sent: PerSlot,
) -> tuple[Pages, Shares, PerSlot, PerPort]:
    """Carry each connection's bytes along its route. Also: what was delivered, and what arrived
    at each port.
    """
    hop, slot = jnp.indices(ports.shape, sparse=True)
    ring = shares.ring.at[take(turn.written, ports), hop, slot].set(shares.tail, **_IN_BOUNDS)
    page = ring.at[take(turn.read, ports), hop, slot].get(**_IN_BOUNDS)
    page *= take(turn.read_tick, ports) > routed_tick  # older pages hold an earlier route's bytes
    served = take(turn.served, ports)
    of_head = jnp.where(served >= 1, 1, served)
    of_page = served - of_head
    old = of_head * shares.head + of_page * page

    spare, arrived, flow, stayed = turn.spare, jnp.zeros_like(turn.spare), sent, []
    for at, old_here in zip(ports, old, strict=True):
        arriving = total_by(at, flow, len(spare))
        pages, spare, passed = pass_on(pages, spare, arriving)
        stayed.append(flow * (1 - take(passed, at)))
        flow, arrived = flow - stayed[-1] + old_here, arrived + arriving
    joined = jnp.stack(stayed)
    after = Shares(
        head=(1 - of_head) * shares.head + ((served >= 1) - of_page) * page,
        tail=~take(turn.tail_gone, ports) * shares.tail + joined,
        ring=ring,
        queued=jnp.where(served >= 2, 0, jnp.maximum(shares.queued - old, 0)) + joined,
    )
    return pages, after, flow, arrived


def _fraction(part: PerPort, whole: PerPort) -> PerPort:
    """part / whole, at most 1; and 1 of nothing."""
    return jnp.where(part >= whole, 1, part / jnp.maximum(whole, 1e-3))
