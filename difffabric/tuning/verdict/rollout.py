"""A rollout takes time. Is the fabric safe while only some servers and switches have changed?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float

from difffabric.control.knobs import KNOBS, THRESHOLDS, Knob
from difffabric.control.law import Feedback, PerConnection, RateLaw, stalled_mbps
from difffabric.control.nic import Behaviours
from difffabric.control.setting import Setting
from difffabric.engine.stacking import usual_size
from difffabric.fabric.topology import Fabric
from difffabric.scenario import Scenario
from difffabric.tuning.evaluation.evaluator import Evaluator
from difffabric.tuning.space import regroup

COLUMNS = ["scenario", "order", "stage", "gain", "completion", "paused", "safe"]
# The share of the servers and of the switches that have changed, at each stage before the last.
ORDERS = {
    "switches first": [(0.0, 0.5), (0.0, 1.0), (0.5, 1.0)],
    "NICs first": [(0.5, 0.0), (1.0, 0.0), (1.0, 0.5)],
}
_MOST_LOSS, _MOST_PAUSES = 0.02, 0.1  # beyond today's, in a stage that is safe


class Rates(NamedTuple):
    old: Any
    new: Any
    changed: Bool[Array, " connection"]
    rate_mbps: PerConnection

    @property
    def stalled_mbps(self) -> PerConnection:
        return jnp.where(self.changed, stalled_mbps(self.new), stalled_mbps(self.old))


@dataclass(frozen=True, eq=False)
class HalfDone(RateLaw):
    """Each sender runs `law` under the new setting if its turn has come, and else under `old`."""

    law: RateLaw
    old: Setting
    turn: Float[np.ndarray, " port"]  # from 0 to 1: how much of the rollout comes before it

    independent = True
    knobs = (Knob("rolled_out", "", 0, (0, 1), 0.01, None, "the share of servers changed"),)

    @property
    def smooth(self) -> bool:  # type: ignore[override]
        return self.law.smooth

    def configure(self, setting: Setting, nic: Behaviours) -> Any:
        old, new = (self.law.configure(each, nic) for each in (self.old, setting))
        return old, new, jnp.asarray(self.turn) < setting["rolled_out"]

    def init(self, parameters: Any, line_mbps: PerConnection) -> Rates:
        old, new = (self.law.init(each, line_mbps) for each in parameters[:2])
        return Rates(old, new, jnp.zeros_like(line_mbps, bool), old.rate_mbps)

    def react(self, parameters: Any, state: Rates, feedback: Feedback) -> Rates:
        old = self.law.react(parameters[0], state.old, feedback)
        new = self.law.react(parameters[1], state.new, feedback)
        changed = parameters[2][feedback.nic_port]
        return Rates(old, new, changed, jnp.where(changed, new.rate_mbps, old.rate_mbps))

    def steady_us(self, parameters: Any, state: Rates, line_mbps: Any, sending: Any) -> Any:
        old_us = self.law.steady_us(parameters[0], state.old, line_mbps, sending)
        new_us = self.law.steady_us(parameters[1], state.new, line_mbps, sending)
        return jnp.where(state.changed, new_us, old_us)


def turns(fabric: Fabric) -> Float[np.ndarray, " port"]:
    """Each port's place in a random order of the servers, or of the switches."""
    device, turn = np.array(fabric.device_names)[fabric.port_node], np.zeros(fabric.ports + 1)
    for ports in (np.flatnonzero(fabric.is_nic), np.flatnonzero(fabric.marks)):
        names, index = np.unique(device[ports], return_inverse=True)
        turn[ports] = np.random.default_rng(0).permutation(len(names))[index] / max(len(names), 1)
    return turn


def stages(evaluator: Evaluator, answer: Setting, seeds: int) -> pd.DataFrame:
    """Each stage of both orders beside today, as given. Stages that change nothing are left out."""
    rows = [row for each in evaluator.scenarios for row in _rows(evaluator, each, answer, seeds)]
    return pd.DataFrame(rows, columns=COLUMNS)


def compile_stages(evaluator: Evaluator) -> None:
    """What `stages` will need, by runs that end at once."""
    for scenario in evaluator.scenarios:
        _half_done(evaluator, scenario).compile_runs()


def _half_done(evaluator: Evaluator, scenario: Scenario) -> Evaluator:
    today, turn = regroup(scenario.setting, [scenario], "fabric"), turns(scenario.fabric)
    law = HalfDone(evaluator.law, today, np.pad(turn, (0, usual_size(len(turn)) - len(turn))))
    return Evaluator([scenario], None, evaluator.objective, [], mode=law, grouped=True)


def _rows(evaluator: Evaluator, scenario: Scenario, answer: Setting, seeds: int) -> Iterator[tuple]:
    fabric, today, turn = scenario.fabric, scenario.setting, turns(scenario.fabric)
    if not fabric.marks.any():
        return
    old, new = (regroup(each, [scenario], "port") for each in (today, answer))
    nic_knobs = [name for name in KNOBS if name not in THRESHOLDS]
    has_nics = any(old[name] != new[name] for name in nic_knobs)
    has_switches = not all(np.allclose(old[name], new[name]) for name in THRESHOLDS)
    several_switches = turn[:-1][fabric.marks].any()
    orders = {
        order: [
            (nics, switches)
            for nics, switches in shares
            if (has_nics or not nics) and (has_switches or not switches)
            if (nics, switches) != (has_nics, has_switches)
            and (switches != 0.5 or several_switches)
        ]
        for order, shares in ORDERS.items()
    }
    if not (wanted := [(order, stage) for order, own in orders.items() for stage in own]):
        return
    port_of = {name: port for port, name in enumerate(fabric.port_names)}
    turn_of_group = turn[[port_of[group] for group in new.groups]]

    def setting(nics: float, switches: float) -> Setting:
        mixed = {k: np.where(turn_of_group < switches, new[k], old[k]) for k in THRESHOLDS}
        return replace((new if nics else old).replace(**mixed), own={"rolled_out": np.array(nics)})

    mixed = _half_done(evaluator, scenario)
    scores = mixed.compare([setting(*stage) for _, stage in wanted], mixed.draws(seeds))
    evaluator.runs += mixed.runs
    columns = [evaluator.objective.names.index(name) for name in ("completion_us", "paused_us")]
    losses = evaluator.objective.losses(scores.figures.mean(axis=1))[:, 0, columns]
    for index, (order, stage) in enumerate(wanted, start=1):
        gain, (completion, paused) = scores.gain(index).mean, np.expm1(losses[index] - losses[0])
        no_worse = max(-gain, completion) <= _MOST_LOSS and paused <= _MOST_PAUSES
        safe = bool(no_worse and scores.finished[index].all())
        yield scenario.name, order, _named(*stage), gain, completion, paused, safe


def _named(nics: float, switches: float) -> str:
    words = {0.5: "half the", 1.0: "all"}
    parts = {"NICs": nics, "switches": switches}
    return " and ".join(f"{words[share]} {what}" for what, share in parts.items() if share)


def advice(table: pd.DataFrame) -> Iterator[str]:
    """An order that is safe throughout, or else the one whose worst stage loses least."""
    if not len(table):
        return
    order, own = max(
        table.groupby("order"), key=lambda each: (each[1]["safe"].all(), each[1]["gain"].min())
    )
    first = f"Roll it out {order}. " * (table["order"].nunique() > 1)
    if own["safe"].all():
        yield (
            f"{first}It is safe half done: no stage on the way loses over {_MOST_LOSS:.0%}, "
            f"or pauses {_MOST_PAUSES:.0%} longer than today."
        )
        return
    worst = own[~own["safe"]].nsmallest(1, "gain").iloc[0]
    yield (
        f"{first}It is not safe half done: with {worst['stage']} changed, completion is "
        f"{worst['completion']:+.1%} and pauses {worst['paused']:+.0%} on today's, and the "
        f"objective gains {worst['gain']:.1%}. Make the whole change between two jobs."
    )
