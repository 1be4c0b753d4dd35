"""What a switch's configuration says is in the run, or is refused."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from switch_models import (
    CUMULUS,
    EOS,
    JUNOS,
    MARKING,
    NXOS,
    PROFILE,
    SONIC,
    STAR,
    SWITCHES,
    at_switch,
    cabled,
    running,
    running_all,
    sonic,
    thresholds,
    with_kmin,
)

from difffabric import InputError, Scenario, Traffic, build, ignoring
from difffabric.fabric import Pfc, leaf_spine, star
from difffabric.fabric.buffers import set_aside_bytes
from difffabric.formats.settings import adopt

pytestmark = pytest.mark.filterwarnings("ignore::difffabric.errors.InputWarning")

AS_GIVEN = [200, 1000, 0.1]
TWO_SPINES = Scenario(leaf_spine(2, 2, spines=2).replace(queue_bytes=1e7), Traffic.of(0, 3, 1))
COS = "set class-of-service "
PROFILE_OF_PFC = f"{COS}congestion-notification-profile cnp "
JUNOS_PFC = f"{JUNOS}{PROFILE_OF_PFC}input dscp code-point 011010 pfc\n"
PORTS = SONIC["PORT"]


def on_every_port(row, suffix=""):
    return {f"{port}{suffix}": row for port in PORTS}


def buffers(profile, **tables):
    groups = on_every_port({"profile": "p"}, "|3")
    return sonic(BUFFER_PG=groups, BUFFER_PROFILE={"p": profile}, **tables)


def marks_nothing(scenario):
    return bool(np.all(scenario.setting.kmin_kb * 1000 > scenario.fabric.buffer_bytes))


@pytest.mark.parametrize("system", SWITCHES)
def test_a_switchs_thresholds_are_read_and_stand_for_every_switch(tmp_path, system):
    text, spelling, _ = SWITCHES[system]
    for saved in (text, text.replace("\n", "\r\n\r\n"), f"me@leaf0:~$ show\n{text}\nme@leaf0:~$"):
        assert thresholds(running(tmp_path, saved)) == AS_GIVEN
    scenario = running(tmp_path, text, cabled(spelling))
    assert (thresholds(scenario)[0], scenario.cautions) == ({"100G": 200, "400G": 200}, ())


@pytest.mark.parametrize("system", SWITCHES)
@settings(max_examples=4, derandomize=True)
@given(st.permutations(["leaf0", "leaf1", "spine0"]), st.permutations([100, 300, 700]))
def test_each_dump_sets_its_own_switch_in_any_order(tmp_path_factory, system, names, sizes):
    texts = {
        f"{kb}.txt": with_kmin(system, kb, name) for name, kb in zip(names, sizes, strict=True)
    }
    for scenario in (cabled(SWITCHES[system][1]), TWO_SPINES):
        scenario = running_all(tmp_path_factory.getbasetemp(), texts, scenario)
        assert [set(at_switch(scenario, name)) for name in names] == [{kb} for kb in sizes]


@pytest.mark.parametrize("system", SWITCHES)
@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_configuration_saved_on_windows_is_read(tmp_path, system, encoding):
    text = f"Salle réseau\n{SWITCHES[system][0]}"
    (tmp_path / "switch.txt").write_text(text, encoding, newline="\r\n")
    assert thresholds(adopt(STAR, tmp_path / "switch.txt")) == AS_GIVEN


@pytest.mark.parametrize("system", SWITCHES)
def test_a_pagers_prompts_change_nothing(tmp_path, system):
    lines = SWITCHES[system][0].replace('}, "', '},\n"').split("\n")
    pages = ["\n".join(lines[at : at + 4]) for at in range(0, len(lines), 4)]
    rubbed_out = " --More-- " + "\b" * 10 + " " * 10 + "\b" * 10
    for pager in ("\x1b[7m--More--\x1b[m\r\x1b[K", "---(more 45%)---\r", rubbed_out):
        assert thresholds(running(tmp_path, f"\n{pager}".join(pages))) == AS_GIVEN
    with pytest.raises(InputError, match=r"line 5.*paging off"):
        running(tmp_path, "\n --More--     ".join(pages))


@pytest.mark.parametrize("system", SWITCHES)
def test_two_devices_in_one_file_are_not_merged(tmp_path, system):
    first, second = with_kmin(system, 100), with_kmin(system, 700, "leaf1")
    session = f"a# show run\n{first}\nb# show run\n{second}"
    unnamed = re.sub("(?m)^[ a-z]*host-?name .*", "", session)
    for text in (f"{first}\n{second}", unnamed, f"{first}\nRPG_AI_RATE_P1 5 50 50"):
        with pytest.raises(InputError, match=r"its own file|in each file"):
            running(tmp_path, text)


def test_nvues_commands_are_run_in_turn(tmp_path):
    third = "qos congestion-control default-global traffic-class 3"
    unset = f"{CUMULUS}nv unset {third}\n"
    assert thresholds(running(tmp_path, unset)) == [150, 1500, 1]
    again = f"{unset}sudo nv set {third} min-threshold 70000 probability 5\n"
    assert thresholds(running(tmp_path, again)) == [70, 1500, 0.05]
    assert thresholds(running(tmp_path, f"{CUMULUS}# nv unset {third}")) == AS_GIVEN


def test_thresholds_in_the_wrong_order_are_refused_with_their_file(tmp_path):
    with pytest.raises(InputError, match=r"dump.txt.*`ALL`.*2000 KB, is above the maximum"):
        running(tmp_path, with_kmin("sonic", 2000))


def test_a_dump_is_placed_by_its_host_name_or_its_file_or_folder(tmp_path):
    (tmp_path / "spine0").mkdir()
    texts = {
        "a.json": with_kmin("sonic", 100, "LEAF0.example.com"),
        "leaf1.json": with_kmin("sonic", 300, "sonic"),
        "spine0/config_db.json": with_kmin("sonic", 700, "sonic"),
    }
    scenario = running_all(tmp_path, texts, TWO_SPINES)
    names = ("leaf0", "leaf1", "spine0", "spine1")
    assert [at_switch(scenario, name)[0] for name in names] == [100, 300, 700, 700]


def test_a_switch_with_no_dump_keeps_the_scenarios_thresholds_where_dumps_differ(tmp_path):
    texts = {"a": with_kmin("eos", 100), "b": with_kmin("nxos", 300, "leaf1")}
    scenario = running_all(tmp_path, texts, TWO_SPINES)
    assert at_switch(scenario, "spine0") == at_switch(TWO_SPINES, "spine0")
    assert "No configuration is given for spine0, spine1" in scenario.cautions[0]


def test_a_later_dump_joins_the_scenarios_own_and_replaces_that_of_its_switch(tmp_path):
    scenario = running(tmp_path, with_kmin("eos", 100), TWO_SPINES, "a")
    scenario = running(tmp_path, with_kmin("eos", 300, "leaf1"), scenario, "b")
    scenario = running(tmp_path, with_kmin("eos", 700, "leaf1"), scenario, "c")
    assert [at_switch(scenario, name)[0] for name in ("leaf0", "leaf1")] == [100, 700]
    assert len(adopt(scenario, [tmp_path / "a", tmp_path / "a"]).sources) == 2


def test_dumps_that_are_no_switch_of_the_fabric_must_agree(tmp_path):
    alike = {"a": with_kmin("eos", 200, "tor1"), "b": with_kmin("sonic", 200, "tor2")}
    assert thresholds(running_all(tmp_path, alike, STAR)) == AS_GIVEN
    texts = {"a": with_kmin("eos", 100), "b": with_kmin("eos", 300, "tor2")}
    with pytest.raises(InputError, match=r"b is of tor2, which is none of .*leaf0.*--ignore tor2"):
        running_all(tmp_path, texts, TWO_SPINES)
    with ignoring("tor2"):
        assert at_switch(running_all(tmp_path, texts, TWO_SPINES), "leaf1")[0] == 100
    with pytest.raises(InputError, match="are all of leaf0, and differ"):
        running_all(tmp_path, {"a": texts["a"], "b": with_kmin("eos", 300)}, TWO_SPINES)


LOW = "minimum-threshold 100 kbytes maximum-threshold 1 mbytes"
SECOND_PORT_LOWER = {
    "sonic": sonic(
        QUEUE={"Ethernet2|3": {"wred_profile": "LOW"}},
        WRED_PROFILE={"LOW": PROFILE | {"green_min_threshold": "100000"}},
    ),
    "cumulus": CUMULUS + "nv set interface swp2 qos congestion-control profile low\n"
    "nv set qos congestion-control low traffic-class 3 min-threshold 100000\n",
    "eos": f"{EOS}interface Ethernet2\n   tx-queue 3\n      random-detect ecn {LOW}\n",
    "nxos": f"{NXOS}interface Ethernet1/2\n  service-policy type queuing output low\n"
    f"policy-map type queuing low\n  class type queuing c-out-8q-q3\n    random-detect {LOW} ecn\n",
    "junos": f"{JUNOS}{COS}interfaces et-0/0/2 scheduler-map low\n"
    f"{COS}scheduler-maps low forwarding-class roce scheduler low\n"
    f"{COS}schedulers low explicit-congestion-notification\n"
    f"{COS}schedulers low drop-profile-map loss-priority low protocol any drop-profile low\n"
    f"{COS}drop-profiles low interpolate fill-level [ 1 10 ] drop-probability [ 0 10 ]\n",
}


@pytest.mark.parametrize("system", SWITCHES)
def test_ports_that_differ_are_set_by_port_or_refused_if_no_cabling_names_them(tmp_path, system):
    scenario = running(tmp_path, SECOND_PORT_LOWER[system], cabled(SWITCHES[system][1]))
    assert at_switch(scenario, "leaf0") == [200, 100, 200]
    with pytest.raises(InputError, match="give a cabling table that names the ports of leaf0"):
        running(tmp_path, SECOND_PORT_LOWER[system])


def test_ports_that_are_down_or_not_cabled_do_not_count(tmp_path):
    text = SECOND_PORT_LOWER["eos"].replace("Ethernet2\n   tx", "Ethernet9\n   tx")
    text += "   service-profile roce\n"
    assert at_switch(running(tmp_path, text, cabled("Et{}")), "leaf1") == [200] * 3
    assert thresholds(running(tmp_path, text + "   shutdown\n")) == AS_GIVEN


@pytest.mark.parametrize(
    ("text", "kmin_kb"),
    [
        (
            SECOND_PORT_LOWER["nxos"].replace("Ethernet1/2\n  serv", "port-channel7\n  serv")
            + "interface Ethernet1/1-3\n  channel-group 7 mode active\n",
            100,
        ),
        (
            SECOND_PORT_LOWER["eos"].replace("Ethernet2\n   tx", "Port-Channel7\n   tx")
            + "interface Ethernet1-3\n   channel-group 7 mode active\n",
            100,
        ),
        (
            SECOND_PORT_LOWER["cumulus"].replace("swp2 qos", "bond7 qos")
            + "nv set interface bond7 bond member swp1-3\n",
            100,
        ),
        (
            SECOND_PORT_LOWER["junos"].replace("et-0/0/2", "ae7").replace("et-*", "et-0/0/1")
            + "set interfaces et-0/0/1 ether-options 802.3ad ae7\n",
            100,
        ),
    ],
    ids=["nxos", "eos", "cumulus", "junos"],
)
def test_a_member_has_its_port_channels_thresholds(tmp_path, text, kmin_kb):
    assert thresholds(running(tmp_path, text))[0] == kmin_kb


TWO_QUEUES = sonic(
    PORT_QOS_MAP=on_every_port({"pfc_enable": "3,4"}),
    QUEUE=on_every_port({"wred_profile": "LOW"}, "|4"),
    WRED_PROFILE={"LOW": PROFILE | {"green_min_threshold": "100000"}},
)
NXOS_MARKING = f"random-detect {MARKING} drop-probability 10 weight 0 ecn"
NO_PFC = [
    CUMULUS.replace("lossless", "lossy"),
    CUMULUS.replace("lossless", "lossy-multi-tc"),
    CUMULUS + "nv set qos roce enable off",
    CUMULUS + "nv set qos roce state disabled",
    CUMULUS + "nv set qos pfc default-global tx disable",
    EOS.replace("   priority-flow-control on\n", ""),
    EOS.replace("no-drop", "drop"),
    EOS + "priority-flow-control all off",
    NXOS.replace("  service-policy type network-qos net\n", ""),
    NXOS.replace("mtu 9216", "priority-flow-control mode off"),
    sonic(PORT_QOS_MAP=on_every_port({"pfc_enable": ""})),
    JUNOS.replace(" no-loss", ""),
    JUNOS + "deactivate class-of-service interfaces et-* congestion-notification-profile",
    NXOS + "priority-flow-control override-interface mode off",
    CUMULUS + "nv unset qos roce",
    CUMULUS.replace("nv set qos roce", "# nv set qos roce"),
]
LACKS = [
    ("weight", EOS.replace("weight 0", "weight 6")),
    ("weight", NXOS.replace("weight 0", "weight 6")),
    ("weight", EOS.replace(" weight 0", "\n      random-detect ecn weight 6")),
    ("delay", EOS.replace(" weight 0", "\n      random-detect ecn delay threshold 9 microseconds")),
    ("delay", EOS + "   random-detect ecn delay threshold 3 milliseconds"),
    ("queue-4", TWO_QUEUES),
    ("shape", EOS.replace("bandwidth percent 90", "shape rate 40 percent")),
    ("shape", NXOS.replace("bandwidth remaining percent 90", "shape min 1 gbps max 9 gbps")),
    ("shaping-rate", f"{JUNOS}{COS}schedulers s shaping-rate percent 40"),
    ("egress-shaper", CUMULUS + "nv set qos egress-shaper default-global port-max-rate 9"),
    ("pir", sonic(SCHEDULER={"s": {"pir": "9"}}).replace('"ALL"}', '"ALL", "scheduler": "s"}')),
    ("xoff-threshold", CUMULUS + "nv set qos pfc default-global xoff-threshold 20000"),
    ("xoff", buffers({"xoff": "9000"})),
    ("segments", EOS.replace("200 kbytes", "200 segments")),
    ("random-detect", NXOS.replace(" ecn", "")),
    ("random-detect", NXOS.replace(NXOS_MARKING, "random-detect threshold mesh-optimized ecn")),
    ("afd", NXOS.replace(NXOS_MARKING, "afd queue-desired 600 kbytes ecn")),
    ("congestion-control", NXOS.replace(NXOS_MARKING, "congestion-control random-detect ecn")),
    ("drop-profiles", JUNOS.replace("[ 2 10 ]", "[ 2 3 10 ]").replace("[ 0 10 ]", "[ 0 9 10 ]")),
]


@pytest.mark.parametrize(("name", "text"), LACKS, ids=[name for name, _ in LACKS])
def test_what_the_model_lacks_is_refused_until_it_is_ignored(tmp_path, name, text):
    with pytest.raises(InputError, match=f"--ignore {name} to go on"):
        running(tmp_path, text)
    with ignoring(name):
        scenario = running(tmp_path, text)
    assert name == "queue-4" or "Ignored as asked" in scenario.cautions[-1]


@pytest.mark.parametrize("text", NO_PFC, ids=range(len(NO_PFC)))
def test_a_switch_with_no_pfc_is_lossy_and_the_caution_says_what_is_assumed(tmp_path, text):
    scenario = running(tmp_path, text)
    assert scenario.fabric.is_lossy and "retransmit_timeout" in "".join(scenario.cautions)
    with ignoring("lossy"):
        assert not running(tmp_path, text).fabric.is_lossy


def test_cumuluss_lossy_mode_for_several_classes_has_thresholds_of_its_own(tmp_path):
    scenario = running(tmp_path, "nv set qos roce mode lossy-multi-tc")
    assert scenario.fabric.is_lossy and thresholds(scenario) == [166.912, 239.616, 0.05]


def test_named_thresholds_are_quoted_and_never_read_as_no_marking(tmp_path):
    text = NXOS.replace(
        f"90\n    {NXOS_MARKING}", "90\n    random-detect threshold burst-optimized ecn"
    )
    with pytest.raises(InputError, match=r"`random-detect threshold burst-optimized ecn`.*kmin_kb"):
        running(tmp_path, text)
    with ignoring("random-detect"):
        assert running(tmp_path, text).setting == STAR.setting


def test_either_of_two_lossless_queues_can_be_roces(tmp_path):
    for other, kmin_kb in (("queue-4", 200), ("queue-3", 100)):
        with ignoring(other):
            assert thresholds(running(tmp_path, TWO_QUEUES))[0] == kmin_kb


def test_a_cabled_port_with_no_pfc_is_refused_by_name(tmp_path):
    text = sonic(PORT_QOS_MAP={"Ethernet2": {}})
    assert thresholds(running(tmp_path, text)) == AS_GIVEN
    with pytest.raises(InputError, match="no PFC on Ethernet2"):
        running(tmp_path, text, cabled("Ethernet{}"))


@pytest.mark.parametrize(
    ("text", "watchdog_us"),
    [
        (CUMULUS + "nv set interface swp1-3 qos pfc-watchdog state enable", 300e3),
        (CUMULUS + "nv set interface swp1 qos pfc-watchdog state disabled", None),
        (
            CUMULUS
            + "nv set interface swp1 qos pfc-watchdog\nnv set qos pfc-watchdog robustness 5",
            5e5,
        ),
        (sonic(PFC_WD={"Ethernet1": {"action": "drop", "detection_time": "400"}}), 400e3),
        (sonic(PFC_WD={"GLOBAL": {"POLL_INTERVAL": "200"}}), None),
        (EOS + "priority-flow-control pause watchdog default timeout 0.25", 250e3),
        (NXOS + "priority-flow-control watch-dog-interval on", 100e3),
        (NXOS + "priority-flow-control watch-dog-interval off", None),
        (f"{JUNOS_PFC}{PROFILE_OF_PFC}pfc-watchdog", 200e3),
        (f"{JUNOS_PFC}{PROFILE_OF_PFC}pfc-watchdog poll-interval 10", 20e3),
    ],
    ids=range(10),
)
def test_the_watchdogs_time_is_read(tmp_path, text, watchdog_us):
    assert running(tmp_path, text).fabric.pfc.watchdog_us == watchdog_us
    with ignoring("watchdog"):
        assert running(tmp_path, text).fabric.pfc.watchdog_us is None


ADAPTIVE = CUMULUS + "nv set router adaptive-routing enable on\n"


@pytest.mark.parametrize(
    ("text", "routing"),
    [
        (ADAPTIVE + "nv set interface swp3-4 router adaptive-routing enable on", "adaptive"),
        (ADAPTIVE.replace("enable on", "state enabled"), "adaptive"),
        (ADAPTIVE.replace("enable on", "enable off"), "ecmp"),
        (NXOS + "hardware profile dlb\n  mode per-packet", "adaptive"),
        (JUNOS + "set forwarding-options enhanced-hash-key ecmp-dlb per-packet", "adaptive"),
        (sonic(ARS_OBJECT={"a": {"assign_mode": "per_packet_quality"}}), "adaptive"),
    ],
    ids=range(6),
)
def test_a_switch_that_balances_each_packet_makes_the_routing_adaptive(tmp_path, text, routing):
    assert running(tmp_path, text, TWO_SPINES).fabric.routing == routing


def test_other_balancing_is_refused_where_there_is_a_choice_of_paths(tmp_path):
    flowlets = JUNOS + "set forwarding-options enhanced-hash-key ecmp-dlb flowlet"
    assert running(tmp_path, flowlets).fabric.routing == "ecmp"
    with pytest.raises(InputError, match="adaptive routing on by flowlet"):
        running(tmp_path, flowlets, TWO_SPINES)
    with pytest.raises(InputError, match="adaptive routing on unlike b"):
        running_all(tmp_path, {"a": ADAPTIVE, "b": with_kmin("cumulus", 200, "leaf1")}, TWO_SPINES)


DYNAMIC = {"DEFAULT_LOSSLESS_BUFFER_PARAMETER": {"AZURE": {"default_dynamic_th": "0"}}}
BUFFER = CUMULUS + "nv set qos advance-buffer-config default-global ingress-lossless-buffer "


@pytest.mark.parametrize(
    ("text", "pfc"),
    [
        (
            buffers({"dynamic_th": "-2", "xoff": "177632", "xon_offset": "2288"}),
            Pfc(0.25, None, 177632, 2288),
        ),
        (sonic(BUFFER_PG=on_every_port({"profile": "NULL"}, "|3-4"), **DYNAMIC), Pfc(1)),
        (buffers({"headroom_type": "dynamic"}, **DYNAMIC), Pfc(1)),
        (buffers({"headroom_type": "dynamic", "dynamic_th": "-1"}, **DYNAMIC), Pfc(0.5)),
        (NXOS, Pfc(None, 90_000, None, 10_000)),
        (BUFFER + "shared-alpha alpha_1_4", Pfc(0.25)),
        (BUFFER + "shared-alpha alpha_2", Pfc(2)),
        (BUFFER + "shared-bytes 90000", Pfc(None, 90_000)),
    ],
    ids=range(8),
)
def test_pfc_thresholds_are_read(tmp_path, text, pfc):
    assert running(tmp_path, text).fabric.pfc == pfc


def test_each_switch_has_its_own_pfc_and_buffer_in_the_run(tmp_path):
    def leaf(name, profile, pool):
        pools = {"ingress_lossless_pool": {"size": pool}}
        return buffers(profile, BUFFER_POOL=pools).replace("leaf0", name)

    texts = {
        "a": leaf("leaf0", {"dynamic_th": "-1"}, 4e6),
        "b": leaf("leaf1", {"static_th": 9e4}, 9e6),
    }
    scenario = running_all(tmp_path, texts, cabled("Ethernet{}"))
    network, port = build(scenario).network, scenario.fabric.port_names.index
    from_hosts = np.array([port("0>4"), port("2>5")])
    assert network.pause_share[from_hosts].tolist() == [0.5, 1]
    assert network.pause_bytes[from_hosts].tolist() == pytest.approx([1e30, 9e4])
    shared = (network.buffer_bytes - network.set_aside_bytes)[:2]
    assert shared.tolist() == pytest.approx([4e6, 9e6])


def test_a_buffer_that_the_scenario_gives_comes_before_a_switchs_pool(tmp_path):
    text = sonic(BUFFER_POOL={"ingress_lossless_pool": {"size": "4000000"}})
    fabric = running(tmp_path, text).fabric
    assert fabric.buffer_bytes - set_aside_bytes(fabric).max() == 4e6
    stated = STAR.replace(fabric=star(3, buffer_bytes=9e6))
    assert running(tmp_path, text, stated).fabric.buffer_bytes == 9e6


@pytest.mark.parametrize("priority", [0, 2])
def test_cumulus_marks_in_the_class_that_roces_priority_maps_to(tmp_path, priority):
    text = CUMULUS + f"nv set qos pfc default-global switch-priority {priority}\n"
    mapping = f"nv set qos egress-queue-mapping default-global switch-priority {priority}"
    assert thresholds(running(tmp_path, f"{text}{mapping} traffic-class 3")) == AS_GIVEN
    assert thresholds(running(tmp_path, text)) == [150, 1500, 1]  # class 0's


def test_nvues_lists_and_defaults_are_read(tmp_path):
    assert thresholds(running(tmp_path, "nv set qos roce")) == [150, 1500, 1]
    text = CUMULUS.replace("default-global traffic-class 3", "p traffic-class 0,3-4")
    text += "nv set interface swp1-2,4 qos congestion-control profile p"
    assert thresholds(running(tmp_path, text)) == AS_GIVEN


@pytest.mark.parametrize(
    ("sign", "kmin_kb"),
    [
        ("product-name  SN5600", 159.744),  # both as in NVIDIA's RoCE guide
        ("model  MSN4700", 153 * 1.024),
        ("nv set interface swp1 link speed 800G", 159.744),
        ("nv set interface swp1 description 'to SN5600'", 150),
    ],
)
def test_a_spectrum_under_cumulus_rounds_its_thresholds_up(tmp_path, sign, kmin_kb):
    assert thresholds(running(tmp_path, f"{sign}\nnv set qos roce"))[0] == pytest.approx(kmin_kb)


def test_nxos_classes_of_the_users_go_by_their_group(tmp_path):
    text = NXOS.replace("c-8q-nq3", "RDMA").replace("c-out-8q-q3", "RDMA")
    for kind in ("network-qos", "queuing"):
        text += f"class-map type {kind} RDMA\n  match qos-group 3\n"
    assert thresholds(running(tmp_path, text.replace("200 kbytes", "100 kbytes", 1))) == AS_GIVEN


def test_thresholds_in_time_scale_with_speed(tmp_path):
    timed = "minimum-threshold 8 microseconds maximum-threshold 1 milliseconds"
    assert thresholds(running(tmp_path, EOS.replace(MARKING, timed))) == [100, 12_500, 0.1]


def test_sonics_flat_keys_read_as_its_nested_ones(tmp_path):
    flat = {f"{table}|{key}": row for table, rows in SONIC.items() for key, row in rows.items()}
    assert thresholds(running(tmp_path, json.dumps(flat))) == AS_GIVEN


def test_a_profile_that_marks_before_it_drops_is_read_by_its_marking(tmp_path):
    own = {"ecn_green_min_threshold": "50000", "ecn_green_max_threshold": "200000"}
    assert thresholds(running(tmp_path, sonic(WRED_PROFILE={"ALL": PROFILE | own})))[:2] == [
        50,
        200,
    ]


def test_a_profile_that_marks_only_red_packets_does_not_mark_roce(tmp_path):
    assert marks_nothing(running(tmp_path, sonic().replace("ecn_all", "ecn_red")))


def test_a_profile_that_no_lossless_queue_uses_marks_nothing(tmp_path):
    scenario = running(tmp_path, sonic(QUEUE=on_every_port({"scheduler": "wrr"}, "|3")))
    assert marks_nothing(scenario) and "nothing is marked" in scenario.cautions[0]


def test_junos_inherits_the_groups_that_it_applies(tmp_path):
    grouped = re.sub(r"set (class-of-service (?:drop|sched))", r"set groups G \1", JUNOS)
    other = f"set groups H {COS[4:]}drop-profiles <d*> interpolate fill-level [ 5 10 ]\n"
    for applied, kmin_kb in (
        ("set apply-groups G", 200),
        ("set apply-groups [ G H ]", 200),
        ("set apply-groups [ H G ]", 500),
        (f"set apply-groups G\n{COS}apply-groups H", 500),
        (f"set apply-groups G\n{COS}drop-profiles dp interpolate fill-level [ 7 10 ]", 700),
    ):
        assert thresholds(running(tmp_path, grouped + other + applied))[0] == kmin_kb
    assert marks_nothing(running(tmp_path, grouped))


def test_junos_in_braces_reads_as_its_set_commands(tmp_path):
    def braces(line):
        *modes, last = re.findall(r"\S+ \[.*\]|\S+", line)[1:]
        return "".join(f"{mode} {{\n" for mode in modes) + f"{last};\n" + "}\n" * len(modes)

    text = "/* two\nlines; */\n" + "".join(map(braces, JUNOS.splitlines()))
    assert thresholds(running(tmp_path, text)) == AS_GIVEN
    with pytest.raises(InputError, match="queue_buffer"):
        running(tmp_path, text, STAR.replace(fabric=star(3)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NXOS.replace("  ", ""), "line 7: the indentation is lost"),
        ("class-of-service {\n drop-profiles {", "never closed"),
        ("- set:\n    qos:\n", "nv config show -o commands"),
        ("nv set interface swp1-99999999 type swp", "over 4,096 ports"),
        (
            json.dumps({"WRED_PROFILE": {"A": {"green_min_threshold": "3"}}}),
            "no WRED_PROFILE marks",
        ),
        ('{"WRED_PROFILE": ', "line 1: not valid JSON"),
        (sonic() + "\n" + sonic(), "one switch's whole configuration"),
        (buffers({"xoff": "much"}), "dump.txt: 'much' is not a whole number"),
    ],
    ids=range(8),
)
def test_what_cannot_be_read_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        running(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "typed"),
    [
        (EOS, "qos profile roce\n   tx-queue 3\n      no random-detect ecn\n"),
        (EOS, f"qos profile roce\n   tx-queue 3\n      no random-detect ecn {MARKING}\n"),
        (EOS, "qos profile roce\n   no tx-queue 3\n"),
        (
            NXOS,
            "policy-map type queuing out\n  class type queuing c-out-8q-q3\n    no random-detect\n",
        ),
    ],
)
def test_no_takes_back_earlier_marking_until_it_is_typed_again(tmp_path, text, typed):
    assert thresholds(running(tmp_path, text + typed))[0] * 1000 > STAR.fabric.buffer_bytes
    assert thresholds(running(tmp_path, text + typed + text)) == [200, 1000, 0.1]


@pytest.mark.parametrize("typed", ["priority-flow-control", "priority-flow-control priority 3"])
def test_no_takes_back_pfc_until_it_is_typed_again(tmp_path, typed):
    text = f"{EOS}qos profile roce\n   no {typed}\n"
    assert not running(tmp_path, text).fabric.classes[0].lossless
    assert running(tmp_path, text + EOS).fabric.classes[0].lossless


def test_of_two_maps_of_a_priority_on_eos_the_later_prevails(tmp_path):
    maps = "qos map cos 1 2 3 4 to traffic-class 2\nqos map cos 3 to traffic-class 3\n"
    assert thresholds(running(tmp_path, maps + EOS)) == [200, 1000, 0.1]
