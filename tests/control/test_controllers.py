"""Controllers: what they are shown, when their answers act, and their training."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import small

from difffabric import (
    Controller,
    InputError,
    NeuralController,
    Scenario,
    compare,
    simulate,
    sweep,
    traffic,
)
from difffabric.fabric import leaf_spine
from difffabric.tuning import train_controller

QUICK = {"kmin_kb": 20.0, "kmax_kb": 300.0, "increase_timer_us": 40.0}


def near(value, **tolerance):
    return pytest.approx(np.asarray(value), **tolerance)


class From(Controller):
    """The setting's values, and once it reads a time after `us`, those of `QUICK`."""

    report_delay_us, action_delay_us = 120, 40

    def __init__(self, us, **knobs):
        self.us, self.knobs = np.float32(us), jax.tree.map(np.float32, QUICK | knobs)

    def act(self, readings, memory):
        is_time = readings.time_us > self.us
        return {k: jnp.where(is_time, v, readings.setting[k]) for k, v in self.knobs.items()}, None


class Tally(Controller):
    """Shows its sums of what it read, in knobs that do nothing under the NIC of `small`."""

    period_us, report_delay_us, action_delay_us = 40, 0, 0

    def init(self, readings):
        return jnp.zeros((3, len(readings.gbps)))

    def act(self, readings, sums):
        sums += jnp.stack([readings.sent_bytes, readings.paused_us, readings.cnps])
        names = "rpg_byte_reset", "rate_to_set_on_first_cnp", "min_time_between_cnps"
        return dict(zip(names, sums, strict=True)), sums


@pytest.mark.slow
def test_a_controller_that_changes_nothing_gives_the_run_without_it():
    plain, steered = simulate(small.incast()), simulate(small.incast(), controller=From(1e9))
    assert steered.queue_delay_us == near(plain.queue_delay_us, rel=1e-3)
    assert steered.completion_us == near(plain.completion_us, rel=0.02)


@pytest.mark.slow
def test_an_answer_acts_after_both_delays_and_the_pictures_show_it():
    scenario = small.incast(2e7)
    result = simulate(scenario, controller=From(250), record=True)
    series, hottest = result.series, result.port_mean_kb.argmax()
    for name, port in {"kmin_kb": hottest, "increase_timer_us": 2}.items():
        is_new = np.isclose(series.knobs[name][:, port], QUICK[name], rtol=1e-3)
        assert series.time_us[is_new.argmax()] == near(300 + 160, abs=16)
        assert series.knobs[name][0, port] == near(scenario.setting[name], rel=1e-3)
        assert series.knobs[name][-1, port] == near(QUICK[name], rel=1e-3)
    titles = [axes.get_title("left") for axes in result.plot().axes]
    assert "The controller's kmin_kb" in titles
    late = series.time_us > 2000
    assert series.queue_kb[late].max() < QUICK["kmax_kb"] < simulate(scenario).peak_queue_kb
    assert result.queue_delay_us < simulate(scenario).queue_delay_us / 2


@pytest.mark.slow
def test_its_readings_add_up_to_the_runs_own_totals():
    # The last message keeps the run going, so that all of the incast is read.
    sizes, starts = [2e6, 2e6, 2e6, 1], [0, 0, 0, 2e4]
    scenario = small.on_a_star([1, 2, 3, 4], 0, sizes, buffer_bytes=2**20, start_us=starts)
    result = simulate(scenario, {"kmin_kb": 5, "kmax_kb": 50}, controller=Tally(), record=True)
    sums = {name: values[-5] for name, values in result.series.knobs.items()}
    assert sums["rpg_byte_reset"] == near(result.port_sent_bytes, rel=1e-3, abs=200)
    assert result.paused_us > 0
    assert sums["rate_to_set_on_first_cnp"] == near(result.port_paused_us, abs=0.1)
    cnps = sums["min_time_between_cnps"]
    assert cnps.sum() == near(result.marked_packets, rel=0.1)  # this NIC answers each mark
    assert not cnps[~scenario.fabric.is_nic].any()


@pytest.mark.slow
def test_an_answer_beyond_a_range_is_its_end_and_one_that_is_no_number_is_no_cost():
    beyond, end = (From(0, kmin_kb=each) for each in (-5, 0))
    assert simulate(small.incast(), controller=beyond).cost_us == (
        simulate(small.incast(), controller=end).cost_us
    )
    result = simulate(small.incast(), controller=From(0, kmin_kb=np.nan))
    assert result.cost_us == np.inf and "controller" in result.status


@pytest.mark.slow
def test_sweep_and_compare_run_it_as_simulate_does():
    scenario, controller = small.incast(), From(0)
    cost_us = simulate(scenario, controller=controller, seed=1).cost_us
    assert sweep(scenario, seeds=[1], controller=controller)["cost_us"][0] == near(cost_us)
    runs = compare(scenario, {"controller": [None, controller]}, seeds=2).runs
    without, under = runs[runs["seed"] == 1]["cost_us"]
    assert under == near(cost_us) and without != near(cost_us, rel=0.05)


@pytest.mark.parametrize(
    ("attributes", "said"),
    [
        ({"period_us": 1}, "shorter than the scenario's step"),
        ({"report_delay_us": -1}, "report_delay_us is a plain number"),
        ({"action_delay_us": 1e8}, "1,000 periods"),
        ({"act": lambda *_: ({"kmin": 1}, None)}, "kmin_kb"),
        ({"act": lambda *_: ({"pmax": jnp.ones(3)}, None)}, "one for each of 10 ports"),
        ({"act": lambda *_: {"pmax": 1}}, "a dict of knobs, and then its memory"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(attributes, said):
    with pytest.raises(InputError, match=said):
        simulate(small.incast(), controller=type("Mistaken", (From,), attributes)(0))


def test_the_neural_controller_comes_back_from_its_file(tmp_path):
    given = NeuralController(["pmax", "ai_mbps"], period_us=250, width=8, seed=3)
    given.save(path := tmp_path / "controller.safetensors")
    assert (
        NeuralController.load(path)
        == given
        != NeuralController(given.knobs, period_us=250, width=8)
    )
    with pytest.raises(InputError, match="exists"):
        given.save(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        NeuralController.load(path)


@pytest.mark.slow
def test_trained_on_incasts_and_rings_it_helps_on_a_fabric_that_it_never_saw():
    def shifting(cluster, hosts):
        phases = [traffic.incast(hosts[1:], hosts[0], 3e6), traffic.all_reduce(hosts, 4e6)]
        return Scenario(cluster, traffic.sequence(phases))

    seen = [shifting(leaf_spine(2, 3, spines=1), each) for each in ([0, 3, 1, 4], [5, 0, 3, 2])]
    unseen, untrained = shifting(leaf_spine(3, 2, spines=1), [0, 2, 4, 1, 3]), NeuralController()
    options = {"steps": 20, "batch_size": 2, "optimizer": optax.adam(0.02)}
    trained, history = train_controller(untrained, seen, **options)
    plain, before, after = (
        np.mean([simulate(unseen, controller=each, seed=seed).cost_us for seed in range(8)])
        for each in (None, untrained, trained)
    )
    assert before == near(plain, rel=0.05)
    assert after < 0.9 * before
    assert len(history) == 20 and history.min() < np.log(0.9)
