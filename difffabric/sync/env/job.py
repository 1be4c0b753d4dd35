"""A training job as an environment: pure `reset` and `step`, one step a gradient."""

from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from difffabric.errors import InputError
from difffabric.sync.env import sgd, workers
from difffabric.sync.env.cluster import Cluster, Outages, StepTimes
from difffabric.sync.env.ledger import Arrival, Decision, Ledger
from difffabric.sync.env.network import Network, NoNetwork
from difffabric.sync.env.task import Task

CAP_PUSHES = 5000  # the default time cap is what this many take when no worker waits
BATCHES_DRAWN = 1024  # a longer run goes through them again, each time shifted
DIVERGED_LOSS = 100  # times the first loss


class Job(eqx.Module):
    """Workers, what they train, and the network to their server. A pytree, for `jit` and `vmap`.

    A run that has not reached its target by `time_cap_ms` ends there. Left out, it is the time
    that 5,000 pushes take when no worker waits.
    """

    cluster: Cluster
    task: Task
    network: Network
    time_cap_ms: float
    name: str = eqx.field(static=True)
    push_ms: float  # roughly, between two pushes when no worker waits
    service_ms: float  # for which one push occupies the server, or its links

    def __init__(
        self,
        cluster: Cluster,
        task: Task,
        network: Network | None = None,
        time_cap_ms: float | None = None,
        name: str = "job",
    ) -> None:
        self.cluster, self.task, self.name = cluster, task, name
        self.network = (network or NoNetwork()).with_workers(cluster.workers)
        transfer_ms, busy_ms = self.network.least_ms()
        steps, added_ms = int(task.local_steps), 2 * transfer_ms + cluster.server_ms
        self.service_ms = float(max(busy_ms, cluster.server_ms))
        self.push_ms = max(steps / cluster.steps_per_ms(added_ms / steps), self.service_ms)
        self.time_cap_ms = CAP_PUSHES * self.push_ms if time_cap_ms is None else time_cap_ms
        if not 0 < self.time_cap_ms < np.inf:
            raise InputError("the time cap must be above 0")

    def replace(self, **changes: Any) -> Self:
        """A copy with other parts. The time cap keeps its length in pushes, unless it is given."""
        parts = {each.name: getattr(self, each.name) for each in fields(self)} | changes
        del parts["push_ms"], parts["service_ms"]
        job = type(self)(**parts)
        if "time_cap_ms" in changes:
            return job
        cap_ms = float(self.time_cap_ms) * (job.push_ms / float(self.push_ms))
        return eqx.tree_at(lambda job: job.time_cap_ms, job, cap_ms)

    @property
    def has_network(self) -> bool:
        return not isinstance(self.network, NoNetwork)

    def at_rate(self, learning_rate: ArrayLike) -> Self:
        """A copy with another learning rate, which may be traced."""
        return eqx.tree_at(lambda job: job.task.learning_rate, self, learning_rate)

    def with_workers(self, count: int) -> Self:
        stragglers = min(self.cluster.stragglers, max(count, 0))
        return self.replace(cluster=self.cluster.replace(workers=count, stragglers=stragglers))


class State(NamedTuple):
    """A run, stopped as a gradient arrives. A policy may read `ledger`, and nothing else."""

    ledger: Ledger
    time_ms: Float[Array, ""]
    score: Float[Array, ""]  # see `Task.score`; from the last check
    reached: Bool[Array, ""]
    diverged: Bool[Array, ""]
    timed_out: Bool[Array, ""]
    sgd: sgd.Sgd
    workers: workers.Workers
    times: StepTimes
    outages: Outages | None
    batches: Int[Array, " push"]  # the first sample of each

    @property
    def done(self) -> Bool[Array, ""]:
        return self.reached | self.diverged | self.timed_out


def draw(job: Job, key: PRNGKeyArray) -> tuple[StepTimes, sgd.Sgd, Int[Array, " push"]]:
    """A cluster, a model and an order of batches."""
    cluster_key, model_key, batch_key, _ = jax.random.split(key, 4)
    batches = (jax.random.bits(batch_key, (BATCHES_DRAWN,), "uint32") >> 2).astype(int)
    return (
        job.cluster.draw(cluster_key),
        sgd.init(job.task, job.cluster.workers, model_key),
        batches,
    )


def reset(job: Job, key: PRNGKeyArray) -> State:
    """`draw`, release all workers, and run to the first gradient."""
    (times, model, batches), network_key = draw(job, key), jax.random.split(key, 4)[3]
    count, zero, no = job.cluster.workers, jnp.zeros((), float), jnp.zeros((), bool)
    task, outages = job.task, job.cluster.first_outages(times)
    local_steps = task.local_steps if task.is_local else None
    ledger = Ledger.new(count, task.learning_rate, local_steps, job.service_ms)
    state = State(
        ledger=ledger._replace(absent=outages and outages.down),
        time_ms=zero,
        score=zero if job.task.target_loss is None else zero + jnp.inf,
        reached=no,
        diverged=no,
        timed_out=no,
        sgd=model,
        workers=workers.init(job.network, count, network_key),
        times=times,
        outages=outages,
        batches=batches,
    )
    return _await_gradient(job, state, Decision(jnp.ones(count, bool)).as_arrays(ledger))


def step(job: Job, state: State, decision: Decision) -> State:
    """Carry out a decision on the gradient that has arrived, and run to the next one.

    Once the target is reached the clock stays, so `time_ms` is then the time to target.
    """
    task = job.task
    ledger, decision = state.ledger.settle(decision)
    model = sgd.absorb(task, state.sgd, decision.weight, decision.update, decision.merge)
    score = jax.lax.cond(
        ledger.pushes % task.check_every == 0,
        lambda: task.score(model.params, model.rest),
        lambda: state.score,
    )
    state = state._replace(
        ledger=ledger,
        score=score,
        reached=state.reached | task.is_reached(score) & ~state.done,
        sgd=sgd.hand_out(model, ledger.yet_to_pull(decision, 0.0)),
    )
    return _await_gradient(job, state, decision)


def has_diverged(ledger: Ledger) -> Bool[Array, ""]:
    return ~(ledger.losses[0] <= DIVERGED_LOSS * jnp.abs(ledger.first_loss))


class _Wait(NamedTuple):
    state: State
    decision: Decision  # whose release is still to be carried out
    sender: Int[Array, ""]  # -1 until a gradient has come
    elapsed_ms: Float[Array, ""]


def _wait(job: Job, wait: _Wait, left_ms: Array) -> _Wait:
    """Release workers, and run to a gradient or to whatever else the server must attend to."""
    state, decision, _, elapsed_ms = wait
    now_ms, local = state.time_ms + elapsed_ms, state.ledger.local
    limit_ms = left_ms if decision.wait_ms is None else jnp.minimum(decision.wait_ms, left_ms)
    if state.outages:
        limit_ms = jnp.minimum(limit_ms, state.outages.due_ms.min() - state.time_ms)
    after_ms = None if decision.spacing_ms is None else -state.ledger.age_ms - elapsed_ms
    pool = workers.release(job.network, state.workers, decision.release, now_ms, after_ms)
    times = job.cluster.ahead(state.times, pool.steps)  # nobody begins two steps in one wait
    pool, sender, took_ms = workers.next_arrival(
        job.network, times, pool, now_ms, limit_ms - elapsed_ms, local.steps if local else 1
    )
    elapsed_ms = jnp.maximum(elapsed_ms + took_ms, jnp.where(sender < 0, limit_ms, 0))
    return _Wait(state._replace(workers=pool), decision, sender, elapsed_ms)


def _attend(job: Job, wait: _Wait) -> _Wait:
    """Between arrivals, workers fail and come back, and the server may stop waiting for more."""
    state, last, sender, elapsed_ms = wait
    ledger, model, back = state.ledger, state.sgd, jnp.zeros((), bool)
    if outages := state.outages:
        changes = outages.due_ms - state.time_ms <= elapsed_ms
        outages = job.cluster.outages_after(state.times, outages, changes)
        back, model = changes & ~outages.down, sgd.restart(job.task, model, changes)
        steps = jnp.where(back, ledger.least_steps, ledger.steps)  # so that it holds nobody back
        ledger = ledger._replace(absent=outages.down, idle=ledger.idle & ~changes, steps=steps)
        pool = workers.stop(job.network, state.workers, changes)
        state = state._replace(outages=outages, workers=pool)
    is_over = False if last.wait_ms is None else last.wait_ms <= elapsed_ms
    decision = ledger.without_waiting(last, is_over | (ledger.busy == 0))
    decision = decision._replace(release=decision.release | back)
    model = sgd.absorb(job.task, model, 0.0, decision.update, decision.merge)
    model = sgd.hand_out(model, ledger.yet_to_pull(decision, elapsed_ms))
    ledger = ledger.after_release(decision, elapsed_ms)
    return _Wait(state._replace(ledger=ledger, sgd=model), decision, sender, elapsed_ms)


def _await_gradient(job: Job, state: State, decision: Decision) -> State:
    left_ms = job.time_cap_ms - state.time_ms
    wait = _Wait(state, decision, jnp.asarray(-1), jnp.zeros(()))
    if state.outages or state.ledger.local:

        def attended(wait: _Wait) -> _Wait:
            wait = _wait(job, wait, left_ms)
            return jax.lax.cond(wait.sender < 0, partial(_attend, job), lambda wait: wait, wait)

        wait = jax.lax.while_loop(
            lambda w: (w.sender < 0) & (w.elapsed_ms < left_ms), attended, wait
        )
    else:
        wait = _wait(job, wait, left_ms)
    state, pool, sender = wait.state, wait.state.workers, wait.sender.clip(0)
    late = (wait.sender < 0) | (wait.elapsed_ms > left_ms)
    elapsed_ms = jnp.where(state.done, 0, jnp.minimum(wait.elapsed_ms, left_ms))
    first = state.batches[state.ledger.pushes % BATCHES_DRAWN] + state.ledger.pushes
    steps = state.ledger.local.steps[sender] * ~state.done if state.ledger.local else 1
    model, loss, norm, overlap = sgd.receive(job.task, state.sgd, sender, first, steps)
    in_flight, queue_ms, cnps = job.network.read_counters(pool.network)
    transfer_ms = state.ledger.age_ms[sender] + elapsed_ms - pool.computed_ms[sender]
    arrival = Arrival(sender, elapsed_ms, loss, norm, overlap, transfer_ms.clip(0), queue_ms, cnps)
    ledger = state.ledger.after_arrival(arrival)
    return state._replace(
        ledger=ledger,
        time_ms=state.time_ms + elapsed_ms,
        diverged=state.diverged | has_diverged(ledger) & ~state.done,
        timed_out=state.timed_out | late & ~state.done,
        sgd=model,
        workers=pool._replace(network=in_flight),
    )
