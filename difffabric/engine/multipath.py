"""What a route is beyond one port for each hop: trunks of several paths, and detours round failed
links. `fabric/trunks.py` says what trunks and lanes are.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from difffabric.engine.indexing import segment_sum, take
from difffabric.engine.paths import paths_at
from difffabric.engine.types import (
    ByHop,
    Network,
    Passage,
    PerLane,
    PerPort,
    PerRow,
    State,
    TrunkQueues,
)
from difffabric.fabric.trunks import NONE

PerChoice = Float[Array, "place group"]
PerGroup = Float[Array, " group"]
TRACE_BYTES = 1e-3  # added to each part of a whole, so that nothing at all divides evenly
_ROUNDS = 3  # of Newton's method for a level; each is exact unless another port changes sides


def split(passage: Passage, hop: int, arriving: ByHop, excess: PerPort) -> tuple[PerPort, PerLane]:
    """What arrives at each port, and at each of this hop's lanes.

    A trunk's bytes are at the switches that the hop before led them to, and each switch splits
    its own. `excess` is what a port would hold after the step, or less than 0 if it has room.
    """
    trunks, ports = passage.trunks, len(excess)
    (earlier, feeding), (_, lanes) = trunks.at(hop - 1), trunks.at(hop)
    if not len(lanes.port):
        return arriving[:ports], lanes.even
    at_outlet = segment_sum(feeding.outlet, passage.left[earlier], trunks.outlets) + TRACE_BYTES
    weight = take(at_outlet, lanes.inlet) * lanes.even
    whole = jnp.maximum(segment_sum(lanes.trunk, weight, trunks.count), TRACE_BYTES / 2)
    entering = weight * take(arriving[ports:] / whole, lanes.trunk)

    choices = trunks.choices[hop]
    if len(choices) > 1:
        groups, real = choices.shape[1], choices != NONE
        at_group = segment_sum(lanes.group, entering, groups)
        shares = shortest_queue_shares(take(excess, real * choices), real, at_group)
        share = take(shares.ravel(), lanes.place * groups + lanes.group)
        entering *= jnp.where(trunks.adaptive, share / lanes.even, 1)
    return arriving[:ports] + segment_sum(lanes.port, entering, ports), entering


def join(passage: Passage, hop: int, entering: PerLane, staying: PerPort) -> tuple[Passage, ByHop]:
    """Given the share of new bytes that queues at each port: that at each trunk too."""
    trunks, (span, lanes) = passage.trunks, passage.trunks.at(hop)
    stayed = entering * take(staying, lanes.port)
    whole, part = (segment_sum(lanes.trunk, x, trunks.count) for x in (entering, stayed))
    after = passage.replace(
        left=passage.left.at[span].add(entering - stayed),
        stayed=passage.stayed.at[span].set(stayed),
        trunk_stayed=passage.trunk_stayed + part,
    )
    share = jnp.where(part >= whole, part > 0, part / jnp.maximum(whole, TRACE_BYTES))
    return after, jnp.append(staying, share)


def dropped(passage: Passage, share: PerPort) -> tuple[Passage, ByHop]:
    """Given the share of each port's new bytes that is dropped: that of each trunk's too."""
    trunks = passage.trunks
    lost = passage.stayed * trunks.of_ports(share)
    by_trunk = jnp.minimum(trunks.sum(lost) / jnp.maximum(passage.trunk_stayed, TRACE_BYTES), 1)
    kept = passage.replace(
        stayed=passage.stayed - lost, trunk_stayed=passage.trunk_stayed * (1 - by_trunk)
    )
    return kept, jnp.append(share, by_trunk)


def queued(queues: TrunkQueues, passage: Passage) -> TrunkQueues:
    """With the bytes that stayed."""
    return queues.replace(
        order=queues.order.replace(tail=queues.order.tail + passage.trunk_stayed),
        lanes=queues.lanes.replace(tail=queues.lanes.tail + passage.stayed),
    )


def mean_by_hop(passage: Passage | None, per_port: PerPort) -> ByHop:
    """With each trunk's mean over the bytes that left it."""
    if not passage:
        return per_port
    trunks, weight = passage.trunks, passage.left + TRACE_BYTES
    return jnp.append(per_port, trunks.sum(trunks.of_ports(per_port) * weight) / trunks.sum(weight))


def max_by_hop(passage: Passage | None, per_port: PerPort) -> ByHop:
    """With each trunk's largest among the ports by which bytes left it."""
    if not passage:
        return per_port
    used = passage.left > 1
    return jnp.append(per_port, passage.trunks.max(used * passage.trunks.of_ports(per_port)))


def held_by_port(state: State, passage: Passage, held: ByHop) -> tuple[State, PerPort]:
    """For PFC: the bytes of each port that the next switch now holds.

    `held` is what the connections of each trunk have at their next hop. Where a trunk leads to
    several switches, the next trunk's lanes tell how much is in each. The ports into a switch
    share that as they shared what it held and what it was sent.
    """
    trunks, lanes, queues = passage.trunks, passage.trunks.lanes, state.trunk_queues
    assert queues
    at_outlet = segment_sum(trunks.sole_outlet, held[-trunks.count :], trunks.outlets)
    at_outlet += segment_sum(lanes.inlet, queues.lanes.bytes[0], trunks.outlets)
    part = queues.held + passage.left + TRACE_BYTES
    whole = jnp.maximum(segment_sum(lanes.outlet, part, trunks.outlets), TRACE_BYTES)
    by_lane = part * take(at_outlet / whole, lanes.outlet)
    state = state.replace(trunk_queues=queues.replace(held=by_lane))
    return state, held[: -trunks.count].at[lanes.port].add(by_lane)


def trunk_waits_us(network: Network, state: State) -> PerRow:
    """How long the bytes now leaving a route's trunks waited: in order, and at the worst ports."""
    trunks, queues = network.trunks, state.trunk_queues
    assert trunks and queues
    longest_us = trunks.max((queues.lanes.bytes[0] > 1) * trunks.of_ports(state.queues.age_us))
    by_hop = jnp.pad(jnp.stack([queues.order.age_us, longest_us]), ((0, 0), (network.ports, 0)))
    return take(by_hop, state.paths.hops).sum(axis=1)


def follow_routes(network: Network, state: State) -> State:
    """Move each connection to its present route, and empty the failed ports that all have left.

    Routes change at once. A connection sends again what it had queued at the hops that it leaves,
    as go-back-N would with no timeout. The old copies still take their turn at ports that are up.
    """
    if state.paths.by_state is None:
        return state
    paths, senders, busy = paths_at(network, state.paths, state.now), state.senders, state.busy
    left = paths.hops[1:] != state.paths.hops[1:]
    again_bytes = (left * state.backlog.bytes).sum(axis=0)
    backlog = state.backlog.without(left)
    senders = senders.replace(
        sent_bytes=senders.sent_bytes - again_bytes,
        posted_bytes=senders.posted_bytes - ~busy * again_bytes,  # a cancelled message's are lost
    )

    hops = jnp.concatenate([paths.hops, paths.ack])
    in_use = jnp.zeros(network.hop_count, bool).at[hops].max(jnp.broadcast_to(busy, hops.shape))
    if network.trunks:
        in_use = network.trunks.max_over_hops(in_use)
    abandoned = (network.capacity(state.now) <= 0) & ~in_use
    return state.replace(
        paths=paths,
        senders=senders,
        backlog=backlog,
        queues=state.queues.without(abandoned),
        trunk_queues=emptied(network, state.trunk_queues, abandoned),
    )


def emptied(
    network: Network, queues: TrunkQueues | None, ports: Bool[Array, " port"]
) -> TrunkQueues | None:
    """With nothing at these ports. Their trunks hand those bytes on, as if they had been served."""
    if not (network.trunks and queues):
        return None
    return queues.replace(lanes=queues.lanes.without(take(ports, network.trunks.lanes.port)))


def shortest_queue_shares(
    excess: PerChoice, real: Bool[Array, "place group"], arriving: PerGroup
) -> PerChoice:
    """Each port's share of the bytes that arrive at its group in this step.

    Under adaptive routing each packet joins the shortest queue, and ties are broken at random. As
    a fluid, that is water-filling. Ports that would run empty take equal parts, each up to what it
    has to spare. What is left raises the shortest queues to one level.

    `excess` is what a port would still hold after the step, or less than 0 if it has room.
    """
    spare = real * jnp.maximum(-excess, 0)
    passing = jnp.minimum(arriving, spare.sum(axis=0))
    queue = jnp.where(real, jnp.maximum(excess, 0), jnp.inf)
    queue = jnp.where(real, queue - queue.min(axis=0), 0)
    taken = _equal_parts(spare, passing) + _levelled(queue, real, arriving - passing)
    return jnp.where(arriving > TRACE_BYTES, _shares(taken), real / real.sum(axis=0))


def _equal_parts(spare: PerChoice, amount: PerGroup) -> PerChoice:
    """min(level, spare), at the level where that sums to the amount."""
    level = jnp.zeros_like(amount)
    for _ in range(_ROUNDS):
        full = spare <= level
        level = (amount - (full * spare).sum(axis=0)) / jnp.maximum((~full).sum(axis=0), 1)
        level = jnp.where(full.all(axis=0), amount, level)
    parts = jnp.minimum(level, spare)
    return parts + jnp.maximum(amount - parts.sum(axis=0), 0) * _shares(spare - parts)


def _levelled(queue: PerChoice, real: Array, amount: PerGroup) -> PerChoice:
    """max(level − queue, 0), at the level where that sums to the amount. The least queue is 0."""
    level = amount
    for _ in range(_ROUNDS):
        below = real & (queue <= level)
        level = (amount + (below * queue).sum(axis=0)) / below.sum(axis=0)
    return amount * _shares(real * jnp.maximum(level - queue, 0))


def _shares(parts: PerChoice) -> PerChoice:
    return parts / jnp.maximum(parts.sum(axis=0), TRACE_BYTES / 2)
