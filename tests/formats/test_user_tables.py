"""Tables of messages, step times and settings, as people and difffabric itself write them."""

import numpy as np
import pandas as pd
import pytest
from format_support import nccl_output
from hypothesis import given, settings
from hypothesis import strategies as st

import difffabric
from difffabric import Setting
from difffabric.errors import InputError, InputWarning
from difffabric.formats.detect import Format, detect
from difffabric.formats.settings_table import read_settings
from difffabric.formats.sync.data import read_step_times
from difffabric.formats.text import csv_table
from difffabric.formats.workloads import messages
from difffabric.formats.workloads.messages import read_messages
from difffabric.tuning.objectives import FIGURES
from difffabric.writing import csv_text

pytestmark = pytest.mark.filterwarnings("error::difffabric.errors.InputWarning")

CABLES = """device,port,peer,peer_port,speed
leaf1,Ethernet0,gpu1,mlx5_0,100G
leaf1,Ethernet4,gpu2,mlx5_0,100G
leaf1,Ethernet8,gpu2,mlx5_1,100G
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def saved(text, name="table.csv"):
        (folder / name).write_text(text, "utf-8")
        return folder / name

    return saved


@pytest.fixture(scope="module")
def incast():
    return difffabric.load("incast")


def two_messages(heading, first, second):
    return f"src,dst,bytes,{heading}\n1,0,4000,{first}\n0,2,4000,{second}\n"


@pytest.mark.parametrize(
    "text",
    [
        two_messages("start_ms", 0, 1.6),
        two_messages("Start time (s)", "", 0.0016),
        two_messages("start_time", 0, "1.6 ms"),
        "from;to;size (kB);start_ns\n1;0;4;0\n0;2;4;1.600.000\n",
        "src;dst;bytes;start_us\n1;0;4.000,0;0\n0;2;4.000;1.600\n",
        "src;dst;bytes;start_us;gap_us\n1;0;4000;0;1.000.000\n0;2;4000;1.600;0\n",
        "# src dst bytes start_us\n1 0 4000 0 # the first\n#3 0 5 0\n0 2 4000 1600\n",
        "|src|dst|bytes|start_us|\n|---|---|---|---|\n|1|0|4000|0|\n|0|2|4000|1600|\n",
    ],
)
def test_times_and_sizes_have_the_units_and_marks_of_their_table(saved, text):
    assert detect(saved(text)) is Format.MESSAGES
    traffic = read_messages(saved(text))
    assert traffic.start_us == pytest.approx([0, 1600]) and traffic.bytes.tolist() == [4000, 4000]


def test_a_point_among_semicolons_with_nothing_to_settle_it_is_refused(saved):
    with pytest.raises(InputError, match=r"line 2: start_us: '1\.600' can be read in two ways"):
        read_messages(saved("src;dst;bytes;start_us\n0;1;4000;1.600\n"))


@pytest.mark.parametrize(
    "text",
    [
        two_messages("depends_on", "", 0),
        two_messages("Dependencies", "[]", "[0]"),
        two_messages("after", "none", "0.0"),
        two_messages("name,waits_for", "push,-", "pull,push"),
        two_messages("msg_id,deps", "1,", "2,1"),
    ],
)
def test_waits_are_read_under_their_other_names(saved, text):
    traffic = read_messages(saved(text))
    assert [traffic.after(each).tolist() for each in (0, 1)] == [[], [0]]


@pytest.mark.parametrize(
    ("heading", "first", "second"),
    [
        ("start_time", 0, 5000),
        ("t0", 0, 5000),
        ("timestamp", "Mon 10:00", "Mon 10:01"),
        ("blockedBy", "", "a"),
        ("folgt", "", "a"),
        ("dscp", 26, 34),
        ("aftr", "", "x"),
    ],
)
def test_a_column_that_may_hold_a_time_or_a_wait_is_refused(saved, heading, first, second):
    path = saved(two_messages(f"id,{heading}", f"a,{first}", f"b,{second}"))
    with pytest.raises(InputError, match=f"--ignore {heading} "):
        read_messages(path)
    with pytest.warns(InputWarning, match="Ignored as asked"), difffabric.ignoring(heading):
        assert not read_messages(path).start_us.any()


@pytest.mark.parametrize("column", ["priority:3", "Notes:3", "team:vision", "wait:", "fct_us:9"])
def test_a_column_that_cannot_bear_is_passed_over(saved, column):
    heading, cell = column.split(":")
    assert len(read_messages(saved(two_messages(heading, cell, cell)))) == 2


def test_messages_name_hosts_and_switches_as_people_spell_them(saved):
    cables = saved(CABLES, "cables.csv")
    text = "src,dst,bytes,path\nGPU1,gpu2.example.com/MLX5_1,5,Leaf1\n1,gpu1/mlx5_0,5,\n"
    traffic = difffabric.load(cables, traffic=saved(text)).traffic
    assert (traffic.src.tolist(), traffic.dst.tolist(), traffic.path[0]) == ([0, 1], [2, 0], [4])
    with pytest.raises(InputError, match="line 2: dst: gpu2 has 2 hosts"):
        difffabric.load(cables, traffic=saved("src,dst,bytes\ngpu1,gpu2,5\n"))


def test_the_messages_that_simulate_writes_are_read(saved):
    given = {"id": ["=a", "b"], "src": [0, 1], "dst": [1, 0], "bytes": [312.125, 1000.0]}
    found = {"start_us": [0, 1.125], "finish_us": [5, np.inf], "ideal_us": 5, "slowdown": 1}
    names = {"job": "a", "sender": ["gpu1", "gpu2"], "receiver": ["gpu2", "gpu1"]}
    traffic = read_messages(saved(csv_text(pd.DataFrame(given | found | names))))
    assert (traffic.ids, traffic.src.tolist()) == (("=a", "b"), [0, 1])
    assert (traffic.bytes.tolist(), traffic.start_us[1]) == (given["bytes"], 1.125)


def test_commas_in_quotes_make_no_columns(saved):
    waits = ",".join(map(str, range(20_000)))
    text = "src,dst,bytes,after\n" + "0,1,5,\n" * 20_000 + f'0,1,5,"{waits}"'
    assert read_messages(saved(text)).after(20_000).tolist() == list(range(20_000))


def test_too_many_rows_are_refused_before_they_are_parsed(saved, monkeypatch):
    monkeypatch.setattr(messages, "MAX_MESSAGES", 3)
    assert len(read_messages(saved("src,dst,bytes\n" + "0,1,5\n" * 3))) == 3
    monkeypatch.delattr(csv_table, "_cells")
    with pytest.raises(InputError, match="over the limit of 3 rows"):
        read_messages(saved("src,dst,bytes\n" + "0,1,5\n" * 4))


def test_a_cell_of_several_lines_shifts_no_line_number(saved):
    with pytest.raises(InputError, match="line 4: bytes"):
        read_messages(saved('src,dst,bytes,note\n0,1,5,"a\nb"\n0,1,x,\n'))


STEPS = ["0,1,20", "0,2,21", "1,1,22", "1,2,60"]


@pytest.mark.parametrize(
    "text",
    [
        "worker,step_ms\n0,20\n#0,900\n0,21\n1,22\n1.0,60\n",
        "worker,step_ms\nbeta.example.com,22\nalpha,20\nAlpha,21\nBETA,60\n",
        "rank,time,loss,step_time_s\n0,171,2.5,0.02\n0,172,2.4,0.021\n1,171,2,0.022\n1,172,2,0.06\n",
        "node,rank,epoch,step,step_ms\na,0,2,1,21\na,0,1,2,20\nb,0,1,1,22\nb,0,1,2,60\n",
    ],
)
def test_step_times_are_by_worker_however_it_is_spelt(saved, text):
    assert read_step_times(saved(text)) == pytest.approx(np.array([[20, 21], [22, 60]]))


@pytest.mark.parametrize(
    "name", ["Average", "Avg.", "mean_all", "MAX", "StDev", "0 Total", "p99", "#N/A", "-", "TBD"]
)
@pytest.mark.parametrize(
    "row", ["worker,step_ms\n0,20\n{},30\n1,20", "step_ms,worker\n20,0\n30,{}"]
)
def test_totals_and_placeholders_are_no_workers(saved, row, name):
    with pytest.raises(InputError, match="line 3"):
        read_step_times(saved(row.format(name)))


@pytest.mark.parametrize("rows", ["0,20\n1,22", "gpu1,20\ngpu1,22"])
def test_a_word_below_numbered_workers_is_no_worker(saved, rows):
    with pytest.raises(InputError, match=r"line 4: .*row of totals"):
        read_step_times(saved(f"worker,step_ms\n{rows}\nGemiddelde,21\n"))


def test_a_name_is_one_worker_however_its_accents_are_encoded(saved):
    assert read_step_times(saved("worker,step_ms\nzo\u00e9,1\nzoe\u0301,2\n")).shape == (1, 2)


def shuffled(random, *lines):
    header, *rows = (line.split(",") for line in lines)
    random.shuffle(rows)
    places = random.sample(range(len(header)), len(header))
    return "\n".join(",".join(row[place] for place in places) for row in [header, *rows])


@settings(derandomize=True, max_examples=10, deadline=None)
@given(st.randoms(use_true_random=False))
def test_the_order_of_rows_and_columns_changes_nothing(saved, incast, random):
    steps = read_step_times(saved(shuffled(random, "worker,step,step_ms", *STEPS)))
    assert steps.tolist() == [[20, 21], [22, 60]]

    text = shuffled(random, "id,src,dst,bytes,after", "a,0,1,5,", "b,1,2,6,a", "c,2,0,7,a b")
    sent = read_messages(saved(text))
    assert {
        name: (sent.src[row], sent.dst[row], sent.bytes[row], {*map(sent.name, sent.after(row))})
        for row, name in enumerate(sent.ids)
    } == {"a": (0, 1, 5, set()), "b": (1, 2, 6, {"a"}), "c": (2, 0, 7, {"a", "b"})}

    read = read_settings(saved(shuffled(random, "name,pmax,g", "a,0.5,", "b,,0.25")), incast)
    assert read == {"a": incast.setting.replace(pmax=0.5), "b": incast.setting.replace(g=0.25)}


def test_a_sweeps_table_gives_each_of_its_settings_once(saved, incast):
    header = "setting,g,kmin_kb.tier 1,kmin_kb,seed,cost_us,job:a,finished,status,format_version\n"
    points = ("now,0.25,100.0,", "hpcc,0.25,,50.0", "hpcc,0.5,,50.0")
    rows = [f"{point},{seed},{seed}7.5,inf,True,finished,1" for point in points for seed in (0, 1)]
    current = incast.setting.to_dict()
    assert read_settings(saved(header + "\n".join(rows)), incast) == {
        "now": Setting.from_dict(current | {"g": 0.25, "kmin_kb": {"tier 1": 100}}),
        "hpcc 1": Setting.from_dict(current | {"g": 0.25, "kmin_kb": 50}),
        "hpcc 2": Setting.from_dict(current | {"g": 0.5, "kmin_kb": 50}),
    }


def test_a_tunings_history_and_front_are_tables_of_settings(saved, incast):
    history = {"stage": "descent", "start": 1, "step": 2, "runs": 3, "gradients": 4, "seconds": 0.5}
    history |= {"loss": 0.9, "within_limits": True}
    front = {"name": "", "on_front": True, "other_traffic": 0.1, "safe": False}
    for outcome in (history, front | dict.fromkeys(FIGURES, 1.5)):
        path = saved(csv_text(pd.DataFrame([outcome | incast.setting.to_dict()])))
        assert read_settings(path, incast) == {"line 2": incast.setting}


def test_a_table_of_settings_takes_units_and_laws(saved, incast):
    read = read_settings(saved("name,law,pmax,kmax_kb\na,,20%,1.5 MB\nb,dctcp,,\n"), incast)
    assert read["a"] == incast.setting.replace(pmax=0.2, kmax_kb=1500) and read["b"].law == "dctcp"


@pytest.mark.parametrize("column", ["buffer_mib:4", "kmin_bytes:9", "preset:hpcc", "dcqcn:off"])
def test_a_column_that_may_be_a_knob_is_refused(saved, incast, column):
    heading, cell = column.split(":")
    with pytest.raises(InputError, match=f"--ignore {heading} "):
        read_settings(saved(f"pmax,{heading}\n0.5,{cell}\n"), incast)


@pytest.mark.parametrize(
    "line", ["Collecting a package", '{"step": 1}', "[setting] remote port 22", "MIN_RATE 5", "7"]
)
def test_nccl_tests_output_is_found_after_any_preamble(saved, line):
    log = f"{line}\n" * (300_000 // len(line)) + nccl_output({1024: 10.0})
    assert detect(saved(log, "job.log")) is Format.NCCL


@pytest.mark.parametrize(("written", "share"), [("1/4", 0.25), ("25%", 0.25), ("2/1", 2)])
def test_pfcs_share_is_written_as_any_share_is(saved, written, share):
    text = f"""
    fabric = {{kind = "star", hosts = 2, pfc = {{share = "{written}"}}}}
    traffic = [{{kind = "incast", size = "1 MB"}}]
    """
    assert difffabric.load(saved(text, "s.toml")).fabric.pfc.share == share


def test_a_table_of_too_many_settings_is_refused(saved, monkeypatch):
    monkeypatch.setattr("difffabric.formats.settings_table.MAX_ROWS", 2)
    with pytest.raises(InputError, match="over the limit of 2 rows"):
        read_settings(saved("kmin_kb\n100\n200\n300\n"), difffabric.load("incast"))
