"""What every `[[traffic]]` table has in common."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from difffabric.errors import InputError
from difffabric.fabric.topology import Fabric
from difffabric.formats.scenario.tables import Section, Table
from difffabric.formats.scenario.values import Count, Time, Word
from difffabric.traffic import collectives, compose, patterns, servers
from difffabric.traffic.graph import Traffic
from difffabric.traffic.nccl import Nccl
from difffabric.traffic.workload import Workload

Algorithm = Annotated[collectives.Algorithm, Word]

PLACEMENT_KEYS = ("pxn", "queue_pairs", "rounds")


class Source(Table):
    """The keys of every table. Subclasses add their own, and say how messages come of them."""

    name: str | None = None
    traffic_class: str | None = Field(None, alias="class")
    start_us: Time = Field(0.0, alias="start")
    after_previous: bool = False
    repeat: Count = 1
    gap_us: Time = Field(0.0, alias="gap")
    queue_pairs: Count = 1
    phase_us: Time | None = Field(None, alias="phase")
    phase_messages: Count | None = None
    pxn: bool = False

    def options(self, *but: str) -> dict[str, Any]:
        return self.given(*Source.model_fields, "hosts", *but)

    def library(self, nccl: Nccl | None) -> Nccl | None:
        """The options that NCCL sends this traffic with, or None if it does not."""
        return None

    def messages(self, fabric: Fabric, section: Section) -> Traffic:
        raise NotImplementedError

    def once(self, fabric: Fabric, section: Section, nccl: Nccl | None) -> Workload:
        traffic = self.messages(fabric, section)
        patterns.check_hosts([traffic.src, traffic.dst], fabric)
        traffic = servers.pxn(traffic, fabric) if self.pxn else traffic
        traffic = servers.through_nics(traffic, fabric)
        return self.condensed(compose.striped(traffic, self.queue_pairs), fabric)

    def condensed(self, traffic: Traffic, fabric: Fabric) -> Workload:
        workload = Workload(traffic)
        return workload if self.phase_us is None else workload.shortened(fabric, self.phase_us)


class NcclSource(Source):
    """Traffic that NCCL can send. Its own keys then take the place of those of `[nccl]`."""

    has_plain_form: ClassVar[bool] = True
    as_nccl: bool | None = Field(None, alias="nccl")

    def options(self, *but: str) -> dict[str, Any]:
        return super().options("as_nccl", *but)

    def library(self, nccl: Nccl | None) -> Nccl | None:
        if self.as_nccl is False and not self.has_plain_form:
            raise InputError("this traffic is only modelled as NCCL sends it; remove `nccl`")
        if self.as_nccl is False or (self.has_plain_form and not (self.as_nccl or nccl)):
            return None
        own = {key: value for key, value in self.given().items() if key in PLACEMENT_KEYS}
        return (nccl or Nccl()).replace(**own)
