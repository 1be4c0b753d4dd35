"""What no run may do, on inputs whose right values follow from arithmetic, and on random ones."""

from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest

from difffabric import (
    Fabric,
    InputError,
    Nic,
    Scenario,
    Setting,
    Traffic,
    build,
    load,
    run,
    simulate,
)
from difffabric.control.knobs import KNOBS
from difffabric.engine.padding import padded
from difffabric.engine.series import blank
from difffabric.fabric import star
from difffabric.fabric.buffers import set_aside_bytes

INPUTS = Path(__file__).with_name("physics")
SHIFT_US = 586_000 * 1024.0  # ten minutes
RANDOM_CASES = 10


def played(name):
    return simulate(load(INPUTS / f"{name}.toml"))


def port_us(messages, size, gbps):
    return messages * (size + 82 * np.ceil(size / 4096)) / (125 * gbps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "least_us", "most_us"),
    [
        ("small-incast", port_us(63, 2**15, 400), port_us(63, 2**15, 400) + 4.2),
        ("short-hops", port_us(320, 2**15, 400), port_us(320, 2**15, 400) + 40 * 0.92),
        ("back-to-back", port_us(200, 2**16, 100) + 4, port_us(200, 2**16, 100) + 4.4),
    ],
)
def test_messages_take_their_ports_time_and_no_more_than_their_round_trips(name, least_us, most_us):
    assert least_us <= played(name).completion_us <= most_us


@pytest.mark.slow
def test_128_senders_fill_a_switch_but_do_not_overfill_it():
    result = played("over-buffer")
    assert 2**23 < 1000 * result.peak_queue_kb <= 2**24
    assert result.completion_us == pytest.approx(port_us(128, 2e6, 800), rel=0.01)


@pytest.mark.slow
def test_a_message_at_600_s_takes_as_long_as_one_at_0():
    result = played("late-start")
    assert result.finish_us[0] - 600e6 == pytest.approx(2 * port_us(1, 4096, 100) + 4, abs=0.01)


def test_connections_follow_the_messages_in_flight():
    model = build(load(INPUTS / "small-poisson.toml"))
    assert model.schedule.messages > 25_000 and len(model.schedule.first) < 500


def random_scenario(seed, nic, shift_us=0.0):
    """Six hosts under two leaves and two spines; eight messages, some of which wait for others."""
    random = np.random.default_rng(seed)

    def between(low, high, size=None):
        return np.exp(random.uniform(np.log(low), np.log(high), size))

    gbps = [1, 800, between(1, 800)][min(seed % 5, 2)]
    delay_us = [10_000, 0.05, between(0.05, 100)][min(seed % 7, 2)]
    ends = [(host, 6 + host // 3) for host in range(6)] + [(6, 8), (6, 9), (7, 8), (7, 9)]
    links = [(*pair, max(gbps * random.choice([1, 1, 0.25]), 1), delay_us) for pair in ends]
    fabric = Fabric.of(links, switches=range(6, 10), buffer_bytes=1e12)
    shared_bytes = between(3e5, 3e7)
    fabric = fabric.replace(buffer_bytes=set_aside_bytes(fabric).max() + shared_bytes)

    dst = random.choice([0, 0, 0, 1, 4], 8)
    src = (dst + random.integers(1, 6, 8)) % 6
    most_bytes = 1e9 if gbps == 800 else 2e5 * gbps
    sizes = np.r_[1, most_bytes, between(1, most_bytes, 3), between(1e4, most_bytes / 2, 3)].round()
    traffic = Traffic.of(
        src,
        dst,
        random.permutation(sizes),
        start_us=shift_us + random.choice([0, 0, 1.5, 37.25], 8),
        after=[np.flatnonzero(random.random(i) < 0.15) for i in range(8)],
    )
    knobs = {
        name: between(*knob.search)
        for name, knob in KNOBS.items()
        if knob.search and knob.search[0]
    }
    knobs |= {"kmax_kb": knobs["kmin_kb"] + knobs["kmax_kb"], "min_rate_mbps": 50 * gbps}
    setting = "pfc-only" if seed % 3 == 0 else Setting.from_dict(knobs)
    return Scenario(fabric, traffic, setting, nic)


@cache
def random_runs(nic, mode):
    """Each scenario with its model, its result, and the result of the same ten minutes later."""
    scenarios = [
        random_scenario(seed, nic, shift_us)
        for seed in range(RANDOM_CASES)
        for shift_us in (0, SHIFT_US)
    ]
    models = padded([build(each) for each in scenarios])
    results = [
        run(model, scenario.setting, 0, mode, series=blank(model))
        for scenario, model in zip(scenarios, models, strict=True)
    ]
    results = [jax.device_get(each).precise() for each in results]
    return list(zip(scenarios[::2], models[::2], results[::2], results[1::2], strict=True))


@pytest.mark.parametrize(
    ("nic", "mode"),
    [
        ("connectx", "sampled"),
        pytest.param("connectx", "smooth", marks=pytest.mark.slow),
        pytest.param("hpcc-ns3", "sampled", marks=pytest.mark.slow),
        pytest.param("hpcc-ns3", "smooth", marks=pytest.mark.slow),
    ],
)
class TestOnRandomFabrics:
    def test_no_port_carries_more_than_its_speed_allows(self, nic, mode):
        for _, model, result, _ in random_runs(nic, mode):
            wire_bytes, routes = model.network.wire_bytes(model.schedule.bytes)[:8], model.routes
            for port in np.unique(routes.data[routes.data >= 0]):
                mine = (routes.data[:8] == port).any(axis=1)
                for end_us in result.finish_us[mine]:
                    carried = np.asarray(wire_bytes)[mine & (result.finish_us <= end_us)].sum()
                    span_us = end_us - result.start_us[mine].min()
                    assert carried <= 1.0001 * model.network.speed[port] * span_us

    def test_no_message_beats_its_time_alone_or_starts_too_soon(self, nic, mode):
        for scenario, _, result, _ in random_runs(nic, mode):
            assert result.finished
            assert (result.finish_us - result.start_us >= 0.9999 * result.ideal_us - 0.01).all()
            for message, start_us in enumerate(result.start_us):
                waited = result.finish_us[scenario.traffic.after(message)]
                due_us = waited.max(initial=scenario.traffic.start_us[message])
                assert start_us == pytest.approx(due_us, rel=1e-6, abs=0.01)

    def test_no_switch_holds_more_than_its_buffer(self, nic, mode):
        runs = random_runs(nic, mode)
        for scenario, _, result, _ in runs:
            fabric = scenario.fabric
            for switch in range(6, 10):
                mine = fabric.port_node == switch
                held_kb = result.series.queue_kb[:, mine].sum(axis=1).max()
                assert 1000 * max(held_kb, result.port_peak_kb[mine].max()) <= fabric.buffer_bytes
        assert sum(result.paused_us > 0 for _, _, result, _ in runs) >= 2

    def test_bytes_are_conserved(self, nic, mode):
        """Each port sends its messages' bytes, and ACKs, whose load is sampled every few steps."""
        for _, model, result, _ in random_runs(nic, mode):
            wire_bytes = np.asarray(model.network.wire_bytes(model.schedule.bytes))[:8]
            assert result.sent_share == pytest.approx(1, rel=1e-5)
            for port, sent_bytes in enumerate(result.port_sent_bytes):
                data, acked = ((each[:8] == port).any(axis=1) @ wire_bytes for each in model.routes)
                acks = acked * model.network.ack_cost[port]
                assert data * (1 - 1e-4) - 1 <= sent_bytes <= data * (1 + 1e-4) + 4 * acks + 4096

    def test_a_later_start_shifts_the_result_and_changes_nothing_else(self, nic, mode):
        for _, _, result, later in random_runs(nic, mode):
            assert later.finish_us - SHIFT_US == pytest.approx(result.finish_us, rel=1e-4, abs=0.01)
            assert later.port_peak_kb == pytest.approx(result.port_peak_kb, rel=1e-3, abs=0.01)


def test_a_delay_that_no_delay_line_holds_is_refused():
    nic = Nic.named("connectx").replace(cnp_delay_us=1e9)
    with pytest.raises(InputError, match="too long for steps"):
        build(Scenario(star(2), Traffic.of(0, 1, 1e6), nic=nic, step_us=0.5))
