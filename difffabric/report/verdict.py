"""Answers in sentences: a tuning's verdict, reasons and cautions, and what one run showed."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from difffabric.diagnosis.causes import unheeded
from difffabric.engine.results import Result
from difffabric.report.text import duration, plural
from difffabric.tuning.objectives import FIGURES
from difffabric.tuning.problem import FIRST, RESOLUTION, TRANSFER
from difffabric.tuning.rollout import MOST_LOSS, MOST_PAUSES
from difffabric.tuning.starts import presets

if TYPE_CHECKING:
    from difffabric.tuning.tuned import Tuned

_MOST_JOBS = 3  # in one sentence
_NOTABLE = 0.02  # a smaller effect gets no sentence
_STRONG = 0.1  # of the gradient, or of a loss in a figure that was not asked for


def headline(tuned: "Tuned") -> Iterator[str]:
    """Time first; then pauses and queueing; then the worst that happens to other traffic."""
    if tuned.refusal == "nothing finishes":
        yield "Not every run finishes, under the current setting or under any that was tried."
        return
    if tuned.keep:
        yield f"Keep what you have: {_refusal(tuned)}."
        if tuned.refusal != "unfinished":
            yield f"Under that setting, {_times(tuned)}."
        return
    change, jobs = f"Change {plural(len(tuned.changes), 'knob')}", _steady(tuned.jobs)
    if np.isinf(jobs["before_us"]).any():
        yield f"{change}: every run then finishes, and some did not under the current setting."
    elif (jobs["low"] > RESOLUTION).any():
        yield f"{change}: {_times(tuned)}."
    else:
        yield f"{change}, for {_what_improves(tuned)} only: {_times(tuned)}."
    if np.isfinite(jobs["before_us"]).all():
        yield _pauses_and_queueing(tuned)
    yield _other_traffic(tuned)


def _refusal(tuned: "Tuned") -> str:
    if tuned.refusal == "unfinished":
        return "under the best setting found, not every run finished"
    found = f"the best setting found {_objective(tuned)}"
    if not tuned.gain.low > 0:
        return f"nothing was reliably better; {found}"
    if tuned.refusal == "no sure gain":
        return f"{found}, and a change is worth making from {tuned.worth:.1%} on"
    failed = tuned.checks[~tuned.checks["passes"]].nlargest(1, "change").iloc[0]
    name, by = failed["name"], f"{failed['change']:.1%}"
    where = f" in {failed['scenario']}" * (len(tuned.scenarios) > 1)
    lifted = f"; `--limit {name}=none` allows that" * (not failed["in_numbers"])
    buts = {
        "limit": f"its {_label(name)}{where} is {by} beyond the limit{lifted}",
        "condition": f"makes it {by} worse with {name}",
        "job": f"slows {name}{where} by {by}; `--limit completion_us=none` allows that",
        "other traffic": f"slows other traffic by {by}: {name}",
    }
    return f"{found}, but {buts[failed['kind']]}"


def _objective(tuned: "Tuned") -> str:
    mean, low, high = tuned.gain
    way = "improves" if mean >= 0 else "worsens"
    return f"{way} {tuned.objective} by {abs(mean):.1%} (gain {low:.1%} to {high:.1%})"


def _steady(jobs: pd.DataFrame) -> pd.DataFrame:
    return jobs[jobs["time_of"] != FIRST]


def _times(tuned: "Tuned") -> str:
    """Of many jobs, those that change most."""
    jobs = _steady(tuned.jobs)
    shown = jobs.loc[jobs["gain"].abs().fillna(0).nlargest(_MOST_JOBS).index.sort_values()]

    def said(row: Any, interval: str) -> str:
        name = row.scenario if len(jobs) == len(tuned.scenarios) else row.job
        name += "" if row.time_of == TRANSFER else f"'s {row.time_of}"
        return (
            f"{name} takes {abs(row.gain):.1%} {'less' if row.gain >= 0 else 'more'} time, "
            f"{duration(row.after_us)} for {duration(row.before_us)} "
            f"({interval}gain {row.low:.1%} to {row.high:.1%})"
        )

    intervals = ["95% interval of the ", *[""] * _MOST_JOBS]
    more = f"; the report has {len(jobs) - len(shown)} more" * (len(jobs) > len(shown))
    return "; ".join(map(said, shown.itertuples(), intervals)) + more


def _what_improves(tuned: "Tuned") -> str:
    low = tuned.figures.groupby("figure")["low"].max()
    words = {"paused_us": "fewer pauses", "queue_delay_us": "shorter queues"}
    better = [text for name, text in words.items() if low[name] > 0]
    return " and ".join(better) if better and tuned.objective == "cost" else tuned.objective


def _pauses_and_queueing(tuned: "Tuned") -> str:
    """Of a mix: all pauses, and the mean wait."""
    by_figure: Any = tuned.figures.groupby("figure")[["before", "after"]]
    paused = [*map(duration, by_figure.sum().loc["paused_us"])]
    waits = [*map(duration, by_figure.mean().loc["queue_delay_us"])]
    pauses = "go from {} to {}".format(*paused) if len({*paused}) > 1 else f"stay at {paused[0]}"
    return (
        f"Pauses {pauses}, and a byte's wait in queues goes from {waits[0]} to {waits[1]}. "
        f"In all, it {_objective(tuned)}."
    )


def _other_traffic(tuned: "Tuned") -> str:
    others = tuned.checks[tuned.checks["kind"] == "other traffic"]
    if not len(others):
        return (
            "Other traffic was not tried, as you asked for the fabric as given: "
            "this setting may slow it several times over."
        )
    name, change = others.nlargest(1, "change").iloc[0][["name", "change"]]
    return (
        f"Other traffic is no slower: the worst of {others['name'].nunique()} kinds, {name}, "
        f"takes {abs(change):.1%} {'more' if change > 0 else 'less'} time."
    )


def reasons(tuned: "Tuned") -> Iterator[str]:
    """The most pressing first."""
    for scenario, result in zip(tuned.scenarios, tuned.before, strict=True):
        if why := result.idle_reason if result.finished else result.status:
            yield f"Today in {scenario.name}: {why.rstrip('.')}."
        if (off := unheeded(scenario)[scenario.traffic.crosses]).any():
            yield (
                f"DCQCN is off at the sender or the receiver of {off.mean():.0%} of the messages "
                f"of {scenario.name}, so no knob acts on those until it is turned on."
            )
    if not tuned.keep:
        yield from _prices(tuned)
    if any(each.phases for each in tuned.scenarios) and not tuned.interrupted:
        yield "The figures from here on are for the condensed phases."
    if len(tuned.rollout):
        yield rollout_advice(tuned.rollout)
    yield from _the_rest(tuned)
    if not tuned.keep:
        yield from _size(tuned.by_size, tuned.changes)
        yield from _knobs(tuned)
    if len(tuned.baselines):
        yield from _stages(tuned)
        yield from _better_presets(tuned)


def _prices(tuned: "Tuned") -> Iterator[str]:
    """What the change gives up: figures that get clearly worse, and room for more senders."""
    worse = tuned.figures[(tuned.figures["gain"] < -_STRONG) & (tuned.figures["high"] < 0)]
    for name, rows in worse.groupby("scenario", sort=False):
        lost = " and ".join(
            f"{_label(row['figure'])} from {row['before']:,.4g} to {row['after']:,.4g}"
            for row in rows.to_dict("records")
        )
        where = f" in {name}" * (len(tuned.scenarios) > 1)
        yield f"It worsens {lost}{where}; a limit on a figure prevents that."
    first, floor_mbps = tuned.scenarios[0], float(tuned.setting.min_rate_mbps)
    floors = first.setting.min_rate_mbps, *first.setting.own_values("min_rate_mbps").values()
    if "min_rate_mbps" in {*tuned.changes["knob"]} and floor_mbps > min(floors):
        flows = 1000 * first.fabric.host_gbps / floor_mbps
        yield (
            f"With min_rate_mbps at {floor_mbps:,.0f}, over {flows:,.0f} flows into one link at "
            "host speed cannot be slowed enough: if other traffic has that many, tune for a mix."
        )


def rollout_advice(table: pd.DataFrame) -> str:
    """An order that is safe throughout, or else the one whose worst stage loses least."""
    order, own = max(
        table.groupby("order"), key=lambda each: (each[1]["safe"].all(), each[1]["gain"].min())
    )
    first = f"Roll it out {order}. " * (table["order"].nunique() > 1)
    if own["safe"].all():
        return (
            f"{first}It is safe half done: no stage on the way loses over {MOST_LOSS:.0%}, "
            f"or pauses {MOST_PAUSES:.0%} longer than today."
        )
    worst = own[~own["safe"]].nsmallest(1, "gain").iloc[0]
    return (
        f"{first}It is not safe half done: with {worst['stage']} changed, completion is "
        f"{worst['completion']:+.1%} and pauses {worst['paused']:+.0%} on today's. "
        "Make the whole change between two jobs."
    )


def _the_rest(tuned: "Tuned") -> Iterator[str]:
    for name, rows in tuned.what_if.groupby("scenario", sort=False):
        saved = rows.set_index("what_if")["saved"]
        if np.isfinite(saved).all():
            above = max(1 / max(1 - saved.pop("bandwidth bound"), 1e-9) - 1, 0)
            where = f" of {name}" * (len(tuned.scenarios) > 1)
            yield (
                f"{'Completion' if tuned.keep else 'After the change, completion'}{where} is "
                f"{above:.1%} above the bandwidth bound of its routes."
            )
            for trouble, share in saved[saved > _NOTABLE].sort_values(ascending=False).items():
                yield f"With {trouble} it would be {share:.0%} sooner, which no knob can do."


def _size(by_size: pd.DataFrame, changes: pd.DataFrame) -> Iterator[str]:
    """What the advised knobs give of the gain, and each part of the full change alone."""
    if not (len(by_size) and by_size["share"].notna().all()):
        return
    if len(changes) < (most := int(by_size["knobs"].max())):
        yield (
            f"The search changed {plural(most, 'knob')}, and these {len(changes)} give most of "
            "its gain as safely; `--share 100%` asks for all of it."
        )
    shares = by_size.set_index("change")["share"]
    if "NICs alone" in shares:
        yield (
            f"Of the full change, the NICs' part alone gives {shares['NICs alone']:.0%} of the "
            f"gain, and the switches' part alone {shares['switches alone']:.0%}."
        )


def _knobs(tuned: "Tuned") -> Iterator[str]:
    changes = tuned.changes
    if len(notable := changes[changes["loss_if_reverted"] > _NOTABLE].head(3)):
        each = ", ".join(f"{row.knob} {row.loss_if_reverted:.0%}" for row in notable.itertuples())
        yield f"Putting one knob back would make the objective worse by: {each}."
    if len(steep := changes[changes["gradient_share"] > _STRONG].nlargest(2, "gradient_share")):
        yield f"On the way there, the gradient is steepest in {' and '.join(steep['knob'])}."
    if tuned.at_edges:
        yield f"At the edge of the range that was searched: {', '.join(tuned.at_edges)}."


def _stages(tuned: "Tuned") -> Iterator[str]:
    gain = tuned.baselines.set_index("setting")["gain"].dropna()
    names = {"best start": "the starts"}
    names |= {f"after {stage}": stage for stage in tuned.history["stage"].unique()}
    if not tuned.keep and (led := [name for name in names if name in gain]):
        each = ", ".join(f"{names[name]} {gain[name]:.0%}" for name in led)
        source = "one of the starts" if tuned.found_by == "start" else f"found by {tuned.found_by}"
        yield f"The winner was {source}. As given, each stage's best gains: {each}."


def _better_presets(tuned: "Tuned") -> Iterator[str]:
    """A preset may win as given, by knobs that the search had to leave alone."""
    table, known = tuned.baselines, presets(tuned.scenarios[0])
    is_better = table["within_limits"] & (table["gain"] > max(table["gain"][1], 0) + _NOTABLE)
    for row in table[is_better & table["setting"].isin(known)].nlargest(1, "gain").itertuples():
        why = "that is under no other condition, and beside no other traffic"
        if known[str(row.setting)].window:
            why = "it has a window, which a ConnectX lacks and which is tuned only if you bound it"
        yield f"As given, the preset {row.setting} gains more, {row.gain:.0%}; but {why}."


def cautions(tuned: "Tuned") -> Iterator[str]:
    if tuned.interrupted:
        yield "The search was interrupted: this is its best so far."
    for scenario in tuned.scenarios:
        yield from scenario.cautions
    if tuned.has_own_law:
        yield "No packet-level data backs this rate law."
    else:
        yield "The model was checked against ns-3, never against hardware: try a few hosts first."


def of_a_run(result: Result, jobs: pd.DataFrame, spread: pd.DataFrame | None) -> Iterator[str]:
    """The longest jobs' times, with their spread if it was asked for; then pauses and queueing."""
    ranges = {} if spread is None else {row["job"]: row for row in spread.to_dict("records")}
    for job in jobs.nlargest(2 * _MOST_JOBS, "time_us").sort_index().to_dict("records"):
        took = f"takes {duration(job['time_us'])}" + " an iteration" * pd.notna(job["iterations"])
        said = f"{job['job']} {took if np.isfinite(job['time_us']) else 'did not finish'}"
        if row := ranges.get(job["job"]):
            mean, least, most = (duration(row[f"{k}_us"]) for k in ("mean", "least", "most"))
            said += f"; over {row['draws']} ECMP draws and seeds {mean}, from {least} to {most}"
        yield f"{said}."
    if len(jobs) > 1 and result.finished:
        yield f"All {len(jobs):,} jobs are done after {duration(float(result.completion_us))}."
    yield (
        f"Ports are paused for {duration(float(result.paused_us))} in all. A byte waits "
        f"{duration(float(result.queue_delay_us))} in queues, and the longest queue is "
        f"{float(result.peak_queue_kb):,.0f} KB."
    )
    if result.dropped_share > 0:
        who = "Switches" if result._scenario().fabric.is_lossy else "PFC watchdogs"
        yield f"{who} drop bytes that come to {float(result.dropped_share):.2%} of the traffic."


def _label(figure: str) -> str:
    return FIGURES[figure].label if figure in FIGURES else figure
