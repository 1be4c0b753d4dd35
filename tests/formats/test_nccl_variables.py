"""What each variable does is from NCCL 2.30's source: `graph/`, `init.cc`, `transport/nvls.cc`."""

import random

import numpy as np
import pytest
from format_support import nccl_output

from difffabric import InputError, load
from difffabric.calibration.forecast import Forecaster
from difffabric.errors import InputWarning
from difffabric.fabric import gpu_cluster
from difffabric.formats.workloads.nccl_logs import read_measurements
from difffabric.formats.workloads.nccl_tests import read_evidence
from difffabric.traffic import Nccl
from difffabric.traffic.nccl import plan

pytestmark = pytest.mark.filterwarnings("error::difffabric.errors.InputWarning")

STAR = 'kind = "star"\nhosts = 4\nspeed = "400G"'
SERVERS = 'kind = "gpu-cluster"\nservers = 2'
REDUCE, GATHER, EXCHANGE = (
    f'kind = "{kind}"\nsize = "64 MB"' for kind in ("all-reduce", "all-gather", "all-to-all")
)
SEND = 'kind = "send"\nsrc = 0\ndst = 1\nsize = "8 MB"'
INCAST = 'kind = "incast"\nsize = "8 MB"'
JOB = 'kind = "training"\nlayers = 1\nhidden = 256\nsequence = 256'
KIB, GIB = 2**10, 2**30


@pytest.fixture
def sent(tmp_path):
    def sent(variables="", table=REDUCE, fabric=STAR, **options):
        path = tmp_path / "cluster.toml"
        path.write_text(
            f"format_version = 2\n[fabric]\n{fabric}\n[[traffic]]\n{table}\n[nccl]\n{variables}"
        )
        traffic = load(path, **options).traffic
        columns = ("src", "dst", "bytes", "gap_us", "queue_pair", "window_bytes")
        return np.array([getattr(traffic, each) for each in columns]).tolist()

    return sent


@pytest.mark.parametrize(
    ("written", "meant", "table"),
    [
        ("NCCL_MAX_NRINGS = 1", "NCCL_MAX_NCHANNELS = 1", REDUCE),
        ("NCCL_MIN_NRINGS = 16", "NCCL_MIN_NCHANNELS = 16", REDUCE),
        ("NCCL_MAX_NCHANNELS = 2\nNCCL_MAX_NRINGS = 1", "NCCL_MAX_NCHANNELS = 2", REDUCE),
        ("NCCL_MIN_CTAS = 16\nNCCL_MIN_NCHANNELS = 8", "NCCL_MIN_NCHANNELS = 16", REDUCE),
        ("NCCL_MIN_CTAS = 8\nNCCL_MIN_NCHANNELS = 16", "NCCL_MIN_NCHANNELS = 16", REDUCE),
        ("NCCL_MAX_CTAS = 1\nNCCL_MAX_NCHANNELS = 2", "NCCL_MAX_NCHANNELS = 1", REDUCE),
        ("NCCL_MAX_NCHANNELS = 0", "NCCL_MAX_NCHANNELS = 1", REDUCE),
        ("NCCL_MIN_NCHANNELS = 500", "NCCL_MIN_NCHANNELS = 64", REDUCE),
        ('NCCL_BUFFSIZE = "0x10000"', 'buffsize = "64 KiB"', REDUCE),
        ('NCCL_ALGO = "Tree,CollnetDirect"', 'algo = "tree"', REDUCE),
        ('NCCL_ALGO = "allreduce:tree"', 'algo = "tree"', REDUCE),
        ('NCCL_ALGO = "tree;AllGather:pat"', 'algo = "pat"', GATHER),
        ('NCCL_PROTO = "Simple;allreduce:^LL128,Simple"', 'proto = "LL"', REDUCE),
        ("NCCL_MAX_P2P_NCHANNELS = 1", "NCCL_MAX_NCHANNELS = 1", EXCHANGE),
    ],
)
def test_a_variable_does_what_it_does_in_nccl(sent, written, meant, table):
    assert sent(written, table) == sent(meant, table) != sent("", table)


@pytest.mark.parametrize(
    ("written", "table", "fabric"),
    [
        ("NCCL_MIN_NCHANNELS = 0\nNCCL_MAX_NCHANNELS = 128\nNCCL_MAX_CTAS = 0", REDUCE, STAR),
        ("NCCL_MIN_P2P_NCHANNELS = 4\nNCCL_NET_SHARED_BUFFERS = 0", REDUCE, STAR),
        ('NCCL_ALGO = "allreduce:tree"\nNCCL_BUFFSIZE = -2', GATHER, STAR),
        ('NCCL_DEBUG = "INFO"\nNCCL_IB_GID_INDEX = 3\nNCCL_P2P_NVL_CHUNKSIZE = 1', REDUCE, SERVERS),
        ('NCCL_IB_DISABLE = 0\nNCCL_NET_GDR_LEVEL = "PHB"\nNCCL_IB_HCA = "mlx5"', REDUCE, SERVERS),
        ('NCCL_P2P_DISABLE = 1\nNCCL_CROSS_NIC = 1\nNCCL_IB_HCA = "mlx5_0"', REDUCE, STAR),
        ('NCCL_ALGO = "Ring"\nNCCL_IB_QPS_PER_CONNECTION = 1', INCAST, STAR),
    ],
)
def test_a_variable_that_cannot_bear_on_the_traffic_is_passed_over(sent, written, table, fabric):
    assert sent(written, table, fabric) == sent("", table, fabric)


def test_level_0_turns_pxn_off(sent):
    off = sent("NCCL_P2P_PXN_LEVEL = 0", EXCHANGE, SERVERS)
    assert off == sent("NCCL_PXN_DISABLE = 1", EXCHANGE, SERVERS) != sent("", EXCHANGE, SERVERS)


@pytest.mark.parametrize(
    ("name", "value", "table", "cause"),
    [
        ("NCCL_IB_DISABLE", 1, REDUCE, "other than RDMA"),
        ("NCCL_P2P_DISABLE", 1, REDUCE, "NVLink"),
        ("NCCL_COLLNET_ENABLE", 1, REDUCE, "in the switches"),
        ("NCCL_IB_HCA", '"=mlx5_0:1,mlx5_1:1"', REDUCE, "only 2 of a server's 8 NICs"),
        ("NCCL_NET_SHARED_BUFFERS", 0, EXCHANGE, "not modelled"),
        ("NCCL_IB_QPS_PER_CONNECTION", 8, INCAST, "none of this traffic .*`queue_pairs`"),
        ("NCCL_BUFFSIZE", 65536, SEND, "none of this traffic .*`in_flight`"),
    ],
)
def test_a_variable_that_is_not_followed_is_refused_or_ignored(sent, name, value, table, cause):
    with pytest.raises(InputError, match=f"{cause}.*--ignore {name}"):
        sent(f"{name} = {value}", table, SERVERS)
    with pytest.warns(InputWarning, match="Ignored as asked"):
        assert sent(f"{name} = {value}", table, SERVERS, ignore=name) == sent("", table, SERVERS)


def test_a_send_takes_nccls_queue_pairs_unless_it_has_its_own(sent):
    eight = "NCCL_IB_QPS_PER_CONNECTION = 8"
    assert sent(eight, SEND) == sent("", f"{SEND}\nqueue_pairs = 8") != sent("", SEND)
    assert sent(eight, f"{SEND}\nqueue_pairs = 1") == sent("", SEND)


def test_the_order_of_the_variables_changes_nothing(sent):
    lines = ["max_nrings = 1", "max_nchannels = 3", "p2p_pxn_level = 0", "pxn_disable = 0"]
    orders = ("\n".join(random.Random(seed).sample(lines, 4)) for seed in range(4))
    assert len({str(sent(each, EXCHANGE, SERVERS)) for each in orders}) == 1


def test_a_collective_with_no_algorithm_fails_as_in_nccl(sent):
    with pytest.raises(InputError, match=r"ncclInvalidUsage.*;allgather:ring"):
        sent('NCCL_ALGO = "Tree"', GATHER)
    assert (
        plan("all-reduce", 8, GIB, gpu_cluster(1), Nccl(algorithms=("tree",))).algorithm == "tree"
    )


@pytest.mark.parametrize(
    ("servers", "gbps", "options", "channels", "chunk_kib"),
    [
        (3, 400, {}, 16, 128),
        (4, 400, {}, 16, 64),
        (4, 400, {"max_ctas": 8, "nvls_tree_chunk_bytes": 128 * KIB}, 8, 128),
        (2, 400, {"gpu": "blackwell"}, 32, 64),
        (4, 400, {"gpu": "blackwell"}, 24, 64),
        (4, 400, {"gpu": "blackwell", "cpu": "grace"}, 24, 128),
        (4, 800, {"gpu": "blackwell"}, 24, 256),
        (4, 200, {"gpu": "blackwell"}, 32, 64),
    ],
)
def test_nvls_tree_has_nccls_channels_and_chunks(servers, gbps, options, channels, chunk_kib):
    nccl, fabric = Nccl(algorithms=("nvlstree",), **options), gpu_cluster(servers, gbps=gbps)
    planned = plan("all-reduce", 8 * servers, 8 * GIB, fabric, nccl)
    assert planned.channels == channels
    assert set(planned.connections.window_bytes) == {8 * chunk_kib * KIB}


def test_the_cpu_selects_nccls_constants():
    def planned(kind, size, **options):
        return plan(kind, 16, size, gpu_cluster(2), Nccl(**options))

    grace, x86 = (planned("all-to-all", GIB, gpu="blackwell", cpu=c) for c in ("grace", "intel"))
    assert (grace.connections.window_bytes == 2 * x86.connections.window_bytes).all()
    amd, intel = (planned("all-to-all", GIB, cpu=cpu) for cpu in ("amd", "intel"))
    assert amd.lead.us - intel.lead.us == pytest.approx(8 * 3)  # 6 us to post a send, for 3


@pytest.mark.parametrize(
    "line", ["context_parallel = 2", "cp = 4", "virtual_pipeline_parallel = 2", "recompute = true"]
)
def test_what_a_job_has_and_the_model_lacks_is_not_taken_for_a_slip(sent, line):
    with pytest.raises(InputError, match=f"is not modelled; pass --ignore {line.split()[0]} "):
        sent("", f"{JOB}\n{line}")
    assert sent("", f"{JOB}\ncontext_parallel = 1") == sent("", JOB)


def info(text):
    return f"node0:100:100 [0] NCCL INFO {text}\n"


def log_with(line):
    return nccl_output({2**26: 4000.0}, "all_reduce").replace("#   size", f"{line}#   size")


def test_each_test_has_the_variables_that_it_ran_with(tmp_path):
    (log := tmp_path / "log").write_text(
        "+ export NCCL_PROTO=Simple\n"
        + log_with(info("NCCL_MAX_NCHANNELS set by environment to 2."))
        + log_with(info("Try NCCL_IB_DISABLE=1"))
        + "mpirun -x NCCL_ALGO='ring;allreduce:tree' ./all_reduce_perf\n"
        + log_with("")
    )
    own = [{"NCCL_MAX_NCHANNELS": "2"}, {}, {"NCCL_ALGO": "ring;allreduce:tree"}]
    shown = [each.variables for each in read_measurements(log)]
    assert shown == [{"NCCL_PROTO": "Simple"} | each for each in own]


def test_a_log_is_played_and_forecast_under_its_own_variables(sent, tmp_path):
    (plain := tmp_path / "plain").write_text(log_with(""))
    (log := tmp_path / "log").write_text(log_with(info("NCCL_MAX_NRINGS set by environment to 1.")))
    assert sent(traffic=log) == sent("max_nchannels = 1", traffic=plain) != sent(traffic=plain)
    assert sent("max_nchannels = 2", traffic=log) == sent("max_nchannels = 2", traffic=plain)
    scenario, runs = read_evidence([log, plain], load(tmp_path / "cluster.toml"))
    assert [each.channels for each in Forecaster(scenario, scenario.nccl, runs).plans] == [1, 2]


def test_a_log_of_a_test_over_tcp_is_refused(sent, tmp_path):
    (log := tmp_path / "log").write_text(log_with(info("Using network Socket")))
    with pytest.raises(InputError, match="NCCL_NET=Socket"):
        sent(traffic=log)
