"""Rates, delays and error rates as the files of the ns-3 family write them."""

from collections.abc import Sequence

from difffabric import units
from difffabric.unmodelled import not_modelled


def with_units(fields: Sequence[str]) -> list[str]:
    """The fields, with a unit that stands apart (`100 Gb/s`) joined to its number."""
    joined: list[str] = []
    for field in fields:
        if joined and field[0].isalpha() and joined[-1][-1].isdigit():
            joined[-1] += field
        else:
            joined.append(field)
    return joined


def rate_gbps(text: str) -> float:
    """ns-3 reads a bare number as bits a second; a small one is surely meant otherwise."""
    gbps = units.gbps(text, "bps")
    return gbps if gbps >= 1e-3 else units.gbps(text)


def delay_us(text: str) -> float:
    """ns-3 reads a bare number as seconds; a large one is surely meant otherwise."""
    time_us = units.time_us(text, "s")
    return time_us if time_us < 1e5 else units.time_us(text)


def refuse_loss(name: str, error_rate: float) -> None:
    if error_rate:
        not_modelled(
            name,
            f"an error rate of {error_rate:g}: loss on the wires is not modelled",
            "set it to 0",
        )
