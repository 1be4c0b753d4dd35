"""What carries pulls and pushes: nothing, or fairly shared links. See also `fabric_network`."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from difffabric.errors import InputError

Transfers = Bool[Array, "2 worker"]  # a row of pulls, then a row of pushes


class Network(eqx.Module):
    """A transfer is one worker's pull or push, to all of the server's shards at once."""

    @abstractmethod
    def init(self, workers: int, key: PRNGKeyArray) -> Any:
        """The state with nothing in flight."""

    @abstractmethod
    def order(self, state: Any, start: Transfers, cancel: Transfers) -> Any:
        """Drop some transfers, then begin some."""

    @abstractmethod
    def advance(self, state: Any, limit_ms: Array) -> tuple[Any, Float[Array, ""], Transfers]:
        """Run for `limit_ms`, or less if something ends: the state, the time taken, what ended."""

    @abstractmethod
    def least_ms(self) -> tuple[float, float]:
        """A lone transfer's time, and the time for which it occupies the server's links."""

    def read_counters(self, state: Any) -> tuple[Any, ArrayLike, ArrayLike]:
        """The state; the wait before the server's link, in ms; its CNPs since the last reading."""
        return state, 0.0, 0.0

    def with_workers(self, workers: int) -> Self:
        return self

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)


class NoNetwork(Network):
    """Transfers take no time, as in the RLP paper."""

    def init(self, workers: int, key: PRNGKeyArray) -> Transfers:
        return jnp.zeros((2, workers), bool)

    def order(self, state: Transfers, start: Transfers, cancel: Transfers) -> Transfers:
        return state & ~cancel | start

    def advance(self, state: Transfers, limit_ms: Array) -> tuple[Transfers, Array, Transfers]:
        return jnp.zeros_like(state), jnp.where(state.any(), 0, limit_ms), state

    def least_ms(self) -> tuple[float, float]:
        return 0.0, 0.0


class IdealNetwork(Network):
    """Every host has one full-duplex link of `gbps`, shared fairly and at once, with no queues.

    A transfer is `bytes`, split evenly over `shards` server hosts, and ends `latency_ms` after
    its last byte. The state is each transfer's time left, were it alone; infinite for none.
    """

    bytes: float
    gbps: float = 100.0
    shards: int = 1
    latency_ms: float = 0.0

    def __check_init__(self) -> None:
        if not (0 < self.bytes < np.inf and 0 < self.gbps < np.inf and self.shards >= 1):
            raise InputError("a network needs a size and a speed above 0, and 1 shard or more")
        if not 0 <= self.latency_ms < np.inf:
            raise InputError("a network's latency must be 0 or more")

    def init(self, workers: int, key: PRNGKeyArray) -> Float[Array, "2 worker"]:
        return jnp.full((2, workers), jnp.inf, float)

    def order(self, state: Array, start: Transfers, cancel: Transfers) -> Array:
        return jnp.where(start, self.least_ms()[0], jnp.where(cancel, jnp.inf, state))

    def advance(self, state: Array, limit_ms: Array) -> tuple[Array, Array, Transfers]:
        sending = jnp.isfinite(state) & (state > self.latency_ms)
        share = self.shards / jnp.maximum(sending.sum(axis=1, keepdims=True), self.shards)
        pace, goal_ms = jnp.where(sending, share, 1), jnp.where(sending, self.latency_ms, 0)
        due_ms = (state - goal_ms) / pace
        elapsed_ms = jnp.minimum(due_ms.min(), limit_ms)
        left_ms = jnp.where(due_ms <= elapsed_ms, goal_ms, state - elapsed_ms * pace)
        return jnp.where(left_ms <= 0, jnp.inf, left_ms), elapsed_ms, left_ms <= 0

    def least_ms(self) -> tuple[float, float]:
        wire_ms = self.bytes * 8e-6 / self.gbps
        return wire_ms + self.latency_ms, wire_ms / self.shards
