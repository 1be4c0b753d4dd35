"""The kinds of `[[traffic]]` table: each one's keys, and how they become messages."""

import re
from itertools import product
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from difffabric.errors import InputError
from difffabric.fabric.buffers import BYTES_PER_US_PER_GBPS
from difffabric.fabric.topology import Fabric
from difffabric.formats.ns3.flows import read_flows
from difffabric.formats.scenario.tables import Section, Table
from difffabric.formats.scenario.values import (
    Count,
    Hosts,
    Ids,
    Large,
    Number,
    Share,
    Size,
    Speed,
    Time,
    Whole,
    Word,
    hosts_on,
    spelling,
)
from difffabric.formats.workloads.aicb import read_workload
from difffabric.formats.workloads.chakra import read_trace
from difffabric.formats.workloads.messages import read_messages, read_sizes
from difffabric.formats.workloads.nccl_tests import read_nccl_traffic
from difffabric.traffic import collectives, compose, patterns, servers
from difffabric.traffic.exchanges import Order
from difffabric.traffic.graph import OWN_QUEUE_PAIR, Traffic
from difffabric.traffic.nccl import Nccl, collective
from difffabric.traffic.training import TrainingJob
from difffabric.traffic.workload import Workload
from difffabric.unmodelled import not_modelled

Algorithm = Annotated[collectives.Algorithm, Word]

PLACEMENT_KEYS = ("pxn", "queue_pairs", "rounds")

# Keys of real jobs that look like one of ours, and are another thing.
_UNMODELLED = (  # with the value that turns each off
    (r"context_parallel.*|cp(_size)?|ulysses.*|ring_attention.*", "context parallelism", "1"),
    (r"sequence_parallel_(size|degree)", "context parallelism", "1"),
    (r".*virtual_(pipeline|stages).*|vpp(_size)?|.*interleav.*", "an interleaved pipeline", "1"),
    (r"expert_tensor_parallel.*|etp(_size)?", "a tensor-parallel degree for experts alone", ""),
    (r".*recompute.*|.*checkpoint.*", "recomputation", "0"),
    (r".*shared_expert.*", "a shared expert", "0"),
)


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
            sizes = patterns.Sizes.of(*np.array(self.sizes or [(self.size or 0, 1)]).T)
        hosts, options = hosts_on(fabric, self.hosts), self.options("size", "sizes")
        return patterns.poisson(hosts, sizes, gbps=fabric.host_gbps, **options)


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


def without_unmodelled(section: Section) -> Section:
    """A training job's table less such keys. They are refused, unless they are off."""
    is_job = spelling(section.values.get("kind")) == "training"
    for (key, value), (pattern, what, off) in product(section.values.items(), _UNMODELLED):
        if is_job and re.fullmatch(pattern, key):
            if str(value).lower() not in (off, "false", "none"):
                with section.at(key):
                    not_modelled(key, f"{what} is not modelled")
            section = section.without(key)
    return section


class Job(NcclSource):
    """A job condenses itself, and applies PXN and queue pairs to each of its exchanges."""

    hosts: Hosts = None
    rounds: Count | None = None

    def placement(self, fabric: Fabric, nccl: Nccl | None) -> dict[str, Any]:
        library = self.library(nccl)
        keys = ("phase_us", *(() if library else PLACEMENT_KEYS))
        hosts = None if self.hosts is None else hosts_on(fabric, self.hosts)
        given = {key: value for key, value in self.given().items() if key in keys}
        return given | {"hosts": hosts, "nccl": library}


class Training(Job):
    layers: Count
    hidden: Count
    sequence: Count
    parameters: Large | None = None
    experts: Whole | None = None
    top_k: Count | None = None
    skew: Number | None = None
    tensor_parallel: Count | None = None
    pipeline_parallel: Count | None = None
    expert_parallel: Count | None = None
    data_parallel: Count | None = None
    order: Annotated[Order, Word] | None = None
    micro_batches: Count | None = None
    micro_batch_size: Count | None = None
    schedule: Annotated[Literal["1f1b", "gpipe"], Word] | None = None
    zero: Whole | None = None
    algorithm: Algorithm | None = None
    overlap: bool | None = None
    buckets: Count | None = None
    gradient_bytes: Number | None = None
    sequence_parallel: bool | None = None
    tflops: Number | None = None
    seed: Whole | None = None

    def once(self, fabric: Fabric, section: Section, nccl: Nccl | None) -> Workload:
        options: dict[str, Any] = {"name": self.name} if self.name else {}
        job = TrainingJob(**options | self.options("rounds"))
        return job.on(fabric, **self.placement(fabric, nccl))


class Aicb(Job):
    file: str = Field(alias="workload")

    def once(self, fabric: Fabric, section: Section, nccl: Nccl | None) -> Workload:
        return read_workload(section.file(self.file), fabric, **self.placement(fabric, nccl))


class Chakra(Job):
    has_plain_form = False
    file: str = Field(alias="chakra")
    tflops: Number | None = None
    dimensions: list[Count] | None = None

    def once(self, fabric: Fabric, section: Section, nccl: Nccl | None) -> Workload:
        hosts = None if self.hosts is None else hosts_on(fabric, self.hosts)
        own = self.options("file", "rounds")
        workload = read_trace(section.file(self.file), fabric, hosts, self.library(nccl), **own)
        return workload if self.phase_us is None else workload.shortened(fabric, self.phase_us)
