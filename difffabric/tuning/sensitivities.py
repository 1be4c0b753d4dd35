"""`sensitivity`: what each link, buffer, threshold and knob is worth, from one backward pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from difffabric import batch
from difffabric.control.knobs import KNOBS, THRESHOLDS, Knob, class_knob
from difffabric.control.law import RateLaw
from difffabric.control.laws import LAW_KNOBS, law_of
from difffabric.engine.build import build, per_port
from difffabric.engine.types import Outcome
from difffabric.errors import InputError
from difffabric.fabric.topology import Kind
from difffabric.scenario import Scenario, check_scenario
from difffabric.shown import Shown
from difffabric.simulation import Given, setting_of, under_law
from difffabric.tuning.evaluation import differentiable_form
from difffabric.tuning.objectives import Objective, ObjectiveSpec, WeightedLoss
from difffabric.tuning.space import regroup

CHANGE = 0.1  # by which a sampled check moves a value, up and down
_NUMBERS = {"link": ("rated", "speed"), "buffer": ("buffer_bytes",)}  # of the network, by kind
_FLAGS = ("window", "clamp_target", "rpg_gd")


@dataclass(frozen=True, repr=False)
class Sensitivity(Shown):
    """`table` has a row for each link's speed, switch's buffer, port's threshold and knob.

    An `elasticity` of -0.4 says that 1% more of it makes the objective 0.4% better. It comes from
    the gradient. Where the row was checked, `sampled` is the same from sampled runs, and
    `sampled_error` its standard error. `index` is the link's, the switch's or the port's number.
    """

    scenario: Scenario
    objective: str
    table: pd.DataFrame

    def _repr_html_(self) -> str:
        return self.table.head(20).to_html(float_format="{:.3g}".format, index=False)

    def __repr__(self) -> str:
        return self.table.head(20).to_string(float_format="{:.3g}".format, index=False)


def sensitivity(
    scenario: Scenario,
    setting: Given | None = None,
    *,
    objective: ObjectiveSpec = "cost_us",
    confirm: int = 5,
    seeds: int = 8,
    mode: str | RateLaw = "sampled",
    progress: Callable[[float], None] | None = None,
) -> Sensitivity:
    """Rank everything in the fabric and the setting by its effect on the objective.

    `objective` is as for `tune`. The `confirm` rows that matter most, and as many links, are then
    checked in `mode`, by `seeds` pairs of runs with the value 10% up and down, within its range.
    """
    check_scenario(scenario)
    if confirm < 0 or seeds < 2:
        raise InputError("`confirm` must be 0 or more, and a check needs at least 2 seeds")
    setting = setting_of(scenario, setting, law_of(mode).knobs)
    law, scenario = law_of(mode, setting), under_law(scenario, setting).replace(setting=setting)
    scenario = scenario.replace(setting=scenario.by_class(setting))
    wanted = Objective.of(objective, scenarios=[scenario])
    table, run, loss = (
        _items(scenario, law),
        _run(scenario, law, wanted),
        WeightedLoss(wanted.customs),
    )

    by = ("setting", *(name for names in _NUMBERS.values() for name in names))
    (gradient,) = batch.gradients(loss, [run], differentiable_form(law), by)
    if gradient.outcome != Outcome.FINISHED:
        raise InputError("the run does not finish, so it has no gradient: `simulate` says why")
    found = {kind: _elasticities(run, gradient.by, kind) for kind in table["kind"].unique()}
    items = zip(table["kind"], table["index"], strict=True)
    table["elasticity"] = [float(found[kind][index]) for kind, index in items]
    table = table.sort_values("elasticity", key=lambda each: -each.abs(), kind="stable")
    table = table.reset_index(drop=True).assign(sampled=np.nan, sampled_error=np.nan)

    checked = table.index[:confirm].union(table.index[table["kind"] == "link"][:confirm])
    if len(checked):
        slopes = _sampled_slopes(table.loc[checked], run, law, loss, seeds, progress)
        table.loc[checked, "sampled"] = slopes.mean(axis=1)
        table.loc[checked, "sampled_error"] = slopes.std(axis=1, ddof=1) / np.sqrt(seeds)
    return Sensitivity(scenario, wanted.label, table)


def _run(scenario: Scenario, law: RateLaw, objective: Objective) -> batch.Run:
    """With the law's own knobs, and thresholds for every port."""
    defaults = {knob.name: np.asarray(float(knob.default)) for knob in law.knobs}
    setting = replace(scenario.setting, own=defaults | scenario.setting.own)
    by_port = regroup(setting, [scenario], "port") if scenario.fabric.marks.any() else setting
    return batch.Run(build(scenario), per_port(scenario, by_port), 0, objective.weights)


def _items(scenario: Scenario, law: RateLaw) -> pd.DataFrame:
    fabric, setting = scenario.fabric, scenario.setting
    names, ports = fabric.node_names, np.flatnonzero(fabric.marks).tolist()
    switches = np.flatnonzero(fabric.kind != Kind.HOST)
    rows = [
        ("link", f"{names[a]} - {names[b]}", link, fabric.gbps[link])
        for link, (a, b) in enumerate(fabric.ends)
    ]
    rows += [
        ("buffer", names[node], i, fabric.node_buffer_bytes[node])
        for i, node in enumerate(switches)
    ]
    values = {knob.name: knob.default for knob in law.knobs} | setting.own
    for knob in dict.fromkeys((*setting.acting_knobs(scenario.nic), *values)):
        if knob not in THRESHOLDS and knob not in _FLAGS:
            rows.append((knob, "every NIC", 0, float(values.get(knob) or setting[knob])))
        elif knob in THRESHOLDS and len(ports):
            at = per_port(scenario, regroup(setting, [scenario], "port"))[knob]
            rows += [(knob, fabric.port_labels[port], port, float(at[port])) for port in ports]
    rows += [(knob, "every port", 0, float(value)) for knob, value in setting.of_classes.items()]
    return pd.DataFrame(rows, columns=["kind", "name", "index", "value"])


def _elasticities(run: batch.Run, slopes: dict[str, Any], kind: str) -> Float[np.ndarray, " item"]:
    if kind not in _NUMBERS:
        each = np.atleast_1d(run.setting[kind] * slopes["setting"][kind])
        return each if kind in THRESHOLDS else each.sum(keepdims=True)
    each = np.sum([getattr(run.model.network, k) * slopes[k] for k in _NUMBERS[kind]], axis=0)
    return each[:-1].reshape(-1, 2).sum(axis=1) if kind == "link" else each


def _changed(
    run: batch.Run, kind: str, index: int, factor: float, knobs: dict[str, Knob]
) -> tuple[batch.Run, float]:
    """With one item's value times the factor, and the factor that its range left of that.

    A NIC's knob moves on all NICs, each from its own value.
    """

    def chosen(values: Any) -> np.ndarray:
        item = np.arange(np.size(values)).reshape(np.shape(values)) // (2 if kind == "link" else 1)
        return (item == index) | (kind not in (*THRESHOLDS, *_NUMBERS))

    def scaled(values: Any) -> np.ndarray:
        return np.asarray(values) * np.where(chosen(values), factor, 1)

    if kind in _NUMBERS:
        network = run.model.network
        network = network.replace(**{k: scaled(getattr(network, k)) for k in _NUMBERS[kind]})
        return run._replace(model=run.model._replace(network=network)), factor
    setting, now = run.setting, np.asarray(run.setting[kind])
    ranges = {kind: (class_knob(kind) or knobs[kind]).limits}
    for kmin, kmax in setting.threshold_pairs():
        ranges |= {kmin: (0, np.min(setting[kmax]) if now.ndim == 0 else setting[kmax])}
        ranges |= {kmax: (np.max(setting[kmin]) if now.ndim == 0 else setting[kmin], np.inf)}
    values = scaled(now).clip(*ranges[kind])
    moved = (values[chosen(now)].sum() + 1e-30) / (now[chosen(now)].sum() + 1e-30)
    return run._replace(setting=setting.replace(**{kind: values})), moved


def _sampled_slopes(
    rows: pd.DataFrame,
    run: batch.Run,
    law: RateLaw,
    loss: WeightedLoss,
    seeds: int,
    progress: Callable[[float], None] | None,
) -> Float[np.ndarray, "row seed"]:
    knobs = KNOBS | LAW_KNOBS[run.setting.law] | {knob.name: knob for knob in law.knobs}
    changed = [
        _changed(run, kind, index, np.exp(step), knobs)
        for kind, index in zip(rows["kind"], rows["index"], strict=True)
        for step in (CHANGE, -CHANGE)
    ]
    runs = [each._replace(seed=seed) for each, _ in changed for seed in range(seeds)]
    pairs = zip(runs, batch.run_many(runs, law, progress), strict=True)
    logs = np.array([loss(each.model, result, each.weights) for each, result in pairs], float)
    up, down = logs.reshape(len(rows), 2, seeds).swapaxes(0, 1)
    spans = np.log([factor for _, factor in changed]).reshape(-1, 2) @ [1, -1]
    return (up - down) / spans.clip(1e-9)[:, None]
