"""Chakra execution traces (MLCommons) as traffic: one file for each rank, `NAME.RANK.et`."""

from collections.abc import Sequence
from pathlib import Path

from difffabric.errors import InputError, at, warn
from difffabric.fabric.topology import Fabric
from difffabric.files import PathLike
from difffabric.formats.workloads.chakra.nodes import read_nodes
from difffabric.formats.workloads.chakra.operations import Matcher
from difffabric.formats.workloads.chakra.rank_files import is_trace, rank_files
from difffabric.traffic.nccl import Nccl
from difffabric.traffic.patterns import Hosts, check_hosts, host_ids
from difffabric.traffic.replay import replay
from difffabric.traffic.training import TrainingJob
from difffabric.traffic.workload import Workload

__all__ = ["is_trace", "read_trace"]


def read_trace(
    path: PathLike,
    fabric: Fabric,
    hosts: Hosts | None = None,
    nccl: Nccl | None = None,
    *,
    tflops: float = TrainingJob.tflops,
    dimensions: Sequence[int] = (),
) -> Workload:
    """The job whose files these are, with rank i on the i-th host: by default the fabric's.

    `path` is any rank's file, their folder, or their common `NAME`. If rank 0's file is alone,
    every host runs it, as in data parallelism. `tflops` times the nodes that only count their
    operations. `dimensions` are the sizes of those that `involved_dim` chooses from.
    """
    name, files = rank_files(Path(path))
    ids = host_ids(fabric.hosts if hosts is None else hosts).ravel()
    with at(path):
        check_hosts(ids, fabric)
        if len(ids) < len(files) or (hosts is not None and 1 < len(files) < len(ids)):
            raise InputError(f"the trace has {len(files):,} ranks, but {len(ids):,} hosts run it")
        if not tflops > 0:
            raise InputError(f"tflops must be above 0, not {tflops:g}")
        ranks = len(files) if files[1:] else len(ids)
        matcher = Matcher(len(files), ranks, tflops, dimensions)
        for rank, file in enumerate(files):
            with at(file):
                matcher.add_rank(rank, read_nodes(file, len(files)))
        traffic = replay(matcher.operations(), ids, fabric, nccl or Nccl(), name)
    if len(files) == ranks:
        return Workload(traffic)
    caution = f"{name}: only rank 0 was recorded, so each of {ranks:,} hosts runs its trace"
    warn(caution)
    return Workload(traffic, cautions=(caution,))
