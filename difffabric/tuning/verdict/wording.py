"""A verdict and its reasons, in sentences."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from difffabric.control.setting import Setting
from difffabric.engine.results import Result
from difffabric.scenario import Scenario
from difffabric.tuning.evaluation.evaluator import Evaluator
from difffabric.tuning.evaluation.scores import CONFIDENCE, Gain, Scores
from difffabric.tuning.objectives import Objective
from difffabric.tuning.space import Space
from difffabric.tuning.verdict.whole import FIRST, Confirmation

_MOST_JOBS = 4  # in one sentence
_NOTABLE = 0.02  # a smaller effect gets no sentence
_STRONG = 0.1  # of a pull, or of a loss in a figure that was not asked for


def advice(
    scores: Scores, scenarios: Sequence[Scenario], knobs: int, whole: Confirmation | None
) -> str:
    change = f"Change {_count(knobs)}"
    if not scores.finished[0].all():
        stuck = (~scores.finished[0]).sum()
        return (
            f"{change}: all {len(scores.condition)} runs then finish, "
            f"and {stuck} of them did not under the current setting."
        )
    if whole is None or not whole.finished[0]:
        return f"{change}: that {objective_change(scores, scenarios)}."
    jobs = whole.jobs[whole.jobs["time_of"] != FIRST]
    return (
        f"{change}: that {job_changes(jobs)}. These are means over {jobs['runs'].max()} unseen "
        f"seeds and ECMP draws of the whole traffic, with {CONFIDENCE:.0%} intervals of the gain."
    )


def _count(knobs: int) -> str:
    return f"{knobs} knob{'s' * (knobs != 1)}"


def interval(gain: Gain) -> str:
    return f"{gain.mean:.1%} ({gain.low:.1%} to {gain.high:.1%})"


def job_changes(jobs: pd.DataFrame) -> str:
    """Of many jobs, those that change most."""
    shown = jobs.loc[jobs["gain"].abs().fillna(0).nlargest(_MOST_JOBS).index.sort_values()]
    return "; ".join(
        f"{'shortens' if row['gain'] >= 0 else 'lengthens'} {row['job']}'s {row['time_of']} by "
        f"{abs(row['gain']):.1%} (gain {row['low']:.1%} to {row['high']:.1%})"
        for row in shown.to_dict("records")
    )


def objective_change(scores: Scores, scenarios: Sequence[Scenario]) -> str:
    gain, count = scores.gain(1), len(scores.conditions)
    over = f"the worst of {count} conditions" if scores.worst else f"{count} conditions"
    where = " on the condensed phases" * any(each.phases for each in scenarios)
    return (
        f"{'improves' if gain.mean >= 0 else 'worsens'} {scores.objective.label}{where} by "
        f"{abs(gain.mean):.1%} ({CONFIDENCE:.0%} interval of the gain: {gain.low:.1%} to "
        f"{gain.high:.1%}; {len(scores.condition)} unseen draws"
        f"{f', {over}' if count > 1 else ''})"
    )


def on_whole(evaluator: Evaluator, scores: Scores, whole: Confirmation) -> Iterator[str]:
    """Phases leave out computation and overlap, so their gain is not that of an iteration."""
    if not all(whole.finished):
        return
    yield f"It {objective_change(scores, evaluator.scenarios)}."
    if any(each.phases for each in evaluator.scenarios):
        lost = _worsened(evaluator.objective, whole.change(evaluator).max(axis=0))
        gain = interval(whole.gain(evaluator))
        yield (
            f"On the whole traffic {evaluator.objective.label} gains {gain}"
            f"{f'; there the change worsens {lost}' if lost else ''}."
        )


def size(by_size: pd.DataFrame, changes: pd.DataFrame, is_reserve: bool) -> Iterator[str]:
    """What the advised knobs give of the gain, and each part of the full change alone."""
    if not (len(by_size) and by_size["share"].notna().all()):
        return
    most = int(by_size["knobs"].max())
    advised = by_size[[{*each.split(", ")} == {*changes["knob"]} for each in by_size["changed"]]]
    if len(advised) and len(changes) < most:
        part = min(advised["share"].iloc[0], 1)
        rest = "; `--share 100%` asks for all of it" if part < 0.99 and not is_reserve else ""
        yield (
            f"The search changed {_count(most)}, and the advice has {len(changes)}, with "
            f"{part:.0%} of the best gain{rest}."
        )
    if is_reserve:
        yield "The first choices broke a limit on unseen draws, and this change keeps them all."
    shares = by_size.set_index("change")["share"]
    if "NICs alone" in shares:
        yield (
            f"Of the full change, the NICs' part alone gives {shares['NICs alone']:.0%} of the "
            f"gain, and the switches' part alone {shares['switches alone']:.0%}."
        )


def edges(space: Space, answer: Setting) -> Iterator[str]:
    changed = space.changed(answer)
    if names := [
        knob.name
        for knob, low, high, hard in space.axes
        if knob.name in changed and knob.limits != (0, 1) and not hard
        if ((answer[knob.name] >= high).all() and (high < knob.limits[1]).all())
        or ((answer[knob.name] <= low).all() and (low > knob.limits[0]).all())
    ]:
        yield f"At the edge of the range that was searched: {', '.join(names)}."


def _worsened(objective: Objective, change: np.ndarray) -> str:
    """A figure's floor makes its change look smaller here than in the tables."""
    return " and ".join(
        f"{figure.label} by {'at least ' * bool(figure.floor)}{worse:.0%}"
        for figure, worse in zip(objective.figures, np.expm1(change), strict=True)
        if worse > _STRONG
    )


def reasons(
    changes: pd.DataFrame, what_if: pd.DataFrame, before: Sequence[Result], keep: bool
) -> Iterator[str]:
    for result in before:
        if why := result.idle_reason if result.finished else result.status:
            yield f"Today in {result._scenario().name}: {why.rstrip('.')}."
    if len(notable := changes[changes["put_back"] > _NOTABLE].head(3)):
        each = ", ".join(f"{row.knob} {row.put_back:.0%}" for row in notable.itertuples())
        yield f"Putting one knob back would make the objective worse by: {each}."
    if len(pulled := changes[changes["pull"] > _STRONG].nlargest(2, "pull")):
        yield f"On the way there, the gradient pulls hardest on {' and '.join(pulled['knob'])}."
    for name, rows in what_if.groupby("scenario", sort=False):
        saved = rows.set_index("what_if")["saved"]
        if np.isfinite(saved).all():
            above = max(1 / max(1 - saved.pop("bandwidth bound"), 1e-9) - 1, 0)
            where = f" of {name}" if len(before) > 1 else ""
            yield (
                f"{'Completion' if keep else 'After the change, completion'}{where} is "
                f"{above:.1%} above the bandwidth bound of its routes."
            )
            for trouble, share in saved[saved > _NOTABLE].sort_values(ascending=False).items():
                yield f"With {trouble} it would be {share:.0%} sooner, which no knob can do."


def prices(scores: Scores, scenarios: Sequence[Scenario], answer: Setting) -> Iterator[str]:
    """What the change gives up: figures that get clearly worse, and room for more senders."""
    objective = scores.objective
    change = objective.losses(scores.given(1)) - objective.losses(scores.given(0))
    for scenario, by_figure in zip(scenarios, change, strict=True):
        if (lost := _worsened(objective, by_figure)) and scores.finished[0].all():
            where = f" in {scenario.name}" if len(scenarios) > 1 else ""
            yield f"It worsens {lost}{where}; a limit on a figure prevents that."
    first, floor_mbps = scenarios[0], float(answer.min_rate_mbps)
    if floor_mbps > first.setting.min_rate_mbps:
        flows = 1000 * first.fabric.host_gbps / floor_mbps
        yield (
            f"With min_rate_mbps at {floor_mbps:,.0f}, over {flows:,.0f} flows into one link at "
            "host speed cannot be slowed enough: if other traffic has that many, tune for a mix."
        )


def stages(baselines: pd.DataFrame) -> Iterator[str]:
    """What the search had gained, as given, by the end of each of its stages."""
    gain = baselines.set_index("setting")["gain"]
    if "after descent" in gain:
        start, descent = gain["best start"], gain["after descent"]
        end = gain.get("every knob tuned", gain.iloc[1])
        yield (
            f"As given, the best start gains {start:.0%}, descent on the gradient reaches "
            f"{descent:.0%}, and the search ends at {end:.0%}."
        )


def better_presets(baselines: pd.DataFrame, presets: Mapping[str, Setting]) -> Iterator[str]:
    """A preset may win as given, by knobs that the search had to leave alone. Row 1 is ours."""
    better = baselines[
        baselines["within_limits"] & (baselines["gain"] > max(baselines["gain"][1], 0) + _NOTABLE)
    ]
    for row in better[better["setting"].isin(presets)].nlargest(1, "gain").to_dict("records"):
        why = "that is on a few seeds, and under no other condition"
        if presets[row["setting"]].window:
            why = "it has a window, which a ConnectX lacks and which is tuned only if you bound it"
        yield f"As given, the preset {row['setting']} gains more, {row['gain']:.0%}; but {why}."


def cautions(scenarios: Sequence[Scenario], built_in: bool) -> Iterator[str]:
    for scenario in scenarios:
        yield from scenario.cautions
    if not built_in:
        yield "No packet-level data backs this rate law."
    elif any(each.nic.connectx for each in scenarios):
        yield (
            "The model was checked against ns-3, and never against hardware. No packet-level data "
            "backs the connectx profile: try a new setting on a few hosts first."
        )
    else:
        yield "The model was checked against ns-3, and never against hardware."
