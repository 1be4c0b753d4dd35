"""A large job's run, narrowed to its working set: the connections that are busy or soon will be,
and their ports. The step sees a smaller fabric, and knows nothing of the rest, which are inactive.

An inactive member's rings and delay lines hold nothing. They are most of a run's memory, so from
one working set to the next they stay narrow.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Int

from difffabric.engine import dispatch
from difffabric.engine.clock import Time
from difffabric.engine.dispatch import Graph
from difffabric.engine.indexing import only_if, take
from difffabric.engine.initial import control_of
from difffabric.engine.padding import size_class
from difffabric.engine.stages.nic import stall_packets
from difffabric.engine.stages.react import react_to_silence
from difffabric.engine.types import (
    TOLERANCE_BYTES,
    Connections,
    Count,
    Finished,
    Model,
    Network,
    Progress,
    Run,
    Schedule,
    Slots,
    WorkingSet,
)
from difffabric.fabric.routing import NO_PORT, Routes
from difffabric.pytree import Pytree
from difffabric.traffic.graph import Traffic

_MARGIN = 1.25  # over what is busy in a trial with no congestion
_LEAST_SLOTS = 128
_LEAST_SAVED = 5e6  # steps times connections; fewer would not repay the longer compilation
_NOW, _NEVER = -1, jnp.iinfo(jnp.int32).max  # as turns

Condition = Callable[[Run], Bool[Array, ""]]


def slots_for(
    traffic: Traffic, schedule: Schedule, routes: Routes, alone_us: np.ndarray, network: Network
) -> Slots | None:
    """The size of working set that makes a run cheapest, if one pays. NumPy, on the host.

    It follows from the traffic and the routes' lengths, so that all ECMP draws share one program.
    """
    every = schedule.connections
    if not schedule.sequenced or schedule.reopens or every < 4 * _LEAST_SLOTS:
        return None
    start_us = traffic.earliest_start_us(alone_us)
    own_ports = (np.hstack(routes)[schedule.first] != NO_PORT).sum(axis=1)
    weights = np.stack([np.ones_like(own_ports), own_ports])
    busy, busy_ports = _busy_at_starts(schedule, start_us, alone_us, weights)
    needed = _MARGIN * busy
    counts = {size_class(each, _LEAST_SLOTS) for each in np.unique(needed)}
    costs = {count: np.where(needed <= count, count, every).mean() for count in counts}
    count = min(costs, key=costs.__getitem__)
    sending_us = np.bincount(schedule.connection[:-1], alone_us * traffic.crosses).max()
    if count > 0.6 * every or (every - costs[count]) * sending_us < _LEAST_SAVED * network.step_us:
        return None
    ports = size_class(busy_ports[needed <= count].max(), _LEAST_SLOTS)
    return Slots(count, min(ports, network.ports))


def _busy_at_starts(
    schedule: Schedule, start_us: np.ndarray, alone_us: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """As each message starts: each row of `weights`, summed over the connections that are busy."""
    message = np.asarray(schedule.sequence)[:-1]
    connection, start_us = np.asarray(schedule.connection)[message], start_us[message]
    finish_us = pd.Series(start_us + alone_us[message]).groupby(connection).cummax()
    start_us = np.fmax(start_us, finish_us.groupby(connection).shift())
    times_us = np.concatenate([finish_us, start_us])
    events = np.argsort(times_us)
    sums = np.hstack([-weights[:, connection], weights[:, connection]])[:, events].cumsum(axis=1)
    return sums[:, np.searchsorted(times_us[events], start_us, side="right") - 1]


class Wakeup(Pytree):
    """When an inactive connection is about to send, so that the set must be chosen again."""

    watched: Bool[Array, " gate"]  # an inactive connection's next message waits for it
    due: Time  # of the first such message that waits only for the clock
    set_at: Count  # a step. It is never due in that one, so that a run always moves on

    @classmethod
    def of(cls, network: Network, graph: Graph, run: Run, active: Connections) -> Self:
        state, schedule, progress = run.state, graph.schedule, _progress(run)
        chains = progress.chains.replace(end=jnp.where(active, 0, progress.chains.end))
        inactive = progress.replace(chains=chains)
        gates = schedule.gate[_next_messages(schedule, inactive)]
        watched = jnp.zeros(progress.missing.shape, bool).at[gates].set(progress.missing[gates] > 0)
        due = dispatch.post_ready(network, graph, state, inactive, state.now)[1].due
        return cls(watched, due, state.steps)

    def is_due(self, network: Network, schedule: Schedule, run: Run) -> Bool[Array, ""]:
        """Before a step: may the last step's finishes open a watched gate, or is a start due?"""
        progress, ended = _progress(run), _progress(run).finished.slots

        def opens(found: Array, gates: Array, is_fed: Array) -> Array:
            feeding = is_fed & take(self.watched, gates)
            return found | (feeding & (take(progress.missing, gates) <= ended.sum())).any()

        no = jnp.zeros((), bool)
        may_open = partial(dispatch.over_fed_gates, schedule, progress, opens, no)
        starts = self.due - run.state.now <= network.step_us
        return (only_if(ended.any(), may_open, no) | starts) & (run.state.steps > self.set_at)


Chunk = Callable[[tuple[Model, Graph], Run, Wakeup | None], Run]


def run_on_working_sets(
    running: Condition, chunk: Chunk, model: Model, graph: Graph, run: Run, slots: Slots
) -> Run:
    """On working sets while all that is busy fits the slots, and on the whole fabric while not."""
    network, fits = model.network, partial(_fits, slots=slots)

    def whole(run: Run) -> Run:
        return jax.lax.while_loop(
            lambda run: running(run) & ~fits(run), lambda run: chunk((model, graph), run, None), run
        )

    def stretch(run: Run) -> Run:
        """Post what is due. If that still fits, run on one working set until another is needed."""
        state, progress = dispatch.serve(network, graph, run.state, _progress(run), run.state.now)
        run = run.replace(state=state, progress=progress.replace(finished=Finished.none(state)))
        is_fitting, (chosen, active) = fits(run), _choose(network, graph.schedule, run, slots)
        chosen = jax.tree.map(partial(jnp.where, is_fitting), chosen, state.working_set)
        wakeup = Wakeup.of(network, graph, run, active)
        given = model._replace(network=network.on_ports(chosen.ports)), graph
        narrow = jax.lax.while_loop(
            lambda run: is_fitting & running(run) & ~wakeup.is_due(network, graph.schedule, run),
            lambda run: chunk(given, run, wakeup),
            _narrowed(network, run, chosen),
        )
        return _widened(network, run, narrow)

    def in_stretches(run: Run) -> Run:
        run = _with_rings_for(network, run, _choose(network, graph.schedule, run, slots)[0])
        run = jax.lax.while_loop(lambda run: running(run) & fits(run), stretch, run)
        return _with_rings_for(network, run, None)

    return jax.lax.while_loop(
        running, lambda run: jax.lax.cond(fits(run), in_stretches, whole, run), run
    )


def _fits(run: Run, slots: Slots) -> Bool[Array, ""]:
    """Whether all that is busy has a slot."""
    busy = _is_busy(run)
    port_needed_at = _port_needed_at(run, jnp.where(busy, _NOW, _NEVER))
    return (busy.sum() <= slots.connections) & ((port_needed_at <= _NOW).sum() <= slots.ports)


def _choose(
    network: Network, schedule: Schedule, run: Run, slots: Slots
) -> tuple[WorkingSet, Connections]:
    """Those that are busy, and then those that are due to send first, as far as there are slots.

    Also: which connections are in the set with all their ports.
    """
    turn = schedule.turn[_next_messages(schedule, _progress(run))]
    needed_at = jnp.where(_is_busy(run), _NOW, turn)
    ports = _soonest(_port_needed_at(run, needed_at), slots.ports)
    covered = jnp.zeros(network.ports, bool).at[ports].set(True)[_routes(run)].all(axis=0)
    connections = _soonest(jnp.where(covered, needed_at, _NEVER), slots.connections)
    active = covered & jnp.zeros_like(covered).at[connections].set(True)
    return WorkingSet(connections, ports), active


def _with_rings_for(network: Network, run: Run, chosen: WorkingSet | None) -> Run:
    """The run with the rings of this working set, or of all members. A newcomer's are empty."""
    every = WorkingSet(jnp.arange(len(run.state.delivered)), jnp.arange(network.ports))
    old, new = run.state.working_set or every, chosen or every

    def moving(old: Array, new: Array, every: Array) -> Callable[[Array], Array]:
        slot = jnp.zeros_like(every).at[old].set(jnp.arange(len(old)))[new]
        return lambda ring: (ring.reshape(-1, len(old))[:, slot] * (old[slot] == new)).ravel()

    run = _mapped(_port_rings, moving(old.ports, new.ports, every.ports), run)
    move = moving(old.connections, new.connections, every.connections)
    run = _mapped(_connection_rings, move, run)
    return run.replace(state=run.state.replace(working_set=chosen))


def _narrowed(network: Network, run: Run, chosen: WorkingSet) -> Run:
    connections, ports, run = (
        chosen.connections,
        chosen.ports,
        _with_rings_for(network, run, chosen),
    )
    state, paths = run.state, run.state.paths.take(connections)
    control = control_of(network, state.control.setting, state.law, paths.data[0])
    slot = jnp.full(network.ports, len(ports) - 1).at[ports].set(jnp.arange(len(ports)))
    paths = paths._replace(data=take(slot, paths.data), ack=take(slot, paths.ack))
    run = run.replace(state=state.replace(control=control, paths=paths))
    run = _mapped(_by_connection, lambda each: take(each, connections), run)
    return _mapped(_by_port, lambda each: take(each, ports), run)


def _widened(network: Network, wide: Run, narrow: Run) -> Run:
    """`narrow`, with the members that were inactive in `wide`. Their timers have run meanwhile."""
    chosen, elapsed_us = narrow.state.working_set, narrow.state.now - wide.state.now
    assert chosen
    state = stall_packets(network, react_to_silence(network, wide.state, elapsed_us), elapsed_us)
    wide = wide.replace(state=state)

    def put_back(parts: Callable[[Run], Any], index: Array, run: Run) -> Run:
        merged = jax.tree.map(lambda a, b: a.at[..., index].set(b), parts(wide), parts(run))
        return eqx.tree_at(parts, run, merged)

    run = put_back(_by_port, chosen.ports, put_back(_by_connection, chosen.connections, narrow))
    return run.replace(state=run.state.replace(paths=state.paths, control=state.control))


def _progress(run: Run) -> Progress:
    assert run.progress
    return run.progress


def _next_messages(schedule: Schedule, progress: Progress) -> Int[Array, " connection"]:
    chains = progress.chains
    return schedule.sequence[jnp.where(chains.cursor < chains.end, chains.cursor, -1)]


def _is_busy(run: Run) -> Connections:
    state, silent = run.state, jnp.zeros_like(run.state.busy)
    law_us = state.law.steady_us(
        state.control.parameters, state.rates, state.paths.line_mbps, silent
    )
    moves, waits = state.senders.rate + state.delivered > 0, state.backlog.total_bytes
    return state.busy | moves | (waits > TOLERANCE_BYTES) | jnp.isfinite(law_us)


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
    holding = (state.queues.bytes > 0) | (state.ingress.held > TOLERANCE_BYTES)
    soonest = jnp.where(holding, _NOW, _NEVER).at[routes].min(needed_at + 0 * routes)
    return soonest.at[-1].set(_NOW - 1)


def _mapped(parts: Callable[[Run], Any], function: Callable[[Array], Array], run: Run) -> Run:
    return eqx.tree_at(parts, run, jax.tree.map(function, parts(run)))


def _by_connection(run: Run) -> tuple[Any, ...]:
    """All but the paths and the control, which do not change."""
    state, progress, backlog, history = (
        run.state,
        _progress(run),
        run.state.backlog,
        run.state.history,
    )
    return (
        *(state.rates, state.senders, state.messages, state.delivered, state.steady),
        *(backlog.head, backlog.closed, backlog.tail, backlog.first, backlog.last),
        *(backlog.total_bytes, state.acks.wait_us, history.lag, history.opened, history.waits),
        *(progress.chains, progress.finished),
    )


def _by_port(run: Run) -> tuple[Any, ...]:
    state, queues = run.state, run.state.queues
    return (
        *(state.control.red, state.turn, state.acks.load, state.ingress, state.peak_bytes),
        *(queues.head, queues.closed, queues.tail, queues.head_tick, queues.first, queues.last),
        *(queues.age_us, state.totals, run.totals, run.lost),
    )


def _connection_rings(run: Run) -> tuple[Any, ...]:
    return run.state.backlog.ring, run.state.history.delivered, run.state.history.burst_bytes


def _port_rings(run: Run) -> tuple[Any, ...]:
    queues, history, stamps = run.state.queues, run.state.history, run.state.history.stamps
    lines = [history.marking, history.age_us, *([stamps] if stamps else [])]
    return queues.ring, queues.ring_tick, *lines
