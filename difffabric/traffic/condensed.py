"""A job's phases, from the count of its exchanges."""

import math
from collections import defaultdict
from collections.abc import Mapping

from difffabric.traffic.exchanges import Exchange, Placement
from difffabric.traffic.workload import Phases, check_phase

LEAST_SHARE = 0.02  # of the communication; a lighter phase gives its weight to the others
SIZE_CLASS = 8  # exchanges of one pattern share a phase if their sizes are within this factor

Run = tuple[Exchange, int]  # an exchange, and the stage that makes it


def condense(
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
