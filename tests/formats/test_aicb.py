import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from difffabric import InputError, ignoring, load
from difffabric.errors import InputWarning
from difffabric.fabric import star
from difffabric.formats.workloads.aicb import read_workload
from difffabric.traffic import iterations

WORKLOAD = """\
HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: 2 ep: 2 pp: 1 all_gpus: 8 pp_comm 0
2
first -1 10000 ALLREDUCE 1000 20000 BROADCAST 9 30000 NONE 0 0
second -1 1000 ALLTOALL_EP 2000 2000 ALLGATHER_DP_EP 4000 3000 REDUCESCATTER 8000 0
"""
SENT = {  # by all 8 GPUs together
    "job: tensor all-reduce": 8 * 1000,
    "job: expert all-to-all": 8 * 1000,
    "job: expert data all-gather": 8 * 2000,
    "job: data reduce-scatter": 8 * 6000,
    "job": 0,
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("aicb") / "job.txt"

    def read(text, gpus=8):
        path.write_bytes(text.encode())
        return read_workload(path, star(gpus))

    return read


def sent(traffic):
    return {
        each.name: traffic.bytes[traffic.collective == i].sum()
        for i, each in enumerate(traffic.collectives)
    }


@given(
    st.sampled_from([" ", "\t", " \t ", ";"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from([str, str.lower, str.upper]),
)
def test_each_collective_runs_in_its_group_however_the_file_was_saved(read, blank, end, case):
    assert sent(read(case(WORKLOAD).replace(" ", blank).replace("\n", end)).traffic) == SENT


def test_only_weight_gradients_overlap_with_computation(read):
    traffic = read(WORKLOAD).traffic
    took_us = traffic.bytes / 1000
    (row,) = iterations(traffic, traffic.earliest_start_us(took_us) + took_us)
    assert (row["compute_us"], row["exposed_us"]) == pytest.approx((66, 1 + 1 + 2))


def test_a_micro_benchmark_spans_every_gpu(read):
    traffic = read("MICRO\n1\ntest -1 1 NONE 0 1 NONE 0 1 ALLTOALL 4000 1", gpus=4).traffic
    assert traffic.bytes[traffic.bytes > 0].tolist() == [1000] * 12


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("all_gpus: 8", "all_gpus: 64", "all_gpus"),
        ("pp: 1", "pp: 4", "pp"),
        ("pp: 1", "pp: 2", "pp"),  # with no bytes between the stages
        ("pp: 1", "checkpoints: 1 0", "checkpoints"),
        ("8000 0\n", "8000 0\nthird -1 1 ALLREDUCE 5 1 NONE 0 1 NONE 0 0", "surplus"),
    ],
)
def test_what_cannot_be_played_as_written_is_refused_unless_ignored(read, old, new, name):
    with pytest.raises(InputError, match=f"--ignore {name} "):
        read(WORKLOAD.replace(old, new))
    with ignoring(name), pytest.warns(InputWarning, match="Ignored as asked"):
        assert sent(read(WORKLOAD.replace(old, new)).traffic) == SENT


def test_a_workload_takes_only_the_gpus_that_it_was_written_for(read):
    assert sent(read(WORKLOAD, gpus=16).traffic) == SENT


@pytest.mark.parametrize(("stages", "batches"), [(2, 1), (2, 3), (4, 3)])
def test_a_pipeline_has_its_bubble_its_sends_and_its_smaller_data_groups(read, stages, batches):
    batch = "embedding_layer -1 4000 NONE 0 0 NONE 0 0 NONE 0 0\n"
    batch += "mlp -1 6000 NONE 0 20000 NONE 0 0 NONE 0 0\n"
    traffic = read(
        f"HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: 1 pp: {stages} ga: {batches} "
        f"all_gpus: 8 pp_comm: 700\n{1 + 2 * batches}\n"
        f"grad_param_comm -1 0 NONE 0 0 NONE 0 0 ALLGATHER 8000 0\n{batch * batches}"
    ).traffic
    (row,) = iterations(traffic, traffic.earliest_start_us(np.zeros(len(traffic))))
    assert row["compute_us"] == pytest.approx((batches + stages - 1) * 30)
    width = 8 // stages
    between = traffic.src // width != traffic.dst // width
    assert traffic.bytes[between].sum() == 2 * batches * (8 - width) * 700
    assert set(abs(traffic.src - traffic.dst)[between]) == {width}
    assert traffic.bytes[~between].sum() == 8 * 8000 * (1 - 1 / width)


def test_under_the_model_policy_activations_span_every_gpu(read):
    traffic = read("MODEL\n1\nlayer -1 1 ALLTOALL 4000 1 NONE 0 1 NONE 0 1", gpus=4).traffic
    assert traffic.bytes[traffic.bytes > 0].tolist() == [1000] * 12


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n2\n", "\n3\n", "line 2: the header counts 3 rows, but there are 2"),
        ("\n2\n", "\n200001\n", "line 2: .*200,001 rows; it needs 1 to 200,000"),
        ("ALLREDUCE", "ALLREDUSE", "line 3: .*did you mean 'ALLREDUCE'"),
        ("NONE 0 0", "NONE 0", "line 3: 11 fields, not 12"),
        ("10000", "-1", "line 3: -1 must be 0 or more"),
        ("group: 2", "group: 3", "8 GPUs do not divide by tensor 3"),
        ("model_parallel_NPU_group: 2", "", "line 1: add the tensor-parallel degree"),
    ],
)
def test_a_mistake_in_a_workload_is_named(read, old, new, message):
    with pytest.raises(InputError, match=message):
        read(WORKLOAD.replace(old, new))


@pytest.mark.filterwarnings("ignore::difffabric.errors.InputWarning")
def test_the_published_workloads_load_on_a_published_topology(samples):
    topology = next((samples / "simai").glob("AlibabaHPN*"))
    others = [
        samples / "simai" / name for name in ("microAllReduce.txt", "workload_analytical.txt")
    ]
    for path in [*(samples / "aicb").iterdir(), *others]:
        traffic = load(topology, traffic=path, ignore=("all_gpus", "pp")).traffic
        (row,) = iterations(traffic, traffic.earliest_start_us(np.zeros(len(traffic))))
        assert row["job"] == path.stem
        assert row["iteration_us"] >= row["compute_us"] > 0
