"""Stage 4, mark: RED on each switch port, and the marks' way back to the senders.

A mark rides behind the data through the rest of its route, and returns through the queues of the
ACK's route. So a sender looks up what was delivered, and how ports were marking, that long ago.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from difffabric.dcqcn.setting import Setting
from difffabric.engine.network import Network, Paths, PerPort, PerSlot, take

_NEVER_BYTES = 1e15
_RAMP = 0.1  # smooth laws see the jump at kmax spread over this share of kmax


class Thresholds(NamedTuple):
    kmin_bytes: PerPort
    kmax_bytes: PerPort
    pmax: PerPort

    @classmethod
    def of(cls, network: Network, setting: Setting) -> "Thresholds":
        """From scalars at host speed, or from arrays with an entry for every port."""

        def in_bytes(kb: Array) -> PerPort:
            scale = network.threshold_scale if jnp.ndim(kb) == 0 else 1
            return jnp.where(network.marks, 1000 * kb * scale, _NEVER_BYTES)

        pmax = jnp.broadcast_to(setting.pmax, network.marks.shape)
        return cls(in_bytes(setting.kmin_kb), in_bytes(setting.kmax_kb), pmax)


class History(NamedTuple):
    """Rings with a row for each recent step."""

    chance: Float[Array, "step port"]
    delivered: Float[Array, "step slot"]  # bytes a microsecond
    lag: Int[Array, " slot"]  # the steps by which feedback was late, last time

    @classmethod
    def empty(cls, network: Network, slots: int) -> "History":
        rows = network.history
        return cls(
            jnp.zeros((rows, network.ports)), jnp.zeros((rows, slots)), jnp.zeros(slots, int)
        )


def chance(thresholds: Thresholds, queue: PerPort, smooth: bool) -> PerPort:
    kmin, kmax, pmax = thresholds
    slope = pmax * jnp.clip((queue - kmin) / jnp.maximum(kmax - kmin, 1), 0, 1)
    above = jnp.clip((queue - kmax) / (_RAMP * kmax + 1), 0, 1) if smooth else queue > kmax
    return slope + above * (1 - slope)


def remember(
    history: History, steps: Int[Array, ""], chance: PerPort, delivered: PerSlot
) -> History:
    row = steps & (len(history.chance) - 1)
    return history._replace(
        chance=history.chance.at[row].set(chance),
        delivered=history.delivered.at[row].set(delivered),
    )


def recall(
    network: Network,
    history: History,
    steps: Int[Array, ""],
    paths: Paths,
    age_us: PerPort,
    return_us: PerSlot,
    smooth: bool,
) -> tuple[History, PerSlot, PerSlot, PerSlot]:
    """The rate at which bytes are acknowledged now, the chance that they were marked, and the
    time that they waited. `return_us` is the feedback's delay outside the data's queues.
    """
    rows, step_us = network.history, network.step_us

    def look(ring: Array, lag: Array, column: Array) -> Array:
        at = ring.at[(steps - lag) & (rows - 1), column]
        return at.get(mode="promise_in_bounds", wrap_negative_indices=False)

    def in_steps(delay_us: Array) -> Array:
        return jnp.minimum(delay_us / step_us, rows - 2)

    # Feedback that is held up stops, and then comes in a burst; it is never heard twice.
    lag = jnp.minimum((in_steps(return_us) + 0.5).astype(int), history.lag + 1)
    acknowledged = look(history.delivered, lag, jnp.arange(len(lag))) * (1 + history.lag - lag)

    unmarked, waited_us = jnp.ones_like(return_us), jnp.zeros_like(return_us)
    for ports in paths.data[:0:-1]:
        late = in_steps(return_us + waited_us)
        if smooth:  # between two rows, so that a delay has a gradient
            row = late.astype(int)
            newer, older = look(history.chance, row, ports), look(history.chance, row + 1, ports)
            unmarked *= 1 - newer - (late - row) * (older - newer)
        else:
            unmarked *= 1 - look(history.chance, (late + 0.5).astype(int), ports)
        waited_us += take(age_us, ports)
    return history._replace(lag=lag), acknowledged, 1 - unmarked, waited_us
