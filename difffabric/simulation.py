"""`simulate`: one run of a scenario."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike

from difffabric.control.controller import Controller, check_controller
from difffabric.control.knobs import Knob
from difffabric.control.law import RateLaw
from difffabric.control.laws import law_of
from difffabric.control.setting import Setting
from difffabric.engine import compiling, loop, padding, series
from difffabric.engine.build import LACKS, build, mended, per_port
from difffabric.engine.dispatch import Graph
from difffabric.engine.results import Result, summarize
from difffabric.engine.types import Gradient, Model, Outcome, Run, Skipping, Totals
from difffabric.errors import InputError
from difffabric.scenario import Scenario, check_scenario

Given = Setting | str | Mapping[str, Any]  # a preset's name, or changes to the current setting
Report = Callable[[float], None]
_REPORT_EVERY_S = 0.25

_under_law: WeakKeyDictionary[Scenario, dict[str, Scenario]] = WeakKeyDictionary()
_resume = compiling.jit(loop.resume)
_end = compiling.jit(summarize)
_fitted: WeakKeyDictionary[Scenario, dict[tuple[bool, bool], Model]] = WeakKeyDictionary()


def simulate(
    scenario: Scenario,
    setting: Given | None = None,
    *,
    seed: ArrayLike = 0,
    mode: str | RateLaw = "sampled",
    controller: Controller | None = None,
    gradient: Gradient = "stable",
    differentiable: bool | None = None,
    record: bool = False,
    progress: Report | None = None,
    skip: bool = True,
    pad: bool = False,
) -> Result:
    """Run the scenario under its current setting, or another, a preset or a dict of changes.

    `mode` is the form of the setting's law (`"sampled"`, `"smooth"` or, for DCQCN, `"classic"`),
    or a rate law of your own. `seed` is a whole number or a JAX key.

    A `controller` changes knobs while the traffic runs, beginning from the setting.

    The call composes with `jit`, `vmap` and, under a smooth law, `grad`. The `"stable"` gradient
    follows the cost's trend. The `"exact"` one is the derivative, ripples and all. Both are taken
    on the `differentiable` fabric, whose marks and pauses have no jumps. `record` adds time series.
    `progress` is called now and then with the share that is done. Without `skip`,
    every tick is a step of every connection, which is slow and serves as a check.
    With `pad` or `progress`, a small scenario is padded to one of a few sizes, so that similar
    ones share a compiled program.
    """
    check_scenario(scenario)
    setting = setting_of(scenario, setting, law_of(mode).knobs)
    law = law_of(mode, setting)
    scenario = under_law(scenario, setting)
    setting.check_classes(scenario.fabric.class_names)
    check_controller(controller, scenario.step_us)
    model = model_of(scenario, controller, (pad or progress is not None) and law.independent)
    model = model if skip else model._replace(skipping=Skipping(quiet_time=False))
    knobs = padding.for_model(per_port(scenario, setting), model)

    def once() -> Result:
        bare, rows = model._replace(origin=None), series.blank(model) if record else None
        if progress is None:
            return loop.run(bare, knobs, seed, law, gradient, rows, differentiable, controller)
        kind = loop.gradient_of(law, gradient, differentiable)
        graph, run = loop.compiled_begin(bare, knobs, seed, law, kind, rows, controller)
        return _watched(bare, graph, run, progress)

    is_composed = compiling.is_traced(knobs, seed, law, controller)  # the caller's program decides
    with nullcontext() if is_composed else compiling.device_for(model.schedule.connections):
        result = once()
        while (
            not (is_traced := isinstance(result.outcome, Tracer)) and int(result.outcome) in LACKS
        ):
            model = mended(model, int(result.outcome))
            result = once()
    if result.series and not is_traced:
        result = result.replace(series=series.until(result.series, float(result.elapsed_us)))
    if model.origin:
        result = padding.restored(result if is_traced else jax.device_get(result), model)
    result = result.replace(scenario=scenario)
    if not is_traced and int(result.outcome) == Outcome.INVALID:
        setting.check(law.knobs)
    return result.precise()


def model_of(
    scenario: Scenario, controller: Controller | None = None, padded: bool = False
) -> Model:
    """Without the ports that it leaves idle. If small and `padded`, in one of a few sizes.

    A controller is shown every port, where it was.
    """
    if controller:
        return build(scenario)
    models, key = _fitted.setdefault(scenario, {}), (padded, jax.config.read("jax_enable_x64"))
    if key not in models:
        model = build(scenario)
        like = padding.shared_size([model]) if padded and padding.is_small(model) else None
        models[key] = compiling.to_device(padding.fitted(model, like))
    return models[key]


def setting_of(scenario: Scenario, given: Given | None, knobs: Iterable[Knob] = ()) -> Setting:
    """`knobs` are a rate law's own, which a dict may name too. Tracers go unchecked."""
    if isinstance(given, str):
        return Setting.preset(given, scenario)
    if isinstance(given, Mapping):
        traced = {name: value for name, value in given.items() if isinstance(value, Tracer)}
        known = {name: value for name, value in given.items() if name not in traced}
        return scenario.setting.overlaid(known, scenario, knobs).replace(**traced)
    if not isinstance(given, Setting | None):
        raise InputError(f"give a Setting, a preset's name or a dict of knobs, not {given!r}")
    return scenario.setting if given is None else given


def under_law(scenario: Scenario, setting: Setting) -> Scenario:
    """The scenario as it runs under the setting's law, whose packets may be longer."""
    if setting.law == scenario.setting.law:
        return scenario
    known = _under_law.setdefault(scenario, {})
    if setting.law not in known:
        usual = scenario.setting.overlaid({"law": setting.law}, scenario)
        known[setting.law] = scenario.replace(setting=usual)
    return known[setting.law]


def _watched(model: Model, graph: Graph, run: Run, report: Report) -> Result:
    steps, all_bytes, shortest_s = loop.CHUNK, max(float(model.schedule.bytes.sum()), 1), math.inf
    while int(run.outcome) == Outcome.RUNNING:
        began = time.perf_counter()
        run = _resume(model, graph, run, int(run.state.steps) + steps)
        report(min(float(Totals(*np.asarray(run.totals)).data_bytes.sum()) / all_bytes, 1))
        # Each call copies the run, which on a large fabric takes longer than many steps.
        shortest_s = min(shortest_s, took_s := time.perf_counter() - began)
        steps *= 2 if took_s < max(_REPORT_EVERY_S, 10 * shortest_s) else 1
    return _end(model, graph, run)
