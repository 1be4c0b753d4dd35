"""From a search's many candidates to one. A best score is partly luck, so finalists meet again."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from difffabric.control.knobs import THRESHOLDS, class_knob
from difffabric.control.setting import Setting
from difffabric.tuning.evaluation import evaluate, survey
from difffabric.tuning.problem import Problem
from difffabric.tuning.scores import Scores
from difffabric.tuning.search import Candidate, Search, best_of

_MARGIN = 1.0  # standard errors by which a choice must pass each check, so that it passes again
_CASE_S, _MOST_DRAWS = 0.08, 4  # for each case of each finalist
_FINALISTS = {"start": 1, "descent": 3}  # and 2 of any other stage
_ON_WHOLE_JOBS = 3  # of the finalists
_NOISE = 0.003  # a gain this near the wanted one counts as reaching it
_MOST_GIVEN_UP = 0.02  # of the guards' mean time under the winner, for the sake of fewer knobs


class Choice(NamedTuple):
    setting: Setting
    winner: Candidate  # before any of its knobs was put back
    leaders: dict[str, Setting]  # each stage's best finalist
    by_size: pd.DataFrame  # change, knobs, gain, share, within_limits, changed


def choose(problem: Problem, search: Search, share: float | None) -> Choice:
    """The best finalist on new draws, with the fewest knobs that give `share` of its gain.

    A job's whole iterations are slow to run, so only the best few on its phases meet those.
    """
    search.report(1, "choosing")
    finalists = _finalists(search)
    draws = survey(search.problem, _CASE_S, 1, _MOST_DRAWS, search.random)
    scores = evaluate(search.problem, [each.setting for each in finalists], draws)
    ranking = _ranking(scores)
    leaders = {finalists[place].stage: finalists[place].setting for place in ranking[::-1]}
    if problem is not search.problem:
        finalists = [finalists[place] for place in ranking[:_ON_WHOLE_JOBS]]
        draws = survey(problem, _CASE_S, 1, _MOST_DRAWS, search.random)
        scores = evaluate(problem, [each.setting for each in finalists], draws)
        ranking = _ranking(scores)
    winner = finalists[ranking[0]]
    if share is None:
        return Choice(winner.setting, winner, leaders, pd.DataFrame())
    shorter, by_size = _shortened(search, winner.setting, share)
    again = scores.of(ranking[:1]).joined(evaluate(problem, shorter, draws))
    enough = np.flatnonzero(_is_enough(again, share, _MARGIN)[1:])
    return Choice(shorter[enough[0]] if len(enough) else winner.setting, winner, leaders, by_size)


def _ranking(scores: Scores) -> np.ndarray:
    return np.lexsort([scores.loss(_MARGIN), ~scores.passes()])


def _finalists(search: Search) -> list[Candidate]:
    """Of each stage: its best scores, and its last word, which owes nothing to a lucky score.

    Today's setting is among them only if nothing else was tried.
    """
    found: list[Candidate] = []
    for stage in dict.fromkeys(each.stage for each in search.tried):
        own = [c for c in search.tried if c.stage == stage and search.space.changed(c.setting)]
        last = [each for each in own if each.step == own[-1].step]
        for candidate in (*best_of(own, _FINALISTS.get(stage, 2)), *best_of(last, 1)):
            if all(candidate.setting != each.setting for each in found):
                found.append(candidate)
    return found or search.tried[:1]


def _shortened(search: Search, full: Setting, share: float) -> tuple[list[Setting], pd.DataFrame]:
    """The winner's knobs are put back one by one, the least useful first.

    Gives the shortest change that seems enough and a longer one, and a table of all of them.
    """
    space, draws = search.space, search.draws(0)
    today, names = space.nearest_today, space.changed(full)
    singly = evaluate(
        search.problem, [space.put_back(full, [name], today) for name in names], draws
    )
    idle_first = [names[place] for place in np.argsort(singly.loss(), kind="stable")]
    backs = [idle_first[:count] for count in range(max(len(names), 1))]
    labels = ["fewest knobs"] * len(backs)
    switches = [name for name in names if name in THRESHOLDS or class_knob(name)]
    if 0 < len(switches) < len(names):
        backs += [switches, [name for name in names if name not in switches]]
        labels += ["NICs alone", "switches alone"]
    settings = [space.put_back(full, back, today) for back in backs]
    scores = evaluate(search.problem, settings, search.draws(1))
    gain, changed = -np.expm1(scores.goal) + 0.0, [*map(space.changed, settings)]
    table = pd.DataFrame(
        {
            "change": labels,
            "knobs": [*map(len, changed)],
            "gain": gain,
            "share": gain / gain[0] if gain[0] > 0 else np.nan,
            "within_limits": scores.passes(),
            "changed": [*map(", ".join, changed)],
        }
    ).sort_values(["change", "knobs"], key=_fewest_first)
    enough = table[_is_enough(scores, share)[table.index] & (table.index > 0)].sort_values("knobs")
    tried = enough.index[:1].union(enough.index[1:][len(enough) // 3 :][:1], sort=False)
    return [settings[place] for place in tried], table.reset_index(drop=True)


def _fewest_first(column: pd.Series) -> pd.Series:
    return column != "fewest knobs" if column.name == "change" else column


def _is_enough(scores: Scores, share: float, errors: float = 0.0) -> Bool[np.ndarray, " setting"]:
    """Whether each setting has this share of the first one's gain, and is as safe."""
    gain = -np.expm1(scores.goal)
    guards = scores.problem.guards
    others = scores.changes(guards).sum(axis=1) / max(len(guards), 1)
    is_as_safe = (others <= others[0] + _MOST_GIVEN_UP) & scores.passes(errors)
    return is_as_safe & (gain >= share * gain[0] - _NOISE)
