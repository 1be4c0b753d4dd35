"""What a user's own descent is built from, and what one backward pass tells."""

import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import small
from cli_support import run
from compiles import compilations
from tuning_support import incast

import difffabric
from difffabric import InputError, NeuralLaw, RateLaw, Setting, simulate
from difffabric.control.laws import LAW_PRESETS
from difffabric.tuning import Unconstrained, check_gradient, log_cost, train_law


def test_any_numbers_are_a_valid_setting_and_a_setting_comes_back():
    knobs = Unconstrained.of(incast(), ["kmin_kb", "kmax_kb", "increase_timer_us"])
    for numbers in 30 * np.random.default_rng(0).standard_normal((20, len(knobs.names))):
        setting = Setting.from_dict(knobs.rounded(numbers).to_dict())
        assert setting.kmin_kb <= setting.kmax_kb
    assert knobs.rounded(knobs.encode(incast().setting)) == incast().setting


@pytest.mark.parametrize("by", ["fabric", "port"])
@pytest.mark.parametrize("preset", LAW_PRESETS["dcqcn"])
def test_a_loop_starts_from_the_very_setting_at_the_ends_of_ranges_and_beyond_them(preset, by):
    scenario = difffabric.load("incast", setting=preset)
    knobs = Unconstrained.of(scenario, by=by)
    numbers = knobs.encode(scenario.setting)
    assert not knobs.space.changed(knobs.rounded(numbers))
    slopes = jax.grad(lambda x: sum(knobs.rounded(x)[k].sum() for k in knobs.space.names))(numbers)
    assert (slopes > 0).all()  # so every knob can move


def test_another_setting_that_no_numbers_give_is_refused_by_its_knob():
    with pytest.raises(InputError, match="ai_mbps lies outside"):
        Unconstrained.of(incast()).encode(incast().setting.replace(ai_mbps=90_000))


@pytest.mark.slow
def test_the_loss_has_the_sampled_value_and_the_smooth_gradient():
    scenario = incast()
    value, slopes = jax.value_and_grad(lambda s: log_cost(scenario, s, seed=2))(scenario.setting)
    costs = [simulate(scenario, seed=seed).cost_us for seed in range(8, 12)]
    assert np.exp(value) == pytest.approx(np.mean(costs), rel=1e-3)
    smooth = jax.grad(lambda s: jnp.log(simulate(scenario, s, mode="smooth").cost_us))
    expected = smooth(scenario.setting)
    assert slopes.increase_timer_us == pytest.approx(float(expected.increase_timer_us), rel=1e-3)
    assert slopes.increase_timer_us > 0


@pytest.mark.slow
def test_the_gradient_points_the_way_that_sampled_runs_do():
    check = check_gradient(incast(), {"increase_timer_us": 100, "kmin_kb": 100})
    assert check.cosine > 0.6
    assert (check.slopes.loc["increase_timer_us"] > 0).all()


def test_a_check_needs_more_pairs_than_knobs():
    with pytest.raises(InputError, match="at least 24 pairs"):
        check_gradient(incast(), pairs=10)


@jax.jit
def _cost_us(setting):
    return simulate(incast(), setting).cost_us


@pytest.mark.parametrize("value", [-5.0, np.nan])
def test_an_invalid_setting_is_refused_and_under_jit_is_no_good_cost(value):
    setting = incast().setting.replace(ai_mbps=value)
    with pytest.raises(InputError, match="ai_mbps"):
        simulate(incast(), setting)
    assert _cost_us(setting) == np.inf


def test_a_gradient_in_sampled_mode_says_what_to_do():
    with pytest.raises(InputError, match="smooth"):
        jax.grad(lambda setting: simulate(incast(), setting).cost_us)(incast().setting)


@pytest.mark.slow
def test_smooth_mode_stays_near_sampled_mode():
    ratios = [
        simulate(incast(), preset, mode="smooth").cost_us
        / np.mean([simulate(incast(), preset, seed=seed).cost_us for seed in range(8)])
        for preset in ("hpcc", "hpcc-paper-timers", "dcqcn-2015", "simai", "pfc-only")
    ]
    assert 0.6 < min(ratios) <= max(ratios) < 1.1  # it is optimistic


@pytest.mark.slow
def test_stacked_scenarios_of_two_sizes_run_as_they_do_alone():
    wider = difffabric.Scenario(
        difffabric.fabric.star(7), difffabric.Traffic.of(range(1, 7), 0, 1e6), nic="hpcc-ns3"
    )
    scenarios, setting, key = [incast(), wider], wider.setting, jax.random.key(3)
    alone = [simulate(each, seed=key).cost_us for each in scenarios]
    together = jax.vmap(lambda model: difffabric.run(model, setting, key).cost_us)
    assert together(difffabric.stack(scenarios)) == pytest.approx(np.array(alone), rel=1e-3)


@pytest.mark.slow
def test_sensitivity_names_the_bottleneck_and_sampled_runs_agree(tmp_path):
    (tmp_path / "incast.toml").write_text(small.INCAST_TOML)
    options = ["--setting", "pfc-only", "--objective", "completion_us", "--json"]
    result = run("sensitivity", tmp_path / "incast.toml", *options, "--out", tmp_path)
    first, second, *_ = json.loads(result.out)["rows"]
    assert first["kind"] == "link" and "host0" in first["name"]
    assert [first["elasticity"], first["sampled"]] == pytest.approx([-1, -1], abs=0.05)
    assert abs(second["elasticity"]) < 0.1
    assert "host0" in (tmp_path / "report.html").read_text(encoding="utf-8")


class Rates(NamedTuple):
    rate_mbps: jax.Array


class OneRate(RateLaw):
    def __init__(self, log_share):
        self.log_share = jnp.asarray(log_share)

    def init(self, setting, line_mbps):
        return Rates(jnp.exp(self.log_share) * line_mbps)

    def react(self, setting, state, feedback):
        return self.init(setting, feedback.line_mbps)


@pytest.mark.slow
def test_training_finds_the_fair_share_of_four_senders():
    adam = optax.adam(optax.linear_schedule(0.2, 0.01, 40), b1=0.5)
    with compilations() as compiled:
        law, history = train_law(OneRate(0.0), [incast()], steps=40, batch_size=1, optimizer=adam)
    assert compiled.count("jit(_block)") == 2  # a run, and a gradient
    assert np.exp(law.log_share) == pytest.approx(1 / 4, rel=0.1)
    assert history.iloc[0] == 0 and history.iloc[-1] < -0.4


@pytest.mark.slow
def test_the_neural_law_has_a_thousand_parameters_and_slows_down_on_marks():
    law = NeuralLaw()
    assert sum(map(np.size, jax.tree.leaves(law))) > 1000
    marking, deaf = (simulate(incast(), each, mode=law) for each in ("cumulus", "pfc-only"))
    assert marking.finished and marking.queue_delay_us < deaf.queue_delay_us / 2


@pytest.mark.slow
def test_a_training_that_diverges_returns_the_best_law_before_that():
    law, history = train_law(
        OneRate(0.0), [incast()], steps=3, batch_size=1, optimizer=optax.scale(np.nan)
    )
    assert law.log_share == 0 and np.isinf(history.iloc[-1])


def test_a_law_with_no_arrays_is_sent_to_tune():
    class Plain(OneRate):
        def __init__(self):
            self.log_share = -1.0

    with pytest.raises(InputError, match="no arrays to train"):
        train_law(Plain(), [incast()])
