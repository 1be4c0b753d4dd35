from types import SimpleNamespace
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cli_support import run
from sync_support import JOB, WORKERS, jit, job_file, tiny_job

from difffabric import InputError, Traffic, simulate, sync
from difffabric.engine import compiling, indexing
from difffabric.fabric.builders import star
from difffabric.sync import Action, Policy, Protocol
from difffabric.sync.env.episode import Candidate
from difffabric.sync.env.protocols import ADJUSTMENTS
from difffabric.sync.learning import codesign, rounds
from difffabric.sync.learning.actions import CURVATURE, PAPER_ACTIONS, adjustments_advantage
from difffabric.sync.learning.agent import Agent, push_features
from difffabric.sync.learning.codesign import CoDesign
from difffabric.sync.learning.learner import time_reward
from difffabric.sync.learning.monte_carlo import MonteCarlo

PLAIN = {"loss": 1.0, "norm": 1.0, "overlap": 0.0}


def is_stale(ledger):
    return ledger.staleness > 4


def few_features(ledger):
    return jnp.array([is_stale(ledger), ledger.idle.mean()], float)


def paid_for_fresh_gradients(step):
    applied = step.after.applied - step.before.applied
    return jnp.where(is_stale(step.before), -applied, applied) - step.elapsed_ms / step.push_ms


PUZZLE = {
    "features": few_features,
    "actions": [Action("idle", 0), Action("idle", 1)],
}


@pytest.mark.slow
def test_one_policy_for_two_jobs_is_the_known_best(job, tmp_path):
    """Of the gradients, just the stale ones should go."""
    jobs = [job.replace(cluster=job.cluster.replace(speeds=(1.0,) * WORKERS)), job]
    trained = sync.train(jobs, rounds=40, reward=paid_for_fresh_gradients, **PUZZLE)
    trained.policy.save(tmp_path)
    with pytest.raises(InputError, match="pass features="):
        Policy.load(tmp_path)
    server = Policy.load(tmp_path, features=few_features).server(WORKERS)
    senders = [0, 1, 0, 2, 1, 0, 3, 1, 0, 2]
    answers = [server.arrived(sender, now_ms, **PLAIN) for now_ms, sender in enumerate(senders, 1)]
    assert [answer.release for answer in answers] == [[sender] for sender in senders]
    assert [answer.weight for answer in answers] == [1, 1, 1, 1, 1, 1, 0, 1, 1, 0]


def untrained(agent, baseline):
    return Policy(agent.init(jax.random.key(0), WORKERS), agent, WORKERS, baseline=baseline)


def times_ms(job, rule):
    return sync.compare(job, rule, episodes=8, baselines=[]).runs.time_ms.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("named", [("asp", None), ("ringmaster", 3), ("k-async", 2)])
def test_untrained_a_policy_is_its_baseline_at_that_baselines_rate(job, named):
    protocol = Protocol.named(*named, weights="adaptive")
    baseline = (
        Candidate(protocol, 16 * job.task.learning_rate).at_rate_of(job).adjustable(WORKERS, False)
    )
    theirs = times_ms(job.at_rate(16 * job.task.learning_rate), protocol)
    assert times_ms(job, untrained(Agent(), baseline)) == pytest.approx(theirs)
    assert len(set(theirs)) == 8


def test_a_count_of_all_the_workers_grows_with_the_cluster_and_another_stays():
    for count, busy in [(WORKERS, 9), (2, 2)]:
        policy = untrained(Agent(), Protocol.named("k-busy", count))
        ledger = sync.Ledger.new(9)._replace(idle=np.ones(9, bool))
        assert jit(Policy.__call__)(policy, ledger).release.sum() == busy


def test_the_papers_actions_keep_near_the_baselines_count_with_every_weight_1():
    policy = untrained(Agent(push_features, PAPER_ACTIONS), Protocol.named("k-busy", 2, "adaptive"))
    server = policy.server(WORKERS)
    answers = [server.arrived(sender, now, **PLAIN) for now, sender in enumerate([0, 1, 2, 3], 1)]
    assert answers == [([], 1, True), ([], 1, True), ([2], 1, True), ([3], 1, True)]


def test_a_departures_advantage_is_the_parabolas_and_a_count_stays_within_the_cluster():
    baseline, ledger = Protocol.named("k-busy", WORKERS), sync.Ledger.new(WORKERS)
    best, departure, peak = np.random.default_rng(0).uniform(-1, 1, (3, len(ADJUSTMENTS)))
    best[0], departure[0] = 2.0, -0.5
    slopes, offset = adjustments_advantage(baseline, ledger, jnp.array(best), departure)
    centre = np.append(0, best[1:])
    tried, opposite = centre + departure, np.append(0, (centre - departure)[1:])
    values = [-CURVATURE * ((each - peak) ** 2).sum() for each in (tried, opposite)]
    assert slopes @ peak + offset == pytest.approx(values[0] - np.mean(values), abs=1e-6)


@pytest.mark.slow
def test_going_on_from_a_policy_with_tiny_steps_finds_larger_ones(job, tmp_path):
    start = untrained(Agent(), Protocol.named("k-busy", WORKERS))
    start.save(tmp_path)
    job = job.at_rate(0.004).replace(time_cap_ms=2000.0)
    trained = sync.train(job, start=Policy.load(tmp_path), rounds=16)
    (verdict,) = trained.verdicts.itertuples()
    assert verdict.kept and verdict.trained_ms < 0.7 * verdict.start_ms
    trained.policy.save(tmp_path, force=True)
    assert times_ms(job, Policy.load(tmp_path)) == times_ms(job, trained.policy)


@pytest.mark.slow
def test_the_papers_learner_learns_to_keep_its_workers_busy(job):
    """Only time counts. The protocols that it is first trained on mostly wait for the slowest."""
    history = sync.train(job.at_rate(0.02), learner="rlp", rounds=75, seed=range(3)).history
    pushes = history.groupby("seed").pushes.diff().fillna(history.pushes)
    pace_ms = (history.time_ms * history.runs / pushes).groupby(history["round"]).mean().to_numpy()
    assert pace_ms[-8:].mean() < 1.4 * job.push_ms < pace_ms[:8].mean()


def same(first, second):
    return all(map(np.array_equal, jax.tree.leaves(first), jax.tree.leaves(second)))


@pytest.mark.slow
def test_seeds_side_by_side_equal_seeds_alone(job):
    job = job.at_rate(0.004).replace(time_cap_ms=2000.0)
    options = {"rounds": 4, "start": untrained(Agent(), Protocol.named("k-busy", WORKERS))}
    both = sync.train(job, seed=[1, 2], **options)
    assert same(both.policies[1], sync.train(job, seed=2, **options).policy)
    assert not same(*both.policies)


def interrupt(done):
    if done >= 0.5:
        raise KeyboardInterrupt


@pytest.mark.slow
def test_the_command_resumes_and_ends_as_if_it_had_never_stopped(source, job, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        sync.train(
            job, rounds=6, checkpoint=tmp_path / "checkpoint.safetensors", progress=interrupt
        )
    other = run("sync", "train", source, "--rounds", 6, "--seed", 1, "--out", tmp_path)
    assert other.code == 2
    assert "another job, seed or options" in other.err

    resumed = run("sync", "train", source, "--rounds", 6, "--out", tmp_path, "--json")
    assert "Resuming" in resumed.err
    assert [row["round"] for row in resumed.json["history"]] == [1, 2, 3, 4, 5, 6]
    whole = sync.train(job, rounds=6)
    assert same(Policy.load(tmp_path), whole.policy)
    for table, column in [("history", "time_ms"), ("verdicts", "trained_ms")]:
        times_ms = [row[column] for row in resumed.json[table]]
        assert times_ms == pytest.approx(getattr(whole, table)[column].tolist(), rel=1e-6)
    files = sorted(each.name for each in tmp_path.iterdir())
    assert files == [".difffabric.json", "history.csv", "policy.safetensors", "training.png"]
    assert (tmp_path / "policy.safetensors").stat().st_size < 20_000
    assert "--force" in run("sync", "train", source, "--out", tmp_path).err


@pytest.mark.slow
def test_a_training_that_beats_nothing_says_so_and_writes_the_baseline(tmp_path):
    source = job_file(tmp_path, JOB.replace("0.85", "1.0"))
    trained = run("sync", "train", source, "--rounds", 2, "--out", tmp_path)
    assert (
        trained.err.index("Tuning asp")
        < trained.err.index("Choosing the best")
        < trained.err.index("Training")
    )
    assert "did not beat asp+adaptive on fresh clusters, so that is returned" in trained.err
    assert "warning: the policy missed the target in 100% of its trial runs" in trained.err
    assert not any(map(np.any, jax.tree.leaves(Policy.load(tmp_path).params)))


def asp_learner():
    return MonteCarlo(Agent(), time_reward, Protocol.named("k-busy", WORKERS), WORKERS, pairs=1)


def test_codesign_hands_out_no_setting_that_slows_other_traffic(monkeypatch):
    """Here the policy is the faster, the sooner the switch marks."""
    network = sync.FabricNetwork.of(star(WORKERS + 1), 4e5)
    job, today = tiny_job(network), network.scenario.setting
    learner = CoDesign.of(job, asp_learner())
    harsh = today.replace(kmin_kb=5, kmax_kb=55, pmax=1.0)
    design = codesign.Design(None, learner.space.encode(harsh), None)

    def run_all(job, *_):
        return SimpleNamespace(time_ms=job.network.setting.kmin_kb)

    monkeypatch.setattr(codesign.episode, "run_all", run_all)
    chosen, burst = learner.choose(job, design, None, 0), Traffic.of([1, 2], 0, 5e5)
    before, after, unguarded = (
        simulate(network.scenario.replace(traffic=burst), each).completion_us
        for each in (today, chosen, harsh)
    )
    assert after < 1.05 * before < unguarded


@pytest.mark.slow
def test_codesign_moves_knobs_that_choke_the_pushes_and_the_job_is_faster_for_it(monkeypatch):
    monkeypatch.setattr(codesign, "REPLAYED_PUSHES", 8)
    monkeypatch.setattr(codesign, "KNOB_RATE", 0.2)
    network = sync.FabricNetwork.of(star(WORKERS + 1), 4e5)
    harsh = network.setting.replace(kmin_kb=5, kmax_kb=20, pmax=1.0)
    job = tiny_job(network.replace(setting=harsh), target=0.6, rate=0.1, step_ms=0.02, cap_ms=30.0)
    learner = CoDesign.of(job, asp_learner())
    key, learn = jax.random.key(0), jit(rounds.learn)
    start = jit(rounds.begin)(key, job, learner)
    design, _ = learn((start, key), job, learner, 0, 8, 8)
    assert learner.space.decode(design.point).kmax_kb > harsh.kmax_kb

    def mean_ms(point):
        """Of 4 more rounds from this point, with the steps of the knobs all but over."""
        tally = learn((start._replace(point=point), key), job, learner, 10**6 - 4, 10**6, 10**6)[1]
        return tally.time_ms / tally.runs

    assert mean_ms(design.point) < 0.9 * mean_ms(learner.start)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["compare", "rlp-papr"], "did you mean 'rlp-paper'"),
        (["compare", "JOB", "--policy", "JOB"], "no policy of difffabric's"),
        (["compare", "JOB", "--policy", "nowhere"], "no such file"),
        (["compare", "JOB", "--baseline", "ksync"], "did you mean 'k-sync'"),
        (["compare", "JOB", "--setting", "hpcc"], "runs on no fabric"),
        (["train", "JOB", "--out", "OUT", "--codesign"], "needs a job on a fabric"),
        (["train", "JOB", "--out", "OUT", "--actions", "papers"], "did you mean 'paper'"),
        (["train", "JOB", "--out", "OUT", "--start", "general", "--actions", "paper"], "its own"),
        (["train", "JOB", "--out", "OUT", "--learner", "rlp", "--actions", "all"], "listed"),
        (["serve", "JOB", "--baseline", "k-busy"], "takes a count"),
        (["serve", "JOB", "--baseline", "asp+decay"], "did you mean 'decaying'"),
        (["serve", "JOB", "--baseline", "asp", "--policy", "general"], "not both"),
        (["serve", "JOB", "--baseline", "asp", "--workers", 65], "give a cluster's address"),
    ],
)
def test_a_users_mistake_exits_with_one_message(source, tmp_path, arguments, complaint):
    outcome = run("sync", *({"JOB": source, "OUT": tmp_path}.get(a, a) for a in arguments))
    assert (outcome.code, outcome.out) == (2, "")
    assert complaint in outcome.err


@pytest.mark.slow
def test_the_whole_loop_vmaps_over_seeds_and_lowers_for_cuda_and_tpu(monkeypatch):
    """No other test has this fabric, so no trace of the CPU's branches is taken from a cache."""
    job, learner = tiny_job(sync.FabricNetwork.of(star(WORKERS + 7), 1e5)), asp_learner()
    monkeypatch.setattr(compiling, "backend", lambda: "gpu")
    monkeypatch.setattr(indexing, "on_cpu", asked := Mock(return_value=False))

    def whole(key):
        learning, _ = rounds.learn((rounds.begin(key, job, learner), key), job, learner, 0, 10, 10)
        return learner.params(learning)

    seeds = jax.random.split(jax.random.key(0), 3)
    exported = jax.export.export(jax.jit(jax.vmap(whole)), platforms=["cuda", "tpu"])(seeds)
    assert asked.called
    assert {each.shape[0] for each in exported.out_avals} == {3}
    assert "callback" not in exported.mlir_module()
