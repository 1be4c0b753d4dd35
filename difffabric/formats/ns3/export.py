"""A scenario and a setting as the input files of HPCC's ns-3 simulator."""

import math
from dataclasses import replace

from difffabric.control.knobs import KNOBS
from difffabric.control.laws import EVERY_KNOB
from difffabric.control.nic import Nic
from difffabric.control.setting import Setting
from difffabric.errors import InputError, warn
from difffabric.fabric.classes import TrafficClass
from difffabric.fabric.pfc import Pfc
from difffabric.formats.devices import thresholds
from difffabric.formats.devices.plan import on_grid
from difffabric.formats.ns3.config import (
    CC_MODES,
    KNOB_KEYS,
    MAP_KEYS,
    map_line,
)
from difffabric.formats.ns3.flows import flows_text
from difffabric.formats.ns3.topology import topology_text
from difffabric.scenario import Scenario
from difffabric.unmodelled import not_modelled

# TIMELY's constants have no key in a config. ns-3 takes them from the environment, times in ns.
_ATTRIBUTES = {
    "rtt_gain": "TimelyAlpha",
    "beta": "TimelyBeta",
    "t_low_us": "TimelyTLow",
    "t_high_us": "TimelyTHigh",
    "min_rtt_us": "TimelyMinRtt",
}


def ns3_files(scenario: Scenario, setting: Setting, stop_s: float | None = None) -> dict[str, str]:
    """Text by file name. Run in their folder, ns-3 writes `fct.txt` and `pfc.txt`.

    Traffic with dependencies, if they are ignored, gets no `flow.txt`.
    """
    _refuse_what_ns3_lacks(scenario, setting)
    if scenario.nic.behaviours != Nic.named("hpcc-ns3").behaviours:
        warn(f"ns-3's NIC is the hpcc-ns3 profile, not this scenario's {scenario.nic.name}")
    if attributes := attribute_defaults(setting):
        warn(
            f"no config holds TIMELY's constants: run ns-3 with NS_ATTRIBUTE_DEFAULT='{attributes}'"
        )
    files = {
        "config.txt": config_text(scenario, setting, stop_s),
        "topology.txt": topology_text(scenario.fabric),
        "trace.txt": "0\n",
    }
    if not scenario.traffic.has_dependencies:
        files["flow.txt"] = flows_text(scenario.traffic, scenario.fabric)
    return files


def attribute_defaults(setting: Setting) -> str:
    """`NS_ATTRIBUTE_DEFAULT` for the knobs that no config holds, if they are not ns-3's own."""
    values = setting.to_dict()
    return ";".join(
        f"ns3::RdmaHw::{attribute}={round(1000 * value) if name.endswith('_us') else value}"
        for name, attribute in _ATTRIBUTES.items()
        if setting.law == "timely" and (value := values[name]) != EVERY_KNOB[name].default
    )


def _refuse_what_ns3_lacks(scenario: Scenario, setting: Setting) -> None:
    fabric, traffic = scenario.fabric, scenario.traffic
    bounded = traffic.window_bytes.any() and not traffic.has_dependencies
    pfc = replace(fabric.pfc, watchdog_us=None)
    kinds = {replace(each, name="any", priority=None) for each in fabric.classes}
    are_unlike = kinds != {TrafficClass("any")} or setting.of_classes
    for name, found, cause in (
        ("dependencies", traffic.has_dependencies, "has no dependencies, so it gets no flow.txt"),
        ("fixed-rate", traffic.fixed_gbps.any(), "has no flows of a fixed rate"),
        ("in_flight", bounded, "has one window for all flows"),
        ("links", fabric.has_parallel_links, "uses only one link between two nodes"),
        ("change", fabric.schedule, "cannot change a link's capacity during a run"),
        ("routing", fabric.routing != "ecmp", f"has no {fabric.routing} routing"),
        ("class", are_unlike, "serves lossless classes in turn, with the same thresholds"),
        ("slow_receiver", fabric.slow_receivers, "has no slow receivers"),
        ("pfc", pfc != Pfc(), "has PFC thresholds of its own, which no file sets"),
    ):
        if found:
            not_modelled(name, f"ns-3 {cause}")


def config_text(scenario: Scenario, setting: Setting, stop_s: float | None = None) -> str:
    nic, values = scenario.nic, setting.to_dict()
    # Whatever the law, ns-3 wants values for DCQCN's keys.
    knobs = {key: (name, KNOBS[name].default) for key, name in KNOB_KEYS["dcqcn"].items()}
    knobs |= {key: (name, values[name]) for key, name in KNOB_KEYS[setting.law].items()}
    stop_s = stop_s or (scenario.limit_us or 60e6 + scenario.traffic.start_us.max()) / 1e6
    never_ns = round((stop_s + 1) * 1e9)
    rows = {
        "ENABLE_QCN": 1,
        "USE_DYNAMIC_PFC_THRESHOLD": 1,
        "PACKET_PAYLOAD_SIZE": round(nic.payload_bytes),
        "TOPOLOGY_FILE": "topology.txt",
        "FLOW_FILE": "flow.txt",
        "TRACE_FILE": "trace.txt",
        "TRACE_OUTPUT_FILE": "mix.tr",
        "FCT_OUTPUT_FILE": "fct.txt",
        "PFC_OUTPUT_FILE": "pfc.txt",
        "SIMULATOR_STOP_TIME": f"{stop_s:.6f}",
        "CC_MODE": CC_MODES[setting.law],
        **{key: _knob_text(name, value) for key, (name, value) in knobs.items()},
        **(_telemetry(scenario) if setting.law == "hpcc" else {}),
        "ERROR_RATE_PER_LINK": 0,
        "L2_CHUNK_SIZE": 4000,
        "L2_ACK_INTERVAL": 1,
        "L2_BACK_TO_ZERO": 0,
        "GLOBAL_T": int(not nic.window_per_pair),
        "VAR_WIN": int(nic.window_scales),
        "RATE_BOUND": 1,
        "ACK_HIGH_PRIO": int(nic.acks_pass_pause),
        "LINK_DOWN": "0 0 0",
        "ENABLE_TRACE": 0,
        "BUFFER_SIZE": on_grid("BUFFER_SIZE", scenario.fabric.buffer_bytes / 2**20, 1, 4095),
        "QLEN_MON_FILE": "qlen.txt",
        "QLEN_MON_START": never_ns,
        "QLEN_MON_END": never_ns,
    }
    lines = [f"{key} {value}" for key, value in rows.items()]
    # ns-3 skips words that it does not know, so this stands as a comment.
    return "\n".join(["# difffabric export, format 1", *lines, *_maps(scenario, setting), ""])


def _telemetry(scenario: Scenario) -> dict[str, int]:
    """`INT_MULTI` scales the units in which ports report, so that fast ones do not overflow."""
    multiple = math.ceil(scenario.fabric.host_gbps / 25)
    return {"INT_MULTI": multiple, "MULTI_RATE": 0, "SAMPLE_FEEDBACK": 0}


def _knob_text(name: str, value: float) -> str:
    if name in ("g", "target_utilization"):
        return repr(value)
    if EVERY_KNOB[name].unit == "Mb/s":
        return f"{value:.12g}Mb/s"
    return str(on_grid(name, value, *EVERY_KNOB[name].limits))


def _maps(scenario: Scenario, setting: Setting) -> list[str]:
    fabric = scenario.fabric
    profiles = thresholds.profiles(scenario, setting)
    if any(profile.group for profile in profiles):
        raise InputError(
            f"ns-3 holds thresholds by port speed only, and this setting's differ by {setting.by}"
        )
    # The simulators want an entry for every speed at a switch, NVSwitches too, which never mark.
    unmarked = thresholds.Ecn(*(KNOBS[name].default for name in MAP_KEYS.values()))
    by_gbps = dict.fromkeys(fabric.port_gbps.tolist(), unmarked)
    for gbps, _, (kmin_kb, kmax_kb, pmax) in profiles:
        whole = (on_grid(f"a {gbps:g}G threshold in KB", kb, 0, 4e6) for kb in (kmin_kb, kmax_kb))
        by_gbps[gbps] = thresholds.Ecn(*whole, pmax)  # type: ignore[call-arg]
    return [
        map_line(key, {gbps: getattr(ecn, name) for gbps, ecn in by_gbps.items()})
        for key, name in MAP_KEYS.items()
    ]
