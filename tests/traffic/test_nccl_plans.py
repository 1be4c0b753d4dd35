"""Expected values are conservation laws, NCCL's documented sizes, and published times."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from difffabric import InputError, Scenario, Traffic, load
from difffabric.fabric import gpu_cluster, star
from difffabric.traffic import Nccl, TrainingJob, all_reduce, collective, parameter_server
from difffabric.traffic.nccl import KINDS, plan
from difffabric.traffic.nccl.direct import distances
from difffabric.traffic.workload import wire_us

CLUSTER = gpu_cluster(4)
MIB, GIB = 2**20, 2**30
RINGS = Nccl(algorithms=("ring",), protocols=("simple",))
HEAD = '[fabric]\nkind = "gpu-cluster"\nservers = 4\n'
JOB = """[[traffic]]
kind = "training"
layers = 2
hidden = 1024
sequence = 1024
tensor_parallel = 8
pipeline_parallel = 2
"""


def per_host(traffic, end):
    return np.bincount(end, traffic.bytes * traffic.crosses, minlength=4)[:4].tolist()


def pairs(traffic):
    return set(zip(traffic.src[traffic.crosses], traffic.dst[traffic.crosses], strict=True))


def queue_pairs(traffic):
    return len(
        np.unique(np.c_[traffic.src, traffic.dst, traffic.queue_pair][traffic.crosses], axis=0)
    )


def loaded(folder, text):
    (folder / "cluster.toml").write_text(text)
    return load(folder / "cluster.toml")


@pytest.mark.parametrize(
    ("kind", "sent", "received"),
    [
        ("all-reduce", [1.5] * 4, [1.5] * 4),
        ("all-gather", [0.75] * 4, [0.75] * 4),
        ("reduce-scatter", [0.75] * 4, [0.75] * 4),
        ("all-to-all", [0.75] * 4, [0.75] * 4),
        ("send-receive", [1] * 4, [1] * 4),
        ("broadcast", [1, 1, 1, 0], [0, 1, 1, 1]),
        ("reduce", [0, 1, 1, 1], [1, 0, 1, 1]),
        ("gather", [0, 0.25, 0.25, 0.25], [0.75, 0, 0, 0]),
        ("scatter", [0.75, 0, 0, 0], [0, 0.25, 0.25, 0.25]),
    ],
)
def test_each_rank_moves_its_share_of_the_buffer(kind, sent, received):
    traffic = collective(kind, 4, GIB, star(4), RINGS)
    assert per_host(traffic, traffic.src) == pytest.approx(np.multiply(sent, GIB))
    assert per_host(traffic, traffic.dst) == pytest.approx(np.multiply(received, GIB))


@pytest.mark.parametrize("kind", KINDS)
def test_every_size_has_a_bound_in_flight_and_takes_no_less_than_a_smaller_one(kind):
    times_us = []
    for size in (8, 2**12, MIB, 2**26, 2**32):
        planned = plan(kind, 32, size, CLUSTER, Nccl())
        traffic = planned.traffic(Nccl())
        assert traffic.generations and (traffic.window_bytes[traffic.crosses] > 0).all()
        times_us.append(planned.estimate(Nccl()).time_us(Nccl(), 1))
    assert times_us == sorted(times_us)


def test_a_large_ring_has_two_channels_on_each_nic_with_4_mib_in_flight():
    traffic = collective("all-reduce", 32, GIB, CLUSTER, RINGS)
    assert pairs(traffic) == {(gpu, (gpu + 8) % 32) for gpu in range(32)}
    assert queue_pairs(traffic) == 2 * 32
    assert set(traffic.window_bytes[traffic.crosses]) == {4 * MIB}


def test_small_sizes_take_a_tree_with_flags_and_large_ones_do_not():
    small, large = (plan("all-reduce", 32, size, CLUSTER, Nccl()) for size in (1024, 16 * GIB))
    assert (small.algorithm, small.protocol, small.channels) == ("tree", "ll", 1)
    assert small.connections.bytes.sum() == 2 * 3 * 2 * 1024  # up and down 3 edges, half flags
    assert (large.algorithm, large.protocol) == ("ring", "simple")


@pytest.mark.parametrize(("kind", "channels"), [("all-reduce", 16), ("all-to-all", 2)])
def test_a_bundle_keeps_its_connections_bytes_windows_and_order(kind, channels):
    nccl = Nccl(max_channels=channels, channels_per_peer=2)
    each, bundled = (collective(kind, 32, GIB, CLUSTER, nccl.replace(bundle=n)) for n in (1, 2))
    assert queue_pairs(bundled) < 0.6 * queue_pairs(each) and pairs(bundled) == pairs(each)
    assert len(bundled.generations) == len(each.generations) > 1
    for column in ("bytes", "window_bytes"):
        assert getattr(bundled, column).sum() == pytest.approx(getattr(each, column).sum())


def test_step_latency_is_paid_for_each_server_and_not_each_rank():
    slow = RINGS.replace(step_latency_us=100)
    planned = plan("all-gather", 32, 16 * MIB, CLUSTER, RINGS).estimate(RINGS)
    assert planned.time_us(slow, 1) - planned.time_us(RINGS, 1) == pytest.approx(3 * 100)


def test_rounds_go_by_triangular_numbers():
    assert distances(8).tolist() == [0, 1, 3, 6, 2, 7, 5, 4]
    assert distances(5).tolist() == [0, 1, 3, 2, 4]


def test_an_all_to_all_goes_in_waves_once_its_peers_outnumber_the_channels():
    fabric, few = gpu_cluster(8), Nccl(max_channels=2)
    assert not collective("all-to-all", 64, GIB, fabric).has_dependencies
    assert len(collective("all-to-all", 64, GIB, fabric, few).generations) == 8 / 2


def test_pxn_keeps_an_all_to_all_on_its_rails():
    for pxn in (True, False):
        traffic = collective("all-to-all", 32, GIB, CLUSTER, Nccl(pxn=pxn))
        assert all(src % 8 == dst % 8 for src, dst in pairs(traffic)) == pxn
        assert traffic.bytes.sum() == 24 * GIB


def test_with_no_fit_the_closed_form_is_near_published_times():
    table = pd.read_csv(Path(__file__).parents[2] / "experiments/data/public_nccl_tests.csv")
    factors = []
    for row in table[table["algorithm"].isna()][::3].itertuples():
        fabric, nccl = gpu_cluster(row.servers), Nccl(gpu=row.gpu)
        planned = plan(row.collective, fabric.hosts, row.bytes, fabric, nccl)
        factors.append(planned.estimate(nccl).time_us(nccl, 0.98) / row.measured_us)
    assert np.exp(np.median(abs(np.log(factors)))) < 1.25


@pytest.mark.parametrize("nics", [1, 2, 8])
def test_a_ring_shares_its_bytes_among_a_servers_nics(nics):
    fabric = gpu_cluster(3, nics_per_server=nics, gbps=200)
    plain = all_reduce(24, 256e6, fabric=fabric)
    for traffic in (plain, collective("all-reduce", 24, 256e6, fabric, RINGS)):
        assert wire_us(traffic, fabric) == pytest.approx(2 * 23 / 24 * 256e6 / nics / 25_000)


def test_a_gpu_with_no_nic_sends_by_its_neighbours():
    fabric = gpu_cluster(2, nics_per_server=2)
    traffic = Scenario(fabric, Traffic.of([1, 2, 7], [13, 13, 6], 1e6)).traffic
    assert (traffic.src.tolist(), traffic.dst.tolist()) == ([0, 0, 7], [12, 12, 6])
    assert queue_pairs(traffic) == 3
    with pytest.raises(InputError, match="must divide"):
        gpu_cluster(2, nics_per_server=3)


def test_a_worker_that_is_a_server_too_keeps_its_own_shard_off_the_network():
    traffic = parameter_server(4, [0, 1, 2, 3], 4e6)
    assert per_host(traffic, traffic.src) == [6e6] * 4


def test_version_1_stays_plain_unless_it_asks(tmp_path):
    table = '[[traffic]]\nkind = "all-reduce"\nsize = "1 GiB"\n'
    for text, bounded in (
        (HEAD + table, False),
        (HEAD + table + "nccl = true", True),
        (HEAD + "[nccl]\n" + table, True),
        ("format_version = 2\n" + HEAD + table, True),
        ("format_version = 2\n" + HEAD + table + "nccl = false", False),
    ):
        assert loaded(tmp_path, text).traffic.window_bytes.any() == bounded, text


def test_version_2_has_megatrons_fp32_gradients_and_whole_pipeline_sends(tmp_path):
    def sizes(version, more=""):
        scenario = loaded(tmp_path, f"format_version = {version}\n{HEAD}{JOB}{more}")
        found = {each.name: each.bytes for each in scenario.traffic.collectives}
        traffic = scenario.traffic
        sent = traffic.bytes[(traffic.src == 0) & (traffic.dst == 16)].sum()
        return found["training: data all-reduce"], sent

    parameters, activations = 12 * 1024**2 / 8, 2 * 1024 * 1024
    assert sizes(1) == (2 * parameters, activations / 8)
    assert sizes(2) == (4 * parameters, activations)
    assert sizes(2, "sequence_parallel = true")[1] == activations / 8


def test_a_job_in_python_has_the_defaults_of_version_2(tmp_path):
    shape = {"layers": 2, "hidden": 512, "sequence": 64, "tensor_parallel": 8}
    shape["pipeline_parallel"] = 2
    table = '[[traffic]]\nkind = "training"\n' + "".join(f"{k} = {v}\n" for k, v in shape.items())
    written = loaded(tmp_path, f"format_version = 2\n{HEAD}{table}")
    built = TrainingJob(**shape).on(written.fabric, nccl=Nccl())
    assert built.traffic.bytes.tolist() == written.traffic.bytes.tolist()


def test_a_jobs_phases_keep_its_connections():
    job = TrainingJob(layers=8, hidden=8192, sequence=4096, tensor_parallel=8)
    work = job.on(CLUSTER, nccl=RINGS, phase_us=500)
    (_, phase), *_ = work.phases
    assert wire_us(phase, CLUSTER) == pytest.approx(500)
    assert pairs(phase) == pairs(work.traffic) and queue_pairs(phase) == queue_pairs(work.traffic)


def test_the_table_takes_variables_as_users_set_them(tmp_path):
    variables = """[nccl]
NCCL_ALGO = "Ring"
NCCL_PROTO = "^LL,LL128"
NCCL_BUFFSIZE = 8388608
NCCL_MIN_NCHANNELS = "32"
ib_qps_per_connection = 2
NCCL_PXN_DISABLE = 1
NCCL_IB_HCA = "mlx5"
[[traffic]]
kind = "all-reduce"
size = "4 GiB"
"""
    scenario = loaded(tmp_path, HEAD + variables)
    wanted = RINGS.replace(buffer_bytes=8 * MIB, min_channels=32, queue_pairs=2, pxn=False)
    assert scenario.nccl == wanted
    assert queue_pairs(scenario.traffic) == 4 * 32 * 2
    assert scenario.traffic.window_bytes.max() == 8 * MIB / 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('NCCL_ALGO = "Rign"', "line 5: .*did you mean 'ring'"),
        ('NCCL_PROTO = "^LL,LL128,Simple"', "leaves no protocol"),
        ("NCCL_BUFSIZE = 1", "did you mean 'buffsize'"),
        ("ib_qps_per_connection = 500", "from 1 to 128"),
        ('algo = "ring"\nNCCL_ALGO = "tree"', "given twice"),
        ('gpu = "volta"', "unknown GPU"),
    ],
)
def test_a_bad_variable_is_refused_in_words(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, f"{HEAD}[nccl]\n{line}\n{JOB}")
