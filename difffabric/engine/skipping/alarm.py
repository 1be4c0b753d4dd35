"""When a parked connection is about to send, so that the working set must be chosen again."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from difffabric.engine.clock import Time
from difffabric.engine.compiling import only_if
from difffabric.engine.graph.dispatch import Graph, post_ready
from difffabric.engine.indexing import take
from difffabric.engine.network import Network
from difffabric.engine.run_state import Run
from difffabric.pytree import Pytree


class Alarm(Pytree):
    watched: Bool[Array, " gate"]  # a parked connection's next message waits for it
    due: Time  # of the first such message that waits only for the clock
    set_at: Int[Array, ""]  # a step. It is silent in that one, so that a run always moves on

    @classmethod
    def of(cls, network: Network, graph: Graph, run: Run, live: Bool[Array, " connection"]) -> Self:
        state, schedule, cursor = run.state, graph.schedule, run.progress.cursor
        parked = run.progress.replace(end=jnp.where(live, cursor, run.progress.end))
        place = jnp.where(cursor < parked.end, cursor, schedule.messages)
        gates = schedule.gate[schedule.sequence[place]]
        watched = jnp.zeros(parked.missing.shape, bool).at[gates].set(parked.missing[gates] > 0)
        return cls(
            watched, post_ready(network, graph, state, parked, state.now)[1].due, state.steps
        )

    def rings(self, network: Network, graph: Graph, run: Run) -> Bool[Array, ""]:
        """Before a step: may the last step's finishes open a watched gate, or is a start due?"""
        progress, ended = run.progress, run.finished.slots

        def may_open() -> Bool[Array, ""]:
            gates = take(graph.schedule.feeds, progress.message)
            feeding = ended & take(self.watched, gates)
            return (feeding & (take(progress.missing, gates) <= feeding.sum())).any()

        opens = only_if(ended.any(), may_open, jnp.zeros((), bool))
        is_due = self.due - run.state.now <= network.step_us
        return (opens | is_due) & (run.state.steps > self.set_at)
