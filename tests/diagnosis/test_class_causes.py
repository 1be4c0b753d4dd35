"""Loss, a slow receiver and another class are each named where they were planted."""

import pytest

from difffabric import Nic, Scenario, Traffic, compare, diagnose, simulate
from difffabric.diagnosis.counters import forecast
from difffabric.fabric import Pfc, SlowReceiver, TrafficClass, star
from difffabric.formats.devices.counters import read_counters

pytestmark = pytest.mark.slow

FABRIC, NIC = star(5, buffer_bytes=2e6), Nic.named("connectx").replace(retransmit_timeout_us=2000)
INCAST = Traffic.of([1, 2, 3, 4], 0, 2e6)
JOBS = [Traffic.of(1, 0, 2e6).named("light"), Traffic.of([2, 3, 4], 0, 8e6).named("heavy")]


def first_finding(fabric, traffic):
    result = simulate(Scenario(fabric, traffic, "pfc-only", NIC), record=True)
    findings = diagnose(result).findings
    return result, findings.loc[findings["delay_us"].idxmax()]


def test_loss_is_named_with_its_port_and_shows_in_the_counters():
    result, found = first_finding(
        FABRIC.replace(classes=(TrafficClass("a", lossless=False),)), INCAST
    )
    assert (found.cause, found.port) == ("loss", "switch0>host0")
    assert found.delay_us == pytest.approx(float(result.completion_us) - 4 * 163, rel=0.25)
    dropped = forecast(result).query("counter == 'Drop/pkts'")["rise"].sum()
    assert dropped == pytest.approx(float(result.dropped_share) * 8e6 / 4096, rel=0.01)


def test_a_long_timeout_after_a_watchdog_is_loss_and_no_slow_recovery():
    fabric = FABRIC.replace(
        slow_receivers=(SlowReceiver(0, 0, until_us=3000),), pfc=Pfc(watchdog_us=1000)
    )
    result = simulate(Scenario(fabric, INCAST), record=True)
    delays_us = diagnose(result).findings.groupby("cause")["delay_us"].sum()
    assert delays_us["loss"] == pytest.approx(67_109 - 2000, rel=0.05)


def test_a_slow_receiver_is_not_taken_for_a_slow_link():
    fabric = FABRIC.replace(slow_receivers=(SlowReceiver(0, 20),))
    result, found = first_finding(fabric, Traffic.of(1, 0, 4e6))
    assert (found.cause, found.port) == ("slow receiver", "switch0>host0")
    assert found.delay_us == pytest.approx(0.8 * float(result.completion_us), rel=0.1)
    assert diagnose(result).spells["cause"].tolist() == ["slow receiver"]


def test_one_classs_harm_to_another_is_named_with_the_traffic_that_does_it():
    fabric = star(5).replace(classes=(TrafficClass("a"), TrafficClass("b", weight=4)))
    result = simulate(Scenario(fabric, [JOBS[0], JOBS[1].in_class("b")], "pfc-only"), record=True)
    found = diagnose(result).findings.set_index("traffic").loc[["heavy"]]
    delayed = found.query("cause == 'another class'")["delayed"].iloc[0]
    assert delayed["light"] == pytest.approx(4 * 163, rel=0.15)


def test_compare_moves_a_job_to_its_own_class_and_turns_pfc_off():
    scenario = Scenario(FABRIC, JOBS, "pfc-only", NIC)
    vary = {"class.light": ["roce", "own"], "lossless": ["yes", "no"]}
    table = compare(scenario, vary, seeds=2).table.query("job == 'light'")
    shared, _, own, _ = table["time_us"]
    assert [shared, own] == pytest.approx([4 * 163, 2 * 163], rel=0.15)
    assert (table["dropped_share"] > 0).tolist() == [False, True] * 2


def test_a_queues_drops_are_read(tmp_path):
    (path := tmp_path / "queues.txt").write_text(
        "Port TxQ Counter/pkts Counter/bytes Drop/pkts Drop/bytes\nEthernet0 UC3 9 9 1,200 9\n"
    )
    assert read_counters(path) == {("Drop/pkts", "Ethernet0"): 1200}
