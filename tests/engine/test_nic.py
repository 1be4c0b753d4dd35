"""A NIC's named behaviours, PFC's options, and laws as plugs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small
from small import BYTES_PER_US

from difffabric import InputError, Nic, RateLaw, Scenario, Traffic, build, run, simulate
from difffabric.fabric import Pfc, star

CONNECTX = Nic.named("connectx")


@pytest.mark.parametrize("delay_us", [55, 200, 900, 5000])
def test_a_late_cnp_lets_the_queue_grow_for_as_long_as_it_takes(delay_us):
    """Four senders into one port: the queue grows at three times the line rate until the cuts."""

    def peak_bytes(delay_us):
        nic = CONNECTX.replace(cnp_delay_us=delay_us)
        return 1000 * simulate(small.incast(1e8, nic, buffer_bytes=2**33)).peak_queue_kb

    grown = peak_bytes(delay_us) - peak_bytes(3)
    assert grown == pytest.approx(3 * BYTES_PER_US * (delay_us - 3), rel=0.1, abs=3e5)


def test_a_gap_for_the_whole_port_starves_an_incast_of_cnps():
    def peak_kb(whose):
        scenario = small.incast(2e7, CONNECTX.replace(cnp_gap=whose), buffer_bytes=2**30)
        return simulate(
            scenario, {"min_time_between_cnps": 50, "initial_alpha_value": 1023}
        ).peak_queue_kb

    assert peak_kb("port") > 2 * peak_kb("queue-pair") == 2 * peak_kb(None)


@pytest.mark.parametrize(
    ("pfc", "each_bytes"),
    [(Pfc(threshold_bytes=300_000), 300_000), (Pfc(share=1 / 64), 33.3e6 / (64 + 4))],
)
def test_each_sender_is_paused_at_the_threshold_that_was_configured(pfc, each_bytes):
    scenario = small.incast(5e6, "connectx")
    result = simulate(scenario.replace(fabric=scenario.fabric.replace(pfc=pfc)), "pfc-only")
    overshoot = 2 * BYTES_PER_US + 4096
    assert 1000 * result.peak_queue_kb == pytest.approx(4 * (each_bytes + overshoot), rel=0.08)


def test_headroom_that_would_lose_packets_is_refused():
    scenario = small.incast(5e6, "connectx")
    with pytest.raises(InputError, match="would drop packets"):
        simulate(scenario.replace(fabric=scenario.fabric.replace(pfc=Pfc(headroom_bytes=1000))))


def test_a_bound_on_bytes_in_flight_bounds_the_queue_even_on_short_wires():
    traffic = Traffic.of([1, 2, 3, 4], 0, 2e7, window_bytes=2**18)
    result = simulate(Scenario(star(5, delay_us=0.1), traffic, "pfc-only"))
    assert 1000 * result.peak_queue_kb == pytest.approx(4 * 2**18, rel=0.15)


class Rate(NamedTuple):
    rate_mbps: jax.Array


class Fixed(RateLaw):
    def __init__(self, share):
        self.share = share

    def init(self, setting, line_mbps):
        return Rate(self.share * line_mbps)

    def react(self, setting, state, feedback):
        return self.init(setting, feedback.line_mbps)


def test_laws_that_differ_in_an_attribute_are_different_laws():
    assert Fixed(0.1) == Fixed(0.1) != Fixed(0.2)
    assert Fixed(np.array(0.1)) == Fixed(np.array(0.1)) != Fixed(np.array(0.2))
    assert len({Fixed(0.1), Fixed(0.1), Fixed(0.2)}) == 2
    assert jax.tree.structure(Fixed(0.1)) != jax.tree.structure(Fixed(0.2))


@pytest.mark.slow
def test_a_laws_arrays_are_traced_and_have_a_gradient():
    def completion_us(law):
        return simulate(small.incast(2e6, "connectx"), mode=law).completion_us

    both = jax.jit(jax.value_and_grad(completion_us))
    for share in (0.1, 0.2):
        time_us, gradient = both(Fixed(jnp.array(share)))
        assert time_us == pytest.approx(2.04e6 / BYTES_PER_US / share, rel=0.15)
        assert gradient.share * share == pytest.approx(-2.04e6 / BYTES_PER_US / share, rel=0.1)


@pytest.mark.parametrize(
    "knobs", [{"kmin_kb": -1}, {"pmax": np.nan}, {"increase_timer_us": 0}, {"g": 2}]
)
def test_an_invalid_setting_is_refused_or_has_a_status_and_no_cost(knobs):
    scenario = small.incast()
    setting = scenario.setting.replace(**knobs)
    with pytest.raises(InputError, match=next(iter(knobs))):
        simulate(scenario, setting)
    result = run(build(scenario), setting)
    assert "invalid" in result.status and result.cost_us == np.inf


def test_the_gradient_of_a_sampled_run_says_what_to_do():
    scenario = small.incast()
    with pytest.raises(InputError, match='mode="smooth"'):
        jax.grad(lambda setting: simulate(scenario, setting).cost_us)(scenario.setting)


@pytest.mark.slow
def test_keys_serve_as_seeds():
    one, same, other = (simulate(small.incast(5e6), seed=jax.random.key(n)) for n in (1, 1, 2))
    assert one.cost_us == same.cost_us != other.cost_us
