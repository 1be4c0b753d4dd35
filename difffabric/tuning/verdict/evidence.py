"""The runs behind a verdict, as tables. All are on seeds that the search never saw."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from difffabric.control.setting import Setting
from difffabric.engine.model import build
from difffabric.tuning.evaluation.evaluator import Evaluator
from difffabric.tuning.evaluation.scores import Scores
from difffabric.tuning.objectives import COMPLETION, FIGURES
from difffabric.tuning.optimizers.descent import gradient_shares
from difffabric.tuning.space import Space, put_back
from difffabric.tuning.verdict.causes import WHAT_IF, bound_us

WHAT_IF_COLUMNS = ["scenario", "what_if", "completion_us", "saved"]
_SHOWN = ("completion_us", "queue_delay_us", "paused_us", "cost_us")


def figures(evaluator: Evaluator, scores: Scores, after: int) -> pd.DataFrame:
    """Each scenario's figures as given, under the current setting and under the answer."""
    return pd.DataFrame(
        {"scenario": scenario.name, "figure": name, "before": before, "after": later}
        for scenario, *values in zip(
            evaluator.scenarios, _true(scores, 0), _true(scores, after), strict=True
        )
        for name, before, later in zip(evaluator.objective.names, *values, strict=True)
    )


def by_condition(scores: Scores) -> pd.DataFrame:
    """With the least and the most of single runs: a condition has too few for an interval."""
    gains = -np.expm1(scores.changes[1]) + 0.0
    return pd.DataFrame(
        {"condition": condition.name, "runs": int(mine.sum()), "gain": scores.gain(1, row).mean}
        | {"least": gains[mine].min(), "most": gains[mine].max()}
        for row, (condition, mine) in enumerate(zip(scores.drawn, scores.strata > 0, strict=True))
    )


def baselines(evaluator: Evaluator, settings: Mapping[str, Setting], seeds: int) -> pd.DataFrame:
    """As given, with a mix's figures weighted. A run that was cut off has no figures."""
    scores = evaluator.compare([*settings.values()], evaluator.draws(seeds, 0))
    columns = [list(FIGURES).index(name) for name in _SHOWN]
    over = scores.excess().max(axis=(1, 2)) != 0
    return pd.DataFrame(
        {"setting": name, "finished": done, "within_limits": done and not over[index]}
        | {"gain": scores.gain(index).mean if done else np.nan}
        | dict(zip(_SHOWN, evaluator.weights @ _true(scores, index)[:, columns], strict=True))
        for index, (name, done) in enumerate(
            zip(["current", *settings], map(all, scores.finished), strict=True)
        )
    )


def changes(evaluator: Evaluator, space: Space, answer: Setting, seeds: int) -> pd.DataFrame:
    """Each changed knob: how much worse the objective is when it alone is put back, and its share
    of the gradient's pull, if the search took gradients.
    """
    names = space.changed(answer)
    before, after = (
        space.base.to_dict() | each.to_dict() for each in (evaluator.scenarios[0].setting, answer)
    )
    worse: Any = np.full(len(names), np.nan)
    shares: dict[str, float] = {}
    if names and seeds:
        back = [put_back(answer, [name], space.base) for name in names]
        change = evaluator.score([answer, *back], evaluator.draws(seeds, 0)).change
        worse = np.expm1(change[1:] - change[0])
        shares = gradient_shares(evaluator, space, answer, 4 * seeds) if evaluator.gradients else {}
    rows = [
        (name, before[name], after[name], lost, shares.get(name, np.nan))
        for name, lost in zip(names, worse, strict=True)
    ]
    table = pd.DataFrame(
        rows, columns=["knob", "before", "after", "put_back", "pull"], dtype=object
    )
    table = table.astype({"put_back": float, "pull": float})
    table = table.assign(loss_if_reverted=table["put_back"], gradient_share=table["pull"])
    return table.sort_values("put_back", ascending=False, kind="stable", ignore_index=True)


def what_if(evaluator: Evaluator, answer: Setting | None, seeds: int) -> pd.DataFrame:
    """Completion under the answer with one trouble taken away, and at the bandwidth bound."""
    parts, draws = evaluator.parts, evaluator.draws(seeds, 0)
    models = {
        (part, "as it is"): build(part.scenario, pool_scale=part.pool_scale, skip="idle")
        for part in parts
    }
    models |= {
        (part, name): model
        for name, change in WHAT_IF.items()
        for part in parts
        if (model := change(part.scenario, part.pool_scale)) is not None
    }
    keys = [key for key in models for _ in draws]
    jobs = [(part, answer, draw.seed) for part, _ in models for draw in draws]
    answers = evaluator.run(jobs, lambda place: models[keys[place]], widen=False)
    evaluator.runs += len(jobs) // len(parts)
    results = [result for _, result in answers]
    means = np.reshape([each.completion_us for each in results], (-1, seeds)).mean(axis=1)
    time_us = dict(zip(models, means.astype(float), strict=True))
    for part, result in zip(parts, results[::seeds], strict=False):
        time_us[part, "bandwidth bound"] = bound_us(part.scenario, result.ideal_us)

    rows: list[tuple] = []
    for owner, scenario in enumerate(evaluator.scenarios):
        mine = [part for part in parts if part.owner == owner]
        names = dict.fromkeys(name for part, name in time_us if part in mine)
        totals = [
            sum(part.weight * time_us.get((part, name), time_us[part, "as it is"]) for part in mine)
            for name in names
        ]
        with np.errstate(invalid="ignore"):
            saved = 1 - np.divide(totals, max(totals[0], 1e-9))
        rows += zip([scenario.name] * len(names), names, totals, saved, strict=True)
    return pd.DataFrame(rows, columns=WHAT_IF_COLUMNS)


def _true(scores: Scores, setting: int) -> np.ndarray:
    """The mean figures as given. Those of an unfinished run are guesses, for the search alone."""
    finished = scores.finished[setting, scores.strata[0] > 0].all()
    values = scores.given(setting)
    if not finished:
        values[:] = np.nan
        values[:, [COMPLETION, list(FIGURES).index("cost_us")]] = np.inf
    return values
