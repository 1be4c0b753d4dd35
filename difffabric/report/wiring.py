"""A drawing of a fabric, with a value on each link."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Colormap

from difffabric.fabric.topology import Fabric, Kind
from difffabric.report.canvas import AFTER, COLOURS


def draw_fabric(
    axes: Axes, fabric: Fabric, values: np.ndarray, colours: Colormap
) -> LineCollection:
    """The links with the largest values lie on top."""
    place, order = layout(fabric), np.argsort(np.abs(values))
    width = float(np.clip(12 / np.sqrt(len(order)), 0.3, 2))
    links = LineCollection(list(place[fabric.ends[order]]), cmap=colours, linewidths=width)
    links.set_array(values[order])
    axes.add_collection(links)
    area = float(np.clip(1500 / len(fabric.hosts), 3, 45))
    for kind, marker, colour in zip(Kind, "osD", (AFTER, "#333333", COLOURS[2]), strict=True):
        size = area if kind == Kind.HOST else max(area, 14)
        x, y = place[fabric.kind == kind].T
        axes.scatter(x, y, size, colour, marker=marker, zorder=3)
    axes.set_axis_off()
    return links


def layout(fabric: Fabric) -> np.ndarray:
    """A row for each tier, with hosts under their leaves; with no switch, a circle."""
    if len(fabric.hosts) == fabric.nodes:
        angle = 2 * np.pi * np.arange(fabric.nodes) / fabric.nodes
        return np.column_stack([np.cos(angle), np.sin(angle)])
    leaf = np.arange(fabric.nodes)
    cabled = fabric.is_nic & (fabric.kind[fabric.port_peer] == Kind.SWITCH)
    leaf[fabric.port_node[cabled]] = fabric.port_peer[cabled]
    row = np.where(fabric.kind == Kind.NVSWITCH, -0.5, fabric.tier % fabric.nodes)
    across = np.zeros(fabric.nodes)
    for each in np.unique(row):
        nodes = np.flatnonzero(row == each)
        by_leaf = nodes[np.argsort(leaf[nodes], kind="stable")]
        across[by_leaf] = (np.arange(len(nodes)) + 0.5) / len(nodes)
    return np.column_stack([across, row])
