"""Names of devices and ports: matched as people spell them, and made up where there are none."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool, Int

from difffabric.errors import InputError

# Each row is what one kind of interface is called, in full and for short, by various systems.
_INTERFACES = {
    word: row.split()[0]
    for row in (
        "et e eth ether ethernet",
        "gi ge gig gige gigabitethernet",
        "te ten xge tengige tengigabitethernet",
        "twe wge twentyfivegige twentyfivegigabitethernet",
        "fo fge fortygige fortygigabitethernet",
        "hu hge hundredgige hundredgigabitethernet",
        "fh fou fourhundredgige fourhundredgigabitethernet",
        "po portchannel",
        "mgmt ma management",
    )
    for word in row.split()
}


def port_key(name: str) -> str:
    """Equal for all spellings of a port: `Ethernet 1/1`, `eth1/1` and `Et1/1`."""
    name = "".join(name.lower().split())
    match = re.fullmatch(r"([a-z-]+)(\d[\d/:_-]*)(\.0)?", name)  # Junos adds the unit, `.0`
    # SONiC has both `Ethernet0`, at the front, and `eth0`, for management.
    if not match or name == "eth0":
        return name
    word = match[1].replace("-", "")
    return _INTERFACES.get(word, word) + re.sub("[_-]", "/", match[2])


class Devices:
    """Finds a device under any of its spellings: `leaf1`, `LEAF1` or `leaf1.example.com`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_key: dict[str, list[str]] = defaultdict(list)
        self._by_shorter: dict[str, list[str]] = defaultdict(list)
        for name in dict.fromkeys(names):
            key, *shorter = _device_keys(name)
            self._by_key[key].append(name)
            for each in shorter:
                self._by_shorter[each].append(name)

    def find(self, name: str) -> str | None:
        """The known name that this one stands for, if any. One that fits two is refused."""
        key, *shorter = _device_keys(name)
        fits = [self._by_key.get(key), self._by_shorter.get(key), *map(self._by_key.get, shorter)]
        if not (found := next(filter(None, fits), None)):
            return None
        if len(found) > 1 and name not in found:
            first, second = sorted(found)[:2]
            raise InputError(f"{name!r} could be {first!r} or {second!r}; write it in full")
        return name if name in found else found[0]


def one_spelling(names: Iterable[str]) -> dict[str, str]:
    """For each name, the shortest and then commonest of those that stand for the same device."""
    counts = Counter(names)
    keys = {name: _device_keys(name) for name in counts}
    shortened = {each for _, *shorter in keys.values() for each in shorter}
    in_full = Devices(key for key, *_ in keys.values() if key not in shortened)
    device = {name: in_full.find(keys[name][0]) for name in counts}
    chosen: dict[str | None, str] = {}
    for name in sorted(counts, key=lambda name: (len(name), -counts[name], name.swapcase())):
        chosen.setdefault(device[name], name)
    return {name: chosen[device[name]] for name in counts}


def _device_keys(name: str) -> list[str]:
    """The name in small letters, and then with ever less of its domain."""
    key = unicodedata.normalize("NFKC", name).strip().casefold()
    key = re.sub(r"\(\w{11}\)$|\.$", "", key)  # CDP adds a serial number
    if not re.fullmatch(r"[^/]{1,250}\.[a-z][a-z0-9-]+", key):  # `10.0.0.1` and `gpu.1` have none
        return [key]
    return [key.rsplit(".", cuts)[0] for cuts in range(key.count(".") + 1)]


def by_role(nvswitch: Bool[np.ndarray, " node"], tier: Int[np.ndarray, " node"]) -> list[str]:
    """A host keeps its id, by which traffic names it. Switches count from 0 in each role."""
    roles = {0: "host", 1: "leaf" if (tier == 2).any() else "switch", 2: "spine", 3: "core"}
    names, counts = [], Counter[str]()
    for node, level in enumerate(tier.tolist()):
        role = "nvswitch" if nvswitch[node] else roles.get(level, "switch")
        names.append(f"{role}{node if level == 0 else counts[role]}")
        counts[role] += 1
    return names


def numbered(names: Sequence[str]) -> list[str]:
    """Names that occur twice become `incast 1` and `incast 2`."""
    counts, seen, apart = Counter(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        apart.append(f"{name} {seen[name]}" if counts[name] > 1 else name)
    return apart


def check_distinct(names: Sequence[str]) -> None:
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} nodes are named {name!r}; give each a name of its own")


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts `leaf2` before `leaf10`."""
    parts = re.split(r"([0-9]{1,18})", name.lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]
