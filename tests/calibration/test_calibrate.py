"""The cluster here is a closed form, or whole runs of the model with known values."""

import numpy as np
import pytest
from cli_support import run
from format_support import TOPOLOGY, nccl_output

import difffabric
from difffabric.calibration.calibrate import calibrate
from difffabric.calibration.forecast import Run
from difffabric.cli.calibrate import with_evidence
from difffabric.errors import InputWarning
from difffabric.fabric.builders import gpu_cluster
from difffabric.traffic import Nccl, all_reduce, collective

pytestmark = pytest.mark.slow

PAIR = '[fabric]\nkind = "star"\nhosts = 2\nspeed = "400 Gbps"\n'
SIZES = [2**power for power in range(21, 32)]
# A link that loses only its headers, though the middle sizes reach 85% of it.
PLATEAU = (18.5, 27.2, 36.3, 39.9, 41.3, 42.3, 43.4, 47.9, 48.7, 48.9, 49.0)


def files(folder, gbytes_s, scenario=PAIR):
    times_us = {size: size / each / 1000 for size, each in zip(SIZES, gbytes_s, strict=True)}
    (folder / "pair.toml").write_text(scenario)
    (folder / "log").write_text(nccl_output(times_us, "all_reduce", ranks=2))
    return folder / "pair.toml", folder / "log"


def closed_form(efficiency, latency_us=30):
    return [size / (latency_us + size / (efficiency * 48_900)) / 1000 for size in SIZES]


def after(outcome):
    return {row["unknown"]: row["after"] for row in outcome.json["unknowns"]}


def test_a_plateau_sets_the_efficiency(tmp_path):
    outcome = run("calibrate", *files(tmp_path, PLATEAU), "--json")
    assert after(outcome)["efficiency"] > 0.99
    for row in outcome.json["forecasts"][-4:]:
        assert row["collective"] == "all-reduce" and row["bytes"] >= 2**28
        assert row["forecast_us"] == pytest.approx(row["measured_us"], rel=0.03)


def test_the_written_scenario_gives_the_same_forecasts_and_takes_other_traffic(tmp_path):
    path, log = files(tmp_path, closed_form(0.85))
    fit = run("calibrate", path, log, "--json", "--out", tmp_path / "fit", "--current", "sonic")
    assert after(fit)["efficiency"] == pytest.approx(0.85, abs=0.01)
    assert after(fit)["peer_channel_gbps"] == Nccl().peer_channel_gbps  # no test shows it
    assert (tmp_path / "fit/busbw.png").read_bytes().startswith(b"\x89PNG")

    written = tmp_path / "fit/scenario.toml"
    again = run("calibrate", written, log, "--no-fit", "--json")
    for first, second in zip(fit.json["forecasts"], again.json["forecasts"], strict=True):
        assert second["forecast_us"] == pytest.approx(first["forecast_us"]) and not second["fitted"]
    written.write_text(written.read_text() + '[[traffic]]\nkind = "broadcast"\nsize = "1 MB"\n')
    scenario = difffabric.load(written)
    assert scenario.nic.efficiency == after(fit)["efficiency"]
    assert scenario.setting.to_dict()["kmin_kb"] == pytest.approx(1048.576)


def test_without_a_fit_nothing_moves_and_a_miss_is_a_caution(tmp_path):
    path, log = files(tmp_path, closed_form(0.6))
    outcome = run("calibrate", path, log, "--no-fit")
    assert outcome.code == 0 and "no evidence about DCQCN" in outcome.out
    assert "The model is over 20% from nccl-tests at 11 of 11 sizes" in outcome.err


def test_each_log_is_forecast_under_its_own_variables(tmp_path):
    path, plain = files(tmp_path, PLATEAU)
    (forced := tmp_path / "forced").write_text("mpirun -x NCCL_PROTO=LL\n" + plain.read_text())
    forecasts = run("calibrate", path, plain, forced, "--no-fit", "--json").json["forecasts"]
    largest = [row for row in forecasts if row["bytes"] == SIZES[-1]]
    assert [row["protocol"] for row in largest] == ["simple", "ll"]
    assert largest[1]["forecast_us"] > 1.9 * largest[0]["forecast_us"]  # LL doubles the bytes


@pytest.mark.parametrize("source", ["pair.toml", "topology.txt"])
def test_the_written_scenario_moves_with_the_files_that_it_names(tmp_path, source):
    (here := tmp_path / "here").mkdir()
    (here / "topology.txt").write_text(TOPOLOGY)
    (here / "few.csv").write_text("src,dst,bytes\n0,1,1000\n")
    (here / "mine.toml").write_text("[setting]\nai_mbps = 77\n")
    named = '[fabric]\ntopology = "topology.txt"\n[[traffic]]\nmessages = "few.csv"\n'
    _, log = files(here, PLATEAU, named)
    options = ("--no-fit", "--current", here / "mine.toml", "--out", here / "fit")
    assert run("calibrate", here / source, log, *options).code == 0
    there = here.rename(tmp_path / "there")
    traffic = None if source == "pair.toml" else there / "few.csv"
    scenario = difffabric.load(there / "fit/scenario.toml", traffic=traffic)
    assert (len(scenario.fabric.hosts), scenario.traffic.bytes.sum()) == (3, 1000)
    assert scenario.setting.to_dict()["ai_mbps"] == 77


def test_evidence_for_tuning_reaches_the_traffic(tmp_path):
    table = '[nccl]\n[[traffic]]\nkind = "all-reduce"\nsize = "8 MiB"\n'
    path, log = files(tmp_path, closed_form(0.85, latency_us=90), PAIR + table)
    given = difffabric.load(path)
    fitted = with_evidence(given, [log], lambda nccl: difffabric.load(path, nccl=nccl))
    assert fitted.nic.efficiency == pytest.approx(0.85, abs=0.02)
    assert fitted.traffic.gap_us.max() > given.traffic.gap_us.max() + 20


def test_a_long_run_on_a_shared_link_is_forecast_from_a_part_of_it():
    fabric = difffabric.fabric.leaf_spine(2, 1, spines=1, gbps=100, uplink_gbps=50)
    scenario = difffabric.Scenario(fabric, collective("all-reduce", 2, 2e8, fabric), "pfc-only")
    runs = [Run("all-reduce", np.array([[0, 1]]), 2e8, 1.0)]
    forecast_us = calibrate(scenario, runs, fitting=False).forecasts["forecast_us"][0]
    assert forecast_us == pytest.approx(2e8 / 6250 * 4188.75 / 4096, rel=0.02)


def test_a_test_inside_one_server_is_compared_and_not_fitted():
    fabric = gpu_cluster(2, gpus_per_server=2)
    scenario = difffabric.Scenario(fabric, all_reduce([0, 1], 1e6, fabric=fabric))
    fit = calibrate(scenario, [Run("send-receive", np.array([[0, 1]]), 3.6e9, 1e4)])
    assert fit.forecasts["forecast_us"][0] == pytest.approx(1e4, rel=0.01)  # at 360 GB/s
    assert not fit.unknowns["seen"].any() and "two servers or more" in fit.scenario.cautions[0]


def test_a_cluster_that_the_model_cannot_explain_is_a_caution(tmp_path):
    path, log = files(tmp_path, closed_form(1.5))  # faster than its links
    with pytest.warns(InputWarning, match="Even after the fit"):
        scenario = with_evidence(difffabric.load(path, traffic=log), [log])
    assert scenario.nic.efficiency == 1 and "all-reduce of" in scenario.cautions[0]
