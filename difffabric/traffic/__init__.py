"""All traffic is a graph of messages. NumPy, on the host."""

from difffabric.traffic.collectives import all_gather, all_reduce, all_to_all, reduce_scatter
from difffabric.traffic.compose import delayed, repeat, sequence, striped
from difffabric.traffic.iteration import iterations
from difffabric.traffic.nccl import Nccl, collective
from difffabric.traffic.patterns import Sizes, incast, parameter_server, permutation, poisson
from difffabric.traffic.servers import pxn
from difffabric.traffic.training import TrainingJob
from difffabric.traffic.workload import Workload

__all__ = [
    "Nccl",
    "Sizes",
    "TrainingJob",
    "Workload",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "collective",
    "delayed",
    "incast",
    "iterations",
    "parameter_server",
    "permutation",
    "poisson",
    "pxn",
    "reduce_scatter",
    "repeat",
    "sequence",
    "striped",
]
