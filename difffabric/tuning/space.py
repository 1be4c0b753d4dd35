"""The search space: each free knob's logarithm, scaled to [0, 1]."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from difffabric.control.knobs import KNOBS, THRESHOLDS, Knob, class_knob, is_weight
from difffabric.control.laws import LAW_KNOBS
from difffabric.control.setting import By, Setting
from difffabric.errors import InputError, unknown
from difffabric.scenario import Scenario

Point = Float[np.ndarray, " coordinate"]
Bounds = Mapping[str, tuple[float, float]]

_OVERSHOOT = 0.02  # of a sigmoid past each end of a range, so that a knob can reach it and leave it


class Axis(NamedTuple):
    """A free knob. Its bounds have the shape of its value: one number, or one for each group."""

    knob: Knob
    low: np.ndarray
    high: np.ndarray
    hard: bool  # the user set the bounds, so not even a preset may lie outside them

    @property
    def shift(self) -> float:
        """Keeps the logarithm finite for a knob that reaches 0, and a flag's nearly linear."""
        low, high = self.low.min(), self.high.max()
        return 0.0 if low > 0 else max(10 * self.knob.grid, (high - low) / 100) - low

    @property
    def span(self) -> np.ndarray:
        return np.log((self.high + self.shift) / (self.low + self.shift))

    def value(self, unit: Any, xp: Any) -> Any:
        return (self.low + self.shift) * xp.exp(unit * self.span) - self.shift

    def unit(self, value: np.ndarray) -> np.ndarray:
        ratio = (np.clip(value, self.low, self.high) + self.shift) / (self.low + self.shift)
        return np.log(ratio) / np.maximum(self.span, 1e-12)


@dataclass(frozen=True, eq=False)
class Space:
    """A point gives each free knob one value for all NICs, or for each group of ports. The other
    knobs stay as each device has them `today`.
    """

    today: Setting
    base: Setting  # the same, with its thresholds grouped as the axes are
    axes: tuple[Axis, ...]
    scenarios: tuple[Scenario, ...]

    @classmethod
    def of(
        cls,
        scenarios: Sequence[Scenario],
        *,
        knobs: Iterable[str] | None = None,
        freeze: Iterable[str] = (),
        bounds: Bounds | None = None,
        by: By = "fabric",
        own: Iterable[Knob] = (),
    ) -> Self:
        """`knobs` are by default all that the NICs have and the table gives a range. A threshold's
        bounds are for a port at host speed. `own` adds a rate law's knobs.
        """
        if by not in get_args(By):
            raise unknown("grouping", by, get_args(By))
        current, bounds = scenarios[0].by_class(scenarios[0].setting), bounds or {}
        table = KNOBS | {knob.name: knob for knob in own} | LAW_KNOBS[current.law]
        of_classes = filter(None, map(class_knob, current.of_classes))
        table |= {k.name: k for k in of_classes if current.heeds_marks or is_weight(k.name)}
        acting = {k for each in scenarios for k in current.acting_knobs(each.nic)}
        acting |= table.keys() - KNOBS.keys()
        names = _free(table, acting, knobs, freeze, bounds)
        by_device = any(each.setting.nics or each.setting.by == "port" for each in scenarios)
        if by_device and any(each.setting != current for each in scenarios):
            raise InputError(
                "one setting must serve the mix, but its devices' own values differ from one "
                "scenario to the next: give each scenario the same dumps, or the same setting"
            )
        if current.by in ("speed", "tier") and by != "port" and not set(THRESHOLDS) <= set(names):
            by = current.by  # as the frozen threshold is
        defaults = {knob.name: np.asarray(float(knob.default)) for knob in own}
        today = replace(current, own=defaults | current.own)
        base = regroup(today, scenarios, by)
        per_100g, scale = scenarios[0].fabric.host_gbps / 100, _scales(base, scenarios)
        axes = [
            _axis(table[name], bounds.get(name), per_100g, scale if name in THRESHOLDS else 1.0)
            for name in names
        ]
        return cls(today, base, _ordered_thresholds(axes, base), tuple(scenarios))

    @property
    def size(self) -> int:
        return sum(axis.low.size for axis in self.axes)

    @property
    def names(self) -> list[str]:
        return [axis.knob.name for axis in self.axes]

    @property
    def axis_of(self) -> np.ndarray:
        """For each coordinate, its axis."""
        return np.repeat(np.arange(len(self.axes)), [axis.low.size for axis in self.axes])

    def encode(self, setting: Setting) -> Point:
        """The nearest point."""
        setting = self.adopt(setting)
        return np.concatenate([np.ravel(axis.unit(setting[axis.knob.name])) for axis in self.axes])

    def decode(self, point: Any) -> Setting:
        """Differentiable, and off the grid."""
        return self._setting(self._values(point, jnp), jnp)

    def stretch(self, point: Point) -> Point:
        """How fast each knob grows with its coordinate."""
        values = self._values(point, np).values()
        rates = [(value + a.shift) * a.span for a, value in zip(self.axes, values, strict=True)]
        return np.concatenate([*map(np.ravel, rates)])

    def rounded(self, point: Any, xp: Any) -> Setting:
        """On the grid, but for a value that rounds as today's does, with `decode`'s gradient."""
        values = self._values(point, xp)
        for knob, *_ in self.axes:
            value, today = values[knob.name], self.base[knob.name]
            plain = jax.lax.stop_gradient(value) if xp is jnp else value
            held = knob.snap(plain, xp)
            held = xp.where(abs(held - knob.snap(today)) < knob.grid / 2, today, held)
            values[knob.name] = held + (value - plain)
        return self._setting(values, xp)

    def widened(self) -> Self:
        """With ranges that hold today's values, but for those that the user bounded."""

        def holding(axis: Axis) -> Axis:
            value = self.base[axis.knob.name]
            return axis._replace(low=np.minimum(axis.low, value), high=np.maximum(axis.high, value))

        return replace(self, axes=tuple(each if each.hard else holding(each) for each in self.axes))

    def snap(self, point: Point) -> Setting:
        """The nearest setting that devices can hold."""
        return self._on_grid(self._values(np.clip(point, 0, 1), np))

    def adopt(self, setting: Setting) -> Setting:
        """A setting's values for the free knobs, on the grid and within the user's bounds."""
        weights = {k: v for k, v in self.base.of_classes.items() if is_weight(k)}
        setting = replace(
            setting, own=self.base.own | setting.own, of_classes=weights | setting.of_classes
        )
        setting = self.scenarios[0].by_class(setting)
        setting = regroup(setting, self.scenarios, self.base.by)
        return self._on_grid({name: setting[name] for name in self.names})

    @cached_property
    def nearest_today(self) -> Setting:
        """Today's setting, but for knobs that some device holds outside the user's bounds."""
        held = {
            k: np.append(self.today[k], [*self.today.own_values(k).values()]) for k in self.names
        }
        group: Any = 0
        if self.today.groups or self.base.groups:
            held |= _at_ports(self.today, self.scenarios, self.base.by)
            group = _group_index(self.base, self.scenarios)
        within = []
        for knob, low, high, hard in self.axes:
            at, values = group if knob.name in THRESHOLDS else 0, held[knob.name]
            if not hard or (values.clip(low.ravel()[at], high.ravel()[at]) == values).all():
                within.append(knob.name)
        return self.put_back(self.adopt(self.base), within, self.today)

    def put_back(
        self, setting: Setting, names: Collection[str], earlier: Setting, xp: Any = np
    ) -> Setting:
        """With these knobs as each device had them. A threshold that passes the other takes it
        along.
        """
        setting = setting.with_knobs_of(earlier, [k for k in names if k not in THRESHOLDS])
        setting = self._classes_in_order(setting, names, xp)
        if not (back := [name for name in THRESHOLDS if name in names]):
            return setting
        if len(back) == len(THRESHOLDS):
            return replace(setting, by=earlier.by, groups=earlier.groups).with_knobs_of(
                earlier, back
            )
        kinds = {setting.by, earlier.by} - {"fabric"} or {setting.by}
        by = kinds.pop() if len(kinds) == 1 else "port"
        setting, earlier = (regroup(each, self.scenarios, by) for each in (setting, earlier))
        return _in_order(setting.with_knobs_of(earlier, back), "kmax_kb" in back, xp)

    def _classes_in_order(self, setting: Setting, back: Collection[str], xp: Any) -> Setting:
        """A class's kmin takes its kmax along, unless that has been put back, frozen or bounded."""
        free, moved = {each.knob.name for each in self.axes if not each.hard} - {*back}, {}
        for kmin, kmax in setting.threshold_pairs()[1:]:
            if kmax in free:
                moved[kmax] = xp.maximum(setting[kmin], setting[kmax])
            else:
                moved[kmin] = xp.minimum(setting[kmin], setting[kmax])
        own = {name: value for name, value in moved.items() if name in setting.of_classes}
        return replace(setting, of_classes=setting.of_classes | own)

    def changed(self, setting: Setting) -> list[str]:
        """The free knobs in which the setting differs from the current one, on any device."""
        before, after = (self.today.to_dict() | each.to_dict() for each in (self.today, setting))
        if self.today.by != setting.by:  # one threshold may be written in two ways
            for values, each in ((before, self.today), (after, setting)):
                values |= {
                    k: v.tolist() for k, v in _at_ports(each, self.scenarios, "port").items()
                }
        return [name for name in self.names if before[name] != after[name]]

    def at_edges(self, setting: Setting) -> list[str]:
        """The changed knobs that lie at an end of their usual range, where devices allow more."""
        changed = self.changed(setting)
        setting = regroup(setting, self.scenarios, self.base.by)
        return [
            knob.name
            for knob, low, high, hard in self.axes
            if knob.name in changed and knob.limits != (0, 1) and not hard
            if ((setting[knob.name] >= high).all() and (high < knob.limits[1]).all())
            or ((setting[knob.name] <= low).all() and (low > knob.limits[0]).all())
        ]

    def _values(self, point: Any, xp: Any) -> dict[str, Any]:
        ends = np.cumsum([axis.low.size for axis in self.axes])
        return {
            axis.knob.name: axis.value(point[end - axis.low.size : end].reshape(axis.low.shape), xp)
            for axis, end in zip(self.axes, ends, strict=True)
        }

    def _on_grid(self, values: dict[str, Any]) -> Setting:
        for knob, low, high, hard in self.axes:
            value = values[knob.name]
            values[knob.name] = knob.snap(np.clip(value, low, high) if hard else value)
        return self._setting(values, np)

    def _setting(self, values: dict[str, Any], xp: Any) -> Setting:
        frozen, setting = [k for k in THRESHOLDS if k not in values], self.base.replace(**values)
        if "kmin_kb" in values and "kmax_kb" in values:
            setting = _in_order(setting, False, xp)
        return self.put_back(setting, frozen, self.today, xp)


def squashed(numbers: Any) -> Any:
    """Any real numbers as places from 0 to 1. One beyond an end keeps its slope."""
    place = (jax.nn.sigmoid(numbers) - _OVERSHOOT) / (1 - 2 * _OVERSHOOT)
    return jax.lax.stop_gradient(place.clip(0, 1)) + (place - jax.lax.stop_gradient(place))


def unsquashed(place: Any) -> Any:
    return jax.scipy.special.logit(_OVERSHOOT + (1 - 2 * _OVERSHOOT) * place)


def _in_order(setting: Setting, kmax_stands: bool, xp: Any) -> Setting:
    kmin, kmax = setting.kmin_kb, setting.kmax_kb
    if kmax_stands:
        return setting.replace(kmin_kb=xp.minimum(kmin, kmax))
    return setting.replace(kmax_kb=xp.maximum(kmin, kmax))


def regroup(setting: Setting, scenarios: Sequence[Scenario], by: By) -> Setting:
    """The setting with its thresholds grouped in another way; a group takes its ports' median."""
    if setting.by == by == "fabric":
        return setting
    names, first, group = np.unique(
        _ports(scenarios, by)[0], return_index=True, return_inverse=True
    )
    values: dict[str, Any] = {}
    for name, at_ports in _at_ports(setting, scenarios, by).items():
        if by == "port" or setting.by in ("fabric", by):  # a group's ports then all agree
            values[name] = at_ports[first]
        else:
            medians = np.array([np.median(at_ports[group == each]) for each in range(len(names))])
            values[name] = medians.reshape(()) if by == "fabric" else medians
    return replace(setting, **values, by=by, groups=() if by == "fabric" else tuple(names.tolist()))


def _at_ports(setting: Setting, scenarios: Sequence[Scenario], by: By) -> dict[str, np.ndarray]:
    """The thresholds of each port that marks, as a grouping `by` would write them."""
    index = _group_index(setting, scenarios)
    scale = _ports(scenarios, "fabric")[1] ** (_stands_as_is(by) - _stands_as_is(setting.by))
    return {
        name: setting[name].reshape(-1)[index] * (scale if KNOBS[name].scales else 1)
        for name in THRESHOLDS
    }


def _group_index(setting: Setting, scenarios: Sequence[Scenario]) -> np.ndarray:
    return np.concatenate([each.group_of_ports(setting)[each.fabric.marks] for each in scenarios])


def _stands_as_is(by: By) -> int:
    return int(by in ("speed", "port"))


def _ports(scenarios: Sequence[Scenario], by: By) -> tuple[np.ndarray, np.ndarray]:
    """For each port that marks: its group, and its speed over the hosts'."""
    fabrics = [each.fabric for each in scenarios]
    speed = np.concatenate([each.port_gbps[each.marks] / each.host_gbps for each in fabrics])
    if not len(speed):
        raise InputError(f"no switch of this fabric marks, so there are no thresholds by {by}")
    if by == "fabric":
        return np.zeros(len(speed)), speed
    return np.concatenate([each.port_groups(by) for each in scenarios]), speed


def _scales(setting: Setting, scenarios: Sequence[Scenario]) -> np.ndarray:
    """What each group's threshold is, for 1 at host speed."""
    if not setting.groups:
        return np.ones(())
    groups, speed = _ports(scenarios, setting.by)
    return speed[np.unique(groups, return_index=True)[1]] ** _stands_as_is(setting.by)


def _free(
    table: dict[str, Knob],
    acting: set[str],
    knobs: Iterable[str] | None,
    freeze: Iterable[str],
    bounds: Bounds,
) -> list[str]:
    chosen = [k for k in table if k in acting and table[k].search] if knobs is None else knobs
    chosen, freeze = ([each] if isinstance(each, str) else [*each] for each in (chosen, freeze))
    for name in (*chosen, *bounds, *freeze):
        if name not in table:
            raise unknown("knob", name, table)
        if name in bounds and name in freeze:
            raise InputError(f"{name} is both frozen and bounded: choose one")
    names = [name for name in table if name in (*chosen, *bounds) and name not in freeze]
    for name in names:
        if name not in acting:
            raise InputError(f"{name} does nothing under this NIC and law, so it cannot be tuned")
    if not names:
        raise InputError("every knob is frozen, so there is nothing to tune")
    return names


def _axis(knob: Knob, given: tuple[float, float] | None, per_100g: float, scale: Any) -> Axis:
    if given is None:
        ends = np.multiply(knob.search or knob.limits, per_100g if knob.scales else 1)
    else:
        knob.check(ends := np.asarray(given, float))
        if ends.shape != (2,) or ends[0] > ends[1]:
            raise InputError(f"the bounds of {knob.name} must be a low and a high value, in order")
    steps = [end * (scale if knob.scales else np.ones_like(scale)) / knob.grid for end in ends]
    low, high = (
        knob.snap(knob.grid * n) for n in (np.ceil(steps[0] - 1e-9), (steps[1] + 1e-9) // 1)
    )
    if (low > high).any():
        raise InputError(
            f"devices hold {knob.name} in steps of {knob.grid:g}, and none lies within "
            f"{ends[0]:g} to {ends[1]:g}: widen the bounds"
        )
    return Axis(knob, np.asarray(low), np.asarray(high), given is not None)


def _ordered_thresholds(axes: list[Axis], base: Setting) -> tuple[Axis, ...]:
    """Narrow kmin's range to where a frozen or bounded kmax can lie above it."""
    by_name = {axis.knob.name: axis for axis in axes}
    kmin, kmax = by_name.get("kmin_kb"), by_name.get("kmax_kb")
    if kmax is not None and not kmax.hard:
        return tuple(axes)
    most = np.floor(base.kmax_kb) if kmax is None else kmax.high
    if kmin is None:
        clash = kmax is not None and (base.kmin_kb > most).any()
    else:
        clash = kmin.hard and (kmin.low > most).any()
        low = np.minimum(kmin.low, most)
        high = np.minimum(kmin.high, most)
        by_name["kmin_kb"] = Axis(kmin.knob, np.asarray(low), np.asarray(high), True)
    if clash:
        raise InputError("kmin_kb is held above kmax_kb: free one of them, or widen its bounds")
    return tuple(by_name.values())
