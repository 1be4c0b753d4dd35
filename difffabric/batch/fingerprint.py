"""Tells whether work that is resumed, or shared among processes, is the same work."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from difffabric.pytree import is_key


def fingerprint(program: Callable[..., Any], *arguments: Any, besides: Any = ()) -> str:
    """Of all that `program(*arguments)` computes, and of the numbers and names `besides`.

    The program is traced, but not compiled. It then holds every static choice and every function
    that acts, a user's too, whatever their names and comments.
    """
    digest = hashlib.sha256(jax.jit(program).lower(*arguments).as_text().encode())
    for leaf in jax.tree.leaves((arguments, besides)):
        values = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        is_number = values.ndim == 0 and values.dtype.kind in "iuf"  # so 1 and 1.0 are the same
        digest.update((values.astype(float) if is_number else values).tobytes())
    return digest.hexdigest()[:16]
