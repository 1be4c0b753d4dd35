"""A switch's configuration as statements. A change and its way back are two differences of them."""

import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, count, product
from math import prod
from typing import ClassVar, NamedTuple, Self

from difffabric.errors import InputError, at, warn
from difffabric.fabric.names import port_key
from difffabric.fabric.pfc import Pfc
from difffabric.fabric.topology import Fabric
from difffabric.files import PathLike, read_text
from difffabric.formats.devices.plan import on_grid, some
from difffabric.formats.devices.thresholds import Ecn, Profile

Key = tuple[str, ...]
Statements = dict[Key, str]  # the value of each statement, by its path in the configuration

ROCE_CLASS = 3  # where neither the configuration nor the user names another
QUEUES = range(8)
MAX_PORTS = 4096  # in one range, such as `swp1-64`
MAX_STATEMENTS = 1_000_000  # with every range spelt out
GIVE_THRESHOLDS = "give kmin_kb, kmax_kb and pmax in a setting.toml"
# Linux's mlxsw driver rounds thresholds up to 64 cells, and NVIDIA's RoCE guide shows Cumulus doing
# so. That SONiC does is inferred. The key is the first digit of a model, as in SN5600.
SPECTRUM_STEP_BYTES = {"3": 64 * 144, "4": 64 * 144, "5": 64 * 192}

_PAGER = r"(?m)^ *+(?:--More--|---\(more[ \d%]*+\)---)"
_PROMPT = re.compile(r"(?m)^(?:[\w.-]++@)?([\w.-]++)(?::[^\s$#]*+)?[#>$] *+(?:show?|nv) ")


class Queue(NamedTuple):
    """An egress queue that carries RoCE."""

    port: str  # a pattern or empty, where the configuration does not list its ports
    number: int
    place: Key  # what holds its thresholds, which other queues may share
    gbps: float = 0  # in a plan, which names its profiles by speed


class Change(NamedTuple):
    """New thresholds for a queue. It keeps its own where there is None."""

    kmin_kb: float | None = None
    kmax_kb: float | None = None
    pmax: float | None = None

    def whole(self) -> list[int | None]:
        """Bytes, bytes and percent."""
        pairs = zip(self, (1000, 1000, 100), strict=True)
        return [None if value is None else round(value * unit) for value, unit in pairs]


KEEP = Change()
Wanted = Sequence[tuple[Queue, Change]]
Weights = Sequence[tuple[Queue, int]]
Changes = tuple[tuple[Key, Change], ...]  # of one port's queues, by place


class LackError(InputError):
    """Something in a configuration that the model lacks, in the terms of `not_modelled`."""

    def __init__(self, name: str, cause: str, way_on: str = "") -> None:
        super().__init__(cause)
        self.name, self.way_on = name, way_on


class DropsError(LackError):
    def __init__(self, name: str, words: str) -> None:
        cause = f"RoCE's queue drops by `{words}`, and no queue or profile marks for it"
        super().__init__(name, f"{cause}; drops by WRED are not modelled")


class Balancing(NamedTuple):
    """Routing that follows the load."""

    name: str
    per_packet: bool


@dataclass(frozen=True)
class Switch(ABC):
    """Methods that take a port take its name as `own_name` gives it."""

    statements: Statements
    source: str = ""
    is_excerpt: bool = False  # it shows marking alone, so its silence on PFC means nothing
    inherited: Statements = field(default_factory=dict)  # in force too, but no command removes them

    system: ClassVar[str]
    mark: ClassVar[str] = "#"  # begins a comment
    suffix: ClassVar[str] = ".sh"  # of the file that holds a plan's commands
    marking_word: ClassVar[str]  # the system's own, for `--ignore`
    pfc_words: ClassVar[str]  # what turns PFC on
    save: ClassVar[tuple[str, ...]]  # commands whose output `read` takes
    saved_as: ClassVar[str] = ""
    verify: ClassVar[tuple[str, ...]]
    binds_unseen: ClassVar[bool] = True  # a port can be set with no knowledge of the configuration
    has_default_port: ClassVar[bool] = False  # ports that are not listed are configured too
    limits_bytes: ClassVar[tuple[int, int]] = (0, 2**32 - 1)
    least_percent: ClassVar[int] = 0

    # What it says.

    @staticmethod
    @abstractmethod
    def recognizes(text: str) -> bool: ...

    @classmethod
    @abstractmethod
    def read(cls, path: PathLike) -> Self: ...

    @property
    @abstractmethod
    def hostname(self) -> str: ...

    @abstractmethod
    def lossless(self) -> list[int]:
        """The priorities that PFC protects."""

    @abstractmethod
    def ports(self) -> list[str]:
        """Those that it lists."""

    @abstractmethod
    def lossless_queues(self, port: str) -> list[int]: ...

    @abstractmethod
    def queue_of(self, port: str, priority: int) -> int: ...

    @abstractmethod
    def weight(self, queue: Queue) -> float | None:
        """Its weight among the port's queues; infinite if it is strict, and None if unsaid."""

    def drop_share(self, queue: Queue) -> float | None:
        """Of the free buffer, at which a lossy queue drops."""
        return None

    @abstractmethod
    def place(self, port: str, number: int) -> Key: ...

    @abstractmethod
    def marks(self, place: Key) -> bool: ...

    @abstractmethod
    def ecn(self, place: Key, gbps: float, fabric: Fabric) -> Ecn:
        """The thresholds of a place that marks, on a port of this speed; or a `LackError`."""

    @abstractmethod
    def profiles(self) -> dict[str, Key]:
        """The places that mark, by name, whether a queue uses them or not."""

    @abstractmethod
    def pfc(self, queue: Queue) -> Pfc:
        """When the queue's port pauses, and its watchdog. What is not said has the default."""

    @abstractmethod
    def lacks(self, queue: Queue, fabric: Fabric) -> Iterator[LackError]:
        """What else bears on this queue, and is not modelled."""

    @abstractmethod
    def balancing(self) -> Balancing | None: ...

    def gbps(self, port: str) -> float | None:
        return None

    def is_in_use(self, port: str) -> bool:
        return True

    def bundle(self, port: str) -> str:
        """The port channel that sets this port's queues, or else the port."""
        return port

    def pool_bytes(self, queue: Queue) -> float | None:
        """The shared buffer that lossless traffic draws on."""
        return None

    def step_bytes(self, fabric: Fabric) -> float:
        """The grid to which the chip rounds its thresholds up."""
        return fabric.ecn_step_bytes

    def own_name(self, cabled: str) -> str | None:
        """Its name for a port of the cabling; None if it says nothing of that port."""
        return self._by_key.get(port_key(cabled), cabled if self.has_default_port else None)

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {port_key(port): port for port in self.ports()}

    def queues(self, port: str, number: int | None = None) -> list[Queue]:
        """RoCE's: the lossless ones, or those of them that mark. With no PFC, one that marks."""
        lossless = self.lossless_queues(port) if number is None else [number]
        usual_first = sorted(set(lossless or QUEUES), key=lambda each: (each != ROCE_CLASS, each))
        queues = [Queue(port, each, self.place(port, each)) for each in usual_first]
        queues = [queue for queue in queues if self.marks(queue.place)] or queues
        return queues if lossless else queues[:1]

    def under(self, *path: str) -> Statements:
        """The statements in force below a path, keyed from there on."""
        if not path:
            return self._in_force
        if (parent := path[:-1]) not in self._branches:
            branches = self._branches[parent] = defaultdict(dict)
            for key, value in self.under(*parent).items():
                if key[1:]:
                    branches[key[0]][key[1:]] = value
        return self._branches[parent].get(path[-1], {})

    def row(self, *path: str) -> dict[str, str]:
        """The values directly below a path."""
        return {key[0]: value for key, value in self.under(*path).items() if len(key) == 1}

    def names(self, *path: str) -> list[str]:
        return list(dict.fromkeys(key[0] for key in self.under(*path)))

    @cached_property
    def _in_force(self) -> Statements:
        return self.inherited | self.statements

    @cached_property
    def _branches(self) -> dict[Key, dict[str, Statements]]:
        return {}

    # How it is changed.

    @abstractmethod
    def changed(self, wanted: Wanted, fabric: Fabric) -> Statements:
        """The configuration with these queues' thresholds, and nothing else, changed."""

    @abstractmethod
    def weighted(self, weights: Weights) -> Statements:
        """The configuration with these weights, for queues that have one already."""

    @abstractmethod
    def defined(self, profiles: Sequence[Profile], number: int, fabric: Fabric) -> Statements:
        """The thresholds alone, for an operator to put in place."""

    @abstractmethod
    def by_hand(self, profile: Profile, number: int) -> str:
        """What the operator is to do with one of those."""

    @abstractmethod
    def commands(self, old: Statements, new: Statements, notes: Sequence[str]) -> dict[str, str]:
        """What turns one configuration into the other, as text by file suffix."""

    def rounded(self, change: Change, fabric: Fabric) -> Change:
        """The nearest that the switch holds."""
        step, (low, high, pmax) = self.step_bytes(fabric), change

        def size(name: str, kb: float | None) -> float | None:
            if kb is None:
                return None
            held = round(kb * 1000) if step == 1 else max(round(kb * 1000 / step), 1) * step
            if abs(held - kb * 1000) > 1:  # left to the chip, it would be rounded up
                warn(f"{name} is exported as {held:,.0f} B: it holds multiples of {step:,.0f} B")
            return on_grid(f"{name} in bytes", held, *self.limits_bytes) / 1000

        if pmax is not None:
            pmax = on_grid("pmax in %", pmax * 100, self.least_percent, 100) / 100
        return Change(size("kmin_kb", low), size("kmax_kb", high), pmax)


def by_holder(wanted: Wanted) -> Iterator[tuple[Changes, dict[Changes, list[Queue]]]]:
    """For each profile or policy: the changes to make in it, and the ports that want others.

    It stays as it is while one of its ports is to stay so. Ports that are not listed come first,
    as nothing else can reach them.
    """
    holders: dict[Key, dict[str, list[tuple[Queue, Change]]]] = defaultdict(dict)
    for queue, change in wanted:
        holders[queue.place[:1]].setdefault(queue.port, []).append((queue, change))
    for ports in holders.values():
        alike: dict[Changes, list[Queue]] = defaultdict(list)
        for pairs in ports.values():
            moving = dict.fromkeys((q.place, change) for q, change in pairs if change != KEEP)
            alike[tuple(moving)].append(pairs[0][0])
        rank = {
            changes: (any(not is_listed(q.port) for q in queues), not changes, len(queues))
            for changes, queues in alike.items()
        }
        usual = max(rank, key=rank.__getitem__)
        yield usual, {changes: queues for changes, queues in alike.items() if changes != usual}


def is_listed(port: str) -> bool:
    return bool(port) and "*" not in port


def new_name(gbps: float, taken: Container[str]) -> str:
    return unused_name(Profile(gbps, "", Ecn(0, 0, 0)).name, taken)


def unused_name(name: str, taken: Container[str]) -> str:
    """For an object of ours, so that none of the switch's is replaced."""
    return next(n for n in chain([name], (f"{name}_{i}" for i in count(2))) if n not in taken)


def shaped(name: str, words: str) -> LackError:
    cause = f"`{words}` limits RoCE's rate, and shaping is not modelled"
    return LackError(name, cause, "give the link that share of its speed in [[fabric.change]]")


def configuration_text(path: PathLike) -> str:
    """One switch's, without the prompts of a pager, which a terminal's log keeps."""
    text = re.sub(rf"{_PAGER}(?:(?: *+\x08++)++| *+$)", "", read_text(path))
    check_size(text.count("\n"))
    if pager := re.search(_PAGER, text):
        with at(path, text.count("\n", 0, pager.start()) + 1):
            raise InputError("a pager has written over this line; save again with paging off")
    check_one_switch(_PROMPT.findall(text))
    return text


def check_one_switch(hostnames: Iterable[str]) -> None:
    if len(names := sorted(set(hostnames))) > 1:
        raise InputError(f"this is the configuration of {some(names)}; give each its own file")


def check_size(statements: int) -> None:
    if statements > MAX_STATEMENTS:
        raise InputError(f"the configuration has over {MAX_STATEMENTS:,} statements, the limit")


def is_ours(text: str) -> bool:
    """A plan's own text, read back."""
    return "difffabric export, format" in text[:200]


def expanded(numbers: str) -> list[int]:
    """`0,3-4` is 0, 3 and 4. These are queues or priorities, so none is above 63."""
    spans = re.findall(r"(?<!\d)(\d{1,2})(?:-(\d{1,2}))?(?!\d)", numbers)
    return sorted({n for first, last in spans for n in range(int(first), int(last or first) + 1)})


def port_range(ports: str) -> list[str]:
    """Each port of `swp1-4,9,swp33s0-1`, `swp1-swp4` or `Ethernet1/1-16, Ethernet1/33`."""
    found, prefix = Counter[str](), ""
    for part in map(str.strip, ports.split(",")):
        part = prefix + part if part[:1].isdigit() else part
        prefix = part.rstrip("0123456789-")
        pieces = re.split(r"(?<!\d)(\d{1,9})-(?:swp)?(\d{1,9})", part)
        spans = [range(int(a), int(b) + 1) for a, b in zip(pieces[1::3], pieces[2::3], strict=True)]
        if found.total() + prod(map(len, spans)) > MAX_PORTS:
            raise InputError(f"{ports!r:.60} names over {MAX_PORTS:,} ports, the limit")
        for numbers in product(*spans):
            found["".join(map("{}{}".format, pieces[::3], (*numbers, "")))] += 1
    return list(found)
