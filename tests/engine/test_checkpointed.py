"""The checkpointed loop's derivatives, beside those of a plain scan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from difffabric.engine.gradient import checkpointed

GIVEN, START = np.float32(0.01), np.array([0.3, -0.7], np.float32)


def swing(given, carry):
    left, (angle, speed) = carry
    speed -= given * jnp.sin(angle)
    return left - 1, jnp.stack([angle + given * speed, speed])


def no_bound(*_):
    return None


def looped(given, start, steps):
    going, unmoved = lambda carry: carry[0] > 0, lambda carry, given_varies: ()
    return checkpointed.while_loop(going, swing, unmoved, no_bound, given, (steps, start))[1][0]


def scanned(given, start, steps):
    ended, _ = jax.lax.scan(lambda c, _: (swing(given, c), None), (steps, start), length=steps)
    return ended[1][0]


@pytest.mark.parametrize("steps", [0, 1, 1500])  # the last has more than there are checkpoints
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_both_modes_give_a_scans_derivative(derivative, steps):
    ours, true = (derivative(each, (0, 1))(GIVEN, START, steps) for each in (looped, scanned))
    assert np.hstack(ours) == pytest.approx(np.hstack(true), rel=1e-3)


def test_loops_of_different_lengths_share_a_batch():
    ours = jax.vmap(jax.grad(looped), (None, None, 0))(GIVEN, START, np.array([3, 400]))
    true = [jax.grad(scanned)(GIVEN, START, steps) for steps in (3, 400)]
    assert ours == pytest.approx(np.array(true), rel=1e-3)
