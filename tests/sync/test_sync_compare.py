from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from cli_support import run
from sync_support import JOB, job_file

from difffabric import sync
from difffabric.sync import Protocol, search
from difffabric.sync.baselines import catalog
from difffabric.sync.env import episode
from difffabric.sync.env.episode import Candidate, Purpose
from difffabric.sync.env.protocols import WEIGHT_RULES

KEYS = Purpose.TUNING.keys(0, 16)


@pytest.mark.slow
def test_compare_prints_baselines_and_sources_and_counts_misses_at_the_cap(source, tmp_path):
    named = [word for name in ("bsp", "asp", "k-sync") for word in ("--baseline", name)]
    arguments = ("--policy", "general", "--episodes", 6, *named, "--out", tmp_path, "--json")
    answer = run("sync", "compare", source, *arguments).json
    policies = answer["policies"]
    assert policies.keys() >= {"learned", "bsp", "bsp-tuned", "k-sync-tuned"}
    pairs = [name.split("+") for name in policies if "+" in name]
    assert len(pairs) == search.FINALISTS and "fitted" in policies
    assert all(release in policies and weights in WEIGHT_RULES for release, weights in pairs)
    runs = pd.read_csv(tmp_path / "runs.csv")
    assert (runs.groupby("policy").size() == 6).all()
    assert set(runs.time_ms[~runs.reached]) == {80}
    assert policies["bsp"]["time"] == pytest.approx(runs.time_ms[runs.policy == "bsp"].mean())
    assert policies["asp-tuned"]["time"] < policies["asp"]["time"] / 2
    assert policies["learned-tuned"]["learning_rate"] > 0.01  # the job's rate is far too low
    assert answer["sources"]["learned"]["time_ms"] == policies["learned-tuned"]["time"]
    assert "with that baseline's weights" in answer["explanation"]
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(("cap", "has_ratio"), [("8 s", True), ("25 ms", False)])
def test_there_is_a_ratio_only_if_no_run_missed(tmp_path, cap, has_ratio):
    source = job_file(tmp_path, JOB.replace("80 ms", cap).replace("0.002", "0.02"))
    arguments = ("--policy", "general", "--episodes", 6, "--baseline", "bsp", "--no-tuned")
    out = run("sync", "compare", source, *arguments).out
    assert "nobody_held_ms" in out
    assert ("times as fast" in out, "No ratio is given" in out) == (has_ratio, not has_ratio)


@pytest.mark.slow
def test_ablations_of_a_known_pair_are_its_two_halves(job):
    job = job.at_rate(0.03)
    rules = {
        "both": Protocol.named("bsp", weights="decaying"),
        "releases": Protocol.named("bsp"),
        "weights": Protocol.named("asp", weights="decaying"),
    }
    sources = sync.compare(job, rules, episodes=4, baselines=[]).sources.set_index("policy")
    assert sources.time_ms.nunique() == 3
    assert sources.weights_1_ms["both"] == sources.time_ms["releases"]
    assert sources.nobody_held_ms["both"] == sources.time_ms["weights"]
    mix = sources.loc[
        "releases", ["released_nobody", "released_others", "mean_weight", "mean_busy"]
    ]
    assert mix.tolist() == pytest.approx([3 / 4, 1 / 4, 1, (3 + 2 + 1 + 4) / 4])


@pytest.mark.slow
def test_the_explanation_names_the_power_in_which_a_policy_differs_from_the_baseline(job):
    def explained(rule):
        options = {"episodes": 8, "baselines": ["bsp"], "tuned": False}
        return sync.compare(
            job.at_rate(0.01).replace(time_cap_ms=1e4), rule, **options
        ).explanation()

    assert explained(Protocol.named("asp")).startswith("Its gain comes from its releases:")
    faster = replace(Protocol.named("bsp"), rate_factor=8.0)
    assert explained(faster).startswith("Its gain comes from its weights: the ratio is 1.00 with")
    assert explained(Protocol.named("bsp")).startswith("It has no gain")


@pytest.mark.slow
def test_fitting_finds_the_larger_steps_that_a_baseline_needs(job, monkeypatch):
    monkeypatch.setattr(search, "GENERATIONS", 8)
    job, start = job.replace(time_cap_ms=1e4), Candidate(Protocol.named("asp"), 0.004)
    before, after = mean_ms(job, [start, search.fitted(job, start, 0)])
    assert after < 0.6 * before


def test_the_search_crosses_counts_that_are_all_worse_than_its_start(job, monkeypatch):
    """Up to 9 workers, each more is a little slower; all 10 are fastest."""

    def run_candidates(job, candidates, keys, limits_ms):
        times_ms = (
            (20 + each.parameter if each.parameter < 10 else 15)
            + np.log(each.learning_rate / 0.001) ** 2
            for each in candidates
        )
        return [SimpleNamespace(time_ms=np.full(len(keys), each)) for each in times_ms]

    monkeypatch.setattr(episode, "run_candidates", run_candidates)
    found = search.tune(job, catalog(job.with_workers(10), ["k-busy"]), KEYS)["k-busy"]
    assert (found.parameter, found.learning_rate) == (10, pytest.approx(0.001))


def mean_ms(job, candidates):
    return [outcome.time_ms.mean() for outcome in episode.run_candidates(job, candidates, KEYS)]


@pytest.mark.slow
def test_the_searches_do_as_well_as_whole_grids(job):
    baselines = catalog(job, ["asp", "bsp"])
    rates = 0.002 * 2.0 ** np.arange(12)
    grid = {
        weights: min(
            mean_ms(job, [Candidate(Protocol.named("asp", None, weights), r) for r in rates])
        )
        for weights in ("constant", "decaying", "adaptive")
    }
    assert mean_ms(job, [search.tune(job, baselines, KEYS)["asp"]])[0] <= 1.15 * grid["constant"]
    pairs = search.best_pairs(job, baselines, KEYS)
    assert min(mean_ms(job, [*pairs.values()])) <= 1.15 * min(grid.values())


@pytest.mark.slow
def test_a_timeline_shows_cancelled_steps_and_ends_when_its_run_did(job):
    comparison = sync.compare(
        job.at_rate(0.1), episodes=2, baselines=["k-sync", "bsp"], tuned=False
    )
    steps = comparison.timeline("k-sync", 1)
    assert set(steps.worker[steps.cancelled]) == {2, 3}
    assert steps.end_ms.max() == comparison.runs.time_ms[1]
    assert comparison.speedup("bsp", over="bsp") == (1, 1, 1)
    lent = sync.compare(comparison.job, Protocol.named("bsp"), episodes=2, baselines=comparison)
    assert lent.speedup(over="bsp") == (1, 1, 1)


@pytest.mark.slow
def test_a_policys_rate_is_tuned_just_when_the_baselines_were(job):
    """The job's rate is so low that only one run, which begins near the target, reaches it."""
    for tuned in (False, True):
        earlier = sync.compare(job, episodes=2, baselines=["asp"], tuned=False)
        lent = replace(earlier, tuned=tuned)
        compared = sync.compare(job, Protocol.named("bsp"), episodes=2, baselines=lent)
        assert compared.at_best_rates == ["learned-tuned" if tuned else "learned"]
