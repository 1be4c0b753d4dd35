"""When should a parameter server release its workers? Simulate it, learn it, compare.

`difffabric.load_job` reads a `Job` from a file, or from a bundled example's name.
"""

from difffabric.sync.comparison import compare
from difffabric.sync.env.cluster import Cluster
from difffabric.sync.env.data import Dataset
from difffabric.sync.env.fabric_network import FabricNetwork
from difffabric.sync.env.job import Job, reset, step
from difffabric.sync.env.ledger import Decision, Ledger, Merge
from difffabric.sync.env.network import IdealNetwork
from difffabric.sync.env.protocols import LocalRule, Protocol
from difffabric.sync.env.task import Task
from difffabric.sync.learning.actions import Action
from difffabric.sync.learning.learner import Transition
from difffabric.sync.learning.policy import Policy
from difffabric.sync.learning.training import train
from difffabric.sync.ray_server import serve
from difffabric.sync.server import Server

__all__ = [
    "Action",
    "Cluster",
    "Dataset",
    "Decision",
    "FabricNetwork",
    "IdealNetwork",
    "Job",
    "Ledger",
    "LocalRule",
    "Merge",
    "Policy",
    "Protocol",
    "Server",
    "Task",
    "Transition",
    "compare",
    "reset",
    "serve",
    "step",
    "train",
]
