"""`train`: find the baseline to begin with, learn, and check the policy on fresh clusters."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from difffabric import batch
from difffabric.control.setting import Setting
from difffabric.errors import InputError, unknown, warn
from difffabric.files import PathLike
from difffabric.shown import Shown
from difffabric.sync import search
from difffabric.sync.baselines import catalog
from difffabric.sync.env import episode
from difffabric.sync.env import job as env
from difffabric.sync.env.episode import TUNING_EPISODES, Outcome, Purpose, on_its_device
from difffabric.sync.env.fabric_network import FabricNetwork
from difffabric.sync.env.job import Job
from difffabric.sync.env.ledger import Ledger, Rule
from difffabric.sync.env.protocols import ADJUSTMENTS, Protocol, adjustments
from difffabric.sync.learning import rlp
from difffabric.sync.learning.actions import NAMED, Actions
from difffabric.sync.learning.agent import Agent, QNetwork, push_features
from difffabric.sync.learning.codesign import CoDesign, under
from difffabric.sync.learning.learner import Learner, Transition, time_reward
from difffabric.sync.learning.monte_carlo import MonteCarlo, by_shape
from difffabric.sync.learning.policy import Policy
from difffabric.sync.learning.rounds import REPLICAS, in_chunks

LEARNERS = ("monte-carlo", "rlp")
RUNS, _MOST_RUNS = 64, 256  # of each seed in a round, by default: on a CPU, and on an accelerator
# By default a training ends at the first of these, but has the least rounds.
PUSHES, PUSHES_ON_A_FABRIC, LOCAL_STEPS, LEAST_ROUNDS = 1_500_000, 700_000, 3_000_000, 10
FRESH_CLUSTERS = 96  # on which a trained policy must beat its start


class _Verdict(NamedTuple):
    seed: int
    start: str
    start_ms: float
    trained_ms: float
    missed: float
    kept: bool


@dataclass(frozen=True, eq=False)
class Trained(Shown):
    """A policy for each seed; after co-design, a setting too. `history` has a row for each seed
    and chunk of rounds, which sums up its exploring runs.

    `verdicts` has a row for each seed: the mean times of its `start` and of the trained policy on
    fresh clusters, the share of the answer's runs that `missed`, and whether the trained policy was
    `kept`. If not, the answer is the start.
    """

    seeds: tuple[int, ...]
    policies: tuple[Policy, ...]
    settings: tuple[Setting, ...]
    history: pd.DataFrame
    verdicts: pd.DataFrame

    @property
    def policy(self) -> Policy:
        """The first seed's."""
        return self.policies[0]

    @property
    def setting(self) -> Setting | None:
        return self.settings[0] if self.settings else None

    def __repr__(self) -> str:
        return f"Trained(seeds={self.seeds}, pushes={self.history.pushes.max():,})"


@on_its_device
def train(
    job: Job | Sequence[Job],
    *,
    seed: int | Sequence[int] = 0,
    learner: str = "monte-carlo",
    rounds: int | None = None,
    runs: int | None = None,
    features: Callable[[Ledger], Array] | None = None,
    reward: Callable[[Transition], Array] | None = None,
    actions: Sequence[Rule] | str | None = None,
    q_network: Callable[[int, Actions, nnx.Rngs], nnx.Module] | None = None,
    start: Policy | None = None,
    codesign: bool = False,
    checkpoint: PathLike | None = None,
    progress: Callable[[float], None] | None = None,
    announce: Callable[[str], None] = lambda stage: None,
) -> Trained:
    """Learn a policy that adjusts the job's best tuned baseline; or go on from the policy `start`.

    If the trained policy is no faster on fresh clusters, this warns and returns what it began with.
    Several seeds run side by side, on every core and device. Given several jobs, it learns one
    policy for them all, from ASP with adaptive weights.

    A round has so many `runs`: by default 64, or on an accelerator up to 256, as its memory allows.
    By default the `rounds` take about 1.5 million pushes on a CPU, half that on a fabric, and at
    most 3 million local steps.

    `features`, `reward`, `actions` and `q_network` replace the learner's own; `actions="paper"`
    is the RLP paper's three, with every weight 1. With `codesign`, the fabric's DCQCN knobs are
    tuned too. `checkpoint` is a file that progress is saved to; if it exists, training resumes
    from it, and ends as if it had never stopped. `announce` is told of each stage of the search for
    the baseline, and `progress` then of the share of the rounds that are done.
    """
    seeds, jobs = tuple(np.atleast_1d(seed).tolist()), [job] if isinstance(job, Job) else list(job)
    if learner not in LEARNERS:
        raise unknown("learner", learner, LEARNERS)
    if not seeds or (rounds is not None and rounds < 1):
        raise InputError("training needs a seed, and 1 round or more")
    if len(jobs) != 1 and (not jobs or codesign or learner == "rlp"):
        raise InputError("give one job; or several to monte-carlo, with no co-design")
    if len({each.task.is_local for each in jobs}) > 1:
        raise InputError("one policy is for jobs that all have local steps, or of which none has")
    agent = _agent(learner, start, jobs, features=features, actions=actions, q_network=q_network)
    chosen = _learner(learner, agent, reward or time_reward, runs, jobs, len(seeds))
    designer = CoDesign.of(jobs[0], chosen) if codesign else None
    taught = jax.device_put(by_shape(jobs) if len(jobs) > 1 else jobs[0])
    jobs = jax.device_put(jobs)

    origin, name = (start, "the given policy") if start else _origin(jobs, chosen, announce)
    fresh = Purpose.VERIFYING.keys(0, math.ceil(FRESH_CLUSTERS / len(jobs)))
    before, rate = _runs(jobs, origin, fresh), float(jobs[0].task.learning_rate)
    workers, baseline = jobs[0].cluster.workers, None
    if isinstance(chosen, MonteCarlo):
        rounds, baseline = rounds or _rounds(jobs, before), origin.baseline_for(workers)
        chosen = replace(chosen, baseline=baseline, rounds=rounds)
        if designer:
            chosen = designer = replace(designer, learner=chosen)
    announce("Training")
    learnings, history = in_chunks(
        taught, chosen, start and start.params, seeds, rounds or rlp.ROUNDS, checkpoint, progress
    )

    policies, settings, verdicts = [], [], []
    for number, learning in zip(seeds, learnings, strict=True):
        policy = Policy(chosen.params(learning), agent, workers, rate, baseline)
        setting = designer.choose(jobs[0], learning, policy, number) if designer else None
        after = _runs([under(jobs[0], setting)] if setting else jobs, policy, fresh)
        # A reward of the user's need not ask for speed, and the paper's learner is shown as it is.
        kept = bool(reward) or learner == "rlp" or _speedup(before, after) > 1
        if not kept:
            warn(f"seed {number} did not beat {name} on fresh clusters, so that is returned")
        policies.append(policy if kept else origin)
        if designer and setting:
            settings.append(setting if kept else designer.space.scenarios[0].setting)
        times_ms = float(before.time_ms.mean()), float(after.time_ms.mean())
        missed = float(1 - (after if kept else before).reached.mean())
        verdicts.append(_Verdict(number, name, *times_ms, missed, kept))
    return Trained(seeds, tuple(policies), tuple(settings), history, pd.DataFrame(verdicts))


def _agent(learner: str, start: Policy | None, jobs: list[Job], **parts: Any) -> Agent:
    if isinstance(actions := parts["actions"], str):
        if actions not in NAMED:
            raise unknown("set of actions", actions, NAMED)
        parts["actions"] = NAMED[actions]
    given = {part: value for part, value in parts.items() if value is not None}
    if start and given:
        raise InputError(f"a policy to go on from has its own {min(given)}; give one or the other")
    lists_actions = tuple(given.get("actions", ADJUSTMENTS)) != ADJUSTMENTS
    usual = rlp.AGENT if learner == "rlp" else Agent(push_features) if lists_actions else Agent()
    agent = start.agent if start else replace(usual, **given)
    if agent.adjusts and not start:
        spaced = all(job.has_network for job in jobs)
        agent = replace(agent, actions=adjustments(spaced, jobs[0].task.is_local))
    if learner == "rlp" and agent.adjusts:
        raise InputError(
            "the paper's learner chooses among listed actions, and adjusts no baseline"
        )
    return agent


def _learner(
    name: str, agent: Agent, reward: Callable, runs: int | None, jobs: list[Job], seeds: int
) -> Learner:
    if name == "rlp":
        if runs is not None:
            raise InputError("only monte-carlo explores with several runs at once")
        return rlp.Rlp(agent, reward)
    if runs is None:
        key, shared = Purpose.TRAINING.key(0), max(math.ceil(seeds / jax.device_count()), 1)
        states = (partial(jax.eval_shape, env.reset, job, key) for job in jobs)
        runs = max(min(batch.width(each, _MOST_RUNS * shared) for each in states) // shared, RUNS)
    if not 1 <= runs <= 4096:
        raise InputError(f"a round takes 1 to 4,096 runs, not {runs}")
    pairs = math.ceil(runs / (2 * REPLICAS * len(jobs)))
    return MonteCarlo(agent, reward, None, jobs[0].cluster.workers, pairs)


def _origin(
    jobs: list[Job], learner: Learner, announce: Callable[[str], None]
) -> tuple[Policy, str]:
    """The untrained policy, and the name of the baseline that it follows."""
    job, workers = jobs[0], jobs[0].cluster.workers
    agent = replace(learner.agent, q_network=QNetwork)  # which gives 0 if its weights are 0
    shapes = jax.eval_shape(partial(agent.init, workers=workers), Purpose.TRAINING.key(0))
    params = jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), shapes)
    untrained = partial(Policy, params, agent, workers, float(job.task.learning_rate))
    keys = Purpose.TUNING.keys(0, TUNING_EPISODES)
    spaced = agent.spaces_releases
    if len(jobs) > 1 and agent.adjusts and job.task.is_local:
        name = "delayed-nesterov"
        return untrained(Protocol.named(name, workers).adjustable(workers, spaced)), name
    if len(jobs) > 1 or isinstance(learner, rlp.Rlp):
        asp = Protocol.named("asp", weights="adaptive")
        return untrained(asp.adjustable(workers, spaced)), "asp+adaptive"
    if agent.adjusts:
        name, best = next(iter(search.best_pairs(job, catalog(job), keys, announce).items()))
        return untrained(best.at_rate_of(job).adjustable(workers, spaced)), name
    announce("Tuning k-busy")
    counts = catalog(job)["k-busy"].choices
    nearest = {f"k-busy-{k}": untrained(Protocol.named("k-busy", k, "adaptive")) for k in counts}
    keys = keys[: search.CLIMBING]
    name = min(nearest, key=lambda name: _runs(jobs, nearest[name], keys).time_ms.mean())
    return nearest[name], name


def _runs(jobs: list[Job], policy: Policy, keys: PRNGKeyArray) -> Outcome:
    """By job and cluster."""
    return batch.stack([episode.run_all(job, policy, keys) for job in jobs])


def _speedup(before: Outcome, after: Outcome) -> float:
    """The geometric mean over the jobs."""
    ratios = before.time_ms.mean(axis=1) / after.time_ms.mean(axis=1)
    return float(np.exp(np.log(ratios).mean()))


def _rounds(jobs: list[Job], before: Outcome) -> int:
    on_a_fabric = any(isinstance(job.network, FabricNetwork) for job in jobs)
    pushes = PUSHES_ON_A_FABRIC if on_a_fabric else PUSHES
    steps = before.pushes * before.mix.mean_local_steps
    runs = min(pushes / float(before.pushes.mean()), LOCAL_STEPS / float(steps.mean()))
    return max(round(runs / RUNS), LEAST_ROUNDS)
