"""A run that lacks room is run again, or says so."""

import jax
import numpy as np
import pytest

from difffabric import Scenario, Traffic, batch, build, run, simulate
from difffabric.control.laws import law_of
from difffabric.fabric import star

pytestmark = pytest.mark.slow
COUNT = 100
# Host 1 sends 4 kB every 10 us on one queue pair, behind the queue of an incast.
SCENARIO = Scenario(
    star(4),
    Traffic.of(
        [1] * COUNT + [2, 3],
        0,
        [4096] * COUNT + [64e6] * 2,
        start_us=[10 * n for n in range(COUNT)] + [0, 0],
        queue_pair=0,
    ),
    "pfc-only",
)


def test_under_jit_it_is_not_called_finished():
    result = jax.jit(lambda seed: run(build(SCENARIO), SCENARIO.setting, seed))(0)
    assert not result.finished and result.cost_us == float("inf") and "pool_scale" in result.status


def test_simulate_and_a_batch_make_room():
    """Until no queue pair idles for 1% of the run. Without, the last small message is 9 ms late."""
    roomy = run(build(SCENARIO, pool_scale=1000), SCENARIO.setting)
    (batched,) = batch.run_many(
        [batch.Run(build(SCENARIO), SCENARIO.setting, 0)], law_of("sampled")
    )
    assert roomy.finished and roomy.finish_us[COUNT - 1] < 2000
    for result in (batched, simulate(SCENARIO)):
        np.testing.assert_allclose(result.finish_us, roomy.finish_us, atol=0.01 * roomy.elapsed_us)
