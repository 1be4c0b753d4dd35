"""Share each port among its classes: weighted max-min, as deficit round robin does by packets.

Every other stage takes a class's queue for a port of its own, with the budget that it gets here.
"""

from functools import reduce
from itertools import accumulate

import jax.numpy as jnp
from jaxtyping import Array, Float

from difffabric.engine.indexing import computed_once, segment_sum, take
from difffabric.engine.stages.nic import paced_rate
from difffabric.engine.types import UNLIMITED, Budget, Network, PerPort, Sent, State

ByClass = Float[Array, "class port"]
_TRACE_BYTES = 1e-3


def share_nics(network: Network, state: State, budget: Budget) -> Budget:
    """ACKs go first. A class may then use what the others leave, or else its weight's worth."""
    if (weights := state.control.weights) is None:
        return budget
    senders, dt = state.senders, budget.dt
    ready = jnp.minimum(
        paced_rate(network, state, dt) * senders.active_us(dt), senders.waiting_bytes
    )
    demand = jnp.minimum(segment_sum(state.paths.data[0], ready, network.ports), budget.allowance)
    total = network.by_class(budget.capacity)[0] - network.by_port(budget.ack_bytes)
    _, open_to = max_min(weights, network.by_class(demand), jnp.maximum(total, 0))
    usable = jnp.minimum(budget.usable, open_to.ravel() + budget.ack_bytes)
    return budget.replace(usable=jnp.where(network.is_nic, usable, budget.usable))


def share_switches(network: Network, state: State, budget: Budget, sent: Sent) -> Budget:
    """Each class gets its part of what it is expected to want, and a like part of what is left."""
    if (weights := state.control.weights) is None:
        return budget
    wanted = state.queues.bytes + budget.ack_bytes + _expected_bytes(network, state, budget, sent)
    demand = network.by_class(jnp.minimum(wanted, budget.allowance))
    drained = jnp.minimum(budget.capacity, network.drain_bytes(state.now, budget.dt))
    total = network.by_class(drained)[0]
    given, open_to = max_min(weights, demand, total)
    left_over = jnp.maximum(total - sum(given), 0) / sum(demand + _TRACE_BYTES)
    usable = jnp.minimum(budget.usable, (given + left_over * (demand + _TRACE_BYTES)).ravel())

    def at_switches(new: PerPort, old: PerPort) -> PerPort:
        return computed_once(jnp.where(network.is_nic, old, new))

    # A class counts as paused for the share of its due that it may not send.
    due = open_to.ravel()
    if network.drain is not None:
        allowance = jnp.where(drained < budget.capacity, due, UNLIMITED)
        due *= budget.capacity / jnp.maximum(drained, _TRACE_BYTES)
        budget = budget.replace(allowance=jnp.minimum(budget.allowance, allowance))
    return budget.replace(
        capacity=at_switches(due, budget.capacity), usable=at_switches(usable, budget.usable)
    )


def max_min(
    weights: Float[Array, " class"], demand: ByClass, total: PerPort
) -> tuple[ByClass, ByClass]:
    """What each class gets of the total; and what it would get, if it wanted more.

    Sums over classes are Python's, which XLA fuses into one loop over the ports.
    """
    weight, least = weights[:, None], reduce(jnp.minimum, weights)
    content = jnp.zeros(demand.shape, bool)
    for _ in range(len(weights)):  # each round contents another class, or changes nothing
        left = jnp.maximum(total - sum(jnp.where(content, demand, 0)), 0)
        level = computed_once(left / jnp.maximum(sum(jnp.where(content, 0, weight)), least))
        content |= demand <= weight * level
    given = jnp.where(content, demand, weight * level)
    busy = [*((demand > 0) * weight)]
    rivals = jnp.stack([sum(busy[:n] + busy[n + 1 :]) for n in range(len(busy))])
    open_to = jnp.maximum(total - (sum(given) - given), total * weight / (weight + rivals))
    return computed_once((given, open_to))


def _expected_bytes(network: Network, state: State, budget: Budget, sent: Sent) -> PerPort:
    """That reach each queue in this step. Behind a queue, a connection keeps its last pace."""
    queued = state.backlog.bytes
    is_behind = jnp.stack([*accumulate(queued)]) > queued
    flow = jnp.where(is_behind, state.delivered * budget.dt, sent.bytes)
    by_hop = segment_sum(state.paths.hops[1:], flow, network.hop_count)
    if not (trunks := network.trunks):
        return by_hop
    evenly = by_hop[network.ports :] / jnp.maximum(trunks.sum(jnp.ones(())), 1)
    by_lane = take(evenly, trunks.lanes.trunk)
    return by_hop[: network.ports] + segment_sum(trunks.lanes.port, by_lane, network.ports)
