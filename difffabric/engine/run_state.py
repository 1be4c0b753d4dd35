"""What the loop carries: the step's state, and how far the run has come through its graph."""

from typing import NamedTuple

from jaxtyping import Array, Int

from difffabric.engine.adjoint.finish import LastBytes
from difffabric.engine.graph.dispatch import Progress
from difffabric.engine.series import Series
from difffabric.engine.stages.messages import Finished
from difffabric.engine.state import State, Totals


class Run(NamedTuple):
    state: State
    finished: Finished  # in the last step
    progress: Progress
    totals: Totals  # of the chunks so far; the state's keep only what these lost to rounding
    outcome: Int[Array, ""]
    series: Series | None
    last_bytes: LastBytes | None  # for the stable gradient
