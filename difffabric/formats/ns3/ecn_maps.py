"""A config's ECN maps: a count, and then pairs of a port's rate and a threshold."""

from difffabric.control.knobs import THRESHOLDS
from difffabric.errors import InputError
from difffabric.formats.ns3 import units as ns3_units
from difffabric.formats.ns3.units import rate_gbps
from difffabric.units import natural, number

MAP_KEYS = dict(zip(("KMIN_MAP", "KMAX_MAP", "PMAX_MAP"), THRESHOLDS, strict=True))


def read_map(text: str) -> dict[float, float]:
    """The count rules, as it does in ns-3."""
    count, *pairs = ns3_units.with_units(text.split()) or [""]
    if not 0 < 2 * natural(count) <= len(pairs):
        raise InputError(f"it counts {count} speeds, but has {len(pairs) // 2} `rate value` pairs")
    return {rate_gbps(pairs[2 * i]): number(pairs[2 * i + 1]) for i in range(natural(count))}


def with_speeds(key: str, given: dict[float, float], speeds: list[float]) -> dict[float, float]:
    """The map with any other of these speeds, scaled from the nearest that it has."""

    def guess(gbps: float) -> float:
        near = min(given, key=lambda each: abs(each - gbps))
        return given[near] if key == "PMAX_MAP" else round(given[near] * gbps / near)

    return {gbps: guess(gbps) for gbps in speeds} | given


def map_line(key: str, by_gbps: dict[float, float]) -> str:
    pairs = (f"{gbps * 1e9:.0f} {value:.12g}" for gbps, value in sorted(by_gbps.items()))
    return f"{key} {len(by_gbps)} {' '.join(pairs)}"
