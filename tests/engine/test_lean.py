"""A scenario pays only for what it uses. A feature that taxes the plain step fails here."""

from collections import Counter

import jax
import numpy as np
import pytest
import small

from difffabric import Scenario, Traffic, build, run
from difffabric.control.laws import law_of
from difffabric.engine import loop
from difffabric.engine.paths import with_queues
from difffabric.fabric import CapacityChange, SlowReceiver, TrafficClass, star

# Raise these only for something that every scenario needs.
MOST_OPERATIONS, MOST_ARRAYS, MOST_GATHERS = 1620, 124, 20


def operations(jaxpr):
    counts = Counter()
    for equation in jaxpr.eqns:
        inner = [*jax.extend.core.jaxprs_in_params(equation.params)]
        counts += sum(map(operations, inner), Counter()) or Counter([equation.primitive.name])
    return counts


def step_of(scenario):
    """The operations of one step of a run, and the arrays that it carries."""
    model, law = build(scenario), law_of("sampled", scenario.setting)
    graph, carry = jax.eval_shape(lambda: loop.begin(model, scenario.setting, 0, law, None, None))
    model = model._replace(network=with_queues(model.network))
    traced = jax.make_jaxpr(loop._step)(model, graph, None, carry)
    return operations(traced.jaxpr), len(jax.tree.leaves(carry))


def plain(**traffic):
    return Scenario(star(5), Traffic.of([1, 2, 3, 4], 0, 2e6, **traffic))


def on(**fabric):
    return plain().replace(fabric=star(5).replace(**fabric))


def test_the_plain_step_stays_small():
    counts, arrays = step_of(plain())
    assert counts.total() <= MOST_OPERATIONS and arrays <= MOST_ARRAYS
    assert counts["gather"] + counts["scatter"] + counts["scatter-add"] <= MOST_GATHERS


@pytest.mark.parametrize(
    "scenario",
    [
        plain(after=[[], [0], [], []]),
        plain(window_bytes=1e5),
        plain().replace(fabric=star(5).replace(schedule=(CapacityChange(200, (0,), 0.5),))),
        plain().replace(nic=plain().nic.replace(cnp_gap="port")),
        plain().replace(nic=plain().nic.replace(stalls_packets=True)),
        on(classes=(TrafficClass("a"), TrafficClass("b"))),
        on(classes=(TrafficClass("a", lossless=False),)),
        on(slow_receivers=(SlowReceiver(0, 10),)),
    ],
    ids=[
        "dependencies",
        "windows",
        "a schedule",
        "a gap by port",
        "stalls",
        "classes",
        "loss",
        "drain",
    ],
)
def test_the_plain_step_holds_none_of(scenario):
    assert step_of(scenario)[0].total() > step_of(plain())[0].total()


def test_a_small_scenarios_program_holds_the_step_once():
    scenario = plain(after=[[], [0], [], []])
    whole = operations(jax.make_jaxpr(run)(build(scenario), scenario.setting).jaxpr)
    assert whole["exp"] == step_of(scenario)[0]["exp"] > 0


def test_a_message_that_all_wait_for_takes_memory_in_proportion():
    def model_bytes(count):
        after = [[0, n - 4] if n > 4 else [0] * (n > 0) for n in range(count)]
        traffic = Traffic.of(np.arange(count) % 4, 4, 1e4, after=after)
        return sum(leaf.nbytes for leaf in jax.tree.leaves(build(Scenario(star(5), traffic))))

    assert model_bytes(2000) < 11 * model_bytes(200)


def test_a_vmap_on_a_cpu_runs_its_members_one_after_another():
    scenario = small.incast()
    together = jax.make_jaxpr(jax.vmap(lambda seed: run(build(scenario), scenario.setting, seed)))
    assert " cond[" in str(together(np.arange(3)))  # a batched loop would take every branch
