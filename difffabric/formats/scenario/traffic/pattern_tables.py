"""Tables of messages that no collective library sends: patterns, and files of flows."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from difffabric.errors import InputError
from difffabric.fabric.buffers import BYTES_PER_US_PER_GBPS
from difffabric.fabric.topology import Fabric
from difffabric.formats.ns3.flows import read_flows
from difffabric.formats.scenario.tables import Section
from difffabric.formats.scenario.traffic.source import Source
from difffabric.formats.scenario.values import (
    Count,
    Hosts,
    Ids,
    Share,
    Size,
    Speed,
    Time,
    Whole,
    Word,
    hosts_on,
)
from difffabric.formats.workloads.messages import read_messages, read_sizes
from difffabric.traffic import arrivals, patterns
from difffabric.traffic.graph import OWN_QUEUE_PAIR, Traffic
from difffabric.traffic.nccl import Nccl
from difffabric.traffic.workload import Workload


class MessagesFile(Source):
    file: str = Field(alias="messages")

    def messages(self, fabric: Fabric, section: Section) -> Traffic:
        return read_messages(section.file(self.file), fabric)


class FlowFile(Source):
    file: str = Field(alias="flows")

    def messages(self, fabric: Fabric, section: Section) -> Traffic:
        return read_flows(section.file(self.file), fabric)


class Send(Source):
    src: Ids
    dst: Ids
    bytes: Size = Field(alias="size")
    window_bytes: Size = Field(0.0, alias="in_flight")

    def messages(self, fabric: Fabric, section: Section) -> Traffic:
        _check_pairs(self.src, self.dst)
        return Traffic.of(self.src, self.dst, self.bytes, window_bytes=self.window_bytes)

    def once(self, fabric: Fabric, section: Section, nccl: Nccl | None) -> Workload:
        """NCCL's number of queue pairs holds for every connection."""
        queue_pairs = self.given().get("queue_pairs", (nccl or Nccl()).queue_pairs)
        own = self.model_copy(update={"queue_pairs": queue_pairs})
        return Source.once(own, fabric, section, nccl)


class FixedRate(Source):
    src: Ids
    dst: Ids
    gbps: Speed = Field(alias="rate")
    duration_us: Time = Field(alias="duration")

    def messages(self, fabric: Fabric, section: Section) -> Traffic:
        _check_pairs(self.src, self.dst)
        size = np.ceil(self.gbps * BYTES_PER_US_PER_GBPS * self.duration_us)
        return Traffic.of(self.src, self.dst, size, queue_pair=OWN_QUEUE_PAIR, fixed_gbps=self.gbps)


def _check_pairs(src: list[int], dst: list[int]) -> None:
    if len({len(src), len(dst)} - {1}) > 1:
        raise InputError("src and dst must name as many hosts, or one of them a single host")


class Incast(Source):
    hosts: Hosts = Field(None, alias="senders")
    receiver: Whole | None = None
    bytes: Size = Field(alias="size")
    stagger_us: Time = Field(0.0, alias="stagger")

    def messages(self, fabric: Fabric, section: Section) -> Traffic:
        receiver = int(fabric.hosts[0]) if self.receiver is None else self.receiver
        senders = hosts_on(fabric, self.hosts, but=receiver)
        return patterns.incast(senders, receiver, **self.options("receiver"))


class Permutation(Source):
    hosts: Hosts = None
    bytes: Size = Field(alias="size")
    shift: Count | None = None
    seed: Whole = 0

    def messages(self, fabric: Fabric, section: Section) -> Traffic:
        return patterns.permutation(hosts_on(fabric, self.hosts), **self.options())


class ParameterServer(Source):
    hosts: Hosts = Field(None, alias="workers")
    servers: Hosts
    bytes: Size = Field(alias="size")
    direction: Annotated[Literal["both", "push", "pull"], Word] = "both"
    iterations: Count = 1
    compute_us: Time = Field(0.0, alias="compute")
    jitter_us: Time = Field(0.0, alias="jitter")
    seed: Whole = 0

    def messages(self, fabric: Fabric, section: Section) -> Traffic:
        named = self.hosts if isinstance(self.hosts, list) else ()
        shards = hosts_on(fabric, self.servers, but=named)
        workers = hosts_on(fabric, self.hosts, but=shards)
        return patterns.parameter_server(workers, shards, **self.options("servers"))


class Poisson(Source):
    hosts: Hosts = None
    size: Size | None = None
    sizes: str | list[tuple[Size, Share]] | None = None
    load: Share
    duration_us: Time = Field(alias="duration")
    seed: Whole = 0

    def messages(self, fabric: Fabric, section: Section) -> Traffic:
        if (self.size is None) == (not self.sizes):
            raise InputError("give either one `size`, or `sizes`: a distribution or its file")
        if isinstance(self.sizes, str):
            sizes = read_sizes(section.file(self.sizes))
        else:
            sizes = arrivals.Sizes.of(*np.array(self.sizes or [(self.size or 0, 1)]).T)
        hosts, options = hosts_on(fabric, self.hosts), self.options("size", "sizes")
        return arrivals.poisson(hosts, sizes, gbps=fabric.host_gbps, **options)
