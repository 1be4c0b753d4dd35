"""The model's time for each measured collective.

A test's largest sizes run for seconds, and a fit needs hundreds of forecasts. So a forecast has
two parts: the time if only the NICs limit it, in closed form, and what the fabric adds to that,
which is simulated. A long collective is simulated in part, and what was added is scaled up.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from difffabric.control.nic import Nic
from difffabric.errors import InputError
from difffabric.scenario import Scenario
from difffabric.simulation import simulate
from difffabric.traffic.collectives import rank_groups
from difffabric.traffic.compose import sequence
from difffabric.traffic.nccl import Nccl, Plan, plan
from difffabric.traffic.nccl.communicator import Communicator
from difffabric.traffic.nccl.plan import Estimate, Work

LONGEST_SIMULATED_US = 2000.0  # of one collective, on its busiest NIC

Times = Float[np.ndarray, " run"]


class Run(NamedTuple):
    """One collective that was measured."""

    kind: str
    hosts: Int[np.ndarray, "group rank"]
    bytes: float
    time_us: float
    options: tuple[tuple[str, Any], ...] = ()  # of `Nccl`, that it ran with in place of ours


class Forecaster:
    """NCCL's choices do not depend on the unknowns, so each run is planned once."""

    def __init__(self, scenario: Scenario, nccl: Nccl, runs: Sequence[Run]) -> None:
        self.scenario = scenario.replace(fabric=scenario.fabric.replace(schedule=()), limit_us=None)
        fabric = self.scenario.fabric
        keys = [(np.shape(run.hosts), np.asarray(run.hosts).tobytes()) for run in runs]
        comms = {
            key: Communicator.of(rank_groups(run.hosts, fabric), fabric)
            for key, run in dict(zip(keys, runs, strict=True)).items()
        }
        self._options = [dict(run.options) for run in runs]
        own = [nccl.replace(**options) for options in self._options]
        planned = cache(lambda kind, key, bytes, nccl: plan(kind, comms[key], bytes, fabric, nccl))
        self.plans = [
            planned(run.kind, key, run.bytes, options)
            for run, key, options in zip(runs, keys, own, strict=True)
        ]
        lead, beside, *rest = zip(*map(Plan.estimate, self.plans, own), strict=True)
        works = (Work(*np.transpose(each)) for each in (lead, beside))
        self._estimate = Estimate(*works, *map(np.array, rest))  # type: ignore[call-arg]
        self._scale = LONGEST_SIMULATED_US / self._estimate.wire_us.clip(min=LONGEST_SIMULATED_US)
        self._stand_in = self._stand_ins()

    def uncongested_us(self, nic: Nic, nccl: Nccl, scale: Times | float = 1.0) -> Times:
        goodput = nic.efficiency * nic.payload_bytes / (nic.packet_bytes + nic.ack_bytes)
        return self._estimate.time_us(nccl, goodput, nic.startup_us, scale)

    def added_us(self, nic: Nic, nccl: Nccl) -> Times:
        """What queues, shared links and rate cuts add. One communicator's runs go in turn."""
        wire_us, simulated = self._estimate.wire_us, defaultdict(list)
        for run in np.unique(self._stand_in[wire_us > 0]):
            simulated[self.plans[run].comm].append(run)
        short_us = self.uncongested_us(nic, nccl, self._scale)
        added_us = np.zeros(len(wire_us))
        for runs in simulated.values():
            parts = [
                self.plans[run].traffic(nccl.replace(**self._options[run]), self._scale[run])
                for run in runs
            ]
            result = simulate(self.scenario.replace(traffic=sequence(parts), nic=nic))
            if not result.finished:
                raise InputError(f"the tests do not finish on this fabric: {result.status}")
            added_us[runs] = result.collectives()["time_us"].to_numpy() - short_us[runs]
        return added_us[self._stand_in] / self._scale

    def _stand_ins(self) -> Int[np.ndarray, " run"]:
        """Runs that are cut to the same length on the same connections are simulated once."""
        first: dict[tuple, int] = {}
        alike = [
            (p.comm, p.label.kind, p.algorithm, p.protocol, p.channels, scale < 1 or p.label.bytes)
            for p, scale in zip(self.plans, self._scale.tolist(), strict=True)
        ]
        keys = zip(alike, (tuple(each.items()) for each in self._options), strict=True)
        return np.array([first.setdefault(key, run) for run, key in enumerate(keys)])
