"""A run narrowed to its working set: the connections that are busy or soon will be, and their
ports. The step sees a smaller fabric, and knows nothing of the rest, which are parked.

A parked member's rings and delay lines hold nothing. They are most of a run's memory, so from one
working set to the next they stay narrow.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from difffabric.engine.graph.dispatch import Graph
from difffabric.engine.network import Network
from difffabric.engine.run_state import Run
from difffabric.engine.skipping.sizes import Slots
from difffabric.engine.stages.messages import CRUMB_BYTES
from difffabric.engine.stages.react import react_to_silence
from difffabric.engine.state import WorkingSet

_NOW, _NEVER = -1, jnp.iinfo(jnp.int32).max  # as places in the order of the messages


def fits(run: Run, slots: Slots) -> Bool[Array, ""]:
    """Whether all that is busy has a slot."""
    busy = _is_busy(run)
    port_needed_at = _port_needed_at(run, jnp.where(busy, _NOW, _NEVER))
    return (busy.sum() <= slots.connections) & ((port_needed_at <= _NOW).sum() <= slots.ports)


def choose(
    network: Network, graph: Graph, run: Run, slots: Slots
) -> tuple[WorkingSet, Bool[Array, " connection"]]:
    """Those that are busy, and then those that are due to send first, as far as there are slots.

    Also: which connections are in the set with all their ports.
    """
    progress, schedule = run.progress, graph.schedule
    place = jnp.where(progress.cursor < progress.end, progress.cursor, schedule.messages)
    needed_at = jnp.where(_is_busy(run), _NOW, graph.turn[schedule.sequence[place]])
    ports = _soonest(_port_needed_at(run, needed_at), slots.ports)
    covered = jnp.zeros(network.ports, bool).at[ports].set(True)[_routes(run)].all(axis=0)
    connections = _soonest(jnp.where(covered, needed_at, _NEVER), slots.connections)
    live = covered & jnp.zeros_like(covered).at[connections].set(True)
    return WorkingSet(connections, ports), live


def with_rings_for(network: Network, run: Run, chosen: WorkingSet | None) -> Run:
    """The run with the rings of this working set, or of all members. A newcomer's are empty."""
    every = WorkingSet(jnp.arange(len(run.state.delivered)), jnp.arange(network.ports))
    old, new = run.state.working_set or every, chosen or every

    def moving(old: Array, new: Array, every: Array) -> Callable[[Array], Array]:
        slot = jnp.zeros_like(every).at[old].set(jnp.arange(len(old)))[new]
        return lambda ring: (ring.reshape(-1, len(old))[:, slot] * (old[slot] == new)).ravel()

    run = _mapped(_port_rings, moving(old.ports, new.ports, every.ports), run)
    move = moving(old.connections, new.connections, every.connections)
    run = _mapped(_connection_rings, move, run)
    return run._replace(state=run.state.replace(working_set=chosen))


def narrowed(
    network: Network, graph: Graph, run: Run, chosen: WorkingSet
) -> tuple[Network, Graph, Run]:
    connections, ports, run = chosen.connections, chosen.ports, with_rings_for(network, run, chosen)
    port_slot = jnp.full(network.ports, len(ports) - 1).at[ports].set(jnp.arange(len(ports)))
    run = _mapped(_by_connection, lambda each: each[..., connections], run)
    run = _mapped(_by_port, lambda each: each[..., ports], run)
    paths = run.state.paths.take(connections).renumbered(port_slot)
    return (
        network.replace(**{name: getattr(network, name)[..., ports] for name in Network.BY_PORT}),
        graph.replace(port_slot=port_slot),
        run._replace(state=run.state.replace(paths=paths)),
    )


def widened(network: Network, wide: Run, narrow: Run) -> Run:
    """`narrow`, with the members that were parked in `wide`. Their timers have run on meanwhile."""
    chosen = narrow.state.working_set
    assert chosen
    if len(chosen.connections) < len(wide.state.delivered):
        state = react_to_silence(network, wide.state, narrow.state.now - wide.state.now)
        wide = wide._replace(state=state)

    def put_back(parts: Callable[[Run], Any], index: Array, run: Run) -> Run:
        merged = jax.tree.map(lambda a, b: a.at[..., index].set(b), parts(wide), parts(run))
        return eqx.tree_at(parts, run, merged)

    run = put_back(_by_port, chosen.ports, put_back(_by_connection, chosen.connections, narrow))
    return run._replace(state=run.state.replace(paths=wide.state.paths))


def _is_busy(run: Run) -> Bool[Array, " connection"]:
    state = run.state
    law_us = state.law.steady_us(
        state.parameters, state.rates, state.paths.line_mbps, jnp.zeros_like(state.busy)
    )
    has_bytes = (state.senders.rate + state.delivered > 0) | (
        state.backlog.total_bytes > CRUMB_BYTES
    )
    return state.busy | has_bytes | jnp.isfinite(law_us)


def _soonest(needed_at: Int[Array, " member"], count: int) -> Int[Array, " slot"]:
    """In the members' own order, so that the port that pads routes stays the last."""
    if count == len(needed_at):
        return jnp.arange(count)
    return jnp.sort(jnp.argsort(needed_at)[:count])


def _routes(run: Run) -> Int[Array, "hop connection"]:
    return jnp.vstack([run.state.paths.data, run.state.paths.ack])


def _port_needed_at(run: Run, needed_at: Int[Array, " connection"]) -> Int[Array, " port"]:
    """When the first connection through each port is. The port that pads routes always is."""
    routes, state = _routes(run), run.state
    holding = (state.queues.bytes > 0) | (state.ingress.held > CRUMB_BYTES)
    soonest = jnp.where(holding, _NOW, _NEVER).at[routes].min(needed_at + 0 * routes)
    return soonest.at[-1].set(_NOW - 1)


def _mapped(parts: Callable[[Run], Any], function: Callable[[Array], Array], run: Run) -> Run:
    return eqx.tree_at(parts, run, jax.tree.map(function, parts(run)))


def _by_connection(run: Run) -> tuple[Any, ...]:
    """All but the paths, which do not change."""
    state, progress = run.state, run.progress
    senders, backlog, history = state.senders, state.backlog, state.history
    return (
        *(state.rates, state.messages, state.delivered, state.steady, state.acks.wait_us),
        *(senders.posted_bytes, senders.sent_bytes, senders.wait_us, senders.window_bytes),
        *(senders.fixed_rate, senders.rate, history.lag, history.opened, history.waits),
        *(backlog.head, backlog.closed, backlog.tail, backlog.first, backlog.last),
        *(backlog.total_bytes, state.totals.data_bytes, run.totals.data_bytes, run.finished),
        *(progress.cursor, progress.end, progress.dry_us, progress.stalled_us, progress.message),
        *(progress.slack_us, progress.lead_us),
    )


def _by_port(run: Run) -> tuple[Any, ...]:
    state, queues = run.state, run.state.queues
    return (
        *(state.control.red, state.senders.turn, state.acks.load, state.ingress, state.peak_bytes),
        *(queues.head, queues.closed, queues.tail, queues.head_tick, queues.first, queues.last),
        queues.age_us,
        *(
            each
            for sums in (state.totals, run.totals)
            for each in (sums.queue_byte_us, sums.paused_us, sums.sent_bytes, sums.marked_bytes)
        ),
    )


def _connection_rings(run: Run) -> tuple[Any, ...]:
    return run.state.backlog.ring, run.state.history.delivered, run.state.history.burst_bytes


def _port_rings(run: Run) -> tuple[Any, ...]:
    queues, history, stamps = run.state.queues, run.state.history, run.state.stamps
    lines = [history.marking, history.age_us, *([stamps] if stamps else [])]
    return queues.ring, queues.ring_tick, *lines
