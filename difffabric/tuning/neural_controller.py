"""A small neural controller, whose weights all ports share, so that it fits any fabric."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from difffabric.array_files import filled, packed, unpacked
from difffabric.control.controller import Controller, PerPort, Readings, check_controller
from difffabric.control.knobs import KNOBS, THRESHOLDS
from difffabric.errors import InputError, at, unknown
from difffabric.fabric.buffers import BYTES_PER_US_PER_GBPS
from difffabric.files import PathLike, read_bytes
from difffabric.tuning.space import squashed, unsquashed
from difffabric.writing import write_bytes

Signals = Float[Array, "port signal"]

STEERABLE = tuple(k for k, knob in KNOBS.items() if knob.search and knob.search[0] > 0)
_SIGNALS = 7
_MOST_WIDTH = 1024


class NeuralController(Controller):
    """Each port's signals go through one network of two hidden layers, beside their running means
    and their means over the busy switch ports and the busy NICs. Its outputs move that port's
    `knobs` from the run's setting, within the ranges that `tune` searches.

    Untrained, it changes nothing. No packet-level run backs it.
    """

    def __init__(
        self,
        knobs: Iterable[str] = STEERABLE,
        *,
        period_us: float = 100,
        report_delay_us: float = 50,
        action_delay_us: float = 50,
        width: int = 32,
        seed: int = 0,
    ) -> None:
        self.knobs = tuple(dict.fromkeys([knobs] if isinstance(knobs, str) else knobs))
        if strays := [name for name in self.knobs if name not in STEERABLE]:
            raise unknown("knob", strays[0], STEERABLE)
        if not (self.knobs and 1 <= width <= _MOST_WIDTH):
            raise InputError(f"a controller needs a knob, and a width from 1 to {_MOST_WIDTH:,}")
        self.period_us, self.width = period_us, width
        self.report_delay_us, self.action_delay_us = report_delay_us, action_delay_us
        check_controller(self, step_us=1e-3)
        rngs = nnx.Rngs(seed)
        self.network = nnx.Sequential(
            nnx.Linear(4 * _SIGNALS + 1, width, rngs=rngs, dot_general=_product),
            jnp.tanh,
            nnx.Linear(width, width, rngs=rngs, dot_general=_product),
            jnp.tanh,
            nnx.Linear(
                width,
                len(self.knobs),
                kernel_init=nnx.initializers.zeros,
                rngs=rngs,
                dot_general=_product,
            ),
        )

    def init(self, readings: Readings) -> Signals:
        return _signals(readings)

    def act(self, readings: Readings, memory: Signals) -> tuple[dict[str, PerPort], Signals]:
        own, is_nic = _signals(readings), readings.is_nic
        busy = jax.lax.stop_gradient(jnp.minimum(10 * readings.load, 1))
        pooled = [
            jnp.broadcast_to((weight[:, None] * own).sum(axis=0) / (weight.sum() + 0.1), own.shape)
            for weight in (busy * ~is_nic, busy * is_nic)
        ]
        pushes = self.network(jnp.hstack([own, memory, *pooled, 2.0 * is_nic[:, None] - 1]))
        knobs = {k: _moved(readings, k, pushes[:, place]) for place, k in enumerate(self.knobs)}
        return knobs, (memory + own) / 2

    def save(self, path: PathLike, force: bool = False) -> None:
        """Write it to a `.safetensors` file."""
        options = {name: getattr(self, name) for name in _OPTIONS}
        write_bytes(path, packed("controller", nnx.state(self.network), options=options), force)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with at(path):
            arrays, about = unpacked("controller", read_bytes(Path(path)))
            try:
                controller = cls(**{name: about["options"][name] for name in _OPTIONS})
            except (KeyError, TypeError):
                raise InputError("this controller's description is damaged") from None
            if not all(np.isfinite(each).all() for each in arrays.values()):
                raise InputError("some weights are not finite; train the controller again")
            nnx.update(controller.network, filled(nnx.state(controller.network), arrays))
        return controller

    def __repr__(self) -> str:
        return f"NeuralController(period_us={self.period_us:g})"


_OPTIONS = ("knobs", "period_us", "report_delay_us", "action_delay_us", "width")


def _signals(readings: Readings) -> Signals:
    """Each is 0 on an idle port, about 1 on a congested one, and the same at any speed."""
    queue_us = 1000 * readings.queue_kb / (readings.gbps * BYTES_PER_US_PER_GBPS)
    share = readings.rate_mbps / (1000 * readings.gbps)
    signals = [
        jnp.log1p(queue_us / 4) / 2,
        readings.load,
        jnp.log1p(20 * readings.marked) / 2,
        2 * readings.paused_us / readings.elapsed_us,
        jnp.log1p(50 * readings.cnps / readings.elapsed_us) / 2,
        jnp.log1p(100 * share) / 3,
        (share > 0) * 1.0,
    ]
    return jnp.stack(signals, axis=1)


def _moved(readings: Readings, name: str, push: PerPort) -> PerPort:
    """The setting's value, pushed along its range on a log scale. The range holds that value."""
    knob, base = KNOBS[name], jnp.maximum(readings.setting[name], KNOBS[name].grid / 2)
    assert knob.search
    low, high = (end * (readings.gbps / 100 if knob.scales else 1) for end in knob.search)
    low, high = jnp.minimum(low, base), jnp.maximum(high, base)
    place = jnp.log(base / low) / jnp.log(high / low)
    moved = base * (high / low) ** (squashed(unsquashed(place) + push) - place)
    return jnp.where(readings.is_nic == (name in THRESHOLDS), readings.setting[name], moved)


def _product(inputs: Array, weights: Array, *_: object, **__: object) -> Array:
    """A matrix product would call a library, and so split the run's one kernel into hundreds."""
    return (inputs[:, :, None] * weights).sum(axis=1)
