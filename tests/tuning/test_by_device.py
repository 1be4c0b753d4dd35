"""Tuning a fabric whose NICs and ports hold different values today."""

import jax
import numpy as np
import pytest
from tuning_support import incast

from difffabric import InputError, Scenario, Traffic, sensitivity, simulate, tune
from difffabric.engine.build import per_port
from difffabric.fabric import leaf_spine
from difffabric.report.tuning import changes, tuned_html
from difffabric.tuning import rollout
from difffabric.tuning.evaluation import for_engine
from difffabric.tuning.objectives import Objective
from difffabric.tuning.problem import Problem
from difffabric.tuning.space import Space

OWN = {"increase_timer_us": {"host1": 900}, "hai_mbps": {"host2": 333}}


def with_own_values(scenario, port):
    own = OWN | {"kmin_kb": {port: 123}, "kmax_kb": {port: 777}}
    return scenario.replace(setting=scenario.setting.overlaid(own, scenario))


STAR = with_own_values(incast(), "5>0")
TIERS = with_own_values(
    Scenario(leaf_spine(2, 2, spines=1, uplink_gbps=400), Traffic.of(0, 2, 1e6), nic="hpcc-ns3"),
    "4>0",
)


def held(scenario, setting, knob):
    """By port, as the engine takes it."""
    values = per_port(scenario, setting, spelled_out=True)[knob] * np.ones(
        scenario.fabric.ports + 1
    )
    at = scenario.fabric.marks if knob in ("kmin_kb", "kmax_kb", "pmax") else scenario.fabric.is_nic
    return np.asarray(values)[:-1][at].tolist()


@pytest.mark.parametrize("by", ["fabric", "speed", "tier", "port"])
@pytest.mark.parametrize("knob", ["pmax", "kmax_kb", "increase_timer_us"])
def test_knobs_that_are_frozen_or_put_back_keep_each_devices_value(by, knob):
    few, every = Space.of([TIERS], knobs=[knob], by=by), Space.of([TIERS], by=by)
    others = [name for name in every.names if name != knob]
    shortened = every.put_back(every.snap(np.ones(every.size)), others, every.nearest_today)
    for space, setting in ((few, few.snap(np.ones(few.size))), (every, shortened)):
        assert space.changed(setting) == [knob]
        for name in others:
            assert held(TIERS, setting, name) == held(TIERS, TIERS.setting, name)
        top = {"pmax": {1}, "kmax_kb": {5600, 4 * 5600}, "increase_timer_us": {900}}[knob]
        assert {*held(TIERS, setting, knob)} == top


def test_a_threshold_for_the_whole_fabric_has_a_gradient_beside_frozen_ones_by_port():
    space = Space.of([TIERS], bounds={"kmax_kb": (1000, 4000)}, knobs=[])
    slope = jax.grad(lambda point: space.decode(point).kmax_kb.max())(np.array([0.5]))
    np.testing.assert_allclose(slope, [4 * 2000 * np.log(4)], rtol=1e-5)


def test_a_knob_that_one_device_holds_outside_its_bounds_is_not_put_back():
    space = Space.of([TIERS], bounds={"increase_timer_us": (20, 500), "hai_mbps": (100, 400)})
    assert space.changed(space.nearest_today) == ["increase_timer_us"]


def test_a_mix_whose_scenarios_disagree_on_a_device_is_refused():
    with pytest.raises(InputError, match="same dumps"):
        Space.of([incast(), STAR])


def test_nics_that_a_rollout_has_not_reached_keep_their_own_values():
    problem, fabric = Problem.of([STAR], Objective.of(), conditions=[]), STAR.fabric
    answer = STAR.setting.replace(increase_timer_us=50)
    old, new = (for_engine(problem, STAR, each) for each in (None, answer))
    half = rollout.half_done(old, new, fabric.port_node == 2, fabric.marks)
    assert held(STAR, half, "increase_timer_us") == [300, 900, 50, 300, 300]
    assert held(STAR, half, "hai_mbps") == [200, 200, 333, 200, 200]


@pytest.mark.slow
def test_the_advice_starts_from_each_device_and_changes_only_what_it_lists():
    found = tune(STAR, effort=0.08, method="cma", conditions=[], freeze=["hai_mbps"])
    before_us = np.mean([simulate(STAR, seed=n).completion_us for n in range(8)])
    assert found.jobs["before_us"][0] == pytest.approx(before_us, rel=0.1)
    knobs = STAR.setting.to_dict()
    differ = {k for k in knobs if held(STAR, found.setting, k) != held(STAR, STAR.setting, k)}
    assert differ == {*found.changes["knob"]} and "increase_timer_us" in differ
    assert len({*held(STAR, found.setting, "increase_timer_us")}) == 1
    assert "host1: 900" in changes(found).set_index("knob")["before"]["increase_timer_us"]
    assert "host1: 900" in tuned_html(found)


@pytest.mark.slow
def test_a_nics_knob_is_worth_as_much_where_nics_barely_differ_as_where_they_agree():
    nearly = incast().setting.overlaid({"increase_timer_us": {"host3": 301}}, incast())
    alike, apart = (
        sensitivity(incast(), each, confirm=20).table.set_index("kind").loc["increase_timer_us"]
        for each in (None, nearly)
    )
    for column in ("elasticity", "sampled"):
        assert apart[column] == pytest.approx(alike[column], rel=0.2)
