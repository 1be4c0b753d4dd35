"""The table of a setting's knobs. Validation, tuning bounds, docs and exporters all read it."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from difffabric.errors import InputError
from difffabric.fabric.classes import NAME as CLASS_NAME


@dataclass(frozen=True)
class Knob:
    """A number that an operator can set.

    `limits` are what the model accepts, and `grid` is the step in which devices hold it.
    `search` is where the tuner looks; None leaves the knob alone unless the user bounds it.
    With `scales`, `search` is for 100 Gb/s hosts and grows in proportion to their speed.
    """

    name: str
    unit: str
    default: float
    limits: tuple[float, float]
    grid: float
    search: tuple[float, float] | None
    meaning: str
    sysfs: str | None = None  # the ConnectX parameter that holds it
    scales: bool = False
    home: Literal["nic", "connectx", "switch"] = "nic"  # "connectx": that profile alone has it

    def check(self, values: ArrayLike) -> None:
        low, high = self.limits
        for value in np.ravel(values):
            if not low <= value <= high:
                span = f"{low:g} to {high:g} {self.unit}".strip()
                raise InputError(f"{self.name} = {value:g} is outside its range, {span}")

    def snap(self, values: ArrayLike, xp: Any = np) -> np.ndarray:
        """The nearest values that a device can hold."""
        low, high = np.divide(self.limits, self.grid).round(6)
        steps = xp.round(xp.asarray(values, float) / self.grid).clip(np.ceil(low), np.floor(high))
        return np.round(steps * self.grid, 12) if xp is np else steps * self.grid


_TIMER = (1, 131_071)
_RATE = (1, 1e7)
_QUEUE = (0, 1e7)

# fmt: off
KNOBS: dict[str, Knob] = {knob.name: knob for knob in (
    Knob("g", "", 5 / 1024, (1e-6, 1023 / 1024), 1 / 1024, (1 / 1024, 1 / 8),
         "weight of the newest interval in alpha", "dce_tcp_g"),
    Knob("alpha_interval_us", "us", 1, _TIMER, 1, (1, 100),
         "period of alpha updates", "dce_tcp_rtt"),
    Knob("decrease_interval_us", "us", 4, _TIMER, 1, (4, 100),
         "least time between two cuts", "rate_reduce_monitor_period"),
    Knob("increase_timer_us", "us", 300, _TIMER, 1, (20, 900),
         "time without a cut before each increase", "rpg_time_reset"),
    Knob("fast_recovery_steps", "", 1, (0, 31), 1, (1, 5),
         "increases before the target itself rises", "rpg_threshold"),
    Knob("ai_mbps", "Mb/s", 5, _RATE, 1, (5, 2_000),
         "additive step of the target", "rpg_ai_rate", scales=True),
    Knob("hai_mbps", "Mb/s", 50, _RATE, 1, (20, 10_000),
         "hyper step of the target", "rpg_hai_rate", scales=True),
    Knob("min_rate_mbps", "Mb/s", 1, _RATE, 1, (100, 3_000),
         "floor of the rate", "rpg_min_rate", scales=True),
    Knob("clamp_target", "", 0, (0, 1), 1, (0, 1),
         "1: every cut resets the target; 0: only the first after an increase", "clamp_tgt_rate"),
    Knob("kmin_kb", "KB", 400, _QUEUE, 1, (5, 1_600),
         "queue at which marking begins", scales=True, home="switch"),
    Knob("kmax_kb", "KB", 1_600, _QUEUE, 1, (55, 5_600),
         "queue above which every packet is marked", scales=True, home="switch"),
    Knob("pmax", "", 0.2, (0, 1), 0.01, (0.01, 1),
         "marking probability at kmax", home="switch"),
    Knob("window", "", 0, (0, 1), 1, None,
         "1: cap unacknowledged bytes at a bandwidth-delay product"),
    Knob("min_time_between_cnps", "us", 4, (0, 4_095), 1, (1, 100),
         "the receiver's least gap between CNPs", "min_time_between_cnps", home="connectx"),
    Knob("rpg_byte_reset", "64 B", 32_767, (1, 2**32 - 1), 1, None,
         "bytes sent without a cut before each increase", "rpg_byte_reset", home="connectx"),
    Knob("initial_alpha_value", "/1024", 1_023, (1, 1_023), 1, (64, 1_023),
         "alpha at the first CNP", "initial_alpha_value", home="connectx"),
    Knob("rpg_gd", "", 11, (10, 11), 1, None,
         "a cut takes alpha / 2 (11) or alpha (10) of the rate", "rpg_gd", home="connectx"),
    Knob("rpg_min_dec_fac", "%", 50, (1, 100), 1, (50, 95),
         "least share of the rate that one cut leaves", "rpg_min_dec_fac", home="connectx"),
    Knob("rate_to_set_on_first_cnp", "Mb/s", 0, (0, 1e7), 1, None,
         "rate at the first CNP; 0 keeps line rate", "rate_to_set_on_first_cnp", home="connectx"),
)}
# fmt: on

THRESHOLDS = tuple(name for name, knob in KNOBS.items() if knob.home == "switch")
# A traffic class may have its own of these, as `CLASS.weight`. Thresholds are at host speed.
CLASS_KNOBS = {name: KNOBS[name] for name in THRESHOLDS} | {
    "weight": Knob(
        "weight", "", 1, (0.01, 1000), 0.01, (0.1, 10), "its share of a busy port", home="switch"
    )
}


def is_weight(name: str) -> bool:
    """Whether a knob is a class's weight, which unlike its thresholds is one for all ports."""
    return name.endswith(".weight")


def class_knob(name: str) -> Knob | None:
    """The knob that a name such as `storage.kmin_kb` stands for."""
    owner, _, knob = str(name).partition(".")
    if knob not in CLASS_KNOBS or not re.fullmatch(CLASS_NAME, owner):
        return None
    return replace(CLASS_KNOBS[knob], name=name)


def borrowed(name: str, default: float, meaning: str = "", **changes: Any) -> Knob:
    """One of DCQCN's knobs, as another law reads it."""
    knob = KNOBS[name]
    return replace(knob, default=default, meaning=meaning or knob.meaning, sysfs=None, **changes)
