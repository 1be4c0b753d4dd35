"""Pulls and pushes as messages in the engine's own step, beside any background traffic."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from difffabric.control.nic import Nic
from difffabric.control.setting import Setting
from difffabric.engine import dispatch
from difffabric.engine.build import forward, on_host, per_port, route
from difffabric.engine.clock import Time
from difffabric.engine.compiling import to_device
from difffabric.engine.dispatch import Graph
from difffabric.engine.initial import init
from difffabric.engine.orders import Orders, give
from difffabric.engine.paths import paths_of, with_queues
from difffabric.engine.schedule import after_idle
from difffabric.engine.step import step
from difffabric.engine.types import Counters, Finished, Paths, Progress, Scalar, State
from difffabric.engine.types import Network as Ports
from difffabric.errors import InputError
from difffabric.fabric.routing import Routes, padded
from difffabric.fabric.topology import Fabric
from difffabric.scenario import Scenario
from difffabric.sync.env.network import Network, Transfers
from difffabric.traffic.graph import Traffic

_MOST_TICKS = 2**20  # of one jump, so that float32 still counts them
_LONGEST_PAUSE_MS = 60_000.0


@dataclass(frozen=True, eq=False)
class Site:
    """Where the job runs. Compared by identity, so that another setting compiles nothing."""

    fabric: Fabric
    nic: Nic | str
    step_us: float
    ecmp_seed: int
    servers: np.ndarray
    hosts: np.ndarray  # workers take them in turn
    workers: int
    bytes: float
    background: Traffic | None
    background_pause_ms: float

    @cached_property
    def exchange(self) -> Traffic:
        """Every pull, then every push, by worker and then by shard."""
        worker, server = np.meshgrid(np.arange(self.workers), self.servers, indexing="ij")
        ends = np.stack([server, self.hosts[worker % len(self.hosts)]])
        queue_pair = np.tile(worker.ravel() // len(self.hosts), 2)
        size = self.bytes / len(self.servers)
        return Traffic.of(ends.ravel(), ends[::-1].ravel(), size, queue_pair=queue_pair)

    def scenario(self, traffic: Traffic, setting: Setting | str | None = None) -> Scenario:
        return Scenario(
            self.fabric, traffic, setting, self.nic, ecmp_seed=self.ecmp_seed, step_us=self.step_us
        )


class Pauses(NamedTuple):
    """Before each repeat of the background traffic. Their lengths are exponential."""

    mean_us: Scalar
    key: PRNGKeyArray

    def ticks(self, ports: Ports, repeat: Array) -> Int[Array, ""]:
        length = jax.random.exponential(jax.random.fold_in(self.key, repeat))
        return (length * self.mean_us / ports.step_us).astype(int)


class Cursor(NamedTuple):
    """How far the background traffic has come. It begins again when it has finished."""

    progress: Progress
    began_tick: Int[Array, ""]  # of this repeat, whose times count from it
    repeat: Int[Array, ""]
    pauses: Pauses | None

    def now(self, ports: Ports, state: State) -> Time:
        return Time.of((state.tick - self.began_tick) * ports.step_us)

    def most_ticks(self, ports: Ports, state: State) -> Scalar:
        """Its last messages may be computation, which is reported before it ends."""
        most = dispatch.most_ticks(ports, state, self.progress, self.now(ports, state))
        return most * (self.progress.unfinished > 0)


class InFlight(NamedTuple):
    """The job's clock runs less than a tick ahead of the engine's, which times count from."""

    engine: State
    now_us: Float[Array, ""]
    due_us: Float[Array, "2 worker shard"]  # infinite until the engine knows, and for no message
    cursor: Cursor | None
    sending_ports: Bool[Array, " port"]  # the NICs of the server and of its workers
    server_ports: Int[Array, "1 shard"]  # the switch ports that lead to the server


class FabricNetwork(Network):
    """A DCQCN fabric. A transfer is `bytes`, split evenly over the server's shards.

    `servers` is their hosts, or a count of the fabric's first hosts. Workers take `hosts`, by
    default all others, in turn. `background` traffic begins again whenever it has all finished;
    before each time it pauses for a random while, `background_pause_ms` on average.
    """

    site: Site = eqx.field(static=True)
    setting: Setting
    ports: Ports
    paths: Paths
    shard_bytes: Float[Array, ""]
    background: Graph | None  # on the connections after the job's

    @classmethod
    def of(
        cls,
        fabric: Fabric,
        bytes: float,
        *,
        servers: int | Sequence[int] = 1,
        hosts: Sequence[int] | None = None,
        setting: Setting | str | None = None,
        nic: Nic | str = "connectx",
        background: Traffic | None = None,
        background_pause_ms: float = 0.0,
        step_us: float = 4.0,
        ecmp_seed: int = 0,
    ) -> Self:
        shards = fabric.hosts[: max(servers, 0)] if isinstance(servers, int) else np.array(servers)
        others = np.setdiff1d(fabric.hosts, shards) if hosts is None else np.array(hosts)
        if not (len(shards) and len(others)):
            raise InputError("the fabric needs a host for each server shard, and one for workers")
        if not 0 < bytes < np.inf:
            raise InputError("a transfer needs a size above 0")
        if not 0 <= background_pause_ms <= _LONGEST_PAUSE_MS:
            raise InputError(f"the background's pause must be 0 to {_LONGEST_PAUSE_MS:,.0f} ms")
        if background_pause_ms and background is None:
            raise InputError("background_pause needs background traffic; add some, or remove it")
        job = (shards, others, len(others), bytes)
        site = Site(fabric, nic, step_us, ecmp_seed, *job, background, background_pause_ms)
        return cls._on(site, setting)

    @classmethod
    def _on(cls, site: Site, setting: Setting | str | None) -> Self:
        scenario = site.scenario(site.exchange, setting)
        parts = [scenario] + [site.scenario(each) for each in [site.background] if each is not None]
        routes, ours, graph = [*map(route, parts)], len(site.exchange), None
        ports, forwarding = to_device(forward(parts, routes))
        hops = max(each.data.shape[1] for each in routes)
        together = Routes(*np.hstack([padded(np.stack(each), hops) for each in routes]))
        classes = np.concatenate([each.traffic.class_on(site.fabric) for each in parts])
        ports, paths = with_queues(ports), _paths(ports, together, forwarding, classes)
        if site.background is not None:
            schedule = to_device(after_idle(on_host(parts[1], pooled=False).schedule, ours))
            with_stand_in = np.append(ours + np.arange(schedule.messages), [ours])
            graph = _graph(schedule, _taken(paths, with_stand_in))
        shard_bytes = jnp.asarray(site.exchange.bytes[0], float)
        return cls(
            site, scenario.setting, ports, _taken(paths, np.arange(ours)), shard_bytes, graph
        )

    @property
    def scenario(self) -> Scenario:
        """All pulls and pushes at once, under the network's setting."""
        return self.site.scenario(self.site.exchange, self.setting)

    def with_workers(self, workers: int) -> Self:
        if workers == self.site.workers:
            return self
        return self._on(replace(self.site, workers=workers), self.setting)

    def replace(self, **changes: Any) -> Self:
        """A copy under another `setting`, which may be a preset's name."""
        if isinstance(name := changes.get("setting"), str):
            changes["setting"] = Setting.preset(name, self.site.fabric)
        return replace(self, **changes)

    def least_ms(self) -> tuple[float, float]:
        wire_ms = self.site.bytes * 8e-6 / self.site.fabric.host_gbps
        return wire_ms, wire_ms / len(self.site.servers)

    def init(self, workers: int, key: PRNGKeyArray) -> InFlight:
        paths, rows, graph, cursor = self.paths, 1, self.background, None
        if graph:
            theirs = graph.paths.take(graph.schedule.first[len(paths.rtt_us) :])
            paths, rows = _side_by_side(paths, theirs), graph.schedule.rows
        engine = init(self.ports, paths, self._per_port(), seed=jax.random.bits(key), rows=rows)
        # The job's clock counts whole ticks.
        engine = engine.replace(part_tick=None, counters=Counters.zero(self.ports))
        if graph:
            pause_us = 1000 * self.site.background_pause_ms
            pauses = Pauses(jnp.asarray(pause_us), jax.random.fold_in(key, 1)) if pause_us else None
            engine, cursor = _begin_background(self.ports, graph, engine, pauses)
        due_us = jnp.full((2, workers, len(self.site.servers)), jnp.inf, float)
        return InFlight(engine, jnp.zeros((), float), due_us, cursor, *self._counted_ports())

    def _counted_ports(self) -> tuple[Array, Array]:
        """Where `read_counters` looks. A pull's ACKs end on the port that leads to the server."""
        sending = jnp.zeros(self.ports.ports, bool).at[self.paths.data[0]].set(True)
        back = self.paths.ack[:, : len(self.site.servers)]
        last_hop = (back < self.ports.ports - 1).sum(axis=0, keepdims=True) - 1
        return sending, jnp.take_along_axis(back, last_hop, 0)

    def read_counters(self, state: InFlight) -> tuple[InFlight, Array, Array]:
        """The CNPs that the server sends are those that its workers' NICs receive."""
        engine, ports, last = state.engine, self.ports, state.server_ports
        assert engine.counters
        queue_ms = (engine.queues.bytes[last] / ports.speed[last]).max() / 1000
        state = state._replace(engine=engine.replace(counters=Counters.zero(ports)))
        return state, queue_ms, engine.counters.cnps.sum(where=state.sending_ports)

    def order(self, state: InFlight, start: Transfers, cancel: Transfers) -> InFlight:
        others = len(state.engine.busy) - state.due_us.size

        def slots(transfers: Transfers) -> Array:
            return jnp.pad(jnp.repeat(transfers.ravel(), len(self.site.servers)), (0, others))

        orders = Orders(slots(start), self.shard_bytes, state.now_us, slots(cancel))
        return state._replace(
            engine=give(self.ports, state.engine, orders),
            due_us=jnp.where((start | cancel)[..., None], jnp.inf, state.due_us),
        )

    def advance(self, state: InFlight, limit_ms: Array) -> tuple[InFlight, Array, Transfers]:
        step_us, first_tick = self.ports.step_us, state.engine.tick
        limit_us = state.now_us + 1000 * limit_ms

        def passed_us(state: InFlight) -> Array:
            return (state.engine.tick - first_tick) * step_us

        def ahead_us(state: InFlight) -> Array:
            return jnp.minimum(state.due_us.max(axis=-1).min(), limit_us - passed_us(state))

        def one_step(state: InFlight) -> InFlight:
            most_ticks = jnp.minimum(ahead_us(state) / step_us, _MOST_TICKS)
            if state.cursor:
                most_ticks = jnp.minimum(
                    most_ticks, state.cursor.most_ticks(self.ports, state.engine)
                )
            engine, finished = step(self.ports, state.engine, most_ticks=most_ticks)
            count, shape = state.due_us.size, state.due_us.shape
            ours = Finished(*(each.ravel()[:count].reshape(shape) for each in finished))
            due_us = state.due_us - (engine.tick - state.engine.tick) * step_us
            state = state._replace(
                engine=engine, due_us=jnp.where(ours.slots, ours.after_us, due_us)
            )
            return self._serve_background(state, finished)

        after = jax.lax.while_loop(lambda state: ahead_us(state) >= step_us, one_step, state)
        now_us = jnp.maximum(ahead_us(after), state.now_us - passed_us(after))
        ended = after.due_us.max(axis=-1) <= now_us
        elapsed_ms = (passed_us(after) + now_us - state.now_us) / 1000
        elapsed_ms = jnp.where(ended.any(), jnp.minimum(elapsed_ms, limit_ms), limit_ms)
        due_us = jnp.where(ended[..., None], jnp.inf, after.due_us)
        return after._replace(now_us=now_us, due_us=due_us), elapsed_ms, ended

    def _per_port(self) -> Setting:
        return per_port(self.site.scenario(self.site.exchange), self.setting)

    def _serve_background(self, state: InFlight, finished: Finished) -> InFlight:
        if self.background is None or state.cursor is None:
            return state
        engine, cursor = _follow_background(
            self.ports, self.background, state.engine, state.cursor, finished
        )
        return state._replace(engine=engine, cursor=cursor)


def _begin_background(
    ports: Ports, graph: Graph, state: State, pauses: Pauses | None, repeat: Array | int = 0
) -> tuple[State, Cursor]:
    repeat = jnp.asarray(repeat)
    began_tick = state.tick + (pauses.ticks(ports, repeat) if pauses else 0)
    cursor = Cursor(dispatch.begin(graph.schedule, state), began_tick, repeat, pauses)
    now = cursor.now(ports, state)
    state, progress = dispatch.post_ready(ports, graph, state, cursor.progress, now)
    return state, cursor._replace(progress=progress)


def _follow_background(
    ports: Ports, graph: Graph, state: State, cursor: Cursor, finished: Finished
) -> tuple[State, Cursor]:
    """After a step: post what these finishes and the clock allow."""
    now = cursor.now(ports, state)
    state, progress = dispatch.dispatch(
        ports, graph, state, cursor.progress.replace(finished=finished), now
    )
    over = progress.unfinished == 0
    last_us = jax.lax.cond(over, lambda: (progress.finish - now).max(), lambda: 1e9)
    return jax.lax.cond(
        last_us <= ports.step_us,
        lambda: _begin_background(ports, graph, state, cursor.pauses, cursor.repeat + 1),
        lambda: (state, cursor._replace(progress=progress)),
    )


_paths, _graph, _taken = jax.jit(paths_of), jax.jit(Graph.on), jax.jit(Paths.take)


def _side_by_side(first: Any, second: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=-1), first, second)
