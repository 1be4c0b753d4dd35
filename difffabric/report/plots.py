"""A figure for each kind of result: runs, scenarios, settings, comparisons and sensitivities."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from difffabric.comparison.outcome import Comparison
from difffabric.control.dcqcn.sampled import Sampled
from difffabric.control.knobs import THRESHOLDS
from difffabric.control.law import Feedback
from difffabric.control.nic import Nic
from difffabric.control.setting import Setting
from difffabric.engine.build import route
from difffabric.engine.results import Result
from difffabric.errors import InputError
from difffabric.fabric.buffers import BYTES_PER_US_PER_GBPS
from difffabric.fabric.routing import NO_PORT
from difffabric.report import panels
from difffabric.report.canvas import AFTER, BEFORE, COLOURS, FAINT, canvas, label, shortened
from difffabric.report.wiring import draw_fabric
from difffabric.scenario import Scenario
from difffabric.tuning.sensitivities import Sensitivity

_MOST_CELLS = 256  # on a side of the traffic matrix
_BURST_US = 20.0  # of marks, in the picture of a setting
_LINE_MBPS = 100_000.0
_LOAD = LinearSegmentedColormap.from_list("load", ["#d5d9de", "#f2b134", "#b2182b"])
_MOST_JOBS = 8
_COLOURS = {"faster": AFTER, "slower": BEFORE, "baseline": "#666666"}
_MOST_BARS = 12
_HELPS_OR_HARMS = LinearSegmentedColormap.from_list("worth", ["#1b5fa8", "#d5d9de", "#b2182b"])
_UNIT = "% change for 1% more"


def plot_result(result: Result) -> Figure:
    """Message times and the hottest ports; for a recorded run, queues, rates, pauses and the knobs
    that a controller set.
    """
    return plot_runs({"": result})


def plot_runs(runs: panels.Runs) -> Figure:
    """One run, or two of the same scenario as before and after."""
    views: list[Any] = [panels.finishes, panels.slowdowns, panels.hottest]
    if all(run.series is not None for run in runs.values()):
        views = [panels.queues, panels.rates, panels.pauses, *views]
        answered = dict.fromkeys(k for run in runs.values() if run.series for k in run.series.knobs)
        views += [partial(panels.knob, name) for name in answered]
    figure, axes = canvas(math.ceil(len(views) / 3), 3, panel_inches=(4.0, 3.2))
    for view, each in zip(views, axes, strict=False):
        view(each, runs)
    for spare in axes[len(views) :]:
        spare.remove()
    return figure


def plot_scenario(scenario: Scenario) -> Figure:
    """The fabric with the load on its links, and who sends how much to whom."""
    figure, (wiring, matrix) = canvas(1, 2, panel_inches=(5.6, 3.8))
    wiring.get_gridspec().set_width_ratios([3, 2])  # type: ignore[union-attr]
    _wiring(wiring, scenario)
    _matrix(matrix, scenario)
    return figure


def _wiring(axes: Axes, scenario: Scenario) -> None:
    fabric, ports = scenario.fabric, route(scenario).data
    sizes = np.broadcast_to(scenario.traffic.bytes[:, None], ports.shape)
    port_bytes = np.bincount(ports[ports != NO_PORT], sizes[ports != NO_PORT], fabric.ports)
    busy_ms = port_bytes.reshape(-1, 2).max(axis=1) / fabric.gbps / BYTES_PER_US_PER_GBPS / 1000
    links = draw_fabric(axes, fabric, busy_ms, _LOAD)
    links.set_clim(0, max(busy_ms.max(), 1e-9))
    axes.figure.colorbar(links, ax=axes, shrink=0.8).set_label("ms of sending at line rate", size=9)
    label(axes, f"{scenario.name}: the load on each link")


def _matrix(axes: Axes, scenario: Scenario) -> None:
    traffic, hosts = scenario.traffic, scenario.fabric.hosts
    span = (hosts[0] - 0.5, hosts[-1] + 0.5)
    cells = min(hosts[-1] - hosts[0] + 1, _MOST_CELLS)
    sent_mb = traffic.bytes * traffic.crosses / 1e6
    mb, *_ = np.histogram2d(traffic.src, traffic.dst, cells, [span, span], weights=sent_mb)
    extent = (*span, *span[::-1])
    image = axes.imshow(mb, "Blues", vmin=0, extent=extent, interpolation="nearest")
    axes.grid(False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True))
    axes.figure.colorbar(image, ax=axes, shrink=0.8).set_label("MB", size=9)
    label(axes, "Traffic", "receiver", "sender")


def plot_setting(setting: Setting) -> Figure:
    """When a switch marks, and how a 100 Gb/s sender answers a short burst of marks."""
    if np.ndim(setting.g):
        raise InputError("a picture needs a single setting, not a batch")
    if not setting.heeds_marks:
        raise InputError(f"{setting.law.upper()} heeds no marks, so plot a run of it instead")
    figure, (marking, *answers) = canvas(1, 1 + (setting.law == "dcqcn"))
    ecn = np.column_stack([np.atleast_1d(setting[name]) for name in THRESHOLDS])
    end_kb = 1.25 * ecn[:, 1].max() + 1
    for group, (kmin_kb, kmax_kb, pmax) in zip(setting.groups or [""], ecn, strict=True):
        name = group if len(ecn) <= len(COLOURS) else ""
        marking.plot([0, kmin_kb, kmax_kb, kmax_kb, end_kb], [0, 0, pmax, 1, 1], label=name)
    label(marking, "Marking", "queue, KB", "chance of a mark")
    for answer in answers:
        time_us, rate_mbps, target_mbps = _answer_to_a_burst(setting)
        answer.plot(time_us / 1000, target_mbps / 1000, "--", color=BEFORE, label="target")
        answer.plot(time_us / 1000, rate_mbps / 1000, color=AFTER, label="rate")
        answer.set_ylim(0, 1.05 * _LINE_MBPS / 1000)
        label(answer, f"A sender after {_BURST_US:g} µs of marks", "time, ms", "Gb/s")
    return figure


@jax.jit
def _answer_to_a_burst(setting: Setting) -> tuple[Any, Any, Any]:
    """The sampled law by itself: marked microsecond by microsecond, then left to recover."""
    law, line_mbps = Sampled(), jnp.full(1, _LINE_MBPS)
    parameters = law.configure(setting, Nic.named("connectx").behaviours)
    marked = jnp.arange(600) < _BURST_US
    elapsed_us = jnp.where(marked, 1, setting.increase_timer_us / 40)

    def react(state: Any, now: tuple[Any, Any]) -> tuple[Any, tuple[Any, Any]]:
        dt, one = now[0], jnp.ones(1)
        sent_bytes = state.rate_mbps / 8 * dt
        feedback = Feedback(
            dt, sent_bytes / 1000, now[1] * one, sent_bytes, one, line_mbps, one / 2
        )
        return law.react(parameters, state, feedback), (state.rate_mbps[0], state.target_mbps[0])

    _, rates = jax.lax.scan(react, law.init(parameters, line_mbps), (elapsed_us, marked))
    return jnp.cumsum(elapsed_us) - elapsed_us, *rates


def plot_comparison(comparison: Comparison) -> Figure:
    """A panel for each job: each variant's mean time, its interval, and a dot for each draw."""
    table, runs = comparison.table, comparison.runs
    alone = len(table) == table["variant"].nunique()
    panels = [table] if alone else [own for _, own in table.groupby("job", sort=False)][:_MOST_JOBS]
    figure, axes = canvas(len(panels), panel_inches=(8, 1 + 0.4 * max(map(len, panels))))
    scale, unit = (1000, "ms") if table["time_us"].min() >= 1000 else (1, "µs")
    for panel, rows in zip(axes, panels, strict=True):
        for place, row in enumerate(rows.to_dict("records")):
            own = runs[(runs["variant"] == row["variant"]) & (runs["job"] == row["job"])]
            words, end = row["verdict"], 0.0
            if np.isfinite(time := row["time_us"] / scale):
                half, times = row["high_us"] / scale - time, own["time_us"] / scale
                panel.barh(place, time, 0.6, xerr=half, color=_COLOURS.get(words, FAINT), capsize=3)
                panel.plot(times, np.full(len(times), place), ".", color="black", alpha=0.35, ms=4)
                end = max(time + half, times.max())
            if np.isfinite(row["change"]):
                words = f"{row['change']:+.1%}, {words}"
            panel.annotate(
                words, (end, place), (6, 0), textcoords="offset points", va="center", size=8.5
            )
        panel.set_yticks(
            range(len(rows)), [shortened(n, 48) for n in rows["variant"]], parse_math=False
        )
        panel.set(xlim=(0, 1.3 * panel.get_xlim()[1]), ylim=(len(rows) - 0.5, -0.5))
        panel.grid(False, axis="y")
        label(panel, shortened(", ".join(rows["job"].unique()), 60), f"the job's time, {unit}")
    return figure


def plot_sensitivity(sensitivity: Sensitivity) -> Figure:
    """The links' worth on the fabric, and the rows that matter most beside their sampled checks."""
    figure, (wiring, ranking) = canvas(1, 2, panel_inches=(5.8, 4.0))
    table = sensitivity.table
    by_link = table[table["kind"] == "link"].sort_values("index")["elasticity"].to_numpy()
    links = draw_fabric(wiring, sensitivity.scenario.fabric, by_link, _HELPS_OR_HARMS)
    most = max(np.abs(by_link).max(), 1e-9)
    links.set_clim(-most, most)
    figure.colorbar(links, ax=wiring, shrink=0.8).set_label(_UNIT, size=9)
    label(wiring, f"Each link's speed, and {sensitivity.objective}")

    top = table.head(_MOST_BARS)[::-1]
    rows, names = np.arange(len(top)), top["kind"] + ": " + top["name"]
    ranking.barh(rows, top["elasticity"], color=AFTER, label="gradient")
    if top["sampled"].notna().any():
        errors = 2 * top["sampled_error"]
        ranking.errorbar(top["sampled"], rows, xerr=errors, fmt="ko", ms=3, label="sampled runs")
    ranking.set_yticks(rows, names, parse_math=False)
    label(ranking, "What matters most", _UNIT)
    return figure
