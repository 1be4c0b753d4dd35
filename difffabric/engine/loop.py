"""A whole run: a while loop over chunks of steps, until every message has finished."""

from functools import partial
from typing import Any, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from difffabric.control.controller import Controller
from difffabric.control.law import RateLaw
from difffabric.control.laws import law_of
from difffabric.control.setting import Setting
from difffabric.engine import compiling, dispatch, endings, steering, turns
from difffabric.engine.clock import Time
from difffabric.engine.dispatch import Graph
from difffabric.engine.gradient import checkpointed, stable
from difffabric.engine.gradient.bound import Bound
from difffabric.engine.indexing import is_kept
from difffabric.engine.initial import init
from difffabric.engine.paths import with_queues
from difffabric.engine.results import Result, summarize
from difffabric.engine.series import recorded, with_knobs
from difffabric.engine.step import step
from difffabric.engine.types import (
    Gradient,
    LastBytes,
    Model,
    Outcome,
    Run,
    Series,
)
from difffabric.engine.working_set import Wakeup, run_on_working_sets
from difffabric.errors import unknown

CHUNK = 32  # steps between two looks at whether the run has ended
_FILLS_A_DEVICE = 2**18  # connections of the runs that an accelerator steps at once


def run(
    model: Model,
    setting: Setting,
    seed: ArrayLike = 0,
    mode: str | RateLaw = "sampled",
    gradient: Gradient = "stable",
    series: Series | None = None,
    differentiable: bool | None = None,
    controller: Controller | None = None,
) -> Result:
    """`simulate` for a built model, whose numbers may then be changed, batched or differentiated.

    Pure, so it composes with `jit`, `vmap` and, under a smooth law, `grad`.
    """
    law = law_of(mode, setting)
    inputs = model, setting, seed, law, series, controller
    if (kind := gradient_of(law, gradient, differentiable)) or not compiling.is_traced(inputs):
        return _run(*inputs, gradient=kind)
    if law.smooth and differentiable is None:
        return _with_blurred_gradient(inputs)
    return _one_by_one(*checkpointed.refuse_gradient(inputs))


def gradient_of(law: RateLaw, asked: Gradient, differentiable: bool | None) -> Gradient | None:
    """Of the fabric that gives a run's values, which for a mean-field law is the blurred one."""
    if asked not in get_args(Gradient):
        raise unknown("gradient", str(asked), get_args(Gradient))
    if differentiable is None:
        differentiable = law.smooth and (asked == "exact" or law.mean_field)
    return asked if differentiable else None


@partial(compiling.jit, static_argnames=("gradient",))
def _run(
    model: Model,
    setting: Setting,
    seed: ArrayLike,
    law: RateLaw,
    series: Series | None,
    controller: Controller | None,
    gradient: Gradient | None,
) -> Result:
    graph, begun = begin(model, setting, seed, law, gradient, series, controller)
    return summarize(model, graph, resume(model, graph, begun))


@jax.jit
def _one_by_one(*arguments: Any) -> Result:
    return compiling.one_by_one(partial(_run, gradient=None))(*arguments)


@eqx.filter_custom_jvp
def _with_blurred_gradient(inputs: tuple) -> Result:
    """The sharp fabric's values, with the differentiable fabric's gradient."""
    return _one_by_one(*inputs)


@_with_blurred_gradient.def_jvp
def _blurred_derivative(primals: tuple, tangents: tuple) -> tuple[Result, Result]:
    _, moved = eqx.filter_jvp(lambda inputs: _run(*inputs, gradient="stable"), primals, tangents)
    return _with_blurred_gradient(*primals), moved


def begin(
    model: Model,
    setting: Setting,
    seed: ArrayLike,
    law: RateLaw,
    gradient: Gradient | None,
    series: Series | None,
    controller: Controller | None = None,
) -> tuple[Graph, Run]:
    """The clock starts with the first message, so that a later start changes nothing else."""
    network, schedule, graph = with_queues(model.network), model.schedule, Graph.of(model)
    if gradient and law.knobs_by_nic:  # the backward pass then sums over NICs once, not each step
        setting = setting.by_nic(network.fabric_ports)
    state = init(
        network,
        graph.first_paths,
        setting,
        seed=seed,
        mode=law,
        differentiable=bool(gradient),
        rows=schedule.rows,
    )
    first_us, residual_us = dispatch.first_start(schedule)
    state = state.replace(
        now=Time.of(first_us) + residual_us,
        part_tick=state.part_tick if schedule.most_feeds else None,
        senders=state.senders.replace(
            bounds=schedule.bounds and state.senders.bounds,
            goes_on=state.busy if gradient == "stable" and schedule.most_feeds else None,
        ),
        gradient=gradient,
    )
    progress, finish, steered, totals = None, None, None, jnp.stack(state.totals)
    if controller:
        state, steered = steering.begin(network, state, controller)
        series = series and with_knobs(series, steered.answers)
    if schedule.sequenced:
        progress = dispatch.begin(schedule, state)
    else:
        state, finish = dispatch.post_all(network, schedule, state)
    outcome = jnp.where(setting.is_valid(law.knobs), Outcome.RUNNING, Outcome.INVALID).astype(int)
    last = LastBytes(*[jnp.zeros(state.messages.stage.shape)] * 3) if gradient == "stable" else None
    stuck_us = None if network.watchdog_us is None else jnp.zeros(network.ports)
    return graph, Run(
        state, progress, finish, totals, totals, outcome, series, last, stuck_us, steered
    )


compiled_begin = compiling.jit(begin, static_argnames=("gradient",))


def state_shapes(model: Model, setting: Setting, law: RateLaw) -> Run:
    """The shapes of what a run carries from step to step."""
    return jax.eval_shape(partial(begin, gradient=None, series=None), model, setting, 0, law)[1]


def resume(model: Model, graph: Graph, run: Run, until_steps: ArrayLike | None = None) -> Run:
    """Go on to the end; or for a while, so that the host can report progress."""
    model = model._replace(network=with_queues(model.network))
    state, running = run.state, partial(_running, until_steps=until_steps)
    if state.differentiable and until_steps is None:
        return checkpointed.while_loop(
            _running, _chunk, stable.unmoved, Bound.of, (model, graph), run
        )
    if not compiling.on_cpu() and until_steps is None:
        at_once = max(_FILLS_A_DEVICE // len(state.delivered), 1)
        return turns.while_loop(_running, _chunk, (model, graph), run, at_once)
    narrows = state.law.sleeps and not (state.law.smooth or state.differentiable or run.steering)
    sizes = model.skipping.working_sets if narrows and compiling.on_cpu() else ()
    return run_on_working_sets(running, _chunk, model, graph, run, sizes)


def _running(run: Run, until_steps: ArrayLike | None = None) -> Bool[Array, ""]:
    running = run.outcome == Outcome.RUNNING
    return running if until_steps is None else running & (run.state.steps < until_steps)


def _chunk(given: tuple[Model, Graph], run: Run, wakeup: Wakeup | None = None) -> Run:
    """`CHUNK` steps, or fewer if an inactive connection wakes."""
    (model, graph), last, began = given, run.state.steps + CHUNK, run.state.now
    one = partial(_repeatable_step if run.state.differentiable else _step, model, graph, wakeup)
    if wakeup:
        wakes = partial(wakeup.is_due, model.network, graph.schedule)
        run = jax.lax.while_loop(lambda run: (run.state.steps < last) & ~wakes(run), one, run)
    else:
        run, _ = jax.lax.scan(lambda run, _: (one(run), None), run, length=CHUNK)
    run = endings.with_pauses_timed(model.network, run, run.state.now - began)
    # Compensated summation: an hour's totals would not notice a chunk in plain float32.
    more = jnp.stack(run.state.totals) + run.lost
    totals = jax.lax.optimization_barrier(run.totals + more)
    other_due = wakeup.due if wakeup else None
    return run.replace(
        state=run.state.replace(totals=jax.tree.map(jnp.zeros_like, run.state.totals)),
        totals=totals,
        lost=jax.lax.stop_gradient(more - (totals - run.totals)),
        outcome=endings.outcome(model, run, other_due, run.state.steps == last),
    )


def _step(model: Model, graph: Graph, wakeup: Wakeup | None, run: Run) -> Run:
    """The step, after the messages that are due."""
    network, state, progress, last = model.network, run.state, run.progress, run.last_bytes
    most_ticks = jnp.maximum((model.limit_us - state.now.total_us) / network.step_us + 1, 1)
    if not model.skipping.quiet_time:
        most_ticks = jnp.ones(())
    if progress:
        state, progress = dispatch.dispatch(network, graph, state, progress, state.now)
        awaited = progress.replace(due=progress.due.earlier(wakeup.due)) if wakeup else progress
        most_ticks = jnp.minimum(
            most_ticks, dispatch.most_ticks(network, state, awaited, state.now)
        )
    if steered := run.steering:
        state, steered = steering.steer(network, state, steered)
        most_ticks = jnp.minimum(most_ticks, steering.most_ticks(network, state, steered))
    goes_on = ~endings.is_over(state, progress)
    after, finished = step(network, state, most_ticks=most_ticks)
    if last:
        last, finished = stable.time_last_bytes(state, after, last, finished)
    return run.replace(
        state=after,
        progress=progress and progress.replace(finished=finished),
        finish=run.finish and dispatch.note_lone_finishes(run.finish, finished, after.now),
        series=run.series and recorded(network, run.series, run.state, after, goes_on),
        last_bytes=last,
        steering=steered,
    )


_repeatable_step = jax.checkpoint(_step, prevent_cse=False, policy=is_kept)
