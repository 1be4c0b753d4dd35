"""A scenario's `[nccl]` table: NCCL's variables under their own names, and a server's speeds."""

from typing import Annotated, Any

from pydantic import Field

from difffabric.errors import InputError, meant, unknown
from difffabric.formats.scenario.tables import Section, Table
from difffabric.formats.scenario.values import Count, Speed, Time, Word
from difffabric.formats.workloads.nccl.variables import LACKING, MODELLED, options_of
from difffabric.traffic.nccl import Nccl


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
    """None where collectives are plain: in a file of version 1 that has no such table."""
    if "nccl" not in top.values and top.version == 1:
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
