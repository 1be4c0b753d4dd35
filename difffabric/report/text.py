"""Numbers as tables show them."""

import math
from numbers import Integral, Real
from typing import Any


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
