"""The fabric, with the links that queue or are paused."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from difffabric.diagnosis import Diagnosis
from difffabric.fabric.topology import Kind
from difffabric.report.canvas import AFTER, PAUSED, QUEUED, label, legend, shortened
from difffabric.report.wiring import layout

_NUMBERED = 3  # hot ports


def draw_hot_links(axes: Axes, diagnosis: Diagnosis) -> None:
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
