"""The output of nccl-tests as measurements: what was run, on which GPUs, and how long it took.

It is printed among NCCL's own log and a launcher's prefixes, or written as JSON with `-J`.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from difffabric.errors import InputError, at
from difffabric.fabric.topology import MAX_NODES
from difffabric.files import PathLike, read_json, read_text
from difffabric.formats.text.rows import split
from difffabric.traffic.graph import Collective
from difffabric.traffic.nccl import KINDS
from difffabric.units import number
from difffabric.unmodelled import not_modelled

MAX_LINES = 2_000_000

_TYPE = r"(?:b?float\w*|half|double|u?int\d+|f8e\w+|fp8\w*)"
_COUNT = r'\d[\d,]{0,24}["\t ;,]++'
_ROW = re.compile(rf"""(?im)(?<![^\s":\]>)|]){_COUNT}{_COUNT}{_TYPE}\b""")
_RANK = re.compile(r"Rank\s+(\d+)\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)(.*)", re.I)
_JSON = re.compile(r'\s*\{.*"nccl_version"', re.S)
_PROGRAM = re.compile(r"\b([a-z_]+)_perf(?:_mpi)?\b", re.I)
_OPENING = re.compile(r"test\s+starting|nThread\s+\d|Using\s+devices", re.I)
_LOG = re.compile(r"[\w.-]++:\d+:\d+ \[\d+\] (?:\S+ )?NCCL [A-Z]+\b.*|NCCL version \d.*")
_VALUE = r"""[\w^=/](?:[\w^,:=/.-]|;(?=\w+:))*"""
_ASSIGNED = re.compile(rf"""\b(NCCL_\w+)=["']?({_VALUE})""")
_LOGGED = re.compile(rf"\b(NCCL_\w+) set (?:by environment )?to ({_VALUE})")
_TAG = re.compile(r"\[\d+(?:,\d+)?\](?:<std\w+>:)?|(?<!\S)\d+:(?!\S)")  # mpirun's and srun's
_FIGURE = re.compile(r"(?i)[-+]?\d[\d.,]*(e[-+]?\d+)?|N/A")
_BANDWIDTH_STEP = 0.01  # GB/s, as printed
_SLACK = 0.02  # between a row's time and its algbw, beyond rounding

# Longer names first, since `reduce` and `gather` are parts of others.
_PROGRAMS = {kind.replace("-", ""): kind for kind in sorted(KINDS, key=len, reverse=True)}
_PROGRAMS["sendrecv"] = "send-receive"
_WITH_REDOP = {"all-reduce", "reduce-scatter", "reduce", "send-receive"}
_WITH_ROOT = {"broadcast", "reduce", "gather", "scatter"}
_NOT_IN_PLACE = {"all-to-all", "send-receive"}
_COUNTING_ALL = {"all-reduce", "broadcast", "reduce", "send-receive"}  # the rest count one share
_WIDEST_ELEMENT = 8  # bytes


class _Row(NamedTuple):
    """One size. Times and bandwidths are those out of place."""

    bytes: float
    elements: float
    time_us: float
    algbw: float
    busbw: float
    reduces: bool
    has_root: bool
    errors: tuple[float | None, float | None]  # out of place and in place; None if unchecked


@dataclass
class _Test:
    line: int
    program: str | None = None  # as the test itself names it
    mentioned: str = ""  # a program named nearby, as in a command line
    gpu: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    ranks: list[tuple[int, int, str]] = field(default_factory=list)  # rank, group and machine
    rows: list[_Row] = field(default_factory=list)
    broken_lines: list[int] = field(default_factory=list)
    is_garbled: bool = False  # a whole row follows a broken one, so the test had not died
    last_row_line: int = 0
    cpu_time: bool = False


class Measurement(NamedTuple):
    """One size of one test, out of place. `ranks` has each rank's group and machine."""

    kind: str
    ranks: tuple[tuple[int, str], ...]
    bytes: float
    time_us: float
    gpu: str  # as the test describes its devices
    variables: Mapping[str, str]  # those of NCCL that the file shows


def is_output(text: str) -> bool:
    return bool(_JSON.match(text) or _RANK.search(text) or _ROW.search(text))


def read_measurements(path: PathLike) -> list[Measurement]:
    """Every size above 0 of every test. A test that died has those that it finished."""
    tests, measurements = _read_tests(path), []
    for test in tests:
        with at(path, test.line):
            if test.cpu_time:
                not_modelled("cputime", f"{_name(test)} gives CPU times", "run it without -C 1")
                continue
            measurements += _measurements(test, Path(path).name) if test.rows else []
        if test.is_garbled:
            with at(path, test.broken_lines[0]):
                not_modelled("garbled-rows", "the row is cut short or garbled", "mend it")
    if not measurements:
        with at(path, tests[0].line if tests else None):
            raise InputError(_why_empty(tests))
    return measurements


def _read_tests(path: PathLike) -> list[_Test]:
    """Every test that began in the file, whether or not it got as far as a row."""
    text = read_text(path)
    if _JSON.match(text):
        return [_from_json(path)]
    with at(path):
        if text.count("\n") > MAX_LINES:
            raise InputError(f"the log is over the limit of {MAX_LINES:,} lines; split it")
    tests = [_Test(1)]
    for line, content in _lines(text):
        test, opening, rank = tests[-1], _OPENING.search(content), _RANK.search(content)
        program = None if "concluded" in content else _PROGRAM.search(content)
        has_rows = test.rows or test.broken_lines
        has_begun = test.ranks or (program and test.program)
        if (opening and has_begun) or (has_rows and (opening or program or rank)):
            tests.append(test := _Test(line))
        if rank:
            test.ranks.append((int(rank[1]), int(rank[2] or 0), rank[3]))
            test.gpu = rank[4]
        elif program and opening:
            test.program, test.line = program[1], line
        elif program:
            test.mentioned = program[1]
        elif found := _ROW.search(content):
            _add_row(test, line, _fields(content[: found.start()], content[found.start() :]))
        test.cpu_time |= "cputime" in content
    tests = [test for test in tests if test.program or test.ranks or test.rows or test.broken_lines]
    _add_variables(tests, text)
    return tests


def _add_variables(tests: list[_Test], text: str) -> None:
    """A line is of the test that is under way or next. What a shell sets holds for later ones."""
    lines, first = text.split("\n"), 0
    exported: dict[str, str] = {}
    for test in tests:
        last, own = max([test.line, test.last_row_line, *test.broken_lines]), {}
        for content in (each for each in lines[first:last] if "NCCL" in each):
            if "NCCL INFO Using network Socket" in content:
                own["NCCL_NET"] = "Socket"
            elif _LOG.search(content):  # its advice names variables that are not set
                own |= {name: value.rstrip(".") for name, value in _LOGGED.findall(content)}
            elif unset := re.search(r"\bunset (.*)", content):
                exported = {k: v for k, v in exported.items() if k not in unset[1].split()}
            elif not re.search(r"#\s*export\b", content):
                is_command = _PROGRAM.search(content) or re.search(r"\b(mpirun|srun)\b", content)
                (own if is_command else exported).update(_ASSIGNED.findall(content))
        test.variables, first = exported | own, last


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines less NCCL's log, which can land in the middle of a row."""
    begun, begun_at = "", 0
    for line, content in enumerate(text.split("\n"), start=1):
        log = _LOG.search(content) if "NCCL " in content else None
        kept = content[: log.start()] if log else content
        if begun and (_ROW.search(kept) or "#" in kept):
            yield begun_at, begun
            begun = ""
        if begun or (log and _ROW.search(kept)):
            begun, begun_at = f"{begun} {kept}", begun_at if begun else line
            if not log and kept.strip():
                yield begun_at, begun
                begun = ""
        else:
            yield line, kept
    yield begun_at, begun


def _fields(prefix: str, row: str) -> list[str]:
    """A row is printed in three parts, and a launcher may put its prefix before each."""
    words = prefix.split()
    for first in range(min(len(words), 8)):
        if re.search(r"[:\]>)|]", tag := " ".join(words[first:])):
            row = row.replace(tag, " ")
    fields = split(_TAG.sub(" ", row))
    return fields[:4] + [each for each in fields[4:] if _FIGURE.fullmatch(each)]


def _add_row(test: _Test, line: int, fields: list[str]) -> None:
    try:
        if number(fields[0], whole=True):
            test.rows.append(_row(fields))
            test.last_row_line, test.is_garbled = line, bool(test.broken_lines)
    except InputError:
        test.broken_lines.append(line)


def _row(fields: list[str]) -> _Row:
    """Versions differ in `redop` and `root`, so the time is the field that explains `algbw`."""
    size, count = (number(each, whole=True) for each in fields[:2])
    redop = fields[3].lower() if fields[3:] and fields[3].isalpha() else ""
    rest = fields[4:] if redop else fields[3:]
    for root, columns in (("-1", rest), ("".join(rest[:1]), rest[1:])):
        if len(columns) < 3 or "N/A" in "".join(columns[:3]).upper():
            continue
        algbw, busbw = map(number, columns[1:3])
        if time_us := _time_us(size, columns[0], algbw):
            half = 8 if len(columns) >= 16 else 4  # `-I 1` adds four columns to each half
            checks = (*columns[3::half], "N/A", "N/A")[:2]
            out, within = (None if each.upper() == "N/A" else number(each) for each in checks)
            reduces = redop not in ("", "none")
            return _Row(size, count, time_us, algbw, busbw, reduces, root != "-1", (out, within))
    raise InputError("the row's size, time and algbw are missing or disagree")


def _time_us(size: float, printed: str, algbw: float) -> float | None:
    """None if they disagree. From 10 s on a time has two digits, and `algbw` may tell more."""
    time_us = number(printed)
    if time_us <= 0:
        return None
    rounding = 0.0
    if "e" in printed.lower():
        rounding = 10.0 ** int(Decimal(printed.replace(",", ".")).as_tuple().exponent) / time_us / 2
    if abs(size / time_us / 1e3 - algbw) > (_SLACK + rounding) * algbw + _BANDWIDTH_STEP:
        return None
    return size / algbw / 1e3 if algbw * rounding > _BANDWIDTH_STEP / 2 else time_us


def _ranks(devices: list[dict[str, Any]], per_process: int) -> list[tuple[int, int, str]]:
    """The report lists only the first GPU of each process."""
    if not 0 < per_process * len(devices) <= MAX_NODES:
        raise ValueError(f"{len(devices):,} processes of {per_process:,} GPUs")
    listed = [(int(d["rank"]), int(d.get("group", 0)), str(d["hostname"])) for d in devices]
    if any(rank % per_process for rank, _, _ in listed):  # all of them, after all
        return listed
    return [(first + i, group, host) for first, group, host in listed for i in range(per_process)]


def _from_json(path: PathLike) -> _Test:
    document = read_json(path)
    try:
        config = document["config"]
        devices = config["devices"]
        program = _PROGRAM.search(" ".join(document.get("args", [])[:1]))
        assigned = (each.partition("=") for each in document.get("env", []))
        test = _Test(
            line=1,
            program=program[1] if program else None,
            gpu=str(devices[0].get("device_info", "")),
            variables={name: value for name, _, value in assigned if name.startswith("NCCL_")},
            ranks=_ranks(devices, int(config.get("nthreads", 1)) * int(config.get("ngpus", 1))),
        )
        for result in document.get("results", []):
            halves = [result.get(half) or {} for half in ("out_of_place", "in_place")]
            test.cpu_time |= "cpu_time" in halves[0]
            figures = [halves[0].get(key, "N/A") for key in ("time", "alg_bw", "bus_bw")]
            checks = ["N/A" if half.get("nwrong") is None else half["nwrong"] for half in halves]
            fields = [result[key] for key in ("size", "count", "type", "redop", "root")]
            fields += [*figures, checks[0], *figures, checks[1]]
            _add_row(test, 1, [str(each).strip() for each in fields])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        with at(path):
            raise InputError(f"this is not what nccl-tests writes with -J: {error!r}") from None
    return test


def _name(test: _Test) -> str:
    return f"{test.program}_perf" if test.program else "the test"


def _why_empty(tests: list[_Test]) -> str:
    if not tests:
        return "no rows of `size count type ... time algbw busbw` from nccl-tests"
    if tests[0].rows or tests[0].cpu_time:
        return "no test is left but those that are ignored"
    if lines := tests[0].broken_lines:
        return f"{_name(tests[0])} died, or was cut short, at line {lines[0]}"
    return f"{_name(tests[0])} has no rows, so it died before its first size"


def _measurements(test: _Test, file_name: str) -> list[Measurement]:
    name = _name(test)
    ranks = {rank: (group, machine) for rank, group, machine in sorted(test.ranks)}
    if len(ranks) < len(test.ranks) or list(ranks) == [0]:
        raise InputError(f"{name} ran each rank apart; build nccl-tests with MPI=1")
    if list(ranks) != list(range(max(len(ranks), 2))):
        raise InputError(f"{name} needs its `#  Rank N ... on HOST` line for every rank")
    places = tuple(ranks.values())
    if test.program is None:
        size = len(places) // len({group for group, _ in places})
        kind = _inferred(test.rows, size, test.mentioned or file_name)
    elif (kind := _PROGRAMS.get(test.program.lower().replace("_", ""), "")) == "":
        not_modelled(name, f"{name} is not modelled, but only {', '.join(KINDS)}")
        return []
    return [
        Measurement(kind, places, row.bytes, row.time_us, test.gpu, test.variables)
        for row in test.rows
    ]


def _inferred(rows: list[_Row], ranks: int, hint: str) -> str:
    """Versions before June 2025 name no collective, but their columns mostly give it away."""
    row = max(rows, key=lambda row: row.algbw)

    def explains_busbw(kind: str) -> bool:
        factor = Collective(kind, kind, ranks, 1).bus_bytes
        return abs(row.algbw * factor - row.busbw) <= 0.0051 * (1 + factor) + 2e-4 * row.busbw

    kinds = {
        kind
        for kind in filter(explains_busbw, KINDS)
        if (kind in _WITH_ROOT) == row.has_root
        and ((kind in _WITH_REDOP) == row.reduces or (kind == "send-receive" and not row.reduces))
    }
    out, within = row.errors
    letters = re.sub(r"[\W_]", "", hint.lower())
    named = [kind for program, kind in _PROGRAMS.items() if program in letters][:1]
    clues = [set(named)]
    if out is not None:  # a test that cannot run in place leaves that half unchecked, or wrong
        in_place = within is not None and within <= max(10 * out, 1e-3)
        clues.append(set(KINDS) - _NOT_IN_PLACE if in_place else _NOT_IN_PLACE)
    if ranks > _WIDEST_ELEMENT:
        counts_all = row.bytes <= _WIDEST_ELEMENT * row.elements
        clues.append(_COUNTING_ALL if counts_all else set(KINDS) - _COUNTING_ALL)
    for clue in clues:
        kinds = kinds & clue or kinds
    if len(kinds) == 1:
        return kinds.pop()
    raise InputError(
        "the output does not say which collective ran; "
        "add a first line such as `# Collective test starting: alltoall_perf`"
    )
