"""Where each job's time went: along its critical path, at evenly spaced moments.

At each moment the message on that path is paused, or out of window, or held back though its
bottleneck has room, or sent at its fair share of that bottleneck. Each has a port to blame.
Time that the job's own bytes and wires need is no delay, and is counted apart.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from difffabric.diagnosis.causes import Cause
from difffabric.diagnosis.jobs import Job
from difffabric.diagnosis.pauses import root_of, waits_for
from difffabric.diagnosis.record import SLOW, Load, Record

_FULL = 0.95  # a port that sends this share of the time has no room
_LONG_US = 10  # a link with this delay, of 2 km, is a long one
_NEEDED = 0.1  # of a message's time: a smaller need is no cause


class Delay(NamedTuple):
    """Time that can be won."""

    job: str
    message: int
    at_us: float
    us: float
    cause: Cause
    port: int
    root: int | None  # of the pause that it was lost in, if any
    jobs: Float[np.ndarray, " job"]  # each one's share of the load on the port


class Need(NamedTuple):
    """Time that no setting and no order of the senders wins."""

    job: str
    message: int
    us: float
    extra_us: float  # the part of it that the cause adds
    cause: Cause
    port: int


def critical_path(record: Record, job: Job) -> Int[np.ndarray, " message"]:
    """The job's last message, the last that it waited for, and so on back; earliest first."""
    traffic, finish_us = record.traffic, record.finish_us
    begun = job.messages[record.start_us[job.messages] < record.end_us]
    begun = begun if len(begun) else job.messages
    path = [int(begun[::-1][finish_us[begun][::-1].argmax()])]
    while len(awaited := traffic.after(path[-1])):
        last = int(awaited[finish_us[awaited].argmax()])
        on_its_own_clock = finish_us[last] + traffic.gap_us[path[-1]] < traffic.start_us[path[-1]]
        if on_its_own_clock or traffic.job[last] != traffic.job[path[-1]]:
            break
        path.append(last)
    return np.array(path[::-1])


def account(record: Record, job: Job, moments: int) -> tuple[list[Delay], list[Need]]:
    """The delays add up to no more than its messages took beyond their needs on healthy links."""
    path = critical_path(record, job)
    path = path[record.traffic.crosses[path]]
    delays, needs = list[Delay](), [*_long_wires(record, job, path)]
    took_us, healthy_us = record.finish_us[path] - record.start_us[path], _healthy_us(record, path)
    path, took_us, healthy_us = (each[took_us > healthy_us] for each in (path, took_us, healthy_us))
    if not len(path):
        return delays, needs
    ends_us, each_us = np.cumsum(took_us), took_us.sum() / moments
    clock_us = (np.arange(moments) + 0.5) * each_us
    places = np.searchsorted(ends_us, clock_us)
    for place in np.unique(places):
        message = int(path[place])
        times_us = record.finish_us[message] - (ends_us[place] - clock_us[places == place])
        stands_for = each_us * len(times_us) / took_us[place]
        port, alone_us, sending_us, receiving_us = _on_host_links(record, job, message)
        if (extra_us := receiving_us - sending_us) > _NEEDED * took_us[place]:
            both_us = stands_for * receiving_us, stands_for * extra_us
            needs.append(Need(job.name, message, *both_us, Cause.INCAST, port))
        least_us = healthy_us[place] + max(sending_us, receiving_us) - alone_us
        most_us = stands_for * max(took_us[place] - least_us, 0)
        own = [d for at_us in times_us for d in _at(record, job, message, at_us, each_us)]
        scale = min(most_us / max(sum(delay.us for delay in own), 1e-9), 1)
        delays += [delay._replace(us=scale * delay.us) for delay in own if scale]
    return delays, needs


def _long_wires(record: Record, job: Job, messages: np.ndarray) -> Iterator[Need]:
    """Each message ends a round trip after its last byte has left."""
    paths, delay_us = record.routing.paths(0).of(messages), record.fabric.port_delay_us
    is_far = (paths.over_ports(np.maximum, np.append(delay_us, 0)) >= _LONG_US).any(axis=1)
    if (us := record.round_trip_us(paths) @ (is_far & record.finished[messages])) > 0:
        ports = paths.ports(far := int(is_far.argmax()))
        port = int(ports[delay_us[ports].argmax()])
        yield Need(job.name, int(messages[far]), float(us), float(us), Cause.DISTANCE, port)


def _healthy_us(record: Record, messages: np.ndarray) -> np.ndarray:
    """`ideal_us`, were no link rated below the usual speed. An unfinished message has none."""
    paths = record.routing.paths(0).of(messages)
    rated = np.append(record.fabric.port_gbps * record.scenario.nic.efficiency, np.inf)
    rated_us, usual_us = (
        record.wire_us(record.traffic.bytes[messages], paths.over_ports(np.add, gbps).min(axis=1))
        for gbps in (rated, record.usual_gbps)
    )
    sending_us = np.maximum(usual_us, record.traffic.paced_us[messages])
    return np.where(record.finished[messages], record.ideal_us[messages] - rated_us + sending_us, 0)


def _on_host_links(record: Record, job: Job, message: int) -> tuple[int, float, float, float]:
    """The port to the message's receiver, and the time that the message alone needs on the hosts'
    links; then that of all its job's bytes that its sender sent, and its receiver got, meanwhile.
    """
    traffic, start_us, finish_us = record.traffic, record.start_us, record.finish_us
    own = job.messages
    own = own[
        (traffic.src[own] == traffic.src[message]) | (traffic.dst[own] == traffic.dst[message])
    ]
    first_us, last_us = np.clip(
        [start_us[own], finish_us[own]], start_us[message], finish_us[message]
    )
    meanwhile = (last_us - first_us) / (finish_us[own] - start_us[own]).clip(1e-9)
    paths = record.routing.paths(record.routing.change(start_us[message])).of(own)
    ports = paths.ports(int(np.searchsorted(own, message)))[[0, -1]]
    sending_us, receiving_us = (
        record.wire_us(paths.by_port(meanwhile * traffic.bytes[own]), record.usual_gbps)[ports]
    ).clip(max=finish_us[message] - start_us[message])
    alone_us = record.wire_us(traffic.bytes[message], record.usual_gbps[ports].min())
    return int(ports[1]), alone_us, max(sending_us, alone_us), receiving_us


def _at(record: Record, job: Job, message: int, at_us: float, span_us: float) -> list[Delay]:
    every, row, own = record.load(at_us, at_us), record.row(at_us), record.classes[message]
    load, beside_others = every.in_class(own)
    flow = int(np.searchsorted(load.messages, message))
    path, (bottleneck, fair_gbps) = load.paths.of(np.array([flow])), load.fair_share(flow)
    contested, left_gbps = bottleneck, fair_gbps
    if beside_others is not load:
        contested, left_gbps = beside_others.fair_share(flow)
    ports, own_pauses = path.ports(0), record.paused[row] * record.pause_shares[own]
    offered_gbps = min(load.offered_gbps[flow], path.over_ports(np.add, record.usual_gbps).min())
    # A row is a mean, and the message may have been in flight for only a part of it.
    ends_us = np.clip([record.start_us[message], record.finish_us[message]], *_span_us(record, row))
    covered = max(np.ptp(ends_us) / record.row_us, 1e-3)
    paused = min(path.mean(own_pauses).max() / covered, 1)
    waiting = 0.0
    if 0 < (window_bytes := record.traffic.window_bytes[message]) < record.traffic.bytes[message]:
        window_us = record.wire_us(window_bytes, min(fair_gbps, offered_gbps))
        waiting = (1 - paused) * max(1 - window_us / max(record.round_trip_us(path)[0], 1e-9), 0)
    busy = record.gbps[row, contested] / load.capacity_gbps[contested] / covered
    idle = max(1 - busy / _FULL - paused - waiting, 0)
    sending = 1 - paused - waiting - idle

    longest = int(ports[record.fabric.port_delay_us[ports].argmax()])
    shares: list[tuple[float, Cause, int, int | None]] = [
        (waiting, Cause.SMALL_WINDOW, longest, None)
    ]
    if paused:
        following = waits_for(load, record.queue_kb[row], own_pauses)
        most_paused = int(ports[own_pauses[ports].argmax()])
        cause = load.cause(root := root_of(most_paused, following, own_pauses))
        blamed = load.slowness(root)[0] if cause == Cause.SLOW_LINK else root
        shares.append((paused, cause, blamed, root))
    if (dropped := record.dropped_bytes[own, ports]).any():
        timed_out, resent = idle * record.is_silent(row, ports[0]), record.wasted[own, bottleneck]
        shares.append(
            (timed_out + sending * resent, Cause.LOSS, int(ports[dropped.argmax()]), None)
        )
        idle, sending = idle - timed_out, sending * (1 - resent)
    if record.is_slowed[message] and (signals := record.signals[own, ports]).any():
        shares.append((idle, Cause.SLOW_RECOVERY, int(ports[signals.argmax()]), None))
    taken = 1 - min(left_gbps / min(fair_gbps, offered_gbps), 1)
    shares.append((sending * taken, Cause.OTHER_CLASS, contested, None))
    sending *= 1 - taken
    slow_port, slowness = load.slowness(bottleneck)
    healthy_gbps = min(fair_gbps * (slowness if slowness > 1 / SLOW else 1), offered_gbps)
    slow, shared = (healthy_gbps - fair_gbps) / offered_gbps, 1 - healthy_gbps / offered_gbps
    # As factors of the time, so that neither takes the other's part.
    lost, factors = sending * (slow + shared), -np.log([1 - slow / (1 - shared), 1 - shared])
    if factors.sum() > 1e-6:
        by_slowness, by_sharing = lost * factors / factors.sum()
        shares.append((by_slowness, load.cause_of_slowness(slow_port), slow_port, None))
        shares.append((by_sharing, load.cause_of_sharing(bottleneck), bottleneck, None))
    delays = []
    for share, cause, port, paused_by in shares:
        if cause == Cause.INCAST and port in ports:
            share *= _of_other_jobs(load, flow, port)
        if share > 1e-4:
            blamed_load = every.without_class(own) if cause == Cause.OTHER_CLASS else load
            jobs = blamed_load.jobs_through(port if port in ports else paused_by or bottleneck)
            delays.append(
                Delay(job.name, message, at_us, span_us * share, cause, port, paused_by, jobs)
            )
    return delays


def _of_other_jobs(load: Load, flow: int, port: int) -> float:
    """Their share of what the flow meets at a port. Its own job's bytes must pass there anyway."""
    met, job = load.through(port), load.record.traffic.job[load.messages]
    return float(met[job != job[flow]].sum() / max(met.sum() - met[flow], 1e-9))


def _span_us(record: Record, row: int) -> tuple[float, float]:
    return row * record.row_us, (row + 1) * record.row_us
