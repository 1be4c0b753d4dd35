"""The causes that a diagnosis tells apart, and whether a DCQCN knob can mend each."""

from enum import StrEnum


class Cause(StrEnum):
    INCAST = "incast"
    COLLISION = "ECMP collision"
    SLOW_LINK = "slow link"
    SLOW_RECOVERY = "slow recovery"
    OVERSUBSCRIPTION = "oversubscription"


# Whether a knob mends the delay, and what does.
REMEDIES = {
    Cause.INCAST: (
        "partly",
        "A knob can end its pauses, and so spare other traffic: a lower kmin_kb and kmax_kb. "
        "No knob makes the port faster: `stagger` the senders, or spread the receivers.",
    ),
    Cause.COLLISION: (
        "no",
        "No knob moves a flow to the idle links beside it: try more `queue_pairs`, another "
        '`ecmp_seed`, or `routing = "adaptive"`.',
    ),
    Cause.SLOW_LINK: ("no", "No knob mends it: repair the link, or take it out of service."),
    Cause.SLOW_RECOVERY: (
        "yes",
        "A knob mends it: a shorter increase_timer_us, larger ai_mbps and hai_mbps, or gentler "
        "cuts. `difffabric tune` finds how far.",
    ),
    Cause.OVERSUBSCRIPTION: (
        "no",
        "No knob adds capacity, and the links beside it are as full: lower `oversubscription` "
        "with more `spines`, or place the job's `hosts` closer together.",
    ),
}
