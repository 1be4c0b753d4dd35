import pytest

from difffabric.errors import InputError
from difffabric.fabric.names import Devices, one_spelling, port_key


def test_ports_are_the_same_under_short_and_long_names_and_no_others():
    ports = [
        ["Ethernet33/1", "Et33/1", "Eth33/1", "ethernet 33/1", "e33/1", "ethernet-33/1"],
        ["Ethernet3/31"],
        ["Ethernet0", "ETHERNET0"],
        ["eth0"],
        ["HundredGigE1/0/1", "Hu1/0/1", "HGE1/0/1"],
        ["TenGigabitEthernet1/0/1", "Te1/0/1"],
        ["et-0/0/1", "et-0/0/1.0"],
        ["et-0/0/1:0"],
        ["Port-Channel10", "Po10"],
        ["mlx5_0", "MLX5_0"],
        ["swp1s0", "SWP1S0"],
        ["swp10"],
    ]
    keys = [{port_key(name) for name in spellings} for spellings in ports]
    assert all(len(each) == 1 for each in keys) and len(set().union(*keys)) == len(ports)


def test_a_device_is_found_in_any_letter_case_with_or_without_its_domain():
    devices = Devices(["leaf1", "leaf2.example.com", "tor.pod1", "tor.pod2", "10.0.0.1"])
    assert devices.find("LEAF1.example.com.") == devices.find("leaf1(FDO21120U8N)") == "leaf1"
    assert devices.find("Leaf2") == "leaf2.example.com"
    assert devices.find("tor.pod2.example.com") == "tor.pod2"
    assert not any(map(devices.find, ["leaf10", "leaf2.example.org", "10.0.0.2", "10", ""]))
    with pytest.raises(InputError, match=r"'tor' could be 'tor\.pod1' or 'tor\.pod2'"):
        devices.find("tor")


def test_devices_in_two_domains_stay_apart():
    names = ["a.pod1.net", "A.pod1", "a.pod2.net", "B", "b", "b.example.com"]
    assert list(one_spelling(names).values()) == ["A.pod1", "A.pod1", "a.pod2.net", "b", "b", "b"]
    with pytest.raises(InputError, match="could be"):
        one_spelling([*names, "a"])
