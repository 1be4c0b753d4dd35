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
from difffabric.engine.model import build
from difffabric.fabric import leaf_spine
from difffabric.tuning import Condition
from difffabric.tuning.conditions import around, with_given
from difffabric.tuning.evaluation.evaluator import Evaluator
from difffabric.tuning.evaluation.scores import Scores
from difffabric.tuning.objectives import FIGURES, Objective
from difffabric.tuning.optimizers.effort import Effort
from difffabric.tuning.space import Space
from difffabric.tuning.verdict import refusals, wording
from difffabric.tuning.verdict.causes import bound_us

FAST_UPLINKS = Scenario(
    leaf_spine(2, 4, spines=2, uplink_gbps=400), Traffic.of(range(4), range(4, 8), 1e6)
)
GIVEN = (Condition(),)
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


def scores(after, objective=None, conditions=GIVEN, condition=None, worst=False):
    """The current setting, with every figure at 100, and one other with these figures by draw."""
    draws = len(next(iter(after.values())))
    figures = np.full((2, draws, 1, len(FIGURES)), 100.0)
    for name, values in after.items():
        figures[1, :, 0, list(FIGURES).index(name)] = values
    condition = np.zeros(draws, int) if condition is None else np.array(condition)
    finished, objective = np.ones((2, draws), bool), objective or Objective.of()
    return Scores(
        figures, finished, figures[0], condition, conditions, np.ones(1), objective, worst
    )


def test_the_interval_is_students_for_the_mean_logarithm():
    costs = np.array([70, 74, 66, 81, 69.0])
    low, high = stats.ttest_1samp(np.log(costs / 100), 0).confidence_interval()
    expected = 1 - stats.gmean(costs) / 100, 1 - np.exp(high), 1 - np.exp(low)
    np.testing.assert_allclose(scores({"cost_us": costs}).gain(1), expected)


def test_conditions_count_by_weight_or_by_the_worst():
    both = {"conditions": (Condition(weight=3), Condition(buffer=0.5)), "condition": [0, 0, 1, 1]}
    costs = {"cost_us": [50, 50, 90, 90]}
    assert scores(costs, **both).gain(1).mean == pytest.approx(1 - 0.5**0.75 * 0.9**0.25)
    assert scores(costs, **both, worst=True).gain(1).mean == pytest.approx(0.1)


def test_more_fairness_and_throughput_are_gains():
    objective = Objective.of({"fairness": 1, "throughput_gbps": 1})
    better = scores({"fairness": [125, 125], "throughput_gbps": [125, 125]}, objective)
    assert better.gain(1).mean == pytest.approx(0.2)


LATE = {"conditions": (Condition(), Condition("late CNPs", must_gain=True))}


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (scores({"cost_us": [80, 120, 90, 100]}), "nothing was reliably better"),
        (scores({"cost_us": [60, 61], "completion_us": [103, 103]}), "completion time is 3.0%"),
        (scores({"cost_us": [99.5, 99.51, 99.49]}), "worth making from 1.0%"),
        (scores({"cost_us": [40, 40, 110, 110]}, **LATE, condition=[0, 0, 1, 1]), "with late CNPs"),
        (
            scores({"cost_us": [60, 61]}, Objective.of(limits={"peak_queue_kb": 50})),
            "peak queue is 83.3%",
        ),
    ],
)
def test_a_finalist_is_refused_for_its_true_reason(found, words):
    assert words in refusals.on_unseen_draws(found, [incast()], worth=0.01)


def test_slower_is_accepted_only_where_the_user_lifts_the_limit():
    lifted = Objective.of(limits={"completion_us": None})
    found = scores({"cost_us": [60, 61], "completion_us": [103, 103]}, lifted)
    assert refusals.on_unseen_draws(found, [incast()], worth=0.01) is None


def test_connectx_must_gain_with_late_cnps_and_with_the_cnp_gap_per_port():
    musts = [each for each in around((FAST_UPLINKS,)) if each.must_gain and each.fan_in == 1]
    found = [(each.cnp_delay_us, each.cnp_gap_per_port) for each in musts]
    assert found == [(55, False), (0, True)]


def test_ecmp_is_drawn_again_unless_paths_are_given():
    assert any(each.other_paths for each in around((FAST_UPLINKS,)))
    assert not any(each.other_paths for each in around((colliding(),)))
    models = [Condition(other_paths=True).model(FAST_UPLINKS, seed) for seed in range(6)]
    assert len({np.asarray(each.routes.data).tobytes() for each in models}) > 1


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


def test_the_given_condition_comes_first_and_draws_are_never_given_twice():
    names = [each.name for each in with_given([Condition(buffer=0.5)])]
    assert names == ["as given", "buffer=0.5"]
    evaluator = Evaluator([incast()], None, Objective.of())
    draws = evaluator.draws(80) + evaluator.survey(40)
    assert len({each.seed for each in draws}) == len(draws)
    assert np.bincount([each.condition for each in draws]).tolist() == [60, 12, 12, 12, 12, 12]


def test_the_bound_is_the_busiest_port_from_the_worst_release_on():
    assert bound_us(incast(), np.zeros(4)) == pytest.approx(4 * 1500 * 0.083, rel=1e-4)
    late = incast().replace(traffic=Traffic.of([1, 2, 3], 0, 1e6, start_us=[0, 500, 500]))
    assert bound_us(late, np.full(3, 87.0)) == pytest.approx(500 + 2 * 83, rel=1e-4)


def test_a_longer_run_gets_fewer_runs():
    runs = [Effort.of(seconds, 1).runs for seconds in (0.001, 0.05, 1, 100)]
    assert runs == sorted(set(runs), reverse=True)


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


def test_a_loss_in_a_figure_with_a_floor_is_given_as_a_bound():
    objective = Objective.of()
    before = np.ones(len(FIGURES))
    after = np.where(np.isin(objective.names, ["completion_us", "queue_delay_us"]), 2, before)
    said = wording._worsened(objective, objective.losses(after) - objective.losses(before))
    assert said == "completion time by 100% and queueing delay by at least 50%"


def test_a_condition_binds_once_the_leader_loses_under_it():
    conditions = (Condition(), Condition("late"), Condition("wide", fan_in=2, must_gain=True))

    def scored(*costs):
        objective = Objective.of(limits={"completion_us": None, "paused_us": None})
        figures = np.full((len(costs), 2, 1, len(objective.names)), 100.0)
        figures[..., 0, objective.names.index("cost_us")] = costs
        current, finished = np.full(figures.shape[1:], 100.0), np.ones((len(costs), 2), bool)
        drawn = np.array([0, 2])
        return Scores(figures, finished, current, drawn, conditions, np.ones(1), objective, False)

    assert scored([50, 120], [70, 60]).binding == [2]
    assert scored([50, 90], [70, 130]).binding == scored([110, 120]).binding == []
    assert np.exp(scored([50, 120]).comparable_change) == pytest.approx([0.5])


def test_a_threshold_that_is_only_written_another_way_is_no_change():
    by_speed = {"kmin_kb": {"100G": 150, "400G": 150}, "kmax_kb": {"100G": 900, "400G": 3600}}
    fabric = leaf_spine(2, 4, spines=1, uplink_gbps=400)
    scenario = Scenario(fabric, Traffic.of([0], [4], 1e6), Setting.from_dict(by_speed))
    answer = Setting.from_dict({"kmin_kb": 150, "kmax_kb": 900})  # four times that at 400G
    assert Space.of([scenario]).changed(answer) == ["kmin_kb"]
