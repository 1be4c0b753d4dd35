"""The learner of Zhu et al., "Learning Efficient Parameter Server Synchronization Policies for
Distributed SGD" (ICLR 2020): replay DQN, after pre-training on runs of BSP, ASP and SSP.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.tree_utils as otu
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from difffabric.batch import take
from difffabric.sync.env import job as env
from difffabric.sync.env import protocols
from difffabric.sync.env.job import CAP_PUSHES, Job, State
from difffabric.sync.env.ledger import HISTORY, Decision, Ledger
from difffabric.sync.env.models import linear
from difffabric.sync.learning.actions import PAPER_ACTIONS, Actions, options
from difffabric.sync.learning.agent import Agent
from difffabric.sync.learning.learner import Learner, Tally, Transition

ROUNDS = 1500
REPLAY, BATCH, TARGET_EVERY = 50, 32, 5
DISCOUNT, EPSILON, LEARNING_RATE = 0.8, 0.1, 0.01
BOUNDS = (1, 2**30, 2, 5, 8)  # of SSP, for pre-training: the first two are BSP and ASP
PRETRAINING_SHARE = 1 / 3  # 100 runs of each of the five, and then 1,000 episodes
PRETRAINING_UPDATES = 32  # on each run


def features(ledger: Ledger) -> Float[Array, " feature"]:
    """The last ten of (iteration, loss, change of loss, staleness), scaled to about 1."""
    iteration = ledger.pushes - jnp.arange(HISTORY)
    losses, change = ledger.losses[:-1], ledger.losses[:-1] - ledger.losses[1:]
    columns = [iteration / 1000, losses, change * (iteration > 1), ledger.stalenesses / 10]
    return jnp.nan_to_num(jnp.stack(columns) * (iteration > 0)).clip(-10, 10).ravel()


class QNetwork(nnx.Module):
    def __init__(self, inputs: int, actions: Actions, rngs: nnx.Rngs) -> None:
        self.first, self.second = linear(inputs, 64, rngs), linear(64, 32, rngs)
        self.head = linear(32, len(actions), rngs)

    def __call__(self, x: Float[Array, "... feature"]) -> Float[Array, "... action"]:
        return self.head(nnx.leaky_relu(self.second(nnx.leaky_relu(self.first(x)))))


AGENT = Agent(features, PAPER_ACTIONS, QNetwork)


class Memory(NamedTuple):
    features: Float[Array, "... feature"]
    action: Int[Array, "..."]
    reward: Float[Array, "..."]
    next_features: Float[Array, "... feature"]
    next_mask: Float[Array, "... action"]  # minus infinity for a forbidden action, else 0
    discount: Float[Array, "..."]


class Learning(NamedTuple):
    params: PyTree
    target: PyTree
    optimizer: optax.OptState
    replay: Memory
    steps: Int[Array, ""]


class Rlp(Learner):
    """A round is one run: of a fixed protocol in the first third, and of DQN after."""

    def init(self, job: Job, params: PyTree, key: PRNGKeyArray) -> Learning:
        optimizer = optax.adam(LEARNING_RATE).init(params)
        return Learning(params, params, optimizer, self._blank(job, REPLAY), jnp.zeros((), int))

    def params(self, learning: Learning) -> PyTree:
        return learning.params

    def round(
        self, job: Job, learning: Learning, key: PRNGKeyArray, done: Array
    ) -> tuple[Learning, Tally]:
        run_key, key = jax.random.split(key)
        operands = (job, learning, env.reset(job, run_key), key)
        learning, run = jax.lax.cond(done < PRETRAINING_SHARE, self._pretrain, self._dqn, *operands)
        return learning, Tally.of(job, run)

    def _pretrain(
        self, job: Job, learning: Learning, run: State, key: PRNGKeyArray
    ) -> tuple[Learning, State]:
        """Fit the values of a protocol's actions to minus the time that its run still took."""
        uniform = jax.random.uniform(key, (PRETRAINING_UPDATES + 1, BATCH))
        bound = jnp.array(BOUNDS)[(uniform[0, 0] * len(BOUNDS)).astype(int)]

        def act(carry: tuple[State, Memory]) -> tuple[State, Memory]:
            run, log = carry
            wanted, decisions = protocols.ssp(run.ledger, bound), self._options(run)[0]
            action = jnp.argmin((decisions.release != wanted.release).sum(axis=1))
            after, memory = self._step(job, run, action)
            return after, _stored(log, jnp.minimum(run.ledger.pushes, CAP_PUSHES) - 1, memory)

        blank = self._blank(job, CAP_PUSHES)
        run, log = jax.lax.while_loop(lambda carry: ~carry[0].done, act, (run, blank))
        log = log._replace(reward=jax.lax.cumsum(log.reward, reverse=True), discount=blank.discount)
        rows = (uniform[1:] * jnp.minimum(run.ledger.pushes - 1, CAP_PUSHES)).astype(int)
        learning, _ = jax.lax.scan(
            lambda learning, rows: (self._update(learning, take(log, rows)), None), learning, rows
        )
        return learning._replace(target=learning.params), run

    def _dqn(
        self, job: Job, learning: Learning, run: State, key: PRNGKeyArray
    ) -> tuple[Learning, State]:
        def act(carry: tuple[Learning, State]) -> tuple[Learning, State]:
            learning, run = carry
            step_key, steps = jax.random.fold_in(key, learning.steps), learning.steps + 1
            uniform = jax.random.uniform(step_key, (1 + BATCH + len(self.agent.actions),))
            values = self.agent.outputs(learning.params, self.agent.features(run.ledger))
            values = jnp.where(uniform[0] < EPSILON, uniform[1 + BATCH :], values)
            action = jnp.argmax(values + self._options(run)[1])
            after, memory = self._step(job, run, action)
            replay = _stored(learning.replay, learning.steps % REPLAY, memory)
            rows = (uniform[1 : 1 + BATCH] * jnp.minimum(steps, REPLAY)).astype(int)
            learning = self._update(learning, take(replay, rows))
            target = otu.tree_where(steps % TARGET_EVERY == 0, learning.params, learning.target)
            return learning._replace(target=target, replay=replay, steps=steps), after

        return jax.lax.while_loop(lambda carry: ~carry[1].done, act, (learning, run))

    def _options(self, run: State) -> tuple[Decision, Float[Array, " action"]]:
        """Every action's decision, and its mask."""
        decisions, allowed = options(self.agent.actions, run.ledger)  # type: ignore[arg-type]
        return decisions, jnp.where(allowed, 0, -jnp.inf)

    def _step(self, job: Job, run: State, action: Array) -> tuple[State, Memory]:
        agent, after = self.agent, env.step(job, run, take(self._options(run)[0], action))
        reward = self.reward(Transition.of(job, run, after, job.time_cap_ms))
        mask = self._options(after)[1]
        inputs, next_inputs = agent.features(run.ledger), agent.features(after.ledger)
        return after, Memory(inputs, action, reward, next_inputs, mask, DISCOUNT * ~after.done)

    def _update(self, learning: Learning, batch: Memory) -> Learning:
        later = self.agent.outputs(learning.target, batch.next_features) + batch.next_mask
        target = batch.reward + batch.discount * later.max(axis=-1)

        def error(params: PyTree) -> Array:
            values = self.agent.outputs(params, batch.features)[np.arange(BATCH), batch.action]
            return optax.squared_error(values, target).mean()

        gradient = jax.grad(error)(learning.params)
        change, optimizer = optax.adam(LEARNING_RATE).update(gradient, learning.optimizer)
        params = optax.apply_updates(learning.params, change)
        return learning._replace(params=params, optimizer=optimizer)

    def _blank(self, job: Job, size: int) -> Memory:
        inputs, zero = jnp.zeros((size, self.agent.inputs(job.cluster.workers))), jnp.zeros(size)
        mask = jnp.zeros((size, len(self.agent.actions)))
        return Memory(inputs, zero.astype(int), zero, inputs, mask, zero)


def _stored(memories: Memory, row: Array, memory: Memory) -> Any:
    return jax.tree.map(lambda column, value: column.at[row].set(value), memories, memory)
