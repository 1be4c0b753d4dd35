"""The congestion controls. A setting names the law, and a mode names its form."""

from __future__ import annotations

from typing import TYPE_CHECKING

from difffabric.control import dcqcn, dctcp, hpcc, timely
from difffabric.control.knobs import KNOBS, Knob, class_knob
from difffabric.control.law import Law, RateLaw, Values
from difffabric.control.nic import PROFILES, Nic
from difffabric.errors import InputError, unknown

if TYPE_CHECKING:
    from difffabric.control.setting import Setting

LAWS: dict[str, Law] = {
    "dcqcn": dcqcn.LAW,
    "dctcp": dctcp.LAW,
    "timely": timely.LAW,
    "hpcc": hpcc.LAW,
}
MODES = tuple(dict.fromkeys(mode for law in LAWS.values() for mode in law.forms))
LAW_KNOBS = {name: dict(law.knobs) for name, law in LAWS.items()}
EVERY_KNOB = {name: knob for law in LAWS.values() for name, knob in law.knobs.items()} | KNOBS
LAW_PRESETS = {name: tuple(law.presets(100, 1)) for name, law in LAWS.items()}
LAW_OF_PRESET = {name: law for law, names in LAW_PRESETS.items() for name in names}
_LAW_OF_FORM = {type(form): name for name, law in LAWS.items() for form in law.forms.values()}


def law_named(name: object) -> str:
    if (law := str(name).strip().lower()) not in LAWS:
        raise unknown("law", str(name), LAWS)
    return law


def law_of(mode: str | RateLaw, setting: Setting | None = None) -> RateLaw:
    """That form of the setting's law, by default DCQCN's. A rate law stands as it is."""
    law = setting.law if setting else "dcqcn"
    if isinstance(mode, RateLaw):
        if setting:
            _check_fit(mode, law)
        return mode
    if not isinstance(mode, str) or mode not in MODES:
        if isinstance(mode, str) and mode.lower() in LAWS:
            raise InputError(f'{mode} is a law, not a mode: set law = "{mode}" in the setting')
        if isinstance(mode, type) and issubclass(mode, RateLaw):
            raise InputError(f"give an instance of the law: mode={mode.__name__}()")
        raise unknown("mode", str(mode), MODES)
    if mode not in (forms := LAWS[law].forms):
        raise InputError(f"{law.upper()} has no {mode} mode; use {' or '.join(forms)}")
    return forms[mode]


def _check_fit(form: RateLaw, law: str) -> None:
    """A setting has one value for each name, so a form must not read another law's for its own."""
    named = next((name for kind, name in _LAW_OF_FORM.items() if isinstance(form, kind)), law)
    if named != law:
        raise InputError(f'{form!r} needs a setting with law = "{named}", not "{law}"')
    held = KNOBS | LAW_KNOBS[law]
    for knob in form.knobs:
        if held.get(knob.name, knob) != knob or knob.name in ("law", "preset"):
            raise InputError(
                f"{type(form).__name__} has a knob {knob.name}, but a setting of {law.upper()} "
                "holds another of that name, whose value it would get: rename the knob"
            )


def is_users(law: RateLaw) -> bool:
    """Whether no setting can name it, so that no device or preset knows it."""
    return type(law) not in _LAW_OF_FORM


def preset_values(name: str, host_gbps: float, never_kb: float) -> Values:
    """Where a preset differs from its law's defaults. No queue reaches `never_kb`."""
    if name.lower() not in LAW_OF_PRESET:
        raise unknown("preset", name, LAW_OF_PRESET)
    values = LAWS[LAW_OF_PRESET[name.lower()]].presets(host_gbps, never_kb)[name.lower()]
    return {knob: max(value, EVERY_KNOB[knob].limits[0]) for knob, value in values.items()}


def nic_under(nic: Nic, law: str) -> Nic:
    """With the room that a law's timestamp or telemetry takes in packets and ACKs. Sizes that
    are not the profile's under any law are the user's own, and stand.
    """
    profile = PROFILES.get(nic.name, nic)
    sizes = {
        name: (profile.header_bytes + each.header_bytes, profile.ack_bytes * each.ack_bytes / 60)
        for name, each in LAWS.items()
    }
    now = nic.header_bytes, nic.ack_bytes
    if nic.name not in PROFILES or now not in sizes.values() or now == sizes[law]:
        return nic
    return nic.replace(header_bytes=sizes[law][0], ack_bytes=sizes[law][1])


def knob_named(name: str) -> Knob:
    """Any law's, or a traffic class's."""
    if knob := EVERY_KNOB.get(name) or class_knob(name):
        return knob
    raise unknown("knob", name, EVERY_KNOB)
