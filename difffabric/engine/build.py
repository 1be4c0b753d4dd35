"""A scenario as one pytree of arrays, built once. NumPy, on the host."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from difffabric.control.knobs import is_weight
from difffabric.control.nic import Nic
from difffabric.control.setting import Setting
from difffabric.engine import padding
from difffabric.engine.chains import Durations
from difffabric.engine.compiling import to_device
from difffabric.engine.network import network_of, with_trunks
from difffabric.engine.paths import paths_of, with_queues
from difffabric.engine.schedule import schedule_of, with_more_room
from difffabric.engine.slots import slots_for
from difffabric.engine.types import Forwarding, Model, Network, Outcome, Paths, Skipping, Slots
from difffabric.errors import InputError
from difffabric.fabric.buffers import BYTES_PER_US_PER_GBPS, longest_step_us, watchdog_us
from difffabric.fabric.routing import (
    NO_PORT,
    Routes,
    Up,
    ecmp_routes,
    given_ports,
    link_states,
    padded,
)
from difffabric.fabric.topology import Fabric
from difffabric.fabric.trunks import trunks_of
from difffabric.scenario import MAX_TIME_US, Scenario, check_scenario
from difffabric.traffic.graph import NONE, OWN_QUEUE_PAIR, Traffic

_PATIENCE = 50  # a run gives up after this many times the work of its busiest port or longest chain
_LEAST_LIMIT_US = 50_000.0
_MOST_HALVINGS = 6  # of the step, for a switch that would fill within one
_MOST_LINK_STATES = 256
# Few runs need more room, or meet a watchdog, so a model is built with neither, and then `mended`.
LACKS = (Outcome.OVERFLOWED, Outcome.WATCHDOG)

_built: WeakKeyDictionary[Scenario, dict[bool, Model]] = WeakKeyDictionary()


def build(scenario: Scenario, *, pool_scale: int = 1) -> Model:
    """The scenario's arrays. `pool_scale` makes room for so many times the messages in flight."""
    check_scenario(scenario)
    models, x64 = _built.setdefault(scenario, {}), jax.config.read("jax_enable_x64")
    if x64 not in models:
        models[x64] = to_device(on_host(scenario))
    return models[x64] if pool_scale == 1 else enlarged(models[x64], pool_scale)


def stack(scenarios: Sequence[Scenario | Model]) -> Model:
    """The scenarios' models, padded to one size, along a new first axis.

    Padding is idle: a run's figures are as they were, and its arrays by message or by port go on
    with zeros. All must have the same kind of NIC and of routing.
    """
    models = [each if isinstance(each, Model) else build(each) for each in scenarios]
    if not models:
        raise InputError("there is nothing to stack")
    return jax.tree.map(lambda *leaves: np.stack(leaves), *padding.padded(models))


def enlarged(model: Model, scale: int = 4) -> Model:
    return model._replace(schedule=with_more_room(model.schedule, scale))


def mended(model: Model, outcome: int) -> Model:
    """With what a run that ended in one of `LACKS` had need of."""
    if outcome == Outcome.WATCHDOG:
        return model._replace(network=model.network.replace(drops=True))
    return enlarged(model)


def on_host(scenario: Scenario, pooled: bool = True) -> Model:
    """`build`, in NumPy. Unless `pooled`, no lone message ever waits for a connection."""
    fabric, traffic, routes = scenario.fabric, scenario.traffic, route(scenario)
    classes = traffic.class_on(fabric)
    columns = pd.DataFrame(np.column_stack([traffic.queue_pair, classes, routes.data, routes.ack]))
    queue_pair = np.where(_lasting(scenario), columns.groupby(list(columns)).ngroup(), NONE)

    least_share = min((c.share for c in fabric.schedule if c.share > 0), default=1)
    drains = (each.gbps / fabric.host_gbps for each in fabric.slow_receivers if each.gbps > 0)
    least_share = min(least_share, *drains, 1)
    rate = np.append(fabric.port_gbps * BYTES_PER_US_PER_GBPS * scenario.nic.efficiency, np.inf)
    hop_us = traffic.bytes[:, None] / rate[routes.data]
    wires_us = 2 * np.append(fabric.port_delay_us, 0)[routes.data].sum(axis=1)
    wires_us += (scenario.nic.packet_bytes / rate[routes.data]).sum(axis=1)
    times = Durations(
        np.maximum(hop_us.max(axis=1), traffic.paced_us),
        wires_us + scenario.nic.startup_us * traffic.crosses,
    )
    network, forwarding = forward([scenario], [routes])
    limit_us = scenario.limit_us
    if limit_us is None:
        if forwarding and len(fabric.uplinks):  # another path may be slower
            least_share *= fabric.gbps[fabric.uplinks].min() / fabric.gbps[fabric.uplinks].max()
        slow_us = _PATIENCE * times.alone_us / least_share + 2 * scenario.step_us
        stop_us = _longest_stop_us(scenario)
        slow_us += 2 * stop_us * traffic.crosses
        busiest_us = (
            stop_us + np.bincount(routes.data.ravel() + 1, hop_us.ravel()).max() / least_share
        )
        limit_us = (traffic.earliest_start_us(slow_us) + slow_us).max() + _PATIENCE * busiest_us
        limit_us += _LEAST_LIMIT_US + network.change_us[-1]
    schedule = schedule_of(traffic, queue_pair, times, float(network.step_us), pooled)
    if len(fabric.classes) > 1:
        schedule = schedule.replace(traffic_class=np.append(classes, [0]))
    slots: tuple[Slots, ...] = ()
    if forwarding is None:
        slots = slots_for(traffic, schedule, routes, times.alone_us, network)
    hosts: Any = np.asarray(len(fabric.hosts))
    limit: Any = np.asarray(min(limit_us, MAX_TIME_US), float)
    routes, forwarding = jax.tree.map(_with_stand_in, (routes, forwarding))
    return Model(network, schedule, routes, hosts, limit, forwarding, Skipping(working_sets=slots))


def connect(
    fabric: Fabric,
    src: ArrayLike,
    dst: ArrayLike,
    nic: Nic | str = "connectx",
    *,
    ecmp_seed: int = 0,
    step_us: float = 4.0,
    classes: str | Sequence[str] = "",
) -> tuple[Network, Paths]:
    """What `init` takes, for orders of your own: for each pair, a connection on the routes that
    `simulate` gives a message between them. A pair that is repeated takes its next queue pair.
    """
    pairs = Traffic.of(src, dst, 1)
    repeats = pd.Series(pairs.src).groupby(pairs.src << 32 | pairs.dst).cumcount().to_numpy()
    named = np.broadcast_to(np.array(classes, object), len(pairs))
    pairs = pairs.replace(queue_pair=repeats, classes=named)
    scenario = Scenario(fabric, pairs, nic=nic, ecmp_seed=ecmp_seed, step_us=step_us)
    routes = route(scenario)
    network, forwarding = to_device(forward([scenario], [routes]))
    return with_queues(network), _paths_of(network, routes, forwarding, pairs.class_on(fabric))


def per_port(scenario: Scenario, setting: Setting, spelled_out: bool = False) -> Setting:
    """The setting with its thresholds as the engine takes them: one for every port, or scalars for
    the whole fabric, unless they are to be `spelled_out`. So too each knob in which NICs differ.
    """
    setting = scenario.at_nics(scenario.by_class(setting) if spelled_out else setting)
    if spelled_out and (names := [k for k in setting.of_classes if not is_weight(k)]):
        everywhere = np.ones(scenario.fabric.ports + 1)
        setting = setting.replace(**{name: setting[name] * everywhere for name in names})
    if not setting.groups and (setting.by == "port" or not spelled_out):
        return setting
    fabric = scenario.fabric
    index = np.append(scenario.group_of_ports(setting), [0])
    at_host_speed = setting.by in ("fabric", "tier")
    scale = np.append(fabric.port_gbps / fabric.host_gbps, 1) if at_host_speed else 1

    def at_ports(values: Any) -> Any:
        return values[..., index] if setting.groups else values * np.ones(len(index))

    return replace(
        setting,
        kmin_kb=at_ports(setting.kmin_kb) * scale,
        kmax_kb=at_ports(setting.kmax_kb) * scale,
        pmax=at_ports(setting.pmax),
        by="port",
        groups=(),
    )


def route(scenario: Scenario, up: Up | None = None) -> Routes:
    """The ports of each message: along its given path, or by ECMP where it has none or a link of it
    is not `up`; by default, at time 0. Where switches spread packets, one of the data's paths.
    """
    fabric, traffic = scenario.fabric, scenario.traffic
    up = link_states(fabric)[0][0] if up is None else up
    src, dst, lasting = traffic.src, traffic.dst, _lasting(scenario)
    # A new queue pair takes its pair's next UDP port, and so a new hash.
    by_start = np.argsort(traffic.start_us, kind="stable")
    flow = np.empty_like(src)
    flow[by_start] = pd.Series(by_start).groupby((src << 32 | dst)[by_start]).cumcount()
    flow = np.where(lasting, traffic.queue_pair, flow) % 50_000
    keys, back = np.unique(src << 32 | dst << 16 | flow, return_inverse=True)
    flows = keys >> 32, keys >> 16 & 0xFFFF, keys & 0xFFFF
    drawn = ecmp_routes(fabric, *flows, scenario.ecmp_seed, up)

    data_path = traffic.path if fabric.routing == "ecmp" else traffic.path[:, :0]
    given = [(src, data_path, dst), (dst, traffic.ack_path, src)]
    failed = np.append(np.repeat(~up, 2), False)
    hops = max(2, drawn.data.shape[1], *(path.shape[1] + 1 for _, path, _ in given))
    tables = np.full((2, len(traffic), hops), NO_PORT, np.int32)
    for table, ports, (start, path, end) in zip(tables, drawn, given, strict=True):
        table[:, : ports.shape[1]] = ports[back]
        rows = np.flatnonzero((path != NONE).any(axis=1))
        own = padded(given_ports(fabric, start[rows], path[rows], end[rows]), hops)
        kept = ~failed[own].any(axis=1) | failed[table[rows]].any(axis=1)
        table[rows[kept]] = own[kept]
    return Routes(*tables)


def forward(
    scenarios: Sequence[Scenario], routes: Sequence[Routes]
) -> tuple[Network, Forwarding | None]:
    """The network, with its trunks and its links' states, and the forwarding of the messages of
    these scenarios, one after another. They share a fabric, and have these routes at time 0.
    """
    fabric, nic, step_us = scenarios[0].fabric, scenarios[0].nic, scenarios[0].step_us
    halvings = np.ceil(np.log2(step_us / longest_step_us(fabric))).clip(0, _MOST_HALVINGS)
    network = network_of(fabric, nic, step_us / 2**halvings)
    links_up, state = link_states(fabric)
    if len(links_up) == 1 and fabric.routing == "ecmp":
        return network, None
    if len(links_up) > _MOST_LINK_STATES:
        raise InputError(
            f"the schedule has {len(links_up):,} different sets of failed links, and each needs "
            f"routes of its own: the limit is {_MOST_LINK_STATES}"
        )
    tables = [routes, *([route(each, up) for each in scenarios] for up in links_up[1:])]
    hops = max(each.data.shape[1] for table in tables for each in table)
    joined = [np.hstack([padded(np.stack(each), hops) for each in table]) for table in tables]
    data, ack = np.stack(joined, axis=1)
    trunk: Any = None
    dst = np.concatenate([each.traffic.dst for each in scenarios])
    if fabric.routing != "ecmp" and (found := trunks_of(fabric, data, dst, links_up)):
        trunk, adaptive = found.trunk, fabric.routing == "adaptive"
        network = with_trunks(network, found.lanes, hops, adaptive)
    forwarding = Forwarding(data, ack, trunk)
    if any((each != each[0]).any() for each in jax.tree.leaves(forwarding)):
        return network.replace(link_state=state), forwarding
    return network, None if trunk is None else jax.tree.map(lambda each: each[:1], forwarding)


def _longest_stop_us(scenario: Scenario) -> float:
    """For which a message may wait on timers: its sender's, and a PFC watchdog's."""
    watched_us = watchdog_us(scenario.fabric)
    watched_us = watched_us.max(initial=0, where=np.isfinite(watched_us))
    return scenario.fabric.may_drop * (watched_us + scenario.nic.retransmit_timeout_us)


def _lasting(scenario: Scenario) -> np.ndarray:
    """The messages that ride a queue pair which outlives them."""
    traffic = scenario.traffic
    return (
        scenario.nic.lasting_queue_pairs
        & (traffic.queue_pair != OWN_QUEUE_PAIR)
        & (traffic.src != traffic.dst)
    )


def _with_stand_in(ports: np.ndarray) -> np.ndarray:
    return np.insert(ports, ports.shape[-2], NO_PORT, axis=-2)


_paths_of = jax.jit(paths_of)
