"""The search space, objectives, conditions and statistics. Nothing here runs the model."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from tuning_support import colliding, incast

from difffabric import InputError, Scenario, Setting, Traffic
from difffabric.cli import tune_options
from difffabric.control.knobs import KNOBS
from difffabric.control.nic import Nic
from difffabric.engine.build import build, route
from difffabric.fabric import fat_tree, leaf_spine, star
from difffabric.tuning import Condition, pareto
from difffabric.tuning.conditions import conditions_for
from difffabric.tuning.guards import guards_of
from difffabric.tuning.objectives import FIGURES, Objective
from difffabric.tuning.problem import Problem
from difffabric.tuning.scores import Scores
from difffabric.tuning.search import Search
from difffabric.tuning.space import Space
from difffabric.tuning.verdict import Verdict
from difffabric.tuning.what_if import bound_us

FAST_UPLINKS = Scenario(
    leaf_spine(2, 4, spines=2, uplink_gbps=400), Traffic.of(range(4), range(4, 8), 1e6)
)
points = st.integers(0, 10**6).map(np.random.default_rng)


def test_the_default_space_has_the_knobs_of_the_nic_and_never_the_window():
    ns3, connectx = Space.of([incast()]).names, Space.of([FAST_UPLINKS]).names
    assert len(ns3) == 12
    assert "min_time_between_cnps" in set(connectx) - set(ns3)
    assert not {"window", "rate_to_set_on_first_cnp"} & set(connectx)


@pytest.mark.parametrize("by", ["fabric", "speed", "tier", "port"])
@given(random=points)
def test_every_point_is_a_valid_setting_on_the_grid_and_comes_back(by, random):
    space = Space.of([FAST_UPLINKS], by=by)
    setting = space.snap(random.uniform(-0.2, 1.2, space.size))
    assert Setting.from_dict(setting.to_dict()) == setting
    for name in space.names:
        steps = setting[name] / KNOBS[name].grid
        np.testing.assert_allclose(steps, np.round(steps), atol=1e-6)
    assert space.snap(space.encode(setting)) == setting


@given(random=points)
def test_frozen_knobs_stay_and_bounded_ones_keep_within_for_presets_too(random):
    space = Space.of([incast()], freeze=["kmax_kb", "g"], bounds={"ai_mbps": (30.5, 60)})
    for setting in (space.snap(random.random(space.size)), space.adopt(preset("pfc-only"))):
        assert (setting.kmax_kb, setting.g) == (1600, 1 / 256)
        assert 31 <= setting.ai_mbps <= 60
        assert setting.kmin_kb <= 1600


def preset(name):
    return Setting.preset(name, incast())


def test_thresholds_regroup_to_what_each_port_had():
    kmin = {
        by: Space.of([FAST_UPLINKS], by=by).base.to_dict()["kmin_kb"] for by in ("speed", "tier")
    }
    assert kmin == {"speed": {"100G": 400, "400G": 1600}, "tier": {"tier 1": 400, "tier 2": 400}}
    assert Space.of([FAST_UPLINKS], by="port").size == 12 + 3 * (8 + 8)


def test_a_point_has_a_gradient_in_the_logarithm_of_its_knob():
    space = Space.of([incast()], knobs=["increase_timer_us"])
    slope = jax.grad(lambda point: space.decode(point).increase_timer_us)(np.array([0.5]))
    np.testing.assert_allclose(slope, np.sqrt(20 * 900) * np.log(900 / 20), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"freeze": ["kmin"]}, "did you mean 'kmin_kb'"),
        ({"knobs": ["g"], "freeze": ["g"]}, "nothing to tune"),
        ({"knobs": ["rpg_gd"]}, "does nothing under this NIC"),
        ({"bounds": {"pmax": (0.5, 0.1)}}, "in order"),
        ({"bounds": {"pmax": (0.5, 3)}}, "outside its range"),
        ({"bounds": {"ai_mbps": (5.2, 5.7)}}, "steps of 1"),
        ({"bounds": {"g": (0.1, 0.2)}, "freeze": ["g"]}, "both frozen and bounded"),
        ({"bounds": {"kmin_kb": (2000, 3000)}, "freeze": ["kmax_kb"]}, "held above kmax_kb"),
        ({"by": "ports"}, "did you mean 'port'"),
    ],
)
def test_an_impossible_space_is_refused_with_its_cause(options, words):
    with pytest.raises(InputError, match=words):
        Space.of([incast()], **options)


@pytest.mark.parametrize(
    ("wish", "limits", "words"),
    [
        ("cost", None, "did you mean 'cost_us'"),
        ({"cost_us": -1}, None, "0 or more"),
        ({"cost_us": 0}, None, "not all 0"),
        ("cost_us", {"paused_us": "today"}, "'current' or a number"),
        ("cost_us", {"paused_us": float("nan")}, "'current' or a number"),
    ],
)
def test_a_bad_objective_is_refused_with_its_cause(wish, limits, words):
    with pytest.raises(InputError, match=words):
        Objective.of(wish, limits)


def scores(after, objective=None, conditions=(), case=None, judge="mean"):
    """Today's setting, with every figure at 100, and one other with these figures by draw."""
    problem = Problem.of([incast()], objective or Objective.of(), None, conditions, judge)
    draws = len(next(iter(after.values())))
    today = np.full((draws, problem.figure_count), 100.0)
    figures, finished = today.copy(), np.ones(draws, bool)
    for name, values in after.items():
        figures[:, list(FIGURES).index(name)] = values
    case = np.zeros(draws, int) if case is None else np.array(case)
    return Scores(problem, case, today, finished, figures[None], finished[None])


def verdict(*arguments, **options):
    found = scores(*arguments, **options)
    return Verdict(found.problem, [], [], found, worth=0.01)


def test_the_interval_is_students_for_the_mean():
    costs = np.array([70, 71, 69, 70.5, 69.2])
    low, high = stats.ttest_1samp(costs, 0).confidence_interval()
    expected = 1 - np.array([costs.mean(), high, low]) / 100
    np.testing.assert_allclose(verdict({"cost_us": costs}).gain, expected, atol=2e-4)


def test_a_search_weighs_conditions_or_takes_the_worst_but_the_verdict_is_as_given():
    both = {"conditions": (Condition(weight=3), Condition(buffer=0.5)), "case": [0, 0, 1, 1]}
    costs = {"cost_us": [50, 50, 90, 90]}
    assert np.exp(scores(costs, **both).goal) == pytest.approx(0.5**0.75 * 0.9**0.25)
    assert np.exp(scores(costs, **both, judge="worst").goal) == pytest.approx(0.9)
    assert verdict(costs, **both).gain.mean == pytest.approx(0.5)


def test_more_fairness_and_throughput_are_gains():
    objective = Objective.of({"fairness": 1, "throughput_gbps": 1})
    better = verdict({"fairness": [125, 125], "throughput_gbps": [125, 125]}, objective)
    assert better.gain.mean == pytest.approx(0.2)


LATE = {"conditions": [Condition("late CNPs", must_gain=True)]}
PEAK = {"objective": Objective.of(limits={"peak_queue_kb": 50})}


@pytest.mark.parametrize("costs", [[80, 120, 90, 100], [99.5, 99.51, 99.49]])
def test_a_gain_that_is_unsure_or_small_is_refused(costs):
    assert verdict({"cost_us": costs}).refusal == "no sure gain"


@pytest.mark.parametrize(
    ("after", "options", "name", "change"),
    [
        ({"cost_us": [60, 61], "completion_us": [103, 103]}, {}, "completion_us", 0.03),
        ({"cost_us": [40, 40, 110, 110]}, LATE | {"case": [0, 0, 1, 1]}, "late CNPs", 0.1),
        ({"cost_us": [60, 61]}, PEAK, "peak_queue_kb", 110 / 60 - 1),
        (
            {"cost_us": [40, 40, 40, 40], "completion_us": [50, 50, 104, 104]},
            LATE | {"case": [0, 0, 2, 2]},
            "a few senders with long messages",
            0.04,
        ),
    ],
)
def test_a_finalist_is_refused_for_its_true_reason(after, options, name, change):
    found = verdict(after, **options)
    failed = found.checks().query("not passes")
    assert (found.refusal, failed["name"].tolist()) == ("fails a check", [name])
    assert failed["change"].item() == pytest.approx(change)


def test_slower_is_accepted_only_where_the_user_lifts_the_limit():
    lifted = Objective.of(limits={"completion_us": None})
    assert verdict({"cost_us": [60, 61], "completion_us": [103, 103]}, lifted).refusal is None


def test_only_the_fabric_as_given_lifts_the_guards():
    def guards(**options):
        objective = Objective.of(limits={"completion_us": None})
        return len(Problem.of([incast()], objective, **options).guards)

    (of_its_class,) = guards_of(incast())
    assert guards() == guards(conditions=[Condition(buffer=0.5)]) == len(of_its_class.bytes)
    assert guards(conditions=[]) == 0


@pytest.mark.parametrize(
    ("fabric", "links"), [(star(2), 2), (FAST_UPLINKS.fabric, 4), (fat_tree(4), 6)]
)
def test_every_hop_of_the_guards_ring_crosses_the_top_tier(fabric, links):
    (guards,) = guards_of(Scenario(fabric, Traffic.of([0], [1], 1e6)))
    in_ring = guards.bytes["a ring across the fabric"] > 0
    assert in_ring.sum() == len(fabric.hosts)
    assert ((route(guards.scenario).data[in_ring] >= 0).sum(axis=1) == links).all()


def test_connectx_must_gain_with_late_cnps_and_with_the_cnp_gap_per_port():
    musts = [each for each in conditions_for([FAST_UPLINKS], None) if each.must_gain]
    assert any(each.cnp_delay_us == 55 for each in musts)
    assert any(each.cnp_gap_per_port for each in musts)


def test_ecmp_is_drawn_again_unless_paths_are_given():
    def routings(scenario):
        given, *_ = conditions_for([scenario], None)
        return len({np.asarray(given.model(scenario, n).routes.data).tobytes() for n in range(6)})

    assert routings(FAST_UPLINKS) > routings(colliding()) == 1


def test_with_no_conditions_senders_still_start_out_of_step():
    (given,) = conditions_for([incast()], [])
    assert 0 < np.ptp(given.model(incast(), 0).schedule.start_us[:-1]) < 1


def test_twice_the_fan_in_sends_the_same_bytes_on_twice_the_queue_pairs():
    chain = Traffic.of([1, 1, 2], [0, 1, 0], 4.0, after=[[], [0], [1]])
    split = Condition(fan_in=2).scenario(incast().replace(traffic=chain)).traffic
    assert (split.src.tolist(), split.bytes.tolist()) == ([1, 1, 2, 1, 2], [2, 4, 2, 2, 2])
    assert split.queue_pair.tolist() == [0, 0, 0, 1, 1]
    assert (sorted(split.after(1)), split.after(4).tolist()) == ([0, 3], [1])


def test_a_condition_changes_what_it_names():
    condition = Condition(slow_links=0.25, slow_to=0.5, cnp_delay_us=20, buffer=0.5, jitter_us=8)
    model, fabric = condition.model(FAST_UPLINKS, 0), FAST_UPLINKS.fabric
    slow = np.flatnonzero(model.network.capacity_share[0] == 0.5)
    assert len(slow) == 2
    assert set(slow // 2) < set(fabric.uplinks)
    assert model.network.cnp_delay_us == 20
    assert model.network.buffer_bytes == pytest.approx(fabric.buffer_bytes / 2, rel=0.05)
    assert 0 < np.ptp(model.schedule.start_us[:-1]) < 8
    assert np.asarray(build(FAST_UPLINKS).network.capacity_share).min() == 1


def test_another_nic_as_a_condition_reacts_as_that_nic_with_the_same_packets():
    nic, old = Condition(nic="connectx-3").scenario(FAST_UPLINKS).nic, Nic.named("connectx-3")
    assert nic.behaviours == old.behaviours != FAST_UPLINKS.nic.behaviours
    assert (nic.cnp_gap, nic.payload_bytes) == (old.cnp_gap, FAST_UPLINKS.nic.payload_bytes)


@pytest.mark.parametrize("routing", ["spray", "adaptive"])
def test_spread_packets_are_bound_by_all_their_uplinks_together(routing):
    fabric = leaf_spine(2, 4, spines=2, uplink_gbps=50).replace(routing=routing)
    for senders in (1, 3):
        traffic = Traffic.of(np.arange(senders), 4 + np.arange(senders), 1e6)
        found_us = bound_us(Scenario(fabric, traffic, nic="hpcc-ns3"), np.zeros(senders))
        assert found_us == pytest.approx(senders * 83, rel=0.01)


@pytest.mark.parametrize("law", ["dcqcn", "dctcp", "timely", "hpcc"])
def test_a_fronts_descents_start_under_the_scenarios_law(law, monkeypatch):
    scenario, started = (
        incast().replace(setting=incast().setting.overlaid({"law": law}, incast())),
        [],
    )
    monkeypatch.setattr(pareto, "descend", lambda search, starts, _: started.append(starts[0].law))
    problem = Problem.of([scenario], Objective.of(), conditions=[])
    pareto._descended(Search(problem, Space.of([scenario]), *[None] * 6), 10)
    assert started == [law] * 2


def test_the_given_condition_comes_first_and_the_others_are_named():
    names = [each.name for each in conditions_for([incast()], [Condition(buffer=0.5)])]
    assert names == ["as given", "buffer=0.5"]


def test_the_bound_is_the_busiest_port_from_the_worst_release_on():
    assert bound_us(incast(), np.zeros(4)) == pytest.approx(4 * 1500 * 0.083, rel=1e-4)
    late = incast().replace(traffic=Traffic.of([1, 2, 3], 0, 1e6, start_us=[0, 500, 500]))
    assert bound_us(late, np.full(3, 87.0)) == pytest.approx(500 + 2 * 83, rel=1e-4)


def test_options_are_read_with_their_units():
    assert tune_options.bounds(["KMIN_KB=50:1 MB", "ai_mbps=100:2Gbps,pmax=5%:0.5"]) == {
        "kmin_kb": (50, 1000),
        "ai_mbps": (100, 2000),
        "pmax": (0.05, 0.5),
    }
    assert tune_options.limits(["paused_us", "completion_us=none", "queue_delay_us=1ms"]) == {
        "paused_us": "current",
        "completion_us": None,
        "queue_delay_us": 1000,
    }
    assert tune_options.conditions(["slow_links=25%,other_paths,weight=2", "none"]) == [
        Condition(slow_links=0.25, other_paths=True, weight=2)
    ]


def test_a_threshold_that_is_only_written_another_way_is_no_change():
    by_speed = {"kmin_kb": {"100G": 150, "400G": 150}, "kmax_kb": {"100G": 900, "400G": 3600}}
    fabric = leaf_spine(2, 4, spines=1, uplink_gbps=400)
    scenario = Scenario(fabric, Traffic.of([0], [4], 1e6), Setting.from_dict(by_speed))
    answer = Setting.from_dict({"kmin_kb": 150, "kmax_kb": 900})  # four times that at 400G
    assert Space.of([scenario]).changed(answer) == ["kmin_kb"]
