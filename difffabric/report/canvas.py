"""Figures in one style. They need no pyplot, and change none of Matplotlib's global settings."""

import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure

BEFORE, AFTER, FAINT = "#d95f02", "#1f6fb2", "#b8bec6"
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
        for text in axes.legend(fontsize=8, framealpha=0.8, edgecolor="none").get_texts():
            text.set_parse_math(False)


def png(figure: Figure, dpi: int = 110) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=dpi, metadata={"Software": None})
    return image.getvalue()
