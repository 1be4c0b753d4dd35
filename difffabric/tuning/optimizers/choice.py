"""The final choice. A search's best score is partly luck, so the finalists meet on new draws."""

from typing import NamedTuple

import numpy as np

from difffabric.control.setting import Setting
from difffabric.tuning.evaluation.scores import Draw, Scores
from difffabric.tuning.optimizers.search import Search, distinct

MARGIN = 1.0  # standard errors by which a finalist must keep its limits, to keep them again
_TRIALS = 4  # finalists that may take the last test, if those before them break a limit


class Trial(NamedTuple):
    """The current setting (0) and a finalist (1), on draws that nothing was chosen on."""

    setting: Setting
    scores: Scores


def finalists(search: Search) -> list[Setting]:
    """The optimizer's own last answers, the best of each stage, and the best scores.

    Not the current setting: one that breaks a limit may keep it once some knobs are put back.
    """
    count = search.effort.finalists
    stages = dict.fromkeys(each.stage for each in reversed(search.tried))
    leaders = [search.best(1, stage)[0].setting for stage in stages]
    nominees = search.nominees[::-2][: max(count // 3, 1)]
    lucky = [each.setting for each in search.best(4 * count)]
    safe = [each.setting for each in search.best_within_limits(max(count // 6, 1))]
    found = distinct([*nominees, *safe, *leaders, *lucky])
    return ([*filter(search.space.changed, found)] or found)[: max(count, len(leaders) + 1)]


def ranked(search: Search) -> list[Setting]:
    """The finalists, best first. The better third meet again, on more draws."""
    evaluator, settings = search.evaluator, finalists(search)
    while True:
        search.announce("final choice")
        scores = evaluator.score(settings, _meeting(search, len(settings)))
        loss = scores.change + search.penalty * scores.fault(MARGIN)
        order = np.lexsort([loss, scores.fault() > 0])
        settings = [settings[index] for index in order]
        if len(settings) < search.effort.finalists or len(settings) <= _TRIALS:
            return settings
        settings = settings[: max(len(settings) // 3, 3)]


def _meeting(search: Search, settings: int) -> list[Draw]:
    """New draws for one round among this many settings."""
    evaluator, count = search.evaluator, max(search.effort.final_runs // settings, 2)
    everywhere = evaluator.summary == "worst" or count >= len(evaluator.conditions)
    return evaluator.survey(count) if everywhere else evaluator.draws(count)


def put_to_test(search: Search, settings: list[Setting]) -> Trial:
    """The first finalist that keeps every limit on unseen draws; if none does, the first."""
    trials = []
    for setting in distinct(settings)[:_TRIALS]:
        search.announce("verdict")
        draws = search.evaluator.survey(search.effort.unseen_draws)
        trials.append(Trial(setting, search.evaluator.compare([setting], draws)))
        if not trials[-1].scores.fault()[1]:
            return trials[-1]
    return trials[0]
