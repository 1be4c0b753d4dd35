"""What HPCC's ns-3 simulator calls each law and its knobs."""

from difffabric.control.laws import EVERY_KNOB
from difffabric.control.setting import Setting

CC_MODES = {"dcqcn": 1, "hpcc": 3, "timely": 7, "dctcp": 8}

_EVERY_LAW = {"MIN_RATE": "min_rate_mbps", "HAS_WIN": "window"}
KNOB_KEYS = {
    "dcqcn": {
        "EWMA_GAIN": "g",
        "ALPHA_RESUME_INTERVAL": "alpha_interval_us",
        "RATE_DECREASE_INTERVAL": "decrease_interval_us",
        "RP_TIMER": "increase_timer_us",
        "FAST_RECOVERY_TIMES": "fast_recovery_steps",
        "RATE_AI": "ai_mbps",
        "RATE_HAI": "hai_mbps",
        "CLAMP_TARGET_RATE": "clamp_target",
        **_EVERY_LAW,
    },
    "dctcp": {"EWMA_GAIN": "g", "DCTCP_RATE_AI": "ai_mbps", **_EVERY_LAW},
    "timely": {"RATE_AI": "ai_mbps", "RATE_HAI": "hai_mbps", **_EVERY_LAW},
    "hpcc": {
        "RATE_AI": "ai_mbps",
        "U_TARGET": "target_utilization",
        "MI_THRESH": "max_stage",
        "FAST_REACT": "fast_react",
        **_EVERY_LAW,
    },
}
# TIMELY's constants have no key in a config. ns-3 takes them from the environment, times in ns.
_ATTRIBUTES = {
    "rtt_gain": "TimelyAlpha",
    "beta": "TimelyBeta",
    "t_low_us": "TimelyTLow",
    "t_high_us": "TimelyTHigh",
    "min_rtt_us": "TimelyMinRtt",
}


def attribute_defaults(setting: Setting) -> str:
    """`NS_ATTRIBUTE_DEFAULT` for the knobs that no config holds, if they are not ns-3's own."""
    values = setting.to_dict()
    return ";".join(
        f"ns3::RdmaHw::{attribute}={round(1000 * value) if name.endswith('_us') else value}"
        for name, attribute in _ATTRIBUTES.items()
        if setting.law == "timely" and (value := values[name]) != EVERY_KNOB[name].default
    )
