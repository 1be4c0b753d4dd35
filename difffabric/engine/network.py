"""A fabric and its NICs as arrays. Counts are static; every number is traced."""

from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from difffabric.control.nic import Behaviours, Nic
from difffabric.engine import delay_line
from difffabric.engine.clock import Time
from difffabric.engine.indexing import take
from difffabric.engine.indexing import to_device as to_device
from difffabric.engine.routing.trunks import Trunks
from difffabric.errors import InputError
from difffabric.fabric import buffers
from difffabric.fabric.routing import FAR, NO_PORT, Routes, capacity_schedule, ecmp_routes, hops_to
from difffabric.fabric.topology import Fabric, Kind
from difffabric.fabric.trunks import NONE
from difffabric.pytree import Pytree, static

Scalar = Float[Array, ""]
PerPort = Float[Array, " port"]
PerConnection = Float[Array, " connection"]

MBPS_PER_BYTE_PER_US = 8.0
UNLIMITED = 1e12  # bytes a microsecond
_QUEUED_BUFFERS = 8  # the delay lines hold a wait behind this many full buffers, or more


class Network(Pytree):
    """Rates are in bytes a microsecond. After the fabric's ports comes one that pads short routes:
    it is infinitely fast, and takes no time to cross.
    """

    rated: PerPort
    speed: PerPort  # what it really carries at full capacity; ns-3's links run a little fast
    capacity_share: Float[Array, "change port"]
    change_us: Float[Array, " change"]  # when each row of `capacity_share` begins to hold
    delay_us: PerPort
    ack_cost: PerPort  # the bytes of capacity that acknowledging a byte takes
    is_nic: Bool[Array, " port"]
    marks: Bool[Array, " port"]
    threshold_scale: PerPort  # of thresholds given at host speed
    peer_switch: Int[Array, " port"]  # whose buffer a port fills; hosts share one endless entry
    pause_share: PerPort  # of the peer's free buffer, at which the port is paused
    pause_bytes: PerPort  # a static threshold beside that
    headroom_bytes: PerPort  # that the peer keeps for it
    inflow_share: PerPort  # its part in the speed of all ports into the peer
    set_aside_bytes: Float[Array, " switch"]
    resume_bytes: Scalar
    buffer_bytes: Scalar
    efficiency: Scalar
    cnp_delay_us: Scalar
    startup_us: Scalar
    payload_bytes: Scalar
    header_bytes: Scalar
    window_bytes: Scalar  # 0 for each route's own bandwidth-delay product
    window_scales: Bool[Array, ""]
    acks_pass_pause: Bool[Array, ""]
    cnp_gap_per_port: Scalar  # 1 if a receiver keeps the gap between all its CNPs, otherwise 0
    step_us: Scalar
    behaviours: Behaviours = static()
    delay_levels: int = static()
    trunks: Trunks | None = None  # under spraying and adaptive routing
    link_state: Int[Array, " change"] | None = None  # which of its routes a connection then takes

    BY_PORT: ClassVar = (
        *("rated", "speed", "capacity_share", "delay_us", "ack_cost", "is_nic", "marks"),
        *("threshold_scale", "peer_switch", "pause_share", "pause_bytes", "headroom_bytes"),
        "inflow_share",
    )

    @classmethod
    def of(cls, fabric: Fabric, nic: Nic, step_us: float = 4.0) -> Self:
        rated = fabric.port_gbps * buffers.BYTES_PER_US_PER_GBPS
        packet_us, ack_us = nic.packet_bytes / rated, nic.ack_bytes / rated
        if (
            not nic.behaviours.exact_packet_times
        ):  # ns-3 cuts a packet's time down to whole nanoseconds
            packet_us = np.maximum(np.floor(packet_us * 1e3 + 1e-6), 1) / 1e3
            ack_us = np.floor(ack_us * 1e3 + 1e-6) / 1e3
        switches = np.flatnonzero(fabric.kind != Kind.HOST)
        switch_of = np.full(fabric.nodes, len(switches))
        switch_of[switches] = np.arange(len(switches))
        change_us, shares = capacity_schedule(fabric)
        inflow = np.bincount(fabric.port_peer, rated, fabric.nodes)[fabric.port_peer]
        into_switch = fabric.kind[fabric.port_peer] != Kind.HOST
        pause_bytes = np.where(into_switch, fabric.pfc.threshold_bytes or np.inf, np.inf)
        opposite = np.arange(fabric.ports) ^ 1

        def ports(values: np.ndarray, padding: float) -> Array:
            pad = np.full((*values.shape[:-1], 1), padding, values.dtype)
            return to_device(np.concatenate([values, pad], axis=-1))

        return cls(
            rated=ports(rated, UNLIMITED),
            speed=ports(nic.packet_bytes / packet_us, UNLIMITED),
            capacity_share=ports(np.repeat(shares, 2, axis=1), 1),
            change_us=to_device(change_us),
            delay_us=ports(fabric.port_delay_us.astype(float), 0),
            ack_cost=ports(ack_us / packet_us, 0),
            is_nic=ports(fabric.is_nic, False),
            marks=ports(fabric.marks, False),
            threshold_scale=ports(fabric.port_gbps / fabric.host_gbps, 1),
            peer_switch=ports(switch_of[fabric.port_peer], len(switches)),
            pause_share=ports(buffers.pause_share(fabric), 1),
            pause_bytes=ports(pause_bytes.clip(max=1e30), 1e30),
            headroom_bytes=ports(buffers.headroom_bytes(fabric)[opposite].astype(float), 0),
            inflow_share=ports(rated / inflow, 1),
            resume_bytes=to_device(float(fabric.pfc.resume_bytes)),
            set_aside_bytes=to_device(np.append(buffers.set_aside_bytes(fabric)[switches], -1e30)),
            buffer_bytes=to_device(float(fabric.buffer_bytes)),
            efficiency=to_device(float(nic.efficiency)),
            cnp_delay_us=to_device(float(nic.cnp_delay_us)),
            startup_us=to_device(float(nic.startup_us)),
            payload_bytes=to_device(float(nic.payload_bytes)),
            header_bytes=to_device(float(nic.header_bytes)),
            window_bytes=to_device(0.0 if nic.window_per_pair else _largest_window(fabric, nic)),
            window_scales=to_device(nic.window_scales),
            acks_pass_pause=to_device(nic.acks_pass_pause),
            cnp_gap_per_port=to_device(float(nic.cnp_gap == "port")),
            step_us=to_device(float(step_us)),
            behaviours=nic.behaviours,
            delay_levels=_delay_levels(fabric, nic, step_us),
        )

    @property
    def ports(self) -> int:
        return self.rated.shape[-1]

    @property
    def hop_count(self) -> int:
        """Of the things that a route may have as a hop: the ports, and then the trunks."""
        return self.ports + (self.trunks.count if self.trunks else 0)

    @property
    def connectx(self) -> bool:
        return self.behaviours.connectx

    @property
    def packet_bytes(self) -> Scalar:
        return self.payload_bytes + self.header_bytes

    def changes_by(self, now: Time) -> Int[Array, ""] | int:
        changes = self.change_us[1:]
        return (Time.of(changes) - now <= 0).sum() if len(changes) else 0

    def capacity(self, now: Time) -> PerPort:
        return self.speed * self.efficiency * self.capacity_share[self.changes_by(now)]

    def summed_by_hop(self, per_port: PerPort) -> Array:
        """With each trunk's sum."""
        trunks = self.trunks
        return jnp.append(per_port, trunks.sum(trunks.of_ports(per_port))) if trunks else per_port

    def largest_by_hop(self, per_port: PerPort) -> Array:
        """With each trunk's largest."""
        trunks = self.trunks
        return jnp.append(per_port, trunks.max(trunks.of_ports(per_port))) if trunks else per_port

    def wire_bytes(self, payload_bytes: Array) -> Array:
        """A message's size with its packets' headers."""
        packets = jnp.maximum(jnp.ceil(payload_bytes / self.payload_bytes), 1)
        return payload_bytes + packets * self.header_bytes


class Forwarding(NamedTuple):
    """Routes for each state of the links, of which the first is the one at time 0."""

    data: Int[Array, "state message hop"]
    ack: Int[Array, "state message hop"]
    trunk: Int[Array, "state message hop"] | None  # that stands for the data's port, or NONE


class Paths(NamedTuple):
    """Routes with what follows from them, one to a connection or to a message.

    Where switches spread packets, `data` is just one of the paths, and `hops` has them all.
    """

    data: Int[Array, "hop connection"]
    ack: Int[Array, "hop connection"]
    rtt_us: PerConnection  # from a packet's leaving the NIC to its ACK's return, with no queues
    line_mbps: PerConnection
    speedup: PerConnection  # by how much the NIC is faster than rated
    window_bytes: PerConnection
    forward_us: PerConnection  # the part of `rtt_us` in which switches store and forward it
    bottleneck: PerConnection  # the most that its slowest port ever carries
    pause_lag_us: PerConnection  # from a switch's sending a pause to the NIC's last byte there
    trunked: Int[Array, "hop connection"] | None = None  # `data`, with trunks for ports
    by_state: "Paths | None" = None  # all of this for each state of the links, if routes change

    @classmethod
    def of(cls, network: Network, routes: Routes, forwarding: Forwarding | None = None) -> "Paths":
        """`forwarding` takes the place of `routes`, if there is any."""
        if forwarding is None:
            return cls._along(network, *routes, None)
        by_state = jax.vmap(partial(cls._along, network))(*forwarding)
        most = jnp.broadcast_to(by_state.bottleneck.max(axis=0), by_state.bottleneck.shape)
        by_state = by_state._replace(bottleneck=most)
        first = jax.tree.map(lambda each: each[0], by_state)
        return first._replace(by_state=by_state if len(forwarding.data) > 1 else None)

    @classmethod
    def _along(cls, network: Network, data: Any, ack: Any, trunk: Array | None) -> "Paths":
        data, ack = (jnp.where(r == NO_PORT, network.ports - 1, r).T for r in (data, ack))
        hops = data if trunk is None else jnp.where(trunk.T == NONE, data, network.ports + trunk.T)
        packet_us = network.packet_bytes / network.speed
        forward_us = network.largest_by_hop(packet_us)[hops[1:]].sum(0)
        fastest = network.speed * network.efficiency * jnp.maximum(network.capacity_share.max(0), 1)
        rtt_us = (
            network.largest_by_hop(network.delay_us)[hops].sum(0)
            + forward_us
            + (network.delay_us + packet_us * network.ack_cost)[ack].sum(0)
        )
        window_us = (2 * network.delay_us + network.payload_bytes / network.rated)[data].sum(0)
        window = window_us * network.summed_by_hop(network.rated)[hops].min(0)
        window = jnp.where(network.window_bytes > 0, network.window_bytes, window)
        return cls(
            data=data,
            ack=ack,
            rtt_us=rtt_us,
            line_mbps=network.rated[data[0]] * MBPS_PER_BYTE_PER_US,
            speedup=(network.speed / network.rated - 1)[data[0]],
            window_bytes=window * network.packet_bytes / network.payload_bytes,
            forward_us=forward_us,
            bottleneck=network.summed_by_hop(fastest)[hops].min(0),
            pause_lag_us=(2 * network.delay_us + packet_us)[data[0]],
            trunked=None if trunk is None else hops,
        )

    @property
    def hops(self) -> Int[Array, "hop connection"]:
        """The port at each hop, or the trunk, counted on from the last port."""
        return self.data if self.trunked is None else self.trunked

    def at(self, network: Network, now: Time) -> "Paths":
        """The routes over the links that are up at this time."""
        if self.by_state is None or network.link_state is None:
            return self
        state = network.link_state[network.changes_by(now)]
        return jax.tree.map(lambda each: each[state], self.by_state)._replace(
            by_state=self.by_state
        )

    def wires_us(self, network: Network, wire_bytes: Array) -> Array:
        """`rtt_us` for a message's last packet. One that is short and alone is forwarded sooner."""
        return self.rtt_us - self.forward_us * jnp.maximum(1 - wire_bytes / network.packet_bytes, 0)

    def on_wire(self, network: Network) -> Bool[Array, " connection"]:
        """False from a host to itself."""
        return self.data[0] < network.ports - 1

    def renumbered(self, number: Int[Array, " port"]) -> "Paths":
        return self._replace(data=take(number, self.data), ack=take(number, self.ack))

    def take(self, index: Int[Array, " connection"]) -> "Paths":
        return jax.tree.map(lambda each: take(each, index), self)


def _delay_levels(fabric: Fabric, nic: Nic, step_us: float) -> int:
    """Enough for the wires, the CNP's delay and a long wait in queues."""
    wires_us = 16 * fabric.delay_us.max() + nic.cnp_delay_us
    slowest = fabric.port_gbps.min() * buffers.BYTES_PER_US_PER_GBPS
    waits_us = _QUEUED_BUFFERS * fabric.buffer_bytes / slowest
    levels = delay_line.levels_for((wires_us + waits_us) / step_us)
    if wires_us > delay_line.longest_lag(levels) * step_us:
        raise InputError(
            f"feedback may take {wires_us:,.0f} us, which is too long for steps of {step_us:g} us: "
            "shorten the links' or the CNPs' delay, or lengthen the step"
        )
    return levels


def _largest_window(fabric: Fabric, nic: Nic) -> float:
    """The largest bandwidth-delay product among up to 96 hosts, spread over the fabric."""
    hosts = np.unique(np.quantile(fabric.hosts, np.linspace(0, 1, 96), method="nearest"))
    to, start = np.nonzero(hops_to(fabric, hosts)[:, hosts] < FAR)
    route = ecmp_routes(fabric, hosts[start], hosts[to], np.zeros_like(to)).data
    rated = fabric.port_gbps * buffers.BYTES_PER_US_PER_GBPS
    rtt_us = np.append(2 * fabric.port_delay_us + nic.payload_bytes / rated, 0)[route].sum(axis=1)
    return float((rtt_us * np.append(rated, UNLIMITED)[route].min(axis=1)).max())
