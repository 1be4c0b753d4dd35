import numpy as np
import pytest
import small
from cli_support import run
from hypothesis import given, settings
from hypothesis import strategies as st

from difffabric import InputError, Scenario, Traffic, simulate
from difffabric.diagnosis.counters import compare, expected_moves, forecast
from difffabric.diagnosis.paths import Routing
from difffabric.fabric import fat_tree, leaf_spine
from difffabric.fabric.topology import CapacityChange
from difffabric.formats.devices.counters import read_counters, rises

PFC = """  Port Rx    PFC0    PFC1    PFC2    PFC3
---------  ------  ------  ------  ------
Ethernet0       1       2       3   1,200

  Port Tx    PFC0    PFC1    PFC2    PFC3
---------  ------  ------  ------  ------
Ethernet0       1       2       3       {}
     Port    TxQ    WredDrp/pkts    EcnMarked/pkts
Ethernet0    UC2             N/A                 9
Ethernet0    UC3             N/A         1,032,731
"""
NIC = "/sys/class/infiniband/mlx5_0/ports/1/hw_counters/np_ecn_marked_roce_packets:{}\n"
NIC += (
    "     rx_prio3_pause_duration: {}\n     rx_prio2_pause: 5\n     rx_prio3_pause_transition: 1\n"
)


def saved(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


def test_readings_give_the_rise_of_each_counter(tmp_path):
    texts = (PFC.format(4) + NIC.format(10, 0), PFC.format(9) + NIC.format("1,010", 7))
    first, second = (read_counters(saved(tmp_path, "r.txt", text)) for text in texts)
    assert first["EcnMarked/pkts", "Ethernet0"] == 1_032_731
    assert rises(first, second) == {
        "PFC Rx": {"Ethernet0": 0},
        "PFC Tx": {"Ethernet0": 5},
        "EcnMarked/pkts": {"Ethernet0": 0},
        "np_ecn_marked_roce_packets": {"mlx5_0": 1000},
        "rx_prio_pause_duration": {"#1": 7},
    }
    with pytest.raises(InputError, match="fell between the readings"):
        rises(second, first)


def test_marks_reach_the_receiver_and_pauses_the_senders():
    scenario = small.incast(buffer_bytes=2**21)
    marked, paused = (
        simulate(scenario, {"kmin_kb": 5, "kmax_kb": 50}),
        simulate(scenario, "pfc-only"),
    )
    rise = forecast(marked).groupby(["counter", "device"])["rise"].sum()
    assert rise["np_ecn_marked_roce_packets", "host0"] == pytest.approx(marked.marked_packets)
    assert rise["rp_cnp_handled", "host1"] == pytest.approx(marked.marked_packets / 4)
    rise = forecast(paused).set_index(["counter", "port"])["rise"]
    assert rise["PFC Tx", "switch0>host1"] == rise["rx_prio_pause_duration", "host1>switch0"] > 0
    assert rise["PFC Tx", "switch0>host0"] == 0
    moves = expected_moves(paused, marked).set_index("counter")
    assert moves.loc["EcnMarked/pkts", "before"] == "still" != moves.loc["EcnMarked/pkts", "after"]


def test_the_command_tells_readings_that_agree_from_those_that_do_not(tmp_path):
    marks = round(100 * float(simulate(small.incast()).marked_packets))
    command = ["counters", saved(tmp_path, "s.toml", small.INCAST_TOML)]
    command += [
        "--runs",
        100,
        saved(tmp_path, "a", NIC.format(0, 0)),
        "--device",
        "host0",
        "--json",
    ]
    assert run(*command, saved(tmp_path, "b", NIC.format(marks, 0))).json["agrees"]
    rows = run(*command, saved(tmp_path, "b", NIC.format(marks // 9, 900))).json["counters"]
    assert [row["agrees"] for row in rows] == [False, False]


def test_a_plan_can_say_how_the_counters_should_move(tmp_path):
    command = ("export", saved(tmp_path, "s.toml", small.INCAST_TOML), "--to", "sysfs", "--json")
    plan = run(*command, "--setting", "pfc-only", "--forecast").json["plan"]
    (row,) = (line.split() for line in plan.splitlines() if "EcnMarked" in line)
    assert row[1:3] + row[4:] == ["switch0", "about", "still"]


OTHERS = [
    "admin@leaf1:~$ show queue counters | grep Ethernet0\nEthernet0  UC3  5  6  0  0\n",
    "    IFACE    STATE    RX_OK\n---------  -------  -------\nEthernet0        U       17\n",
    "     Port    TxQ    Counter/pkts\nEthernet0    UC3              17\n",
    "Ethernet0 Last cached time was 2026-08-03T09:12:44.204117\n",
    "[root@gpu0 ~]# ethtool -S $each | grep rx_prio3_pause\n",
    "Mon 03 Aug 2026 09:12:44 AM UTC\nleaf1\n\n",
]
TABLES = [
    [["Port Rx", "PFC2", "PFC3"], ["Ethernet0", "1", "1,200"], ["Ethernet8", "2", "7"]],
    [["Port", "TxQ", "EcnMarked/pkts"], ["etp1", "UC2", "9"], ["etp1", "UC3", "31"]],
]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=False))
def test_other_commands_and_the_order_of_tables_rows_and_columns_change_nothing(
    tmp_path_factory, random
):
    parts = [*OTHERS, NIC.format(10, 3)]
    for header, *rows in TABLES:
        order = [0, *random.sample([1, 2], 2)]
        lines = [header, ["-----"] * 3, *random.sample(rows, 2)]
        parts.append("".join("  ".join(line[i] for i in order) + "\n" for line in lines))
    text = "".join(random.sample(parts, len(parts)))
    assert read_counters(saved(tmp_path_factory.getbasetemp(), "mixed.txt", text)) == {
        ("PFC Rx", "Ethernet0"): 1200,
        ("PFC Rx", "Ethernet8"): 7,
        ("EcnMarked/pkts", "etp1"): 31,
        ("np_ecn_marked_roce_packets", "mlx5_0"): 10,
        ("rx_prio_pause_duration", "#1"): 3,
    }


def test_a_nic_is_named_by_its_command_or_its_line(tmp_path):
    text = (
        "$ ethtool -S ens1np0\n  rx_prio3_pause: 4\nlink mlx5_2/1 rx_read_requests 0 np_cnp_sent 5"
    )
    assert read_counters(saved(tmp_path, "r.txt", text)) == {
        ("rx_prio_pause", "ens1np0"): 4,
        ("np_cnp_sent", "mlx5_2"): 5,
    }


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (PFC.format(4), PFC.format(""), "4 cells, but the header has 5"),
        (PFC.format(4), PFC.format(4) + PFC.format(9), "is here twice"),
        ("np_cnp_sent: 1\n", "np_cnp_sent: 7\nnp_cnp_sent: 2\n", "different NICs"),
        (PFC.format(4), "np_cnp_sent: 1\n", "is in both readings"),
    ],
)
def test_readings_that_cannot_be_paired_are_refused(tmp_path, first, second, words):
    with pytest.raises(InputError, match=words):
        rises(*(read_counters(saved(tmp_path, "r.txt", text)) for text in (first, second)))


def test_the_ports_that_were_read_are_set_beside_their_own_forecast():
    """Only the switch's port to host 0 marks."""
    bare = simulate(small.incast())
    fabric, marks = bare.scenario.fabric, float(bare.marked_packets)
    names = np.where(fabric.is_nic, "mlx5_0", np.char.add("Ethernet", fabric.port_peer.astype(str)))
    named = bare.replace(
        scenario=bare.scenario.replace(fabric=fabric.replace(interfaces=(*names,)))
    )

    def row(result, **read):
        return compare([result], "SWITCH0", {"EcnMarked/pkts": read}, [1]).iloc[0]

    assert row(named, Et0=marks, Ethernet64=9 * marks)[["least", "agrees"]].tolist() == [
        marks,
        True,
    ]
    assert row(named, Ethernet1=marks, Ethernet2=0)[["most", "agrees"]].tolist() == [0, False]
    assert row(bare, Ethernet0=marks)[["least", "most", "agrees"]].tolist() == [0, marks, True]
    assert not row(bare, Ethernet0=3 * marks)["agrees"]
    with pytest.raises(InputError, match="is it the right device"):
        row(named, Ethernet64=marks)


def test_sprayed_bytes_are_split_evenly_at_every_switch():
    fabric = fat_tree(4).replace(routing="spray")
    shares = Routing(Scenario(fabric, Traffic.of(0, 15, 1))).paths(0).by_port(np.ones(1))
    assert sorted(shares[shares > 0]) == [0.25] * 8 + [0.5] * 4 + [1] * 2


@pytest.mark.parametrize("routing", ["ecmp", "spray", "adaptive"])
@pytest.mark.parametrize("spine", [0, 1])
def test_every_mark_reaches_the_receiver_whatever_path_it_was_on(routing, spine):
    """All marks are on one uplink. The other fails half way."""
    fabric, result = leaf_spine(2, 2, spines=2), simulate(small.incast())
    marking, failing = (fabric.port_labels.index(f"leaf0>spine{n}") for n in (spine, 1 - spine))
    failure = CapacityChange(float(result.finish_us.min()) / 2, (failing // 2,), 0)
    fabric = fabric.replace(routing=routing, schedule=(failure,))
    marks = 100.0 * (np.arange(fabric.ports) == marking)
    scenario = Scenario(fabric, Traffic.of([0] * 4, 2, 1e6))
    result = result.replace(scenario=scenario, port_marks=marks, port_paused_us=0 * marks)
    result = result.replace(port_dropped_bytes=0 * marks)
    rise = forecast(result).groupby(["counter", "device"])["rise"].sum()
    assert [rise["np_cnp_sent", "host2"], rise["rp_cnp_handled", "host0"]] == pytest.approx(
        [100] * 2
    )


def test_a_log_of_a_million_lines_is_refused_before_they_are_parsed(tmp_path):
    (path := tmp_path / "log.txt").write_text(PFC.format(1) + "x\n" * 1_000_000)
    with pytest.raises(InputError, match="over 1,000,000 lines"):
        read_counters(path)
