"""A while loop whose members, under a `vmap` on an accelerator, take turns.

JAX's own batched loop steps every member until the slowest has ended, which in a sweep takes some
three times the mean. Here a round steps only as many as fill the device, of those still running.
"""

from collections.abc import Callable
from functools import partial
from operator import is_not, or_
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from difffabric.engine.indexing import Tree, where_in


def while_loop(
    running: Callable[[Tree], Bool[Array, ""]],
    body: Callable[[Any, Tree], Tree],
    given: Any,
    carry: Tree,
    at_once: int,
) -> Tree:
    """`jax.lax.while_loop`, for a body that also reads `given`."""

    @jax.custom_batching.custom_vmap
    def loop(given: Any, carry: Tree) -> Tree:
        return jax.lax.while_loop(running, partial(body, given), carry)

    @loop.def_vmap
    def in_turns(count: int, batched: list[Any], given: Any, carry: Tree) -> tuple[Tree, Tree]:
        own, shared = eqx.partition((given, carry), tuple(batched))
        # What the body leaves alone, such as the routes, can stay one array for all members.
        changes = _changes(body, own, shared)
        moving = eqx.filter(eqx.combine(own[1], _repeated(shared[1], count)), changes)
        own = own[0], eqx.filter(own[1], eqx.filter(changes, batched[1]), inverse=True)

        def whole(own: Any, moving: Tree) -> tuple[Any, Tree]:
            return eqx.combine(own[0], shared[0]), eqx.combine(moving, own[1], shared[1])

        def are_running(moving: Tree) -> Bool[Array, " member"]:
            return jax.vmap(lambda *member: running(whole(*member)[1]))(own, moving)

        def one_round(now: tuple[Tree, Int[Array, " member"]]) -> tuple[Tree, Array]:
            moving, rounds = now
            goes_on = are_running(moving)
            chosen = jnp.argsort(where_in(goes_on, rounds))[:at_once]
            members = jax.tree.map(lambda each: jnp.asarray(each)[chosen], (own, moving))
            after = jax.vmap(lambda *member: eqx.filter(body(*whole(*member)), changes))(*members)
            places = jnp.where(goes_on[chosen], chosen, count + chosen)
            moving = jax.tree.map(partial(_put, places), moving, after)
            return moving, _put(places, rounds, rounds[chosen] + 1)

        begun = moving, jnp.zeros(count, int)
        moving, _ = jax.lax.while_loop(lambda now: are_running(now[0]).any(), one_round, begun)
        return eqx.combine(moving, carry), jax.tree.map(or_, batched[1], changes)

    return loop(given, carry)


def _changes(body: Callable[[Any, Tree], Tree], own: Any, shared: Any) -> Tree:
    """For each leaf of the carry, whether the body gives another."""

    def of_one(own: Any) -> Tree:
        given, carry = eqx.combine(own, shared)
        return jax.tree.map(is_not, body(given, carry), carry)

    return eqx.filter_eval_shape(eqx.filter_vmap(of_one), own)


def _repeated(tree: Tree, count: int) -> Tree:
    return jax.tree.map(lambda each: jnp.broadcast_to(each, (count, *each.shape)), tree)


def _put(places: Int[Array, " turn"], old: Array, new: Array) -> Array:
    return old.at[places].set(new, mode="drop", unique_indices=True)
