"""What each release stored still opens whole."""

import json
import shutil
import tomllib
from pathlib import Path

import pandas as pd
import pytest
from cli_support import run

import difffabric

FIRST, SECOND = (Path(__file__).with_name(each) for each in ("27292e0", "0f6cbd5"))
SWEEPS = {
    FIRST: "incast.toml --grid kmin_kb=50,400",
    SECOND: "named.toml --setting current --setting hpcc --grid buffer_mib=4,16",
}


@pytest.mark.parametrize(
    ("name", "hosts", "messages"),
    [("incast", 17, 16), ("all-to-all", 16, 240), ("moe-64", 64, 27_291)],
)
def test_a_stored_scenario_opens_whole(name, hosts, messages):
    scenario = difffabric.load(FIRST / "scenarios" / f"{name}.toml")
    assert (len(scenario.fabric.hosts), len(scenario.traffic)) == (hosts, messages)


@pytest.mark.parametrize("name", ["rlp-paper", "ps-on-fabric"])
def test_a_stored_job_opens_whole(name):
    path = FIRST / "scenarios" / f"{name}.toml"
    stored = tomllib.loads(path.read_text())["sync"]
    assert difffabric.load_job(path).cluster.workers == stored["cluster"]["workers"]


def test_a_stored_setting_opens_whole():
    path = FIRST / "setting.toml"
    setting = difffabric.load(FIRST / "scenarios" / "incast.toml", setting=path).setting
    stored = tomllib.loads(path.read_text())["setting"]
    assert {name: setting.to_dict()[name] for name in stored} == stored


def test_a_scenario_of_format_2_keeps_its_names_its_nccl_and_its_tiers():
    scenario = difffabric.load(SECOND / "scenarios" / "named.toml")
    fabric, traffic = scenario.fabric, scenario.traffic
    assert fabric.node_names[:8:7] == ["a1/mlx5_0", "b2/mlx5_3"] and len(fabric.ends) == 20
    assert fabric.node_names[-4:] == ["tor-a", "tor-b", "agg1", "agg2"]
    assert scenario.setting.to_dict()["kmin_kb"] == {"tier 1": 100, "tier 2": 200}
    assert (traffic.job_names, scenario.nccl.queue_pairs) == (("gradients", "checkpoint"), 2)
    assert (len(traffic), traffic.bytes.sum()) == (262, pytest.approx(128e6, rel=1e-3))


def test_a_fitted_scenario_keeps_its_cabling_its_dumps_and_its_fit():
    scenario = difffabric.load(SECOND / "fitted/fit/scenario.toml")
    assert {"gpu1", "gpu8", "leaf1", "spine2"} <= {*scenario.fabric.device_names}
    assert (scenario.nic.efficiency, scenario.nccl.gpu) == (pytest.approx(0.929), "hopper")
    assert scenario.setting.to_dict()["kmax_kb"] == {"100G": 2000, "200G": 2000}
    assert scenario.traffic.bytes.sum() == pytest.approx(98e6, rel=1e-3)


@pytest.mark.slow
def test_a_calibration_is_written_with_the_keys_and_columns_that_it_had(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SECOND / "fitted", tmp_path / "fitted"))
    dumps = "--current", "nics.txt", "--current", "leaf1.json"
    run("calibrate", "cluster.toml", "all_reduce.log", *dumps, "--out", "again")
    then, now = (
        json.loads(Path(each, "calibration.json").read_text()) for each in ("fit", "again")
    )
    assert then.keys() <= now.keys() and now["format_version"] == 2
    then, now = (pd.read_csv(f"{each}/forecasts.csv") for each in ("fit", "again"))
    assert {*then} <= {*now} and len(now) == len(then) == 6


def test_a_stored_setting_of_another_law_opens_whole_and_runs_as_it_did():
    scenario = difffabric.load(SECOND / "scenarios/dctcp.toml", setting=SECOND / "setting.toml")
    assert (
        scenario.setting.to_dict()
        == tomllib.loads((SECOND / "setting.toml").read_text())["setting"]
    )
    assert difffabric.simulate(scenario).cost_us == pytest.approx(1352, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("release", SWEEPS, ids=lambda release: release.name)
@pytest.mark.parametrize("name", ["sweep.csv", "sweep.parquet"])
def test_a_stored_sweep_is_written_again_with_the_same_columns(release, name, tmp_path):
    scenario, *options = SWEEPS[release].split()
    run("sweep", release / "scenarios" / scenario, *options, "--seeds", 2, "--out", tmp_path / name)
    read = pd.read_csv if name.endswith("csv") else pd.read_parquet
    then, now = read(release / name), read(tmp_path / name)
    inputs = [*then.columns[: then.columns.get_loc("seed") + 1], "format_version"]
    assert set(then) <= set(now) and now[inputs].equals(then[inputs])
    assert now["cost_us"].mean() == pytest.approx(then["cost_us"].mean(), rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(("release", "took_ms"), [("27292e0", 261), ("0f6cbd5", 394)])
def test_a_stored_policy_takes_the_time_that_it_took(release, took_ms):
    job = difffabric.load_job(FIRST.with_name(release) / "scenarios" / "rlp-paper.toml")
    policy = difffabric.sync.Policy.load(FIRST.with_name(release) / "policy")
    compared = difffabric.sync.compare(job, policy, episodes=64, seed=977, baselines=[])
    assert compared.runs.time_ms.mean() == pytest.approx(took_ms, rel=0.02)
