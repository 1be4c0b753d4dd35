"""What a tuning found, and the evidence for it."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import pandas as pd

from difffabric.control.setting import Setting
from difffabric.engine.results import Result
from difffabric.scenario import Scenario
from difffabric.tuning.evaluation.scores import Gain

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Tuned:
    """With `keep`, `setting` is the current one; `best`, `gain` and `conditions` then describe
    the finalist that was refused. Gains, losses and `saved` are shares: 0.3 is 30%.

    `rivals`, and the columns `put_back` and `pull`, are the earlier names of `baselines`,
    `loss_if_reverted` and `gradient_share`.
    """

    setting: Setting
    keep: bool
    verdict: str
    gain: Gain
    reasons: tuple[str, ...]
    cautions: tuple[str, ...]
    interrupted: bool
    figures: pd.DataFrame  # scenario, figure, before, after; of the phases, where there are any
    changes: pd.DataFrame  # knob, before, after, loss_if_reverted, gradient_share
    conditions: pd.DataFrame  # condition, runs, gain, least, most
    rivals: pd.DataFrame  # the current setting, each stage's best and the presets, as given
    what_if: pd.DataFrame  # scenario, what_if, completion_us, saved
    runs: int
    gradients: int
    seconds: float
    best: Setting
    history: pd.DataFrame  # a row for each candidate that was scored
    scenarios: tuple[Scenario, ...]
    before: tuple[Result, ...]  # one run of each scenario's whole traffic
    after: tuple[Result, ...]
    # Each job's time on the whole traffic under `best`, where the search saw less than that.
    jobs: pd.DataFrame = field(default_factory=pd.DataFrame)
    by_size: pd.DataFrame = field(default_factory=pd.DataFrame)  # the gain by the knobs changed
    rollout: pd.DataFrame = field(default_factory=pd.DataFrame)  # half-done stages, in two orders
    full_setting: Setting | None = None  # the search's winner, before any knob was put back

    @property
    def baselines(self) -> pd.DataFrame:
        return self.rivals

    def to_dict(self) -> dict[str, Any]:
        """Plain values, without the history."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        del values["history"]
        tables = {k: v.to_dict("records") for k, v in values.items() if isinstance(v, pd.DataFrame)}
        settings = ("setting", "best", "full_setting")
        return (
            values
            | tables
            | {name: values[name].to_dict() for name in settings if values[name]}
            | {"baselines": tables["rivals"]}
            | {name: [each.summary() for each in values[name]] for name in ("before", "after")}
            | {"gain": self.gain._asdict(), "scenarios": [each.name for each in self.scenarios]}
        )

    def plot(self) -> "Figure":
        from difffabric.report.tuning import plot_curve

        return plot_curve(self)

    def _repr_html_(self) -> str:
        from difffabric.report.tuning import tuned_html

        return tuned_html(self)

    def __repr__(self) -> str:
        return f"Tuned({self.verdict!r})"
