"""A scenario's `[nic]` table."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from difffabric.control.nic import Nic
from difffabric.errors import InputError
from difffabric.formats.scenario.tables import Section, Table
from difffabric.formats.scenario.values import Share, Size, Time, Whole, spelling


class NicNumbers(Table):
    profile: str | None = None
    payload_bytes: Size | None = Field(None, alias="payload")
    header_bytes: Size | None = Field(None, alias="header")
    ack_bytes: Size | None = Field(None, alias="ack")
    cnp_delay_us: Time | None = Field(None, alias="cnp_delay")
    startup_us: Time | None = Field(None, alias="startup")
    efficiency: Share | None = None
    acks_pass_pause: bool | None = None
    window_per_pair: bool | None = None
    window_scales: bool | None = None
    cnp_gap: Annotated[str, BeforeValidator(spelling)] | None = None
    lasting_queue_pairs: bool | None = None
    cnps_pass_queues: bool | None = None
    limits_cnps: bool | None = None
    cuts_at_once: bool | None = None
    byte_counter: bool | None = None
    exact_packet_times: bool | None = None
    alpha_per_cnp: bool | None = None
    shapes_cuts: bool | None = None
    stalls_packets: bool | None = None
    recovery: Annotated[str, BeforeValidator(spelling)] | None = None
    retransmit_timeout_us: Time | None = Field(None, alias="retransmit_timeout")
    priority: Whole | None = None
    ignore_cnps: tuple[str, ...] | None = None
    send_no_cnps: tuple[str, ...] | None = None


def read_nic(top: Section) -> Nic:
    """The profile that `[fabric]` or `[nic]` names, with the numbers of `[nic]`."""
    fabric, section = top.table("fabric"), top.table("nic")
    numbers = section.parse(NicNumbers)
    with fabric.at("nic") if "nic" in fabric.values else section.at("profile"):
        if "nic" in fabric.values and numbers.profile:
            raise InputError("[nic] names a profile too; remove one")
        nic = Nic.named(spelling(str(fabric.values.get("nic", numbers.profile or "connectx"))))
    with section.at():
        return nic.replace(**numbers.given("profile"))
