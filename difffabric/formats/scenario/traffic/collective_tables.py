"""Tables of one collective, and of those that nccl-tests ran."""

from typing import Any, ClassVar

from pydantic import Field

from difffabric.errors import InputError
from difffabric.fabric.topology import Fabric
from difffabric.formats.scenario.tables import Section
from difffabric.formats.scenario.traffic.source import Algorithm, NcclSource
from difffabric.formats.scenario.values import (
    Count,
    Hosts,
    Ids,
    Number,
    Share,
    Size,
    Whole,
    hosts_on,
)
from difffabric.formats.workloads.nccl import read_nccl_traffic
from difffabric.traffic import collectives
from difffabric.traffic.graph import Traffic
from difffabric.traffic.nccl import Nccl, collective
from difffabric.traffic.workload import Workload


class Collective(NcclSource):
    kind: ClassVar[str]
    hosts: Hosts = None
    groups: list[Ids] | None = None
    bytes: Size = Field(alias="size")

    def ranks(self, fabric: Fabric) -> Any:
        if self.groups and self.hosts:
            raise InputError("give `hosts` or `groups`, not both")
        return self.groups or [hosts_on(fabric, self.hosts)]

    def rank_shares(self, ranks: int) -> Any:
        return None

    def once(self, fabric: Fabric, section: Section, nccl: Nccl | None) -> Workload:
        if (library := self.library(nccl)) is None:
            return super().once(fabric, section, None)
        if algorithm := self.given().get("algorithm"):
            library = library.forcing(algorithm)
        ranks = self.ranks(fabric)
        shares = self.rank_shares(len(ranks[0]))
        traffic = collective(self.kind, ranks, self.bytes, fabric, library, shares=shares)
        return self.condensed(traffic, fabric)


class SendReceive(Collective):
    kind = "send-receive"
    has_plain_form = False


class Gather(SendReceive):
    kind = "gather"


class Scatter(SendReceive):
    kind = "scatter"


class Broadcast(SendReceive):
    kind = "broadcast"
    rounds: Count | None = None


class Reduce(Broadcast):
    kind = "reduce"


class AllGather(Collective):
    kind = "all-gather"
    rounds: Count | None = None

    def messages(self, fabric: Fabric, section: Section) -> Traffic:
        build = collectives.COLLECTIVES[self.kind]
        return build(self.ranks(fabric), fabric=fabric, **self.options("groups"))


class ReduceScatter(AllGather):
    kind = "reduce-scatter"


class AllReduce(AllGather):
    kind = "all-reduce"
    algorithm: Algorithm = "ring"


class AllToAll(Collective):
    kind = "all-to-all"
    pxn: bool = True
    skew: Number = 0.0
    seed: Whole = 0
    shares: list[Share] | list[list[Share]] | None = None

    def rank_shares(self, ranks: int) -> Any:
        if self.shares and self.skew:
            raise InputError("give `skew` or `shares`, not both")
        return self.shares or collectives.expert_shares(ranks, self.skew, seed=self.seed)

    def messages(self, fabric: Fabric, section: Section) -> Traffic:
        ranks = self.ranks(fabric)
        shares = self.rank_shares(len(ranks[0]))
        return collectives.all_to_all(ranks, self.bytes, shares=shares, pxn=self.pxn, fabric=fabric)


class NcclOutput(NcclSource):
    file: str = Field(alias="nccl_tests")

    def messages(self, fabric: Fabric, section: Section) -> Traffic:
        return read_nccl_traffic(section.file(self.file), fabric)

    def once(self, fabric: Fabric, section: Section, nccl: Nccl | None) -> Workload:
        if (library := self.library(nccl)) is None:
            return super().once(fabric, section, None)
        return self.condensed(read_nccl_traffic(section.file(self.file), fabric, library), fabric)
