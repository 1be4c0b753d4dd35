"""`compare`: policies and baselines on the same unseen clusters, and what it found."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax.tree_utils as otu
import pandas as pd
from jax.typing import ArrayLike

from difffabric.errors import InputError, unknown
from difffabric.shown import Shown
from difffabric.sync import search
from difffabric.sync.baselines import catalog
from difffabric.sync.env import episode
from difffabric.sync.env.episode import TUNING_EPISODES, Candidate, Purpose, as_pytree, timeline
from difffabric.sync.env.job import Job
from difffabric.sync.env.ledger import Decision, Ledger, Rule, alike
from difffabric.sync.env.protocols import Protocol

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_EPISODES = 100_000
POWERS = ("weights", "releases", "local_steps")
ASP = Protocol.named("asp")
_RESAMPLES = 2000


class Ablated(eqx.Module):
    """A policy that leaves some of its powers to a baseline, which shows where its gain comes from.

    The flags are numbers, so a policy and its ablations share one compiled program.
    """

    rule: Rule
    baseline: Protocol
    weights: ArrayLike
    releases: ArrayLike
    local_steps: ArrayLike

    @classmethod
    def of(cls, rule: Rule, baseline: Protocol = ASP, power: str = "") -> Self:
        """The `power` that it leaves is one of `POWERS`; by default, none."""
        return cls(as_pytree(rule), baseline, *(power == each for each in POWERS))

    def __call__(self, ledger: Ledger) -> Decision:
        ours, theirs = alike([self.rule(ledger).as_arrays(ledger), self.baseline(ledger)])
        # Updates go with the releases, but to drop a gradient is a matter of its weight.
        ours = ours._replace(update=jnp.logical_and(self.weights, ours.weight == 0) | ours.update)
        theirs = theirs._replace(update=jnp.logical_or(theirs.update, theirs.weight == 0))
        weight = jnp.where(self.weights, theirs.weight, ours.weight)
        steps = otu.tree_where(self.local_steps, theirs.local_steps, ours.local_steps)
        return otu.tree_where(self.releases, theirs, ours)._replace(
            weight=weight, local_steps=steps
        )


def judge(job: Job, candidates: Mapping[str, Candidate], episodes: int, seed: int) -> pd.DataFrame:
    """A row for each candidate and unseen cluster."""
    outcomes = episode.run_candidates(
        job, [*candidates.values()], Purpose.JUDGING.keys(seed, episodes)
    )
    tables = []
    for name, outcome in zip(candidates, outcomes, strict=True):
        columns = {"policy": name, "cluster": range(episodes), **outcome._asdict()}
        mix = columns.pop("mix")._asdict()
        tables.append(pd.DataFrame(columns | mix).astype(dict.fromkeys(["time_ms", *mix], float)))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


@dataclass(frozen=True, eq=False)
class Comparison(Shown):
    """`runs` has a row for each policy and cluster. A run that missed counts at the time cap."""

    job: Job
    seed: int
    candidates: dict[str, Candidate]
    policies: list[str]  # as they were given; one that has a better rate is also `NAME-tuned`
    baselines: tuple[str, ...]
    runs: pd.DataFrame
    tuned: bool  # whether the baselines were, and so the policies' rates too

    @property
    def table(self) -> pd.DataFrame:
        """A row for each policy, the fastest first, with the 95% interval of its mean time."""
        rows = []
        for name, runs in self.runs.groupby("policy", sort=False):
            low, high = np.quantile(self._resampled(runs.time_ms.to_numpy()), [0.025, 0.975])
            rows.append(
                {
                    "policy": name,
                    "time_ms": runs.time_ms.mean(),
                    "low_ms": low,
                    "high_ms": high,
                    "median_ms": runs.time_ms.median(),
                    "reached": runs.reached.mean(),
                    "diverged": runs.diverged.mean(),
                    "pushes": runs.pushes.mean(),
                    "learning_rate": self.candidates[str(name)].learning_rate,
                    "parameter": self.candidates[str(name)].parameter,
                }
                | ({"local_steps": runs.mean_local_steps.mean()} if self.job.task.is_local else {})
            )
        table = pd.DataFrame(rows).astype({"parameter": "Float64"}).round({"parameter": 2})
        return table.sort_values("time_ms", kind="stable", ignore_index=True)

    @property
    def at_best_rates(self) -> list[str]:
        """The rows that stand for the policies."""
        return [
            f"{name}-tuned" if f"{name}-tuned" in self.candidates.keys() - self.baselines else name
            for name in self.policies
        ]

    @property
    def powers(self) -> tuple[str, ...]:
        """What a policy decides on this job."""
        return POWERS if self.job.task.is_local else POWERS[:2]

    @cached_property
    def sources(self) -> pd.DataFrame:
        """Where each policy's gain comes from: its mix of actions, and its mean time again with its
        weights, or its releases, left to ASP and to the best baseline. Those runs are made when
        this is first read.
        """
        mix = self.runs.groupby("policy", sort=False)[[*episode.Mix._fields, "time_ms"]].mean()
        table = mix.loc[self.at_best_rates].set_axis(pd.Index(self.policies, name="policy"))
        table = table if self.job.task.is_local else table.drop(columns="mean_local_steps")
        ablations = {"weights_1": ("weights", None), "nobody_held": ("releases", None)}
        for power in self.powers if self.baselines else ():
            ablations[f"baseline_{power}"] = (power, self.best())  # type: ignore[assignment]
        for column, ablation in ablations.items() if self.policies else ():
            runs = self.ablated(*ablation).groupby("policy")
            table[f"{column}_ms"] = runs.time_ms.mean()
            table[f"{column}_reached"] = runs.reached.mean()
        return table.reset_index()

    def ablated(self, power: str, baseline: str | None = None) -> pd.DataFrame:
        """The policies' runs with one of their `powers` left to a baseline, or to ASP."""
        candidates = {}
        for name, row in zip(self.policies, self.at_best_rates, strict=True):
            whole, rate, _ = self.candidates[row]
            assert isinstance(whole, Ablated)
            other = (
                self._candidate(baseline).at_rate_of(self.job.at_rate(rate)) if baseline else ASP
            )
            candidates[name] = Candidate(Ablated.of(whole.rule, other, power), rate)
        return judge(self.job, candidates, len(self.runs) // len(self.candidates), self.seed)

    def explanation(self) -> str | None:
        """Where the policies' gain over the best baseline comes from, in a sentence."""
        if not (headline := self.headline()):
            return None
        theirs_ms = self._times_ms(self.best()).mean()
        left = {
            each: theirs_ms / self.sources[f"baseline_{each}_ms"].mean() for each in self.powers
        }
        facts = " and ".join(f"{ratio:.2f} with that baseline's {k}" for k, ratio in left.items())
        # The share of the gain that goes with each power.
        lost = {k: 1 - np.log(ratio) / np.log(max(headline[0], 1.001)) for k, ratio in left.items()}
        needed = [power for power in self.powers if lost[power] > 1 / 3] or ["powers alike"]
        verdict = f"Its gain comes from its {' and '.join(needed)}"
        verdict = verdict if headline[1] > 1 else "It has no gain beyond noise"
        return f"{verdict}: the ratio is {facts}.".replace("_", " ")

    def missed(self, names: Iterable[str]) -> int:
        """How many runs of these candidates missed the target."""
        return int((~self.runs.reached[self.runs.policy.isin(list(names))]).sum())

    def best(self, among: Iterable[str] | None = None) -> str:
        """The fastest of these; by default, of the baselines."""
        names = list(self.baselines if among is None else among)
        if not names:
            raise InputError("this comparison has no baselines; name the policies to choose from")
        return min(names, key=lambda name: self._times_ms(name).mean())

    def speedup(
        self, policy: str | Iterable[str] = "learned", over: str | None = None
    ) -> tuple[float, float, float]:
        """How many times as fast as `over`, by default the best baseline, with its 95% interval.

        Several policies, such as the seeds of one training, count by their mean; the interval
        then resamples them as well as the clusters. If runs have `missed`, the ratio depends on
        the time cap.
        """
        names = [policy] if isinstance(policy, str) else list(policy)
        ours, theirs = np.array([*map(self._times_ms, names)]), self._times_ms(over or self.best())
        drawn = np.random.default_rng(1).integers(len(names), size=(len(names), _RESAMPLES))
        ours_again = np.take_along_axis(np.array([*map(self._resampled, ours)]), drawn, axis=0)
        low, high = np.quantile(self._resampled(theirs) / ours_again.mean(axis=0), [0.025, 0.975])
        return float(theirs.mean() / ours.mean()), float(low), float(high)

    def headline(self) -> tuple[float, float, float] | None:
        """The policies' `speedup` over the best baseline; None if a run of either has missed."""
        ours = self.at_best_rates
        if not (ours and self.baselines) or self.missed([*ours, self.best()]):
            return None
        return self.speedup(ours)

    def timeline(self, policy: str, cluster: int = 0) -> pd.DataFrame:
        """One of the runs again, in detail: a row for each step of a worker."""
        rule, learning_rate, _ = self._candidate(policy)
        key = Purpose.JUDGING.keys(self.seed, cluster + 1)[cluster]
        return timeline(self.job.at_rate(learning_rate), rule, key)

    def plot(self, policies: Iterable[str] | None = None, cluster: int = 0) -> "Figure":
        """Every policy's time; and on one cluster, accuracy against time and workers' timelines."""
        return self._as("figure", policies, cluster)

    def to_dict(self) -> dict[str, Any]:
        rows = self.table.set_index("policy").to_dict("index")
        policies = {
            name: {
                "time": row.pop("time_ms"),
                "interval": [row.pop("low_ms"), row.pop("high_ms")],
                "median": row.pop("median_ms"),
                **row,
            }
            for name, row in rows.items()
        }
        return {
            "job": self.job.name,
            "workers": self.job.cluster.workers,
            "episodes": len(self.runs) // len(self.candidates),
            "seed": self.seed,
            "time_unit": "ms",
            "time_cap": float(self.job.time_cap_ms),
            "policies": policies,
            "sources": self.sources.set_index("policy").to_dict("index"),
            "best_baseline": self.best() if self.baselines else None,
            "speedup": self.headline(),
            "explanation": self.explanation(),
        }

    def __repr__(self) -> str:
        return self.table.to_string(index=False)

    def _candidate(self, name: str) -> Candidate:
        if name not in self.candidates:
            raise unknown("policy", name, self.candidates)
        return self.candidates[name]

    def _times_ms(self, name: str) -> np.ndarray:
        self._candidate(name)
        return self.runs.time_ms[self.runs.policy == name].to_numpy()

    @staticmethod
    def _resampled(times_ms: np.ndarray) -> np.ndarray:
        """Bootstrap means. Every policy gets the same draws of clusters, so ratios are paired."""
        rng, count = np.random.default_rng(0), len(times_ms)
        return np.array(
            [times_ms[rng.integers(count, size=count)].mean() for _ in range(_RESAMPLES)]
        )


def compare(
    job: Job,
    policies: Rule | Mapping[str, Rule] | None = None,
    *,
    episodes: int = 64,
    seed: int = 0,
    baselines: Iterable[str] | Comparison | None = None,
    tuned: bool = True,
    progress: Callable[[float, str], None] | None = None,
) -> Comparison:
    """Time to the target, on `episodes` clusters that no training or tuning has seen.

    `policies` is one, named `learned`, or several by name; each is a `Policy` or any function
    from a `Ledger` to a `Decision`. `baselines` names some of them, by default all, and with
    `tuned` each also runs at its own best rate and parameter, as do the best pairs of a release
    rule and a weight rule; the best of those runs again with its constants `fitted`. A policy
    that is faster at another rate runs at that too. An earlier comparison of the same job, seed and
    episodes, given as `baselines`, lends its runs.
    """
    if not 1 <= episodes <= MAX_EPISODES:
        raise InputError(f"a comparison takes 1 to {MAX_EPISODES:,} episodes, not {episodes:,}")
    named = policies if isinstance(policies, Mapping) else {"learned": policies}
    rate = float(job.task.learning_rate)
    ours = {
        name: Candidate(Ablated.of(rule), rate) for name, rule in named.items() if rule is not None
    }
    on_device, report = jax.device_put(job), progress or (lambda done, doing: None)
    if isinstance(baselines, Comparison):
        theirs = {name: baselines.candidates[name] for name in baselines.baselines}
        lent, tuned = _lent_runs(baselines, job, seed, episodes), baselines.tuned
    else:
        names = [baselines] if isinstance(baselines, str) else baselines
        theirs, lent = _baselines(on_device, names, tuned, seed, report), None
        tuned = tuned and bool(theirs)
    given = list(ours)
    if tuned:
        keys = Purpose.TUNING.keys(seed, 2 * search.CLIMBING)
        at_best = {f"{name}-tuned": search.best_rate(on_device, ours[name], keys) for name in ours}
        ours = {k: each for k, each in at_best.items() if each.learning_rate != rate} | ours
    if clashes := ours.keys() & theirs.keys():
        raise InputError(f"{min(clashes)!r} is a baseline's name; give the policy another")
    if not (candidates := ours | theirs):
        raise InputError("there is nothing to compare: give a policy or a baseline")

    report(0.9 * tuned, "Running")
    tables = [
        judge(on_device, ours, episodes, seed),
        judge(on_device, theirs, episodes, seed) if lent is None else lent,
    ]
    runs = pd.concat([table for table in tables if len(table)], ignore_index=True)
    return Comparison(job, seed, candidates, given, tuple(theirs), runs, tuned)


def _baselines(
    job: Job,
    names: Iterable[str] | None,
    tuned: bool,
    seed: int,
    report: Callable[[float, str], None],
) -> dict[str, Candidate]:
    baselines, rate = catalog(job, names), float(job.task.learning_rate)
    candidates = {name: each.at(rate, each.usual) for name, each in baselines.items()}
    if not (tuned and baselines):
        return candidates
    keys = Purpose.TUNING.keys(seed, TUNING_EPISODES)
    report(0, "Tuning each baseline")
    candidates |= {
        f"{name}-tuned": each for name, each in search.tune(job, baselines, keys).items()
    }
    report(0.4, "Pairing releases with weights")
    pairs = search.best_pairs(job, baselines, keys)
    report(0.55, "Fitting the best pair's constants")
    return candidates | pairs | {"fitted": search.fitted(job, next(iter(pairs.values())), seed)}


def _lent_runs(earlier: Comparison, job: Job, seed: int, episodes: int) -> pd.DataFrame:
    runs = earlier.runs[earlier.runs.policy.isin(earlier.baselines)]
    same = earlier.job is job and earlier.seed == seed
    if not same or len(runs) != episodes * len(earlier.baselines):
        raise InputError(
            "an earlier comparison lends its runs only to the same job, seed and episodes"
        )
    return runs
