"""A chunk of steps, each after the messages that are due, and then a look at whether to stop."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jaxtyping import Array, Int

from difffabric.engine.adjoint.finish import time_last_bytes
from difffabric.engine.graph import dispatch
from difffabric.engine.graph.dispatch import Graph
from difffabric.engine.model import Model
from difffabric.engine.results import Outcome
from difffabric.engine.run_state import Run
from difffabric.engine.skipping.alarm import Alarm
from difffabric.engine.state import State
from difffabric.engine.step import step

CHUNK = 32  # steps between two looks at whether the run has ended


def run_chunk(given: tuple[Model, Graph], run: Run, alarm: Alarm | None = None) -> Run:
    """`CHUNK` steps, or fewer if the alarm rings."""
    model, graph = given
    one = partial(_repeatable_step if run.state.differentiable else _step, model, graph, alarm)
    if alarm:
        last = run.state.steps + CHUNK
        after = jax.lax.while_loop(
            lambda run: (run.state.steps < last) & ~alarm.rings(model.network, graph, run), one, run
        )
    else:
        after, _ = jax.lax.scan(lambda run, _: (one(run), None), run, length=CHUNK)
    # Compensated summation: an hour's totals would not notice a step in plain float32.
    totals = jax.tree.map(jnp.add, after.totals, after.state.totals)
    lost = jax.tree.map(_lost, after.totals, after.state.totals, totals)
    return after._replace(
        state=after.state.replace(totals=lost),
        totals=totals,
        outcome=_outcome(model, run.state, after),
    )


def _lost(old: Array, more: Array, total: Array) -> Array:
    old, more, total = jax.lax.stop_gradient((old, more, total))
    return more - (jax.lax.optimization_barrier(total) - old)


def _outcome(model: Model, before: State, run: Run) -> Int[Array, ""]:
    state, now_us = run.state, run.state.now.total_us
    # In a deadlock, paused ports hold bytes, and none of them has sent for a whole chunk.
    holding = state.queues.bytes > 0
    moved = state.totals.sent_bytes - before.totals.sent_bytes
    still = ~(holding & (moved > 1)).any() & (state.delivered.sum() < 1e-3)
    still &= state.steps == before.steps + CHUNK
    stuck = (state.ingress.paused & holding).any() & (now_us > model.network.change_us[-1])
    outcomes = {
        Outcome.CROWDED: run.progress.crowded,
        Outcome.INVALID: jnp.isnan(state.rates.rate_mbps).any(),
        Outcome.FINISHED: run.progress.unfinished == 0,
        Outcome.DEADLOCKED: stuck & still,
        Outcome.OUT_OF_TIME: now_us >= model.limit_us,
    }
    return jnp.select([*outcomes.values()], [*outcomes], Outcome.RUNNING).astype(int)


def _is_dear(primitive: Primitive, *inputs: Any, **_: Any) -> bool:
    """What a gradient keeps of a step. Plain arithmetic is quicker to do again than to store."""
    return primitive.name in ("gather", "scatter-add")


def _step(model: Model, graph: Graph, alarm: Alarm | None, run: Run) -> Run:
    network, state, progress = model.network, run.state, run.progress
    most_ticks = jnp.maximum((model.limit_us - state.now.total_us) / network.step_us + 1, 1)
    if not model.skipping.quiet_time:
        most_ticks = jnp.ones(())
    if graph.schedule.sequenced:
        state, progress = dispatch.dispatch(
            network, graph, state, progress, run.finished, state.now
        )
        awaited = progress.replace(due=progress.due.earlier(alarm.due)) if alarm else progress
        most_ticks = jnp.minimum(
            most_ticks, dispatch.most_ticks(network, state, awaited, state.now)
        )
    before, last = state, run.last_bytes
    state, finished = step(network, before, most_ticks=most_ticks)
    if last:
        last, finished = time_last_bytes(before, state, last, finished)
    if not graph.schedule.sequenced:
        progress = dispatch.note_lone_finishes(progress, finished, state.now)
    series = run.series and run.series.add(run.state, state)
    return run._replace(
        state=state, finished=finished, progress=progress, series=series, last_bytes=last
    )


_repeatable_step = jax.checkpoint(_step, prevent_cse=False, policy=_is_dear)
