"""Flow files of HPCC and of ConWeave, and the file of their completions that scripts read."""

import re
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd
from jaxtyping import Int
from numpy.typing import ArrayLike

from difffabric.errors import InputError, at
from difffabric.fabric.routing import DESTINATION_PORT, FIRST_SOURCE_PORT, address
from difffabric.fabric.topology import Fabric
from difffabric.files import PathLike
from difffabric.formats.text.rows import Row, counted, data_rows, read_rows
from difffabric.traffic.graph import MAX_MESSAGES, OWN_QUEUE_PAIR, Traffic
from difffabric.units import natural, number

_DPORT = str(DESTINATION_PORT)
_PRIORITY = 3
_PLAIN = re.compile(r"(\d{1,15} ){5}\d{1,15}(\.\d+)?")
_LEAST_PACKET_BYTES = 64
_MAX_FLOW_BYTES = 2**32 - 1  # ns-3 reads a size into 32 bits

_FCT_COLUMNS = ("src", "dst", "sport", "dport", "bytes", "start_ns", "fct_ns", "standalone_ns")


@dataclass(frozen=True, eq=False, repr=False)
class Flows(Traffic):
    """Traffic that remembers what analysis scripts select flows by."""

    dport: Int[np.ndarray, " message"] | None = None
    origin_s: float = 0.0  # the file's time of the first flow, which is our time 0


def read_flows(path: PathLike, fabric: Fabric | None = None) -> Flows:
    header = next(rows := data_rows(path))
    with at(path, header.line):
        if len(header.fields) != 1:
            raise InputError("a flow file starts with the number of flows, alone on its line")
        count = natural(header.fields[0])
        if not 0 < count <= MAX_MESSAGES:
            raise InputError(f"the file counts {count:,} flows; it needs 1 to {MAX_MESSAGES:,}")
    first = next(rows := counted(path, rows, count, "flows"))
    _refuse_ns3_rdma(path, first)
    table = np.fromiter((_flow(path, row, first) for row in chain([first], rows)), (float, 6))
    src, dst, priority, dport, size, start_s = table.T
    start_us = np.round((start_s - start_s.min()) * 1e6, 4)
    flows = Flows.of(src, dst, size, start_us=start_us, queue_pair=OWN_QUEUE_PAIR)
    with at(path):
        flows = flows.by_priority(priority.astype(int), fabric)
    return flows.replace(dport=dport.astype(int), origin_s=float(start_s.min()))


def _refuse_ns3_rdma(path: PathLike, row: Row) -> None:
    """Its start and end, read as HPCC's, would be a flow of a few bytes that starts later."""
    with at(path, row.line):
        times = [field.replace(",", ".") for field in row.fields[4:]]
        if len(times) != 2 or not all(re.fullmatch(r"\d+(\.\d+)?", each) for each in times):
            return
        if float(times[0]) < min(float(times[1]), _LEAST_PACKET_BYTES):
            raise InputError(
                "this looks like a flow of ns3-rdma, `src dst priority packets start end`, whose "
                "files are not read; write HPCC's `src dst priority dport bytes start_seconds`"
            )


def _flow(path: PathLike, row: Row, first: Row) -> tuple[float, ...]:
    fields = row.fields if len(first.fields) != 5 else [*row.fields[:3], _DPORT, *row.fields[3:]]
    if len(fields) == 6 and _PLAIN.fullmatch(" ".join(fields)):  # five times as fast
        return tuple(map(float, fields))
    with at(path, row.line):
        if len(fields) != 6:
            raise InputError(
                f"{len(row.fields)} fields; every flow is `src dst priority dport bytes "
                "start_seconds`, or every flow is that without `dport`"
            )
        if (start_s := number(fields[5])) < 0:
            raise InputError(f"a flow cannot start at {fields[5]} s")
        return *map(natural, fields[:5]), start_s


def _dports(traffic: Traffic) -> Int[np.ndarray, " message"]:
    given = traffic.dport if isinstance(traffic, Flows) else None
    return np.full(len(traffic), DESTINATION_PORT) if given is None else given


def origin_s_of(traffic: Traffic) -> float:
    return traffic.origin_s if isinstance(traffic, Flows) else 0.0


def flow_order(traffic: Traffic) -> Int[np.ndarray, " flow"]:
    """The message on each row of `flows_text`: those that cross a link, by start time."""
    order = np.argsort(np.maximum(traffic.start_us, traffic.gap_us), kind="stable")
    return order[(traffic.crosses & (traffic.bytes > 0))[order]]


def flows_text(traffic: Traffic, fabric: Fabric) -> str:
    if traffic.bytes.max() > _MAX_FLOW_BYTES:
        raise InputError("ns-3 cannot send a flow of 4 GiB or more; split the largest messages")
    start_s = np.maximum(traffic.start_us, traffic.gap_us) / 1e6
    given = [each.priority for each in fabric.classes]
    free = (each for each in (_PRIORITY, 4, 5, 6, 7, 2, 1, 0) if each not in given)
    priority = np.array([next(free) if p is None else p for p in given])[traffic.class_on(fabric)]
    size, dport = np.ceil(traffic.bytes), _dports(traffic)
    rows = [
        f"{traffic.src[i]} {traffic.dst[i]} {priority[i]} {dport[i]} {size[i]:.0f} {start_s[i]:.9f}"
        for i in flow_order(traffic)
    ]
    return "\n".join([str(len(rows)), *rows, ""])


def read_fct(path: PathLike) -> pd.DataFrame:
    """A row for each finished flow, with node ids in place of addresses."""
    rows = []
    for line, fields in read_rows(path):
        with at(path, line):
            try:
                src, dst = ((int(each, 16) >> 8) & 0xFFFF for each in fields[:2])
                rows.append(
                    dict(zip(_FCT_COLUMNS, (src, dst, *map(natural, fields[2:])), strict=True))
                )
            except ValueError:
                raise InputError(f"a row is `sip dip {' '.join(_FCT_COLUMNS[2:])}`") from None
    return pd.DataFrame(rows, columns=list(_FCT_COLUMNS), dtype="int64")


def fct_text(
    traffic: Traffic, start_us: ArrayLike, finish_us: ArrayLike, ideal_us: ArrayLike
) -> str:
    """The finished messages that crossed a link, in order of finish, on the flow file's clock."""
    start, finish, ideal = np.array([start_us, finish_us, ideal_us], float)
    done = np.isfinite(finish) & traffic.crosses
    flows = pd.DataFrame({"src": traffic.src, "dst": traffic.dst, "dport": _dports(traffic)})
    flows = flows.assign(bytes=traffic.bytes, start=start, finish=finish, ideal=ideal)
    flows = flows[done].sort_values("start", kind="stable")
    sport = (FIRST_SOURCE_PORT + flows.groupby(["src", "dst"]).cumcount()) % 2**16
    flows = flows.assign(sport=sport).sort_values("finish", kind="stable")
    origin_ns = origin_s_of(traffic) * 1e9
    columns = (
        address(flows["src"].to_numpy()),
        address(flows["dst"].to_numpy()),
        flows["sport"],
        flows["dport"],
        flows["bytes"],
        origin_ns + 1000 * flows["start"],
        1000 * (flows["finish"] - flows["start"]),
        1000 * flows["ideal"],
    )
    return "".join(map("{:08x} {:08x} {} {} {:.0f} {:.0f} {:.0f} {:.0f}\n".format, *columns))
