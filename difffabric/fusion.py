"""XLA fuses an array's arithmetic into each of its readers, which then all repeat it."""

from typing import TypeVar

import jax

Tree = TypeVar("Tree")


def fusion_barrier(values: Tree) -> Tree:
    """The same values, worked out here and not again by each reader. An accelerator would launch
    a kernel for each, which costs it more than the arithmetic.
    """
    if jax.default_backend() != "cpu":
        return values
    return jax.tree.map(jax.lax.optimization_barrier, values)
