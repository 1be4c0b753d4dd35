"""NICs' dumps as a scenario's knobs and behaviours. What the model lacks is refused."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from statistics import multimode
from typing import Any

import numpy as np
import pandas as pd

from difffabric.control.setting import OTHER_NICS
from difffabric.errors import at, warn
from difffabric.fabric.nics import EVERY_NIC, nics_of
from difffabric.formats.devices.connectx.dump import BY_PARAMETER, Dump, Port, knob_value
from difffabric.formats.devices.connectx.placing import Place, places
from difffabric.formats.devices.plan import some
from difffabric.formats.devices.switches import Switch
from difffabric.scenario import Scenario
from difffabric.traffic.graph import OWN_QUEUE_PAIR
from difffabric.unmodelled import is_ignored, not_modelled

# A plan is written from each dump, whichever server's it is. So `export` ignores this.
PLACES = "the places of dumps"
NEXT_BOOT = (
    "The NIC dump shows only Next Boot, which may not be what runs now: "
    "query with `mlxconfig -e` for the Current column."
)
_USUAL_PRIORITY = 3
_ROUTING = "roce_adaptive_routing_en"
_VARIANT = "selects a variant of DCQCN that is not modelled"
# Rows that are no knob: the values that are modelled, and what any other does (mstflint).
_MODELLED = {
    "roce_cc_algorithm": ({0}, "selects QCN, another algorithm, which is not modelled"),
    "user_programmable_cc": ({0}, "admits another algorithm, which is not modelled"),
    "pcc_int_en": ({0}, "admits another algorithm, which is not modelled"),
    "roce_cc_legacy_dcqcn_sw": ({0}, _VARIANT),
    "roce_cc_legacy_dcqcn": ({1}, "lets the card run another algorithm, which is not modelled"),
    "roce_cc_dcqcn_compatibility_mode": ({0}, _VARIANT),
    "roce_cc_compatibility_mode": ({0}, _VARIANT),
    "clamp_tgt_rate_after_time_inc": (
        {1},
        "lets only the byte counter's increases reset the target (CLAMP_TGT_RATE_AFTER_TIME_INC), "
        "and in the model the timer's do too",
    ),
    "rpg_max_rate": ({0}, "ends rate limiting below the port's speed, which is not modelled"),
    "roce_cc_shaper_coalesce": (
        {0, 2, 3},
        "gives all queue pairs to a destination one rate, and in the model each has its own",
    ),
}

Reader = Callable[[Port], Any]  # a port's value of something, or None if its dump does not show it


def with_nics(scenario: Scenario, dumps: Sequence[Dump]) -> Scenario:
    """The scenario with the knobs that these dumps show, among its earlier ones."""
    nics, knobs = _Nics(scenario), {}
    shown = {row for dump in dumps for port in dump.ports for row in port.held}
    for row, knob in BY_PARAMETER.items():
        if row in shown:
            now = float(scenario.setting[knob.name])
            knobs[knob.name] = nics.by_nic(_knob(row), now, row) or now
    nics.cautions += [NEXT_BOOT] * any(dump.next_boot_only for dump in dumps)
    with at(dumps[0].source):
        setting = scenario.setting.overlaid(knobs, scenario)
    return nics.cautioned(scenario.replace(setting=setting, sources=scenario.sources))


def with_behaviours(scenario: Scenario, earlier: Scenario) -> Scenario:
    """With what the dumps' other rows say. That rests on the switches too, so it comes last."""
    nics, priority = _Nics(scenario), _priority(scenario)
    changes: dict[str, Any] = {}
    for field, point in (("ignore_cnps", "rp"), ("send_no_cnps", "np")):
        rows = f"roce_{point}/enable/{priority}", *["roce_cc_prio_mask"] * (point == "rp")
        if is_on := nics.by_nic(_is_on(point, priority), True, *rows):
            off = [k for k in nics_of(scenario.fabric) if not is_on.get(k, is_on[OTHER_NICS])]
            changes[field] = tuple(off) if any(is_on.values()) else (EVERY_NIC,)
    is_assumed = scenario.priority is None and not _lossless(scenario)
    if is_assumed and any(map(_is_partly_on, nics.ports)):
        nics.cautions.append(
            f"The NIC dump has DCQCN on for some priorities only, and RoCE is taken to use "
            f"{priority}: give a switch's configuration, or `priority` in [nic]."
        )
    for port in nics.ports:
        if _is_on("rp", priority)(port) is not False:
            nics.refuse_rows(port)
        nics.refuse_unlike_classes(port, priority)
    changes["cnp_gap"] = nics.for_all(_cnp_gap, "roce_cc_cnp_moderation") or scenario.nic.cnp_gap
    shares, was = nics.cnps_share_class(priority), _priority(earlier)
    before = (port for dump in _sources(earlier, Dump) for port in dump.ports)
    if shares or any(_cnps_share(port, was) == {True} for port in before):
        changes["cnps_pass_queues"] = not shares
    fabric = scenario.fabric
    if (routing := nics.routing(earlier)) != fabric.routing:
        fabric = fabric.replace(routing=routing)
    return nics.cautioned(scenario.replace(nic=scenario.nic.replace(**changes), fabric=fabric))


class _Nics:
    """A scenario's NICs, as all its dumps show them."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.places = places(_sources(scenario, Dump), scenario.fabric)
        used = {port for place in self.places for layer in place.layers for port in layer}
        self.ports = sorted(used, key=lambda p: (p.source, p.server, p.device, p.number, p.repeat))
        self.cautions: list[str] = []
        self._said = set(scenario.cautions)

    def cautioned(self, scenario: Scenario) -> Scenario:
        for caution in dict.fromkeys(self.cautions).keys() - set(scenario.cautions):
            warn(caution)
        return scenario.with_cautions(self.cautions)

    def refuse(self, port: Port, row: str, cause: str, way_on: str = "") -> None:
        """Each cause once, so that what a scenario file ignores stays ignored under `--current`."""
        word = port.words[row]
        if (said := f"Ignored as asked: {word} {cause}.") not in self._said:
            self._said.add(said)
            with at(port.source):
                not_modelled(word, f"{word} {cause}", way_on)

    def by_nic(self, read: Reader, now: Any, *rows: str) -> dict[str, Any]:
        """Where the dumps agree, they stand for every NIC. Otherwise one with no dump is taken to
        be as its server's others, or as most are; where neither tells, it stays as it is `now`.
        """
        if len(values := {*map(read, self.ports)} - {None}) < 2:
            return {OTHER_NICS: values.pop()} if values else {}
        found: dict[str, Any] = {}
        for place in self.places:
            if (value := self._value(place, read, rows)) is not None:
                found |= dict.fromkeys(place.nics, value)
        rest = [name for name in nics_of(self.scenario.fabric) if name not in found]
        if rest and found:
            self.cautions.append(
                f"The NICs' dumps differ, and {some(rest, 3)} may hold other values than those "
                "taken: the commonest of the dumps, or else the scenario's."
            )
        modes = multimode(found.values())
        usual = modes[0] if len(modes) == 1 else now if rest or now in modes else min(modes)
        return {OTHER_NICS: usual} | found

    def _value(self, place: Place, read: Reader, rows: Sequence[str]) -> Any:
        for layer in place.layers:
            ports = {value: port for port in layer if (value := read(port)) is not None}
            if len(ports) == 1:
                return next(iter(ports))
            if ports:
                first, second, *_ = ports.values()
                if not is_ignored(PLACES):
                    self.refuse(
                        first,
                        next(row for row in rows if row in first.held),
                        f"differs between {_label(first)} and {_label(second)}, and nothing says "
                        "which of the fabric's NICs each is",
                        "name each file after its server, and each NIC as the cabling does",
                    )
                return None
        values = {*map(read, place.neighbours)} - {None}
        return values.pop() if len(values) == 1 else None

    def for_all(self, read: Reader, *rows: str) -> Any:
        """Something of which the model has one value for every NIC."""
        ports = {value: port for port in self.ports if (value := read(port)) is not None}
        if len(ports) < 2:
            return next(iter(ports), None)
        first, second, *_ = ports.values()
        cause = (
            f"differs between {_label(first)} and {_label(second)}, and is modelled alike on all"
        )
        self.refuse(first, next(row for row in rows if row in first.held), cause)
        return None

    def refuse_rows(self, port: Port) -> None:
        for row, (modelled, cause) in _MODELLED.items():
            if row in port.held and port.held[row] not in modelled and self._bears(row, port):
                self.refuse(port, row, f"= {port.held[row]} {cause}")

    def refuse_unlike_classes(self, port: Port, priority: int) -> None:
        """In the model a NIC runs DCQCN for all classes, or for none."""
        for own, point in product(self.scenario.fabric.classes[1:], ("rp", "np")):
            if own.priority is None:
                continue
            first, later = (_is_on(point, each)(port) for each in (priority, own.priority))
            if {first, later} == {True, False}:
                row = f"roce_{point}/enable/{own.priority}"
                on, off = (priority, own.priority) if first else (own.priority, priority)
                self.refuse(
                    port,
                    row if row in port.held else "roce_cc_prio_mask",
                    f"has DCQCN on for priority {on} and off for {off}, "
                    "and the model has it alike for all classes",
                )

    def _bears(self, row: str, port: Port) -> bool:
        held, fabric = port.held, self.scenario.fabric
        match row:
            case "user_programmable_cc" | "pcc_int_en":
                return held.get("roce_cc_legacy_dcqcn") != 1
            case "roce_cc_legacy_dcqcn":
                return not held.get("roce_cc_legacy_dcqcn_sw")
            case "clamp_tgt_rate_after_time_inc":  # under a clamp, every cut resets the target
                return not held.get("clamp_tgt_rate", self.scenario.setting.clamp_target)
            case "rpg_max_rate":
                nics = [nic.port for nic in nics_of(fabric).values()]
                return held[row] < 1000 * fabric.port_gbps[nics].max(initial=0)
            case "roce_cc_shaper_coalesce":
                return _has_parallel_queue_pairs(self.scenario)
        return True

    def cnps_share_class(self, priority: int) -> bool | None:
        for port in self.ports:
            if len(_cnps_share(port, priority)) > 1:
                self.refuse(
                    port,
                    "cnp_802p_prio",
                    f"and CNP_DSCP differ on whether CNPs share priority {priority} with the data",
                    "leave out the row that your switches do not go by",
                )

        def read(port: Port) -> bool | None:
            return says.pop() if len(says := _cnps_share(port, priority)) == 1 else None

        return self.for_all(read, "cnp_dscp", "cnp_802p_prio", "cnp_dscp_mode", "cnp_res_prio_mode")

    def routing(self, earlier: Scenario) -> str:
        """Switches route a NIC's packets adaptively only if it allows them to."""
        routing = self.scenario.fabric.routing
        is_settled = routing == "spray" or (routing == "ecmp" and _sources(self.scenario, Switch))
        if is_settled or not len(self.scenario.fabric.uplinks):
            return routing
        allows = self.for_all(lambda port: port.held.get(_ROUTING), _ROUTING)
        if allows is None or bool(allows) == (routing == "adaptive"):
            return routing
        if not allows and (earlier.fabric.routing != routing or _sources(earlier, Switch)):
            return "ecmp"  # it was the switches' configuration that said otherwise
        port = next(port for port in self.ports if _ROUTING in port.held)
        if allows:
            cause = "allows adaptive routing, and nothing shows whether the switches do it"
            self.refuse(port, _ROUTING, cause, 'give their configuration or routing = "adaptive"')
        else:
            self.refuse(port, _ROUTING, "forbids the adaptive routing that the scenario has")
        return routing


def _sources(scenario: Scenario, kind: type) -> list[Any]:
    return [each for each in scenario.sources if isinstance(each, kind)]


def _lossless(scenario: Scenario) -> set[int]:
    return {priority for each in _sources(scenario, Switch) for priority in each.lossless()}


def _priority(scenario: Scenario) -> int:
    if scenario.priority is not None:
        return scenario.priority
    lossless = _lossless(scenario) or {_USUAL_PRIORITY}
    return _USUAL_PRIORITY if _USUAL_PRIORITY in lossless else min(lossless)


def _knob(row: str) -> Reader:
    return lambda port: knob_value(row, port.held[row]) if row in port.held else None


def _is_on(point: str, priority: int) -> Reader:
    """Whether DCQCN runs, at the reaction point (`rp`) or at the notification point (`np`)."""

    def read(port: Port) -> bool | None:
        held = port.held
        if point == "rp" and "roce_cc_prio_mask" in held:
            return bool(held["roce_cc_prio_mask"] >> priority & 1)
        enabled = held.get(f"roce_{point}/enable/{priority}")
        return None if enabled is None else bool(enabled)

    return read


def _is_partly_on(port: Port) -> bool:
    """Off at the usual priority and on at another, which may then be RoCE's."""
    is_on = [_is_on("rp", priority)(port) for priority in range(8)]
    return is_on[_USUAL_PRIORITY] is False and any(is_on)


def _cnps_share(port: Port, priority: int) -> set[bool]:
    """What each row says of whether CNPs queue with the data. Eight DSCPs map to a priority."""
    held, says = port.held, set()
    if held.get("cnp_dscp_mode") == 2:  # that of the marked packet
        return {True}
    if "cnp_dscp" in held:
        says.add(held["cnp_dscp"] // 8 == priority)
    if held.get("cnp_res_prio_mode"):  # likewise, where switches go by the VLAN's tag
        return says or {True}
    return says | ({held["cnp_802p_prio"] == priority} if "cnp_802p_prio" in held else set())


def _has_parallel_queue_pairs(scenario: Scenario) -> bool:
    traffic = scenario.traffic
    is_own = (traffic.queue_pair == OWN_QUEUE_PAIR) | (not scenario.nic.lasting_queue_pairs)
    pair = np.where(is_own, -1 - np.arange(len(is_own)), traffic.queue_pair)
    pairs = pd.DataFrame({"src": traffic.src, "dst": traffic.dst, "pair": pair})[traffic.crosses]
    return bool(pairs.drop_duplicates().duplicated(["src", "dst"]).any())


def _cnp_gap(port: Port) -> str | None:
    return {1: "port", 2: "queue-pair"}.get(port.held.get("roce_cc_cnp_moderation", 0))


def _label(port: Port) -> str:
    words = [Path(port.source).name, port.server, port.device, f"port {port.number}"]
    return f"{words[0]} ({', '.join(filter(None, words[1:]))})"
