"""The diagnosis, on runs whose cause and delay are known beforehand."""

import io
import runpy
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from difffabric import InputError, Scenario, Traffic, diagnose, simulate
from difffabric.fabric import leaf_spine
from difffabric.report import page
from difffabric.report.tables import hottest_ports
from difffabric.traffic.compose import labelled
from difffabric.traffic.graph import Collective

PLANTED = runpy.run_path(str(Path(__file__).parents[2] / "experiments" / "diagnosis_planted.py"))
US_PER_MB = 83  # at 100 Gb/s, with ns-3's headers and whole nanoseconds
NAME = "<b>$x$ save</b>"


def on_two_spines(parts, spine):
    """The planted scenarios' fabric and shape, without DCQCN, so that times have closed forms."""
    traffic = Traffic.merge(parts)
    idle = Traffic.of([15] * (16 - len(traffic)), 14, 1).named("idle")
    traffic = Traffic.merge([traffic, idle])
    spine = np.resize(spine, 16)
    path = np.column_stack([16 + traffic.src // 4, 20 + spine, 16 + traffic.dst // 4])
    path[path[:, 0] == path[:, 2], 1:] = -1
    fabric = leaf_spine(4, 4, spines=4, buffer_bytes=4 * 2**20)
    return Scenario(fabric, traffic.replace(path=path), "pfc-only", "hpcc-ns3")


@pytest.fixture(scope="module")
def storm():
    """A checkpoint into host 12, and a job that only shares an uplink with one of its senders."""
    save = Traffic.of([0, 4, 5, 8, 9, 13], 12, 8e6, start_us=100).named(NAME)
    parts = [save, Traffic.of(1, 6, 1.2e7).named("victim"), Traffic.of(10, 3, 8e6).named("apart")]
    return diagnose(simulate(on_two_spines(parts, [0, 1, 1, 2, 2, 0, 0, 3]), record=True))


@pytest.mark.slow
@pytest.mark.parametrize("cause", PLANTED["CAUSES"])
def test_a_planted_cause_is_named_first_and_at_its_port(cause):
    assert [PLANTED["named_first"](cause, seed) for seed in range(3)] == [(cause, True)] * 3


def test_pauses_are_traced_to_the_port_and_the_traffic_that_began_them(storm):
    spell, result = storm.spells.iloc[0], storm.result
    assert spell["traffic"] == NAME and spell["cause"] == "incast" and spell["start_us"] >= 100
    assert spell["port"] == "leaf3>host12"
    assert "leaf3>host12" in storm.sentences()[0]
    assert storm.spells["paused_us"].sum() == pytest.approx(float(result.paused_us), rel=1e-4)


def test_each_jobs_delay_is_its_time_less_what_its_bytes_need(storm):
    jobs, incast = storm.jobs.set_index("job"), storm.findings.iloc[0]
    assert jobs["delay_us"]["victim"] == pytest.approx(
        jobs["time_us"]["victim"] - 12 * US_PER_MB, rel=0.1
    )
    assert jobs["needed_us"][NAME] == pytest.approx(6 * 8 * US_PER_MB, rel=0.02)
    assert jobs["delay_us"][[NAME, "apart"]].max() < 10
    assert set(incast["delayed"]) == {"victim"} and incast["knob_mends"] == "partly"


def test_an_incast_that_pauses_nothing_gets_no_advice_on_pauses_or_on_its_order():
    scenario = on_two_spines([Traffic.of([0, 4, 8, 13], 12, 4e6).named("save")], [0, 1, 2, 3])
    roomy = scenario.fabric.replace(buffer_bytes=2**28)
    diagnosis = diagnose(simulate(scenario.replace(fabric=roomy, setting="hpcc"), record=True))
    save, said = diagnosis.jobs.iloc[0], " ".join(diagnosis.sentences())
    assert save["needed_us"] == pytest.approx(16 * US_PER_MB, rel=0.02)
    assert save["delay_us"] == pytest.approx(save["time_us"] - 16 * US_PER_MB, rel=0.15)
    assert f"at most {save['time_us'] - save['needed_us']:,.0f} us can be won" in said
    assert "pauses" not in said and "stagger" not in said and "different times" not in said


def test_where_dcqcn_is_off_the_advice_is_to_turn_it_on(storm):
    scenario = storm.result.scenario
    off = scenario.replace(nic=scenario.nic.replace(send_no_cnps=("host12",)))
    advice = diagnose(storm.result.replace(scenario=off)).findings["advice"][0]
    assert "turn it on" in advice and "kmin_kb" not in advice
    assert "kmin_kb" in storm.findings["advice"][0]


def test_of_two_jobs_at_one_receiver_each_is_delayed_by_the_others_bytes():
    parts = [Traffic.of([0, 4], 12, 4e6).named("a"), Traffic.of([8, 9], 12, 4e6).named("b")]
    diagnosis = diagnose(simulate(on_two_spines(parts, [0, 1, 2, 3]), record=True))
    jobs = diagnosis.jobs[:2]
    assert jobs["needed_us"].tolist() == pytest.approx([8 * US_PER_MB] * 2, rel=0.02)
    lost_us = jobs["time_us"] - 8 * US_PER_MB
    assert jobs["delay_us"].tolist() == pytest.approx(lost_us.tolist(), rel=0.15)
    assert "run these jobs at different times" in diagnosis.findings["advice"][0]


def test_too_few_bytes_in_flight_over_a_long_link_are_named_with_buffsize():
    """4 MiB a round trip of 800 us is 42 Gb/s, so on links of 100 over half the time is lost."""
    fabric = leaf_spine(2, 1, spines=1, buffer_bytes=2**28)
    fabric = fabric.replace(delay_us=np.where(np.arange(4) == fabric.uplinks[0], 400.0, 0))
    traffic = Traffic.of(0, 1, 1e8, window_bytes=4 * 2**20)
    for sent, advice in (
        (traffic, "`window_bytes`"),
        (labelled(traffic, Collective("dp", "all-reduce", 2, 1e8)), "`buffsize`"),
    ):
        diagnosis = diagnose(simulate(Scenario(fabric, sent, nic="hpcc-ns3"), record=True))
        first = diagnosis.findings.iloc[0]
        assert first["cause"] == "small window" and advice in diagnosis.sentences()[0]
        assert first["delay_us"] == pytest.approx(1e8 / 2**22 * 800 - 100 * US_PER_MB, rel=0.1)


@pytest.mark.parametrize("routing", ["spray", "adaptive"])
def test_spread_packets_meet_every_slow_link_and_never_collide(routing):
    """One of leaf0's four uplinks has a quarter of its speed."""
    fabric = leaf_spine(2, 4, spines=4, buffer_bytes=4 * 2**20).replace(routing=routing)
    traffic = Traffic.of(np.arange(4), 4 + np.arange(4), 8e6)
    for port in (f"leaf0>spine{spine}" for spine in range(4)):
        is_slow = np.arange(16) == fabric.port_labels.index(port) // 2
        slowed = fabric.replace(gbps=np.where(is_slow, 25.0, 100))
        result = simulate(Scenario(slowed, traffic, "pfc-only", "hpcc-ns3"), record=True)
        findings, lost_us = diagnose(result).findings, float(result.completion_us) - 8 * US_PER_MB
        assert findings[["cause", "port"]].values.tolist() == [["slow link", port]]
        assert findings["delay_us"][0] == pytest.approx(lost_us, rel=0.1)


def test_full_uplinks_are_no_collision_and_idle_ones_are():
    def first(spines, fabric):
        src = np.arange(len(spines)) % 4
        scenario = on_two_spines([Traffic.of(src, 4 + src, 4e6)], spines)
        scenario = scenario.replace(fabric=scenario.fabric.replace(**fabric))
        return diagnose(simulate(scenario, record=True)).findings.iloc[0]

    collision = first([0, 0, 1, 2], {})
    assert (collision["cause"], collision["knob_mends"]) == ("ECMP collision", "no")
    assert collision["delay_us"] == pytest.approx(4 * US_PER_MB, rel=0.1)
    assert (
        first([0, 1, 2, 3] * 2, {"gbps": np.repeat([100.0, 25], 16)})["cause"] == "oversubscription"
    )


def test_a_calm_run_has_no_findings_and_an_unrecorded_one_no_diagnosis():
    result = simulate(on_two_spines([Traffic.of(0, 4, 1e6)], [0]), record=True)
    assert diagnose(result).sentences()[0].startswith("No port was paused, and no job lost")
    with pytest.raises(InputError, match="record=True"):
        diagnose(type(result)(**vars(result) | {"series": None}))


def test_a_run_that_gave_up_is_diagnosed_too(storm):
    cut_short = diagnose(simulate(storm.result.scenario.replace(limit_us=900), record=True))
    assert cut_short.findings["cause"][0] == "incast" and np.isinf(cut_short.jobs["time_us"][0])


def test_no_labels_collide_no_legend_covers_a_plot_and_the_peak_is_the_tables(storm):
    for figure in (storm.plot(), run := storm.result.plot()):
        FigureCanvasAgg(figure).print_png(io.BytesIO())
        legends = [
            each.get_legend().get_window_extent() for each in figure.axes if each.get_legend()
        ]
        assert legends and not any(
            box.overlaps(each.bbox) for box in legends for each in figure.axes
        )
        texts = [text.get_window_extent() for each in figure.axes for text in each.texts]
        assert not any(a.overlaps(b) for a, b in combinations([*texts, *legends], 2))
    for axes in run.axes:
        left, right = axes.get_xlim()
        ticks = [t for t in axes.get_xticklabels() if left <= t.get_position()[0] <= right]
        boxes = [each.get_window_extent().padded(3) for each in ticks if each.get_text()]
        assert not any(a.overlaps(b) for a, b in pairwise(boxes))
    highest = max(np.max(line.get_ydata()) for line in run.axes[0].lines)
    assert highest == storm.result.peak_queue_kb == hottest_ports(storm.result)["peak_kb"].max()


def test_the_page_keeps_names_as_text(storm):
    html = page.run_page(storm)
    assert NAME not in html and "&lt;b&gt;$x$ save" in html
