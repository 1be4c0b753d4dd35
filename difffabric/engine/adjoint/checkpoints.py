"""The carries that a loop keeps for its backward pass: recent ones, and ever fewer old ones."""

from collections import defaultdict
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from difffabric.fusion import fusion_barrier

_CHEAP_BYTES, _MOST_BYTES = 2**22, 2**29  # of all checkpoints; more than 32 only where cheap
_REUSED_BYTES = 20 * 2**20  # malloc maps a much larger block anew, page by page, for every call
_ALONE = 2**12  # numbers in an array that is worth a table of its own, which saves a copy
_UNUSED = -1


class Store(NamedTuple):
    """Each carry is one row of every table."""

    tables: dict[str, Array]
    iteration: Int[Array, " checkpoint"]

    @classmethod
    def of(cls, first: Any) -> Self:
        """With the carry of iteration 0, which is never replaced."""
        rows = _rows(first)
        count = _count(sum(row.size * row.dtype.itemsize for row in rows.values()))
        tables = {name: jnp.empty((count, row.size), row.dtype) for name, row in rows.items()}
        return cls(tables, jnp.full(count, _UNUSED, int))._written(0, 0, rows)

    def keep(self, iteration: Int[Array, ""], carry: Any) -> Self:
        """Replace the checkpoint whose number is least round for how long ago it was."""
        kept = self.iteration
        worth = jnp.where(kept == 0, jnp.inf, (kept & -kept) / jnp.maximum(iteration - kept, 1))
        worth = jnp.where((kept == _UNUSED) | (kept > iteration), -1, worth)
        place = jnp.where(kept == iteration, -2, worth).argmin()
        return self._written(place, iteration, _rows(carry))

    def nearest(self, iteration: Int[Array, ""], like: Any) -> tuple[Int[Array, ""], Any]:
        """The latest checkpoint up to this iteration."""
        place = jnp.where(self.iteration > iteration, _UNUSED, self.iteration).argmax()
        rows = fusion_barrier({name: table[place] for name, table in self.tables.items()})
        return self.iteration[place], _carry(rows, like)

    def _written(self, place: Any, iteration: Any, rows: dict[str, Array]) -> Self:
        tables = {
            name: jax.lax.dynamic_update_index_in_dim(self.tables[name], row, place, 0)
            for name, row in rows.items()
        }
        return type(self)(tables, self.iteration.at[place].set(iteration))


def _count(carry_bytes: int) -> int:
    """How many checkpoints to keep."""
    if 16 <= (reused := _REUSED_BYTES // carry_bytes) < 32:
        return reused
    least = np.clip(_MOST_BYTES // carry_bytes, 8, 32)
    return int(np.clip(_CHEAP_BYTES // carry_bytes, least, 256))


def _tables_of(leaves: list[Array]) -> list[str]:
    """Small arrays share a table with all others of their dtype."""
    return [str(i) if np.size(leaf) >= _ALONE else leaf.dtype.name for i, leaf in enumerate(leaves)]


def _rows(carry: Any) -> dict[str, Array]:
    leaves, parts = [*map(jnp.asarray, jax.tree.leaves(carry))], defaultdict(list)
    for name, leaf in zip(_tables_of(leaves), leaves, strict=True):
        parts[name].append(leaf.ravel())
    return fusion_barrier({name: jnp.concatenate(each) for name, each in parts.items()})


def _carry(rows: dict[str, Array], like: Any) -> Any:
    (leaves, structure), found, used = jax.tree.flatten(like), [], dict.fromkeys(rows, 0)
    for name, leaf in zip(_tables_of(leaves), leaves, strict=True):
        found.append(rows[name][used[name] : used[name] + np.size(leaf)].reshape(np.shape(leaf)))
        used[name] += np.size(leaf)
    return jax.tree.unflatten(structure, found)
