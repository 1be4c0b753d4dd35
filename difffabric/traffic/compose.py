"""Larger message graphs from smaller ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, vstack

from difffabric.errors import InputError
from difffabric.traffic.graph import MAX_MESSAGES, NONE, OWN_QUEUE_PAIR, Collective, Traffic

MAX_PARTS = 200_000  # each costs a pass of Python, here and wherever the graph is walked

Messages = Int[np.ndarray, " message"]
NOTHING: Messages = np.zeros(0, int)


def check_count(messages: float, what: str, fix: str = "use fewer hosts") -> None:
    """Refuse traffic that is too large, before its arrays are made."""
    if messages > MAX_MESSAGES:
        raise InputError(
            f"{what} would have {messages:,.0f} messages, over the limit of {MAX_MESSAGES:,}: {fix}"
        )


def linked(
    src: ArrayLike,
    dst: ArrayLike,
    bytes: ArrayLike,
    gates: Int[np.ndarray, "*gate member"],
    *,
    gate: ArrayLike | None = None,
    gap_us: ArrayLike = 0.0,
    queue_pair: ArrayLike = 0,
) -> Traffic:
    """Messages from columns that broadcast, numbered in row-major order.

    A row of `gates` lists messages to wait for, padded with NONE. Each message waits for the
    row that `gate` names, or by default for its own.
    """
    members = gates.reshape(-1, gates.shape[-1])
    rows = np.arange(len(members)).reshape(gates.shape[:-1]) if gate is None else gate
    columns = np.broadcast_arrays(src, dst, bytes, gap_us, queue_pair, rows)
    src, dst, bytes, gap_us, queue_pair, rows = map(np.ravel, columns)
    sizes = (members != NONE).sum(axis=1)
    renumbered = np.append(np.where(sizes > 0, np.cumsum(sizes > 0) - 1, NONE), NONE)
    return Traffic.of(src, dst, bytes, gap_us=gap_us, queue_pair=queue_pair).replace(
        gate=renumbered[rows], gates=_gates(members[members != NONE], sizes[sizes > 0], len(src))
    )


def pause(host: int, us: float) -> Traffic:
    """Time that passes off the network: a message from a host to itself."""
    return Traffic.of(host, host, 0, gap_us=us)


def labelled(traffic: Traffic, collective: Collective) -> Traffic:
    """The traffic as one collective, whose time and bus bandwidth a result reports."""
    return traffic.replace(collective=np.zeros(len(traffic), int), collectives=(collective,))


def sequence(parts: Sequence[Traffic], gap_us: float = 0.0) -> Traffic:
    """The parts one after another: each starts `gap_us` after all of the last has finished."""
    graph, last = Graph(), NOTHING
    for place, part in enumerate(parts):
        last = graph.add(part, last, gap_us if place else 0.0)
    return graph.traffic()


def repeat(part: Traffic, times: int, gap_us: float = 0.0) -> Traffic:
    """The same traffic several times in sequence."""
    check_count(len(part) * times, f"{times:,} repeats", "repeat it less")
    return sequence([part] * times, gap_us)


def delayed(traffic: Traffic, us: float) -> Traffic:
    """The same traffic, all of it `us` later."""
    own_start_us = np.where(traffic.gate == NONE, traffic.gap_us, 0.0)
    return traffic.replace(start_us=np.maximum(traffic.start_us, own_start_us) + us)


def striped(traffic: Traffic, queue_pairs: int) -> Traffic:
    """Each message split evenly over several queue pairs, which ECMP routes one by one.

    This is `NCCL_IB_QPS_PER_CONNECTION`. What waited for a message waits for all its stripes.
    """
    if queue_pairs < 1:
        raise InputError(f"a connection needs 1 queue pair or more, not {queue_pairs}")
    if queue_pairs == 1:
        return traffic
    crosses = traffic.crosses
    check_count(int(crosses.sum()) * queue_pairs, "the traffic", "use fewer queue pairs")
    stripes = np.where(crosses, queue_pairs, 1)
    whole = np.repeat(np.arange(len(traffic)), stripes)
    stripe = np.arange(len(whole)) - (np.cumsum(stripes) - stripes)[whole]
    copied = ("src", "dst", "start_us", "gap_us", "gate", "path", "ack_path", "collective")
    was = traffic.queue_pair[whole]
    return traffic.replace(
        **{column: getattr(traffic, column)[whole] for column in copied},
        bytes=(traffic.bytes / stripes)[whole],
        window_bytes=(traffic.window_bytes / stripes)[whole],
        fixed_gbps=(traffic.fixed_gbps / stripes)[whole],
        classes=None if traffic.classes is None else traffic.classes[whole],
        gates=traffic.gates[:, whole],
        queue_pair=np.where(was == OWN_QUEUE_PAIR, was, was * queue_pairs + stripe),
        job_runs=_job_runs(traffic, whole),
        ids=traffic.ids and tuple(map("{}/{}".format, np.array(traffic.ids)[whole], stripe)),
    )


def _job_runs(traffic: Traffic, origin: Messages) -> tuple[tuple[str, int], ...]:
    """The runs of traffic whose messages, in the same order, come of these messages."""
    ends = np.searchsorted(origin, np.cumsum([count for _, count in traffic.job_runs]))
    counts = np.diff(ends, prepend=0).tolist()
    return tuple(zip((name for name, _ in traffic.job_runs), counts, strict=True))


@dataclass(frozen=True)
class _Placed:
    part: Traffic
    first: int  # the index that its first message takes
    after: Messages
    gap_us: float


class Graph:
    """Parts that wait for one another. They are only counted until `traffic` copies them."""

    def __init__(self) -> None:
        self._placed: list[_Placed] = []
        self._last_of: dict[Traffic, Messages] = {}
        self._count = 0

    def add(self, part: Traffic, after: Messages = NOTHING, gap_us: float = 0.0) -> Messages:
        """Start a part `gap_us` after some earlier messages. Gives those that end the part."""
        fix = "use fewer hosts, micro-batches, repeats or queue pairs"
        check_count(self._count + len(part), "the traffic", fix)
        if len(self._placed) == MAX_PARTS:
            raise InputError(f"the traffic has more than {MAX_PARTS:,} parts: {fix}")
        if part not in self._last_of:
            awaited = part.gates[np.unique(part.gate[part.gate != NONE])].indices
            self._last_of[part] = np.setdiff1d(np.arange(len(part)), awaited)
        self._placed.append(_Placed(part, self._count, after, gap_us))
        self._count += len(part)
        return self._placed[-1].first + self._last_of[part]

    def traffic(self) -> Traffic:
        whole = Traffic.merge([placed.part for placed in self._placed])
        sizes = [len(placed.part) for placed in self._placed]
        waits = np.array([len(placed.after) for placed in self._placed])
        members = np.concatenate([placed.after for placed in self._placed])
        new_gate = np.where(waits > 0, whole.gates.shape[0] + np.cumsum(waits > 0) - 1, NONE)
        # A part's clock starts when it does, so its own start times become gaps.
        opens = whole.gate == NONE
        gap_us = np.repeat([placed.gap_us for placed in self._placed], sizes)
        gap_us = gap_us + np.maximum(whole.start_us, whole.gap_us)
        return replace(
            whole,
            start_us=np.where(opens, 0.0, whole.start_us),
            gap_us=np.where(opens, gap_us, whole.gap_us),
            gate=np.where(opens, np.repeat(new_gate, sizes), whole.gate),
            gates=csr_array(vstack([whole.gates, _gates(members, waits[waits > 0], len(whole))])),
        )


def _gates(members: Messages, sizes: Int[np.ndarray, " gate"], messages: int) -> csr_array:
    bounds = np.concatenate([[0], np.cumsum(sizes)])
    gates = csr_array((np.ones(len(members), bool), members, bounds), (len(sizes), messages))
    gates.sum_duplicates()
    return gates
