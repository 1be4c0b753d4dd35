"""Local steps, outer optimizers and failures, against plain Optax loops."""

from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np
import optax
import pytest
from cli_support import run
from flax import nnx
from jax.flatten_util import ravel_pytree
from sync_support import JOB, WORKERS, jit, job_file, tiny_job

from difffabric import InputError, load_job, sync
from difffabric.sync import LocalRule, Protocol

KEY, STEPS, OUTER_RATE, MOMENTUM = jax.random.key(3), 4, 0.7, 0.9
NESTEROV = partial(optax.sgd, momentum=MOMENTUM, nesterov=True)
UNEQUAL = (1.0, 0.83, 0.61, 0.27)
reset = jit(sync.reset)


@jit
def step(job, state, rule):
    return sync.step(job, state, rule(state.ledger))


def local_job(speeds=UNEQUAL, **cluster):
    job = tiny_job(cap_ms=1e4, speeds=speeds, **cluster)
    inner = {"local_steps": STEPS, "inner_optimizer": optax.adam, "inner_rate": 0.05}
    return job.replace(task=job.task.replace(optimizer=NESTEROV, learning_rate=OUTER_RATE, **inner))


def rule_of(name, parameter=None, **local):
    return replace(Protocol.named(name, parameter), local=LocalRule(**local))


def states(job, rule, pushes):
    seen = [reset(job, KEY)]
    for _ in range(pushes):
        seen.append(step(job, seen[-1], rule))
    return jax.device_get(seen)


def flat(state):
    return np.asarray(ravel_pytree(state.sgd.params)[0])


@cache
def gradient_of():
    task, first = local_job().task, reset(local_job(), KEY)
    unravel = ravel_pytree(first.sgd.params)[1]
    return jit(lambda x, at: ravel_pytree(task.gradient(unravel(x), first.sgd.rest, at)[1])[0])


class PlainWorkers:
    """Each keeps its own Adam. The n-th push of a run draws the n-th batches."""

    def __init__(self, first):
        self.batches, self.pushes, self.adam = first.batches, 0, optax.adam(0.05)
        self.inner = [self.adam.init(flat(first))] * WORKERS

    def push(self, worker, pulled, steps=STEPS):
        own = pulled
        for number in range(steps):
            gradient = gradient_of()(own, self.batches[self.pushes] + self.pushes + 4 * number)
            change, self.inner[worker] = self.adam.update(gradient, self.inner[worker])
            own = own + change
        self.pushes += 1
        return np.asarray(pulled - own)


def test_one_local_step_and_an_outer_rate_of_1_equal_bsp_mean():
    plain = tiny_job(rate=0.3, speeds=UNEQUAL)
    task = plain.task.replace(inner_optimizer=optax.sgd, inner_rate=0.3, learning_rate=1.0)
    theirs = states(plain, Protocol.named("bsp-mean"), 24)
    ours = states(plain.replace(task=task), Protocol.named("diloco"), 24)
    assert np.abs(flat(ours[-1]) - flat(ours[0])).max() > 0.3
    assert flat(ours[-1]) == pytest.approx(flat(theirs[-1]), abs=1e-5)
    assert ours[-1].time_ms == pytest.approx(theirs[-1].time_ms)


def test_diloco_equals_a_plain_loop():
    run = states(local_job(), Protocol.named("diloco"), 4 * WORKERS)
    workers, model, outer = PlainWorkers(run[0]), flat(run[0]), NESTEROV(OUTER_RATE)
    momentum = outer.init(model)
    for _ in range(4):
        mean = np.mean([workers.push(each, model) for each in range(WORKERS)], axis=0)
        change, momentum = outer.update(mean, momentum)
        model = model + change
    assert flat(run[-1]) == pytest.approx(np.asarray(model), abs=1e-4)
    assert run[-2].time_ms == pytest.approx(4 * STEPS / UNEQUAL[-1])


def arrivals(count):
    """The senders when nobody waits."""
    times_ms = np.outer(STEPS / np.array(UNEQUAL), np.arange(1, count + 1))
    return np.argsort(times_ms, axis=None)[:count] // count


def test_naive_asynchronous_local_sgd_equals_a_plain_loop():
    run = states(local_job().at_rate(0.1), Protocol.named("async-local"), 14)
    workers, model, outer = PlainWorkers(run[0]), flat(run[0]), NESTEROV(0.1)
    momentum, pulled = outer.init(model), [model] * WORKERS
    for sender in arrivals(14):
        change, momentum = outer.update(workers.push(sender, pulled[sender]) / 2, momentum)
        pulled[sender] = model = model + change
    assert flat(run[-1]) == pytest.approx(np.asarray(model), abs=1e-4)


def test_delayed_nesterov_equals_its_algorithm():
    run = states(local_job(), rule_of("delayed-nesterov", 3, grace=0.0), 14)
    workers, model = PlainWorkers(run[0]), flat(run[0])
    momentum, buffer, pulled = 0, 0, [model] * WORKERS
    for number, sender in enumerate(arrivals(14), 1):
        push = workers.push(sender, pulled[sender])
        buffer, model = buffer + push, model - OUTER_RATE * push / 3
        if number % 3 == 0:
            momentum, buffer = MOMENTUM * momentum + buffer / 3, 0
            model = model - OUTER_RATE * MOMENTUM * momentum
        pulled[sender] = model
    assert flat(run[-1]) == pytest.approx(model, abs=1e-4)


def test_with_equal_workers_delayed_nesterov_with_a_grace_window_equals_diloco():
    job = local_job((1.0,) * WORKERS, jitter_ms=0.01)
    rules = Protocol.named("diloco"), *(rule_of("delayed-nesterov", 4, grace=g) for g in (1.0, 0.0))
    diloco, delayed, graceless = (flat(states(job, rule, 5 * WORKERS)[-1]) for rule in rules)
    assert delayed == pytest.approx(diloco, abs=1e-4)
    assert graceless != pytest.approx(diloco, abs=1e-2)


def test_a_quorum_with_a_grace_window_equals_a_plain_loop():
    run = states(local_job(), rule_of("quorum", 2, grace=1.3), 15)
    workers, model, outer = PlainWorkers(run[0]), flat(run[0]), NESTEROV(OUTER_RATE)
    momentum, pulled, takes_ms = outer.init(model), [model] * WORKERS, STEPS / np.array(UNEQUAL)
    due_ms, sizes = takes_ms.copy(), set()
    while workers.pushes < 11:
        closes_ms = min(np.sort(due_ms)[1] + 1.3, due_ms.max())
        group = [each for each in np.argsort(due_ms) if due_ms[each] <= closes_ms]
        mean = np.mean([workers.push(each, pulled[each]) for each in group], axis=0)
        change, momentum = outer.update(mean, momentum)
        model = model + change
        for each in group:
            pulled[each], due_ms[each] = model, closes_ms + takes_ms[each]
        sizes.add(len(group))
        assert flat(run[workers.pushes]) == pytest.approx(np.asarray(model), abs=1e-4)
        assert run[workers.pushes].time_ms == pytest.approx(due_ms.min())
    assert len(sizes) > 1


def test_steps_follow_speed_once_it_is_known():
    run = states(local_job(), rule_of("diloco", steps=2.5, by_speed=1.0), 9)
    assert run[0].ledger.local.steps.tolist() == [STEPS] * WORKERS
    assert run[-1].ledger.local.steps.tolist() == [10, 8, 6, 2]
    assert run[7].time_ms - run[3].time_ms == pytest.approx(10)


@cache
def failing_run():
    job = local_job(between_failures_ms=60.0, failure_ms=20.0)
    return states(job, Protocol.named("diloco"), 1500)


def test_diloco_goes_on_without_the_workers_that_are_down_for_their_share_of_the_time():
    ledgers, times_ms = zip(*((each.ledger, each.time_ms) for each in failing_run()), strict=True)
    absent = np.array([each.absent for each in ledgers])
    assert not failing_run()[-1].done
    assert not absent[np.arange(len(absent)), [each.sender for each in ledgers]].any()
    changes = failing_run()[-1].outages.changes
    assert changes.mean() == pytest.approx(2 * times_ms[-1] / (60 + 20), rel=0.15)
    assert absent.mean() == pytest.approx(20 / (60 + 20) * 3 / 4, abs=0.05)  # of all but the sender


def test_a_worker_that_comes_back_begins_its_inner_optimizer_anew():
    counts = np.array([each.sgd.inner[0].count for each in failing_run()])
    failed = np.diff([each.outages.changes for each in failing_run()], axis=0) > 0
    assert counts[1:][failed].max() == STEPS
    assert (np.diff(counts, axis=0)[~failed] >= 0).all()


def test_no_protocol_waits_for_a_worker_that_is_down():
    job = tiny_job(cap_ms=300.0, between_failures_ms=10.0, failure_ms=1e6)
    for named in [("bsp",), ("bsp-mean",), ("ssp", 2), ("dssp", 2), ("k-sync", 4), ("k-busy", 2)]:
        run = [each for each in states(job, Protocol.named(*named), 120) if not each.done]
        assert run[-1].ledger.absent.sum() == WORKERS - 1
        assert np.diff([each.time_ms for each in run]).max() < 2.01


def test_a_real_server_closes_a_grace_window_and_tells_each_workers_steps():
    server = sync.Server(rule_of("quorum", 1, by_speed=1.0), 3, local_steps=10)
    facts = {"loss": 1.0, "norm": 1.0, "overlap": 0.0}
    assert server.arrived(0, 20, **facts) == ([], 1, False)
    assert server.arrived(1, 21.5, transfer_ms=0.5, **facts) == ([], 1, False)
    assert (server.deadline_ms, server.merge) == (22, sync.Merge.MEAN)
    assert server.expire(21.9) == ([], 0, False)
    assert server.expire(22) == ([0, 1], 0, True)
    assert server.join(7, 23).release == [7]
    assert [server.local_steps_of(each) for each in (0, 1, 2, 7)] == [10, 9, 10, 10]
    assert server.deadline_ms == np.inf


LOCAL = JOB.replace("learning_rate = 0.002", 'inner_optimizer = "adam"\ninner_rate = 0.004')
LOCAL = LOCAL.replace("80 ms", "2 s") + 'local_steps = 2\noptimizer = "nesterov"\ncheck_every = 4\n'


@pytest.mark.slow
def test_the_commands_train_a_policy_of_local_steps_and_tell_their_share(tmp_path):
    source = job_file(tmp_path, LOCAL)
    trained = run("sync", "train", source, "--rounds", 2, "--out", tmp_path, "--json").json
    assert trained["missed"] == 0
    options = ("--policy", tmp_path, "--episodes", 4, "--baseline", "diloco", "--no-tuned")
    answer = run("sync", "compare", source, *options, "--json").json
    assert answer["policies"]["diloco"]["local_steps"] == 2
    assert answer["policies"]["learned"]["local_steps"] != 2
    assert answer["speedup"][0] > 1.5
    assert "with that baseline's local steps" in answer["explanation"]
    refused = run("sync", "compare", job_file(tmp_path), "--policy", tmp_path, "--no-tuned")
    assert (refused.code, "this rule is for local steps" in refused.err) == (2, True)


@pytest.mark.slow
def test_in_the_example_long_local_phases_cost_few_fabric_steps_and_the_transformer_learns():
    job = load_job("diloco-sites")
    job = job.replace(cluster=job.cluster.replace(between_failures_ms=None, failure_ms=0.0))
    end = states(job.at_rate(1.0), rule_of("diloco", steps=16.0), 18)[-1]
    engine = end.workers.network.engine
    assert engine.steps < engine.tick / 3
    assert end.score < 0.8 * np.log(job.task.data.classes)


def test_a_transformer_sees_no_later_token_and_a_text_file_is_its_characters(tmp_path):
    (tmp_path / "a.txt").write_text("abc é" * 40, encoding="utf-16")
    task = 'data = "a.txt"\nmodel = "transformer"\ncontext = 5\nlayers = 2\nbatch = 2\n'
    (tmp_path / "job.toml").write_text(f"[sync.task]\n{task}")
    task = load_job(tmp_path / "job.toml").task
    assert (task.data.x[0].tolist(), task.data.y[0].tolist()) == ([1, 2, 3, 0, 4], [2, 3, 0, 4, 1])
    outputs = jit(lambda x: task.model(nnx.Rngs(0))(x))(
        np.array([[1, 2, 3, 0, 4], [1, 2, 4, 0, 4]])
    )
    assert (np.ptp(np.asarray(outputs), axis=0).max(axis=1) > 1e-6).tolist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("local_steps = 4", "an inner_optimizer for its local steps"),
        ('inner_optimizer = "adamw"', "an inner_rate"),
        ("layers = 2", "a perceptron has no `layers`"),
        ("context = 4", "a context is for text"),
    ],
)
def test_half_a_task_is_refused(tmp_path, line, complaint):
    with pytest.raises(InputError, match=complaint):
        load_job(job_file(tmp_path, JOB + line))
