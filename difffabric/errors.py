"""What a user's mistake raises, and how its message comes to name the place."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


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
    """The error for a name that is none of `known`, with the nearest as a suggestion."""
    by_lower = {each.lower(): each for each in known}
    near = get_close_matches(name.lower(), by_lower, n=1)
    if near:
        return InputError(f"unknown {what} {name!r}: did you mean {by_lower[near[0]]!r}?")
    return InputError(f"unknown {what} {name!r}: choose from {', '.join(by_lower.values())}")
