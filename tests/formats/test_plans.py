"""A NIC's plan changes what was asked for and nothing else, as a real shell runs it."""

import os
import re
import subprocess

import device_models as models
import pytest
from cli_support import run
from hypothesis import given, settings
from hypothesis import strategies as st
from nic_support import cabled, query, running, saved, timer

from difffabric import InputError, Scenario, Traffic, ignoring
from difffabric.errors import InputWarning
from difffabric.fabric import gpu_cluster, star
from difffabric.formats.devices.connectx.reading import PLACES
from difffabric.formats.exports import Target, export
from difffabric.formats.settings import setting_text

pytestmark = pytest.mark.filterwarnings("ignore::difffabric.errors.InputWarning")

STAR = Scenario(star(3), Traffic.of(0, 1, 1))
EIGHT = Scenario(gpu_cluster(2), Traffic.of(0, 8, 1))
TWO_PORTS = {"RPG_TIME_RESET_P1": 300, "RPG_TIME_RESET_P2": 300}


def written(text):
    """What each device is given."""
    return {words[3]: words[5:] for words in map(str.split, models.commands(text))}


def timer_plan(scenario, to="mlxconfig", **target):
    return export(scenario, scenario.setting.replace(increase_timer_us=120), to, Target(**target))


def shell(folder, script, status=0):
    """Runs it beside an mlxconfig that only prints its arguments, and a /sys of its own."""
    mock = folder / "bin" / "mlxconfig"
    mock.parent.mkdir(exist_ok=True)
    mock.write_text(f"#!/bin/sh\nprintf '%s\\n' \"$@\"\nexit {status}\n")
    mock.chmod(0o755)
    script = script.replace("/sys/", f"{folder}/sys/")
    env = {"PATH": f"{mock.parent}:{os.environ['PATH']}"}
    return subprocess.run(
        ["sh", "-c", script], cwd=folder, env=env, capture_output=True, check=False
    )


def exported(folder, setting, *dumps):
    text = 'format_version = 2\n[fabric]\ncabling = "cables.csv"\n'
    text += '[[traffic]]\nkind = "incast"\nsize = "1 MB"'
    cluster, new = saved(folder, {"cluster.toml": text, "new.toml": setting})
    current = [word for dump in dumps for word in ("--current", dump)]
    texts = run("export", cluster, "--setting", new, *current, "--to", "mlxconfig", "--json").json
    return {
        name: written(text) for name, text in (texts["files"] | texts["way_back_files"]).items()
    }


def test_a_plan_changes_only_the_knobs_that_were_asked_for(tmp_path):
    cabled(tmp_path)
    dumps = {"a.txt": timer(300, RPG_AI_RATE_P1=5), "b.txt": timer(55, RPG_AI_RATE_P1=7)}
    assert exported(tmp_path, "ai_mbps = 500", *saved(tmp_path, dumps)) == {
        "mlxconfig-a.sh": {"mlx5_0": ["RPG_AI_RATE_P1=500"]},
        "mlxconfig-b.sh": {"mlx5_0": ["RPG_AI_RATE_P1=500"]},
        "way-back-mlxconfig-a.sh": {"mlx5_0": ["RPG_AI_RATE_P1=5"]},
        "way-back-mlxconfig-b.sh": {"mlx5_0": ["RPG_AI_RATE_P1=7"]},
    }


def test_a_knob_that_is_asked_for_is_written_though_it_was_taken_to_hold(tmp_path):
    cabled(tmp_path)
    assert exported(tmp_path, "ai_mbps = 5") == {"mlxconfig.sh": {"mlx5_0": ["RPG_AI_RATE_P1=5"]}}


def test_a_whole_setting_asks_for_what_differs_from_the_current_one(tmp_path):
    files = {"gpu1.txt": timer(100, RPG_AI_RATE_P1=5), "gpu2.txt": timer(55, RPG_AI_RATE_P1=5)}
    tuned = running(cabled(tmp_path), tmp_path, files).setting.replace(ai_mbps=40)
    plans = exported(tmp_path, setting_text(tuned), *saved(tmp_path, files))
    for server in ("gpu1", "gpu2", "others"):
        assert plans[f"mlxconfig-{server}.sh"] == {"mlx5_0": ["RPG_AI_RATE_P1=40"]}
    assert "way-back-mlxconfig-others.sh" not in plans


def test_a_value_for_one_nic_changes_that_nic_alone(tmp_path):
    cabled(tmp_path)
    assert exported(tmp_path, "ai_mbps = {gpu2 = 40}") == {
        "mlxconfig-gpu1.sh": {},
        "mlxconfig-gpu2.sh": {"mlx5_0": ["RPG_AI_RATE_P1=40"]},
    }


@settings(max_examples=15)
@given(
    st.lists(st.integers(1, 4), min_size=8, max_size=8),
    st.sampled_from([{"ai_mbps": 2}, {"increase_timer_us": 3, "ai_mbps": 9}]),
    st.sampled_from(["mlxconfig", "sysfs"]),
)
def test_a_plan_and_then_its_way_back_restore_every_server(tmp_path_factory, values, change, to):
    def key(nic, name):
        path = f"/sys/class/net/{nic}/ecn/roce_rp/{name}"
        return path if to == "sysfs" else (nic, f"{name.upper()}_P1")

    folder, draws = tmp_path_factory.mktemp("back"), iter(values)
    nics = ("mlx5_0", "mlx5_1") if to == "mlxconfig" else ("eth0", "eth1")
    knobs = {"rpg_time_reset": "increase_timer_us", "rpg_ai_rate": "ai_mbps"}
    held = {key(nic, name): knob for nic in nics for name, knob in knobs.items()}
    servers = {name: models.Nics({k: next(draws) for k in held}) for name in ("gpu1", "gpu2")}
    files = {f"{name}.txt": server.text() for name, server in servers.items()}
    scenario = running(cabled(folder, nics, servers), folder, files)
    plan = export(scenario, scenario.setting.replace(**change), to)
    for name, server in servers.items():
        original = dict(server.state)
        server.run({"": plan.files[f"{to}-{name}.sh"]})
        assert server.state == {k: change.get(held[k], value) for k, value in original.items()}
        server.run({"": plan.way_back[f"way-back-{to}-{name}.sh"]})
        assert server.state == original


PIECES = [
    "a",
    " ",
    "'",
    '"',
    "\\",
    "$(touch ran)",
    "`touch ran`",
    ";",
    ">ran",
    "*",
    "#",
    "{json}",
    "é",
]


@settings(max_examples=20)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join))
def test_any_name_survives_a_plan_as_text(tmp_path_factory, name):
    folder = tmp_path_factory.mktemp("names")
    scenario = running(STAR, folder, {f"{name}\n.toml": "increase_timer_us = 300"})
    file = folder / "sys/class/net" / name / "ecn/roce_rp/rpg_time_reset"
    file.parent.mkdir(parents=True)
    by_tool, in_files = (
        timer_plan(scenario, to, devices=[name], interfaces=[name]) for to in ("mlxconfig", "sysfs")
    )
    for text, value in (("text", 120), ("way_back_text", 300)):
        arguments = shell(folder, getattr(by_tool, text)).stdout.decode().splitlines()
        assert arguments == ["-y", "-d", name, "set", f"RPG_TIME_RESET_P1={value}"]
        assert shell(folder, getattr(in_files, text)).returncode == 0
        assert file.read_text() == f"{value}\n"
    for plan in (by_tool, in_files):
        steps = "\n".join(re.findall(r"(?m)^     (.*)", plan.steps))
        assert name in shell(folder, steps).stdout.decode()
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("name", ["-y", "a\nb", "../b"])
def test_a_name_that_a_command_would_act_on_is_refused(name):
    with pytest.raises(InputError, match=re.escape(repr(name)[1:-1])):
        timer_plan(STAR, "sysfs" if "/" in name else "mlxconfig", devices=[name], interfaces=[name])


def test_a_script_stops_at_its_first_failure(tmp_path):
    ran = shell(tmp_path, timer_plan(STAR, devices=["a", "b"]).text, status=3)
    assert ran.returncode == 3 and "b" not in ran.stdout.decode().split()


def test_no_step_replaces_a_file(tmp_path):
    plan = timer_plan(running(STAR, tmp_path, timer(300)))
    before, after = re.findall(r"(?m)^ +(.* > .*)", plan.steps)
    shell(tmp_path, f"date() {{ echo now; }}\n{before}\n{after}")
    saves = sorted(tmp_path.glob("nics-*"))
    assert len(saves) == 2 and (tmp_path / "nics.txt").read_text() == timer(300)
    saves[0].write_text("kept")
    shell(tmp_path, f"date() {{ echo now; }}\n{before}\n{after}")
    assert saves[0].read_text() == "kept"


@pytest.mark.parametrize(
    ("nic", "dump", "target", "expected"),
    [
        ("mlx5_0", "", {}, ("mlx5_0", 1)),
        ("mlx5_0", query(**TWO_PORTS), {}, ("mlx5_0", 1)),
        ("mlx5_1", "", {"ports": [2]}, ("mlx5_1", 2)),
        ("mlx5_1", timer(300, "mlx5_1"), {}, ("mlx5_1", 1)),
        ("mlx5_1", query(**TWO_PORTS) + query("mlx5_1", **TWO_PORTS), {}, ("mlx5_1", 2)),
        ("ens1f1np1", query("19:00.0", **TWO_PORTS), {}, ("19:00.0", 2)),
        ("eth1", "", {"devices": ["19:00.1"]}, ("19:00.1", 2)),
    ],
)
def test_a_plan_sets_the_port_that_the_cabled_device_is(tmp_path, nic, dump, target, expected):
    plan = timer_plan(running(cabled(tmp_path, [nic]), tmp_path, dump or {}), **target)
    assert written(plan.text) == {expected[0]: [f"RPG_TIME_RESET_P{expected[1]}=120"]}


@pytest.mark.parametrize(
    ("nic", "dump"),
    [("mlx5_1", ""), ("mlx5_1", query("mlx5_1", **TWO_PORTS)), ("mlx5_bond_0", ""), ("ens1f1", "")],
)
def test_a_port_that_would_be_a_guess_is_asked_for(tmp_path, nic, dump):
    with pytest.raises(InputError, match="--port"):
        timer_plan(running(cabled(tmp_path, [nic]), tmp_path, dump or {}))


@pytest.mark.parametrize("to", ["mlxconfig", "sysfs"])
@pytest.mark.parametrize("nic", ["bnxt_re0", "irdma1", "ionic_0", "mlx4_0"])
def test_no_plan_is_written_for_another_makers_nic(tmp_path, nic, to):
    scenario = cabled(tmp_path, [nic])
    for each, given_ in ((scenario, []), (scenario, ["mlx5_0"]), (STAR, [nic])):
        with ignoring(nic), pytest.raises(InputError, match=f"for a ConnectX, and {nic}"):
            timer_plan(each, to, devices=given_, interfaces=given_)


def test_other_makers_nics_beside_a_connectx_can_be_left_out(tmp_path):
    scenario = cabled(tmp_path, ["bnxt_re0", "mlx5_0"])
    with pytest.raises(InputError, match="--ignore bnxt_re0"):
        timer_plan(scenario)
    with ignoring("bnxt_re0"):
        assert list(written(timer_plan(scenario).text)) == ["mlx5_0"]


@pytest.mark.parametrize(
    ("change", "to", "message"),
    [
        ({"rpg_byte_reset": 156_250}, "mlxconfig", "32,767, the limit of RPG_BYTE_RESET"),
        ({"rpg_byte_reset": 32_768}, "sysfs", "32,767, the limit of RPG_BYTE_RESET"),
        ({"hai_mbps": 200_000}, "mlxconfig", "131,071, the limit of RPG_HAI_RATE"),
        ({"rate_to_set_on_first_cnp": 2e5}, "mlxconfig", "131,071"),
        ({"min_time_between_cnps": 5000}, "sysfs", "from 0 to 4,095"),
        ({"window": 1}, "mlxconfig", "--ignore window"),
    ],
)
def test_what_a_card_cannot_hold_is_refused(change, to, message):
    with pytest.raises(InputError, match=message):
        export(STAR, STAR.setting.replace(**change), to)


def test_a_card_whose_dump_shows_wide_fields_takes_more(tmp_path):
    scenario = running(STAR, tmp_path, query(RPG_HAI_RATE_P1=200_000))
    plan = export(scenario, scenario.setting.replace(rpg_byte_reset=156_250), "mlxconfig")
    assert written(plan.text) == {"mlx5_0": ["RPG_BYTE_RESET_P1=156250"]}


def test_a_debugfs_dump_gets_a_plan_for_its_own_files(tmp_path):
    file = "/sys/kernel/debug/mlx5/0000:08:00.0/cc_params/rp_time_reset"
    plan = timer_plan(running(cabled(tmp_path, ["eth0"]), tmp_path, f"{file}:300"), "sysfs")
    assert models.commands(plan.text) == [f"echo 120 > {file}"]
    assert models.commands(plan.way_back_text) == [f"echo 300 > {file}"]
    assert file in plan.steps and "/sys/class" not in plan.steps
    with pytest.raises(InputError, match="debugfs, and does not say of which device"):
        timer_plan(running(STAR, tmp_path, "rp_time_reset:300"), "sysfs")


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
        scenario = running(EIGHT, tmp_path, nics.text())
    plan = export(scenario, scenario.setting.replace(increase_timer_us=55), to)
    nics.run(plan.files)
    assert nics.state == {key: value and 55 for key, value in original.items()}
    nics.run(plan.way_back)
    assert nics.state == original


def test_one_nics_dump_is_no_way_back_for_the_other_seven(tmp_path):
    scenario = running(
        EIGHT, tmp_path, "Device: mlx5_0\nRPG_AI_RATE_P1 5 7 7\nRPG_AI_RATE_P2 5 9 9"
    )
    plan = export(scenario, scenario.setting.replace(ai_mbps=40), "mlxconfig", Target(ports=[2]))
    assert plan.text.count("RPG_AI_RATE_P2=40") == 8
    assert [line.split() for line in models.commands(plan.way_back_text)] == [
        ["mlxconfig", "-y", "-d", "mlx5_0", "set", "RPG_AI_RATE_P2=9"]
    ]
    assert plan.way_back_text.count("NOT RESTORED") == 7


def test_what_waits_for_the_next_boot_does_not_come_in_with_the_change(tmp_path):
    scenario = running(STAR, tmp_path, "RPG_AI_RATE_P1 5 7 900\nRPG_TIME_RESET_P1 300 300 300")
    plan = export(scenario, scenario.setting.replace(increase_timer_us=55), "mlxconfig")
    (command,) = models.commands(plan.text)
    assert command.split()[5:] == ["RPG_AI_RATE_P1=7", "RPG_TIME_RESET_P1=55"]
    assert not models.commands(export(scenario, scenario.setting, "mlxconfig").text)


def test_a_dump_that_fits_no_nic_of_the_plan_is_a_warning(tmp_path):
    scenario = running(EIGHT, tmp_path, "Device: /dev/mst/mt4125_pciconf0\nRPG_AI_RATE_P1 5 7 7")
    with pytest.warns(InputWarning, match="nics.txt shows none of them"):
        plan = export(scenario, scenario.setting.replace(ai_mbps=40), "mlxconfig")
    assert not plan.way_back and plan.text.count("RPG_") == plan.text.count("RPG_AI_RATE") == 8


def test_a_repeated_interface_is_in_the_plan_each_time():
    text = run("export", "incast", "--to", "sysfs", "--interface", "a", "--interface", "b").out
    assert text.count("/net/a/") == text.count("/net/b/") > 0


@pytest.mark.parametrize("to", ["mlxconfig", "sysfs"])
def test_with_no_dump_there_is_no_way_back_but_how_to_save(to):
    plan = timer_plan(STAR, to)
    assert not plan.way_back and "Save that first" in plan.way_back_text
    assert not models.commands(plan.way_back_text)
