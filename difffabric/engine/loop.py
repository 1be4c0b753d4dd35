"""A whole run: a while loop over chunks of steps, until every message has finished."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from difffabric.control.law import RateLaw
from difffabric.control.modes import is_built_in, law_of
from difffabric.control.setting import Setting
from difffabric.engine import compiling
from difffabric.engine.adjoint import checkpointed
from difffabric.engine.adjoint.finish import LastBytes
from difffabric.engine.adjoint.refusal import refuse_gradient
from difffabric.engine.chunk import run_chunk
from difffabric.engine.graph import dispatch
from difffabric.engine.graph.dispatch import Graph, Progress
from difffabric.engine.model import Model
from difffabric.engine.network import Paths
from difffabric.engine.results import Outcome, Result, summarize
from difffabric.engine.run_state import Run
from difffabric.engine.series import Series
from difffabric.engine.skipping.parking import on_ports_in_use, run_while_parking
from difffabric.engine.stages.messages import Finished
from difffabric.engine.state import Gradient, init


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
    return end(model, graph, resume(model, graph, begun))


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


compiled_begin = jax.jit(begin, static_argnames="gradient")


def state_shapes(model: Model, setting: Setting, law: RateLaw) -> Run:
    """The shapes of what a run carries from step to step."""
    return compiled_begin.eval_shape(model, setting, 0, law, None, None)[1]


def resume(model: Model, graph: Graph, run: Run, until_steps: ArrayLike | None = None) -> Run:
    """Go on to the end; or for a while, so that the host can report progress."""
    skipping, state = model.skipping, run.state
    running = partial(_running, until_steps=until_steps)
    # A smooth law, or one of the user's, may tie connections together, so none is parked.
    if skipping.usual and is_built_in(state.law) and not (state.law.smooth or state.differentiable):
        return run_while_parking(running, model, graph, run, skipping.usual)

    def run_chunks(model: Model, graph: Graph, run: Run) -> Run:
        if state.differentiable and until_steps is None:
            return checkpointed.while_loop(_running, run_chunk, (model, graph), run)
        return jax.lax.while_loop(running, partial(run_chunk, (model, graph)), run)

    if skipping.in_use:
        return on_ports_in_use(run_chunks, model, graph, run, skipping.in_use)
    return run_chunks(model, graph, run)


def end(model: Model, graph: Graph, run: Run) -> Result:
    state = run.state.replace(totals=jax.tree.map(jnp.add, run.totals, run.state.totals))
    progress = dispatch.by_message(graph.schedule, run.progress)
    return summarize(model, graph, state, progress, run.outcome, run.series)


def _running(run: Run, until_steps: ArrayLike | None = None) -> Bool[Array, ""]:
    running = run.outcome == Outcome.RUNNING
    return running if until_steps is None else running & (run.state.steps < until_steps)
