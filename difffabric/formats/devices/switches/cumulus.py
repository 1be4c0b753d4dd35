"""Cumulus Linux's NVUE, as `nv config show -o commands` prints it."""

import math
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product, takewhile
from math import prod
from typing import Self

from difffabric import units
from difffabric.errors import InputError
from difffabric.fabric.pfc import Pfc
from difffabric.fabric.topology import Fabric
from difffabric.files import PathLike
from difffabric.formats.devices.plan import comment, quoted, shell_script
from difffabric.formats.devices.switches.switch import (
    MAX_PORTS,
    QUEUES,
    ROCE_CLASS,
    SPECTRUM_STEP_BYTES,
    Balancing,
    Change,
    DropsError,
    Key,
    LackError,
    Queue,
    Statements,
    Switch,
    Wanted,
    Weights,
    by_holder,
    check_one_switch,
    check_size,
    configuration_text,
    expanded,
    is_ours,
    new_name,
    port_range,
    shaped,
)
from difffabric.formats.devices.thresholds import Ecn, Profile

_DEFAULT = "default-global"
_PROFILES = ("qos", "congestion-control")
_LOSSLESS_BUFFER = ("qos", "advance-buffer-config", _DEFAULT, "ingress-lossless-buffer")
_MODEL = ("platform", "model")  # no statement of NVUE's: it is kept from `nv show platform`
_FIELDS = ("min-threshold", "max-threshold", "probability")
# From NVIDIA's guide: what a class starts from, and what `lossy-multi-tc` gives classes 1 to 3.
_DEFAULTS = dict(zip(_FIELDS, ("150000", "1500000", "100"), strict=True))
_MULTI_TC = dict(zip(_FIELDS, ("166912", "239616", "5"), strict=True))
_ROCE_WEIGHTS = {0: 50.0, ROCE_CLASS: 50.0, 6: math.inf}  # likewise, by class, under `qos roce`
_SWITCHES_ON = ("roce", "pfc-watchdog", "adaptive-routing")  # these need no value
_HOSTNAME = ("system", "hostname")
_COMMAND = re.compile(  # after a prompt, but not in a comment
    r"(?im)^(?:[^\s#]\S*[$#]|\$)?[ \t]*+(\"?)(?:sudo[ \t]+)?nv[ \t]+(set|unset)[ \t]+(.*)"
)
_OTHER_VIEWS = re.compile(r"(?m)^- set:|^ECN Configurations|^congestion-control")


class Cumulus(Switch):
    """A queue's place is a profile and a traffic class."""

    system = "cumulus"
    marking_word = "congestion-control"
    pfc_words = "`qos roce mode lossless` or `qos pfc`"
    save = ("nv show platform", "nv config show -o commands")
    saved_as = "switch.txt"
    verify = ("nv show qos congestion-control", f"nv show qos congestion-control {_DEFAULT}")
    has_default_port = True

    @staticmethod
    def recognizes(text: str) -> bool:
        return bool(_COMMAND.search(text) or _OTHER_VIEWS.search(text))

    @classmethod
    def read(cls, path: PathLike) -> Self:
        text = configuration_text(path)
        statements = _configured(text)
        if not statements:
            raise InputError("of Cumulus, give the output of `nv config show -o commands`")
        if model := re.search(r"(?im)^[ \t#]*+(?:model|product-name)\b.*SN([345])\d{3}", text):
            statements[_MODEL] = model[1]
        return cls(statements, str(path), is_excerpt=is_ours(text))

    @property
    def hostname(self) -> str:
        return self.statements.get(_HOSTNAME, "")

    def _state(self, *path: str) -> bool | None:
        """Whether a feature is on, in any release's words; None if it is not mentioned."""
        row = self.row(*path)
        if not row and path not in self.statements:
            return None
        return not _is_off(row.get("enable", row.get("state", "")))

    @cached_property
    def _mode(self) -> str:
        is_on = self._state("qos", "roce")
        return self.row("qos", "roce").get("mode", "lossless") if is_on else ""

    @cached_property
    def _bonds(self) -> dict[str, str]:
        return {key[3]: key[0] for key in self.under("interface") if key[1:3] == ("bond", "member")}

    def _bound(self, port: str, feature: str) -> str:
        """The port's profile for a feature. A bond's prevails."""
        keys = [
            ("interface", p, "qos", feature, "profile") for p in (self._bonds.get(port, port), port)
        ]
        return next((self.statements[k] for k in keys if k in self.statements), _DEFAULT)

    def bundle(self, port: str) -> str:
        bond = self._bonds.get(port, port)
        return bond if self.row("interface", bond, *_PROFILES) else port

    def ports(self) -> list[str]:
        named = dict.fromkeys([*self.names("interface"), *self._bonds])
        return [port for port in named if port.startswith("swp")] or [""] * (not self.is_excerpt)

    def is_in_use(self, port: str) -> bool:
        link = self.under("interface", port, "link")
        return link.get(("state",)) != "down" and not any(key[0] == "breakout" for key in link)

    def gbps(self, port: str) -> float | None:
        speed = self.row("interface", port, "link").get("speed", "")
        return units.gbps(speed) if speed[:1].isdigit() else None

    def _priorities(self, port: str) -> list[int]:
        path = ("qos", "pfc", self._bound(port, "pfc"))
        row = self.row(*path)
        if _is_off(row.get("tx", "")) or _is_off(row.get("rx", "")):
            return []
        listed = [*map(int, self.names(*path, "switch-priority"))]
        return listed or [ROCE_CLASS] * self._mode.startswith("lossless")

    def lossless(self) -> list[int]:
        return sorted({each for port in self.ports() for each in self._priorities(port)})

    def lossless_queues(self, port: str) -> list[int]:
        return [self.queue_of(port, each) for each in self._priorities(port)]

    def queue_of(self, port: str, priority: int) -> int:
        path = ("qos", "egress-queue-mapping", _DEFAULT, "switch-priority", str(priority))
        merged = self._mode not in ("", "lossy-multi-tc") and priority not in (ROCE_CLASS, 6)
        return units.natural(self.row(*path).get("traffic-class", 0 if merged else priority))

    def _scheduling(self, queue: Queue) -> Key:
        profile = self._bound(queue.port, "egress-scheduler")
        return "qos", "egress-scheduler", profile, "traffic-class", str(queue.number)

    def weight(self, queue: Queue) -> float | None:
        row = self.row(*self._scheduling(queue))
        if not row and self._mode in ("lossless", "lossy"):
            return _ROCE_WEIGHTS.get(queue.number)
        if row.get("mode") == "strict":
            return math.inf
        return units.number(row["bw-percent"]) if "bw-percent" in row else None

    def drop_share(self, queue: Queue) -> float | None:
        row = self.row(
            *_LOSSLESS_BUFFER[:-1], "egress-lossy-buffer", "traffic-class", str(queue.number)
        )
        return _share(row.get("shared-alpha", ""))

    def place(self, port: str, number: int) -> Key:
        return self._bound(port, "congestion-control"), str(number)

    def _class(self, name: str, number: str) -> dict[str, str]:
        """A class that is configured at all marks, unless it says not to."""
        own = self.row(*_PROFILES, name, "traffic-class", number)
        if name == _DEFAULT and self._mode == "lossy-multi-tc" and number in "123":
            return _MULTI_TC | own
        by_default = name == _DEFAULT and number in ["0", *[str(ROCE_CLASS)] * bool(self._mode)]
        return _DEFAULTS | own if own or by_default else {}

    def marks(self, place: Key) -> bool:
        row = self._class(*place)
        return bool(row) and not _is_off(row.get("ecn", ""))

    def queues(self, port: str, number: int | None = None) -> list[Queue]:
        """Class 0 marks on every switch, so that is no sign of RoCE."""
        known = number is not None or self.lossless_queues(port)
        return super().queues(port, number if known else ROCE_CLASS)

    def profiles(self) -> dict[str, Key]:
        numbers = sorted({q.number for port in self.ports() or [""] for q in self.queues(port)})
        places = product(dict.fromkeys([_DEFAULT, *self.names(*_PROFILES)]), map(str, numbers))
        return {place[0]: place for place in places if self.marks(place)}

    def ecn(self, place: Key, gbps: float, fabric: Fabric) -> Ecn:
        row = self._class(*place)
        low, high, percent = (units.number(row[field], whole=True) for field in _FIELDS)
        return Ecn(low / 1000, high / 1000, percent / 100)

    def pfc(self, queue: Queue) -> Pfc:
        """From the lossless ingress buffer: `shared-alpha alpha_1_8` is 1/8 of the free pool."""
        row, times = self.row(*_LOSSLESS_BUFFER), self.row("qos", "pfc-watchdog")
        share = _share(row.get("shared-alpha", ""))
        static_bytes = None if share else units.number(row.get("shared-bytes", 0), whole=True)
        polls, poll_ms = times.get("robustness", 3), times.get("polling-interval", 100)
        is_watched = self._state("interface", queue.port, "qos", "pfc-watchdog")
        watchdog_us = 1000 * units.number(polls) * units.number(poll_ms) if is_watched else None
        return Pfc(share, static_bytes or None, watchdog_us=watchdog_us)

    def lacks(self, queue: Queue, fabric: Fabric) -> Iterator[LackError]:
        if not self.marks(queue.place) and not _is_off(self._class(*queue.place).get("red", "off")):
            yield DropsError("red", "red enable")
        shaper = ("qos", "egress-shaper", self._bound(queue.port, "egress-shaper"))
        rates = self.row(*shaper) | self.row(*shaper, "traffic-class", str(queue.number))
        for name in rates.keys() & {"port-max-rate", "max-rate"}:
            yield shaped("egress-shaper", f"{name} {rates[name]}")
        row = self.row("qos", "pfc", self._bound(queue.port, "pfc")) | self.row(*_LOSSLESS_BUFFER)
        unread: list[str] = [name for name in ("xoff-threshold", "xon-threshold") if name in row]
        unread += ["shared-alpha"] * ("shared-alpha" in row and not _share(row["shared-alpha"]))
        for name in unread if not (fabric.pfc.share or fabric.pfc.threshold_bytes) else ():
            cause = f"`{name} {row[name]}` moves PFC's pauses, and is not modelled"
            yield LackError(name, cause, "give `share` or `threshold` under [fabric.pfc]")

    def balancing(self) -> Balancing | None:
        feature = ("router", "adaptive-routing")
        states = {self._state("interface", port, *feature) for port in self.names("interface")}
        whole = self._state(*feature)
        is_on = whole is not False and (True in states or (whole and False not in states))
        return Balancing("adaptive-routing", per_packet=True) if is_on else None

    @cached_property
    def _series(self) -> str:
        """Before Spectrum-4, no port runs at 800G."""
        return self.statements.get(_MODEL, "5" * (800 in map(self.gbps, self.ports())))

    def step_bytes(self, fabric: Fabric) -> float:
        if self._series and fabric.ecn_step_bytes == 1:
            return SPECTRUM_STEP_BYTES[self._series]
        return fabric.ecn_step_bytes

    def changed(self, wanted: Wanted, fabric: Fabric) -> Statements:
        """Ports that want other thresholds than the rest get a copy of all their classes."""
        new, taken = dict(self.statements), set(self.names(*_PROFILES))
        for usual, others in by_holder(wanted):
            for place, change in usual:
                new |= self._written(place[0], place, change)
            for changes, queues in others.items():
                taken.add(copy := new_name(queues[0].gbps, taken))
                for number in map(str, QUEUES):
                    row = self._class(queues[0].place[0], number).items()
                    new |= {(*_PROFILES, copy, "traffic-class", number, k): v for k, v in row}
                for place, change in changes:
                    new |= self._written(copy, place, change)
                new |= {("interface", q.port, *_PROFILES, "profile"): copy for q in queues}
        return new

    def weighted(self, weights: Weights) -> Statements:
        new = dict(self.statements)
        for queue, weight in weights:
            place = self._scheduling(queue)
            new |= {(*place, "mode"): "dwrr", (*place, "bw-percent"): str(weight)}
        return new

    def _written(self, name: str, place: Key, change: Change) -> Statements:
        values = zip(_FIELDS, change.whole(), strict=True)
        row = {field: str(value) for field, value in values if value is not None}
        if not self.marks(place):
            row["ecn"] = "enabled" if "disabled" in self._class(*place).values() else "enable"
        return {(*_PROFILES, name, "traffic-class", place[1], k): v for k, v in row.items()}

    def defined(self, profiles: Sequence[Profile], number: int, fabric: Fabric) -> Statements:
        """On a switch that is not known, ports at host speed take the default profile."""
        new: Statements = {}
        for profile in profiles:
            usual = (profile.gbps == fabric.host_gbps and not profile.group) or len(profiles) == 1
            name = _DEFAULT if usual and not self.statements else profile.name
            new |= self._written(name, (name, str(number)), Change(*profile.ecn))
        return new

    def by_hand(self, profile: Profile, number: int) -> str:
        return (
            f"Where {profile.name} is set below, add to it the other classes of the profile that "
            f"{profile.ports} have now. Then: nv set interface PORTS {' '.join(_PROFILES)} "
            f"profile {profile.name}. Ports with no profile take {_DEFAULT}."
        )

    def commands(self, old: Statements, new: Statements, notes: Sequence[str]) -> dict[str, str]:
        """A profile or a class that the change made goes whole."""
        kept = {key[:depth] for key in new for depth in (3, 5)} | {(*_PROFILES, _DEFAULT)}
        gone = [
            next((key[:n] for n in (3, 5) if key[:2] == _PROFILES and key[:n] not in kept), key)
            for key in reversed(old)
            if key not in new
        ]
        commands = [("set", *key, value) for key, value in new.items() if old.get(key) != value]
        commands += [("unset", *key) for key in dict.fromkeys(gone)]
        if not (lines := [f"nv {' '.join(map(quoted, words))}" for words in commands]):
            return {".sh": shell_script(comment("Nothing to change."))}
        return {".sh": shell_script(*map(comment, notes), *lines, "nv config apply")}


def _configured(text: str) -> Statements:
    """What the commands leave set, when they are run in turn."""
    said: list[tuple[Key, str]] = []
    unset_at: dict[Key, int] = {}
    count = 0
    for quote, verb, command in _COMMAND.findall(text):
        words = _words(command.rstrip('" ') if quote else command)
        if verb.lower() == "set":
            said += (each := _statements(words)).items()
        else:
            unset_at |= dict.fromkeys(each := dict.fromkeys(_keys(words), ""), len(said))
        check_size(count := count + len(each))
    check_one_switch(value for key, value in said if key == _HOSTNAME)
    depths = {*map(len, unset_at)}
    return {
        key: value
        for at, (key, value) in enumerate(said)
        if all(unset_at.get(key[:depth], 0) <= at for depth in depths)
    }


def _words(command: str) -> list[str]:
    words = command.split()
    if "'" in command or '"' in command:
        with suppress(ValueError):  # an apostrophe in a description
            words = shlex.split(command)
    return list(takewhile(lambda word: not word.startswith("#"), words))


def _statements(words: list[str]) -> Statements:
    """NVUE writes several in one: `traffic-class 0,3` and `interface swp1-4,9`."""
    if len(words) < 2 or "description" in words[:3]:
        return {}
    if tuple(words[:2]) == _PROFILES and words[7:]:  # several of a class's values on one line
        pairs = zip(words[5::2], words[6::2], strict=False)
        return {k: v for pair in pairs for k, v in _statements([*words[:5], *pair]).items()}
    is_member = words[-2] in ("switch-priority", "member", "interface")
    is_feature = words[-1] in _SWITCHES_ON and words[-2] in ("qos", "router")
    path, value = (words, "") if is_member or is_feature else (words[:-1], words[-1])
    return {(*k, "") if len(k) == 2 and k[0] == "interface" else k: value for k in _keys(path)}


def _keys(path: list[str]) -> list[Key]:
    choices = [_items(before, word) for before, word in zip(["", *path], path, strict=False)]
    if prod(map(len, choices)) > MAX_PORTS:
        raise InputError(f"`{' '.join(path):.60}` stands for over {MAX_PORTS:,} statements")
    return list(product(*choices)) if path else []


def _items(before: str, word: str) -> list[str]:
    if before in ("traffic-class", "switch-priority"):
        return [*map(str, expanded(word))]
    return port_range(word) if before in ("interface", "member") else [word]


def _is_off(word: str) -> bool:
    return word.lower() in ("off", "disable", "disabled")


def _share(alpha: str) -> float | None:
    match = re.fullmatch(r"alpha_([1-9]\d?)(?:_([1-9]\d{0,2}))?", alpha.lower())
    return int(match[1]) / int(match[2] or 1) if match else None
