"""Searches that take no gradient: the polish after a descent, and the baselines.

Each goes on until the search's budget is spent. CMA-ES ranks a generation at a time, so each gets
new draws; the others compare across time, so they keep theirs.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from difffabric.control.setting import Setting
from difffabric.tuning.search import Search
from difffabric.tuning.space import Point

_POPULATION = 12


class _SpentError(Exception):
    """Ends a library's loop."""


def polish(search: Search, start: Setting) -> None:
    """CMA-ES near a start, with one coordinate for each knob: it moves all ports together."""
    origin, axis_of = search.space.encode(start), search.space.axis_of
    centre = np.bincount(axis_of, origin) / np.bincount(axis_of)
    _cma(search, "polish", centre, 0.1, lambda point: origin + (point - centre)[axis_of])


def cma_es(search: Search, starts: Sequence[Setting]) -> None:
    _cma(search, "cma", search.space.encode(starts[0]), 0.25, lambda point: point)


def annealing(search: Search, starts: Sequence[Setting]) -> None:
    from scipy.optimize import dual_annealing

    losses, space = _losses(search, "annealing"), search.space
    with suppress(_SpentError):
        dual_annealing(
            lambda point, *_: losses(point[None])[0],
            [(0, 1)] * space.size,
            x0=space.encode(starts[0]),
            maxiter=10**6,
            initial_temp=1.0,  # losses are logarithms near 1; SciPy's 5,230 would be a random walk
            no_local_search=True,
            rng=search.random,
        )


def evolution(search: Search, starts: Sequence[Setting]) -> None:
    from scipy.optimize import Bounds, differential_evolution

    losses, space = _losses(search, "evolution"), search.space
    members = search.random.random((2 * _POPULATION, space.size))
    members[: len(starts)] = [space.encode(each) for each in starts]
    with suppress(_SpentError):
        differential_evolution(
            lambda points, *_: losses(points.T),
            Bounds(np.zeros(space.size), np.ones(space.size)),
            init=members,
            maxiter=10**6,
            tol=0,
            polish=False,
            vectorized=True,
            updating="deferred",
            rng=search.random,
        )


def random_search(search: Search, starts: Sequence[Setting]) -> None:
    losses = _losses(search, "random")
    with suppress(_SpentError):
        while True:
            losses(search.random.random((_POPULATION, search.space.size)))


def _losses(search: Search, stage: str) -> Callable[[Any], Any]:
    draws, steps = search.draws(0), iter(range(10**9))

    def losses(points: np.ndarray) -> np.ndarray:
        if search.left <= 0:
            raise _SpentError
        settings = [*map(search.space.snap, points)]
        return search.score(settings, stage, next(steps), draws).loss()

    return losses


def cma_strategy(centre: Point, sigma: float, random: np.random.Generator, **options: Any) -> Any:
    """A silent CMA-ES, which leaves NumPy's global generator alone."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of its plotting extras
        import cma

    options |= {"seed": np.nan, "randn": lambda *shape: random.standard_normal(shape)}
    return cma.CMAEvolutionStrategy(centre, sigma, options | {"verbose": -9})


def _cma(
    search: Search, stage: str, centre: Point, sigma: float, widened: Callable[[Point], Point]
) -> None:
    def setting(point: np.ndarray) -> Setting:
        return search.space.snap(widened(np.asarray(point)[: len(centre)]))

    options = {
        "bounds": [0, 1],
        "CMA_diagonal": len(centre) > 1000,  # a full covariance would not fit the time or memory
        "maxstd": 0.35,
    }
    usual = _POPULATION if search.left > 8 * _POPULATION else _POPULATION // 2
    hansens = 4 + int(3 * np.log(len(centre)))
    options["popsize"] = usual if len(centre) <= 20 else hansens
    padded = np.pad(centre, (0, len(centre) < 2), constant_values=0.5)  # it needs two coordinates
    strategy = cma_strategy(padded.clip(0.01, 0.99), sigma, search.random, **options)
    while search.left > 0:
        points = strategy.ask()
        scores = search.score([*map(setting, points)], stage, strategy.countiter)
        strategy.tell(points, scores.loss().tolist())
    search.score([setting(strategy.result.xfavorite)], stage, strategy.countiter)


BASELINES: dict[str, Callable[[Search, Sequence[Setting]], None]] = {
    "cma": cma_es,
    "annealing": annealing,
    "evolution": evolution,
    "random": random_search,
}
