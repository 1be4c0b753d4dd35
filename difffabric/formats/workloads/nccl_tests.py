"""The tests of a log on a scenario's fabric: as traffic, or as runs for `calibrate` to fit."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from difffabric.calibration.forecast import Run
from difffabric.errors import InputError, at
from difffabric.fabric.topology import Fabric
from difffabric.files import PathLike
from difffabric.formats.workloads.nccl_logs import Measurement, read_measurements
from difffabric.formats.workloads.nccl_variables import Options, options_of, refuse_unmodelled
from difffabric.scenario import Scenario
from difffabric.traffic.collectives import COLLECTIVES
from difffabric.traffic.compose import sequence
from difffabric.traffic.graph import Traffic
from difffabric.traffic.nccl import Nccl, collective
from difffabric.traffic.nccl.communicator import Communicator
from difffabric.traffic.servers import Servers
from difffabric.unmodelled import not_modelled

Ranks = tuple[tuple[int, str], ...]

_GENERATIONS = {"ampere": r"\bA[18]00\b", "hopper": r"\bG?H\d+\b", "blackwell": r"\bG?B\d00\b"}


def hosts_of(ranks: Ranks, fabric: Fabric) -> np.ndarray:
    """By group, each rank's host: the machines, in order, are the fabric's first servers."""
    per_machine = Counter(machine for _, machine in ranks)
    server = Servers.of(fabric).server[fabric.hosts]
    servers = [fabric.hosts[server == each] for each in dict.fromkeys(server.tolist())]
    if len(servers) == len(fabric.hosts) >= len(ranks):
        if len(per_machine) < len(ranks):
            cause = "the test had several GPUs in a machine, but no NVLink joins the fabric's hosts"
            not_modelled("NVLink", cause, 'describe the servers, as a "gpu-cluster" does')
        hosts = fabric.hosts[: len(ranks)]
    elif len(servers) >= len(per_machine) and min(map(len, servers)) >= max(per_machine.values()):
        gpus = dict(zip(per_machine, map(iter, servers), strict=False))
        hosts = np.array([next(gpus[machine]) for _, machine in ranks])
    else:
        raise InputError(
            f"the test ran {len(ranks)} ranks on {len(per_machine)} machines, which do not fit "
            f"the fabric's {len(fabric.hosts):,} hosts in {len(servers):,} servers"
        )
    groups = np.array([group for group, _ in ranks])
    if len(set(Counter(groups).values())) > 1:
        raise InputError("the test's groups differ in size")
    return np.array([hosts[groups == group] for group in np.unique(groups)])


def _placed(
    kind: str, ranks: Ranks, variables: tuple[tuple[str, str], ...], fabric: Fabric
) -> tuple[np.ndarray, Options]:
    """A test's hosts, and the options that its variables set."""
    hosts, options = hosts_of(ranks, fabric), options_of(dict(variables))
    refuse_unmodelled(dict(variables), [kind], Communicator.of(hosts, fabric))
    # The test ran, so where its NCCL_ALGO allows it nothing, its NCCL was one that takes a ring.
    return hosts, options | ({"falls_back_to_ring": True} if "algorithms" in options else {})


def _with_gpu_of(measurements: Sequence[Measurement], nccl: Nccl) -> Nccl:
    """With the generation of GPU that the log names, unless one is set, and Grace beside it."""
    gpu = measurements[0].gpu
    named = next((name for name, model in _GENERATIONS.items() if re.search(model, gpu)), None)
    cpu = "grace" if not nccl.gpu and re.search(r"\bG[BH]\d00\b", gpu) else nccl.cpu
    return nccl.replace(gpu=nccl.gpu or named, cpu=cpu)


def read_nccl_traffic(path: PathLike, fabric: Fabric, nccl: Nccl | None = None) -> Traffic:
    """Each measured size once, one after another. Without `nccl`, in plain form if it has one.

    The variables that the log shows count, but for those that `nccl` sets.
    """
    measurements = read_measurements(path)
    given = _with_gpu_of(measurements, nccl or Nccl())
    own, place = dict(given.variables), cache(partial(_placed, fabric=fabric))

    def played(each: Measurement) -> Traffic:
        is_plain = nccl is None and each.kind in COLLECTIVES
        logged = tuple((k, v) for k, v in each.variables.items() if own.get(k, v) == v)
        hosts, options = place(each.kind, each.ranks, () if is_plain else logged)
        if is_plain:
            return COLLECTIVES[each.kind](hosts, each.bytes, fabric=fabric)
        return collective(each.kind, hosts, each.bytes, fabric, Nccl(**options | given.changes()))

    with at(path):
        return sequence([played(each) for each in measurements])


def read_evidence(paths: Sequence[PathLike], scenario: Scenario) -> tuple[Scenario, list[Run]]:
    """The scenario with the logs' GPU, and each run under the variables that its log shows."""
    nccl, runs = scenario.nccl or Nccl(), []
    place = cache(partial(_placed, fabric=scenario.fabric))
    for path in paths:
        found = read_measurements(path)
        nccl = _with_gpu_of(found, nccl)
        with at(path):
            for each in found:
                hosts, options = place(each.kind, each.ranks, tuple(each.variables.items()))
                runs.append(Run(each.kind, hosts, each.bytes, each.time_us, (*options.items(),)))
    return scenario.replace(nccl=nccl), runs
