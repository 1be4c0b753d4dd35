"""Tells users' files apart by what they hold, since few have a telling name."""

import re
from enum import StrEnum
from pathlib import Path

from difffabric.errors import InputError, at
from difffabric.files import read_text
from difffabric.formats import cabling
from difffabric.formats.devices.connectx.dump import is_dump
from difffabric.formats.devices.switches import system_of
from difffabric.formats.ns3 import config as ns3_config
from difffabric.formats.text.rows import Row, is_data, split
from difffabric.formats.workloads import chakra, messages, nccl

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
    if chakra.is_trace(path):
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
    if nccl.is_output(text) or nccl.is_output(_likeliest_test(whole)):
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
    if by_shape is not Format.FLOWS and messages.is_messages(text):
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
