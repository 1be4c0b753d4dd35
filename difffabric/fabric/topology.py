"""A fabric: hosts and switches joined by full-duplex links."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from difffabric.errors import InputError, unknown
from difffabric.fabric import names as naming
from difffabric.fabric.classes import ONE_CLASS, TrafficClass, check_classes
from difffabric.fabric.pfc import Pfc

ROUTINGS = ("ecmp", "spray", "adaptive")
MAX_NODES = 65_536  # a node's id has 16 bits of its address
MAX_LINKS = 1_000_000
MAX_GBPS = 1_000_000
BUFFER_BYTES = 32 * 2**20


class Kind(IntEnum):
    HOST = 0  # sends and receives, never forwards; a GPU with its NIC is one host
    SWITCH = 1
    NVSWITCH = 2  # pauses, but does not mark


@dataclass(frozen=True)
class CapacityChange:
    """From `at_us` on, the links (by index) carry `share` of their rated speed, both ways."""

    at_us: float
    links: tuple[int, ...]
    share: float


@dataclass(frozen=True)
class SlowReceiver:
    """For a time, or throughout, a host takes only `gbps` off each link, and pauses its switch."""

    host: int
    gbps: float
    from_us: float = 0.0
    until_us: float = np.inf

    def __post_init__(self) -> None:
        if not (0 <= self.gbps < np.inf and 0 <= self.from_us < self.until_us):
            raise InputError("a slow receiver needs a rate of 0 or more, and ends after it begins")


@dataclass(frozen=True, eq=False)
class Fabric:
    """Link `i` has two ports: `2i` sends from `ends[i, 0]`, and `2i + 1` from `ends[i, 1]`."""

    kind: Int[np.ndarray, " node"]
    ends: Int[np.ndarray, "link 2"]
    gbps: Float[np.ndarray, " link"]
    delay_us: Float[np.ndarray, " link"]
    buffer_bytes: float = BUFFER_BYTES  # of each switch, or of the largest; see `buffer_shares`
    schedule: tuple[CapacityChange, ...] = ()
    pfc: Pfc = Pfc()  # noqa: RUF009
    names: tuple[str, ...] = ()  # the user's own, for each node; see `node_names`
    interfaces: tuple[str, ...] = ()  # what each port is called on its device, such as `swp7`
    ecn_step_bytes: float = 1  # switches hold their thresholds in multiples of this
    queue_bytes: float | None = None  # a queue's buffer, where thresholds are given as shares of it
    routing: str = "ecmp"  # one of ROUTINGS
    buffer_shares: tuple[float, ...] = ()  # each node's part of `buffer_bytes`, where they differ
    classes: tuple[TrafficClass, ...] = ONE_CLASS  # traffic that names none is in the first
    slow_receivers: tuple[SlowReceiver, ...] = ()

    @classmethod
    def of(
        cls,
        links: Iterable[tuple[int, int, float, float]],
        *,
        switches: Iterable[int] = (),
        nvswitches: Iterable[int] = (),
        buffer_bytes: float = BUFFER_BYTES,
    ) -> Self:
        """A fabric from `(a, b, gbps, delay_us)` rows. Nodes that are no switch are hosts."""
        rows = np.array(list(links), dtype=float).reshape(-1, 4)
        switches, nvswitches = list(switches), list(nvswitches)
        ids = np.concatenate([rows[:, :2].ravel(), switches, nvswitches])
        if not np.all((ids >= 0) & (ids < MAX_NODES) & (ids == np.round(ids))):
            raise InputError(f"node ids must be whole numbers from 0 to {MAX_NODES - 1:,}")
        kind = np.full(int(ids.max(initial=0)) + 1, Kind.HOST, dtype=np.int8)
        kind[switches] = Kind.SWITCH
        kind[nvswitches] = Kind.NVSWITCH
        return cls(kind, rows[:, :2].astype(int), rows[:, 2], rows[:, 3], buffer_bytes)

    def __post_init__(self) -> None:
        if self.routing not in ROUTINGS:
            raise unknown("routing", self.routing, ROUTINGS)
        if not len(self.ends):
            raise InputError("the fabric has no links")
        faults = {
            f"names a node outside 0 to {self.nodes - 1}": (
                (self.ends < 0) | (self.ends >= self.nodes)
            ).any(axis=1),
            "joins a node to itself": self.ends[:, 0] == self.ends[:, 1],
            "needs a speed above 0": ~(self.gbps > 0),
            f"is over the limit of {MAX_GBPS:,} Gb/s: check its unit": self.gbps > MAX_GBPS,
            "needs a delay of 0 or more": ~(np.isfinite(self.delay_us) & (self.delay_us >= 0)),
        }
        for fault, at in faults.items():
            if at.any():
                a, b = self.ends[at.argmax()]
                raise InputError(f"the link from {a} to {b} {fault}")
        if len(self.names) not in (0, self.nodes) or len(self.interfaces) not in (0, self.ports):
            raise InputError("names must be one for each node, and interfaces one for each port")
        if len(self.pfc.by_port) not in (0, self.ports):
            raise InputError("PFC's `by_port` must have one entry for each port")
        if len(self.buffer_shares) not in (0, self.nodes):
            raise InputError("`buffer_shares` must have one entry for each node")
        if self.names:
            naming.check_distinct(self.node_names)
        if not self.is_nic.any():
            raise InputError("the fabric has no host with a link")
        if not 0 < self.buffer_bytes < np.inf:
            raise InputError("a switch's buffer must be above 0 bytes")
        check_classes(self.classes)
        if strays := [each.host for each in self.slow_receivers if each.host not in self.hosts]:
            raise InputError(f"a slow receiver is a host, and node {strays[0]} is none")
        for change in self.schedule:
            if not (change.at_us >= 0 and 0 <= change.share <= 1):
                raise InputError("a capacity change needs a time from 0 and a share from 0 to 1")
            if not all(0 <= link < len(self.ends) for link in change.links):
                raise InputError(
                    f"a capacity change names a link outside 0 to {len(self.ends) - 1}"
                )

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)

    @property
    def nodes(self) -> int:
        return len(self.kind)

    @property
    def ports(self) -> int:
        return 2 * len(self.ends)

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.classes)

    @property
    def is_lossy(self) -> bool:
        return not all(each.lossless for each in self.classes)

    @property
    def may_drop(self) -> bool:
        """In a lossy class, or by a PFC watchdog."""
        return self.is_lossy or any(each.watchdog_us for each in self.pfc.by_port or [self.pfc])

    @cached_property
    def hosts(self) -> Int[np.ndarray, " host"]:
        return np.flatnonzero(self.kind == Kind.HOST)

    @cached_property
    def node_buffer_bytes(self) -> Float[np.ndarray, " node"]:
        return self.buffer_bytes * np.array(self.buffer_shares or np.ones(self.nodes))

    @cached_property
    def port_node(self) -> Int[np.ndarray, " port"]:
        """The node that each port sends from."""
        return self.ends.ravel()

    @cached_property
    def port_peer(self) -> Int[np.ndarray, " port"]:
        """The node that each port sends to."""
        return self.ends[:, ::-1].ravel()

    @cached_property
    def port_gbps(self) -> Float[np.ndarray, " port"]:
        return np.repeat(self.gbps, 2)

    @cached_property
    def port_delay_us(self) -> Float[np.ndarray, " port"]:
        return np.repeat(self.delay_us, 2)

    @cached_property
    def port_names(self) -> list[str]:
        """Ports as settings key them: `33>0` is node 33's towards node 0, `33>0#2` a second."""
        seen: dict[str, int] = {}
        names = []
        for name in map("{}>{}".format, self.port_node, self.port_peer):
            seen[name] = seen.get(name, 0) + 1
            names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
        return names

    @cached_property
    def node_names(self) -> list[str]:
        """The user's own names. A node with none is `host63`, `leaf2`, `spine0` or the like."""
        usual = naming.by_role(self.kind == Kind.NVSWITCH, self.tier)
        return [own or name for own, name in zip(self.names or usual, usual, strict=True)]

    @cached_property
    def device_names(self) -> list[str]:
        """The box that each node is in: a switch's own name, or a host's server.

        A host named `gpu07/mlx5_1` is in `gpu07`. Other hosts that share an NVSwitch are `server3`.
        """
        devices = list(self.node_names)
        nvswitches = np.flatnonzero(self.kind == Kind.NVSWITCH)
        for port in np.flatnonzero(self.is_nic & (self.kind[self.port_peer] == Kind.NVSWITCH)):
            server = np.searchsorted(nvswitches, self.port_peer[port])
            devices[self.port_node[port]] = f"server{server}"
        for host in self.hosts if self.names else ():
            devices[host] = self.names[host].partition("/")[0] or devices[host]
        return devices

    @cached_property
    def port_labels(self) -> list[str]:
        """Ports as people read them: `leaf2>host63`, or `leaf2:swp7>host63` with its interface."""
        names, labels = self.node_names, []
        for port, (node, peer) in enumerate(zip(self.port_node, self.port_peer, strict=True)):
            interface = self.interfaces[port] if self.interfaces else ""
            if interface:
                shown = "" if names[node].endswith(f"/{interface}") else f":{interface}"
                labels.append(f"{names[node]}{shown}>{names[peer]}")
            else:
                _, mark, count = self.port_names[port].partition("#")
                labels.append(f"{names[node]}>{names[peer]}{mark}{count}")
        return labels

    @cached_property
    def is_nic(self) -> Bool[np.ndarray, " port"]:
        return self.kind[self.port_node] == Kind.HOST

    @cached_property
    def marks(self) -> Bool[np.ndarray, " port"]:
        """The ports that have ECN thresholds."""
        return self.kind[self.port_node] == Kind.SWITCH

    @cached_property
    def host_gbps(self) -> float:
        """The commonest NIC speed, NVLink aside. Scalar thresholds are for a port this fast."""
        on_network = self.is_nic & (self.kind[self.port_peer] != Kind.NVSWITCH)
        nics = on_network if on_network.any() else self.is_nic
        speeds, counts = np.unique(self.port_gbps[nics], return_counts=True)
        return float(speeds[counts.argmax()])

    @cached_property
    def tier(self) -> Int[np.ndarray, " node"]:
        """Hops to the nearest host: 0 for hosts, 1 for leaves, 2 for spines."""
        tier = np.where(self.kind == Kind.HOST, 0, self.nodes)
        while True:
            nearer = tier.copy()
            np.minimum.at(nearer, self.port_node, tier[self.port_peer] + 1)
            if (nearer == tier).all():
                return tier
            tier = nearer

    @cached_property
    def uplinks(self) -> Int[np.ndarray, " link"]:
        """The links between two switches."""
        return np.flatnonzero((self.kind[self.ends] == Kind.SWITCH).all(axis=1))

    @cached_property
    def usual_gbps(self) -> Float[np.ndarray, " link"]:
        """Each link's speed, or if that is less, the commonest between the same two tiers."""
        ends = np.column_stack([np.sort(self.tier[self.ends]), self.kind[self.ends].max(axis=1)])
        group, usual = np.unique(ends, axis=0, return_inverse=True)[1], self.gbps.astype(float)
        for alike in (group == each for each in range(group.max() + 1)):
            speeds, counts = np.unique(self.gbps[alike], return_counts=True)
            usual[alike] = np.maximum(usual[alike], speeds[counts == counts.max()].max())
        return usual

    @property
    def has_parallel_links(self) -> bool:
        return len(np.unique(np.sort(self.ends), axis=0)) < len(self.ends)

    def __repr__(self) -> str:
        hosts = len(self.hosts)
        return (
            f"Fabric({hosts:,} hosts at {self.host_gbps:g} Gb/s, {self.nodes - hosts:,} switches "
            f"with {self.buffer_bytes / 2**20:g} MiB, {len(self.ends):,} links)"
        )
