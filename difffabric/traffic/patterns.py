"""Incasts, permutations, parameter servers, and messages that arrive at random."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from difffabric.errors import InputError, unknown
from difffabric.fabric.buffers import BYTES_PER_US_PER_GBPS
from difffabric.fabric.topology import Fabric
from difffabric.traffic.compose import check_count, linked, repeat
from difffabric.traffic.graph import NONE, OWN_QUEUE_PAIR, Traffic

Hosts = int | ArrayLike  # a count stands for the ids from 0


def host_ids(hosts: Hosts, least: int = 1, what: str = "hosts") -> Int[np.ndarray, "*group host"]:
    """Distinct host ids, `least` or more in each row."""
    if isinstance(hosts, int | np.integer):
        check_count(int(hosts), "the traffic")
        hosts = np.arange(hosts)
    try:
        ids = np.atleast_1d(hosts)
    except ValueError:
        raise InputError(f"groups of {what} must all be the same size") from None
    if ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0):
        raise InputError(f"{what} must be a count, or whole ids from 0")
    if ids.shape[-1] < least or not ids.size:
        raise InputError(f"this traffic needs {least} or more {what}, not {ids.shape[-1]}")
    ordered = np.sort(ids, axis=-1)
    twice = ordered[..., 1:][ordered[..., 1:] == ordered[..., :-1]]
    if twice.size:
        raise InputError(f"host {twice[0]} is among the {what} twice")
    return ids.astype(int)


def check_hosts(ids: ArrayLike, fabric: Fabric) -> None:
    if (strays := np.setdiff1d(ids, fabric.hosts)).size:
        raise InputError(f"{strays[0]} is none of the fabric's {len(fabric.hosts):,} hosts")


def incast(senders: Hosts, receiver: int, bytes: float, *, stagger_us: float = 0.0) -> Traffic:
    """Each sender sends `bytes` to the receiver, `stagger_us` after the one before.

    A count of senders takes the lowest ids other than the receiver's.
    """
    src = host_ids(senders, what="senders").ravel()
    if isinstance(senders, int | np.integer):
        src = src + (src >= receiver)
    if receiver in src:
        raise InputError(f"host {receiver} is both the receiver and a sender")
    return Traffic.of(src, receiver, bytes, start_us=stagger_us * np.arange(len(src)))


def permutation(hosts: Hosts, bytes: float, *, shift: int | None = None, seed: int = 0) -> Traffic:
    """Each host sends one message and receives one: at random, or `shift` places along."""
    src = host_ids(hosts, least=2).ravel()
    if shift is not None:
        if shift % len(src) == 0:
            raise InputError(f"a shift of {shift} sends each of {len(src)} hosts to itself")
        return Traffic.of(src, np.roll(src, -shift), bytes)
    rng, dst = np.random.default_rng(seed), src
    while (dst == src).any():
        dst = rng.permutation(src)
    return Traffic.of(src, dst, bytes)


def parameter_server(
    workers: Hosts,
    servers: ArrayLike,
    bytes: float,
    *,
    direction: Literal["both", "push", "pull"] = "both",
    iterations: int = 1,
    compute_us: float = 0.0,
    jitter_us: float = 0.0,
    seed: int = 0,
) -> Traffic:
    """Synchronous training on a model of `bytes`, sharded evenly over the servers (host ids).

    A worker computes for `compute_us` plus a uniform draw up to `jitter_us`, and pushes each
    shard to its server. A server that has every push sends its shard back to every worker.
    A host may be both, and then its own shard crosses no link.
    """
    worker = host_ids(workers, what="workers").reshape(-1, 1)
    server = host_ids(np.atleast_1d(servers), what="servers").ravel()
    if direction not in ("both", "push", "pull"):
        raise unknown("direction", direction, ("both", "push", "pull"))
    if iterations < 1:
        raise InputError(f"iterations must be 1 or more, not {iterations}")
    shape = (iterations, 2 if direction == "both" else 1, len(worker), len(server))
    check_count(np.prod(shape, dtype=float), "the parameter server", "use fewer iterations")
    gap_us = compute_us + np.random.default_rng(seed).uniform(0, jitter_us, (*shape[:3], 1))
    shard = bytes / len(server)
    if direction != "both":
        src, dst = (worker, server) if direction == "push" else (server, worker)
        src, dst = np.broadcast_arrays(src, dst)
        once = Traffic.of(src.ravel(), dst.ravel(), shard)
        return repeat(once, iterations).replace(gap_us=np.broadcast_to(gap_us, shape).flatten())
    gap_us[:, 1] = 0
    src = np.stack(np.broadcast_arrays(worker, server))
    gate, gates = _push_and_pull_gates(shape)
    return linked(src, src[::-1], shard, gates, gate=gate, gap_us=gap_us)


def _push_and_pull_gates(shape: tuple[int, int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    """A push waits for its worker's last pulls, and a pull for its server's pushes."""
    iterations, _, workers, servers = shape
    push, pull = np.arange(np.prod(shape)).reshape(shape).swapaxes(0, 1)
    gates = np.full((iterations, workers + servers, max(workers, servers)), NONE)
    gates[1:, :workers, :servers] = pull[:-1]
    gates[:, workers:, :workers] = push.swapaxes(1, 2)
    row = np.arange(iterations * (workers + servers)).reshape(iterations, -1)
    return np.stack(np.broadcast_arrays(row[:, :workers, None], row[:, None, workers:]), 1), gates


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
