"""HPCC's flow completion file, which its analysis scripts read."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from difffabric.errors import InputError, at
from difffabric.fabric.routing import FIRST_SOURCE_PORT, address
from difffabric.files import PathLike
from difffabric.formats.ns3.flows import dports, origin_s_of
from difffabric.formats.text.rows import read_rows
from difffabric.traffic.graph import Traffic
from difffabric.units import natural

COLUMNS = ("src", "dst", "sport", "dport", "bytes", "start_ns", "fct_ns", "standalone_ns")


def read_fct(path: PathLike) -> pd.DataFrame:
    """A row for each finished flow, with node ids in place of addresses."""
    rows = []
    for line, fields in read_rows(path):
        with at(path, line):
            try:
                src, dst = ((int(each, 16) >> 8) & 0xFFFF for each in fields[:2])
                rows.append(dict(zip(COLUMNS, (src, dst, *map(natural, fields[2:])), strict=True)))
            except ValueError:
                raise InputError(f"a row is `sip dip {' '.join(COLUMNS[2:])}`") from None
    return pd.DataFrame(rows, columns=list(COLUMNS), dtype="int64")


def fct_text(
    traffic: Traffic, start_us: ArrayLike, finish_us: ArrayLike, ideal_us: ArrayLike
) -> str:
    """The finished messages that crossed a link, in order of finish, on the flow file's clock."""
    start, finish, ideal = np.array([start_us, finish_us, ideal_us], float)
    done = np.isfinite(finish) & traffic.crosses
    flows = pd.DataFrame({"src": traffic.src, "dst": traffic.dst, "dport": dports(traffic)})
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
