"""How many runs a tuning may take. It follows from counts and never from a clock, so that a seed
gives the same answer on any machine with the same kind of device.
"""

from typing import NamedTuple

import numpy as np

from difffabric.engine.model import Model

GRADIENT_RUNS = 8  # a gradient of the smooth law takes about as long as this many sampled runs

# A run's time on one core of the benchmark machine, roughly, and the runs that it then gets.
_STEP_S, _CELL_S = 6e-6, 3e-8
_RUN_S, _RUNS = (0.006, 0.03, 0.3, 5.0, 20.0), (2400, 1100, 600, 250, 80)
_SEARCH_SHARE = 0.72
_ROUND_RUNS = 32  # in a generation of the polish, at a breadth of 1


def run_seconds(model: Model, steps: float) -> float:
    cells = len(model.schedule.first) * model.routes.data.shape[1] + model.network.ports
    return steps * (_STEP_S + _CELL_S * cells)


class Effort(NamedTuple):
    """Three quarters of the runs go to the search, and the rest to the choice and the verdict.

    An accelerator makes as many rounds as a CPU, with `breadth` times the candidates in each.
    """

    runs: float
    breadth: int = 1

    @classmethod
    def of(cls, run_s: float, factor: float, width: int = 1) -> "Effort":
        """`width` is how many runs go at once."""
        depth = factor * np.exp(np.interp(np.log(run_s), np.log(_RUN_S), np.log(_RUNS)))
        breadth = max(width // _ROUND_RUNS, 1)
        return cls(depth * breadth, breadth)

    @classmethod
    def of_search(cls, runs: float) -> "Effort":
        return cls(runs / _SEARCH_SHARE)

    def _part(self, share: float, least: int, most: int) -> int:
        return int(np.clip(round(share * self.runs), least, most))

    @property
    def depth(self) -> float:
        return self.runs / self.breadth

    @property
    def search_runs(self) -> float:
        return _SEARCH_SHARE * self.runs

    @property
    def draws(self) -> int:
        """For each candidate of the search."""
        return self._part(1 / 100 / self.breadth, 1, 2)

    @property
    def starts(self) -> int:
        return 2 * self._part(1 / 1200 / self.breadth, 1, 2)

    @property
    def finalists(self) -> int:
        return self._part(1 / 100, 3, 16)

    @property
    def final_runs(self) -> int:
        """In each of the two rounds of the final choice."""
        return self._part(0.07, 6, 1000)

    @property
    def unseen_draws(self) -> int:
        return self._part(1 / 40, 4, 60)

    @property
    def seeds(self) -> int:
        """For each preset, knob put back and what-if."""
        return self._part(1 / 400, 1, 6)
