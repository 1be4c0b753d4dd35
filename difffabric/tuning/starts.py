"""Where a search begins."""

from typing import Any

from difffabric.control.knobs import EVERY_KNOB, THRESHOLDS
from difffabric.control.presets import LAW_PRESETS
from difffabric.control.setting import Setting
from difffabric.scenario import Scenario

# Published settings were chosen for long flows, and recover over milliseconds. Tuned ones mark
# early, cut gently and recover fast, so two starts lie there; the numbers are for 100 Gb/s hosts.
_QUICK: dict[str, float] = {
    "alpha_interval_us": 2,
    "decrease_interval_us": 5,
    "increase_timer_us": 30,
    "fast_recovery_steps": 2,
    "ai_mbps": 100,
    "hai_mbps": 1000,
    "min_rate_mbps": 1500,
    "kmin_kb": 15,
    "kmax_kb": 400,
    "pmax": 0.4,
}
_DEEP = _QUICK | {"increase_timer_us": 50, "kmin_kb": 150, "kmax_kb": 2500, "pmax": 0.15}
# These two mark all at once above a deep queue, and so keep links full under nearly any traffic.
# They were searched for on the guards of three fabrics, under ConnectX and under ns-3's NIC.
_FULL = _QUICK | {"increase_timer_us": 20, "hai_mbps": 6000, "kmin_kb": 1000, "kmax_kb": 1000}
_FULL_CONNECTX = _FULL | {"g": 0.05, "alpha_interval_us": 1, "ai_mbps": 1500, "rpg_min_dec_fac": 75}
_FULL_NS3 = _FULL | {"g": 0.03, "alpha_interval_us": 80, "fast_recovery_steps": 1, "ai_mbps": 50}
_FULL_LINKS = (_FULL_CONNECTX, _FULL_NS3)
_STARTS: dict[str, tuple[dict[str, Any], ...]] = {
    "dcqcn": (_QUICK, _QUICK | {"clamp_target": 1}, _DEEP, *_FULL_LINKS),
    "dctcp": ({"kmin_kb": 60, "kmax_kb": 60},),
    "timely": ({"t_low_us": 15, "t_high_us": 100, "beta": 0.3, "ai_mbps": 500, "hai_mbps": 2000},),
    "hpcc": ({"target_utilization": 0.99, "ai_mbps": 200},),
}


def presets(scenario: Scenario) -> dict[str, Setting]:
    return {name: Setting.preset(name, scenario) for name in LAW_PRESETS[scenario.setting.law]}


def usual(scenario: Scenario) -> list[Setting]:
    """Some keep today's thresholds: traffic that is never marked today then cannot be slowed."""
    today = scenario.setting
    on_nics = [
        today.replace(**{k: v for k, v in _scaled(each, scenario).items() if k not in THRESHOLDS})
        for each in _STARTS[today.law]
        if each in _FULL_LINKS
    ]
    return [*quick_starts(scenario), *on_nics]


def quick_starts(scenario: Scenario) -> list[Setting]:
    law = scenario.setting.law
    return [Setting.from_dict({"law": law} | _scaled(each, scenario)) for each in _STARTS[law]]


def _scaled(values: dict[str, float], scenario: Scenario) -> dict[str, float]:
    per_100g = scenario.fabric.host_gbps / 100
    return {
        name: max(value * per_100g, knob.limits[0]) if knob.scales else value
        for name, value in values.items()
        for knob in [EVERY_KNOB[name]]
    }
