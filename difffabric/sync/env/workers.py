"""Each worker's round of pulling, computing and pushing, from one arrival to the next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from difffabric.sync.env.cluster import StepTimes
from difffabric.sync.env.network import Network

DUE, PULLING, COMPUTING, PUSHING, ARRIVED, IDLE = range(-1, 5)


class Workers(NamedTuple):
    """Times count down, or up from the last arrival, so a long run loses no precision."""

    phase: Int[Array, " worker"]
    steps: Int[Array, " worker"]  # begun, whether finished or abandoned
    compute_left_ms: Float[Array, " worker"]  # or the time until a worker that is due begins
    entered_ms: Float[Array, "4 worker"]  # when this round reached each phase; infinite if not yet
    network: Any

    @property
    def computed_ms(self) -> Float[Array, " worker"]:
        """For how long each worker that has arrived was computing."""
        return jnp.nan_to_num(self.entered_ms[PUSHING] - self.entered_ms[COMPUTING])


def init(network: Network, count: int, key: PRNGKeyArray) -> Workers:
    never = jnp.full((4, count), jnp.inf, float)
    phase = jnp.full(count, IDLE, int)
    return Workers(phase, jnp.zeros(count, int), never[0], never, network.init(count, key))


def release(
    network: Network,
    workers: Workers,
    who: Bool[Array, " worker"],
    now_ms: Array,
    after_ms: Array | None = None,
) -> Workers:
    """Start these workers on a pull, now or each `after_ms`, whatever they were doing."""
    fresh_ms = jnp.full((4, 1), jnp.inf).at[PULLING].set(now_ms)
    pulls = jnp.stack([who & (after_ms is None), jnp.zeros_like(who)])
    phase, left_ms = (PULLING, jnp.inf) if after_ms is None else (DUE, jnp.maximum(after_ms, 0))
    return workers._replace(
        phase=jnp.where(who, phase, workers.phase),
        compute_left_ms=jnp.where(who, left_ms, workers.compute_left_ms),
        entered_ms=jnp.where(who, fresh_ms, workers.entered_ms),
        network=network.order(workers.network, start=pulls, cancel=jnp.stack([who, who])),
    )


def stop(network: Network, workers: Workers, who: Bool[Array, " worker"]) -> Workers:
    """These workers drop whatever they were doing."""
    both = jnp.stack([who, who])
    return workers._replace(
        phase=jnp.where(who, IDLE, workers.phase),
        compute_left_ms=jnp.where(who, jnp.inf, workers.compute_left_ms),
        network=network.order(workers.network, start=jnp.zeros_like(both), cancel=both),
    )


def next_arrival(
    network: Network,
    times: StepTimes,
    workers: Workers,
    now_ms: Array,
    limit_ms: Array,
    local_steps: ArrayLike = 1,
) -> tuple[Workers, Int[Array, ""], Float[Array, ""]]:
    """Run until the server has taken in a gradient: the workers, its sender, the time taken.

    If none has reached the server within `limit_ms`, the run stops there, and the sender is -1.
    """

    def waiting(carry: tuple[Workers, Array, Array]) -> Array:
        workers, elapsed_ms, server_left_ms = carry
        serving = (workers.phase == ARRIVED).any()
        return jnp.where(serving, server_left_ms > 0, elapsed_ms < limit_ms)

    def next_event(carry: tuple[Workers, Array, Array]) -> tuple[Workers, Array, Array]:
        workers, elapsed_ms, server_left_ms = carry
        serving = (workers.phase == ARRIVED).any()
        until_ms = jnp.where(serving, server_left_ms, limit_ms - elapsed_ms)
        until_ms = jnp.minimum(until_ms, workers.compute_left_ms.min())
        state, took_ms, (pulled, pushed) = network.advance(workers.network, until_ms)
        clock_ms = now_ms + elapsed_ms + took_ms
        left_ms = workers.compute_left_ms - took_ms
        computed = left_ms <= 0
        left_ms = jnp.where(pulled, local_steps * times.next_ms(workers.steps, clock_ms), left_ms)
        moved = pulled | computed | pushed
        phase = workers.phase + moved
        starts = computed & (phase == jnp.array([[PULLING], [PUSHING]]))
        entered = moved & (jnp.arange(4)[:, None] == phase)
        workers = Workers(
            phase=phase,
            steps=workers.steps + pulled,
            compute_left_ms=jnp.where(computed, jnp.inf, left_ms),
            entered_ms=jnp.where(entered, clock_ms, workers.entered_ms),
            network=network.order(state, start=starts, cancel=jnp.zeros_like(starts)),
        )
        return workers, elapsed_ms + took_ms, server_left_ms - serving * took_ms

    start = (workers, jnp.zeros((), float), jnp.asarray(times.server_ms, float))
    workers, elapsed_ms, _ = jax.lax.while_loop(waiting, next_event, start)
    sender = jnp.argmin(jnp.where(workers.phase == ARRIVED, workers.entered_ms[ARRIVED], jnp.inf))
    sender = jnp.where((workers.phase == ARRIVED).any(), sender, -1)
    phase = jnp.where(jnp.arange(len(workers.phase)) == sender, IDLE, workers.phase)
    return workers._replace(phase=phase), sender, elapsed_ms
