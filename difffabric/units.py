"""Quantities as people write them: `100G`, `100 Gb/s`, `32 MiB`, `1.5 us`.

A small `b` is bits and a capital `B` is bytes. Where letter case leaves that open, or a comma
could be either a decimal mark or a separator, the text is refused rather than guessed at.
"""

import math
import re
import unicodedata
from decimal import Decimal

from difffabric.errors import InputError

Written = str | int | float

_QUANTITY = re.compile(r"([+-]?[.,]?\d(?:[\d.,]|[_' ](?=\d))*(?:[eE][+-]?\d{1,3})?)\s*(.*)", re.S)
_SIZE = re.compile(r"(?P<prefix>[kmgt]i?)?(?P<what>bytes?|bits?|b)?", re.I)
_RATE = re.compile(_SIZE.pattern + r"(?P<per>ps|/s|/sec|e)?", re.I)

_PREFIXES = {"": 1} | {
    letter + binary: base**power
    for power, letter in enumerate("kmgt", start=1)
    for binary, base in (("", 1000), ("i", 1024))
}
_MICROSECONDS = {
    name: Decimal(scale)
    for scale, names in {
        "1e-6": "ps",
        "1e-3": "ns nsec nanosecond nanoseconds",
        "1": "us usec μs μsec microsecond microseconds",
        "1e3": "ms msec millisecond milliseconds",
        "1e6": "s sec second seconds",
        "6e7": "min minute minutes",
        "3.6e9": "h hour hours",
    }.items()
    for name in names.split()
}
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


def gbps(text: Written, unit: str | None = None) -> float:
    """A speed in Gb/s. A bare number is in `unit`, and is refused if there is none."""
    amount, written = _split(text, unit, "speed", "400 Gbps")
    match = _RATE.fullmatch(written)
    if not match:
        raise InputError(f"{text!r} is no speed: write it as '400 Gbps' or '50 GB/s'")
    what, per = match["what"] or "b", match["per"] or ""
    if per.lower() == "e":  # 100GbE
        what = "b"
    elif what == "B" and not per.islower():
        raise InputError(
            f"{text!r} could be bits or bytes a second: write 'Gb/s' for bits, 'GB/s' for bytes"
        )
    bits = 8 if _is_bytes(what) else 1
    return _finite(text, amount * _prefix(match) * bits / 10**9)


def size_bytes(text: Written, unit: str | None = None) -> float:
    """A size in bytes: `kB` is 1000, `KiB` 1024. A bare number is in `unit`, or is refused."""
    amount, written = _split(text, unit, "size", "32 MiB")
    match = _SIZE.fullmatch(written)
    if not match:
        raise InputError(f"{text!r} is no size: write it as '4 MB' or '32 MiB'")
    prefix, what = (match["prefix"] or "").capitalize(), match["what"]
    if not what and not prefix.endswith("i"):
        raise InputError(f"{text!r} could be {prefix}B (1000s) or {prefix}iB (1024s): write which")
    if what and not _is_bytes(what) and (what != "b" or not written.islower()):
        raise InputError(f"{text!r} is in bits, but a size is in bytes: write '{prefix}B'")
    return _finite(text, amount * _prefix(match))


def time_us(text: Written, unit: str | None = None) -> float:
    """A time in microseconds. A bare number is in `unit`, and is refused if there is none."""
    amount, written = _split(text, unit, "time", "10 us")
    if written.lower() not in _MICROSECONDS:
        raise InputError(f"{text!r} is no time: its unit must be ns, us, ms, s, min or h")
    return _finite(text, amount * _MICROSECONDS[written.lower()])


def count(text: Written) -> float:
    """A large number, such as a model's parameters: `70B`, `350M` or `7e9`."""
    amount, written = _split(text, "", "number", "70B")
    if written.lower() not in _COUNTS:
        raise InputError(f"{text!r} is no number: write it as '70B', '350M' or 7e9")
    return _finite(text, amount * _COUNTS[written.lower()])


def share(text: Written) -> float:
    """A fraction, from `0.3` or `30%`."""
    amount, written = _split(text, "", "share", "30%")
    if written not in ("", "%"):
        raise InputError(f"{text!r} is no share: write it as 0.3 or '30%'")
    return _finite(text, amount / 100 if written else amount)


def number(text: Written) -> float:
    """A number with no unit. `1,000,000` and `1,5` are read; `1,000` could be either."""
    amount, written = _split(text, "", "number", "1500")
    if written:
        raise InputError(f"{text!r} is no plain number")
    return _finite(text, amount)


def _split(text: Written, unit: str | None, what: str, example: str) -> tuple[Decimal, str]:
    """The amount and its unit. Decimals keep `0.001ms` and `1000ns` exactly equal."""
    plain = unicodedata.normalize("NFKC", str(text)).replace("−", "-").replace("’", "'").strip()
    match = None if isinstance(text, bool) else _QUANTITY.fullmatch(plain)
    if not match:
        raise InputError(f"{text!r} is no {what}: write it as {example!r}")
    written = "".join(match[2].split()) or unit
    if written is None:
        raise InputError(f"the {what} {text!r} needs a unit, as in {example!r}")
    return _amount(match[1]), written


def _amount(digits: str) -> Decimal:
    plain = digits.replace("_", "")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", plain):
        whole, decimal = plain.replace(",", ""), plain.replace(",", ".")
        raise InputError(f"{digits!r} could be {whole} or {decimal}: write one of those")
    grouped = re.fullmatch(r"[+-]?[1-9]\d{0,2}([,.' ])\d{3}(\1\d{3})*((?!\1)[.,]\d*)?", plain)
    if grouped and (grouped[1] != "." or grouped[2] or grouped[3]):
        plain = plain.replace(grouped[1], "")
    try:
        return Decimal(plain.replace(",", "."))
    except ArithmeticError:
        raise InputError(f"{digits!r} is no number") from None


def _prefix(match: re.Match[str]) -> int:
    return _PREFIXES[(match["prefix"] or "").lower()]


def _is_bytes(what: str) -> bool:
    return what == "B" or what.lower().startswith("byte")


def _finite(text: Written, amount: Decimal) -> float:
    if not math.isfinite(amount):
        raise InputError(f"{text!r} is too large")
    return float(amount)
