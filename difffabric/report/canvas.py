"""Figures in one style. They need no pyplot, and change none of Matplotlib's global settings."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

BEFORE, AFTER, FAINT = "#d95f02", "#1f6fb2", "#b8bec6"
QUEUED, PAUSED = "#b2182b", "#f2a33c"
COLOURS = (AFTER, BEFORE, "#1b9e77", "#7570b3", "#e7298a", "#66a61e", "#a6761d", "#666666")


class Canvas(Figure):
    """A figure that shows itself in a notebook's cell."""

    def _repr_png_(self) -> bytes:
        return png(self)


def canvas(
    rows: int = 1, columns: int = 1, *, panel_inches: tuple[float, float] = (4.4, 2.9)
) -> tuple[Figure, list[Axes]]:
    """A figure, and its axes row by row."""
    size = (panel_inches[0] * columns, panel_inches[1] * rows)
    figure = Canvas(figsize=size, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
        each.set_prop_cycle(color=COLOURS)
        each.grid(color=FAINT, alpha=0.35, linewidth=0.6)
        each.set_axisbelow(True)
        each.tick_params(labelsize=8.5)
    return figure, axes


def label(axes: Axes, title: str, x: str = "", y: str = "") -> None:
    """The title and axis names, and a legend if anything is named."""
    axes.set_title(title, loc="left", fontsize=10.5, fontweight="bold", parse_math=False)
    axes.set_xlabel(x, fontsize=9)
    axes.set_ylabel(y, fontsize=9)
    if axes.get_legend_handles_labels()[0]:
        legend(axes)


def legend(axes: Axes, entries: Sequence[Artist] | None = None, beside: bool = False) -> None:
    """Below the axes or beside them, where it covers no curve."""
    if beside:
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1)}
    else:
        under = axes.transAxes + ScaledTranslation(0, -0.42, axes.figure.dpi_scale_trans)
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": under}
        longest = max(map(len, axes.get_legend_handles_labels()[1]), default=1)
        place["ncols"] = int(np.clip(55 // (longest + 6), 1, 4))
    for text in axes.legend(handles=entries, fontsize=8, frameon=False, **place).get_texts():
        text.set_parse_math(False)


def shortened(name: str, most: int = 36) -> str:
    return name if len(name) <= most else f"{name[: most // 2 - 1]}…{name[-(most // 2) :]}"


def png(figure: Figure, dpi: int = 110) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=dpi, metadata={"Software": None})
    return image.getvalue()
