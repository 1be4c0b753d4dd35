"""A NIC: its packets, its delays and its named behaviours. A profile is a preset of these."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self, get_args

from difffabric.control.knobs import KNOBS
from difffabric.errors import InputError, unknown

CnpGap = Literal["queue-pair", "port"]
Recovery = Literal["go-back-n", "selective"]
_CARD = (
    r"((nvidia|mellanox)[-_ ]?)?((connect-?x|cx)[-_ ]?(?P<generation>[3-9]|1\d)"
    r"|(bluefield|bf)([-_ ]?[2-9])?)([-_ ]?(dx|lx|ex|en|pro|vpi|supernic))*"
)


class Behaviours(NamedTuple):
    """The ways in which NICs differ. A profile is a preset of them."""

    shapes_cuts: bool  # it has knobs for the first alpha and rate, and a cut's gain and floor
    lasting_queue_pairs: bool  # a queue pair keeps its route and its rate between messages
    cnps_pass_queues: bool  # CNPs have a priority queue; otherwise they ride on ACKs
    limits_cnps: bool  # the receiver keeps `min_time_between_cnps` between two CNPs
    cuts_at_once: bool  # a CNP cuts at once if the decrease interval has passed, not at its tick
    byte_counter: bool  # bytes sent raise the rate, as the timer does
    exact_packet_times: bool  # otherwise they are cut to whole nanoseconds, as in ns-3
    alpha_per_cnp: bool  # each CNP raises alpha, and the timer only lowers it (Zhu et al. 2015)
    stalls_packets: bool  # a packet's time is fixed when the one before leaves, as in ns-3


@dataclass(frozen=True)
class Nic:
    """By default it behaves as a ConnectX. `Behaviours` says what each behaviour is."""

    name: str
    preset: str  # the setting of a scenario that names none
    payload_bytes: float
    header_bytes: float
    ack_bytes: float  # for each data packet; less than one ACK where they are coalesced
    cnp_delay_us: float = 0.0  # from a marked packet to the sender's reaction, wires aside
    startup_us: float = 0.0  # from posting a message to its first byte
    efficiency: float = 1.0  # the share of a link's rated speed that it delivers
    acks_pass_pause: bool = True  # a paused NIC still sends ACKs
    window_per_pair: bool = False  # the pair's own bandwidth-delay product, not the largest
    window_scales: bool = True  # the window shrinks with the rate
    # Whose CNPs the receiver keeps apart. None, for unknown, runs as "queue-pair", and a tuned
    # setting must then gain under "port" too.
    cnp_gap: CnpGap | None = None
    lasting_queue_pairs: bool = True
    cnps_pass_queues: bool = True
    limits_cnps: bool = True
    cuts_at_once: bool = True
    byte_counter: bool = True
    exact_packet_times: bool = True
    alpha_per_cnp: bool = False
    shapes_cuts: bool = True
    stalls_packets: bool = False
    recovery: Recovery = "go-back-n"  # from a drop, in a lossy class or by a PFC watchdog
    retransmit_timeout_us: float = 4.096 * 2**14  # a queue pair's `timeout` of 14, as in perftest
    priority: int | None = None  # RoCE's; by default a lossless one of the switches, or else 3
    # The NICs, by name, that have DCQCN turned off as senders and as receivers; "*" is all.
    ignore_cnps: tuple[str, ...] = field(default=(), repr=False)
    send_no_cnps: tuple[str, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if not (self.payload_bytes >= 1 and 0 < self.efficiency <= 1):
            raise InputError("a NIC needs a payload of 1 B or more, and an efficiency in (0, 1]")
        for name in ("header_bytes", "ack_bytes", "cnp_delay_us", "startup_us"):
            if not 0 <= getattr(self, name) < float("inf"):
                raise InputError(f"a NIC's {name} must be 0 or more")
        if self.recovery not in get_args(Recovery):
            raise unknown("recovery", self.recovery, get_args(Recovery))
        if not 0 < self.retransmit_timeout_us < float("inf"):
            raise InputError("a NIC's retransmit_timeout must be above 0")
        if self.priority not in (None, *range(8)):
            raise InputError(f"a priority is one of 0 to 7, not {self.priority}")
        if self.cnp_gap not in (None, *get_args(CnpGap)):
            raise unknown("cnp_gap", str(self.cnp_gap), get_args(CnpGap))

    @classmethod
    def named(cls, name: str) -> "Nic":
        """Every ConnectX from the fourth on, and the BlueField that holds one, is `connectx`."""
        profile = name.lower()
        if card := re.fullmatch(_CARD, profile):
            profile = "connectx-3" if card["generation"] == "3" else "connectx"
        if profile not in PROFILES:
            # The NIC of 2015 is nearest in spelling to any name with a number, and seldom meant.
            raise unknown("NIC profile", name, [k for k in PROFILES if k != "connectx-3"])
        return PROFILES[profile]

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)

    @property
    def behaviours(self) -> Behaviours:
        return Behaviours(*(bool(getattr(self, name)) for name in Behaviours._fields))

    @property
    def packet_bytes(self) -> float:
        return self.payload_bytes + self.header_bytes

    @property
    def knobs(self) -> tuple[str, ...]:
        """The knobs that act on this NIC."""
        has = self.behaviours
        acts = {"min_time_between_cnps": has.limits_cnps, "rpg_byte_reset": has.byte_counter}
        return tuple(
            name
            for name, knob in KNOBS.items()
            if acts.get(name, has.shapes_cuts or knob.home != "connectx")
        )


PROFILES = {
    "hpcc-ns3": Nic("hpcc-ns3", "hpcc", 1000, header_bytes=48, ack_bytes=60).replace(
        **{name: name == "stalls_packets" for name in Behaviours._fields}
    ),
    # RoCEv2 at MTU 4096: 62 B of headers and 20 B of preamble and gap. One 86 B ACK for every
    # 8 packets and a 3 us reaction are assumptions; nothing here was measured on hardware.
    "connectx": Nic(
        "connectx", "connectx", 4096, header_bytes=82, ack_bytes=86 / 8, cnp_delay_us=3.0
    ),
}
# The NIC of the DCQCN paper (Zhu et al., SIGCOMM 2015), on a 1500 B Ethernet MTU.
PROFILES["connectx-3"] = PROFILES["connectx"].replace(
    name="connectx-3",
    preset="dcqcn-2015",
    payload_bytes=1024,
    cnp_gap="queue-pair",
    alpha_per_cnp=True,
)
