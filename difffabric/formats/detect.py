"""Tells users' files apart by what they hold, and reads traffic in whichever format it is."""

import re
from enum import StrEnum
from pathlib import Path

from difffabric.errors import InputError, at
from difffabric.fabric.topology import Fabric
from difffabric.files import PathLike, read_text
from difffabric.formats import cabling
from difffabric.formats.devices.connectx.dump import is_dump
from difffabric.formats.devices.switches import system_of
from difffabric.formats.ns3 import config as ns3_config
from difffabric.formats.ns3.flows import read_flows
from difffabric.formats.text.rows import Row, is_data, split
from difffabric.formats.workloads.aicb import read_workload
from difffabric.formats.workloads.chakra import read_trace
from difffabric.formats.workloads.chakra_files import is_trace
from difffabric.formats.workloads.messages import is_messages, read_messages
from difffabric.formats.workloads.nccl_logs import is_output
from difffabric.formats.workloads.nccl_tests import read_nccl_traffic
from difffabric.formats.workloads.nccl_variables import refuse_for_traffic, refuse_unused
from difffabric.traffic.nccl import Nccl
from difffabric.traffic.workload import Workload

_HEAD_CHARACTERS = 250_000


class Format(StrEnum):
    SCENARIO = "a scenario"
    CONFIG = "an ns-3 config"
    TOPOLOGY = "a topology"
    FLOWS = "a flow file"
    MESSAGES = "a table of messages"
    WORKLOAD = "an AICB workload"
    NCCL = "the output of nccl-tests"
    CHAKRA = "a Chakra trace"
    SIZES = "a size distribution"
    SETTING = "a setting"
    HTSIM = "htsim's connection matrix, which is not read: write a table of src, dst and bytes"
    CABLING = "a cabling table"
    UNKNOWN = "in no format that difffabric reads"


def detect(path: Path) -> Format:
    if is_trace(path):
        return Format.CHAKRA
    whole = read_text(path)
    if not (text := whole[:_HEAD_CHARACTERS].strip("\n")).strip():
        with at(path):
            raise InputError("the file is empty")
    tables = set(re.findall(r"(?m)^[ \t]*\[+[ \t]*(\w+)[\w. -]*\]+[ \t]*(?:#|$)", text.lower()))
    if tables == {"setting"}:
        return Format.SETTING
    if path.suffix.lower() == ".toml" or "fabric" in tables:
        return Format.SCENARIO
    if is_output(text) or is_output(_likeliest_test(whole)):
        return Format.NCCL
    if re.match(r'\s*\{\s*["}]', text):
        return Format.SETTING
    if ns3_config.is_config(text):
        return Format.CONFIG
    if re.search(r"(?im)^[ \t]*connections[ \t]+\d", text) and re.search(r"\d->\d", text):
        return Format.HTSIM
    if cabling.is_cabling(text):
        return Format.CABLING
    rows = [Row(0, fields) for line in text.split("\n", 100)[:100] if (fields := split(line))]
    by_shape = _by_shape(rows, path)
    if by_shape is not Format.FLOWS and is_messages(text):
        return Format.MESSAGES
    if is_dump(text) or system_of(text):
        return Format.SETTING
    if re.search(r"(?i)\b(NONE|ALLREDUCE|ALLGATHER|REDUCESCATTER|ALLTOALL)\w*[ \t,;]+\d.*\d", text):
        return Format.WORKLOAD
    return by_shape


def _likeliest_test(text: str) -> str:
    """A job's own output may come before and after that of nccl-tests, at any length."""
    places = (text.find(word) for word in ("busbw", " Pid ", " float "))
    return "\n".join(text[max(n - 200, 0) : n + 10_000] for n in places if n >= 0)


def _by_shape(rows: list[Row], path: Path) -> Format:
    first = next((i for i, row in enumerate(rows) if is_data(row)), len(rows))
    widths = [len(row.fields) for row in rows[first : first + 2]]
    heading = " ".join(field for row in rows[:first] for field in row.fields).lower()
    if widths[:1] == [1]:
        return Format.FLOWS
    if widths == [2, 2]:
        return Format.SIZES
    if re.search(r"\b(src|source|sender)\b", heading):
        return Format.MESSAGES
    if any(_is_link(row, widths) for row in rows[first:]):
        return Format.TOPOLOGY
    return Format.MESSAGES if path.suffix.lower() in (".csv", ".tsv") else Format.UNKNOWN


def _is_link(row: Row, first_widths: list[int]) -> bool:
    """A row with a rate: one with its unit, or one in bits a second, before a delay."""
    text = " ".join(row.fields)
    if re.search(r"(?i)\d ?[kmgt](b?ps|b/s|\b)", text):
        return True
    bare = re.fullmatch(r"(?i)\d+ \d+ (?:\d{7}|[\d.]+e)\S* \S+?( ?[num]?s)?( [\d.]+)?", text)
    return bare is not None and (bool(bare[1]) or {*first_widths} != {len(row.fields)})


def read_traffic_file(path: PathLike, fabric: Fabric, nccl: Nccl | None = None) -> Workload:
    """What nccl-tests ran is always played as NCCL sends it."""
    form = detect(Path(path))
    with at(path):
        if form is Format.WORKLOAD:
            work = read_workload(path, fabric, nccl=nccl)
        elif form is Format.CHAKRA:
            work = read_trace(path, fabric, nccl=nccl)
        elif form is Format.NCCL:
            work = Workload(read_nccl_traffic(path, fabric, nccl or Nccl()))
        elif form in (Format.MESSAGES, Format.FLOWS, Format.UNKNOWN):
            traffic = (
                read_messages(path, fabric) if form is Format.MESSAGES else read_flows(path, fabric)
            )
            traffic.check_hosts(fabric)
            refuse_unused(nccl or Nccl())
            return Workload(traffic)
        else:
            raise InputError(
                f"this is {form}; traffic is flows, messages, an AICB workload, a Chakra trace "
                "or nccl-tests output"
            )
        refuse_for_traffic(nccl or Nccl(), work.traffic, fabric)
        return work
