"""What a learned policy sees, and the Q-network that turns it into an output for each action."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from difffabric.errors import InputError
from difffabric.sync.env.ledger import Decision, Ledger
from difffabric.sync.env.models import linear, split
from difffabric.sync.env.protocols import ADJUSTMENTS, SPACING, Protocol
from difffabric.sync.learning.actions import (
    Actions,
    Advantage,
    Outputs,
    adjust,
    adjustments_advantage,
    choose,
    values_advantage,
)

# Of a departure from the policy. Wider ones teach faster, but favour steps that survive them.
TRIED_UNITS = 0.6


def run_features(ledger: Ledger) -> Float[Array, " feature"]:
    """How training goes, and what the workers and the network are like. All change slowly.

    They are counts and ratios with no unit, so that they carry over to other jobs.
    """
    recent, least = ledger.recent, ledger.least
    unhindered_ms = recent.compute_ms + least.transfer_ms
    values = {
        "pushes": jnp.log((ledger.pushes + 20) / 150),
        "loss so far": jnp.log(ledger.mean_loss / ledger.first_loss) + 1,
        "recent overlap": 8 * ledger.mean_overlap - 1.5,
        "step size": 0.7 * (jnp.log(_step_over_loss(ledger)) + 0.5),
        "waiting": 2 * jnp.log((recent.compute_ms + recent.transfer_ms) / unhindered_ms),
        "transfers' share": 0.7 * jnp.log(least.transfer_ms / unhindered_ms + 0.05) + 1,
        "link's queue": 2 * jnp.log1p(recent.queue_ms / unhindered_ms),
        "CNPs": 0.2 * jnp.log1p(recent.cnps),
    }
    return jnp.clip(jnp.nan_to_num(jnp.array([*values.values()], float)), -4, 4)


def push_features(ledger: Ledger) -> Float[Array, " feature"]:
    """For listed actions, which must react to each push. Each is about ±1."""
    slowness, busy = ledger.slowness, ledger.working
    values = {
        "busy workers": 1.5 * jnp.log((ledger.busy + 1) / 6),
        "idle share": 3 * ledger.idle.mean() - 1,
        "staleness": jnp.log1p(ledger.staleness) - 1.5,
        "weights missed": jnp.log1p(ledger.missed[ledger.sender]) - 1.5,
        "recent weights": jnp.log(ledger.mean_weight),
        "pushes": jnp.log((ledger.pushes + 20) / 200),
        "loss so far": 1.5 * jnp.log(ledger.mean_loss / ledger.first_loss) + 1.5,
        "this loss": 2 * jnp.log(ledger.losses[0] / ledger.mean_loss + 1e-3),
        "step size": jnp.log(_step_over_loss(ledger)) + 0.5,
        "this norm": 4 * jnp.log(ledger.norm / ledger.mean_norm),
        "this overlap": 4 * (ledger.overlap - ledger.mean_overlap),
        "recent overlap": 5 * ledger.mean_overlap,
        "congestion": 1.5 * jnp.log(ledger.mean_turnaround_ms / ledger.least_turnaround_ms) - 1,
        "parallelism": jnp.log(ledger.least_turnaround_ms / ledger.mean_elapsed_ms) - 1.5,
        "sender's slowness": 2 * slowness[ledger.sender],
        "others' slowness": 4 * (slowness * busy).sum() / jnp.maximum(ledger.busy, 1),
    }
    return jnp.clip(jnp.nan_to_num(jnp.array([*values.values()], float)), -4, 4)


def _step_over_loss(ledger: Ledger) -> Array:
    """By what share one step would lower the batch's loss, were the loss linear (Polyak 1969)."""
    return ledger.learning_rate * ledger.mean_norm**2 / ledger.mean_loss


class QNetwork(nnx.Module):
    """For an adjustment it gives the amount at which Q peaks, and for a listed action its
    value. Untrained, it gives 0.
    """

    def __init__(self, inputs: int, actions: Actions, rngs: nnx.Rngs, width: int = 16) -> None:
        self.hidden = linear(inputs, width, rngs)
        zeros = nnx.initializers.zeros
        self.head = nnx.Linear(inputs + width, len(actions), kernel_init=zeros, rngs=rngs)

    def __call__(self, x: Float[Array, "... feature"]) -> Float[Array, "... action"]:
        return self.head(jnp.concatenate([x, jnp.tanh(self.hidden(x))], axis=-1))


@dataclass(frozen=True)
class Agent:
    """A policy without its weights. `q_network` is called as `(inputs, actions, rngs)`."""

    features: Callable[[Ledger], Array] = run_features
    actions: Actions = ADJUSTMENTS
    q_network: Callable[[int, Actions, nnx.Rngs], nnx.Module] = QNetwork

    def __post_init__(self) -> None:
        object.__setattr__(self, "actions", tuple(self.actions))
        if not (self.adjusts or (self.actions and all(map(callable, self.actions)))):
            raise InputError("actions must be functions from a Ledger to a Decision, as Action is")

    @property
    def adjusts(self) -> bool:
        """Whether its actions adjust a baseline. Otherwise it chooses among them."""
        return self.actions[: len(ADJUSTMENTS)] == ADJUSTMENTS

    @property
    def spaces_releases(self) -> bool:
        return SPACING in self.actions

    def init(self, key: PRNGKeyArray, workers: int) -> PyTree:
        network = self.q_network(self.inputs(workers), self.actions, nnx.Rngs(key))
        return nnx.state(network, nnx.Param)

    def inputs(self, workers: int) -> int:
        shape = jax.eval_shape(lambda: self.features(Ledger.new(workers, local_steps=1))).shape
        if len(shape) != 1:
            raise InputError(f"features must give one vector, not an array of shape {shape}")
        return shape[0]

    def outputs(self, params: PyTree, inputs: Float[Array, "... feature"]) -> Array:
        graph, rest = _skeleton(self.q_network, inputs.shape[-1], self.actions)
        network: Any = nnx.merge(graph, params, rest, copy=True)
        network.eval()
        with jax.default_matmul_precision("highest"):  # a GPU or TPU would round, and act otherwise
            return network(inputs)

    def decide(
        self, params: PyTree, baseline: Protocol | None, ledger: Ledger, departure: Any = 0.0
    ) -> Decision:
        outputs = self.outputs(params, self.features(ledger))
        if baseline and self.adjusts:
            return adjust(baseline, ledger, outputs, departure)
        return choose(self.actions, baseline, ledger, outputs + departure)  # type: ignore[arg-type]

    def draws(self, workers: int) -> int:
        """How many numbers `departure` takes."""
        return len(self.actions) * (1 if self.adjusts else self.inputs(workers) + 1)

    def departure(self, ledger: Ledger, draws: Float[Array, " draw"]) -> Outputs:
        """What exploration adds to the outputs, from draws that are uniform from -1 to 1.

        An adjustment goes up or down. Listed actions' values change by a random linear function of
        the features, which moves the borders between them: one push's choice would soon be undone.
        """
        if self.adjusts:
            return TRIED_UNITS * jnp.sign(draws)
        inputs = jnp.append(self.features(ledger), 1)
        return draws.reshape(len(self.actions), -1) @ inputs / jnp.linalg.norm(inputs)

    def advantage(
        self, params: PyTree, baseline: Protocol | None, ledger: Ledger, departure: Outputs
    ) -> Advantage:
        outputs = self.outputs(params, self.features(ledger))
        if baseline and self.adjusts:
            return adjustments_advantage(baseline, ledger, outputs, departure)
        return values_advantage(outputs, departure)


@cache
def _skeleton(q_network: Callable, inputs: int, actions: Actions) -> tuple[nnx.GraphDef, nnx.State]:
    """All of a network but its parameters. It is built for real only if it has other state."""

    def parts() -> tuple[nnx.GraphDef, nnx.State]:
        graph, _, rest = split(q_network(inputs, actions, nnx.Rngs(0)))
        return graph, rest

    graph, rest = jax.eval_shape(parts)
    with jax.ensure_compile_time_eval():
        return parts() if jax.tree.leaves(rest) else (graph, rest)
