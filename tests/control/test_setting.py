import csv

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from difffabric import InputError, Scenario, Setting, Traffic, load
from difffabric.control.knobs import KNOBS, Knob
from difffabric.control.laws import LAW_PRESETS
from difffabric.engine.build import per_port
from difffabric.fabric import leaf_spine, star
from difffabric.formats.reference import case_folders

MIXED = Scenario(leaf_spine(2, 2, spines=1, uplink_gbps=400), Traffic.of(0, 2, 1e6))


@pytest.mark.parametrize("preset", ["hpcc", "hpcc-paper-timers", "simai", "simai-window"])
def test_presets_equal_the_references_rows(reference, preset):
    for case in case_folders(reference):
        with (case / "settings.csv").open() as file:
            row = next(row for row in csv.DictReader(file) if row.pop("setting") == preset)
        ours = Setting.preset(preset, load(case / "scenario.toml")).to_dict()
        assert {name: ours[name] for name in row} == {k: float(v) for k, v in row.items()}


def test_pfc_only_has_thresholds_above_the_buffer_on_every_port():
    fabric = leaf_spine(2, 2, spines=1, uplink_gbps=25)
    assert 1000 * Setting.preset("pfc-only", fabric).kmin_kb * 25 / 100 > fabric.buffer_bytes


@pytest.mark.parametrize("preset", LAW_PRESETS["dcqcn"])
def test_every_leaf_is_a_float_array_and_comes_back_from_a_dict(preset):
    setting = Setting.preset(preset, star(2, gbps=400))
    assert [leaf.dtype.kind for leaf in jax.tree.leaves(setting)] == ["f"] * len(KNOBS)
    assert {type(value) for value in setting.to_dict().values()} <= {int, float}
    assert Setting.from_dict(setting.to_dict()) == setting
    assert jax.tree.map(np.float32, setting).to_dict() == setting.to_dict()


def test_unflattening_checks_nothing_since_a_gradient_is_a_setting():
    assert jax.tree.map(np.negative, Setting.from_dict({"pmax": 0.5})).to_dict()["pmax"] == -0.5


def test_replace_leaves_the_original_alone():
    setting = Setting.from_dict({"pmax": 0.5})
    assert setting.replace(pmax=1).to_dict() == setting.to_dict() | {"pmax": 1}
    assert setting.pmax == 0.5


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"kmin": 5}, "did you mean 'kmin_kb'"),
        ({"pmax": 20}, "outside its range, 0 to 1"),
        ({"g": float("nan")}, "outside its range"),
        ({"ai_mbps": "fast"}, "must be a number"),
        ({"ai_mbps": [1, 2]}, "must be a number"),
        ({"kmin_kb": 9, "kmax_kb": 8}, "above kmax_kb"),
        ({"kmin_kb": {"spine": 9}}, "is no speed"),
        ({"kmin_kb": {"100G": 9, "tier 1": 9}}, "one of them only"),
        ({"kmin_kb": {"100G": 9, "400G": 9}, "pmax": {"100G": 1}}, "no value for 400G"),
    ],
)
def test_a_bad_value_is_named(values, words):
    with pytest.raises(InputError, match=words):
        Setting.from_dict(values)


@pytest.mark.parametrize(
    ("kmin_kb", "expected"),
    [
        ({"100 Gbps": 10, "400g": 70}, {"4>0": 10, "4>6": 70, "6>4": 70}),
        ({"tier 1": 10, "tier 2": 70}, {"4>0": 10, "4>6": 40, "6>4": 280}),
    ],
)
def test_thresholds_by_group_reach_their_ports(kmin_kb, expected):
    ports = per_port(MIXED, Setting.from_dict({"kmin_kb": kmin_kb})).kmin_kb
    assert {name: ports[MIXED.fabric.port_names.index(name)] for name in expected} == expected


def test_thresholds_must_cover_every_port():
    with pytest.raises(InputError, match="none for 400G"):
        MIXED.replace(setting=Setting.from_dict({"kmin_kb": {"100G": 10}}))


def test_a_rate_law_adds_knobs_of_its_own():
    gain = Knob("gain", "", 0.5, (0, 1), 0.01, (0.1, 1), "a gain")
    assert Setting.from_dict({}, [gain]).replace(gain=0.25).to_dict()["gain"] == 0.25
    with pytest.raises(InputError, match="gain = 2"):
        Setting.from_dict({"gain": 2}, [gain])


@given(st.sampled_from(list(KNOBS.values())), st.floats(-1e9, 1e9))
def test_a_snapped_value_is_legal_on_the_grid_and_stays_put(knob, value):
    snapped = knob.snap(value)
    knob.check(snapped)
    assert snapped / knob.grid == pytest.approx(round(snapped / knob.grid))
    assert knob.snap(snapped) == snapped
