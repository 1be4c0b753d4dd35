"""Running on working sets, so that a step costs what is busy."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from difffabric.engine.chunk import run_chunk
from difffabric.engine.graph import dispatch
from difffabric.engine.graph.dispatch import Graph
from difffabric.engine.model import Model
from difffabric.engine.results import Outcome
from difffabric.engine.run_state import Run
from difffabric.engine.skipping.alarm import Alarm
from difffabric.engine.skipping.sizes import Slots
from difffabric.engine.skipping.working_set import choose, fits, narrowed, widened, with_rings_for
from difffabric.engine.stages.messages import Finished

Condition = Callable[[Run], Bool[Array, ""]]


def on_ports_in_use(
    run_chunks: Callable[[Model, Graph, Run], Run],
    model: Model,
    graph: Graph,
    run: Run,
    slots: Slots,
) -> Run:
    """`run_chunks` on one working set, which holds every connection."""
    chosen, live = choose(model.network, graph, run, slots)
    run = run._replace(outcome=jnp.where(live.all(), run.outcome, Outcome.CROWDED))
    network, graph, narrow = narrowed(model.network, graph, run, chosen)
    narrow = run_chunks(model._replace(network=network), graph, narrow)
    return with_rings_for(model.network, widened(model.network, run, narrow), None)


def run_while_parking(
    running: Condition, model: Model, graph: Graph, run: Run, slots: Slots
) -> Run:
    """On working sets while all that is busy fits the slots, and on the whole fabric while not."""
    network, is_fitting = model.network, partial(fits, slots=slots)

    def whole(run: Run) -> Run:
        chunk = partial(run_chunk, (model, graph))
        return jax.lax.while_loop(lambda run: running(run) & ~is_fitting(run), chunk, run)

    def in_stretches(run: Run) -> Run:
        run = with_rings_for(network, run, choose(network, graph, run, slots)[0])
        stretch = partial(_stretch, running, model, graph, slots)
        run = jax.lax.while_loop(lambda run: running(run) & is_fitting(run), stretch, run)
        return with_rings_for(network, run, None)

    return jax.lax.while_loop(
        running, lambda run: jax.lax.cond(is_fitting(run), in_stretches, whole, run), run
    )


def _stretch(running: Condition, model: Model, graph: Graph, slots: Slots, run: Run) -> Run:
    """Post what is due. If that still fits, run on one working set until another is needed."""
    state, progress = dispatch.serve(
        model.network, graph, run.state, run.progress, run.finished, run.state.now
    )
    run = run._replace(state=state, progress=progress, finished=Finished.none(state))
    is_fitting, (chosen, live) = fits(run, slots), choose(model.network, graph, run, slots)
    chosen = jax.tree.map(partial(jnp.where, is_fitting), chosen, state.working_set)
    alarm = Alarm.of(model.network, graph, run, live)
    network, graph, narrow = narrowed(model.network, graph, run, chosen)
    narrow = jax.lax.while_loop(
        lambda run: is_fitting & running(run) & ~alarm.rings(network, graph, run),
        partial(run_chunk, (model._replace(network=network), graph), alarm=alarm),
        narrow,
    )
    return widened(model.network, run, narrow)
