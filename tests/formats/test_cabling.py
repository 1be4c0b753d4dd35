"""Cabling tables as LLDP, inventories and spreadsheets give them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import difffabric
from difffabric.errors import InputError, InputWarning
from difffabric.formats.cabling import read_cabling
from difffabric.formats.scenario.fabric import read_fabric_file

pytestmark = pytest.mark.filterwarnings("error::difffabric.errors.InputWarning")

HEADER = "device,port,peer,peer_port,speed"
ROWS = """\
leaf1,Ethernet1/1,gpu1,ens1f0,400G
leaf2,Ethernet1/1,gpu2,ens1f0,400G
leaf1,Ethernet33/1,spine1,Ethernet1/1,400G
leaf2,Ethernet33/1,spine1,Ethernet2/1,400G
"""
CLEAN = f"{HEADER}\n{ROWS}"
LINKS = {
    "leaf1:Ethernet1/1>gpu1": (400, 1),
    "leaf2:Ethernet1/1>gpu2": (400, 1),
    "leaf1:Ethernet33/1>spine1": (400, 1),
    "leaf2:Ethernet33/1>spine1": (400, 1),
    "spine1:Ethernet1/1>leaf1": (400, 1),
    "spine1:Ethernet2/1>leaf2": (400, 1),
    "gpu1:ens1f0>leaf1": (400, 1),
    "gpu2:ens1f0>leaf2": (400, 1),
}
MORE_ROWS = {
    "short names": "spine1,Et1/1,leaf1,Eth33/1,400G",
    "letter case": "GPU1,ENS1F0,LEAF1,ethernet1/1,400G",
    "domains": "spine1.dc.example.com,Ethernet2/1,leaf2.dc.example.com,Ethernet33/1,",
    "failed look-up": "leaf1,Ethernet8/1,#N/A,#N/A,400G",
    "unused": "leaf1,Ethernet9/1,-,-,-\nleaf1,Ethernet10/1,,,\nleaf1,Ethernet11/1,Spare,,400G",
    "own word": "leaf1,Ethernet12/1,frei,frei,400G\nleaf1,Ethernet13/1,0,0,400G",
    "commented": '#leaf1,Ethernet5/1,gpu3,ens1f0,400G\n// a, "b\n"#leaf1",Et6/1,gpu4,ens1f0,400G',
    "port channel": "leaf1,Port-Channel1,spine1,Po1,400G",
    "rule": "-----,-----,-----,-----,-----",
    "onboard": "sw9,1,gpu1,eno1,1G\nsw9,2,ups,1,1G\nsw9,48,spine1,Ethernet64/1,10G",
    "switches' own": "leaf1,Management1,x,Gi1/0/1,1G\nleaf2,eth0,x,Gi1/0/2,1G",
    "named": "oob1,Ethernet1,gpu1,eno1,10G\noob1,Ethernet2,gpu2-bmc,1,",
    "separate": "y,Ethernet1,gpu1,ens9,10G\ny,Ethernet2,login,ens9,10G",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("cabling") / "cables.csv"

    def saved(text):
        path.write_text(text)
        return path

    return saved


def links(fabric):
    figures = zip(fabric.port_gbps, fabric.delay_us.repeat(2), strict=True)
    return dict(zip(fabric.port_labels, figures, strict=True))


def with_column(heading, cell):
    return f"{HEADER},{heading}\n" + ROWS.replace("\n", f",{cell}\n")


@pytest.mark.parametrize("kind", MORE_ROWS)
def test_rows_that_are_no_further_data_cable_change_nothing(saved, kind):
    fabric = read_fabric_file(saved(CLEAN + MORE_ROWS[kind]))
    assert links(fabric) == LINKS
    assert (len(fabric.ends), fabric.hosts.tolist()) == (4, [0, 1])


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.randoms(use_true_random=False))
def test_the_order_of_rows_and_columns_changes_nothing(saved, random):
    lines = [CLEAN, *(rows for kind, rows in MORE_ROWS.items() if kind != "commented")]
    header, *rows = (line.split(",") for line in "\n".join(lines).split("\n") if line)
    rows = [row for row in rows if row[2] != "#N/A"]
    random.shuffle(rows)
    places = random.sample(range(5), 5)
    text = "\n".join(",".join(row[place] for place in places) for row in [header, *rows])
    found = links(read_cabling(saved(text)))
    assert found == LINKS and list(found) == list(links(read_cabling(saved(CLEAN))))


@pytest.mark.parametrize(
    "header",
    [
        "side_a_device,side_a_name,side_b_device,side_b_name,speed",
        "Device A,Termination A,Device B,Termination B,Speed",
        "A Device,A Port,Z Device,Z Port,Link Speed",
        "Hostname,Interface,Peer Hostname,Peer Interface,Speed",
        "Source Device,Source Port,Destination Device,Destination Port,Bandwidth",
        "#device,port,peer,peer_port,speed",
    ],
)
def test_other_inventories_headings_are_read(saved, header):
    assert links(read_fabric_file(saved(f"{header}\n{ROWS}"))) == LINKS


@pytest.mark.parametrize(
    ("heading", "cell"),
    [("speed (GB/s)", "50"), ("Speed_Kbps", "400000000"), ("GBPS", "400"), ("speed_mbps", "4e5")],
)
def test_a_speed_has_its_headings_unit(saved, heading, cell):
    text = CLEAN.replace("speed", heading).replace("400G", cell)
    assert links(read_fabric_file(saved(text))) == LINKS


@pytest.mark.parametrize(
    "column",
    ["peer_model:DGX", "peer_pod:3", "peer_row:7", "cable id:12", "status:Connected", "delay:-"],
)
def test_a_column_that_cannot_bear_is_passed_over(saved, column):
    assert links(read_cabling(saved(with_column(*column.split(":"))))) == LINKS


@pytest.mark.parametrize(
    ("heading", "cell", "delay_us"),
    [
        ("length,length_unit", "2,km", 10.8),
        ("length_ft", "1000", 2.49352),
        ("delay_ns", "500", 0.5),
    ],
)
def test_lengths_and_delays_have_any_unit(saved, heading, cell, delay_us):
    assert read_cabling(saved(with_column(heading, cell))).delay_us == pytest.approx([delay_us] * 4)


def test_a_cable_that_either_end_calls_down_is_left_out(saved):
    rows = "leaf1,Et34/1,spine1,Et3/1,400G,up\nspine1,Et3/1,leaf1,Et34/1,,down"
    assert links(read_cabling(saved(with_column("oper_status", "up") + rows))) == LINKS


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (with_column("quantity", "2"), "quantity"),
        (with_column("length", "3"), "length"),
        (with_column("status", "planned"), "status"),
        (with_column("peer_rol", "server"), "peer_rol"),
        (CLEAN + "front,Ethernet1,gpu1,ens9,100G\nfront,Ethernet2,gpu2,ens9,100G", "front"),
    ],
)
def test_what_may_bear_and_is_not_modelled_is_refused_until_ignored(saved, text, name):
    with pytest.raises(InputError, match=f"--ignore {name} "):
        read_cabling(saved(text))
    with pytest.warns(InputWarning, match="Ignored as asked"), difffabric.ignoring(name):
        assert links(read_cabling(saved(text))) == LINKS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "leaf1,Ethernet8/1,#N/A,ens1f0,400G", "line 6: peer: '#N/A' names no device"),
        (CLEAN + "leaf1,Ethernet8/1,Not Advertised,ens1f0,400G", "line 6: .*names no device"),
        ("cable,one,other\n1,leaf1:Et1/1,gpu1:mlx5_0", "device, port, peer, peer_port, speed"),
        (CLEAN + "Total,4,4,4,1600G", "line 6: .*row of totals"),
        (CLEAN.replace(",speed", ",type"), "no column 'speed'"),
        (f"von,anschluss,nach,buchse,art\n{ROWS}", "device, port, peer, peer_port, speed"),
        (
            f"{HEADER}\nleaf1,Ethernet0,spine1,etp1,400G\nspine1,Ethernet0,leaf1,etp1,400G",
            "line 3: this may be the cable of line 2",
        ),
    ],
)
def test_a_table_that_cannot_be_read_gets_its_cause(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_fabric_file(saved(text))


@pytest.mark.parametrize("mark", [";", "; ", "!", "-- "])
def test_other_programs_comment_marks_serve_too(saved, mark):
    assert links(read_cabling(saved(f"{CLEAN}{mark}leaf1,Et5/1,gpu3,ens1f0,400G"))) == LINKS


def test_switches_with_linux_ports_are_told_by_their_names_or_asked_for(saved):
    text = CLEAN.replace("Ethernet", "eth").replace("/1", "").replace("ens1f0", "eth1")
    fabric = read_cabling(saved(text))
    assert (fabric.hosts.tolist(), len(fabric.uplinks)) == ([0, 1], 2)
    with pytest.raises(InputError, match="`role` and `peer_role`"):
        read_cabling(saved(text.replace("leaf", "l").replace("spine", "s")))


def test_slow_hosts_are_no_management_network(saved):
    text = ROWS.replace("ens1f0,400G", "eno1,1G").replace("400G", "10G")
    assert read_cabling(saved(f"{HEADER}\n{text}")).gbps.tolist() == [1, 1, 10, 10]
    text = CLEAN.replace("ens1f0,400G", "ens1f0,10G") + MORE_ROWS["onboard"]
    assert read_cabling(saved(text.replace("gpu", "a"))).gbps.tolist() == [10, 10, 400, 400]
