"""Many runs, and many gradients, of models that may differ in everything."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from difffabric.batch.grouping import run_concurrently, shape_of
from difffabric.batch.sizing import width
from difffabric.batch.spreading import lanes, spread, stack, take
from difffabric.control.law import RateLaw
from difffabric.control.setting import Setting
from difffabric.engine import loop
from difffabric.engine.model import Model
from difffabric.engine.results import Result
from difffabric.engine.stacking import for_ports, with_more_room

GRADIENT_RUNS = 8  # a gradient takes about the time of this many sampled runs
_STACK_BYTES = 2**28  # of the runs that are stacked at once
_WIDEST = 256  # runs; the host would take longer to prepare more than a device to run them

Loss = Callable[[Model, Result, Any], Array]


class Run(NamedTuple):
    model: Model
    setting: Setting  # as `per_port` gives it
    seed: ArrayLike
    weights: Any = None  # for a gradient's loss


def run_many(runs: Sequence[Run], law: RateLaw) -> list[Result]:
    """Each run's result, in NumPy. One that lacks room is run again with more."""
    results = _in_groups(_result, runs, law, cost=1)
    if crowded := [place for place, result in enumerate(results) if result.needs_room]:
        again = [runs[at]._replace(model=with_more_room(runs[at].model)) for at in crowded]
        for place, result in zip(crowded, run_many(again, law), strict=True):
            results[place] = result
    return results


def gradients(loss: Loss, runs: Sequence[Run], law: RateLaw) -> list[Setting]:
    """Of `loss(model, result, weights)`, by each run's setting. Equal losses share a program."""
    return _in_groups(_gradient, runs, law, cost=GRADIENT_RUNS, loss=loss)


def runs_at_once(run: Run, law: RateLaw) -> int:
    """How many such runs each device takes at once."""
    return width(partial(loop.state_shapes, run.model, run.setting, law), _WIDEST)


def _result(run: Run, law: RateLaw) -> Result:
    return loop.run(run.model, run.setting, run.seed, law)


def _gradient(run: Run, law: RateLaw, loss: Loss) -> Setting:
    def of(setting: Setting) -> Array:
        return loss(run.model, _result(run._replace(setting=setting), law), run.weights)

    return jax.grad(of)(run.setting)


def _in_groups(
    program: Callable[..., Any], runs: Sequence[Run], law: RateLaw, cost: int, **static: Any
) -> list[Any]:
    runs = [
        each._replace(setting=for_ports(each.setting, each.model.network.ports)) for each in runs
    ]
    groups, answers = defaultdict(list), [None] * len(runs)
    for place, run in enumerate(runs):
        groups[shape_of(run)].append(place)

    def run_alike(places: list[int]) -> None:
        at_once = max(runs_at_once(runs[places[0]], law) // cost, 1)
        run_bytes = 4 * sum(map(np.size, jax.tree.leaves(runs[places[0]])))
        most = max(_STACK_BYTES // run_bytes, at_once * len(lanes()))
        for first in range(0, len(places), most):
            some = places[first : first + most]
            members = stack([runs[place] for place in some])
            stacked = spread(program, members, law, width=at_once, **static)
            for row, place in enumerate(some):
                answers[place] = take(stacked, row)

    run_concurrently([partial(run_alike, places) for places in groups.values()])
    return answers
