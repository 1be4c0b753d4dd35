"""A rollout takes time. Is the fabric safe while only some servers and switches have changed?

NICs and switches hold their knobs by port, so a half-done rollout is one more setting.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from difffabric.control.knobs import KNOBS, THRESHOLDS, is_weight
from difffabric.control.setting import Setting
from difffabric.fabric.topology import Fabric
from difffabric.tuning.evaluation import Draw, evaluate, for_engine
from difffabric.tuning.objectives import COMPLETION, FIGURES
from difffabric.tuning.problem import Problem

COLUMNS = ["scenario", "order", "stage", "half", "gain", "completion", "paused", "safe"]
MOST_LOSS, MOST_PAUSES = 0.02, 0.1  # beyond today's, in a stage that is safe
# The share of the servers and of the switches that have changed, at each stage before the last.
_ORDERS = {
    "switches first": [(0.0, 0.5), (0.0, 1.0), (0.5, 1.0)],
    "NICs first": [(0.5, 0.0), (1.0, 0.0), (1.0, 0.5)],
}
_NIC_KNOBS = [name for name in KNOBS if name not in THRESHOLDS]

Ports = Bool[np.ndarray, " port"]


def stages(problem: Problem, answer: Setting, draws: Sequence[Draw]) -> pd.DataFrame:
    """Each stage of both orders beside today, on its worst half. Stages that change nothing, or
    everything, are left out.
    """
    rows = [
        row
        for case in problem.given
        for row in _rows(problem, answer, [each for each in draws if each.case == case])
    ]
    table = pd.DataFrame(rows, columns=COLUMNS)
    worst_first = table.sort_values(["safe", "gain"], kind="stable")
    return worst_first.drop_duplicates(COLUMNS[:3]).sort_index(ignore_index=True)


def half_done(old: Setting, new: Setting, nics: Ports, switches: Ports) -> Setting:
    """With the new values at these ports. Both settings are as the engine takes them."""
    changed = dict.fromkeys((*_NIC_KNOBS, *old.own), nics)
    changed |= dict.fromkeys((*THRESHOLDS, *old.of_classes), switches)
    values = {k: np.where(np.append(at, False), new[k], old[k]) for k, at in changed.items()}
    # A class has one weight, which changes with the first switch.
    weights = {k: (new if switches.any() else old)[k] for k in changed if is_weight(k)}
    return old.replace(**values | weights)


def halves(fabric: Fabric, ports: Ports, load: Float[np.ndarray, " port"]) -> dict[str, Ports]:
    """Three halves of the devices with these ports, by their load."""
    device = pd.Series(fabric.device_names).iloc[fabric.port_node].reset_index(drop=True)
    ranked = pd.Series(load).groupby(device[ports]).max().sort_values(ascending=False).index
    if len(ranked) < 2:
        return {}
    hot, cold = np.array_split(ranked, 2)
    chosen: dict[str, Any] = {
        "the busiest": hot,
        "the least busy": cold,
        "every other": ranked[::2],
    }
    return {name: device.isin(each).to_numpy() for name, each in chosen.items()}


def _rows(problem: Problem, answer: Setting, draws: Sequence[Draw]) -> Iterator[tuple]:
    case = draws[0].case
    scenario = problem.scenarios[case]
    fabric = scenario.fabric
    old, new = (for_engine(problem, scenario, each) for each in (None, answer))
    whole = tuple(
        float(not all(np.allclose(old[name], new[name]) for name in names))
        for names in ((*_NIC_KNOBS, *old.own), (*THRESHOLDS, *old.of_classes))
    )

    def options(share: float, ports: Ports, figure: str) -> dict[str, Ports]:
        if share != 0.5:
            return {"": np.full(fabric.ports, bool(share))}
        load = sum(getattr(run, figure) for each in draws for run in each.today)
        return halves(fabric, ports, np.asarray(load))

    settings = {
        (order, _named(*stage), nic_half + switch_half): half_done(old, new, nics, switches)
        for order, own in _ORDERS.items()
        for stage in own
        if stage != whole and all(np.less_equal(stage, whole))
        for (nic_half, nics), (switch_half, switches) in product(
            options(stage[0], fabric.is_nic, "port_sent_bytes").items(),
            options(stage[1], fabric.marks, "port_mean_kb").items(),
        )
    }
    if not settings:
        return
    scores = evaluate(problem, [*settings.values()], draws)
    figures = None, COMPLETION, list(FIGURES).index("paused_us")
    changes = np.expm1(scores.changes([problem.figure_of(case, each) for each in figures]))
    for names, (loss, completion, paused), ended in zip(
        settings, changes, scores.finished.all(axis=1), strict=True
    ):
        safe = bool(ended and max(loss, completion) <= MOST_LOSS and paused <= MOST_PAUSES)
        yield scenario.name, *names, -loss + 0.0, completion, paused, safe


def _named(nics: float, switches: float) -> str:
    words = {0.5: "half the", 1.0: "all"}
    parts = {"NICs": nics, "switches": switches}
    return " and ".join(f"{words[share]} {what}" for what, share in parts.items() if share)
