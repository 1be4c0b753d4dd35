"""A policy behind a few plain calls, for a real parameter server."""

import math
from collections import Counter
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np

from difffabric.errors import InputError
from difffabric.sync.env.cluster import MAX_WORKERS
from difffabric.sync.env.episode import as_pytree
from difffabric.sync.env.ledger import MAX_LOCAL_STEPS, Arrival, Decision, Ledger, Merge, Rule

_BY_WORKER = ("idle", "steps", "age_ms", "turnaround_ms", "behind", "missed", "slowness")
_LOCAL_TIMES = ("step_ms", "transfer_ms")


class Answer(NamedTuple):
    """Add the gradient to the pending ones with `weight`; with `update`, step on them as `Decision`
    says. Then send the model to the workers in `release`. One that is busy abandons its step.
    """

    release: list[int]
    weight: float
    update: bool


class Server:
    """Keeps the ledger of one job, just as the simulation does. Workers begin as 0 to `workers`-1.

    The rule is compiled here, and again when a join or a leave brings a new count of workers.
    `expire` drops workers that have not answered `timeout_ms` after their release.
    A policy spaces its releases only if it is told `service_ms`, for which one push occupies the
    server or its links.

    With `local_steps`, a push is how far a worker has moved in `local_steps_of` its steps. Step on
    the pending ones as `merge` says, and call `expire` at `deadline_ms`.
    """

    def __init__(
        self,
        rule: Rule,
        workers: int,
        start_ms: float = 0.0,
        *,
        learning_rate: float = 1.0,
        timeout_ms: float = math.inf,
        local_steps: int | None = None,
        service_ms: float = 0.0,
    ) -> None:
        if not 1 <= workers <= MAX_WORKERS:
            raise InputError(f"a server needs 1 to {MAX_WORKERS:,} workers")
        if not (0 < learning_rate < math.inf and timeout_ms > 0 and math.isfinite(start_ms)):
            raise InputError("a server needs a learning rate and a timeout above 0, and a start")
        if not 0 <= service_ms < math.inf:
            raise InputError("service_ms must be finite and 0 or more")
        if local_steps is not None and not 1 <= local_steps <= MAX_LOCAL_STEPS:
            raise InputError(f"a worker takes 1 to {MAX_LOCAL_STEPS:,} local steps")
        self._rule, self._timeout_ms = jax.device_put(as_pytree(rule)), timeout_ms
        self._workers, self._expired = list(range(workers)), set[int]()
        self._steps = Counter(self._workers)
        self._released_ms = dict.fromkeys(self._workers, start_ms)  # of those that are busy
        self._arrival_ms = self._now_ms = start_ms
        self._pending = False  # whether some gradients await an update
        ledger = Ledger.new(workers, learning_rate, local_steps, service_ms)
        self._last = jax.device_get(Decision(ledger.idle).as_arrays(ledger))
        self._adopt(ledger)

    @property
    def workers(self) -> list[int]:
        """Those that have joined, and neither left nor timed out."""
        return list(self._workers)

    @property
    def merge(self) -> Merge:
        """How the last answer's gradient is to be merged."""
        return Merge(np.asarray(self._last.merge or 0).item())

    @property
    def deadline_ms(self) -> float:
        """When a grace window closes, unless a gradient comes first; infinite if none is open."""
        wait_ms = math.inf if self._last.wait_ms is None else self._last.wait_ms
        return self._arrival_ms + np.asarray(wait_ms).item()

    def start_ms_of(self, worker: int) -> float:
        """When to send the model, as it is then, to a worker that has been released.

        It is later than the release only under a rule that spaces its releases.
        """
        self._check_member(worker)
        return (
            self._arrival_ms - np.asarray(self._ledger.age_ms)[self._workers.index(worker)].item()
        )

    def local_steps_of(self, worker: int) -> int:
        """How many local steps a worker that has been released is to take."""
        self._check_member(worker)
        local = self._ledger.local
        return int(np.asarray(local.steps)[self._workers.index(worker)]) if local else 1

    def step_of(self, worker: int) -> int:
        """The number of the worker's current step. Send it with the model, and get it back."""
        return self._steps[worker]

    def awaits(self, worker: int, step: int) -> bool:
        """Whether this step is under way: not answered, cancelled or timed out."""
        return worker in self._released_ms and step == self._steps[worker]

    def arrived(
        self,
        worker: int,
        now_ms: float,
        *,
        loss: float,
        norm: float,
        overlap: float,
        step: int | None = None,
        transfer_ms: float = 0.0,
        queue_ms: float = 0.0,
        cnps: float = 0.0,
    ) -> Answer:
        """A gradient arrived: whom do I release?

        `loss` is what the worker measured on its batch. `norm` is the gradient's length, and
        `overlap` its cosine with (the parameters that the worker pulled - the current ones).
        `transfer_ms` is the time since the worker's release in which it was not computing.
        `queue_ms` is the wait at the switch port that leads to the server, and `cnps` counts those
        that the server's NICs sent and received since the last gradient.

        Given its `step`, a gradient that is no longer awaited gets the weight 0 and changes
        nothing. One from a worker that had timed out also makes it join again.
        """
        self._check_clock(now_ms)
        if worker in self._expired:
            return self.join(worker, now_ms)
        if step is not None and worker in self._steps and not self.awaits(worker, step):
            return Answer([], 0.0, False)
        self._check_member(worker)
        if worker not in self._released_ms:
            raise InputError(f"worker {worker} has not been released since its last gradient")
        if not (0 <= loss < math.inf and 0 <= norm < math.inf):
            raise InputError(f"a loss and a norm must be finite and 0 or more, not {loss}, {norm}")
        if not abs(overlap) <= 1.001:
            raise InputError(f"the overlap is a cosine, not {overlap}; pass 0 if nothing has moved")
        if not all(0 <= each < math.inf for each in (transfer_ms, queue_ms, cnps)):
            raise InputError("transfer_ms, queue_ms and cnps must be finite and 0 or more")
        numbers = (now_ms - self._arrival_ms, loss, norm, overlap, transfer_ms, queue_ms, cnps)
        self._ledger, decision = self._decide(self._workers.index(worker), numbers)
        self._arrival_ms = self._now_ms = now_ms
        del self._released_ms[worker]
        self._last = jax.device_get(decision)
        return self._answer(self._last)

    def join(self, worker: int, now_ms: float) -> Answer:
        """A new worker, which is released at once. It counts as level with the slowest."""
        self._check_clock(now_ms)
        if worker in self._workers or len(self._workers) == MAX_WORKERS:
            raise InputError(f"worker {worker} has joined already, or {MAX_WORKERS:,} have")
        ledger, self._now_ms = jax.device_get(self._ledger), now_ms
        known = {"steps": min(ledger.steps, default=0), "age_ms": self._arrival_ms - now_ms}
        known["local_steps"] = ledger.local and ledger.local.usual_steps
        self._workers.append(worker)
        self._expired.discard(worker)
        self._resize(lambda name, old: np.append(old, [known.get(name, 0)]).astype(old.dtype))
        return Answer(self._release([worker]), 0.0, False)

    def leave(self, worker: int, now_ms: float) -> Answer:
        """A worker has left or died. If all the others were waiting, they are released."""
        self._check_clock(now_ms)
        if worker in self._expired:
            self._expired.remove(worker)
            return Answer([], 0.0, False)
        self._check_member(worker)
        return self._without([worker], now_ms)

    def expire(self, now_ms: float) -> Answer:
        """Drop the workers that are overdue, as if they had left, and close a grace window that is
        over. Call it now and then.
        """
        self._check_clock(now_ms)
        late = [w for w, since in self._released_ms.items() if now_ms - since > self._timeout_ms]
        self._expired.update(late)
        return self._without(late, now_ms)

    def _without(self, gone: list[int], now_ms: float) -> Answer:
        if gone:
            stays, self._now_ms = np.array([each not in gone for each in self._workers]), now_ms
            self._workers = [worker for worker in self._workers if worker not in gone]
            self._released_ms = {w: ms for w, ms in self._released_ms.items() if w not in gone}
            self._resize(lambda _, old: old[stays])
        if self._released_ms and now_ms < self.deadline_ms:
            return Answer([], 0.0, False)
        self._ledger, decision = _stop_waiting(
            self._ledger, self._last, float(now_ms - self._arrival_ms)
        )
        self._last, self._now_ms = jax.device_get(decision), now_ms
        return self._answer(self._last._replace(update=self._last.update & self._pending))

    def _answer(self, decision: Decision) -> Answer:
        release, weight, update, *_ = (np.asarray(each).tolist() for each in decision)
        self._pending = not update and (self._pending or weight != 0)
        return Answer(self._release(list(compress(self._workers, release))), weight, update)

    def _resize(self, changed: Callable[[str, np.ndarray], np.ndarray]) -> None:
        """Change every array that has an entry for each worker, given its name."""
        ledger, last = jax.device_get(self._ledger), self._last
        columns: dict[str, Any] = {k: changed(k, getattr(ledger, k)) for k in _BY_WORKER}
        last = last._replace(release=columns["idle"])
        if local := ledger.local:
            times: dict[str, Any] = {k: changed(k, getattr(local, k)) for k in _LOCAL_TIMES}
            columns["local"] = local._replace(steps=changed("local_steps", local.steps), **times)
            last = last._replace(local_steps=changed("local_steps", np.asarray(last.local_steps)))
        self._last = last
        self._adopt(ledger._replace(**columns))

    def _release(self, workers: list[int]) -> list[int]:
        self._steps.update(workers)
        self._released_ms |= dict.fromkeys(workers, self._now_ms)
        return workers

    def _adopt(self, ledger: Ledger) -> None:
        """Take a ledger of a new size, and compile for it now, while no gradient is waiting."""
        self._ledger = jax.device_put(jax.device_get(ledger))
        if self._workers:
            _stop_waiting(self._ledger, self._last, 0.0)
            jax.block_until_ready(self._decide(0, (0.0,) * (len(Arrival._fields) - 1)))

    def _decide(self, place: int, numbers: tuple[float, ...]) -> tuple[Ledger, Decision]:
        sender = np.asarray(place, self._ledger.sender.dtype)
        return _decided(
            self._rule, self._ledger, sender, np.array(numbers, self._ledger.norm.dtype)
        )

    def _check_clock(self, now_ms: float) -> None:
        if not self._now_ms <= now_ms < math.inf:
            raise InputError(f"the clock went from {self._now_ms} ms to {now_ms} ms")

    def _check_member(self, worker: int) -> None:
        if worker not in self._workers:
            raise InputError(f"worker {worker} has not joined, or has left")


@jax.jit
def _decided(rule: Rule, ledger: Ledger, sender: Any, numbers: Any) -> tuple[Ledger, Decision]:
    ledger = ledger.after_arrival(Arrival(sender, *numbers))
    return ledger.settle(rule(ledger))


@jax.jit
def _stop_waiting(ledger: Ledger, last: Decision, waited_ms: float) -> tuple[Ledger, Decision]:
    decision = ledger.without_waiting(last, True)
    return ledger.after_release(decision, waited_ms), decision
