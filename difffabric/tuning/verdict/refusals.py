"""Why the best setting found should not replace the current one. None means that it should."""

from collections.abc import Sequence

import numpy as np

from difffabric.scenario import Scenario
from difffabric.tuning.evaluation.evaluator import Evaluator
from difffabric.tuning.evaluation.scores import SLACK, Scores
from difffabric.tuning.objectives import Objective
from difffabric.tuning.verdict import wording
from difffabric.tuning.verdict.whole import FIRST, TRANSFER, Confirmation

_UNFINISHED = "under the best setting found, not every run finished."


def on_unseen_draws(scores: Scores, scenarios: Sequence[Scenario], worth: float) -> str | None:
    """`scores` are of the current setting (0) and the finalist (1)."""
    gain, objective = scores.gain(1), scores.objective
    if not scores.finished[1].all():
        return _UNFINISHED
    if not scores.finished[0].all():
        return None
    found = f"best setting found {wording.objective_change(scores, scenarios)}"
    if not gain.low > 0:
        return f"nothing was reliably better. The {found}."
    if (excess := scores.excess()[1]).any():
        scenario, figure = np.unravel_index(excess.argmax(), excess.shape)
        where = f" in {scenarios[scenario].name}" if len(scenarios) > 1 else ""
        return (
            f"the {found}, but its {objective.figures[figure].label}{where} is "
            f"{np.expm1(excess.max() + SLACK):.1%} beyond the limit.{_lifted(objective, figure)}"
        )
    if (losing := scores.losing[1]).any():
        return (
            f"the {found}, but makes it {np.expm1(losing.max() + SLACK):.1%} worse with "
            f"{scores.drawn[losing.argmax()].name}."
        )
    if gain.low < worth:
        return f"the {found}, and a change is worth making from {worth:.1%} on."
    return None


def on_whole(evaluator: Evaluator, confirmation: Confirmation, worth: float) -> str | None:
    """No figure that is limited to today's may be worse, and no training job surely slower.

    The cost weighs queues, which a job does not feel. So under it, a job must gain `worth`.
    """
    if not confirmation.finished[1]:
        return _UNFINISHED
    if not confirmation.finished[0]:
        return None
    objective, change = evaluator.objective, confirmation.change(evaluator)
    found, before, after = "on the whole traffic, the best setting found", *confirmation.figures
    for place, scenario in enumerate(evaluator.scenarios):
        for figure in (each for each, most in objective.limits.items() if most is None):
            if change[place, figure] > SLACK:
                old, new = (each[:, place, figure].mean() for each in (before, after))
                return (
                    f"{found} takes {objective.figures[figure].label} in {scenario.name} from "
                    f"{old:,.4g} to {new:,.4g}.{_lifted(objective, figure)}"
                )
    jobs, gain = (
        confirmation.jobs[confirmation.jobs["time_of"] != FIRST],
        confirmation.gain(evaluator),
    )
    if not _is_cost(objective):
        if gain.low < worth:
            changed = f"{objective.label} by {wording.interval(gain)}"
            return f"{found} improves {changed}, and a change is worth making from {worth:.1%} on."
        return None
    slower = jobs[(jobs["time_of"] != TRANSFER) & (jobs["high"] < -worth)]
    if len(slower) and objective.names.index("completion_us") in objective.limits:
        return f"{found} {wording.job_changes(slower)}; `--limit completion_us=none` allows that."
    if not (jobs["low"] >= worth).any():
        return (
            f"{found} {wording.job_changes(jobs)}, and a change is worth making "
            f"if a job is sure to gain {worth:.1%}."
        )
    return f"{found} worsens cost by {-gain.mean:.1%}." if gain.mean < 0 else None


def cannot_win(evaluator: Evaluator, worth: float, so_far: Confirmation) -> bool:
    """Whether more runs on the whole traffic are in vain: a gain of `worth` is ruled out."""
    if not all(so_far.finished):
        return not so_far.finished[1]
    if _is_cost(evaluator.objective):
        return bool((so_far.jobs.loc[so_far.jobs["time_of"] != FIRST, "high"] < worth).all())
    return so_far.gain(evaluator).high < worth


def _is_cost(objective: Objective) -> bool:
    return bool(objective.weights[objective.names.index("cost_us")] >= 1)


def _lifted(objective: Objective, figure: int | np.integer) -> str:
    by_default = objective.limits[int(figure)] is None
    return f" `--limit {objective.names[figure]}=none` allows that." * by_default
