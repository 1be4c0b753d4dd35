"""Counts what XLA compiles, and compiles short runs sooner."""

from contextlib import contextmanager

import jax


def quick_jit(function):
    """Compiles in two thirds of the time, and runs eight times as long."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


@contextmanager
def compilations():
    """A list that gains an entry for each program compiled inside the block, on any thread."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
