"""A stack of pytrees as one table for each dtype. Handing over an array costs about as much as a
few steps of a run, whatever its size, and a run has dozens of small ones.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple, Self

import jax

from difffabric.pytree import is_key


class _Place(NamedTuple):
    table: str
    column: int
    shape: tuple[int, ...]
    key_kind: str | None  # a random key travels as its bits


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A pytree whose leaves have a row for each member."""

    tables: dict[str, Any]
    structure: Any = field(metadata={"static": True})
    places: tuple[_Place, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, members: Any, xp: ModuleType) -> Self:
        """`xp` is NumPy on the host, and `jax.numpy` in a compiled program."""
        leaves, structure = jax.tree.flatten(members)
        columns, places = defaultdict[str, list[Any]](list), []
        for leaf in leaves:
            kind = str(jax.random.key_impl(leaf)) if is_key(leaf) else None
            array = xp.asarray(jax.random.key_data(leaf) if kind else leaf)
            dtype, shape = jax.dtypes.canonicalize_dtype(array.dtype), array.shape[1:]
            earlier = columns[dtype.name]
            places.append(_Place(dtype.name, sum(each.shape[1] for each in earlier), shape, kind))
            earlier.append(array.astype(dtype).reshape(len(array), math.prod(shape)))
        tables = {name: xp.concatenate(parts, axis=1) for name, parts in columns.items()}
        return cls(tables, structure, tuple(places))

    def __len__(self) -> int:
        return len(next(iter(self.tables.values())))

    def unpacked(self) -> Any:
        leaves = []
        for table, column, shape, key_kind in self.places:
            leaf = self.tables[table][:, column : column + math.prod(shape)]
            leaf = leaf.reshape(len(leaf), *shape)
            leaves.append(jax.random.wrap_key_data(leaf, impl=key_kind) if key_kind else leaf)
        return jax.tree.unflatten(self.structure, leaves)
