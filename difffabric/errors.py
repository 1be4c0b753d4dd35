"""What a user's mistake raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the place, the cause and the fix; a command exits with 2."""


class InputWarning(UserWarning):
    """Input that was read, but perhaps not as its author meant."""


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is none of `known`, with the nearest as a suggestion."""
    by_lower = {each.lower(): each for each in known}
    near = get_close_matches(name.lower(), by_lower, n=1)
    if near:
        return InputError(f"unknown {what} {name!r}: did you mean {by_lower[near[0]]!r}?")
    return InputError(f"unknown {what} {name!r}: choose from {', '.join(by_lower.values())}")
