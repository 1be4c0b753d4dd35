"""The causes that a diagnosis tells apart, and what would mend each in a given run."""

from enum import StrEnum
from typing import Literal, NamedTuple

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


class Remedy(NamedTuple):
    knob_mends: Literal["yes", "partly", "no"]
    advice: str


def remedy(cause: Cause, scenario: Scenario, message: int, paused: bool, shared: bool) -> Remedy:
    """`message` lost most to the cause. It may have `paused` ports, or `shared` one among jobs."""
    setting = scenario.setting
    match cause:
        case Cause.INCAST:
            knobs = (
                "a lower kmin_kb and kmax_kb" if setting.heeds_marks else "see `difffabric tune`"
            )
            advice = f"A knob can end its pauses, and so spare other traffic: {knobs}. " * paused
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


def _wider(scenario: Scenario, message: int) -> str:
    traffic, nccl = scenario.traffic, scenario.nccl or Nccl()
    if (collective := traffic.collective[message]) == NONE:
        return "raise its `window_bytes`"
    if traffic.collectives[collective].kind in ("all-to-all", "send-receive", "send"):
        return "raise NCCL's `p2p_net_chunksize`, with a `buffsize` of 8 such chunks"
    if traffic.window_bytes[message] * nccl.queue_pairs >= nccl.buffer_bytes:
        return "raise NCCL's `buffsize`"
    return 'NCCL\'s chunks are small here, so try `proto = "Simple"`, or larger collectives'
