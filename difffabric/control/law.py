"""The plug for a rate law: what it is shown, and what it must answer."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from difffabric.control.knobs import Knob
from difffabric.control.nic import Behaviours
from difffabric.control.setting import Setting

PerConnection = Float[Array, " connection"]
_TRACED = "_traced_attributes"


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


class RateLaw(ABC):
    """A congestion control. Its state is a pytree with connections on the last axis, a field
    `rate_mbps` and, if it bounds the unacknowledged bytes, a field `window_bytes`.

    A `smooth` law is differentiable, and by default runs on a differentiable fabric. `knobs` are
    its own, beyond DCQCN's: they live in a `Setting`, and are tuned like the others. A law with
    `telemetry` is shown each hop's load and queue. One with `fresh_rtt` has its round-trip time
    worked out in every step, and not in every fourth. Both make a step dearer. A law is
    `independent` if no connection's rate depends on the others' states, so that idle ones may be
    added to make a scenario one of the usual sizes.

    A law is a pytree. Attributes that hold arrays, such as a Flax module, are traced and have a
    gradient. The others are part of the program, so that a law with other values compiles anew.
    """

    smooth: ClassVar[bool] = True
    knobs: ClassVar[tuple[Knob, ...]] = ()
    telemetry: ClassVar[bool] = False
    fresh_rtt: ClassVar[bool] = False
    independent: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def configure(self, setting: Setting, nic: Behaviours) -> Any:
        """What the other methods are given. Work out here whatever a step does not change."""
        return self.parameters(setting, nic.connectx)

    def parameters(self, setting: Setting, connectx: bool) -> Any:
        """`configure`, for a law that needs to know no more of the NIC than this."""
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

    def __eq__(self, other: object) -> bool:
        (mine, structure), (theirs, like) = map(jax.tree.flatten, (self, other))
        return operator.eq(structure, like) and all(map(np.array_equal, mine, theirs))

    def __hash__(self) -> int:
        return hash((type(self), self._flatten()[1]))

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name != _TRACED)
        return f"{type(self).__qualname__}({', '.join(shown)})"

    def _flatten(self) -> tuple[list[Any], Hashable]:
        attributes = dict(sorted(vars(self).items()))
        # JAX fills a pytree with placeholders, which must count as the arrays that they replace.
        known = attributes.pop(_TRACED, ())
        traced = tuple(
            name for name, each in attributes.items() if name in known or _has_array(each)
        )
        plain = {name: each for name, each in attributes.items() if name not in traced}
        values, structure = jax.tree.flatten(plain)
        return [attributes[name] for name in traced], (traced, structure, tuple(values))

    @classmethod
    def _unflatten(cls, fixed: Any, arrays: Any) -> Self:
        law, (traced, structure, values) = object.__new__(cls), fixed
        vars(law).update(jax.tree.unflatten(structure, values), **{_TRACED: traced})
        vars(law).update(zip(traced, arrays, strict=True))
        return law


def stalled_mbps(state: Any) -> PerConnection | float:
    """A law's state may have this field: a rate that holds, where above 0, in place of its own."""
    return getattr(state, "stalled_mbps", 0.0)


def _has_array(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(value))
