"""Whole tunings, checked by runs that the tuner did not make."""

import errno
import json
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from cli_support import run
from compiles import compilations
from tuning_support import colliding, incast

from difffabric import Setting, Traffic, simulate, tune
from difffabric.control.knobs import Knob
from difffabric.control.law import RateLaw
from difffabric.fabric.topology import CapacityChange
from difffabric.formats.settings import read_setting
from difffabric.report.tuning import plot_front, sections
from difffabric.traffic import all_reduce
from difffabric.tuning import Condition, front, retune
from difffabric.tuning.black_box import BASELINES
from difffabric.tuning.descent import gradient_shares, slopes_at
from difffabric.tuning.evaluation import draw, evaluate, gradients
from difffabric.tuning.objectives import Objective
from difffabric.tuning.problem import Problem
from difffabric.tuning.space import Space
from difffabric.writing import locked

pytestmark = pytest.mark.slow
QUICK = {"effort": 0.08, "method": "cma"}
SCENARIO = """
[fabric]
kind = "star"
hosts = 5
speed = "100 Gbps"
nic = "hpcc-ns3"

[[traffic]]
kind = "incast"
receiver = 0
size = "1.5 MB"
"""


def mean(figure, scenario, setting):
    return np.mean([getattr(simulate(scenario, setting, seed=n), figure) for n in range(8)])


def drawn(scenario, count=1):
    problem = Problem.of([scenario], Objective.of(), conditions=[]).condensed
    return problem, draw(problem, [0] * count, np.random.default_rng(0))


@pytest.fixture(scope="module")
def tuned():
    return tune(incast(), effort=0.2)


def test_the_answer_is_better_no_slower_and_as_good_as_it_says(tuned):
    assert not tuned.keep
    gain = 1 - mean("cost_us", incast(), tuned.setting) / mean("cost_us", incast(), None)
    assert gain > 0.15
    assert gain == pytest.approx(tuned.gain.mean, abs=0.06)
    assert mean("completion_us", incast(), tuned.setting) < mean("completion_us", incast(), None)
    assert tuned.gain.low < tuned.gain.mean < tuned.gain.high
    assert tuned.setting.window == 0


def test_the_verdict_gives_time_first_then_pauses_then_other_traffic(tuned):
    time, pauses, others = tuned.verdict.splitlines()
    gain = 1 - mean("completion_us", incast(), tuned.setting) / mean(
        "completion_us", incast(), None
    )
    assert float(re.search(r"takes ([\d.]+)% less time", time)[1]) == pytest.approx(
        100 * gain, abs=4
    )
    assert pauses.startswith("Pauses") and others.startswith("Other traffic is no slower")


@pytest.mark.parametrize(
    "traffic",
    [Traffic.of([1, 2], 0, 30e6), all_reduce(5, 8e6), Traffic.of([1, 2, 3, 3], [0, 0, 0, 4], 5e6)],
)
def test_the_advice_slows_no_traffic_that_it_was_not_shown(tuned, traffic):
    problem, draws = drawn(incast().replace(traffic=traffic), 8)
    assert evaluate(problem, [tuned.setting], draws).changes([problem.figure_of(0, 1)]) < 0.05


def test_each_stage_is_credited_with_what_it_found(tuned):
    knobs = {k: v for k, v in tuned.full_setting.to_dict().items() if k in tuned.history}
    is_winner = (tuned.history[[*knobs]] == pd.Series(knobs)).all(axis=1)
    assert tuned.history["stage"][is_winner].iloc[0] == tuned.found_by
    gain = tuned.baselines.set_index("setting")["gain"]
    leader = "best start" if tuned.found_by == "start" else f"after {tuned.found_by}"
    assert gain[leader] == gain.get("every knob tuned", gain["tuned"])
    assert gain["tuned"] == pytest.approx(tuned.gain.mean)


def test_if_only_queues_improve_the_verdict_says_so():
    found = tune(incast(8e6).replace(setting="pfc-only"), **QUICK)
    assert re.match(r"Change \d+ knobs, for fewer pauses and shorter queues only", found.verdict)


def test_the_verdict_sets_it_beside_the_presets_and_the_bound(tuned):
    costs = tuned.baselines.set_index("setting")["cost_us"]
    assert costs["tuned"] < costs[["current", "hpcc", "simai", "pfc-only"]].min()
    bound = tuned.what_if.set_index("what_if")["completion_us"]
    assert bound["bandwidth bound"] == pytest.approx(4 * 1500 * 0.083, rel=1e-3)
    assert tuned.changes["loss_if_reverted"].max() > 0.02
    assert "never against hardware" in tuned.cautions[-1]
    assert json.dumps(tuned.to_dict())


def test_knobs_that_make_no_difference_are_left_as_they_were():
    short = incast(4e5)  # it ends before a rate could rise
    knobs = ["kmin_kb", "kmax_kb", "pmax", "ai_mbps", "hai_mbps"]
    options = {"objective": "peak_queue_kb", "limits": {"completion_us": None}, "conditions": []}
    found = tune(short, knobs=knobs, **options, **QUICK)
    assert found.history["hai_mbps"].nunique() > 10
    assert {"kmax_kb"} <= set(found.changes["knob"]) <= {"kmin_kb", "kmax_kb", "pmax"}
    bounded = tune(short, knobs=knobs, bounds={"ai_mbps": (50, 90)}, **options, **QUICK)
    assert bounded.setting.ai_mbps == 50  # as near as the bounds allow


def test_the_gradient_pulls_on_the_knob_that_matters():
    space = Space.of([incast()], knobs=["increase_timer_us", "hai_mbps"])
    sooner = incast().setting.replace(increase_timer_us=50, hai_mbps=400)
    assert mean("cost_us", incast(), sooner) < 0.8 * mean("cost_us", incast(), None)
    problem, draws = drawn(incast(), 20)
    assert gradient_shares(problem, space, sooner, draws)["increase_timer_us"] > 0.9


def test_a_seed_gives_one_answer_and_a_second_tuning_compiles_no_run(tuned):
    with compilations() as seen:
        again = tune(incast(), effort=0.2)
    assert again.setting == tuned.setting
    assert again.history.drop(columns="seconds").equals(tuned.history.drop(columns="seconds"))
    assert seen == []


def test_descent_alone_improves_on_its_start():
    """A single descent's path turns on rounding, and about one in three stalls on the way."""
    options = {"knobs": ["kmin_kb", "kmax_kb"], "starts": [], "conditions": [], "effort": 0.2}
    options["limits"] = {"completion_us": None, "paused_us": None}  # the loss is then the cost
    histories = [tune(incast(), method="descent", seed=n, **options).history for n in range(4)]
    assert set(histories[0]["stage"]) == {"start", "descent"}
    assert np.mean([each["loss"].iloc[-3:] for each in histories]) < 0.9


@pytest.mark.slow
def test_a_ports_threshold_has_a_slope_only_where_bytes_queue():
    space, objective = Space.of([incast()], knobs=["kmin_kb"], by="port"), Objective.of()
    problem, draws = drawn(incast())
    (slopes,) = slopes_at(problem, space, [(space.encode(space.base), *draws, objective.weights)])
    assert [port for port, x in zip(space.base.groups, slopes, strict=True) if x] == ["5>0"]


@pytest.mark.parametrize("method", BASELINES)
def test_each_baseline_improves_on_the_current_setting(method):
    found = tune(incast(), method=method, starts=[], conditions=[], effort=0.08)
    assert mean("cost_us", incast(), found.setting) < 0.9 * mean("cost_us", incast(), None)
    assert found.gradients == 0
    assert "Other traffic was not tried" in found.verdict


def test_without_congestion_it_says_keep_what_you_have():
    calm = incast().replace(traffic=Traffic.of([1, 2, 3, 4], [2, 3, 4, 1], 1e6))
    found = tune(calm, effort=0.05)
    assert found.keep
    assert found.setting == calm.setting
    assert found.verdict.startswith("Keep what you have")
    assert "DCQCN never acted" in found.reasons[0]
    assert "Changed knobs" not in [each.title for each in sections(found)]


def test_it_never_advises_slower_unless_asked():
    flat_out = incast().replace(setting="pfc-only")
    fastest_us = mean("completion_us", flat_out, None)
    slower = {"limits": {"completion_us": None}, "conditions": []}
    kept = tune(flat_out, objective="queue_delay_us", **QUICK)
    lifted = tune(flat_out, objective="queue_delay_us", **slower, **QUICK)
    assert mean("completion_us", flat_out, kept.setting) < 1.01 * fastest_us
    assert mean("completion_us", flat_out, lifted.setting) > 1.1 * fastest_us
    assert any("worsens" in each and "completion time" in each for each in lifted.reasons)


@pytest.mark.slow
def test_an_objective_can_be_a_function_of_the_result():
    def near_600_kb(result):
        return 1 + jnp.log(result.port_mean_kb.max() / 600) ** 2

    as_given = {"limits": {"completion_us": None}, "conditions": []}
    found = tune(incast(8e6), objective=near_600_kb, **as_given, **QUICK)
    assert found.after[0].port_mean_kb.max() == pytest.approx(600, rel=0.35)
    assert "near_600_kb" in found.verdict


def test_a_mix_gets_one_setting_and_a_before_and_after_for_each():
    mix = [incast(), incast(4e6, "long")]
    found = tune(mix, weights=[1, 3], freeze=["g"], bounds={"ai_mbps": (50, 80)}, **QUICK)
    costs = found.figures.query("figure == 'cost_us'").set_index("scenario")
    for scenario in mix:
        assert costs["after"][scenario.name] < costs["before"][scenario.name]
        expected = mean("cost_us", scenario, found.setting)
        assert costs["after"][scenario.name] == pytest.approx(expected, rel=0.06)
    assert found.setting.g == 1 / 256
    assert 50 <= found.setting.ai_mbps <= 80


def test_phases_are_tuned_on_and_the_whole_traffic_confirms():
    phases = [(3.0, incast().traffic), (1.0, incast(3e6).traffic)]
    found = tune(incast(8e6).replace(phases=phases, cautions=["Mind the firmware."]), **QUICK)
    weighted = 3 * mean("completion_us", incast(), None) + mean("completion_us", incast(3e6), None)
    assert found.baselines["completion_us"][0] == pytest.approx(weighted, rel=0.08)
    whole_us = mean("completion_us", incast(8e6), None)
    assert found.jobs["before_us"][0] == pytest.approx(whole_us, rel=0.08)
    assert found.before[0].completion_us > found.after[0].completion_us > 4 * 8000 * 0.083
    assert any("condensed phases" in each for each in found.reasons)
    assert "Mind the firmware." in found.cautions


def test_the_gradient_is_taken_on_the_phase_that_marks_though_another_is_heavier():
    phases = [(100.0, incast(5e4).traffic), (1.0, incast().traffic)]  # the first only queues
    problem, draws = drawn(incast().replace(phases=phases))
    (slope,) = gradients(problem, [(incast().setting, *draws, problem.objective.weights)])
    assert slope.kmin_kb != 0


def test_retuning_says_whether_a_change_is_worth_making(tuned):
    fabric = incast().fabric.replace(schedule=(CapacityChange(0, (0,), 0.25),))
    slow = incast().replace(fabric=fabric)
    assert retune(incast(), tuned.setting, worth=0.2, **QUICK).keep
    found = retune(slow, "hpcc", conditions=[], **QUICK)
    assert not found.keep
    assert found.what_if.set_index("what_if")["saved"]["no slow links"] > 0.6


@pytest.mark.slow
def test_a_what_if_shows_that_collisions_are_the_trouble():
    conditions = [Condition(cnp_delay_us=20)]
    found = tune(colliding(), conditions=conditions, judge="worst", **QUICK)
    assert found.what_if.set_index("what_if")["saved"]["no ECMP collisions"] > 0.45
    assert any("no ECMP collisions" in reason for reason in found.reasons)


def test_an_interrupted_tuning_keeps_its_best_so_far():
    shown, stages = [], []

    def interrupt(done, stage):
        stages.append(stage)
        if stage == "descent" and stages.count(stage) == 3:
            raise KeyboardInterrupt

    found = tune(incast(), progress=interrupt, on_best=shown.append)
    assert found.interrupted
    assert "polish" not in stages
    for setting in (found.setting, shown[-1]):
        assert mean("cost_us", incast(), setting) < 0.9 * mean("cost_us", incast(), None)


def test_where_nothing_finishes_it_says_so():
    found = tune(incast().replace(limit_us=150), **QUICK)
    assert found.keep
    assert "Not every run finishes" in found.verdict
    assert np.isinf(found.figures["before"][0])


def test_nothing_on_the_front_is_beaten_in_both_figures():
    table = front(incast(), effort=0.15)
    both = table[["completion_us", "queue_delay_us"]].to_numpy()
    beaten = ((both[:, None] >= both).all(axis=2) & (both[:, None] > both).any(axis=2)).any(axis=1)
    assert not (beaten & table["on_front"]).any()
    assert table["on_front"].sum() >= 4
    assert beaten[table["name"] == "current"].all()
    assert table.set_index("name")["other_traffic"]["current"] == 0
    assert not table["safe"].iloc[0]  # the shortest queues leave links idle
    assert plot_front(table).axes[0].lines


@pytest.mark.parametrize(
    "law", [pytest.param(law, marks=pytest.mark.slow) for law in ("dctcp", "timely", "hpcc")]
)
def test_every_law_has_a_front(law):
    scenario = incast().replace(setting=incast().setting.overlaid({"law": law}, incast()))
    table = front(scenario, effort=0.05)
    assert {*table["law"]} == {law} and table["on_front"].any()
    today_us = table.set_index("name")["completion_us"]["current"]
    assert today_us == pytest.approx(float(simulate(scenario).completion_us), rel=0.1)


class Rate(NamedTuple):
    rate_mbps: object


@dataclass(frozen=True)
class Fixed(RateLaw):
    knobs = (Knob("share", "", 0.9, (0.01, 1), 0.01, (0.05, 1), "of the line rate"),)

    def init(self, setting, line_mbps):
        return Rate(setting["share"] * line_mbps)

    def react(self, setting, state, feedback):
        return state


def test_a_users_rate_law_is_tuned_by_its_own_knobs():
    found = tune(incast(), mode=Fixed(), limits={"completion_us": None}, conditions=[], **QUICK)
    assert found.setting["share"] == pytest.approx(1 / 4, abs=0.02)
    assert found.setting.increase_timer_us == 300


def test_the_command_writes_the_setting_that_it_scored(tmp_path):
    (tmp_path / "in.toml").write_text(SCENARIO)
    arguments = "tune", tmp_path / "in.toml", "--effort", 0.05, "--out", tmp_path / "out"
    done = run(*arguments, "--freeze", "pmax", "--limit", "paused_us", "--front", "--json")
    assert done.code == 0
    written = read_setting(tmp_path / "out" / "setting.toml", incast())
    assert written == Setting.from_dict(done.json["setting"]) != incast().setting
    assert written.pmax == 0.2
    assert done.json["after"][0]["cost_us"] < done.json["before"][0]["cost_us"]
    assert sorted(map(str, (tmp_path / "out").glob("[!.]*"))) == sorted(done.json["written"])
    assert "Cost is completion time" in (tmp_path / "out" / "report.html").read_text("utf-8")
    again = run(*arguments)
    assert (again.code, "--force" in again.err) == (2, True)
    shown = run(*arguments[:4], "--retune")
    lines = shown.out.splitlines()
    assert lines[0].startswith("Change") and "95% interval" in " ".join(lines[:2])
    assert len(lines) <= 30 and max(map(len, lines)) <= 100
    assert "Tuning: compiling" in shown.err
    assert "Before and after" in run(*arguments[:4], "--method", "cma", "--details").out


def test_a_full_disk_leaves_the_earlier_files_and_a_busy_folder_is_refused(tmp_path, monkeypatch):
    (tmp_path / "in.toml").write_text(SCENARIO)
    (out := tmp_path / "out").mkdir()
    (out / "setting.toml").write_text("earlier")
    arguments = "tune", tmp_path / "in.toml", "--effort", 0.02, "--method", "cma", "--out", out
    with locked(out):
        refused = run(*arguments, "--force")
    assert (refused.code, "another command" in refused.err) == (2, True)
    assert "Tuning" not in refused.err

    def write_bytes(path, data, write=Path.write_bytes):
        if "report" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    done = run(*arguments, "--force")
    assert (done.code, done.out.startswith("Change")) == (2, True)
    assert (out / "setting.toml").read_text() == "earlier"
    assert sorted(each.name for each in out.iterdir()) == ["best-so-far.toml", "setting.toml"]


@pytest.mark.parametrize("command", ["tune", "simulate"])
def test_ctrl_c_does_not_wait_for_a_compilation(command, tmp_path):
    """Here a compilation never ends."""
    program = (
        "import signal, threading; from difffabric import cli; from difffabric.engine import loop\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it\n"
        "def compile(*_, **__): print('stuck', flush=True); threading.Event().wait()\n"
        "loop.run = loop.compiled_begin = compile; cli.main()"
    )
    arguments = [sys.executable, "-c", program, command, "incast", "--out", tmp_path / "out"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert b"stuck" in process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--objective", "p99"], "p99_slowdown"),
        (["--bound", "kmin_kb=5"], "KNOB=LOW:HIGH"),
        (["--freeze", "pmax=0.2"], "name the knob alone"),
        (["--weight", "1", "--weight", "2"], "2 weights for 1"),
        (["--condition", "slow_link=0.5"], "did you mean 'slow_links'"),
        (["--condition", "slow_links=5"], "from 0 to 1"),
        (["--method", "adam"], "unknown method"),
        (["--effort", "0"], "above 0"),
    ],
)
def test_a_mistake_on_the_command_line_gets_one_message(options, words):
    done = run("tune", "incast", *options)
    assert (done.code, done.out) == (2, "")
    assert words in done.err
