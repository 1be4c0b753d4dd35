"""Switches, servers, ports and traffic have names; a cabling table is a fabric."""

import pytest
from format_support import SAVED

import difffabric
from difffabric import InputError, Scenario, Traffic
from difffabric.fabric import fat_tree, gpu_cluster, star
from difffabric.formats.cabling import read_cabling
from difffabric.traffic.compose import striped

CABLES = """device,port,peer,peer port,speed
tor-b,Ethernet0,gpu10,mlx5_1,400G
tor-a,Ethernet0,gpu10,mlx5_0,400G
tor-a,Ethernet8,gpu2,mlx5_0,400G
gpu2,mlx5_1,tor-b,Ethernet8,400G
tor-a,Ethernet64,top,swp1,800G
tor-b,Ethernet64,top,swp2,800G
top,swp2,tor-b,Ethernet64,800G
"""
HOSTS = ["gpu2/mlx5_0", "gpu2/mlx5_1", "gpu10/mlx5_0", "gpu10/mlx5_1"]


def saved(folder, content, name="cables.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def test_nodes_with_no_name_are_named_by_role():
    fabric = gpu_cluster(2, gpus_per_server=2, spines=1)
    assert fabric.node_names[3:] == ["host3", "nvswitch0", "nvswitch1", "leaf0", "leaf1", "spine0"]
    assert fabric.device_names[:4] == ["server0", "server0", "server1", "server1"]
    assert fabric.port_labels[fabric.port_names.index("7>3")] == "leaf1>host3"
    assert (star(2).node_names[-1], fat_tree(2).node_names[-1]) == ("switch0", "core0")


@pytest.mark.parametrize("how", [how for how in SAVED if how not in ("tabs", "lower case")])
def test_a_cabling_table_is_a_fabric(tmp_path, how):
    fabric = read_cabling(saved(tmp_path, SAVED[how](CABLES)))
    assert fabric.node_names[:4] == HOSTS
    assert fabric.device_names[:4] == ["gpu2", "gpu2", "gpu10", "gpu10"]
    speeds = dict(zip(fabric.port_labels, fabric.port_gbps, strict=True))
    assert speeds["tor-a:Ethernet8>gpu2/mlx5_0"] == speeds["gpu2/mlx5_1>tor-b"] == 400
    assert speeds["top:swp2>tor-b"] == 800
    assert (fabric.marks.sum(), len(fabric.uplinks), fabric.host_gbps) == (8, 2, 400)


def test_the_order_of_the_cables_changes_nothing(tmp_path):
    header, *rows = CABLES.splitlines()
    backwards = read_cabling(saved(tmp_path, "\n".join([header, *rows[::-1]])))
    assert backwards.port_labels == read_cabling(saved(tmp_path, CABLES)).port_labels


def test_a_dual_homed_server_is_one_host(tmp_path):
    fabric = read_cabling(saved(tmp_path, CABLES), dual_homed=True)
    assert [fabric.node_names[host] for host in fabric.hosts] == ["gpu2", "gpu10"]
    assert "gpu2:mlx5_1>tor-b" in fabric.port_labels


def test_roles_tell_what_the_ports_do_not(tmp_path):
    text = "device,port,peer,peer_port,speed_mbps,role\ns,1,a,1,25000,leaf\ns,2,b,1,25000,\n"
    fabric = read_cabling(saved(tmp_path, text))
    assert (fabric.node_names, fabric.host_gbps) == (["a", "b", "s"], 25)
    with pytest.raises(InputError, match="whether 's' is a switch or a server"):
        read_cabling(saved(tmp_path, text.replace("leaf", "")))


def test_a_table_with_decimal_commas_has_points_for_thousands(tmp_path):
    text = "device;port;peer;peer_port;speed_mbps;length_m\n"
    text += "s;swp1;a;eth0;400.000;2,5\ns;swp2;b;eth0;400.000;1.200\n"
    fabric = read_cabling(saved(tmp_path, text), delay_us=0)
    assert fabric.gbps.tolist() == [400, 400]
    assert fabric.delay_us == pytest.approx([2.5 * 0.0049, 1200 * 0.0049])
    with pytest.raises(InputError, match="two ways"):
        read_cabling(saved(tmp_path, text.replace("2,5", "3")))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("tor-a,Ethernet8,gpu3,mlx5_0,400G", "line 9: tor-a Ethernet8 goes to gpu2 .* on line 4"),
        ("top,swp1,tor-a,Ethernet64,400G", "line 9: .* at 800 Gb/s on line 6"),
        ("TOR-A,Et8,gpu3,mlx5_0,400G", "line 9: tor-a Ethernet8 goes to gpu2"),
        ("tor-a,Ethernet16,gpu3,mlx5_0,400", "line 9: the speed '400' needs a unit"),
        ("tor-a,Ethernet16,,mlx5_0,400G", "line 9: peer: empty"),
    ],
)
def test_a_bad_cable_gets_its_line(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        read_cabling(saved(tmp_path, CABLES + row))


def test_a_scenario_names_hosts_links_and_traffic(tmp_path):
    saved(tmp_path, CABLES)
    text = """
    [fabric]
    cabling = "cables.csv"
    change = [{links = [["tor-a", "top"]], share = 0.5}]
    [[traffic]]
    kind = "incast"
    name = "checkpoint"
    senders = "gpu2"
    receiver = "gpu10/mlx5_1"
    size = "1 MB"
    repeat = 2
    [[traffic]]
    kind = "send"
    src = ["gpu10/mlx5_0"]
    dst = "0"
    size = "1 MB"
    """
    scenario = difffabric.load(saved(tmp_path, text, "s.toml"))
    traffic, fabric = scenario.traffic, scenario.fabric
    assert (traffic.src.tolist(), traffic.dst.tolist()) == ([0, 1, 0, 1, 2], [3, 3, 3, 3, 0])
    assert (traffic.job_names, traffic.job.tolist()) == (("checkpoint", "send"), [0, 0, 0, 0, 1])
    assert striped(traffic, 2).job.tolist() == [0] * 8 + [1] * 2
    assert fabric.port_labels[2 * fabric.schedule[0].links[0]] == "top:swp1>tor-a"
    with pytest.raises(InputError, match=r"line 8: .*'gpu22': did you mean 'gpu2'"):
        difffabric.load(saved(tmp_path, text.replace('"gpu2"', '"gpu22"'), "s.toml"))


def test_a_built_fabric_takes_the_users_names(tmp_path):
    text = """
    traffic = [{kind = "all-to-all", size = "1 MB"}]
    [fabric]
    kind = "gpu-cluster"
    servers = 2
    gpus_per_server = 2
    spines = 1
    names = {servers = ["a", "b"], nics = ["mlx5_0", "mlx5_3"], switches = ["r0", "r1", "top"]}
    """
    fabric = difffabric.load(saved(tmp_path, text, "s.toml")).fabric
    assert fabric.port_labels[fabric.port_names.index("7>3")] == "r1>b/mlx5_3"
    with pytest.raises(InputError, match="2 names, but the fabric has 3"):
        difffabric.load(saved(tmp_path, text.replace(', "top"', ""), "s.toml"))


def test_traffics_side_by_side_in_python_are_named_apart():
    send = Traffic.of(0, 1, 1)
    names = Scenario(star(2), [send, send.named("mine"), send]).traffic.job_names
    assert names == ("traffic 1", "mine", "traffic 3")


def test_cabling_and_traffic_need_no_scenario(tmp_path):
    messages = saved(tmp_path, "src,dst,bytes\n0,3,5\n", "m.csv")
    scenario = difffabric.load(saved(tmp_path, CABLES), traffic=messages)
    assert (scenario.fabric.node_names[:4], scenario.nic.name) == (HOSTS, "connectx")


def test_a_server_of_several_nics_is_refused_as_a_receiver_with_the_name_to_use(tmp_path):
    fabric = '[fabric]\nkind = "gpu-cluster"\nservers = 2\n'
    incast = '[[traffic]]\nkind = "incast"\nreceiver = "server1"\nsize = "1 MB"\n'
    (tmp_path / "s.toml").write_text(fabric + incast)
    with pytest.raises(InputError, match='one host, not 8: name one, as "host8"'):
        difffabric.load(tmp_path / "s.toml")
