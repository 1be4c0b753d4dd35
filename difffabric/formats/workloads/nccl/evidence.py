"""Logs of nccl-tests as the runs that `calibrate` compares the model with."""

from collections.abc import Sequence
from functools import cache, partial

from difffabric.calibration.forecast import Run
from difffabric.errors import at
from difffabric.files import PathLike
from difffabric.formats.workloads.nccl.measurements import read_measurements
from difffabric.formats.workloads.nccl.placement import placed, with_gpu_of
from difffabric.scenario import Scenario
from difffabric.traffic.nccl import Nccl


def read_evidence(paths: Sequence[PathLike], scenario: Scenario) -> tuple[Scenario, list[Run]]:
    """The scenario with the logs' GPU, and each run under the variables that its log shows."""
    nccl, runs = scenario.nccl or Nccl(), []
    place = cache(partial(placed, fabric=scenario.fabric))
    for path in paths:
        found = read_measurements(path)
        nccl = with_gpu_of(found, nccl)
        with at(path):
            for each in found:
                hosts, options = place(each.kind, each.ranks, tuple(each.variables.items()))
                runs.append(Run(each.kind, hosts, each.bytes, each.time_us, (*options.items(),)))
    return scenario.replace(nccl=nccl), runs
