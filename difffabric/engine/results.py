"""What a run shows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float, Int

from difffabric.engine import dispatch, endings, explain
from difffabric.engine.clock import Time
from difffabric.engine.dispatch import Graph
from difffabric.engine.gradient.stable import latest
from difffabric.engine.gradient.starts import inherited_finish_us
from difffabric.engine.paths import with_queues
from difffabric.engine.series import averaged
from difffabric.engine.types import (
    NOT_YET,
    Model,
    Outcome,
    PerMessage,
    PerPort,
    Run,
    Scalar,
    Series,
    Totals,
)
from difffabric.errors import InputError
from difffabric.pytree import Pytree, static
from difffabric.scenario import Scenario
from difffabric.shown import Shown

SCALARS = ("completion_us", "queue_delay_us", "peak_queue_kb", "paused_us", "cost_us")
COSTLY_WAIT_US = 200  # a mean wait this long doubles the cost
PAUSE_WEIGHT = 10  # every host paused for 1% of the time costs 10%
_STALLED_SHARE = 0.01  # of the run, that a queue pair may idle for want of a row
_PRECISE_US = 2.0**15  # up to this, float32 holds a time to 2 ns


class ByClass(NamedTuple):
    """Each class's part in the figures of each port."""

    mean_kb: Float[Array, "class port"]
    marks: Float[Array, "class port"]
    paused_us: Float[Array, "class port"]
    sent_bytes: Float[Array, "class port"]
    dropped_bytes: Float[Array, "class port"]


class Result(Pytree, Shown):
    """A pytree. An unfinished run has infinite completion and cost, and `status` says why."""

    outcome: Int[Array, ""]
    completion_us: Scalar
    queue_delay_us: Scalar  # a byte's mean wait in switches
    peak_queue_kb: Scalar
    paused_us: Scalar  # summed over ports
    cost_us: Scalar
    dropped_share: Scalar  # of the messages' bytes; above 1 if they are dropped again and again
    marked_packets: Scalar  # expected; a packet counts at each port that marks it
    elapsed_us: Scalar  # the completion, or where the run gave up
    sent_share: Scalar  # of all bytes; with `elapsed_us`, how near an unfinished run came
    steps: Int[Array, ""]
    windowed: Bool[Array, ""]  # the setting had the window on
    start_us: PerMessage
    finish_us: PerMessage
    ideal_us: PerMessage  # its time alone on the fabric
    port_peak_kb: PerPort
    port_mean_kb: PerPort
    port_marks: PerPort
    port_paused_us: PerPort
    port_sent_bytes: PerPort
    port_dropped_bytes: PerPort
    port_classes: ByClass | None  # where the fabric has several
    port_stuck: Bool[Array, " port"]  # paused, with bytes waiting, when the run ended
    series: Series | None = None
    scenario: Scenario | None = static(default=None)
    start_residual_us: PerMessage | float = 0.0  # what `start_us` lost to rounding
    finish_residual_us: PerMessage | float = 0.0

    @property
    def finished(self) -> Bool[Array, ""]:
        return self.outcome == Outcome.FINISHED

    @property
    def slowdown(self) -> PerMessage:
        """Each message's time over its time alone; 1 for those that cross no link."""
        xp = self.finish_us.__array_namespace__()
        ended, on_wire = xp.isfinite(self.finish_us), self.ideal_us > 1e-3
        took_us = xp.where(ended, self.finish_us, 0) - xp.where(ended, self.start_us, 0)
        took_us += self.finish_residual_us - self.start_residual_us
        ratio = xp.where(on_wire, took_us / xp.where(on_wire, self.ideal_us, 1), 1)
        return xp.where(ended, ratio, xp.inf)

    @property
    def status(self) -> str:
        """`"finished"`, or why not, with the ports or messages at fault."""
        if np.ndim(self.outcome):
            raise InputError("a batch has no one status: see `finished`, or take one member")
        scenario, outcome = self.scenario, int(self.outcome)
        if outcome in explain.PLAIN:
            return explain.PLAIN[outcome]
        if scenario is None:
            return explain.UNNAMED[outcome].format(float(self.elapsed_us))
        unfinished, stuck = np.isinf(self.finish_us), np.asarray(self.port_stuck)
        at_us = min(float(self.elapsed_us), scenario.limit_us or np.inf)  # a chunk runs past it
        return explain.NAMED[Outcome(outcome)](scenario, at_us, unfinished, stuck)

    @property
    def idle_reason(self) -> str | None:
        """Why a law that waits for marks never acted, if it never did."""
        if self.marked_packets > 0 or not self._scenario().setting.heeds_marks:
            return None
        peak_kb = np.asarray(self.port_peak_kb)
        return explain.never_marked(self._scenario(), peak_kb, bool(self.windowed))

    def precise(self) -> "Result":
        """A long run's times in NumPy's float64. A short or a traced one is left as it is."""
        if isinstance(self.elapsed_us, jax.core.Tracer) or float(self.elapsed_us) < _PRECISE_US:
            return self
        finish_us = np.asarray(self.finish_us, float) + np.asarray(self.finish_residual_us)
        return self.replace(
            start_us=np.asarray(self.start_us, float) + np.asarray(self.start_residual_us),
            finish_us=finish_us,
            completion_us=finish_us.max()
            if np.isfinite(self.completion_us)
            else self.completion_us,
            start_residual_us=0.0,
            finish_residual_us=0.0,
        )

    def summary(self) -> dict[str, Any]:
        """The scalars, as Python numbers."""
        figures = {name: float(getattr(self, name)) for name in (*SCALARS, "dropped_share")}
        return {"finished": bool(self.finished), "status": self.status, **figures}

    def messages(self) -> pd.DataFrame:
        traffic = self._scenario().traffic
        given = {"id": traffic.ids or range(len(traffic)), "src": traffic.src, "dst": traffic.dst}
        times = self._columns("", "start_us", "finish_us", "ideal_us", "slowdown")
        hosts, job = np.array(self._scenario().fabric.node_names), np.array(traffic.job_names)
        names = {
            "job": job[traffic.job],
            "sender": hosts[traffic.src],
            "receiver": hosts[traffic.dst],
        }
        return pd.DataFrame(given | {"bytes": traffic.bytes} | times | names)

    def ports(self) -> pd.DataFrame:
        fabric = self._scenario().fabric
        figures = self._columns("port_", "peak_kb", "mean_kb", "marks", "paused_us", "sent_bytes")
        table = pd.DataFrame({"port": fabric.port_names, "gbps": fabric.port_gbps} | figures)
        return table.assign(name=fabric.port_labels, **self._columns("port_", "dropped_bytes"))

    def classes(self) -> pd.DataFrame:
        """A row for each traffic class: when its last message ended, its pauses and its drops."""
        fabric, traffic = self._scenario().fabric, self._scenario().traffic
        messages = self.messages().assign(bytes=traffic.bytes * traffic.crosses)
        by_class = messages.groupby(traffic.class_on(fabric))
        table = by_class.agg({"bytes": "sum", "finish_us": "max"}).reindex(
            range(len(fabric.classes))
        )
        for name in ("paused_us", "dropped_bytes"):
            table[name] = np.asarray(getattr(self.by_class, name), float).sum(axis=1)
        return table.set_axis(fabric.class_names).reset_index(names="class")

    @property
    def by_class(self) -> ByClass:
        if self.port_classes:
            return self.port_classes
        return ByClass(*(getattr(self, f"port_{name}")[None] for name in ByClass._fields))

    def collectives(self) -> pd.DataFrame:
        """Each collective's time, and its bus bandwidth as nccl-tests defines it."""
        traffic = self._scenario().traffic
        table = pd.DataFrame(
            map(vars, traffic.collectives), columns=["name", "kind", "ranks", "bytes"]
        )
        times = pd.DataFrame(self._columns("", "start_us", "finish_us")).groupby(traffic.collective)
        table["start_us"] = times["start_us"].min().reindex(table.index)
        finish_us = times["finish_us"].max().reindex(table.index)
        table["time_us"] = (finish_us - table["start_us"]).fillna(np.inf)
        bus_bytes = np.array([each.bus_bytes for each in traffic.collectives])
        table["busbw_gbytes_s"] = bus_bytes / table["time_us"] / 1000
        return table[table["kind"] != "iteration"]  # that kind only labels a job's messages

    def _columns(self, prefix: str, *names: str) -> dict[str, Any]:
        return {name: np.asarray(getattr(self, prefix + name), float) for name in names}

    def _scenario(self) -> Scenario:
        if self.scenario is None or np.ndim(self.outcome):
            raise InputError("names and tables need a single result from `simulate` or `sweep`")
        return self.scenario

    def __repr__(self) -> str:
        return f"Result({', '.join(f'{name}={getattr(self, name)}' for name in SCALARS)})"


def cost_us(completion_us: Any, queue_delay_us: Any, paused_us: Any, hosts: Any) -> Any:
    return completion_us * (1 + queue_delay_us / COSTLY_WAIT_US) + PAUSE_WEIGHT * paused_us / hosts


def summarize(model: Model, graph: Graph, run: Run) -> Result:
    network, schedule = with_queues(model.network), model.schedule
    state, progress = run.state, run.progress
    totals, is_stable = Totals(*run.totals), state.gradient == "stable"
    start, finish = dispatch.times(network, graph, run)
    finish_us = finish.total_us
    paths = graph.paths if schedule.reopens else graph.paths.take(schedule.connection)
    if is_stable:
        finish_us = inherited_finish_us(schedule, start, finish, progress)
    last_us = latest(finish_us[:-1]) if is_stable else finish_us[:-1].max()
    outcome = run.outcome
    elapsed_us = jnp.where(outcome == Outcome.FINISHED, last_us, state.now.total_us)
    if progress:
        took_us = elapsed_us - dispatch.first_start(schedule)[0]
        stalled = progress.chains.stalled_us.max() > _STALLED_SHARE * took_us
        lacks_rows = stalled & (schedule.rows < schedule.most_rows)
        outcome = jnp.where(lacks_rows, Outcome.OVERFLOWED, outcome)
    finished, is_real = outcome == Outcome.FINISHED, jnp.arange(schedule.messages) < schedule.count

    on_wire = paths.on_wire(network) & (jnp.arange(len(finish_us)) < schedule.count)
    wire_bytes = on_wire * network.wire_bytes(schedule.bytes)
    ideal_us = wire_bytes / paths.slowest + paths.wires_us(network, wire_bytes) + network.startup_us
    in_switch, sent_bytes = ~network.is_nic, totals.data_bytes.sum()
    dropped = state.losses.dropped_bytes if state.losses else jnp.zeros(network.ports)
    if state.losses:  # what was sent again counts once
        sent_bytes = jnp.minimum(sent_bytes, wire_bytes.sum())
    queue_delay_us = (in_switch * totals.queue_byte_us).sum() / jnp.maximum(sent_bytes, 1)
    paused_us, marks = totals.paused_us.sum(), totals.marked_bytes / network.packet_bytes
    cost = cost_us(last_us, queue_delay_us, paused_us, model.hosts)

    def by_message(times: Time, us: PerMessage) -> PerMessage:
        return jnp.where(is_real, jnp.where(times.block == NOT_YET, jnp.inf, us)[:-1], 0)

    def by_port(by_queue: PerPort) -> PerPort:
        return network.by_port(by_queue)[:-1]

    mean_kb = totals.queue_byte_us / jnp.maximum(elapsed_us, 1e-3) / 1000
    figures = mean_kb, marks, totals.paused_us, totals.sent_bytes, dropped
    by_class = ByClass(*(network.by_class(each)[:, :-1] for each in figures))
    return Result(
        outcome=outcome,
        completion_us=jnp.where(finished, last_us, jnp.inf),
        queue_delay_us=queue_delay_us,
        peak_queue_kb=(in_switch * state.peak_bytes).max() / 1000,
        paused_us=paused_us,
        cost_us=jnp.where(finished, cost, jnp.inf),
        dropped_share=dropped.sum() / jnp.maximum(wire_bytes.sum(), 1),
        marked_packets=marks.sum(),
        elapsed_us=elapsed_us,
        sent_share=sent_bytes / jnp.maximum(wire_bytes.sum(), 1),
        steps=state.steps,
        windowed=(state.control.window > 0).any(),
        # A start's inherited gradient is its finish's, so that a message's own time keeps its own.
        start_us=by_message(start, start.total_us + (finish_us - finish.total_us)),
        finish_us=by_message(finish, finish_us),
        ideal_us=(on_wire * ideal_us)[:-1],
        port_peak_kb=state.peak_bytes[: network.fabric_ports - 1] / 1000,
        port_mean_kb=by_port(mean_kb),
        port_marks=by_port(marks),
        port_paused_us=by_port(totals.paused_us),
        port_sent_bytes=by_port(totals.sent_bytes),
        port_dropped_bytes=by_port(dropped),
        port_classes=by_class if network.queues_a_port > 1 else None,
        port_stuck=endings.stuck_ports(network, run)[:-1],
        series=run.series and averaged(run.series, model, elapsed_us),
        start_residual_us=start.residual_us[:-1],
        finish_residual_us=finish.residual_us[:-1],
    )
