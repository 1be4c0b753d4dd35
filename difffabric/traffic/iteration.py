"""One iteration of a job as a message graph, and what a run says of it.

The ranks of a pipeline stage move in lockstep: an exchange starts for all of a stage's groups
at once, and the stage goes on when the slowest has finished.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from difffabric.traffic.compose import NOTHING, Graph, Messages, pause
from difffabric.traffic.exchanges import Exchange, Placement
from difffabric.traffic.graph import Collective, Traffic
from difffabric.traffic.workload import Phases, Workload, check_phase, wire_us

LEAST_SHARE = 0.02  # of the communication; a lighter phase gives its weight to the others
SIZE_CLASS = 8  # exchanges of one pattern share a phase if their sizes are within this factor

Run = tuple[Exchange, int]  # an exchange, and the stage that makes it


@dataclass(frozen=True)
class Iteration(Collective):
    """The label on an iteration's first and last message. `bytes` is a GPU's mean network load."""

    compute_us: float  # the iteration's time if communication were free, pipeline bubbles included

    @property
    def bus_bytes(self) -> float:
        return self.bytes


def as_iteration(traffic: Traffic, name: str, gpus: int, compute_us: float) -> Traffic:
    """With the label on its first and last message, which mark its start and its end."""
    label = Iteration(name, "iteration", gpus, traffic.bytes.sum() / gpus, compute_us)
    collective = traffic.collective.copy()
    collective[[0, -1]] = len(traffic.collectives)
    return traffic.replace(collective=collective, collectives=(*traffic.collectives, label))


def iterations(traffic: Traffic, finish_us: ArrayLike) -> list[dict[str, str | float]]:
    """A row for each training iteration in the traffic, from a run's finish times.

    `exposed_us` is what communication adds to computation, and `exposed_network_us` is the part
    of that which an infinitely fast network would save; the rest is NVLink's.
    """
    labels = {i: each for i, each in enumerate(traffic.collectives) if isinstance(each, Iteration)}
    if not labels:
        return []
    finish_us = np.asarray(finish_us, float)
    free_us = traffic.earliest_start_us(np.zeros(len(traffic)))
    rows: list[dict[str, str | float]] = []
    for index, label in labels.items():
        first, last = np.flatnonzero(traffic.collective == index)
        finished = np.isfinite(finish_us[last])
        time_us = float(finish_us[last] - finish_us[first]) if finished else np.inf
        rows.append(
            {
                "job": label.name,
                "iteration_us": time_us,
                "compute_us": label.compute_us,
                "exposed_us": max(time_us - label.compute_us, 0.0),
                "exposed_network_us": max(time_us - float(free_us[last] - free_us[first]), 0.0),
            }
        )
    return rows


class Moment(NamedTuple):
    """`gap_us` after some messages have finished."""

    after: Messages
    gap_us: float
    compute_us: float  # when that would be, if communication were free


class Recorder:
    """Collects what a job's stages do, as a graph and as a count of each exchange."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._graph = Graph()
        self._runs: Counter[tuple[Exchange, int]] = Counter()
        self._traffic = cache(placement.traffic)
        self._nvlink_us = cache(self._time_if_local)
        self._mark = pause(placement.groups["tensor"].flat[0], 0)
        self.start = self.mark(Moment(NOTHING, 0.0, 0.0))

    def mark(self, moment: Moment) -> Moment:
        """The same moment, as the finish of one local message."""
        return Moment(self._graph.add(self._mark, *moment[:2]), 0.0, moment.compute_us)

    def join(self, *moments: Moment) -> Moment:
        """The latest of several moments."""
        after = [(self.mark(each) if each.gap_us else each).after for each in moments]
        return Moment(np.concatenate(after), 0.0, max(each.compute_us for each in moments))

    def exchange(self, exchange: Exchange, stage: int, start: Moment) -> Moment:
        """Gives its end. One that stays on NVLink adds only to the gap before the next message."""
        if (nvlink_us := self._nvlink_us(exchange, stage)) is not None:
            return start._replace(gap_us=start.gap_us + nvlink_us)
        self._runs[exchange, stage] += 1
        last = self._graph.add(self._traffic(exchange, stage), *start[:2])
        return Moment(last, 0.0, start.compute_us)

    def workload(self, name: str, end: Moment, phase_us: float) -> Workload:
        self.mark(end)
        traffic, gpus = self._graph.traffic(), self.placement.groups["tensor"].size
        traffic = as_iteration(traffic, name, gpus, end.compute_us)
        took_us = {run: wire_us(self._traffic(*run), self.placement.fabric) for run in self._runs}
        return Workload(traffic, _condense(self.placement, self._runs, took_us, phase_us))

    def _time_if_local(self, exchange: Exchange, stage: int) -> float | None:
        if not exchange.bytes or self.placement.groups[exchange.communicator].shape[-1] == 1:
            return 0.0
        traffic = self._traffic(exchange, stage)
        return None if traffic.crosses.any() else float(traffic.gap_us.sum())


class Timeline:
    """One stage's clock, and the streams on which its exchanges overlap with computation."""

    def __init__(self, recorder: Recorder, stage: int = 0) -> None:
        self._recorder, self._stage = recorder, stage
        self._now = recorder.start
        self._streams: dict[str, Moment] = {}
        recorder.start = recorder.mark(recorder.start)  # so that no message feeds many gates

    def compute(self, us: float) -> None:
        after, gap_us, compute_us = self._now
        self._now = Moment(after, gap_us + us, compute_us + us)

    def run(self, exchange: Exchange) -> None:
        """An exchange that the stage waits for."""
        self._now = self._recorder.exchange(exchange, self._stage, self._now)

    def launch(self, exchange: Exchange) -> Moment:
        """An exchange in the background, behind its communicator's earlier ones. Gives its end."""
        recorder, stream = self._recorder, exchange.communicator
        self._now = start = recorder.mark(self._now)
        if stream in self._streams:
            start = recorder.join(start, self._streams[stream])
        # Backward sends are listed from stage 1, since stage 0 makes none.
        end = recorder.exchange(exchange, self._stage - (stream == "backward"), start)
        self._streams[stream] = recorder.mark(end) if end.gap_us or end is start else end
        return self._streams[stream]

    def wait(self, *moments: Moment) -> None:
        if moments:
            self._now = self._recorder.join(self._now, *moments)

    def finish(self) -> Moment:
        """When the stage has done everything, in the background too."""
        self.wait(*self._streams.values())
        return self._now


def _condense(
    placement: Placement, runs: Mapping[Run, int], took_us: Mapping[Run, float], phase_us: float
) -> Phases:
    """A phase for each pattern and class of size, made by all stages at once.

    Its heaviest exchange stands for a phase, cut down to `phase_us` on the busiest NIC.
    """
    check_phase(phase_us)
    spent_us = {
        run: times * took_us[run] / len(placement.groups[run[0].communicator])
        for run, times in runs.items()
    }
    classes: dict[tuple, list[Run]] = defaultdict(list)
    for run in sorted(runs, key=spent_us.__getitem__, reverse=True):
        size = math.floor(math.log(max(phase_us / took_us[run], 1), SIZE_CLASS))
        classes[run[0].pattern, size].append(run)
    class_us = {alike[0]: sum(spent_us[run] for run in alike) for alike in classes.values()}
    ranked = sorted(class_us, key=class_us.__getitem__, reverse=True)
    total_us = sum(class_us.values())
    kept = ranked[:1] + [run for run in ranked[1:] if class_us[run] >= LEAST_SHARE * total_us]
    phases = []
    for run in kept:
        share = class_us[run] / sum(class_us[each] for each in kept)
        scale = min(phase_us / took_us[run], 1)
        weight = share * total_us / (took_us[run] * scale)
        phases.append((weight, placement.traffic(run[0], scale=scale)))
    return tuple(phases)
