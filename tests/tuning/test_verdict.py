"""Judging an answer: on the whole traffic and job by job, and with as few knobs as will do."""

from functools import partial

import numpy as np
import pytest
from tuning_support import incast

from difffabric import InputError, Scenario, Setting, Traffic, simulate, sweep, tune
from difffabric.control.dcqcn.sampled import Sampled
from difffabric.diagnosis.jobs import job_table, times_us
from difffabric.fabric import gpu_cluster
from difffabric.traffic import TrainingJob
from difffabric.tuning import Condition
from difffabric.tuning.conditions import around
from difffabric.tuning.evaluation.evaluator import Evaluator
from difffabric.tuning.evaluation.racing import race
from difffabric.tuning.objectives import Objective
from difffabric.tuning.optimizers.effort import Effort
from difffabric.tuning.optimizers.search import Search
from difffabric.tuning.space import Space
from difffabric.tuning.verdict import refusals, rollout, whole
from difffabric.tuning.verdict.advice import last_test
from difffabric.tuning.verdict.smallest import smallest_change

TODAY = incast().setting
NEVER = TODAY.replace(kmin_kb=1e5, kmax_kb=1e5)  # it never marks
SOONER = TODAY.replace(increase_timer_us=50)


def two_jobs():
    """The fabric and the shape of `incast`."""
    parts = [Traffic.of([1, 2, 3], 0, 2e6).named("save"), Traffic.of(4, 0, 1e6).named("Log-in")]
    return incast().replace(traffic=parts)


def confirmation(scenario, setting, objective):
    evaluator = Evaluator([scenario], None, objective, [])
    return evaluator, whole.confirmed(evaluator, setting, whole.single_runs(evaluator, None), 12)


def test_a_jobs_gain_is_a_mean_whose_interval_holds_that_of_fresh_seeds():
    _, found = confirmation(two_jobs(), SOONER, Objective.of())
    before, after = (
        np.array([job_table(simulate(two_jobs(), each, seed=n))["time_us"] for n in range(20)])
        for each in (TODAY, SOONER)
    )
    fresh, jobs = (1 - after / before).mean(axis=0), found.jobs
    assert jobs["job"].tolist() == ["save", "Log-in"]
    assert (jobs["low"] < fresh).all() and (fresh < jobs["high"]).all()
    assert jobs["high"][0] - jobs["low"][0] < jobs["gain"][0] / 2


def test_more_pauses_on_the_whole_traffic_mean_keep_unless_they_are_allowed():
    scenario = incast(16e6).replace(phases=[(1.0, incast().traffic)])
    evaluator, found = confirmation(scenario, NEVER, Objective.of("completion_us"))
    assert "`--limit paused_us=none` allows" in refusals.on_whole(evaluator, found, 0.01)
    evaluator, found = confirmation(
        scenario, NEVER, Objective.of("completion_us", {"paused_us": None})
    )
    assert refusals.on_whole(evaluator, found, 0.01) is None


def test_a_gain_that_no_job_would_notice_means_keep():
    evaluator, found = confirmation(two_jobs(), SOONER, Objective.of())
    assert refusals.on_whole(evaluator, found, 0.01) is None
    evaluator, found = confirmation(two_jobs(), TODAY.replace(hai_mbps=201), Objective.of())
    assert "if a job is sure to gain 1.0%" in refusals.on_whole(evaluator, found, 0.01)


@pytest.mark.parametrize(
    ("change", "draws"), [({"hai_mbps": 201}, 3), ({"increase_timer_us": 50}, 12)]
)
def test_the_whole_traffic_is_run_no_further_once_a_gain_is_ruled_out(change, draws):
    evaluator = Evaluator([two_jobs()], None, Objective.of(), [])
    before, cannot_win = (
        whole.single_runs(evaluator, None),
        partial(refusals.cannot_win, evaluator, 0.01),
    )
    found = whole.confirmed(evaluator, TODAY.replace(**change), before, 12, cannot_win)
    assert found.jobs["runs"].tolist() == [draws] * 2
    assert evaluator.runs == 2 * draws


def test_a_setting_that_cannot_win_a_race_is_dropped_after_meeting_each_condition():
    conditions = [Condition(buffer=0.5), Condition(jitter_us=5), Condition(cnp_delay_us=4)]
    evaluator = Evaluator([incast()], None, Objective.of(), conditions)
    draws, settings = evaluator.survey(12), [SOONER, TODAY.replace(hai_mbps=201)]
    leader, idle = race(evaluator, settings, draws, share=0.9)
    assert (len(leader.condition), sorted(idle.condition)) == (12, [0, 1, 2, 3])
    assert leader.change == pytest.approx(evaluator.score(settings, draws).change[0], abs=0.03)


def test_the_steady_state_is_a_second_iteration_on_the_same_queue_pairs():
    fabric = gpu_cluster(2, gpus_per_server=1)
    scenario = Scenario(fabric, TrainingJob(layers=1, hidden=64, sequence=8, name="a").on(fabric))
    twice, count = whole.in_steady_state(scenario).traffic, len(scenario.traffic)
    assert twice.queue_pair[:count].tolist() == twice.queue_pair[count:].tolist()
    kinds, jobs = zip(*whole.timed(scenario), strict=True)
    finish_us = np.zeros(2 * count)
    finish_us[[count - 1, count, -1]] = 10, 10, 17
    assert dict(zip(kinds, times_us(jobs, finish_us, finish_us), strict=True)) == {
        "steady iteration": 7,
        "first iteration": 10,
    }


def search_of_incast():
    evaluator = Evaluator([incast()], None, Objective.of(), [])
    return Search(evaluator, Space.of([incast()]), np.random.default_rng(0), Effort(1000))


def test_the_fewest_knobs_that_give_the_gain_are_advised():
    idle = {"hai_mbps": 201, "ai_mbps": 21, "min_rate_mbps": 1001, "kmax_kb": 1601}
    enough, reserves, table = smallest_change(search_of_incast(), SOONER.replace(**idle), 0.9)
    assert enough[0] == SOONER
    assert reserves[0]["increase_timer_us"] == 50
    shares = table.set_index("change")["share"]
    assert shares["NICs alone"] > 0.9 and abs(shares["switches alone"]) < 0.2
    assert table["knobs"].tolist() == [1, 2, 3, 4, 5, 1, 4]


def test_a_reserve_is_advised_only_if_the_finalists_break_a_limit_and_it_is_worth_adopting():
    slower, idle = TODAY.replace(increase_timer_us=3000), TODAY.replace(hai_mbps=201)

    def chosen(finalist, reserve):
        return last_test(search_of_incast(), [finalist], [reserve], worth=0.01).setting

    assert chosen(slower, SOONER) == SOONER
    assert chosen(slower, idle) == slower
    assert chosen(SOONER, SOONER.replace(hai_mbps=201)) == SOONER


@pytest.mark.thorough
def test_a_jobs_time_can_be_the_objective():
    options = {"effort": 0.05, "method": "cma", "conditions": [], "limits": {"job:SAVE": "current"}}
    found = tune(two_jobs(), objective="job:Log-in", **options)
    (figure,) = found.figures.query("figure == 'job:Log-in'").itertuples()
    times = job_table(simulate(two_jobs(), found.setting))["time_us"]
    assert figure.after == pytest.approx(times[1], rel=0.15) and figure.after < 0.9 * figure.before
    with pytest.raises(InputError, match="did you mean 'save'"):
        tune(two_jobs(), objective="job:safe")


def test_twice_the_fan_in_is_a_default_and_sends_the_same_bytes_on_twice_the_queue_pairs():
    assert [each.must_gain for each in around((incast(),)) if each.fan_in == 2] == [True]
    chain = Traffic.of([1, 1, 2], [0, 1, 0], 4.0, after=[[], [0], [1]])
    split = Condition(fan_in=2).scenario(incast().replace(traffic=chain)).traffic
    assert (split.src.tolist(), split.bytes.tolist()) == ([1, 1, 2, 1, 2], [2, 4, 2, 2, 2])
    assert split.queue_pair.tolist() == [0, 0, 0, 1, 1]
    assert (sorted(split.after(1)), split.after(4).tolist()) == ([0, 3], [1])


def test_a_sweep_has_each_jobs_time():
    row, times = sweep(two_jobs()).iloc[0], job_table(simulate(two_jobs()))["time_us"]
    assert [row["job:save"], row["job:Log-in"]] == pytest.approx(times.tolist())


@pytest.mark.slow
def test_in_a_half_done_rollout_each_sender_runs_its_own_setting():
    """Changed senders never slow down, so they finish first. The ends are the plain settings."""
    scenario, deaf = incast(4e6), TODAY.replace(min_rate_mbps=100_000)
    law = rollout.HalfDone(Sampled(), TODAY, turns := rollout.turns(scenario.fabric))

    def finish_us(share):
        setting = Setting.from_dict(deaf.to_dict() | {"rolled_out": share}, law.knobs)
        return np.asarray(simulate(scenario, setting, mode=law).finish_us)

    for share, plain in ((0, TODAY), (1, deaf)):
        assert finish_us(share) == pytest.approx(
            np.asarray(simulate(scenario, plain).finish_us), rel=0.01
        )
    changed = turns[2 * scenario.traffic.src] < 0.5
    assert finish_us(0.5)[changed].max() < 0.8 * finish_us(0.5)[~changed].min()


def test_the_order_that_avoids_a_harmful_stage_is_advised():
    """Marking at 5 KB starves today's slow senders, but not quick ones."""
    answer = TODAY.replace(
        kmin_kb=5, kmax_kb=20, pmax=1, increase_timer_us=20, min_rate_mbps=20_000
    )
    table = rollout.stages(Evaluator([incast()], None, Objective.of(), []), answer, 3)
    safe = table.set_index("stage")["safe"]
    assert safe["all NICs"] and not safe["all switches"]
    assert next(rollout.advice(table)).startswith("Roll it out NICs first.")
    assert not len(rollout.stages(Evaluator([incast()], None, Objective.of(), []), NEVER, 3))
