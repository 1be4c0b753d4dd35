import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
import typer.main
from cli_support import run
from format_support import CONFIG, FLOWS, ns3_folder

import difffabric
from difffabric import backend
from difffabric.cli import app, main, output
from difffabric.engine import compiling
from difffabric.formats.ns3.flows import read_fct
from difffabric.report import notebook, plots
from difffabric.report.canvas import png

LINE_BYTES_PER_US = 12_500


@pytest.fixture
def config(tmp_path):
    return ns3_folder(tmp_path)


@pytest.fixture
def recorded(config):
    return difffabric.simulate(difffabric.load(config), record=True, progress=lambda done: None)


@pytest.mark.slow
def test_every_output_tells_of_the_same_run(config, tmp_path):
    out = tmp_path / "run"
    printed = run("simulate", config, "--out", out, "--json").json
    assert printed["finished"]
    assert printed["completion_us"] == max(printed["finish_us"]) > 7e6 / LINE_BYTES_PER_US
    assert json.loads((out / "summary.json").read_text()).items() <= printed.items()
    messages, ports = (pd.read_csv(out / f"{name}.csv") for name in ("messages", "ports"))
    assert messages["finish_us"].tolist() == pytest.approx(printed["finish_us"])
    assert ports.set_index("port")["peak_kb"]["3>0"] == pytest.approx(printed["peak_queue_kb"])
    fct = read_fct(out / "fct.txt").sort_values("src")
    ends_us = (fct["start_ns"] + fct["fct_ns"] - 2e9) / 1000
    assert ends_us.tolist() == pytest.approx(printed["finish_us"], abs=0.01)
    assert (out / "run.png").read_bytes().startswith(b"\x89PNG")

    again = run("simulate", config, "--out", out)
    assert (again.code, again.out) == (2, "")
    assert "--force" in again.err


@pytest.mark.slow
def test_the_answer_comes_first_in_one_screen_with_its_spread_when_asked(config):
    arguments = "simulate", config, "--draws", 3
    lines, printed = run(*arguments).out.splitlines(), run(*arguments, "--json").json
    assert f"takes {printed['jobs'][0]['time_us']:.0f} us; over 3 ECMP draws" in lines[0]
    assert len(lines) <= 30 and max(map(len, lines)) <= 100
    scenario, (spread,) = difffabric.load(config), printed["spread"]
    times_us = [float(difffabric.simulate(scenario, seed=n).completion_us) for n in range(3)]
    assert spread["mean_us"] == pytest.approx(np.mean(times_us), rel=0.01)
    assert "The hottest ports" in run(*arguments, "--details").out


def test_notes_give_way_to_the_answer_on_a_full_screen(capsys):
    output.show_screen(
        ["answer"] * 20, [f"note {n} " + "word " * 30 for n in range(9)], "End.", False
    )
    lines = capsys.readouterr().out.splitlines()
    assert lines[:20] == ["answer"] * 20 and lines[21].startswith("- note 0")
    assert 29 <= len(lines) <= 30 and lines[-1].startswith("End. --details")


def test_the_docs_name_every_column(config, tmp_path, reference):
    manual = (reference.parent / "docs/formats.md").read_text()
    run("simulate", config, "--out", tmp_path / "run")
    columns = [column for path in tmp_path.glob("run/*.csv") for column in pd.read_csv(path)]
    assert columns
    assert [column for column in columns if f"`{column}`" not in manual] == []


def test_a_setting_is_a_preset_or_a_file(config, tmp_path):
    (tmp_path / "setting.toml").write_text('preset = "pfc-only"')
    by_name, by_file = (
        run("simulate", config, "--setting", each, "--json").json
        for each in ("pfc-only", tmp_path / "setting.toml")
    )
    assert by_name == by_file
    assert by_name["completion_us"] == pytest.approx(7e6 * 1.048 / LINE_BYTES_PER_US, rel=0.03)


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"config": CONFIG.replace("HAS_WIN 0", "HAS_WIN 1")}, "the window holds senders back"),
        ({"flows": FLOWS.replace("2.00001", "2.001")}, "no queue formed"),
    ],
)
def test_the_output_says_when_dcqcn_never_acted_and_why(tmp_path, files, why):
    outcome = run("simulate", ns3_folder(tmp_path, **files))
    assert outcome.code == 0
    assert "DCQCN never acted" in outcome.out
    assert why in outcome.out


def test_an_unfinished_run_is_explained_and_exits_with_1(config, tmp_path):
    (tmp_path / "messages.csv").write_text("id,src,dst,bytes\nbig,1,0,4e6\n=x,2,0,3e6\n")
    (path := tmp_path / "short.toml").write_text(
        '[fabric]\ntopology = "topology.txt"\nnic = "hpcc-ns3"\n'
        '[[traffic]]\nmessages = "messages.csv"\n[run]\ntime_limit = "100 us"\n'
    )
    outcome = run("simulate", path, "--json", "--out", tmp_path / "run")
    assert outcome.code == 1
    assert "messages big, =x had not finished" in outcome.err
    assert (outcome.json["finished"], outcome.json["cost_us"]) == (False, None)
    assert "\n'=x," in (tmp_path / "run/messages.csv").read_text()
    assert (tmp_path / "run/fct.txt").read_text() == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["incats"], "did you mean 'incast'"),
        (["incast", "--setting", "hpc"], "did you mean 'hpcc'"),
        (["incast", "--mode", "smoth"], "did you mean 'smooth'"),
        (["missing.toml"], "missing.toml: no such file"),
    ],
)
def test_a_users_mistake_is_one_line_and_exits_with_2(arguments, message):
    outcome = run("simulate", *arguments)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err


def test_a_long_run_logs_the_time_left_at_its_pace_since_compiling(monkeypatch, capsys):
    clock = iter([0, 50, 55, 70])
    monkeypatch.setattr(output, "time", type("Clock", (), {"monotonic": clock.__next__}))
    with output.progress("Simulating") as update:
        for done in (0.05, 0.1, 0.25):
            update(done)
    assert capsys.readouterr().err == "Simulating\nSimulating: 25%, about 0:01:15 left\n"


def test_an_example_is_listed_copied_and_never_replaced_unasked(tmp_path):
    assert "incast" in [row["name"] for row in run("examples", "--json").json["examples"]]
    assert run("examples", "incast", "--out", tmp_path).code == 0
    copy, bundled = difffabric.load(tmp_path / "incast.toml"), difffabric.load("incast")
    assert copy.traffic.bytes.tolist() == bundled.traffic.bytes.tolist()
    assert run("examples", "incast", "--out", tmp_path).code == 2


def test_the_command_readies_its_cache_before_it_loads_jax(tmp_path):
    script = (
        "import os, sys; from difffabric import backend; backend.prepare();"
        "print('jax' in sys.modules, os.environ['JAX_COMPILATION_CACHE_DIR'])"
    )
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=kept | {"XDG_CACHE_HOME": str(tmp_path)}, text=True
    )
    assert printed.split() == ["False", str(tmp_path / "difffabric/jax")]


def test_only_the_older_jax_gets_flags_and_the_users_own_stand():
    own = "--xla_cpu_use_fusion_emitters=true"
    assert backend.xla_flags(own, "0.12.1") == own
    assert len(backend.xla_flags("", "0.10.2").split()) == 2
    assert backend.xla_flags(own, "0.10.2").split() == [
        own,
        "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000000",
    ]


@pytest.mark.slow
def test_a_run_compiles_to_one_kernel_on_a_cpu():
    if jax.default_backend() != "cpu":
        pytest.skip("only a CPU has such kernels")
    scenario = difffabric.load("incast")
    run = jax.jit(lambda seed: difffabric.simulate(scenario, seed=seed).completion_us)
    loops = [line for line in run.lower(0).compile().as_text().splitlines() if "small_call" in line]
    assert any('/while"' in line and "while/body" not in line for line in loops)


@pytest.mark.parametrize("nested", [False, True])
def test_a_loop_with_a_long_reduction_calls_no_library(nested, tmp_path, monkeypatch):
    """Such a call would split the loop's kernel. Inside another program no option can be given."""
    options = compiling.options() | {"xla_dump_to": str(tmp_path)}
    monkeypatch.setattr(compiling, "options", lambda: options)
    largest = compiling.jit(lambda rows: rows.max(axis=0))
    assert (jax.jit(largest) if nested else largest)(np.eye(2, 20_000)).sum() == 2
    dumped = [path.read_text() for path in tmp_path.glob("*after_optimizations.txt")]
    assert bool(dumped) != nested and "ynn_fusion" not in "".join(dumped)


@pytest.mark.parametrize(
    "slope",
    [
        jax.grad,
        lambda f: jax.grad(lambda x: jax.vmap(f)(x[None])[0]),
        lambda f: lambda x: jax.linearize(f, x)[1](1.0),
    ],
    ids=["grad", "grad of vmap", "linearize"],
)
def test_a_program_with_options_can_be_differentiated_outside_any_jit(slope):
    assert slope(compiling.jit(lambda x: x * x))(jax.numpy.array(3.0)) == 6


def test_the_library_warns_where_jax_is_slow_without_flags(monkeypatch, recwarn):
    monkeypatch.setattr(jax, "__version__", "0.10.2")
    monkeypatch.setenv("XLA_FLAGS", backend.xla_flags("", "0.10.2"))
    compiling.options()
    assert not recwarn
    monkeypatch.delenv("XLA_FLAGS")
    with pytest.warns(UserWarning, match="use_cache"):
        compiling.options()


def test_the_commands_own_cache_drops_what_does_not_fit_though_it_has_no_time_of_use(tmp_path):
    script = """
from difffabric import backend
backend.MAX_CACHE_BYTES = 50_000
backend.prepare()
import jax
jax.jit(abs)(1.0)
"""
    (old := tmp_path / "difffabric/jax/old-cache").parent.mkdir(parents=True)
    old.write_bytes(bytes(50_000))
    kept = {k: v for k, v in os.environ.items() if "CACHE" not in k}
    more = {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    subprocess.run([sys.executable, "-c", script], env=kept | more, check=True)
    assert [each.name[:7] for each in old.parent.glob("*-cache")] == ["jit_abs"]


def test_a_results_picture_shows_its_own_figures(recorded):
    queues, _, _, finishes, _, hottest = recorded.plot().axes
    assert queues.lines[0].get_label() == "switch0>host0"
    peak_kb = float(recorded.peak_queue_kb)
    assert queues.lines[0].get_ydata().max() == pytest.approx(peak_kb, rel=0.05)
    assert finishes.lines[0].get_ydata().tolist() == [0, 50, 100]
    assert hottest.patches[0].get_width() == pytest.approx(peak_kb)


def test_a_scenarios_picture_shows_its_loads_and_keeps_its_name_as_text(config):
    figure = plots.plot_scenario(difffabric.load(config).replace(name=r"$\nope$"))
    wiring, matrix = figure.axes[:2]
    loads_ms = wiring.collections[0].get_array()
    np.testing.assert_allclose(loads_ms, np.array([3e6, 4e6, 7e6]) / LINE_BYTES_PER_US / 1000)
    assert matrix.images[0].get_array()[:, 0].tolist() == [0, 4, 3]
    assert png(figure, dpi=30).startswith(b"\x89PNG")


def test_a_settings_picture_shows_its_ramp_its_floor_and_the_recovery(config):
    setting = difffabric.load(config).setting.replace(min_rate_mbps=20_000)
    marking, answer = plots.plot_setting(setting).axes
    assert marking.lines[0].get_xydata()[1:3].tolist() == [[400, 0], [1600, 0.2]]
    rate_gbps = np.asarray(answer.lines[1].get_ydata())
    assert (rate_gbps.min(), rate_gbps[-1]) == pytest.approx((20, 100), rel=0.01)


def test_a_cell_shows_figures_and_keeps_names_as_text(recorded):
    scenario = recorded.scenario.replace(name="<b>A&B</b>", cautions=["<i>mind</i>"])
    html = notebook.scenario_html(scenario)
    assert "&lt;b&gt;A&amp;B" in html
    assert "&lt;i&gt;mind" in html
    assert "3 hosts at 100 Gb/s, 1 switch with 12 MiB" in html
    assert f"{recorded.peak_queue_kb:,.0f}" in notebook.result_html(recorded)
    by_speed = scenario.setting.replace(kmin_kb={"100G": 5, "400G": 9})
    assert "100G: 5, 400G: 9" in notebook.setting_html(by_speed)


def test_the_help_lists_every_command_once_under_a_purpose(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    listed = re.findall(r"(?m)^  ([a-z]+)  +[A-Z]", capsys.readouterr().out)
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)
