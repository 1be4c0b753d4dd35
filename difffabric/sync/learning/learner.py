"""What `train` asks of a learner, and the pieces that learners share."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from difffabric.batch.spreading import on_cpu
from difffabric.sync.env import job as env
from difffabric.sync.env.episode import as_pytree
from difffabric.sync.env.job import Job, State
from difffabric.sync.learning.agent import Agent
from difffabric.sync.learning.rewards import Transition


class Tally(NamedTuple):
    """Sums over some rounds of training. Its runs explore, so they are slower than the policy."""

    pushes: Float[Array, ""]
    runs: Float[Array, ""]  # that ended
    reached: Float[Array, ""]
    time_ms: Float[Array, ""]  # of those runs; one that missed or was given up counts at the cap

    @classmethod
    def of(cls, job: Job, pushes: Array, runs: State) -> Self:
        time_ms = runs.done * jnp.where(runs.reached, runs.time_ms, job.time_cap_ms)
        return cls(
            *(each.sum().astype(float) for each in (pushes, runs.done, runs.reached, time_ms))
        )


class Learner(eqx.Module):
    """`init` and `round` are pure, so all of training is one function of a key."""

    rounds: ClassVar[int]  # by default
    agent: Agent = eqx.field(static=True)
    reward: Callable[[Transition], Array] = eqx.field(converter=as_pytree)

    @abstractmethod
    def init(self, job: Job, key: PRNGKeyArray) -> Any:
        """What is carried from round to round."""

    @abstractmethod
    def round(self, job: Job, learning: Any, key: PRNGKeyArray, done: Array) -> tuple[Any, Tally]:
        """Act for a while, and learn. `done` is the share of all rounds that lies behind."""

    @abstractmethod
    def params(self, learning: Any) -> PyTree:
        """The Q-network's parameters, for a policy."""

    def changed(self, job: Job, learning: Any) -> Job:
        """The job that the policy is meant for, if the learner changes that too."""
        return job


def side_by_side(function: Callable, *members: PyTree) -> PyTree:
    """`vmap` on an accelerator. A CPU is faster with one member after another."""
    if on_cpu():
        return jax.lax.map(lambda each: function(*each), members)
    return jax.vmap(function)(*members)


def ended_run(job: Job, key: PRNGKeyArray) -> State:
    """A blank that the first round resets, so that `reset` is compiled only once."""
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(env.reset, job, key))
    return blank._replace(timed_out=jnp.ones((), bool))


def epsilon_greedy(values: Array, explore: Bool[Array, ""], noise: Array) -> Array:
    """The best action, or any that is allowed. A forbidden one has the value minus infinity."""
    return jnp.argmax(jnp.where(explore & (values > -jnp.inf), noise, values))


def chosen(values: Float[Array, "... action"], action: Array) -> Float[Array, "..."]:
    return (values * jax.nn.one_hot(action, values.shape[-1])).sum(axis=-1)
