"""`sensitivity`: what each link, buffer, threshold and knob is worth, from one backward pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from difffabric import batch
from difffabric.control.knobs import THRESHOLDS
from difffabric.control.law import RateLaw
from difffabric.control.modes import law_of
from difffabric.control.setting import Setting
from difffabric.engine import loop
from difffabric.engine.model import Model, build, per_port
from difffabric.errors import InputError
from difffabric.fabric.topology import Kind
from difffabric.scenario import Scenario, check_scenario
from difffabric.simulation import Given, setting_of, under_law
from difffabric.tuning.evaluation import differentiable_form
from difffabric.tuning.objectives import Custom, Objective, ObjectiveSpec, losses, measure
from difffabric.tuning.space import regroup

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHANGE = 0.1  # by which a sampled check moves a value, up and down
_FLAGS = ("window", "clamp_target", "rpg_gd")


@dataclass(frozen=True, repr=False)
class Sensitivity:
    """`table` has a row for each link's speed, switch's buffer, port's threshold and knob.

    An `elasticity` of -0.4 says that 1% more of it makes the objective 0.4% better. It comes from
    the gradient. Where the row was checked, `sampled` is the same from sampled runs, and
    `sampled_error` its standard error. `index` is the link's, the switch's or the port's number.
    """

    scenario: Scenario
    objective: str
    table: pd.DataFrame

    def plot(self) -> "Figure":
        from difffabric.report.sensitivity import plot_sensitivity

        return plot_sensitivity(self)

    def _repr_html_(self) -> str:
        return self.table.head(20).to_html(float_format="{:.3g}".format, index=False)

    def __repr__(self) -> str:
        return self.table.head(20).to_string(float_format="{:.3g}".format, index=False)


class _Point(NamedTuple):
    """What the changes are changes of."""

    model: Model
    setting: Setting  # with thresholds for every port
    weights: np.ndarray  # of the figures


Changes = dict[str, Float[Array, " item"]]  # logarithms of factors, by kind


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
    checked in `mode`, by `seeds` pairs of runs with the value 10% up and 10% down.
    """
    check_scenario(scenario)
    if confirm < 0 or seeds < 2:
        raise InputError("`confirm` must be 0 or more, and a check needs at least 2 seeds")
    setting = setting_of(scenario, setting, law_of(mode).knobs)
    law, scenario = law_of(mode, setting), under_law(scenario, setting).replace(setting=setting)
    wanted = Objective.of(objective, scenarios=[scenario])
    table, point = _items(scenario, law), _point(scenario, law, wanted)
    none: Changes = {kind: jnp.zeros(_size(point, kind)) for kind in table["kind"].unique()}

    gradient, finished = _gradient(none, point, differentiable_form(law), wanted.customs)
    if not finished:
        raise InputError("the run does not finish, so it has no gradient: `simulate` says why")
    gradient = jax.device_get(gradient)
    items = zip(table["kind"], table["index"], strict=True)
    table["elasticity"] = [float(gradient[kind][index]) for kind, index in items]
    table = table.sort_values("elasticity", key=lambda each: -each.abs(), kind="stable")
    table = table.reset_index(drop=True).assign(sampled=np.nan, sampled_error=np.nan)

    checked = table.index[:confirm].union(table.index[table["kind"] == "link"][:confirm])
    if len(checked):
        rows = table.loc[checked]
        slopes = _sampled_slopes(rows, none, point, law, wanted.customs, seeds, progress)
        table.loc[checked, "sampled"] = slopes.mean(axis=1)
        table.loc[checked, "sampled_error"] = slopes.std(axis=1, ddof=1) / np.sqrt(seeds)
    return Sensitivity(scenario, wanted.label, table)


def _point(scenario: Scenario, law: RateLaw, objective: Objective) -> _Point:
    defaults = {knob.name: np.asarray(float(knob.default)) for knob in law.knobs}
    setting = replace(scenario.setting, own=defaults | scenario.setting.own)
    by_port = regroup(setting, [scenario], "port") if scenario.fabric.marks.any() else setting
    return _Point(build(scenario), per_port(scenario, by_port), objective.weights)


def _items(scenario: Scenario, law: RateLaw) -> pd.DataFrame:
    fabric, setting = scenario.fabric, scenario.setting
    names, ports = fabric.node_names, np.flatnonzero(fabric.marks).tolist()
    switches = np.flatnonzero(fabric.kind != Kind.HOST)
    rows = [
        ("link", f"{names[a]} - {names[b]}", link, fabric.gbps[link])
        for link, (a, b) in enumerate(fabric.ends)
    ]
    rows += [("buffer", names[node], i, fabric.buffer_bytes) for i, node in enumerate(switches)]
    values = {knob.name: knob.default for knob in law.knobs} | setting.own
    for knob in dict.fromkeys((*setting.acting_knobs(scenario.nic), *values)):
        if knob not in THRESHOLDS and knob not in _FLAGS:
            rows.append((knob, "every NIC", 0, float(values.get(knob) or setting[knob])))
        elif knob in THRESHOLDS and len(ports):
            at = per_port(scenario, regroup(setting, [scenario], "port"))[knob]
            rows += [(knob, fabric.port_labels[port], port, float(at[port])) for port in ports]
    return pd.DataFrame(rows, columns=["kind", "name", "index", "value"])


def _size(point: _Point, kind: str) -> int:
    network = point.model.network
    if kind == "link":
        return network.ports // 2
    return len(network.set_aside_bytes) if kind == "buffer" else np.size(point.setting[kind])


def _log_objective(
    changes: Changes, seed: Any, point: _Point, law: RateLaw, customs: tuple[Custom, ...]
) -> tuple[Array, Array]:
    """With every value times e to its change. Also: whether the run finished."""
    factors, network = jax.tree.map(jnp.exp, changes), point.model.network
    by_port = jnp.append(jnp.repeat(factors.pop("link"), 2), 1)
    more_bytes = (factors.pop("buffer", 1) - 1) * network.buffer_bytes
    model = point.model._replace(
        network=network.replace(
            rated=network.rated * by_port,
            speed=network.speed * by_port,
            set_aside_bytes=network.set_aside_bytes - more_bytes,
        )
    )
    knobs = {
        name: point.setting[name] * factor.reshape(np.shape(point.setting[name]))
        for name, factor in factors.items()
    }
    result = loop.run(model, point.setting.replace(**knobs), seed, law)
    return point.weights @ losses(measure(model, result, customs), customs), result.finished


@partial(jax.jit, static_argnames="customs")
def _gradient(
    none: Changes, point: _Point, law: RateLaw, customs: tuple[Custom, ...]
) -> tuple[Changes, Array]:
    return jax.grad(_log_objective, has_aux=True)(none, 0, point, law, customs)


def _sampled(
    member: tuple[Changes, Any], point: _Point, law: RateLaw, customs: tuple[Custom, ...]
) -> Array:
    return _log_objective(*member, point, law, customs)[0]


def _sampled_slopes(
    rows: pd.DataFrame,
    none: Changes,
    point: _Point,
    law: RateLaw,
    customs: tuple[Custom, ...],
    seeds: int,
    progress: Callable[[float], None] | None,
) -> Float[np.ndarray, "row seed"]:
    members = [
        (none | {kind: np.where(np.arange(len(none[kind])) == index, change, 0)}, seed)
        for kind, index in zip(rows["kind"], rows["index"], strict=True)
        for change in (CHANGE, -CHANGE)
        for seed in range(seeds)
    ]
    logs = batch.spread(
        _sampled, batch.stack(members), point, law, customs=customs, progress=progress
    ).reshape(len(rows), 2, seeds)
    return (logs[:, 0] - logs[:, 1]).astype(float) / (2 * CHANGE)
