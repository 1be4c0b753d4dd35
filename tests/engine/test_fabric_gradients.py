"""Gradients by a fabric's own numbers, through dependencies and pauses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiles import quick_jit
from gradient_dependent import chains

from difffabric import Scenario, Setting, Traffic, build, run
from difffabric.fabric import star

pytestmark = pytest.mark.slow
INPUTS = 4  # factors on the sizes, the speeds, the buffer and kmax


def two_waves(size, overlap=False):
    """An incast, and another whose messages wait for all of the first, or each for one."""
    sizes = size * np.array([1.1, 1.7, 2.3, 2.9, 1.3, 1.9, 1.2, 1.5])
    after = [[]] * 4 + [[each] if overlap else [0, 1, 2, 3] for each in range(4)]
    traffic = Traffic.of([1, 2, 3, 4, 2, 3, 4, 1], 0, sizes, after=after)
    return Scenario(star(5, buffer_bytes=2 * 2**20), traffic, nic="hpcc-ns3")


def figures(factors, model, setting, mode="smooth", gradient="stable"):
    (size, speed, buffer, kmax), network = factors, model.network
    changed = model._replace(
        schedule=model.schedule.replace(bytes=size * model.schedule.bytes),
        network=network.replace(
            speed=speed * network.speed,
            rated=speed * network.rated,
            buffer_bytes=buffer * network.buffer_bytes,
        ),
    )
    result = run(changed, setting.replace(kmax_kb=kmax * setting.kmax_kb), 0, mode, gradient)
    return jnp.stack([result.completion_us, result.paused_us, result.queue_delay_us])


def differences(function, step):
    return np.transpose(
        [(function(1 + h) - function(1 - h)) / (2 * step) for h in step * np.eye(INPUTS)]
    )


@pytest.mark.slow
def test_the_exact_gradient_is_the_derivative_in_either_mode():
    with jax.enable_x64():
        scenario = two_waves(1_000_373, overlap=True)  # no size ends just where a packet does
        ones = np.ones(INPUTS)
        model, setting = build(scenario), scenario.setting

        def log_figures(factors):
            return jnp.log(figures(factors, model, setting, gradient="exact")).sum()

        forward = quick_jit(lambda factors, along: jax.jvp(log_figures, [factors], [along]))
        # The median of many differences, since rounding can move an event by a whole step.
        lines = 1 + 1e-8 * np.eye(INPUTS)[:, None] * np.arange(-10, 11)[:, None]
        values = [[forward(factors, ones)[0] for factors in line] for line in lines]
        measured = np.median(np.diff(values), axis=1) / 1e-8
        assert np.isfinite(measured).all() and (abs(measured) > 1e-3).all()  # so it pauses
        assert quick_jit(jax.grad(log_figures))(ones) == pytest.approx(measured, rel=1e-3)
        assert forward(ones, ones)[1] == pytest.approx(measured.sum(), rel=1e-3)


@quick_jit
def stable_slopes(weights, model, setting):
    return jax.grad(lambda factors: weights @ figures(factors, model, setting))(jnp.ones(INPUTS))


def test_under_pfc_the_stable_gradient_has_the_sampled_slopes():
    scenario = two_waves(4e6)
    model, setting = build(scenario), Setting.preset("pfc-only", scenario)
    setting = setting.replace(kmax_kb=2 * setting.kmin_kb)  # so that a tenth less is valid
    sampled = differences(lambda factors: figures(factors, model, setting, "sampled"), 0.1)
    for weights, true in zip(np.eye(3)[:2], sampled, strict=False):
        ours = stable_slopes(weights, model, setting)
        assert ours == pytest.approx(true, rel=0.25, abs=0.05 * float(abs(true).max()))


@pytest.mark.parametrize("preset", ["pfc-only", "hpcc"])
def test_a_delay_counts_once_along_chains_that_share_a_port(preset):
    scenario = Scenario(star(5, buffer_bytes=2 * 2**20), chains(2, 12, seed=0), nic="connectx")
    model, setting = build(scenario), Setting.preset(preset, scenario)
    size = np.eye(INPUTS)[0] / 5
    up, down = (figures(1 + step, model, setting, "sampled")[0] for step in (size, -size))
    by_size, by_speed, *_ = stable_slopes(np.eye(3)[0], model, setting)
    assert by_size == pytest.approx(float(up - down) / 0.4, rel=0.35)
    assert by_speed < 0


@pytest.mark.parametrize("preset", ["hpcc", "dcqcn-2015", "simai-window", "meta"])
def test_it_is_finite_on_short_runs_and_on_long_ones(preset):
    for size in (1, 2e8):
        scenario = two_waves(size)
        slopes = stable_slopes(np.ones(3), build(scenario), Setting.preset(preset, scenario))
        assert np.isfinite(slopes).all() and slopes[0] > 0 > slopes[1]
