"""Pictures, tables and words for what the rest of the package finds, which imports none of this."""

from pkgutil import resolve_name
from typing import Any

# By package and class. The functions are named, so that Matplotlib loads only with a picture.
FORMS = {
    "scenario.Scenario": {"figure": "plots:plot_scenario", "html": "notebook:scenario_html"},
    "control.Setting": {"figure": "plots:plot_setting", "html": "notebook:setting_html"},
    "engine.Result": {"figure": "plots:plot_result", "html": "notebook:result_html"},
    "diagnosis.Diagnosis": {"figure": "diagnosis:plot_diagnosis"},
    "comparison.Comparison": {"figure": "plots:plot_comparison"},
    "sync.Comparison": {"figure": "sync:plot_comparison", "html": "notebook:policies_html"},
    "sync.Trained": {"figure": "sync:plot_training"},
    "tuning.Sensitivity": {"figure": "plots:plot_sensitivity"},
    "tuning.Tuned": {
        "figure": "tuning:plot_curve",
        "html": "tuning:tuned_html",
        "verdict": "verdict:headline",
        "reasons": "verdict:reasons",
        "cautions": "verdict:cautions",
    },
}


def shown_as(form: str, subject: Any, *options: Any) -> Any:
    """None if the subject has no such form."""
    for kind in type(subject).__mro__:
        package = kind.__module__.removeprefix("difffabric.").partition(".")[0]
        if function := FORMS.get(f"{package}.{kind.__name__}", {}).get(form):
            return resolve_name(f"{__name__}.{function}")(subject, *options)
    return None
