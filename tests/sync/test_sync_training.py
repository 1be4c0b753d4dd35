from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cli_support import run
from sync_support import JOB, WORKERS, job_file, tiny_job

from difffabric import InputError, Traffic, simulate, sync
from difffabric.fabric.builders import star
from difffabric.sync import Action, Policy
from difffabric.sync.learning import codesign, training
from difffabric.sync.learning.actions import ACTIONS, PAPER_ACTIONS, WEIGHTS, slopes_of, weights_of
from difffabric.sync.learning.agent import Agent
from difffabric.sync.learning.codesign import CoDesign
from difffabric.sync.learning.exploration import DRAWS, Exploration, Plan
from difffabric.sync.learning.learner import Learner, Tally
from difffabric.sync.learning.pace import Pace
from difffabric.sync.learning.polish import Polished
from difffabric.sync.learning.qlambda import QLambda, lambda_returns
from difffabric.sync.learning.rewards import reward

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
    "actions": [Action(who, weight) for who in ("nobody", "idle") for weight in (0, 1)],
}


@pytest.mark.slow
def test_one_policy_for_two_jobs_is_the_known_best(job, tmp_path):
    """Time costs, so nobody should wait; and of the gradients, just the stale ones should go."""
    jobs = [job.replace(cluster=job.cluster.replace(speeds=(1.0,) * WORKERS)), job]
    trained = sync.train(jobs, rounds=100, reward=paid_for_fresh_gradients, **PUZZLE)
    trained.policy.save(tmp_path)
    with pytest.raises(InputError, match="pass features="):
        Policy.load(tmp_path)
    server = Policy.load(tmp_path, features=few_features).server(WORKERS)
    senders = [0, 1, 0, 2, 1, 0, 3, 1, 0, 2]
    answers = [server.arrived(sender, now_ms, **PLAIN) for now_ms, sender in enumerate(senders, 1)]
    assert [answer.release for answer in answers] == [[sender] for sender in senders]
    assert [answer.weight for answer in answers] == [1, 1, 1, 1, 1, 1, 0, 1, 1, 0]


class Untrained(Learner):
    def init(self, job, key):
        return self.agent.init(key, WORKERS)

    def round(self, job, learning, key, done):
        return learning, Tally(*jnp.zeros(4))

    def params(self, learning):
        return learning


@pytest.mark.thorough
def test_polishing_alone_learns_what_pays_only_over_a_whole_run(job):
    """The untrained network drops every gradient, and so never reaches the target."""
    actions = (lambda ledger: sync.Decision(ledger.idle, 0.0), Action("idle"))
    job, agent, key = job.at_rate(0.05), Agent(few_features, actions), jax.random.key(0)
    learner = Polished(agent, reward, Untrained(agent, reward), share=1.0)
    learn, start = jax.jit(training.learn), learner.init(job, key)
    polished, first = learn((start, key), job, learner, 0, 8, 10)
    _, last = learn((polished, key), job, learner, 9, 10, 10)
    assert first.reached / first.runs < 0.95
    assert last.reached == last.runs


@pytest.mark.thorough
def test_the_papers_learner_learns_to_keep_its_workers_busy(job):
    """Only time counts. The protocols that it is first trained on mostly wait for the slowest."""
    history = sync.train(job.at_rate(0.02), learner="rlp", rounds=75).history
    pace_ms = history.time_ms * history.runs / np.diff(history.pushes, prepend=0)
    assert pace_ms[-8:].mean() < 1.4 * job.push_ms < pace_ms[:8].mean()


def test_lambda_returns_blend_one_step_targets_and_whole_returns():
    rewards, discount, value = np.array([1.0, 2, 3]), np.full(3, 0.5), np.array([10.0, 20, 40])
    assert lambda_returns(rewards, discount, value, np.zeros(3)).tolist() == [6, 12, 23]
    assert lambda_returns(rewards, discount, value, np.ones(3)).tolist() == [7.75, 13.5, 23]


def test_a_values_slope_is_taken_among_the_weights_of_its_own_release():
    """Each release's values are a line in the weight, so their slope by its logarithm is k × w."""
    k = np.array([3.0 if each.release == "idle" else -each.release for each in ACTIONS])
    line = k * weights_of(ACTIONS)
    assert (line + 100 * k) @ slopes_of(ACTIONS) == pytest.approx(line)
    assert not slopes_of(PAPER_ACTIONS).any()


def explored(actions, best, pushes=4000):
    """The actions of one run whose Q-network always prefers `best`."""

    def push(plan, inputs):
        values = -jnp.abs(jnp.arange(len(actions)) - actions.index(best)).astype(float)
        action, plan, _ = Exploration().choose(actions, values, plan, inputs[0], 0.3, 0, inputs[1])
        return plan, action

    uniform = np.random.default_rng(0).uniform(1e-7, 1, (pushes, DRAWS + len(actions)))
    _, chosen = jax.lax.scan(push, Plan.new(), (1 + np.arange(pushes), uniform))
    return [actions[each] for each in np.asarray(chosen)]


def test_exploration_keeps_a_count_for_a_while_and_stays_near_the_best_weight():
    actions = explored(ACTIONS, Action(4, 0.5))
    releases = np.array([str(each.release) for each in actions]).reshape(-1, 32)
    assert (releases == releases[:, :1]).all()
    assert (releases == "4").mean() == pytest.approx(0.7 + 0.3 / 10, abs=0.1)
    places = np.array([WEIGHTS.index(each.weight) for each in actions if each.release == 4])
    assert places.mean() == pytest.approx(WEIGHTS.index(0.5), abs=0.1)
    assert places.std() == pytest.approx(Exploration().weight_spread, rel=0.1)


def test_exploration_holds_several_workers_in_a_row_with_the_papers_actions():
    holds = "".join(each.release[0] for each in explored(PAPER_ACTIONS, Action("sender")))
    assert holds.count("s") > 0.8 * len(holds)
    assert holds.count("nnn") > 10


def test_noise_counts_for_more_when_runs_that_lean_to_larger_weights_take_longer():
    pace, leans = Pace.new(), np.array([1.0, -1.0])

    def share(pushes, done=(True, True), diverged=(False, False)):
        ledger = sync.Ledger.new(1)._replace(pushes=np.array(pushes))
        runs = SimpleNamespace(ledger=ledger, done=np.array(done), diverged=np.array(diverged))
        return pace.calibrated(runs, leans, 0.0).share

    assert share([400, 600]) < pace.share < share([600, 400])
    assert share([600, 400], done=(False, False)) == pace.share
    assert share([10, 500], diverged=(True, False)) > pace.share


def same(first, second):
    return all(map(np.array_equal, jax.tree.leaves(first), jax.tree.leaves(second)))


@pytest.mark.thorough
def test_seeds_side_by_side_equal_seeds_alone(job):
    both = sync.train(job, seed=[1, 2], rounds=4)
    assert same(both.policies[1], sync.train(job, seed=2, rounds=4).policy)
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
    assert same(Policy.load(tmp_path), sync.train(job, rounds=6).policy)
    files = sorted(each.name for each in tmp_path.iterdir())
    assert files == [".difffabric.json", "history.csv", "policy.safetensors", "training.png"]
    assert (tmp_path / "policy.safetensors").stat().st_size < 20_000
    assert "--force" in run("sync", "train", source, "--out", tmp_path).err


@pytest.mark.slow
def test_the_command_warns_when_its_policy_misses_the_target(tmp_path):
    source = job_file(tmp_path, JOB.replace("0.85", "1.0"))
    trained = run("sync", "train", source, "--rounds", 2, "--out", tmp_path)
    assert "warning: the policy missed the target in 100% of its trial runs" in trained.err


def test_codesign_hands_out_no_setting_that_slows_other_traffic(monkeypatch):
    """Here the policy is the faster, the sooner the switch marks."""
    network = sync.FabricNetwork.of(star(WORKERS + 1), 4e5)
    job, today = tiny_job(network), network.scenario.setting
    learner = CoDesign.of(job, QLambda(Agent(few_features, [Action("idle")]), runs=1, steps=16))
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


@pytest.mark.thorough
def test_codesign_moves_knobs_that_choke_the_pushes_and_the_job_is_faster_for_it():
    network = sync.FabricNetwork.of(star(WORKERS + 1), 4e5)
    harsh = network.setting.replace(kmin_kb=5, kmax_kb=20, pmax=1.0)
    job = tiny_job(network.replace(setting=harsh), target=0.6, rate=0.1, step_ms=0.02, cap_ms=30.0)
    learner = CoDesign.of(job, QLambda(Agent(few_features, [Action("idle")]), runs=1, steps=16))
    key, learn = jax.random.key(0), jax.jit(training.learn)
    design, _ = learn((learner.init(job, key), key), job, learner, 0, 30, 30)
    assert learner.space.decode(design.point).kmax_kb > harsh.kmax_kb

    def mean_ms(point):
        """Of 10 more rounds from this point, with the steps of the knobs all but over."""
        start = learner.init(job, key)._replace(point=point)
        tally = learn((start, key), job, learner, 10**6 - 10, 10**6, 10**6)[1]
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


@pytest.mark.thorough
def test_the_whole_loop_vmaps_over_seeds_and_lowers_for_cuda_and_tpu(monkeypatch):
    job, learner = tiny_job(sync.FabricNetwork.of(star(WORKERS + 1), 1e5)), QLambda()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def whole(key):
        learning, _ = training.learn((learner.init(job, key), key), job, learner, 0, 10, 10)
        return learner.params(learning)

    seeds = jax.random.split(jax.random.key(0), 3)
    exported = jax.export.export(jax.jit(jax.vmap(whole)), platforms=["cuda", "tpu"])(seeds)
    assert exported.platforms == ("cuda", "tpu")
    assert {each.shape[0] for each in exported.out_avals} == {3}
    assert "callback" not in exported.mlir_module()
