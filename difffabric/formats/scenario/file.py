"""Scenario files: TOML with a fabric, its traffic and its current setting."""

from dataclasses import replace
from pathlib import Path

from pydantic import Field

from difffabric.control.knobs import class_knob
from difffabric.control.laws import EVERY_KNOB, LAW_PRESETS
from difffabric.errors import InputError
from difffabric.files import PathLike
from difffabric.formats import settings
from difffabric.formats.detect import read_traffic_file
from difffabric.formats.scenario.fabric import read_fabric
from difffabric.formats.scenario.nic import read_nic
from difffabric.formats.scenario.tables import Section, Table
from difffabric.formats.scenario.traffic import read_nccl, read_traffic
from difffabric.formats.scenario.values import Time, Whole, spelling
from difffabric.scenario import Scenario
from difffabric.traffic.nccl import Nccl
from difffabric.unmodelled import ignoring, names_of


class _Top(Table):
    name: str | None = None
    ignore: str | tuple[str, ...] = ()


class _Run(Table):
    ecmp_seed: Whole | None = None
    step_us: Time | None = Field(None, alias="step")
    limit_us: Time | None = Field(None, alias="time_limit")


class _Sources(Table):
    preset: str | None = None
    file: str | tuple[str, ...] = ()


def read_scenario(
    path: PathLike,
    topology: PathLike | None = None,
    traffic: PathLike | None = None,
    nccl: Nccl | None = None,
) -> Scenario:
    """`topology` and `traffic` are files, and `nccl` options, that stand in for its tables."""
    return scenario_of(Section.read(path), topology, traffic, nccl)


def scenario_of(
    top: Section,
    topology: PathLike | None = None,
    traffic: PathLike | None = None,
    nccl: Nccl | None = None,
) -> Scenario:
    given = top.parse(_Top, ("fabric", "nic", "nccl", "traffic", "setting", "run"))
    with ignoring(*names_of(given.ignore)) as left_out:
        run, nic, fabric = top.table("run").parse(_Run), read_nic(top), read_fabric(top, topology)
        nccl = nccl or read_nccl(top)
        if traffic:
            work = read_traffic_file(traffic, fabric, nccl)
        else:
            work = read_traffic(top, fabric, ecmp_seed=run.ecmp_seed or 0, nccl=nccl)
        with top.at():
            name = given.name or _name(top.path)
            scenario = Scenario(fabric, work, nic=nic, name=name, nccl=nccl, **run.given())
        scenario = with_setting(top, scenario)
    return scenario.with_cautions(left_out)


def with_setting(top: Section, scenario: Scenario) -> Scenario:
    """The scenario under a file's `[setting]`: its preset or law, its files, then its knobs."""
    section = top.table("setting")
    section = replace(section, values=settings.with_class_knobs(section.values))
    sources = section.parse(_Sources, ("law", *EVERY_KNOB, *filter(class_knob, section.values)))
    with section.at("preset"):
        if sources.preset:
            scenario = scenario.replace(setting=spelling(sources.preset))
    with section.at("law"):
        if "law" in section.values:
            under_law = scenario.setting.overlaid({"law": section.values["law"]}, scenario)
            if sources.preset and under_law.law != scenario.setting.law:
                raise InputError(
                    f"the preset {sources.preset} is one of {scenario.setting.law.upper()}; "
                    f"{under_law.law.upper()} has {', '.join(LAW_PRESETS[under_law.law])}"
                )
            scenario = scenario.replace(setting=under_law)
    with section.at("file"):
        files = [sources.file] if isinstance(sources.file, str) else sources.file
        scenario = settings.adopt(scenario, [section.file(name).absolute() for name in files])
    knobs = {}
    for name, written in section.without("preset", "file").values.items():
        with section.at(name):
            knobs[name] = settings.knob_value(name, written)
    if not knobs:
        return scenario
    with section.at():
        setting = scenario.setting.overlaid(knobs, scenario)
        return scenario.replace(setting=setting, sources=scenario.sources)


def _name(path: Path) -> str:
    return path.resolve().parent.name if path.stem == "scenario" else path.stem
