"""A plan, run on a model of each switch: it gives what was asked, and its way back the original."""

import copy
import json
import re
import shlex
import subprocess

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
    STAR,
    SWITCHES,
    at_switch,
    cabled,
    commands,
    running,
    running_all,
    sonic,
    thresholds,
    with_kmin,
)

from difffabric import InputError, ignoring
from difffabric.control.knobs import THRESHOLDS
from difffabric.errors import InputWarning
from difffabric.fabric import star
from difffabric.formats.exports import Target, export

pytestmark = pytest.mark.filterwarnings("ignore::difffabric.errors.InputWarning")

NEW = {"kmin_kb": 400, "kmax_kb": 1600, "pmax": 0.2}
DEVICES = ("leaf0", "leaf1", "spine0")


def plan_for(scenario, system, knobs=NEW, **target):
    setting = scenario.setting.overlaid(knobs, scenario)
    return export(scenario, setting, system, Target(knobs=set(knobs), **target))


def of(name, files):
    return {file: text for file, text in files.items() if name in file}


def changed(folder, system, text, scenario=STAR, knobs=NEW):
    """The switch after the plan, whose way back is tried too."""
    switch, plan = (
        SWITCHES[system][2](text),
        plan_for(running(folder, text, scenario), system, knobs),
    )
    original, own = copy.deepcopy(switch.state), "leaf0" * (scenario.fabric.interfaces != ())
    switch.run(of(own, plan.files))
    after = switch.text()
    switch.run(of(own, plan.way_back))
    assert switch.state == original
    return after


ASKED = st.fixed_dictionaries(
    {},
    optional={
        "kmin_kb": st.sampled_from([100, 200]),
        "kmax_kb": st.sampled_from([1000, 2000]),
        "pmax": st.sampled_from([0.1, 0.35, 1]),
    },
)


@pytest.mark.parametrize("system", SWITCHES)
@settings(max_examples=6, derandomize=True)
@given(st.lists(ASKED, min_size=2, max_size=2))
def test_each_switch_gets_only_what_was_asked_and_comes_back(tmp_path_factory, system, asks):
    (_, spelling, model), folder = SWITCHES[system], tmp_path_factory.getbasetemp()
    switches = {
        name: model(with_kmin(system, kb, name))
        for name, kb in zip(DEVICES, (100, 300, 700), strict=True)
    }

    def now():
        texts = {name: switch.text() for name, switch in switches.items()}
        return running_all(folder, texts, cabled(spelling))

    undo = []
    for asked in asks:  # the second change meets what the first has left
        before = now()
        plan = plan_for(before, system, asked)
        for name, switch in switches.items():
            undo.append((switch, copy.deepcopy(switch.state), of(name, plan.way_back)))
            switch.run(of(name, plan.files))
        after = now()
        for name, speeds in zip(DEVICES, ([1, 1, 4], [1, 1, 4], [4, 4]), strict=True):
            for knob in THRESHOLDS:
                scaled = [asked.get(knob, 0) * (1 if knob == "pmax" else each) for each in speeds]
                expected = scaled if knob in asked else at_switch(before, name, knob)
                assert at_switch(after, name, knob) == pytest.approx(expected)
        again = plan_for(after, system, asked).files
        assert all("Nothing to change" in text for n, text in again.items() if ".json" not in n)
    for switch, state, way_back in reversed(undo):
        switch.run(way_back)
        assert switch.state == state


@pytest.mark.parametrize("system", SWITCHES)
def test_a_change_of_the_nics_alone_leaves_a_switch_as_it_is(tmp_path, system):
    plan = plan_for(running(tmp_path, SWITCHES[system][0]), system, {"ai_mbps": 77})
    for files in (plan.files, plan.way_back, plan_for(STAR, system, {"ai_mbps": 77}).files):
        script = list(files.values())[-1]
        assert "Nothing to change" in script and not commands(script, script[0])
    assert "should mark from about 200,000 B to 1,000,000 B, up to 10%" in plan.steps


def test_a_threshold_that_is_kept_keeps_its_words(tmp_path):
    after = changed(tmp_path, "eos", EOS, knobs={"pmax": 0.3})
    assert f"{MARKING} max-mark-probability 30 weight 0" in after
    with pytest.raises(InputError, match="above kmax_kb"):
        plan_for(running(tmp_path, EOS), "eos", {"kmin_kb": 1200})


def test_a_port_that_is_not_cabled_changes_only_as_the_cabled_do(tmp_path):
    text = f"{EOS}interface Ethernet9\n   service-profile roce\n   tx-queue 3\n"
    text += f"      random-detect ecn {MARKING} max-mark-probability 77\n"
    scenario = running(tmp_path, text, cabled("Et{}"))
    assert "Nothing to change" in export(scenario, scenario.setting, "eos").files["eos-leaf0.cfg"]


def test_the_way_back_on_eos_does_not_reopen_the_changes_session(tmp_path):
    plan = plan_for(running(tmp_path, EOS), "eos")
    there, back = (commands(each, "!")[0] for each in (plan.text, plan.way_back_text))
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
    text, spelling, _ = SWITCHES[system]
    assert lossy in changed(tmp_path, system, text, cabled(spelling))


@pytest.mark.parametrize(
    ("system", "text"),
    [
        ("sonic", sonic().replace('"wred_profile": "ALL"', '"scheduler": "wrr"')),
        ("sonic", sonic().replace("ecn_all", "ecn_red")),
        (
            "cumulus",
            f"{CUMULUS}{CUMULUS.splitlines()[-1].replace('probability 10', 'ecn disable')}",
        ),
        ("eos", re.sub(".*random-detect.*\n", "", EOS)),
        ("nxos", re.sub(".*random-detect.*\n", "", NXOS)),
        ("junos", re.sub(".*schedulers s.*\n", "", JUNOS)),
    ],
    ids=range(6),
)
def test_a_switch_with_pfc_alone_gets_marking_and_a_way_back(tmp_path, system, text):
    after = changed(tmp_path, system, text)
    assert thresholds(running(tmp_path, after)) == [*NEW.values()]
    assert '"true"' not in after and "interface Ethernet1\n  tx-queue" not in after


def test_sonics_new_profile_is_the_old_one_with_only_its_marking_changed(tmp_path):
    marks = {"ecn_green_min_threshold": "1", "ecn_green_max_threshold": "9"}
    old = PROFILE | {"wred_green_enable": "false", "green_drop_probability": "3"} | marks
    after = json.loads(changed(tmp_path, "sonic", sonic(WRED_PROFILE={"ALL": old})))
    assert after["WRED_PROFILE"][after["QUEUE"]["Ethernet1|3"]["wred_profile"]] == old | {
        "ecn_green_min_threshold": "400000",
        "ecn_green_max_threshold": "1600000",
        "ecn_green_mark_probability": "20",
    }


def test_no_plan_turns_a_queue_that_drops_into_one_that_marks(tmp_path):
    with ignoring("random-detect"), pytest.raises(InputError, match="would change what it drops"):
        plan_for(running(tmp_path, NXOS.replace(" ecn", "")), "nxos")


def test_a_port_channels_policy_is_the_one_that_changes(tmp_path):
    text = f"{NXOS}interface port-channel1\n  service-policy type queuing output bond\n"
    text = text.replace("mtu 9216", "channel-group 1 mode active")
    text += "policy-map type queuing bond\n  class type queuing c-out-8q-q3\n"
    text += f"    random-detect {MARKING} drop-probability 7 weight 0 ecn\n"
    plan = plan_for(running(tmp_path, text), "nxos").text
    assert "queuing bond" in plan and "queuing out" not in plan


def test_junos_keeps_its_own_loss_priorities(tmp_path):
    text = JUNOS.replace("loss-priority any", "loss-priority low")
    text += "set class-of-service schedulers s drop-profile-map loss-priority high protocol any "
    after = changed(tmp_path, "junos", text + "drop-profile other\n")
    assert "loss-priority any" not in after and after.count("drop-profile other") == 2


def test_the_way_back_on_junos_uncovers_a_groups_statement_again(tmp_path):
    text = re.sub(r"set (class-of-service sched)", r"set groups G \1", JUNOS) + "set apply-groups G"
    assert thresholds(running(tmp_path, changed(tmp_path, "junos", text))) == [*NEW.values()]


@pytest.mark.parametrize(
    ("system", "name", "ignored"),
    [
        ("sonic", "sonic_config_db.json", ()),
        ("sonic", "sonic_config_db_brackets.json", ()),
        ("eos", "eos_qos.cfg", ("lossy", "shape")),
        ("nxos", "nxos_qos.cfg", ()),
    ],
)
def test_a_real_configuration_changes_and_comes_back(samples, tmp_path, system, name, ignored):
    fabric = star(3, gbps=40 if name == "sonic_config_db.json" else 100)
    scenario, text = STAR.replace(fabric=fabric), (samples / "devices" / name).read_text()
    with ignoring(*ignored):
        after = changed(tmp_path, system, text, scenario)
        assert thresholds(running(tmp_path, after, scenario)) == [*NEW.values()]


def test_a_real_junos_configuration_is_read_with_its_top_or_without(samples, tmp_path):
    text = (samples / "devices" / "junos_class_of_service.conf").read_text()
    for shown in (text, "\n".join(text.splitlines()[1:-1])):
        scenario = running(tmp_path, shown)
        assert (thresholds(scenario), scenario.sources[0].lossless()) == ([5500, 9000, 1], [3])


@pytest.mark.parametrize("system", SWITCHES)
def test_with_no_dump_there_is_no_way_back_but_how_to_save(tmp_path, system):
    plan = plan_for(STAR, system)
    assert not plan.way_back and "Save that first" in plan.way_back_text
    assert all(line[0] in "#!" for line in plan.way_back_text.splitlines())
    if system in ("eos", "nxos"):  # a profile or policy of ours would displace the port's own
        (line,) = commands(plan.text, "!")
        assert line.startswith("random-detect") and "probability 20" in line
    else:
        assert thresholds(running(tmp_path, plan.text)) == [*NEW.values()]
        assert '"true"' not in plan.text


def test_switches_with_no_dump_are_in_the_plan_too(tmp_path):
    plan = plan_for(running(tmp_path, EOS, cabled("Et{}")), "eos")
    assert list(plan.files) == ["eos-leaf0.cfg", "eos-leaf1.cfg", "eos-spine0.cfg"]
    assert list(plan.way_back) == ["way-back-eos-leaf0.cfg"]
    line = "interface Et2\n   tx-queue 3\n      random-detect ecn minimum-threshold 1600000 bytes"
    assert line in plan.files["eos-spine0.cfg"]


@pytest.mark.parametrize("system", SWITCHES)
def test_a_switch_with_no_dump_never_gets_another_switchs_thresholds(tmp_path, system):
    text, spelling, _ = SWITCHES[system]
    with pytest.warns(InputWarning, match="leaf1, spine0 will not be changed.*kmax_kb, pmax"):
        plan = plan_for(running(tmp_path, text, cabled(spelling)), system, {"kmin_kb": 100})
    (others,) = (text for name, text in plan.files.items() if "leaf0" not in name)
    assert not commands(others, others[0]) and of("leaf0", plan.way_back)


def test_the_way_back_on_junos_deletes_no_more_than_the_plan_set(tmp_path):
    own = "set class-of-service interfaces et-0/0/3 apply-groups uplinks"
    assert own in changed(tmp_path, "junos", JUNOS + own, cabled("et-0/0/{}"))


@pytest.mark.parametrize("groups", [["100G", "400G"], ["tier 1", "tier 2"]])
def test_a_profile_for_each_speed_or_tier_reads_back(tmp_path, groups):
    scenario = cabled("")
    scenario = scenario.replace(fabric=scenario.fabric.replace(interfaces=()))
    knobs = NEW | {"kmin_kb": dict(zip(groups, (100, 300), strict=True))}
    plan = plan_for(scenario, "sonic", knobs)
    assert all(re.fullmatch(r"\w{1,32}", name) for name in json.loads(plan.text)["WRED_PROFILE"])
    assert thresholds(running(tmp_path, plan.text, scenario))[0] == knobs["kmin_kb"]


def test_a_speed_that_no_port_of_the_switch_has_is_left_to_bind(tmp_path):
    with pytest.warns(InputWarning, match="no queue known to suit DIFFFABRIC_100G"):
        plan = plan_for(running(tmp_path, sonic().replace('"100000"', '"25000"')), "sonic")
    assert list(json.loads(plan.text)) == ["WRED_PROFILE"]


def test_values_off_a_switchs_grid_are_moved_onto_it(tmp_path):
    about = {"localhost": {"platform": "x86_64-nvidia_sn5600-r0"}}
    scenario = running(tmp_path, sonic(DEVICE_METADATA=about))
    assert thresholds(scenario)[0] == pytest.approx(17 * 12.288)
    with pytest.warns(InputWarning, match="multiples of 12,288 B"):
        assert f'"{33 * 12_288}"' in plan_for(scenario, "sonic").text
    assert export(scenario, scenario.setting, "sonic").text == "{}\n"
    with pytest.warns(InputWarning, match="is exported as 12"):
        assert "probability 12\n" in plan_for(STAR, "cumulus", {"pmax": 0.123}).text


def run_in_a_shell(folder, files, script, fails="false"):
    """From another folder, with `sudo` and `nv` as functions that print their words."""
    for name, text in files.items():
        (folder / name).write_text(text)
    stub = f'() {{ printf "%s\\n" "$@"; if {fails}; then return 1; fi; }}'
    line = ["sh", "-c", f'sudo{stub}; nv{stub}; . "$0"', folder / script]
    return subprocess.run(line, cwd=folder.parent, capture_output=True, text=True, check=False)


def test_sonics_way_back_finds_its_file_and_stops_at_a_failure(tmp_path):
    back = plan_for(running(tmp_path, sonic()), "sonic").way_back
    done = run_in_a_shell(tmp_path, back, "way-back-sonic.sh")
    assert str(tmp_path / "way-back-sonic.json") in done.stdout and "save" in done.stdout.split()
    failed = run_in_a_shell(tmp_path, back, "way-back-sonic.sh", fails='[ "$2" = load ]')
    assert failed.returncode and not {"del", "save"} & set(failed.stdout.split())


@pytest.mark.parametrize("system", SWITCHES)
def test_no_step_saves_over_a_file(tmp_path, system):
    steps = plan_for(running(tmp_path, SWITCHES[system][0]), system).steps
    assert all("set -C" in line and "$(date" in line for line in re.findall(".* > .*", steps))


@settings(max_examples=25, derandomize=True)
@given(st.text("a $(`'\";|&*\\<>{é", max_size=6).map("p{}q".format))
def test_any_name_stays_text_or_is_refused(tmp_path_factory, name):
    folder = tmp_path_factory.getbasetemp()
    text = CUMULUS.replace("default-global", shlex.quote(name))
    text += f"nv set interface swp1 qos congestion-control profile {shlex.quote(name)}"
    plan = plan_for(running(folder, text), "cumulus")
    for files in (plan.files, plan.way_back):
        assert run_in_a_shell(folder, files, *files).stdout.splitlines().count(name) == 3
    text = sonic().replace('"ALL"', json.dumps(name)).replace("leaf0", json.dumps(name)[1:-1])
    assert json.dumps(name) in plan_for(running(folder, text), "sonic").way_back_text
    word = name.replace(" ", "")
    for system, text in (
        ("eos", EOS.replace("roce", word)),
        ("nxos", NXOS.replace(" out\n", f" {word}\n")),
    ):
        if word.isalnum():
            assert f" {word}\n" in plan_for(running(folder, text), system).text
        else:
            with pytest.raises(InputError, match=re.escape(repr(word))):
                plan_for(running(folder, text), system)
    if not set(name) & set('"\\'):
        spelt = name if re.fullmatch(r"[\w*]+", name) else f'"{name}"'
        text = JUNOS.replace(" sm", f' "{name}"')
        assert f"scheduler-maps {spelt} " in plan_for(running(folder, text), "junos").text
