"""The causes that a diagnosis tells apart, and what would mend each in a given run."""

from enum import StrEnum
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool

from difffabric.fabric.nics import ports_named
from difffabric.scenario import Scenario
from difffabric.traffic.graph import NONE
from difffabric.traffic.nccl import Nccl


class Cause(StrEnum):
    INCAST = "incast"
    COLLISION = "ECMP collision"
    SLOW_LINK = "slow link"
    SLOW_RECOVERY = "slow recovery"
    OVERSUBSCRIPTION = "oversubscription"
    SMALL_WINDOW = "small window"
    DISTANCE = "distance"
    LOSS = "loss"
    SLOW_RECEIVER = "slow receiver"
    OTHER_CLASS = "another class"


class Remedy(NamedTuple):
    knob_mends: Literal["yes", "partly", "no"]
    advice: str


def unheeded(scenario: Scenario) -> Bool[np.ndarray, " message"]:
    """The messages whose marks slow nothing, as DCQCN is off on the NIC at either end."""
    fabric, traffic, nic = scenario.fabric, scenario.traffic, scenario.nic
    off = np.zeros(len(traffic), bool)
    for names, hosts in ((nic.ignore_cnps, traffic.src), (nic.send_no_cnps, traffic.dst)):
        if names and scenario.setting.heeds_marks:
            off |= np.isin(hosts, fabric.port_node[ports_named(fabric, names)])
    return off


def remedy(cause: Cause, scenario: Scenario, message: int, paused: bool, shared: bool) -> Remedy:
    """`message` lost most to the cause. It may have `paused` ports, or `shared` one among jobs."""
    setting = scenario.setting
    match cause:
        case Cause.INCAST:
            advice = f"{_against_pauses(scenario)} " if paused else ""
            advice += "No knob makes the port faster: spread the receivers"
            advice += ", or run these jobs at different times" * shared
            return Remedy("partly" if paused else "no", f"{advice}.")
        case Cause.COLLISION:
            is_given = (scenario.traffic.path[message] != NONE).any()
            ways = "another `path`" if is_given else "more `queue_pairs`, another `ecmp_seed`"
            advice = (
                f"No knob moves a flow to the idle links beside it: try {ways}, "
                'or `routing = "adaptive"`.'
            )
        case Cause.SLOW_RECOVERY if setting.law == "dcqcn":
            return Remedy(
                "yes",
                "A knob mends it: a shorter increase_timer_us, larger ai_mbps and hai_mbps, or "
                "gentler cuts. `difffabric tune` finds how far.",
            )
        case Cause.SLOW_RECOVERY:
            advice = f"A knob of {setting.law.upper()} mends it: `difffabric tune` finds which."
            return Remedy("yes", advice)
        case Cause.LOSS:
            return Remedy("partly", _against_loss(scenario, message))
        case Cause.OTHER_CLASS:
            advice = (
                "A weight moves time between classes: raise the delayed one's, or make it strict."
            )
            return Remedy("partly", advice)
        case Cause.SLOW_RECEIVER:
            advice = "No knob makes the host take data faster: check its PCIe link and its memory."
            return Remedy(
                "partly" if paused else "no", f"{_against_pauses(scenario)} " * paused + advice
            )
        case Cause.SLOW_LINK:
            advice = "No knob mends it: repair the link."
        case Cause.OVERSUBSCRIPTION:
            advice = (
                "No knob adds capacity, and the links beside it are as full: add links there, or "
                "place the job's `hosts` closer together."
            )
        case Cause.SMALL_WINDOW:
            advice = f"Too few bytes are in flight for the round trip: {_wider(scenario, message)}."
        case Cause.DISTANCE:
            advice = "No knob shortens a round trip: place the job's `hosts` closer together."
    return Remedy("no", advice)


def _against_pauses(scenario: Scenario) -> str:
    if unheeded(scenario).any():
        return (
            "DCQCN is off on some NICs: turn it on to end the pauses, and so spare other traffic."
        )
    knobs = (
        "a lower kmin_kb and kmax_kb" if scenario.setting.heeds_marks else "see `difffabric tune`"
    )
    return f"A knob can end its pauses, and so spare other traffic: {knobs}."


def _against_loss(scenario: Scenario, message: int) -> str:
    fabric, nic = scenario.fabric, scenario.nic
    if fabric.classes[scenario.traffic.class_on(fabric)[message]].lossless:
        return "A PFC watchdog discarded what had been paused too long: end the cause of the pause."
    ways = [
        "a shorter `retransmit_timeout`",
        *['`recovery = "selective"`'] * (nic.recovery != "selective"),
    ]
    return f"Marking sooner drops less. Each drop costs less with {', or '.join(ways)}."


def _wider(scenario: Scenario, message: int) -> str:
    traffic, nccl = scenario.traffic, scenario.nccl or Nccl()
    if (collective := traffic.collective[message]) == NONE:
        return "raise its `window_bytes`"
    if traffic.collectives[collective].kind in ("all-to-all", "send-receive", "send"):
        return "raise NCCL's `p2p_net_chunksize`, with a `buffsize` of 8 such chunks"
    if traffic.window_bytes[message] * nccl.queue_pairs >= nccl.buffer_bytes:
        return "raise NCCL's `buffsize`"
    return 'NCCL\'s chunks are small here, so try `proto = "Simple"`, or larger collectives'
