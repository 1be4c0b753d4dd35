"""What a user's mistake raises, and how its message comes to name the place."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_MOST_LISTED = 60


class InputError(ValueError):
    """Bad input. The message names the place, the cause and the fix; a command exits with 2."""


class InputWarning(UserWarning):
    """Input that was read, but perhaps not as its author meant."""


def warn(text: str) -> None:
    warnings.warn(text, InputWarning, stacklevel=2)


@contextmanager
def at(file: object, line: object = None, key: str = "") -> Iterator[None]:
    """Names a file, a line and a key or column in an `InputError` raised inside.

    The innermost place stands, so a scenario does not take the blame for a file that it names.
    """
    try:
        yield
    except InputError as error:
        if hasattr(error, "file"):
            raise
        place = f"{file}, line {line}" if line else file
        placed = InputError(f"{place}: {key}: {error}" if key else f"{place}: {error}")
        vars(placed)["file"] = file
        raise placed from None


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is none of `known`."""
    known = list(dict.fromkeys(known))
    if near := meant(name, known):
        return InputError(f"unknown {what} {name!r}: did you mean {near!r}?")
    listed = ", ".join(known[:_MOST_LISTED]) + ", ..." * (len(known) > _MOST_LISTED)
    return InputError(f"unknown {what} {name!r}: choose from {listed}")


def meant(name: str, known: Iterable[str]) -> str | None:
    """The one name of which this is a slip of the keys, or which adds only a unit or an ending.

    A name that is merely alike is another thing, as `context_parallel` is to `expert_parallel`.
    """
    typed = _letters(name)
    spelt = {each: _letters(each) for each in known}
    ending = re.compile(re.escape(typed) + r"([a-z]{1,3}|[mg]bps|bytes)")
    for fits in (typed.__eq__, lambda each: _is_slip(typed, each), ending.fullmatch):
        if found := [each for each, letters in spelt.items() if fits(letters)]:
            return found[0] if len(found) == 1 else None
    return None


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower()).replace("leafs", "leaves")


def _is_slip(typed: str, known: str) -> bool:
    """After the first letter one is added, lost, wrong or swapped. A digit may only be doubled."""
    same = next(n for n in range(len(typed) + 1) if typed[n : n + 1] != known[n : n + 1])
    a, b = typed[same:], known[same:]
    if not same or len(known) < 3:
        return False
    if a[1:] == b:
        return not a[:1].isdigit() or a[0] == typed[same - 1]
    is_letter = b[:1].isalpha() and not a[:1].isdigit()
    return is_letter and (b[1:] in (a, a[1:]) or a[1::-1] + a[2:] == b)
