"""The plug for a controller, which changes knobs while traffic runs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from difffabric.control.setting import Setting
from difffabric.errors import InputError
from difffabric.fabric.buffers import BYTES_PER_US_PER_GBPS
from difffabric.pytree import Plug

PerPort = Float[Array, " port"]
_MOST_PERIODS = 1000  # in the two delays together


class Readings(NamedTuple):
    """What the devices report of one period. Ports are in the order of `Result.ports()`, and a
    NIC stands at the port from which it sends.
    """

    time_us: Float[Array, ""]  # at which the period ended
    elapsed_us: Float[Array, ""]  # its length
    setting: Setting  # with which the run began, by port
    gbps: PerPort
    is_nic: Bool[Array, " port"]
    queue_kb: PerPort  # at the period's end
    sent_bytes: PerPort
    marked_bytes: PerPort
    paused_us: PerPort
    cnps: PerPort  # that a NIC received
    rate_mbps: PerPort  # the mean that its law allowed a NIC's busy queue pairs; 0 if none was

    @property
    def load(self) -> PerPort:
        """The share of its speed that a port used."""
        return self.sent_bytes / (self.gbps * BYTES_PER_US_PER_GBPS * self.elapsed_us)

    @property
    def marked(self) -> PerPort:
        """The share of its bytes that it marked."""
        return self.marked_bytes / jnp.maximum(self.sent_bytes, 1000)


class Controller(Plug, ABC):
    """Every `period_us` it is shown readings that are `report_delay_us` old, and its answer acts
    `action_delay_us` later. Until the first does, the run's setting holds.

    It is a pytree, as a `RateLaw` is: attributes that hold arrays are traced and have a gradient.
    """

    period_us: float = 100.0
    report_delay_us: float = 50.0
    action_delay_us: float = 50.0

    def init(self, readings: Readings) -> Any:
        """Its memory at the start, given the readings of an idle fabric."""
        return None

    @abstractmethod
    def act(self, readings: Readings, memory: Any) -> tuple[Mapping[str, ArrayLike], Any]:
        """Values for some knobs, the same ones each time; and the next memory.

        A value is an array by port, of which switches take the thresholds and NICs the other knobs,
        or one number as in a `Setting`. One beyond a knob's range counts as the end of that range.
        """

    @property
    def delay_us(self) -> float:
        return self.report_delay_us + self.action_delay_us


def check_controller(controller: Controller | None, step_us: float) -> None:
    if controller is None:
        return
    if not isinstance(controller, Controller):
        raise InputError(f"give an instance of a subclass of Controller, not {controller!r}")
    for name in ("period_us", "report_delay_us", "action_delay_us"):
        if not (isinstance(value := getattr(controller, name), Real) and 0 <= float(value) < 1e9):
            raise InputError(f"a controller's {name} is a plain number from 0, not {value!r}")
    if controller.period_us < step_us:
        raise InputError(
            f"a controller's period of {controller.period_us:g} us is shorter than the scenario's "
            f"step of {step_us:g} us: lengthen the one, or shorten the other"
        )
    if controller.delay_us > _MOST_PERIODS * controller.period_us:
        raise InputError(f"a controller's delays may together be {_MOST_PERIODS:,} periods at most")
