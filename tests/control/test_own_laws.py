"""A rate law never runs in another's place, nor on another's values."""

from typing import NamedTuple

import pytest
from small import incast

from difffabric import InputError, Knob, RateLaw, Scenario, Setting, Traffic, compare, simulate
from difffabric.comparison.variants import variants_of
from difffabric.control.dctcp import Dctcp
from difffabric.control.hpcc import Hpcc
from difffabric.control.knobs import KNOBS
from difffabric.control.laws import law_of
from difffabric.control.timely import Timely
from difffabric.fabric import star


class Rate(NamedTuple):
    rate_mbps: object


def fixed_rate(knob):
    class Fixed(RateLaw):
        smooth, knobs = False, (knob,)

        def init(self, setting, line_mbps):
            return Rate(setting[knob.name] + 0 * line_mbps)

        def react(self, setting, state, feedback):
            return state

    return Fixed()


def named(name):
    return fixed_rate(Knob(name, "Mb/s", 10_000, (0, 1e5), 1, (1, 1e5), "the fixed rate"))


@pytest.mark.parametrize(
    ("name", "law"), [("ai_mbps", "dcqcn"), ("window", "dcqcn"), ("g", "hpcc"), ("beta", "timely")]
)
def test_a_knob_with_the_name_of_another_is_refused_by_name(name, law):
    with pytest.raises(InputError, match=f"has a knob {name}, .* rename"):
        simulate(incast(), {"law": law}, mode=named(name))


def test_a_law_may_share_a_knob_or_take_the_name_of_one_that_the_setting_lacks():
    for law in (fixed_rate(KNOBS["ai_mbps"]), named("beta")):
        assert law_of(law, incast().setting) is law


@pytest.mark.parametrize(("form", "law"), [(Hpcc, "hpcc"), (Dctcp, "dctcp"), (Timely, "timely")])
def test_a_built_in_law_or_its_subclass_as_the_mode_asks_for_its_setting(form, law):
    for mode in (form(), type("Mine", (form,), {})()):
        with pytest.raises(InputError, match=f'needs a setting with law = "{law}"'):
            simulate(incast(), mode=mode)


@pytest.mark.parametrize(
    "vary",
    [{"law": ["dcqcn", "hpcc"]}, {"preset": ["hpcc", "dctcp"]}, {"law": "hpcc", "window": [0, 1]}],
)
def test_a_law_as_the_mode_does_not_run_under_the_names_of_others(vary):
    with pytest.raises(InputError, match="`mode` replaces `law`"):
        variants_of(incast(), vary, named("rate"))


def test_a_law_of_ones_own_may_stand_among_the_laws():
    variants = variants_of(incast(), {"law": ["hpcc", own := named("rate")]})
    assert [(each.scenario.setting.law, each.mode) for each in variants] == [
        ("hpcc", "sampled"),
        ("dcqcn", own),
    ]


@pytest.mark.slow
def test_a_law_of_ones_own_is_compared_beside_a_built_in_one():
    times_us = compare(incast(), {"law": ["dcqcn", named("rate")]}, seeds=2).table["time_us"]
    assert times_us[0] == pytest.approx(float(simulate(incast()).completion_us), rel=0.15)
    assert times_us[1] == pytest.approx(2e6 * 1.048 / 1250, rel=0.02)


class Paced(RateLaw):
    knobs = (Knob("pace", "", 1.0, (0.01, 1), 0.01, None, "share of line rate"),)

    class State(NamedTuple):
        rate_mbps: object

    def init(self, setting, line_mbps):
        return self.State(setting["pace"] * line_mbps)

    def react(self, setting, state, feedback):
        return state


@pytest.mark.slow
def test_a_laws_own_knob_can_be_varied_and_kept_beside_other_laws():
    scenario = Scenario(star(2), Traffic.of(0, 1, 4e6))
    fast, slow = compare(scenario, {"pace": [1, 0.5]}, mode=Paced(), seeds=2).table["time_us"]
    assert slow == pytest.approx(2 * fast, rel=0.02)
    halved = scenario.replace(setting=Setting.from_dict({"pace": 0.5}, Paced.knobs))
    beside = compare(halved, {"law": ["dcqcn", Paced()]}, seeds=2).table["time_us"]
    assert beside.tolist() == pytest.approx([fast, slow], rel=0.02)


@pytest.mark.parametrize(
    ("methods", "said"),
    [
        ({"init": lambda self, setting, line: {"rate_mbps": line}}, "NamedTuple with `rate_mbps`"),
        ({"init": lambda self, setting, line: self.State(setting["pce"])}, "did you mean 'pace'"),
        ({"react": lambda self, setting, state, _: self.State(1.0)}, "keep its state's shapes"),
    ],
)
def test_a_beginners_mistake_in_a_law_is_named(methods, said):
    scenario, law = Scenario(star(2), Traffic.of(0, 1, 4e6)), type("Mine", (Paced,), methods)
    with pytest.raises(InputError, match=said):
        simulate(scenario, mode=law())
    with pytest.raises(InputError, match=r"mode=Mine\(\)"):
        simulate(scenario, mode=law)
