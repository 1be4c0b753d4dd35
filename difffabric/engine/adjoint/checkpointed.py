"""A while loop with a gradient in either mode, in memory that does not grow with its length.

It keeps the carry of recent iterations, and of older ones ever more sparsely. The backward pass
runs forward again from the nearest one that it kept. It holds one copy of the body, which serves
both to run again and to differentiate, since compiling takes longer than most gradients do.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from difffabric.engine.adjoint.checkpoints import Store
from difffabric.engine.adjoint.linear import linear

Body = Callable[[Any, Any], Any]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def while_loop(going: Callable[[Any], Array], body: Body, given: Any, carry: Any) -> Any:
    """`carry = body(given, carry)` while `going(carry)`. Neither may close over a tracer."""
    return jax.lax.while_loop(going, partial(body, given), carry)


@partial(while_loop.defjvp, symbolic_zeros=True)
def _derivative(going: Callable[[Any], Array], body: Body, primals: Any, tangents: Any) -> Any:
    tangents = jax.tree.leaves(tangents, is_leaf=lambda leaf: isinstance(leaf, SymbolicZero))
    varies = [
        leaf is not None and not isinstance(tangent, SymbolicZero)
        for leaf, tangent in zip(_floats(primals), tangents, strict=True)
    ]

    def once_more(loop: tuple[Array, Store, Any]) -> tuple[Array, Store, Any]:
        done, store, carry = loop
        after = body(primals[0], carry)
        return done + 1, store.keep(done + 1, after), after

    begun = (jnp.zeros((), int), Store.of(primals[1]), primals[1])
    count, store, ended = jax.lax.while_loop(lambda loop: going(loop[2]), once_more, begun)
    moved = linear(
        partial(_forward, going, body, varies),
        partial(_backward, body, varies),
        (primals, count, store),
        [*compress(tangents, varies)],
        like=_present(_floats(ended)),
    )
    none = [SymbolicZero(jax.typeof(leaf).to_tangent_aval()) for leaf in jax.tree.leaves(ended)]
    moved = _spread(moved, [leaf is not None for leaf in _floats(ended)])
    return ended, _shaped(ended, [b if a is None else a for a, b in zip(moved, none, strict=True)])


def _forward(
    going: Callable[[Any], Array], body: Body, varies: list[bool], kept: Any, tangents: list
) -> list:
    """Forward mode needs no checkpoints."""
    primals = kept[0]

    def floats_at_end(*varied: Array) -> list:
        given, carry = _filled(primals, _spread(varied, varies))
        return _present(_floats(jax.lax.while_loop(going, partial(body, given), carry)))

    return jax.jvp(floats_at_end, [*compress(jax.tree.leaves(primals), varies)], tangents)[1]


def _backward(body: Body, varies: list[bool], kept: Any, cotangents: list) -> list:
    (given, like), count, store = kept
    leaves = jax.tree.leaves(given)
    varied = _spread(compress(leaves, varies), varies[: len(leaves)])

    def varying(varied: list, floats: list, carry: Any) -> tuple[list, Any]:
        after = body(_filled(given, varied), _filled(carry, floats))
        return _floats(after), after

    def back(loop: tuple[Array, Store, list, list]) -> tuple[Array, Store, list, list]:
        left, store, of_varied, of_carry = loop
        iteration, carry = store.nearest(left - 1, like)
        _, pull, after = jax.vjp(
            partial(varying, carry=carry), varied, _floats(carry), has_aux=True
        )

        def pulled() -> tuple[Array, Store, list, list]:
            more, of_before = pull(of_carry)
            return iteration, store, jax.tree.map(jnp.add, of_varied, more), of_before

        def kept() -> tuple[Array, Store, list, list]:
            return left, store.keep(iteration + 1, after), of_varied, of_carry

        return jax.lax.cond(iteration == left - 1, pulled, kept)

    of_carry = _spread(cotangents, [leaf is not None for leaf in _floats(like)])
    begun = (count, store, jax.tree.map(jnp.zeros_like, varied), of_carry)
    *_, of_varied, of_carry = jax.lax.while_loop(lambda loop: loop[0] > 0, back, begun)
    return [*compress(of_varied + of_carry, varies)]


def _present(leaves: list) -> list:
    return [leaf for leaf in leaves if leaf is not None]


def _spread(values: Iterable[Any], places: list[bool]) -> list:
    """The values at the places that are true, and None at the others."""
    values = iter(values)
    return [next(values) if is_place else None for is_place in places]


def _floats(tree: Any) -> list[Array | None]:
    return [x if jnp.issubdtype(x.dtype, jnp.floating) else None for x in jax.tree.leaves(tree)]


def _shaped(like: Any, leaves: list) -> Any:
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _filled(tree: Any, leaves: list) -> Any:
    """The tree with these leaves, but for those that are None."""
    pairs = zip(jax.tree.leaves(tree), leaves, strict=True)
    return _shaped(tree, [old if new is None else new for old, new in pairs])
