"""A whole parameter server on Ray. This process holds the model, and each worker is an actor."""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import numpy as np
import pandas as pd
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from difffabric.errors import InputError
from difffabric.sync.env import job as env
from difffabric.sync.env import sgd
from difffabric.sync.env.cluster import Cluster, StepTimes
from difffabric.sync.env.episode import Purpose
from difffabric.sync.env.job import Job
from difffabric.sync.env.ledger import Rule
from difffabric.sync.env.task import Task
from difffabric.sync.ray_worker import Gradient, Worker
from difffabric.sync.server import Answer, Server

MAX_LOCAL_WORKERS = 64  # each is a process with JAX in it
SHARING_A_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_POLL_S = 0.05  # between two looks for overdue workers, while nothing arrives
_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@dataclass(frozen=True, eq=False)
class Served:
    """A real run. `steps` has the columns that a job's `measured` reads, a row for each push.

    With local steps, its times are those of one local step.
    """

    status: str  # "reached", or why the run ended short of its target
    time_ms: float
    score: float  # the accuracy or the loss, at the last check
    server_ms: float  # the server's mean time for a push
    lost: int  # how often a worker died or timed out
    steps: pd.DataFrame
    params: PyTree

    @property
    def reached(self) -> bool:
        return self.status == "reached"

    def cluster(self) -> Cluster:
        """The measured cluster, for the simulator."""
        log = self.steps.pivot(index="worker", columns="step", values="step_ms").to_numpy(float)
        return Cluster(len(log), measured_ms=log, server_ms=self.server_ms)


def serve(
    job: Job,
    rule: Rule,
    *,
    address: str | None = None,
    gpus: float = 0,
    **options: Any,
) -> Served:
    """Train the job's task on real processes. The options are those of `Pool.run`."""
    with pool(job, address, gpus) as workers:
        return workers.run(job, rule, **options)


@contextmanager
def pool(job: Job, address: str | None = None, gpus: float = 0) -> Iterator["Pool"]:
    """Workers for several runs of one task: on this machine, or on the Ray cluster at `address`.

    Each asks for `gpus` GPUs.
    """
    if address is None and job.cluster.workers > MAX_LOCAL_WORKERS:
        raise InputError(f"one machine takes {MAX_LOCAL_WORKERS} workers; give a cluster's address")
    with _connected(address) as ray:
        workers = Pool(ray, job, gpus)
        try:
            yield workers
        finally:
            for actor in workers.actors.values():
                ray.kill(actor)


class Pool:
    """The workers' actors, which outlive a run."""

    def __init__(self, ray: Any, job: Job, gpus: float) -> None:
        has = ray.cluster_resources().get("GPU", 0)
        if not 0 <= gpus * job.cluster.workers <= has:
            raise InputError(f"Ray has {has:g} GPUs, so each worker cannot have {gpus:g}")
        options = {"num_cpus": 0, "max_concurrency": 4, "scheduling_strategy": "SPREAD"}
        # Ray hides no GPU from a worker that asks for none, and JAX takes most of any that it sees.
        variables = SHARING_A_GPU if gpus else {"JAX_PLATFORMS": "cpu"}
        options |= {"num_gpus": gpus, "runtime_env": {"env_vars": variables}}
        self.ray, self._actor = ray, ray.remote(**options)(Worker)
        self._task, self.runs = ray.put(job.task), 0
        self.actors: dict[int, Any] = {}
        self.process_ids: dict[int, int] = {}

    def start(self, worker: int, params: np.ndarray, rest: PyTree) -> Any:
        """A future that gives the worker's process id once it is ready."""
        if worker not in self.actors:
            self.actors[worker] = self._actor.remote(self._task)
        return self.actors[worker].prepare.remote(params, rest)

    def run(
        self,
        job: Job,
        rule: Rule,
        *,
        seed: int = 0,
        stretch: float = 1.0,
        timeout_ms: float = 60_000.0,
        restarts: int = 3,
        progress: Callable[[int, float], None] | None = None,
    ) -> Served:
        """One run, to the target or to as many pushes as the job's time cap stands for.

        A step lasts at least `stretch` times what the job's cluster draws for it, which injects
        its stragglers; 0 injects nothing. The job's network, server time and failures are not
        imitated.
        A worker that does not answer in `timeout_ms` is left out until it does, and `restarts`
        dead ones are replaced. `progress` is given the pushes and the score at each check.
        """
        if not 0 <= stretch < math.inf:
            raise InputError("the stretch of the injected step times must be 0 or more")
        self.runs += 1
        return _Run(self, job, rule, seed, stretch, timeout_ms, restarts).to_the_end(progress)


class _Step(NamedTuple):
    worker: int
    number: int | None  # None for a worker that is starting
    sent_ms: float
    local_steps: int = 1


class _Run:
    """One run, from the first release to the target."""

    def __init__(
        self,
        pool: Pool,
        job: Job,
        rule: Rule,
        seed: int,
        stretch: float,
        timeout_ms: float,
        restarts: int,
    ) -> None:
        self.pool, self.stretch, self.restarts = pool, stretch, restarts
        self.task, count = job.task, job.cluster.workers
        self.on_device = jax.device_put(job.task)
        self.most_pushes, self.timeout_ms = job.time_cap_ms / job.push_ms, timeout_ms
        rate = float(job.task.learning_rate)
        steps = int(job.task.local_steps) if job.task.is_local else None
        self.server = Server(
            rule, count, learning_rate=rate, timeout_ms=timeout_ms, local_steps=steps
        )
        self.times, self.model, batches = _draw(job, Purpose.JUDGING.key(seed))
        self.cluster, self.batches = jax.device_put(job.cluster), jax.device_get(batches)
        self.futures: dict[Any, _Step] = {}
        self.due_ms: dict[int, float] = {}  # of released workers that have not been sent the model
        self.log: list[tuple[int, float]] = []
        self.sent, self.lost, self.first_loss = 0, 0, math.nan
        self.score, self.serving_ms = float(_score(self.on_device, self.model)), 0.0

        self._apply(Answer([], 0.0, False))  # these three compile, before the clock starts
        _measure(self.model, 0, self.params, self.rest, 0)
        self._least_ms(0, 1, 0.0)
        ready = [pool.start(worker, self.params, self.rest) for worker in range(count)]
        pool.process_ids = dict(enumerate(pool.ray.get(ready)))
        self.began = time.monotonic()
        self._send(self.server.workers)

    def now_ms(self) -> float:
        return 1000 * (time.monotonic() - self.began)

    def to_the_end(self, progress: Callable[[int, float], None] | None) -> Served:
        status, heard_ms = None, 0.0
        while status is None:
            next_ms = min([self.server.deadline_ms, *self.due_ms.values()])
            wait_s = np.clip((next_ms - self.now_ms()) / 1000, 0, _POLL_S).item()
            ready, _ = self.pool.ray.wait([*self.futures], timeout=wait_s)
            if ready:
                status, heard_ms = self._receive(ready[0], progress), self.now_ms()
            before = len(self.server.workers)
            self._carry_out(self.server.expire(self.now_ms()))
            self.lost += before - len(self.server.workers)
            silent = not self.server.workers and self.now_ms() - heard_ms > 2 * self.timeout_ms
            if status is None and (silent or not (self.futures or self.due_ms)):
                status = "every worker died or timed out"
        time_ms = self.now_ms()
        steps = pd.DataFrame(self.log, columns=["worker", "step_ms"])
        steps.insert(1, "step", steps.groupby("worker").cumcount())
        steps = steps.sort_values(["worker", "step"], ignore_index=True)
        server_ms = self.serving_ms / max(len(steps), 1)
        return Served(status, time_ms, self.score, server_ms, self.lost, steps, self.model.params)

    def _receive(self, future: Any, progress: Callable[[int, float], None] | None) -> str | None:
        """Handle one answer, and say why the run is over if it is."""
        (worker, number, sent_ms, local_steps), now_ms = self.futures.pop(future), self.now_ms()
        try:
            gradient = self.pool.ray.get(future)
        except self.pool.ray.exceptions.RayActorError:
            self._replace_dead(worker)
            return None
        if number is None:
            self.pool.process_ids[worker] = gradient
        if worker not in self.server.workers:  # it has just started, or had timed out
            self._carry_out(self.server.join(worker, now_ms))
        if number is None or gradient is None or not self.server.awaits(worker, number):
            return None
        self.log.append((worker, (now_ms - sent_ms) / local_steps))
        status = self._push(worker, number, now_ms, now_ms - sent_ms, gradient)
        if progress and len(self.log) % self.task.check_every == 0:
            progress(len(self.log), self.score)
        self.serving_ms += self.now_ms() - now_ms
        return status

    def _push(
        self, worker: int, number: int, now_ms: float, took_ms: float, gradient: Gradient
    ) -> str | None:
        loss = gradient.loss
        self.first_loss = loss if len(self.log) == 1 else self.first_loss
        if loss < 0:
            raise InputError("the loss fell below the task's least_loss; give a lower one")
        self.model, measures = _measure(
            self.model, worker, gradient.values, gradient.rest, gradient.first
        )
        norm, overlap = np.asarray(measures).tolist()
        if not (loss <= env.DIVERGED_LOSS * self.first_loss and math.isfinite(norm + overlap)):
            return "the loss diverged; lower the learning rate"
        facts = {"loss": loss, "norm": norm, "overlap": overlap}
        facts["transfer_ms"] = max(took_ms - gradient.compute_ms, 0)
        self._carry_out(self.server.arrived(worker, now_ms, step=number, **facts), always=True)
        if len(self.log) % self.task.check_every == 0:
            self.score = float(_score(self.on_device, self.model))
            if self.task.is_reached(self.score):
                return "reached"
        return "it ran out of pushes; raise time_cap" if len(self.log) > self.most_pushes else None

    def _replace_dead(self, worker: int) -> None:
        self.futures = {f: step for f, step in self.futures.items() if step.worker != worker}
        del self.pool.actors[worker]
        if worker in self.server.workers:
            self.lost += 1
            self._carry_out(self.server.leave(worker, self.now_ms()))
        if self.restarts > 0:
            self.restarts -= 1
            self.futures[self.pool.start(worker, self.params, self.rest)] = _Step(worker, None, 0)

    def _carry_out(self, answer: Answer, always: bool = False) -> None:
        self.due_ms |= {worker: self.server.start_ms_of(worker) for worker in answer.release}
        self.due_ms = {w: ms for w, ms in self.due_ms.items() if w in self.server.workers}
        due = [worker for worker, ms in self.due_ms.items() if ms <= self.now_ms()]
        if always or due or answer.update:
            self._apply(answer._replace(release=due))
            self._send(due)

    def _apply(self, answer: Answer) -> None:
        released = np.isin(np.arange(len(self.times.table_ms)), answer.release)
        self.model, params = _absorb(
            self.on_device,
            self.model,
            answer.weight,
            answer.update,
            int(self.server.merge),
            released,
        )
        self.params, self.rest = jax.device_get((params, self.model.rest))

    def _send(self, workers: list[int]) -> None:
        for worker in workers:
            now_ms, number = self.now_ms(), self.server.step_of(worker)
            self.due_ms.pop(worker, None)
            first = int(self.batches[self.sent % len(self.batches)]) + self.sent
            self.sent += 1
            steps = self.server.local_steps_of(worker)
            least_ms = steps * self._least_ms(worker, number, now_ms)
            order = (self.params, self.rest, first, steps, least_ms)
            future = self.pool.actors[worker].step.remote((self.pool.runs, number), *order)
            self.futures[future] = _Step(worker, number, now_ms, steps)

    def _least_ms(self, worker: int, number: int, now_ms: float) -> float:
        if not self.stretch:
            return 0.0
        steps_ms = _steps_ms(self.cluster, self.times, number - 1, now_ms / self.stretch)
        return self.stretch * float(np.asarray(steps_ms)[worker])


_draw = jax.jit(env.draw)


@jax.jit
def _steps_ms(cluster: Cluster, times: StepTimes, step: int, now_ms: float) -> Array:
    return cluster.ahead(times, jax.numpy.full(cluster.workers, step)).next_ms(step, now_ms)


@jax.jit
def _measure(
    model: sgd.Sgd, sender: int, values: Array, rest: PyTree, first: int
) -> tuple[sgd.Sgd, Array]:
    gradient = ravel_pytree(model.params)[1](values)
    model, norm, overlap = sgd.take(model, sender, gradient, rest, first)
    return model, jax.numpy.stack([norm, overlap])


@jax.jit
def _absorb(
    task: Task, model: sgd.Sgd, weight: float, update: bool, merge: int, released: Array
) -> tuple[sgd.Sgd, Array]:
    model = sgd.hand_out(sgd.absorb(task, model, weight, update, merge), released)
    return model, ravel_pytree(model.params)[0]


@jax.jit
def _score(task: Task, model: sgd.Sgd) -> Array:
    return task.score(model.params, model.rest)


@contextmanager
def _connected(address: str | None) -> Iterator[Any]:
    """The `ray` module, connected. A connection that the caller has made is used and left open."""
    if find_spec("ray") is None:
        raise InputError("a real server needs Ray: pip install 'difffabric[ray]'")
    import ray

    if ray.is_initialized():
        yield ray
        return
    try:
        if address is None:
            _start_on_loopback(ray)
        else:
            _join(ray, address)
        yield ray
    finally:
        ray.shutdown()


def _join(ray: Any, address: str) -> None:
    if address == "local":
        raise InputError("to start Ray on this machine, give no address")
    try:
        ray.init(address, logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot join a Ray cluster at {address}: {error}") from None


def _start_on_loopback(ray: Any) -> None:
    """Ray has no argument for two of these.

    Unless clusters are turned off, it takes the machine's outside address in place of loopback.
    And with its dashboard and usage reports both off, it still starts the dashboard's process,
    which asks cloud providers' metadata addresses where it is running.
    """
    with (
        patch.dict(os.environ, _ENVIRONMENT),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called")  # each child execs at once
        ray.init(
            "local",
            num_cpus=0,  # workers ask for none, and Ray would start an idle process for each
            include_dashboard=False,
            object_store_memory=2**29,
            logging_level="ERROR",
            _node_ip_address="127.0.0.1",
        )
