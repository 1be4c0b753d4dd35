"""An empty fabric at time 0, and a setting as the step reads it."""

from dataclasses import replace
from typing import Any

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
    UNLIMITED,
    Acks,
    Backlog,
    Bounds,
    Control,
    History,
    Ingress,
    Losses,
    Messages,
    Network,
    PartTick,
    Paths,
    PerClass,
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
        rates=_first_rates(law, control, paths),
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
        losses=_losses(network, connections) if network.drops else None,
    )


def control_of(network: Network, setting: Setting, law: RateLaw, paths: Paths) -> Control:
    """For connections on these paths. Each has its sender's knobs, and its receiver's CNP gap."""
    if setting.groups or setting.nics:
        what = f"thresholds by {setting.by}" if setting.groups else "knobs by NIC"
        raise InputError(f"{what} must go through `per_port` first")
    sender, receiver = network.port_of(paths.data[0]), network.port_of(paths.ack[0])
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
    red, weights = _red(network, setting), _weights(network, setting)
    return Control(
        setting, red, weights, parameters, own.window, own.min_time_between_cnps, notified
    )


def knobs_by_nic(setting: Setting) -> list[str]:
    """The knobs that have a value for every port, of which each NIC reads its own."""
    return [k for k in (*KNOBS, *setting.own) if k not in THRESHOLDS and jnp.ndim(setting[k])]


def seed_bits(seed: ArrayLike) -> UInt32[Array, ""]:
    """A whole number as it is, and a JAX key as a number drawn with it."""
    seed = jnp.asarray(seed)
    is_key = jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key) or seed.shape == (2,)
    return jax.random.bits(seed, dtype=jnp.uint32) if is_key else seed.astype(jnp.uint32)


def _first_rates(law: RateLaw, control: Control, paths: Paths) -> Any:
    rates = law.init(control.parameters, paths.line_mbps)
    if not hasattr(rates, "rate_mbps"):
        raise InputError(f"{type(law).__name__}.init must return a NamedTuple with `rate_mbps`")
    return rates


def _red(network: Network, setting: Setting) -> Red:
    """From scalars at host speed, or from arrays with an entry for every port."""

    def at_queues(name: str) -> Array:
        """A class has the fabric's thresholds, unless it has its own."""
        scale = network.threshold_scale if KNOBS[name].scales else 1
        values = (
            network.by_queue(setting[name]) if jnp.ndim(setting[name]) else setting[name] * scale
        )
        for place, each in enumerate(network.classes.names if network.classes else ()):
            if (own := setting.of_classes.get(f"{each}.{name}")) is not None:
                is_its = jnp.arange(network.ports) // network.fabric_ports == place
                values = jnp.where(
                    is_its, (network.by_queue(own) if own.ndim else own) * scale, values
                )
        return values

    kmin_bytes, kmax_bytes = (
        jnp.where(network.marks, 1000 * at_queues(name), _NEVER_BYTES) for name in THRESHOLDS[:2]
    )
    pmax = jnp.where((pmax := at_queues("pmax")) > 1, 1, pmax)
    kmin_bytes = jnp.where(kmin_bytes < jnp.max(network.buffer_bytes), kmin_bytes, _NEVER_BYTES)
    return Red(kmin_bytes, kmax_bytes, jnp.broadcast_to(pmax, network.marks.shape))


def _weights(network: Network, setting: Setting) -> PerClass | None:
    if not (classes := network.classes) or network.queues_a_port == 1:
        return None
    usual = zip(classes.names, classes.weight, strict=True)
    weights = [setting.of_classes.get(f"{name}.weight", weight) for name, weight in usual]
    return jnp.stack(weights) * classes.precedence


def _losses(network: Network, connections: int) -> Losses:
    assert network.timeout_us is not None
    each, port = jnp.zeros(connections), jnp.zeros(network.ports)
    due_us = each + network.timeout_us
    return Losses(each, each > 0, due_us, each, each + UNLIMITED, each, port, port > 0)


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
