"""Tuning a setting: objectives, the search space, descent, the final choice and the verdict."""

from difffabric.tuning.conditions import Condition
from difffabric.tuning.tradeoff import front
from difffabric.tuning.tuned import Tuned
from difffabric.tuning.tuner import retune, tune

__all__ = ["Condition", "Tuned", "front", "retune", "tune"]
