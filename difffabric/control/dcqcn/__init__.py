"""DCQCN in three forms: as a NIC runs it, in expectation, and as the fluid model of its paper."""

from difffabric.control.dcqcn.classic import Classic
from difffabric.control.dcqcn.sampled import Sampled
from difffabric.control.dcqcn.smooth import Smooth
from difffabric.control.knobs import KNOBS, THRESHOLDS
from difffabric.control.law import Law, Values, usual_thresholds

# Published settings were chosen for long flows, and recover over milliseconds. Tuned ones mark
# early, cut gently and recover fast, so two starts lie there; the numbers are for 100 Gb/s hosts.
_QUICK: Values = {
    "alpha_interval_us": 2,
    "decrease_interval_us": 5,
    "increase_timer_us": 30,
    "fast_recovery_steps": 2,
    "ai_mbps": 100,
    "hai_mbps": 1000,
    "min_rate_mbps": 1500,
    "kmin_kb": 15,
    "kmax_kb": 400,
    "pmax": 0.4,
}
_DEEP = _QUICK | {"increase_timer_us": 50, "kmin_kb": 150, "kmax_kb": 2500, "pmax": 0.15}
# These two mark all at once above a deep queue, and so keep links full under nearly any traffic.
# They were searched for on the guards of three fabrics, under ConnectX and under ns-3's NIC.
_FULL = _QUICK | {"increase_timer_us": 20, "hai_mbps": 6000, "kmin_kb": 1000, "kmax_kb": 1000}
_FULL_CONNECTX = _FULL | {"g": 0.05, "alpha_interval_us": 1, "ai_mbps": 1500, "rpg_min_dec_fac": 75}
_FULL_NS3 = _FULL | {"g": 0.03, "alpha_interval_us": 80, "fast_recovery_steps": 1, "ai_mbps": 50}
_FULL_LINKS = (_FULL_CONNECTX, _FULL_NS3)


def _presets(host_gbps: float, never_kb: float) -> dict[str, Values]:
    """The preset `hpcc` is DCQCN, as HPCC's authors set it."""
    per_25g, ecn = host_gbps / 25, usual_thresholds(host_gbps)
    steps = {"ai_mbps": 5 * per_25g, "hai_mbps": 50 * per_25g}
    hpcc = ecn | steps | {"g": 1 / 256, "min_rate_mbps": 1000}
    simai = hpcc | {"increase_timer_us": 900, "ai_mbps": 50, "hai_mbps": 100, "min_rate_mbps": 100}
    slow_timers = {"alpha_interval_us": 50, "decrease_interval_us": 50, "increase_timer_us": 55}
    paper = {
        "g": 1 / 256,
        "alpha_interval_us": 55,
        "fast_recovery_steps": 5,
        "ai_mbps": 40,
        "hai_mbps": 200,
        "min_rate_mbps": 100,
        "clamp_target": 1,
        "min_time_between_cnps": 50,  # its 10 MB byte counter is more than a ConnectX holds
    }
    return {
        "hpcc": hpcc,
        "hpcc-paper-timers": hpcc | slow_timers,
        "dcqcn-2015": {**slow_timers, **paper, "kmin_kb": 5, "kmax_kb": 200, "pmax": 0.01},
        "simai": simai,
        "simai-window": simai | {"window": 1},
        "connectx": ecn,
        "sonic": {"kmin_kb": 1048.576, "kmax_kb": 2097.152, "pmax": 0.05},
        "cumulus": {"kmin_kb": 150, "kmax_kb": 1500, "pmax": 1},
        "meta": {"kmin_kb": 5000, "kmax_kb": 5000, "pmax": 1},
        "pfc-only": {**hpcc, "kmin_kb": never_kb, "kmax_kb": never_kb},
    }


LAW = Law(
    knobs=KNOBS,
    forms={"sampled": Sampled(), "smooth": Smooth(), "classic": Classic()},
    presets=_presets,
    starts=(_QUICK, _QUICK | {"clamp_target": 1}, _DEEP, *_FULL_LINKS),
    starts_on_nics=tuple(
        {name: value for name, value in each.items() if name not in THRESHOLDS}
        for each in _FULL_LINKS
    ),
)
