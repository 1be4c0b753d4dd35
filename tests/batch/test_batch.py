import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiles import compilations

from difffabric.batch import spreading as batch


def halvings(member, floor, *, by=2):
    """A loop whose length differs from member to member."""
    left, count = jax.lax.while_loop(
        lambda carry: carry[0] > floor,
        lambda carry: (carry[0] / by, carry[1] + 1),
        (member["value"], 0),
    )
    return {"count": count, "left": left}


def powers(count, base=2.0):
    return {"value": base ** np.arange(count)}


@pytest.mark.parametrize("width", [None, 1, 3, 16])
def test_members_come_back_in_order_at_any_width(width):
    answer = batch.spread(halvings, powers(7, 3.0), 1.0, width=width, by=3)
    assert answer["count"].tolist() == list(range(7))


@pytest.mark.usefixtures("on_cores")
def test_a_new_batch_size_or_shared_value_compiles_nothing():
    batch.spread(halvings, powers(1), 1.0, by=5)  # what any first call compiles on this device
    with compilations() as first:
        batch.spread(halvings, powers(4), 1.0, by=4)
    with compilations() as later:
        batch.spread(halvings, powers(1), 2.0, by=4)
        batch.spread(halvings, powers(9), 3.0, by=4)
    assert (len(first), later) == (1, [])


def test_it_composes_with_jit_and_grad():
    def total(scale):
        return batch.spread(lambda x, scale: scale * x**2, jnp.arange(4.0), scale).sum()

    assert jax.jit(jax.grad(total))(1.0) == 0 + 1 + 4 + 9


def test_random_keys_go_in_and_come_out():
    keys = jax.random.split(jax.random.key(0), 3)
    folded = batch.spread(jax.random.fold_in, keys, 7)
    assert all(folded[i] == jax.random.fold_in(keys[i], 7) for i in range(3))


def test_threads_keep_the_callers_precision():
    with jax.enable_x64():
        assert (batch.spread(jnp.add, np.full(3, 1e-12), 1.0) == 1 + 1e-12).all()


@pytest.mark.usefixtures("on_cores")
def test_progress_rises_to_one():
    seen = []
    batch.spread(halvings, powers(4), 1.0, progress=seen.append)
    assert seen == [0.25, 0.5, 0.75, 1]


def test_a_batch_too_wide_for_the_memory_is_halved(monkeypatch):
    block = batch._block

    def cramped(members, *rest, **named):
        if len(members) > 2:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return block(members, *rest, **named)

    monkeypatch.setattr(batch, "_block", cramped)
    assert batch.spread(jnp.square, np.arange(5), width=8).tolist() == [0, 1, 4, 9, 16]


def test_an_accelerator_takes_members_together_and_few_sizes_compile(monkeypatch):
    monkeypatch.setattr(batch, "on_cpu", lambda: False)
    monkeypatch.setattr(batch, "lanes", lambda: jax.local_devices()[:1])
    seen = []
    with compilations() as compiled:
        for count in (5, 7, 8):
            answer = batch.spread(halvings, powers(count, 5.0), 1.0, progress=seen.append, by=5)
            assert answer["count"].tolist() == list(range(count))
    assert (len(compiled), seen) == (1, [1, 1, 1])
