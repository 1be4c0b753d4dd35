"""A fit to nccl-tests, as tables, a picture and a scenario file."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from difffabric.calibration.calibrate import Calibration, time_errors
from difffabric.calibration.fit import UNKNOWNS, Unknown
from difffabric.formats.scenario import writing
from difffabric.report.canvas import AFTER, BEFORE, canvas, label
from difffabric.report.tables import Rows

_MOST_PANELS = 24


def forecasts(fit: Calibration) -> pd.DataFrame:
    table = fit.forecasts.drop(columns=["kind", "measured_us", "forecast_us", "fitted"])
    table = table.rename(columns=lambda name: name.removesuffix("_gbytes_s"))
    if not fit.forecasts["fitted"].any():
        table = table.drop(columns="before").rename(columns={"after": "forecast"})
    return table.round({"error_percent": 1})


def errors(fit: Calibration) -> dict[str, float]:
    shares = time_errors(fit.forecasts)
    return {"time_error_median": shares.median(), "time_error_p90": shares.quantile(0.9)}


def summary(fit: Calibration) -> str:
    median, high = errors(fit).values()
    return f"Times are within {median:.1%} at the median, and {high:.1%} at the 90th percentile."


def unknowns(fit: Calibration) -> Rows:
    rows = []
    for unknown, row in zip(UNKNOWNS, fit.unknowns.to_dict("records"), strict=True):
        before, after, low, high = (
            _quantity(unknown, row[key]) for key in ("before", "after", "low", "high")
        )
        at_bound = after != before and after in (low, high)
        rows.append(
            {
                "unknown": unknown.meaning,
                "before": before,
                "after": after,
                "bounds": f"{low} to {high}",
                "note": "at a bound" * at_bound if row["seen"] else "these tests ask for no change",
            }
        )
    return rows


def scenario_lines(fit: Calibration) -> str:
    """The fitted values as a scenario file spells them."""
    return "\n\n".join(
        "\n".join([f"[{table}]", *(f'{key} = "{value}"' for key, value in keys.items())])
        for table, keys in _fitted_keys(fit).items()
    )


def scenario_file(fit: Calibration, tables: dict[str, Any]) -> str:
    """A scenario's tables with the fitted values in them."""
    done = "Fitted to" if fit.forecasts["fitted"].any() else "Compared with"
    heading = f"{done} nccl-tests. {summary(fit)}"
    return writing.scenario_text(writing.with_keys(tables, _fitted_keys(fit)), heading)


def _fitted_keys(fit: Calibration) -> dict[str, dict[str, str]]:
    nccl = fit.scenario.nccl
    tables = {"nic": {}, "nccl": {"gpu": nccl.gpu} if nccl and nccl.gpu else {}}
    tables["nccl"] |= {"cpu": nccl.cpu} if nccl and nccl.cpu != "intel" else {}
    for unknown, value in zip(UNKNOWNS, fit.unknowns["after"], strict=True):
        tables[unknown.table][unknown.key] = _quantity(unknown, value)
    return tables


def _quantity(unknown: Unknown, value: float) -> str:
    return f"{100 * value:g}%" if unknown.unit == "%" else f"{value:g} {unknown.unit}"


def plot(fit: Calibration) -> Figure:
    by_test = fit.forecasts.sort_values("bytes").groupby(["ranks", "servers", "kind"])
    tests, fitted = list(by_test)[-_MOST_PANELS:], fit.forecasts["fitted"].any()
    columns = min(len(tests), 3)
    figure, axes = canvas(-(-len(tests) // columns), columns, panel_inches=(5, 3.3))
    for each, ((ranks, servers, kind), rows) in zip(axes, tests, strict=False):
        if fitted:
            before = rows["before_gbytes_s"]
            each.plot(rows["bytes"], before, "--", color=BEFORE, label="before the fit")
        each.plot(rows["bytes"], rows["after_gbytes_s"], color=AFTER, label="forecast")
        each.plot(rows["bytes"], rows["measured_gbytes_s"], "ko", markersize=4, label="measured")
        each.set_xscale("log")
        each.xaxis.set_major_formatter(EngFormatter(unit="B"))
        each.set_ylim(bottom=0)
        label(each, f"{kind}, {ranks} ranks on {servers} servers", "size", "bus bandwidth, GB/s")
    for unused in axes[len(tests) :]:
        unused.set_axis_off()
    return figure
