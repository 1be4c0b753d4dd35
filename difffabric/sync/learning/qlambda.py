"""Our learner: Peng's Q(λ) on many runs at once, with no replay and no target network."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from difffabric.sync.env import job as env
from difffabric.sync.env.episode import Push, as_pytree
from difffabric.sync.env.job import Job, State
from difffabric.sync.env.ledger import Decision
from difffabric.sync.learning.actions import counts_of, slopes_of, weights_of
from difffabric.sync.learning.agent import Agent, pick
from difffabric.sync.learning.exploration import DRAWS, Exploration, Plan
from difffabric.sync.learning.learner import (
    Learner,
    Tally,
    chosen,
    ended_run,
    side_by_side,
)
from difffabric.sync.learning.pace import Pace, Steps
from difffabric.sync.learning.rewards import Transition, probe_loss, reward

PATIENCE = 2.5  # a run is given up at this many times the usual number of pushes


class Run(NamedTuple):
    state: State
    mean_params: PyTree  # a running mean of the server's model
    lean: Float[Array, ""]  # 1 if this run's weights lie a little above the best, and -1 if below


class Runs(NamedTuple):
    """The runs of one job."""

    runs: Run
    pace: Pace


class Network(NamedTuple):
    params: PyTree
    policy: PyTree  # a running mean of `params`, which acts more steadily
    optimizer: optax.OptState


class Learning(NamedTuple):
    network: Network
    runs: Run
    pace: Pace


class Samples(NamedTuple):
    features: Float[Array, "... feature"]
    action: Int[Array, "..."]
    target: Float[Array, "..."]
    counts: Bool[Array, "..."]  # false once the run has ended
    slope: Float[Array, "..."]  # of the reward, by the logarithm of the weight; may be NaN


class QLambda(Learner):
    """In a round, each of `runs` takes `steps` pushes; the Q-network then makes `updates`.

    An action that names a count of busy workers is valued as if that count were kept.

    One weight barely shows in a noisy return. So the reward is also differentiated by the weight,
    and Q's slope is fitted to that, as Q itself is to the return (Czarnecki et al. 2017).

    The weight that lowers the loss most at once is far too small for a whole run: a small step
    adds less noise, but that gain can be had at any time. So the reward's loss is taken between the
    model and its running mean, which hides part of the noise. Where between them, `Pace` learns
    from the lengths of whole runs.
    """

    rounds: ClassVar[int] = 500
    agent: Agent = eqx.field(static=True, default=Agent())
    reward: Callable[[Transition], Array] = eqx.field(converter=as_pytree, default=reward)
    runs: int = eqx.field(static=True, default=16)
    steps: int = eqx.field(static=True, default=64)
    updates: int = eqx.field(static=True, default=16)
    discount: float = 0.97
    trace: float = 0.6  # λ
    release_trace: float = 0.92  # λ, if there are only releases to choose: their effects come late
    learning_rate: float = 6e-3
    last_epsilon: float = 0.3
    exploration: Exploration = eqx.field(default_factory=Exploration)
    mean_pushes: float = 32.0  # that the running mean looks back over
    time_factor: float = 1.5  # on the price of time, since exploring runs are slow
    huber: float = 10.0  # the error, in pushes, past which its cost is linear

    def init(self, job: Job, key: PRNGKeyArray) -> Learning:
        return Learning(self.new_network(job, key), *self.new_runs(job, key))

    def new_network(self, job: Job, key: PRNGKeyArray) -> Network:
        params = self.agent.init(key, job.cluster.workers)
        return Network(params, params, self._optimizer(0.0).init(params))

    def new_runs(self, job: Job, key: PRNGKeyArray) -> Runs:
        blank = ended_run(job, key)
        runs = jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf, (self.runs, *leaf.shape)),
            Run(blank, blank.sgd.params, jnp.zeros(())),
        )
        return Runs(runs, Pace.new())

    def params(self, learning: Learning) -> PyTree:
        return learning.network.policy

    def round(
        self, job: Job, learning: Learning, key: PRNGKeyArray, done: Array
    ) -> tuple[Learning, Tally]:
        return self.logged_round(job, learning, key, done)[:2]

    def logged_round(
        self, job: Job, learning: Learning, key: PRNGKeyArray, done: Array
    ) -> tuple[Learning, Tally, Push]:
        """A round, and the pushes of its first run."""
        network, runs = learning.network, Runs(learning.runs, learning.pace)
        runs, samples, tally, log = self.collect(network.params, done, job, runs, key)
        return Learning(self.improve(network, samples, done), *runs), tally, pick(log, 0)

    def collect(
        self, params: PyTree, done: Array, job: Job, before: Runs, key: PRNGKeyArray
    ) -> tuple[Runs, Samples, Tally, Push]:
        """`steps` more pushes of each run. The samples have one axis, with a run's together."""
        # Checks of the target cost more than the steps between them, and only end a run.
        job = eqx.tree_at(lambda job: job.task.check_every, job, self.steps)
        epsilon = jnp.maximum(1 - 2.5 * done, self.last_epsilon)
        explore = partial(self._explore, job, params, epsilon, before.pace)
        runs, samples, log, steps = side_by_side(
            explore, before.runs, jax.random.split(key, self.runs)
        )
        pace = before.pace.after(steps, runs.state)
        if self._has_weights:
            pace = pace.calibrated(runs.state, runs.lean, done)
        samples = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), samples)
        return Runs(runs, pace), samples, Tally.of(job, samples.counts, runs.state), log

    def improve(self, network: Network, samples: Samples, done: Array) -> Network:
        def update(carry: tuple[PyTree, optax.OptState], batch: Samples) -> tuple[tuple, None]:
            params, optimizer = carry
            gradient = jax.grad(self._error)(params, batch)
            change, optimizer = self._optimizer(done).update(gradient, optimizer, params)
            return (optax.apply_updates(params, change), optimizer), None

        def in_batches(leaf: Array) -> Array:  # each with steps of every run
            return leaf.reshape(-1, self.updates, *leaf.shape[1:]).swapaxes(0, 1)

        carry = (network.params, network.optimizer)
        (params, optimizer), _ = jax.lax.scan(update, carry, jax.tree.map(in_batches, samples))
        return Network(params, optax.incremental_update(params, network.policy, 0.03), optimizer)

    @property
    def _has_weights(self) -> bool:
        return len(set(weights_of(self.agent.actions))) > 1

    def _optimizer(self, done: Array | float) -> optax.GradientTransformation:
        rate = self.learning_rate * (1 - 0.9 * done)
        return optax.chain(optax.clip_by_global_norm(10.0), optax.adam(rate))

    def _error(self, params: PyTree, batch: Samples) -> Float[Array, ""]:
        q_values = self.agent.q_values(params, batch.features)
        error = optax.huber_loss(chosen(q_values, batch.action), batch.target, delta=self.huber)
        if self._has_weights:
            slope = chosen(q_values @ slopes_of(self.agent.actions), batch.action)
            miss = optax.huber_loss(slope, jnp.nan_to_num(batch.slope), delta=self.huber)
            error += jnp.isfinite(batch.slope) * miss
        return jnp.mean(batch.counts * error)

    def _explore(
        self, job: Job, params: PyTree, epsilon: Array, pace: Pace, run: Run, key: PRNGKeyArray
    ) -> tuple[Run, Samples, Push, Steps]:
        run = jax.lax.cond(run.state.done, partial(_new_run, job, key), lambda: run)
        actions = self.agent.actions
        shape = (self.steps + 1, DRAWS + len(actions))
        uniform = jax.random.uniform(jax.random.fold_in(key, 2**30), shape, minval=1e-7)
        first_sample = (uniform[-1, 0] * 2**23).astype(int)

        def loss_of(run: Run) -> Array:
            between = optax.incremental_update(run.state.sgd.params, run.mean_params, pace.share)
            return probe_loss(job, run.state, first_sample, between)

        def rewarded(
            factor: Array, decision: Decision, run: Run, loss_before: Array
        ) -> tuple[Array, tuple[Run, Transition]]:
            """With the decision's weight times a factor, by which the reward is differentiated."""
            before = run.state
            after = env.step(job, before, decision._replace(weight=factor * decision.weight))
            mean = optax.incremental_update(after.sgd.params, run.mean_params, 1 / self.mean_pushes)
            run, after = Run(after, mean, run.lean), jax.lax.stop_gradient(after)
            step = pace.priced(Transition.of(job, before, after, loss_before, loss_of(run)))
            step = step._replace(time_price=step.time_price * self.time_factor)
            return jnp.nan_to_num(self.reward(step)).astype(float), (run, step)

        def act(carry: tuple[Run, Array, Plan], uniform: Array) -> tuple[tuple, tuple]:
            run, loss, plan = carry
            before = run.state
            features, decisions, values = self.agent.look(params, before.ledger)
            action, plan, turns = self.exploration.choose(
                actions, values, plan, before.ledger.pushes, epsilon, run.lean, uniform
            )
            decision = pick(decisions, action)
            (reward, (run, step)), slope = jax.value_and_grad(rewarded, has_aux=True)(
                1.0, decision, run, loss
            )
            discount = self.discount * ~run.state.diverged
            logs = (Push.of(before, decision, run.state), Steps.of(step, ~before.done))
            outputs = (features, action, reward, slope, discount, values, turns, logs)
            return (run, step.loss_after, plan), outputs

        (run, _, _), outputs = jax.lax.scan(act, (run, loss_of(run), Plan.new()), uniform[:-1])
        features, action, rewards, slope, discount, values, turns, (log, steps) = outputs
        values = jnp.vstack([values[1:], self.agent.look(params, run.state.ledger)[2]])
        counts = jnp.asarray(counts_of(actions))
        kept = jnp.where(counts == counts[action, None], values, -jnp.inf).max(axis=1)
        next_value = jnp.where(kept > -jnp.inf, kept, values.max(axis=1))
        goes_on = jnp.append(log.counts[1:] & ~turns[1:], False)
        trace = self.trace if self._has_weights else self.release_trace
        target = lambda_returns(rewards, discount, next_value, trace * goes_on)
        samples = Samples(features, action, jnp.where(log.counts, target, 0), log.counts, slope)
        return _given_up_if_late(run, pace), samples, log, steps


def lambda_returns(rewards: Array, discount: Array, next_value: Array, trace: Array) -> Array:
    """Each step's reward, plus a blend of the next state's value and the next step's return."""

    def back(later: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, discount, next_value, trace = step
        target = reward + discount * (next_value + trace * (later - next_value))
        return target, target

    steps = (rewards, discount, next_value, trace)
    return jax.lax.scan(back, next_value[-1], steps, reverse=True)[1]


def _given_up_if_late(run: Run, pace: Pace) -> Run:
    late = (run.state.ledger.pushes > PATIENCE * pace.run_pushes) & ~run.state.done
    return run._replace(state=run.state._replace(timed_out=run.state.timed_out | late))


def _new_run(job: Job, key: PRNGKeyArray) -> Run:
    state = env.reset(job, key)
    return Run(state, state.sgd.params, jnp.sign(state.batches[-2] % 2 - 0.5).astype(float))
