"""A file of traffic, in whichever format it is."""

from pathlib import Path

from difffabric.errors import InputError, at
from difffabric.fabric.topology import Fabric
from difffabric.files import PathLike
from difffabric.formats.detect import Format, detect
from difffabric.formats.ns3.flows import read_flows
from difffabric.formats.workloads.aicb import read_workload
from difffabric.formats.workloads.chakra import read_trace
from difffabric.formats.workloads.messages import read_messages
from difffabric.formats.workloads.nccl import read_nccl_traffic
from difffabric.formats.workloads.nccl.variables import refuse_for_traffic, refuse_unused
from difffabric.traffic.nccl import Nccl
from difffabric.traffic.workload import Workload


def read_traffic_file(path: PathLike, fabric: Fabric, nccl: Nccl | None = None) -> Workload:
    """What nccl-tests ran is always played as NCCL sends it."""
    form = detect(Path(path))
    with at(path):
        if form is Format.WORKLOAD:
            work = read_workload(path, fabric, nccl=nccl)
        elif form is Format.CHAKRA:
            work = read_trace(path, fabric, nccl=nccl)
        elif form is Format.NCCL:
            work = Workload(read_nccl_traffic(path, fabric, nccl or Nccl()))
        elif form in (Format.MESSAGES, Format.FLOWS, Format.UNKNOWN):
            traffic = (
                read_messages(path, fabric) if form is Format.MESSAGES else read_flows(path, fabric)
            )
            traffic.check_hosts(fabric)
            refuse_unused(nccl or Nccl())
            return Workload(traffic)
        else:
            raise InputError(
                f"this is {form}; traffic is flows, messages, an AICB workload, a Chakra trace "
                "or nccl-tests output"
            )
        refuse_for_traffic(nccl or Nccl(), work.traffic, fabric)
        return work
