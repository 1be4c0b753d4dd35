"""A diagnosis in three pictures: the fabric's hot links, a timeline by job, and the pause tree."""

import numpy as np
from matplotlib.figure import Figure

from difffabric.diagnosis import Diagnosis
from difffabric.report.canvas import Canvas
from difffabric.report.storm.hot_links import draw_hot_links
from difffabric.report.storm.pause_tree import draw_tree, tree_of_pauses
from difffabric.report.storm.timeline import (
    MOST_JOBS,
    draw_timeline,
)


def plot_storm(diagnosis: Diagnosis) -> Figure:
    jobs = min(len(diagnosis.jobs), MOST_JOBS)
    tree = tree_of_pauses(diagnosis) if diagnosis.pauses else None
    inches = [3.4, 1.5 + 0.45 * jobs] + ([0.9 + 0.42 * tree.rows] if tree else [])
    figure = Canvas(figsize=(12, sum(inches)), layout="constrained")
    parts = np.ravel(figure.subfigures(len(inches), height_ratios=inches))  # type: ignore[arg-type]
    draw_hot_links(parts[0].subplots(), diagnosis)
    draw_timeline(parts[1].subplots(), diagnosis)
    if tree:
        draw_tree(parts[2].subplots(), tree, diagnosis)
    return figure
