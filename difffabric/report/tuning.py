"""A tuning's tables and plots."""

from html import escape
from itertools import cycle
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from difffabric.diagnosis.counters import expected_moves
from difffabric.report import tables as shared
from difffabric.traffic import iterations
from difffabric.tuning.objectives import FIGURES
from difffabric.tuning.tuned import Tuned

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_COLLECTIVES = 8
_INTERVAL = "Means over fresh seeds and ECMP draws. Low and high are the 95% interval."


class Section(NamedTuple):
    part: Literal["outcome", "evidence", "plan"]  # of the report
    title: str
    rows: pd.DataFrame
    legend: str = ""


def sections(tuned: Tuned) -> list[Section]:
    """Ready to show; those with nothing in them are left out."""
    condensed = ", on the condensed phases" if any(s.phases for s in tuned.scenarios) else ""
    whose = "the best setting found" if tuned.keep else "the change"
    others = tuned.checks[tuned.checks["kind"] == "other traffic"]
    found = [
        Section(
            "outcome",
            f"Changed knobs{condensed and ' (losses on the condensed phases)'}",
            changes(tuned),
            "Loss if reverted: how much worse the objective is, as given, with that knob alone as "
            "before. The share is the knob's part in the gradient on the way to the answer.",
        ),
        Section(
            "outcome",
            f"Each job's time under {whose}",
            _percent(tuned.jobs, "gain", "low", "high"),
            _INTERVAL,
        ),
        Section(
            "outcome",
            f"Other traffic's time under {whose}",
            _percent(
                others[["scenario", "name", "change", "low", "high"]], "change", "low", "high"
            ),
            f"Less is better. {_INTERVAL}",
        ),
        Section(
            "outcome", "Today" if tuned.keep else "Before and after", _figures(tuned), shared.COST
        ),
        Section(
            "evidence",
            f"Gain of {whose}, by condition",
            _percent(tuned.conditions, "gain", "least", "most"),
            "Least and most are single runs, each beside the current setting on the same draw.",
        ),
        Section("evidence", f"Beside other settings, as given{condensed}", _baselines(tuned)),
        Section(
            "evidence",
            f"Share of the gain by the knobs changed{condensed}",
            _percent(tuned.by_size.drop(columns="gain", errors="ignore"), "share"),
            "From one draw of each condition, so it is rough.",
        ),
        Section(
            "evidence",
            f"What the rest is due to{condensed}",
            _percent(tuned.what_if.drop(columns="completion_us").query("saved != 0"), "saved"),
            "Time saved with one trouble taken away. No setting beats the bound on these routes.",
        ),
        Section(
            "evidence",
            "Exposed communication, in the run that is nearest the means",
            _compared(training(tuned).query("figure != 'iteration_us'"), tuned.keep),
            "What computation does not hide, and the part of that which is due to the network.",
        ),
        Section(
            "evidence",
            "Bus bandwidth in that run, GB/s",
            _compared(_longest_collectives(tuned), tuned.keep),
        ),
        Section(
            "plan",
            f"A half-done rollout{condensed}",
            _percent(tuned.rollout, "gain", "completion", "paused"),
            "Each stage beside today, on its worst half. In completion and pauses, less is better.",
        ),
        Section("plan", "Counters, as rises a second", _counters(tuned)),
    ]
    alone = ["scenario"] * (len(tuned.scenarios) == 1)
    return [
        each._replace(rows=each.rows.drop(columns=alone, errors="ignore"))
        for each in found
        if len(each.rows)
    ]


def training(tuned: Tuned) -> pd.DataFrame:
    """Each job's whole iteration, and the communication that computation does not hide."""
    rows = [
        (scenario.name, old["job"], figure, old[figure], new[figure])
        for scenario, *runs in zip(tuned.scenarios, tuned.before, tuned.after, strict=True)
        for old, new in zip(*(iterations(scenario.traffic, r.finish_us) for r in runs), strict=True)
        for figure in ("iteration_us", "exposed_us", "exposed_network_us")
    ]
    return pd.DataFrame(rows, columns=["scenario", "job", "figure", "before", "after"])


def _counters(tuned: Tuned) -> pd.DataFrame:
    runs = zip(tuned.scenarios, tuned.before, tuned.after, strict=True)
    found = [expected_moves(old, new).assign(scenario=each.name) for each, old, new in runs]
    return pd.DataFrame() if tuned.keep else pd.concat(found, ignore_index=True)


def collectives(tuned: Tuned) -> pd.DataFrame:
    """Bus bandwidth in GB/s, before and after."""
    found = [
        old.rename(columns={"busbw_gbytes_s": "before"}).assign(
            after=shared.collectives(after)["busbw_gbytes_s"], scenario=scenario.name
        )
        for scenario, before, after in zip(tuned.scenarios, tuned.before, tuned.after, strict=True)
        if len(old := shared.collectives(before))
    ]
    return pd.concat(found, ignore_index=True) if found else pd.DataFrame()


def _longest_collectives(tuned: Tuned) -> pd.DataFrame:
    if not len(table := collectives(tuned)):
        return table
    table = table[table["bytes"] > 0].astype({"bytes": int})
    longest = (table["time_us"] * table["count"]).nlargest(_MOST_COLLECTIVES).index.sort_values()
    return table.loc[longest, ["scenario", "name", "ranks", "bytes", "count", "before", "after"]]


def changes(tuned: Tuned) -> pd.DataFrame:
    before, after = map(shared.knob_values, (tuned.scenarios[0].setting, tuned.setting))
    return pd.DataFrame(
        {
            "knob": row["knob"],
            "before": before.get(row["knob"], row["before"]),
            "after": after[row["knob"]],
            "loss if reverted": _share(row["loss_if_reverted"], "+"),
            "gradient share": _share(row["gradient_share"]),
            "meaning": shared.about_knob(row["knob"])["meaning"],
        }
        for row in tuned.changes.to_dict("records")
    )


def _figures(tuned: Tuned) -> pd.DataFrame:
    floor = tuned.figures["figure"].map(lambda name: FIGURES[name].floor if name in FIGURES else 0)
    return _compared(tuned.figures.drop(columns=["gain", "low", "high"]), tuned.keep, floor)


def _compared(table: pd.DataFrame, keep: bool, floor: Any = 0) -> pd.DataFrame:
    """With the change of each figure that was above its floor; or today's figures alone."""
    if not len(table):
        return table
    if keep:
        return table.drop(columns="after").rename(columns={"before": "today"})
    change = (table["after"] / table["before"] - 1).where(table["before"] > floor)
    return table.assign(change=[_share(each, "+") for each in change])


def _baselines(tuned: Tuned) -> pd.DataFrame:
    if not len(table := tuned.baselines):
        return table
    notes = np.select(
        [~table["finished"], ~table["within_limits"]], ["cut off", "breaks a limit"], ""
    )
    table = table.drop(columns=["finished", "within_limits"]).assign(note=notes)
    return _percent(table.sort_values("gain", ascending=False, kind="stable"), "gain")


def _percent(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    return table.assign(
        **{column: [*map(_share, table[column])] for column in columns if column in table}
    )


def _share(value: Any, sign: str = "") -> str:
    return f"{round(value, 3) + 0.0:{sign}.1%}" if np.isfinite(value) else ""


def tuned_html(tuned: Tuned) -> str:
    from difffabric.report.notebook import table_html

    lines = "".join(f"<li>{escape(each)}</li>" for each in (*tuned.reasons, *tuned.cautions))
    shown = (table_html(each.rows, each.title) for each in sections(tuned))
    verdict = "<br>".join(map(escape, tuned.verdict.splitlines()))
    return f"<p><b>{verdict}</b></p><ul>{lines}</ul>{''.join(shown)}"


def plot_curve(tuned: Tuned) -> "Figure":
    """Every candidate's score, and the lowest so far."""
    from difffabric.report.canvas import BEFORE, COLOURS, FAINT, canvas, label

    figure, (axes,) = canvas(panel_inches=(7.0, 3.2))
    history = tuned.history
    colours = (FAINT, COLOURS[2], COLOURS[0])
    for (stage, rows), colour in zip(history.groupby("stage", sort=False), colours, strict=False):
        axes.plot(rows.index + 1, rows["loss"], ".", color=colour, markersize=4, label=stage)
    axes.step(history.index + 1, history["loss"].cummin(), "k", where="post", label="lowest so far")
    axes.axhline(1, color=BEFORE, linestyle="--", linewidth=1, label="current setting")
    axes.set_ylim(0.95 * min(history["loss"].min(), 1), 1.25)
    label(axes, "The search", "candidates scored", "objective over today's, with penalties")
    return figure


def front_table(front: pd.DataFrame) -> pd.DataFrame:
    columns = ["queue_delay_us", "completion_us", "paused_us", "other_traffic", "safe", "name"]
    return _percent(front.loc[front["on_front"], columns], "other_traffic")


def plot_front(front: pd.DataFrame) -> "Figure":
    """Completion time against queueing delay, from the table that `tuning.front` gives."""
    from difffabric.report.canvas import AFTER, BEFORE, FAINT, canvas, label, legend

    figure, (axes,) = canvas(panel_inches=(8.5, 3.8))
    x, y = "queue_delay_us", "completion_us"
    best, named = front[front["on_front"]], front[front["name"] != ""]
    axes.plot(front[x], front[y], ".", color=FAINT, markersize=4, label="tried")
    axes.plot(best[x], best[y], "o-", color=AFTER, markersize=4, label="front")
    unsafe = best[~best["safe"]]
    axes.plot(unsafe[x], unsafe[y], "kx", markersize=7, label="slows other traffic")
    for (at, names), marker in zip(named.groupby([x, y])["name"], cycle("sD^vP*X<>ph")):
        axes.plot(*np.array(at), marker, color=BEFORE, markersize=5, label=", ".join(names))
    axes.set_xscale("symlog", linthresh=1)
    axes.set_xlim(left=0.8 * front[x].min())
    axes.set_ylim(0.97 * best[y].min(), 1.8 * best[y].min())
    label(axes, "Completion time against queueing", "queueing delay, us", "completion, us")
    legend(axes, beside=True)
    return figure
