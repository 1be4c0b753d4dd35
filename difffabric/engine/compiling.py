"""Compiling a run so that, on a CPU, its whole loop is one kernel."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax.core import Tracer

# By default XLA hands a sum or a maximum of some thousands of numbers to a library. One such call
# splits a large fabric's loop into hundreds of kernels, which doubles its time.
OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


def jit(function: Callable[..., Any], static_argnames: tuple[str, ...] = ()) -> Callable[..., Any]:
    """`jax.jit`. Only the outermost program can have options, so inside another it has none."""
    inner = jax.jit(function, static_argnames=static_argnames)
    outermost = jax.jit(function, static_argnames=static_argnames, compiler_options=OPTIONS)

    @wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        is_traced = isinstance(jax.lax.neg(1), Tracer)
        return (inner if is_traced else outermost)(*arguments, **named)

    return call
