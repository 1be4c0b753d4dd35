from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from difffabric import Scenario, Traffic, simulate
from difffabric.errors import InputError
from difffabric.fabric import gpu_cluster, star
from difffabric.traffic import TrainingJob, Workload, iterations
from difffabric.traffic.workload import wire_us

LAYERS, HIDDEN, SEQUENCE = 4, 256, 512
PARAMETERS = 12 * LAYERS * HIDDEN**2
ACTIVATION_BYTES = 2 * SEQUENCE * HIDDEN
DEGREE = st.sampled_from([1, 2, 4])


def job(**options):
    """The closed forms below are for gradients of 2 bytes, and sends of one slice a rank."""
    shape = {"layers": LAYERS, "hidden": HIDDEN, "sequence": SEQUENCE}
    return TrainingJob(**shape | options, gradient_bytes=2, sequence_parallel=True)


def bytes_by_name(traffic):
    names = [each.name.removeprefix("training: ") for each in traffic.collectives] + ["send"]
    totals = Counter()
    for name, total in zip(np.array(names)[traffic.collective], traffic.bytes, strict=True):
        totals[name] += total
    return totals


def report(traffic, gbps=np.inf):
    """The iteration's figures, if every message had its links to itself."""
    took_us = traffic.bytes / (gbps * 125)
    return iterations(traffic, traffic.earliest_start_us(took_us) + took_us)


@given(DEGREE, DEGREE, st.integers(2, 3), st.integers(1, 3), st.integers(0, 3), st.booleans())
def test_a_dense_job_sends_the_closed_forms(tensor, pipeline, data, batches, zero, overlap):
    degrees = {"tensor_parallel": tensor, "pipeline_parallel": pipeline}
    training = job(**degrees, micro_batches=batches, zero=zero, overlap=overlap)
    totals = bytes_by_name(training.on(star(tensor * pipeline * data)).traffic)
    one_pass = (data - 1) * 2 * PARAMETERS
    gathers, scatters = [(0, 0), (1, 1), (1, batches), (2 * batches, batches)][zero]
    activations = data * batches * ACTIVATION_BYTES
    expected = {
        "data all-reduce": 2 * one_pass * (zero == 0),
        "data all-gather": gathers * one_pass,
        "data reduce-scatter": scatters * one_pass,
        "tensor all-reduce": 4 * LAYERS * 2 * (tensor - 1) * activations,
        "send": 2 * (pipeline - 1) * activations,
    }
    assert {name: totals[name] for name in expected} == pytest.approx(expected)
    assert totals.total() == pytest.approx(sum(expected.values()))


@given(st.sampled_from([2, 4, 8]), st.sampled_from([0, 1.2]), st.integers(1, 3))
def test_experts_get_top_k_copies_of_each_token_and_return_them(spread, skew, top_k):
    training = job(experts=8, expert_parallel=spread, skew=skew, top_k=top_k)
    totals = bytes_by_name(training.on(star(8)).traffic)
    routed = 8 * 2 * LAYERS * top_k * ACTIVATION_BYTES * (spread - 1) / spread
    assert (totals["dispatch"], totals["combine"]) == pytest.approx((routed, routed))
    assert totals["data all-reduce"] == pytest.approx(2 * 7 * 2 * 4 * LAYERS * HIDDEN**2)
    expert_bytes = 2 * 8 * 8 * LAYERS * HIDDEN**2
    assert totals["expert data all-reduce"] == pytest.approx(2 * (8 / spread - 1) * expert_bytes)


def test_a_tree_moves_as_many_gradients_as_a_ring():
    ring, tree = (job(algorithm=each).on(star(6)).traffic for each in ("ring", "tree"))
    assert tree.bytes.sum() == pytest.approx(ring.bytes.sum())


@given(DEGREE, st.integers(1, 6), st.sampled_from(["1f1b", "gpipe"]))
def test_computation_takes_the_arithmetic_and_the_pipelines_bubble(stages, batches, schedule):
    training = job(pipeline_parallel=stages, micro_batches=batches, schedule=schedule, tflops=1)
    flops = SEQUENCE * (6 * PARAMETERS + 12 * LAYERS * SEQUENCE * HIDDEN)
    (row,) = report(training.on(star(2 * stages)).traffic)
    expected_us = flops / 1e6 / stages * (batches + stages - 1)
    assert (row["compute_us"], row["iteration_us"]) == pytest.approx((expected_us, expected_us))


def test_overlap_hides_all_but_the_last_buckets_gradients():
    ring_us = 2 * 3 / 4 * 2 * PARAMETERS / 12_500
    for overlap, exposed_us in ((False, ring_us), (True, ring_us / 4)):
        (row,) = report(job(overlap=overlap, tflops=1).on(star(4)).traffic, gbps=100)
        assert (row["exposed_us"], row["exposed_network_us"]) == pytest.approx((exposed_us,) * 2)


def test_tensor_parallelism_on_nvlink_costs_time_but_no_message():
    fabric = gpu_cluster(1, gpus_per_server=4, nvlink_gbps=800)
    work = job(tensor_parallel=4).on(fabric)
    (row,) = report(work.traffic)
    assert (work.traffic.bytes.sum(), work.phases, row["exposed_network_us"]) == (0, (), 0)
    assert row["exposed_us"] == pytest.approx(4 * LAYERS * 1.5 * ACTIVATION_BYTES / 100e3)


def test_the_order_says_which_ranks_are_neighbours():
    for order, distance in (("tp-dp-pp", 4), ("tp-pp-dp", 2)):
        traffic = job(tensor_parallel=2, pipeline_parallel=2, order=order).on(star(8)).traffic
        sends = (traffic.collective < 0) & (traffic.bytes > 0)
        assert set(abs(traffic.src - traffic.dst)[sends]) == {distance}


@given(st.floats(1, 1000), st.integers(0, 3))
def test_weighted_phases_add_up_to_a_gpus_time_on_the_wire(phase_us, zero):
    fabric = star(8)
    work = job(tensor_parallel=2, zero=zero, micro_batches=2).on(fabric, phase_us=phase_us)
    spent_us = [weight * wire_us(phase, fabric) for weight, phase in work.phases]
    assert sum(spent_us) == pytest.approx(work.traffic.bytes.sum() / 8 / 12_500)
    assert spent_us == sorted(spent_us, reverse=True)
    assert max(wire_us(phase, fabric) for _, phase in work.phases) <= phase_us * 1.000001


def test_jobs_that_share_a_fabric_meet_in_every_phase_and_are_reported_apart():
    fabric = star(8)
    first = job(name="a", tensor_parallel=2).on(fabric, [0, 1, 2, 3])
    second = job(name="b").on(fabric, [4, 5, 6, 7])
    both = Workload.merge([first, second.repeated(2).delayed(50)], fabric)
    assert [set(phase.src) for _, phase in both.phases] == [set(range(8))] * 2
    in_whole = set(zip(both.traffic.src, both.traffic.queue_pair, strict=True))
    assert all(set(zip(p.src, p.queue_pair, strict=True)) <= in_whole for _, p in both.phases)
    alone = report(first.traffic, 100) + 2 * report(second.traffic, 100)
    assert report(both.traffic, 100) == [pytest.approx(row) for row in alone]


def test_long_traffic_beside_a_job_counts_once_and_swamps_no_other_phase():
    fabric = star(8)
    work = job(tensor_parallel=2).on(fabric, 4)
    both = Workload.merge([work, Workload(Traffic.of(4, 5, 100e6))], fabric)
    spent_us = [weight * wire_us(phase, fabric) for weight, phase in both.phases]
    weight, second = work.phases[1]
    assert spent_us == pytest.approx([8000, weight * wire_us(second, fabric)])


@pytest.mark.slow
def test_a_simulated_iteration_exposes_its_rings_time_on_the_wire():
    fabric = star(4)
    work = job(parameters=50e6, overlap=False).on(fabric)
    (row,) = iterations(work.traffic, simulate(Scenario(fabric, work.traffic)).finish_us)
    assert row["exposed_us"] == pytest.approx(1.5 * 100e6 / 12_500 * 4178 / 4096, rel=0.02)


def test_an_unfinished_iteration_takes_for_ever():
    traffic = job().on(star(2)).traffic
    assert iterations(traffic, np.full(len(traffic), np.inf))[0]["iteration_us"] == np.inf


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel": 3}, "8 GPUs do not divide by tensor 3"),
        ({"data_parallel": 16}, "is 16 GPUs, but there are 8"),
        ({"pipeline_parallel": 8}, "more pipeline stages than layers"),
        ({"experts": 6, "expert_parallel": 4}, "multiple of expert_parallel"),
        ({"parameters": 70}, "fewer than attention alone"),
        ({"zero": 1, "algorithm": "tree"}, "a tree needs zero = 0"),
        ({"micro_batches": 10**9}, "over the limit"),
        ({"experts": 10**9}, "over the limit"),
        ({"tflops": 0}, "tflops must be above 0"),
    ],
)
def test_an_impossible_job_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        job(**options).on(star(8))
