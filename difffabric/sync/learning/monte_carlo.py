"""The default learner: a Q-network that is regressed on the true time to the target.

What one push's decision does is lost in a run's noise. So exploration is held for many pushes, and
two runs on one cluster explore opposite ways. Nothing is discounted or bootstrapped: over a short
horizon small steps always look best, since they add less noise.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.tree_utils as otu
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from difffabric import batch
from difffabric.sync.env import job as env
from difffabric.sync.env.job import Job, State
from difffabric.sync.env.ledger import Ledger
from difffabric.sync.env.models import Mlp
from difffabric.sync.env.protocols import Protocol
from difffabric.sync.learning.actions import Advantage
from difffabric.sync.learning.learner import Learner, Tally, Transition, probe_loss

HOLDS = 12  # in a run of the usual length, besides the short ones with which it begins
MOST_HOLDS = 28  # a run that is still going then explores no more
PATIENCE = 2.5  # a run is given up at this many times the usual time
KEPT_ROUNDS = 8  # in the replay
UPDATES, BATCH_PAIRS = 16, 32  # in a round
LEARNING_RATE = 0.045  # of Adam, over the root of the rounds
AVERAGED = 0.2  # the share of the rounds that the policy's running mean looks back over
_ENDLESS = 2**30  # pushes

Jobs = Job | tuple[Job, ...]  # one, or what `by_shape` gives
_Holding = tuple[State, Array, Array, Ledger]


class Samples(NamedTuple):
    """A row for each hold of a run."""

    start: Float[Array, "... hold feature+3"]  # what the value sees, with `_hints`
    features: Float[Array, "... hold feature"]  # at the push that stands for the hold
    advantage: Advantage
    counts: Bool[Array, "... hold"]  # false once the run has ended
    returns: Float[Array, "... hold"]  # the rewards from then on


class Usual(NamedTuple):
    """The size of a job's recent runs, which everything that the learner does is scaled by."""

    time_ms: Float[Array, "..."]
    pushes: Float[Array, "..."]
    returns: Float[Array, "..."]


class Learning(NamedTuple):
    networks: tuple[PyTree, PyTree]  # the parameters of the Q-network and of the value
    mean_params: PyTree  # a running mean of the Q-network's, which is the policy
    optimizer: optax.OptState
    replay: Samples  # by pair and sign, the newest first
    usual: tuple[Usual, ...]  # for each stack of jobs
    rounds: Int[Array, ""]


class MonteCarlo(Learner):
    """Q(state, action) = value(state) + advantage(state, action). A policy needs only the second.

    In a round, `pairs` of runs of each job go to the target, and the networks then make `UPDATES`.
    """

    baseline: Protocol | None  # that the actions adjust
    workers: int = eqx.field(static=True)  # that the baseline is meant for
    pairs: int = eqx.field(static=True, default=16)
    rounds: int = 1  # of the whole training: a longer one takes smaller steps

    def init(self, job: Jobs, params: PyTree, key: PRNGKeyArray) -> Learning:
        stacks = _stacks(job)
        # Until a round has been run, only the time cap ends a run, and its length is a guess.
        caps_ms = [jnp.asarray(each.time_cap_ms) for each in stacks]
        usual = tuple(Usual(cap_ms, *[jnp.full_like(cap_ms, 400)] * 2) for cap_ms in caps_ms)
        inputs = self.agent.inputs(stacks[0].cluster.workers)
        networks = (params, nnx.state(_value_network(inputs, key)))
        blank = jax.eval_shape(self._collect, stacks, params, usual, key, 1.0)[0]
        replay = jax.tree.map(lambda x: jnp.zeros_like(x).repeat(KEPT_ROUNDS, axis=0), blank)
        optimizer = optax.adam(0.0).init(networks)
        return Learning(networks, params, optimizer, replay, usual, jnp.zeros((), int))

    def params(self, learning: Learning) -> PyTree:
        return learning.mean_params

    def learned(self, learning: Learning) -> PyTree:
        return learning.networks, learning.mean_params

    def round(
        self, job: Jobs, learning: Learning, key: PRNGKeyArray, done: Array
    ) -> tuple[Learning, Tally]:
        (run_key, batch_key), rounds = jax.random.split(key), learning.rounds + 1
        fresh, usual, tally = self._collect(
            _stacks(job), learning.networks[0], learning.usual, run_key, 1 / rounds.clip(max=10)
        )
        replay = jax.tree.map(
            lambda new, old: jnp.vstack([new, old[: -len(new)]]), fresh, learning.replay
        )
        rate = LEARNING_RATE / jnp.maximum(self.rounds, 16) ** 0.5
        adam = optax.adam(rate * jnp.minimum(1, 2 - 2 * done))

        def update(carry: tuple, pairs: Array) -> tuple[tuple, None]:
            gradient = jax.grad(self._error)(carry[0], batch.take(replay, pairs))
            change, optimizer = adam.update(gradient, carry[1])
            return (optax.apply_updates(carry[0], change), optimizer), None

        filled = len(fresh.counts) * rounds.clip(max=KEPT_ROUNDS)
        pairs = (filled * jax.random.uniform(batch_key, (UPDATES, BATCH_PAIRS))).astype(int)
        carry = (learning.networks, learning.optimizer)
        (networks, optimizer), _ = jax.lax.scan(update, carry, pairs)
        share = jnp.minimum(1 / (AVERAGED * self.rounds), 1)
        mean_params = optax.incremental_update(networks[0], learning.mean_params, share)
        return Learning(networks, mean_params, optimizer, replay, usual, rounds), tally

    def _error(self, networks: tuple[PyTree, PyTree], samples: Samples) -> Float[Array, ""]:
        """Later holds' advantages are taken off each return, since they are noise to this one."""
        inputs, features, (slopes, offset), counts, returns = samples
        outputs = self.agent.outputs(networks[0], features)
        advantage = counts * ((outputs * slopes).sum(axis=-1) + offset)
        later = jax.lax.cumsum(advantage, axis=advantage.ndim - 1, reverse=True) - advantage
        graph = nnx.graphdef(nnx.eval_shape(lambda: _value_network(features.shape[-1], 0)))
        value = nnx.merge(graph, networks[1])(inputs.reshape(-1, inputs.shape[-1]))
        q_values = 0.3 * value.reshape(counts.shape) - 0.6 + advantage  # V begins near the mean
        return jnp.mean((q_values + jax.lax.stop_gradient(later) - returns) ** 2, where=counts)

    def _collect(
        self,
        stacks: tuple[Job, ...],
        params: PyTree,
        usual: tuple[Usual, ...],
        key: PRNGKeyArray,
        news: Array,
    ) -> tuple[Samples, tuple[Usual, ...], Tally]:
        """The pairs of every job. Its usual run then moves by the share `news` toward theirs."""

        def of_job(job: Job, before: Usual, key: PRNGKeyArray) -> tuple[Samples, Usual, Tally]:
            keys = jnp.repeat(jax.random.split(key, self.pairs), 2)
            signs = np.tile([1, -1], self.pairs)
            explore = partial(self._explore, job, params, before)
            samples, sizes, tally = _side_by_side(explore, keys, signs)
            medians = jax.tree.map(lambda each: jnp.median(jnp.abs(each)) + 1e-9, sizes)
            after = optax.incremental_update(medians, before, news)
            returns = (samples.returns / after.returns).clip(-PATIENCE, PATIENCE)
            return samples._replace(returns=returns), after, tally

        collected = []
        for number, (stack, before) in enumerate(zip(stacks, usual, strict=True)):
            keys = jax.random.split(jax.random.fold_in(key, number), len(before.pushes))
            collected.append(_side_by_side(of_job, stack, before, keys))
        samples, usual, tallies = zip(*collected, strict=True)
        by_pair = jax.tree.map(lambda each: each.reshape(-1, 2, *each.shape[2:]), samples)
        tally = jax.tree.map(lambda *parts: sum(map(jnp.sum, parts)), *tallies)
        return jax.tree.map(lambda *parts: jnp.vstack(parts), *by_pair), usual, tally

    def _explore(
        self, job: Job, params: PyTree, usual: Usual, key: PRNGKeyArray, sign: Array
    ) -> tuple[Samples, Usual, Tally]:
        """One run. The two signs of a key meet the same cluster, and explore opposite ways."""
        baseline = self.baseline and self.baseline.for_workers(self.workers, job.cluster.workers)
        agent, limit_ms = self.agent, jnp.minimum(PATIENCE * usual.time_ms, job.time_cap_ms)
        shape = (MOST_HOLDS, 1 + agent.draws(job.cluster.workers))
        draws = jax.random.uniform(jax.random.fold_in(key, 2**30), shape, minval=-1)
        lengths = usual.pushes / HOLDS * np.minimum(2.0 ** np.arange(-2, MOST_HOLDS - 2), 1)
        lengths = jnp.ceil(lengths * (1 + draws[:, 0] / 2)).astype(int)

        def goes_on(state: State) -> Array:
            return ~state.done & (state.time_ms < limit_ms)

        def hold(start: State, plan: tuple[Array, Array, Array]) -> tuple[State, Samples]:
            length, shown, draws = plan

            def push(carry: _Holding) -> _Holding:
                before, pushes, rewards, seen = carry
                departure = (length < _ENDLESS) * agent.departure(before.ledger, draws)
                decision = agent.decide(params, baseline, before.ledger, departure)
                after = env.step(job, before, decision)
                reward = jnp.nan_to_num(self.reward(Transition.of(job, before, after, limit_ms)))
                if not agent.adjusts:  # whose features change from push to push
                    seen = otu.tree_where(pushes <= shown, before.ledger, seen)
                return after, pushes + 1, rewards + reward, seen

            end, _, rewards, seen = jax.lax.while_loop(
                lambda carry: goes_on(carry[0]) & (carry[1] < length),
                push,
                (start, jnp.zeros((), int), jnp.zeros(()), start.ledger),
            )
            counts = goes_on(start) & (length < _ENDLESS)
            hints = jax.lax.cond(counts, partial(_hints, job, start, usual), partial(jnp.zeros, 3))
            advantage = agent.advantage(params, baseline, seen, agent.departure(seen, draws))
            inputs = jnp.append(agent.features(start.ledger), hints)
            row = Samples(inputs, agent.features(seen), advantage, counts, rewards)
            return end, jax.tree.map(jnp.nan_to_num, row)

        shown = lengths * (100 * draws[:, 0] % 1)  # which push stands for the hold
        plans = (lengths.at[-1].set(_ENDLESS), shown, sign * draws[:, 1:])
        end, samples = jax.lax.scan(hold, env.reset(job, key), plans)
        returns = jax.lax.cumsum(samples.returns, reverse=True)
        time_ms = jnp.where(end.reached, end.time_ms, limit_ms)
        size = Usual(time_ms, end.ledger.pushes.astype(float), returns[0])
        return samples._replace(returns=returns), size, Tally.of(job, end)


def by_shape(jobs: Sequence[Job]) -> tuple[Job, ...]:
    """Stacks of jobs that differ only in their numbers. Each stack is compiled once."""
    stacks = defaultdict(list)
    for job in (each.replace(name="job") for each in jobs):
        stacks[jax.tree.structure(job), *map(np.shape, jax.tree.leaves(job))].append(job)
    return tuple(map(batch.stack, stacks.values()))


def _stacks(job: Jobs) -> tuple[Job, ...]:
    return job if isinstance(job, tuple) else (jax.tree.map(lambda x: jnp.asarray(x)[None], job),)


def _hints(job: Job, state: State, usual: Usual) -> Float[Array, " 3"]:
    """How far the run is from its target, its true loss, and how long it has taken."""
    task = job.task
    target = task.target_accuracy if task.target_loss is None else task.target_loss
    gap = jnp.abs(state.score / target - 1) + 0.02
    loss = probe_loss(job, state, 256) / state.ledger.first_loss
    hints = [jnp.log(gap) + 2.5, 2 * jnp.log(loss) + 2.5, 2 * state.time_ms / usual.time_ms - 1]
    return jnp.array(hints, float).clip(-5, 5)


def _value_network(features: int, key: PRNGKeyArray | int) -> Mlp:
    return Mlp((features + 3, 32, 1), nnx.Rngs(key))


def _side_by_side(function: Callable, *members: PyTree) -> PyTree:
    """`vmap` on an accelerator. A CPU is faster with one member after another."""
    if batch.on_cpu():
        return jax.lax.map(lambda each: function(*each), members)
    return jax.vmap(function)(*members)
