"""A delay line: the past values of an array, at any lag, in bounded memory.

Level 0 has a row for each of the last 64 ticks, and each further level a row for 8 times as many
ticks as the one before. So a lag of up to 64 ticks is exact, and a longer one is within 7%.
"""

import math
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from difffabric.engine.gradient import rings
from difffabric.pytree import Pytree, static

ROWS = 64  # of a level
_ROW_BITS, _LEVEL_BITS = 6, 3
_LEAST_LEVELS, _MOST_LEVELS = 4, 9  # 0.13 s and an hour, in ticks of 4 us


def levels_for(ticks: float) -> int:
    """The levels that hold a lag of so many ticks."""
    needed = 1 + math.ceil(math.log2(max(ticks / ROWS, 1)) / _LEVEL_BITS)
    return min(max(needed, _LEAST_LEVELS), _MOST_LEVELS)


def longest_lag(levels: int) -> int:
    return (ROWS - 2) << _LEVEL_BITS * (levels - 1)


class DelayLine(Pytree):
    values: Float[Array, " level*row*column"]
    levels: int = static()

    @classmethod
    def empty(cls, levels: int, columns: int) -> Self:
        return cls(jnp.zeros(levels * ROWS * columns), levels)

    def write(self, now: Int[Array, ""], row: Float[Array, " column"]) -> Self:
        """Each tick writes level 0 and one other, in turn. A row keeps the last that it got."""
        values, coarse = self.values, jnp.minimum(1 + (now + 1 & 7), self.levels - 1)
        places = [each * ROWS + (now >> _LEVEL_BITS * each & ROWS - 1) for each in (0, coarse)]
        return self.replace(values=rings.write_rows(values, places, row))

    def read(self, now: Int[Array, ""], lag: Array, column: Array) -> tuple[Self, Array]:
        """The line, to be used from here on, and each column's value `lag` ticks ago."""
        lag = jnp.minimum(lag, longest_lag(self.levels))
        level = sum(lag > longest_lag(each) for each in range(1, self.levels))
        shift = _LEVEL_BITS * level
        row = (now - lag - (1 << shift >> 1)) >> shift & ROWS - 1
        columns = len(self.values) // (self.levels * ROWS)
        values, found = rings.read(self.values, (level << _ROW_BITS | row) * columns + column)
        return self.replace(values=values), found
