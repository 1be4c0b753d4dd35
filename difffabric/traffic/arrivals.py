"""Messages that arrive at random, with sizes from a distribution."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from difffabric.errors import InputError
from difffabric.fabric.buffers import BYTES_PER_US_PER_GBPS
from difffabric.traffic.compose import check_count
from difffabric.traffic.graph import OWN_QUEUE_PAIR, Traffic
from difffabric.traffic.patterns import Hosts, host_ids


@dataclass(frozen=True, eq=False)
class Sizes:
    """A distribution of message sizes, linear between its points."""

    bytes: Float[np.ndarray, " point"]
    cumulative: Float[np.ndarray, " point"]  # the share of messages no larger, from 0 to 1

    @classmethod
    def of(cls, bytes: ArrayLike, cumulative: ArrayLike) -> Self:
        """From sizes and their cumulative shares, which end at 1 or at 100."""
        sizes, shares = (np.atleast_1d(each).astype(float) for each in (bytes, cumulative))
        if not len(sizes) or sizes.shape != shares.shape:
            raise InputError("a size distribution needs one share for each of its sizes")
        for name, values in (("sizes", sizes), ("cumulative shares", shares)):
            falls = ~(np.diff(values, prepend=0) >= 0) | np.isinf(values)
            if falls.any():
                raise InputError(f"{name} must rise from 0, but {values[falls][0]:g} does not")
        if not np.isclose(shares[-1], [1, 100], rtol=1e-4).any():
            raise InputError(f"the cumulative share must end at 100 (or 1), not {shares[-1]:g}")
        distribution = cls(np.append(sizes[0], sizes), np.append(0, shares / shares[-1]))
        if distribution.mean_bytes < 1:
            raise InputError("the mean message size must be 1 byte or more")
        return distribution

    @property
    def mean_bytes(self) -> float:
        return float(np.trapezoid(self.bytes, self.cumulative))

    def draw(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, " message"]:
        return np.interp(rng.random(count), self.cumulative, self.bytes).round().clip(min=1)


def poisson(
    hosts: Hosts,
    sizes: Sizes | float,
    *,
    load: float,
    duration_us: float,
    gbps: float = 100,
    seed: int = 0,
) -> Traffic:
    """Messages between random pairs, whose payload offers `load` of each host's `gbps`.

    Each opens a queue pair of its own, so a short message never waits for a long one to end.
    """
    ids = host_ids(hosts, least=2).ravel()
    sizes = sizes if isinstance(sizes, Sizes) else Sizes.of(sizes, 1)
    if not (0 < load <= 1 and duration_us > 0 and gbps > 0):
        raise InputError("arrivals need a load above 0 and at most 1 (100%), and a duration")
    expected = load * len(ids) * gbps * BYTES_PER_US_PER_GBPS * duration_us / sizes.mean_bytes
    check_count(expected, "the arrivals", "shorten the duration")
    rng = np.random.default_rng(seed)
    count = int(rng.poisson(expected))
    if not count:
        raise InputError(
            f"no message arrived ({expected:.2g} were expected): lengthen the duration"
        )
    src = rng.integers(len(ids), size=count)
    dst = (src + rng.integers(1, len(ids), size=count)) % len(ids)
    start_us = np.sort(rng.uniform(0, duration_us, count))
    bytes = sizes.draw(rng, count)
    return Traffic.of(ids[src], ids[dst], bytes, start_us=start_us, queue_pair=OWN_QUEUE_PAIR)
