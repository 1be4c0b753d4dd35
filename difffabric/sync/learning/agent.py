"""What a learned policy sees, and the Q-network that turns it into a value for each action."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from difffabric.errors import InputError
from difffabric.sync.env.ledger import Decision, Ledger
from difffabric.sync.env.models import linear, split
from difffabric.sync.learning.actions import ACTIONS, Actions, releases_of, weights_of
from difffabric.sync.learning.rewards import reward as reward

VALUE_SCALE = 5.0  # of a state's value against an advantage
LEAST_CURVATURE = 0.05  # of the advantage in the weight; at 0 the best weight would stop learning
LOG_WEIGHT_SCALE = 0.3  # slows the best weight's learning, since every run acts on it at once


def features(ledger: Ledger) -> Float[Array, " feature"]:
    """Counts and ratios with no unit, so that they carry over to other jobs. Each is about ±1."""
    slowness, busy = ledger.slowness, ~ledger.idle
    # By what share one step would lower the batch's loss, were the loss linear (Polyak 1969).
    step_over_loss = ledger.learning_rate * ledger.mean_norm**2 / ledger.mean_loss
    values = {
        "busy workers": 1.5 * jnp.log((ledger.busy + 1) / 6),
        "idle share": 3 * ledger.idle.mean() - 1,
        "staleness": jnp.log1p(ledger.staleness) - 1.5,
        "weights missed": jnp.log1p(ledger.missed[ledger.sender]) - 1.5,
        "recent weights": jnp.log(ledger.mean_weight),
        "pushes": jnp.log((ledger.pushes + 20) / 200),
        "loss so far": 1.5 * jnp.log(ledger.mean_loss / ledger.first_loss) + 1.5,
        "this loss": 2 * jnp.log(ledger.losses[0] / ledger.mean_loss + 1e-3),
        "step size": jnp.log(step_over_loss) + 0.5,
        "this norm": 4 * jnp.log(ledger.norm / ledger.mean_norm),
        "this overlap": 4 * (ledger.overlap - ledger.mean_overlap),
        "recent overlap": 5 * ledger.mean_overlap,
        "congestion": 1.5 * jnp.log(ledger.mean_turnaround_ms / ledger.least_turnaround_ms) - 1,
        "parallelism": jnp.log(ledger.least_turnaround_ms / ledger.mean_elapsed_ms) - 1.5,
        "sender's slowness": 2 * slowness[ledger.sender],
        "others' slowness": 4 * (slowness * busy).sum() / jnp.maximum(ledger.busy, 1),
    }
    return jnp.clip(jnp.nan_to_num(jnp.array([*values.values()], float)), -4, 4)


class QNetwork(nnx.Module):
    """Q = the state's value + the release's advantage - curvature * (weight / best weight - 1)².

    A step gains in proportion to its weight and adds noise in proportion to the square, so the
    advantage of a weight is a parabola, as in normalized advantage functions (Gu et al. 2016).
    Every weight that is tried thus teaches about all the others. Dropping a gradient has an
    advantage of its own: with just the weights 0 and 1, the best weight would never leave 1.
    """

    def __init__(self, inputs: int, actions: Actions, rngs: nnx.Rngs, width: int = 32) -> None:
        releases, release_of = releases_of(actions)
        self.release_of, self.weights = tuple(release_of.tolist()), tuple(weights_of(actions))
        self.first = linear(inputs, width, rngs)
        self.first_norm = nnx.LayerNorm(width, rngs=rngs)
        self.second = linear(width, width, rngs)
        self.second_norm = nnx.LayerNorm(width, rngs=rngs)
        outputs = 3 + len(releases) + (0 in self.weights)
        self.head = nnx.Linear(
            width + inputs, outputs, kernel_init=nnx.initializers.zeros, rngs=rngs
        )

    def __call__(self, x: Float[Array, "... feature"]) -> Float[Array, "... action"]:
        hidden = nnx.relu(self.first_norm(self.first(x)))
        hidden = nnx.relu(self.second_norm(self.second(hidden)))
        outputs = self.head(jnp.concatenate([hidden, x], axis=-1))
        value, log_best, curvature, advantages = jnp.split(outputs, [1, 2, 3], axis=-1)
        count = max(self.release_of) + 1
        shares = np.eye(count)[:, self.release_of] - 1 / count
        if 0 in self.weights:
            shares = np.vstack([shares, np.equal(self.weights, 0)])
        q_values = VALUE_SCALE * value + advantages @ shares
        if len(set(self.weights)) == 1:
            return q_values
        ratio = np.array(self.weights) * jnp.exp(-(LOG_WEIGHT_SCALE * log_best).clip(-5, 3))
        return q_values - (LEAST_CURVATURE + nnx.softplus(curvature)) * (ratio - 1) ** 2


@dataclass(frozen=True)
class Agent:
    """A policy without its weights. `q_network` is called as `(inputs, actions, rngs)`."""

    features: Callable[[Ledger], Array] = features
    actions: Actions = ACTIONS
    q_network: Callable[[int, Actions, nnx.Rngs], nnx.Module] = QNetwork

    def __post_init__(self) -> None:
        object.__setattr__(self, "actions", tuple(self.actions))
        if not self.actions or not all(map(callable, self.actions)):
            raise InputError("actions must be functions from a Ledger to a Decision, as Action is")

    def init(self, key: PRNGKeyArray, workers: int) -> PyTree:
        network = self.q_network(self.inputs(workers), self.actions, nnx.Rngs(key))
        return nnx.state(network, nnx.Param)

    def inputs(self, workers: int) -> int:
        shape = jax.eval_shape(lambda: self.features(Ledger.new(workers))).shape
        if len(shape) != 1:
            raise InputError(f"features must give one vector, not an array of shape {shape}")
        return shape[0]

    def q_values(self, params: PyTree, inputs: Float[Array, "... feature"]) -> Array:
        graph, rest = _skeleton(self.q_network, inputs.shape[-1], self.actions)
        network: Any = nnx.merge(graph, params, rest, copy=True)
        network.eval()
        with jax.default_matmul_precision("highest"):  # a GPU or TPU would round, and act otherwise
            return network(inputs)

    def options(self, ledger: Ledger) -> tuple[Decision, Bool[Array, " action"]]:
        """Every action's decision, and whether it is allowed: it must leave someone working."""
        (rules, rule_of), weights = releases_of(self.actions), weights_of(self.actions)
        decisions = [rule(ledger).as_arrays() for rule in rules]
        release, weight, update = map(jnp.stack, zip(*decisions, strict=True))
        allowed = (release | ~ledger.idle).any(axis=1)
        each = Decision(
            release[rule_of], weight[rule_of] * weights, update[rule_of] & (weights != 0)
        )
        return each, (allowed | ~allowed.any())[rule_of]

    def look(self, params: PyTree, ledger: Ledger) -> tuple[Array, Decision, Array]:
        """The features, and each action's decision and value: minus infinity if not allowed."""
        inputs, (decisions, allowed) = self.features(ledger), self.options(ledger)
        return inputs, decisions, jnp.where(allowed, self.q_values(params, inputs), -jnp.inf)

    def decide(self, params: PyTree, ledger: Ledger) -> Decision:
        _, decisions, values = self.look(params, ledger)
        return pick(decisions, jnp.argmax(values))


def pick(stacked: PyTree, index: Array | int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], stacked)


@cache
def _skeleton(q_network: Callable, inputs: int, actions: Actions) -> tuple[nnx.GraphDef, nnx.State]:
    """All of a network but its parameters. It is built for real only if it has other state."""

    def parts() -> tuple[nnx.GraphDef, nnx.State]:
        graph, _, rest = split(q_network(inputs, actions, nnx.Rngs(0)))
        return graph, rest

    graph, rest = jax.eval_shape(parts)
    with jax.ensure_compile_time_eval():
        return parts() if jax.tree.leaves(rest) else (graph, rest)
