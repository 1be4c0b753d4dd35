"""One view of a run to each function. Given two runs, they draw them as before and after."""

from collections.abc import Iterator, Mapping

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter, MaxNLocator
from numpy.typing import ArrayLike

from difffabric.control.knobs import THRESHOLDS
from difffabric.engine.results import Result
from difffabric.engine.types import Series
from difffabric.report.canvas import AFTER, BEFORE, label, shortened

Runs = Mapping[str, Result]  # by name in the legend; a lone run's name is empty

_MOST_LINES = 4
_MOST_BARS = 8
_MOST_POINTS = 2000


def queues(axes: Axes, runs: Runs) -> None:
    for name, colour, run, time, series in _recorded(runs):
        queue_kb = series.queue_kb * _in_switch(run)
        if name:
            axes.plot(time, queue_kb.max(axis=1), color=colour, label=name, linewidth=1.1)
            continue
        for port in _top(queue_kb.mean(axis=0), _MOST_LINES):
            axes.plot(time, queue_kb[:, port], label=_port_names(run)[port], linewidth=1.1)
    for _, colour, run, time, series in _recorded(runs):
        # A row is a mean over its time, so the true peak lies above the curve.
        if (peak_kb := np.asarray(run.port_peak_kb) * _in_switch(run)).max() >= 1:
            at = time[series.queue_kb[:, peak_kb.argmax()].argmax()]
            colour, text = colour if len(runs) > 1 else "#222222", f"peak {peak_kb.max():,.0f} KB"
            axes.plot(at, peak_kb.max(), "v", color=colour, label=text, clip_on=False)
    _over_time(axes, runs, "Longest queue" if len(runs) > 1 else "Longest queues", "KB")


def rates(axes: Axes, runs: Runs) -> None:
    for name, colour, _, time, series in _recorded(runs):
        sending = series.rate_gbps > 0
        rows = sending.any(axis=1)
        low, middle, high = spread = np.full((3, len(time)), np.nan)
        if rows.any():
            allowed = np.where(sending, series.rate_gbps, np.nan)[rows]
            spread[:, rows] = np.nanpercentile(allowed, [10, 50, 90], axis=1)
        axes.fill_between(time, low, high, color=colour, alpha=0.2, linewidth=0)
        axes.plot(time, middle, color=colour, label=name, linewidth=1.1)
    _over_time(axes, runs, "Allowed rate: median, and 10% to 90%", "Gb/s")


def pauses(axes: Axes, runs: Runs) -> None:
    for name, colour, _, time, series in _recorded(runs):
        axes.plot(time, series.paused.sum(axis=1), color=colour, label=name, linewidth=1.1)
    if not any(run.paused_us > 0 for run in runs.values()):
        _say(axes, "no port was paused")
    _over_time(axes, runs, "Ports paused by PFC", "ports")


def knob(name: str, axes: Axes, runs: Runs) -> None:
    """What a controller set: a threshold at the hottest ports, or a knob of the busiest NICs."""
    for _, _, run, time, series in _recorded(runs):
        if name in THRESHOLDS:
            ports = _top(run.port_mean_kb * _in_switch(run), _MOST_LINES)
        else:
            ports = _top(run.port_sent_bytes * ~_in_switch(run), _MOST_LINES)
        for port in ports if name in series.knobs else ():
            values = series.knobs[name][:, port]
            axes.plot(time, values, label=_port_names(run)[port], linewidth=1.1)
    _over_time(axes, runs, f"The controller's {name}", "")
    axes.set_ylim(0, 1.05 * max(axes.dataLim.y1, 1e-9))


def finishes(axes: Axes, runs: Runs) -> None:
    per_unit, _ = _clock(runs)
    for name, colour, run in _coloured(runs):
        _cumulative(axes, np.asarray(run.finish_us)[_crosses(run)] / per_unit, name, colour)
    _over_time(axes, runs, "Messages finished", "%")


def slowdowns(axes: Axes, runs: Runs) -> None:
    for name, colour, run in _coloured(runs):
        _cumulative(axes, np.asarray(run.slowdown)[_crosses(run)], name, colour)
    most = max(2, 1.1 * axes.get_xlim()[1])
    axes.set_xlim(0.95, most)
    if most > 10:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(LogFormatter())
    label(axes, "Message times", "time over its time alone", "% of messages")


def hottest(axes: Axes, runs: Runs) -> None:
    """Each port's mean queue as a bar, before its peak."""
    first = next(iter(runs.values()))
    worst_kb = np.max([run.port_mean_kb for run in runs.values()], axis=0) * _in_switch(first)
    ports, height = _top(worst_kb, _MOST_BARS), 0.8 / len(runs)
    for i, (name, colour, run) in enumerate(_coloured(runs)):
        place = np.arange(len(ports)) + (i + 0.5) * height - 0.4
        peak_kb, mean_kb = (np.asarray(kb)[ports] for kb in (run.port_peak_kb, run.port_mean_kb))
        axes.barh(place, peak_kb, height, color=colour, alpha=0.25)
        axes.barh(place, mean_kb, height, color=colour, label=name if len(ports) else "")
    axes.set_yticks(
        range(len(ports)), [_port_names(first)[port] for port in ports], parse_math=False
    )
    axes.set_ylim(max(len(ports), 3) - 0.5, -0.5)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.grid(False, axis="y")
    if not len(ports):
        _say(axes, "no queue formed")
    label(axes, "Hottest ports: mean and peak queue", "KB")


def _coloured(runs: Runs) -> Iterator[tuple[str, str, Result]]:
    return zip(runs, (BEFORE, AFTER)[-len(runs) :], runs.values(), strict=True)


def _recorded(runs: Runs) -> Iterator[tuple[str, str, Result, np.ndarray, Series]]:
    per_unit, _ = _clock(runs)
    for name, colour, run in _coloured(runs):
        if run.series is not None:
            series = jax.tree.map(np.asarray, run.series)
            yield name, colour, run, np.asarray(series.time_us) / per_unit, series


def _span_us(runs: Runs) -> float:
    return max(1.0, *(float(run.elapsed_us) for run in runs.values()))


def _clock(runs: Runs) -> tuple[float, str]:
    """The microseconds in a unit of the time axis, and its name."""
    span_us = _span_us(runs)
    return (1e6, "s") if span_us > 2e6 else (1e3, "ms") if span_us > 2e3 else (1, "µs")


def _over_time(axes: Axes, runs: Runs, title: str, unit: str) -> None:
    per_unit, time_unit = _clock(runs)
    axes.set_xlim(0, 1.02 * _span_us(runs) / per_unit)
    top = max(axes.get_ylim()[1], 1)
    axes.set_ylim(-0.02 * top, top)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    label(axes, title, f"time, {time_unit}", unit)


def _cumulative(axes: Axes, values: np.ndarray, name: str, colour: str) -> None:
    """Values that are infinite leave the curve short of 100%."""
    ordered = np.sort(values[np.isfinite(values)])
    kept = np.linspace(0, len(ordered) - 1, min(len(ordered), _MOST_POINTS)).astype(int)
    share = np.append(0, 100 * (kept + 1) / max(len(values), 1))
    if len(kept):
        axes.step(ordered[np.append(0, kept)], share, where="post", color=colour, label=name)
    axes.set_ylim(0, 103)


def _say(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", color="#666666", transform=axes.transAxes)


def _top(values: ArrayLike, count: int) -> np.ndarray:
    largest = np.argsort(-np.asarray(values), kind="stable")[:count]
    return largest[np.asarray(values)[largest] > 0]


def _in_switch(run: Result) -> np.ndarray:
    return ~run._scenario().fabric.is_nic


def _port_names(run: Result) -> list[str]:
    return [shortened(name, 28) for name in run._scenario().fabric.port_labels]


def _crosses(run: Result) -> np.ndarray:
    return run._scenario().traffic.crosses
