"""Compiling is most of a first tuning's time, so a feature that adds a program fails here."""

import jax
import pytest
from tuning_support import incast

from difffabric import tune
from difffabric.batch import spreading


@pytest.mark.slow
def test_a_tuning_with_its_guards_and_rollout_has_one_run_and_one_gradient(monkeypatch):
    block, programs = spreading._block, set()

    def noted(*arguments, **named):
        leaves, structure = jax.tree.flatten(arguments)
        programs.add((structure, *(leaf.shape for leaf in leaves), *named.values()))
        return block(*arguments, **named)

    monkeypatch.setattr(spreading, "_block", noted)
    tuned = tune(incast(), effort=0.2)
    assert tuned.gradients and len(tuned.rollout) and "other traffic" in {*tuned.checks["kind"]}
    assert len(programs) == 2
