"""Scoring in two heats, so that no runs are spent on a setting that cannot win."""

from collections.abc import Sequence

import numpy as np

from difffabric.control.setting import Setting
from difffabric.tuning.evaluation.evaluator import Evaluator
from difffabric.tuning.evaluation.scores import Draw, Scores

_LEAST_DRAWS = 3  # of the first heat, whose spread must show how much is luck
_MARGIN = 2.5  # standard errors by which a setting must fall short, to be dropped


def race(
    evaluator: Evaluator,
    settings: Sequence[Setting],
    draws: Sequence[Draw],
    share: float,
    best_gain: float = 0.0,
) -> list[Scores]:
    """Each setting's scores. All meet every condition once. The remaining draws go to those that
    may yet reach this `share` of the best gain: their leader's, or a known one.
    """
    conditions = [draw.condition for draw in draws]
    in_turn = sorted(range(len(draws)), key=lambda i: conditions[:i].count(conditions[i]))
    ordered, count = [draws[i] for i in in_turn], max(len({*conditions}), _LEAST_DRAWS)
    first = evaluator.score(settings, ordered[:count])
    scores = [first.of_setting(index) for index in range(len(settings))]
    if len(draws) <= count:
        return scores

    error = first.changes.std(axis=1, ddof=1) / np.sqrt(count)
    least, most = (-np.expm1(first.change + sign * _MARGIN * error) for sign in (1, -1))
    bar = share * max(best_gain, least[first.fault() == 0].max(initial=0))
    if racing := np.flatnonzero(most >= bar).tolist():
        second = evaluator.score([settings[index] for index in racing], ordered[count:])
        for place, index in enumerate(racing):
            scores[index] = scores[index].with_draws_of(second.of_setting(place))
    return scores
