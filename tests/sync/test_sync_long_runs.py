"""Step times beyond the first, optimizers that look at the loss, and what a training resumes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from sync_support import JOB, jit, job_file

from difffabric import load_job, sync
from difffabric.sync.env import sgd
from difffabric.sync.learning import rounds
from difffabric.sync.learning.agent import Agent
from difffabric.sync.learning.monte_carlo import MonteCarlo

KEY = jax.random.key(0)


def steps_ms(cluster, count):
    def whole(key):
        times = cluster.draw(key)
        step = jnp.ones(cluster.workers, int)
        return jax.vmap(lambda n: cluster.ahead(times, n * step).next_ms(n, 0.0))(jnp.arange(count))

    return np.asarray(jit(whole)(KEY)).T


def test_every_step_is_a_new_draw_from_the_same_distribution():
    cluster = sync.Cluster(8, 10.0, 1.0, stragglers=4, sleep_ms=20.0, sleep_jitter_ms=3.0)
    late = steps_ms(cluster, 4608)
    assert np.isclose(late[:, 512:], late[:, :-512], atol=0.01).mean() < 0.02
    late = late[np.argsort(late[:, :512].mean(axis=1)), 512:]
    assert late.mean(axis=1) == pytest.approx([10] * 4 + [30] * 4, rel=0.01)
    assert late.std(axis=1) == pytest.approx([1] * 4 + [10**0.5] * 4, rel=0.05)
    assert np.abs(np.corrcoef(np.vstack([late[:, 1:], late[:, :-1]])) - np.eye(16)).max() < 0.07


def test_a_log_is_replayed_in_order_however_long_the_run():
    steps = steps_ms(sync.Cluster(1, measured_ms=np.array([[1.0, 2, 3]])), 1100)[0]
    assert (steps[1:] == steps[:-1] % 3 + 1).all()


def test_slow_spells_have_no_period():
    cluster = sync.Cluster(1, spell_slowdown=3.0, spell_ms=10.0, between_spells_ms=10.0)
    times = jit(cluster.draw)(KEY)
    now_ms = times.spell_edges_ms[0, -1] * np.arange(20_000) / 1000
    laps = np.reshape(jit(jax.vmap(lambda now: times.next_ms(0, now)))(now_ms), (20, -1))
    assert (laps[1:] == laps[:-1]).mean() < 0.7


@pytest.mark.parametrize("optimizer", [optax.lbfgs, optax.polyak_sgd])
def test_an_optimizer_that_looks_at_the_loss_finds_a_line(optimizer):
    x = np.random.default_rng(0).normal(size=(100, 2))
    data = sync.Dataset.of(x, x @ [[2.0], [-3.0]], regression=True)
    model, whole = partial(nnx.Linear, 2, 1), len(data.y)
    task = sync.Task(data, lambda rngs: model(rngs=rngs), optimizer, 1.0, whole, target_loss=1)

    def push(server, first):
        server = sgd.absorb(task, sgd.receive(task, server, 0, first)[0], 1.0, True)
        return sgd.hand_out(server, jnp.ones(1, bool)), None

    server, _ = jit(lambda: jax.lax.scan(push, sgd.init(task, 1, KEY), 16 * jnp.arange(40)))()
    assert server.params["kernel"][...].ravel() == pytest.approx([2, -3], abs=0.01)


def test_a_policy_multiplies_in_full_precision_on_any_device():
    agent, ledger = Agent(), sync.Ledger.new(4)
    params = jax.eval_shape(lambda: agent.init(KEY, 4))
    text = jax.jit(agent.decide).lower(params, sync.Protocol.named("asp"), ledger).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) >= 2 and all("HIGHEST" in line for line in products)


def test_a_checkpoint_is_only_for_the_same_model_nic_runs_and_code(tmp_path):
    def fingerprint(more="", runs=1, reward=lambda transition: 0.0):
        fabric = '[fabric]\nkind = "star"\nhosts = 5\n' if "nic" in more else ""
        job = load_job(job_file(tmp_path, JOB.replace("hidden = []", "") + more + "\n" + fabric))
        learner = MonteCarlo(Agent(actions=[sync.Action("idle")]), reward, None, 4, pairs=runs)
        return rounds._fingerprint(job, learner, None, (0,), 50)

    plain = fingerprint()
    assert plain == fingerprint(reward=lambda renamed: 0.0)
    others = [fingerprint("hidden = [8]"), fingerprint(runs=2), fingerprint(reward=lambda _: 1.0)]
    assert plain not in others
    assert fingerprint("[nic]") != fingerprint("[nic]\ncuts_at_once = false")
