"""The ports that one full queue paused, as a tree."""

from collections import defaultdict
from typing import NamedTuple

from matplotlib.axes import Axes

from difffabric.diagnosis import Diagnosis
from difffabric.report.canvas import FAINT, PAUSED, QUEUED, label, shortened

_MOST_BRANCHES, _MOST_LEVELS, _MOST_ROWS = 3, 4, 14


class Branch(NamedTuple):
    text: str
    branches: list["Branch"]

    @property
    def rows(self) -> int:
        return sum(each.rows for each in self.branches) or 1

    @property
    def levels(self) -> int:
        return 1 + max((each.levels for each in self.branches), default=0)


def tree_of_pauses(diagnosis: Diagnosis) -> Branch:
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


def draw_tree(axes: Axes, tree: Branch, diagnosis: Diagnosis) -> None:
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
