"""When should a parameter server release its workers? Simulate it, learn it, compare.

`difffabric.load_job` reads a `Job` from a file, or from a bundled example's name.
"""

from difffabric.sync.agent import Action, Transition
from difffabric.sync.cluster import Cluster
from difffabric.sync.comparison import compare
from difffabric.sync.data import Dataset
from difffabric.sync.env import Job, reset, step
from difffabric.sync.fabric_network import FabricNetwork
from difffabric.sync.ledger import Decision, Ledger
from difffabric.sync.networks import IdealNetwork
from difffabric.sync.policy import Policy
from difffabric.sync.protocols import Protocol
from difffabric.sync.task import Task
from difffabric.sync.training import train

__all__ = [
    "Action",
    "Cluster",
    "Dataset",
    "Decision",
    "FabricNetwork",
    "IdealNetwork",
    "Job",
    "Ledger",
    "Policy",
    "Protocol",
    "Task",
    "Transition",
    "compare",
    "reset",
    "step",
    "train",
]
