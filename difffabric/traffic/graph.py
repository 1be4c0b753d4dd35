"""The message graph, which every kind of traffic becomes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy.sparse import block_diag, csr_array

from difffabric.errors import InputError, unknown
from difffabric.fabric.buffers import BYTES_PER_US_PER_GBPS
from difffabric.fabric.classes import ONE_CLASS, TrafficClass, class_name, priority_name
from difffabric.fabric.topology import Fabric

MAX_MESSAGES = 20_000_000
NONE = -1  # no gate, no collective, no given path
OWN_QUEUE_PAIR = -1  # the message opens a queue pair of its own, whatever the NIC profile
_BOUNDS = {"window_bytes": "windows", "fixed_gbps": "rates"}


@dataclass(frozen=True)
class Collective:
    """What bus bandwidth needs to know of a collective. `bytes` is one rank's whole buffer."""

    name: str
    kind: str
    ranks: int
    bytes: float

    @property
    def bus_bytes(self) -> float:
        """The bytes that nccl-tests divides by the time to get bus bandwidth."""
        if self.kind in ("broadcast", "reduce", "send-receive", "send"):
            return self.bytes
        share = (self.ranks - 1) / self.ranks
        return self.bytes * (2 * share if self.kind == "all-reduce" else share)


@dataclass(frozen=True, eq=False, kw_only=True)
class Traffic:
    """A message starts at max(`start_us`, the last finish that it waits for + `gap_us`).

    What it waits for is a gate: a set of messages, which many waiters can share. A message from
    a host to itself crosses no link and finishes as it starts, so it can stand for computation
    (its gap) or for a barrier.
    """

    src: Int[np.ndarray, " message"]
    dst: Int[np.ndarray, " message"]
    bytes: Float[np.ndarray, " message"]
    start_us: Float[np.ndarray, " message"]
    gap_us: Float[np.ndarray, " message"]
    gate: Int[np.ndarray, " message"]  # a row of `gates`, or NONE
    gates: csr_array  # [gate, message]: true where the gate waits for the message
    queue_pair: Int[np.ndarray, " message"]  # which of its pair's queue pairs carries it
    path: Int[np.ndarray, "message switch"]  # padded with NONE; a row of NONE leaves it to ECMP
    ack_path: Int[np.ndarray, "message switch"]
    # The most unacknowledged payload that its queue pair may have while it is sent; 0 for no bound.
    window_bytes: Float[np.ndarray, " message"]
    # The payload rate at which it is sent whatever the rate law says; 0 leaves it to the law.
    fixed_gbps: Float[np.ndarray, " message"]
    collective: Int[np.ndarray, " message"]  # an index into `collectives`, or NONE

    # Labels, which traffic may lack.
    collectives: tuple[Collective, ...] = ()
    ids: tuple[str, ...] | None = None  # the input's own names for the messages
    job_runs: tuple[tuple[str, int], ...] = ()  # the name and length of each job's run of messages
    classes: np.ndarray | None = None  # each one's class by name, or "" for the fabric's first

    @classmethod
    def of(
        cls,
        src: ArrayLike,
        dst: ArrayLike,
        bytes: ArrayLike,
        *,
        start_us: ArrayLike = 0.0,
        gap_us: ArrayLike = 0.0,
        after: Iterable[Iterable[int]] = (),
        queue_pair: ArrayLike = 0,
        path: Sequence[Sequence[int]] = (),
        ack_path: Sequence[Sequence[int]] = (),
        ids: Sequence[str] | None = None,
        window_bytes: ArrayLike = 0.0,
        fixed_gbps: ArrayLike = 0.0,
    ) -> Self:
        """Messages from columns, which broadcast. `after` lists, for each, those it waits for."""
        columns = _columns(src=src, dst=dst, bytes=bytes, start_us=start_us, gap_us=gap_us)
        count = len(columns[0])
        gate, gates = _gates_of(after, count)
        return cls(
            src=columns[0].astype(int),
            dst=columns[1].astype(int),
            bytes=columns[2].astype(float),
            start_us=columns[3].astype(float),
            gap_us=columns[4].astype(float),
            gate=gate,
            gates=gates,
            queue_pair=np.broadcast_to(queue_pair, count).astype(int),
            path=_padded(path, count),
            ack_path=_padded(ack_path, count),
            collective=np.full(count, NONE),
            ids=None if ids is None else tuple(ids),
            window_bytes=np.asarray(window_bytes, float),
            fixed_gbps=np.asarray(fixed_gbps, float),
        )

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """The parts side by side on one fabric, their messages in the order given."""
        if not parts:
            raise InputError("there is no traffic")
        if len(parts) == 1:
            return parts[0]

        def joined(column: str) -> np.ndarray:
            return np.concatenate([getattr(part, column) for part in parts])

        def renumbered(column: str, sizes: list[int]) -> np.ndarray:
            offset = np.repeat(np.cumsum([0, *sizes[:-1]]), [len(part) for part in parts])
            return np.where(joined(column) == NONE, NONE, joined(column) + offset)

        def widened(column: str) -> np.ndarray:
            paths = [getattr(part, column) for part in parts]
            width = max(each.shape[1] for each in paths)
            pads = [((0, 0), (0, width - each.shape[1])) for each in paths]
            return np.concatenate(
                [np.pad(p, pad, constant_values=NONE) for p, pad in zip(paths, pads, strict=True)]
            )

        plain = ("src", "dst", "bytes", "start_us", "gap_us", "queue_pair", *_BOUNDS)
        ids = (f"{n}:{part.name(i)}" for n, part in enumerate(parts) for i in range(len(part)))
        return cls(
            **{column: joined(column) for column in plain},
            gate=renumbered("gate", [part.gates.shape[0] for part in parts]),
            gates=csr_array(block_diag([part.gates for part in parts])),
            path=widened("path"),
            ack_path=widened("ack_path"),
            collective=renumbered("collective", [len(part.collectives) for part in parts]),
            collectives=tuple(each for part in parts for each in part.collectives),
            ids=tuple(ids) if any(part.ids for part in parts) else None,
            job_runs=tuple(run for part in parts for run in part.job_runs or [("", len(part))])
            * any(part.job_runs for part in parts),
            classes=_joined_classes(parts),
        )

    def __post_init__(self) -> None:
        if not 0 < len(self) <= MAX_MESSAGES:
            raise InputError(f"traffic needs 1 to {MAX_MESSAGES:,} messages, not {len(self):,}")
        for column, what in _BOUNDS.items():
            given = np.ravel(getattr(self, column))
            if np.shape(getattr(self, column)) != (len(self),):  # one value serves every message
                if np.ptp(given):
                    raise InputError(f"there are {len(given):,} {what} for {len(self):,} messages")
                vars(self)[column] = np.full(len(self), float(given[0]))
        for column in ("bytes", "start_us", "gap_us", *_BOUNDS):
            values = getattr(self, column)
            bad = ~(np.isfinite(values) & (values >= 0))
            if bad.any():
                at = int(bad.argmax())
                raise InputError(
                    f"message {self.name(at)} has {column} = {values[at]:g}; it must be 0 or more"
                )

    def __len__(self) -> int:
        return len(self.src)

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def name(self, message: int) -> str:
        return str(message) if self.ids is None else self.ids[message]

    def named(self, name: str) -> Self:
        """The same messages as one job, which tables and pictures show under this name."""
        return self.replace(job_runs=((name, len(self)),))

    def in_class(self, name: str, chosen: ArrayLike = True) -> Self:
        """With all its messages, or the `chosen` ones, in this one of the fabric's classes."""
        classes = np.full(len(self), "", object) if self.classes is None else self.classes.copy()
        classes[np.broadcast_to(chosen, len(self))] = class_name(name)
        return self.replace(classes=classes)

    def with_its_priorities(self, fabric: Fabric) -> Fabric:
        """A fabric that names no classes gets one for each priority that the traffic names."""
        if self.classes is None or fabric.classes != ONE_CLASS:
            return fabric
        names = set(pd.unique(self.classes))
        used = [each for each in (3, 0, 1, 2, 4, 5, 6, 7) if priority_name(each) in names]
        classes = tuple(TrafficClass(priority_name(each), priority=each) for each in used)
        return fabric.replace(classes=classes) if classes else fabric

    def by_priority(self, priorities: Int[np.ndarray, " message"], fabric: Fabric | None) -> Self:
        """One priority alone, which no class of the fabric has, leaves it in the first."""
        used = np.unique(priorities).tolist()
        if len(used) == 1 and not (fabric and used[0] in [c.priority for c in fabric.classes[1:]]):
            return self
        if not 0 <= used[0] <= used[-1] <= 7:
            raise InputError(f"a priority is one of 0 to 7, not {max(used, key=abs)}")
        return self.replace(classes=np.array([*map(priority_name, range(8))], object)[priorities])

    def class_on(self, fabric: Fabric) -> Int[np.ndarray, " message"]:
        """Each message's index in the fabric's classes."""
        if self.classes is None:
            return np.zeros(len(self), int)
        codes, names = pd.factorize(self.classes)
        known = {"": 0}
        for place, each in enumerate(fabric.classes):
            known |= {} if each.priority is None else {priority_name(each.priority): place}
            known[each.name] = place
        if strays := [name for name in names if name not in known]:
            raise unknown("class", strays[0], fabric.class_names)
        return np.array([known[name] for name in names])[codes]

    @cached_property
    def job_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name or "traffic" for name, _ in self.job_runs or [("", 0)]))

    @cached_property
    def job(self) -> Int[np.ndarray, " message"]:
        """Each message's index in `job_names`."""
        if len(self.job_names) == 1:
            return np.zeros(len(self), int)
        names, counts = zip(*self.job_runs, strict=True)
        if sum(counts) != len(self):
            raise InputError("the messages changed after their jobs were named; name them last")
        index = {name: place for place, name in enumerate(self.job_names)}
        return np.repeat([index[name or "traffic"] for name in names], counts)

    def after(self, message: int) -> Int[np.ndarray, " waited"]:
        """The messages that this one waits for."""
        gate = self.gate[message]
        if gate == NONE:
            return np.zeros(0, dtype=int)
        return self.gates.indices[self.gates.indptr[gate] : self.gates.indptr[gate + 1]]

    def check_hosts(self, fabric: Fabric) -> None:
        for end in (self.src, self.dst):
            strays = np.flatnonzero(~np.isin(end, fabric.hosts))
            if len(strays):
                raise InputError(
                    f"message {self.name(strays[0])} names node {end[strays[0]]}, "
                    f"which is none of the fabric's {len(fabric.hosts):,} hosts"
                )

    @property
    def crosses(self) -> Bool[np.ndarray, " message"]:
        """The messages that cross a link."""
        return self.src != self.dst

    @property
    def paced_us(self) -> Float[np.ndarray, " message"]:
        """How long a message of a fixed rate takes to send; 0 for any other."""
        gbps = np.where(self.crosses & (self.fixed_gbps > 0), self.fixed_gbps, np.inf)
        return self.bytes / (gbps * BYTES_PER_US_PER_GBPS)

    @property
    def has_dependencies(self) -> bool:
        return bool((self.gate != NONE).any())

    @property
    def has_paths(self) -> bool:
        return bool((self.path != NONE).any())

    @cached_property
    def generations(self) -> list[Int[np.ndarray, " message"]]:
        """The messages in layers, each of which waits only for earlier layers."""
        gated = np.flatnonzero(self.gate != NONE)
        waiters = csr_array(
            (np.ones(len(gated), bool), (self.gate[gated], gated)), self.gates.shape
        )
        feeds, missing = self.gates.T.tocsr(), np.diff(self.gates.indptr)
        layer = np.union1d(np.flatnonzero(self.gate == NONE), waiters[missing == 0].indices)
        layers, placed = [], np.zeros(len(self), bool)
        while len(layer):
            layers.append(layer)
            placed[layer] = True
            fed, counts = np.unique(_entries(feeds, layer)[1], return_counts=True)
            missing[fed] -= counts
            layer = np.sort(_entries(waiters, fed[missing[fed] == 0])[1])
        if not placed.all():
            raise InputError(f"messages wait for each other in a circle: {self._circle(placed)}")
        return layers

    def earliest_start_us(
        self, duration_us: Float[np.ndarray, " message"]
    ) -> Float[np.ndarray, " message"]:
        """When each message would start if they took these times."""
        feeds = self.gates.T.tocsr()
        opens_us = np.zeros(self.gates.shape[0] + 1)  # NONE indexes the last, which stays 0
        start_us = np.zeros(len(self))
        for layer in self.generations:
            ready_us = opens_us[self.gate[layer]] + self.gap_us[layer]
            start_us[layer] = np.maximum(self.start_us[layer], ready_us)
            message, gate = _entries(feeds, layer)
            np.maximum.at(opens_us, gate, start_us[message] + duration_us[message])
        return start_us

    def _circle(self, placed: np.ndarray) -> str:
        trail: dict[int, int] = {}
        message = int(placed.argmin())
        while message not in trail:
            trail[message] = len(trail)
            message = next(int(each) for each in self.after(message) if not placed[each])
        circle = [*list(trail)[trail[message] :][:8], message]
        return " waits for ".join(map(self.name, circle))

    def __repr__(self) -> str:
        hosts = len(np.union1d(self.src, self.dst))
        return f"Traffic({len(self):,} messages, {self.bytes.sum() / 1e6:,.1f} MB, {hosts:,} hosts)"


def _joined_classes(parts: Sequence[Traffic]) -> np.ndarray | None:
    if all(part.classes is None for part in parts):
        return None
    named = (part.in_class("") if part.classes is None else part for part in parts)
    return np.concatenate([np.asarray(part.classes) for part in named])


def _columns(**given: ArrayLike) -> Sequence[np.ndarray]:
    columns = {name: np.atleast_1d(column) for name, column in given.items()}
    for name, column in columns.items():
        if column.dtype.kind in "US":
            raise InputError(f"{name} takes plain numbers in Python, not text")
        if name in ("src", "dst") and (column % 1).any():
            raise InputError(f"{name} must hold whole host ids")
    if len({len(column) for column in columns.values()} - {1}) > 1:
        lengths = ", ".join(f"{name} {len(column):,}" for name, column in columns.items())
        raise InputError(f"each column needs one entry, or one for every message: {lengths}")
    return np.broadcast_arrays(*columns.values())


def _gates_of(after: Iterable[Iterable[int]], count: int) -> tuple[np.ndarray, csr_array]:
    """One gate for each distinct set of awaited messages."""
    rows: dict[tuple[int, ...], int] = {}
    sets = [tuple(sorted(set(each))) for each in after] or [()] * count
    if len(sets) != count:
        raise InputError(f"`after` has {len(sets):,} entries for {count:,} messages")
    gate = np.array([rows.setdefault(each, len(rows)) if each else NONE for each in sets], int)
    members = np.array([message for row in rows for message in row], int)
    stray = members[(members < 0) | (members >= count)]
    if len(stray):
        raise InputError(f"a message waits for message {stray[0]}, which does not exist")
    bounds = np.cumsum([0, *map(len, rows)])
    return gate, csr_array((np.ones(len(members), bool), members, bounds), (len(rows), count))


def _padded(paths: Sequence[Sequence[int]], count: int) -> np.ndarray:
    if len(paths) not in (0, count):
        raise InputError(f"there are {len(paths):,} paths for {count:,} messages")
    table = np.full((count, max(map(len, paths), default=0)), NONE)
    for row, path in enumerate(paths):
        table[row, : len(path)] = path
    return table


def _entries(matrix: csr_array, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Row and column of these rows' entries. SciPy's indexing is too slow to do for each layer."""
    ends = matrix.indptr[rows + 1]
    counts = ends - matrix.indptr[rows]
    places = (ends - counts.cumsum()).repeat(counts) + np.arange(counts.sum())
    return rows.repeat(counts), matrix.indices[places]
