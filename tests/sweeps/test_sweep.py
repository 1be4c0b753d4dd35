from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pytest
import small
from cli_support import run
from compiles import compilations

from difffabric import InputError, Scenario, Setting, Traffic, batch, load, simulate, sweep
from difffabric.control.law import RateLaw
from difffabric.control.laws import LAW_PRESETS
from difffabric.engine.build import build
from difffabric.engine.results import SCALARS
from difffabric.errors import InputWarning
from difffabric.fabric import CapacityChange, leaf_spine, star
from difffabric.formats.settings_table import read_settings
from difffabric.sweeps import running as sweeping
from difffabric.sweeps.axes import parse_grid, with_numbers
from difffabric.sweeps.plan import Plan

INCAST = small.incast()
FIGURES = list(SCALARS)


@pytest.fixture
def toml(tmp_path):
    (path := tmp_path / "incast.toml").write_text(small.INCAST_TOML)
    return path


def alone(scenario, setting=None, seed=0):
    result = simulate(scenario, setting, seed=seed)
    return pytest.approx([float(getattr(result, name)) for name in SCALARS], rel=1e-5)


@pytest.mark.slow
def test_each_row_is_the_run_that_simulate_makes():
    eager = INCAST.setting.replace(kmin_kb=20, kmax_kb=100)
    table = sweep(INCAST, [INCAST.setting, eager], seeds=3)
    assert table[["setting", "kmin_kb", "seed"]].to_numpy().tolist() == [
        [index, kmin_kb, seed] for index, kmin_kb in enumerate([400, 20]) for seed in range(3)
    ]
    for row in table.itertuples():
        setting = [INCAST.setting, eager][row.setting]
        assert table.loc[row.Index, FIGURES].tolist() == alone(INCAST, setting, row.seed)
    assert table["cost_us"].nunique() == 6


def test_settings_go_by_name_as_presets_or_as_changes():
    table = sweep(INCAST, {"a": "simai", "b": {"pmax": 1}}, seeds=[7]).set_index("setting")
    assert table.loc["a", FIGURES].tolist() == alone(INCAST, "simai", 7)
    assert table.loc["b", FIGURES].tolist() == alone(INCAST, INCAST.setting.replace(pmax=1), 7)


@pytest.mark.slow
def test_thresholds_by_group_mix_with_plain_ones_and_get_columns_of_their_own():
    by_speed = Setting.from_dict(INCAST.setting.to_dict() | {"kmin_kb": {"100G": 30}})
    table = sweep(INCAST, [by_speed, INCAST.setting], grid={"pmax": [0.5]})
    assert table["kmin_kb.100G"].tolist() == pytest.approx([30, np.nan], nan_ok=True)
    assert table.loc[0, FIGURES].tolist() == alone(
        INCAST, INCAST.setting.replace(kmin_kb=30, pmax=0.5)
    )
    assert table.loc[1, FIGURES].tolist() == alone(INCAST, INCAST.setting.replace(pmax=0.5))


def test_whole_results_come_on_request():
    result = sweep(INCAST, seeds=2, results=True)["result"][1]
    assert result.finish_us == pytest.approx(np.asarray(simulate(INCAST, seed=1).finish_us))
    assert result.messages()["src"].tolist() == [1, 2, 3, 4]


def test_a_grid_has_every_combination_but_those_with_kmin_above_kmax():
    with pytest.warns(InputWarning, match="1 of 4 points"):
        table = sweep(INCAST, grid={"kmin_kb": [10, 300], "kmax_kb": [100, 900]})
    assert table[["kmin_kb", "kmax_kb"]].to_numpy().tolist() == [[10, 100], [10, 900], [300, 900]]
    changed = INCAST.setting.replace(kmin_kb=10, kmax_kb=900)
    assert table.loc[1, FIGURES].tolist() == alone(INCAST, changed)


def test_samples_are_log_uniform_on_the_hardwares_grid_and_repeat():
    ranges = {"increase_timer_us": (10, 1000), "kmin_kb": None, "kmax_kb": None}
    table = sweep(small.incast(1e4), sample=ranges, draws=200)
    timers = table["increase_timer_us"]
    assert len(table) == 200
    assert timers.between(10, 1000).all() and (timers % 1 == 0).all()
    assert 0.4 < (timers < 100).mean() < 0.6
    assert (table["kmin_kb"] <= table["kmax_kb"]).all()
    again, other = (sweep(INCAST, sample=ranges, draws=3, draw_seed=seed) for seed in (0, 1))
    assert again["increase_timer_us"].tolist() == timers[:3].tolist()
    assert other["increase_timer_us"].tolist() != timers[:3].tolist()


def test_more_runs_and_other_numbers_compile_nothing():
    sweep(INCAST)
    with compilations() as seen:
        sweep(small.incast(3e6), ["simai", "pfc-only"], grid={"g": [0.1, 0.01]}, seeds=3)
    assert seen == []


@pytest.mark.slow
def test_fabric_numbers_give_the_runs_of_fabrics_built_that_way():
    grid = {"buffer_mib": [2, 32], "link_delay_us": [2], "bytes_scale": [1.5], "efficiency": [0.9]}
    table = sweep(INCAST, grid=grid)
    for row, mib in enumerate(grid["buffer_mib"]):
        built = small.incast(3e6, INCAST.nic.replace(efficiency=0.9))
        built = built.replace(fabric=star(5, delay_us=2, buffer_bytes=mib * 2**20))
        assert table.loc[row, FIGURES].tolist() == alone(built)
    assert table["paused_us"][0] > 0 == table["paused_us"][1]


def test_uplink_speed_and_hash_vary_alone():
    scenario = Scenario(leaf_spine(2, 2), Traffic.of(0, 2, 1e6))
    changed = with_numbers(scenario, {"uplink_gbps": 25, "ecmp_seed": 9})
    assert (changed.fabric.gbps == leaf_spine(2, 2, spines=2, uplink_gbps=25).gbps).all()
    assert changed.ecmp_seed == 9


def test_an_unfinished_run_has_its_reason_and_spoils_no_other():
    table = sweep(small.incast(limit_us=2000), grid={"bytes_scale": [0.1, 10]})
    assert table["finished"].tolist() == [True, False]
    assert np.isinf(table["cost_us"]).tolist() == [False, True]
    assert "time limit" in table["status"][1]


@pytest.mark.slow
def test_runs_that_need_more_slots_get_them():
    count = 150
    traffic = Traffic.of(1 + np.arange(count) % 4, 0, 2e4, start_us=10.0 * np.arange(count))
    outage = (CapacityChange(0, (0,), 0.0), CapacityChange(1600, (0,), 1.0))
    scenario = Scenario(star(5).replace(schedule=outage), traffic, "pfc-only", "hpcc-ns3")
    assert len(build(scenario).schedule.first) < count  # though all are in flight at 1,600 us
    table = sweep(scenario, seeds=2)
    drain_us = count * 2e4 * 1.048 / small.BYTES_PER_US
    assert table["completion_us"].tolist() == pytest.approx([1600 + drain_us] * 2, rel=0.01)


def test_chunks_change_no_row_and_progress_only_rises(monkeypatch):
    whole, seen = sweep(INCAST, seeds=7), []
    monkeypatch.setattr(sweeping, "CHUNK_BYTES", 1)
    pd.testing.assert_frame_equal(sweep(INCAST, seeds=7, progress=seen.append), whole)
    assert seen == pytest.approx(np.arange(1, 8) / 7)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"grid": {"kmin": [1]}}, "did you mean 'kmin_kb'"),
        ({"grid": {"pmax": [0.5, 20]}}, "outside its range"),
        ({"grid": {"pmax": []}}, "at least one value"),
        ({"grid": {"kmin_kb": [5000]}}, "above kmax_kb at every point"),
        ({"grid": {"buffer_mib": [32, 0.01]}}, "raise the buffer"),
        ({"grid": {"uplink_gbps": [10]}}, "no link joins two switches"),
        ({"grid": {"g": [0.1]}, "sample": ["g"]}, "both on the grid and sampled"),
        ({"sample": ["buffer_mib"]}, "no usual range"),
        ({"sample": {"pmax": (1, 0.1)}}, "a lowest and a highest"),
        ({"settings": {"kmin_kb": [1, 2]}}, "go in `grid`"),
        ({"settings": INCAST.setting.replace(g=[0.1, 0.2])}, "holds a batch"),
        ({"settings": []}, "empty"),
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": 10**9}, "the limit is"),
        ({"out": "rows.xlsx"}, "must end in .csv or .parquet"),
        ({"out": "rows.csv", "results": True}, "no whole results"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(options, words):
    with pytest.raises(InputError, match=words):
        sweep(INCAST, progress=pytest.fail, **options)


@pytest.mark.parametrize(("name", "read"), [("a.csv", pd.read_csv), ("a.parquet", pd.read_parquet)])
def test_the_file_holds_the_table_and_a_version_and_is_not_replaced_unasked(tmp_path, name, read):
    table = sweep(INCAST, ["hpcc", "simai"], seeds=2, out=tmp_path / name)
    pd.testing.assert_frame_equal(read(tmp_path / name), table.assign(format_version=1))
    assert [path.name for path in tmp_path.iterdir()] == [name]
    with pytest.raises(InputError, match="exists"):
        sweep(INCAST, out=tmp_path / name)
    sweep(INCAST, out=tmp_path / name, force=True)
    assert len(read(tmp_path / name)) == 1


@pytest.fixture
def interrupted(tmp_path, monkeypatch):
    """The file of a sweep of 12 seeds that was stopped half way."""

    def stop(done):
        if done > 0.6:
            raise KeyboardInterrupt

    monkeypatch.setattr(batch, "lanes", lambda: jax.local_devices()[:1] * 2)
    monkeypatch.setattr(sweeping, "CHUNK_BYTES", 1)
    with pytest.raises(KeyboardInterrupt):
        sweep(INCAST, seeds=12, out=tmp_path / "rows.csv", progress=stop)
    return tmp_path / "rows.csv"


@pytest.mark.parametrize(
    "other",
    [
        {"scenario": small.incast(3e6)},
        {"settings": {"current": "simai"}},
        {"seeds": range(1, 13)},
        {"grid": {"g": [0.1]}},
        {"mode": "classic"},
    ],
)
def test_another_sweeps_rows_are_neither_used_nor_lost(interrupted, other):
    before = sorted(interrupted.parent.rglob("*"))
    with pytest.raises(InputError, match="another sweep"):
        sweep(**{"scenario": INCAST, "seeds": 12} | other, out=interrupted)
    assert sorted(interrupted.parent.rglob("*")) == before


def test_a_sweep_does_not_go_on_once_a_job_is_renamed(tmp_path):
    def fingerprint(name):
        job = f'[[traffic]]\nkind = "incast"\nname = "{name}"\nsize = "1 MB"\n'
        (path := tmp_path / "s.toml").write_text(small.INCAST_TOML + job)
        return Plan.of(load(path), "sampled", None, 2, {}, {}, 1, 0).fingerprint()

    assert fingerprint("checkpoint") == fingerprint("checkpoint") != fingerprint("storage")


def test_a_sweep_goes_on_after_an_edit_to_its_law_only_if_that_changes_nothing():
    def fingerprint(rate):
        code = f"""
class State(NamedTuple):
    rate_mbps: jax.Array
def helper(feedback):
    return {rate}
class Law(RateLaw):
    def init(self, parameters, line_mbps):
        return State(line_mbps)
    def react(self, parameters, state, feedback):
        return State(helper(feedback))
"""
        exec(code, module := {"NamedTuple": NamedTuple, "jax": jax, "RateLaw": RateLaw})
        return Plan.of(INCAST, module["Law"](), None, 2, {}, {}, 1, 0).fingerprint()

    half = fingerprint("0.5 * feedback.line_mbps")
    assert half == fingerprint("0.5 * feedback.line_mbps  # a comment")
    assert half != fingerprint("0.25 * feedback.line_mbps")


def test_force_drops_another_sweeps_rows(interrupted):
    table = sweep(INCAST, "simai", seeds=12, out=interrupted, force=True)
    pd.testing.assert_frame_equal(table, sweep(INCAST, "simai", seeds=12))


def test_a_damaged_part_alone_is_run_again(interrupted):
    part, seen = min(interrupted.parent.glob("*.parts/*")), []
    part.write_bytes(part.read_bytes()[:100])
    with pytest.warns(InputWarning, match="damaged"):
        table = sweep(INCAST, seeds=12, out=interrupted, progress=seen.append)
    assert len(seen) == 12 - 6 + 2
    pd.testing.assert_frame_equal(table, sweep(INCAST, seeds=12))


def test_series_are_even_or_in_equal_ratios():
    grid = parse_grid(["g=0.001:0.1:3:log", "Kmin-KB = 100:300:3", "pmax=0.1, 0.125"])
    assert {name: values.tolist() for name, values in grid.items()} == {
        "g": [0.001, 0.01, 0.1],
        "kmin_kb": [100, 200, 300],
        "pmax": [0.1, 0.125],
    }


def test_a_table_of_settings_reads_as_a_spreadsheet_saved_it(tmp_path):
    (path := tmp_path / "s.csv").write_text("\ufeffName;PMAX;kmin_kb\r\nsoft;0,05;\r\n;;50\r\n")
    assert read_settings(path, INCAST) == {
        "soft": Setting.from_dict(INCAST.setting.to_dict() | {"pmax": 0.05}),
        "line 3": Setting.from_dict(INCAST.setting.to_dict() | {"kmin_kb": 50}),
    }


def test_the_command_gives_the_librarys_rows(toml, tmp_path):
    arguments = ["--setting", "hpcc", "--setting", "simai", "--grid", "pmax=0.1,1", "--seeds", 2]
    outcome = run("sweep", toml, *arguments, "--seed", 5, "--out", tmp_path / "out", "--json")
    expected = sweep(INCAST, ["hpcc", "simai"], grid={"pmax": [0.1, 1]}, seeds=[5, 6])
    assert outcome.json["runs"] == expected.to_dict("records")
    assert len(pd.read_csv(tmp_path / "out" / "sweep.csv")) == 8


def test_the_command_lists_the_cheapest_first(toml):
    means = sweep(INCAST, list(LAW_PRESETS["dcqcn"]), seeds=2).groupby("setting")["cost_us"].mean()
    lines = run("sweep", toml, "--setting", "presets", "--seeds", 2).out.strip().splitlines()
    assert lines[3].split()[0] == means.idxmin()
    assert float(lines[3].split()[-1].replace(",", "")) == pytest.approx(means.min(), rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--grid", "pmax"], "no values"),
        (["--grid", "pmax=0.1:1"], "no series"),
        (["--grid", "kmin_kb=1,000"], "thousands"),
        (["--grid", "pmax=0:1:3:log"], "above 0"),
        (["--grid", "pmax=1", "--grid", "pmax=0.5"], "twice"),
        (["--sample", "pmax=0.1,1"], "no range"),
        (["--setting", "hpc"], "did you mean 'hpcc'"),
        (["--join", "2/2@127.0.0.1:7700"], "ranks from 0"),
    ],
)
def test_the_command_explains_a_mistake(toml, arguments, words):
    outcome = run("sweep", toml, *arguments)
    assert outcome.code == 2
    assert words in outcome.err
