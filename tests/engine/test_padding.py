"""The command's runs and the tuner's are padded to one of a few sizes."""

import jax
import numpy as np
import pytest
import small
from compiles import compilations

from difffabric import Scenario, Traffic, batch, build, run, simulate
from difffabric.control.laws import law_of
from difffabric.engine.padding import fitted
from difffabric.fabric import star
from difffabric.tuning.evaluation import draw, whole_run
from difffabric.tuning.objectives import Objective
from difffabric.tuning.problem import Problem
from difffabric.tuning.space import regroup

LARGER = Scenario(star(9), Traffic.of(range(1, 8), 0, 2e6), nic="hpcc-ns3")


def watched(scenario, setting=None):
    return simulate(scenario, setting, record=True, progress=lambda share: None)


@pytest.mark.slow
def test_padding_changes_no_array_and_a_larger_incast_compiles_no_loop():
    scenario = small.incast()
    padded, plain = watched(scenario), simulate(scenario, record=True)
    for name in ("finish_us", "ideal_us", "port_peak_kb", "port_marks", "cost_us"):
        np.testing.assert_allclose(getattr(padded, name), getattr(plain, name), rtol=1e-3)
    for ours, theirs in zip(*map(jax.tree.leaves, (padded.series, plain.series)), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours.sum(axis=0), theirs.sum(axis=0), rtol=0.01)

    by_port = watched(scenario, regroup(scenario.setting, [scenario], "port"))
    np.testing.assert_allclose(by_port.cost_us, plain.cost_us, rtol=1e-3)
    with compilations() as seen:
        larger = watched(LARGER)
    assert larger.finished and len(larger.finish_us) == 7
    assert seen == []


@pytest.mark.slow
def test_the_tuner_runs_an_edited_scenario_with_the_same_program_and_its_own_arrays():
    def tuners_run(scenario):
        problem = Problem.of([scenario], Objective.of(), conditions=[])
        (drawn,) = draw(problem, [0], np.random.default_rng(0))
        return whole_run(problem, None, drawn), problem.conditions[0], drawn.seed

    padded, condition, seed = tuners_run(small.incast())
    plain = run(condition.model(small.incast(), seed), small.incast().setting, seed)
    for name in ("finish_us", "port_peak_kb", "cost_us"):
        np.testing.assert_allclose(getattr(padded, name), getattr(plain, name), rtol=1e-3)
    with compilations() as seen:
        larger, *_ = tuners_run(LARGER)
    assert (len(larger.finish_us), len(larger.port_peak_kb), seen) == (7, 18, [])


@pytest.mark.slow
def test_a_model_fitted_to_a_plain_larger_one_gives_its_own_arrays():
    scenario = small.incast()
    model = fitted(build(scenario), like=build(LARGER))
    (padded,) = batch.run_many([batch.Run(model, scenario.setting, 0)], law_of("sampled"))
    plain = simulate(scenario)
    for name in ("finish_us", "port_peak_kb"):
        np.testing.assert_allclose(getattr(padded, name), getattr(plain, name), rtol=1e-3)
