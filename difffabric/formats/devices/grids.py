"""Devices hold whole numbers within a range."""

import math

from difffabric.errors import InputError, warn


def on_grid(name: str, value: float, low: float, high: float) -> int:
    """The nearest value that the device holds. One that is over a step away is refused."""
    span = f"a whole number from {low:,.0f} to {high:,.0f}"
    if not low - 1 <= value <= high + 1:
        raise InputError(f"{name} = {value:.7g} cannot be exported: it must be {span}")
    held = int(min(max(round(value), low), high))
    if not math.isclose(held, value, rel_tol=1e-6, abs_tol=1e-6):
        warn(f"{name} = {value:.7g} is exported as {held}: it must be {span}")
    return held
