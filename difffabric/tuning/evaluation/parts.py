"""What is run for a scenario: the whole of it, or each of its condensed phases."""

from dataclasses import dataclass

import numpy as np

from difffabric.engine.model import Model
from difffabric.scenario import Scenario
from difffabric.tuning.conditions import Condition


@dataclass(eq=False)
class Part:
    """A scenario, or one of its phases. `owner` is the scenario's place in the mix."""

    scenario: Scenario
    owner: int
    weight: float = 1.0
    pool_scale: int = 1
    current_us: float = np.inf  # its completion under the current setting, once that is known
    congestion: float = 1.0  # how much a gradient can see in it, under the current setting

    def __post_init__(self) -> None:
        self._reshaped: dict[tuple[str | None, int], Scenario] = {}

    def model(self, condition: Condition, seed: int) -> Model:
        if (key := (condition.nic, condition.fan_in)) not in self._reshaped:
            self._reshaped[key] = condition.scenario(self.scenario)
        return condition.model(self._reshaped[key], seed, self.pool_scale)
