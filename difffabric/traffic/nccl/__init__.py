"""Collectives as NCCL sends them. `docs/nccl.md` describes the model, and cites NCCL's source."""

from difffabric.traffic.nccl.algorithms import KINDS, collective, plan
from difffabric.traffic.nccl.options import Nccl
from difffabric.traffic.nccl.plan import Plan

__all__ = ["KINDS", "Nccl", "Plan", "collective", "plan"]
