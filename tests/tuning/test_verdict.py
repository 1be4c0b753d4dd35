"""Choosing and judging an answer: job by job, on other traffic, and half rolled out."""

import numpy as np
import pytest
from tuning_support import incast

from difffabric import InputError, Scenario, Traffic, simulate, sweep, tune
from difffabric.diagnosis.jobs import job_table, times_us
from difffabric.fabric import gpu_cluster, leaf_spine, star
from difffabric.report.verdict import rollout_advice
from difffabric.traffic import TrainingJob
from difffabric.tuning import rollout
from difffabric.tuning.choice import choose
from difffabric.tuning.evaluation import draw, for_engine, run_all
from difffabric.tuning.objectives import Objective
from difffabric.tuning.problem import Problem
from difffabric.tuning.space import Space
from difffabric.tuning.tuner import begin
from difffabric.tuning.verdict import Verdict, other_traffic

TODAY = incast().setting
NEVER = TODAY.replace(kmin_kb=1e5, kmax_kb=1e5)  # it never marks
SOONER = TODAY.replace(increase_timer_us=50)
# Every sender falls to the incast's fair share, and stays there.
PINNED = TODAY.replace(
    kmin_kb=5, kmax_kb=60, pmax=1, min_rate_mbps=25_000, increase_timer_us=900, clamp_target=1
)


def two_jobs():
    """The fabric and the shape of `incast`."""
    parts = [Traffic.of([1, 2, 3], 0, 2e6).named("save"), Traffic.of(4, 0, 1e6).named("Log-in")]
    return incast().replace(traffic=parts)


def as_given(scenario, objective=None):
    return Problem.of([scenario], objective or Objective.of(), conditions=[])


def random():
    return np.random.default_rng(0)


def choice(problem, settings, share=None):
    """Among settings that a search has scored in stages of their own."""
    space = Space.of(problem.scenarios, bounds={"min_rate_mbps": (100, 50_000)})
    search = begin(problem.condensed, space, [TODAY], "cma", 1, random())
    for stage, setting in settings.items():
        search.score([setting], stage, 0)
    return choose(problem, search, share)


def test_a_jobs_gain_is_a_mean_whose_interval_holds_that_of_fresh_seeds():
    jobs = Verdict.of(as_given(two_jobs()), SOONER, 0.01, random()).jobs()
    before, after = (
        np.mean([job_table(simulate(two_jobs(), each, seed=n))["time_us"] for n in range(100)], 0)
        for each in (TODAY, SOONER)
    )
    fresh = 1 - after / before
    assert jobs["job"].tolist() == ["save", "Log-in"]
    assert (jobs["low"] < fresh).all() and (fresh < jobs["high"]).all()
    assert jobs["high"][0] - jobs["low"][0] < jobs["gain"][0] / 2


def test_more_pauses_on_the_whole_traffic_mean_keep_unless_they_are_allowed():
    scenario = incast(16e6).replace(phases=[(1.0, incast().traffic)])
    limited, allowed = (
        Verdict.of(as_given(scenario, Objective.of("completion_us", limits)), NEVER, 0.01, random())
        for limits in (None, {"paused_us": None})
    )
    assert limited.checks().query("not passes")["name"].tolist() == ["paused_us"]
    assert allowed.refusal is None


def test_senders_that_are_pinned_at_one_jobs_fair_share_pass_only_without_the_guards():
    guarded = Problem.of([incast()], Objective.of())
    assert Verdict.of(as_given(incast()), PINNED, 0.01, random()).refusal is None
    failed = Verdict.of(guarded, PINNED, 0.01, random()).checks().query("not passes")
    assert set(failed["kind"]) == {"other traffic"}
    pinned, today = other_traffic(incast(), [PINNED, TODAY], 2, random())
    assert pinned > 0.2 and today == 0
    assert choice(guarded, {"pinned": PINNED, "sooner": SOONER}).setting == SOONER


@pytest.mark.slow
def test_quick_cuts_that_spare_short_and_long_incasts_but_slow_those_between_are_caught():
    """Under them a parameter server of seven workers takes 9% longer."""
    fabric = star(10, gbps=400, buffer_bytes=8 * 2**20)
    scenario = Scenario(fabric, Traffic.of([1, 2], 0, 1e6), "connectx", "connectx")
    timers = {"alpha_interval_us": 50, "decrease_interval_us": 50, "increase_timer_us": 55}
    today = scenario.setting.replace(
        **timers,
        g=1 / 256,
        ai_mbps=80,
        hai_mbps=800,
        min_rate_mbps=1000,
        kmin_kb=1600,
        kmax_kb=6400,
    )
    quick = today.replace(
        decrease_interval_us=4, increase_timer_us=20, ai_mbps=514, min_rate_mbps=12_000
    )
    assert other_traffic(scenario.replace(setting=today), [quick], 8, random())[0] > 0.1


def test_the_whole_traffic_chooses_among_the_finalists():
    scenario = incast(16e6).replace(phases=[(1.0, incast(4e5).traffic)])
    settings = {"never": NEVER, "gentle": SOONER.replace(kmin_kb=50, kmax_kb=400)}
    objective = Objective.of("completion_us")
    phase = as_given(incast(4e5), objective)
    assert choice(phase, settings).winner.stage == "never"
    assert choice(as_given(scenario, objective), settings).winner.stage == "gentle"


def test_the_steady_state_is_a_second_iteration_on_the_same_queue_pairs():
    fabric = gpu_cluster(2, gpus_per_server=1)
    scenario = Scenario(fabric, TrainingJob(layers=1, hidden=64, sequence=8, name="a").on(fabric))
    (case,) = as_given(scenario).cases
    twice, count = case.parts[0].scenario.traffic, len(scenario.traffic)
    assert twice.queue_pair[:count].tolist() == twice.queue_pair[count:].tolist()
    kinds, jobs = zip(*case.jobs, strict=True)
    finish_us = np.zeros(2 * count)
    finish_us[[count - 1, count, -1]] = 10, 10, 17
    assert dict(zip(kinds, times_us(jobs, finish_us, finish_us), strict=True)) == {
        "steady iteration": 7,
        "first iteration": 10,
    }


def test_the_fewest_knobs_that_give_the_gain_are_advised():
    idle = {"hai_mbps": 201, "ai_mbps": 21, "min_rate_mbps": 1001, "kmax_kb": 1601}
    found = choice(as_given(incast()), {"descent": SOONER.replace(**idle)}, share=0.9)
    assert found.setting == SOONER
    shares = found.by_size.set_index("change")["share"]
    assert shares["NICs alone"] > 0.9 and abs(shares["switches alone"]) < 0.2
    assert found.by_size["knobs"].tolist() == [1, 2, 3, 4, 5, 1, 4]


def test_a_shorter_change_is_not_bought_with_other_traffics_time():
    """The incast never needs the quick recovery, and the other traffic does."""
    full = PINNED.replace(increase_timer_us=20, clamp_target=0, ai_mbps=2000, hai_mbps=10_000)
    found = choice(Problem.of([incast()], Objective.of()), {"descent": full}, share=0.5)
    winner, advised = other_traffic(incast(), [full, found.setting], 4, random())
    assert advised < winner + 0.04
    assert found.setting.increase_timer_us == 20


@pytest.mark.slow
def test_a_jobs_time_can_be_the_objective():
    options = {"effort": 0.05, "method": "cma", "conditions": [], "limits": {"job:SAVE": "current"}}
    found = tune(two_jobs(), objective="job:Log-in", **options)
    (figure,) = found.figures.query("figure == 'job:Log-in'").itertuples()
    times = job_table(simulate(two_jobs(), found.setting))["time_us"]
    assert figure.after == pytest.approx(times[1], rel=0.15) and figure.after < 0.9 * figure.before
    with pytest.raises(InputError, match="did you mean 'save'"):
        tune(two_jobs(), objective="job:safe")


def test_a_sweep_has_each_jobs_time():
    row, times = sweep(two_jobs()).iloc[0], job_table(simulate(two_jobs()))["time_us"]
    assert [row["job:save"], row["job:Log-in"]] == pytest.approx(times.tolist())


def test_in_a_half_done_rollout_each_sender_runs_its_own_setting():
    """Changed senders never slow down, so they finish first."""
    scenario = incast(4e6)
    problem, fabric = as_given(scenario), scenario.fabric
    old, deaf = (
        for_engine(problem, scenario, s) for s in (TODAY, TODAY.replace(min_rate_mbps=1e5))
    )
    mixed = rollout.half_done(old, deaf, np.isin(fabric.port_node, [1, 3]), fabric.marks)
    (((result,),),) = run_all(problem, [mixed], draw(problem, [0], random()))
    assert result.finish_us[[0, 2]].max() < 0.8 * result.finish_us[[1, 3]].min()


def stages(scenario, answer):
    problem = as_given(scenario)
    return rollout.stages(problem, answer, draw(problem, [0] * 3, random()))


def test_the_order_that_avoids_a_harmful_stage_is_advised():
    """Marking at 5 KB starves today's slow senders, but not quick ones."""
    quick = {"increase_timer_us": 20, "min_rate_mbps": 20_000}
    table = stages(incast(), TODAY.replace(kmin_kb=5, kmax_kb=20, pmax=1, **quick))
    safe = table.set_index("stage")["safe"]
    assert safe["all NICs"] and not safe["all switches"]
    assert rollout_advice(table).startswith("Roll it out NICs first.")
    assert not len(stages(incast(), NEVER))


@pytest.mark.parametrize("receiver", [0, 5])
def test_half_the_switches_is_the_half_with_the_hot_one(receiver):
    fabric = leaf_spine(3, 2, spines=1, uplink_gbps=400)
    scenario = Scenario(fabric, Traffic.of([1, 2, 3, 4], receiver, 1.5e6), nic="hpcc-ns3")
    answer = TODAY.replace(kmin_kb=5, kmax_kb=20, pmax=1, hai_mbps=201)
    loss = -stages(scenario, answer).set_index("stage")["gain"]
    assert loss["half the switches"] > 0.8 * loss["all switches"] > rollout.MOST_LOSS
