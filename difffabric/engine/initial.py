"""An empty fabric at time 0, and a setting as the step reads it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, UInt32

from difffabric.control.knobs import KNOBS, THRESHOLDS
from difffabric.control.law import RateLaw
from difffabric.control.laws import law_of
from difffabric.control.setting import Setting
from difffabric.engine.clock import Time
from difffabric.engine.delay_line import DelayLine
from difffabric.engine.indexing import take
from difffabric.engine.types import (
    NO_PAGE,
    PAGES,
    Acks,
    Backlog,
    Bounds,
    Control,
    History,
    Ingress,
    Messages,
    Network,
    PartTick,
    Paths,
    PerPort,
    PortQueues,
    Red,
    Senders,
    Stall,
    Stamps,
    State,
    Totals,
    TrunkQueues,
    Waits,
)
from difffabric.errors import InputError

_EVER_US = 1e12
_NEVER_BYTES = 1e15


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
    law, (hops, connections), trunks = law_of(mode, setting), paths.data.shape, network.trunks
    differentiable = law.smooth if differentiable is None else differentiable
    control, count = control_of(network, setting, law, paths), jnp.zeros((), int)
    port, each, row = map(jnp.zeros, (network.ports, connections, (rows, connections)))
    stalls = network.behaviours.stalls_packets and not (law.smooth or differentiable)
    free = take(jnp.maximum(network.buffer_bytes - network.set_aside_bytes, 0), network.peer_switch)
    trunk_queues = None
    if trunks:
        lanes = len(trunks.lanes.port)
        trunk_queues = TrunkQueues(_queues(trunks.count), _backlog(1, lanes), jnp.zeros(lanes))
    return State(
        now=Time(count, jnp.zeros(())),
        tick=count,
        part_tick=PartTick(jnp.zeros(()), jnp.ones((), bool)),
        steps=count,
        calm_us=jnp.full((), _EVER_US, float),
        seed=seed_bits(seed),
        law=law,
        control=control,
        paths=paths,
        rates=law.init(control.parameters, paths.line_mbps),
        senders=Senders(
            each, each, each, each, Bounds(each, each), Stall(each, each) if stalls else None
        ),
        turn=network.speed,
        messages=Messages(
            row.astype(int), row, row, row, each.astype(int), row if trunks else None
        ),
        delivered=each,
        steady=jnp.ones(connections, bool),
        queues=_queues(network.ports),
        backlog=_backlog(hops - 1, connections),
        trunk_queues=trunk_queues,
        ingress=Ingress(port, port, free, port, port > 0),
        acks=Acks(port, each),
        history=_history(network, law, hops - 1, connections),
        peak_bytes=port,
        totals=Totals(*[port] * len(Totals._fields)),
        gradient="exact" if differentiable else None,
    )


def control_of(network: Network, setting: Setting, law: RateLaw, paths: Paths) -> Control:
    """For connections on these paths. Each has its sender's knobs, and its receiver's CNP gap."""
    if setting.groups or setting.nics:
        what = f"thresholds by {setting.by}" if setting.groups else "knobs by NIC"
        raise InputError(f"{what} must go through `per_port` first")
    sender, receiver = paths.data[0], paths.ack[0]
    defaults = {knob.name: jnp.asarray(knob.default, float) for knob in law.knobs}
    setting = jax.tree.map(jnp.asarray, replace(setting, own=defaults | setting.own))
    own = setting
    if names := knobs_by_nic(setting):
        values = take(jnp.stack([setting[name] for name in names]), sender)
        own = setting.replace(**dict(zip(names, values, strict=True)))
    if "min_time_between_cnps" in names:
        own = own.replace(min_time_between_cnps=take(setting.min_time_between_cnps, receiver))
    notified = None
    if (cnps := network.cnps) is not None:
        notified = take(cnps[0], sender) * take(cnps[1], receiver)
    parameters = jax.tree.map(jnp.asarray, law.configure(own, network.behaviours))
    return Control(
        setting, _red(network, setting), parameters, own.window, own.min_time_between_cnps, notified
    )


def knobs_by_nic(setting: Setting) -> list[str]:
    """The knobs that have a value for every port, of which each NIC reads its own."""
    return [k for k in (*KNOBS, *setting.own) if k not in THRESHOLDS and jnp.ndim(setting[k])]


def seed_bits(seed: ArrayLike) -> UInt32[Array, ""]:
    """A whole number as it is, and a JAX key as a number drawn with it."""
    seed = jnp.asarray(seed)
    is_key = jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key) or seed.shape == (2,)
    return jax.random.bits(seed, dtype=jnp.uint32) if is_key else seed.astype(jnp.uint32)


def _red(network: Network, setting: Setting) -> Red:
    """From scalars at host speed, or from arrays with an entry for every port."""

    def in_bytes(kb: Array) -> PerPort:
        scale = network.threshold_scale if jnp.ndim(kb) == 0 else 1
        return jnp.where(network.marks, 1000 * kb * scale, _NEVER_BYTES)

    pmax = jnp.broadcast_to(jnp.where(setting.pmax > 1, 1, setting.pmax), network.marks.shape)
    kmin_bytes = in_bytes(setting.kmin_kb)
    kmin_bytes = jnp.where(kmin_bytes < jnp.max(network.buffer_bytes), kmin_bytes, _NEVER_BYTES)
    return Red(kmin_bytes, in_bytes(setting.kmax_kb), pmax)


def _queues(ports: int) -> PortQueues:
    zero, slot, ring = jnp.zeros(ports), jnp.zeros(ports, int), jnp.zeros(PAGES * ports)
    return PortQueues(zero, zero, zero, ring, ring.astype(int), slot, slot, slot, zero)


def _backlog(hops: int, connections: int) -> Backlog:
    zero, none = jnp.zeros((hops, connections)), jnp.full((hops, connections), NO_PAGE, int)
    return Backlog(zero, zero, zero, jnp.zeros((PAGES + 1) * zero.size), none, none, zero[0])


def _history(network: Network, law: RateLaw, hops: int, connections: int) -> History:
    by_hop = DelayLine.empty(network.delay_levels, network.hop_count)
    own, zero = DelayLine.empty(network.delay_levels, connections), jnp.zeros(connections, int)
    return History(
        now=jnp.zeros((), int),
        marking=by_hop,
        age_us=by_hop,
        stamps=Stamps(by_hop, by_hop) if law.telemetry else None,
        delivered=own,
        burst_bytes=own,
        lag=zero,
        opened=zero,
        waits=Waits(
            jnp.zeros(connections), jnp.zeros((hops, connections), int), jnp.ones(connections)
        ),
    )
