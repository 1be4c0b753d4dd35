"""The one way in which a record of arrays is declared, and the base of users' own classes."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Self, dataclass_transform

import jax
import numpy as np

_TRACED = "_traced_attributes"


def static(**options: Any) -> Any:
    """A field that is no array but part of the structure: another value compiles again."""
    return field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(field, static))
class Pytree:
    """A subclass is a frozen dataclass that JAX can trace, batch and differentiate."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclass(frozen=True, eq=False)(cls))

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)  # type: ignore[type-var]


class Plug:
    """A subclass is an ordinary class, and a pytree. Attributes that hold arrays are traced. The
    others are part of the program, so that other values compile anew.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def __eq__(self, other: object) -> bool:
        (mine, structure), (theirs, like) = map(jax.tree.flatten, (self, other))
        return operator.eq(structure, like) and all(map(np.array_equal, mine, theirs))

    def __hash__(self) -> int:
        return hash((type(self), self._flatten()[1]))

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name != _TRACED)
        return f"{type(self).__qualname__}({', '.join(shown)})"

    def _flatten(self) -> tuple[list[Any], Hashable]:
        attributes = dict(sorted(vars(self).items()))
        # JAX fills a pytree with placeholders, which must count as the arrays that they replace.
        known = attributes.pop(_TRACED, ())
        traced = tuple(
            name for name, each in attributes.items() if name in known or _has_array(each)
        )
        plain = {name: each for name, each in attributes.items() if name not in traced}
        values, structure = jax.tree.flatten(plain)
        return [attributes[name] for name in traced], (traced, structure, tuple(values))

    @classmethod
    def _unflatten(cls, fixed: Any, arrays: Any) -> Self:
        plug, (traced, structure, values) = object.__new__(cls), fixed
        vars(plug).update(jax.tree.unflatten(structure, values), **{_TRACED: traced})
        vars(plug).update(zip(traced, arrays, strict=True))
        return plug


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _has_array(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(value))
