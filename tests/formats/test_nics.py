"""Each NIC's dump sets that NIC, and what the model lacks is refused."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nic_support import cabled, query, running, saved, timer

import difffabric
from difffabric import InputError, Scenario, Setting, Traffic, ignoring, simulate
from difffabric.control.nic import Nic
from difffabric.engine.build import per_port
from difffabric.fabric import gpu_cluster, leaf_spine
from difffabric.formats.settings import adopt, read_setting, setting_text

pytestmark = pytest.mark.filterwarnings("ignore::difffabric.errors.InputWarning")

LEAVES = Scenario(leaf_spine(2, 2, spines=2, uplink_gbps=400), Traffic.of(0, 3, 1e6))
ROCE_ON_5 = "nv set qos roce\nnv set qos pfc default-global switch-priority 5\n"


def timers(scenario):
    """Of each NIC, in the order of the hosts."""
    fabric = scenario.fabric
    values = per_port(scenario, scenario.setting, True).by_nic(fabric.ports + 1).increase_timer_us
    ports = np.flatnonzero(fabric.is_nic & fabric.marks[np.arange(fabric.ports) ^ 1])
    return values[ports[np.argsort(fabric.port_node[ports])]].tolist()


def prefixed(host, text):
    return [f"{host}: {line}\n" for line in text.splitlines()]


ONE, TWO = timer(100), timer(55)
FORMS = {
    "file names": {"gpu1.txt": ONE, "GPU2.txt": TWO},
    "longer file names": {"nics-gpu1-before.txt": ONE, "gpu2.example.com_mlx5_0.txt": TWO},
    "folders": {"gpu1/nics.txt": ONE, "gpu2/nics.txt": TWO},
    "prompts": {"a.txt": f"root@gpu1:~# mlxconfig\n{ONE}", "gpu3.txt": f"[me@gpu2 ~]$ sudo\n{TWO}"},
    "a session": {"a.txt": f"me@gpu4:~$ ssh gpu1 q\n{ONE}me@gpu4:~$ ssh gpu2 q\n{TWO}"},
    "uname": {"a.txt": f"gpu1.example.com\n{ONE}gpu2.example.com\n{TWO}"},
    "ansible": {"a.txt": f"gpu2 | CHANGED | rc=0 >>\n{TWO}gpu1 | CHANGED | rc=0 >>\n{ONE}"},
    "pdsh": {
        "a.txt": "".join(
            map("".join, zip(prefixed("gpu1", ONE), prefixed("gpu2", TWO), strict=True))
        )
    },
    "sysfs": {"gpu1.txt": ONE, "gpu2.txt": "/sys/class/net/eth2/ecn/roce_rp/rpg_time_reset:55"},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_server_runs_its_own_dump_and_the_others_the_scenarios_value(tmp_path, form):
    scenario = running(cabled(tmp_path), tmp_path, FORMS[form])
    assert timers(scenario) == [100, 55, 300, 300]
    assert "gpu3, gpu4 may hold other values" in scenario.cautions[0]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"gpu2.txt": TWO}, [55] * 4),
        ({"a.txt": TWO, "b.txt": TWO + TWO}, [55] * 4),
        ({"gpu1.txt": TWO, "gpu2.txt": ONE, "gpu3.txt": TWO}, [55, 100, 55, 55]),
        ({"nics.txt": ONE, "gpu2.txt": TWO}, [100, 55, 100, 100]),
        ({"a.txt": ONE, "b.txt": "eth0/ecn/roce_rp/rpg_time_reset:55"}, [55] * 4),
        ({"a.txt": TWO + timer(100, "mlx5_4", ROCE_CC_ALGORITHM_P1=1)}, [55] * 4),
        ({"a.txt": timer(55, RPG_TIME_RESET_P2=100)}, [55] * 4),
    ],
    ids=["one", "agreeing", "commonest", "unnamed", "live", "uncabled card", "uncabled port"],
)
def test_what_a_nic_with_no_dump_of_its_own_runs(tmp_path, files, expected):
    assert timers(running(cabled(tmp_path), tmp_path, files)) == expected


def test_each_nic_of_a_server_runs_its_own_dump(tmp_path):
    rails = cabled(tmp_path, ("mlx5_0", "mlx5_1"), ("a", "b"))
    assert timers(running(rails, tmp_path, timer(55, "mlx5_1") + ONE)) == [100, 55, 100, 55]
    both = [timer(100, device, RPG_TIME_RESET_P2=55) for device in ("mlx5_0", "mlx5_1")]
    assert timers(running(rails, tmp_path, "".join(both))) == [100, 55, 100, 55]
    built = Scenario(gpu_cluster(2), Traffic.of(0, 8, 1))
    text = "".join(timer(10 + i, f"mlx5_{2 * i}") for i in range(8))
    assert timers(running(built, tmp_path, text)) == [*range(10, 18)] * 2
    with pytest.raises(InputError, match="nothing says which"):  # one of the nine is not cabled
        running(built, tmp_path, text + timer(55, "mlx5_1"))


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": ONE, "b.txt": TWO},
        {"a.txt": ONE + TWO},
        {"a.txt": f"me@elsewhere:~$ q\n{ONE}", "b.txt": TWO},
        {"a.txt": "RPG_TIME_RESET_P1 100\nRPG_TIME_RESET_P2 55"},
    ],
)
def test_dumps_that_differ_and_cannot_be_placed_are_refused(tmp_path, files):
    scenario = cabled(tmp_path, ["eth1"])
    with pytest.raises(InputError, match=r"nothing says which .* --ignore RPG_TIME_RESET"):
        running(scenario, tmp_path, files)
    with ignoring("RPG_TIME_RESET"):
        assert timers(running(scenario, tmp_path, files)) == [300] * 4


def test_a_later_dump_replaces_only_its_own_nic(tmp_path):
    first = running(cabled(tmp_path), tmp_path, {"nics.txt": ONE})
    assert timers(running(first, tmp_path, {"again.txt": TWO})) == [55] * 4
    assert timers(running(first, tmp_path, {"gpu2.txt": TWO})) == [100, 55, 100, 100]


@settings(max_examples=15)
@given(st.lists(st.sampled_from([55, 100, 300]), min_size=2, max_size=4), st.randoms())
def test_the_order_of_dumps_and_of_their_rows_changes_nothing(tmp_path_factory, values, random):
    folder = tmp_path_factory.mktemp("order")
    scenario, found = cabled(folder), []
    for _ in range(2):
        files = {}
        for i, us in enumerate(values):
            rows = [("RPG_TIME_RESET_P1", us), ("ROCE_CC_PRIO_MASK_P1", 255 * (us != 55))]
            files[f"gpu{i + 1}.txt"] = query(**dict(random.sample(rows, 2)))
        read = adopt(scenario, random.sample(saved(folder, files), len(files)))
        found.append((timers(read), read.nic, read.cautions))
    assert found[0] == found[1] and found[0][0][: len(values)] == values


def test_a_setting_by_nic_is_written_and_read_back(tmp_path):
    plain = cabled(tmp_path)
    setting = running(plain, tmp_path, FORMS["file names"]).setting
    (path,) = saved(tmp_path, {"setting.toml": setting_text(setting)})
    assert timers(adopt(plain, path)) == [100, 55, 300, 300]
    one = running(adopt(plain, path), tmp_path, {"a.toml": "increase_timer_us = {GPU4 = 70}"})
    assert timers(one) == [100, 55, 300, 70]
    assert timers(plain.replace(setting=setting.replace(increase_timer_us=300))) == [300] * 4
    with pytest.raises(InputError, match="unknown NIC 'gpu9'"):
        running(plain, tmp_path, {"a.toml": "ai_mbps = {gpu9 = 70}"})


def test_one_threshold_laid_over_others_keeps_its_meaning_and_theirs(tmp_path):
    fixed = {"kmin_kb": {"100G": 200, "400G": 200}, "kmax_kb": {"100G": 900, "400G": 900}}
    by_speed = LEAVES.setting.overlaid(fixed, LEAVES)
    values = by_speed.overlaid({"kmin_kb": 100}, LEAVES).to_dict()
    assert (values["kmin_kb"], values["kmax_kb"]) == ({"100G": 100, "400G": 400}, fixed["kmax_kb"])
    (path,) = saved(tmp_path, {"a.toml": "kmin_kb = {400G = 500}"})
    values = read_setting(path, LEAVES).to_dict()
    assert values["kmin_kb"] == {"100G": 400, "400G": 500}
    assert values["kmax_kb"] == {"100G": 1600, "400G": 6400}


@pytest.mark.parametrize(
    ("files", "senders", "receivers"),
    [
        (timer(300, ROCE_CC_PRIO_MASK_P1=0), ("*",), ()),
        (timer(300, ROCE_CC_PRIO_MASK_P1=247, ROCE_CC_ALGORITHM_P1=1), ("*",), ()),
        (timer(300, ROCE_CC_PRIO_MASK_P1=8), (), ()),
        ("roce_rp/enable/3:0\nroce_np/enable/3:1", ("*",), ()),
        ("roce_rp/enable/0:0\nroce_np/enable/3:0", (), ("*",)),
        ({"a.txt": query(ROCE_CC_PRIO_MASK_P1=0), "b.txt": "roce_rp/enable/3:1"}, (), ()),
        (
            {"a.txt": query(ROCE_CC_PRIO_MASK_P1=255), "gpu2.txt": query(ROCE_CC_PRIO_MASK_P1=0)},
            ("gpu2",),
            (),
        ),
        ({"a.txt": query(ROCE_CC_PRIO_MASK_P1=32), "switch.txt": ROCE_ON_5}, (), ()),
        ({"switch.txt": ROCE_ON_5, "a.txt": query(ROCE_CC_PRIO_MASK_P1=8)}, ("*",), ()),
    ],
)
def test_dcqcn_is_off_where_a_dump_has_it_off_for_roces_priority(
    tmp_path, files, senders, receivers
):
    nic = running(cabled(tmp_path), tmp_path, files).nic
    assert (nic.ignore_cnps, nic.send_no_cnps) == (senders, receivers)


@pytest.mark.slow
def test_a_fabric_with_dcqcn_off_runs_on_pfc_alone(tmp_path):
    incast = difffabric.load("incast")
    off = simulate(running(incast, tmp_path, query(ROCE_CC_PRIO_MASK_P1=0)), pad=True)
    unmarked = simulate(incast, "pfc-only", pad=True)
    assert off.paused_us == pytest.approx(float(unmarked.paused_us), rel=1e-3)


@pytest.mark.parametrize(
    ("rows", "passes"),
    [
        ({"CNP_802P_PRIO_P1": 3, "CNP_DSCP_P1": 26}, False),
        ({"CNP_DSCP_P1": 24}, False),
        ({"CNP_DSCP_P1": 48, "CNP_DSCP_MODE_P1": "RX_PACKET(2)"}, False),
        ({"CNP_802P_PRIO_P1": 6, "CNP_DSCP_P1": 48}, True),
        ({"np_cnp_dscp": 48, "np_cnp_prio_mode": 1, "np_cnp_prio": 0}, True),
        ({"np_cnp_dscp": 26, "np_cnp_prio": 3}, False),
    ],
)
def test_cnps_in_the_datas_class_wait_in_its_queues(tmp_path, rows, passes):
    assert running(LEAVES, tmp_path, query(**rows)).nic.cnps_pass_queues == passes


@pytest.mark.parametrize(
    "row",
    [
        "ROCE_CC_ALGORITHM_P1 QCN(1)",
        "ROCE_CC_SHAPER_COALESCE_P1 DEST_IP(1)",
        "ROCE_CC_LEGACY_DCQCN False(0)",
        "ROCE_CC_LEGACY_DCQCN_SW True(1)",
        "ROCE_CC_DCQCN_COMPATIBILITY_MODE GEN5(1)",
        "USER_PROGRAMMABLE_CC True(1)",
        "RPG_MAX_RATE_P1 40000",
        "CLAMP_TGT_RATE_AFTER_TIME_INC_P1 False(0)",
        "rp_clamp_tgt_rate_ati 0",
        "CNP_802P_PRIO_P1 3\nCNP_DSCP_P1 48",
        "ROCE_ADAPTIVE_ROUTING_EN True(1)",
    ],
)
def test_a_row_that_the_model_lacks_is_refused_until_it_is_ignored(tmp_path, row):
    scenario = LEAVES.replace(traffic=Traffic.of([0, 0], [3, 3], 1e6, queue_pair=[0, 1]))
    name, text = row.split()[0].removesuffix("_P1"), f"{row}\nRPG_AI_RATE_P1 40"
    with pytest.raises(InputError, match=f"{name} .* --ignore {name} "):
        running(scenario, tmp_path, text)
    with ignoring(name):
        read = running(scenario, tmp_path, text)
    assert read.setting.ai_mbps == 40 and name in read.cautions[0]
    running(read, tmp_path, {"host1.txt": "RPG_AI_RATE_P1 50"})


@pytest.mark.parametrize(
    "row",
    [
        "ROCE_CC_SHAPER_COALESCE_P1 DEST_IP(1)",  # the traffic has one queue pair
        "RPG_MAX_RATE_P1 100000",
        "CLAMP_TGT_RATE_AFTER_TIME_INC_P1 False(0)\nCLAMP_TGT_RATE_P1 True(1)",
        "USER_PROGRAMMABLE_CC True(1)\nROCE_CC_LEGACY_DCQCN True(1)",
        "ROCE_CC_ALGORITHM_P2 QCN(1)\nLINK_TYPE_P2 IB(1)",
        "ROCE_ADAPTIVE_ROUTING_EN False(0)",
    ],
)
def test_a_row_that_cannot_bear_on_the_run_is_passed_over(tmp_path, row):
    read = running(LEAVES, tmp_path, f"{row}\nRPG_AI_RATE_P1 40")
    assert (read.cautions, read.nic, read.fabric) == ((), LEAVES.nic, LEAVES.fabric)


@pytest.mark.parametrize(
    ("switch", "nic", "routing"), [("on", 1, "adaptive"), ("on", 0, "ecmp"), ("off", 1, "ecmp")]
)
def test_routing_is_adaptive_where_both_switches_and_nics_have_it_on(
    tmp_path, switch, nic, routing
):
    lines = ("router adaptive-routing enable", "interface swp3-4 router adaptive-routing enable")
    files = {
        "nics.txt": timer(300, ROCE_ADAPTIVE_ROUTING_EN=nic),
        "switch.txt": "nv set qos roce\n" + "".join(f"nv set {each} {switch}\n" for each in lines),
    }
    assert running(LEAVES, tmp_path, files).fabric.routing == routing


@pytest.mark.parametrize("name", ["connectx-7", "ConnectX-6 Dx", "cx8", "connectx4", "BlueField-3"])
def test_a_newer_connectx_has_the_connectx_profile(name):
    assert Nic.named(name).name == "connectx"


def test_the_nic_of_2015_is_only_given_to_those_who_name_it():
    assert Nic.named("ConnectX-3 Pro").name == "connectx-3"
    with pytest.raises(InputError, match=r"connectx(?!-3)"):
        Nic.named("conectx-7")


def test_values_by_nic_need_one_for_the_others():
    with pytest.raises(InputError, match="no value for 'other NICs'"):
        Setting.from_dict({"ai_mbps": {"gpu1": 5}})


def test_a_dump_of_the_next_boot_alone_is_a_caution(tmp_path):
    (said,) = running(LEAVES, tmp_path, "Configurations:    Next Boot\nRPG_AI_RATE_P1 5\n").cautions
    assert "only Next Boot" in said


def test_a_value_that_is_set_by_its_name_is_read(tmp_path):
    with pytest.raises(InputError, match="selects QCN"):
        running(cabled(tmp_path), tmp_path, "mlxconfig -d mlx5_0 set ROCE_CC_ALGORITHM_P1=QCN")


def test_mstconfigs_command_names_the_nic_of_the_rows_below_it(tmp_path):
    text = "mstconfig -d mlx5_{} q | grep RPG\n    RPG_TIME_RESET_P1  {}\n"
    scenario = cabled(tmp_path, ("mlx5_0", "mlx5_1"), ("gpu1",))
    scenario = running(scenario, tmp_path, text.format(0, 300) + text.format(1, 55))
    assert scenario.setting.own_values("increase_timer_us") == {"gpu1/mlx5_1": 55}


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_dump_saved_on_windows_is_read(tmp_path, encoding):
    (tmp_path / "nics.txt").write_text(f"Salle réseau\n{timer(55)}", encoding, newline="\r\n")
    assert adopt(cabled(tmp_path), tmp_path / "nics.txt").setting.increase_timer_us == 55


def test_mlxconfigs_json_is_read(tmp_path):
    rows = {
        "RPG_AI_RATE_P1": {"current_value": 40, "default_value": 5, "next_value": 7},
        "CLAMP_TGT_RATE_P1": {"current_value": "True(1)", "next_value": "True(1)"},
        "ROCE_CC_CNP_MODERATION_P1": {"current_value": "PER_PORT(1)", "next_value": "PER_PORT(1)"},
    }
    scenario = running(LEAVES, tmp_path, json.dumps({"Device #1": {"tlv_configuration": rows}}))
    assert (scenario.setting.ai_mbps, scenario.setting.clamp_target) == (40, 1)
    assert (scenario.nic.cnp_gap, scenario.cautions) == ("port", ())


def test_a_dump_that_is_given_twice_is_one_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(adopt(LEAVES, [*saved(tmp_path, {"nics.txt": ONE}), "nics.txt"]).sources) == 1
