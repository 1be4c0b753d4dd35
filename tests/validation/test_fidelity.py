"""The model against ns-3 on a few reference cases. `difffabric validate` runs them all."""

import shutil

import numpy as np
import pytest

from difffabric import Scenario, Traffic, simulate, validate
from difffabric.fabric import leaf_spine


@pytest.fixture(scope="module")
def cases(reference, tmp_path_factory):
    """An incast that pauses, a victim of pauses, and messages that wait for each other."""
    folder = tmp_path_factory.mktemp("cases")
    for name in ("incast-32", "pfc-victim", "ps-8x2"):
        shutil.copytree(reference / name, folder / name)
    return folder


@pytest.mark.slow
def test_sampled_mode_holds_at_packet_level(cases):
    figures = validate(cases, modes="sampled").overall.iloc[0]
    assert (figures.settings, figures.unfinished) == (138, 0)
    assert figures.completion_error_median <= 0.02
    assert figures.completion_error_p90 <= 0.09
    assert figures.cost_rank_correlation >= 0.88
    assert figures.cost_surprises <= figures.settings / 100
    assert figures.queue_delay_error_median <= 0.15


@pytest.mark.slow
def test_feedback_is_on_time_through_several_growing_queues(reference):
    figures = validate(reference / "three-tier-16", modes="sampled").overall.iloc[0]
    assert figures.queue_delay_error_median <= 0.15
    assert figures.peak_queue_error_median <= 0.08


@pytest.mark.slow
def test_a_sender_that_meets_a_floor_of_1_mbps_stalls_as_in_ns3():
    """ns-3 took 8,939 us. A fluid whose rate recovered at once would take 512."""
    megabytes = np.array([1.557, 1.482, 0.849, 0.99, 1.247, 0.385, 1.078, 0.68])
    src, dst = [5, 3, 4, 0, 0, 2, 0, 2], [3, 6, 6, 6, 6, 6, 6, 3]
    start_us = [44, 3, 34, 44, 11, 45, 44, 1]
    traffic = Traffic.of(src, dst, 1e6 * megabytes, start_us=start_us)
    scenario = Scenario(leaf_spine(2, 4, spines=2), traffic, "sonic", "hpcc-ns3")
    knobs = {"increase_timer_us": 20, "kmin_kb": 279, "kmax_kb": 355}
    took_us = [float(simulate(scenario, knobs, seed=seed).completion_us) for seed in range(5)]
    assert np.median(took_us) == pytest.approx(8939, rel=0.1)
    assert simulate(scenario, knobs | {"min_rate_mbps": 1000}).completion_us < 600


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "reference/connectx/cx-incast-16",
        "reference/multipath/adaptive-slow-link",
        "reference/classes/three-to-one",
        "reference/lossy/incast-8-go-back-n",
        "reference/laws/dctcp-incast-8",
        "reference/laws/timely-incast-8",
        "reference/laws/hpcc-incast-8",
        "reference/large/permutation-256",
    ],
)
def test_a_case_of_each_other_set_holds_at_packet_level(reference, case):
    figures = validate(reference.parent / case, modes="sampled").overall.iloc[0]
    assert figures.settings >= 2 and figures.unfinished == figures.cost_surprises == 0
    assert figures.completion_error_median <= 0.05
    assert figures.completion_error_p90 <= 0.11
