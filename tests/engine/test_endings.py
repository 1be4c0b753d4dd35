"""Runs that cannot end, or that leave what the model covers."""

import jax
import pytest

import difffabric
from difffabric import InputError, Scenario, Traffic, simulate
from difffabric.engine import schedule
from difffabric.engine.build import build, enlarged
from difffabric.fabric import CapacityChange, Pfc, leaf_spine, star


def failing(at_us, share, traffic):
    """Host 1's only link."""
    return Scenario(star(4).replace(schedule=(CapacityChange(at_us, (1,), share),)), traffic)


@pytest.mark.parametrize(
    ("share", "said"), [(0, "which cuts off host1"), (1e-9, "would take over an hour")]
)
def test_a_message_that_cannot_finish_ends_the_run_once_the_others_have(share, said):
    result = simulate(failing(1000, share, Traffic.of([0, 2], [1, 3], [1e12, 3e7])))
    assert not result.finished and said in result.status
    alone_us = float(result.ideal_us[1])
    assert float(result.finish_us[1]) == pytest.approx(alone_us, rel=0.01)
    assert 1000 < alone_us < result.elapsed_us < alone_us + 300


def test_a_message_that_is_through_before_its_link_fails_has_finished():
    assert simulate(failing(1000, 0, Traffic.of([0, 2], [1, 3], [1e6, 3e7]))).finished


def test_a_stranded_message_does_not_end_the_run_before_a_later_one_starts():
    traffic = Traffic.of([0, 2], [1, 3], [1e9, 1e6], start_us=[0, 40_000])
    result = simulate(failing(100, 0, traffic))
    assert "cuts off host1" in result.status and 40_000 < result.finish_us[1] < 40_200


def test_a_queue_pair_holds_as_many_messages_as_its_round_trip_needs():
    fabric = star(2, gbps=400, delay_us=100, buffer_bytes=2**28)
    small = simulate(Scenario(fabric, Traffic.of([0] * 1500, 1, 4096)))
    sending_us = 1500 * 4096 / 50e3
    assert small.completion_us == pytest.approx(400 + sending_us, rel=0.02)


def test_more_messages_in_flight_than_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr(schedule, "_MOST_IN_FLIGHT", 1024)
    fabric = star(2, gbps=400, delay_us=100, buffer_bytes=2**28)
    with pytest.raises(InputError, match="more messages in flight than the limit"):
        enlarged(build(Scenario(fabric, Traffic.of([0] * 1500, 1, 4096))))


def paused_for(us):
    """Host 0 takes nothing for so long, and the pause spreads to the spine and the other leaf."""
    changes = CapacityChange(0, (0,), 1e-8), CapacityChange(us, (0,), 1)
    fabric = leaf_spine(2, 2, spines=1, buffer_bytes=2**21)
    fabric = fabric.replace(schedule=changes, pfc=Pfc(watchdog_us=5000))
    return Scenario(fabric, Traffic.of([2, 3], 0, 4e6), "pfc-only")


def test_a_watchdog_discards_only_after_its_time_and_a_jitted_run_says_so():
    scenario = paused_for(8000)
    assert simulate(scenario).dropped_share > 0 == simulate(paused_for(4500)).dropped_share
    assert "watchdog began" in difffabric.run(build(scenario), scenario.setting).status


IMPOSSIBLE = [
    ({"pmax": 5.0}, "pmax = 5 is outside its range, 0 to 1"),
    ({"kmin_kb": 2000.0, "kmax_kb": 100.0}, "kmin_kb = 2000 is above kmax_kb = 100"),
    ({"g": 3.0}, "g = 3 is outside its range"),
    ({"clamp_target": 2.0}, "clamp_target = 2 is outside its range"),
    ({"rpg_min_dec_fac": 500.0}, "rpg_min_dec_fac = 500 is outside its range"),
    ({"ai_mbps": float("nan")}, "ai_mbps = nan is outside its range"),
]


def test_an_impossible_setting_is_refused_by_its_knob_and_is_invalid_under_jit():
    scenario = Scenario(star(3), Traffic.of([1, 2], 0, 4e6))
    jitted = jax.jit(lambda setting: difffabric.run(build(scenario), setting))
    for knobs, said in IMPOSSIBLE:
        setting = scenario.setting.replace(**knobs)
        with pytest.raises(InputError, match=said):
            simulate(scenario, setting)
        assert "invalid" in jitted(setting).status
    assert jitted(scenario.setting.replace(pmax=1.0, kmin_kb=1600.0)).finished
