"""Where the search ran on condensed phases, the whole traffic chooses among its finalists."""

from collections.abc import Sequence

import numpy as np

from difffabric.control.setting import Setting
from difffabric.engine.results import Result
from difffabric.tuning.optimizers.search import Search, distinct
from difffabric.tuning.verdict.whole import LEAST_RUNS, ROUND_S


def reranked(
    search: Search, finalists: Sequence[Setting], before: Sequence[Result]
) -> list[Setting]:
    """The finalists and the earlier stages' leaders, best first on the whole traffic as given."""
    leaders = [
        each.setting
        for places in (slice(1), slice(1, 3))
        for stage in dict.fromkeys(each.stage for each in search.tried)
        for each in search.best(3, stage)[places]
        if each.change < 0 and not each.fault
    ]
    settings = distinct([finalists[0], *leaders[:2], *finalists[1:], *leaders[2:]])
    loss = _losses(search, settings, before)
    return [settings[index] for index in np.argsort(loss, kind="stable")]


def enough_on_whole(
    search: Search, settings: Sequence[Setting], before: Sequence[Result], share: float
) -> list[Setting]:
    """Those that have this share of the best one's gain on the whole traffic too, in order."""
    gain = -np.expm1(_losses(search, settings, before))
    least = min(share * gain.max(), gain.max())
    return [settings[index] for index in np.flatnonzero(gain >= least).tolist()]


def _losses(search: Search, settings: Sequence[Setting], before: Sequence[Result]) -> np.ndarray:
    """Of as many settings as one round has time for. `before` are runs of the current one."""
    search.announce("whole traffic")
    evaluator = search.evaluator.on_whole()
    runs = ROUND_S / evaluator.size_up(before)
    settings = settings[: max(int(runs), LEAST_RUNS)]
    draws = evaluator.draws(int(np.clip(runs / len(settings), 1, min(search.effort.seeds + 1, 3))))
    loss = search.losses(evaluator.score(settings, draws))
    search.evaluator.runs += evaluator.runs
    return loss
