"""What is done differently on an accelerator, tried on whatever device is here."""

import jax
import numpy as np
import pytest
import small
from sync_support import tiny_job

from difffabric import InputError, batch, build, simulate, sync
from difffabric.batch import runs, sizing
from difffabric.control.dcqcn.sampled import Sampled
from difffabric.engine import compiling, indexing, loop, turns
from difffabric.engine.results import summarize
from difffabric.sync.learning import training
from difffabric.sync.learning.agent import Agent

GIB = 2**30


@pytest.fixture
def device_of(monkeypatch):
    """Sizes batches as for an accelerator with so many bytes."""

    def pretend(memory_bytes):
        monkeypatch.setattr(sizing, "on_cpu", lambda: False)
        monkeypatch.setattr(sizing, "device_bytes", lambda: memory_bytes)

    return pretend


@pytest.mark.parametrize(("memory", "width"), [(80 * GIB, 256), (12 * GIB, 64), (2**20, 1)])
def test_a_batchs_states_take_a_128th_of_the_memory(device_of, memory, width):
    device_of(memory)
    assert batch.width(lambda: np.empty(2**18, np.float32), most=256) == width


@pytest.mark.parametrize("size", [7, 1000])  # a table, and a scatter
def test_sums_and_maxima_by_port_are_numpys(monkeypatch, size):
    monkeypatch.setattr(indexing, "on_cpu", lambda: False)
    random = np.random.default_rng(0)
    index, values = random.integers(size - 1, size=(3, 40)), random.random(40, np.float32)
    sums, most = np.zeros((2, size))
    np.add.at(sums, index, np.tile(values, (3, 1)))
    np.maximum.at(most, index, np.tile(values, (3, 1)))
    assert indexing.segment_sum(index, values, size) == pytest.approx(sums, rel=1e-5)
    assert indexing.segment_max(index, values, size) == pytest.approx(most)


@pytest.mark.slow
def test_an_accelerators_step_has_no_branch_and_gives_the_same_run(monkeypatch):
    scenario = small.incast(buffer_bytes=2**20)

    def cost_and_pauses(model, setting):
        graph, run = loop.begin(model, setting, 0, Sampled(), None, None)
        result = summarize(model, graph, loop.resume(model, graph, run))
        return result.cost_us, result.paused_us

    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        traced = jax.jit(cost_and_pauses).trace(build(scenario), scenario.setting)
    assert " cond[" not in str(traced.jaxpr)
    usual, ours = simulate(scenario), traced.lower().compile()(build(scenario), scenario.setting)
    assert usual.paused_us > 0
    np.testing.assert_allclose(ours, (usual.cost_us, usual.paused_us), rtol=0.01)


@pytest.mark.slow
def test_runs_made_four_at_once_are_those_made_one_by_one(monkeypatch):
    models = [build(small.incast(size)) for size in (1e6, 2e6, 3e6)]
    many = [batch.Run(model, small.incast().setting, seed) for model in models for seed in (0, 1)]
    alone, seen = [each.cost_us for each in batch.run_many(many, Sampled())], []
    monkeypatch.setattr(runs, "width", lambda state, most: 4)
    together = [each.cost_us for each in batch.run_many(many, Sampled(), seen.append)]
    assert together == pytest.approx(alone, rel=1e-5) and len({*alone}) == 6
    assert seen == [0.5, 1]


def test_training_explores_with_more_runs_and_shares_the_device_among_seeds(device_of):
    def runs(seeds):
        seeds *= jax.device_count()
        learner = training._learner("monte-carlo", Agent(), abs, None, [tiny_job()], seeds)
        return 2 * training.REPLICAS * learner.pairs

    state = jax.eval_shape(sync.reset, tiny_job(), jax.random.key(0))
    state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    for fitting, expected in {4: (64, 64), 300: (256, 64), 2000: (256, 256)}.items():
        device_of(128 * fitting * state_bytes)
        assert (runs(seeds=1), runs(seeds=4)) == expected
    with pytest.raises(InputError, match="only monte-carlo"):
        sync.train(tiny_job(), learner="rlp", runs=32)


def test_the_default_device_and_not_the_best_one_chooses_the_program(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert not batch.on_cpu()
    for device in ("cpu", cpu := jax.devices("cpu")[0]):
        with jax.default_device(device):
            assert batch.on_cpu() and {*batch.lanes()} == {cpu}


@pytest.mark.parametrize(
    ("connections", "runs", "device"),
    [(240, 1, "cpu"), (2565, 16, "cpu"), (240, 4096, "gpu"), (65_280, 1, "gpu")],
)
def test_small_work_stays_on_the_cores_unless_a_device_is_chosen(
    monkeypatch, connections, runs, device
):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_device(None), compiling.device_for(connections, runs):
        assert compiling.backend() == device
    for chosen in ("cpu", "gpu"):
        with jax.default_device(chosen), compiling.device_for(connections, runs):
            assert compiling.backend() == chosen


@pytest.mark.parametrize("at_once", [1, 3, 20])
def test_members_that_take_turns_end_as_they_would_alone(at_once):
    def halved(start, by):
        carry = {"value": start, "count": np.int32(0), "least": np.float32(1), "start": start}

        def body(by, carry):
            return carry | {"value": carry["value"] / by, "count": carry["count"] + 1}

        return turns.while_loop(lambda c: c["value"] > c["least"], body, by, carry, at_once)

    counts = np.array([5, 0, 9, 1, 9, 3, 2])
    ended = jax.vmap(halved, (0, None))(2.0**counts, 2.0)
    assert (ended["count"] == counts).all() and (ended["start"] == 2.0**counts).all()
    both = jax.vmap(jax.vmap(halved, (0, None)), (None, 0))(2.0**counts, np.array([2.0, 4.0]))
    assert (both["count"] == np.stack([counts, np.ceil(counts / 2)])).all()


def test_a_message_of_whole_packets_has_no_packet_more():
    network, packets = build(small.incast()).network, np.arange(1, 4000)
    sizes = jax.jit(network.wire_bytes)(np.stack([1000.0 * packets, 1000.0 * packets + 1]))
    assert (sizes == np.stack([1048 * packets, 1048 * packets + 49])).all()
