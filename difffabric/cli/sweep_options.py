"""What `sweep` reads from `--grid NAME=VALUES` and `--sample NAME=LOW:HIGH`."""

from collections.abc import Iterable

import numpy as np

from difffabric.control.laws import EVERY_KNOB
from difffabric.errors import InputError, at
from difffabric.sweeps.axes import check_size
from difffabric.units import number

_GRID_FORMS = "NAME=1,2,5 or NAME=LOW:HIGH:COUNT, with :log for equal ratios"


def parse_grid(texts: Iterable[str]) -> dict[str, np.ndarray]:
    grid = {}
    for name, text in _named(texts).items():
        with at(f"--grid {name}"):
            grid[name] = _spaced(text) if ":" in text else _listed(text, ",")
    return grid


def parse_ranges(
    texts: Iterable[str], knobs: Iterable[str]
) -> dict[str, tuple[float, float] | None]:
    """`NAME=LOW:HIGH`; or `NAME` for its usual range; or `all` for the `knobs` that have one."""
    named, ranges = _named(texts), dict[str, tuple[float, float] | None]()
    if named.pop("all", None) is not None:
        ranges |= {name: None for name in knobs if EVERY_KNOB[name].search}
    for name, text in named.items():
        with at(f"--sample {name}"):
            if text and text.count(":") != 1:
                raise InputError(f"{text!r} is no range; write NAME=LOW:HIGH, or NAME alone")
            ranges[name] = tuple(_listed(text, ":")) if text else None
    return ranges


def _named(texts: Iterable[str]) -> dict[str, str]:
    named = {}
    for text in texts:
        name, _, values = text.partition("=")
        if (name := name.strip().lower().replace("-", "_")) in named:
            raise InputError(f"{name} is given twice")
        named[name] = values.strip()
    return named


def _listed(text: str, parting: str) -> np.ndarray:
    if not text:
        raise InputError(f"no values; write {_GRID_FORMS}")
    cells = [cell.strip() for cell in text.strip("[], ").split(parting)]
    if odd := [cell for cell in cells if cell[:1] == "0" and cell[1:2].isdigit()]:
        raise InputError(f"{odd[0]!r} looks like part of a number; write no thousands marks")
    return np.array([number(cell, decimal="." if parting == "," else None) for cell in cells])


def _spaced(text: str) -> np.ndarray:
    log = text.lower().endswith(":log")
    values = _listed(text.lower().removesuffix(":log"), ":")
    if len(values) != 3 or values[2] < 1 or values[2] % 1:
        raise InputError(f"{text!r} is no series; write {_GRID_FORMS}")
    low, high, count = *values[:2], int(values[2])
    check_size(count)
    if log and min(low, high) <= 0:
        raise InputError("equal ratios need ends above 0")
    series = (np.geomspace if log else np.linspace)(low, high, count)
    return np.array([float(f"{value:.10g}") for value in series])
