"""What `train` asks of a learner, and the reward that a learner is given."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from difffabric.sync.env.episode import as_pytree
from difffabric.sync.env.job import Job, State
from difffabric.sync.env.ledger import Ledger
from difffabric.sync.learning.agent import Agent

PROBE_SAMPLES = 64
PROBE_RANGE = (1e-4, 10.0)  # times the run's first loss
PUSHES_A_FOLD = 350.0  # about what a fall of the loss by a factor of e takes


class Transition(NamedTuple):
    """One step, for a reward to judge. Rewards exist only in training, and may see anything."""

    before: Ledger
    after: Ledger
    elapsed_ms: Float[Array, ""]
    push_ms: Float[Array, ""]  # the job's usual time between two pushes
    loss_before: Float[Array, ""]  # of the server's model, on a sample of the training data
    loss_after: Float[Array, ""]
    reached: Bool[Array, ""]

    @classmethod
    def of(cls, job: Job, before: State, after: State, limit_ms: Array | float) -> Self:
        """A run that diverges must not look like a short one, so that step lasts to `limit_ms`."""
        elapsed_ms = jnp.where(after.diverged, limit_ms, after.time_ms) - before.time_ms
        losses = probe_loss(job, before), probe_loss(job, after)
        push_ms = jnp.asarray(job.push_ms)
        return cls(before.ledger, after.ledger, elapsed_ms, push_ms, *losses, after.reached)

    @property
    def progress(self) -> Float[Array, ""]:
        """The fall in log loss, in pushes."""
        return PUSHES_A_FOLD * jnp.log(self.loss_before / self.loss_after)


def time_reward(step: Transition) -> Float[Array, ""]:
    """Minus the time passed, in pushes. A run's rewards add up to its time to the target."""
    return -step.elapsed_ms / step.push_ms


def probe_loss(job: Job, state: State, samples: int = PROBE_SAMPLES) -> Float[Array, ""]:
    """The loss of the server's model. It is bounded, since a run may diverge."""
    loss = job.task.loss(state.sgd.params, state.sgd.rest, jnp.zeros((), int), samples)
    scale = jnp.nan_to_num(jnp.abs(state.ledger.first_loss)).clip(1e-20, 1e20)
    least, most = (bound * scale for bound in PROBE_RANGE)
    return jnp.where(jnp.isnan(loss), most, loss).clip(least, most)


class Tally(NamedTuple):
    """Sums over some runs of training. They explore, so they are slower than the policy."""

    pushes: Float[Array, ""]
    runs: Float[Array, ""]
    reached: Float[Array, ""]
    time_ms: Float[Array, ""]  # a run that missed or was given up counts at the cap

    @classmethod
    def of(cls, job: Job, end: State) -> Self:
        time_ms = jnp.where(end.reached, end.time_ms, job.time_cap_ms)
        return cls(*jnp.array([end.ledger.pushes - 1, 1, end.reached, time_ms], float))


class Learner(eqx.Module):
    """`init` and `round` are pure, so all of training is one function of a key."""

    agent: Agent = eqx.field(static=True)
    reward: Callable[[Transition], Array] = eqx.field(converter=as_pytree)

    @abstractmethod
    def init(self, job: Job, params: PyTree, key: PRNGKeyArray) -> Any:
        """What is carried from round to round, beginning with these parameters."""

    @abstractmethod
    def round(self, job: Job, learning: Any, key: PRNGKeyArray, done: Array) -> tuple[Any, Tally]:
        """Act for a while, and learn. `done` is the share of all rounds that lies behind."""

    @abstractmethod
    def params(self, learning: Any) -> PyTree:
        """The Q-network's parameters, for a policy."""

    def learned(self, learning: Any) -> PyTree:
        """The part of `learning` that the replicas of one training average now and then."""
        return self.params(learning)
