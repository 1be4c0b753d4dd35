"""A scenario: a fabric, its traffic and its current setting."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from statistics import mode
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from difffabric.control.knobs import KNOBS, THRESHOLDS, class_knob
from difffabric.control.laws import nic_under
from difffabric.control.nic import Nic
from difffabric.control.setting import OTHER_PORTS, By, Setting, speed_group, tier_group
from difffabric.errors import InputError, unknown
from difffabric.fabric.names import Devices, numbered
from difffabric.fabric.nics import EVERY_NIC, nics_of
from difffabric.fabric.topology import Fabric
from difffabric.shown import Shown
from difffabric.traffic.graph import Traffic
from difffabric.traffic.nccl import Nccl
from difffabric.traffic.workload import Workload

MAX_TIME_US = 3.6e9  # an hour
MIN_STEP_US, MAX_STEP_US = 0.01, 100


@dataclass(frozen=True, eq=False, init=False)
class Scenario(Shown):
    """What is simulated. It never changes, so its arrays are built once; see `replace`.

    Several traffics or jobs run side by side, each on queue pairs of its own.
    """

    fabric: Fabric
    traffic: Traffic
    setting: Setting  # the current one: `simulate`'s default, and `tune`'s "before"
    nic: Nic
    name: str
    ecmp_seed: int  # for messages with no given path; 0 hashes as ns-3 does
    step_us: float
    limit_us: float | None  # where a run gives up; None works it out from the traffic
    phases: tuple[tuple[float, Traffic], ...]  # a weighted, short form of the traffic to tune on
    cautions: tuple[str, ...]  # what the input showed that a verdict must repeat
    sources: tuple[Any, ...]  # the dumps and files that gave `setting`, for a plan's way back
    nccl: Nccl | None  # the options that its file's traffic was made with; `calibrate` starts there

    def __init__(
        self,
        fabric: Fabric,
        traffic: Traffic | Workload | Sequence[Traffic | Workload],
        setting: Setting | str | None = None,
        nic: Nic | str = "connectx",
        *,
        name: str = "scenario",
        ecmp_seed: int = 0,
        step_us: float = 4.0,
        limit_us: float | None = None,
        phases: Sequence[tuple[float, Traffic]] = (),
        cautions: Sequence[str] = (),
        sources: Sequence[Any] = (),
        nccl: Nccl | None = None,
    ) -> None:
        work = _side_by_side(traffic, fabric)
        nic = nic if isinstance(nic, Nic) else Nic.named(nic)
        if isinstance(setting, str | None):
            setting = Setting.preset(setting or nic.preset, fabric)
        if not isinstance(setting, Setting):
            raise InputError("the setting must be a preset's name or a `Setting`: see `from_dict`")
        vars(self).update(
            fabric=work.traffic.with_its_priorities(fabric),
            traffic=work.traffic,
            setting=setting,
            nic=nic_under(nic, setting.law),
            name=name,
            ecmp_seed=ecmp_seed,
            step_us=step_us,
            limit_us=limit_us,
            phases=tuple(phases or work.phases),
            cautions=tuple(dict.fromkeys((*cautions, *work.cautions))),
            sources=tuple(sources),
            nccl=nccl,
        )
        self._check()

    def _check(self) -> None:
        self.traffic.check_hosts(self.fabric)
        self.traffic.class_on(self.fabric)
        self.setting.check_classes(self.fabric.class_names)
        self._check_step()
        if self.limit_us is not None and not 0 < self.limit_us <= MAX_TIME_US:
            raise InputError("the time limit must be above 0 and at most an hour")
        _ = self.traffic.generations  # raises for messages that wait in a circle
        self.group_of_ports(self.setting)
        for knob, own in self.setting.nics:
            self._ports_named(knob, [name for name, _ in own])
        for name in {*self.nic.ignore_cnps, *self.nic.send_no_cnps} - {EVERY_NIC}:
            if name not in nics_of(self.fabric):
                raise unknown("NIC", name, list(nics_of(self.fabric))[:64])

    def _check_step(self) -> None:
        if not MIN_STEP_US <= self.step_us <= MAX_STEP_US:
            raise InputError(
                f"the step must be from {MIN_STEP_US:g} to {MAX_STEP_US} us, not {self.step_us:g}"
            )

    def replace(self, **changes: Any) -> Self:
        """A copy with other fields. New traffic drops `phases`, and a new setting `sources`."""
        kept = {each.name: getattr(self, each.name) for each in fields(self)}
        if "traffic" in changes:
            kept["phases"] = ()
        if "setting" in changes:
            kept["sources"] = ()
        return type(self)(**kept | changes)

    def with_cautions(self, cautions: Sequence[str]) -> Self:
        return self.replace(cautions=(*self.cautions, *cautions)) if cautions else self

    def port_groups(self, by: By) -> list[str]:
        """The speed, tier or name of each port that marks, as a setting spells it."""
        fabric, marks = self.fabric, self.fabric.marks
        if by == "speed":
            return [speed_group(gbps) for gbps in fabric.port_gbps[marks]]
        if by == "tier":
            return [tier_group(tier) for tier in fabric.tier[fabric.port_node[marks]]]
        return [fabric.port_names[port] for port in np.flatnonzero(marks)]

    def group_of_ports(self, setting: Setting) -> np.ndarray:
        """For every port, which entry of the setting's thresholds is its own."""
        index = np.zeros(self.fabric.ports, dtype=int)
        if setting.by != "fabric":
            place = {group: i for i, group in enumerate(setting.groups)}
            wanted = self.port_groups(setting.by)
            if missing := [group for group in wanted if group not in place]:
                raise InputError(
                    f"the setting has thresholds by {setting.by}, but none for {missing[0]}"
                )
            index[self.fabric.marks] = [place[group] for group in wanted]
        return index

    def nic_named(self, name: str) -> str:
        """The fabric's own spelling of a NIC's name."""
        if name in (nics := nics_of(self.fabric)):
            return name
        if found := Devices(nics).find(name):
            return found
        raise unknown("NIC", name, list(nics)[:64])

    def at_nics(self, setting: Setting) -> Setting:
        """With a value for every port, and one that pads, of each knob in which NICs differ, or in
        which the ports of a class do.
        """
        spread = {}
        for name, own in setting.nics:
            held = np.full(self.fabric.ports + 1, np.nan)
            places, values = zip(*own, strict=True)
            for ports, value in zip(self._ports_named(name, places), values, strict=True):
                held[ports] = value
            xp = jnp if isinstance(setting[name], jax.Array) else np
            spread[name] = xp.where(np.isnan(held), setting[name], np.nan_to_num(held))
        return setting.replace(**spread) if spread else setting

    def _ports_named(self, knob: str, names: Sequence[str]) -> list[Any]:
        if not class_knob(knob):
            nics = nics_of(self.fabric)
            return [nics[self.nic_named(name)].port for name in names]
        ports: dict[str, Any] = {name: port for port, name in enumerate(self.fabric.port_names)}
        for gbps in np.unique(self.fabric.port_gbps):
            ports[speed_group(gbps)] = np.flatnonzero(self.fabric.port_gbps == gbps)
        if strays := [name for name in names if name not in ports]:
            raise InputError(f"{knob}: the fabric has no speed or port {strays[0]!r}")
        return [ports[name] for name in names]

    def class_threshold(self, name: str, by_port: np.ndarray) -> dict[str, float]:
        """How a setting writes a class's threshold that has these values at the ports that mark."""
        speed = self.fabric.port_gbps[self.fabric.marks] / self.fabric.host_gbps
        at_host = (by_port / speed ** KNOBS[name].scales).round(9).tolist()
        by_speed = set(zip(self.port_groups("speed"), at_host, strict=True))
        is_by_speed = len(by_speed) == len(dict(by_speed))
        named = dict(
            sorted(by_speed) if is_by_speed else zip(self.port_groups("port"), at_host, strict=True)
        )
        return {OTHER_PORTS: mode(at_host or [KNOBS[name].default])} | named

    def by_class(self, setting: Setting) -> Setting:
        """The same setting, with every knob that the classes after the first could have."""
        fabric, lacking = self.fabric, dict[str, Any]()
        for each in fabric.classes[1:]:
            lacking |= {} if each.strict else {f"{each.name}.weight": each.weight}
            for name in (k for k in THRESHOLDS if f"{each.name}.{k}" not in setting.of_classes):
                values = np.ravel(setting[name])[self.group_of_ports(setting)]
                scales = KNOBS[name].scales and setting.by in ("fabric", "tier")
                values = values * (fabric.port_gbps / fabric.host_gbps) ** scales
                lacking[f"{each.name}.{name}"] = self.class_threshold(name, values[fabric.marks])
        lacking = {name: value for name, value in lacking.items() if name not in setting.of_classes}
        return setting.replace(**lacking) if lacking else setting

    def weights(self, setting: Setting) -> dict[str, float]:
        """Each class's, under the setting."""
        return {
            each.name: float(setting.of_classes.get(f"{each.name}.weight", each.weight))
            for each in self.fabric.classes
        }

    def in_class(self, setting: Setting, name: str) -> dict[str, np.ndarray]:
        """One class's three thresholds as the ports that mark hold them."""
        fabric, spread = self.fabric, self.at_nics(self.by_class(setting))
        speed = np.append(fabric.port_gbps / fabric.host_gbps, 1)
        return {
            k: (spread[f"{name}.{k}"] * speed ** KNOBS[k].scales)[:-1][fabric.marks]
            for k in THRESHOLDS
        }

    @property
    def priority(self) -> int | None:
        """The first class's, if the scenario gives it."""
        own = self.fabric.classes[0].priority
        return self.nic.priority if own is None else own

    def __repr__(self) -> str:
        return f"Scenario({self.name!r}, {self.fabric}, {self.traffic}, nic={self.nic.name!r})"


def _side_by_side(traffic: Any, fabric: Fabric) -> Workload:
    parts = traffic if isinstance(traffic, Sequence) else [traffic]
    if not (isinstance(fabric, Fabric) and all(isinstance(p, Traffic | Workload) for p in parts)):
        raise InputError("a scenario takes a `Fabric`, then `Traffic` or a job's `.on(fabric)`")
    works = [part if isinstance(part, Workload) else Workload(part) for part in parts]
    if len(works) > 1 or (works and works[0].phases):
        names = numbered([_kind(work.traffic) for work in works])
        works = [
            work if work.traffic.job_runs else replace(work, traffic=work.traffic.named(name))
            for work, name in zip(works, names, strict=True)
        ]
    return Workload.merge(works, fabric)


def _kind(traffic: Traffic) -> str:
    """A training job's own name, or that of the traffic's one kind of collective."""
    jobs = [each.name for each in traffic.collectives if each.kind == "iteration"]
    names = set(jobs or (each.kind for each in traffic.collectives))
    return names.pop() if len(names) == 1 else "traffic"


def check_scenario(given: object) -> None:
    if not isinstance(given, Scenario):
        raise InputError(f"{given!r} is no Scenario; `load` reads one from a file or an example")
