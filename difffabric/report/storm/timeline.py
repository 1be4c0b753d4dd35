"""Each job over time: when it sends, and why it loses time."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from difffabric.diagnosis import Diagnosis
from difffabric.diagnosis.causes import Cause
from difffabric.diagnosis.jobs import jobs_of
from difffabric.report.canvas import AFTER, PAUSED, QUEUED, label, legend, shortened

_COLOURS = [QUEUED, "#7570b3", "#222222", "#1b9e77", "#a6761d", "#e7298a", "#666666"]
_COLOURS += ["#d95f02", "#17becf", "#bcbd22"]
CAUSE_COLOURS = dict(zip(Cause, _COLOURS, strict=True))
MOST_JOBS = 8
_COLUMNS = 300  # of the timeline


def draw_timeline(axes: Axes, diagnosis: Diagnosis) -> None:
    """A row for each job: when it sends, and below that why it loses time. Then the pauses."""
    result = diagnosis.result
    traffic, end_us = result._scenario().traffic, max(float(result.elapsed_us), 1e-3)
    per_unit, unit = (1e3, "ms") if end_us > 2e3 else (1, "µs")
    start, finish = (
        np.minimum(times, end_us) / end_us for times in (result.start_us, result.finish_us)
    )
    chosen = diagnosis.jobs["delay_us"].nlargest(MOST_JOBS).index.sort_values()
    jobs, width = [jobs_of(traffic)[i] for i in chosen], end_us / per_unit / _COLUMNS
    entries = {"computing or waiting": "#e6e9ed", "sending": AFTER}

    def band(columns: np.ndarray, top: float, height: float, colour: str) -> None:
        edges = np.flatnonzero(np.diff(np.r_[0, columns, 0])).reshape(-1, 2)
        spans = [(width * first, width * (last - first)) for first, last in edges]
        axes.broken_barh(spans, (top, height), color=colour, linewidth=0)

    for row, job in enumerate(jobs):
        sent = job.messages[traffic.crosses[job.messages]]
        whole = _covered(
            start[job.messages].min(keepdims=True), finish[job.messages].max(keepdims=True)
        )
        band(whole, row - 0.38, 0.45, entries["computing or waiting"])
        band(_covered(start[sent], finish[sent]), row - 0.38, 0.45, AFTER)
        for cause, columns in _causes_over_time(diagnosis, job.name, end_us).items():
            band(columns, row + 0.12, 0.25, CAUSE_COLOURS[cause])
            entries[f"delayed by {cause}"] = CAUSE_COLOURS[cause]
    names = [shortened(job.name, 24) for job in jobs]
    if diagnosis.pauses:
        spans = np.array([(each.start_us, each.end_us) for each in diagnosis.pauses]) / end_us
        band(_covered(*spans.T), len(jobs) - 0.38, 0.45, PAUSED)
        names.append("PFC pauses")
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlim=(0, end_us / per_unit), ylim=(len(names) - 0.5, -0.5))
    axes.tick_params(labelsize=8.5)
    axes.spines[["top", "right"]].set_visible(False)
    label(axes, "Each job over time", f"time, {unit}")
    legend(axes, [Patch(color=colour, label=name) for name, colour in entries.items()], beside=True)


def _covered(start: np.ndarray, finish: np.ndarray) -> np.ndarray:
    """The timeline's columns that any of these spans touches. Times are shares of the run."""
    first, last = np.floor(start * _COLUMNS), np.ceil(finish * _COLUMNS)
    opens, closes = (
        np.bincount(each.astype(int), minlength=_COLUMNS + 2) for each in (first, last)
    )
    return (np.cumsum(opens - closes)[:_COLUMNS] > 0).astype(int)


def _causes_over_time(diagnosis: Diagnosis, job: str, end_us: float) -> dict[Cause, np.ndarray]:
    """The main cause in each stretch of the run in which the job loses a tenth of its time."""
    stretches = _COLUMNS // 5
    lost_us = np.zeros((len(Cause), stretches))
    for delay in (each for each in diagnosis.delays if each.job == job):
        stretch = min(int(delay.at_us / end_us * stretches), stretches - 1)
        lost_us[list(Cause).index(delay.cause), stretch] += delay.us
    main = np.where(lost_us.sum(axis=0) > 0.1 * end_us / stretches, lost_us.argmax(axis=0), -1)
    return {
        cause: np.repeat(main == i, 5).astype(int) for i, cause in enumerate(Cause) if i in main
    }
