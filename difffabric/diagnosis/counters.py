"""What NICs' and switches' counters should show after a run, and how two readings compare."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from difffabric.diagnosis.paths import Paths, PerPort, Routing
from difffabric.engine.results import Result
from difffabric.errors import InputError, unknown
from difffabric.fabric.names import Devices, port_key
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
    "Drop/pkts": "about",
    "PFC Rx": "moves",
    "PFC Tx": "moves",
}
AGREES_WITHIN = 2.0  # a factor, either way


def forecast(result: Result) -> pd.DataFrame:
    """A row for each NIC or switch port and counter: its rise in one run of the traffic."""
    fabric = result._scenario().fabric
    marks, paused_us = (np.asarray(x, float) for x in (result.port_marks, result.port_paused_us))
    (sent, arriving), back = _marks_at_the_ends(result), np.arange(fabric.ports) ^ 1
    cabled = fabric.is_nic & (fabric.kind[fabric.port_peer] != Kind.NVSWITCH)
    node = fabric.port_node
    dropped = np.asarray(result.port_dropped_bytes, float) / result._scenario().nic.packet_bytes
    values = {
        "np_ecn_marked_roce_packets": (cabled, arriving[back]),
        "np_cnp_sent": (cabled, arriving[back]),
        "rp_cnp_handled": (cabled, sent[:-1]),
        "rx_prio_pause_duration": (cabled, paused_us),
        "rx_prio_pause": (cabled, paused_us),
        "EcnMarked/pkts": (fabric.marks, marks),
        "Drop/pkts": (fabric.marks, dropped),
        "PFC Rx": (fabric.marks, paused_us),
        "PFC Tx": (fabric.marks, paused_us[back]),
    }
    names = pd.DataFrame(
        {
            "device": np.array(fabric.device_names)[node],
            "node": np.array(fabric.node_names)[node],
            "port": fabric.port_labels,
            "interface": fabric.interfaces or "",
        }
    )
    tables = [names.assign(counter=name, rise=rise)[has] for name, (has, rise) in values.items()]
    return pd.concat(tables, ignore_index=True)


def _marks_at_the_ends(result: Result) -> tuple[PerPort, PerPort]:
    """By the first port of the marked messages, and by their last.

    A port's marks are shared among the messages by the bytes that each sent through it.
    """
    routing, size = Routing(scenario := result._scenario()), scenario.traffic.bytes
    start_us, finish_us = np.minimum([result.start_us, result.finish_us], float(result.elapsed_us))
    edges_us = np.append(routing.change_us, [np.inf])

    def stretches() -> Iterator[tuple[Paths, np.ndarray]]:
        """The paths between two changes of capacity, and the bytes that took them."""
        for change, (from_us, to_us) in enumerate(pairwise(edges_us)):
            within_us = finish_us.clip(from_us, to_us) - start_us.clip(from_us, to_us)
            if within_us.any():
                yield routing.paths(change), size * within_us / (finish_us - start_us).clip(1e-9)

    sent, arriving, carried = np.zeros((3, scenario.fabric.ports + 1))
    for paths, part in stretches():
        carried += paths.by_port(part)
    per_byte = np.append(result.port_marks, [0]) / carried.clip(1)
    for paths, part in stretches():
        marks = part * paths.mean(per_byte).sum(axis=1)
        sent += paths.first.by_port(marks)
        arriving += paths.last.by_port(marks)
    return sent, arriving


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
    rises: Mapping[str, Mapping[str, float]],
    runs: Sequence[float],
) -> pd.DataFrame:
    """Measured rises, by counter and port, beside those ports' forecasts of several seeds.

    `runs` says for each result how often its traffic ran between the readings.
    """
    tables = [_of_device(forecast(result), device) for result in results]
    rows = []
    for counter in (name for name in COUNTERS if name in rises):
        own, meant = [table[table["counter"] == counter] for table in tables], COUNTERS[counter]
        places, read = _matched(own[0]["interface"].tolist(), rises[counter])
        if not (places and read):
            continue
        if (moved := np.count_nonzero(read)) > len(places):
            raise InputError(
                f"{counter} rose on {moved} ports, and {device} has {len(places)}: name the whole "
                "server, read only its ports, or give a cabling table that names them"
            )
        # Which ports were read may be unknown: then the quietest and the busiest bound them.
        ranked = np.sort([n * each["rise"].iloc[places] for each, n in zip(own, runs, strict=True)])
        fewest, most = ranked[:, : len(read)].sum(axis=1), ranked[:, -len(read) :].sum(axis=1)
        measured, low, high = sum(read), float(fewest.min()), float(most.max())
        if meant == "moves":
            agrees = high > 0 if measured else low == 0
        else:
            least = low / AGREES_WITHIN if meant == "about" else 0
            agrees = least - 1 <= measured <= high * AGREES_WITHIN + 1
        ends = (most,) if meant == "at most" else (fewest, most)
        worded = " to ".join(dict.fromkeys(_worded(meant, float(each.mean())) for each in ends))
        rows.append(
            {"counter": counter, "ports": len(read), "measured": measured}
            | {"forecast": worded, "agrees": bool(agrees)}
            | ({} if meant == "moves" else {"least": low, "most": high})
        )
    if not rows:
        raise InputError(
            f"the readings hold no counter of a port that {device} has; is it the right device?"
        )
    return pd.DataFrame(rows)


def _matched(interfaces: list[str], rises: Mapping[str, float]) -> tuple[list[int], list[float]]:
    """The places of the device's ports that may have been read, and the rises that are theirs.

    Names tell, if the readings and the cabling use names of one kind. A port that the cabling
    lacks then serves another network.
    """
    places = {port_key(name): place for place, name in enumerate(interfaces) if name}
    read = {port_key(name): rise for name, rise in rises.items()}
    known, given = ({re.sub(r"[\d/]", "", name) for name in names} for names in (places, read))
    if not known & given:
        return [*range(len(interfaces))], [*rises.values()]
    return [places[name] for name in read if name in places], [
        read[name] for name in read if name in places
    ]


def _of_device(table: pd.DataFrame, device: str) -> pd.DataFrame:
    if (name := Devices([*table["device"], *table["node"]]).find(device)) is None:
        raise InputError(f"{unknown('server, host or switch', device, table['device'])!s:.300}")
    return table[(table["device"] == name) | (table["node"] == name)]
