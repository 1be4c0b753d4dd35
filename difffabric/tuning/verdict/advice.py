"""From a finished search to advice: change these knobs, or keep what you have."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import pandas as pd

from difffabric.control.setting import Setting
from difffabric.engine.results import Result
from difffabric.tuning.optimizers import choice
from difffabric.tuning.optimizers.search import Search, distinct
from difffabric.tuning.tuned import Tuned
from difffabric.tuning.verdict import (
    evidence,
    refusals,
    reranking,
    rollout,
    smallest,
    whole,
    wording,
)

_STAGES = {"start": "best start", "descent": "after descent"}


class _Finalists(NamedTuple):
    full: Setting  # the search's winner
    settings: list[Setting]  # for the last test, in order
    reserves: list[Setting]  # smaller gains, should all of those break a limit
    by_size: pd.DataFrame


def conclude(
    search: Search,
    presets: Mapping[str, Setting],
    worth: float,
    interrupted: bool,
    share: float = 0.9,
) -> Tuned:
    """After an interruption, only the runs that the advice itself needs are made."""
    evaluator, scenarios = search.evaluator, search.evaluator.scenarios
    before = whole.single_runs(evaluator, None)
    full, finalists, reserves, by_size = _finalists(search, before, share, interrupted)
    best, scores = last_test(search, finalists, reserves, worth)
    refusal, gain = refusals.on_unseen_draws(scores, scenarios, worth), scores.gain(1)

    search.announce("confirming")
    confirmation = None
    if not refusal and any(map(whole.is_needed, scenarios)):
        cannot_win, draws = (
            partial(refusals.cannot_win, evaluator, worth),
            search.effort.unseen_draws,
        )
        confirmation = whole.confirmed(evaluator, best, before, draws, cannot_win)
        refusal = refusals.on_whole(evaluator, confirmation, worth)
        gain = confirmation.gain(evaluator) if any(each.phases for each in scenarios) else gain
    answer = scenarios[0].setting if refusal else best
    after = before if refusal else whole.single_runs(evaluator, best)

    search.announce("reasons")
    seeds = 0 if interrupted else search.effort.seeds
    changes = evidence.changes(evaluator, search.space, answer, seeds)
    baselines, what_if = pd.DataFrame(), pd.DataFrame(columns=evidence.WHAT_IF_COLUMNS)
    if seeds:
        leaders = {
            name: each.setting for stage, name in _STAGES.items() for each in search.best(1, stage)
        }
        ours = {"best found" if refusal else "tuned": best}
        ours |= {} if full == best else {"every knob tuned": full}
        baselines = evidence.baselines(evaluator, {**ours, **leaders, **presets}, seeds)
        what_if = evidence.what_if(evaluator, None if refusal else best, seeds)
    stages = pd.DataFrame(columns=rollout.COLUMNS)
    if seeds and evaluator.is_dcqcn and not refusal:
        stages = rollout.stages(evaluator, best, max(seeds, 3))
    reasons: list[str] = []
    if confirmation and not refusal:
        reasons += wording.on_whole(evaluator, scores, confirmation)
    if any(each.phases for each in scenarios) and seeds:
        reasons.append("The figures from here on are for the condensed phases.")
    if not refusal:
        reasons += wording.size(by_size, changes, is_reserve=best in reserves)
        reasons += rollout.advice(stages)
    reasons += wording.reasons(changes, what_if, before, bool(refusal))
    reasons += [] if refusal else wording.prices(scores, scenarios, answer)
    reasons += [] if refusal else wording.edges(search.space, answer)
    reasons += wording.stages(baselines) if seeds and not refusal else []
    reasons += wording.better_presets(baselines, presets) if seeds else []
    if not refusal:
        verdict = wording.advice(scores, scenarios, len(changes), confirmation)
    elif not scores.finished.all(axis=1).any():
        verdict = "Not every run finishes, under the current setting or under any that was tried."
    else:
        verdict = f"Keep what you have: {refusal}"
    stopped = ["The search was interrupted: this is its best so far."] * interrupted
    return Tuned(
        setting=answer,
        keep=bool(refusal),
        verdict=verdict,
        gain=gain,
        reasons=tuple(reasons),
        cautions=(*stopped, *dict.fromkeys(wording.cautions(scenarios, evaluator.is_built_in))),
        interrupted=interrupted,
        figures=evidence.figures(evaluator, scores, 0 if refusal else 1),
        changes=changes,
        conditions=evidence.by_condition(scores),
        rivals=baselines,
        what_if=what_if,
        runs=evaluator.runs,
        gradients=evaluator.gradients,
        seconds=search.seconds,
        best=best,
        history=search.history(),
        scenarios=scenarios,
        before=tuple(before),
        after=tuple(after),
        jobs=confirmation.jobs if confirmation else pd.DataFrame(columns=whole.JOB_COLUMNS),
        by_size=by_size,
        rollout=stages,
        full_setting=full,
    )


def last_test(
    search: Search, finalists: list[Setting], reserves: list[Setting], worth: float
) -> choice.Trial:
    """If the finalists all break a limit, a reserve that is worth adopting takes their place."""
    first = choice.put_to_test(search, finalists)
    if not (first.scores.fault()[1] and reserves):
        return first
    second = choice.put_to_test(search, reserves)
    refusal = refusals.on_unseen_draws(second.scores, search.evaluator.scenarios, worth)
    return first if refusal else second


def _finalists(
    search: Search, before: Sequence[Result], share: float, interrupted: bool
) -> _Finalists:
    finalists, phased = (
        choice.ranked(search),
        any(each.phases for each in search.evaluator.scenarios),
    )
    if interrupted:
        return _Finalists(finalists[0], finalists, [], pd.DataFrame(columns=smallest.COLUMNS))
    finalists = reranking.reranked(search, finalists, before) if phased else finalists
    full = finalists[0]
    enough, safe, table = smallest.smallest_change(search, full, share)
    if phased:  # a knob that does nothing for the phases may matter to the whole
        spaced = [*enough[:2], *enough[2:][len(enough) // 3 :][:1]]  # and one of middle size
        enough = reranking.enough_on_whole(search, distinct([*spaced, full]), before, share)
    first = distinct([*enough[:2], *finalists])
    return _Finalists(full, first, [each for each in safe if each not in first], table)
