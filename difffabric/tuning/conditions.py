"""Conditions around the given one, under which a setting must also be good."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache, partial

import numpy as np

from difffabric.control.nic import Nic
from difffabric.engine.build import on_host
from difffabric.engine.types import Model
from difffabric.errors import InputError
from difffabric.fabric.buffers import set_aside_bytes
from difffabric.scenario import Scenario
from difffabric.traffic.graph import NONE, OWN_QUEUE_PAIR, Traffic

# Fluid senders that start at one instant can stay exactly alike, as real ones never do. A search
# would find a setting that is good only then, and that storms at packet level.
_LEAST_JITTER_US = 1.0


@dataclass(frozen=True)
class Condition:
    """A way in which the fabric may differ from its description. The defaults change nothing."""

    name: str = "as given"
    other_paths: bool = False  # a new ECMP draw, for messages with no given path
    cnp_delay_us: float = 0.0  # CNPs come at least this late
    buffer: float = 1.0  # the share of the shared buffer that is there
    slow_links: float = 0.0  # the share of the uplinks that are slow; of all links, in a star
    slow_to: float = 0.5  # the share of their speed that those keep
    jitter_us: float = 0.0  # each host starts up to this much later
    nic: str | None = None  # another profile's behaviour, with the same packets
    weight: int = 1  # in the mean over conditions
    must_gain: bool = False  # a setting that loses under this condition is refused
    fan_in: int = 1  # each message is split over this many times the queue pairs
    cnp_gap_per_port: bool = False  # a receiver keeps the gap between all its CNPs

    def __post_init__(self) -> None:
        ranges = {
            "cnp_delay_us": (0 <= self.cnp_delay_us <= 500, "from 0 to 500"),
            "buffer": (0 < self.buffer < np.inf, "above 0"),
            "slow_links": (0 <= self.slow_links <= 1, "from 0 to 1"),
            "slow_to": (0.01 <= self.slow_to <= 1, "from 0.01 to 1"),
            "jitter_us": (0 <= self.jitter_us <= 1e6, "from 0 to 1,000,000"),
            "fan_in": (self.fan_in in range(1, 17), "a whole number from 1 to 16"),
            "weight": (self.weight in range(1, 101), "a whole number from 1 to 100"),
        }
        for field, (holds, wanted) in ranges.items():
            if not holds:
                raise InputError(
                    f"a condition's {field} must be {wanted}, not {getattr(self, field)}"
                )
        if self.nic:
            Nic.named(self.nic)

    @property
    def least_speed(self) -> float:
        return self.slow_to if self.slow_links else 1.0

    def scenario(self, scenario: Scenario) -> Scenario:
        """The scenario with this condition's NIC and fan-in, which change a run's program."""
        if self.fan_in > 1:
            scenario = scenario.replace(traffic=_split(scenario.traffic, int(self.fan_in)))
        if not self.nic:
            return scenario
        other = Nic.named(self.nic)
        reactions = {"cnp_gap": other.cnp_gap, **other.behaviours._asdict()}
        return scenario.replace(nic=scenario.nic.replace(**reactions))

    def routed(self, scenario: Scenario, seed: int) -> Scenario:
        """With this seed's ECMP hash, if the condition draws one."""
        draws = self.other_paths and has_choice_of_paths(scenario)
        return _rehashed(scenario, 1 + seed) if draws else scenario

    def model(self, scenario: Scenario, seed: int) -> Model:
        """The scenario's arrays under this condition, but for NIC and fan-in. No shape changes."""
        fabric, random = scenario.fabric, np.random.default_rng(seed)
        model = _on_host(self.routed(scenario, seed))
        network, schedule = model.network, model.schedule

        links = fabric.uplinks if len(fabric.uplinks) else np.arange(len(fabric.ends))
        slow = random.choice(links, int(np.ceil(self.slow_links * len(links))), replace=False)
        share = np.array(network.capacity_share)
        share[:, np.concatenate([2 * slow, 2 * slow + 1])] *= self.slow_to
        buffer_bytes = np.asarray(network.buffer_bytes)
        shared_bytes = (buffer_bytes - set_aside_bytes(fabric).max()).clip(0)
        late_us = np.append(
            random.uniform(0, self.jitter_us, fabric.nodes)[scenario.traffic.src], 0
        )
        nic = scenario.nic
        per_port = self.cnp_gap_per_port or nic.cnp_gap == "port"
        return model._replace(
            network=network.replace(
                capacity_share=share,
                cnp_delay_us=np.maximum(network.cnp_delay_us, self.cnp_delay_us),
                cnp_gap_per_port=np.asarray(per_port, float) if nic.limits_cnps else None,
                buffer_bytes=buffer_bytes - (1 - self.buffer) * shared_bytes,
            ),
            schedule=replace(schedule, start_us=np.asarray(schedule.start_us) + late_us),
            limit_us=np.asarray(model.limit_us) / self.least_speed + self.jitter_us,
        )


_on_host = lru_cache(maxsize=4)(on_host)


@lru_cache(maxsize=4)  # the conditions of a round then share one model
def _rehashed(scenario: Scenario, ecmp_seed: int) -> Scenario:
    return scenario.replace(ecmp_seed=ecmp_seed)


def _split(traffic: Traffic, ways: int) -> Traffic:
    """The same bytes from the same hosts, on more queue pairs, each with its own rate and floor.

    The new messages come last, so that an objective finds the others where they were.
    """
    count, crossing = len(traffic), np.flatnonzero(traffic.crosses)
    origin = np.concatenate([np.arange(count), np.tile(crossing, ways - 1)])
    way = np.repeat(np.arange(ways), [count] + [len(crossing)] * (ways - 1))
    columns = {
        each.name: column[origin]
        for each in fields(traffic)
        if isinstance(column := getattr(traffic, each.name), np.ndarray)
    }
    for name in ("bytes", "window_bytes", "fixed_gbps"):
        columns[name] = columns[name] / np.where(traffic.crosses[origin], ways, 1)
    lasts = columns["queue_pair"] != OWN_QUEUE_PAIR
    columns["queue_pair"] += lasts * way * (traffic.queue_pair.max() + 1)
    return traffic.replace(**columns, gates=traffic.gates[:, origin], ids=None, job_runs=())


def has_choice_of_paths(scenario: Scenario) -> bool:
    """Whether an ECMP hash decides any message's route."""
    traffic = scenario.traffic
    is_free = traffic.crosses & (traffic.path == NONE).all(axis=1)
    return bool(len(scenario.fabric.uplinks) and is_free.any())


def conditions_for(
    scenarios: Sequence[Scenario], wanted: Sequence[Condition] | None
) -> tuple[Condition, ...]:
    """The given condition, and then the user's or the default ones.

    A user may list the given one, to weigh it. Unless it stands alone, it draws ECMP paths anew.
    """
    if wanted is None:
        others = _model_errors(scenarios)
        return Condition(other_paths=True, jitter_us=_LEAST_JITTER_US, weight=len(others)), *others
    listed = [each for each in wanted if replace(each, name="", weight=1) == Condition("")]
    others = [_described(each) for each in wanted if each not in listed]
    given = listed[0] if listed else Condition()
    return replace(given, other_paths=bool(others), jitter_us=_LEAST_JITTER_US), *others


def _model_errors(scenarios: Sequence[Scenario]) -> list[Condition]:
    """Where the model may flatter a setting. A search would find such a place, and dig into it."""
    nics = [each.nic for each in scenarios]
    doubt = partial(Condition, other_paths=True, jitter_us=10, must_gain=True)
    late_us = max(nic.cnp_delay_us for nic in nics) + 4
    if any(nic.behaviours.limits_cnps for nic in nics):
        late_us = max(late_us, 55)  # as has been measured on real NICs
    worse = partial(doubt, cnp_delay_us=late_us, buffer=0.75, slow_links=0.125, slow_to=0.9)
    conditions = [worse(f"a worse fabric and CNPs {late_us:.0f} us late")]
    if any(nic.behaviours.limits_cnps and not nic.cnp_gap for nic in nics):
        conditions.append(doubt("CNP gap per port", cnp_gap_per_port=True))
    return conditions


def _described(condition: Condition) -> Condition:
    if condition.name != Condition.name:
        return condition
    changed = {k: v for k, v in vars(condition).items() if v != getattr(Condition, k)}
    return replace(condition, name=", ".join(f"{key}={value}" for key, value in changed.items()))
