"""A scenario's `[nccl]` table: NCCL's variables under their own names, and a server's speeds."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from difffabric import units
from difffabric.errors import InputError, unknown, warn
from difffabric.formats.scenario.tables import Section, Table
from difffabric.formats.scenario.values import Count, Speed, Time, Word
from difffabric.traffic.nccl.options import ALGORITHMS, PROTOCOLS, Nccl

_SYNONYMS = {"min_ctas": "min_nchannels", "max_ctas": "max_nchannels"}
_UNMODELLED_ALGORITHMS = ("collnet", "collnetchain", "collnetdirect")


def _choice(what: str, known: tuple[str, ...]) -> Callable[[Any], tuple[str, ...]]:
    """Reads `"Ring,Tree"`, or `"^LL128"` for all but that."""

    def chosen(value: Any) -> tuple[str, ...]:
        text = (",".join(map(str, value)) if isinstance(value, list) else str(value)).strip()
        if ":" in text:
            raise InputError("one list serves every collective here; give it with no `name:`")
        names = re.findall(r"[^\s,;^]+", text.lower().replace("_", ""))
        excludes = text.startswith("^")
        for name in names:
            if name not in known and not (excludes and name in _UNMODELLED_ALGORITHMS):
                raise unknown(what, name, known)
        if not (left := tuple(name for name in known if (name in names) != excludes)):
            raise InputError(f"this leaves no {what}; choose from {', '.join(known)}")
        return left

    return chosen


def _bytes(value: Any) -> float:
    """NCCL's variables count bytes, with no unit."""
    return float(value) if str(value).strip().isdecimal() else units.size_bytes(value)


Algorithms = Annotated[tuple[str, ...], BeforeValidator(_choice("algorithm", ALGORITHMS))]
Protocols = Annotated[tuple[str, ...], BeforeValidator(_choice("protocol", PROTOCOLS))]
Bytes = Annotated[float, BeforeValidator(_bytes)]
Flag = Annotated[bool, BeforeValidator(lambda value: str(value) == "2" or value)]  # 2 is "if able"


class _Nccl(Table):
    algorithms: Algorithms | None = Field(None, alias="algo")
    protocols: Protocols | None = Field(None, alias="proto")
    min_channels: Count | None = Field(None, alias="min_nchannels")
    max_channels: Count | None = Field(None, alias="max_nchannels")
    channels_per_peer: Count | None = Field(None, alias="nchannels_per_net_peer")
    buffer_bytes: Bytes | None = Field(None, alias="buffsize")
    peer_chunk_bytes: Bytes | None = Field(None, alias="p2p_net_chunksize")
    queue_pairs: Count | None = Field(None, alias="ib_qps_per_connection")
    split_on_queue_pairs: Flag | None = Field(None, alias="ib_split_data_on_qps")
    pxn_disable: Flag = False
    nvls: Flag | None = Field(None, alias="nvls_enable")
    gpu: Annotated[str, Word] | None = None
    rounds: Count | None = None
    bundle: Count | None = None
    step_latency_us: Time | None = Field(None, alias="step_latency")
    channel_gbps: Speed | None = Field(None, alias="channel_speed")
    peer_channel_gbps: Speed | None = Field(None, alias="peer_channel_speed")
    chunk_overhead_us: Time | None = Field(None, alias="chunk_overhead")

    def over(self, nccl: Nccl) -> Nccl:
        pxn = {"pxn": not self.pxn_disable} if "pxn_disable" in self.model_fields_set else {}
        return nccl.replace(**self.given("pxn_disable"), **pxn)


_KEYS = [field.alias or name for name, field in _Nccl.model_fields.items()]


def read_nccl(top: Section) -> Nccl | None:
    """None where collectives are plain: in a file of version 1 that has no such table."""
    if "nccl" not in top.values and top.version == 1:
        return None
    section, values = top.table("nccl"), {}
    lines = dict(section.lines)
    for written, value in section.values.items():
        key = _key(written)
        if key in values:
            with section.at(written):
                raise InputError(f"{key!r} is given twice; remove one")
        if written.startswith("nccl_") and not get_close_matches(key, _KEYS, cutoff=0.85):
            warn(f"{top.path}: {written.upper()} is not modelled, and changes nothing")
            continue
        values[key] = value
        if line := lines.get(("nccl", written)):
            lines["nccl", key] = line
    with section.at():
        return replace(section, values=values, lines=lines).parse(_Nccl).over(Nccl())


def unset_variables(variables: Mapping[str, str], nccl: Nccl) -> list[str]:
    """Those of a run's environment that would change these options, or cannot be read."""

    def matters(name: str, value: str) -> bool:
        section = Section(Path(), {}, (), {_key(name.lower()): value})
        try:
            return section.parse(_Nccl).over(nccl) != nccl
        except InputError:
            return True

    modelled = {name: value for name, value in variables.items() if _key(name.lower()) in _KEYS}
    return [f'{name} = "{value}"' for name, value in modelled.items() if matters(name, value)]


def _key(variable: str) -> str:
    key = variable.removeprefix("nccl_")
    return _SYNONYMS.get(key, key)
