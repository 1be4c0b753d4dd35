"""The one rule for what a user's file says and the model lacks: it is refused, unless ignored."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from shlex import quote
from typing import NamedTuple

from difffabric.errors import InputError, warn


class _Request(NamedTuple):
    names: frozenset[str]
    left_out: list[str]


_requests: ContextVar[tuple[_Request, ...]] = ContextVar("ignoring", default=())


@contextmanager
def ignoring(*names: str) -> Iterator[list[str]]:
    """Files that are read inside go on without what these names stand for, as under `--ignore`.

    A refusal gives the name. The list gets a sentence for each thing that was left out.
    """
    request = _Request(frozenset(name.casefold() for name in names), [])
    token = _requests.set((*_requests.get(), request))
    try:
        yield request.left_out
    finally:
        _requests.reset(token)


def is_ignored(name: str) -> bool:
    return any(name.casefold() in each.names for each in _requests.get())


def not_modelled(name: str, cause: str, way_on: str = "") -> None:
    """Refuses something that bears on the result. It returns only if the user ignores `name`.

    `name` is the file's own word for it: a row, a key, a column. `cause` says what the file has and
    the model lacks, and `way_on` what the user could do for a right result.
    """
    if not is_ignored(name):
        raise refusal(name, cause, way_on)
    warn(sentence := f"Ignored as asked: {cause}.")
    for each in _requests.get():
        each.left_out.append(sentence)


def refusal(name: str, cause: str, way_on: str = "") -> InputError:
    ways = [way_on] * bool(way_on) + [f"pass --ignore {quote(name)} to go on without it"]
    return InputError(f"{cause}; {', or '.join(ways)}")


def names_of(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
