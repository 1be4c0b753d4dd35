"""A Chakra trace's files, one for each rank: finding them, and reading their nodes.

A file holds length-prefixed protobuf messages, a `GlobalMetadata` and then each `Node`. Only the
fields that traffic needs are declared, by their numbers in MLCommons' `et_def.proto`.
"""

import gzip
import io
import re
import zlib
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, message_factory, proto
from google.protobuf.message import DecodeError

from difffabric.errors import InputError, at
from difffabric.files import MAX_FILE_BYTES, read_bytes

_NAME = re.compile(r"(?i)(.*?)(?:[._-](\d+))?\.et(?:\.gz)?")

MAX_NODES = 5_000_000  # of all ranks together

_VALUES = {  # of an attribute, which holds one of them
    3: "double",
    5: "float",
    7: "int32",
    9: "int64",
    11: "uint32",
    13: "uint64",
    15: "sint32",
    17: "sint64",
    19: "fixed32",
    21: "fixed64",
    23: "sfixed32",
    25: "sfixed64",
    27: "bool",
    28: "Bools",
    29: "string",
}
_SCHEMA = {
    "Attribute": [
        (1, "string", "name"),
        *((n, kind, f"{kind}_val") for n, kind in _VALUES.items()),
    ],
    "Bools": [(1, "repeated bool", "values")],
    "Inputs": [(1, "string", "values")],
    "Metadata": [(2, "repeated Attribute", "attr")],
    "Node": [
        (1, "uint64", "id"),
        (2, "string", "name"),
        (3, "int32", "type"),
        (4, "repeated uint64", "ctrl_deps"),
        (5, "repeated uint64", "data_deps"),
        (7, "uint64", "duration_micros"),
        (8, "Inputs", "inputs"),
        (10, "repeated Attribute", "attr"),
    ],
}


def is_trace(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name) or (path.is_dir() and _traces_in(path)))


def rank_files(path: Path) -> tuple[str, list[Path]]:
    """The trace's name, and its files by rank."""
    with at(path):
        if path.is_dir():
            traces = _traces_in(path)
            if len(traces) > 1:
                raise InputError(f"holds several traces ({', '.join(traces):.200}); name a file")
            name = next(iter(traces), "")
        else:
            match, traces = _NAME.fullmatch(path.name), _traces_in(path.parent)
            name = match[1] if match else path.name
            if match and not match[2]:
                return name, [path]
        if name not in traces:
            raise InputError("no such trace; its files are named NAME.RANK.et, and not packed")
        files = traces[name]
        if missing := next((rank for rank in range(len(files)) if rank not in files), None):
            raise InputError(f"{name} has a file for rank {max(files)}, but none for {missing}")
        if 0 not in files:
            raise InputError(f"{name} has no file for rank 0")
    return name, [files[rank] for rank in sorted(files)]


def _traces_in(folder: Path) -> dict[str, dict[int, Path]]:
    traces: dict[str, dict[int, Path]] = {}
    for file in sorted(folder.glob("*")):
        if (match := _NAME.fullmatch(file.name)) and not file.name.startswith("."):
            traces.setdefault(match[1], {}).setdefault(int(match[2] or 0), file)
    return traces


class NodeType(IntEnum):
    METADATA = 1
    MEM_LOAD_NODE = 2
    MEM_STORE_NODE = 3
    COMPUTE = 4
    SEND = 5
    RECEIVE = 6
    COLLECTIVE = 7


class Node(NamedTuple):
    id: int
    name: str
    type: int
    after: tuple[int, ...]
    duration_us: float
    inputs: str
    control: tuple[int, ...]  # those of its dependencies that are of control, not of data
    attributes: dict[str, Any]


@cache
def message_types() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="et.proto", package="chakra")
    field = descriptor_pb2.FieldDescriptorProto
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, declared, key in fields:
            kind = declared.removeprefix("repeated ")
            typed: dict[str, Any] = {"type": f"TYPE_{kind.upper()}"}
            if kind in _SCHEMA:
                typed = {"type": field.TYPE_MESSAGE, "type_name": f".chakra.{kind}"}
            label = field.LABEL_OPTIONAL if kind == declared else field.LABEL_REPEATED
            message.field.add(name=key, number=number, label=label, **typed)
    types = message_factory.GetMessages([file])
    return {name: types[f"chakra.{name}"] for name in _SCHEMA}


def read_nodes(path: Path, ranks: int = 1) -> list[Node]:
    """The nodes in the file of one of so many `ranks`, which may be gzipped."""
    types, nodes = message_types(), []
    with at(path):
        stream = io.BytesIO(data := _unpacked(read_bytes(path)))
        if _has_more_messages(data, 1 + MAX_NODES // ranks):
            raise InputError(f"the trace is over the limit of {MAX_NODES:,} nodes: record less")
        try:
            metadata = proto.parse_length_prefixed(types["Metadata"], stream)
            while (node := proto.parse_length_prefixed(types["Node"], stream)) is not None:
                nodes.append(_node(node))
        except (DecodeError, ValueError, IndexError, OverflowError):
            raise InputError(
                f"this is no Chakra trace, or it is cut short after {len(nodes):,} nodes. "
                "PyTorch's own JSON traces need `chakra_converter` first"
            ) from None
        if not nodes:
            raise InputError("the trace has no nodes")
    # In PyTorch's traces the control dependencies are the call tree, and no order of work.
    if "pid" in _attributes(metadata) or any(map(_is_pytorchs, nodes)):
        return nodes
    return [node._replace(after=node.after + node.control) for node in nodes]


def _has_more_messages(data: bytes, most: int) -> bool:
    """Steps over them by their lengths, which is far quicker than to parse them."""
    place = 0
    try:
        for _ in range(most):
            length = shift = 0
            while (byte := data[place]) > 127 and shift < 64:
                length, shift, place = length | (byte & 127) << shift, shift + 7, place + 1
            place += 1 + (length | byte << shift)
    except IndexError:
        return False
    return place < len(data)


def _is_pytorchs(node: Node) -> bool:
    return "rf_id" in node.attributes or node.name.startswith("[pytorch|")


def _unpacked(data: bytes) -> bytes:
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise InputError("the gzipped file is damaged or cut short") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"it unpacks to over the limit of {MAX_FILE_BYTES / 2**20:,.0f} MiB")
    return data


def _attributes(message: Any) -> dict[str, Any]:
    return {
        each.name: tuple(value.values) if _VALUES[field.number] == "Bools" else value
        for each in message.attr
        for field, value in each.ListFields()
        if field.number in _VALUES
    }


def _node(node: Any) -> Node:
    name, inputs = str(node.name), str(node.inputs.values)
    after, control = tuple(node.data_deps), tuple(node.ctrl_deps)
    return Node(
        node.id, name, node.type, after, node.duration_micros, inputs, control, _attributes(node)
    )
