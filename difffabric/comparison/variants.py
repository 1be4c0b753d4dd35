"""The scenarios that inputs and varied keys stand for."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from difffabric import units
from difffabric.comparison.file_keys import with_key
from difffabric.control.controller import Controller, check_controller
from difffabric.control.knobs import Knob, class_knob
from difffabric.control.law import RateLaw
from difffabric.control.laws import EVERY_KNOB, LAW_KNOBS, law_of
from difffabric.errors import InputError, at, unknown
from difffabric.fabric.classes import class_name
from difffabric.fabric.names import Devices, numbered
from difffabric.fabric.topology import CapacityChange, Fabric
from difffabric.files import PathLike
from difffabric.formats import settings
from difffabric.formats.detect import Format, detect
from difffabric.formats.loading import load, located
from difffabric.formats.scenario.file import scenario_of
from difffabric.formats.scenario.tables import Section
from difffabric.formats.scenario.values import spelling
from difffabric.scenario import Scenario
from difffabric.sweeps.axes import FABRIC_NUMBERS, with_numbers
from difffabric.writing import label

MAX_VARIANTS = 64
Input = Scenario | PathLike
Inputs = Input | Sequence[Input] | Mapping[str, Input]
Vary = Mapping[str, Iterable[Any]]

# These act on a scenario of any origin, in this order. Other keys are those of a scenario file.
_DIRECT = ("preset", "law", *EVERY_KNOB, "routing", *FABRIC_NUMBERS, "link", "uplink")
_DIRECT += ("class", "lossless", "tuned")
_LONG_FORMS = {"fabric.routing": "routing", "setting": "preset", "run.ecmp_seed": "ecmp_seed"}
_ANSWERS = {"yes": True, "true": True, "no": False, "false": False}


class Variant(NamedTuple):
    name: str
    scenario: Scenario
    tuned: bool | None  # None unless it is varied
    mode: str | RateLaw
    controller: Controller | None


def variants_of(
    inputs: Inputs,
    vary: Vary,
    mode: str | RateLaw = "sampled",
    controller: Controller | None = None,
) -> list[Variant]:
    """Each input under each combination of values, the last key changing fastest."""
    named = _named(inputs)
    axes = {_key(key): _listed(values) for key, values in vary.items()}
    if len(axes) < len(vary):
        raise InputError("a key is varied twice; give all its values at once")
    count = len(named) * math.prod(map(len, axes.values()))
    if not 2 <= count <= MAX_VARIANTS:
        raise InputError(
            f"a comparison takes 2 to {MAX_VARIANTS} variants, not {count:,}: "
            "give several inputs, or vary a key, as in law=dcqcn,hpcc"
        )
    variants = []
    for (name, source), values in product(named.items(), product(*axes.values())):
        changes = dict(zip(axes, values, strict=True))
        said = ", ".join(f"{key}={value}" for key, value in changes.items())
        own = changes.pop("law") if isinstance(changes.get("law"), RateLaw) else mode
        steered = changes.pop("controller", controller)
        with at(said or name):
            scenario, tuned = (
                _changed(source, changes, law_of(own).knobs),
                _answer(changes.get("tuned")),
            )
            check_controller(steered, scenario.step_us)
        shown = ", ".join(filter(None, (name * (len(named) > 1), said)))
        variants.append(Variant(shown, scenario, tuned, own, steered))
    laws = {each.scenario.setting.law for each in variants}
    if isinstance(mode, RateLaw) and ("law" in axes or len(laws) > 1):
        raise InputError(
            f"`mode` replaces `law`, so every variant would run {mode!r}. To set it beside other "
            f'laws, give it among them: {{"law": ["dcqcn", {mode!r}]}}'
        )
    names = numbered([each.name for each in variants])
    return [each._replace(name=name) for each, name in zip(variants, names, strict=True)]


def _listed(values: Any) -> list[Any]:
    return (
        [values]
        if np.isscalar(values) or isinstance(values, RateLaw | Controller)
        else list(values)
    )


def _named(inputs: Inputs) -> dict[str, Input]:
    if isinstance(inputs, Mapping):
        return {str(name): each for name, each in inputs.items()}
    listed = [inputs] if isinstance(inputs, Scenario | str | os.PathLike) else list(inputs)
    names = [each.name if isinstance(each, Scenario) else label(each) for each in listed]
    stems = [Path(name).stem if name.endswith(".toml") else name for name in names]
    return dict(zip(numbered(stems if len({*stems}) == len(stems) else names), listed, strict=True))


def _key(written: str) -> str:
    if (parts := written.strip().partition("."))[0].lower() == "link":
        return f"link.{parts[2]}"
    key = spelling(written, "_").removeprefix("setting.")
    return _LONG_FORMS.get(key, key)


def _changed(source: Input, changes: Mapping[str, Any], of_law: Sequence[Knob]) -> Scenario:
    """`of_law` are the knobs of the user's own law, if this variant runs under one."""
    own = {knob.name: changes[knob.name] for knob in of_law if knob.name in changes}
    changes = {key: value for key, value in changes.items() if key not in own}
    direct = [key for kind in _DIRECT for key in changes if key.partition(".")[0] == kind]
    direct += [*filter(class_knob, changes)]
    in_file = [key for key in changes if key not in direct]
    if not in_file:
        scenario = source if isinstance(source, Scenario) else load(source)
    elif not isinstance(source, Scenario) and detect(path := located(source)) is Format.SCENARIO:
        top = Section.read(path)
        for key in in_file:
            top = with_key(top, key, changes[key])
        scenario = scenario_of(top)
    else:
        raise InputError(
            f"{in_file[0]} can be varied only as a key of a TOML scenario file. Any input can vary "
            "law, preset, a knob, routing, link.A:B, uplink.N, class.JOB, lossless, tuned, "
            + ", ".join(FABRIC_NUMBERS)
        )
    names = [key for key in direct if key in ("law", *EVERY_KNOB) or class_knob(key)]
    knobs = {name: settings.knob_value(name, changes[name]) for name in names}
    acting = {*LAW_KNOBS[scenario.setting.law], *(knob.name for knob in of_law)}
    if (held := scenario.setting.own).keys() - acting:  # those of another variant's law
        kept = {name: value for name, value in held.items() if name in acting}
        scenario = scenario.replace(setting=replace(scenario.setting, own=kept))
    if "preset" in changes:
        scenario = settings.adopt(scenario, changes["preset"])
    if knobs or own:
        setting = scenario.setting.overlaid(knobs | own, scenario, of_law)
        scenario = scenario.replace(setting=setting)
    for key in (key for key in direct if key not in knobs):
        scenario = _with_fabric_key(scenario, key, changes[key])
    return scenario


def _with_fabric_key(scenario: Scenario, key: str, value: Any) -> Scenario:
    fabric, (kind, _, which) = scenario.fabric, key.partition(".")
    if key == "routing":
        return scenario.replace(fabric=fabric.replace(routing=spelling(str(value))))
    if key in FABRIC_NUMBERS:
        FABRIC_NUMBERS[key].check(number := units.in_unit(str(value), FABRIC_NUMBERS[key].unit))
        return with_numbers(scenario, {key: number})
    if kind in ("link", "uplink"):
        links = _between(fabric, which) if kind == "link" else _uplink(fabric, which)
        share, _, when = str(value).partition(" at ")
        change = CapacityChange(units.time_us(when) if when else 0.0, links, units.share(share))
        schedule = sorted((*fabric.schedule, change), key=lambda each: each.at_us)
        return scenario.replace(fabric=fabric.replace(schedule=tuple(schedule)))
    if kind == "class":
        return _in_class(scenario, which, class_name(str(value)))
    if kind == "lossless":
        if which and which not in fabric.class_names:
            raise unknown("class", which, fabric.class_names)
        classes = (
            replace(each, lossless=bool(_answer(value, key))) if which in ("", each.name) else each
            for each in fabric.classes
        )
        return scenario.replace(fabric=fabric.replace(classes=tuple(classes)))
    if which:
        raise unknown("key", key, _DIRECT)
    return scenario


def _in_class(scenario: Scenario, job: str, name: str) -> Scenario:
    """One job, or all. `own` stands for a new class like the first, unless the fabric has one."""
    fabric, jobs = scenario.fabric, [spelling(each, "_") for each in scenario.traffic.job_names]
    if job and job not in jobs:
        raise unknown("job", job, jobs)
    if name == "own" and name not in fabric.class_names:
        name = f"own_{len(fabric.classes)}"
        new = replace(fabric.classes[0], name=name, priority=None)
        fabric = fabric.replace(classes=(*fabric.classes, new))

    chosen = scenario.traffic.job == jobs.index(job) if job else True
    return scenario.replace(fabric=fabric, traffic=scenario.traffic.in_class(name, chosen))


def _between(fabric: Fabric, pair: str) -> tuple[int, ...]:
    ids = {str(node): node for node in range(fabric.nodes)}
    ids |= {name: node for node, name in enumerate(fabric.node_names)}
    known = Devices(ids)
    if len(ends := [known.find(each) or each.strip() for each in pair.split(":")]) != 2:
        raise InputError("name a link by its two ends, as in link.leaf0:spine1")
    if strays := [each for each in ends if each not in ids]:
        raise unknown("node", strays[0], fabric.node_names)
    joins = (np.sort(fabric.ends) == sorted(ids[each] for each in ends)).all(axis=1)
    if not joins.any():
        raise InputError(f"no link joins {ends[0]} and {ends[1]}")
    return tuple(np.flatnonzero(joins).tolist())


def _uplink(fabric: Fabric, place: str) -> tuple[int, ...]:
    if not (place.isdecimal() and 1 <= int(place) <= len(fabric.uplinks)):
        raise InputError(
            f"the fabric has {len(fabric.uplinks):,} links between switches; uplink.1 is the first"
        )
    return (int(fabric.uplinks[int(place) - 1]),)


def _answer(value: Any, key: str = "tuned") -> bool | None:
    if value is not None and str(value).lower() not in _ANSWERS:
        raise InputError(f"{key} is yes or no, not {value!r}")
    return _ANSWERS.get(str(value).lower())
