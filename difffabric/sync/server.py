"""A policy behind one plain call, for a real parameter server."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from difffabric.errors import InputError
from difffabric.sync.cluster import MAX_WORKERS
from difffabric.sync.ledger import Decision, Ledger, Rule


class Answer(NamedTuple):
    """Add the gradient times `weight` to the pending sum; with `update`, step on that sum. Then
    send the model to the workers in `release`. Any of them that is busy abandons its step.
    """

    release: list[int]
    weight: float
    update: bool


class Server:
    """Keeps the ledger of one job, just as the simulation does. `rule` must be a pytree."""

    def __init__(self, rule: Rule, workers: int, start_ms: float = 0.0) -> None:
        if not 1 <= workers <= MAX_WORKERS:
            raise InputError(f"a server needs 1 to {MAX_WORKERS:,} workers")
        self._rule, self._ledger, self._last_ms = (
            jax.device_put(rule),
            Ledger.new(workers),
            start_ms,
        )

    def arrived(self, worker: int, now_ms: float, loss: float, overlap: float = 0.0) -> Answer:
        """A gradient arrived: whom do I release?

        `loss` is what the worker measured on its batch. `overlap` is the cosine between the
        gradient and (the parameters that the worker pulled - the current ones).
        """
        if worker not in range(self._ledger.workers):
            raise InputError(f"workers are numbered 0 to {self._ledger.workers - 1}, not {worker}")
        if np.asarray(self._ledger.idle)[worker]:
            raise InputError(f"worker {worker} has not been released since its last gradient")
        if not self._last_ms <= now_ms < math.inf:
            raise InputError(f"the clock went from {self._last_ms} ms to {now_ms} ms")
        if not (0 <= loss < math.inf and abs(overlap) <= 1.001):
            raise InputError("the loss must be finite and 0 or more, and the overlap from -1 to 1")
        facts = (int(worker), float(now_ms - self._last_ms), float(loss), float(overlap))
        self._ledger, decision = _answer(self._rule, self._ledger, facts)
        self._last_ms = now_ms
        release, weight, update = jax.device_get(decision)
        return Answer(np.flatnonzero(release).tolist(), float(weight), bool(update))


@jax.jit
def _answer(rule: Rule, ledger: Ledger, facts: tuple[Array, ...]) -> tuple[Ledger, Decision]:
    ledger = ledger.after_arrival(*facts)
    return ledger.settle(rule(ledger))
