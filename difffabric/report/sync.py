"""Pictures of a synchronization policy's training, and of a comparison."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from difffabric.report.canvas import AFTER, BEFORE, FAINT, canvas, label
from difffabric.sync.comparison import Comparison
from difffabric.sync.learning.training import Trained

_TIMELINE_PUSHES = 8  # for each worker, on average
_DOING = {"computing": AFTER, "dropped or cancelled": FAINT, "sending": BEFORE, "waiting": "white"}


def plot_training(trained: Trained) -> Figure:
    figure, (axes,) = canvas(panel_inches=(6, 3))
    for seed, rows in trained.history.dropna().groupby("seed"):
        axes.plot(rows.pushes, rows.time_ms, marker=".", label=f"seed {seed}")
    axes.set_ylim(bottom=0)
    label(axes, "Time to the target while exploring", "pushes of training", "ms")
    return figure


def plot_comparison(
    comparison: Comparison, policies: Iterable[str] | None = None, cluster: int = 0
) -> Figure:
    """By default the details are of the first policy, the best baseline, and BSP."""
    names = _shown(comparison) if policies is None else list(policies)
    timelines = {name: comparison.timeline(name, cluster) for name in names}
    figure, (means, *_) = canvas(len(names) + 1, 2, panel_inches=(5.6, 2.1))
    scores, *lanes = figure.axes[1::2]
    for unused in figure.axes[2::2]:
        unused.remove()
    means.set_subplotspec(figure.axes[1].get_gridspec()[:, 0])  # type: ignore[index]
    _draw_means(means, comparison)

    task = comparison.job.task
    score, target = (
        ("accuracy", task.target_accuracy)
        if task.target_loss is None
        else ("loss", task.target_loss)
    )
    for name, steps in timelines.items():
        scores.plot(steps.end_ms, steps[score], label=name)
    scores.axhline(target, color=FAINT, linestyle="--")
    label(scores, f"{score.capitalize()} on cluster {cluster}", "ms")
    workers = comparison.job.cluster.workers
    window_ms = _TIMELINE_PUSHES * workers * comparison.job.push_ms
    for axes, (name, steps) in zip(lanes, timelines.items(), strict=True):
        _draw_workers(axes, steps, workers, window_ms)
        label(axes, name, "ms", "worker")
    keys = [Patch(facecolor=colour, edgecolor=FAINT) for colour in _DOING.values()]
    figure.legend(keys, _DOING, loc="outside lower right", ncols=4, frameon=False, fontsize=8)
    return figure


def _shown(comparison: Comparison) -> list[str]:
    ours = comparison.at_best_rates
    theirs = [comparison.best()] if comparison.baselines else []
    return list(dict.fromkeys(ours[:1] + theirs + ["bsp"] * ("bsp" in comparison.baselines)))


def _draw_means(axes: Axes, comparison: Comparison) -> None:
    table = comparison.table[::-1]
    colours = np.where(table.policy.isin(comparison.baselines), FAINT, AFTER)
    spread = np.abs([table.time_ms - table.low_ms, table.high_ms - table.time_ms])
    axes.barh(range(len(table)), table.time_ms, xerr=spread, color=colours)
    axes.set_yticks(range(len(table)), table.policy, parse_math=False)
    for place, row in enumerate(table.to_dict("records")):
        if row["reached"] < 1:
            text = f" {1 - row['reached']:.0%} missed ({row['diverged']:.0%} diverged)"
            axes.text(0, place, text, va="center", fontsize=7.5, color=BEFORE)
    label(axes, "Mean time to the target, with 95% intervals", "ms")


def _draw_workers(axes: Axes, steps: pd.DataFrame, workers: int, window_ms: float) -> None:
    """From the middle of the run. What is left blank is waiting."""
    start_ms = max((steps.end_ms.max() - window_ms) / 2, 0)
    steps = steps[(steps.end_ms > start_ms) & (steps.pull_ms < start_ms + window_ms)]
    wasted = steps.weight == 0
    spans = [
        ("computing", steps[~wasted], "compute_ms", "push_ms"),
        ("dropped or cancelled", steps[wasted], "compute_ms", "push_ms"),
        ("sending", steps, "pull_ms", "compute_ms"),
        ("sending", steps, "push_ms", "end_ms"),
    ]
    for doing, rows, begin, end in spans:
        widths, colour = rows[end] - rows[begin], _DOING[doing]
        axes.barh(rows.worker, widths, left=rows[begin], color=colour, edgecolor="white", lw=0.3)
    axes.set(xlim=(start_ms, start_ms + window_ms), ylim=(-0.6, workers - 0.4))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(False)
