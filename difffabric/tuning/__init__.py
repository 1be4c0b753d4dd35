"""Tuning a setting: search, choose, and test on fresh draws. `tuner.py` is the place to begin."""

from difffabric.tuning.conditions import Condition
from difffabric.tuning.law_training import train_law
from difffabric.tuning.own_loop import Unconstrained, check_gradient
from difffabric.tuning.pareto import front
from difffabric.tuning.tuned import Tuned
from difffabric.tuning.tuner import retune, tune

__all__ = [
    "Condition",
    "Tuned",
    "Unconstrained",
    "check_gradient",
    "front",
    "retune",
    "train_law",
    "tune",
]
