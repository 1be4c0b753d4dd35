import json

import pytest
from format_support import SAVED, TOPOLOGY, nccl_output
from hypothesis import given
from hypothesis import strategies as st

from difffabric import InputError, ignoring, load
from difffabric.errors import InputWarning
from difffabric.fabric.builders import gpu_cluster, star
from difffabric.formats.workloads.nccl_logs import read_measurements
from difffabric.formats.workloads.nccl_tests import hosts_of, read_nccl_traffic

TIMES_US = {1024: 21.5, 2**20: 130.25, 2**27: 9000.0}
KINDS = {
    "all_reduce": "all-reduce",
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "alltoall": "all-to-all",
}


def read(folder, content):
    (folder / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_measurements(folder / "log")


def times(measurements):
    return {each.bytes: each.time_us for each in measurements}


@given(
    st.dictionaries(st.integers(1, 2**34), st.integers(100, 10**8), min_size=1, max_size=6),
    st.sampled_from(list(KINDS)),
    st.sampled_from(list(SAVED)),
)
def test_any_output_reads_back(tmp_path_factory, hundredths, kind, saved):
    times_us = {size: each / 100 for size, each in hundredths.items()}
    found = read(tmp_path_factory.getbasetemp(), SAVED[saved](nccl_output(times_us, kind)))
    assert times(found) == times_us
    assert {each.kind for each in found} == {KINDS[kind]}


@pytest.mark.parametrize("kind", KINDS)
def test_older_versions_give_the_collective_away_by_their_columns(tmp_path, kind):
    text = nccl_output(TIMES_US, kind, named=False, in_place="N/A" if kind == "alltoall" else "0")
    assert read(tmp_path, text)[0].kind == KINDS[kind]


def test_nccls_log_may_land_in_the_middle_of_a_row(tmp_path):
    log = "node0:100:100 [0] NCCL INFO Launch mode Parallel\n"
    text = log + nccl_output(TIMES_US).replace("-1    130.25", f"-1{log}    130.25")
    assert text.count(log) == 2
    assert times(read(tmp_path, text)) == TIMES_US


@pytest.mark.parametrize("inside", [False, True], ids=["before a row", "inside it too"])
@pytest.mark.parametrize(
    "prefix",
    [
        "[1,0]<stdout>:",
        " 0: ",
        "[0] ",
        "(head, rank=0, pid=2210) [1,0]<stdout>:",
        "2026-01-29T18:02:19.123Z ",
        "[pod/launcher-x7/main] 12:00:01 ",
        "node1 | ",
    ],
)
def test_any_prefix_and_empty_sizes_are_passed_over(tmp_path, prefix, inside):
    text = nccl_output({0: 0.1} | TIMES_US).replace("  -1 ", "  -1 " + prefix * inside)
    lines = text.splitlines(keepends=True)
    assert times(read(tmp_path, "".join(prefix + line for line in lines))) == TIMES_US


@pytest.mark.parametrize(
    "dead",
    [
        nccl_output({}, "all_gather") + "node2: Test NCCL failure\n",
        nccl_output({}, named=False),
        nccl_output(TIMES_US).partition("21.50")[0] + "node0: Test CUDA failure\n",
    ],
    ids=["dead", "dead and unnamed", "dead in a row"],
)
def test_a_test_that_died_measured_nothing(tmp_path, dead):
    whole = nccl_output(TIMES_US, "all_reduce")
    for text in (dead + whole, whole + dead):
        found = read(tmp_path, text)
        assert [(each.kind, each.bytes) for each in found] == [("all-reduce", s) for s in TIMES_US]


def test_the_sizes_before_a_test_died_are_kept(tmp_path):
    found = read(tmp_path, nccl_output(TIMES_US).partition("9000.00")[0])
    assert list(times(found)) == [1024, 2**20]


@pytest.mark.parametrize(
    ("other", "name", "left"),
    [
        (nccl_output(TIMES_US, "hypercube"), "hypercube_perf", 3),
        (nccl_output(TIMES_US).replace("root   time", "root   cputime"), "cputime", 3),
        (nccl_output(TIMES_US).replace("130.25", "13", 1), "garbled-rows", 5),
    ],
    ids=["unknown", "CPU times", "garbled"],
)
def test_measurements_are_left_out_only_if_asked(tmp_path, other, name, left):
    text = nccl_output(TIMES_US, "all_reduce") + other
    with pytest.raises(InputError, match=f"--ignore {name}"):
        read(tmp_path, text)
    with ignoring(name), pytest.warns(InputWarning, match="Ignored as asked"):
        assert len(read(tmp_path, text)) == left


def test_a_jobs_own_output_may_come_first_at_any_length(tmp_path):
    (tmp_path / "net").write_text(TOPOLOGY)
    (log := tmp_path / "log").write_text("step done\n" * 40_000 + nccl_output(TIMES_US, ranks=3))
    assert len(load(tmp_path / "net", traffic=log).traffic.collectives) == 3


def with_row(row, ranks):
    return nccl_output({}, ranks=ranks, named=False) + row


def test_a_time_with_two_digits_is_refined_by_the_bandwidth(tmp_path):
    row = "17179869184 1073741824 double none -1 1.7e+07 1.04 0.52 0 1.6e+07 1.04 0.52 N/A"
    assert read(tmp_path, with_row(row, 2))[0].time_us == pytest.approx(2**34 / 1040)


@pytest.mark.parametrize(
    ("kind", "ranks", "row"),
    [
        ("all-to-all", 4, "4194304 262144 float 400 10.49 7.86 0e+00 400 10.49 7.86 1e+00"),
        ("all-gather", 4, "4194304 262144 float 400 10.49 7.86 0e+00 400 10.49 7.86 0e+00"),
        ("send-receive", 40, "5242880 1310720 float sum -1 385 13.62 13.62 0 385 13.62 13.62 N/A"),
        ("broadcast", 40, "5242880 1310720 float none 0 385 13.62 13.62 0 385 13.62 13.62 0"),
        ("reduce", 40, "5242880 1310720 float sum 0 385 13.62 13.62 0 385 13.62 13.62 0"),
        ("reduce-scatter", 40, "5242880 32768 float sum -1 385 13.62 13.28 0 385 13.62 13.28 0"),
        ("all-reduce", 2, "5242880 1310720 float sum -1 385 13.62 13.62 0 385 13.62 13.62 0"),
    ],
)
def test_an_unnamed_test_is_never_taken_for_another(tmp_path, kind, ranks, row):
    assert read(tmp_path, with_row(row, ranks))[0].kind == kind


def test_where_the_columns_leave_doubt_the_files_name_decides_or_it_is_refused(tmp_path):
    text = with_row("4194304 262144 float none -1 400 10.49 7.86 N/A 400 10.49 7.86 N/A", 4)
    with pytest.raises(InputError, match="does not say which collective"):
        read(tmp_path, text)
    (tmp_path / "AllToAll-run2.txt").write_text(text)
    assert read_measurements(tmp_path / "AllToAll-run2.txt")[0].kind == "all-to-all"


def test_the_json_report_is_read(tmp_path):
    half = {"time": 400.0, "alg_bw": 10.48576, "bus_bw": 10.48576, "nwrong": 0.0}
    row = {"size": 2**22, "count": 2**20, "type": "float", "redop": "sum", "root": "    -1"}
    report = {
        "args": ["./build/all_reduce_perf", "-J", "out.json"],
        "env": ["HOME=/root", "NCCL_ALGO=Ring"],
        "nccl_version": 22902,
        "config": {"devices": [{"rank": i, "hostname": f"n{i}"} for i in range(2)]},
        "results": [row | {"out_of_place": half, "in_place": half}],
    }
    (found,) = read(tmp_path, json.dumps(report))
    assert (found.kind, found.bytes, found.time_us) == ("all-reduce", 2**22, 400)
    assert found.variables == {"NCCL_ALGO": "Ring"}
    report["results"].insert(0, row | {"out_of_place": half | {"time": None}})
    with pytest.raises(InputError, match="--ignore garbled-rows"):
        read(tmp_path, json.dumps(report))


@pytest.mark.parametrize(("processes", "threads", "gpus"), [(2, 1, 8), (1, 1, 8), (3, 2, 2)])
def test_the_json_report_lists_only_each_processs_first_gpu(tmp_path, processes, threads, gpus):
    half = {"time": 400.0, "alg_bw": 10.48576, "bus_bw": 10.48576, "nwrong": 0.0}
    row = {"size": 2**22, "count": 2**20, "type": "float", "redop": "sum", "root": "    -1"}
    devices = [{"rank": i * threads * gpus, "hostname": f"n{i}"} for i in range(processes)]
    report = {
        "args": ["./build/all_reduce_perf"],
        "nccl_version": 22902,
        "config": {"nthreads": threads, "ngpus": gpus, "devices": devices[::-1]},
        "results": [row | {"out_of_place": half, "in_place": half}],
    }
    (found,) = read(tmp_path, json.dumps(report))
    assert found.ranks == tuple(
        (0, f"n{i}") for i in range(processes) for _ in range(threads * gpus)
    )


def test_a_real_log_is_read_whole(samples):
    found = read_measurements(samples / "nccl-tests/nccl_N10_G8.log")
    assert [each.kind for each in found[::10]] == [*KINDS.values(), "send-receive"]
    assert (len(found), len(found[0].ranks), found[-1].time_us) == (50, 80, 1_128_428)


def test_several_tests_can_share_a_file(tmp_path):
    found = read(tmp_path, nccl_output(TIMES_US) + nccl_output(TIMES_US, "all_reduce", ranks=8))
    assert [(each.kind, len(each.ranks)) for each in found[::3]] == [
        ("all-to-all", 4),
        ("all-reduce", 8),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (nccl_output(TIMES_US, "hypercube"), "hypercube_perf is not modelled"),
        (nccl_output(TIMES_US).replace("root   time", "root   cputime"), "without -C 1"),
        (nccl_output(TIMES_US).replace("Rank  1", "Rank  0"), "MPI=1"),
        (nccl_output(TIMES_US).replace("Rank  1", ""), "for every rank"),
        (nccl_output(TIMES_US).partition("21.50")[0], "cut short, at line 8"),
        (nccl_output({}), "no rows"),
    ],
)
def test_bad_output_is_refused_in_words(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_machines_become_the_fabrics_first_servers(tmp_path):
    ranks = read(tmp_path, nccl_output(TIMES_US, per_machine=2))[0].ranks
    assert hosts_of(ranks, gpu_cluster(3, gpus_per_server=4)).tolist() == [[0, 1, 4, 5]]
    with pytest.raises(InputError, match="4 ranks on 2 machines, which do not fit"):
        hosts_of(ranks, star(3))
    with pytest.raises(InputError, match="--ignore NVLink"):
        hosts_of(ranks, star(4))


def test_as_traffic_each_size_runs_once(tmp_path):
    (tmp_path / "log").write_text(nccl_output(TIMES_US))
    traffic = read_nccl_traffic(tmp_path / "log", star(4))
    assert [each.bytes for each in traffic.collectives] == list(TIMES_US)
    assert traffic.bytes.sum() == 3 * sum(TIMES_US)  # each of 4 ranks sends 3 quarters


def test_a_log_of_too_many_lines_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("difffabric.formats.workloads.nccl_logs.MAX_LINES", 5)
    with pytest.raises(InputError, match="log: the log is over the limit of 5 lines"):
        read(tmp_path, nccl_output(TIMES_US))
