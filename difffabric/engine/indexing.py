"""Gathers and scatters, in the forms that XLA compiles to tight loops.

XLA fuses an array's arithmetic into each of its readers. Fused into a gather, a port's arithmetic
is done again for every connection that crosses it, one number at a time; so a gather's operands are
finished first. Rings are flat, since an index of several parts costs ten times a plain one.
"""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from difffabric.engine.compiling import Tree, on_cpu
from difffabric.pytree import Pytree, static

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def to_device(values: Any) -> Array:
    """A JAX array, concrete even while tracing, since it may be kept for later calls."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.asarray(values))


def fusion_barrier(values: Tree) -> Tree:
    """The same values, worked out here and not again by each reader. An accelerator would launch
    a kernel for each, which costs it more than the arithmetic.
    """
    return jax.tree.map(jax.lax.optimization_barrier, values) if on_cpu() else values


def take(values: Array, index: Array) -> Array:
    """`values[..., index]`, for indices known to lie within bounds."""
    flat = fusion_barrier(values).at[..., fusion_barrier(index).ravel()].get(**_IN_BOUNDS)
    return fusion_barrier(flat).reshape(*values.shape[:-1], *index.shape)


def put(ring: Array, index: Array, values: Array) -> Array:
    """The ring with the values at the indices, which are all different."""
    return ring.at[index.ravel()].set(values.ravel(), unique_indices=True, **_IN_BOUNDS)


def add_at(sums: Array, index: Array, values: Array) -> Array:
    return sums.at[index.ravel()].add(values.ravel(), **_IN_BOUNDS)


def where_in(chosen: Array, index: Array) -> Array:
    """The index where chosen, and elsewhere one that a scatter drops."""
    return jnp.where(chosen, index, jnp.iinfo(jnp.int32).max)


def segment_sum(index: Array, values: Array, size: int) -> Array:
    """The sum of the values at each index."""
    return add_at(jnp.zeros(size, values.dtype), index, jnp.broadcast_to(values, index.shape))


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
