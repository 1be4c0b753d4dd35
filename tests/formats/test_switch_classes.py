"""Classes from switches' configurations and from priorities, and plans that write their knobs."""

import copy
import re

import pytest
from nic_support import query
from switch_models import (
    CUMULUS,
    EOS,
    JUNOS,
    NXOS,
    STAR,
    SWITCHES,
    cabled,
    running,
    sonic,
    thresholds,
)

from difffabric import InputError, examples, load
from difffabric.fabric import TrafficClass
from difffabric.formats.exports import export
from difffabric.formats.settings import read_setting, write_setting
from difffabric.formats.workloads.messages import read_messages

pytestmark = pytest.mark.filterwarnings("ignore::difffabric.errors.InputWarning")

CLASSES = (TrafficClass("training", priority=3), TrafficClass("storage", priority=0))
COS, TC = "set class-of-service", "nv set qos egress-scheduler default-global traffic-class"
# Queue 3 is lossless, with nine times the weight of queue 0, which is lossy. Both mark alike.
TWO = {
    "sonic": sonic(
        QUEUE={
            f"Ethernet{i}|{q}": {"wred_profile": "ALL", "scheduler": f"s{q}"}
            for i in (1, 2, 3)
            for q in (0, 3)
        },
        SCHEDULER={"s0": {"type": "DWRR", "weight": "10"}, "s3": {"type": "DWRR", "weight": "90"}},
    ),
    "cumulus": CUMULUS
    + "\n".join(re.findall(".*class 3.*", CUMULUS)).replace("class 3", "class 0")
    + f"\n{TC} 0 bw-percent 10\n{TC} 3 bw-percent 90\n{TC} 0 mode dwrr\n{TC} 3 mode dwrr",
    "eos": EOS.replace("tx-queue 0\n", "tx-queue 0\n      bandwidth percent 10\n").replace(
        "tx-queue 3\n", "tx-queue 3\n      no priority\n"
    ),
    "nxos": NXOS.replace("q-default\n", "q-default\n    bandwidth remaining percent 10\n"),
    "junos": JUNOS.replace("best-effort scheduler s", "best-effort scheduler t")
    + "\n".join(re.findall(".*schedulers s .*", JUNOS)).replace(" s ", " t ")
    + f"\n{COS} forwarding-classes class best-effort queue-num 0"
    + f"\n{COS} schedulers t transmit-rate percent 10"
    + f"\n{COS} schedulers s transmit-rate percent 90",
}


def with_classes(scenario=STAR, classes=CLASSES):
    return scenario.replace(fabric=scenario.fabric.replace(classes=classes))


def of_storage(scenario):
    return [float(scenario.setting[f"storage.{k}"]) for k in ("kmin_kb", "kmax_kb", "pmax")]


@pytest.mark.parametrize("system", TWO)
def test_each_class_has_the_pfc_weight_and_thresholds_of_its_queue(tmp_path, system):
    scenario = running(tmp_path, TWO[system], with_classes())
    assert [(c.lossless, c.weight) for c in scenario.fabric.classes] == [(True, 90), (False, 10)]
    assert thresholds(scenario) == of_storage(scenario) == [200, 1000, 0.1]
    assert "no PFC for the class storage" in scenario.cautions[-1]


@pytest.mark.parametrize("system", TWO)
def test_a_plan_writes_a_classs_thresholds_and_weight_and_goes_back(tmp_path, system):
    before = running(tmp_path, TWO[system], with_classes())
    setting = before.setting.replace(**{"storage.kmin_kb": 400, "storage.weight": 30, "pmax": 0.5})
    plan, switch = export(before, setting, system), SWITCHES[system][2](TWO[system])
    original = copy.deepcopy(switch.state)
    switch.run(plan.files)
    after = running(tmp_path, switch.text(), with_classes())
    assert [each.weight for each in after.fabric.classes] == [75, 25]
    assert (thresholds(after), of_storage(after)) == ([200, 1000, 0.5], [400, 1000, 0.1])
    switch.run(plan.way_back)
    assert switch.state == original


def test_a_classs_thresholds_may_differ_by_speed_and_are_stored_so(tmp_path):
    scenario = running(tmp_path, TWO["sonic"], with_classes(cabled("Ethernet{}")))
    assert set(scenario.in_class(scenario.setting, "storage")["kmin_kb"]) == {200}
    write_setting(tmp_path / "setting.toml", scenario.setting)
    blank = scenario.replace(setting="hpcc")
    assert read_setting(tmp_path / "setting.toml", blank) == scenario.setting


def test_strict_queues_and_a_lossy_queues_limit_are_read(tmp_path):
    assert all(each.strict for each in running(tmp_path, EOS, with_classes()).fabric.classes)
    limits = {"BUFFER_PROFILE": {"lossy": {"dynamic_th": "3"}}}
    limits["BUFFER_QUEUE"] = {f"Ethernet{i}|0-2": {"profile": "lossy"} for i in (1, 2, 3)}
    assert running(tmp_path, sonic(**limits), with_classes()).fabric.classes[1].drop_share == 8


def test_a_class_with_no_priority_cannot_be_found_on_a_switch(tmp_path):
    scenario = with_classes(classes=(CLASSES[0], TrafficClass("storage")))
    with pytest.raises(InputError, match="class storage: give it a `priority`"):
        running(tmp_path, EOS, scenario)
    with pytest.raises(InputError, match="class storage: give it a `priority`"):
        export(scenario, scenario.setting.replace(**{"storage.pmax": 1}), "sonic")


@pytest.mark.parametrize("system", TWO)
def test_a_plan_for_an_unseen_switch_keeps_the_classes_apart(system):
    scenario = with_classes(cabled(SWITCHES[system][1]))
    knobs = {"kmin_kb": 300, "storage.kmin_kb": 500, "storage.weight": 3}
    text = "".join(export(scenario, scenario.setting.replace(**knobs), system).files.values())
    sizes = ("level [ 3 ", "level [ 5 ") if system == "junos" else ("300", "500")
    assert all(each in text for each in sizes) and "25% for queue 3, 75% for queue 0" in text


def test_ns3s_priorities_become_classes_and_go_back_as_they_came(tmp_path):
    (tmp_path / "topology.txt").write_text(
        "4 1 3\n3\n" + "".join(f"{n} 3 100Gbps 1us 0\n" for n in range(3))
    )
    flows = "2\n1 0 4 100 5000 0.000000000\n2 0 3 100 6000 0.000000000\n"
    (tmp_path / "flow.txt").write_text(flows)
    scenario = load(tmp_path / "topology.txt", traffic=tmp_path / "flow.txt")
    assert [each.priority for each in scenario.fabric.classes] == [3, 4]
    assert scenario.traffic.class_on(scenario.fabric).tolist() == [1, 0]
    assert export(scenario, scenario.setting, "ns3").files["flow.txt"] == flows


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('class = "storage"', 'class = "storag"', r"line \d+.*did you mean 'storage'"),
        ("priority = 4", "priority = 3", "two classes have the priority 3"),
        ("weight = 4", "weight = 0", "weight must be above 0"),
        ("go-back-n", "go-back", "unknown recovery"),
        ("[nic]", "[setting]\nbulk.weight = 2\n[nic]", "unknown class 'bulk'"),
        ("[nic]", '[[fabric.slow_receiver]]\nhosts = [17]\ndrain = "1G"\n[nic]', "17 is none"),
    ],
)
def test_a_mistake_in_a_class_is_named(tmp_path, old, new, said):
    (path := tmp_path / "s.toml").write_text(
        examples.path("shared-classes").read_text().replace(old, new)
    )
    with pytest.raises(InputError, match=said):
        load(path)


def test_two_classes_that_a_switch_puts_in_one_queue_are_refused(tmp_path):
    scenario = with_classes(classes=(*CLASSES, TrafficClass("logs", priority=1)))
    with pytest.raises(InputError, match=r"storage and logs are both in queue 0.*shared-queue"):
        running(tmp_path, TWO["cumulus"], scenario)


def test_a_class_that_the_switches_give_no_weight_beside_others_has_a_caution(tmp_path):
    said = "but not storage, so it keeps the scenario's 1"
    assert said in running(tmp_path, NXOS, with_classes()).cautions[-1]
    assert said not in "".join(running(tmp_path, TWO["nxos"], with_classes()).cautions)


def test_a_plan_says_what_each_class_should_show(tmp_path):
    before = running(tmp_path, TWO["eos"], with_classes())
    setting = before.setting.replace(**{"storage.kmin_kb": 400, "storage.weight": 30})
    steps = export(before, setting, "eos").steps
    assert "class training should mark from about 200,000 B" in steps
    assert "class storage should mark from about 400,000 B" in steps
    assert "Queue 0 should have a weight of 25" in steps


def test_thresholds_that_cross_on_a_faster_port_are_refused_with_their_class(tmp_path):
    before = running(tmp_path, TWO["eos"], with_classes(cabled("Ethernet{}")))
    with pytest.raises(
        InputError, match=r"^the class storage: kmin_kb = 1600 is above kmax_kb = 1000"
    ):
        export(before, before.setting.replace(**{"storage.kmin_kb": 400}), "eos")


def test_one_switchs_thresholds_of_a_later_class_do_not_spread_to_unseen_switches(tmp_path):
    before = running(tmp_path, TWO["eos"], with_classes(cabled("Ethernet{}")))
    plan = export(before, before.setting.replace(**{"storage.pmax": 0.5}), "eos")
    own, *others = plan.files.values()
    assert "max-mark-probability 50" in own and others
    assert all("storage.kmin_kb, storage.kmax_kb to keep" in each for each in others)


@pytest.mark.parametrize(
    ("dump", "row"),
    [
        (query(ROCE_CC_PRIO_MASK_P1=0b1000), "ROCE_CC_PRIO_MASK"),
        ("roce_rp/enable/3:1\nroce_rp/enable/0:0", "roce_rp/enable/0"),
    ],
)
def test_dcqcn_for_only_some_of_the_classes_is_refused(tmp_path, dump, row):
    with pytest.raises(InputError, match=f"{row} has DCQCN on for priority 3 and off for 0"):
        running(tmp_path, dump, with_classes())
    running(tmp_path, dump)
    running(tmp_path, query(ROCE_CC_PRIO_MASK_P1=0b1001), with_classes())


def classes_of(folder, cells, fabric):
    (folder / "m.csv").write_text("src,dst,bytes,class\n" + "".join(f"0,1,5,{c}\n" for c in cells))
    return read_messages(folder / "m.csv", fabric).class_on(fabric).tolist()


def test_a_column_of_classes_may_mix_names_priorities_and_empty_cells(tmp_path):
    fabric = with_classes().fabric
    assert classes_of(tmp_path, ["0", "", "Storage", "3"], fabric) == [1, 0, 1, 0]
    with pytest.raises(InputError, match="line 3: class: the fabric has no class '5'"):
        classes_of(tmp_path, ["3", "5"], fabric)
    with pytest.raises(InputError, match="did you mean 'storage'"):
        classes_of(tmp_path, ["storag"], fabric)
