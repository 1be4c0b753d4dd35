"""A large job's run, narrowed to its working set: the connections that are busy or soon will be,
and their ports. The step sees a smaller fabric, and knows nothing of the rest, which are inactive.
While few of a working set are busy, it is narrowed in turn to a smaller one.

An inactive member's rings and delay lines hold nothing. They are most of a run's memory, so from
one working set to the next they stay narrow.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from difffabric.engine import dispatch
from difffabric.engine.clock import Time
from difffabric.engine.dispatch import Graph
from difffabric.engine.indexing import only_if, take, where
from difffabric.engine.initial import control_of
from difffabric.engine.stages.nic import stall_packets
from difffabric.engine.stages.react import react_to_silence
from difffabric.engine.types import (
    TOLERANCE_BYTES,
    Connections,
    Count,
    Finished,
    Losses,
    Model,
    Network,
    Progress,
    Run,
    Schedule,
    Slots,
    WorkingSet,
)
from difffabric.pytree import Pytree

_NOW, _NEVER = -1, jnp.iinfo(jnp.int32).max  # as turns

Condition = Callable[[Run], Bool[Array, ""]]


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

    def within(self, outer: "Wakeup | None") -> Self:
        """Also when a connection wakes that is outside the enclosing set."""
        if outer is None:
            return self
        return self.replace(watched=self.watched | outer.watched, due=self.due.earlier(outer.due))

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
    running: Condition,
    chunk: Chunk,
    model: Model,
    graph: Graph,
    run: Run,
    sizes: tuple[Slots, ...],
    outer: Wakeup | None = None,
) -> Run:
    """On working sets while all that is busy fits the first size, and as it is while not."""
    network = model.network

    def goes_on(run: Run) -> Bool[Array, ""]:
        return running(run) & ~outer.is_due(network, graph.schedule, run) if outer else running(run)

    def as_it_is(condition: Condition, run: Run) -> Run:
        return jax.lax.while_loop(condition, lambda run: chunk((model, graph), run, outer), run)

    if not sizes:
        return as_it_is(goes_on, run)
    fits, choose = (
        partial(_fits, network, slots=sizes[0]),
        partial(_choose, network, graph.schedule),
    )

    def stretch(carry: tuple[Run, WorkingSet]) -> tuple[Run, WorkingSet]:
        """Post what is due. If that still fits, run on one working set until another is needed."""
        run, held = carry
        state, progress = dispatch.serve(network, graph, run.state, _progress(run), run.state.now)
        run = run.replace(state=state, progress=progress.replace(finished=Finished.none(state)))
        is_fitting, (chosen, active) = fits(run), choose(run, sizes[0])
        chosen = where(is_fitting, chosen, held)
        narrow = run_on_working_sets(
            lambda run: is_fitting & running(run),
            chunk,
            model._replace(network=network.on_ports(chosen.ports)),
            graph,
            _narrowed(network, _with_rings_moved(run, held, chosen), chosen),
            sizes[1:],
            Wakeup.of(network, graph, run, active).within(outer),
        )
        return _widened(network, run, narrow, chosen), chosen

    def in_stretches(run: Run) -> Run:
        held = choose(run, sizes[0])[0]
        run, held = jax.lax.while_loop(
            lambda carry: goes_on(carry[0]) & fits(carry[0]),
            stretch,
            (_with_rings_moved(run, None, held), held),
        )
        return _with_rings_moved(run, held, None)

    while_crowded = partial(as_it_is, lambda run: goes_on(run) & ~fits(run))
    return jax.lax.while_loop(
        goes_on, lambda run: jax.lax.cond(fits(run), in_stretches, while_crowded, run), run
    )


def _fits(network: Network, run: Run, slots: Slots) -> Bool[Array, ""]:
    """Whether all that is busy has a slot."""
    busy = _is_busy(run)
    port_needed_at = _port_needed_at(network, run, jnp.where(busy, _NOW, _NEVER))
    return (busy.sum() <= slots.connections) & ((port_needed_at <= _NOW).sum() <= slots.ports)


def _choose(
    network: Network, schedule: Schedule, run: Run, slots: Slots
) -> tuple[WorkingSet, Connections]:
    """Those that are busy, and then those that are due to send first, as far as there are slots.

    Also: which connections are in the set with all their ports.
    """
    turn = schedule.turn[_next_messages(schedule, _progress(run))]
    needed_at = jnp.where(_is_busy(run), _NOW, turn)
    ports = _soonest(_port_needed_at(network, run, needed_at), slots.ports)
    ports = jnp.concatenate(
        [ports + first for first in range(0, network.ports, network.fabric_ports)]
    )
    covered = jnp.zeros(network.ports, bool).at[ports].set(True)[_routes(run)].all(axis=0)
    connections = _soonest(jnp.where(covered, needed_at, _NEVER), slots.connections)
    active = covered & jnp.zeros_like(covered).at[connections].set(True)
    return WorkingSet(connections, ports), active


def _with_rings_moved(run: Run, old: WorkingSet | None, new: WorkingSet | None) -> Run:
    """From one set's members to another's; None stands for all. A newcomer's rings are empty."""
    every = WorkingSet(jnp.arange(len(run.state.delivered)), jnp.arange(len(run.state.turn)))
    old, new = old or every, new or every

    def moving(old: Array, new: Array, every: Array) -> Callable[[Array], Array]:
        slot = jnp.zeros_like(every).at[old].set(jnp.arange(len(old)))[new]
        stays = old[slot] == new

        def move(ring: Array) -> Array:
            rows = ring.reshape(-1, len(old))  # one at a time, which stays in the processor's cache
            return jax.lax.map(lambda row: take(row, slot) * stays, rows).ravel()

        return move

    run = _mapped(_port_rings, moving(old.ports, new.ports, every.ports), run)
    move = moving(old.connections, new.connections, every.connections)
    return _mapped(_connection_rings, move, run)


def _narrowed(network: Network, run: Run, chosen: WorkingSet) -> Run:
    """All but the rings."""
    state, connections, ports = run.state, chosen.connections, chosen.ports
    paths, outer = state.paths.take(connections), state.working_set
    in_fabric = jax.tree.map(take, outer, chosen) if outer else chosen
    control = control_of(network, state.control.setting, state.law, paths)
    own = network.by_class(ports)[0]
    setting = jax.tree.map(lambda each: take(each, own) if each.ndim else each, control.setting)
    control = control.replace(setting=setting)
    slot = jnp.full(network.ports, len(ports) - 1).at[ports].set(jnp.arange(len(ports)))
    paths = paths._replace(data=take(slot, paths.data), ack=take(slot, paths.ack))
    run = run.replace(state=state.replace(control=control, paths=paths, working_set=in_fabric))
    run = _mapped(_by_connection, lambda each: take(each, connections), run)
    return _mapped(_by_port, lambda each: take(each, ports), run)


def _widened(network: Network, wide: Run, narrow: Run, chosen: WorkingSet) -> Run:
    """`narrow`, with the members that were inactive in `wide`. Their timers have run meanwhile."""
    elapsed_us = narrow.state.now - wide.state.now
    state = stall_packets(network, react_to_silence(network, wide.state, elapsed_us), elapsed_us)
    wide = wide.replace(state=state)

    def put_back(parts: Callable[[Run], Any], index: Array, run: Run) -> Run:
        merged = jax.tree.map(lambda a, b: a.at[..., index].set(b), parts(wide), parts(run))
        return eqx.tree_at(parts, run, merged)

    run = put_back(_by_port, chosen.ports, put_back(_by_connection, chosen.connections, narrow))
    unchanged = {name: getattr(state, name) for name in ("paths", "control", "working_set")}
    return run.replace(state=run.state.replace(**unchanged))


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


def _port_needed_at(
    network: Network, run: Run, needed_at: Int[Array, " connection"]
) -> Int[Array, " port"]:
    """By the fabric's port, when its first connection is. The one that pads always is."""
    routes, state = _routes(run), run.state
    holding = (state.queues.bytes > 0) | (state.ingress.held > TOLERANCE_BYTES)
    soonest = jnp.where(holding, _NOW, _NEVER).at[routes].min(needed_at + 0 * routes)
    return network.by_class(soonest).min(axis=0).at[-1].set(_NOW - 1)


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
        *([getattr(state.losses, name) for name in Losses.BY_CONNECTION] if state.losses else []),
    )


def _by_port(run: Run) -> tuple[Any, ...]:
    state, queues = run.state, run.state.queues
    return (
        *(state.control.red, state.turn, state.acks.load, state.ingress, state.peak_bytes),
        *(queues.head, queues.closed, queues.tail, queues.head_tick, queues.first, queues.last),
        *(queues.age_us, state.totals, run.totals, run.lost),
        *([] if run.stuck_us is None else [run.stuck_us]),
        *([state.losses.dropped_bytes, state.losses.discarding] if state.losses else []),
    )


def _connection_rings(run: Run) -> tuple[Any, ...]:
    return run.state.backlog.ring, run.state.history.delivered, run.state.history.burst_bytes


def _port_rings(run: Run) -> tuple[Any, ...]:
    queues, history, stamps = run.state.queues, run.state.history, run.state.history.stamps
    lines = [history.marking, history.age_us, *([stamps] if stamps else [])]
    return queues.ring, queues.ring_tick, *lines
