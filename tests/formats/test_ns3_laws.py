"""Configs that select DCTCP, TIMELY or HPCC, or fail a link."""

import warnings

import pytest
from format_support import CONFIG, ns3_folder

import difffabric
from difffabric import InputError, Setting, Traffic
from difffabric.control.laws import LAW_OF_PRESET
from difffabric.errors import InputWarning
from difffabric.fabric.topology import CapacityChange
from difffabric.formats.exports import export
from difffabric.formats.ns3.export import ns3_files
from difffabric.formats.ns3.run import check
from difffabric.formats.reference import read_case
from difffabric.formats.settings import read_setting, write_setting
from difffabric.traffic.graph import OWN_QUEUE_PAIR

HPCC = CONFIG.replace("CC_MODE 1", "CC_MODE 3").replace("HAS_WIN 0", "HAS_WIN 1")
OTHER_PRESETS = [name for name, law in LAW_OF_PRESET.items() if law != "dcqcn"]


@pytest.mark.parametrize("law", ["dctcp", "timely", "hpcc"])
def test_a_reference_config_gives_its_cases_law_setting_and_packets(reference, law):
    folder = reference / "laws" / f"{law}-incast-8"
    case, read = read_case(folder), difffabric.load(folder / "config.txt")
    assert read.setting.law == law
    assert read.setting == case.settings["usual"] == case.scenario.setting
    sizes = [(each.nic.header_bytes, each.nic.ack_bytes) for each in (read, case.scenario)]
    assert sizes == [{"dctcp": (48, 60), "timely": (56, 60), "hpcc": (90, 88)}[law]] * 2


@pytest.mark.parametrize("preset", OTHER_PRESETS)
def test_a_setting_reads_back_from_a_config_and_from_our_file(tmp_path, preset):
    scenario = difffabric.load(ns3_folder(tmp_path))
    setting = Setting.preset(preset, scenario).replace(ai_mbps=77, min_rate_mbps=123)
    for name, text in ns3_files(scenario, setting).items():
        (tmp_path / name).write_text(text)
    with warnings.catch_warnings():
        warnings.simplefilter("error", InputWarning)
        assert difffabric.load(tmp_path / "config.txt").setting == setting
    write_setting(tmp_path / "setting.toml", setting)
    assert read_setting(tmp_path / "setting.toml", scenario) == setting


def test_keys_that_are_left_out_take_ns3s_defaults(tmp_path):
    with pytest.raises(InputError, match=r"MULTI_RATE 1 by default.*set MULTI_RATE 0"):
        difffabric.load(ns3_folder(tmp_path, config=HPCC))
    config = ns3_folder(tmp_path, config=HPCC + "MULTI_RATE 0\n")
    setting = difffabric.load(config).setting.to_dict()
    assert (setting["max_stage"], setting["target_utilization"], setting["ai_mbps"]) == (
        5,
        0.95,
        20,
    )


def test_a_form_of_hpcc_that_is_not_modelled_is_refused(tmp_path):
    config = ns3_folder(tmp_path, config=HPCC + "MULTI_RATE 1\n")
    with pytest.raises(InputError, match="line 19: MULTI_RATE 1: a rate for each hop"):
        difffabric.load(config)
    with pytest.warns(InputWarning, match="read as DCQCN"):
        assert difffabric.load(config, as_dcqcn=True).setting.law == "dcqcn"


def test_timelys_constants_go_to_ns3_by_its_environment(tmp_path):
    scenario = difffabric.load(ns3_folder(tmp_path))
    with pytest.warns(InputWarning, match="'ns3::RdmaHw::TimelyTLow=12500'"):
        ns3_files(scenario, Setting.from_dict({"law": "timely", "t_low_us": 12.5}))


@pytest.mark.parametrize(
    ("name", "traffic", "fabric"),
    [
        ("dependencies", Traffic.of([0, 1], 2, 1000, after=[(), (0,)]), {}),
        ("fixed-rate", Traffic.of(0, 2, 1000, queue_pair=OWN_QUEUE_PAIR, fixed_gbps=1), {}),
        ("in_flight", Traffic.of(0, 2, 1e6, window_bytes=1e4), {}),
        ("routing", Traffic.of(0, 2, 1000), {"routing": "spray"}),
        ("change", Traffic.of(0, 2, 1000), {"schedule": (CapacityChange(5, (1,), 0.5),)}),
    ],
)
def test_an_export_leaves_out_what_ns3_lacks_only_if_asked(tmp_path, name, traffic, fabric):
    scenario = difffabric.load(ns3_folder(tmp_path))
    scenario = scenario.replace(traffic=traffic, fabric=scenario.fabric.replace(**fabric))
    with pytest.raises(InputError, match=f"--ignore {name}"):
        ns3_files(scenario, scenario.setting)
    with difffabric.ignoring(name), pytest.warns(InputWarning, match="Ignored as asked"):
        assert ("flow.txt" in ns3_files(scenario, scenario.setting)) == (name != "dependencies")


def test_what_cannot_run_a_law_says_so(tmp_path):
    scenario = difffabric.load(ns3_folder(tmp_path), setting="hpcc-int")
    with pytest.raises(InputError, match="nothing to set for HPCC"):
        export(scenario, scenario.setting, "mlxconfig")
    slow = scenario.replace(fabric=scenario.fabric.replace(gbps=0.4 * scenario.fabric.gbps))
    with pytest.raises(InputError, match="cannot report a port of 40 Gb/s"):
        check(slow, "third")


def test_link_down_counts_from_two_seconds_and_the_run_from_its_first_flow(tmp_path):
    config = ns3_folder(tmp_path, config=CONFIG + "LINK_DOWN 250 3 1\n")
    assert difffabric.load(config).fabric.schedule == (CapacityChange(250, (1,), 0),)
    (tmp_path / "flow.txt").write_text("1\n1 0 3 100 4000000 2.0001\n")
    assert difffabric.load(config).fabric.schedule == (CapacityChange(150, (1,), 0),)


def test_the_stock_config_is_hpcc_with_no_flag(samples):
    scenario = difffabric.load(samples / "hpcc" / "mix" / "config.txt")
    assert (scenario.setting.law, scenario.cautions) == ("hpcc", ())
