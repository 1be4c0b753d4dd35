"""The reports of `tune` and `simulate`: HTML files that need no other, and run no script."""

import warnings
from base64 import b64encode
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from typing import Any, NamedTuple

import jinja2
import pandas as pd
from markupsafe import Markup
from matplotlib.figure import Figure

from difffabric.control.setting import Setting
from difffabric.diagnosis import Diagnosis, diagnose
from difffabric.engine.results import Result
from difffabric.errors import InputError, InputWarning
from difffabric.formats import exports
from difffabric.formats.settings import setting_text
from difffabric.report import plots, tables, tuning
from difffabric.report.canvas import png
from difffabric.report.notebook import table_html
from difffabric.scenario import Scenario
from difffabric.simulation import simulate
from difffabric.tuning.sensitivities import Sensitivity
from difffabric.tuning.tuned import Tuned

VERSION = 1
_HOTTEST = 8
_MOST_ROWS = 40
_MOST_FILES = 8  # of each format; `export --out` writes all


class _Runs(NamedTuple):
    """Recorded runs of one scenario; of a training job, of one phase."""

    scenario: Scenario
    phase: str
    results: dict[str, Result]
    diagnosis: Diagnosis  # of the whole traffic today


class _Commands(NamedTuple):
    to: str
    export: exports.Export | None
    notes: list[str]


def tuning_page(tuned: Tuned) -> str:
    """The verdict, its evidence, and the commands. This records one more run of each setting."""
    first, setting = tuned.scenarios[0], None if tuned.keep else tuned.setting
    return _render(
        "tuning.html",
        tuned=tuned,
        sections=tuning.sections(tuned),
        curve=tuning.plot_curve(tuned) if len(tuned.history) else None,
        runs=[_runs(*each, setting) for each in zip(tuned.before, tuned.seeds, strict=True)],
        commands=[_commands(first, setting, to) for to in exports.FORMATS] if setting else [],
        setting_text=setting_text(tuned.setting),
        hottest=_hottest,
        most_files=_MOST_FILES,
        plot_runs=plots.plot_runs,
    )


def run_page(diagnosis: Diagnosis) -> str:
    """The report of `simulate --out`."""
    result = diagnosis.result
    return _render(
        "run.html",
        diagnosis=diagnosis,
        result=result,
        scenario=result._scenario(),
        figures=pd.DataFrame(tables.figures(result)),
        ports=_hottest({"": result}),
    )


def compile_recorded_run(scenario: Scenario) -> None:
    """What `tuning_page` will need, by a run that ends at once."""
    simulate(scenario.replace(limit_us=1e-3), record=True, pad=True)


def sensitivity_page(found: Sensitivity) -> str:
    """The report of `sensitivity --out`."""
    rows = found.table.head(_MOST_ROWS).drop(columns="index")
    return _render("sensitivity.html", found=found, rows=rows)


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("difffabric.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"table": lambda rows: Markup(table_html(rows)), "image": _image}
    environment.globals |= {
        "format_version": VERSION,
        "version": version("difffabric"),
        "cost": tables.COST,
        "facts": tables.facts,
        "diagnosis_tables": tables.diagnosis_tables,
    }
    return environment.get_template(template).render(values)


def _image(figure: Figure) -> str:
    return "data:image/png;base64," + b64encode(png(figure, dpi=130)).decode()


def _runs(before: Result, seed: int, setting: Setting | None) -> _Runs:
    """An iteration is too long to show its queues, so its heaviest congested phase stands in."""
    scenario = before._scenario()
    phases = (scenario.replace(traffic=traffic) for _, traffic in scenario.phases)
    recorded = partial(simulate, seed=seed, record=True, pad=True)
    today = cache(recorded)
    shown = next((each for each in phases if _is_congested(today(each))), scenario)
    kinds = dict.fromkeys(each.kind for each in shown.traffic.collectives)
    phase = "" if shown is scenario else ", ".join(kinds) or "point-to-point messages"
    settings = {"before": None, "after": setting} if setting else {"": None}
    results = {
        name: recorded(shown, each) if each else today(shown) for name, each in settings.items()
    }
    return _Runs(scenario, phase, results, diagnose(today(scenario)))


def _is_congested(result: Result) -> bool:
    return bool(result.marked_packets > 0 or result.paused_us > 0)


def _hottest(results: dict[str, Result]) -> pd.DataFrame:
    """The ports that were hottest in any run, with each run's figures side by side."""
    hot = pd.concat([tables.hottest_ports(each, _HOTTEST) for each in results.values()])
    table: Any = hot[["port", "gbps"]].drop_duplicates().head(2 * _HOTTEST)
    ports = {name: each.ports() for name, each in results.items()}
    for column in ("mean_kb", "peak_kb", "paused_us"):
        for name, each in ports.items():
            table[f"{column} {name}".strip()] = each[column].round(1)
    return table


def _commands(scenario: Scenario, setting: Setting, to: str) -> _Commands:
    """What a format cannot hold is said on the page, beside its commands."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InputWarning)
        try:
            export = exports.export(scenario, setting, to)
            if to == "ns3":  # its topology and flows are not the change
                export = replace(export, files={"config.txt": export.text})
        except InputError as error:
            return _Commands(to, None, [str(error)])
    notes = (str(each.message) for each in caught if each.category is InputWarning)
    return _Commands(to, export, list(dict.fromkeys(notes)))
