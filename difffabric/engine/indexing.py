"""Gathers and scatters, in the forms that XLA compiles to tight loops.

XLA fuses an array's arithmetic into each of its readers. Fused into a gather, a port's arithmetic
is done again for every slot that crosses it, one number at a time; so a gather's operands are
finished first. Rings are flat, since an index of several parts costs ten times a plain one.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

Tree = TypeVar("Tree")
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def once(values: Tree) -> Tree:
    """The same values, worked out here and not again by each reader."""
    return jax.tree.map(jax.lax.optimization_barrier, values)


def take(values: Array, index: Array) -> Array:
    """`values[..., index]`, for indices known to lie within bounds."""
    flat = once(values).at[..., once(index).ravel()].get(**_IN_BOUNDS)
    return once(flat).reshape(*values.shape[:-1], *index.shape)


def put(ring: Array, index: Array, values: Array) -> Array:
    """The ring with the values at the indices, which are all different."""
    return ring.at[index.ravel()].set(values.ravel(), unique_indices=True, **_IN_BOUNDS)


def total_by(index: Array, values: Array, size: int) -> Array:
    """The sum of the values at each index."""
    values = jnp.broadcast_to(values, index.shape).ravel()
    return jnp.zeros(size, values.dtype).at[index.ravel()].add(values, **_IN_BOUNDS)
