"""Many runs, and many gradients, of models that may differ in everything."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from difffabric.batch.sizing import width
from difffabric.batch.spreading import lanes, spread, stack, unstack
from difffabric.control.controller import Controller
from difffabric.control.law import RateLaw
from difffabric.control.setting import Setting
from difffabric.engine import loop
from difffabric.engine.build import LACKS, mended
from difffabric.engine.compiling import device_for
from difffabric.engine.padding import for_model, restored, to_fabric_ports
from difffabric.engine.results import Result
from difffabric.engine.types import Model

GRADIENT_RUNS = 8  # a gradient takes about the time of this many sampled runs
_STACK_BYTES = 2**28  # of the models that are stacked at once
_WIDEST = 256  # runs; the host would take longer to prepare more than a device to run them

Loss = Callable[[Model, Result, Any], Array]
Report = Callable[[float], None]


class Run(NamedTuple):
    model: Model  # as built, or `fitted`
    setting: Setting  # as `per_port` gives it
    seed: ArrayLike
    weights: Any = None  # for a gradient's loss
    controller: Controller | None = None


class Gradient(NamedTuple):
    loss: Any
    outcome: Any
    elapsed_us: Any
    by: dict[str, Any]


def run_many(
    runs: Sequence[Run], law: RateLaw, progress: Report | None = None, widest: int | None = _WIDEST
) -> list[Result]:
    """Each run's result, in NumPy. One that lacks room is run again with more.

    An accelerator takes up to `widest` at once, and always as many, so that one program compiles.
    With None it takes as many as there are, or as fit.
    """
    with _device_for(runs, together=1 if widest else len(runs)):
        results = _with_room(_result, runs, law, progress, widest, cost=1)
    return [restored(result, run.model) for result, run in zip(results, runs, strict=True)]


def gradients(
    loss: Loss, runs: Sequence[Run], law: RateLaw, by: tuple[str, ...] = ("setting",)
) -> list[Gradient]:
    """Of `loss(model, result, weights)`, by the `"setting"`, the `"law"`, the `"controller"`, or
    fields of the network.

    Equal losses share a program. A run that lacks room is run again with more.
    """
    with _device_for(runs, together=1):
        found = _with_room(_gradient, runs, law, None, _WIDEST, GRADIENT_RUNS, loss=loss, by=by)
    for gradient, run in zip(found, runs, strict=True):
        if "setting" in by and run.model.origin:
            gradient.by["setting"] = jax.tree.map(
                partial(_by_port_again, to_fabric_ports(run.model.origin)), gradient.by["setting"]
            )
    return found


def _device_for(runs: Sequence[Run], together: int) -> AbstractContextManager[Any]:
    return device_for(max((run.model.schedule.connections for run in runs), default=0), together)


def _runs_at_once(run: Run, law: RateLaw, widest: int) -> int:
    """How many such runs each device takes at once."""
    return width(
        lambda: loop.state_shapes(run.model, for_model(run.setting, run.model), law), widest
    )


def _result(run: Run, law: RateLaw) -> Result:
    return loop.run(run.model, run.setting, run.seed, law, controller=run.controller)


def _gradient(run: Run, law: RateLaw, loss: Loss, by: tuple[str, ...]) -> Gradient:
    whole: dict[str, Any] = {"setting": run.setting, "law": law, "controller": run.controller}

    def of(varied: dict[str, Any]) -> tuple[Array, Result]:
        numbers, given = {k: v for k, v in varied.items() if k not in whole}, whole | varied
        model = run.model._replace(network=replace(run.model.network, **numbers))
        setting, law, controller = (given[name] for name in whole)
        result = loop.run(model, setting, run.seed, law, differentiable=True, controller=controller)
        return loss(model, result, run.weights), result

    values = vars(run.model.network) | whole
    (value, result), slopes = jax.value_and_grad(of, has_aux=True)({k: values[k] for k in by})
    return Gradient(value, result.outcome, result.elapsed_us, slopes)


def _by_port_again(by_port: Callable[[Any], Any], slopes: np.ndarray) -> np.ndarray:
    return np.append(by_port(slopes), [0]) if slopes.ndim else slopes


def _with_room(
    program: Callable[..., Any],
    runs: Sequence[Run],
    law: RateLaw,
    progress: Report | None,
    widest: int | None,
    cost: int,
    **static: Hashable,
) -> list[Any]:
    answers = _by_shape(program, runs, law, progress, widest, cost, static)
    for lack in LACKS:
        if short := [n for n, each in enumerate(answers) if each.outcome == lack]:
            mend = _once_each(partial(mended, outcome=lack))
            again = [runs[n]._replace(model=mend(runs[n].model)) for n in short]
            found = _with_room(program, again, law, None, widest, cost, **static)
            for place, answer in zip(short, found, strict=True):
                answers[place] = answer
    return answers


def _by_shape(
    program: Callable[..., Any],
    runs: Sequence[Run],
    law: RateLaw,
    progress: Report | None,
    widest: int | None,
    cost: int,
    static: dict[str, Hashable],
) -> list[Any]:
    """Runs of one shape share a program. One compiles at a time, which bounds the memory."""
    groups, answers, shape_of = defaultdict(list), dict[int, Any](), _once_each(_shape)
    for place, run in enumerate(runs):
        shapes = map(shape_of, (run.model, run.setting, run.controller))
        groups[*shapes, np.shape(run.weights)].append(place)

    def run_together(places: list[int], shared: Any, width: int | None) -> None:
        def report(share: float) -> None:
            if progress:
                progress((len(answers) + share * len(places)) / len(runs))

        models = shared or stack([runs[place].model for place in places])
        setting, *others = stack([runs[place][1:] for place in places])
        setting, bare = for_model(setting, models, batched=True), models._replace(origin=None)
        own, shared = (None, bare) if shared else (bare, None)
        members = own, setting, *others
        stacked = spread(
            _member, members, shared, law, width=width, progress=report, program=program, **static
        )
        answers.update(zip(places, unstack(stacked), strict=True))

    for places in groups.values():
        first = runs[places[0]]
        at_once = widest and max(_runs_at_once(first, law, widest) // cost, 1)
        is_shared = not widest and all(runs[place].model is first.model for place in places)
        run_bytes = 4 * sum(map(np.size, jax.tree.leaves(first[is_shared:])))
        most = max(_STACK_BYTES // run_bytes, (at_once or 1) * len(lanes()))
        for start in range(0, len(places), most):
            run_together(places[start : start + most], first.model if is_shared else None, at_once)
    return [answers[place] for place in range(len(runs))]


def _member(
    run: tuple, shared: Model | None, law: RateLaw, program: Callable[..., Any], **static: Any
) -> Any:
    return program(Run(shared or run[0], *run[1:]), law, **static)


def _shape(tree: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(np.shape, leaves)


def _once_each(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Many runs share a model or a setting, which cannot be hashed."""
    known: dict[int, Any] = {}

    def once(given: Any) -> Any:
        if id(given) not in known:
            known[id(given)] = function(given)
        return known[id(given)]

    return once
