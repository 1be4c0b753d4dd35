"""The sets of ports that multipath routes use, against a plain enumeration of shortest paths."""

import numpy as np
import pytest

from difffabric import InputError, Scenario, Traffic, build
from difffabric.engine.build import route
from difffabric.engine.multipath import shortest_queue_shares
from difffabric.fabric import CapacityChange, fat_tree, gpu_cluster, leaf_spine, star, trunks
from difffabric.fabric.routing import NO_PORT, ecmp_routes


def shortest_paths(fabric, up, nic, dst):
    """Breadth first, as lists of ports."""
    paths = [[nic]]
    while not (arrived := [path for path in paths if fabric.port_peer[path[-1]] == dst]):
        paths = [
            [*path, port]
            for path in paths
            if fabric.port_peer[path[-1]] not in fabric.hosts
            for port in np.flatnonzero(fabric.port_node == fabric.port_peer[path[-1]])
            if up[port // 2] and fabric.port_peer[port] not in fabric.port_node[path]
        ]
    return arrived


@pytest.mark.parametrize(
    "fabric",
    [
        fat_tree(4),
        leaf_spine(3, 2, dual_homed=True),
        leaf_spine(3, 4, spines=2, oversubscription=1, uplink_gbps=100),
        gpu_cluster(4, gpus_per_server=2, servers_per_leaf=2, spines=3),
    ],
)
@pytest.mark.parametrize("failures", [0, 1])
def test_each_hop_has_the_ports_of_all_shortest_paths(fabric, failures):
    random = np.random.default_rng(0)
    up = ~np.isin(np.arange(len(fabric.ends)), random.choice(fabric.uplinks, failures))
    src, dst = np.array([random.choice(fabric.hosts, 2, replace=False) for _ in range(30)]).T
    routes = ecmp_routes(fabric, src, dst, 0 * src, up=up).data
    found = trunks.trunks_of(fabric, routes[None], dst, up[None])
    ports_of = found.lanes.groupby("trunk")["port"].agg(set)
    for one, along, end in zip(routes, found.trunk[0], dst, strict=True):
        hops = [{p} if t == trunks.NONE else ports_of[t] for p, t in zip(one, along, strict=True)]
        expected = [*map(set, zip(*shortest_paths(fabric, up, one[0], end), strict=True))]
        assert [ports for ports in hops if ports != {NO_PORT}] == expected


def test_connections_between_two_pods_share_their_trunks():
    """With k = 8, a pair of hosts has 16 paths, and two pods 16 × 16 pairs."""
    src, dst = np.mgrid[:16, 16:32].reshape(2, -1)
    model = build(Scenario(fat_tree(8).replace(routing="spray"), Traffic.of(src, dst, 1)))
    from_leaves, to_core, from_core, to_leaves = 4 * 4, 4 * 16, 16, 4 * 4
    assert len(model.network.trunks.lanes.port) == from_leaves + to_core + from_core + to_leaves


def test_a_fabric_with_no_choices_builds_as_under_ecmp():
    fabric = star(3).replace(routing="adaptive", schedule=(CapacityChange(5, (0,), 0),))
    model = build(Scenario(fabric, Traffic.of(0, 1, 1)))
    assert model.network.trunks is None and model.forwarding is None


def test_too_many_lanes_are_refused(monkeypatch):
    monkeypatch.setattr(trunks, "MAX_LANES", 7)
    with pytest.raises(InputError, match="8 queue shares, over the limit of 7"):
        build(Scenario(leaf_spine(2, 4).replace(routing="spray"), Traffic.of(0, 4, 1)))


def test_a_given_path_is_kept_until_one_of_its_links_fails():
    fabric = leaf_spine(2, 2)
    failed = (CapacityChange(0, (fabric.ends.tolist().index([5, 6]),), 0),)
    traffic = Traffic.of(0, 2, [1, 1], path=[[4, 6, 5], [4, 7, 5]])
    for schedule, spines in (((), [6, 7]), (failed, [7, 7])):
        routes = route(Scenario(fabric.replace(schedule=schedule), traffic))
        assert fabric.port_peer[routes.data[:, 1]].tolist() == spines
    assert fabric.port_peer[routes.ack[:, 1]].tolist() == [7, 7]


def test_a_detour_may_be_longer_than_the_route():
    fabric = leaf_spine(3, 1, spines=2)
    failed = tuple(fabric.ends.tolist().index(ends) for ends in ([3, 6], [4, 7]))
    fabric = fabric.replace(schedule=(CapacityChange(0, failed, 0),))
    ports = route(Scenario(fabric, Traffic.of(0, 1, 1))).data[0]
    assert fabric.port_peer[ports].tolist() == [3, 7, 5, 6, 4, 1]


@pytest.mark.parametrize(
    ("excess", "arriving", "taken"),
    [
        ([-100, -100, -10], 15, [5, 5, 5]),
        ([-100, -100, -10], 110, [50, 50, 10]),
        ([-100, -100, -10], 240, [110, 110, 20]),
        ([-100, 20, 500], 160, [140, 20, 0]),
        ([1e7, 1e7 + 64, 3e7], 128, [96, 32, 0]),
    ],
)
def test_bytes_join_the_shortest_queues(excess, arriving, taken):
    real = np.array([[True]] * 3 + [[False]])
    shares = shortest_queue_shares(np.c_[[*excess, -1e3]], real, np.array([float(arriving)]))
    assert arriving * np.asarray(shares[:, 0]) == pytest.approx([*taken, 0], abs=1e-3)
