"""Traffic classes (IEEE 802.1Qaz): each has a queue of its own at every port."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from difffabric.errors import InputError

MAX_CLASSES = 8
NAME = r"[a-z][a-z0-9_]*"  # so that `NAME.kmin_kb` is one key in files, tables and commands


@dataclass(frozen=True)
class TrafficClass:
    """A busy port serves the `strict` classes first, in their order, and the others by `weight`.

    PFC protects a `lossless` class. Any other drops what would take its queue above `drop_share`
    times the switch's free buffer.
    """

    name: str
    weight: float = 1.0
    lossless: bool = True
    drop_share: float = 1.0
    strict: bool = False
    pause_share: float | None = None  # in place of the fabric's `Pfc.share`
    priority: int | None = None  # by which switch dumps, plans and ns-3's files know it

    def __post_init__(self) -> None:
        if not re.fullmatch(NAME, self.name):
            raise InputError(
                f"{self.name!r} is no class's name: use a letter, then letters, digits or _"
            )
        for name in ("weight", "drop_share", "pause_share"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"a class's {name} must be above 0")
        if self.priority not in (None, *range(8)):
            raise InputError(f"a priority is one of 0 to 7, not {self.priority}")


ONE_CLASS = (TrafficClass("roce"),)


def class_name(text: str) -> str:
    """`KV cache` and `kv-cache` are `kv_cache`."""
    return re.sub(r"[\s_-]+", "_", text.strip().lower())


def priority_name(priority: int) -> str:
    """What traffic calls the class that has this priority, whatever that class's name."""
    return f"priority_{priority}"


def precedence(classes: Sequence[TrafficClass]) -> np.ndarray:
    """A factor for each weight, by which a strict class outweighs all that are served after it."""
    strict = np.array([each.strict for each in classes])
    return np.where(strict, 1e4 ** (1 + strict[::-1].cumsum()[::-1]), 1)


def check_classes(classes: Sequence[TrafficClass]) -> None:
    if not 1 <= len(classes) <= MAX_CLASSES:
        raise InputError(f"a fabric has 1 to {MAX_CLASSES} classes, not {len(classes)}")
    for field in ("name", "priority"):
        given = [value for each in classes if (value := getattr(each, field)) is not None]
        if twice := [value for value in given if given.count(value) > 1]:
            raise InputError(f"two classes have the {field} {twice[0]}; give each its own")
