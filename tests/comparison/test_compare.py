import numpy as np
import pandas as pd
import pytest
from cli_support import run
from scipy import stats
from small import INCAST_TOML, incast

import difffabric
from difffabric import InputError
from difffabric.cli.compare import parse_vary
from difffabric.comparison.outcome import summarized
from difffabric.comparison.variants import variants_of

TWO_JOBS = """
[fabric]
kind = "leaf-spine"
leaves = 2
Hosts-Per-Leaf = 4
oversubscription = 1

[[traffic]]
name = "Ring"
kind = "permutation"
hosts = "0-3"
size = "1 MB"

[[traffic]]
name = "other"
kind = "permutation"
hosts = "4-7"
size = "1 MB"
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "two.toml").write_text(TWO_JOBS)
    return path


def second(source, key, *values):
    return variants_of(source, {key: values})[1].scenario


def table_of(**times_us):
    runs = [
        {"variant": name, "job": "job", "time_us": time_us, "queue_delay_us": 0, "paused_us": 0}
        | {"dropped_share": 0}
        for name, times in times_us.items()
        for time_us in times
    ]
    return summarized(pd.DataFrame(runs)).set_index("variant")


def test_any_key_of_a_file_can_be_varied(file):
    assert len(second(file, "oversubscription", 1, 2).fabric.uplinks) == 4
    assert len(second(file, "fabric.hosts_per_leaf", 4, 6).fabric.hosts) == 12
    assert len(second(file, "queue_pairs", 1, 3).traffic) == 24
    assert second(file, "nic.payload", "4096 B", "1024 B").nic.payload_bytes == 1024
    moved = second(file, "traffic.ring.hosts", "0-3", "0-6 every 2").traffic
    assert moved.src.tolist() == [0, 2, 4, 6, 4, 5, 6, 7]
    assert second(file, "traffic.2.size", "1 MB", "3 MB").traffic.bytes.sum() == 16e6


def test_laws_knobs_and_links_can_be_varied_on_any_scenario(file):
    scenario = difffabric.load(file)
    variants = variants_of(scenario, {"ai_mbps": ["1 Gbps"], "law": ["dcqcn", "hpcc"]})
    assert [each.name for each in variants] == [
        f"ai_mbps=1 Gbps, law={x}" for x in ("dcqcn", "hpcc")
    ]
    assert [each.scenario.setting.ai_mbps for each in variants] == [1000, 1000]
    assert [each.scenario.nic.header_bytes for each in variants] == [82, 124]
    (change,) = second(scenario, "link.leaf0:spine1", 1, "25% at 2 ms").fabric.schedule
    ends = {scenario.fabric.node_names[node] for node in scenario.fabric.ends[change.links[0]]}
    assert (ends, change.at_us, change.share) == ({"leaf0", "spine1"}, 2000, 0.25)


@pytest.mark.parametrize(
    ("vary", "words"),
    [
        ({}, "takes 2 to 64 variants, not 1"),
        ({"law": ["dcqcn", "hppc"]}, "law=hppc: .*did you mean 'hpcc'"),
        ({"law": ["dcqcn", "hpcc"], "g": [0.1]}, "g is no knob of HPCC"),
        ({"fabric.leafs": [2, 4]}, "did you mean 'leaves'"),
        ({"traffic.rung.size": [1, 2]}, "did you mean 'ring'"),
        ({"speed_of_light": [1, 2]}, "write it with its table"),
        ({"link.0:1": [1, 0]}, "no link joins 0 and 1"),
        ({"uplink.9": [1, 0]}, "has 8 links between switches"),
        ({"uplink.1": [1, 2]}, "a share from 0 to 1"),
        ({"tuned": ["no", "maybe"]}, "yes or no"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(file, vary, words):
    with pytest.raises(InputError, match=words):
        difffabric.compare(file, vary)


def test_values_on_the_command_line_keep_their_units_and_quoted_commas():
    texts = ["a=1,2.5", "b=1 MB, 2 MB", 'c="0-3,8","4-7"', "d=[0,1],[2,3]", "e=100%,0"]
    assert [*parse_vary(texts).values()] == [
        [1, 2.5],
        ["1 MB", "2 MB"],
        ["0-3,8", "4-7"],
        [[0, 1], [2, 3]],
        ["100%", 0],
    ]


def test_intervals_are_students_and_changes_are_paired():
    before = np.array([100, 140, 90, 170, 120.0])
    after = before - [9, 11, 10, 12, 8]
    row = table_of(before=before, after=after).loc["after"]
    own = stats.ttest_1samp(after, 0).confidence_interval()
    paired = stats.ttest_rel(after, before).confidence_interval()
    assert (row.low_us, row.high_us) == pytest.approx(own)
    assert (row.least, row.most) == pytest.approx(np.divide(paired, before.mean()))
    assert row.verdict == "faster"


def test_noise_is_seldom_called_a_difference_however_many_variants_there_are():
    random, fooled = np.random.default_rng(0), 0
    for _ in range(60):
        table = table_of(**{name: random.normal(100, 10, 8) for name in "abcdefghij"})
        fooled += table["verdict"].isin(["faster", "slower"]).any()
    assert fooled <= 6  # uncorrected, it would be about 17


def test_a_steady_but_tiny_change_and_an_unfinished_run_are_named():
    table = table_of(a=[100, 100], b=[99.5, 99.5], c=[90, np.inf], d=[103, 103])
    assert table["verdict"].tolist() == ["baseline", "within noise", "did not finish", "slower"]


@pytest.mark.slow
def test_a_link_at_half_speed_doubles_the_time_of_a_job_that_it_limits():
    scenario = incast().replace(setting="pfc-only")
    comparison = difffabric.compare(scenario, {"link.0:5": ["100%", "50%"]}, seeds=2)
    assert comparison.table["time_us"][0] == pytest.approx(8e6 * 1.048 / 12_500, rel=0.02)
    assert comparison.table["change"][1] == pytest.approx(1, abs=0.02)
    assert "slower" in repr(comparison)


def test_the_command_writes_a_table_and_a_picture_and_explains_a_stuck_run(tmp_path):
    (path := tmp_path / "incast.toml").write_text(INCAST_TOML + '[run]\ntime_limit = "5 ms"\n')
    out, options = tmp_path / "out", ("--vary", "link.0:5=100%,1%", "--seeds", 2)
    outcome = run("compare", path, *options, "--out", out, "--json")
    assert outcome.code == 1
    assert [row["verdict"] for row in outcome.json["table"]] == ["baseline", "did not finish"]
    assert outcome.json["notes"][0].startswith("link.0:5=1%: ")
    assert len(pd.read_csv(out / "runs.csv")) == 4
    assert (out / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert run("compare", path, *options, "--out", out).code == 2


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([340, 3300, 340, 340, 3300, 340, 340, 3300], [170] * 8),
        ([200, 200, 200, 200, 200, 200, 200, 90_000], [170] * 8),
        ([340, 340, 3300, 340], [170] * 4),
        ([100, 200, 300, 400, 500, 600, 700, 90_000], [90, 180, 270, 360, 450, 540, 630, 800]),
    ],
)
def test_a_win_in_every_draw_is_no_noise_however_much_the_loser_varies(before, after):
    won = table_of(before=before, after=after).loc["after"]
    assert won.verdict == "faster" and -1 <= won.least <= won.change <= won.most < 0
    assert table_of(before=after, after=before)["verdict"]["after"] == "slower"


def test_a_win_in_every_one_of_three_draws_may_be_chance():
    assert table_of(a=[340, 3300, 340], b=[170] * 3)["verdict"]["b"] == "within noise"
