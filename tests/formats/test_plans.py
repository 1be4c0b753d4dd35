"""A plan, run on a model of each device: it gives the setting, and its way back the original."""

import copy
import json
from functools import partial

import device_models as models
import pytest
from cli_support import run
from hypothesis import given, settings
from hypothesis import strategies as st

from difffabric import InputError, Scenario, Traffic, ignoring
from difffabric.control.knobs import THRESHOLDS
from difffabric.errors import InputWarning
from difffabric.fabric import gpu_cluster, leaf_spine, star
from difffabric.fabric.pfc import Pfc
from difffabric.formats.devices.connectx.reading import PLACES
from difffabric.formats.exports import Target, export
from difffabric.formats.settings import adopt

pytestmark = pytest.mark.filterwarnings("ignore::difffabric.errors.InputWarning")

# Each is leaf0, with hosts on its first two ports and a faster uplink on the third. It marks
# from 200 KB to 1,000 KB, up to 10%, on lossless queue 3 and on lossy queue 0.
PROFILE = {"green_min_threshold": "200000", "green_max_threshold": "1000000", "ecn": "ecn_all"}
SONIC = {
    "DEVICE_METADATA": {"localhost": {"hostname": "leaf0"}},
    "PORT": {f"Ethernet{i}": {"speed": "400000" if i == 3 else "100000"} for i in (1, 2, 3)},
    "PORT_QOS_MAP": {f"Ethernet{i}": {"pfc_enable": "3"} for i in (1, 2, 3)},
    "QUEUE": {f"Ethernet{i}|{q}": {"wred_profile": "ALL"} for i in (1, 2, 3) for q in (0, 3)}
    | {"Ethernet2|3": {"scheduler": "wrr"}},
    "WRED_PROFILE": {"ALL": PROFILE | {"green_drop_probability": "10"}},
}
CUMULUS = """nv set system hostname leaf0
nv set qos roce mode lossless
nv set interface swp1 type swp
nv set qos congestion-control default-global traffic-class 3 min-threshold 200000
nv set qos congestion-control default-global traffic-class 3 max-threshold 1000000
nv set qos congestion-control default-global traffic-class 3 probability 10
"""
MARKING = "minimum-threshold 200 kbytes maximum-threshold 1 mbytes"
EOS = f"""hostname leaf0
qos profile roce
   priority-flow-control priority 3 no-drop
   tx-queue 0
      random-detect ecn {MARKING} max-mark-probability 10
   !
   tx-queue 3
      bandwidth percent 90
      random-detect ecn {MARKING} max-mark-probability 10 weight 2
""" + "".join(f"interface Ethernet{i}\n   service-profile roce\n" for i in (1, 2, 3))
NXOS = f"""hostname leaf0
policy-map type network-qos net
  class type network-qos c-8q-nq3
    pause buffer-size 200000 pause-threshold 90000 resume-threshold 80000 pfc-cos 3
policy-map type queuing out
  class type queuing c-out-8q-q-default
    random-detect {MARKING} drop-probability 10 weight 0 ecn
  class type queuing c-out-8q-q3
    bandwidth remaining percent 90
    random-detect {MARKING} drop-probability 10 weight 0 ecn
system qos
  service-policy type queuing output out
  service-policy type network-qos net
""" + "".join(f"interface Ethernet1/{i}\n  mtu 9216\n" for i in (1, 2, 3))
JUNOS = "set system host-name leaf0\n" + "".join(
    f"set class-of-service {line}\n"
    for line in (
        "drop-profiles dp interpolate fill-level [ 2 10 ]",
        "drop-profiles dp interpolate drop-probability [ 0 10 ]",
        "forwarding-classes class roce queue-num 3 no-loss",
        "interfaces et-* scheduler-map sm",
        "interfaces et-* congestion-notification-profile cnp",
        "scheduler-maps sm forwarding-class roce scheduler s",
        "scheduler-maps sm forwarding-class best-effort scheduler s",
        "schedulers s drop-profile-map loss-priority any protocol any drop-profile dp",
        "schedulers s explicit-congestion-notification",
    )
)
SWITCHES = {
    "sonic": (json.dumps(SONIC), "Ethernet{}", models.Sonic),
    "cumulus": (CUMULUS, "swp{}", partial(models.Flat, add="nv set ", remove="nv unset ")),
    "eos": (EOS, "Et{}", models.Modes),
    "nxos": (NXOS, "Ethernet1/{}", models.Modes),
    "junos": (JUNOS, "et-0/0/{}", partial(models.Flat, add="set ", remove="delete ")),
}
STAR = Scenario(star(3).replace(queue_bytes=1e7), Traffic.of(0, 1, 1))
EIGHT = Scenario(gpu_cluster(2), Traffic.of(0, 8, 1))


def cabled(spelling):
    fabric = leaf_spine(2, 2, spines=1, gbps=100, uplink_gbps=400)
    nodes = fabric.port_node.tolist()
    names = (spelling.format(nodes[: port + 1].count(node)) for port, node in enumerate(nodes))
    return Scenario(fabric.replace(interfaces=tuple(names), queue_bytes=1e7), Traffic.of(0, 3, 1))


def running(folder, text, scenario=STAR, name="dump.txt"):
    (folder / name).write_text(text)
    return adopt(scenario, folder / name)


def thresholds(scenario):
    return [scenario.setting.to_dict()[name] for name in THRESHOLDS]


def all_marking(text):
    """SONiC's Ethernet2 is the one port that does not mark."""
    return text.replace('"scheduler": "wrr"', '"wred_profile": "ALL"')


def of_leaf0(files):
    return {name: text for name, text in files.items() if "leaf0" in name}


@pytest.mark.parametrize("system", SWITCHES)
def test_a_switchs_thresholds_are_read(tmp_path, system):
    for text in (SWITCHES[system][0], SWITCHES[system][0].replace("\n", "\r\n\r\n")):
        assert thresholds(running(tmp_path, text)) == [200, 1000, 0.1]


@pytest.mark.parametrize("system", SWITCHES)
@settings(max_examples=5)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 100)), min_size=2, max_size=2))
def test_apply_gives_the_setting_and_the_way_back_the_original(tmp_path_factory, system, changes):
    (text, spelling, model), folder = SWITCHES[system], tmp_path_factory.getbasetemp()
    switch, scenario, undo = model(text), cabled(spelling), []
    for low, percent in changes:  # the second change meets what the first has left
        setting = scenario.setting.replace(kmin_kb=100 * low, kmax_kb=2000, pmax=percent / 100)
        plan = export(running(folder, switch.text(), scenario), setting, system)
        undo.append((copy.deepcopy(switch.state), of_leaf0(plan.way_back)))
        switch.run(of_leaf0(plan.files))
        after = running(folder, switch.text(), scenario)
        assert thresholds(after) == pytest.approx([100 * low, 2000, percent / 100])
        again = copy.deepcopy(switch)
        again.run(of_leaf0(export(after, setting, system).files))
        assert again.state == switch.state
    for state, way_back in reversed(undo):
        switch.run(way_back)
        assert switch.state == state


@pytest.mark.parametrize("system", SWITCHES)
def test_a_change_of_the_nics_alone_leaves_a_switch_as_it_is(tmp_path, system):
    scenario = running(tmp_path, all_marking(SWITCHES[system][0]))
    plan = export(scenario, scenario.setting.replace(ai_mbps=77), system)
    for files in (plan.files, plan.way_back):
        script = list(files.values())[-1]
        assert "Nothing to change" in script and not models.commands(script, script[0])
    assert "should mark from about 200,000 B to 1,000,000 B, up to 10%" in plan.steps


def test_the_way_back_on_eos_does_not_reopen_the_changes_session(tmp_path):
    plan = export(running(tmp_path, EOS), STAR.setting, "eos")
    there, back = (models.commands(each, "!")[0] for each in (plan.text, plan.way_back_text))
    assert there != back and f"`{there} commit`" in plan.text


@pytest.mark.parametrize(
    ("system", "lossy"),
    [
        ("sonic", '"Ethernet1|0": {"wred_profile": "ALL"}'),
        ("cumulus", "DIFFFABRIC_400G traffic-class 0 min-threshold 150000"),
        ("eos", f"tx-queue 0\n    random-detect ecn {MARKING}"),
        ("nxos", f"q-default\n    random-detect {MARKING}"),
        ("junos", "sm forwarding-class best-effort scheduler s\n"),
    ],
)
def test_lossy_queues_mark_as_before(tmp_path, system, lossy):
    text, spelling, model = SWITCHES[system]
    switch, scenario = model(text), running(tmp_path, text, cabled(spelling))
    switch.run(of_leaf0(export(scenario, STAR.setting, system).files))
    assert lossy in switch.text()


@pytest.mark.parametrize(
    ("system", "name"),
    [
        ("sonic", "sonic_config_db.json"),
        ("sonic", "sonic_config_db_brackets.json"),
        ("eos", "eos_qos.cfg"),
        ("nxos", "nxos_qos.cfg"),
    ],
)
def test_a_real_configuration_changes_and_comes_back(samples, tmp_path, system, name):
    switch = SWITCHES[system][2]((samples / "devices" / name).read_text())
    fabric = star(3, gbps=40 if name == "sonic_config_db.json" else 100)
    scenario = running(tmp_path, switch.text(), STAR.replace(fabric=fabric))
    original, plan = copy.deepcopy(switch.state), export(scenario, STAR.setting, system)
    switch.run(plan.files)
    assert thresholds(running(tmp_path, switch.text(), scenario)) == [400, 1600, 0.2]
    switch.run(plan.way_back)
    assert switch.state == original


def test_junos_in_braces_reads_as_its_set_commands(samples, tmp_path):
    text = (samples / "devices" / "junos_class_of_service.conf").read_text()
    for shown in (text, "\n".join(text.splitlines()[1:-1])):
        scenario = running(tmp_path, shown)
        assert (thresholds(scenario), scenario.sources[0].lossless()) == ([5500, 9000, 1], [3])


@pytest.mark.parametrize("to", [*SWITCHES, "mlxconfig", "sysfs"])
def test_with_no_dump_there_is_no_way_back_but_how_to_save(tmp_path, to):
    plan = export(STAR, STAR.setting.replace(kmin_kb=100), to)
    assert not plan.way_back and "Save that first" in plan.way_back_text
    assert all(line[0] in "#!" for line in plan.way_back_text.splitlines())
    if to in SWITCHES:
        assert thresholds(running(tmp_path, plan.text)) == [100, 1600, 0.2]


def test_switches_with_no_dump_are_in_the_plan_too(tmp_path):
    plan = export(running(tmp_path, EOS, cabled("Et{}")), STAR.setting, "eos")
    assert list(plan.files) == ["eos-leaf0.cfg", "eos-leaf1.cfg", "eos-spine0.cfg"]
    assert list(plan.way_back) == ["way-back-eos-leaf0.cfg"]
    line = "interface Et2\n   tx-queue 3\n      random-detect ecn minimum-threshold 1600000 bytes"
    assert line in plan.files["eos-spine0.cfg"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EOS.replace("200 kbytes", "200 segments"), "counts in segments"),
        (NXOS.replace(" ecn", ""), "no queue or profile marks"),
        (NXOS.replace("  ", ""), "line 7: the indentation is lost"),
        ("class-of-service {\n drop-profiles {", "never closed"),
        ("- set:\n    qos:\n", "nv config show -o commands"),
        (
            json.dumps({"WRED_PROFILE": {"A": {"green_min_threshold": "3"}}}),
            "no WRED_PROFILE marks",
        ),
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        running(tmp_path, text)


def test_junos_needs_the_size_of_a_queue(tmp_path):
    with pytest.raises(InputError, match="queue_buffer"):
        running(tmp_path, JUNOS, STAR.replace(fabric=star(3)))


def test_thresholds_in_time_scale_with_speed(tmp_path):
    timed = "minimum-threshold 8 microseconds maximum-threshold 1 milliseconds"
    assert thresholds(running(tmp_path, EOS.replace(MARKING, timed))) == [100, 12_500, 0.1]


def test_nvues_lists_and_defaults_are_read(tmp_path):
    assert thresholds(running(tmp_path, "nv set qos roce")) == [150, 1500, 1]
    text = CUMULUS.replace("default-global traffic-class 3", "p traffic-class 0,3-4")
    text += "nv set qos congestion-control p traffic-class 3 ecn enable\n"
    text += "nv set interface swp1-2,4 qos congestion-control profile p"
    assert thresholds(running(tmp_path, text)) == [200, 1000, 0.1]


def test_sonics_flat_keys_read_as_its_nested_ones(tmp_path):
    flat = {f"{table}|{key}": row for table, rows in SONIC.items() for key, row in rows.items()}
    assert thresholds(running(tmp_path, json.dumps(flat))) == [200, 1000, 0.1]


def test_a_profile_that_marks_before_it_drops_is_read_by_its_marking(tmp_path):
    own = {"ecn_green_min_threshold": "50000", "ecn_green_max_threshold": "200000"}
    text = json.dumps(SONIC | {"WRED_PROFILE": {"ALL": PROFILE | own}})
    assert thresholds(running(tmp_path, text))[:2] == [50, 200]


def test_a_profile_that_no_lossless_queue_uses_marks_nothing(tmp_path):
    queues = {"Ethernet1|0": {"wred_profile": "ALL"}, "Ethernet1|3": {"scheduler": "wrr"}}
    scenario = running(tmp_path, json.dumps(SONIC | {"QUEUE": queues}))
    assert scenario.setting.kmin_kb * 1000 > scenario.fabric.buffer_bytes
    assert "nothing is marked" in scenario.cautions[0]


def test_pfc_thresholds_are_read(tmp_path):
    profile = {"dynamic_th": "-2", "xoff": "177632", "xon_offset": "2288"}
    buffers = {"BUFFER_PG": {"Ethernet1|3": {"profile": "p"}}, "BUFFER_PROFILE": {"p": profile}}
    assert running(tmp_path, json.dumps(SONIC | buffers)).fabric.pfc == Pfc(
        0.25, None, 177632, 2288
    )
    assert running(tmp_path, NXOS).fabric.pfc == Pfc(None, 90_000, None, 10_000)


def test_cumuluss_pfc_thresholds_are_read_or_named(tmp_path):
    buffer = CUMULUS + "nv set qos advance-buffer-config default-global ingress-lossless-buffer "
    for words, pfc in (
        ("shared-alpha alpha_1_4", Pfc(0.25)),
        ("shared-alpha alpha_2", Pfc(2)),
        ("shared-bytes 90000", Pfc(None, 90_000)),
    ):
        assert running(tmp_path, buffer + words).fabric.pfc == pfc
    with pytest.warns(InputWarning, match="xoff-threshold is not read"):
        running(tmp_path, CUMULUS + "nv set qos pfc default-global xoff-threshold 20000")


def test_a_spectrum_holds_thresholds_on_its_grid(tmp_path):
    about = {"DEVICE_METADATA": {"localhost": {"platform": "x86_64-nvidia_sn5600-r0"}}}
    scenario = running(tmp_path, all_marking(json.dumps(SONIC | about)))
    assert thresholds(scenario)[0] == pytest.approx(17 * 12.288)
    with pytest.warns(InputWarning, match="multiples of 12,288 B"):
        assert f'"{33 * 12_288}"' in export(scenario, STAR.setting, "sonic").text
    assert export(scenario, scenario.setting, "sonic").text == "{}\n"


@pytest.mark.parametrize("to", ["mlxconfig", "sysfs"])
def test_every_nic_and_port_changes_and_gets_its_own_values_back(tmp_path, to):
    def key(nic, port, name):
        path = f"/sys/class/net/eth{nic}p{port}/ecn/roce_rp/{name}"
        return path if to == "sysfs" else (f"mlx5_{2 * nic}", f"{name.upper()}_P{port}")

    places = [(nic, port) for nic in range(8) for port in (1, 2)]
    original = {key(nic, port, "rpg_time_reset"): 100 * port + nic for nic, port in places}
    original |= {key(*place, "rpg_byte_reset"): 0 for place in places}
    nics = models.Nics(original)
    with ignoring(PLACES):  # sixteen interfaces are more than the fabric's eight NICs
        scenario = running(tmp_path, nics.text(), EIGHT)
    plan = export(scenario, scenario.setting.replace(increase_timer_us=55), to)
    nics.run(plan.files)
    assert nics.state == {key: value and 55 for key, value in original.items()}
    nics.run(plan.way_back)
    assert nics.state == original


def test_one_nics_dump_is_no_way_back_for_the_other_seven(tmp_path):
    scenario = running(
        tmp_path, "Device: mlx5_0\nRPG_AI_RATE_P1 5 7 7\nRPG_AI_RATE_P2 5 9 9", EIGHT
    )
    plan = export(scenario, scenario.setting.replace(ai_mbps=40), "mlxconfig", Target(ports=[2]))
    assert plan.text.count("RPG_AI_RATE_P2=40") == 8
    assert [line.split() for line in models.commands(plan.way_back_text)] == [
        ["mlxconfig", "-y", "-d", "mlx5_0", "set", "RPG_AI_RATE_P2=9"]
    ]
    assert plan.way_back_text.count("NOT RESTORED") == 7


def test_what_waits_for_the_next_boot_does_not_come_in_with_the_change(tmp_path):
    scenario = running(tmp_path, "RPG_AI_RATE_P1 5 7 900\nRPG_TIME_RESET_P1 300 300 300")
    plan = export(scenario, scenario.setting.replace(increase_timer_us=55), "mlxconfig")
    (command,) = models.commands(plan.text)
    assert command.split()[5:] == ["RPG_AI_RATE_P1=7", "RPG_TIME_RESET_P1=55"]
    assert not models.commands(export(scenario, scenario.setting, "mlxconfig").text)


def test_a_dump_that_fits_no_nic_of_the_plan_is_a_warning(tmp_path):
    scenario = running(tmp_path, "Device: /dev/mst/mt4125_pciconf0\nRPG_AI_RATE_P1 5 7 7", EIGHT)
    with pytest.warns(InputWarning, match="dump.txt shows none of them"):
        plan = export(scenario, scenario.setting.replace(ai_mbps=40), "mlxconfig")
    assert not plan.way_back and plan.text.count("RPG_") == plan.text.count("RPG_AI_RATE") == 8


def test_a_repeated_interface_is_in_the_plan_each_time():
    text = run("export", "incast", "--to", "sysfs", "--interface", "a", "--interface", "b").out
    assert text.count("/net/a/") == text.count("/net/b/") > 0


def test_a_dump_of_the_next_boot_alone_is_a_caution(tmp_path):
    (said,) = running(tmp_path, "Configurations:    Next Boot\nRPG_AI_RATE_P1 5\n").cautions
    assert "only Next Boot" in said


def test_mlxconfigs_json_is_read(tmp_path):
    rows = {
        "RPG_AI_RATE_P1": {"current_value": 40, "default_value": 5, "next_value": 7},
        "CLAMP_TGT_RATE_P1": {"current_value": "True(1)", "next_value": "True(1)"},
        "ROCE_CC_CNP_MODERATION_P1": {"current_value": "PER_PORT(1)", "next_value": "PER_PORT(1)"},
    }
    scenario = running(tmp_path, json.dumps({"Device #1": {"tlv_configuration": rows}}))
    assert (scenario.setting.ai_mbps, scenario.setting.clamp_target) == (40, 1)
    assert (scenario.nic.cnp_gap, scenario.cautions) == ("port", ())


def test_a_dump_that_is_given_twice_is_one_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "leaf0.json").write_text(json.dumps(SONIC))
    scenario = Scenario(leaf_spine(2, 2, spines=1, uplink_gbps=400), Traffic.of([0], [2], 1e6))
    assert len(adopt(scenario, [tmp_path / "leaf0.json", "leaf0.json"]).sources) == 1
