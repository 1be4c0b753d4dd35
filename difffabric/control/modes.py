"""Which program runs: a setting names the law, and a mode names its form."""

from difffabric.control.dcqcn.classic import Classic
from difffabric.control.dcqcn.sampled import Sampled
from difffabric.control.dcqcn.smooth import Smooth
from difffabric.control.dctcp import Dctcp, SmoothDctcp
from difffabric.control.hpcc import Hpcc, SmoothHpcc
from difffabric.control.law import RateLaw
from difffabric.control.setting import Setting
from difffabric.control.timely import SmoothTimely, Timely
from difffabric.errors import InputError, unknown

FORMS: dict[str, dict[str, RateLaw]] = {
    "dcqcn": {"sampled": Sampled(), "smooth": Smooth(), "classic": Classic()},
    "dctcp": {"sampled": Dctcp(), "smooth": SmoothDctcp()},
    "timely": {"sampled": Timely(), "smooth": SmoothTimely()},
    "hpcc": {"sampled": Hpcc(), "smooth": SmoothHpcc()},
}
_MODES = {type(law): mode for forms in FORMS.values() for mode, law in forms.items()}


def law_of(mode: str | RateLaw, setting: Setting | None = None) -> RateLaw:
    """That form of the setting's law, by default DCQCN's. A user's own law stands as it is."""
    if isinstance(mode, RateLaw):
        if setting is None or not is_built_in(mode):
            return mode
        mode = _MODES[type(mode)]
    if not isinstance(mode, str) or mode not in FORMS["dcqcn"]:
        if isinstance(mode, str) and mode.lower() in FORMS:
            raise InputError(f'{mode} is a law, not a mode: set law = "{mode}" in the setting')
        raise unknown("mode", str(mode), FORMS["dcqcn"])
    law = setting.law if setting else "dcqcn"
    if mode not in FORMS[law]:
        raise InputError(f"{law.upper()} has no {mode} mode; use {' or '.join(FORMS[law])}")
    return FORMS[law][mode]


def is_built_in(law: RateLaw) -> bool:
    return type(law) in _MODES


def is_independent(law: RateLaw) -> bool:
    return law.independent or is_built_in(law)
