"""The server's model, the stale copies that workers hold, and the gradients between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
import optax.tree_utils as otu
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from difffabric.sync.env.ledger import Merge
from difffabric.sync.env.task import Task


class Sgd(NamedTuple):
    """Workers that are released together share a snapshot, so a push copies the model once."""

    params: PyTree
    rest: PyTree
    optimizer: optax.OptState
    pending: PyTree  # the weighted gradients that no update has used yet
    pending_weight: Float[Array, ""]  # the sum of their weights
    arrived: PyTree  # the gradient that awaits a decision
    batch: Int[Array, ""]  # its first sample
    snapshots: PyTree  # one more than there are workers, so that one is always free
    holds: Int[Array, " worker"]
    inner: optax.OptState  # each worker's
    pending_count: Float[Array, ""] | None  # with local steps: those whose weight is not 0
    early: PyTree  # with local steps: what has been applied of the pending gradients


def init(task: Task, workers: int, key: PRNGKeyArray) -> Sgd:
    params, rest = task.init(key)
    zeros = otu.tree_zeros_like(params)
    optimizer = task.optimizer(task.learning_rate).init(params)
    return Sgd(
        params=params,
        rest=rest,
        optimizer=optimizer,
        pending=zeros,
        pending_weight=jnp.zeros(()),
        arrived=zeros,
        batch=jnp.zeros((), int),
        snapshots=_copies(params, workers + 1),
        holds=jnp.zeros(workers, int),
        inner=_copies(task.inner().init(params), workers),
        pending_count=jnp.zeros(()) if task.is_local else None,
        early=zeros if task.is_local else None,
    )


def _copies(tree: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.stack([leaf] * count), tree)


def receive(
    task: Task, sgd: Sgd, sender: Array, first: Array, steps: ArrayLike = 1
) -> tuple[Sgd, Array, Array, Array]:
    """Do the sender's work, from the parameters that it pulled. Also: its loss and measures."""
    inner = jax.tree.map(lambda leaf: leaf[sender], sgd.inner)
    work = task.work(_pulled(sgd, sender), sgd.rest, inner, first, steps)
    inner = jax.tree.map(lambda leaf, new: leaf.at[sender].set(new), sgd.inner, work.inner)
    sgd, norm, overlap = take(sgd._replace(inner=inner), sender, work.gradient, work.rest, first)
    return sgd, work.loss, norm, overlap


def restart(task: Task, sgd: Sgd, who: Bool[Array, " worker"]) -> Sgd:
    """These workers have lost their inner optimizer's state."""
    fresh = task.inner().init(sgd.params)
    return sgd._replace(inner=jax.vmap(otu.tree_where, (0, None, 0))(who, fresh, sgd.inner))


def take(
    sgd: Sgd, sender: ArrayLike, gradient: PyTree, rest: PyTree, first: ArrayLike
) -> tuple[Sgd, Array, Array]:
    """Hold a gradient for a decision. Also: its norm, and its descent's cosine with the drift."""
    back, norm = otu.tree_sub(_pulled(sgd, sender), sgd.params), _dot(gradient, gradient) ** 0.5
    overlap = _dot(gradient, back) / (norm * _dot(back, back) ** 0.5 + 1e-15)
    return sgd._replace(arrived=gradient, rest=rest, batch=jnp.asarray(first, int)), norm, overlap


def _dot(first: PyTree, second: PyTree) -> Array:
    """Row by row, since a CPU adds up one long sum a number at a time."""
    rows = jax.tree.map(lambda a, b: jnp.atleast_1d(a * b).sum(axis=-1), first, second)
    return jnp.asarray(otu.tree_sum(jax.lax.optimization_barrier(rows)))


def _pulled(sgd: Sgd, worker: ArrayLike) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[sgd.holds[worker]], sgd.snapshots)


def absorb(
    task: Task, sgd: Sgd, weight: ArrayLike, update: ArrayLike, merge: ArrayLike | None = None
) -> Sgd:
    """Add the arrived gradient to the pending ones; with `update`, step on them.

    The weights multiply the optimizer's step. Adam would divide them out of its gradient.
    """
    pending = otu.tree_add_scale(sgd.pending, weight, sgd.arrived)
    total = sgd.pending_weight + jnp.abs(weight)
    mean = otu.tree_scale(1 / jnp.where(total > 0, total, 1), pending)

    def loss(params: PyTree) -> Array:
        return task.loss(params, sgd.rest, sgd.batch, task.batch)

    # For a line search, or Polyak's step. The compiler drops these for other optimizers.
    value, slope = jax.value_and_grad(loss)(sgd.params)
    method = optax.with_extra_args_support(task.optimizer(task.learning_rate))
    change, optimizer = method.update(
        mean, sgd.optimizer, sgd.params, value=value, grad=slope, value_fn=loss
    )
    params, count, early = sgd.params, sgd.pending_count, sgd.early
    size, update = total, update & (total > 0)
    if count is not None:
        count += weight != 0
        size /= jnp.where(merge == Merge.MEAN, count.clip(1), 1)
        at_once = -task.learning_rate * weight * (merge == Merge.EARLY)
        ahead = otu.tree_where(
            update, otu.tree_zeros_like(early), otu.tree_add_scale(early, at_once, sgd.arrived)
        )
        params, early = otu.tree_add(params, otu.tree_sub(ahead, early)), ahead
    stepped = (otu.tree_add_scale(params, size, change), optimizer)
    params, optimizer = otu.tree_where(update, stepped, (params, sgd.optimizer))
    pending, total, count = otu.tree_scale(jnp.logical_not(update), (pending, total, count))
    return sgd._replace(
        params=params,
        optimizer=optimizer,
        pending=pending,
        pending_weight=total,
        pending_count=count,
        early=early,
    )


def hand_out(sgd: Sgd, released: Bool[Array, " worker"]) -> Sgd:
    """Give the released workers the current parameters."""
    free = jnp.argmin((jnp.arange(len(released) + 1)[:, None] == sgd.holds).any(axis=1))
    snapshots = jax.tree.map(
        lambda pool, leaf: jax.lax.dynamic_update_index_in_dim(pool, leaf, free, 0),
        sgd.snapshots,
        sgd.params,
    )
    return sgd._replace(snapshots=snapshots, holds=jnp.where(released, free, sgd.holds))
