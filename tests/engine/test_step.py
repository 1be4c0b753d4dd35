"""The public step, driven with no message graph."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from difffabric import Orders, Scenario, Setting, advance, build, connect, init
from difffabric.fabric import leaf_spine, star
from difffabric.traffic import all_to_all

STEP_US = 4.0
FABRIC = star(2)


@jax.jit
def ping_pong(network, paths, setting, until_us, cancel_tick):
    """Each message is answered by one of twice its size, until one ends after `until_us`."""

    def turn(carry):
        state, slot, size, ended_us, count = carry
        orders = Orders(jnp.arange(2) == slot, size, ended_us - state.tick * STEP_US)
        state, finished = advance(network, state, orders, until_tick=cancel_tick)
        ended_us = state.tick * STEP_US + finished.after_us[slot]
        ended_us = jnp.where(finished.slots[slot], ended_us, jnp.inf)
        return state, 1 - slot, 2 * size, ended_us, count + finished.slots.sum()

    first = (init(network, paths, setting), 0, 1e5, 0.0, 0)
    state, _, _, ended_us, count = jax.lax.while_loop(lambda c: c[3] < until_us, turn, first)
    stop = Orders(jnp.zeros(2, bool), 0.0, cancel=True)
    after, late = advance(network, state, stop, until_tick=state.tick + 100)
    return count, ended_us, state.busy, after.busy | late.slots, after.totals.data_bytes.sum()


def play(until_us, cancel_tick=10**6):
    network, paths = connect(FABRIC, [0, 1], [1, 0], "hpcc-ns3", step_us=STEP_US)
    setting = Setting.preset("hpcc", FABRIC)
    return ping_pong(network, paths, setting, float(until_us), cancel_tick)


@pytest.mark.parametrize("until_us", [10, 100, 3000])
@pytest.mark.slow
def test_a_ping_pong_decided_at_run_time_takes_its_closed_form_time(until_us):
    packets = 100 * 2 ** np.arange(20)
    ends_us = np.cumsum((packets + 1) * 0.083 + 4)
    turns = int(np.searchsorted(ends_us, until_us)) + 1
    count, ended_us, busy, _, sent_bytes = play(until_us)
    assert count == turns and not busy.any()
    assert ended_us == pytest.approx(ends_us[turns - 1], rel=2e-3, abs=0.1)
    assert sent_bytes == pytest.approx(1048 * packets[:turns].sum(), rel=1e-4)


def test_a_cancelled_message_sends_no_more_and_never_finishes():
    count, _, busy, busy_or_finished_later, sent_bytes = play(1e6, cancel_tick=250)
    assert count == 6 and busy.tolist() == [True, False]
    assert not busy_or_finished_later.any()
    assert sent_bytes == pytest.approx((1000 - 6 * 4.083) / 0.083 * 1048, rel=5e-3)


@pytest.mark.parametrize("nic", ["connectx", "hpcc-ns3"])
def test_connections_take_the_routes_that_a_scenario_gives_the_same_pairs(nic):
    scenario = Scenario(leaf_spine(2, 4, spines=4), all_to_all(8, 1e6), nic=nic, ecmp_seed=3)
    traffic, routes = scenario.traffic, build(scenario).routes
    network, paths = connect(scenario.fabric, traffic.src, traffic.dst, nic, ecmp_seed=3)
    for ours, theirs in zip(paths[:2], routes, strict=True):
        assert (theirs[:-1] % network.ports == ours.T).all()
