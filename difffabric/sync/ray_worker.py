"""A worker's process: it does the work of one push at a time, and can be made to straggle."""

import os
import threading
import time
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from difffabric.sync.env.task import Task, Work


class Gradient(NamedTuple):
    loss: float
    values: Float[np.ndarray, " parameter"]
    rest: PyTree  # the model's state after the batch, such as its batch statistics
    first: int  # the batch's first sample
    compute_ms: float


class Worker:
    """Calls come in several threads, so that a new step can cancel the one under way."""

    def __init__(self, task: Task) -> None:
        shapes = jax.eval_shape(task.init, jax.random.key(0))[0]
        _, unravel = ravel_pytree(jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes))

        def work(task: Task, params: Array, *others: Any) -> Work:
            done = task.work(unravel(params), *others)
            return done._replace(gradient=ravel_pytree(done.gradient)[0])

        self._task, self._work = jax.device_put(task), jax.jit(work)
        self._fresh = jax.jit(lambda task, params: task.inner().init(unravel(params)))
        self._latest, self._changed = (0, 0), threading.Condition()

    def prepare(self, params: np.ndarray, rest: PyTree) -> int:
        """Begin a run with a fresh inner optimizer, compile, and answer the id of this process."""
        self._inner = self._fresh(self._task, params)
        jax.block_until_ready(self._work(self._task, params, rest, self._inner, 0, 1))
        return os.getpid()

    def step(
        self,
        number: tuple[int, int],
        params: np.ndarray,
        rest: PyTree,
        first: int,
        local_steps: int,
        least_ms: float,
    ) -> Gradient | None:
        """The gradient, after `least_ms` or more; or None if a step of a later number has come."""
        began = time.monotonic()
        due = began + least_ms / 1000
        with self._changed:
            self._latest = max(self._latest, number)
            self._changed.notify_all()
        *sent, inner = self._work(self._task, params, rest, self._inner, first, local_steps)
        loss, values, rest = jax.device_get(sent)
        with self._changed:
            if self._changed.wait_for(lambda: self._latest > number, due - time.monotonic()):
                return None
            self._inner = inner
        return Gradient(float(loss), values, rest, first, 1000 * (time.monotonic() - began))
