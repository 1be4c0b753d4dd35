"""A change to some devices: how to save, apply and verify it, and the way back."""

import math
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from difffabric.errors import InputError, warn

HEADER = "difffabric export, format 1. Not tried on hardware: review before you run it."
UNCONFIRMED = "common usage, which no source of ours confirms"
STEM = "\0"  # stands for the name that a plan's files will have; no other name can hold it


@dataclass(frozen=True)
class Target:
    """What a plan changes. What is left empty comes from the dumps, the fabric or the setting."""

    devices: Sequence[str] = ()  # for mlxconfig
    ports: Sequence[int] = ()
    interfaces: Sequence[str] = ()  # for sysfs
    traffic_class: int | None = None
    knobs: Collection[str] = ()  # those asked for; a device keeps its own value of every other
    priority: int | None = None  # of the class, which each switch maps to one of its queues


@dataclass(frozen=True)
class Plan:
    """`apply` and `way_back` are text by file suffix. With no dump there is no `way_back`."""

    name: str  # tells its files from another plan's
    subject: str  # the devices that it is for
    save: Sequence[str]  # commands that print what runs
    apply: dict[str, str]
    verify: Sequence[str]
    way_back: dict[str, str]
    saved_as: str = ""  # where `save` is for a shell: a name such as `nics.txt` for its output

    def saving(self, when: str) -> list[str]:
        """The commands that save to a new file. Under `set -C` a shell replaces none."""
        if not self.saved_as:
            return list(self.save)
        stem, _, suffix = self.saved_as.rpartition(".")
        file = f"{stem}-{when}-$(date +%Y%m%d-%H%M%S).{suffix}"
        return [f"(set -C; {{ {'; '.join(self.save)}; }} > {file})"]


def quoted(name: str) -> str:
    """A name from a file as one word of a shell, which neither it nor the command acts on."""
    if not name.isprintable() or name.startswith("-"):
        raise InputError(f"{name!r} cannot stand as a name in a command")
    return shlex.quote(name)


def own_file(suffix: str) -> str:
    """The plan's file with this suffix as its script finds it, from whatever folder it is run."""
    return f'"$(dirname -- "$0")"/{STEM}{suffix}'


def comment(text: str, mark: str = "#") -> str:
    """One line, whatever the names in it hold."""
    return " ".join([mark, *"".join(c if c.isprintable() else " " for c in text).split()])


def script(*lines: str, mark: str = "#") -> str:
    return "\n".join([comment(HEADER, mark), *lines, ""])


def shell_script(*lines: str) -> str:
    """It stops at the first command that fails."""
    return script("set -e", *lines)


def some(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def on_grid(name: str, value: float, low: float, high: float) -> int:
    """The nearest value that the device holds. One that is over a step away is refused."""
    span = f"a whole number from {low:,.0f} to {high:,.0f}"
    if not low - 1 <= value <= high + 1:
        raise InputError(f"{name} = {value:.7g} cannot be exported: it must be {span}")
    held = int(min(max(round(value), low), high))
    if not math.isclose(held, value, rel_tol=1e-6, abs_tol=1e-6):
        warn(f"{name} = {value:.7g} is exported as {held}: it must be {span}")
    return held
