"""The model's forecasts beside packet-level reference results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from difffabric.control.law import RateLaw
from difffabric.control.laws import LAWS, MODES, law_of
from difffabric.engine.results import SCALARS
from difffabric.errors import InputError
from difffabric.files import PathLike
from difffabric.formats.reference import Case, case_folders, read_case
from difffabric.sweeps.running import sweep

SURPRISE = 1.5  # a true cost this many times the forecast would mislead a tuner
PAUSED_SHARE = 0.001  # of the hosts' time, which costs 1%; with less, a run counts as unpaused
LOSSY_SHARE = 0.01  # with fewer drops, a setting's are not compared
_LEAST_RANKED = 3
# Errors are relative to the truth, but to no less than the reference can resolve.
_RESOLUTION = {"queue_delay_us": 0.01, "peak_queue_kb": 1.0}


@dataclass(frozen=True, repr=False)
class Validation:
    """`overall` has a row for each mode, and `cases` for each mode and case. Errors are shares.

    `settings` has the means over seeds that they come from: forecasts, and `true_` figures.
    `hardware` has a row for each published measurement, if those were run.
    """

    overall: pd.DataFrame
    cases: pd.DataFrame
    settings: pd.DataFrame
    hardware: pd.DataFrame = field(default_factory=pd.DataFrame)

    def _repr_html_(self) -> str:
        return "".join(table.to_html(float_format="{:.3g}".format) for table in self._shown())

    def __repr__(self) -> str:
        return "\n\n".join(table.to_string(float_format="{:.3g}".format) for table in self._shown())

    def _shown(self) -> list[pd.DataFrame]:
        overall = [self.overall.set_index("mode").T] if len(self.overall) else []
        return overall + [self.hardware] * bool(len(self.hardware))


def against_packet_level(
    folder: PathLike | None, modes: Sequence[str | RateLaw], progress: Callable[[float], None]
) -> Validation:
    laws = {mode if isinstance(mode, str) else repr(mode): mode for mode in modes}
    if not laws:
        raise InputError("name at least one mode")
    cases = [read_case(each) for each in case_folders(folder)]
    pairs, tables = list(product(laws, cases)), []
    if len(laws) > 1:  # among several modes, a case leaves out those that its law lacks
        pairs = [
            (m, c) for m, c in pairs if m not in MODES or m in LAWS[c.scenario.setting.law].forms
        ]
    for done, (mode, case) in enumerate(pairs):

        def report(share: float, done: int = done) -> None:
            progress((done + share) / len(pairs))

        table = beside_the_truth(case, laws[mode], report)
        tables.append(table.assign(mode=mode, case=case.name)[["mode", "case", *table]])
    return scored(pd.concat(tables, ignore_index=True))


def beside_the_truth(
    case: Case, mode: str | RateLaw, progress: Callable[[float], None] | None = None
) -> pd.DataFrame:
    """A row for each setting, with the errors of its messages' times as an array."""
    seeds = case.runs["seed"].unique().tolist()
    if isinstance(mode, str) and law_of(mode).smooth:  # these draw nothing
        seeds = seeds[:1]
    runs = sweep(
        case.scenario, case.settings, seeds=seeds, mode=mode, results=True, progress=progress
    )
    runs["dropped_share"] = [float(each.dropped_share) for each in runs["result"]]
    by_setting = runs.groupby("setting", sort=False)
    figures = [*SCALARS, "dropped_share"]
    truth, table = case.runs.groupby("setting")[figures].mean(), by_setting[figures].mean()
    table = table.join(truth.add_prefix("true_")).assign(
        finished=by_setting["finished"].all(),
        hosts=len(case.scenario.fabric.hosts),
        message_errors=pd.Series({name: _message_errors(case, own) for name, own in by_setting}),
        class_errors=pd.Series({name: _class_errors(case, own) for name, own in by_setting}),
    )
    return table.reset_index()


def scored(settings: pd.DataFrame) -> Validation:
    """The figures of `side_by_side` tables that have a `mode` and a `case`."""

    def rows(*keys: str) -> pd.DataFrame:
        groups = settings.groupby(list(keys), sort=False)
        return pd.DataFrame([dict(zip(keys, at, strict=True)) | _figures(g) for at, g in groups])

    plain = settings.drop(columns=["message_errors", "class_errors"])
    return Validation(rows("mode"), rows("mode", "case"), plain)


def _message_errors(case: Case, runs: pd.DataFrame) -> np.ndarray:
    """Relative to the time from a message's earliest start, so that a late one is not flattered."""
    setting = runs["setting"].iloc[0]
    if case.finish_us is None or setting not in case.finish_us:
        return np.zeros(0)
    finish_us = np.mean([result.finish_us for result in runs["result"]], axis=0)
    true_us = case.finish_us[setting].to_numpy()
    errors = abs(finish_us - true_us) / np.maximum(true_us - case.scenario.traffic.start_us, 1)
    return errors[~np.isnan(true_us)]


def _class_errors(case: Case, runs: pd.DataFrame) -> np.ndarray:
    """Of each class's last finish, where there are several."""
    setting, fabric = runs["setting"].iloc[0], case.scenario.fabric
    if case.finish_us is None or setting not in case.finish_us or len(fabric.classes) == 1:
        return np.zeros(0)
    finish_us = np.mean([result.finish_us for result in runs["result"]], axis=0)
    times = pd.DataFrame({"ours": finish_us, "true": case.finish_us[setting].to_numpy()})
    last = times.groupby(case.scenario.traffic.class_on(fabric)).max()
    return (last["ours"] / last["true"] - 1).abs().to_numpy()


def _figures(table: pd.DataFrame) -> dict[str, Any]:
    def errors(name: str, rows: pd.DataFrame = table) -> pd.Series:
        truth = rows[f"true_{name}"]
        return (rows[name] - truth).abs() / truth.clip(lower=_RESOLUTION.get(name, 1e-9))

    least_us = PAUSED_SHARE * table["hosts"] * table["true_completion_us"]
    paused, truly_paused = table["paused_us"] > least_us, table["true_paused_us"] > least_us
    messages = np.concatenate(table["message_errors"].tolist())
    classes = np.concatenate(table["class_errors"].tolist())
    lossy = table[table["true_dropped_share"] > LOSSY_SHARE]
    drop_ratio = lossy["dropped_share"].clip(lower=1e-9) / lossy["true_dropped_share"]
    ranks = pd.Series([_rank_correlation(case) for _, case in table.groupby("case")])
    return {
        "settings": len(table),
        "unfinished": int((~table["finished"]).sum()),
        "completion_error_median": _quantile(errors("completion_us"), 0.5),
        "completion_error_p90": _quantile(errors("completion_us"), 0.9),
        "cost_rank_correlation": ranks.mean(),
        "cost_error_median": _quantile(errors("cost_us"), 0.5),
        "cost_surprises": int((table["true_cost_us"] > SURPRISE * table["cost_us"]).sum()),
        "queue_delay_error_median": _quantile(errors("queue_delay_us"), 0.5),
        "peak_queue_error_median": _quantile(errors("peak_queue_kb"), 0.5),
        "message_error_median": _quantile(messages, 0.5),
        "message_error_p90": _quantile(messages, 0.9),
        "paused_settings": int(truly_paused.sum()),
        "pause_error_median": _quantile(errors("paused_us", table[truly_paused]), 0.5),
        "pauses_missed": int((truly_paused & ~paused).sum()),
        "pauses_invented": int((paused & ~truly_paused).sum()),
        "class_error_median": _quantile(classes, 0.5),
        "class_error_p90": _quantile(classes, 0.9),
        "dropped_factor_median": _quantile(np.maximum(drop_ratio, 1 / drop_ratio), 0.5),
    }


def _rank_correlation(case: pd.DataFrame) -> float:
    """Spearman's. A forecast that tells no two settings apart scores 0."""
    forecast, truth = case["cost_us"].rank(), case["true_cost_us"].rank()
    if len(case) < _LEAST_RANKED or truth.nunique() == 1:
        return np.nan
    return forecast.corr(truth) if forecast.nunique() > 1 else 0.0


def _quantile(values: ArrayLike, share: float) -> float:
    """An unfinished run's infinite error counts, and does not turn the answer into NaN."""
    if not np.size(values):
        return np.nan
    if np.isinf(np.quantile(np.asarray(values), share, method="higher")):
        return np.inf
    return float(np.quantile(np.nan_to_num(values), share))
