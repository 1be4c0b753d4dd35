"""ECN thresholds as devices hold them, port by port, and back to a setting's shortest form."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from difffabric.control.knobs import THRESHOLDS
from difffabric.control.setting import Setting, speed_group
from difffabric.fabric.topology import Fabric
from difffabric.scenario import Scenario


class Ecn(NamedTuple):
    kmin_kb: float
    kmax_kb: float
    pmax: float

    def scaled(self, factor: float) -> "Ecn":
        return Ecn(self.kmin_kb * factor, self.kmax_kb * factor, self.pmax)


class Profile(NamedTuple):
    """The thresholds that some ports of one speed share. `group` is a tier, a port or empty."""

    gbps: float
    group: str
    ecn: Ecn

    @property
    def name(self) -> str:
        """A name that every switch accepts."""
        group = (
            self.group.replace("tier ", "T").replace(">", "to").replace("#", "n").replace(" ", "_")
        )
        speed = speed_group(self.gbps).replace(".", "p")
        return "_".join(filter(None, ["DIFFFABRIC", group, speed]))

    @classmethod
    def parse(cls, name: str) -> "Profile | None":
        """The speed and group in one of our own names."""
        if match := re.fullmatch(r"DIFFFABRIC_(?:(T\d+|\d+to\d+(?:n\d+)?)_)?(\d+(?:p\d+)?)G", name):
            group = (match[1] or "").replace("to", ">").replace("n", "#").replace("T", "tier ")
            return cls(float(match[2].replace("p", ".")), group, Ecn(0, 0, 0))
        return None

    @property
    def ports(self) -> str:
        return f"ports of {self.gbps:g} Gb/s" + f" ({self.group})" * bool(self.group)


def marking_speeds(fabric: Fabric) -> list[float]:
    return np.unique(fabric.port_gbps[fabric.marks]).tolist()


def profiles(scenario: Scenario, setting: Setting) -> list[Profile]:
    """One profile for each port speed, and for each tier or port where those differ."""
    fabric, values = scenario.fabric, setting.to_dict()
    entries = scenario.group_of_ports(setting)[fabric.marks].tolist()
    found = []
    for gbps, entry in sorted(set(zip(fabric.port_gbps[fabric.marks], entries, strict=True))):
        group = setting.groups[entry] if setting.groups else ""
        ecn = Ecn(*(values[name][group] if group else values[name] for name in THRESHOLDS))
        if setting.by in ("fabric", "tier"):
            ecn = ecn.scaled(float(gbps) / fabric.host_gbps)
        found.append(Profile(float(gbps), "" if setting.by == "speed" else group, ecn))
    if len({(each.gbps, each.ecn) for each in found}) == len(marking_speeds(fabric)):
        return list(dict.fromkeys(each._replace(group="") for each in found))
    return found


def port_profiles(scenario: Scenario, setting: Setting) -> dict[int, Profile]:
    """The profile of each port that marks."""
    fabric, entries = scenario.fabric, scenario.group_of_ports(setting)
    found = {(each.gbps, each.group): each for each in profiles(scenario, setting)}
    return {
        port: found.get((gbps, "")) or found[gbps, setting.groups[entries[port]]]
        for port, gbps in enumerate(fabric.port_gbps.tolist())
        if fabric.marks[port]
    }


def at_ports(scenario: Scenario, setting: Setting) -> dict[int, Ecn]:
    return {port: each.ecn for port, each in port_profiles(scenario, setting).items()}


def of_class(scenario: Scenario, setting: Setting, name: str) -> dict[int, Ecn]:
    """`at_ports`, for a class after the first."""
    rows = np.transpose([*scenario.in_class(setting, name).values()]).round(9).tolist()
    return dict(
        zip(np.flatnonzero(scenario.fabric.marks).tolist(), map(Ecn._make, rows), strict=True)
    )


def from_ports(by_port: Mapping[int, Ecn], scenario: Scenario) -> dict[str, Any]:
    """The knobs for these thresholds of all ports that mark: by speed, by tier, or else by port."""
    fabric, ports = scenario.fabric, sorted(by_port)
    speeds, values = fabric.port_gbps[ports].tolist(), [by_port[port] for port in ports]
    by_gbps = set(zip(speeds, values, strict=True))
    if len(by_gbps) == len(set(speeds)):
        return from_speeds(dict(sorted(by_gbps)), fabric.host_gbps)
    at_host = [
        ecn.scaled(fabric.host_gbps / gbps) for gbps, ecn in zip(speeds, values, strict=True)
    ]
    by_tier = set(zip(scenario.port_groups("tier"), at_host, strict=True))
    if len(by_tier) == len(dict(by_tier)):
        return from_groups(dict(sorted(by_tier)))
    return from_groups(dict(zip(scenario.port_groups("port"), values, strict=True)))


def from_speeds(by_gbps: Mapping[float, Ecn], host_gbps: float) -> dict[str, Any]:
    """Scalars at host speed where the thresholds are proportional to speed, else by speed."""
    at_host = np.array([ecn.scaled(host_gbps / gbps) for gbps, ecn in by_gbps.items()])
    if np.allclose(at_host, at_host[0], rtol=1e-9, atol=0):
        return dict(zip(THRESHOLDS, at_host[0].round(9).tolist(), strict=True))
    return from_groups({speed_group(gbps): ecn for gbps, ecn in by_gbps.items()})


def from_groups(by_group: Mapping[str, Ecn]) -> dict[str, Any]:
    return {
        name: {group: getattr(ecn, name) for group, ecn in by_group.items()} for name in THRESHOLDS
    }
