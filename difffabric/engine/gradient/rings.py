"""Reading and writing a few cells of a ring, with a backward pass that touches only those cells.

JAX's own transpose of a read makes a whole ring of zeros and adds it to another, in every step.
Here a read hands the ring on, so that there is one ring of cotangents, which changes in place.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from difffabric.engine.compiling import on_cpu
from difffabric.engine.gradient.linear import linear
from difffabric.engine.indexing import add_at, computed_once, put, take


@jax.custom_jvp
def read(ring: Array, index: Array) -> tuple[Array, Array]:
    """The ring, to be used from here on, and its values at the indices."""
    return ring, take(ring, index)


@read.defjvp
def _read_derivative(primals: Any, tangents: Any) -> Any:
    ring, index = primals
    answer = ring, take(ring, index)
    moved = linear(
        lambda index, given: [given[0], take(given[0], index)],
        lambda index, pulled: [add_at(pulled[0], index, pulled[1])],
        index,
        [tangents[0]],
        like=[*answer],
    )
    return answer, tuple(moved)


def write(ring: Array, index: Array, values: Array) -> Array:
    """The ring with the values at the indices, which are all different."""
    return _written(put, take, ring, index, values)


def write_rows(ring: Array, places: list[Array], row: Array) -> Array:
    """The ring with the row at each of these places. An accelerator writes all in one kernel."""
    if not on_cpu():
        cells = jnp.stack(places)[:, None] * len(row) + jnp.arange(len(row))
        return write(ring, cells, jnp.broadcast_to(row, cells.shape))
    for place in places:
        ring = _written(_put_row, partial(_take_row, len(row)), ring, place * len(row), row)
    return ring


def _put_row(ring: Array, start: Array, row: Array) -> Array:
    return jax.lax.dynamic_update_slice(ring, row, (start,), allow_negative_indices=False)


def _take_row(size: int, ring: Array, start: Array) -> Array:
    return computed_once(
        jax.lax.dynamic_slice(ring, (start,), (size,), allow_negative_indices=False)
    )


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _written(store: Callable, load: Callable, ring: Array, place: Array, values: Array) -> Array:
    return store(ring, place, values)


@_written.defjvp
def _write_derivative(store: Callable, load: Callable, primals: Any, tangents: Any) -> Any:
    def transpose(place: Array, pulled: list[Array]) -> list[Array]:
        values = load(pulled[0], place)
        # Zeros made of the values must wait for their reading, so the ring need not be copied.
        return [store(pulled[0], place, 0 * values), values]

    answer = store(*primals)
    (moved,) = linear(
        lambda place, given: [store(given[0], place, given[1])],
        transpose,
        primals[1],
        [tangents[0], tangents[2]],
        like=[answer],
    )
    return answer, moved
