"""Everything that a run carries from step to step."""

from dataclasses import replace
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, UInt32

from difffabric.control.law import RateLaw
from difffabric.control.modes import law_of as law_of
from difffabric.control.setting import Setting
from difffabric.engine.clock import Time
from difffabric.engine.network import Network, Paths, PerConnection, PerPort, Scalar
from difffabric.engine.stages.acks import Acks
from difffabric.engine.stages.marking import History, Red
from difffabric.engine.stages.messages import Messages, Stage
from difffabric.engine.stages.nic import Senders
from difffabric.engine.stages.pfc import Ingress
from difffabric.engine.stages.queues import ConnectionBacklog, PortQueues, TrunkQueues
from difffabric.engine.stages.telemetry import Stamps
from difffabric.errors import InputError
from difffabric.pytree import Pytree, static

Gradient = Literal["stable", "exact"]
_EVER_US = 1e12


class Control(Pytree):
    """A setting as the step reads it."""

    parameters: Any  # the rate law's
    red: Red
    window: Scalar
    cnp_gap_us: Scalar

    @classmethod
    def of(cls, network: Network, setting: Setting, law: RateLaw) -> Self:
        if setting.groups:
            raise InputError(f"thresholds by {setting.by} must go through `per_port` first")
        defaults = {knob.name: jnp.asarray(knob.default, float) for knob in law.knobs}
        setting = replace(setting, own=defaults | setting.own)
        return cls(
            parameters=jax.tree.map(jnp.asarray, law.configure(setting, network.behaviours)),
            red=Red.of(network, setting),
            window=jnp.asarray(setting.window, float),
            cnp_gap_us=jnp.asarray(setting.min_time_between_cnps, float),
        )


class Totals(Pytree):
    """Sums over the run so far."""

    queue_byte_us: PerPort
    paused_us: PerPort
    sent_bytes: PerPort  # ACKs included
    marked_bytes: PerPort
    data_bytes: PerConnection  # that left the NIC, headers included


class WorkingSet(Pytree):
    """The connections and ports that a step holds, where it does not hold all, in their order."""

    connections: Int[Array, " connection"]
    ports: Int[Array, " port"]


class State(Pytree):
    now: Time
    tick: Int[Array, ""]  # whole ticks of `step_us` since the run began
    fraction: Scalar  # of a tick beyond those; 0 unless a step was cut short
    last_tick: Int[Array, ""]  # at which the step before began
    steps: Int[Array, ""]  # taken so far; fewer than the ticks, since quiet time is jumped over
    calm_us: Scalar  # since more than a trace was queued
    seed: UInt32[Array, ""]
    law: RateLaw
    control: Control
    paths: Paths
    rates: Any  # the rate law's state
    senders: Senders
    messages: Messages
    delivered: PerConnection  # bytes a microsecond, in the last step
    steady: Bool[Array, " connection"]  # it sent in the last step as before, and will again
    acks: Acks
    queues: PortQueues
    backlog: ConnectionBacklog
    trunk_queues: TrunkQueues | None
    ingress: Ingress
    history: History
    stamps: Stamps | None  # for a law that asks for telemetry
    peak_bytes: PerPort
    totals: Totals
    gradient: Gradient | None = static()  # None for a fabric that is not differentiable
    working_set: WorkingSet | None = None

    @property
    def differentiable(self) -> bool:
        return self.gradient is not None

    def at_senders(self, by_nic: Any) -> Any:
        """Knobs that differ from NIC to NIC, for each connection. Scalars stay as they are."""
        nic = self.paths.data[0]
        nic = self.working_set.ports[nic] if self.working_set else nic
        return jax.tree.map(lambda each: each[nic] if each.ndim else each, by_nic)

    @property
    def parameters(self) -> Any:
        by_nic = self.control.window.ndim > 0
        return self.at_senders(self.control.parameters) if by_nic else self.control.parameters

    @property
    def busy(self) -> Bool[Array, " connection"]:
        """The connections that hold a message."""
        return (self.messages.stage != Stage.NONE).any(axis=0)


def seed_bits(seed: ArrayLike) -> UInt32[Array, ""]:
    """A whole number as it is, and a JAX key as a number drawn with it."""
    seed = jnp.asarray(seed)
    is_key = jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key) or seed.shape == (2,)
    return jax.random.bits(seed, dtype=jnp.uint32) if is_key else seed.astype(jnp.uint32)


def init(
    network: Network,
    paths: Paths,
    setting: Setting,
    *,
    seed: ArrayLike = 0,
    mode: str | RateLaw = "sampled",
    differentiable: bool | None = None,
    rows: int = 1,
) -> State:
    """An empty fabric at time 0, with one idle connection for each of the paths.

    A `differentiable` fabric has no jumps in its marking and its pauses; by default, a smooth law
    gets one. `rows` is how many unfinished messages a connection can hold.
    """
    law, (hops, connections) = law_of(mode, setting), paths.data.shape
    control, count = Control.of(network, setting, law), jnp.zeros((), int)
    per_port, per_connection = jnp.zeros(network.ports), jnp.zeros(connections)
    state = State(
        now=Time.of(0.0),
        tick=count,
        fraction=jnp.zeros(()),
        last_tick=count - 1,
        steps=count,
        calm_us=jnp.full((), _EVER_US, float),
        seed=seed_bits(seed),
        law=law,
        control=control,
        paths=paths,
        rates=None,
        senders=Senders.idle(network, connections),
        messages=Messages.none(rows, connections, bool(network.trunks)),
        delivered=per_connection,
        steady=jnp.ones(connections, bool),
        acks=Acks.none(network.ports, connections),
        queues=PortQueues.empty(network.ports),
        backlog=ConnectionBacklog.empty(hops - 1, connections),
        trunk_queues=TrunkQueues.empty(network.trunks) if network.trunks else None,
        ingress=Ingress.empty(network),
        history=History.empty(network, hops - 1, connections),
        stamps=Stamps.empty(network) if law.telemetry else None,
        peak_bytes=per_port,
        totals=Totals(per_port, per_port, per_port, per_port, per_connection),
        gradient="exact" if (law.smooth if differentiable is None else differentiable) else None,
    )
    return state.replace(rates=law.init(state.parameters, paths.line_mbps))
