"""A whole run: a while loop over chunks of steps, until every message has finished."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from difffabric.control.law import RateLaw
from difffabric.control.modes import law_of
from difffabric.control.setting import Setting
from difffabric.engine import compiling
from difffabric.engine.adjoint import checkpointed
from difffabric.engine.adjoint.finish import LastBytes, time_last_bytes
from difffabric.engine.adjoint.refusal import refuse_gradient
from difffabric.engine.graph import dispatch
from difffabric.engine.graph.dispatch import Graph, Progress
from difffabric.engine.model import Model
from difffabric.engine.network import Paths
from difffabric.engine.results import Outcome, Result, summarize
from difffabric.engine.series import Series
from difffabric.engine.stages.messages import Finished
from difffabric.engine.state import Gradient, State, Totals, init
from difffabric.engine.step import step

CHUNK = 32  # steps between two looks at whether the run has ended


class Run(NamedTuple):
    state: State
    finished: Finished  # in the last step
    progress: Progress
    totals: Totals  # of the chunks so far; the state's keep only what these lost to rounding
    outcome: Int[Array, ""]
    series: Series | None
    last_bytes: LastBytes | None  # for the stable gradient


def run(
    model: Model,
    setting: Setting,
    seed: ArrayLike = 0,
    mode: str | RateLaw = "sampled",
    exact: bool = False,
    series: Series | None = None,
    differentiable: bool | None = None,
) -> Result:
    """`simulate` for a built model, whose numbers may then be changed, batched or differentiated.

    Pure, so it composes with `jit`, `vmap` and, on a differentiable fabric, `grad`.
    """
    law = law_of(mode, setting)
    return _run(model, setting, seed, law, gradient_of(law, exact, differentiable), series)


# `run` can be lowered and traced ahead of time, as any jitted function can.
_jitted = jax.jit(run, static_argnames=("mode", "exact", "differentiable"))
vars(run).update(
    {name: getattr(_jitted, name) for name in ("lower", "trace", "eval_shape", "clear_cache")}
)


def gradient_of(law: RateLaw, exact: bool, differentiable: bool | None) -> Gradient | None:
    if law.smooth if differentiable is None else differentiable:
        return "exact" if exact else "stable"
    return None


@partial(compiling.jit, static_argnames=("gradient",))
def _run(
    model: Model,
    setting: Setting,
    seed: ArrayLike,
    law: RateLaw,
    gradient: Gradient | None,
    series: Series | None,
) -> Result:
    if gradient is None:
        model, setting, law = refuse_gradient((model, setting, law))
    graph, begun = begin(model, setting, seed, law, gradient, series)
    if gradient is None:
        ended = jax.lax.while_loop(_running, partial(_chunk, (model, graph)), begun)
    else:
        ended = checkpointed.while_loop(_running, _chunk, (model, graph), begun)
    return end(model, graph, ended)


def begin(
    model: Model,
    setting: Setting,
    seed: ArrayLike,
    law: RateLaw,
    gradient: Gradient | None,
    series: Series | None,
) -> tuple[Graph, Run]:
    """The clock starts with the first message, so that a later start changes nothing else."""
    network, schedule = model.network, model.schedule
    graph = Graph.of(schedule, Paths.of(network, model.routes, model.forwarding))
    paths = graph.paths.take(schedule.first)
    state = init(network, paths, setting, seed=seed, mode=law, rows=schedule.rows)
    state = state.replace(now=graph.first_start, gradient=gradient)
    progress = Progress.before(schedule)
    if not schedule.sequenced:
        state, progress = dispatch.post_ready(network, graph, state, progress, state.now)
    outcome = jnp.where(setting.is_valid(law.knobs), Outcome.RUNNING, Outcome.INVALID).astype(int)
    last = LastBytes.none(state.messages.stage.shape) if gradient == "stable" else None
    return graph, Run(state, Finished.none(state), progress, state.totals, outcome, series, last)


def resume(model: Model, graph: Graph, run: Run, until_steps: ArrayLike) -> Run:
    """Go on for a while, so that the host can report progress."""
    return jax.lax.while_loop(
        lambda run: _running(run) & (run.state.steps < until_steps),
        partial(_chunk, (model, graph)),
        run,
    )


def end(model: Model, graph: Graph, run: Run) -> Result:
    state = run.state.replace(totals=jax.tree.map(jnp.add, run.totals, run.state.totals))
    progress = dispatch.by_message(graph.schedule, run.progress)
    return summarize(model, graph, state, progress, run.outcome, run.series)


def _running(run: Run) -> Bool[Array, ""]:
    return run.outcome == Outcome.RUNNING


def _chunk(given: tuple[Model, Graph], run: Run) -> Run:
    model, graph = given
    one: Callable[[Run], Run] = partial(_step, model, graph)
    if run.state.differentiable:
        one = jax.checkpoint(one, prevent_cse=False, policy=_is_dear)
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


def _step(model: Model, graph: Graph, run: Run) -> Run:
    network, state, progress = model.network, run.state, run.progress
    most_ticks = jnp.maximum((model.limit_us - state.now.total_us) / network.step_us + 1, 1)
    if graph.schedule.sequenced:
        state, progress = dispatch.dispatch(
            network, graph, state, progress, run.finished, state.now
        )
        most_ticks = jnp.minimum(
            most_ticks, dispatch.most_ticks(network, state, progress, state.now)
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
