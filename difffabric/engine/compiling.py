"""What differs between a CPU, where a whole loop is one kernel, and an accelerator."""

import ctypes
import gc
import platform
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, wraps
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from difffabric.backend import lacks_xla_flags

_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        # By default XLA hands a sum or a maximum of some thousands of numbers to a library. One
        # such call splits a large fabric's loop into hundreds of kernels, which doubles its time.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        "xla_backend_optimization_level": 1,  # higher ones compile longer, and run no faster
        "xla_cpu_prefer_vector_width": 512,  # where the processor has such vectors
        # It splits each sum in two, for threads that a step never uses: a tenth of all kernels.
        "xla_disable_hlo_passes": "tree_reduction_rewriter",
    },
    # Sums by port would otherwise add in any order, and a seed would not give one answer.
    "gpu": {"xla_gpu_exclude_nondeterministic_ops": True},
}
_WORTH_A_DEVICE = 2**14  # connections that each core would have to step
_CORES_BESIDE = 16  # not this machine's count, since all the processes of a job must choose alike
_MOST_MAPPINGS = 45_000  # of the 65,530 that Linux allows by default; a tuning adds some 2,000
_A_SMALL_PROGRAM_S = 0.05
_SLOW = (
    "runs are several times slower under this JAX, unless difffabric.use_cache() is called before "
    "JAX computes anything; or use Python 3.12"
)


def backend() -> str:
    """Where JAX would compute now. `jax.default_backend` ignores `jax.default_device`."""
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()


def on_cpu() -> bool:
    return backend() == "cpu"


def device_for(connections: int, runs: int = 1) -> AbstractContextManager[Any]:
    """Where so many runs are quickest, unless the caller has chosen a device. An accelerator's step
    takes 80 us however little it holds, so small work stays on the cores beside it.
    """
    platforms = jax.config.jax_platforms or "cpu"
    if jax.default_device.value or on_cpu() or "cpu" not in platforms:
        return nullcontext()
    is_small = connections * max(runs / _CORES_BESIDE, 1) < _WORTH_A_DEVICE
    return jax.default_device("cpu" if is_small else backend())


def options() -> dict[str, Any]:
    """For XLA, on the default device."""
    if on_cpu() and lacks_xla_flags(jax.__version__):
        warnings.warn(_SLOW, stacklevel=1)
    return _OPTIONS.get(backend(), {})


def jit(function: Callable[..., Any], static_argnames: tuple[str, ...] = ()) -> Callable[..., Any]:
    """`jax.jit`. Only the outermost program can have options, so under a caller's `jit`, `vmap` or
    `grad` it has none.
    """
    inner = jax.jit(function, static_argnames=static_argnames)

    @cache
    def outermost(_backend: str) -> Callable[..., Any]:  # not at import, which must start none
        _return_memory_after_compiling()
        return jax.jit(function, static_argnames=static_argnames, compiler_options=options())

    @wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        program = inner if is_traced(arguments, named) else outermost(backend())
        return program(*arguments, **named)

    return call


@cache
def _return_memory_after_compiling() -> None:
    if platform.libc_ver()[0] == "glibc":
        jax.monitoring.register_event_duration_secs_listener(_return_memory)


def _return_memory(event: str, duration_secs: float, **_: str | int) -> None:
    if not event.endswith("backend_compile_duration") or duration_secs < _A_SMALL_PROGRAM_S:
        return
    # Each kernel that JAX keeps is mapped on its own, and Linux ends a process that maps too many.
    if Path("/proc/self/maps").read_bytes().count(b"\n") > _MOST_MAPPINGS:
        jax.clear_caches()
        gc.collect()
    if duration_secs > 1:  # glibc keeps what the compiler has freed: half a GiB for each gradient
        ctypes.CDLL(None).malloc_trim(0)


def one_by_one(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, which a `vmap` on a CPU calls for one member after another. A batched loop
    would wait for its slowest member, take every branch, and gather one number at a time.
    """
    return jax.custom_batching.sequential_vmap(function) if on_cpu() else function


def to_device(values: Any) -> Any:
    """JAX arrays, concrete even while tracing, since they may be kept for later calls."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(jax.tree.map(np.asarray, values))


def is_traced(*values: Any) -> bool:
    """Whether this is inside `jit`, or any of the values is batched or differentiated."""
    return any(isinstance(each, Tracer) for each in [jax.lax.neg(1), *jax.tree.leaves(values)])
