"""`validate`: the model's forecasts beside packet-level results and measurements on hardware."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from difffabric.control.law import RateLaw
from difffabric.control.laws import MODES
from difffabric.files import PathLike
from difffabric.validation.hardware import against_hardware
from difffabric.validation.packet_level import Validation, against_packet_level

__all__ = ["MODES", "Validation", "validate"]

_HARDWARE_SHARE = 0.2  # of the whole time


def validate(
    folder: PathLike | None = None,
    *,
    modes: str | RateLaw | Sequence[str | RateLaw] = MODES,
    progress: Callable[[float], None] | None = None,
) -> Validation:
    """Run every setting of a reference case, or of a folder of cases; by default the bundled ones.

    A setting's mean over the reference's seeds is compared with the model's mean over as many.
    By default the published experiments on hardware follow, in sampled mode; `"hardware"` for
    `folder` runs only those.
    """
    report = progress or (lambda done: None)
    if str(folder) in ("hardware", "reference/hardware") and not Path("hardware").exists():
        nothing = pd.DataFrame()
        return Validation(nothing, nothing, nothing, against_hardware(progress=report))
    listed = [modes] if isinstance(modes, str | RateLaw) else list(modes)
    if folder is not None or "sampled" not in listed:
        return against_packet_level(folder, listed, report)
    first = 1 - _HARDWARE_SHARE
    validation = against_packet_level(None, listed, lambda done: report(first * done))
    hardware = against_hardware(progress=lambda done: report(first + _HARDWARE_SHARE * done))
    return replace(validation, hardware=hardware)
