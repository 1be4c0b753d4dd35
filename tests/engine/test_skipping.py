"""Runs that skip quiet time, or idle connections and ports, beside runs that skip nothing."""

import numpy as np
import pytest
import small

import difffabric
from difffabric import Scenario, Traffic, build, per_port, simulate
from difffabric.engine.series import blank
from difffabric.engine.types import Skipping, Slots
from difffabric.fabric import leaf_spine
from difffabric.simulation import model_of
from difffabric.traffic import all_reduce, all_to_all, incast
from difffabric.traffic.compose import delayed, sequence
from difffabric.tuning.space import regroup

FIGURES = ("completion_us", "queue_delay_us", "peak_queue_kb", "paused_us", "marked_packets")


@pytest.fixture(scope="module")
def in_turns():
    """All hosts at once; incasts one after another, twice; a ring; and one more by the clock."""
    incasts = [incast([(host + n) % 12 for n in (1, 4, 7)], host, 3e6) for host in range(0, 12, 3)]
    turns = [all_to_all(range(12), 2e5), *incasts, *incasts, all_reduce(range(4), 4e7)]
    traffic = Traffic.merge([sequence(turns, gap_us=30), delayed(incast([2, 9], 5, 1e6), 2500)])
    return Scenario(leaf_spine(8, 4, spines=2, buffer_bytes=4e6), traffic)


def recorded(scenario, skipping):
    model = build(scenario)._replace(skipping=skipping)
    return difffabric.run(model, scenario.setting, series=blank(model))


def assert_alike(ours, theirs, within):
    for name in FIGURES:
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=within)
    np.testing.assert_allclose(ours.finish_us, theirs.finish_us, rtol=within)
    np.testing.assert_allclose(ours.port_sent_bytes, theirs.port_sent_bytes, 1e-4, 4096)  # ACKs lag
    for name in ("gbps", "rate_gbps"):
        a, b = (getattr(each.series, name).sum(axis=0) for each in (ours, theirs))
        assert np.abs(a - b).sum() < 0.005 * b.sum(), name


@pytest.mark.slow
def test_working_sets_change_no_figure_message_port_or_series(in_turns):
    """The first all-to-all fits no set, an incast fits the smaller, and the ring the larger."""
    plain = recorded(in_turns, Skipping(quiet_time=False))
    narrow = recorded(in_turns, Skipping(working_sets=(Slots(16, 56), Slots(4, 24))))
    assert plain.finished and plain.marked_packets > 0 and plain.paused_us > 0
    assert narrow.steps < 0.6 * plain.steps
    assert_alike(narrow, plain, within=0.02)


@pytest.mark.slow
def test_leaving_out_unused_ports_changes_nothing():
    scenario = Scenario(leaf_spine(16, 16, spines=4), incast([3, 40, 41, 200], 17, 3e6))
    by_port = regroup(scenario.setting, [scenario], "port")
    setting = by_port.replace(kmin_kb=np.linspace(20, 900, len(by_port.groups)))
    model = build(scenario)
    assert model_of(scenario).network.ports < 32 < 600 < model.network.ports
    plain = difffabric.run(model, per_port(scenario, setting), series=blank(model))
    assert plain.marked_packets > 0
    assert_alike(simulate(scenario, setting, record=True), plain, 1e-5)


def test_the_switch_makes_every_tick_a_step():
    scenario = small.on_a_star([0, 1, 2, 3], [1, 2, 3, 0], 2e7)
    skipped, plain = simulate(scenario), simulate(scenario, skip=False)
    assert plain.steps >= plain.completion_us / scenario.step_us > 4 * skipped.steps
    np.testing.assert_allclose(skipped.finish_us, plain.finish_us, rtol=1e-4)


def test_a_pipeline_gets_slots_for_one_stage_under_any_ecmp_draw():
    scenario = difffabric.load("dense-1024")
    one, other = (build(scenario.replace(ecmp_seed=n)).skipping for n in (0, 1))
    assert one.working_sets == other.working_sets
    assert 1024 / 4 <= one.working_sets[0].connections < 1024 / 2


def test_there_is_no_working_set_where_each_message_draws_its_own_route():
    scenario = difffabric.load("dense-1024").replace(nic="hpcc-ns3")
    assert build(scenario).skipping.working_sets == ()
