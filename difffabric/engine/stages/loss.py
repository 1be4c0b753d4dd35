"""Drop what a queue has no room for, and send it again: by go-back-N, or selectively.

Bytes are dropped as a fluid, so connections lose in proportion to what they send. What turns on a
single packet is drawn: whether a receiver misses one, and whether anything arrives after it.
"""

import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array

from difffabric.engine import multipath
from difffabric.engine.indexing import segment_sum, take
from difffabric.engine.stages.pfc import free_bytes
from difffabric.engine.stages.react import uniform
from difffabric.engine.types import (
    TOLERANCE_BYTES,
    UNLIMITED,
    Budget,
    Departures,
    Drops,
    Losses,
    Network,
    PerConnection,
    PerPort,
    Scalar,
    Sent,
    State,
)

_SURE = 1 - 1e-6  # as a probability, whose hazard is still finite
_SEED = 0x5EED  # so that these draws are not those of the marks


def dropped_share(network: Network, state: State, left: PerPort, stayed: PerPort) -> PerPort:
    """Of the new bytes that `stayed` in each queue, behind the old ones that are `left`."""
    assert state.losses
    share = jnp.zeros_like(stayed)
    if network.is_lossy is not None:
        excess = left + stayed - _limit_bytes(network, state, left + stayed)
        share = network.is_lossy * jnp.clip(excess / jnp.maximum(stayed, 1e-3), 0, 1)
    return jnp.where(state.losses.discarding, 1, share)


def _limit_bytes(network: Network, state: State, wanted: PerPort) -> PerPort:
    """drop_share × the buffer that is free after this step, in which all the switch's queues grow.

    Queues that all aimed at the present limit would overshoot it, and then swing for ever.
    """
    assert network.classes and network.switch is not None and network.is_lossy is not None
    own, before = network.switch, state.queues.bytes

    def over_switch(each: PerPort) -> PerPort:
        return take(segment_sum(own, each, network.switches), own)

    share = network.of_class(network.classes.drop_share)
    free = take(free_bytes(network, state.ingress.shared), own)
    is_full = network.is_lossy & (wanted > share * (free - over_switch(wanted - before)))
    growth = over_switch(jnp.where(is_full, share * free, wanted) - before)
    return share * (free - growth / (1 + over_switch(is_full * share)))


def discard(
    network: Network, state: State, budget: Budget, moved: Departures
) -> tuple[State, Departures]:
    """A PFC watchdog empties the queue that it has caught, and lets it be once the pause ends."""
    losses, drops, backlog = state.losses, moved.drops, state.backlog
    if not (losses and drops) or network.watchdog_us is None:
        return state, moved
    by_hop = jnp.pad(losses.discarding, (0, network.hop_count - network.ports))
    gone = take(by_hop, state.paths.hops[1:])
    drops = drops.replace(
        bytes=drops.bytes + gone * backlog.bytes,
        share=jnp.where(gone, 1, drops.share),
        port_bytes=drops.port_bytes + losses.discarding * moved.queue_after,
    )
    state = state.replace(
        queues=state.queues.without(losses.discarding),
        backlog=backlog.without(gone),
        trunk_queues=multipath.emptied(network, state.trunk_queues, losses.discarding),
        losses=losses.replace(discarding=losses.discarding & (budget.allowance <= 0)),
    )
    return state, moved.replace(drops=drops, queue_after=state.queues.bytes)


def recover(network: Network, state: State, sent: Sent, moved: Departures, dt: Scalar) -> State:
    """Note what each connection has lost, and set its sender back by what it now knows of."""
    if not (losses := state.losses):
        return state
    assert moved.drops
    seed = 0 if state.law.smooth or state.differentiable else state.seed
    draw = uniform(state.replace(seed=jnp.uint32(_SEED) + seed))
    losses = losses.replace(
        missing_bytes=losses.missing_bytes + moved.drops.bytes.sum(axis=0),
        dropped_bytes=losses.dropped_bytes + moved.drops.port_bytes,
    )
    if network.selective:
        losses, again = _selective(network, state, losses, sent, moved, draw, dt)
    else:
        losses, again = _go_back_n(network, state, losses, moved, draw, dt)
    senders = state.senders.replace(sent_bytes=state.senders.sent_bytes - state.busy * again)
    return state.replace(senders=senders, losses=losses.without(~state.busy))


def _selective(
    network: Network,
    state: State,
    losses: Losses,
    sent: Sent,
    moved: Departures,
    draw: PerConnection,
    dt: Scalar,
) -> tuple[Losses, PerConnection]:
    """A loss is noticed when the bytes behind it arrive. If the last packet is lost, none does."""
    assert moved.drops and network.timeout_us is not None
    queued, missing = state.backlog.total_bytes, losses.missing_bytes
    sends_packet = jnp.minimum(sent.bytes / network.packet_bytes, 1)
    last_lost = draw < sends_packet * _chance(moved.drops.share)
    has_gap = jnp.where(draw < sends_packet, last_lost, losses.has_gap)
    due_us = jnp.where(has_gap & (moved.delivered <= 0), losses.due_us - dt, network.timeout_us)
    has_gap &= due_us > 0

    unheard = queued + moved.delivered * (1 + state.paths.rtt_us / dt)
    noticed = moved.delivered / jnp.maximum(unheard, 1e-3)
    # The last packet's own loss goes unnoticed.
    known = jnp.maximum(missing - has_gap * network.packet_bytes, 0)
    again = known * jnp.where((queued <= 0) & ~has_gap, 1, noticed)
    # A fluid would lose a part of the rest for ever. Under half a packet rounds to none.
    is_done = state.senders.waiting_bytes + queued + missing < network.packet_bytes / 2
    missing, again = ~is_done * (missing - again), ~is_done * again
    return losses.replace(missing_bytes=missing, has_gap=has_gap, due_us=due_us), again


def _go_back_n(
    network: Network,
    state: State,
    losses: Losses,
    moved: Departures,
    draw: PerConnection,
    dt: Scalar,
) -> tuple[Losses, PerConnection]:
    """The receiver discards all that follows a gap, and sends one NACK for it. The sender goes back
    at that NACK, or at its timeout; what it then has in the fabric is stale.
    """
    assert moved.drops and network.timeout_us is not None
    drops, delivered, packet_bytes = moved.drops, moved.delivered, network.packet_bytes
    queued = state.backlog.total_bytes
    stale_delivered = jnp.minimum(delivered, losses.stale_bytes)
    stale = losses.stale_bytes - stale_delivered
    ahead = jnp.cumsum(state.backlog.bytes[::-1], axis=0)[::-1]  # of what reaches each hop
    hits_stale = ahead + drops.bytes / 2 < stale
    stale = jnp.minimum(stale - jnp.minimum((hits_stale * drops.bytes).sum(axis=0), stale), queued)
    stale_lost = losses.stale_bytes - stale_delivered - stale

    before_gap = losses.before_gap_bytes - delivered - stale_lost
    discarded = jnp.clip(-before_gap, 0, delivered - stale_delivered)
    taken = delivered - stale_delivered - discarded
    before_gap = jnp.minimum(before_gap, _next_gap(network, drops, ~hits_stale, ahead, draw))
    has_gap = before_gap < UNLIMITED / 2
    missing = losses.missing_bytes + stale_delivered + discarded

    # Until the awaited packet has come, the receiver says nothing.
    awaited = jnp.maximum(losses.awaited_bytes - taken, 0)
    is_silent = (awaited > 0) | (has_gap & (taken <= 0))
    due_us = jnp.where(is_silent, losses.due_us - dt, network.timeout_us)
    nacks = (before_gap < -packet_bytes / 2) & (awaited <= 0)
    due_us = jnp.where(nacks, jnp.minimum(due_us, state.paths.rtt_us + state.acks.wait_us), due_us)

    goes_back = has_gap & (due_us <= dt / 2)
    stale = jnp.where(goes_back, queued, stale)
    # Where the draw spared every packet, the fluid's lost bytes are made up at once.
    again = jnp.where(has_gap & ~goes_back, 0, missing + stale)
    return losses.replace(
        missing_bytes=missing - again,
        has_gap=has_gap & ~goes_back,
        due_us=jnp.where(goes_back, network.timeout_us, due_us),
        stale_bytes=stale,
        before_gap_bytes=stop_gradient(jnp.where(has_gap & ~goes_back, before_gap, UNLIMITED)),
        awaited_bytes=stop_gradient(jnp.where(nacks, packet_bytes, awaited)),
    ), jnp.where(again > TOLERANCE_BYTES / 4, again, 0)


def _next_gap(
    network: Network, drops: Drops, counts: Array, ahead: Array, draw: PerConnection
) -> PerConnection:
    """The bytes ahead of the first packet that is lost in this step; unlimited if none is."""
    drops, ahead = stop_gradient((drops, ahead))
    share, lost = jnp.clip(drops.share, 1e-6, _SURE), counts * drops.bytes
    hazard = lost / network.packet_bytes * -jnp.log1p(-share) / share
    total, until = hazard.sum(axis=0), -jnp.log1p(-draw)
    passed = until * network.packet_bytes / -jnp.log1p(-share)  # of this step's, before that one
    at_hop = ahead - drops.kept_bytes + jnp.minimum(passed, drops.kept_bytes)
    return jnp.where(until < total, (hazard * at_hop).sum(axis=0) / (total + 1e-9), UNLIMITED)


def _chance(share: Array) -> PerConnection:
    """That a packet is dropped somewhere on its route."""
    return 1 - jnp.prod(1 - stop_gradient(share), axis=0)
