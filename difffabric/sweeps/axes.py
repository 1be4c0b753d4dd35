"""What a sweep can vary, and its grids and random samples."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from difffabric.control.knobs import Knob
from difffabric.control.laws import EVERY_KNOB
from difffabric.errors import InputError, at, unknown
from difffabric.fabric.topology import Kind
from difffabric.scenario import Scenario
from difffabric.units import number

MAX_RUNS = 10_000_000
Grid = Mapping[str, ArrayLike]
Ranges = Mapping[str, tuple[float, float] | None] | Iterable[str]

# fmt: off
FABRIC_NUMBERS = {knob.name: knob for knob in (
    Knob("buffer_mib", "MiB", 32, (1e-3, 1e6), 1e-3, None, "each switch's buffer"),
    Knob("link_delay_us", "us", 1, (0, 1e5), 1e-3, None, "delay of every link but NVLink"),
    Knob("uplink_gbps", "Gb/s", 100, (0.1, 1e6), 0.1, None, "speed of links between switches"),
    Knob("efficiency", "", 1, (1e-3, 1), 1e-3, None, "share of its speed that a link delivers"),
    Knob("cnp_delay_us", "us", 0, (0, 1e5), 0.01, None, "from a mark to the NIC's reaction"),
    Knob("startup_us", "us", 0, (0, 1e6), 0.01, None, "from posting a message to its first byte"),
    Knob("ecmp_seed", "", 0, (0, 2**31 - 1), 1, None, "the hash, for messages with no given path"),
    Knob("bytes_scale", "", 1, (1e-6, 1e6), 1e-6, None, "factor on every message's size"),
)}
# fmt: on
_GRID_FORMS = "NAME=1,2,5 or NAME=LOW:HIGH:COUNT, with :log for equal ratios"


def with_numbers(scenario: Scenario, numbers: Mapping[str, float]) -> Scenario:
    """The scenario with other values for some of `FABRIC_NUMBERS`."""
    fabric, nic, traffic, seed = scenario.fabric, scenario.nic, scenario.traffic, scenario.ecmp_seed
    for name, value in numbers.items():
        if name == "buffer_mib":
            fabric = fabric.replace(buffer_bytes=value * 2**20)
        elif name == "link_delay_us":
            nvlink = (fabric.kind[fabric.ends] == Kind.NVSWITCH).any(axis=1)
            fabric = fabric.replace(delay_us=np.where(nvlink, fabric.delay_us, value))
        elif name == "uplink_gbps":
            if not len(fabric.uplinks):
                raise InputError("uplink_gbps cannot vary: no link joins two switches")
            uplink = np.isin(np.arange(len(fabric.ends)), fabric.uplinks)
            fabric = fabric.replace(gbps=np.where(uplink, value, fabric.gbps))
        elif name == "ecmp_seed":
            seed = round(value)
        elif name == "bytes_scale":
            scaled = tuple(replace(each, bytes=each.bytes * value) for each in traffic.collectives)
            traffic = replace(traffic, bytes=np.ceil(traffic.bytes * value), collectives=scaled)
        else:
            nic = nic.replace(**{name: value})
    if not numbers:
        return scenario
    return scenario.replace(fabric=fabric, nic=nic, traffic=traffic, ecmp_seed=seed)


def grid_points(grid: Grid, axes: Mapping[str, Knob]) -> pd.DataFrame:
    """Every combination, the last name changing fastest."""
    values = {name: _checked(_axis(name, axes), each) for name, each in grid.items()}
    check_size(math.prod(map(len, values.values())))
    columns = np.meshgrid(*values.values(), indexing="ij")
    table = {name: column.ravel() for name, column in zip(values, columns, strict=True)}
    return pd.DataFrame(table) if table else pd.DataFrame(index=[0])


def random_points(
    ranges: Ranges, count: int, seed: int, axes: Mapping[str, Knob], host_gbps: float
) -> pd.DataFrame:
    """Draws on the hardware's grid: log-uniform, or uniform in a range that begins at 0."""
    names = [ranges] if isinstance(ranges, str) else ranges
    given = ranges if isinstance(ranges, Mapping) else dict.fromkeys(names)
    if not given:
        return pd.DataFrame(index=[0])
    if count < 1:
        raise InputError(f"a sample needs 1 draw or more, not {count}")
    check_size(count)
    spans = {name: _span(_axis(name, axes), span, host_gbps) for name, span in given.items()}
    shares = np.random.default_rng(seed).random((count, len(spans)))
    table = pd.DataFrame()
    for (name, (low, high)), share in zip(spans.items(), shares.T, strict=True):
        drawn = low * (high / low) ** share if low > 0 else high * share
        table[name] = axes[name].snap(drawn).clip(low, high)
    pair = ["kmin_kb", "kmax_kb"]
    if set(pair) <= set(spans) and (spans["kmin_kb"] <= spans["kmax_kb"]).all():
        table[pair] = np.sort(table[pair], axis=1)  # both stay within their ranges
    return table


def check_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"the sweep would have {runs:,} runs or more; the limit is {MAX_RUNS:,}")


def _axis(name: str, axes: Mapping[str, Knob]) -> Knob:
    if name not in axes:
        raise unknown("knob or fabric number", str(name), axes)
    return axes[name]


def _checked(knob: Knob, values: ArrayLike) -> np.ndarray:
    try:
        numbers = np.asarray(values, float).ravel()
    except (TypeError, ValueError):
        raise InputError(f"{knob.name} needs a list of numbers, not {values!r}") from None
    if not len(numbers):
        raise InputError(f"{knob.name} needs at least one value")
    knob.check(numbers)
    return numbers


def _span(knob: Knob, given: tuple[float, float] | None, host_gbps: float) -> np.ndarray:
    if given is None:
        if knob.search is None:
            raise InputError(f"{knob.name} has no usual range; give its lowest and highest value")
        return knob.snap(np.multiply(knob.search, host_gbps / 100 if knob.scales else 1))
    span = _checked(knob, given)
    if len(span) != 2 or span[0] > span[1]:
        raise InputError(f"the range of {knob.name} must be a lowest and a highest value")
    return span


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
