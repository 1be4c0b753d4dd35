"""Hosts, switches and links; routes and buffers. NumPy, on the host."""

from difffabric.fabric.builders import fat_tree, gpu_cluster, leaf_spine, sites, star
from difffabric.fabric.classes import TrafficClass
from difffabric.fabric.pfc import Pfc
from difffabric.fabric.topology import CapacityChange, SlowReceiver

__all__ = [
    "CapacityChange",
    "Pfc",
    "SlowReceiver",
    "TrafficClass",
    "fat_tree",
    "gpu_cluster",
    "leaf_spine",
    "sites",
    "star",
]
