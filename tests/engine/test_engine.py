"""Whole runs against closed forms and conservation laws."""

import math

import jax
import numpy as np
import pytest
import small
from compiles import compilations
from small import BYTES_PER_US

from difffabric import InputError, Scenario, Traffic, batch, build, run, simulate, sweep
from difffabric.control.hpcc import Hpcc
from difffabric.fabric import CapacityChange, star

APART = ([0, 1, 2, 3], [1, 2, 3, 4])  # no two messages share a port
NS3_BYTES_PER_US = 1048 / 0.083  # ns-3 cuts a packet's 83.84 ns to 83
NEVER_CUT = {"min_rate_mbps": 100_000}


def wire_bytes(size, nic="hpcc-ns3"):
    payload, header = {"hpcc-ns3": (1000, 48), "connectx": (4096, 82)}[nic]
    return size + header * math.ceil(size / payload)


def alone_us(size, nic="hpcc-ns3"):
    """On a star: every packet once, the last again at the switch, and four 1 us wires."""
    speed, packet = (NS3_BYTES_PER_US, 1048) if nic == "hpcc-ns3" else (BYTES_PER_US, 4178)
    return (wire_bytes(size, nic) + min(packet, wire_bytes(size, nic))) / speed + 4


def port(result, name):
    return result.ports().set_index("port").loc[name]


@pytest.mark.parametrize(
    ("nic", "mode"), [("hpcc-ns3", "sampled"), ("hpcc-ns3", "smooth"), ("connectx", "sampled")]
)
class TestUnderEachLawAndProfile:
    @pytest.mark.parametrize("size", [4096, 100_000, 5e6])
    @pytest.mark.slow
    def test_an_uncongested_message_takes_its_closed_form_time(self, nic, mode, size):
        start_us = np.array([0, 3001.5, 6002.5, 9003.5])
        result = simulate(small.on_a_star(*APART, size, nic, start_us=start_us), mode=mode)
        expected = pytest.approx([alone_us(size, nic)] * 4, rel=1e-3, abs=0.1)
        assert np.asarray(result.finish_us) - start_us == expected
        assert np.asarray(result.ideal_us) == expected
        assert result.paused_us == result.marked_packets == 0

    @pytest.mark.parametrize("preset", ["hpcc", "dcqcn-2015", "simai-window", "pfc-only"])
    def test_every_byte_that_is_sent_arrives_once(self, nic, mode, preset):
        sizes = [1e6, 2e6, 3e6, 4e6]
        result = simulate(small.incast(sizes, nic, buffer_bytes=2**21), preset, mode=mode)
        expected = [wire_bytes(size, nic) for size in sizes]
        sent = [port(result, f"{host}>5").sent_bytes for host in (1, 2, 3, 4)]
        assert sent == pytest.approx(expected, rel=1e-4)
        assert port(result, "5>0").sent_bytes == pytest.approx(sum(expected), rel=1e-4)
        assert result.completion_us >= sum(expected) / NS3_BYTES_PER_US


def test_marks_follow_the_red_curve():
    """The queue rises and falls evenly, so a leaving packet finds every length equally often."""
    scenario, peak_kb = small.incast(1e6), 3 * wire_bytes(1e6) / 1000
    setting = scenario.setting.replace(kmin_kb=500, kmax_kb=2500, pmax=0.4, **NEVER_CUT)
    share = (2000 * 0.4 / 2 + (peak_kb - 2500)) / peak_kb
    assert simulate(scenario, setting).marked_packets == pytest.approx(4000 * share, rel=0.04)


def test_an_incast_with_no_marking_ends_when_its_queue_has_drained():
    drain_us = 4 * wire_bytes(1e6) / NS3_BYTES_PER_US
    result = simulate(small.incast(1e6), "pfc-only")
    assert result.completion_us == pytest.approx(drain_us + 4, rel=0.01)


def test_a_run_that_passes_its_time_limit_says_so():
    result = simulate(small.incast(5e7, limit_us=1000))
    assert not result.finished and "time limit of 1,000 us" in result.status


def test_a_result_without_names_says_so_too():
    scenario = small.incast(5e7, limit_us=1000)
    assert "time limit" in run(build(scenario), scenario.setting).status


def test_a_laws_own_form_is_refused_under_another_law():
    with pytest.raises(InputError, match='law = "hpcc"'):
        simulate(small.incast(), mode=Hpcc())


@pytest.mark.slow
def test_every_message_that_waits_for_a_common_one_starts_on_time():
    after = [[0, n - 4] if n > 4 else [0] * (n > 0) for n in range(24)]
    result = simulate(Scenario(star(5), Traffic.of(np.arange(24) % 4, 4, 1e5, after=after)))
    finish_us = np.asarray(result.finish_us)
    due_us = [finish_us[each].max(initial=0) for each in after]
    assert result.finished and np.asarray(result.start_us) == pytest.approx(due_us, abs=0.01)


def test_a_queue_is_first_in_first_out():
    """A late, short message waits for all that is ahead of it, and for nothing that comes a step
    or more behind it.
    """
    scenario = small.incast([2e6, 2e6, 2e6, 1000], start_us=[0, 0, 0, 100])
    finish_us = simulate(scenario, "pfc-only").finish_us
    behind_us = finish_us[3] - (100 + 2 * 100 + alone_us(1000))
    assert 0 <= behind_us <= 3 * 4 + 0.1  # three senders' bytes of one step


def test_messages_from_one_nic_share_it_fairly():
    sizes = np.array([1e6, 2e6, 3e6, 4e6])
    result = simulate(small.on_a_star(0, [1, 2, 3, 4], sizes))
    turns = np.array([4, 4 + 3, 4 + 3 + 2, 4 + 3 + 2 + 1]) * wire_bytes(1e6) / NS3_BYTES_PER_US
    assert np.asarray(result.finish_us) == pytest.approx(turns + 4, rel=0.015)


def test_the_window_caps_the_queue():
    scenario, product = small.incast(), 52_000
    result = simulate(scenario, scenario.setting.replace(window=1))
    assert 2 * product < 1000 * result.peak_queue_kb < 4 * 1.048 * product
    assert result.completion_us == pytest.approx(alone_us(8e6), rel=0.02)
    assert "the window holds senders back" in result.idle_reason
    assert (
        "window" not in simulate(scenario.replace(setting="simai-window"), "pfc-only").idle_reason
    )


def test_dcqcn_shortens_the_queue_and_a_seed_repeats():
    scenario = small.incast(5e6)
    runs = [simulate(scenario, seed=seed) for seed in (1, 1, 2)]
    assert runs[0].cost_us == runs[1].cost_us != runs[2].cost_us
    assert runs[0].queue_delay_us < simulate(scenario, "pfc-only").queue_delay_us / 3


@pytest.mark.slow
def test_a_message_waits_for_others_then_its_gap_but_not_before_its_start():
    after = [[], [0], [0], [1, 2]]
    traffic = Traffic.of(*APART, 1e6, after=after, gap_us=[0, 50, 0, 7], start_us=[0, 0, 900, 0])
    finish_us = simulate(Scenario(star(5), traffic, nic="hpcc-ns3")).finish_us
    each = alone_us(1e6)
    expected = [each, 2 * each + 50, 900 + each, 900 + 2 * each + 7]
    assert np.asarray(finish_us) == pytest.approx(expected, abs=1)


def slowed(share, until_us):
    changes = (CapacityChange(200, (0,), share), CapacityChange(until_us, (0,), share and 1))
    return small.incast().replace(fabric=star(5).replace(schedule=changes), setting="pfc-only")


@pytest.mark.slow
def test_a_link_carries_what_its_schedule_allows():
    result = simulate(slowed(0.25, until_us=600))
    assert result.completion_us == pytest.approx(alone_us(8e6) + 0.75 * 400, rel=0.01)


def test_a_link_that_never_returns_is_named():
    result = simulate(slowed(0, until_us=600))
    assert not result.finished and result.cost_us == math.inf
    assert "switch0>host0" in result.status and "no capacity" in result.status


def test_halving_the_step_barely_moves_the_results():
    def means(step_us, preset):
        scenario = small.incast(5e6, step_us=step_us)
        runs = [simulate(scenario, preset, seed=seed) for seed in range(24)]
        return np.mean([(r.completion_us, r.queue_delay_us, r.peak_queue_kb) for r in runs], axis=0)

    for preset in ("hpcc", "hpcc-paper-timers", "dcqcn-2015", "pfc-only"):
        assert means(2, preset) == pytest.approx(means(4, preset), rel=0.05)


def test_new_settings_seeds_and_numbers_compile_nothing():
    simulate(small.incast())
    other = small.on_a_star(*APART, 3e6, buffer_bytes=2**22, start_us=5.0)
    with compilations() as seen:
        simulate(other, "dcqcn-2015", seed=9)
        simulate(other, other.setting.replace(g=0.1, window=1, clamp_target=1))
    assert seen == []


@pytest.mark.slow
def test_simulate_composes_with_jit_and_vmap():
    scenario, seeds = small.incast(), np.array([3, 4, 3])
    settings = [scenario.setting.replace(kmin_kb=kmin_kb) for kmin_kb in (10, 10, 900)]
    together = jax.jit(jax.vmap(lambda setting, seed: simulate(scenario, setting, seed=seed)))
    apart = [simulate(scenario, s, seed=int(seed)) for s, seed in zip(settings, seeds, strict=True)]
    finish_us = np.asarray(together(batch.stack(settings), seeds).finish_us)
    assert finish_us == pytest.approx(np.array([each.finish_us for each in apart]), rel=1e-3)


def test_a_recorded_series_adds_up_to_the_figures():
    result = simulate(small.incast(1e6), "pfc-only", record=True)
    series, into_0 = result.series, result.scenario.fabric.port_names.index("5>0")
    row_us = float(series.time_us[1] - series.time_us[0])
    area = 1000 * row_us * float(series.queue_kb[:, into_0].sum())
    assert area / (4 * wire_bytes(1e6)) == pytest.approx(float(result.queue_delay_us), rel=0.02)
    assert series.gbps[:, into_0].max() == pytest.approx(NS3_BYTES_PER_US / 125, rel=0.01)


def test_an_unknown_mode_is_refused():
    with pytest.raises(InputError, match="did you mean 'smooth'"):
        simulate(small.incast(), mode="smoth")


@pytest.mark.parametrize("function", [simulate, sweep, build])
def test_a_name_in_place_of_a_scenario_is_refused_with_the_remedy(function):
    with pytest.raises(InputError, match="`load` reads one"):
        function("incast")


def test_a_dict_changes_the_current_setting():
    scenario = small.incast(setting="dcqcn-2015")
    changed = simulate(scenario, scenario.setting.replace(pmax=0.5)).cost_us
    assert simulate(scenario, {"pmax": 0.5}).cost_us == changed != simulate(scenario).cost_us
    with pytest.raises(InputError, match="give a Setting"):
        simulate(scenario, 0.5)
