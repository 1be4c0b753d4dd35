import pytest
from cli_support import run
from format_support import SAVED, ns3_folder
from hypothesis import given
from hypothesis import strategies as st

import difffabric
from difffabric import InputError, Scenario, Setting, Traffic
from difffabric.control.knobs import KNOBS, THRESHOLDS
from difffabric.errors import InputWarning
from difffabric.fabric.builders import leaf_spine
from difffabric.formats.exports import export
from difffabric.formats.settings import read_setting, setting_text

FABRIC = leaf_spine(2, 2, spines=1, gbps=100, uplink_gbps=400)
SCENARIO = Scenario(FABRIC, Traffic.of(0, 3, 1e6))
NIC_KNOBS = [name for name, knob in KNOBS.items() if knob.sysfs]

QUERY = """
Device #1:
----------

Device type:    ConnectX6DX
Configurations:                      Next Boot
         NUM_OF_VFS                  8
         CLAMP_TGT_RATE_AFTER_TIME_INC_P1 False(0)
         CLAMP_TGT_RATE_P1           True(1)
         RPG_TIME_RESET_P1           150
         RPG_AI_RATE_P1              40
         DCE_TCP_G_P1                1020
         CNP_DSCP_P1                 48
         MIN_TIME_BETWEEN_CNPS_P1    2
"""
EXTENDED_QUERY = """
Configurations:                      Default         Current         Next Boot
*        CLAMP_TGT_RATE_P1           False(0)        True(1)         False(0)
*        RPG_TIME_RESET_P1           300             150             200
*        RPG_AI_RATE_P1              5               40              40
*        DCE_TCP_G_P1                1019            1020            1020
*        MIN_TIME_BETWEEN_CNPS_P1    4               2               2
The '*' shows parameters with next value different from default/current value.
"""
SYSFS = {
    "roce_rp/clamp_tgt_rate": 1,
    "roce_rp/clamp_tgt_rate_after_time_inc": 0,
    "roce_rp/rpg_time_reset": 150,
    "roce_rp/rpg_ai_rate": 40,
    "roce_rp/dce_tcp_g": 1020,
    "roce_np/min_time_between_cnps": 2,
}
DUMPS = {
    "mlxconfig q": QUERY,
    "mlxconfig -e q": EXTENDED_QUERY,
    "grep": "".join(f"/sys/class/net/eth0/ecn/{k}:{v}\n" for k, v in SYSFS.items()),
    "tail": "".join(f"==> {k} <==\n{v}\n\n" for k, v in SYSFS.items()),
    "debugfs": "rp_clamp_tgt_rate:1\nrp_time_reset:150\nrp_ai_rate:40\nrp_dce_tcp_g:1020\n"
    "np_min_time_between_cnps:2\n",
}
DUMPED = {
    "clamp_target": 1,
    "increase_timer_us": 150,
    "ai_mbps": 40,
    "g": 1 / 256,
    "min_time_between_cnps": 2,
}


def saved(folder, content, name="dump.txt"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def read(folder, content):
    return read_setting(saved(folder, content), SCENARIO).to_dict()


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("dump", DUMPS)
def test_a_nics_dump_gives_its_current_values(tmp_path, dump, how):
    assert read(tmp_path, SAVED[how](DUMPS[dump])) == SCENARIO.setting.to_dict() | DUMPED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nDCE_TCP_G_P1 1024", "line 2: dce_tcp_g = 1024 is outside 1 to 1,023"),
        ("RPG_AI_RATE_P1", "no DCQCN parameter has a value"),
        ("", "this is empty"),
        ("Dear team,", "this is no setting"),
        ("[setting]\nkmin_kbs = 5", "did you mean 'kmin_kb'"),
        ("format_version = 2\n[setting]\ng = 0.1", "format_version is 2"),
    ],
)
def test_a_bad_setting_file_is_refused_in_words(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_the_card_holds_the_share_of_alpha_that_is_kept():
    setting = SCENARIO.setting.replace(g=1 / 256)
    assert "DCE_TCP_G_P1=1020" in export(SCENARIO, setting, "mlxconfig").text
    line = "echo 1020 > /sys/class/net/eth0/ecn/roce_rp/dce_tcp_g"
    assert line in export(SCENARIO, setting, "sysfs").text.splitlines()


@pytest.mark.parametrize(
    ("change", "to", "held"),
    [
        ({"fast_recovery_steps": 0}, "mlxconfig", "RPG_THRESHOLD_P1=1\n"),
        ({"g": 1e-5}, "sysfs", "echo 1023 > /sys/class/net/eth0/ecn/roce_rp/dce_tcp_g"),
    ],
)
def test_a_value_off_the_devices_grid_is_moved_onto_it_with_a_warning(change, to, held):
    with pytest.warns(InputWarning, match="is exported as"):
        assert held in export(SCENARIO, SCENARIO.setting.replace(**change), to).text


@st.composite
def settings_on_the_grid(draw, groups=("", "100G 400G", "tier1 tier2")):
    values = {}
    for name in NIC_KNOBS:
        knob = KNOBS[name]
        low, high = knob.search or knob.limits
        most = 32_767 if name == "rpg_byte_reset" else 131_071
        values[name] = float(knob.snap(draw(st.floats(low, min(high, most)))))
    keys = draw(st.sampled_from(groups)).split()
    spans = ((1, 500, 1), (500, 4000, 1), (1, 100, 100))
    for name, (low, high, per) in zip(THRESHOLDS, spans, strict=True):
        drawn = {key: draw(st.integers(low, high)) / per for key in keys or [""]}
        values[name] = drawn if keys else drawn[""]
    return Setting.from_dict(values)


@given(settings_on_the_grid(), st.sampled_from(["mlxconfig", "sysfs"]))
def test_what_a_nic_is_given_reads_back(tmp_path_factory, setting, to):
    back = read(tmp_path_factory.getbasetemp(), export(SCENARIO, setting, to).text)
    assert [back[name] for name in NIC_KNOBS] == [setting.to_dict()[name] for name in NIC_KNOBS]


@given(settings_on_the_grid())
def test_our_own_file_reads_back(tmp_path_factory, setting):
    assert read(tmp_path_factory.getbasetemp(), setting_text(setting)) == setting.to_dict()


def test_ns3s_files_read_back_as_the_same_scenario(tmp_path):
    config, out = ns3_folder(tmp_path), tmp_path / "out"
    assert run("export", config, "--setting", "simai-window", "--to", "ns3", "--out", out).code == 0
    before, back = difffabric.load(config), difffabric.load(out / "config.txt")
    assert back.setting == Setting.preset("simai-window", before)
    assert (back.nic, back.fabric.buffer_bytes) == (before.nic, before.fabric.buffer_bytes)
    assert back.fabric.ends.tolist() == before.fabric.ends.tolist()
    assert back.traffic.start_us.tolist() == before.traffic.start_us.tolist()
    assert difffabric.load(out / "way-back-config.txt").setting == before.setting


def test_the_way_back_restores_the_dump_and_is_inert_beside_the_commands(tmp_path):
    command = ("export", "incast", "--setting", "hpcc", "--to", "mlxconfig")
    command += ("--current", saved(tmp_path, QUERY))
    both, way_back = run(*command), run(*command, "--way-back")
    assert "#   RPG_TIME_RESET_P1=150" in both.out
    assert read(tmp_path, both.out)["increase_timer_us"] == 300
    assert read(tmp_path, way_back.out)["ai_mbps"] == 40
    assert "NOT RESTORED on mlx5_0, port 1, as nothing shows what it held: rpg_hai" in way_back.out


def test_an_export_replaces_no_file_unasked(tmp_path):
    command = ("export", "incast", "--to", "sysfs", "--out", tmp_path)
    (tmp_path / "plan.txt").write_text("mine")
    assert run(*command).code == 2
    assert [path.read_text() for path in tmp_path.glob("[!.]*")] == ["mine"]
    assert run(*command, "--force").code == 0
