"""From the tests in a file to measurements: which collective each was, and on which ranks."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from difffabric.errors import InputError, at
from difffabric.files import PathLike
from difffabric.formats.workloads.nccl import printed
from difffabric.traffic.graph import Collective
from difffabric.traffic.nccl import KINDS
from difffabric.unmodelled import not_modelled

# Longer names first, since `reduce` and `gather` are parts of others.
_PROGRAMS = {kind.replace("-", ""): kind for kind in sorted(KINDS, key=len, reverse=True)}
_PROGRAMS["sendrecv"] = "send-receive"
_WITH_REDOP = {"all-reduce", "reduce-scatter", "reduce", "send-receive"}
_WITH_ROOT = {"broadcast", "reduce", "gather", "scatter"}
_NOT_IN_PLACE = {"all-to-all", "send-receive"}
_COUNTING_ALL = {"all-reduce", "broadcast", "reduce", "send-receive"}  # the rest count one share
_WIDEST_ELEMENT = 8  # bytes


class Measurement(NamedTuple):
    """One size of one test, out of place. `ranks` has each rank's group and machine."""

    kind: str
    ranks: tuple[tuple[int, str], ...]
    bytes: float
    time_us: float
    gpu: str  # as the test describes its devices
    variables: Mapping[str, str]  # those of NCCL that the file shows


def is_output(text: str) -> bool:
    return bool(printed.JSON.match(text) or printed.RANK.search(text) or printed.ROW.search(text))


def read_measurements(path: PathLike) -> list[Measurement]:
    """Every size above 0 of every test. A test that died has those that it finished."""
    tests, measurements = printed.read_tests(path), []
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


def _name(test: printed.Test) -> str:
    return f"{test.program}_perf" if test.program else "the test"


def _why_empty(tests: list[printed.Test]) -> str:
    if not tests:
        return "no rows of `size count type ... time algbw busbw` from nccl-tests"
    if tests[0].rows or tests[0].cpu_time:
        return "no test is left but those that are ignored"
    if lines := tests[0].broken_lines:
        return f"{_name(tests[0])} died, or was cut short, at line {lines[0]}"
    return f"{_name(tests[0])} has no rows, so it died before its first size"


def _measurements(test: printed.Test, file_name: str) -> list[Measurement]:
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


def _inferred(rows: list[printed.Row], ranks: int, hint: str) -> str:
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
