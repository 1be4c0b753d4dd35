"""What a comparison found: means, intervals, and whether a difference stands out of the noise."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from difffabric.control.setting import Setting
from difffabric.shown import Shown

DOUBT = 0.05  # the chance that noise alone is called a difference, anywhere in one comparison
RESOLUTION = 0.01  # the model is not trusted with a smaller change, however steadily it shows
NOISE, UNFINISHED = "within noise", "did not finish"


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Shown):
    """`table` has a row for each variant and job, and `runs` for each of its draws.

    `time_us` is the job's mean time (for training, of an iteration), within `low_us` to `high_us`.
    `change` is from the first variant, within `least` to `most`: -0.2 is 20% less time.
    """

    table: pd.DataFrame
    runs: pd.DataFrame
    settings: dict[str, Setting]  # that each variant ran with
    notes: tuple[str, ...]

    @property
    def finished(self) -> bool:
        return bool(self.runs["finished"].all())

    def to_dict(self) -> dict[str, Any]:
        return {
            "table": self.table.to_dict("records"),
            "runs": self.runs.to_dict("records"),
            "settings": {name: each.to_dict() for name, each in self.settings.items()},
            "notes": list(self.notes),
        }

    def shown(self) -> pd.DataFrame:
        """The table as text, for people to read."""
        table = pd.DataFrame(map(_in_words, self.table.to_dict("records")))
        dropped = self.table["dropped_share"]
        return table.assign(dropped=dropped.map("{:.2%}".format)) if dropped.any() else table

    def _repr_html_(self) -> str:
        return self.shown().to_html(index=False)

    def __repr__(self) -> str:
        return "\n".join([self.shown().to_string(index=False), *self.notes])


def summarized(runs: pd.DataFrame) -> pd.DataFrame:
    """A job is set against the first variant's job of its name, or its only one, draw by draw."""
    groups = list(runs.groupby(["variant", "job"], sort=False))
    first = runs["variant"].iloc[0]
    before = {job: own["time_us"].to_numpy() for (name, job), own in groups if name == first}
    doubt, rows = DOUBT / max(len(groups) - len(before), 1), []  # Bonferroni's correction
    alone = len(groups) == runs["variant"].nunique()
    for (name, job), own in groups:
        times_us = own["time_us"].to_numpy()
        mean_us, half_us = _interval(times_us, DOUBT)
        row = {"variant": name, "job": job, "time_us": mean_us}
        row |= {"low_us": max(mean_us - half_us, 0), "high_us": mean_us + half_us}
        base_us = (
            None if name == first else next(iter(before.values())) if alone else before.get(job)
        )
        rows.append(
            row
            | _change(times_us, base_us, doubt, "baseline" if name == first else "")
            | own[["queue_delay_us", "paused_us", "dropped_share"]].mean().to_dict()
        )
    return pd.DataFrame(rows)


def _interval(values: np.ndarray, doubt: float) -> tuple[float, float]:
    """The mean, and half the width of Student's interval around it."""
    if not np.isfinite(values).all():
        return np.inf, np.nan
    _, errors = stats.t.interval(1 - doubt, len(values) - 1)
    return float(values.mean()), float(errors * stats.sem(values))


def _change(
    times_us: np.ndarray, base_us: np.ndarray | None, doubt: float, unmatched: str
) -> dict[str, Any]:
    change = least = most = np.nan
    if not np.isfinite(times_us).all():
        verdict = UNFINISHED
    elif base_us is None or not 0 < base_us.mean() < np.inf:
        verdict = unmatched
    else:
        changes = (times_us - base_us) / base_us.mean()
        change, half = _interval(changes, doubt)
        least, most = change - half, change + half
        if least * most <= 0 and _chance_of_order(times_us, base_us) <= doubt:
            least, most = max(least, changes.min(), -1), min(most, changes.max())
        sure = least * most > 0 and abs(change) >= RESOLUTION
        verdict = ("slower" if change > 0 else "faster") if sure else NOISE
    return {"change": change, "least": least, "most": most, "verdict": verdict}


def _chance_of_order(times_us: np.ndarray, base_us: np.ndarray) -> float:
    """That noise alone lets one of the two win every draw, or beat even the other's best.

    A few very slow draws widen Student's interval past 0, though they only add to a win.
    """
    draws = len(times_us)
    if times_us.max() < base_us.min() or base_us.max() < times_us.min():
        return 2 / math.comb(2 * draws, draws)
    return 2.0 ** (1 - draws) if abs(np.sign(times_us - base_us).sum()) == draws else 1.0


def _in_words(row: Any) -> dict[str, str]:
    timed, compared = np.isfinite(row["time_us"]), np.isfinite(row["change"])
    below, above = row["change"] - row["least"], row["most"] - row["change"]
    spread = (
        f"± {above:.1%}"
        if np.isclose(below, above)
        else f"({row['least']:+.0%} to {row['most']:+.0%})"
    )
    return {
        "variant": row["variant"],
        "job": row["job"],
        "time, us": f"{row['time_us']:,.1f} ± {row['high_us'] - row['time_us']:,.1f}" * int(timed),
        "change": f"{row['change']:+.1%} {spread}" * int(compared),
        "verdict": row["verdict"],
        "queueing, us": f"{row['queue_delay_us']:,.1f}",
        "paused, us": f"{row['paused_us']:,.0f}",
    }
