"""Traces are written here byte by byte, from the field numbers of the published schema."""

import gzip
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from difffabric import InputError, ignoring, load
from difffabric.errors import InputWarning
from difffabric.fabric import star
from difffabric.formats.workloads.chakra import read_trace
from difffabric.traffic import collective, iterations

METADATA, COMPUTE, SEND, RECEIVE, COLLECTIVE = 1, 4, 5, 6, 7
ALL_REDUCE, ALL_GATHER, BROADCAST = 0, 2, 5
FABRIC = star(4)


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    value = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(value)) + value


def attribute(name, value):
    if isinstance(value, list):
        return field(1, name) + field(28, field(1, bytes(value)))
    return field(1, name) + field({bool: 27, int: 9, str: 29}[value.__class__], value)


def node(id, type, after=(), us=0, name="op", inputs="", control=(), **attributes):
    return b"".join(
        [field(1, id) * bool(id), field(2, name), field(3, type), field(7, us)]
        + [field(4, b"".join(map(varint, control))), field(5, b"".join(map(varint, after)))]
        + [field(8, field(1, inputs))]
        + [field(10, attribute(*each)) for each in attributes.items()]
    )


def reduction(id, after=(), size=10**6, kind=ALL_REDUCE, **more):
    return node(id, COLLECTIVE, after, comm_type=kind, comm_size=size, **more)


def written(folder, *ranks, packed=False):
    for rank, nodes in enumerate(ranks):
        data = b"".join(varint(len(each)) + each for each in [field(1, "0.0.4"), *nodes])
        path = folder / f"job.{rank}.et{'.gz' * packed}"
        path.write_bytes(gzip.compress(data) if packed else data)
    return folder / "job"


def end_us(traffic):
    """With a network that takes no time."""
    return traffic.earliest_start_us(np.zeros(len(traffic))).max()


def labels(traffic):
    return [(each.kind, each.ranks, each.bytes) for each in traffic.collectives[:-1]]


@pytest.mark.parametrize("packed", [False, True])
def test_a_collective_waits_for_its_slowest_rank(tmp_path, packed):
    ranks = [
        [node(0, COMPUTE, us=us), reduction(1, [0]), node(2, COMPUTE, [1], us=50)]
        for us in (100, 700, 300)
    ]
    traffic = read_trace(written(tmp_path, *ranks, packed=packed), FABRIC).traffic
    alone = collective("all-reduce", 3, 1e6, FABRIC)
    assert traffic.bytes.sum() == alone.bytes.sum()
    assert end_us(traffic) == pytest.approx(700 + end_us(alone) + 50)
    assert iterations(traffic, np.zeros(len(traffic)))[0]["compute_us"] == 750


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 90), st.sets(st.integers(0, 39)))))
def test_any_graph_ends_when_a_plain_walk_of_it_does(tmp_path_factory, steps):
    network_us = end_us(collective("all-reduce", 2, 1000, FABRIC))
    nodes, ends_us, free_us = [], [], [0, 0, 0]  # the CPU, the GPU and the process group
    for id, (resource, us, after) in enumerate([(2, 0, ()), *steps]):
        after = [each for each in after if each < id]
        compute = node(id, COMPUTE, after, us, is_cpu_op=resource == 0)
        nodes.append(reduction(id, after, 1000) if resource == 2 else compute)
        start_us = max([free_us[resource], *(ends_us[each] for each in after)])
        free_us[resource] = start_us + (network_us if resource == 2 else us)
        ends_us.append(free_us[resource])
    path = written(tmp_path_factory.getbasetemp(), nodes, nodes)
    assert end_us(read_trace(path, FABRIC).traffic) == pytest.approx(max(ends_us))


def test_groups_come_from_pytorchs_list_or_from_who_uses_them(tmp_path):
    listing = """['[{"pg_name": "0", "ranks": []}, {"pg_name": "1", "ranks": [0, 2]}]']"""
    start = node(9, METADATA, name="## process_group:init ##", inputs=listing)
    ranks = [
        [start, reduction(1, pg_name="0"), reduction(2, [1], 500, ALL_GATHER, pg_name=name)]
        for name in ("1", "odd", "1", "odd")
    ]
    traffic = read_trace(written(tmp_path, *ranks), FABRIC).traffic
    assert labels(traffic) == [("all-reduce", 4, 1e6), *[("all-gather", 2, 1000)] * 2]
    gathers = traffic.crosses & (traffic.collective > 0)
    assert set((traffic.src + traffic.dst)[gathers]) == {0 + 2, 1 + 3}


def test_a_receive_waits_for_the_send_with_its_tag(tmp_path):
    sender = [
        node(0, SEND, comm_dst=1, comm_size=1000, comm_tag=8),
        node(1, COMPUTE, us=400),
        node(2, SEND, [1], comm_dst=1, comm_size=1000, comm_tag=7),
    ]
    receiver = [node(0, RECEIVE, comm_src=0, comm_tag=7), node(1, COMPUTE, [0], us=90)]
    traffic = read_trace(written(tmp_path, sender, receiver), FABRIC, [3, 1]).traffic
    assert set(zip(traffic.src[traffic.crosses], traffic.dst[traffic.crosses], strict=True)) == {
        (3, 1)
    }
    assert 490 < end_us(traffic) < 550


@pytest.mark.parametrize(
    ("name", "unsent"),
    [
        ("comm_dst", node(1, SEND, [0], us=5000, comm_size=1000)),
        ("comm_src", node(1, RECEIVE, [0], us=5000)),
        ("comm_type", node(1, COLLECTIVE, [0], us=5000, comm_size=1000)),
    ],
    ids=["send", "receive", "collective"],
)
def test_a_node_that_cannot_be_sent_is_refused_or_takes_its_recorded_time(tmp_path, name, unsent):
    path = written(tmp_path, *[[reduction(0), unsent]] * 2)
    with pytest.raises(InputError, match=f"would send nothing.*--ignore {name}"):
        read_trace(path, FABRIC)
    with ignoring(name), pytest.warns(InputWarning, match="Ignored as asked"):
        assert end_us(read_trace(path, FABRIC).traffic) > 5000


def test_in_a_group_of_two_a_send_needs_no_peer(tmp_path):
    listing = """['[{"pg_name": "7", "ranks": [0, 2]}]']"""
    start = node(9, METADATA, name="## process_group:init ##", inputs=listing)
    ends = node(0, SEND, comm_size=1000, pg_name="7"), node(0, RECEIVE, pg_name="7")
    path = written(tmp_path, [start, ends[0]], [start], [start, ends[1]])
    assert pairs(read_trace(path, FABRIC).traffic) == {(0, 2)}


def pairs(traffic):
    return set(zip(traffic.src[traffic.crosses], traffic.dst[traffic.crosses], strict=True))


def test_stages_comm_group_is_a_process_group(tmp_path):
    path = written(tmp_path, *([reduction(0, comm_group=group)] for group in (0, 0, 2, 2)))
    assert pairs(read_trace(path, FABRIC).traffic) == {(0, 1), (1, 0), (2, 3), (3, 2)}


def test_one_file_does_not_say_who_is_in_its_groups(tmp_path):
    with pytest.raises(InputError, match="give every rank's file"):
        read_trace(written(tmp_path, [reduction(i, comm_group=i) for i in (1, 2)]), FABRIC)


def test_a_collective_keeps_to_its_involved_dimensions(tmp_path):
    def read(involved, **options):
        path = written(tmp_path, *[[reduction(0, involved_dim=involved)]] * 4)
        return read_trace(path, FABRIC, **options).traffic

    assert labels(read([True, True])) == [("all-reduce", 4, 1e6)]
    assert pairs(read([True, False], dimensions=[2, 2])) == {(0, 1), (1, 0), (2, 3), (3, 2)}
    assert pairs(read([False, True], dimensions=[2, 2])) == {(0, 2), (2, 0), (1, 3), (3, 1)}
    with pytest.raises(InputError, match=r"`dimensions`.*--ignore involved_dim"):
        read([True, False])


@pytest.mark.parametrize(("pytorchs", "waits_us"), [({}, 900), ({"rf_id": 1}, 0)])
def test_control_dependencies_order_the_work_but_in_pytorchs_traces(tmp_path, pytorchs, waits_us):
    nodes = [node(0, COMPUTE, us=900, **pytorchs), reduction(1, control=[0])]
    alone_us = end_us(collective("all-reduce", 2, 1e6, FABRIC))
    took_us = end_us(read_trace(written(tmp_path, nodes, nodes), FABRIC).traffic)
    assert took_us == pytest.approx(max(900, waits_us + alone_us))


@pytest.mark.parametrize(("key", "compute_us"), [("", 15_007), ("tflops = 100", 60_007)])
def test_computation_with_no_time_takes_that_of_its_operations(tmp_path, key, compute_us):
    counted, timed = node(0, COMPUTE, num_ops=6 * 10**12), node(1, COMPUTE, us=7, num_ops=10**12)
    written(tmp_path, *[[counted, timed, reduction(2, [1])]] * 2)
    path = tmp_path / "cluster.toml"
    path.write_text(f'[fabric]\nkind = "star"\nhosts = 2\n[[traffic]]\nchakra = "job"\n{key}')
    assert load(path).traffic.collectives[-1].compute_us == pytest.approx(compute_us)


@given(st.permutations(range(4)))
def test_the_order_of_the_nodes_changes_nothing(tmp_path_factory, order):
    nodes = [
        node(0, COMPUTE, us=70),
        node(1, COMPUTE, us=900),
        reduction(2, [0]),
        reduction(3, size=8),
    ]
    ends_us = [
        end_us(read_trace(written(tmp_path_factory.getbasetemp(), nodes, other), FABRIC).traffic)
        for other in (nodes, [nodes[i] for i in order])
    ]
    assert ends_us[0] == ends_us[1]


def test_a_scenario_or_the_traffic_option_names_a_trace(tmp_path):
    written(tmp_path, *[[reduction(0)]] * 2)
    path = tmp_path / "cluster.toml"
    path.write_text(
        '[fabric]\nkind = "star"\nhosts = 4\n[[traffic]]\nchakra = "job"\nhosts = "2-3"'
    )
    assert set(load(path).traffic.src) == {2, 3}
    for given_as in (tmp_path / "job.1.et", tmp_path):
        assert labels(load(path, traffic=given_as).traffic) == [("all-reduce", 2, 1e6)]


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([[reduction(0)], [reduction(0, kind=BROADCAST)]], "is broadcast here, but all-reduce"),
        ([[reduction(0), reduction(1)], [reduction(0)]], "rank 0 runs 2 collectives"),
        ([[reduction(0, [1]), node(1, COMPUTE, [0])]] * 2, "in a circle"),
        ([[reduction(0), reduction(0)]] * 2, "two nodes have the id 0"),
        ([[reduction(0, size="1 MB")]] * 2, "needs a `comm_size`"),
        ([[node(0, SEND, comm_dst=1, comm_size=8)]], "names rank 1, which has no file"),
        ([[node(0, RECEIVE, comm_src=1)], [node(0, COMPUTE)]], "which sends it 0"),
        ([[node(0, COMPUTE, us=5)]] * 2, "nothing in the trace passes between two ranks"),
        ([[reduction(0, kind=40)]] * 2, "`comm_type` 40"),
        ([[reduction(0), node(1, 2, tensor_size=8)]] * 2, "--ignore MEM_LOAD_NODE"),
        ([[reduction(0)]] * 5, "5 ranks, but 4 hosts"),
        (
            [[reduction(0, pg_name=a), reduction(1, [0], pg_name=b)] for a, b in ("xy", "yx")],
            "the ranks deadlock",
        ),
    ],
)
def test_a_trace_that_cannot_run_is_refused_in_words(tmp_path, ranks, message):
    with pytest.raises(InputError, match=message):
        read_trace(written(tmp_path, *ranks), FABRIC)


def test_missing_and_damaged_files_are_named(tmp_path):
    path = written(tmp_path, *[[reduction(0), reduction(1)]] * 3)
    last = tmp_path / "job.2.et"
    last.write_bytes(last.read_bytes()[:-5])
    with pytest.raises(InputError, match=r"job\.2\.et: .*cut short after 1 nodes"):
        read_trace(path, FABRIC)
    (tmp_path / "job.1.et").unlink()
    with pytest.raises(InputError, match="a file for rank 2, but none for 1"):
        read_trace(path, FABRIC)


def test_too_many_nodes_are_refused_before_they_are_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr("difffabric.formats.workloads.chakra_files.MAX_NODES", 6)
    nodes = [node(id, COMPUTE, us=1, name="long" * 50) for id in range(2)] + [reduction(2)]
    assert len(labels(read_trace(written(tmp_path, nodes, nodes), FABRIC).traffic)) == 1
    with pytest.raises(InputError, match="over the limit of 6 nodes"):
        read_trace(written(tmp_path, [*nodes, b"no node"], nodes), FABRIC)


def test_real_traces_are_read(samples, tmp_path):
    with pytest.warns(InputWarning, match="each of 4 hosts runs its trace"):
        traffic = read_trace(samples / "chakra/pytorch.0.et.gz", FABRIC).traffic
    assert [kind for kind, *_ in labels(traffic)] == ["broadcast"] * 2 + ["all-reduce"] * 5
    with tarfile.open(samples / "chakra/all_to_all_4_ranks.tar.gz") as packed:
        packed.extractall(tmp_path, filter="data")
    assert labels(read_trace(tmp_path, FABRIC).traffic) == [("all-to-all", 4, 2**20)]
