"""Times that keep a fraction of a nanosecond for an hour, where a float32 would keep 256 us."""

from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from difffabric.pytree import Pytree

BLOCK_US = 1024.0


class Time(Pytree):
    """`block` × 1,024 + `us` microseconds."""

    block: Int[Array, "*shape"]
    us: Float[Array, "*shape"]

    @classmethod
    def of(cls, us: ArrayLike) -> Self:
        us = jnp.asarray(us, float)
        return cls(jnp.zeros(us.shape, int), jnp.zeros_like(us)) + us

    def __add__(self, us: ArrayLike) -> Self:
        """Whole blocks are split off first, so that a long span does not round a short one."""
        blocks = jnp.floor(us * (1 / BLOCK_US))
        rest_us = self.us + (us - blocks * BLOCK_US)
        carry = rest_us >= BLOCK_US
        return type(self)(self.block + blocks.astype(int) + carry, rest_us - carry * BLOCK_US)

    def __sub__(self, other: "Time") -> Float[Array, "*shape"]:
        return (self.block - other.block) * BLOCK_US + (self.us - other.us)

    def __getitem__(self, index: ArrayLike | slice) -> Self:
        return type(self)(self.block[index], self.us[index])

    def later(self, other: Self) -> Self:
        """The later of the two."""
        is_later = self - other >= 0
        return jax.tree.map(lambda a, b: jnp.where(is_later, a, b), self, other)

    def earlier(self, other: Self) -> Self:
        is_earlier = self - other <= 0
        return jax.tree.map(lambda a, b: jnp.where(is_earlier, a, b), self, other)

    @property
    def total_us(self) -> Float[Array, "*shape"]:
        return self.block * BLOCK_US + self.us

    @property
    def residual_us(self) -> Float[Array, "*shape"]:
        """What `total_us` loses to rounding."""
        rounded_us = jax.lax.optimization_barrier(jax.lax.stop_gradient(self.total_us))
        return jax.lax.stop_gradient(self.us) - (rounded_us - self.block * BLOCK_US)
