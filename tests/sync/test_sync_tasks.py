import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.flatten_util import ravel_pytree
from sync_support import blobs, jit

from difffabric import InputError, load_job, sync
from difffabric.sync.env import protocols, sgd
from difffabric.sync.env.episode import timeline

KEY, RNG = jax.random.key(3), np.random.default_rng(0)


def trained(task, pushes=60):
    """One worker's plain SGD: the score, and the server's model."""

    def push(server, first):
        server = sgd.absorb(task, sgd.receive(task, server, 0, first)[0], 1.0, True)
        return sgd.hand_out(server, jnp.ones(1, bool)), None

    def whole(key):
        server, _ = jax.lax.scan(push, sgd.init(task, 1, key), 16 * jnp.arange(pushes))
        return task.score(server.params, server.rest), server

    return jit(whole)(KEY)


class NnxNormalized(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(2, momentum=0.8, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.out = nnx.Linear(2, 3, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(self.norm(x)))


class LinenNormalized(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.8)(x)
        x = linen.Dropout(0.1, deterministic=not train)(x)
        return linen.Dense(3, kernel_init=linen.initializers.zeros)(x)


@pytest.mark.parametrize("model", [NnxNormalized, LinenNormalized()])
def test_a_models_batch_statistics_are_kept_and_used(model):
    """The inputs lie far from 0, so with its first statistics the model would be wrong."""
    data = sync.Dataset.of(blobs()[0] + 50, blobs()[1])
    accuracy, _ = trained(sync.Task(data, model, optax.adam, learning_rate=0.05))
    assert accuracy > 0.85


def test_a_loss_of_ones_own_is_what_is_minimized():
    """The pinball loss at 0.9 is least at that quantile. The squared error would give 0.5."""

    def pinball(model, x, y):
        error = y - model(x)[:, 0]
        return jnp.maximum(0.9 * error, -0.1 * error) - 1

    data = sync.Dataset.of(np.zeros(2000), RNG.uniform(size=2000), regression=True)
    options = {"loss_function": pinball, "least_loss": -1.0, "target_loss": -0.9}
    loss, server = trained(sync.Task(data, linen.Dense(1), learning_rate=0.1, **options), 100)
    assert server.params["bias"] == pytest.approx([0.9], abs=0.05)
    assert loss == pytest.approx(0.045 - 1, abs=0.01)


def test_token_ids_reach_an_embedding_as_they_are_and_each_position_may_have_a_label():
    tokens = RNG.integers(3, 9, size=(200, 5))
    data = sync.Dataset.of(tokens, tokens + 1, tokens=True)
    assert (data.y == data.x + 1).all()
    accuracy, _ = trained(sync.Task(data, linen.Embed(9, 10), learning_rate=3.0))
    assert accuracy == 1


@pytest.mark.slow
def test_a_files_regression_on_tokens_runs_to_a_target_loss(tmp_path):
    tokens = RNG.integers(6, size=(300, 2))
    np.savez(tmp_path / "a.npz", x=tokens, y=np.sin(tokens).sum(axis=1))
    task = 'data = "a.npz"\ntokens = true\nregression = true\nhidden = []\nlearning_rate = 0.02\n'
    (tmp_path / "job.toml").write_text(f"[sync.task]\n{task}target_loss = 0.01\n")
    job = load_job(tmp_path / "job.toml").with_workers(2)
    steps = timeline(job, protocols.asp, KEY)
    assert steps.loss.iloc[-1] <= 0.01 < steps.loss.iloc[-2]


@pytest.mark.parametrize("optimizer", [optax.sgd, optax.adam, optax.lion])
def test_a_weight_scales_the_step_under_any_optimizer(optimizer):
    task = sync.Task.mlp(sync.Dataset.of(*blobs()), (), optimizer=optimizer, learning_rate=0.02)

    @jit
    def moved(weight):
        before = sgd.receive(task, sgd.init(task, 1, KEY), 0, 0)[0]
        after = sgd.absorb(task, before, weight, True)
        return ravel_pytree(after.params)[0] - ravel_pytree(before.params)[0]

    whole = np.asarray(moved(1.0))
    assert np.abs(whole).max() > 1e-3
    for weight in (0.0, 1 / 32, 4.0):
        assert np.asarray(moved(weight)) == pytest.approx(weight * whole, abs=1e-6)


def test_outputs_that_do_not_fit_the_labels_are_refused():
    data = sync.Dataset.of(*blobs(), regression=True)
    with pytest.raises(InputError, match=r"outputs, of shape \(16, 2\), do not fit"):
        trained(sync.Task(data, linen.Dense(2), target_loss=0.1))
