"""Where a search begins."""

from difffabric.control.laws import EVERY_KNOB, LAW_PRESETS, LAWS
from difffabric.control.setting import Setting
from difffabric.scenario import Scenario


def presets(scenario: Scenario) -> dict[str, Setting]:
    return {name: Setting.preset(name, scenario) for name in LAW_PRESETS[scenario.setting.law]}


def usual(scenario: Scenario) -> list[Setting]:
    """Some keep today's thresholds: traffic that is never marked today then cannot be slowed."""
    today = scenario.setting
    on_nics = [today.replace(**_scaled(each, scenario)) for each in LAWS[today.law].starts_on_nics]
    return [*quick_starts(scenario), *on_nics]


def quick_starts(scenario: Scenario) -> list[Setting]:
    law = scenario.setting.law
    return [Setting.from_dict({"law": law} | _scaled(each, scenario)) for each in LAWS[law].starts]


def _scaled(values: dict[str, float], scenario: Scenario) -> dict[str, float]:
    per_100g = scenario.fabric.host_gbps / 100
    return {
        name: max(value * per_100g, knob.limits[0]) if knob.scales else value
        for name, value in values.items()
        for knob in [EVERY_KNOB[name]]
    }
