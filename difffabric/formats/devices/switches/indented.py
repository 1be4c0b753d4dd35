"""What EOS and NX-OS share: configurations in which indentation nests each mode's statements."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import ClassVar, Self

from difffabric import units
from difffabric.errors import InputError, at, warn
from difffabric.fabric.names import port_key
from difffabric.fabric.topology import Fabric
from difffabric.files import PathLike
from difffabric.formats.devices.plan import comment, script
from difffabric.formats.devices.switches.switch import (
    GIVE_THRESHOLDS,
    Change,
    Key,
    LackError,
    Queue,
    Statements,
    Switch,
    Weights,
    check_one_switch,
    check_size,
    configuration_text,
    is_ours,
    port_range,
)
from difffabric.formats.devices.thresholds import Ecn, Profile

BANDWIDTH = "bandwidth (?:remaining )?percent"
_SIZES = re.compile(r"minimum-threshold (\S+) (\w+) maximum-threshold (\S+) (\w+)")
_CHANCE = re.compile(r"(?<=probability )\S+")
_BYTES = {"bytes": 1, "kbytes": 1000, "mbytes": 10**6}
_MICROSECONDS = {"microseconds": 1, "milliseconds": 1000, "us": 1, "ms": 1000}
_ETHERNET = r"(?i:e(?:t|th|thernet)? ?)\d[\d/]*"
_HOSTNAME = r"(?:hostname|switchname) (\S+)"
_MAX_DEPTH = 64
_MAX_WORDS = 32  # of a line, that a `no` is compared with one by one


class _Entered:
    """Lines that are typed in turn. `no WORDS` takes back its mode's earlier lines that begin so.

    The `no` is a statement too, since it may turn a default off, as `no priority` does.
    """

    def __init__(self, replaceable: re.Pattern[str]) -> None:
        self._replaceable = replaceable
        self._lines: dict[Key, tuple[int, str]] = {}  # each with its turn
        self._undone: dict[Key, dict[str, int]] = {}  # by mode and words, the turn of their `no`
        self._turn = 0

    def add(self, mode: Key, line: str) -> None:
        self._turn += 1
        if line.startswith("no "):
            self._undone.setdefault(mode, {})[self._name(line[3:])] = self._turn
        key = (*mode, self._name(line))
        if key in self._lines and self._is_undone(key):
            del self._lines[key]  # so that it now follows its `no`, and prevails
        self._lines[key] = self._turn, line

    def statements(self) -> Statements:
        return {key: line for key, (_, line) in self._lines.items() if not self._is_undone(key)}

    def _name(self, line: str) -> str:
        return match[0] if (match := self._replaceable.match(line)) else line

    def _is_undone(self, key: Key) -> bool:
        """By a `no` of its own, or of a mode that holds it."""
        turn, _ = self._lines[key]
        for depth, name in enumerate(key):
            if undone := self._undone.get(key[:depth]):
                beginnings = accumulate(name.split(maxsplit=_MAX_WORDS), "{} {}".format)
                if any(undone.get(words, 0) > turn for words in beginnings):
                    return True
        return False


class Indented(Switch):
    """A statement's value is its whole line. Its key ends in the words that `no` takes."""

    mark, suffix = "!", ".cfg"
    marking_word = "random-detect"
    least_percent = 1
    replaceable: ClassVar[re.Pattern[str]]  # statements of which a mode holds only one
    indent: ClassVar[str]
    marking: ClassVar[str]  # the key of the statement that gives the thresholds
    usual_unit: ClassVar[str]
    chance_word: ClassVar[str]
    ending: ClassVar[str] = ""  # of a new such statement

    @classmethod
    def read(cls, path: PathLike) -> Self:
        entered = _Entered(cls.replaceable)
        modes: list[tuple[int, list[str]]] = []  # an interface range is several modes at once
        whole, count = configuration_text(path), 0
        for line, text in enumerate(whole.expandtabs(4).split("\n"), start=1):
            if not (words := " ".join(text.split())) or words.startswith("!"):
                continue
            depth = len(text) - len(text.lstrip())
            modes = [mode for mode in modes if mode[0] < depth]
            with at(path, line):
                if words.startswith("random-detect") and not modes:
                    raise InputError("the indentation is lost; save the configuration as printed")
                if len(modes) > _MAX_DEPTH:
                    raise InputError(f"modes are nested over {_MAX_DEPTH} deep, the limit")
                lines = [words]
                if not modes and re.fullmatch(rf"interface {_ETHERNET} ?[-,].*", words):
                    ports = port_range(words.removeprefix("interface").replace(" - ", "-"))
                    lines = [f"interface {port}" for port in ports]
            inner = tuple(names[0] for _, names in modes[1:])
            for mode in [(top, *inner) for top in modes[0][1]] if modes else [()]:
                for each in lines:
                    entered.add(mode, each)
            modes.append((depth, lines))
            check_size(count := count + len(modes[0][1]))
        switch = cls(entered.statements(), str(path), is_excerpt=is_ours(whole))
        check_one_switch(switch.matches((), _HOSTNAME))
        return switch

    @cached_property
    def hostname(self) -> str:
        return self.first([()], _HOSTNAME)

    def matches(self, mode: Key, pattern: str) -> list[str]:
        """The pattern's group in each of a mode's own statements."""
        lines = self.row(*mode).values()
        return [match[1] for line in lines if (match := re.fullmatch(pattern, line))]

    def first(self, modes: Sequence[Key], pattern: str) -> str:
        """The same, from the mode that prevails."""
        return next((found[-1] for mode in modes if (found := self.matches(mode, pattern))), "")

    @cached_property
    def _interfaces(self) -> dict[str, str]:
        return {port_key(name): name for name in self.matches((), r"interface (.+)")}

    @cached_property
    def listed_ports(self) -> list[str]:
        return self.matches((), rf"interface ({_ETHERNET})")

    def channel(self, port: str) -> str:
        """The port channel that a port is in, or else the port."""
        number = self.first([(f"interface {port}",)], r"channel-group (\d+).*")
        return self._interfaces.get(port_key(f"po{number}"), port)

    def is_in_use(self, port: str) -> bool:
        return "shutdown" not in self.row(f"interface {port}")

    @abstractmethod
    def marking_lines(self, place: Key) -> list[str]:
        """Every statement by which a place marks, with thresholds or without."""

    def marks(self, place: Key) -> bool:
        return bool(self.marking_lines(place))

    def ecn(self, place: Key, gbps: float, fabric: Fabric) -> Ecn:
        line = self.statements.get((*place, self.marking), "")
        if not (match := _SIZES.search(line)):
            line = self.marking_lines(place)[0]
            cause = f"RoCE's queue marks by `{line}`, which gives no thresholds in bytes"
            raise LackError(line.split()[0], cause, f"{GIVE_THRESHOLDS}, in place of this file")
        sizes = []
        for amount, unit in (match.group(1, 2), match.group(3, 4)):
            if unit not in _BYTES | _MICROSECONDS:
                cause = f"`{line}` counts in {unit}, whose size depends on the chip"
                raise LackError(unit, cause, f"{GIVE_THRESHOLDS}, in place of this file")
            if _BYTES.get(unit, 1) > 1:
                file = Path(self.source).name
                warn(f"{file}: {unit} is read as {_BYTES[unit]:,} B, though it may be binary")
            per_unit = _BYTES.get(unit) or _MICROSECONDS[unit] * gbps * 125
            sizes.append(units.number(amount, whole=True) * per_unit / 1000)
        percent = units.number((_CHANCE.search(line) or ["100"])[0], whole=True)
        return Ecn(sizes[0], sizes[1], percent / 100)

    @abstractmethod
    def scheduling(self, queue: Queue) -> list[Key]:
        """The modes that may give a queue its share of the port, with what prevails first."""

    def percent(self, queue: Queue) -> float | None:
        line = self.first(self.scheduling(queue), rf"({BANDWIDTH} \d+)")
        return units.number(line.split()[-1]) if line else None

    def weighted(self, weights: Weights) -> Statements:
        new = dict(self.statements)
        for queue, weight in weights:
            keys = ((*mode, words) for mode in self.scheduling(queue) for words in self.row(*mode))
            key = next(key for key in keys if re.fullmatch(BANDWIDTH, key[-1]))
            new[key] = f"{key[-1]} {weight}"
        return new

    def averaging(self, place: Key) -> Iterator[LackError]:
        if weight := re.search(r"weight 0*[1-9]\d*", "\n".join(self.marking_lines(place))):
            cause = f"`{weight[0]}` makes marks follow the average queue, and that is not modelled"
            yield LackError("weight", cause)

    def rewritten(self, place: Key, change: Change) -> str:
        """The place's statement with the change, and otherwise in its own words."""
        line, (low, high, percent) = self.statements.get((*place, self.marking), ""), change.whole()
        if not (old := _SIZES.search(line)):
            if others := [each for each in self.marking_lines(place) if each != line]:
                raise InputError(f"RoCE's queue marks by `{others[0]}`; remove that by hand first")
            line = (
                f"{self.marking} minimum-threshold 0 bytes maximum-threshold 0 bytes{self.ending}"
            )
        unit = self.usual_unit
        if old and (low is None) != (high is None):  # both must be in one unit
            amount, unit = old.group(1, 2) if low is None else old.group(3, 4)
            if unit not in _BYTES:
                raise InputError(f"`{line}` counts in {unit}; give both kmin_kb and kmax_kb")
            kept = units.natural(amount) * _BYTES[unit]
            low, high = (kept if size is None else size for size in (low, high))
        if low is not None and high is not None:
            unit = next(
                u for u in (unit, "kbytes", "bytes") if not low % _BYTES[u] + high % _BYTES[u]
            )
            low, high = low // _BYTES[unit], high // _BYTES[unit]
            line = _SIZES.sub(
                f"minimum-threshold {low} {unit} maximum-threshold {high} {unit}", line
            )
        if percent is None:
            return line
        if _CHANCE.search(line):
            return _CHANCE.sub(str(percent), line)
        return _SIZES.sub(rf"\g<0> {self.chance_word} {percent}", line)

    def defined(self, profiles: Sequence[Profile], number: int, fabric: Fabric) -> Statements:
        """Bare lines: a port takes one profile or policy, and ours would displace its own."""
        if self.statements:  # among commands, a bare line would land in the last mode entered
            return {}
        return {(each.ports,): self.rewritten(("",), Change(*each.ecn)) for each in profiles}

    def line_for(self, profile: Profile) -> str:
        line = type(self)({}).rewritten(("",), Change(*profile.ecn))
        return f"`{line}`" if self.statements else "their line from below"

    @abstractmethod
    def session(self, lines: Sequence[str]) -> tuple[list[str], list[str]]:
        """What to know about entering these lines, and the commands that enter them."""

    def commands(self, old: Statements, new: Statements, notes: Sequence[str]) -> dict[str, str]:
        if old == new:
            advice, lines = ["Nothing to change."], []
        elif all(len(key) == 1 for key in old | new):
            advice = []
            lines = [x for k, line in new.items() for x in (comment(f"For {k[0]}:", "!"), line)]
        else:
            advice, lines = self.session(self._difference(old, new))
        comments = [comment(each, "!") for each in (*notes, *advice)]
        return {self.suffix: script(*comments, *lines, mark="!")}

    def _difference(self, old: Statements, new: Statements) -> Sequence[str]:
        """Definitions come before the bindings that need them, and are removed after them."""
        added = [(key, line) for key, line in new.items() if old.get(key) != line]
        gone = {key for key in old if key not in new and not (key[1:] == () and _binds((key, "")))}
        removed = [
            (key, f"no {key[-1] if key[-1].startswith('random-detect') else line}")
            for key, line in old.items()
            if key in gone and key[:-1] not in gone
        ]
        lines: list[str] = []
        entered: Key = ()
        for key, line in (*sorted(added, key=_binds), *sorted(removed, key=_binds)[::-1]):
            shared = 0
            while shared < min(len(entered), len(key) - 1) and entered[shared] == key[shared]:
                shared += 1
            path = (*key[:-1], line)
            lines += [self.indent * depth + path[depth] for depth in range(shared, len(key))]
            entered = key
        for word in (word for line in lines for word in line.split()):
            if not re.fullmatch(r"[\w/.:@+=,%-]+", word):  # the CLI has `;`, `|`, `>` and variables
                raise InputError(f"{word!r} cannot stand as a name in a command")
        return lines


def _binds(change: tuple[Key, str]) -> bool:
    return change[0][0].startswith(("interface", "system"))


def with_modes(key: Key, line: str) -> Statements:
    """A statement, after the modes that hold it."""
    return {key[: depth + 1]: key[depth] for depth in range(len(key) - 1)} | {key: line}
