"""A setting as plans for devices, or as ns-3's files. Nothing here touches a device."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from difffabric.control.knobs import KNOBS, THRESHOLDS, is_weight
from difffabric.control.setting import Setting
from difffabric.engine.build import per_port
from difffabric.errors import InputError, unknown
from difffabric.fabric.names import numbered
from difffabric.formats.devices.connectx.dump import Dump
from difffabric.formats.devices.connectx.plan import nic_plans
from difffabric.formats.devices.plan import HEADER, STEM, Plan, Target, comment
from difffabric.formats.devices.switches import SYSTEMS, Switch
from difffabric.formats.devices.switches.plan import switch_plans
from difffabric.formats.ns3 import export as ns3_export
from difffabric.scenario import Scenario

NIC_TOOLS = ("mlxconfig", "sysfs")
FORMATS = (*NIC_TOOLS, *SYSTEMS, "ns3")
_NO_WAY_BACK = (
    "No way back is written, as nothing shows what runs today. Save that first, "
    "and export again with the saved file as --current:"
)


@dataclass(frozen=True)
class Export:
    """`files` apply the setting, the main one first. `way_back` restores what the dumps show."""

    files: dict[str, str]
    way_back: dict[str, str]
    steps: str = ""  # for each group of devices: save, apply, verify and go back
    how_to_save: str = ""  # for the devices that have no way back

    @property
    def text(self) -> str:
        return next(iter(self.files.values()))

    @property
    def way_back_text(self) -> str:
        return next(iter(self.way_back.values()), self.how_to_save)


def export(scenario: Scenario, setting: Setting, to: str, target: Target | None = None) -> Export:
    """A plan changes the target's knobs, and those that differ from the scenario's setting.

    The way back comes of `scenario.sources`, and never of a preset that the scenario names.
    """
    to, target = re.sub(r"[-_ ]", "", to.lower()), target or Target()
    if to not in FORMATS:
        raise unknown("format", to, FORMATS)
    if to == "ns3":
        back = ns3_export.config_text(scenario, scenario.setting)
        return Export(ns3_export.ns3_files(scenario, setting), {"way-back-config.txt": back})
    if (law := setting.law) != "dcqcn" and not (to in SYSTEMS and setting.heeds_marks):
        raise InputError(f"{to} has nothing to set for {law.upper()}; it can be exported to ns3")
    if to in NIC_TOOLS and (law := scenario.setting.law) != "dcqcn":
        raise InputError(f"the current setting is one of {law.upper()}; give DCQCN's as --current")
    target = replace(target, knobs={*target.knobs, *_differing(scenario, setting)})
    if to in NIC_TOOLS:
        return _assembled(to, nic_plans(scenario, setting, to, target))
    switches = [each for each in scenario.sources if isinstance(each, Switch)]
    return _assembled(to, switch_plans(scenario, setting, SYSTEMS[to], target, switches))


def _differing(scenario: Scenario, setting: Setting) -> list[str]:
    """The knobs that some device must change. The scenario's own setting is exported whole, but
    to NICs whose dumps it came from.
    """
    if setting is scenario.setting:
        has_dumps = any(isinstance(each, Dump) for each in scenario.sources)
        return [*(THRESHOLDS if has_dumps else KNOBS), *scenario.by_class(setting).of_classes]
    old, new = (per_port(scenario, each, spelled_out=True) for each in (scenario.setting, setting))
    marks = np.append(scenario.fabric.marks, False)
    names = [*KNOBS, *(name for name in new.of_classes if not is_weight(name))]
    differs = {name: ~np.isclose(old[name], new[name], rtol=1e-6, atol=0) for name in names}
    on_switches = {*THRESHOLDS, *new.of_classes}
    before, after = scenario.weights(scenario.setting), scenario.weights(setting)
    knobs = [k for k, at in differs.items() if np.any(at & marks if k in on_switches else at)]
    return knobs + [f"{name}.weight" for name in after if after[name] != before[name]]


def _assembled(to: str, plans: Sequence[Plan]) -> Export:
    """With several plans, each file is named after its devices."""
    mark = SYSTEMS[to].mark if to in SYSTEMS else "#"
    names = numbered([re.sub(r"(?a)[^\w-]", "_", plan.name)[:60].lower() for plan in plans])
    stems = [to] if len(plans) == 1 else [f"{to}-{name.replace(' ', '-')}" for name in names]
    files: dict[str, str] = {}
    way_back: dict[str, str] = {}
    steps = [HEADER]
    for stem, plan in zip(stems, plans, strict=True):
        apply, back = _named(stem, plan.apply), _named(f"way-back-{stem}", plan.way_back)
        files, way_back = files | apply, way_back | back
        steps += [
            "",
            comment(plan.subject, "For"),
            "1. Save what runs today, in a new file:",
            *_indented(plan.saving("before")),
        ]
        steps += [f"2. Apply {list(apply)[-1]}.", "3. Verify:", *_indented(plan.verify)]
        steps.append("   Save to another new file; an export from that should change nothing:")
        steps += _indented(plan.saving("after"))
        steps.append(
            f"4. To go back, apply {list(back)[-1]}."
            if back
            else "4. To go back: before step 2, export again with step 1's file as --current."
        )
    unsaved = [line for plan in plans if not plan.way_back for line in plan.saving("before")]
    lines = [comment(line.lstrip("#! "), mark) for line in (_NO_WAY_BACK, *dict.fromkeys(unsaved))]
    return Export(files, way_back, "\n".join([*steps, ""]), "\n".join([*lines, ""]) * bool(unsaved))


def _named(stem: str, texts: dict[str, str]) -> dict[str, str]:
    return {stem + suffix: text.replace(STEM, stem) for suffix, text in texts.items()}


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"     {line}" for line in lines]
