"""PFC as it is configured on the switches."""

import math
from dataclasses import dataclass, field

from difffabric.errors import InputError


@dataclass(frozen=True)
class Pfc:
    """A switch pauses a port once the bytes that came from it reach a threshold.

    The threshold is `share` of the free shared buffer (SONiC's `dynamic_th` n is a share of 2^n),
    or a static `threshold_bytes`. With neither, the share is 1/8 at host speed, and doubles with
    each doubling of a port's speed, up to 1.
    """

    share: float | None = None
    threshold_bytes: float | None = None
    headroom_bytes: float | None = None  # of each port; by default 3 × speed × link delay
    resume_bytes: float = 3072  # a pause ends this far below the threshold
    watchdog_us: float | None = None  # a switch discards what is paused for longer
    # Where switches differ: each port's own share, threshold, headroom and watchdog.
    by_port: tuple["Pfc", ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if self.share is not None and self.threshold_bytes is not None:
            raise InputError("PFC takes a share of the free buffer or a threshold, not both")
        for name in ("share", "threshold_bytes", "headroom_bytes", "watchdog_us"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"PFC's {name.partition('_')[0]} must be above 0")
        if not 0 <= self.resume_bytes < (self.threshold_bytes or math.inf):
            raise InputError("PFC's resume must be 0 or more, and less than its threshold")
