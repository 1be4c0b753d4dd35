"""A scenario's `[[traffic]]` tables."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from difffabric.errors import InputError
from difffabric.fabric.names import numbered
from difffabric.fabric.topology import Fabric
from difffabric.formats.scenario.names import with_ids
from difffabric.formats.scenario.nccl import read_nccl
from difffabric.formats.scenario.tables import Section
from difffabric.formats.scenario.traffic import collective_tables, job_tables, pattern_tables
from difffabric.formats.scenario.traffic.source import NcclSource, Source
from difffabric.formats.scenario.values import spelling
from difffabric.formats.workloads.nccl.variables import refuse_for_traffic, refuse_unused
from difffabric.traffic import compose
from difffabric.traffic.nccl import Nccl
from difffabric.traffic.workload import Workload

KINDS: dict[str, type[Source]] = {
    "send": pattern_tables.Send,
    "fixed-rate": pattern_tables.FixedRate,
    "incast": pattern_tables.Incast,
    "permutation": pattern_tables.Permutation,
    "parameter-server": pattern_tables.ParameterServer,
    "poisson": pattern_tables.Poisson,
    "all-reduce": collective_tables.AllReduce,
    "all-gather": collective_tables.AllGather,
    "reduce-scatter": collective_tables.ReduceScatter,
    "all-to-all": collective_tables.AllToAll,
    "send-receive": collective_tables.SendReceive,
    "broadcast": collective_tables.Broadcast,
    "reduce": collective_tables.Reduce,
    "gather": collective_tables.Gather,
    "scatter": collective_tables.Scatter,
    "training": job_tables.Training,
}
FILES: dict[str, type[Source]] = {
    "messages": pattern_tables.MessagesFile,
    "flows": pattern_tables.FlowFile,
    "nccl_tests": collective_tables.NcclOutput,
    "workload": job_tables.Aicb,
    "chakra": job_tables.Chakra,
}


def read_traffic(
    top: Section, fabric: Fabric, key: str = "traffic", ecmp_seed: int = 0, nccl: Nccl | None = None
) -> Workload:
    """All the `[[traffic]]` tables of a file: side by side, or `after_previous`."""
    sections, nccl = top.tables(key), nccl or read_nccl(top)
    sources = [
        job_tables.without_unmodelled(with_ids(section, fabric)).parse_kind(KINDS, FILES)
        for section in sections
    ]
    names = _names(sections)
    chains: list[list[Workload]] = []
    messages = 0
    for section, source, name in zip(sections, sources, names, strict=True):
        with section.at():
            if source.after_previous and not chains:
                raise InputError("`after_previous` is set, but this is the first traffic")
            workload = source.once(fabric, section, nccl)
            if source.traffic_class is not None:
                workload = workload.in_class(source.traffic_class)
            workload.traffic.class_on(workload.traffic.with_its_priorities(fabric))
            if source.phase_messages:
                workload = workload.thinned(fabric, source.phase_messages, ecmp_seed)
            workload = workload.repeated(source.repeat, source.gap_us)
            workload = replace(workload, traffic=workload.traffic.named(name))
            messages += len(workload.traffic)
            compose.check_count(messages, "the tables so far", "leave some out")
            if not source.after_previous:
                chains.append([])
            chains[-1].append(workload.delayed(source.start_us))
    with top.at():
        if not chains:
            raise InputError(f"there is no traffic; add a [[{key}]] table")
        merged = Workload.merge([Workload.sequence(chain, fabric) for chain in chains], fabric)
    if nccl:
        with top.at("nccl"):
            _refuse_variables(nccl, sources, merged, fabric)
    return merged


def _refuse_variables(nccl: Nccl, sources: list[Source], work: Workload, fabric: Fabric) -> None:
    """A collective whose table says `nccl = false` has left them out already."""
    if any(source.library(nccl) for source in sources):
        refuse_for_traffic(nccl, work.traffic, fabric)
    elif not any(isinstance(source, NcclSource) for source in sources):
        striped = any(isinstance(s, pattern_tables.Send) or s.queue_pairs > 1 for s in sources)
        refuse_unused(nccl, followed=["queue_pairs"] * striped)


def _names(sections: Sequence[Section]) -> list[str]:
    """Each table's `name`, or else its kind or its file's name."""

    def name(values: dict[str, Any]) -> str:
        files = (each for each in values.values() if isinstance(each, str) and "." in each)
        return values.get("name") or spelling(values.get("kind")) or Path(next(files, "")).stem

    return numbered([name(section.values) or "traffic" for section in sections])
