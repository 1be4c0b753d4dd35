"""Numbers and quantities as people write them: `1,5`, `100G`, `100 Gb/s`, `32 MiB`, `1.5 us`.

A small `b` is bits and a capital `B` is bytes. Where letter case leaves that open, or a comma
could be either a decimal mark or a separator, the text is refused rather than guessed at.
"""

import math
import re
import unicodedata
from decimal import Decimal

from difffabric.errors import InputError

Written = str | int | float

IN_DOUBT = "?"  # as a decimal mark: the text could come from where it is a point, or a comma

_QUANTITY = re.compile(r"([+-]?[.,]?\d(?:[\d.,]|[_' ](?=\d))*(?:[eE][+-]?\d{1,3})?)\s*(.*)", re.S)
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<mark>[,.' ])\d{3}(?P<more>((?P=mark)\d{3})*((?!(?P=mark))[.,]\d*)?)"
)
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
_METRES = {"cm": Decimal("0.01"), "km": Decimal(1000), "in": Decimal("0.0254")}
_METRES |= dict.fromkeys(("m", "meter", "meters", "metre", "metres"), Decimal(1))
_METRES |= dict.fromkeys(("ft", "feet"), Decimal("0.3048"))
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


def length_m(text: Written, unit: str | None = None) -> float:
    """A length in metres. A bare number is in `unit`, and is refused if there is none."""
    amount, written = _split(text, unit, "length", "3 m")
    if written.lower() not in _METRES:
        raise InputError(f"{text!r} is no length: its unit must be m, km, cm, ft or in")
    return _finite(text, amount * _METRES[written.lower()])


def count(text: Written) -> float:
    """A large number, such as a model's parameters: `70B`, `350M` or `7e9`."""
    amount, written = _split(text, "", "number", "70B")
    if written.lower() not in _COUNTS:
        raise InputError(f"{text!r} is no number: write it as '70B', '350M' or 7e9")
    return _finite(text, amount * _COUNTS[written.lower()])


def share(text: Written) -> float:
    """A fraction, from `0.3`, `30%` or `3/10`."""
    if ratio := re.fullmatch(r"\s*(\d{1,9}) ?/ ?([1-9]\d{0,8})\s*", str(text)):
        return int(ratio[1]) / int(ratio[2])
    amount, written = _split(text, "", "share", "30%")
    if written not in ("", "%"):
        raise InputError(f"{text!r} is no share: write it as 0.3 or '30%'")
    return _finite(text, amount / 100 if written else amount)


def in_unit(text: Written, unit: str) -> float:
    """A quantity in a knob's unit. A bare number is in that unit already."""
    if unit == "us":
        return time_us(text, "us")
    if unit == "KB":
        return size_bytes(text, "KB") / 1000
    if unit == "Mb/s":
        return round(gbps(text, "Mbps") * 1000, 6)
    if unit == "%":
        return number(str(text).removesuffix("%"))
    return number(text) if unit else share(text)


def number(text: Written, whole: bool = False, decimal: str | None = None) -> float:
    """A number with no unit, with thousands marks or a decimal comma where they cannot be misread.

    `1,000` is read only if it must be `whole`, or if the `decimal` mark is known.
    """
    if re.fullmatch(r"\d{1,18}" if whole or decimal else r"\d{1,18}(\.\d+)?", str(text)):
        return float(text)
    amount, written = _parts(text, whole, decimal)
    if amount is None or written or (whole and amount != amount.to_integral_value()):
        raise InputError(f"{text!r:.60} is not a {'whole ' * whole}number")
    return _finite(text, amount)


def natural(text: Written) -> int:
    """A whole number from 0."""
    if (value := number(text, whole=True)) < 0:
        raise InputError(f"{text} must be 0 or more")
    return int(value)


def _split(text: Written, unit: str | None, what: str, example: str) -> tuple[Decimal, str]:
    """The amount and its unit. Decimals keep `0.001ms` and `1000ns` exactly equal."""
    amount, written = _parts(text)
    if amount is None:
        raise InputError(f"{text!r} is no {what}: write it as {example!r}")
    if not written and unit is None:
        raise InputError(f"the {what} {text!r} needs a unit, as in {example!r}")
    return amount, written or unit or ""


def _parts(
    text: Written, whole: bool = False, decimal: str | None = None
) -> tuple[Decimal | None, str]:
    """The amount that the text begins with, if any, and the rest."""
    plain = unicodedata.normalize("NFKC", str(text)).replace("−", "-").replace("’", "'")
    if not (match := _QUANTITY.fullmatch(plain.strip().lstrip("'"))):
        return None, ""
    digits = _ungrouped(match[1].replace("_", ""), whole, decimal)
    try:
        return Decimal(digits.replace(",", ".")), "".join(match[2].split())
    except ArithmeticError:
        return None, ""


def _ungrouped(digits: str, whole: bool, decimal: str | None) -> str:
    """The digits less their thousands marks."""
    if not (match := _GROUPED.fullmatch(digits)):
        return digits
    mark, bare = match["mark"], digits.replace(match["mark"], "")
    if match["more"] or mark not in ",.":
        return bare
    if decimal in (None, IN_DOUBT) and (whole == (mark == ".") or (decimal and not whole)):
        fraction = float(digits.replace(",", "."))
        raise InputError(f"{digits!r} can be read in two ways: write {bare} or {fraction:g}")
    return digits if mark == ("," if decimal == "," else ".") else bare


def _prefix(match: re.Match[str]) -> int:
    return _PREFIXES[(match["prefix"] or "").lower()]


def _is_bytes(what: str) -> bool:
    return what == "B" or what.lower().startswith("byte")


def _finite(text: Written, amount: Decimal) -> float:
    if not math.isfinite(amount):
        raise InputError(f"{text!r} is too large")
    return float(amount)
