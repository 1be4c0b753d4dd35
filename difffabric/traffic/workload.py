"""Traffic with its condensed form: a few short, weighted phases that stand for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from difffabric.errors import InputError
from difffabric.fabric.buffers import BYTES_PER_US_PER_GBPS
from difffabric.fabric.routing import NO_PORT, ecmp_routes
from difffabric.fabric.topology import Fabric
from difffabric.traffic import compose
from difffabric.traffic.graph import NONE, OWN_QUEUE_PAIR, Traffic
from difffabric.traffic.servers import through_nics

PHASE_US = 4000.0

Phases = tuple[tuple[float, Traffic], ...]

_BALANCING_PASSES = 6  # nearly all flips come in the first two


@dataclass(frozen=True, eq=False)
class Workload:
    """Traffic and its condensed form, heaviest phase first, as `Scenario` takes them.

    The phases' times, weighted and summed, estimate how long a GPU spends on the network in one
    iteration, whether computation hides that or not.
    """

    traffic: Traffic
    phases: Phases = ()
    cautions: tuple[str, ...] = ()

    @classmethod
    def merge(cls, parts: Sequence[Self], fabric: Fabric) -> Self:
        """Traffics that share a fabric, each on queue pairs of its own.

        Their phases meet, heaviest with heaviest, which is the worst case.
        """
        parts = [part._through_nics(fabric) for part in parts]
        if len(parts) == 1:
            return parts[0]
        apart = _apart(parts)
        condensed = _phases_of(apart, fabric)
        phases = [_met(condensed, i, fabric) for i in range(max(map(len, condensed), default=0))]
        return cls(Traffic.merge([part.traffic for part in apart]), tuple(phases), _cautions(parts))

    @classmethod
    def sequence(cls, parts: Sequence[Self], fabric: Fabric) -> Self:
        """Traffics one after another, with the phases of them all."""
        if len(parts) == 1:
            return parts[0]
        phases = [phase for each in _phases_of(parts, fabric) for phase in each]
        phases.sort(key=lambda phase: -phase[0] * wire_us(phase[1], fabric))
        return cls(compose.sequence([p.traffic for p in parts]), tuple(phases), _cautions(parts))

    def _through_nics(self, fabric: Fabric) -> Self:
        phases = tuple((weight, through_nics(phase, fabric)) for weight, phase in self.phases)
        return replace(self, traffic=through_nics(self.traffic, fabric), phases=phases)

    def repeated(self, times: int, gap_us: float = 0.0) -> Self:
        if times == 1:
            return self
        phases = tuple((times * weight, traffic) for weight, traffic in self.phases)
        return replace(self, traffic=compose.repeat(self.traffic, times, gap_us), phases=phases)

    def in_class(self, name: str) -> Self:
        phases = tuple((weight, traffic.in_class(name)) for weight, traffic in self.phases)
        return replace(self, traffic=self.traffic.in_class(name), phases=phases)

    def delayed(self, us: float) -> Self:
        return replace(self, traffic=compose.delayed(self.traffic, us)) if us else self

    def thinned(self, fabric: Fabric, messages: int, ecmp_seed: int = 0) -> Self:
        """With about this many messages in each phase, which load the links as all do."""
        phases = self.phases or ((1.0, self.traffic),)
        fewer = tuple((w, _thinned(p, fabric, messages, ecmp_seed)) for w, p in phases)
        return replace(self, phases=fewer)

    def shortened(self, fabric: Fabric, phase_us: float = PHASE_US) -> Self:
        """With one phase: the same messages, their sizes and times scaled to last `phase_us`."""
        check_phase(phase_us)
        traffic = self.traffic.replace(start_us=self.traffic.start_us - self.traffic.start_us.min())
        scale = phase_us / max(least_time_us(traffic, fabric), phase_us)
        short = traffic.replace(
            bytes=scale * traffic.bytes,
            start_us=scale * traffic.start_us,
            gap_us=scale * traffic.gap_us,
            collectives=tuple(replace(c, bytes=scale * c.bytes) for c in traffic.collectives),
        )
        return replace(self, phases=((1 / scale, short),))


def _phases_of(parts: Sequence[Workload], fabric: Fabric) -> list[Phases]:
    """If one part is condensed, all must be, or tuning would not see the others."""
    if not any(part.phases for part in parts):
        return []
    return [part.phases or part.shortened(fabric).phases for part in parts]


def _met(condensed: Sequence[Phases], place: int, fabric: Fabric) -> tuple[float, Traffic]:
    """Each part's phase at this place. A part that has run out lends its first, cut to fit."""
    weights, own = zip(*(each[place] for each in condensed if place < len(each)), strict=True)
    lengths_us = np.array([max(least_time_us(each, fabric), 1e-3) for each in own])
    lent = [Workload(each[0][1]) for each in condensed if place >= len(each)]
    beside = [each.shortened(fabric, lengths_us.max()).phases[0][1] for each in lent]
    return float(max(lengths_us * weights) / lengths_us.max()), Traffic.merge([*own, *beside])


def _cautions(parts: Sequence[Workload]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(caution for part in parts for caution in part.cautions))


def _apart(parts: Sequence[Workload]) -> list[Workload]:
    """On a shared queue pair, one part's messages would wait for another's.

    A part's phases move with it, so that they keep its routes.
    """

    def moved(traffic: Traffic, by: int) -> Traffic:
        lasts = traffic.queue_pair != OWN_QUEUE_PAIR
        return traffic.replace(queue_pair=traffic.queue_pair + by * lasts)

    firsts = np.cumsum([0, *(part.traffic.queue_pair.max() + 1 for part in parts)])
    return [
        Workload(moved(part.traffic, first), tuple((w, moved(p, first)) for w, p in part.phases))
        for part, first in zip(parts, firsts, strict=False)
    ]


def check_phase(phase_us: float) -> None:
    if not phase_us > 0:
        raise InputError(f"a phase must last above 0 us, not {phase_us:g}")


def wire_us(traffic: Traffic, fabric: Fabric) -> float:
    """How long the busiest NIC needs for its payload, in or out."""
    sent = np.where(traffic.crosses, traffic.bytes, 0)
    busiest = max(np.bincount(end, sent).max() for end in (traffic.src, traffic.dst))
    return float(busiest / (fabric.host_gbps * BYTES_PER_US_PER_GBPS))


def least_time_us(traffic: Traffic, fabric: Fabric) -> float:
    """No run is shorter: the busiest NIC's time, or that of the longest chain of waits."""
    paced_us = traffic.paced_us
    return max(wire_us(traffic, fabric), (traffic.earliest_start_us(paced_us) + paced_us).max())


def _thinned(traffic: Traffic, fabric: Fabric, messages: int, ecmp_seed: int = 0) -> Traffic:
    """About this many of the messages, on their routes, enlarged to each sender's whole load.

    A large all-to-all congests slowly, on the few links that ECMP overloads. Shortened, it ends
    before DCQCN acts; sampled at random, it overloads links far more. So the sample is balanced.
    """
    if traffic.has_dependencies or traffic.has_paths:
        raise InputError("only messages that wait for no others and name no path can be thinned")
    sent = np.flatnonzero(traffic.crosses & (traffic.bytes > 0))
    if len(sent) <= messages:
        return traffic
    src, dst, bytes = traffic.src[sent], traffic.dst[sent], traffic.bytes[sent]
    if messages < (least := 2 * len(np.unique(src))):
        raise InputError(f"keep two messages for each sender: {least:,} or more")
    queue_pair = traffic.queue_pair[sent]
    ports = ecmp_routes(fabric, src, dst, queue_pair.clip(min=0), ecmp_seed).data
    kept = _balanced(ports, bytes, messages / len(sent), fabric.ports)
    growth = np.bincount(src, bytes)[src[kept]] / np.bincount(src, bytes * kept)[src[kept]]
    start_us = np.maximum(traffic.start_us, traffic.gap_us)[sent]
    sample = Traffic.of(
        src[kept],
        dst[kept],
        bytes[kept] * growth,
        start_us=start_us[kept],
        queue_pair=queue_pair[kept],
        window_bytes=traffic.window_bytes[sent][kept] * growth,
        fixed_gbps=traffic.fixed_gbps[sent][kept] * growth,
    ).replace(classes=None if traffic.classes is None else traffic.classes[sent][kept])
    if fabric.has_parallel_links:
        return sample  # a path cannot tell parallel links apart, but the same hash can
    later = ports[kept, 1:]
    return sample.replace(path=np.where(later == NO_PORT, NONE, fabric.port_node[later]))


def _balanced(
    ports: Int[np.ndarray, "message hop"],
    bytes: Float[np.ndarray, " message"],
    share: float,
    port_count: int,
) -> Bool[np.ndarray, " message"]:
    """A random sample, mended until every port has nearly `share` of its bytes in it."""
    rng = np.random.default_rng(0)
    kept = rng.random(len(bytes)) < share
    hop_bytes = bytes[:, None] * (ports != NO_PORT)
    excess = np.zeros(port_count)
    np.add.at(excess, ports, hop_bytes * (kept - share)[:, None])
    batches = 8 * len(bytes) // port_count + 1  # so that two flips at once rarely share a port
    for _ in range(_BALANCING_PASSES):
        for batch in np.array_split(rng.permutation(len(bytes)), batches):
            change = np.where(kept[batch, None], -hop_bytes[batch], hop_bytes[batch])
            helps = (change * (2 * excess[ports[batch]] + change)).sum(axis=1) < 0  # in squares
            kept[batch[helps]] ^= True
            np.add.at(excess, ports[batch[helps]], change[helps])
    return kept
