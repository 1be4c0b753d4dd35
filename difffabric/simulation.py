"""`simulate`: one run of a scenario."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax.core import Tracer
from jax.typing import ArrayLike

from difffabric.batch.grouping import run_in_groups
from difffabric.control.knobs import Knob
from difffabric.control.law import RateLaw
from difffabric.control.modes import is_independent, law_of
from difffabric.control.setting import Setting
from difffabric.engine import compiling, loop
from difffabric.engine.chunk import CHUNK
from difffabric.engine.graph.dispatch import Graph
from difffabric.engine.model import Model, Skip, build, per_port
from difffabric.engine.network import Scalar
from difffabric.engine.results import Outcome, Result
from difffabric.engine.run_state import Run
from difffabric.engine.series import Series
from difffabric.engine.stacking import for_ports, in_usual_size, trimmed
from difffabric.engine.state import Gradient
from difffabric.errors import InputError, unknown
from difffabric.scenario import Scenario, check_scenario

Given = Setting | str | Mapping[str, Any]  # a preset's name, or changes to the current setting
Report = Callable[[float], None]
_REPORT_EVERY_S = 0.25

_under_law: WeakKeyDictionary[Scenario, dict[str, Scenario]] = WeakKeyDictionary()
_resume = compiling.jit(loop.resume)
_end = jax.jit(loop.end)


def simulate(
    scenario: Scenario,
    setting: Given | None = None,
    *,
    seed: ArrayLike = 0,
    mode: str | RateLaw = "sampled",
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

    The call composes with `jit`, `vmap` and, on a `differentiable` fabric,
    `grad`; by default a smooth law gets one. The `"stable"` gradient follows the cost's trend. The
    `"exact"` one is the derivative, ripples and all. `record` adds time series, at the price of a
    second run. `progress` is called now and then with the share that is done. Without `skip`,
    every tick is a step of every connection and port, which is slow and serves as a check.
    With `pad` or `progress`, a small scenario is padded to one of a few sizes, so that similar
    ones share a compiled program.
    """
    if gradient not in ("stable", "exact"):
        raise unknown("gradient", gradient, ("stable", "exact"))
    check_scenario(scenario)
    setting = setting_of(scenario, setting, law_of(mode).knobs)
    law, exact = law_of(mode, setting), gradient == "exact"
    scenario = under_law(scenario, setting)
    engine_setting = per_port(scenario, setting)

    is_traced = compiling.is_traced(setting, seed, law)
    pads = (pad or progress is not None) and is_independent(law) and not is_traced

    def once(given: Model, span_us: Scalar, done: float) -> Result:
        model = in_usual_size(given) if pads else given
        knobs = for_ports(engine_setting, model.network.ports) if pads else engine_setting
        series = Series.blank(model, jax.lax.stop_gradient(span_us)) if record else None
        if progress is None:
            result = loop.run(model, knobs, seed, law, exact, series, differentiable)
        else:
            kind, part = loop.gradient_of(law, exact, differentiable), 0.5 if record else 1
            graph, run = loop.compiled_begin(model, knobs, seed, law, kind, series)
            result = _watched(model, graph, run, lambda share: progress(done + part * share))
        return trimmed(result, given) if pads else result

    def attempt(_: list[int], models: list[Model]) -> tuple[tuple[Model, Result], Any]:
        result = once(models[0], models[0].limit_us, 0)
        return (models[0], result), result.needs_room

    skipped: Skip = "quiet" if is_traced else "idle"
    model_of = partial(build, scenario, skip=skipped if skip else "nothing")
    batches = run_in_groups(attempt, lambda _, scale: model_of(pool_scale=scale), [None])
    model, result = batches[-1].answer
    if record:  # again, now that the run's length is known
        result = once(model, result.elapsed_us, 0.5)
    return result.replace(scenario=scenario).precise()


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
    steps, all_bytes, shortest_s = CHUNK, max(float(model.schedule.bytes.sum()), 1), math.inf
    while int(run.outcome) == Outcome.RUNNING:
        began = time.perf_counter()
        run = _resume(model, graph, run, int(run.state.steps) + steps)
        report(min(float(run.totals.data_bytes.sum()) / all_bytes, 1))
        # Each call copies the run, which on a large fabric takes longer than many steps.
        shortest_s = min(shortest_s, took_s := time.perf_counter() - began)
        steps *= 2 if took_s < max(_REPORT_EVERY_S, 10 * shortest_s) else 1
    return _end(model, graph, run)
