"""Spells of PFC pauses, each traced back to the port where it began.

A port is paused because its bytes wait in the next switch. They wait mostly in one queue there,
whose port may be paused in turn. The chain ends at a port that is not paused: the root.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from difffabric.diagnosis.causes import Cause
from difffabric.diagnosis.paths import PerPort
from difffabric.diagnosis.record import Load, Record

_MOST_WINDOWS = 400
_GAP_WINDOWS = 3  # pauses of one root that are further apart are two spells
_PAUSED = 0.02  # of a window: a port that is paused for less passes no pause on


@dataclass(frozen=True)
class Spell:
    root: int
    cause: Cause
    start_us: float
    end_us: float
    jobs: Float[np.ndarray, " job"]  # each one's share of the load on the root
    tree: dict[tuple[int, int], float]  # time paused, by port and the port that it waited for

    @property
    def paused_us(self) -> float:
        return sum(self.tree.values())


def waits_for(load: Load, queue_kb: PerPort, paused: PerPort) -> Int[np.ndarray, " port"]:
    """For each paused port, the next port in whose queue most of its bytes are; itself if none."""
    fabric, hops, shares = load.record.fabric, load.paths.hops, load.paths.shares
    offered = np.repeat(load.offered_gbps, hops.shape[1] - 1)
    steps = hops[:, :-1].ravel(), hops[:, 1:].ravel()
    onward = csr_array((offered, steps), (shares.shape[0], shares.shape[0]))
    kb_per_gbps = queue_kb / load.paths.by_port(load.offered_gbps).clip(1e-9)
    waiting, queued = np.flatnonzero(paused), np.flatnonzero(queue_kb)
    held = (shares[:, waiting].T @ onward @ shares[:, queued]).tocoo()
    here, there = waiting[held.row], queued[held.col]
    order = np.argsort(held.data * kb_per_gbps[there])
    order = order[(fabric.port_peer[here] == fabric.port_node[there])[order]]
    following = np.arange(len(queue_kb))
    following[here[order]] = there[order]  # the largest is written last
    return following


def root_of(port: int, following: Int[np.ndarray, " port"], paused: PerPort) -> int:
    """In a deadlock's circle, the root is the circle's first port."""
    trail = [port]
    while (port := int(following[port])) not in trail:
        if paused[port] < _PAUSED:
            return port
        trail.append(port)
    return min(trail[trail.index(port) :])


@dataclass
class _Growing:
    start_us: float
    last_row: int
    causes: dict[Cause, float]
    jobs: np.ndarray
    tree: dict[tuple[int, int], float]


def spells(record: Record) -> list[Spell]:
    """Longest first."""
    width = -(-record.rows // _MOST_WINDOWS)
    found: dict[int, list[_Growing]] = defaultdict(list)
    for first in range(0, record.rows, width):
        rows = record.paused[first : first + width]
        if not rows.any():
            continue
        load = record.load(first * record.row_us, (first + len(rows)) * record.row_us)
        paused = rows.mean(axis=0)
        following = waits_for(load, record.queue_kb[first : first + width].max(axis=0), paused)
        by_root = defaultdict(list)
        for port in np.flatnonzero(paused).tolist():
            by_root[root_of(port, following, paused)].append(port)
        for root, ports in by_root.items():
            began, ended = (first + np.flatnonzero(rows[:, ports].any(axis=1))[[0, -1]]).tolist()
            if not found[root] or began - found[root][-1].last_row > _GAP_WINDOWS * width:
                # A row may begin before the messages that fill the root do.
                filling = record.start_us[load.messages[load.through(root) > 0]]
                start_us = max(began * record.row_us, min(filling, default=0))
                jobs = np.zeros(len(record.traffic.job_names))
                found[root].append(
                    _Growing(start_us, ended, defaultdict(float), jobs, defaultdict(float))
                )
            spell, paused_us = found[root][-1], paused[ports] * len(rows) * record.row_us
            spell.last_row = ended
            spell.causes[load.cause(root)] += paused_us.sum()
            spell.jobs += paused_us.sum() * load.jobs_through(root)
            for port, us in zip(ports, paused_us.tolist(), strict=True):
                spell.tree[port, int(following[port])] += us
    done = [
        Spell(
            root=root,
            cause=Counter(each.causes).most_common(1)[0][0],
            start_us=each.start_us,
            end_us=(each.last_row + 1) * record.row_us,
            jobs=each.jobs / max(each.jobs.sum(), 1e-9),
            tree=dict(each.tree),
        )
        for root, growing in found.items()
        for each in growing
    ]
    return sorted(done, key=lambda spell: -spell.paused_us)
