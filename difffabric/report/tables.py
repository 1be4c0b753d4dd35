"""The small tables that the terminal, a notebook's cell and the report all show."""

from typing import Any

import numpy as np
import pandas as pd

from difffabric.control.knobs import THRESHOLDS, class_knob
from difffabric.control.laws import EVERY_KNOB
from difffabric.control.setting import Setting
from difffabric.diagnosis.counters import expected_moves
from difffabric.diagnosis.findings import Diagnosis, delays_text
from difffabric.engine.results import Result
from difffabric.report.text import cell, plural
from difffabric.scenario import Scenario

Rows = list[dict[str, Any]]

COST = (
    "Cost is completion time, plus 10% for every 20 us that a byte waits in queues, plus 10% for "
    "every 1% of the time that hosts are paused by PFC."
)
FIGURES = {
    "completion_us": "when the last message finishes",
    "queue_delay_us": "a byte's mean wait in switches",
    "peak_queue_kb": "the longest queue of any switch port",
    "paused_us": "time paused by PFC, summed over ports",
    "cost_us": "completion, with penalties for queues and pauses",
    "dropped_share": "bytes that switches dropped, over the messages' bytes",
}


def figures(result: Result) -> Rows:
    return [
        {"figure": name, "value": float(getattr(result, name)), "meaning": meaning}
        for name, meaning in FIGURES.items()
        if name != "dropped_share" or result._scenario().fabric.may_drop
    ]


def hottest_ports(result: Result, count: int = 5) -> pd.DataFrame:
    """The switch ports with the longest mean queues, then the ports that were paused longest."""
    ports = result.ports()
    ports["port"] = ports.pop("name")
    ports = ports if ports["dropped_bytes"].any() else ports.drop(columns="dropped_bytes")
    queued = ports[~result._scenario().fabric.is_nic & (ports["peak_kb"] >= 1)]
    paused = ports[ports["paused_us"] > 0].nlargest(count // 2, "paused_us")
    return pd.concat([queued.nlargest(count, "mean_kb"), paused]).drop_duplicates("port")


def diagnosis_tables(diagnosis: Diagnosis, most: int = 8) -> dict[str, pd.DataFrame]:
    """By title, ready to show; those with nothing in them are left out."""
    spells = diagnosis.spells
    longest = f": the {most} longest of {len(spells):,}" * (len(spells) > most)
    found = {
        "Jobs": diagnosis.jobs,
        "What delayed them": diagnosis.findings.head(most).drop(columns="advice"),
        f"Spells of pauses{longest}": spells.head(most).sort_values("start_us"),
    }
    return {title: with_delays_as_text(table) for title, table in found.items() if len(table)}


def with_delays_as_text(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(delayed=table["delayed"].map(delays_text)) if "delayed" in table else table


def collectives(result: Result) -> pd.DataFrame:
    """Collectives of one kind and size as one row, with their mean time."""
    table = result.collectives().query("kind != 'iteration'")
    groups = table.groupby(["name", "ranks", "bytes"], sort=False, as_index=False)
    means = {column: (column, "mean") for column in ("time_us", "busbw_gbytes_s")}
    return groups.agg(count=("kind", "size"), **means)


def knob_values(setting: Setting) -> dict[str, str]:
    """Each knob's value as text. Those of many ports or NICs give their span."""

    def text(name: str, value: Any) -> str:
        if not isinstance(value, dict):
            return cell(value)
        if len(value) <= 4:
            return ", ".join(f"{group}: {cell(each)}" for group, each in value.items())
        span = " to ".join(dict.fromkeys(cell(end(value.values())) for end in (min, max)))
        devices = "the ports" if class_knob(name) else "the NICs"
        return f"{span} over {f'{len(value):,} {setting.by}s' if name in THRESHOLDS else devices}"

    return {name: text(name, value) for name, value in setting.to_dict().items()}


def about_knob(name: str) -> dict[str, str]:
    knob = EVERY_KNOB.get(name) or class_knob(name)
    return {"unit": knob.unit if knob else "", "meaning": knob.meaning if knob else ""}


def facts(scenario: Scenario) -> dict[str, str]:
    fabric, traffic, nic = scenario.fabric, scenario.traffic, scenario.nic
    crosses, hosts = traffic.crosses, len(fabric.hosts)
    speeds = "/".join(f"{gbps:g}" for gbps in np.unique(fabric.gbps))
    kinds = ", ".join(dict.fromkeys(c.kind for c in traffic.collectives if c.kind != "iteration"))
    classes = [
        f"{each.name} ({'strict' if each.strict else f'weight {each.weight:g}'}"
        f"{', lossy' * (not each.lossless)})"
        for each in fabric.classes
    ]
    return {
        "fabric": (
            f"{plural(hosts, 'host')} at {fabric.host_gbps:g} Gb/s, "
            f"{plural(fabric.nodes - hosts, 'switch', 'es')} with "
            f"{'up to ' * bool(fabric.buffer_shares)}{fabric.buffer_bytes / 2**20:.4g} MiB, "
            f"{plural(len(fabric.ends), 'link')} "
            f"of {speeds} Gb/s"
        ),
        "traffic": (
            f"{plural(int(crosses.sum()), 'message')}, "
            f"{cell(traffic.bytes[crosses].sum() / 1e6)} MB" + (kinds and f": {kinds}")
        ),
        "NIC": f"{nic.name}, {nic.payload_bytes:,.0f} B packets"
        + f", {nic.efficiency:.1%} of line rate" * (nic.efficiency < 1)
        + f", {nic.startup_us:g} us to start a message" * (nic.startup_us > 0)
        + f", CNPs {nic.cnp_delay_us:g} us late" * (nic.cnp_delay_us > 0)
        + f", {nic.recovery} with a timeout of {cell(nic.retransmit_timeout_us)} us"
        * fabric.is_lossy,
    } | ({"classes": ", ".join(classes)} if fabric.is_lossy or classes[1:] else {})


def counters_text(before: Result, after: Result) -> str:
    if not len(table := expected_moves(before, after)):
        return "\nCounters: nothing is marked or paused, before or after.\n"
    return (
        "\nCounters, as rises a second while this traffic repeats. Pause durations are in us.\n"
        f"`difffabric counters` compares two readings with them.\n{table.to_string(index=False)}\n"
    )
