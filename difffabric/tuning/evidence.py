"""The tables that explain an answer. All of them compare settings on the same few draws."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from difffabric import batch
from difffabric.control.setting import Setting
from difffabric.tuning.descent import gradient_shares
from difffabric.tuning.evaluation import Draw, evaluate, fit, for_engine
from difffabric.tuning.objectives import FIGURES
from difffabric.tuning.problem import Problem
from difffabric.tuning.search import distinct
from difffabric.tuning.space import Space
from difffabric.tuning.what_if import WHAT_IF, bound_us

_SHOWN = ("completion_us", "queue_delay_us", "paused_us", "cost_us")


def baselines(
    problem: Problem, settings: Mapping[str, Setting], draws: Sequence[Draw]
) -> pd.DataFrame:
    """With a mix's figures weighted. A setting whose run was cut off has no figures."""
    each_once = distinct([*settings.values()])
    scores = evaluate(problem, each_once, draws).of([*map(each_once.index, settings.values())])
    scores = scores.with_today_first()
    finished = scores.finished.all(axis=1)
    means = np.where(finished[:, None], problem.weights @ scores.by_case(scores.figures), np.nan)
    return pd.DataFrame(
        {
            "setting": ["current", *settings],
            "finished": finished,
            "within_limits": scores.passes(),
            "gain": np.where(finished, -np.expm1(scores.goal) + 0.0, np.nan),
        }
        | {name: means[:, list(FIGURES).index(name)] for name in _SHOWN}
    )


def changes(
    problem: Problem, space: Space, answer: Setting, draws: Sequence[Draw], with_gradients: bool
) -> pd.DataFrame:
    """Each changed knob: how much worse the objective is when it alone is put back, and its share
    of the gradient. Without draws, the values alone.
    """
    names, before, after = space.changed(answer), space.today.to_dict(), answer.to_dict()
    table = pd.DataFrame(
        [(name, before[name], after[name]) for name in names],
        columns=["knob", "before", "after"],
        dtype=object,
    ).assign(loss_if_reverted=np.nan, gradient_share=np.nan)
    if names and draws:
        reverted = [space.put_back(answer, [name], space.today) for name in names]
        goal = evaluate(problem, [answer, *reverted], draws).goal
        table["loss_if_reverted"] = np.expm1(goal[1:] - goal[0])
    if names and draws and with_gradients:
        shares = gradient_shares(problem, space, answer, [*draws] * 2)
        table["gradient_share"] = [shares[name] for name in names]
    return table.sort_values("loss_if_reverted", ascending=False, kind="stable", ignore_index=True)


def what_if(problem: Problem, answer: Setting, draws: Sequence[Draw]) -> pd.DataFrame:
    """Completion under the answer with one trouble taken away, and at the bandwidth bound."""
    times_us: list[tuple[str, str, float]] = []
    for each in draws:
        case = problem.cases[each.case]
        name, rows = problem.scenarios[case.owner].name, []
        form = for_engine(problem, problem.scenarios[case.owner], answer)
        for part, model in zip(case.parts, each.models, strict=True):
            scenario = case.condition.routed(part.scenario, each.seed)
            mended = {what: mend(scenario) for what, mend in WHAT_IF.items()}
            models = {"as it is": model}
            models |= {
                what: fit(problem, case, m, part) for what, m in mended.items() if m is not None
            }
            runs = [batch.Run(each_model, form, each.seed) for each_model in models.values()]
            results = batch.run_many(runs, problem.law)
            row = {what: float(r.completion_us) for what, r in zip(models, results, strict=True)}
            row["bandwidth bound"] = bound_us(scenario, results[0].ideal_us)
            rows.append(part.weight * pd.Series(row))
        by_part = pd.DataFrame(rows)
        total_us = by_part.apply(lambda own: own.fillna(own["as it is"]), axis=1).sum()
        times_us += [(name, str(what), us) for what, us in total_us.items()]
    table = pd.DataFrame(times_us, columns=["scenario", "what_if", "completion_us"])
    table = table.groupby(["scenario", "what_if"], sort=False, as_index=False).mean()
    as_it_is_us = table.groupby("scenario")["completion_us"].transform("first")
    return table.assign(saved=1 - table["completion_us"] / as_it_is_us.clip(lower=1e-9))
