"""The kinds of value that a table's keys take: quantities with units, counts and lists of ids."""

import re
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from difffabric import units
from difffabric.errors import InputError
from difffabric.fabric.topology import MAX_NODES, Fabric
from difffabric.scenario import MAX_TIME_US
from difffabric.traffic.patterns import check_hosts

_RANGE = re.compile(r"(\d{1,9})(?:\s*(?:-|–|\.\.)\s*(\d{1,9})(?:\s+every\s+(\d{1,9}))?)?", re.I)


def spelling(text: Any, joiner: str = "-") -> Any:
    """`Leaf_Spine` and `leaf spine` are `leaf-spine`."""
    return re.sub(r"[\s_-]+", joiner, text.strip().lower()) if isinstance(text, str) else text


def _whole(value: Any) -> int:
    return value if type(value) is int else int(units.number(value, whole=True))


def _ids(value: Any) -> list[int]:
    """Ids from a list, or from text such as `0-7, 16-63 every 8`."""
    ids: list[int] = []
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    for part in re.split(r"[,;]", text) if value != [] else ():
        if not (match := _RANGE.fullmatch(part.strip())):
            raise InputError(f'{value!r:.60} is no list of ids: write [0, 1, 2] or "0-7, 16-23"')
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if not (first <= last and step and len(ids) + (last - first) // step < MAX_NODES):
            raise InputError(f"{part.strip()!r} must rise, and name at most {MAX_NODES:,} ids")
        ids += range(first, last + 1, step)
    return ids


def _count_or_ids(value: Any) -> int | list[int] | None:
    if spelling(value) == "all":
        return None
    if isinstance(value, str) and value.strip().isdigit():
        raise InputError(f"{value!r} could be a count or an id: write {value} or [{value}]")
    return value if type(value) is int else _ids(value)


def _rule(holds: Callable[[float], bool], demand: str) -> AfterValidator:
    def check(value: float) -> float:
        if not holds(value):
            raise InputError(f"must be {demand}")
        return value

    return AfterValidator(check)


_ABOVE_0 = _rule(lambda value: value > 0, "above 0")
_FROM_0 = _rule(lambda value: value >= 0, "0 or more")
Word = BeforeValidator(spelling)
Whole = Annotated[int, BeforeValidator(_whole), _FROM_0, Field(lt=2**31)]
Count = Annotated[Whole, _ABOVE_0]
Number = Annotated[float, BeforeValidator(units.number), _FROM_0]
Large = Annotated[float, BeforeValidator(units.count), _ABOVE_0]
Ratio = Annotated[
    float, BeforeValidator(lambda text: units.number(re.sub(r"\s*:\s*1$", "", str(text)))), _ABOVE_0
]
Share = Annotated[
    float, BeforeValidator(units.share), _rule(lambda x: 0 <= x <= 1, 'from 0 to 1, or as "30%"')
]
Factor = Annotated[float, BeforeValidator(units.share), _FROM_0]  # a share that may be above 1
Speed = Annotated[float, BeforeValidator(units.gbps), _ABOVE_0]
Size = Annotated[float, BeforeValidator(units.size_bytes), _FROM_0]
Time = Annotated[
    float,
    BeforeValidator(lambda text: 0.0 if text == 0 else units.time_us(text)),
    _rule(lambda us: 0 <= us <= MAX_TIME_US, "from 0 to an hour"),
]
Ids = Annotated[list[int], BeforeValidator(_ids)]
Hosts = Annotated[int | list[int] | None, BeforeValidator(_count_or_ids)]


def hosts_on(fabric: Fabric, hosts: int | list[int] | None, but: Any = ()) -> np.ndarray:
    """The ids given; or a count of the fabric's first hosts, or all, leaving out `but`."""
    if isinstance(hosts, list):
        check_hosts(hosts, fabric)
        return np.array(hosts, int)
    free = np.setdiff1d(fabric.hosts, but)
    if hosts is not None and not 0 < hosts <= len(free):
        raise InputError(f"this asks for {hosts:,} hosts, but the fabric has {len(free):,} for it")
    return free[:hosts]
