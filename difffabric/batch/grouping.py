"""Runs in groups that share a program, and again with more room where they had too little."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer

from difffabric.engine.model import Model

WIDENING = 4  # of `pool_scale`, at each retry


class Batch(NamedTuple):
    jobs: list[int]
    answer: Any
    fits: np.ndarray  # false for a job that was run again, and is in a later batch too


def run_in_groups(
    run: Callable[[list[int], list[Model]], tuple[Any, Any]],
    model_of: Callable[[int, int], Model],
    keys: Sequence[Hashable],
) -> list[Batch]:
    """There is a job for each key. Those with equal keys and models of one shape run together.

    `model_of(job, pool_scale)` has at least that much room. `run(jobs, models)` gives its answer,
    and for each job whether it `needs_room`. Inside `jit` that is unknown, and nothing is retried.
    """
    batches, scales = [], dict.fromkeys(range(len(keys)), 1)
    while scales:
        models = {job: model_of(job, scale) for job, scale in scales.items()}
        shapes = {
            key: shape_of(model) for key, model in {id(m): m for m in models.values()}.items()
        }
        groups = defaultdict(list)
        for job, model in models.items():
            groups[shapes[id(model)], keys[job]].append(job)
        tasks = [partial(run, jobs, [models[job] for job in jobs]) for jobs in groups.values()]
        scales = {}
        for jobs, (answer, needs) in zip(groups.values(), run_concurrently(tasks), strict=True):
            needs = np.broadcast_to(False if isinstance(needs, Tracer) else needs, len(jobs))
            batches.append(Batch(jobs, answer, ~needs))
            for job in np.compress(needs, jobs).tolist():
                scales[job] = WIDENING * int(models[job].schedule.pool_scale)
    return batches


def shape_of(tree: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(np.shape, leaves)


def run_concurrently(tasks: Sequence[Callable[..., Any]]) -> list[Any]:
    """The first task in this thread, so that Ctrl-C reaches it, and the others beside it.

    They run in turn where several processes must keep in step, or where 64-bit mode, which holds
    for one thread only, is on.
    """
    if len(tasks) < 2 or jax.process_count() > 1 or jax.config.read("jax_enable_x64"):
        return [task() for task in tasks]
    pool = ThreadPoolExecutor(1)
    try:
        others = [pool.submit(task) for task in tasks[1:]]
        return [tasks[0](), *(each.result() for each in others)]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def in_background(task: Callable[[], Any]) -> Any:
    """This thread only waits, so Ctrl-C reaches it even while the task compiles."""
    return run_concurrently([lambda: None, task])[1]
