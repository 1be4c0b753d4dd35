"""A while loop with a gradient in either mode, in memory that does not grow with its length.

It keeps the carry of recent iterations, and of older ones ever more sparsely. The backward pass
runs forward again from the nearest one that it kept. It holds one copy of the body, which serves
both to run again and to differentiate, since compiling takes longer than most gradients do.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Int

from difffabric.engine.compiling import one_by_one
from difffabric.engine.gradient.linear import linear
from difffabric.engine.indexing import computed_once
from difffabric.errors import InputError

Going = Callable[[Any], Array]
Body = Callable[[Any, Any], Any]
# Given a carry, and whether anything in `given` varies: its parts that vary only if they did at
# the start. No derivative is carried for those.
Unmoved = Callable[[Any, bool], Any]
# Given the last carry, its slopes and the count of iterations: a `bound.Bound`, or None.
Bounding = Callable[[Any, Any, Array], Any]

_CHEAP_BYTES, _MOST_BYTES = 2**22, 2**29  # of all checkpoints; more than 32 only where cheap
_REUSED_BYTES = 20 * 2**20  # malloc maps a much larger block anew, page by page, for every call
_ALONE = 2**12  # numbers in an array that is worth a table of its own, which saves a copy
_UNUSED = -1


@jax.custom_jvp
def refuse_gradient(values: Any) -> Any:
    """The same values. To differentiate by them is an error."""
    return values


@refuse_gradient.defjvp
def _refuse(*_: Any) -> NoReturn:
    raise InputError(
        'a sampled run has no gradient: pass mode="smooth", or differentiable=True for a rate law '
        "of your own, and check the answer in sampled mode"
    )


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2, 3))
def while_loop(
    going: Going, body: Body, unmoved: Unmoved, bounding: Bounding, given: Any, carry: Any
) -> Any:
    """`carry = body(given, carry)` while `going(carry)`. Neither may close over a tracer."""
    return one_by_one(partial(_looped, going, body))(given, carry)


def _looped(going: Going, body: Body, given: Any, carry: Any) -> Any:
    return jax.lax.while_loop(going, partial(body, given), carry)


@partial(while_loop.defjvp, symbolic_zeros=True)
def _derivative(
    going: Going, body: Body, unmoved: Unmoved, bounding: Bounding, primals: Any, tangents: Any
) -> Any:
    tangents = jax.tree.leaves(tangents, is_leaf=lambda leaf: isinstance(leaf, SymbolicZero))
    varies = [
        _is_float(leaf) and not isinstance(tangent, SymbolicZero)
        for leaf, tangent in zip(jax.tree.leaves(primals), tangents, strict=True)
    ]
    leaves, first = jax.tree.leaves(primals[1]), len(jax.tree.leaves(primals[0]))
    places = _shaped(primals[1], [*range(len(leaves))])
    still = {*jax.tree.leaves(unmoved(places, any(varies[:first])))}
    moves = [varies[first + n] or (_is_float(x) and n not in still) for n, x in enumerate(leaves)]

    count, store, ended = one_by_one(partial(_keeping, going, body))(*primals)
    moved = linear(
        partial(_forward, going, body, varies, moves),
        partial(_backward, body, bounding, varies, moves),
        (primals, count, store, ended),
        [*compress(tangents, varies)],
        like=_chosen(ended, moves),
    )
    none = [SymbolicZero(jax.typeof(leaf).to_tangent_aval()) for leaf in jax.tree.leaves(ended)]
    pairs = zip(_spread(moved, moves), none, strict=True)
    return ended, _shaped(ended, [zero if each is None else each for each, zero in pairs])


def _keeping(going: Going, body: Body, given: Any, carry: Any) -> tuple[Array, "Store", Any]:
    def once_more(loop: tuple[Array, Store, Any]) -> tuple[Array, Store, Any]:
        done, store, carry = loop
        after = body(given, carry)
        return done + 1, store.keep(done + 1, after), after

    begun = (jnp.zeros((), int), Store.of(carry), carry)
    return jax.lax.while_loop(lambda loop: going(loop[2]), once_more, begun)


def _forward(
    going: Going, body: Body, varies: list[bool], moves: list[bool], kept: Any, tangents: list
) -> list:
    """Forward mode needs no checkpoints."""
    primals = kept[0]

    def at_end(*varied: Array) -> list:
        return _chosen(_looped(going, body, *_filled(primals, _spread(varied, varies))), moves)

    return jax.jvp(at_end, _chosen(primals, varies), tangents)[1]


def _backward(
    body: Body, bounding: Bounding, varies: list[bool], moves: list[bool], kept: Any, pulled: list
) -> list:
    (given, like), count, store, ended = kept
    first = len(jax.tree.leaves(given))
    varied = _chosen(given, varies[:first])

    def varying(varied: list, moving: list, carry: Any) -> tuple[list, Any]:
        own = _filled(given, _spread(varied, varies[:first]))
        after = body(own, _filled(carry, _spread(moving, moves)))
        return _chosen(after, moves), after

    def as_carry(slopes: list) -> Any:
        return _shaped(like, [0.0 if each is None else each for each in _spread(slopes, moves)])

    def back(loop: tuple[Array, Store, Any, list, list]) -> tuple[Array, Store, Any, list, list]:
        left, store, bound, of_varied, of_carry = loop
        iteration, carry = store.nearest(left - 1, like)
        again = partial(varying, carry=carry)
        _, pull, after = jax.vjp(again, varied, _chosen(carry, moves), has_aux=True)

        def pulled_back() -> tuple[Array, Store, Any, list, list]:
            (more, of_before), then = pull(of_carry), bound
            if bound:
                slopes = as_carry(of_before), as_carry(of_carry)
                then, held, more = bound.held((carry, after), slopes, more)
                of_before = _chosen(held, moves)
            return iteration, store, then, jax.tree.map(jnp.add, of_varied, more), of_before

        def kept() -> tuple[Array, Store, Any, list, list]:
            return left, store.keep(iteration + 1, after), bound, of_varied, of_carry

        return jax.lax.cond(iteration == left - 1, pulled_back, kept)

    bound = bounding(ended, as_carry(pulled), count)
    begun = (count, store, bound, jax.tree.map(jnp.zeros_like, varied), pulled)
    *_, of_varied, of_carry = jax.lax.while_loop(lambda loop: loop[0] > 0, back, begun)
    return [*of_varied, *compress(_spread(of_carry, moves), varies[first:])]


def _chosen(tree: Any, places: list[bool]) -> list:
    return [*compress(jax.tree.leaves(tree), places)]


def _spread(values: Iterable[Any], places: list[bool]) -> list:
    """The values at the places that are true, and None at the others."""
    values = iter(values)
    return [next(values) if is_place else None for is_place in places]


def _is_float(leaf: Array) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jnp.floating))


def _shaped(like: Any, leaves: list) -> Any:
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _filled(tree: Any, leaves: list) -> Any:
    """The tree with these leaves, but for those that are None."""
    pairs = zip(jax.tree.leaves(tree), leaves, strict=True)
    return _shaped(tree, [old if new is None else new for old, new in pairs])


class Store(NamedTuple):
    """The carries that are kept. Each is one row of every table."""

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
        rows = computed_once({name: table[place] for name, table in self.tables.items()})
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
    return computed_once({name: jnp.concatenate(each) for name, each in parts.items()})


def _carry(rows: dict[str, Array], like: Any) -> Any:
    (leaves, structure), found, used = jax.tree.flatten(like), [], dict.fromkeys(rows, 0)
    for name, leaf in zip(_tables_of(leaves), leaves, strict=True):
        found.append(rows[name][used[name] : used[name] + np.size(leaf)].reshape(np.shape(leaf)))
        used[name] += np.size(leaf)
    return jax.tree.unflatten(structure, found)
