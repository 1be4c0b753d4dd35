"""`train`: rounds of a learner in one compiled loop, which the host interrupts only to save."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax import nnx
from jaxtyping import Array, PRNGKeyArray, PyTree

from difffabric import batch
from difffabric.array_files import filled, packed, unpacked
from difffabric.batch.fingerprint import fingerprint
from difffabric.batch.processes import all_have, by_first
from difffabric.control.setting import Setting
from difffabric.errors import InputError, at, unknown
from difffabric.files import PathLike
from difffabric.sync.env import job as env
from difffabric.sync.env.episode import Purpose
from difffabric.sync.env.job import Job
from difffabric.sync.env.ledger import Ledger, Rule
from difffabric.sync.learning.across_jobs import AcrossJobs, by_shape
from difffabric.sync.learning.actions import NAMED, Actions
from difffabric.sync.learning.agent import Agent
from difffabric.sync.learning.codesign import CoDesign
from difffabric.sync.learning.learner import Learner, Tally
from difffabric.sync.learning.policy import Policy
from difffabric.sync.learning.polish import Polished
from difffabric.sync.learning.qlambda import QLambda
from difffabric.sync.learning.rewards import Transition
from difffabric.sync.learning.rlp import Rlp
from difffabric.writing import claim, write_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEARNERS: dict[str, Any] = {"q-lambda": QLambda, "rlp": Rlp}
CHUNKS = 25  # of a training; after each, progress is reported and saved
_MOST_RUNS = 256  # of each seed in a round, by default


@dataclass(frozen=True, eq=False)
class Trained:
    """A policy for each seed; after co-design, a setting too. `history` has a row for each seed
    and chunk of rounds, which sums up the exploring runs that ended in it.
    """

    seeds: tuple[int, ...]
    policies: tuple[Policy, ...]
    settings: tuple[Setting, ...]
    history: pd.DataFrame

    @property
    def policy(self) -> Policy:
        """The first seed's."""
        return self.policies[0]

    @property
    def setting(self) -> Setting | None:
        return self.settings[0] if self.settings else None

    def plot(self) -> "Figure":
        from difffabric.report.sync import plot_training

        return plot_training(self)

    def __repr__(self) -> str:
        return f"Trained(seeds={self.seeds}, pushes={self.history.pushes.max():,})"


def train(
    job: Job | Sequence[Job],
    *,
    seed: int | Sequence[int] = 0,
    learner: str = "q-lambda",
    rounds: int | None = None,
    runs: int | None = None,
    features: Callable[[Ledger], Array] | None = None,
    reward: Callable[[Transition], Array] | None = None,
    actions: Sequence[Rule] | str | None = None,
    q_network: Callable[[int, Actions, nnx.Rngs], nnx.Module] | None = None,
    polish: bool = False,
    codesign: bool = False,
    checkpoint: PathLike | None = None,
    progress: Callable[[float], None] | None = None,
) -> Trained:
    """Learn when to release workers. Several seeds run side by side, on every core and device.

    Given several jobs, it learns one policy for them all. In each round `q-lambda` explores with
    so many `runs` at once: by default 16, or on an accelerator up to 256, as its memory allows.

    `features`, `reward`, `actions` and `q_network` replace the learner's own; `actions="paper"`
    is the RLP paper's three, with every weight 1. With `polish`, the last rounds of `q-lambda`
    are evolution strategies on whole runs. With `codesign`, the fabric's DCQCN knobs are tuned in
    the Q-learning rounds. `checkpoint` is a file that progress is saved to; if it exists, training
    resumes from it, and ends as if it had never stopped.
    """
    seeds, jobs = tuple(np.atleast_1d(seed).tolist()), [job] if isinstance(job, Job) else list(job)
    chosen = _learner(learner, reward, features=features, actions=actions, q_network=q_network)
    if len(jobs) != 1 and (not jobs or polish or codesign or not isinstance(chosen, QLambda)):
        raise InputError("give one job; or several to q-lambda, with no polish or co-design")
    job, chosen = jobs[0], _with_runs(chosen, runs, jobs, len(seeds))
    designer = CoDesign.of(job, chosen) if codesign else None
    polish = polish and isinstance(chosen, QLambda)
    chosen = AcrossJobs.of(chosen, len(jobs)) if len(jobs) > 1 else designer or chosen
    chosen = Polished.of(chosen) if polish else chosen
    rounds = chosen.rounds if rounds is None else rounds
    if rounds < 1 or not seeds:
        raise InputError("training needs a seed, and 1 round or more")
    keys = batch.stack([Purpose.TRAINING.key(each) for each in seeds])
    ends = np.unique(np.linspace(0, rounds, CHUNKS + 1).round().astype(int))
    is_compared = checkpoint is not None or jax.process_count() > 1
    saved = _Checkpoint(
        checkpoint, _fingerprint(jobs, chosen, seeds, rounds) if is_compared else ""
    )

    taught = jax.device_put(by_shape(jobs) if len(jobs) > 1 else job)
    learning, tallies = saved.resumed(batch.spread(begin, keys, taught, chosen))
    for first, last in zip(ends[len(tallies) :], ends[len(tallies) + 1 :], strict=False):
        learning, tally = batch.spread(learn, (learning, keys), taught, chosen, first, last, rounds)
        tallies.append(np.array(tally).tolist())
        saved.write(learning, tallies)
        if progress:
            progress(last / rounds)

    members = [batch.take(learning, place) for place in range(len(seeds))]
    workers, rate = job.cluster.workers, float(job.task.learning_rate)
    policies = [Policy(chosen.params(each), chosen.agent, workers, rate) for each in members]
    settings = []
    if designer:
        designs = [each.learning for each in members] if polish else members
        settings = [
            designer.choose(job, *each) for each in zip(designs, policies, seeds, strict=True)
        ]
    return Trained(seeds, tuple(policies), tuple(settings), _history(seeds, ends[1:], tallies))


def begin(key: PRNGKeyArray, job: Job, learner: Learner) -> Any:
    return learner.init(job, key)


def learn(
    member: tuple[Any, PRNGKeyArray], job: Job, learner: Learner, first: int, last: int, rounds: int
) -> tuple[Any, Tally]:
    """Rounds `first` to `last` of one seed: fabric, SGD, acting and learning, with no host."""
    learning, key = member

    def one_round(number: Array, carry: tuple[Any, Tally]) -> tuple[Any, Tally]:
        round_key = jax.random.fold_in(key, 2**30 + number)
        learning, tally = learner.round(job, carry[0], round_key, number / rounds)
        return learning, jax.tree.map(jnp.add, carry[1], tally)

    return jax.lax.fori_loop(first, last, one_round, (learning, Tally(*jnp.zeros(4))))


def _learner(name: str, reward: Callable | None, **parts: Any) -> Any:
    if name not in LEARNERS:
        raise unknown("learner", name, LEARNERS)
    if isinstance(actions := parts["actions"], str):
        if actions not in NAMED:
            raise unknown("set of actions", actions, NAMED)
        parts["actions"] = NAMED[actions]
    usual = LEARNERS[name]()
    given = {part: value for part, value in parts.items() if value is not None}
    return LEARNERS[name](Agent(**vars(usual.agent) | given), reward or usual.reward)


def _with_runs(learner: Learner, runs: int | None, jobs: list[Job], seeds: int) -> Any:
    if not isinstance(learner, QLambda):
        if runs is not None:
            raise InputError("only q-lambda explores with several runs at once")
        return learner
    if runs is None:
        key, shared = Purpose.TRAINING.key(0), max(math.ceil(seeds / jax.device_count()), 1)
        states = (partial(jax.eval_shape, env.reset, job, key) for job in jobs)
        fitting = min(batch.width(state, _MOST_RUNS * shared) for state in states) // shared
        runs = max(fitting, learner.runs)
    if not 1 <= runs <= 4096:
        raise InputError(f"a round takes 1 to 4,096 runs, not {runs}")
    return replace(learner, runs=runs)


@dataclass(frozen=True)
class _Checkpoint:
    path: PathLike | None
    fingerprint: str

    def resumed(self, fresh: PyTree) -> tuple[PyTree, list]:
        """Only the first process holds the file, and it tells the others."""
        if not all_have(self.fingerprint.encode()):
            raise InputError("the processes were given different jobs; give each the same input")
        if self.path is None or not (data := by_first(partial(_stored, Path(self.path)))):
            return fresh, []
        with at(self.path):
            arrays, about = unpacked("checkpoint", data)
            if about.get("fingerprint") != self.fingerprint:
                raise InputError(
                    "this unfinished training had another job, seed or options, or other code; "
                    "run it again as it was to resume it, or delete this file"
                )
            return filled(fresh, arrays), about["tallies"]

    def write(self, learning: PyTree, tallies: list) -> None:
        if self.path is not None:
            data = packed("checkpoint", learning, fingerprint=self.fingerprint, tallies=tallies)
            by_first(partial(write_bytes, self.path, data, force=True))


def _stored(path: Path) -> bytes | None:
    claim([path], force=True)
    with at(path):
        try:
            return path.read_bytes() if path.exists() else None
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}") from None


def _fingerprint(jobs: list[Job], learner: Any, seeds: tuple[int, ...], rounds: int) -> str:
    def training(key: PRNGKeyArray, job: Job, learner: Learner) -> tuple[Any, Tally]:
        return learn((begin(key, job, learner), key), job, learner, 0, rounds, rounds)

    taught = by_shape(jobs) if len(jobs) > 1 else jobs[0]
    return fingerprint(training, Purpose.TRAINING.key(0), taught, learner, besides=seeds)


def _history(seeds: tuple[int, ...], ends: np.ndarray, tallies: list) -> pd.DataFrame:
    pushes, runs, reached, time_ms = np.transpose(tallies, (1, 2, 0))  # each by seed and chunk
    ended = np.where(runs > 0, runs, math.nan)
    columns = {
        "seed": np.repeat(seeds, len(ends)),
        "round": np.tile(ends, len(seeds)),
        "pushes": pushes.cumsum(axis=1).astype(int),
        "runs": runs.astype(int),
        "time_ms": time_ms / ended,
        "reached": reached / ended,
    }
    return pd.DataFrame({name: np.ravel(values) for name, values in columns.items()})
