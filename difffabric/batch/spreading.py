"""Many calls of one pure function, spread over every core, accelerator and process."""

import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from difffabric.batch.packing import Packed
from difffabric.batch.processes import gathered, hand
from difffabric.engine import compiling
from difffabric.engine.compiling import on_cpu as on_cpu
from difffabric.pytree import is_key

Tree = Any
_WIDEST = 16384  # members that an accelerator takes at once, or fewer if its memory runs out


def spread(
    function: Callable[..., Tree],
    members: Tree,
    *shared: Tree,
    width: int | None = None,
    progress: Callable[[float], None] | None = None,
    **static: Hashable,
) -> Tree:
    """`function(member, *shared, **static)` along the leading axis of `members`, stacked.

    On a CPU each core takes the next member when it is free: a vmapped loop would wait for its
    slowest member, and compile again for every batch size. An accelerator takes many members
    under `vmap`; with a `width`, always that many. The function is compiled once for its identity,
    so pass no fresh closure.

    Under `jax.distributed` every process makes the same call and gets the whole answer.
    The answer's leaves are NumPy arrays, except inside `jit` or `grad`, where this is `lax.map`.
    """
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves((members, shared))):
        return jax.lax.map(lambda one: function(one, *shared, **static), members, batch_size=width)
    packed = Packed.of(members, np)
    program = partial(_block, function=function, static=tuple(static.items()))
    mine = _locally(program, take(packed, hand(len(packed))), shared, width, progress)
    return jax.tree.map(lambda leaf: gathered(leaf, len(packed)), mine).unpacked()


def run_concurrently(tasks: Sequence[Callable[..., Any]]) -> list[Any]:
    """The first task in this thread, so that Ctrl-C reaches it, and the others beside it.

    They run in turn where several processes must keep in step, or where 64-bit mode, which holds
    for one thread only, is on.
    """
    if len(tasks) < 2 or jax.process_count() > 1 or jax.config.read("jax_enable_x64"):
        return [task() for task in tasks]
    pool = ThreadPoolExecutor(1)
    try:
        others = [pool.submit(copy_context().run, task) for task in tasks[1:]]
        return [tasks[0](), *(each.result() for each in others)]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def in_background(task: Callable[[], Any]) -> Any:
    """This thread only waits, so Ctrl-C reaches it even while the task compiles."""
    return run_concurrently([lambda: None, task])[1]


def stack(trees: Sequence[Tree]) -> Tree:
    """Pytrees of one shape, as one with a leading axis."""
    return jax.tree.map(_stacked, *trees)


def unstack(members: Tree) -> list[Tree]:
    leaves, structure = jax.tree.flatten(members)
    return [jax.tree.unflatten(structure, each) for each in zip(*leaves, strict=True)]


def take(members: Tree, index: Any) -> Tree:
    """One member of a stack, or several."""
    return jax.tree.map(lambda leaf: leaf[index], members)


def lanes() -> list[Any]:
    """The device of each of this process's threads. Cores share one, and so one compilation."""
    devices = jax.local_devices(backend=compiling.backend())
    if not on_cpu():
        return devices
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return devices[:1] * (cores or 1)


@partial(compiling.jit, static_argnames=("function", "static"))
def _block(members: Packed, shared: Tree, function: Callable[..., Tree], static: Any) -> Packed:
    def call(member: Tree) -> Tree:
        return function(member, *shared, **dict(static))

    if len(members) > 1:
        return Packed.of(jax.vmap(call)(members.unpacked()), jnp)
    answer = call(take(members.unpacked(), 0))
    return Packed.of(jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), answer), jnp)


def _locally(
    program: Callable[[Packed, Tree], Packed],
    members: Packed,
    shared: Tree,
    width: int | None,
    progress: Callable[[float], None] | None,
) -> Packed:
    count, devices, x64 = len(members), lanes(), jax.config.read("jax_enable_x64")
    if on_cpu():
        width = width or 1
        if len(devices) < count < 2 * len(devices):  # all at once, so that no core idles at the end
            devices = devices[:1] * count
    elif not width:  # a power of two, so that few batch sizes compile
        width = min(_WIDEST, 1 << ((count - 1) // len(devices)).bit_length())
    padded = take(members, np.arange(count + -count % width).clip(max=count - 1))
    blocks = [take(padded, slice(first, first + width)) for first in range(0, count, width)]
    copies = {device: jax.device_put(shared, device) for device in set(devices[: len(blocks)])}
    free: SimpleQueue[Any] = SimpleQueue()
    for device in devices[: len(blocks)]:
        free.put(device)

    def run(block: Packed) -> Packed:
        device = free.get()
        try:
            with jax.enable_x64(x64), jax.default_device(device):  # both hold for one thread only
                return jax.tree.map(np.asarray, program(block, copies[device]))
        finally:
            free.put(device)

    answers, pool = [], ThreadPoolExecutor(len(devices))
    try:
        for answer in pool.map(run, blocks):
            answers.append(answer)
            if progress:
                progress(len(answers) / len(blocks))
    except jax.errors.JaxRuntimeError as error:
        if width == 1 or "RESOURCE_EXHAUSTED" not in str(error):
            raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a compilation
    if len(answers) < len(blocks):  # that many at once do not fit the device's memory
        return _locally(program, members, shared, width // 2, progress)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *answers)


def _stacked(*leaves: Any) -> Any:
    """In NumPy where it can be, which compiles nothing."""
    if is_key(leaves[0]):
        return jnp.stack(leaves)
    try:
        return np.array(leaves)
    except jax.errors.TracerArrayConversionError:
        return jnp.stack(leaves)
