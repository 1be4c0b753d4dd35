"""Whole runs of a job under one rule: their outcomes, or one run's timeline."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from enum import IntEnum
from functools import wraps
from typing import Any, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from difffabric.batch.spreading import on_cpu, spread, stack, take
from difffabric.engine.compiling import device_for
from difffabric.sync.env import job as env
from difffabric.sync.env.fabric_network import FabricNetwork
from difffabric.sync.env.job import Job, State
from difffabric.sync.env.ledger import Decision, Ledger, Rule
from difffabric.sync.env.protocols import Protocol

Answer = TypeVar("Answer")
TUNING_EPISODES = 64
_CHUNK = 20  # pushes
_RECORDED_AT_ONCE = 128  # pushes
_WIDTH = 512  # runs that an accelerator takes at once


class Purpose(IntEnum):
    """Each draws its own clusters from a seed, so that none is judged on what it has seen."""

    TRAINING = 0
    TUNING = 1
    JUDGING = 2
    FITTING = 3
    VERIFYING = 4

    def key(self, seed: int) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.key(seed), int(self))

    def keys(self, seed: int, count: int) -> PRNGKeyArray:
        """More keys begin with the same ones."""
        return jax.vmap(jax.random.fold_in, (None, 0))(self.key(seed), np.arange(count))


class Mix(NamedTuple):
    """What a rule did with the pushes of a run: shares of them, and three means."""

    released_nobody: Float[Array, "..."]
    released_sender: Float[Array, "..."]  # and nobody else
    released_others: Float[Array, "..."]
    weight_below_1: Float[Array, "..."]
    weight_above_1: Float[Array, "..."]
    mean_weight: Float[Array, "..."]
    mean_busy: Float[Array, "..."]
    mean_local_steps: Float[Array, "..."]

    @classmethod
    def of(cls, ledger: Ledger, decision: Decision) -> Self:
        steps = ledger.local.steps[ledger.sender] if ledger.local else jnp.ones(())
        ledger, (release, weight, *_) = ledger.settle(decision)
        nobody, sender = ~release.any(), (release == ledger.is_sender).all()
        weight = jnp.asarray(weight)
        releases = (nobody, sender, ~nobody & ~sender)
        return cls(*releases, weight < 1, weight > 1, weight, ledger.busy, steps)


class Outcome(NamedTuple):
    time_ms: Float[Array, "..."]  # to the target; the job's time cap for a run that missed it
    reached: Bool[Array, "..."]
    diverged: Bool[Array, "..."]
    pushes: Int[Array, "..."]
    mix: Mix


class Candidate(NamedTuple):
    """A rule at a learning rate. The parameter is a baseline's, for tables."""

    rule: Rule
    learning_rate: float
    parameter: float | None = None

    def at_rate_of(self, job: Job) -> Protocol:
        """A baseline as a protocol that takes the same steps at the job's own rate."""
        assert isinstance(self.rule, Protocol)
        return replace(self.rule, rate_factor=self.learning_rate / float(job.task.learning_rate))


class Push(NamedTuple):
    """The workers as a gradient arrives, and the server's answer to it."""

    time_ms: Float[Array, "..."]
    sender: Int[Array, "..."]
    entered_ms: Float[Array, "... 4 worker"]  # see `workers.Workers`
    cancelled: Bool[Array, "... worker"]
    staleness: Int[Array, "..."]
    weight: Float[Array, "..."]
    score: Float[Array, "..."]
    counts: Bool[Array, "..."]  # false once the run has ended

    @classmethod
    def made(cls, job: Job, rule: Rule, before: State) -> tuple[State, Self]:
        """A step under this rule, and its record."""
        ledger, decision = before.ledger, rule(before.ledger)
        after = env.step(job, before, decision)
        return after, cls(
            time_ms=before.time_ms,
            sender=ledger.sender,
            entered_ms=before.workers.entered_ms,
            cancelled=decision.release & ledger.working,
            staleness=ledger.staleness,
            weight=jnp.asarray(decision.weight, float),
            score=after.score,
            counts=~before.done,
        )


def run(job: Job, rule: Rule, key: PRNGKeyArray, give_up_ms: float | Array = np.inf) -> Outcome:
    def push(_: int, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, sums = carry
        decision = rule(state.ledger)
        counted = jnp.array([1, *Mix.of(state.ledger, decision)], float)
        return env.step(job, state, decision), sums + jnp.where(state.done, 0, counted)

    # In chunks, since under `vmap` each turn of a `while_loop` copies the whole state.
    state, sums = jax.lax.while_loop(
        lambda carry: ~carry[0].done & (carry[0].time_ms < give_up_ms),
        lambda carry: jax.lax.fori_loop(0, _CHUNK, push, carry),
        (env.reset(job, key), jnp.zeros(1 + len(Mix._fields))),
    )
    time_ms = jnp.where(state.reached, state.time_ms, job.time_cap_ms)
    mix = Mix(*sums[1:] / jnp.maximum(sums[0], 1))
    return Outcome(time_ms, state.reached, state.diverged, sums[0].astype(int), mix)


def on_its_device(function: Callable[..., Answer]) -> Callable[..., Answer]:
    """For a function of a job, or of several. A fabric's steps go where those are quickest."""

    @wraps(function)
    def placed(job: Job | Sequence[Job], *arguments: Any, **named: Any) -> Answer:
        networks = [each.network for each in ([job] if isinstance(job, Job) else job)]
        sizes = [len(each.paths.rtt_us) for each in networks if isinstance(each, FabricNetwork)]
        with device_for(max(sizes)) if sizes else nullcontext():
            return function(job, *arguments, **named)

    return placed


def run_all(job: Job, rule: Rule, keys: PRNGKeyArray) -> Outcome:
    """A run for each key, on every core and device."""
    return run_candidates(job, [Candidate(rule, float(job.task.learning_rate))], keys)[0]


@on_its_device
def run_candidates(
    job: Job, candidates: Sequence[Candidate], keys: PRNGKeyArray, give_up_ms: ArrayLike = np.inf
) -> list[Outcome]:
    """`run_all` for each candidate at its own rate. Those of one kind run in one batch."""
    limits_ms = np.broadcast_to(np.asarray(give_up_ms, float), (len(candidates), len(keys)))
    width = 1 if on_cpu() else _WIDTH
    rules, kinds, outcomes = [as_pytree(each.rule) for each in candidates], defaultdict(list), {}
    for place, rule in enumerate(rules):
        kinds[jax.tree.structure(rule), *map(np.shape, jax.tree.leaves(rule))].append(place)
    for places in kinds.values():
        count = len(places) * len(keys)
        runs = np.arange(count + -count % width)  # padded, so that only one width compiles
        which, cluster = np.divmod(runs % count, len(keys))
        members = (
            take(stack([(rules[p], candidates[p].learning_rate) for p in places]), which),
            keys[cluster],
            np.where(runs < count, limits_ms[places][which, cluster], 0),
        )
        together = spread(_run_candidate, members, job, width=width)
        for number, place in enumerate(places):
            outcomes[place] = take(together, slice(number * len(keys), (number + 1) * len(keys)))
    return [outcomes[place] for place in range(len(candidates))]


def _run_candidate(member: tuple[tuple[Rule, Array], PRNGKeyArray, Array], job: Job) -> Outcome:
    (rule, learning_rate), key, give_up_ms = member
    return run(job.at_rate(learning_rate), rule, key, give_up_ms)


def as_pytree(function: Callable) -> Callable:
    """A function that `jit` takes as an argument. A pytree's numbers change with no compiling."""
    return function if isinstance(function, eqx.Module | Partial) else Partial(function)


def timeline(job: Job, rule: Rule, key: PRNGKeyArray) -> pd.DataFrame:
    """One run, a row for each step of a worker that arrived or was cancelled."""
    state, rule = _reset(job, key), as_pytree(rule)
    parts: list[Push] = []
    while not (parts and state.done):
        state, pushes = _record(job, rule, state)
        parts.append(jax.device_get(pushes))
    log = jax.tree.map(lambda *columns: np.concatenate(columns), *parts)
    is_sender = log.sender[:, None] == np.arange(job.cluster.workers)
    push, worker = np.nonzero((is_sender | log.cancelled) & log.counts[:, None])
    entered_ms = np.minimum(log.entered_ms[push, :, worker], log.time_ms[push, None])
    cancelled = log.cancelled[push, worker]
    return pd.DataFrame(
        {
            "worker": worker,
            **dict(zip(("pull_ms", "compute_ms", "push_ms", "end_ms"), entered_ms.T, strict=True)),
            "cancelled": cancelled,
            "staleness": np.where(cancelled, np.nan, log.staleness[push]),
            "weight": np.where(cancelled, 0, log.weight[push]),
            "accuracy" if job.task.target_loss is None else "loss": log.score[push],
        }
    )


_reset = jax.jit(env.reset)


@jax.jit
def _record(job: Job, rule: Rule, state: State) -> tuple[State, Push]:
    return jax.lax.scan(
        lambda state, _: Push.made(job, rule, state), state, length=_RECORDED_AT_ONCE
    )
