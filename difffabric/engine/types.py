"""Every array of the engine: a `Model`, which a run reads, and a `State`, which it carries.

Counts are static, and every number is traced. A field that is None stands for a mechanism that the
scenario does not use, which then adds nothing to the program. Rates are in bytes a microsecond,
unless their names say otherwise.
"""

from enum import IntEnum
from functools import reduce
from operator import add
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from difffabric.control.controller import Controller
from difffabric.control.law import RateLaw
from difffabric.control.nic import Behaviours
from difffabric.control.setting import Setting
from difffabric.engine.clock import Time
from difffabric.engine.delay_line import DelayLine
from difffabric.engine.indexing import segment_max, segment_sum, take
from difffabric.fabric.routing import Routes
from difffabric.pytree import Pytree, static

Scalar = Float[Array, ""]
Count = Int[Array, ""]
PerPort = Float[Array, " port"]
PerSwitch = Float[Array, " switch"]
PerClass = Float[Array, " class"]
PerLane = Float[Array, " lane"]
PerTrunk = Float[Array, " trunk"]
ByHop = Float[Array, " port+trunk"]  # so that a multipath route indexes it as a single path does
PerMessage = Float[Array, " message"]
PerConnection = Float[Array, " connection"]
Connections = Bool[Array, " connection"]
PerHop = Float[Array, "hop connection"]  # a route's switch ports: its hops after the NIC
PerRow = Float[Array, "row connection"]  # a connection's unfinished messages
Gradient = Literal["stable", "exact"]

MBPS_PER_BYTE_PER_US = 8.0
UNLIMITED = 1e12  # bytes, or bytes a microsecond
NEVER_US = 4e9  # later than any run may last
NOT_YET = -1  # as a time's block
TOLERANCE_BYTES = 0.5  # less than this of a message counts as none
PAGES = 64  # of a queue's ring
NO_PAGE = PAGES  # a spare cell beside the ring


# The fabric.


class Lanes(NamedTuple):
    """`fabric/trunks.py` says what trunks and lanes are."""

    port: Int[Array, " lane"]
    trunk: Int[Array, " lane"]
    outlet: Int[Array, " lane"]
    inlet: Int[Array, " lane"]  # the last outlet stands for none
    group: Int[Array, " lane"]
    place: Int[Array, " lane"]
    even: PerLane  # its share if its switch splits evenly


class Trunks(Pytree):
    lanes: Lanes
    sole_outlet: Int[Array, " trunk"]  # of a trunk that leads to one switch; otherwise the last
    choices: tuple[Int[Array, "place group"], ...]  # each hop's groups of ports, padded with NONE
    adaptive: Bool[Array, ""]  # otherwise switches spray
    first_lane: tuple[int, ...] = static()  # of each hop, and then the count
    outlets: int = static()

    @property
    def count(self) -> int:
        return self.sole_outlet.shape[-1]

    def at(self, hop: int) -> tuple[slice, Lanes]:
        """The lanes of one hop."""
        span = slice(*self.first_lane[hop : hop + 2])
        return span, Lanes(*(each[span] for each in self.lanes))

    def sum(self, values: PerLane) -> PerTrunk:
        return segment_sum(self.lanes.trunk, values, self.count)

    def max(self, values: PerLane) -> PerTrunk:
        """Of values that are not negative."""
        return segment_max(self.lanes.trunk, values, self.count)

    def of_ports(self, per_port: Array) -> PerLane:
        return take(per_port, self.lanes.port)

    def max_over_hops(self, by_hop: ByHop) -> Array:
        """For each port, the largest value of itself and of the trunks that it is in."""
        per_port, per_trunk = by_hop[: -self.count], by_hop[-self.count :]
        return per_port.at[self.lanes.port].max(take(per_trunk, self.lanes.trunk))


class Classes(Pytree):
    weight: PerClass
    precedence: PerClass  # 1; or for a strict class, a factor that outweighs all later classes
    drop_share: PerClass  # 0 for a lossless class
    pause_share: PerClass  # 0 for each port's own
    names: tuple[str, ...] = static()


class Network(Pytree):
    """After the fabric's ports comes one that pads short routes: it is infinitely fast, and takes
    no time to cross. After the switches comes one endless buffer, which stands for all hosts.

    A step takes the network that `paths.with_queues` gives, whose ports are the fabric's once for
    each class: all those of the first class, then all those of the second, and so on.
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
    peer_switch: Int[Array, " port"]  # whose buffer a port fills
    pause_share: PerPort  # of the peer's free buffer, at which the port is paused
    pause_bytes: PerPort  # a static threshold beside that
    headroom_bytes: PerPort  # that the peer keeps for it
    inflow_share: PerPort  # its part in the speed of all ports into the peer
    buffer_bytes: PerSwitch  # or one number for all
    set_aside_bytes: PerSwitch
    resume_bytes: Scalar
    efficiency: Scalar
    cnp_delay_us: Scalar
    startup_us: Scalar
    payload_bytes: Scalar
    header_bytes: Scalar
    window_bytes: Scalar  # 0 for each route's own bandwidth-delay product
    window_scales: Bool[Array, ""]
    acks_pass_pause: Bool[Array, ""]
    step_us: Scalar
    behaviours: Behaviours = static()
    delay_levels: int = static()
    cnp_gap_per_port: Scalar | None = None  # 1 if a receiver keeps the gap between all its CNPs
    watchdog_us: PerPort | None = None  # the longest that its switch lets it stay paused
    drain: Float[Array, "change port"] | None = None  # the most that a slow receiver takes
    classes: Classes | None = None  # unless there is just one, and that is lossless
    queues_a_port: int = static(default=1)  # the classes, once it is by queue
    switch: Int[Array, " port"] | None = None  # whose buffer holds its queue, if a class is lossy
    timeout_us: Scalar | None = None  # after which a sender sends again, if anything may be dropped
    selective: bool = static(default=False)  # otherwise senders go back N
    drops: bool = static(default=False)  # a class is lossy, or a watchdog has been seen to act
    cnps: Float[Array, "2 port"] | None = None  # 0 where a NIC heeds none, and where it sends none
    trunks: Trunks | None = None  # under spraying and adaptive routing
    link_state: Int[Array, " change"] | None = None  # which of its routes a connection then takes

    BY_PORT: ClassVar = (
        *("rated", "speed", "capacity_share", "delay_us", "ack_cost", "is_nic", "marks"),
        *("threshold_scale", "peer_switch", "pause_share", "pause_bytes", "headroom_bytes"),
        *("inflow_share", "cnps", "watchdog_us", "drain", "switch"),
    )
    BY_SWITCH: ClassVar = ("buffer_bytes", "set_aside_bytes")

    @property
    def ports(self) -> int:
        return self.rated.shape[-1]

    @property
    def switches(self) -> int:
        return self.set_aside_bytes.shape[-1]

    @property
    def hop_count(self) -> int:
        """Of the things that a route may have as a hop: the ports, and then the trunks."""
        return self.ports + (self.trunks.count if self.trunks else 0)

    @property
    def fabric_ports(self) -> int:
        """With the one that pads."""
        return self.ports // self.queues_a_port

    @property
    def is_lossy(self) -> Bool[Array, " port"] | None:
        if self.switch is None or not self.classes:
            return None
        return self.of_class(self.classes.drop_share > 0)

    def by_class(self, by_queue: Array) -> Array:
        return by_queue.reshape(*by_queue.shape[:-1], self.queues_a_port, -1)

    def by_port(self, by_queue: Array) -> Array:
        """The sum over each port's classes."""
        return by_queue if self.queues_a_port == 1 else reduce(add, self.by_class(by_queue))

    def by_queue(self, by_port: Array) -> Array:
        """Each port's value, for all its classes."""
        return by_port if self.queues_a_port == 1 else jnp.tile(by_port, self.queues_a_port)

    def of_class(self, by_class: PerClass) -> PerPort:
        return jnp.repeat(by_class, self.fabric_ports)

    def port_of(self, queue: Array) -> Array:
        return queue if self.queues_a_port == 1 else queue % self.fabric_ports

    @property
    def packet_bytes(self) -> Scalar:
        return self.payload_bytes + self.header_bytes

    def changes_by(self, now: Time) -> Count | int:
        changes = self.change_us[1:]
        return (Time.of(changes) - now <= 0).sum() if len(changes) else 0

    def capacity(self, now: Time) -> PerPort:
        return self.speed * self.efficiency * self.capacity_share[self.changes_by(now)]

    def drain_bytes(self, now: Time, dt: Scalar) -> PerPort | float:
        return UNLIMITED if self.drain is None else self.drain[self.changes_by(now)] * dt

    def wire_bytes(self, payload_bytes: Array) -> Array:
        """A message's size with its packets' headers."""
        packets = jnp.round(payload_bytes / self.payload_bytes)  # a GPU's quotient is not exact
        packets += packets * self.payload_bytes < payload_bytes
        return payload_bytes + jnp.maximum(packets, 1) * self.header_bytes

    def on_ports(self, ports: Int[Array, " port"]) -> Self:
        """With only these of its ports."""
        by_port = {name: getattr(self, name) for name in self.BY_PORT}
        return self.replace(**jax.tree.map(lambda each: each[..., ports], by_port))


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
    slowest: PerConnection  # what its slowest port carries at full capacity
    bottleneck: PerConnection  # the most that it ever carries, which a schedule may raise
    pause_lag_us: PerConnection  # from a switch's sending a pause to the NIC's last byte there
    trunked: Int[Array, "hop connection"] | None = None  # `data`, with trunks for ports
    by_state: "Paths | None" = None  # all of this for each state of the links, if routes change

    @property
    def hops(self) -> Int[Array, "hop connection"]:
        """The port at each hop, or the trunk, counted on from the last port."""
        return self.data if self.trunked is None else self.trunked

    def wires_us(self, network: Network, wire_bytes: Array) -> Array:
        """`rtt_us` for a message's last packet. One that is short and alone is forwarded sooner."""
        return self.rtt_us - self.forward_us * jnp.maximum(1 - wire_bytes / network.packet_bytes, 0)

    def on_wire(self, network: Network) -> Connections:
        """False from a host to itself."""
        return self.data[0] < network.ports - 1

    def take(self, index: Int[Array, " connection"]) -> "Paths":
        return jax.tree.map(lambda each: take(each, index), self)


# The traffic.


class Bounds(NamedTuple):
    """What an application asks of a message's pace. Both are of payload, and 0 for none."""

    window_bytes: Array  # the most that may be unacknowledged
    fixed_gbps: Array  # a rate that no law and no window holds back


class Schedule(Pytree):
    """A message graph, with its messages laid on connections. A gate is a set of messages that
    others wait for, and each of its members feeds it.

    The last message, the last gate and the last feed are stand-ins for none.
    """

    bytes: PerMessage
    start_us: PerMessage
    start_residual_us: PerMessage  # what `start_us` lost to rounding
    gap_us: PerMessage
    slack_us: PerMessage  # from its finish to the earliest start of anything that waits for it
    gate: Int[Array, " message"]  # that it waits for
    first_feed: Int[Array, " message"]
    feed_count: Int[Array, " message"]
    fresh: Bool[Array, " message"]  # it opens a queue pair
    turn: Int[Array, " message"]  # its place in an order that has each after all it waits for
    connection: Int[Array, " message"]  # that carries it, unless it is in the pool
    sequence: Int[Array, " message"]  # each connection's chain in turn, then the pool by start
    bounds: Bounds | None  # by message
    traffic_class: Int[Array, " message"] | None  # if the fabric has several
    feed_message: Int[Array, " feed"]  # in the order of their turns
    feed_gate: Int[Array, " feed"]
    gate_size: Int[Array, " gate"]
    begin: Int[Array, " connection"]  # where its chain lies in the sequence
    end: Int[Array, " connection"]
    first: Int[Array, " connection"]  # its first message
    count: Count  # of messages; fewer than the arrays hold if they are padded
    most_rows: Count  # that any queue pair could use
    rows: int = static()  # the unfinished messages that a connection can hold
    most_feeds: int = static()  # of one message; 0 if none waits for another
    has_pool: bool = static()
    reopens: bool = static()  # some connection carries one queue pair after another
    sequenced: bool = static()  # false if each connection carries one message, posted at the outset

    BY_MESSAGE: ClassVar = (
        *("bytes", "start_us", "start_residual_us", "gap_us", "slack_us", "gate", "first_feed"),
        *("feed_count", "fresh", "turn", "connection", "sequence", "bounds", "traffic_class"),
    )
    BY_GATE: ClassVar = ("gate_size",)
    BY_FEED: ClassVar = ("feed_message", "feed_gate")
    BY_CONNECTION: ClassVar = ("begin", "end", "first")

    @property
    def messages(self) -> int:
        """Also the index of the stand-in."""
        return self.bytes.shape[-1] - 1

    @property
    def connections(self) -> int:
        return self.first.shape[-1]


class Slots(NamedTuple):
    """The size of a working set."""

    connections: int
    ports: int


class Skipping(Pytree):
    """What a run leaves out."""

    quiet_time: bool = static(default=True)
    working_sets: tuple[Slots, ...] = static(default=())  # each within the one before


class Origin(NamedTuple):
    """How a model that was narrowed or padded lies in its scenario. Only the host reads it."""

    port: Int[Array, " port"]  # the fabric's, or the count of those for padding
    connections: Count


class Model(NamedTuple):
    """Any of its numbers can be changed or batched, and nothing compiles again."""

    network: Network
    schedule: Schedule
    routes: Routes  # of each message, and of the schedule's stand-in, at time 0
    hosts: Count
    limit_us: Scalar
    forwarding: Forwarding | None = None  # for `routes`, where packets spread or routes change
    skipping: Skipping = Skipping()
    origin: Origin | None = None


# The state.


class Red(Pytree):
    """Each port's ECN thresholds."""

    kmin_bytes: PerPort
    kmax_bytes: PerPort
    pmax: PerPort


class Control(Pytree):
    """A setting as the step reads it. The last four are by connection where NICs differ."""

    setting: Setting  # with scalars, or with a value for every port
    red: Red
    weights: PerClass | None  # where classes share ports
    parameters: Any  # the rate law's
    window: Array
    cnp_gap_us: Array
    notified: Array | None  # 0 where DCQCN is turned off at either end


class Stall(Pytree):
    """On a NIC that `stalls_packets`."""

    wait_us: PerConnection  # until the next packet may be sent
    rate_mbps: PerConnection  # if that wait is long, the rate that set it; otherwise 0


class Senders(Pytree):
    """A connection is one stream of bytes, headers included. Two places in it are kept here."""

    posted_bytes: PerConnection  # the end of its last message
    sent_bytes: PerConnection  # how far the NIC has come
    wait_us: PerConnection  # until the bytes between the two may begin to leave
    rate: PerConnection  # in the last step
    bounds: Bounds | None  # of its last message
    stall: Stall | None
    goes_on: Connections | None = None  # its next message waits for it alone; for a gradient

    @property
    def waiting_bytes(self) -> PerConnection:
        return self.posted_bytes - self.sent_bytes

    def active_us(self, dt: Scalar) -> PerConnection:
        """For how much of the coming step each connection may send."""
        return jnp.where(self.waiting_bytes > 0, jnp.maximum(dt - self.wait_us, 0), 0)


class Stage(IntEnum):
    NONE = 0
    SENDING = 1  # some of its bytes wait at the NIC or in a queue
    ACK_QUEUED = 2  # all are delivered; `clock_us` is the time since
    ON_WIRES = 3  # only the wires' delay is left; `clock_us` is the time to go


class Messages(Pytree):
    """A connection holds its unfinished messages in a few rows, which it fills in turn."""

    stage: Int[Array, "row connection"]
    end_bytes: PerRow  # its end in the connection's stream
    clock_us: PerRow  # while SENDING: until it could be delivered, were the fabric its own
    wires_us: PerRow  # its last packet's round trip, with no queues
    next_row: Int[Array, " connection"]
    trunks_us: PerRow | None  # how long its last byte waited in trunks


class PortQueues(Pytree):
    """Each port's bytes, ACKs included, in the pages that `stages/queues.py` describes."""

    head: PerPort
    closed: PerPort
    tail: PerPort
    ring: Float[Array, " page*port"]
    ring_tick: Int[Array, " page*port"]  # when each page closed
    head_tick: Int[Array, " port"]
    first: Int[Array, " port"]  # the slot of the page after the head
    last: Int[Array, " port"]  # where the tail will go
    age_us: PerPort  # how long the bytes now leaving have waited

    @property
    def bytes(self) -> PerPort:
        return self.head + self.closed + self.tail

    def without(self, gone: Bool[Array, " port"]) -> Self:
        cleared = ("head", "closed", "tail", "age_us")
        return self.replace(
            first=jnp.where(gone, self.last, self.first),
            **{name: jnp.where(gone, 0, getattr(self, name)) for name in cleared},
        )


class Backlog(Pytree):
    """Each connection's part in the pages of each port on its route."""

    head: PerHop
    closed: PerHop
    tail: PerHop
    ring: Float[Array, " page*hop*connection"]
    # The closed pages from `first` to `last` hold its bytes. Other cells are stale.
    first: Int[Array, "hop connection"]
    last: Int[Array, "hop connection"]
    total_bytes: PerConnection

    @property
    def bytes(self) -> PerHop:
        return self.head + self.closed + self.tail

    def without(self, gone: Array) -> Self:
        """With no bytes for these connections, or at these of their hops."""
        by_hop = gone.ndim == 2
        left = jnp.where(gone, 0, self.bytes if by_hop else self.total_bytes)
        return self.replace(
            head=jnp.where(gone, 0, self.head),
            closed=jnp.where(gone, 0, self.closed),
            tail=jnp.where(gone, 0, self.tail),
            first=jnp.where(gone, NO_PAGE, self.first),
            total_bytes=left.sum(axis=0) if by_hop else left,
        )


class TrunkQueues(Pytree):
    order: PortQueues  # each trunk's bytes, in the order in which they began to wait
    lanes: Backlog  # the same bytes, by the port at which they wait
    held: PerLane  # of the bytes that have left a lane, those in the next switch


class Ingress(Pytree):
    """For PFC: the bytes of each port that its peer holds."""

    held: PerPort
    shared: PerPort  # those in the shared pool; the rest are in the port's reserve or headroom
    free: PerPort  # of the peer's shared pool
    drain: PerPort  # the rate at which they left in the last step
    paused: Bool[Array, " port"]


class Losses(Pytree):
    """What each connection has lost, and what it knows of that."""

    missing_bytes: PerConnection  # sent in vain, less the stale ones that are still in the fabric
    has_gap: Connections  # the receiver lacks a packet, which only a NACK or a timeout will bring
    due_us: PerConnection  # until the sender acts on that
    # Under go-back-N alone:
    stale_bytes: PerConnection  # in the fabric since before the sender went back
    before_gap_bytes: PerConnection  # that will arrive before the gap; less than 0 once it is past
    awaited_bytes: PerConnection  # of the packet that a NACK has asked for
    dropped_bytes: PerPort  # so far
    discarding: Bool[Array, " port"]  # by its watchdog, until the pause ends

    BY_CONNECTION: ClassVar = (
        *("missing_bytes", "has_gap", "due_us", "stale_bytes", "before_gap_bytes", "awaited_bytes"),
    )

    def without(self, gone: Connections) -> Self:
        names = ("missing_bytes", "stale_bytes", "awaited_bytes")
        return self.replace(
            **{name: jnp.where(gone, 0, getattr(self, name)) for name in names},
            has_gap=self.has_gap & ~gone,
            before_gap_bytes=jnp.where(gone, UNLIMITED, self.before_gap_bytes),
        )


class Acks(Pytree):
    load: PerPort
    wait_us: PerConnection  # that the ACKs now coming home spent in queues


class Waits(Pytree):
    """How the data that is now being acknowledged came through the fabric."""

    total_us: PerConnection  # in its queues
    mark_lag: Int[Array, "hop connection"]  # the ticks since it left each switch port
    burst_packets: PerConnection  # in which it was sent


class Stamps(Pytree):
    """What each port has stamped on its packets, and then each trunk's mean."""

    load: DelayLine
    queue_us: DelayLine


class History(Pytree):
    """The past that feedback is read from."""

    now: Count  # the row last written: it counts ticks, but a jump as one
    marking: DelayLine  # each port's marking probability, and then each trunk's mean
    age_us: DelayLine  # how long the bytes that left each port had waited
    stamps: Stamps | None  # for a law that asks for telemetry
    delivered: DelayLine  # each connection's rate
    burst_bytes: DelayLine  # that each connection sent between two pauses
    lag: Int[Array, " connection"]  # the ticks from a delivery to its feedback, last time
    opened: Int[Array, " connection"]  # the row in which its queue pair was opened
    waits: Waits


class Totals(NamedTuple):
    """Each port's sums over time."""

    queue_byte_us: PerPort
    paused_us: PerPort
    sent_bytes: PerPort  # ACKs included
    marked_bytes: PerPort
    data_bytes: PerPort  # that a NIC sent, headers included


class Counters(NamedTuple):
    """Each port's sums since they were last read."""

    sent_bytes: PerPort
    marked_bytes: PerPort
    paused_us: PerPort
    cnps: PerPort  # that a NIC received
    rate_mbps_us: PerPort  # over a NIC's busy queue pairs
    busy_us: PerPort  # likewise

    @classmethod
    def zero(cls, network: Network) -> "Counters":
        return cls(*[jnp.zeros(network.ports)] * len(cls._fields))


class PartTick(Pytree):
    """Where a step may be cut short."""

    fraction: Scalar  # of a tick, beyond the whole ones
    is_new: Bool[Array, ""]  # the coming step is the first to begin in its tick


class WorkingSet(Pytree):
    """The connections and ports that a step holds, where it does not hold all, in their order."""

    connections: Int[Array, " connection"]
    ports: Int[Array, " port"]


class State(Pytree):
    now: Time
    tick: Count  # whole ticks of `step_us` since the run began
    part_tick: PartTick | None
    steps: Count  # taken so far; fewer than the ticks, since quiet time is jumped over
    calm_us: Scalar  # since more than a trace was queued
    seed: UInt32[Array, ""]
    law: RateLaw
    control: Control
    paths: Paths
    rates: Any  # the rate law's state
    senders: Senders
    turn: PerPort  # the rate that waiting for its turn at the NIC would leave a connection
    messages: Messages
    delivered: PerConnection  # its rate out of the last port, in the last step
    steady: Connections  # it sent in the last step as before, and will again
    queues: PortQueues
    backlog: Backlog
    trunk_queues: TrunkQueues | None
    ingress: Ingress
    acks: Acks
    history: History
    peak_bytes: PerPort
    totals: Totals
    gradient: Gradient | None = static()  # None for a fabric that is not differentiable
    working_set: WorkingSet | None = None
    losses: Losses | None = None  # where the network drops
    counters: Counters | None = None  # where a controller or a parameter server reads them

    @property
    def differentiable(self) -> bool:
        return self.gradient is not None

    @property
    def busy(self) -> Connections:
        """The connections that hold a message."""
        return (self.messages.stage != Stage.NONE).any(axis=0)

    @property
    def undelivered_bytes(self) -> PerRow:
        """Of each message and those before it."""
        owed = self.messages.end_bytes - self.senders.sent_bytes + self.backlog.total_bytes
        return owed + (self.losses.missing_bytes + self.losses.has_gap) if self.losses else owed


# What one stage of a step hands to the next.


class Budget(Pytree):
    """How many bytes each port may send in this step."""

    dt: Scalar  # the step's length, in microseconds
    capacity: PerPort  # the bytes that the link could carry in that time
    allowance: PerPort  # the bytes that PFC lets it send
    ack_bytes: PerPort  # what ACKs take of the capacity
    usable: PerPort  # the capacity, less the time before its first data can arrive
    idle_us: PerPort  # that time


class Sent(Pytree):
    """What left the NICs."""

    bytes: PerConnection
    ran_dry: Connections  # the last byte that was waiting is among them
    begin_us: PerConnection  # when the first of them left, from the start of the step
    rate: PerConnection  # from then on
    burst_bytes: PerConnection  # that it sends between two pauses; 0 if it is not paused
    port_bytes: PerPort
    open_share: PerPort  # of the time, in which no pause held the NIC back


class Passage(Pytree):
    """The bytes on their way through the trunks."""

    trunks: Trunks
    left: PerLane  # old bytes that were served, and new ones that did not queue
    stayed: PerLane
    trunk_stayed: PerTrunk


class Drops(Pytree):
    bytes: PerHop
    kept_bytes: PerHop  # the other new ones that joined the queue
    share: PerHop  # of all that arrived at the hop
    port_bytes: PerPort


class Departures(Pytree):
    """What left the ports."""

    delivered: PerConnection  # bytes that left the last port
    port_bytes: PerPort  # ACKs included
    service: PerPort  # the bytes that each port could have sent
    queue_before: PerPort
    queue_after: PerPort
    passage: Passage | None
    drops: Drops | None

    @property
    def mean_queue(self) -> PerPort:
        return (self.queue_before + self.queue_after) / 2


class Echo(Pytree):
    """The ACKs and ECN marks that reach each sender."""

    acknowledged: PerConnection  # as a rate
    marked: PerConnection  # the probability that they were marked; 0 where DCQCN is turned off
    rtt_us: PerConnection


class Finished(NamedTuple):
    """The connections whose messages end by the end of the next step. They are free at once, so
    that what waits for them can start on time.
    """

    slots: Bool[Array, "*row connection"]
    after_us: Float[Array, "*row connection"]  # when they end, from now

    @classmethod
    def none(cls, state: State) -> "Finished":
        zero = jnp.zeros_like(state.messages.clock_us)
        return cls.of_rows(zero > 0, zero)

    @classmethod
    def of_rows(cls, ends: Bool[Array, "row connection"], after_us: PerRow) -> "Finished":
        """With one row, there is no axis for it."""
        return cls(ends[0], after_us[0]) if len(ends) == 1 else cls(ends, after_us)


# What a whole run carries beside the state.


class Chains(Pytree):
    """How far each connection has come through its chain of messages."""

    cursor: Int[Array, " connection"]  # the place of its next message in the sequence
    end: Int[Array, " connection"]
    dry_us: PerConnection  # since it last had bytes waiting
    stalled_us: PerConnection  # in all, for want of a row
    message: Int[Array, "row connection"]
    slack_us: PerRow
    lead_us: PerRow  # a message that crosses no link is reported this long before it ends


class Progress(Pytree):
    """How far a run has come through its graph of messages."""

    chains: Chains
    finished: Finished  # in the last step
    missing: Int[Array, " gate"]  # of the messages that it waits for
    opened: Time  # of each gate: the last finish so far
    pool_cursor: Count
    overflowed: Bool[Array, ""]  # a message of the pool found no connection in time
    due: Time  # when a message that waits only for the clock may next be sent
    unfinished: Count
    start: Time  # of each message
    finish: Time
    behind: Bool[Array, " message"] | None  # it was posted behind unsent bytes; for a gradient


class LastBytes(Pytree):
    """For the stable gradient of each message's finish."""

    count: PerRow  # 0 until the message's first step
    timed_share: PerRow  # of those, the share that arrived before its last step
    shift_us: PerRow  # 0, with the gradient of their arrival times


class Steering(Pytree):
    """A controller, and its answers on their way to the devices."""

    controller: Controller
    memory: Any
    setting: Setting  # with which the run began
    answers: dict[str, Float[Array, "place *port"]]  # by knob, in a ring
    answered: Count
    applied: Count
    last_reading: Time
    next_reading: Time
    next_action: Time


class Series(NamedTuple):
    """Means over the row's stretch of time, which ends at `time_us`."""

    time_us: Float[Array, " row"]
    queue_kb: Float[Array, "row port"]
    paused: Float[Array, "row port"]  # the share of the time
    gbps: Float[Array, "row port"]
    rate_gbps: Float[Array, "row connection"]  # what the rate law allows; 0 while it is idle
    covered_us: Float[Array, " row"]  # by the steps that ended in the row
    knobs: dict[str, Float[Array, "row port"]]  # those that a controller set


class Outcome(IntEnum):
    RUNNING = 0
    FINISHED = 1
    DEADLOCKED = 2
    OUT_OF_TIME = 3
    OVERFLOWED = 4  # more messages were in flight than the run had room for
    INVALID = 5
    STRANDED = 6  # the links leave no message that remains a way to finish
    WATCHDOG = 7  # a switch began to discard, in a network that was built not to drop


class Run(Pytree):
    state: State
    progress: Progress | None  # of a schedule that is sequenced
    finish: Time | None  # of each connection's one message, in a schedule that is not
    totals: Float[Array, "total port"]  # of the chunks so far; the state has this chunk's
    lost: Float[Array, "total port"]  # what those lost to rounding
    outcome: Count
    series: Series | None
    last_bytes: LastBytes | None
    stuck_us: PerPort | None  # under a watchdog: for how long a switch's port has been paused
    steering: Steering | None
