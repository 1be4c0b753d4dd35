"""The stable gradient stays of a sensible size, and is right where the truth is known."""

from typing import NamedTuple

import gradient_size
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small

from difffabric import Knob, RateLaw, Scenario, Traffic, simulate, sweep
from difffabric.fabric import star

pytestmark = pytest.mark.slow


def near(value, **tolerance):
    return pytest.approx(np.asarray(value), **tolerance)


def test_the_slopes_are_finite_and_under_100_for_any_fabric_setting_and_length():
    steep = [
        each.replace(setting=each.setting.replace(kmin_kb=8, kmax_kb=80, pmax=0.9))
        for size in (2e8, 6e8, 8e9)  # the last takes a second
        for each in [Scenario(star(4, gbps=200), Traffic.of([1, 2, 3], 0, size))]
    ]
    drawn = [gradient_size.scenario(seed, "dcqcn") for seed in range(24)]
    slopes = gradient_size.steepest_slopes([*steep, *drawn])
    assert (slopes < 100).all()
    assert (slopes[:3] > 0).all() and np.median(slopes) > 0.01


class Rate(NamedTuple):
    rate_mbps: jax.Array
    least_rtt_us: jax.Array  # infinite, as a state may be


class Holds(RateLaw):
    knobs = (Knob("share", "", 0.1, (0, 1), 0.01, (0.01, 1), "of the line rate"),)
    reads_rtt = False

    def init(self, setting, line_mbps):
        return Rate(setting["share"] * line_mbps, jnp.full_like(line_mbps, jnp.inf))

    def react(self, setting, state, feedback):
        return state


@pytest.mark.parametrize("size", [2e6, 2e8])
def test_a_law_that_sets_its_rate_once_has_the_slope_of_its_closed_form(size):
    def time_us(share):
        return simulate(small.incast(size), {"share": share}, mode=Holds()).completion_us

    value, slope = jax.value_and_grad(time_us)(jnp.float32(0.1))
    assert value == near(size / (0.1 * small.BYTES_PER_US), rel=0.1)
    assert slope == near(-value / 0.1, rel=0.03)


def test_a_law_of_ones_own_is_scored_on_the_sharp_fabric_with_or_without_a_gradient():
    scenario, flat_out = small.incast(buffer_bytes=2 * 2**20), {"share": 1.0}

    def paused_us(share, **options):
        return simulate(scenario, {"share": share}, mode=Holds(), **options).paused_us

    sharp, blurred = (paused_us(1.0, differentiable=each) for each in (False, True))
    assert sharp != near(blurred, rel=1e-3)
    assert paused_us(1.0) == sharp
    assert sweep(scenario, [flat_out], mode=Holds())["paused_us"][0] == near(sharp)
    assert jax.value_and_grad(paused_us)(jnp.float32(1))[0] == near(sharp)
