"""Every gather, scatter and hint to the compiler, in the forms that XLA compiles to tight loops.

Fused into a gather, a port's arithmetic is done again for every connection that crosses it, one
number at a time; so a gather's operands are finished first. Rings are flat, since an index of
several parts costs ten times a plain one.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool

from difffabric.engine.compiling import on_cpu
from difffabric.pytree import Pytree, static

Tree = TypeVar("Tree")
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_MOST_DENSE = 2**16  # values times segments
_SMALL_BITS = 7


def computed_once(values: Tree) -> Tree:
    """The same values. XLA would otherwise repeat their arithmetic in each of their readers.
    An accelerator would launch a kernel for each, which costs it more than that arithmetic.
    """
    return jax.tree.map(jax.lax.optimization_barrier, values) if on_cpu() else values


def kept(values: Tree) -> Tree:
    """The same values, which a backward pass reads rather than works out again."""
    return jax.tree.map(partial(checkpoint_name, name="kept"), values)


def is_kept(primitive: Any, *inputs: Any, **_: Any) -> bool:
    """What a gradient keeps of a step. Plain arithmetic is quicker to do again than to store."""
    return primitive.name in ("gather", "scatter-add", "name")


def only_if(needed: Bool[Array, ""], work: Callable[[], Tree], otherwise: Tree) -> Tree:
    """A CPU skips the work when it is not needed. An accelerator would wait for the host to
    decide, so there it is always done.
    """
    if on_cpu():
        return jax.lax.cond(needed, work, lambda: otherwise)
    return where(needed, work(), otherwise)


def where(chosen: Array, these: Tree, otherwise: Tree) -> Tree:
    """`jnp.where`, for each leaf."""
    return jax.tree.map(partial(jnp.where, chosen), these, otherwise)


def scan_hops(visit: Callable[[Tree, Array], tuple[Tree, Array]], carry: Tree, ports: Array) -> Any:
    """From a route's last hop to its first. On a CPU a long route's program holds `visit` once."""
    return jax.lax.scan(visit, carry, ports, reverse=True, unroll=len(ports) < 3 or not on_cpu())


def take(values: Array, index: Array) -> Array:
    """`values[..., index]`, for indices known to lie within bounds."""
    places = computed_once(index.astype(jnp.uint32)).ravel()  # XLA then clamps them only above
    flat = computed_once(values).at[..., places].get(**_IN_BOUNDS)
    return flat.reshape(*values.shape[:-1], *index.shape)


def take_small(columns: Sequence[Array], index: Array) -> list[Array]:
    """`take` of up to four columns of whole numbers below 128, in one gather."""
    shifts = range(0, _SMALL_BITS * len(columns), _SMALL_BITS)
    shifted = [each.astype(int) << shift for each, shift in zip(columns, shifts, strict=True)]
    found = computed_once(take(sum(shifted[1:], shifted[0]), index))
    return [found >> shift & 2**_SMALL_BITS - 1 for shift in shifts]


def put(ring: Array, index: Array, values: Array) -> Array:
    """The ring with the values at the indices, which are all different."""
    return ring.at[index.ravel()].set(values.ravel(), unique_indices=True, **_IN_BOUNDS)


def add_at(sums: Array, index: Array, values: Array) -> Array:
    """The barriers are for the gather that this becomes in a backward pass."""
    index, values = computed_once((index.ravel(), values.ravel()))
    return computed_once(sums.at[index].add(values, **_IN_BOUNDS))


def where_in(chosen: Array, index: Array) -> Array:
    """The index where chosen, and elsewhere one that a scatter drops."""
    return jnp.where(chosen, index, jnp.iinfo(jnp.int32).max)


def segment_sum(index: Array, values: Array, size: int) -> Array:
    """The sum of the values at each index."""
    values = jnp.broadcast_to(values, index.shape)
    if _is_dense(index, size):
        members = jax.nn.one_hot(index.ravel(), size, dtype=values.dtype)
        return jnp.dot(values.ravel(), members, precision="highest")
    return add_at(jnp.zeros(size, values.dtype), index, values)


def segment_max(index: Array, values: Array, size: int) -> Array:
    """The largest of the values at each index, or 0 if that is more."""
    values = jnp.broadcast_to(values, index.shape)
    if _is_dense(index, size):
        members = index.reshape(-1, 1) == jnp.arange(size)
        return jnp.where(members, values.reshape(-1, 1), 0).max(axis=0, initial=0)
    return jnp.zeros(size, values.dtype).at[index.ravel()].max(values.ravel(), **_IN_BOUNDS)


def _is_dense(index: Array, size: int) -> bool:
    """A GPU's scatter sorts its values, so as to add them in one order, which takes many kernels.
    A small table of every value by every segment takes one, and under `vmap` is a matrix product.
    """
    return not on_cpu() and index.size * size <= _MOST_DENSE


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
        flat, leaves = computed_once(index).ravel(), []
        rows = {name: each.at[flat].get(**_IN_BOUNDS).T for name, each in self.by_type.items()}
        rows = computed_once(rows)
        for name, shape in self.columns:
            mine, rows[name] = jnp.split(rows[name], [math.prod(shape)])
            leaves.append(mine.reshape(*shape, *index.shape))
        return jax.tree.unflatten(self.structure, leaves)
