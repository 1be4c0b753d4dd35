from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sync_support import WORKERS, jit

import difffabric
from difffabric import Traffic, sync
from difffabric.fabric.builders import leaf_spine, star
from difffabric.sync.env import workers
from difffabric.sync.env.cluster import StepTimes
from difffabric.sync.env.episode import Push
from difffabric.sync.learning.codesign import Replay

SIZE, WIRE_MS = 1e6, 0.08  # at 100 Gb/s
PUSHES = 12


@jit
def asp(network, step_ms):
    """Each arrival's sender and times, and the network's last state."""
    times = StepTimes(step_ms[:, None], jnp.full((WORKERS, 1), 1e9), 1.0)

    def arrival(carry, _):
        crew, released, now_ms = carry
        crew = workers.release(network, crew, released, now_ms)
        crew, sender, took_ms = workers.next_arrival(network, times, crew, now_ms, 1e3)
        return (crew, jnp.arange(WORKERS) == sender, now_ms + took_ms), (sender, crew.entered_ms)

    crew = workers.init(network, WORKERS, jax.random.key(0))
    (crew, _, _), log = jax.lax.scan(arrival, (crew, jnp.ones(WORKERS, bool), 0.0), length=PUSHES)
    return *log, crew.network


def times_ms(network, step_ms):
    """For each arrival: when its pull, compute and push began, and when it came."""
    senders, entered_ms, _ = jax.device_get(asp(network, np.array(step_ms, float)))
    return entered_ms[np.arange(PUSHES), :, senders]


@cache
def fabric():
    """Two shards. Background traffic into the first is there, but waits for a long time."""
    background = Traffic.of(6, 0, 2e5, start_us=1e8)
    network = sync.FabricNetwork.of(star(7), SIZE, servers=2, background=background)
    return network.with_workers(WORKERS)


APART = [10.0, 13.1, 17.3, 23.7]  # after the first pulls, no two transfers meet
LATER = slice(5, None)  # the arrivals that began with a later pull


def test_ideal_links_are_shared_fairly():
    alone = np.diff(times_ms(sync.IdealNetwork(SIZE, 100.0, 1, 0.005), APART)[LATER])
    assert alone[:, [0, 2]] == pytest.approx(WIRE_MS + 0.005, abs=1e-5)
    for shards, shared_by in [(1, 4), (2, 2), (8, 1)]:
        together = np.diff(times_ms(sync.IdealNetwork(SIZE, 100.0, shards, 0.0), [1.0] * 4))
        assert together[:, [0, 2]] == pytest.approx(shared_by * WIRE_MS, abs=1e-5)


@pytest.mark.slow
def test_an_uncongested_fabric_agrees_with_the_ideal_network():
    ports = fabric().ports
    wire_bytes = float(ports.wire_bytes(SIZE)) / float(ports.efficiency)
    latency_ms = float(ports.startup_us + fabric().paths.rtt_us[0]) / 1000
    ideal = times_ms(sync.IdealNetwork(wire_bytes, 100.0, 2, latency_ms), APART)
    real = times_ms(fabric(), APART)
    assert np.diff(real[LATER]) == pytest.approx(np.diff(ideal[LATER]), abs=0.004)  # a tick
    assert real[:, -1] == pytest.approx(ideal[:, -1], rel=0.005)


def test_idle_time_is_skipped():
    engine = asp(fabric(), 10 * np.array(APART))[2].engine
    assert engine.steps < engine.tick / 20


def test_a_harsh_setting_slows_an_incast_of_pushes():
    def last_ms(**knobs):
        network = fabric().replace(setting=fabric().setting.replace(**knobs))
        return times_ms(network, [0.1] * 4)[-1, -1]

    assert last_ms(kmin_kb=1e6, kmax_kb=1e6) > PUSHES * WIRE_MS / 2
    assert last_ms(kmin_kb=5, kmax_kb=10) > 1.2 * last_ms(kmin_kb=1e6, kmax_kb=1e6)


def test_background_traffic_repeats_and_slows_the_pushes_that_it_meets():
    later = fabric().background
    at_once = later.schedule.replace(start_us=jnp.zeros_like(later.schedule.start_us))
    busy = fabric().replace(background=later.on(at_once, later.paths))
    step_ms = np.array(APART) / 10
    slowed, quiet = (np.diff(times_ms(each, step_ms))[-4:] for each in (busy, fabric()))
    delay_ms = slowed[:, 2] - quiet[:, 2]
    assert ((delay_ms > 0.001) & (delay_ms < 0.016)).all()  # at most one background message
    assert delay_ms.mean() > 0.004
    assert (
        asp(busy, step_ms)[2].engine.totals.data_bytes[star(7).port_names.index("6>7")] > 50 * 2e5
    )


def test_the_servers_counters_show_the_queue_and_the_cnps_of_an_incast():
    @jit
    def readings(network, senders):
        start = jnp.zeros((2, WORKERS), bool).at[1].set(jnp.arange(WORKERS) < senders)
        state = network.order(network.init(WORKERS, jax.random.key(0)), start, start & False)
        state, *first = network.read_counters(network.advance(state, 0.06)[0])
        return *first, network.read_counters(state)[2]

    harsh = fabric().replace(setting=fabric().setting.replace(kmin_kb=5, kmax_kb=10))
    assert readings(harsh, 1) == pytest.approx((0, 0, 0), abs=1e-3)
    unmarked = fabric().replace(setting=fabric().setting.replace(kmin_kb=1e6, kmax_kb=1e6))
    queue_ms, cnps, _ = readings(unmarked, 4)
    assert (float(queue_ms), cnps) == (pytest.approx(0.06, abs=0.01), 0)  # four links fill two
    _, cnps, again = readings(harsh, 4)
    assert cnps > 4 and again == 0


@pytest.mark.slow
def test_background_traffic_pauses_for_its_mean_time_and_differently_in_each_cluster():
    options = {"background": Traffic.of(6, 0, 1e5), "background_pause_ms": 0.5}
    network = sync.FabricNetwork.of(star(7), SIZE, **options)

    @jit
    def repeats(seed):
        return network.advance(network.init(6, jax.random.key(seed)), 100.0)[0].cursor.repeat

    counts = [int(repeats(seed)) for seed in range(4)]
    assert len(set(counts)) > 1
    assert np.mean(counts) == pytest.approx(100 / (0.5 + 0.015), rel=0.1)


@pytest.mark.slow
def test_the_replay_for_codesign_spends_as_long_on_the_network_as_the_run_did():
    step_ms, setting = (
        np.array([0.3, 0.35, 0.4, 0.45]),
        difffabric.Setting.preset("pfc-only", star(7)),
    )
    senders, entered_ms, _ = asp(fabric().replace(setting=setting), step_ms)
    log = Push(None, senders, entered_ms, None, None, None, None, jnp.ones(PUSHES, bool))
    spent_ms = np.diff(times_ms(fabric().replace(setting=setting), step_ms))[:, [0, 2]].sum()
    replay = Replay.of(sync.FabricNetwork.of(star(6), SIZE, servers=2), PUSHES)
    replayed_us = jit(Replay.network_us, static_argnums=3)(replay, log, setting, "sampled")
    assert replayed_us == pytest.approx(1000 * spent_ms, rel=0.1)


@pytest.mark.slow
def test_pulls_take_as_long_as_in_a_scenario_under_the_fabrics_routing():
    fabric = leaf_spine(2, 4, spines=4).replace(routing="spray")
    network = sync.FabricNetwork.of(fabric, 8e6, servers=4, setting="pfc-only")
    pulls = network.site.exchange
    pulls = Traffic.of(pulls.src[:16], pulls.dst[:16], pulls.bytes[:16], queue_pair=0)
    finish_us = difffabric.simulate(network.site.scenario(pulls, "pfc-only")).finish_us

    @jit
    def first_pull_ms(network):
        start = jnp.zeros((2, 4), bool).at[0].set(True)
        state = network.order(network.init(4, jax.random.key(0)), start, start & False)
        return network.advance(state, 100.0)[1]

    first_us = np.reshape(finish_us, (4, 4)).max(axis=1).min()
    assert 1000 * float(first_pull_ms(network)) == pytest.approx(float(first_us), rel=0.01)
