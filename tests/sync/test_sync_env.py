from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sync_support import UNEVEN, WORKERS, blobs, jit, tiny_job

from difffabric import InputError, sync
from difffabric.sync import Decision, Protocol
from difffabric.sync.env.ledger import Arrival

reset, step = jit(sync.reset), jit(sync.step)
decide = jit(lambda protocol, ledger: protocol(ledger))
draw = jit(sync.Cluster.draw)
KEY = jax.random.key(3)


def states(job, protocol, pushes):
    """The state as each gradient arrives, and after the last."""
    seen = [reset(job, KEY)]
    for _ in range(pushes):
        seen.append(step(job, seen[-1], decide(protocol, seen[-1].ledger)))
    return jax.device_get(seen)


def weights(state):
    bias, kernel = jax.tree.leaves(state.sgd.params)
    return np.vstack([kernel, bias]).astype(float)


def plain_gradient(job, first_state, push, weights):
    """Softmax regression by hand, on the batch that this push draws."""
    x, y, size = *job.task.data[:2], job.task.batch
    rows = (first_state.batches[push] + push) % (len(y) - size + 1) + np.arange(size)
    inputs = np.column_stack([x[rows], np.ones(size)])
    return inputs.T @ (softmax(inputs @ weights, axis=1) - np.eye(3)[y[rows]]) / size


@pytest.mark.parametrize(("name", "combine"), [("bsp", np.sum), ("bsp-mean", np.mean)])
def test_bsp_equals_a_plain_synchronous_loop(name, combine):
    job = tiny_job(rate=0.3, **UNEVEN)
    first, *_, last = run = states(job, Protocol.named(name), 6 * WORKERS)
    model = weights(first)
    for pushes in np.arange(6 * WORKERS).reshape(6, WORKERS):
        model = model - 0.3 * combine(
            [plain_gradient(job, first, n, model) for n in pushes], axis=0
        )
    assert weights(last) == pytest.approx(model, abs=1e-5)
    assert run[-2].time_ms == pytest.approx(first.times.table_ms[:, :6].max(axis=0).sum())


def test_asp_applies_each_gradient_of_the_model_that_its_worker_pulled():
    job = tiny_job(rate=0.3, **UNEVEN)
    first, *_, last = run = states(job, Protocol.named("asp"), 30)
    arrivals_ms = first.times.table_ms.cumsum(axis=1)
    senders, _ = np.unravel_index(np.argsort(arrivals_ms, axis=None)[:30], arrivals_ms.shape)
    model = weights(first)
    pulled, pulled_at = [model] * WORKERS, [0] * WORKERS
    for push, sender in enumerate(senders):
        assert run[push].ledger.staleness == push - pulled_at[sender]
        model = model - 0.3 * plain_gradient(job, first, push, pulled[sender])
        pulled[sender], pulled_at[sender] = model, push + 1
    assert weights(last) == pytest.approx(model, abs=1e-5)


@pytest.mark.parametrize("bound", [1, 2, 5])
def test_ssp_reaches_its_bound_and_never_exceeds_it(bound):
    run = states(tiny_job(cap_ms=500.0, **UNEVEN), Protocol.named("ssp", bound), 80)
    assert max(np.ptp(state.ledger.steps) for state in run) == bound


def test_backup_workers_wait_only_for_the_kth_fastest():
    run = states(tiny_job(speeds=(1.0, 0.5, 0.25, 0.1)), Protocol.named("k-sync", 2), 10)
    assert [state.time_ms for state in run] == pytest.approx(range(1, 12))
    assert run[-1].ledger.steps.tolist() == [6, 5, 0, 0]


@pytest.mark.parametrize(
    ("protocol", "updates", "applied"),
    [(("k-batch", 3), 4, 4), (("k-async", 2), 6, 6), (("k-idle", 2), 12, 12)],
)
def test_how_often_and_how_far_the_model_moves(protocol, updates, applied):
    run = states(tiny_job(**UNEVEN), Protocol.named(*protocol), 12)
    assert np.diff([*map(weights, run)], axis=0).any(axis=(1, 2)).sum() == updates
    assert run[-1].ledger.applied == pytest.approx(applied)


def test_ringmaster_drops_a_slow_workers_gradients_and_no_others():
    run = states(tiny_job(**UNEVEN), Protocol.named("ringmaster", 8), 40)
    moved = np.diff([*map(weights, run)], axis=0).any(axis=(1, 2))
    assert moved.tolist() == [state.ledger.sender != 3 for state in run[:-1]]
    assert not moved.all()


def test_sync_switch_is_bsp_and_then_asp_and_dssp_lets_the_fast_run_on():
    job = tiny_job(cap_ms=500.0, **UNEVEN)
    leads = [np.ptp(s.ledger.steps) for s in states(job, Protocol.named("sync-switch", 3), 40)]
    assert max(leads[:12]) == 1 < 5 < leads[-1]
    assert 2 < max(np.ptp(s.ledger.steps) for s in states(job, Protocol.named("dssp", 2), 90)) <= 14


@settings(max_examples=15)
@given(st.lists(st.lists(st.booleans(), min_size=WORKERS, max_size=WORKERS), max_size=12))
def test_no_policy_can_deadlock(releases):
    job = tiny_job(cap_ms=500.0, **UNEVEN)
    state = reset(job, KEY)
    for release in [*releases, *[[False] * WORKERS] * (2 * WORKERS)]:
        after = step(job, state, Decision(jnp.array(release)).as_arrays(state.ledger))
        assert after.time_ms - state.time_ms < 8  # the slowest step
        assert after.ledger.steps.sum() == state.ledger.steps.sum() + 1
        state = after


def test_a_run_ends_at_the_target_at_the_cap_or_by_diverging():
    asp = Protocol.named("asp")
    reached = states(tiny_job(target=0.6, rate=0.1, **UNEVEN), asp, 30)
    assert reached[-1].reached
    assert reached[-1].time_ms == reached[19].time_ms  # the push before the first check
    capped = states(tiny_job(cap_ms=3.0, **UNEVEN), asp, 30)[-1]
    assert (capped.timed_out, capped.reached, capped.time_ms) == (True, False, 3)
    assert states(tiny_job(rate=1e6, **UNEVEN), asp, 30)[-1].diverged


def test_a_count_releases_the_fastest_idle_workers_until_that_many_are_busy():
    ledger = sync.Ledger.new(5)._replace(
        idle=np.array([True, False, True, True, True]), turnaround_ms=np.array([9.0, 1, 4, 2, 4])
    )
    released = [np.flatnonzero(sync.Action(n)(ledger).release).tolist() for n in (1, 2, 3, 9)]
    assert released == [[], [3], [2, 3], [0, 2, 3, 4]]


def test_a_worker_that_was_measured_under_congestion_is_not_taken_for_a_straggler():
    """Worker 0 last ran when all took 10 ms. Later, when the usual is 2 ms, worker 1 takes 5."""
    facts = (1.0, 1.0, 0.0, 0.0, 0.0, 0.0)
    arrive = jit(lambda ledger, who, ms: ledger.after_arrival(Arrival(who, ms, *facts)))
    release = jit(lambda ledger, who: ledger.settle(Decision(jnp.arange(4) == who))[0])
    ledger = arrive(arrive(arrive(sync.Ledger.new(4), 0, 10.0), 1, 0.0), 2, 0.0)
    for _ in range(60):
        ledger = arrive(release(ledger, 2), 2, 2.0)
    ledger = arrive(release(ledger, 1), 1, 5.0)
    assert ledger.turnaround_ms[:3].tolist() == [10, 5, 2]
    assert ledger.fastest_idle(2).tolist() == [True, False, True, False]


def test_a_slow_server_takes_gradients_one_at_a_time_in_the_order_of_their_arrival():
    job = tiny_job(speeds=(0.7, 0.8, 0.9, 1.0), server_ms=2.0)
    run = states(job, Protocol.named("asp"), 9)
    assert [state.time_ms for state in run] == pytest.approx(range(3, 23, 2))
    assert [state.ledger.sender for state in run] == [3, 2, 1, 0, 3, 2, 1, 0, 3, 2]


def test_k_busy_keeps_the_fastest_workers_busy():
    run = states(tiny_job(cap_ms=500.0, **UNEVEN), Protocol.named("k-busy", 2), 60)
    assert {int(state.ledger.busy) + 1 for state in run[10:]} == {2}
    assert run[-1].ledger.steps[:2].sum() > 50


def test_a_weight_rule_multiplies_the_weights_of_any_protocol():
    run = states(tiny_job(**UNEVEN), Protocol.named("k-batch", 2, weights="staleness"), 12)
    stalenesses = np.array([state.ledger.staleness for state in run[:-1]])
    assert run[-1].ledger.applied == pytest.approx((np.exp(1.5) / 2 / (1 + stalenesses)).sum())


def test_a_parameter_between_two_counts_alternates_and_spares_stand_in_for_the_overdue():
    ledger = sync.Ledger.new(8)._replace(idle=np.arange(8) > 0, age_ms=np.full(8, 3.0))
    between = replace(Protocol.named("k-busy", 1), parameter=3.25)
    busy = [decide(between, ledger._replace(pushes=n)).release.sum() + 1 for n in range(8)]
    assert sorted(busy) == [3] * 6 + [4] * 2
    spared = replace(between, parameter=3.0, spares=1.0)
    for usual_ms, released in [(4.0, 2), (2.0, 3)]:
        seen = ledger._replace(recent=ledger.recent._replace(compute_ms=usual_ms))
        assert decide(spared, seen).release.sum() == released


def test_spaced_releases_begin_one_by_one_and_pull_the_model_as_it_is_then():
    """Steps take 1 ms, and begin 1.5 ms apart: soon no gradient misses an update."""
    job = tiny_job(rate=0.3)
    run = [first := reset(job, KEY)]
    for _ in range(12):
        state = run[-1]
        run.append(step(job, state, Decision(state.ledger.is_sender, spacing_ms=1.5)))
    assert [float(each.time_ms) for each in run[4:]] == pytest.approx(2 + 1.5 * np.arange(9))
    assert [int(each.ledger.staleness) for each in run[5:]] == [0] * 8
    model = weights(run[5])
    for push in range(5, 12):
        model = model - 0.3 * plain_gradient(job, jax.device_get(first), push, model)
    assert weights(run[-1]) == pytest.approx(model, abs=1e-5)


def test_the_ledger_tells_computing_from_the_wait_for_a_slow_server():
    ledger = states(tiny_job(cap_ms=500.0, server_ms=2.0), Protocol.named("asp"), 60)[-1].ledger
    assert ledger.recent[:2] == pytest.approx((1, 2 * WORKERS - 1), rel=0.01)
    assert ledger.least[:2] == pytest.approx((1, 2), rel=1e-4)


def step_times(**fields):
    return draw(sync.Cluster(**{"workers": 200, "speeds": (1.0, 1.0)} | fields), KEY)


def test_step_times_follow_their_distributions():
    gaussian = step_times(step_ms=5.0, jitter_ms=0.5).table_ms
    assert (gaussian.mean(), gaussian.std()) == pytest.approx((5, 0.5), rel=0.01)
    assert (step_times(tail=2.0).table_ms > 4).mean() == pytest.approx(4**-2, rel=0.05)
    assert step_times(speeds=(1.0, 0.25)).table_ms[:4, 0].tolist() == [1, 4, 1, 4]
    assert (step_times(stragglers=7, sleep_ms=2.0).table_ms[:, 0] == 3).sum() == 7
    by_chance = step_times(straggler_chance=0.3, sleep_ms=2.0).table_ms
    assert (by_chance == 3).all(axis=1).mean() == pytest.approx(0.3, abs=0.1)


def test_slow_spells_come_and_go_for_their_share_of_the_time():
    times = step_times(spell_slowdown=3.0, spell_ms=10.0, between_spells_ms=30.0)
    at = jit(jax.vmap(lambda now_ms: times.next_ms(np.zeros(200, int), now_ms)))
    slow = np.asarray(at(np.arange(0.0, 400))) == 3
    assert slow.mean() == pytest.approx(0.25, abs=0.03)
    assert (slow[1:] & ~slow[:-1]).mean() == pytest.approx(1 / 40, rel=0.15)


def test_spells_may_come_to_all_workers_at_once():
    times = step_times(spell_slowdown=3.0, spells_together=True)
    slow = np.asarray(jax.vmap(partial(times.next_ms, 0))(np.arange(0.0, 40_000, 20))) == 3
    assert (slow == slow[:, :1]).all()
    assert slow.mean() == pytest.approx(0.2, abs=0.1)


def test_measured_times_are_replayed_in_order():
    log = np.array([[1.0, 2, 3], [7, np.nan, np.nan]])
    table = np.asarray(draw(sync.Cluster(workers=3, measured_ms=log), KEY).table_ms)
    assert (table[0, 1:] == table[0, :-1] % 3 + 1).all()
    assert (table[1] == 7).all()
    assert (table[2] == table[0]).all()


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: sync.Cluster(workers=0), "workers"),
        (lambda: sync.Cluster(tail=1.0), "tail index"),
        (lambda: sync.Cluster(stragglers=2), "a sleep"),
        (
            lambda: sync.Task.mlp(sync.Dataset.of(*blobs()), optimizer=optax.adam(0.1)),
            "optax.adam,",
        ),
        (lambda: sync.Dataset.of(np.ones((5, 2)), [0, 1, 0]), "as many labels"),
        (lambda: sync.Dataset.of(np.ones((5, 2)), np.arange(5) / 2), "set regression to true"),
        (lambda: sync.Dataset.of(-np.ones((5, 2)), np.arange(5), tokens=True), "tokens must be"),
        (lambda: sync.Task.mlp(sync.Dataset.of(*blobs(), regression=True)), "a target_loss"),
        (lambda: sync.Cluster(server_ms=-1), "a server time"),
        (lambda: sync.Action("idel"), "did you mean 'idle'"),
        (lambda: Protocol.named("ssp"), "a count"),
        (lambda: sync.IdealNetwork(0), "above 0"),
    ],
)
def test_bad_arguments_are_refused(build, complaint):
    with pytest.raises(InputError, match=complaint):
        build()
