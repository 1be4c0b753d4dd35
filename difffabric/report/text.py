"""Numbers as tables show them."""

import math
import re
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal

Records = Sequence[Mapping[str, Any]]
_NUMBER = re.compile(r"[+-]?([\d,.]+(e[+-]\d+)?|inf)%?|")


def cell(value: Any) -> str:
    """Four digits, but never an exponent for a large number."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{value:,}"
    if isinstance(value, Real):
        if math.isnan(value):
            return ""
        return f"{value:,.0f}" if abs(float(value)) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value)


def records_of(rows: Any) -> Records:
    """The rows of a DataFrame, or of a list of dicts."""
    return rows if isinstance(rows, Sequence) else rows.to_dict("records")


def columns_of(records: Records) -> dict[str, Literal["left", "right"]]:
    """Each column that holds anything, and its side: words go to the left, numbers to the right."""
    names = dict.fromkeys(name for record in records for name in record)
    columns = {name: [cell(record.get(name)) for record in records] for name in names}
    return {
        name: "right" if all(map(_NUMBER.fullmatch, cells)) else "left"
        for name, cells in columns.items()
        if any(cells)
    }


def duration(us: float) -> str:
    """Three digits, in the unit that suits them."""
    value, unit = (
        (us / 1e6, "s") if us >= 999_500 else (us / 1e3, "ms") if us >= 999.5 else (us, "us")
    )
    return f"{value:,.0f} {unit}" if value >= 100 else f"{round(value, 2):.3g} {unit}"


def plural(number: int, noun: str, ending: str = "s") -> str:
    return f"{number:,} {noun}{ending * (number != 1)}"
