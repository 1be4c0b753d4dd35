"""The search for each baseline's best rate and parameter, and for the best baseline of all."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, PRNGKeyArray

from difffabric.sync.baselines import Baseline, catalog
from difffabric.sync.env import episode
from difffabric.sync.env.episode import Candidate, Purpose
from difffabric.sync.env.job import Job
from difffabric.sync.env.protocols import WEIGHT_RULES, Protocol
from difffabric.tuning.black_box import cma_strategy

RATE_STEP = 2**0.5
CLIMBING = 16  # of the clusters, on which neighbours are compared
FINALISTS = 3  # pairs that are tuned in full, each with another release rule
GENERATIONS, POPULATION, FITTING_CLUSTERS = 30, 12, 8  # of CMA-ES; each has new clusters
_MOST_STEPS = 16  # from the hinted rate: a factor of 256 either way
_PATIENCE = 2.5  # a run is given up at this many times the time to beat
_STEPS_FACTORS = (2**-0.5, 2**0.5)
_CLOSE = 1.15  # times the leader's time, within which noise may have decided
_DECAY_UNIT = 0.15
_FAR = range(-8, 10, 2)  # steps of the rate to try where every run misses


class _Place(NamedTuple):
    baseline: Baseline
    parameter: int | None
    up: int  # steps from the hinted rate


class _Trials:
    """The times of places on the tuning clusters, each of which is run only once."""

    def __init__(self, job: Job, keys: PRNGKeyArray) -> None:
        self.job, self.keys = job, keys
        self.times_ms: dict[_Place, list[float]] = defaultdict(list)

    def candidate(self, place: _Place) -> Candidate:
        baseline, parameter, up = place
        hint = baseline.hint * ((parameter or 1) / (baseline.usual or 1)) ** baseline.power
        steps = round(np.log(hint) / np.log(RATE_STEP)) + up
        return baseline.at(float(self.job.task.learning_rate) * RATE_STEP**steps, parameter)

    def mean_ms(self, place: _Place, clusters: int | None = None) -> float:
        return float(np.mean(self.times_ms[place][:clusters]))

    def race(self, groups: Sequence[Sequence[_Place]]) -> list[list[_Place]]:
        """Each group's places, the best first, by successive halving: as the clusters double, the
        faster third goes on. A group's first place is the one to beat, and is never dropped.
        """
        most = min(CLIMBING, len(self.keys))
        self._run({group[0]: np.inf for group in groups}, most)
        rankings, racing, clusters = [[*group] for group in groups], [*map(list, groups)], 1
        while clusters < most:
            clusters = min(2 * clusters, most)
            limits_ms = {
                place: _PATIENCE * np.array(self.times_ms[group[0]][:most])
                for group, places in zip(groups, racing, strict=True)
                for place in places
            }
            self._run(limits_ms, clusters)
            for group, ranking, places in zip(groups, rankings, racing, strict=True):
                places.sort(key=lambda place: self.mean_ms(place, clusters))
                ranking[:] = dict.fromkeys([*places, *ranking])
                tolerance = 1 + 0.25 / np.sqrt(clusters)
                near_ms = tolerance * self.mean_ms(places[0], clusters)
                near = [place for place in places if self.mean_ms(place, clusters) <= near_ms]
                kept = places[: max(len(places) // 3, min(len(near), len(places) // 2 + 1))]
                last_ms = self.mean_ms(kept[-1], clusters)
                if last_ms < np.float32(self.job.time_cap_ms):  # a tie decides nothing
                    kept += [each for each in near if self.mean_ms(each, clusters) == last_ms]
                places[:] = dict.fromkeys([group[0], *kept])
        return rankings

    def climb(self, starts: Iterable[_Place], weights: Iterable[str] = ()) -> list[_Place]:
        """From each start to a place with no faster neighbour."""
        places = list(starts)
        moving = [*range(len(places))]
        while moving:
            groups = [self._around(places[each], weights) for each in moving]
            best = dict(zip(moving, (ranking[0] for ranking in self.race(groups)), strict=True))
            moving = [each for each in moving if best[each] != places[each]]
            places = [best.get(each, place) for each, place in enumerate(places)]
        return places

    def decide(self, finalists: Sequence[_Place]) -> _Place:
        """The best of these and of all that came close, on all the clusters: a place that has led
        on a few owes part of its lead to noise.
        """
        near_ms = _CLOSE * min(self.mean_ms(each, CLIMBING) for each in finalists)
        kinds = {each.baseline.kind for each in finalists}
        close = [
            place
            for place, times_ms in self.times_ms.items()
            if place.baseline.kind in kinds
            and len(times_ms) >= CLIMBING / 2
            and self.mean_ms(place, CLIMBING) < near_ms
        ]
        entered = [*dict.fromkeys([*finalists, *close])]
        self._run(dict.fromkeys(entered, np.inf), min(2 * CLIMBING, len(self.keys)))
        entered.sort(key=self.mean_ms)
        self._run(dict.fromkeys(entered[:FINALISTS], np.inf), len(self.keys))
        return min(entered[:FINALISTS], key=self.mean_ms)

    def _around(self, place: _Place, weights: Iterable[str]) -> list[_Place]:
        """The place and its neighbours. Any parameter is one: with stragglers, the time does not
        fall steadily toward the best count.
        """
        baseline, parameter, up = place
        choices = baseline.choices or (parameter,)
        at = choices.index(parameter)
        beside = product(choices[max(at - 1, 0) : at + 2], (up - 1, up + 1))
        near = [_Place(baseline, *each) for each in (*beside, *product(choices, [up]))]
        others = product((baseline._replace(weights=each) for each in weights), (-1, 0, 1))
        near += [_Place(other, parameter, up + more) for other, more in others]
        if local := baseline.local:
            rules = [local._replace(steps=np.round(local.steps * by, 3)) for by in _STEPS_FACTORS]
            if baseline.protocol in ("delayed-nesterov", "quorum"):
                rules += [local._replace(grace=local.grace * by) for by in (0.25, 4)]
            if weights:  # any pair may have steps that follow speed
                rules.append(local._replace(by_speed=1 - local.by_speed))
            near += [place._replace(baseline=baseline._replace(local=each)) for each in rules]
        known_ms = self.times_ms[place]
        if not known_ms or min(known_ms) >= np.float32(self.job.time_cap_ms):  # there is no slope
            near += [place._replace(up=far) for far in _FAR]
        return [*dict.fromkeys(each for each in (place, *near) if abs(each.up) <= _MOST_STEPS)]

    def _run(self, limits_ms: Mapping[_Place, np.ndarray | float], clusters: int) -> None:
        by_first = defaultdict(list)
        for place in limits_ms:
            if (first := len(self.times_ms[place])) < clusters:
                by_first[first].append(place)
        for first, places in by_first.items():
            limits = np.array([np.resize(limits_ms[each], clusters) for each in places])
            candidates, span = [*map(self.candidate, places)], slice(first, clusters)
            outcomes = episode.run_candidates(
                self.job, candidates, self.keys[span], limits[:, first:]
            )
            for place, outcome in zip(places, outcomes, strict=True):
                self.times_ms[place] += outcome.time_ms.tolist()


def tune(job: Job, baselines: Mapping[str, Baseline], keys: PRNGKeyArray) -> dict[str, Candidate]:
    """Each baseline at a parameter and a rate where no neighbour is faster on these clusters."""
    trials = _Trials(job, keys)
    places = trials.climb(_Place(each, each.usual, 0) for each in baselines.values())
    return dict(zip(baselines, map(trials.candidate, places), strict=True))


def best_pairs(
    job: Job,
    baselines: Mapping[str, Baseline],
    keys: PRNGKeyArray,
    announce: Callable[[str], None] = lambda stage: None,
) -> dict[str, Candidate]:
    """The best few pairs of a release rule and a weight rule, as `k-idle+decaying`; the best first.

    ASP is tuned first, or with local steps delayed Nesterov. Every release rule then races at every
    parameter, with the weights, rate and steps that suit it, and the fastest are tuned in full.
    `announce` is told of each stage as it begins.
    """
    trials, names = _Trials(job, keys), {each.kind: name for name, each in baselines.items()}
    first = Baseline("asp", weights="adaptive")
    first = catalog(job)["delayed-nesterov"] if job.task.is_local else first
    announce(f"Tuning {first.protocol}")
    (anchor,) = trials.climb([_Place(first, first.usual, 0)], WEIGHT_RULES)
    suggested: dict[str, Any] = {"weights": anchor.baseline.weights, "local": anchor.baseline.local}
    entered = [
        _Place(each._replace(**suggested), parameter, anchor.up)
        for each in baselines.values()
        for parameter in each.choices or (each.usual,)
    ]
    announce(f"Trying {len(entered)} release rules and parameters")
    leaders: dict[str, _Place] = {}
    for place in trials.race([[*dict.fromkeys([anchor, *entered])]])[0]:
        if place in entered and len(leaders) < FINALISTS:
            leaders.setdefault(place.baseline.protocol, place)
    announce(f"Tuning {', '.join(leaders)}")
    places = trials.climb(leaders.values(), WEIGHT_RULES)
    announce("Choosing the best baseline")
    best = trials.decide(places)
    places = [best, *(each for each in places if each.baseline.protocol != best.baseline.protocol)]
    return {
        f"{names[each.baseline.kind]}+{each.baseline.weights}": trials.candidate(each)
        for each in places
    }


def fitted(job: Job, start: Candidate, seed: int) -> Candidate:
    """A baseline with the constants that a policy may move, and the decay of its weights, fitted
    by CMA-ES to whole runs. They then stay fixed.
    """
    assert isinstance(start.rule, Protocol)
    baseline = start.rule.adjustable(job.cluster.workers, job.has_network)
    rate = start.learning_rate

    def candidate(point: np.ndarray) -> Candidate:
        rule = baseline.adjusted(point[:-1])
        decay = rule.weights.decay + _DECAY_UNIT * point[-1]
        rule = replace(rule, weights=rule.weights._replace(decay=decay))
        return Candidate(rule, rate, float(rule.parameter) or None)  # type: ignore[arg-type]

    keys = Purpose.FITTING.keys(seed, (GENERATIONS + 1) * FITTING_CLUSTERS)
    first, *others = keys.reshape(-1, FITTING_CLUSTERS)
    limit_ms = _PATIENCE * np.median(episode.run_candidates(job, [start], first)[0].time_ms)
    centre, random = np.zeros(len(baseline.adjustments) + 1), np.random.default_rng(seed)
    strategy, means = cma_strategy(centre, 1.0, random, popsize=POPULATION), []
    for clusters in others:
        points = strategy.ask()
        outcomes = episode.run_candidates(job, [*map(candidate, points)], clusters, limit_ms)
        strategy.tell(points, [float(each.time_ms.clip(max=limit_ms).mean()) for each in outcomes])
        means.append(strategy.mean)
    return candidate(np.mean(means[-GENERATIONS // 4 :], axis=0))


def best_rate(job: Job, candidate: Candidate, keys: PRNGKeyArray) -> Candidate:
    """A policy at its own best rate, if that beats the job's by a standard error.

    That test needs every rate on every cluster, so nothing is dropped early as in `_Trials`.
    """
    rates = candidate.learning_rate * RATE_STEP ** np.arange(-_MOST_STEPS, _MOST_STEPS + 1)
    candidates = [candidate._replace(learning_rate=float(rate)) for rate in rates]
    times_ms: dict[int, Array] = {}
    best = _MOST_STEPS
    near = [best - 1, best, best + 1]
    while untried := [each for each in near if each not in times_ms and 0 <= each < len(rates)]:
        outcomes = episode.run_candidates(job, [candidates[each] for each in untried], keys)
        times_ms |= {each: one.time_ms for each, one in zip(untried, outcomes, strict=True)}
        best = min(times_ms, key=lambda each: times_ms[each].mean())
        # Rates tie where their runs miss the target, or reach it at the first check.
        has_slope = sum((each == times_ms[best]).all() for each in times_ms.values()) == 1
        near = [best - 1, best + 1] if has_slope else [_MOST_STEPS + far for far in _FAR]
    gain_ms = times_ms[_MOST_STEPS] - times_ms[best]
    return candidates[best] if gain_ms.mean() > gain_ms.std() / np.sqrt(len(keys)) else candidate
