"""Where a search begins."""

from difffabric.control.knobs import EVERY_KNOB
from difffabric.control.presets import LAW_PRESETS
from difffabric.control.setting import Setting
from difffabric.scenario import Scenario

# Published settings were chosen for long flows, and recover over milliseconds. Tuned ones mark
# early, cut gently and recover fast, so two starts lie there; the numbers are for 100 Gb/s hosts.
_QUICK = {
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
_STARTS: dict[str, tuple[dict[str, float], ...]] = {
    "dcqcn": (_QUICK, _QUICK | {"clamp_target": 1}, _DEEP),
    "dctcp": ({"kmin_kb": 60, "kmax_kb": 60},),
    "timely": ({"t_low_us": 15, "t_high_us": 100, "beta": 0.3, "ai_mbps": 500, "hai_mbps": 2000},),
    "hpcc": ({"target_utilization": 0.99, "ai_mbps": 200},),
}


def presets(scenario: Scenario) -> dict[str, Setting]:
    return {name: Setting.preset(name, scenario) for name in LAW_PRESETS[scenario.setting.law]}


def usual(scenario: Scenario) -> list[Setting]:
    return [*presets(scenario).values(), *quick_starts(scenario)]


def quick_starts(scenario: Scenario) -> list[Setting]:
    per_100g, law = scenario.fabric.host_gbps / 100, scenario.setting.law

    def scaled(name: str, value: float) -> float:
        knob = EVERY_KNOB[name]
        return max(value * per_100g, knob.limits[0]) if knob.scales else value

    return [
        Setting.from_dict({"law": law} | {name: scaled(name, v) for name, v in values.items()})
        for values in _STARTS[law]
    ]
