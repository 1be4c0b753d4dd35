"""Readings of counters: a NIC's `hw_counters` and `ethtool -S`, and SONiC's tables."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise

from difffabric.errors import InputError, at
from difffabric.files import PathLike, read_text
from difffabric.units import number

Reading = dict[tuple[str, str], float]  # by counter and port; NICs with no name are #1 onwards
Cell = tuple[int, str, str, str]  # a line, a counter, its port and its value

MAX_LINES = 1_000_000

_OF_A_QUEUE = {"ecnmarked/pkts": "EcnMarked/pkts", "drop/pkts": "Drop/pkts"}
_NIC = re.compile(
    r"(?i)(?<!\w)(np_ecn_marked_roce_packets|np_cnp_sent|rp_cnp_handled"
    r"|rx_prio(\d)_pause(?:_duration)?)(?!\w)[\"' \t:=]*+(\S*)"
)
_RDMA_DEVICE = re.compile(r"(?i)(?:^|[/\s])([\w.-]++)/ports/(\d)/|^\s*link ([\w.-]++)/(\d)")
_INTERFACE = re.compile(r"(?i)ethtool\s+(?:-S|--statistics)\s+([\w.-]+)")
_COMMAND = re.compile(r"(?i)^\s*#|^\S{0,200}[$#>](\s|$)|(^|\s)(ethtool|e?grep|cat|show)\s")
_RULE = re.compile(r"\s*+\+?[=-]{3}[\s+=-]*+")
_ROW = re.compile(
    r"(?i)\s*+[a-z][a-z-]*+\d[\w/.-]*+\s(.*\s)?([\d,]++|N/A)(?!\S)"
)  # a port's counts


def read_counters(path: PathLike, priority: int = 3) -> Reading:
    """Of one device. Prompts, and what other commands print, are passed over."""
    lines = _lines(path)
    reading: Reading = {}
    for line, counter, port, text in chain(
        _of_nics(lines, priority), _of_sonic(path, lines, priority)
    ):
        with at(path, line):
            if text.upper() == "N/A":
                continue
            if reading.setdefault((counter, port), value := number(text, whole=True)) != value:
                raise InputError(
                    f"{counter} of {port} is here twice, with two values: "
                    "give each reading, and each device, a file of its own"
                )
    with at(path):
        if not reading:
            raise InputError(
                f"no counter of ECN or of priority {priority}'s pauses is here; give a NIC's "
                "hw_counters or `ethtool -S`, or `show pfc counters` or `show queue wredcounters`"
            )
    return reading


def _lines(path: PathLike) -> list[tuple[int, str]]:
    text = read_text(path)
    with at(path):
        if text.count("\n") > MAX_LINES:
            raise InputError(f"over {MAX_LINES:,} lines, the limit; give one reading of one device")
    return [each for each in enumerate(text.split("\n"), start=1) if each[1].strip()]


def _of_nics(lines: list[tuple[int, str]], priority: int) -> Iterator[Cell]:
    """A counter that comes again with no device's name is the next NIC's."""
    unnamed, interface = Counter[str](), ""
    for line, text in lines:
        if _COMMAND.search(text):
            interface = named[0] if len(named := _INTERFACE.findall(text)) == 1 else ""
            continue
        rdma = _RDMA_DEVICE.search(text)
        device = "/".join(filter(None, rdma.groups())).removesuffix("/1") if rdma else ""
        for name, own, value in _NIC.findall(text):
            if own in ("", str(priority)):
                counter, port = (
                    re.sub(r"prio\d", "prio", name.lower()),
                    interface if own else device,
                )
                unnamed[counter] += not port
                yield line, counter, port or f"#{unnamed[counter]}", value.strip("\"',")


def _of_sonic(path: PathLike, lines: list[tuple[int, str]], priority: int) -> Iterator[Cell]:
    """A table lasts until the next command, or the heading of another."""
    header: list[str] = []
    for (line, text), (_, below) in pairwise(chain(lines, [(0, "")])):
        words = re.sub(r"(?i)port\s+([rt]x)\b", r"Port_\1", text).split()
        if words[0].lower() in ("port_rx", "port_tx", "port"):
            header = [word.lower() for word in words]
        elif not _ROW.match(text):
            is_heading = _RULE.fullmatch(below) and not _RULE.fullmatch(text)
            header = [] if is_heading or _COMMAND.search(text) else header
        elif {f"pfc{priority}", *_OF_A_QUEUE} & {*header}:
            with at(path, line):
                if len(words) != len(header):
                    raise InputError(f"{len(words)} cells, but the header has {len(header)}")
            row = dict(zip(header, words, strict=True))
            if f"pfc{priority}" in row:
                yield line, f"PFC {header[0][-2:].capitalize()}", words[0], row[f"pfc{priority}"]
            elif row.get("txq", "").upper() == f"UC{priority}":
                yield from ((line, v, words[0], row[k]) for k, v in _OF_A_QUEUE.items() if k in row)


def rises(first: Reading, second: Reading) -> dict[str, dict[str, float]]:
    """By counter and port, for those that both readings have."""
    found: dict[str, dict[str, float]] = defaultdict(dict)
    in_both = {counter for counter, _ in first} & {counter for counter, _ in second}
    for counter, port in sorted(first.keys() ^ second.keys()):
        if port.startswith("#") and counter in in_both:
            raise InputError(
                f"the readings have {counter} of different NICs, and do not name them all: "
                "take both in the same way"
            )
    for counter, port in sorted(first.keys() & second.keys()):
        if (rise := second[counter, port] - first[counter, port]) < 0:
            raise InputError(
                f"{counter} of {port} fell between the readings: "
                "give the earlier one first, and clear no counter between them"
            )
        found[counter][port] = rise
    if not found:
        raise InputError("no counter of any port is in both readings; are they of one device?")
    return dict(found)
