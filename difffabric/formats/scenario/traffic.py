"""A scenario's traffic: its `[[traffic]]` tables together, under its `[nccl]` table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from difffabric.errors import InputError, meant, unknown
from difffabric.fabric.names import numbered
from difffabric.fabric.topology import Fabric
from difffabric.formats.scenario import traffic_kinds as kinds
from difffabric.formats.scenario.names import with_ids
from difffabric.formats.scenario.tables import Section, Table
from difffabric.formats.scenario.traffic_kinds import NcclSource, Source
from difffabric.formats.scenario.values import Count, Speed, Time, Word, spelling
from difffabric.formats.workloads.nccl_variables import (
    LACKING,
    MODELLED,
    options_of,
    refuse_for_traffic,
    refuse_unused,
)
from difffabric.traffic import compose
from difffabric.traffic.nccl import Nccl
from difffabric.traffic.workload import Workload

KINDS: dict[str, type[Source]] = {
    "send": kinds.Send,
    "fixed-rate": kinds.FixedRate,
    "incast": kinds.Incast,
    "permutation": kinds.Permutation,
    "parameter-server": kinds.ParameterServer,
    "poisson": kinds.Poisson,
    "all-reduce": kinds.AllReduce,
    "all-gather": kinds.AllGather,
    "reduce-scatter": kinds.ReduceScatter,
    "all-to-all": kinds.AllToAll,
    "send-receive": kinds.SendReceive,
    "broadcast": kinds.Broadcast,
    "reduce": kinds.Reduce,
    "gather": kinds.Gather,
    "scatter": kinds.Scatter,
    "training": kinds.Training,
}
FILES: dict[str, type[Source]] = {
    "messages": kinds.MessagesFile,
    "flows": kinds.FlowFile,
    "nccl_tests": kinds.NcclOutput,
    "workload": kinds.Aicb,
    "chakra": kinds.Chakra,
}


def read_traffic(
    top: Section, fabric: Fabric, key: str = "traffic", ecmp_seed: int = 0, nccl: Nccl | None = None
) -> Workload:
    """All the `[[traffic]]` tables of a file: side by side, or `after_previous`."""
    sections, nccl = top.with_explicit_keys(key).tables(key), nccl or read_nccl(top)
    sources = [
        kinds.without_unmodelled(with_ids(section, fabric)).parse_kind(KINDS, FILES)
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
        striped = any(isinstance(s, kinds.Send) or s.queue_pairs > 1 for s in sources)
        refuse_unused(nccl, followed=["queue_pairs"] * striped)


def _names(sections: Sequence[Section]) -> list[str]:
    """Each table's `name`, or else its kind or its file's name."""

    def name(values: dict[str, Any]) -> str:
        files = (each for each in values.values() if isinstance(each, str) and "." in each)
        return values.get("name") or spelling(values.get("kind")) or Path(next(files, "")).stem

    return numbered([name(section.values) or "traffic" for section in sections])


class _Servers(Table):
    gpu: Annotated[str, Word] | None = None
    cpu: Annotated[str, Word] | None = None
    rounds: Count | None = None
    bundle: Count | None = None
    step_latency_us: Time | None = Field(None, alias="step_latency")
    channel_gbps: Speed | None = Field(None, alias="channel_speed")
    peer_channel_gbps: Speed | None = Field(None, alias="peer_channel_speed")
    chunk_overhead_us: Time | None = Field(None, alias="chunk_overhead")


_OWN_KEYS = [field.alias or name for name, field in _Servers.model_fields.items()]
_VARIABLES = [name.removeprefix("NCCL_").lower() for name in (*MODELLED, *LACKING, "NCCL_IB_HCA")]


def read_nccl(top: Section) -> Nccl | None:
    """None where collectives are plain."""
    if "nccl" not in top.with_explicit_keys().values:
        return None
    section, variables = top.table("nccl"), {}
    written = [key for key in section.values if key not in _OWN_KEYS]
    for key in written:
        name, value = f"NCCL_{key.removeprefix('nccl_').upper()}", _text(section.values[key])
        with section.at(key):
            _refuse_slip(key)
            if name in variables:
                raise InputError(f"{name} is given twice; remove one")
            Nccl(**options_of({name: value}))  # so that a bad value is refused with its line
        variables[name] = value
    with section.at():
        own = section.without(*written).parse(_Servers).given()
        return Nccl(**options_of(variables), **own, variables=tuple(sorted(variables.items())))


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(int(value) if isinstance(value, bool) else value).strip()


def _refuse_slip(key: str) -> None:
    """With `NCCL_` before it a key may be any variable, as NCCL passes over those that it lacks."""
    bare = key.removeprefix("nccl_")
    if bare in _VARIABLES:
        return
    if f"ib_{bare}" in _VARIABLES:
        raise InputError(f"unknown key {bare!r}: did you mean 'ib_{bare}'?")
    if bare == key or meant(bare, [*_OWN_KEYS, *_VARIABLES]):
        raise unknown("key", bare, [*_OWN_KEYS, *_VARIABLES])
