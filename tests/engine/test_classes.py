"""Classes, loss and slow receivers, against closed forms and on random fabrics."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest

from difffabric import InputError, Nic, Scenario, Traffic, build, run, simulate
from difffabric.engine.padding import padded
from difffabric.engine.series import blank
from difffabric.engine.stages.classes import max_min
from difffabric.fabric import Pfc, SlowReceiver, TrafficClass, leaf_spine, star
from difffabric.fabric.buffers import set_aside_bytes

WIRE = 4178 / 4096  # a byte with its share of the headers
A, B = TrafficClass("a"), TrafficClass("b")
LOSSY = TrafficClass("b", lossless=False, drop_share=0.5)


def port_us(size, gbps=100):
    return size * WIRE / (125 * gbps)


def nic(recovery="go-back-n"):
    return Nic.named("connectx").replace(recovery=recovery, retransmit_timeout_us=1000)


def two_classes(classes, src=(1, 2, 3, 4), dst=0, size=4e6, **options):
    """The first message is in one class, and the other three are in the other."""
    traffic = Traffic.of(src, dst, size).in_class("b", np.arange(4) > 0)
    return Scenario(star(5).replace(classes=classes), traffic, "pfc-only", **options)


@pytest.mark.parametrize("seed", range(5))
def test_max_min_is_what_round_robin_gives_byte_by_byte(seed):
    random = np.random.default_rng(seed)
    weights, demand = random.integers(1, 5, 4), random.integers(0, 9000, 4)
    served = np.zeros(4)
    while served.sum() < min(12_000, demand.sum()):
        served = np.minimum(served + weights, demand)
    given, _ = max_min(weights * 1.0, demand[:, None] * 1.0, np.array([12_000.0]))
    assert np.ravel(given) == pytest.approx(served, abs=8)


@pytest.mark.parametrize("ends", [{}, {"src": 0, "dst": [1, 2, 3, 4]}], ids=["switch", "NIC"])
@pytest.mark.parametrize(
    ("first", "share"), [(A, 1 / 2), (replace(A, weight=3), 3 / 4), (replace(A, strict=True), 1)]
)
def test_a_class_has_its_weights_share_however_many_queue_pairs_the_other_has(first, share, ends):
    result = simulate(two_classes((first, B), **ends))
    assert result.finish_us[0] == pytest.approx(port_us(4e6) / share, abs=14)
    assert result.completion_us == pytest.approx(port_us(16e6), rel=0.01)


def test_a_setting_gives_a_class_its_own_weight_and_thresholds():
    scenario = two_classes((A, B))
    result = simulate(scenario, {"b.weight": 3, "b.kmin_kb": 8000, "b.kmax_kb": 9000})
    assert result.finish_us[1] == pytest.approx(port_us(12e6) / 0.75, rel=0.02)
    marks = simulate(scenario, {"b.kmin_kb": 10, "b.kmax_kb": 20}).by_class.marks.sum(axis=1)
    assert marks[0] == 0 < marks[1]
    for knobs, said in {"c.weight": "unknown class", "a.pmax": "write pmax alone"}.items():
        with pytest.raises(InputError, match=said):
            scenario.replace(setting=scenario.setting.replace(**{knobs: 1}))


@pytest.mark.slow
@pytest.mark.parametrize("routing", ["ecmp", "adaptive"])
def test_a_class_is_spared_anothers_pauses(routing):
    """Host 0 takes a tenth of its link, and the pauses reach the other leaf's uplinks."""
    fabric = leaf_spine(2, 3, spines=1 + (routing != "ecmp"), buffer_bytes=2**21)
    fabric = fabric.replace(classes=(A, B), routing=routing, slow_receivers=(SlowReceiver(0, 10),))
    traffic = Traffic.of([3, 4, 5], [0, 0, 1], [4e6, 4e6, 4e6], start_us=[0, 0, 300])
    together, apart = (
        simulate(Scenario(fabric, traffic.in_class(name, [False, False, True]), "pfc-only"))
        for name in "ab"
    )
    assert apart.slowdown[2] < 1.15 and together.slowdown[2] > 3
    assert apart.completion_us == pytest.approx(port_us(8e6, 10), rel=0.01)


@pytest.mark.parametrize("mode", ["sampled", pytest.param("smooth", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("gbps", "until_us"), [(25, np.inf), (25, 400), (0, 700)])
def test_a_slow_receiver_takes_its_closed_form_time_and_pauses_its_switch(mode, gbps, until_us):
    fabric = star(5).replace(slow_receivers=(SlowReceiver(0, gbps, until_us=until_us),))
    result = simulate(Scenario(fabric, Traffic.of([1, 2, 3, 4], 0, 1e6), "pfc-only"), mode=mode)
    slow_us = min(until_us, port_us(4e6, gbps or 1e-9))
    assert result.completion_us == pytest.approx(port_us(4e6) + slow_us * (1 - gbps / 100), abs=9)
    paused_us = result.ports().set_index("name").loc["switch0>host0", "paused_us"]
    assert paused_us == pytest.approx(slow_us * (1 - gbps / 100), abs=9)


def lossy_incast(recovery, receivers=1):
    fabric = star(10, buffer_bytes=3e6).replace(classes=(LOSSY,))
    traffic = Traffic.of(np.arange(2, 10), np.arange(8) % receivers, 2e6)
    return Scenario(fabric, traffic, "pfc-only", nic(recovery))


@pytest.mark.parametrize("receivers", [1, 2])
def test_full_lossy_queues_share_the_buffer_and_nothing_is_paused(receivers):
    result = simulate(lossy_incast("selective", receivers))
    assert result.peak_queue_kb == pytest.approx(3000 * 0.5 / (1 + receivers * 0.5), rel=0.02)
    assert result.paused_us == 0 and result.dropped_share > 0.5
    assert result.completion_us == pytest.approx(port_us(16e6 / receivers), abs=1100)


@pytest.mark.slow
def test_going_back_costs_more_than_selective_recovery_and_waits_for_timeouts():
    scenario = lossy_incast("go-back-n")
    slow = scenario.replace(nic=scenario.nic.replace(retransmit_timeout_us=1e5))
    usual, waiting, selective = map(simulate, (scenario, slow, lossy_incast("selective")))
    assert usual.completion_us > 1.5 * selective.completion_us
    assert waiting.completion_us > 1e5 and waiting.steps < 5000  # quiet time is jumped over


@pytest.mark.slow
def test_a_watchdog_frees_the_victims_of_a_receiver_that_has_stopped():
    fabric = leaf_spine(2, 3, spines=1, buffer_bytes=2**21)
    fabric = fabric.replace(slow_receivers=(SlowReceiver(0, 0, until_us=20_000),))
    traffic = Traffic.of([3, 4], [0, 1], 4e6, start_us=[0, 500])
    stuck, freed = (
        simulate(Scenario(fabric.replace(pfc=pfc), traffic, "pfc-only", nic()))
        for pfc in (Pfc(), Pfc(watchdog_us=3000))
    )
    assert stuck.finish_us[1] > 20_000 and stuck.dropped_share == 0
    assert 3000 < freed.finish_us[1] < 6000 and freed.dropped_share > 0.5
    assert 20_000 + port_us(4e6) < freed.finish_us[0] < 21_100 + port_us(4e6)


def random_scenario(seed, recovery):
    """Six hosts under two leaves; ten messages in three classes, of which the last is lossy."""
    random = np.random.default_rng(seed)
    classes = (
        TrafficClass("a", random.uniform(0.2, 5), strict=seed % 3 == 0),
        TrafficClass("c", random.uniform(0.2, 5)),
        replace(LOSSY, drop_share=random.choice([0.25, 1, 8])),
    )
    slow = SlowReceiver(0, random.choice([0, 30, 200]), 50, 400)
    fabric = leaf_spine(2, 3, spines=1).replace(classes=classes, slow_receivers=(slow,))
    shared_bytes = random.choice([6e5, 2e6])
    fabric = fabric.replace(buffer_bytes=set_aside_bytes(fabric).max() + shared_bytes)
    dst = random.choice([0, 0, 0, 1, 4], 10)
    traffic = Traffic.of(
        (dst + random.integers(1, 6, 10)) % 6,
        dst,
        np.exp(random.uniform(np.log(3e4), np.log(8e6), 10)).round(),
        after=[np.flatnonzero(random.random(i) < 0.1) for i in range(10)],
    ).replace(classes=random.choice(np.array([*"abbc"], object), 10))
    return Scenario(fabric, traffic, "pfc-only" if seed % 2 else "hpcc", nic(recovery))


@cache
def random_runs(recovery, mode):
    scenarios = [random_scenario(seed, recovery) for seed in range(10)]
    models = padded([*map(build, scenarios)])
    return [
        (each, model, jax.device_get(run(model, each.setting, 0, mode, series=blank(model))))
        for each, model in zip(scenarios, models, strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("recovery", "mode"), [("go-back-n", "sampled"), ("selective", "smooth")])
class TestOnRandomFabrics:
    def test_bytes_that_are_sent_are_delivered_or_dropped(self, recovery, mode):
        runs = random_runs(recovery, mode)
        for scenario, _, result in runs:
            fabric, sent = scenario.fabric, result.by_class.sent_bytes
            entered, left = (
                sent[:, fabric.is_nic],
                sent[:, fabric.is_nic[np.arange(fabric.ports) ^ 1]],
            )
            dropped = result.by_class.dropped_bytes.sum(axis=1)
            assert result.finished and not dropped[:2].any()
            # ACKs are a sampled load on each port, and make up the difference.
            lost = entered.sum(axis=1) - left.sum(axis=1)
            assert lost == pytest.approx(dropped, abs=2e-3 * float(entered.sum()))
            needed = np.bincount(scenario.traffic.class_on(fabric), scenario.traffic.bytes, 3)
            assert (left.sum(axis=1) >= needed * WIRE - 10 * 2100).all()
        assert sum(result.dropped_share > 0.01 for *_, result in runs) >= 3

    def test_no_port_beats_its_speed(self, recovery, mode):
        for *_, result in random_runs(recovery, mode):
            assert 99 < result.series.gbps.max() <= 100.01

    def test_no_switch_holds_more_than_its_buffer(self, recovery, mode):
        for scenario, _, result in random_runs(recovery, mode):
            fabric = scenario.fabric
            for switch in range(6, 9):
                mine = fabric.port_node == switch
                held_kb = result.series.queue_kb[:, mine].sum(axis=1).max()
                assert 1000 * max(held_kb, result.port_peak_kb[mine].max()) <= fabric.buffer_bytes


@pytest.mark.slow
def test_the_gradient_knows_that_a_weight_speeds_its_class_and_that_marks_spare_drops():
    scenario = two_classes((A, LOSSY), nic=nic("selective"))
    scenario = scenario.replace(fabric=scenario.fabric.replace(buffer_bytes=2e6), setting="hpcc")
    setting = scenario.by_class(scenario.setting)

    def both(setting):
        result = simulate(scenario, setting, mode="smooth", differentiable=True)
        return jax.numpy.stack([result.finish_us[0], result.dropped_share])

    slopes = jax.jacrev(both)(setting)
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(slopes))
    assert slopes["b.weight"][0] > 0 and slopes["b.kmax_kb"][1] > 0
