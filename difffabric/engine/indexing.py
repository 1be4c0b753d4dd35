"""Gathers and scatters, in the forms that XLA compiles to tight loops.

Fused into a gather, a port's arithmetic is done again for every connection that crosses it, one
number at a time; so a gather's operands are finished first. Rings are flat, since an index of
several parts costs ten times a plain one.
"""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from difffabric.engine.compiling import on_cpu
from difffabric.fusion import fusion_barrier
from difffabric.pytree import Pytree, static

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_MOST_DENSE = 2**16  # values times segments


def to_device(values: Any) -> Array:
    """A JAX array, concrete even while tracing, since it may be kept for later calls."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.asarray(values))


def take(values: Array, index: Array) -> Array:
    """`values[..., index]`, for indices known to lie within bounds."""
    places = fusion_barrier(index.astype(jnp.uint32)).ravel()  # XLA then clamps them only above
    flat = fusion_barrier(values).at[..., places].get(**_IN_BOUNDS)
    return fusion_barrier(flat).reshape(*values.shape[:-1], *index.shape)


def put(ring: Array, index: Array, values: Array) -> Array:
    """The ring with the values at the indices, which are all different."""
    return ring.at[index.ravel()].set(values.ravel(), unique_indices=True, **_IN_BOUNDS)


def add_at(sums: Array, index: Array, values: Array) -> Array:
    """The barriers are for the gather that this becomes in a backward pass."""
    index, values = fusion_barrier((index.ravel(), values.ravel()))
    return fusion_barrier(sums.at[index].add(values, **_IN_BOUNDS))


def where_in(chosen: Array, index: Array) -> Array:
    """The index where chosen, and elsewhere one that a scatter drops."""
    return jnp.where(chosen, index, jnp.iinfo(jnp.int32).max)


def segment_sum(index: Array, values: Array, size: int) -> Array:
    """The sum of the values at each index."""
    values = jnp.broadcast_to(values, index.shape)
    if _is_dense(index, size):
        return _by_segment(index, values, size).sum(axis=0)
    return add_at(jnp.zeros(size, values.dtype), index, values)


def segment_max(index: Array, values: Array, size: int) -> Array:
    """The largest of the values at each index, or 0 if that is more."""
    values = jnp.broadcast_to(values, index.shape)
    if _is_dense(index, size):
        return _by_segment(index, values, size).max(axis=0, initial=0)
    return jnp.zeros(size, values.dtype).at[index].max(values)


def _is_dense(index: Array, size: int) -> bool:
    """A GPU's scatter sorts its values, so as to add them in one order, which takes many kernels.
    A small table of every value by every segment takes one, and is never stored.
    """
    return not on_cpu() and index.size * size <= _MOST_DENSE


def _by_segment(index: Array, values: Array, size: int) -> Array:
    return jnp.where(index.reshape(-1, 1) == jnp.arange(size), values.reshape(-1, 1), 0)


class Table(Pytree):
    """A pytree of columns, whose last axes are alike, laid so that one gather reads them all."""

    by_type: dict[str, Array]
    structure: Any = static()
    columns: tuple[tuple[str, tuple[int, ...]], ...] = static()  # each one's type and other axes

    @classmethod
    def of(cls, tree: Any) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        rows = [each.reshape(-1, each.shape[-1]) if each.ndim > 2 else each for each in leaves]
        by_type = {
            name: jnp.vstack([each for each in rows if each.dtype.name == name]).T
            for name in sorted({each.dtype.name for each in leaves})
        }
        return cls(by_type, structure, tuple((each.dtype.name, each.shape[:-1]) for each in leaves))

    def take(self, index: Array) -> Any:
        flat, leaves = fusion_barrier(index).ravel(), []
        rows = {name: each.at[flat].get(**_IN_BOUNDS).T for name, each in self.by_type.items()}
        rows = fusion_barrier(rows)
        for name, shape in self.columns:
            mine, rows[name] = jnp.split(rows[name], [math.prod(shape)])
            leaves.append(mine.reshape(*shape, *index.shape))
        return jax.tree.unflatten(self.structure, leaves)
