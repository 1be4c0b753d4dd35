"""What NICs' and switches' counters should show after a run, and how two readings compare."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from difffabric.engine.build import route
from difffabric.engine.results import Result
from difffabric.errors import InputError, unknown
from difffabric.fabric.routing import NO_PORT
from difffabric.fabric.topology import Kind

# How each forecast is meant. The model has no count of CNPs or of pause frames: a CNP needs a
# mark, and for frames the forecast is the time paused, which says only whether they move.
COUNTERS = {
    "np_ecn_marked_roce_packets": "about",
    "np_cnp_sent": "at most",
    "rp_cnp_handled": "at most",
    "rx_prio_pause_duration": "about",
    "rx_prio_pause": "moves",
    "EcnMarked/pkts": "about",
    "PFC Rx": "moves",
    "PFC Tx": "moves",
}
AGREES_WITHIN = 2.0  # a factor, either way


def forecast(result: Result) -> pd.DataFrame:
    """A row for each NIC or switch port and counter: its rise in one run of the traffic.

    A port's marks are shared among the messages that cross it by their bytes.
    """
    scenario = result._scenario()
    fabric, traffic, ports = scenario.fabric, scenario.traffic, route(scenario).data
    marks, paused_us = (np.asarray(x, float) for x in (result.port_marks, result.port_paused_us))
    message, hop = np.nonzero(ports != NO_PORT)
    port, size = ports[message, hop], traffic.bytes[message]
    share = marks[port] * size / np.bincount(port, size, fabric.ports)[port].clip(1)
    by_message = np.bincount(message, share, len(traffic))
    received, sent = (
        np.bincount(end, by_message, fabric.nodes) for end in (traffic.dst, traffic.src)
    )
    cabled = fabric.is_nic & (fabric.kind[fabric.port_peer] != Kind.NVSWITCH)
    node = fabric.port_node
    links = np.bincount(node[cabled], minlength=fabric.nodes).clip(1)[node]
    values = {
        "np_ecn_marked_roce_packets": (cabled, received[node] / links),
        "np_cnp_sent": (cabled, received[node] / links),
        "rp_cnp_handled": (cabled, sent[node] / links),
        "rx_prio_pause_duration": (cabled, paused_us),
        "rx_prio_pause": (cabled, paused_us),
        "EcnMarked/pkts": (fabric.marks, marks),
        "PFC Rx": (fabric.marks, paused_us),
        "PFC Tx": (fabric.marks, paused_us[np.arange(fabric.ports) ^ 1]),
    }
    names = pd.DataFrame(
        {
            "device": np.array(fabric.device_names)[node],
            "node": np.array(fabric.node_names)[node],
            "port": fabric.port_labels,
        }
    )
    tables = [names.assign(counter=name, rise=rise)[has] for name, (has, rise) in values.items()]
    return pd.concat(tables, ignore_index=True)


def expected_moves(before: Result, after: Result) -> pd.DataFrame:
    """For each counter, the device on which it changes most, and its rise a second there."""
    old, new = (
        forecast(run).groupby(["counter", "device"])["rise"].sum() / float(run.elapsed_us) * 1e6
        for run in (before, after)
    )
    rows = []
    for counter, meant in COUNTERS.items():
        if counter in old and max(old[counter].max(), new[counter].max()) >= 1:
            moved = (new[counter] - old[counter]).abs()
            device = (moved if moved.any() else new[counter]).idxmax()
            rates = (_worded(meant, each[counter][device]) for each in (old, new))
            rows.append((counter, device, *rates))
    return pd.DataFrame(rows, columns=["counter", "device", "before", "after"])


def _worded(meant: str, rise: float) -> str:
    if meant == "moves" or rise < 1:
        return "rises" if rise >= 1 else "still"
    return f"{meant} {float(f'{rise:.2g}'):,.0f}"


def compare(
    results: Sequence[Result],
    device: str,
    rises: Mapping[str, Sequence[float]],
    runs: Sequence[float],
) -> pd.DataFrame:
    """Measured rises, one for each port that was read, beside the forecasts of several seeds.

    `runs` says for each result how often its traffic ran between the readings.
    """
    tables = [_of_device(forecast(result), device) for result in results]
    rows = []
    for counter in (name for name in COUNTERS if name in rises):
        own = [table.loc[table["counter"] == counter, "rise"] for table in tables]
        if not len(own[0]):
            continue
        read = min(len(rises[counter]) / len(own[0]), 1)  # fewer ports were read than it has
        totals = [each.sum() * read * count for each, count in zip(own, runs, strict=True)]
        measured, low, high, meant = (
            sum(rises[counter]),
            min(totals),
            max(totals),
            COUNTERS[counter],
        )
        if meant == "moves":
            agrees = high > 0 if measured else low == 0
        else:
            least = low / AGREES_WITHIN if meant == "about" else 0
            agrees = least - 1 <= measured <= high * AGREES_WITHIN + 1
        rows.append(
            {"counter": counter, "ports": len(rises[counter]), "measured": measured}
            | {"forecast": _worded(meant, float(np.mean(totals))), "agrees": bool(agrees)}
            | ({} if meant == "moves" else {"least": low, "most": high})
        )
    if not rows:
        raise InputError(f"the readings hold no counter that {device} has; is it the right device?")
    return pd.DataFrame(rows)


def _of_device(table: pd.DataFrame, device: str) -> pd.DataFrame:
    own = table[(table["device"] == device) | (table["node"] == device)]
    if not len(own):
        raise InputError(f"{unknown('server, host or switch', device, table['device'])!s:.300}")
    return own
