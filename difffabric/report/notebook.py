"""How scenarios, settings and results show themselves in a notebook's cell."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from difffabric.control.setting import Setting
from difffabric.engine.results import Result
from difffabric.report import tables
from difffabric.report.text import cell, columns_of, records_of
from difffabric.scenario import Scenario


def table_html(rows: pd.DataFrame | Sequence[Mapping[str, Any]], title: str = "") -> str:
    """Words to the left and numbers to the right. All of it stays text."""
    records = records_of(rows)
    columns = columns_of(records)

    def row(tag: str, values: Mapping[str, Any]) -> str:
        cells = (
            f'<{tag} style="text-align:{side}">{escape(cell(values.get(column)))}</{tag}>'
            for column, side in columns.items()
        )
        return f"<tr>{''.join(cells)}</tr>"

    head = row("th", {column: column for column in columns})
    body = "".join(row("td", record) for record in records)
    heading = f"<p><b>{escape(title)}</b></p>" if title else ""
    return f"{heading}<table><thead>{head}</thead><tbody>{body}</tbody></table>"


def scenario_html(scenario: Scenario) -> str:
    rows = [{scenario.name: key, " ": text} for key, text in tables.facts(scenario).items()]
    return table_html(rows) + _notes(*scenario.cautions)


def setting_html(setting: Setting) -> str:
    if np.ndim(setting.g):
        return _notes(f"A batch of settings, of shape {np.shape(setting.g)}")
    values = tables.knob_values(setting).items()
    return table_html([{"knob": k, "value": v, **tables.about_knob(k)} for k, v in values])


def result_html(result: Result) -> str | None:
    """A batch, or a result that knows no scenario, shows its plain text."""
    if result.scenario is None or np.ndim(result.outcome):
        return None
    reason = result.idle_reason if result.finished else f"Did not finish: {result.status}"
    return table_html(tables.figures(result)) + _notes(reason or "")


def policies_html(comparison: Any) -> str:
    """Of `sync.compare`, whose module would load Flax."""
    return table_html(comparison.table.astype(object).replace({pd.NA: None}))


def _notes(*texts: str) -> str:
    return "".join(f"<p>{escape(text)}</p>" for text in texts if text)
