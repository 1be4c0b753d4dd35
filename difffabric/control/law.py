"""The plug for a rate law: what it is shown, and what it must answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from difffabric.control.knobs import Knob
from difffabric.control.nic import Behaviours
from difffabric.pytree import Plug

if TYPE_CHECKING:
    from difffabric.control.setting import Setting

PerConnection = Float[Array, " connection"]
Values = dict[str, float]  # where a setting differs from its law's defaults


class Hops(NamedTuple):
    """What the switch ports on a route stamped on its packets. A short route ends in zeros."""

    load: Float[Array, "hop connection"]  # the port's sending rate, as a share of its speed
    queue_us: Float[Array, "hop connection"]  # its queue, as the time that sending it would take


class Feedback(NamedTuple):
    """What each sender learned during one step."""

    elapsed_us: Float[Array, ""]
    packets: PerConnection  # acknowledged; a fraction, since this is a fluid
    marked: PerConnection  # the chance that each of them was marked
    sent_bytes: PerConnection
    rtt_us: PerConnection
    line_mbps: PerConnection
    uniform: PerConnection  # a fresh random number in [0, 1)
    # Of those marks, the share that other senders' CNPs did not silence; see `Nic.cnp_gap`.
    cnp_share: PerConnection | float = 1.0
    nic_port: Int[Array, " connection"] | int = 0  # the port that it sends from
    burst_packets: PerConnection | float = 1.0  # that arrive together, as between two pauses
    packet_bytes: Float[Array, ""] | float = 1000.0  # headers included
    base_rtt_us: PerConnection | float = 1.0  # the `window` knob's bytes, at line rate
    hops: Hops | None = None  # for a law that asks for `telemetry`

    def cnp_chances(self) -> tuple[PerConnection, PerConnection]:
        """How many chances of a CNP the step brought, and the log probability that one passes.

        A burst is too short for two CNPs to act, so it is one chance, taken if any of it is marked.
        """
        log_unmarked = jnp.log(1 - 0.999999 * self.marked * self.cnp_share)
        return self.packets / self.burst_packets, self.burst_packets * log_unmarked


class RateLaw(Plug, ABC):
    """A congestion control. Its state is a pytree with connections on the last axis, a field
    `rate_mbps` and, if it bounds the unacknowledged bytes, a field `window_bytes`.

    A `smooth` law is differentiable, and its gradient is taken on a differentiable fabric.
    `knobs` are
    its own, beyond DCQCN's: they live in a `Setting`, and are tuned like the others. The other
    attributes of the class say what it needs of the engine, and what it can do without.

    A law is a pytree. Attributes that hold arrays, such as a Flax module, are traced and have a
    gradient. The others are part of the program, so that a law with other values compiles anew.
    """

    smooth: ClassVar[bool] = True
    mean_field: ClassVar[bool] = False  # it follows the mean of random marks, so they are blurred
    knobs: ClassVar[tuple[Knob, ...]] = ()
    telemetry: ClassVar[bool] = False  # it is shown each hop's load and queue
    fresh_rtt: ClassVar[bool] = False  # its round trip is worked out every step, not every fourth
    reads_rtt: ClassVar[bool] = True  # otherwise a gradient need not follow the waits in queues
    independent: ClassVar[bool] = False  # no connection's rate depends on another's state
    sleeps: ClassVar[bool] = False  # it is independent, and one long silent step equals many
    knobs_by_nic: ClassVar[bool] = False  # it takes knobs with a value for each connection

    def configure(self, setting: "Setting", nic: Behaviours) -> Any:
        """What the other methods are given. Work out here whatever a step does not change."""
        return setting

    @abstractmethod
    def init(self, parameters: Any, line_mbps: PerConnection) -> Any:
        """The state of new queue pairs."""

    @abstractmethod
    def react(self, parameters: Any, state: Any, feedback: Feedback) -> Any:
        """The state one step later."""

    def steady_us(
        self,
        parameters: Any,
        state: Any,
        line_mbps: PerConnection,
        sending: Bool[Array, " connection"],
    ) -> PerConnection:
        """The longest step that `react` may be given while nothing queues."""
        return jnp.where(state.rate_mbps >= 0.9999 * line_mbps, jnp.inf, 0.0)

    def differentiable_form(self) -> "RateLaw | None":
        """The twin that gives gradients for a law that is not smooth, if it has one."""
        return None


class Law(NamedTuple):
    """A congestion control that a setting can name. Each is one module, listed in `laws.py`."""

    knobs: Mapping[str, Knob]
    forms: Mapping[str, RateLaw]  # by mode
    # Published settings, the usual one first, given the hosts' Gb/s and KB that no queue reaches.
    presets: Callable[[float, float], dict[str, Values]]
    starts: tuple[Values, ...]  # where a search begins; the numbers are for 100 Gb/s hosts
    starts_on_nics: tuple[Values, ...] = ()  # likewise, beside today's thresholds
    header_bytes: float = 0  # that it adds to a packet in HPCC's ns-3 simulator
    ack_bytes: float = 60  # of an ACK there


def usual_thresholds(host_gbps: float) -> Values:
    """Those of HPCC's run script."""
    return {"kmin_kb": 4 * host_gbps, "kmax_kb": 16 * host_gbps, "pmax": 0.2}
