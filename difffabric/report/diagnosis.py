"""A diagnosis in three pictures: the fabric's hot links, a timeline by job, and the pause tree."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from difffabric.diagnosis import Diagnosis
from difffabric.diagnosis.causes import Cause
from difffabric.diagnosis.jobs import jobs_of
from difffabric.fabric.topology import Kind
from difffabric.report.canvas import AFTER, FAINT, PAUSED, QUEUED, Canvas, label, legend, shortened
from difffabric.report.wiring import layout

_NUMBERED = 3  # hot ports
_COLOURS = [QUEUED, "#7570b3", "#222222", "#1b9e77", "#a6761d", "#e7298a", "#666666"]
_COLOURS += ["#d95f02", "#17becf", "#bcbd22"]
CAUSE_COLOURS = dict(zip(Cause, _COLOURS, strict=True))
MOST_JOBS = 8
_COLUMNS = 300  # of the timeline
_MOST_BRANCHES, _MOST_LEVELS, _MOST_ROWS = 3, 4, 14


def plot_diagnosis(diagnosis: Diagnosis) -> Figure:
    jobs = min(len(diagnosis.jobs), MOST_JOBS)
    tree = _tree_of_pauses(diagnosis) if diagnosis.pauses else None
    inches = [3.4, 1.5 + 0.45 * jobs] + ([0.9 + 0.42 * tree.rows] if tree else [])
    figure = Canvas(figsize=(12, sum(inches)), layout="constrained")
    parts = np.ravel(figure.subfigures(len(inches), height_ratios=inches))  # type: ignore[arg-type]
    _draw_hot_links(parts[0].subplots(), diagnosis)
    _draw_timeline(parts[1].subplots(), diagnosis)
    if tree:
        _draw_tree(parts[2].subplots(), tree, diagnosis)
    return figure


def _draw_hot_links(axes: Axes, diagnosis: Diagnosis) -> None:
    """Links by their pauses and queues. The hottest are numbered, and named beside the drawing."""
    result = diagnosis.result
    fabric = result._scenario().fabric
    place, shown = layout(fabric), (fabric.kind[fabric.ends] != Kind.NVSWITCH).all(axis=1)
    queue_kb = np.asarray(result.port_mean_kb) * ~fabric.is_nic
    thin = float(np.clip(10 / np.sqrt(shown.sum() + 1), 0.2, 1))
    axes.add_collection(LineCollection(list(place[fabric.ends[shown]]), colors="#dfe3e7", lw=thin))
    for values, colour in ((np.asarray(result.port_paused_us), PAUSED), (queue_kb, QUEUED)):
        heat = values.reshape(-1, 2).max(axis=1) * shown / max(values.max(), 1e-9)
        if len(hot := np.flatnonzero(heat > (0.2 if colour == QUEUED else 0.01))):
            widths = thin + (1.2 + 1.8 * thin) * heat[hot]
            axes.add_collection(
                LineCollection(list(place[fabric.ends[hot]]), colors=colour, lw=widths)
            )
    area = float(np.clip(1500 / len(fabric.hosts), 2, 40))
    x, y = place.T
    axes.scatter(x[fabric.hosts], y[fabric.hosts], area, AFTER, zorder=3)
    switches = np.flatnonzero(fabric.kind == Kind.SWITCH)
    axes.scatter(x[switches], y[switches], max(area, 22), "#333333", marker="s", zorder=3)

    entries = [
        Line2D([], [], color=QUEUED, lw=2.5, label="long mean queue"),
        Line2D([], [], color=PAUSED, lw=2.5, label="paused by PFC"),
    ]
    hottest = [port for port in np.argsort(-queue_kb)[:_NUMBERED] if result.port_peak_kb[port] >= 1]
    for number, port in enumerate((p for p in hottest if queue_kb[p] > 0), start=1):
        start, end = place[fabric.port_node[port]], place[fabric.port_peer[port]]
        height = np.floor(min(start[1], end[1])) + 0.25 * number  # each at a height of its own
        along = 0.25 * number if start[1] == end[1] else (height - start[1]) / (end[1] - start[1])
        at = start + along * (end - start)
        circle = {"boxstyle": "circle,pad=0.15", "fc": "white", "ec": QUEUED}
        axes.text(at[0], at[1], str(number), size=8, ha="center", va="center", bbox=circle)
        name, peak_kb = shortened(fabric.port_labels[port]), float(result.port_peak_kb[port])
        entries.append(Line2D([], [], lw=0, label=f"{number}  {name}, peak {peak_kb:,.0f} KB"))
    tiers = np.unique(place[[*fabric.hosts, *switches], 1])
    if len(switches):
        axes.set_yticks(tiers, [f"tier {tier:.0f}" if tier else "hosts" for tier in tiers])
    axes.set_xticks([])
    axes.tick_params(length=0, labelsize=8.5)
    axes.spines[:].set_visible(False)
    label(axes, "The fabric and its hot links")
    legend(axes, entries, beside=True)


def _draw_timeline(axes: Axes, diagnosis: Diagnosis) -> None:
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


class Branch(NamedTuple):
    text: str
    branches: list["Branch"]

    @property
    def rows(self) -> int:
        return sum(each.rows for each in self.branches) or 1

    @property
    def levels(self) -> int:
        return 1 + max((each.levels for each in self.branches), default=0)


def _tree_of_pauses(diagnosis: Diagnosis) -> Branch:
    """Of the port at which most pauses began. A port hangs under the one it waited for longest."""
    labels = diagnosis.result._scenario().fabric.port_labels
    root = labels.index(str(diagnosis.spells.groupby("port")["paused_us"].sum().idxmax()))
    waits: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for spell in (each for each in diagnosis.pauses if each.root == root):
        for (port, following), us in spell.tree.items():
            waits[port][following] += us
    paused_us = {port: sum(own.values()) for port, own in waits.items()}
    children = defaultdict(list)
    for port in sorted(waits.keys() - {root}, key=lambda port: -paused_us[port]):
        children[max(waits[port], key=waits[port].__getitem__)].append(port)

    def below(port: int) -> list[int]:
        return [port, *(each for child in children[port] for each in below(child))]

    def grown(port: int, level: int, most: int) -> Branch:
        own = children[port]
        named = own if len(own) <= most else own[: most - 1]
        named = named if level < _MOST_LEVELS else []
        branches = [grown(child, level + 1, most) for child in named]
        if rest := [each for child in own[len(named) :] for each in below(child)]:
            total_us = sum(paused_us[each] for each in rest)
            branches.append(
                Branch(f"{len(rest):,} more ports\npaused {total_us:,.0f} µs in all", [])
            )
        said = "the queue that filled" if port == root else f"paused {paused_us[port]:,.0f} µs"
        return Branch(f"{shortened(labels[port], 30)}\n{said}", branches)

    trees = (grown(root, 0, most) for most in range(_MOST_BRANCHES + 2, 0, -1))
    return next(tree for tree in trees if tree.rows <= _MOST_ROWS)


def _draw_tree(axes: Axes, tree: Branch, diagnosis: Diagnosis) -> None:
    def draw(branch: Branch, level: int, first_row: int) -> float:
        height, row = first_row + (branch.rows - 1) / 2, first_row
        for each in branch.branches:
            ys = [height, height, *[draw(each, level + 1, row)] * 2]
            axes.plot([level, level + 0.5, level + 0.5, level + 1], ys, color=FAINT, lw=1, zorder=1)
            row += each.rows
        box = {"boxstyle": "round,pad=0.25", "fc": "white", "ec": PAUSED if level else QUEUED}
        axes.text(
            level, height, branch.text, size=8, ha="center", va="center", bbox=box, parse_math=False
        )
        return height

    draw(tree, 0, 0)
    axes.set(xlim=(-0.5, max(tree.levels, 4) - 0.5), ylim=(tree.rows - 0.4, -0.6))
    axes.set_axis_off()
    first = diagnosis.spells.groupby("port")["paused_us"].sum()
    share = first.max() / first.sum()
    label(
        axes, f"The pause tree: each port waits for the one to its left ({share:.0%} of all pauses)"
    )
