"""Tables of a whole job: a model's shape, or a recorded workload."""

import re
from itertools import product
from typing import Annotated, Any, Literal

from pydantic import Field

from difffabric.fabric.topology import Fabric
from difffabric.formats.scenario.tables import Section
from difffabric.formats.scenario.traffic.source import PLACEMENT_KEYS, Algorithm, NcclSource
from difffabric.formats.scenario.values import (
    Count,
    Hosts,
    Large,
    Number,
    Whole,
    Word,
    hosts_on,
    spelling,
)
from difffabric.formats.workloads.aicb import read_workload
from difffabric.formats.workloads.chakra import read_trace
from difffabric.traffic.exchanges import Order
from difffabric.traffic.nccl import Nccl
from difffabric.traffic.training import TrainingJob
from difffabric.traffic.workload import Workload
from difffabric.unmodelled import not_modelled

_MEGATRON_DEFAULTS = {"gradient_bytes": 4, "sequence_parallel": False}
# Keys of real jobs that look like one of ours, and are another thing.
_UNMODELLED = (  # with the value that turns each off
    (r"context_parallel.*|cp(_size)?|ulysses.*|ring_attention.*", "context parallelism", "1"),
    (r"sequence_parallel_(size|degree)", "context parallelism", "1"),
    (r".*virtual_(pipeline|stages).*|vpp(_size)?|.*interleav.*", "an interleaved pipeline", "1"),
    (r"expert_tensor_parallel.*|etp(_size)?", "a tensor-parallel degree for experts alone", ""),
    (r".*recompute.*|.*checkpoint.*", "recomputation", "0"),
    (r".*shared_expert.*", "a shared expert", "0"),
)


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
        options |= _MEGATRON_DEFAULTS if section.version > 1 else {}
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
