"""Each script behind a published figure still runs: whole if it can be small, or in part."""

import inspect
import json
import runpy
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from tuning_support import incast

import difffabric

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parent.parent / "experiments"
TUNE = difffabric.tune
# Their arguments, and something that they print at the end.
WHOLE = {
    "condensed": ("any", "cost_us: rank correlation"),
    "gradient_links": ("incast-8", "correlation"),
    "gradient_pauses": ("", "jax.grad"),
    "tuning_bounded": ("any", "NCCL: Gain"),
    "tuning_objectives": ("", "p99_slowdown"),
    "tuning_robustness": ("incast-8", "degraded cost_us"),
    "tuning_safety": ("--out . --seeds 0 1 --nic hpcc-ns3", "hpcc-ns3: keep on"),
    "reader_growth": ("scenario", "ten times as many"),
}
# These need ns-3, others' logs, a GPU or many minutes.
STARTED = {
    *("accuracy_floor", "benchmark", "benchmark_accelerator", "controller_training"),
    *("diagnosis_planted", "gradient_direction", "neural_law", "tuning_large"),
    *("tuning_optimizers", "tuning_reference", "verdict_storm"),
}
IMPORTED = {
    *("benchmark_commands", "benchmark_h100", "benchmark_probes", "benchmark_process"),
    *("benchmark_release", "classes", "gradient_dependent", "gradient_size", "nccl_large"),
    *("nccl_logs", "trainees", "uneven"),
}


@cache
def tuned():
    return TUNE(incast(), effort=0.2)


@pytest.fixture
def made_small(monkeypatch, tmp_path):
    """Every file is one small incast, and every call that `tune` would take gets one answer."""

    def tune(*arguments, **named):
        inspect.signature(TUNE).bind(*arguments, **named)
        return tuned()

    scenario = incast().replace(phases=[(1.0, incast().traffic)])
    monkeypatch.setattr(difffabric, "load", lambda *_, **__: scenario)
    monkeypatch.setattr(difffabric, "tune", tune)
    monkeypatch.chdir(tmp_path)


def script(monkeypatch, name, arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")


def test_every_script_is_listed():
    scripts = {each.stem for each in FOLDER.glob("*.py") if not each.stem.startswith("sync_")}
    assert scripts == {*WHOLE, *STARTED, *IMPORTED}


@pytest.mark.usefixtures("made_small")
@pytest.mark.parametrize("name", sorted(WHOLE.keys() - {"reader_growth"}))
def test_it_runs_to_its_end_on_a_small_scenario(monkeypatch, capsys, name):
    arguments, last_words = WHOLE[name]
    script(monkeypatch, name, arguments)
    assert last_words in capsys.readouterr().out


def test_a_readers_growth_is_measured_in_processes_of_its_own():
    arguments, last_words = WHOLE["reader_growth"]
    printed = (
        import_module("benchmark_process").python(FOLDER / "reader_growth.py", arguments).printed
    )
    assert last_words.encode() in printed


@pytest.mark.parametrize("name", sorted(STARTED))
def test_it_gets_as_far_as_its_help(monkeypatch, capsys, name):
    with pytest.raises(SystemExit, match="0"):
        script(monkeypatch, name, "--help")
    assert capsys.readouterr().out.startswith("usage:")


@pytest.mark.parametrize("name", sorted(IMPORTED))
def test_it_imports_and_says_what_it_is_for(name):
    assert import_module(name).__doc__


@pytest.mark.usefixtures("made_small")
def test_the_benchmarks_probes_give_figures(monkeypatch):
    probes = import_module("benchmark_probes")
    monkeypatch.setattr(probes, "SETTINGS", 2)
    found = probes.sweep("any") | probes.wide("any", 1) | probes.a_step("any") | probes.whole("any")
    assert found["repeats"] and found["messages"] == 4
    assert np.isfinite([*json.loads(json.dumps(found, default=float)).values()]).all()


def test_a_planted_slow_link_is_named():
    assert import_module("diagnosis_planted").named_first("slow link", 100) == ("slow link", True)
