"""A setting: a value for every knob, as a pytree."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from difffabric.control.knobs import KNOBS, THRESHOLDS, Knob, class_knob, is_weight
from difffabric.control.laws import (
    EVERY_KNOB,
    LAW_KNOBS,
    LAW_OF_PRESET,
    LAW_PRESETS,
    law_named,
    preset_values,
)
from difffabric.control.nic import Nic
from difffabric.errors import InputError, unknown
from difffabric.shown import Shown

By = Literal["fabric", "speed", "tier", "port"]
Value = Any  # a float array: NumPy's, JAX's or a tracer
OwnValues = tuple[tuple[str, tuple[tuple[str, float], ...]], ...]  # by knob, and then by NIC

OTHER_NICS = "other NICs"  # the key, in a knob's values by NIC, for those that are not named
OTHER_PORTS = "other ports"  # likewise, in a class's thresholds
_ROUNDING = 1e-6  # of a float32
_GROUP_FORMS: dict[By, tuple[str, str]] = {
    "speed": (r"(\d+(?:\.\d+)?)\s*g(?:bps|b/s)?", "{:g}G"),
    "tier": (r"tier[\s_-]*(\d+)", "tier {:g}"),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Setting(Shown):
    """Every leaf is a float array, flags too, so that a gradient is a `Setting` as well.

    The three thresholds are scalars for a port at host speed, which scale with a port's speed;
    or they are vectors over `groups`: speeds (`"400G"`), tiers (`"tier 1"`) or ports (`"33>0"`).
    A tier's thresholds are at host speed too; a speed's or a port's stand as they are.

    A knob of the NICs is a scalar. Those NICs that hold another value are named in `nics`, until
    the knob is replaced.

    `law` names the congestion control. Another than DCQCN reads the leaves that it shares with
    DCQCN, and keeps its further knobs in `own`.

    `of_classes` holds knobs such as `"storage.kmin_kb"` and `"storage.weight"`. A class that has
    none has the three thresholds, and the fabric's weight. Its own are at host speed, and `nics`
    names the speeds or ports at which they differ.
    """

    g: Value
    alpha_interval_us: Value
    decrease_interval_us: Value
    increase_timer_us: Value
    fast_recovery_steps: Value
    ai_mbps: Value
    hai_mbps: Value
    min_rate_mbps: Value
    clamp_target: Value
    kmin_kb: Value
    kmax_kb: Value
    pmax: Value
    window: Value
    min_time_between_cnps: Value
    rpg_byte_reset: Value
    initial_alpha_value: Value
    rpg_gd: Value
    rpg_min_dec_fac: Value
    rate_to_set_on_first_cnp: Value
    own: dict[str, Value] = field(default_factory=dict)  # a law's knobs that DCQCN has not
    by: By = field(default="fabric", metadata={"static": True})
    groups: tuple[str, ...] = field(default=(), metadata={"static": True})
    law: str = field(default="dcqcn", metadata={"static": True})
    nics: OwnValues = field(default=(), metadata={"static": True})
    of_classes: dict[str, Value] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], knobs: Iterable[Knob] = ()) -> Self:
        """A checked setting. Missing keys take defaults; `knobs` adds a rate law's own.

        A threshold is a number, or a dict from speeds, tiers or ports to numbers. Any other knob
        is a number, or a dict from NICs and `"other NICs"` to numbers. The key `law` names another
        law than DCQCN.
        """
        law, further = law_named(values.get("law", "dcqcn")), {knob.name: knob for knob in knobs}
        table = KNOBS | LAW_KNOBS[law] | further
        for name in values:
            if name != "law":
                _check_name(name, law, further)
        given = {name: values.get(name, knob.default) for name, knob in table.items()}
        given |= {name: value for name, value in values.items() if class_knob(name)}
        by, groups, thresholds = _grouped({name: given[name] for name in THRESHOLDS})
        given, nics = _apart(given | thresholds)
        leaves = {k: thresholds[k] if k in thresholds else _number(k, v) for k, v in given.items()}
        own = {name: leaves.pop(name) for name in table if name not in KNOBS}
        of_classes = {name: leaves.pop(name) for name in given if name not in table}
        apart = tuple(sorted(nics.items()))
        setting = cls(
            **leaves, own=own, by=by, groups=groups, law=law, nics=apart, of_classes=of_classes
        )
        setting.check(further.values())
        return setting

    @classmethod
    def preset(cls, name: str, scenario: Any) -> Self:
        """A published setting, scaled to the hosts of a scenario (or of a fabric)."""
        fabric = getattr(scenario, "fabric", scenario)
        slowest = fabric.port_gbps[fabric.marks].min(initial=fabric.host_gbps) / fabric.host_gbps
        never_kb = min(math.ceil(fabric.buffer_bytes / 1000 / slowest) + 1, 1e7)
        values = preset_values(name, fabric.host_gbps, never_kb)
        return cls.from_dict({"law": LAW_OF_PRESET[name.lower()], **values})

    def overlaid(
        self, values: Mapping[str, Any], scenario: Any, knobs: Iterable[Knob] = ()
    ) -> Self:
        """A checked copy with these values. Under another `law`, the other knobs are those of that
        law's usual preset. Values for all of DCQCN's knobs need not name their law.

        A port or NIC that the values leave out keeps its own.
        """
        law = law_named(values.get("law", "dcqcn" if KNOBS.keys() <= values.keys() else self.law))
        usual = scenario.nic.preset if law == "dcqcn" else LAW_PRESETS[law][0]
        base = self if law == self.law else self.preset(usual, scenario)
        now = base.to_dict()
        if KNOBS.keys() <= values.keys():  # a whole setting, such as a preset, serves every class
            now = {name: value for name, value in now.items() if name not in base.of_classes}
        new = now | dict(values)
        for name in values.keys() & now.keys() - {*THRESHOLDS, "law", *base.of_classes}:
            if isinstance(values[name], Mapping) and OTHER_NICS not in values[name]:
                named = {scenario.nic_named(nic): each for nic, each in values[name].items()}
                new[name] = {OTHER_NICS: _plain(base[name])} | base.own_values(name) | named
        return self.from_dict(new | _grouped_alike(now, values, scenario), knobs)

    def own_values(self, knob: str) -> dict[str, float]:
        """The NICs that hold another value of the knob than `setting[knob]`."""
        return dict(dict(self.nics).get(knob, ()))

    def with_knobs_of(self, other: "Setting", names: Iterable[str]) -> Self:
        """With these knobs as the other setting has them, on every NIC."""
        values = {name: other[name] for name in names}
        setting = self.replace(**values)
        nics = (*setting.nics, *(each for each in other.nics if each[0] in values))
        return replace(setting, nics=tuple(sorted(nics)))

    @property
    def heeds_marks(self) -> bool:
        return "pmax" in LAW_KNOBS[self.law]

    def acting_knobs(self, nic: Nic) -> dict[str, Knob]:
        """The knobs that act under this setting's law on that NIC, with the law's ranges."""
        if self.law == "dcqcn":
            return {name: KNOBS[name] for name in nic.knobs}
        return LAW_KNOBS[self.law]

    def to_dict(self) -> dict[str, Any]:
        """Python numbers by knob, in the form that `from_dict` reads; and `law`, unless DCQCN."""
        values: dict[str, Any] = {} if self.law == "dcqcn" else {"law": self.law}
        values |= {name: _plain(self[name]) for name in self._names()}
        if self.groups:
            values |= {k: dict(zip(self.groups, values[k], strict=True)) for k in THRESHOLDS}
        for name, own in self.nics:
            values[name] = {_others(name): values[name]} | {nic: _plain(each) for nic, each in own}
        return values

    def replace(self, **changes: Any) -> Self:
        """A copy with other values. They may be tracers, so their ranges go unchecked."""
        for name in changes:
            if name == "law":
                raise InputError(
                    "each law has its own knobs: start from its preset, or `from_dict`"
                )
            if name not in KNOBS:
                _check_name(name, self.law, self.own)
        if any(isinstance(changes.get(name), Mapping) for name in THRESHOLDS):
            now = self.to_dict() | changes
            by, groups, thresholds = _grouped({name: now[name] for name in THRESHOLDS})
            return replace(self, by=by, groups=groups).replace(**changes | thresholds)
        nics = {name: own for name, own in self.nics if name not in changes}
        changes, differing = _apart(changes)
        leaves: dict[str, Value] = {
            name: (value if isinstance(value, jax.Array) else np.asarray(value, float))
            * np.ones(len(self.groups) if name in THRESHOLDS and self.groups else ())
            for name, value in changes.items()
        }
        own = {name: leaves.pop(name, value) for name, value in self.own.items()}
        of_classes = self.of_classes | {k: leaves.pop(k) for k in changes if class_knob(k)}
        apart = tuple(sorted((nics | differing).items()))
        return replace(self, **leaves, own=own, nics=apart, of_classes=of_classes)

    def check(self, knobs: Iterable[Knob] = ()) -> None:
        """Refuses a knob that is outside its range. `knobs` adds a rate law's own."""
        for knob in self._knobs(knobs):
            knob.check([*np.ravel(self[knob.name]), *self.own_values(knob.name).values()])
        for kmin, kmax in self.threshold_pairs():
            for low, high in np.broadcast(self[kmin], self[kmax]):
                if low > high:
                    raise InputError(f"{kmin} = {low:g} is above {kmax} = {high:g}; give both")

    def check_classes(self, names: Sequence[str]) -> None:
        """Refuses a knob of a class that the fabric lacks."""
        for owner, knob in (name.split(".") for name in self.of_classes):
            if owner not in names:
                raise unknown("class", owner, names)
            if owner == names[0] and (knob in THRESHOLDS or len(names) == 1):
                why = f"write {knob} alone" if knob in THRESHOLDS else "it shares with no other"
                raise InputError(f"{owner}.{knob}: {owner} is the fabric's first class; {why}")

    def threshold_pairs(self) -> list[tuple[str, str]]:
        """The names of the first class's kmin and kmax, and then of those that others have."""
        owners = dict.fromkeys(name.partition(".")[0] for name in self.of_classes)
        names = [(f"{each}.kmin_kb", f"{each}.kmax_kb") for each in owners]
        if self.by in ("fabric", "tier"):  # all are at host speed, so a class may have just one
            names = [(self._or_usual(kmin), self._or_usual(kmax)) for kmin, kmax in names]
        held = {*THRESHOLDS, *self.of_classes}
        return [("kmin_kb", "kmax_kb"), *(pair for pair in names if {*pair} <= held)]

    def _or_usual(self, name: str) -> str:
        return name if name in self.of_classes else name.partition(".")[2]

    def is_valid(self, knobs: Iterable[Knob] = ()) -> jax.Array:
        """`check` for the engine, whose values may be tracers, and have been rounded and scaled."""
        knobs = self._knobs(knobs)
        values = [jnp.ravel(jnp.asarray(self[knob.name], float)) for knob in knobs]
        limits = np.array([(0, 3e38) if knob.unit == "KB" else knob.limits for knob in knobs])
        limits += np.abs(limits) * [-_ROUNDING, _ROUNDING]
        low, high = np.repeat(limits, [*map(len, values)], axis=0).T
        every = jnp.concatenate(values)
        pairs = self.threshold_pairs()
        in_order = (jnp.all(self[kmin] <= self[kmax] * (1 + _ROUNDING)) for kmin, kmax in pairs)
        return reduce(and_, in_order, jnp.all((every >= low) & (every <= high)))

    def by_nic(self, ports: int) -> Self:
        """With a value at every port for each knob that NICs hold, so that they may differ."""
        names = [name for name in (*KNOBS, *self.own) if name not in THRESHOLDS]
        spread = self.replace(**{name: self[name] * np.ones(ports, np.float32) for name in names})
        return replace(spread, nics=self.nics)

    def __getitem__(self, name: str) -> Value:
        if name in KNOBS:
            return getattr(self, name)
        if name not in (further := self.own | self.of_classes):
            raise unknown("knob", name, [*KNOBS, *further])
        return further[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Setting) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        law = [f"law={self.law!r}"] * (self.law != "dcqcn")
        knobs = [f"{name}={self[name]}" for name in self._names()]
        nics = [f"nics={ {name: dict(own) for name, own in self.nics} }"] * bool(self.nics)
        return f"Setting({', '.join([*law, *knobs, *nics])})"

    def _knobs(self, further: Iterable[Knob]) -> list[Knob]:
        table = KNOBS | LAW_KNOBS[self.law] | {knob.name: knob for knob in further}
        held = [knob for name, knob in table.items() if name in KNOBS or name in self.own]
        return [*held, *filter(None, map(class_knob, self.of_classes))]

    def _names(self) -> list[str]:
        """A switch has its thresholds, whether or not the law heeds marks."""
        return list(dict.fromkeys((*LAW_KNOBS[self.law], *THRESHOLDS, *self.own, *self.of_classes)))


def speed_group(gbps: float) -> str:
    return _GROUP_FORMS["speed"][1].format(gbps)


def tier_group(tier: int) -> str:
    return _GROUP_FORMS["tier"][1].format(tier)


def _check_name(name: str, law: str, further: Iterable[str]) -> None:
    if name in (known := [*LAW_KNOBS[law], *THRESHOLDS, *further]) or class_knob(name):
        return
    if name not in EVERY_KNOB:
        raise unknown("knob", str(name), dict.fromkeys(known))
    owner = next(each for each, knobs in LAW_KNOBS.items() if name in knobs)
    raise InputError(f'{name} is no knob of {law.upper()}: leave it out, or set law = "{owner}"')


def _number(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(float(value))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number, not {value!r}") from None


def _plain(value: Value) -> Any:
    """The shortest Python number that is this float, so that float32's 0.2 stays 0.2."""
    array = np.asarray(value)
    if array.ndim:
        return [_plain(each) for each in array]
    number = float(str(array))
    return int(number) if number.is_integer() else number


def _others(knob: str) -> str:
    return OTHER_PORTS if class_knob(knob) else OTHER_NICS


def _apart(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, tuple]]:
    """Values by NIC, as the value of the other NICs and those that differ from it."""
    usual, nics = dict(values), {}
    for name, by_nic in values.items():
        if isinstance(by_nic, Mapping):
            if is_weight(name):
                raise InputError(f"{name} is one number, for all ports")
            if (others := _others(name)) not in by_nic:
                by = "port" if class_knob(name) else "NIC"
                raise InputError(f"{name} is given by {by}, but has no value for {others!r}")
            numbers = {str(nic): float(_number(name, each)) for nic, each in by_nic.items()}
            usual[name] = numbers[others]
            if own := sorted(each for each in numbers.items() if each[1] != usual[name]):
                nics[name] = tuple(own)
    return usual, nics


def _grouped_alike(now: Mapping[str, Any], new: Mapping[str, Any], scenario: Any) -> dict[str, Any]:
    """New thresholds laid over those that hold now, where the two are grouped in different ways.

    A number, or a tier's, is for a port at host speed, and so cannot stand for a speed's or port's.
    """
    layers = [
        (name, *_grouped({name: values[name]}))
        for name in THRESHOLDS
        for values in (now, new)
        if name in values
    ]
    kinds = {by for _, by, _, _ in layers} - {"fabric"}
    is_whole = all(name in new for name in THRESHOLDS)
    if not kinds or not new.keys() & THRESHOLDS or (is_whole and _covers(new, scenario)):
        return {}
    fabric, common = scenario.fabric, kinds.pop() if len(kinds) == 1 else "port"
    speed = fabric.port_gbps[fabric.marks] / fabric.host_gbps
    wanted = scenario.port_groups(common)
    merged: dict[str, Any] = {name: {} for name in THRESHOLDS}
    for name, by, groups, arrays in layers:
        held = dict(zip(groups or ("",), arrays[name].flat, strict=True))
        own = scenario.port_groups(by) if groups else [""] * len(speed)
        if missing := held.keys() - set(own) if by == "port" else None:
            raise InputError(f"the fabric has no switch port {min(missing)}")
        scales = KNOBS[name].scales and by in ("fabric", "tier") and common != "tier"
        for group, key, factor in zip(wanted, own, speed**scales, strict=True):
            if key in held:
                merged[name][group] = round(float(held[key] * factor), 9)
    return merged if wanted else {}


def _covers(values: Mapping[str, Any], scenario: Any) -> bool:
    """Whether the thresholds have a value for every port."""
    by, groups, _ = _grouped({name: values[name] for name in THRESHOLDS})
    return not groups or set(scenario.port_groups(by)) <= set(groups)


def _group(key: Any) -> tuple[By, str]:
    text = str(key).strip().lower()
    for by, (pattern, form) in _GROUP_FORMS.items():
        if match := re.fullmatch(pattern, text):
            return by, form.format(float(match[1]))
    if re.fullmatch(r"\d+>\d+(#\d+)?", text):
        return "port", text
    raise InputError(f"{key!r} is no speed ('400G'), tier ('tier 1') or port ('33>0')")


def _grouped(given: dict[str, Any]) -> tuple[By, tuple[str, ...], dict[str, np.ndarray]]:
    """The three thresholds as arrays over the same groups. A number serves every group."""
    maps = {
        name: {_group(key): value for key, value in values.items()}
        for name, values in given.items()
        if isinstance(values, Mapping)
    }
    if not maps:
        return "fabric", (), {name: _number(name, value) for name, value in given.items()}
    keys = list(dict.fromkeys(key for values in maps.values() for key in values))
    if len({by for by, _ in keys}) != 1:
        raise InputError("give thresholds by speed, by tier or by port, and by one of them only")
    arrays = {}
    for name, value in given.items():
        values = maps.get(name, dict.fromkeys(keys, value))
        if missing := [group for by, group in keys if (by, group) not in values]:
            raise InputError(f"{name} has no value for {missing[0]}")
        arrays[name] = np.array([_number(name, values[key]) for key in keys])
    return keys[0][0], tuple(group for _, group in keys), arrays
