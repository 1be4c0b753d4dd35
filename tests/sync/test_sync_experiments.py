"""The scripts behind docs/results/sync.md run, on the tiny job in place of the examples."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import optax
import pandas as pd
import pytest
import sync_gain
import sync_local_order
import sync_order
import sync_paper
import sync_ray
import sync_results
import sync_speed
import sync_transfer
from cli_support import run

from difffabric import sync
from difffabric.sync import search
from difffabric.sync.baselines import catalog
from difffabric.sync.env.episode import Candidate
from difffabric.sync.ray_server import Served

pytestmark = pytest.mark.slow


@pytest.fixture
def quick(job, monkeypatch):
    """A job that takes few pushes, and short searches."""
    monkeypatch.setattr(search, "GENERATIONS", 2)
    monkeypatch.setattr(sync_results, "TUNING_EPISODES", 4)
    monkeypatch.setattr(sync_results, "catalog", lambda job: catalog(job, ["asp", "k-busy"]))
    return job.at_rate(0.1)


def results_with(name, folder):
    """The bundled policy stands for those that a script would train."""
    for seed in sync_results.SEEDS:
        sync.Policy.load("general").save(folder / "policies" / name / str(seed))
    return sync_results.Results(folder)


def test_gain_gives_each_column_of_its_table(quick, tmp_path):
    figures = sync_gain.figures(results_with(quick.name, tmp_path), quick, 4)
    for column in ("over the baseline", "over fitted", "with the baseline's releases"):
        assert 0.3 < float(figures[column].split()[0]) < 3


def test_paper_stores_a_row_with_the_papers_baselines(quick, tmp_path, monkeypatch):
    monkeypatch.setattr(sync_paper, "JOB", quick)
    sync_paper.its_actions(results_with("paper-actions", tmp_path))
    assert {"asp", "bsp", "untrained"} < set(pd.read_csv(tmp_path / "paper" / "actions.csv"))


def test_transfer_has_the_tables_jobs_and_judges_the_bundled_policy(quick):
    assert len(sync_transfer.held_out_jobs()) == 15
    assert 0.3 < sync_transfer._figures(quick)["ratio"] < 3


def test_order_finds_that_a_slow_server_slows_every_protocol(quick, monkeypatch):
    monkeypatch.setattr(sync_order, "PAPER", quick)
    table = sync_order.ranked(sync_order._grid(quick.task, 1, [0.1], [1.0]))
    times_ms = table[sync_results.CLASSIC]
    assert (times_ms.loc[0.1, 1.0, 4.5] > times_ms.loc[0.1, 1.0, 0.0]).all()


def test_local_order_finds_that_waiting_for_the_slowest_takes_longer(quick, monkeypatch):
    task = quick.task.replace(local_steps=2, inner_optimizer=optax.sgd, inner_rate=0.1)
    job = quick.replace(task=task.replace(check_every=2**30), time_cap_ms=1e3)
    monkeypatch.setattr(sync_local_order, "JOB", job)
    monkeypatch.setattr(sync_local_order, "ALL_STEPS", 40)
    diloco, naive = map(sync_local_order._at_best_rate, ["diloco", "async-local"])
    assert diloco.time_ms.mean() > 2 * naive.time_ms.mean()


def test_ray_forecasts_from_the_recorded_step_times(quick, monkeypatch):
    """Four workers with steps of 2 ms push every 0.5 ms."""
    steps = pd.DataFrame({"worker": np.arange(4), "step": 0, "step_ms": 2.0})
    pool = SimpleNamespace(run=lambda *_, **__: Served("reached", 9.0, 0.9, 0.0, 0, steps, None))
    monkeypatch.setattr(sync_ray, "pool", lambda job: nullcontext(pool))
    runs = sync_ray._runs(quick, {"asp": Candidate(sync.Protocol.named("asp"), 0.1)}, 1.0)
    assert runs.forecast_ms.tolist() == pytest.approx((runs.forecast_pushes / 2).tolist())


def test_speed_gives_the_commands_only_options_that_they_have(monkeypatch):
    def python(_, package, *arguments, **options):
        assert run(*arguments, "--help").code == 0
        return SimpleNamespace(seconds=1.0)

    monkeypatch.setattr(sync_speed, "python", python)
    assert sync_speed.seconds("rlp-paper", compare=True) == {"train": 1, "compare": 1}
