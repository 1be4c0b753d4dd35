"""A linear map with a transpose of its own, so that one loop has both modes of differentiation.

JAX lets a function have a rule for forward mode or one for reverse mode, but not both.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from difffabric.engine.compiling import one_by_one

Map = Callable[[Any, list[Array]], list[Array]]  # of constants, and of a vector's parts


class _Maps(NamedTuple):
    forward: Map
    transpose: Map
    constants: int  # how many of the operands are
    outputs: tuple[ShapedArray, ...]


def linear(
    forward: Map, transpose: Map, constants: Any, vector: list[Array], like: list[Array]
) -> list[Array]:
    """`forward(constants, vector)`, whose parts are shaped `like` these."""
    leaves, structure = jax.tree.flatten(constants)

    def on_leaves(function: Map) -> Map:
        return lambda leaves, vector: function(jax.tree.unflatten(structure, leaves), vector)

    outputs = tuple(ShapedArray(each.shape, each.dtype) for each in like)
    maps = _Maps(on_leaves(forward), on_leaves(transpose), len(leaves), outputs)
    return _linear.bind(*leaves, *vector, maps=maps)


def _apply(*operands: Array, maps: _Maps) -> list[Array]:
    return maps.forward([*operands[: maps.constants]], [*operands[maps.constants :]])


def _transposed(cotangents: Sequence[Any], *operands: Any, maps: _Maps) -> list[Any]:
    pulled = maps.transpose([*operands[: maps.constants]], [*map(ad.instantiate_zeros, cotangents)])
    pairs = zip(operands[maps.constants :], pulled, strict=True)
    return [None] * maps.constants + [b if ad.is_undefined_primal(a) else None for a, b in pairs]


def _batched(operands: Sequence[Array], axes: Sequence[Any], *, maps: _Maps) -> tuple[Any, Any]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    vector = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands[maps.constants :], axes[maps.constants :], strict=True)
    ]

    def mapped(function: Map) -> Map:
        return jax.vmap(one_by_one(function), in_axes=([*axes[: maps.constants]], 0))

    outputs = tuple(ShapedArray((size, *each.shape), each.dtype) for each in maps.outputs)
    maps = _Maps(mapped(maps.forward), mapped(maps.transpose), maps.constants, outputs)
    return _linear.bind(*operands[: maps.constants], *vector, maps=maps), [0] * len(outputs)


_linear = Primitive("difffabric_linear")
_linear.multiple_results = True
_linear.def_impl(_apply)
_linear.def_abstract_eval(lambda *_, maps: maps.outputs)
mlir.register_lowering(_linear, mlir.lower_fun(_apply, multiple_results=True))
ad.primitive_transposes[_linear] = _transposed
batching.primitive_batchers[_linear] = _batched
