"""Tuning a setting: search, choose, and test on fresh draws. `tuner.py` is the place to begin."""

from difffabric.tuning.conditions import Condition
from difffabric.tuning.own_loop import Unconstrained, check_gradient, log_cost
from difffabric.tuning.pareto import front
from difffabric.tuning.training import train_controller, train_law
from difffabric.tuning.tuned import Tuned
from difffabric.tuning.tuner import retune, tune

__all__ = [
    "Condition",
    "Tuned",
    "Unconstrained",
    "check_gradient",
    "front",
    "log_cost",
    "retune",
    "train_controller",
    "train_law",
    "tune",
]
