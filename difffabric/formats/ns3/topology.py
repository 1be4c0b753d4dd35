"""Topology files of HPCC, ASTRA-sim, ConWeave and ns3-datacenter, and SimAI's with NVSwitches."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from difffabric import units
from difffabric.errors import InputError, at
from difffabric.fabric.topology import MAX_LINKS, MAX_NODES, Fabric, Kind
from difffabric.files import PathLike
from difffabric.formats.text.rows import Row, counted, data_rows
from difffabric.units import natural, number
from difffabric.unmodelled import not_modelled


def read_topology(path: PathLike) -> Fabric:
    header = next(rows := data_rows(path))
    id_rows, rows = _id_rows(rows)
    with at(path, header.line):
        listed = sum(len(row.fields) for row in id_rows)
        nodes, nvswitches, switches, links = _counts(header.fields, listed)
    ids = _switch_ids(path, header, id_rows, nvswitches + switches, nodes)
    kind = np.full(nodes, Kind.HOST, np.int8)
    kind[ids[:nvswitches]] = Kind.NVSWITCH
    kind[ids[nvswitches:]] = Kind.SWITCH
    rows = counted(path, rows, links, "links")
    table = np.fromiter((_link(path, row, nodes) for row in rows), (float, 6))
    line, error_rate = table[np.argmax(table[:, 5] != 0), 4:] if links else (0, 0)
    with at(path, int(line)):
        refuse_loss("error_rate", error_rate)
    with at(path):
        return Fabric(kind, table[:, :2].astype(int), table[:, 2], table[:, 3])


def _counts(fields: list[str], listed: int) -> tuple[int, int, int, int]:
    """Nodes, NVSwitches, switches and links. The number of ids `listed` tells the forms apart."""
    if len(fields) < 3:
        raise InputError(
            "a topology starts with `nodes switches links`, with ns3-datacenter's `nodes switches "
            "tors links`, or with SimAI's "
            "`nodes gpus_per_server nvswitches switches links gpu_type`"
        )
    nvswitches = 0
    if len(fields) == 3:
        nodes, switches, links = map(natural, fields)
    elif _is_simai(fields, listed):
        nodes, _, nvswitches, switches, links = map(natural, fields[:5])
    else:
        nodes, switches, _, links = map(natural, fields[:4])
    for count, what, limit in ((nodes, "nodes", MAX_NODES), (links, "links", MAX_LINKS)):
        if count > limit:
            raise InputError(f"{count:,} {what} is over the limit of {limit:,}")
    return nodes, nvswitches, switches, links


def _is_simai(fields: list[str], listed: int) -> bool:
    if len(fields) not in (5, 6) or not fields[4][-1].isdigit():
        return False
    names_a_gpu = fields[-1][0].isalpha()
    return names_a_gpu or natural(fields[2]) + natural(fields[3]) == listed


def _id_rows(rows: Iterator[Row]) -> tuple[list[Row], Iterator[Row]]:
    """The rows of switch ids, which may run over several lines, and the rows after them."""
    found: list[Row] = []
    for row in islice(rows, MAX_NODES + 1):
        # A link's rate has a unit, or is far larger than any id.
        if not all(re.fullmatch(r"'?[\d,]{1,6}(\.0*)?", field) for field in row.fields):
            return found, chain([row], rows)
        found.append(row)
    return found, rows


def _switch_ids(path: PathLike, header: Row, rows: list[Row], count: int, nodes: int) -> list[int]:
    ids: list[int] = []
    for row in rows:
        with at(path, row.line):
            ids += [_node(field, nodes) for field in row.fields]
    if len(set(ids)) != count or len(ids) != count:
        with at(path, (rows or [header])[0].line):
            raise InputError(
                f"the header counts {count:,} switches, but {len(ids):,} ids follow it "
                f"({len(set(ids)):,} different); correct the count or the ids"
            )
    return ids


def _node(text: str, nodes: int) -> int:
    if (node := natural(text)) >= nodes:
        raise InputError(f"there is no node {node}: the header counts {nodes:,}, from 0")
    return node


def _link(path: PathLike, row: Row, nodes: int) -> tuple[float, ...]:
    """Its ends, rate and delay, and its line and error rate."""
    fields = with_units(row.fields)
    with at(path, row.line):
        if len(fields) not in (4, 5):
            raise InputError("a link is `a b rate delay error_rate`, as in `0 9 100Gbps 1us 0`")
        error_rate = number(fields[4]) if len(fields) == 5 else 0
        ends = _node(fields[0], nodes), _node(fields[1], nodes)
        gbps, delay_us = rate_gbps(fields[2]), _delay_us(fields[3])
        return *ends, gbps, delay_us, row.line, error_rate


def topology_text(fabric: Fabric) -> str:
    """HPCC's form, or SimAI's for a fabric with NVSwitches."""
    nvswitches, switches = (np.flatnonzero(fabric.kind == k) for k in (Kind.NVSWITCH, Kind.SWITCH))
    header = f"{fabric.nodes} {len(switches)} {len(fabric.ends)}"
    if len(nvswitches):
        per_server = np.count_nonzero(fabric.port_node == nvswitches[0])
        counts = f"{per_server} {len(nvswitches)} {len(switches)} {len(fabric.ends)}"
        header = f"{fabric.nodes} {counts} NONE"
    links = (
        f"{a} {b} {gbps:.12g}Gbps {delay_us * 1000:.12g}ns 0"
        for (a, b), gbps, delay_us in zip(fabric.ends, fabric.gbps, fabric.delay_us, strict=True)
    )
    return "\n".join([header, " ".join(map(str, [*nvswitches, *switches])), *links, ""])


def with_units(fields: Sequence[str]) -> list[str]:
    """The fields, with a unit that stands apart (`100 Gb/s`) joined to its number."""
    joined: list[str] = []
    for field in fields:
        if joined and field[0].isalpha() and joined[-1][-1].isdigit():
            joined[-1] += field
        else:
            joined.append(field)
    return joined


def rate_gbps(text: str) -> float:
    """ns-3 reads a bare number as bits a second; a small one is surely meant otherwise."""
    gbps = units.gbps(text, "bps")
    return gbps if gbps >= 1e-3 else units.gbps(text)


def _delay_us(text: str) -> float:
    """ns-3 reads a bare number as seconds; a large one is surely meant otherwise."""
    time_us = units.time_us(text, "s")
    return time_us if time_us < 1e5 else units.time_us(text)


def refuse_loss(name: str, error_rate: float) -> None:
    if error_rate:
        not_modelled(
            name,
            f"an error rate of {error_rate:g}: loss on the wires is not modelled",
            "set it to 0",
        )
