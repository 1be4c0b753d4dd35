import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import shortest_path

from difffabric import Fabric, InputError, Scenario, Traffic, load
from difffabric.engine.build import route
from difffabric.fabric import fat_tree, leaf_spine
from difffabric.fabric.routing import ecmp_routes


def nodes(fabric, ports):
    """The nodes that a route visits. Each port must leave where the one before arrived."""
    ports = ports[ports >= 0]
    assert (fabric.port_node[ports[1:]] == fabric.port_peer[ports[:-1]]).all()
    return [fabric.port_node[ports[0]], *fabric.port_peer[ports]]


@pytest.mark.parametrize("fabric", [leaf_spine(3, 2), fat_tree(4)], ids=["leaf-spine", "fat-tree"])
def test_routes_are_shortest_paths_there_and_back(fabric):
    links = coo_array((np.ones(fabric.ports), (fabric.port_node, fabric.port_peer)))
    hops = shortest_path(links.tocsr(), unweighted=True)
    src, dst = np.nonzero(~np.eye(len(fabric.hosts), dtype=bool))
    routes = ecmp_routes(fabric, src, dst, np.zeros_like(src))
    for a, b, data, ack in zip(src, dst, *routes, strict=True):
        there, back = nodes(fabric, data), nodes(fabric, ack)
        assert (there[0], there[-1], back[0], back[-1]) == (a, b, b, a)
        assert len(there) == len(back) == hops[a, b] + 1


def test_ecmp_spreads_flows_evenly_and_a_seed_redraws_them():
    fabric, flows = leaf_spine(2, 4), np.arange(4000)

    def uplinks(seed):
        return ecmp_routes(fabric, 0 * flows, 0 * flows + 4, flows, seed).data[:, 1]

    assert np.unique(uplinks(0), return_counts=True)[1] == pytest.approx([1000] * 4, rel=0.1)
    assert (uplinks(1) == uplinks(1)).all()
    assert (uplinks(0) == uplinks(1)).mean() == pytest.approx(1 / 4, abs=0.05)


@pytest.mark.parametrize("case", ["all-to-all-16", "three-tier-16"])
def test_the_default_hash_makes_the_collisions_that_ns3_made(reference, case):
    recorded, hashed = (load(reference / case / name) for name in ("scenario.toml", "config.txt"))
    assert (hashed.traffic.path < 0).all()

    def sharers(scenario):
        """Which spine is which is arbitrary; which messages meet on a port is not."""
        return [
            {tuple(np.flatnonzero((ports == port).any(axis=1))) for port in np.unique(ports)}
            for ports in route(scenario)
        ]

    assert sharers(hashed) == sharers(recorded)
    assert sharers(hashed.replace(ecmp_seed=1)) != sharers(recorded)


def test_a_given_path_is_followed():
    fabric = leaf_spine(2, 4)
    routes = route(Scenario(fabric, Traffic.of(0, 4, [1, 1], path=[[8, 10, 9], [8, 13, 9]])))
    assert [nodes(fabric, each) for each in routes.data] == [[0, 8, 10, 9, 4], [0, 8, 13, 9, 4]]


def test_a_path_over_a_missing_link_is_named():
    with pytest.raises(InputError, match="from node 8 to 9, which no link joins"):
        route(Scenario(leaf_spine(2, 4), Traffic.of(0, 4, 1, path=[[8, 9]])))


def test_hosts_do_not_forward():
    chain = Fabric.of(
        [(a, b, 100, 1) for a, b in [(0, 3), (3, 1), (1, 4), (4, 2)]], switches=[3, 4]
    )
    with pytest.raises(InputError, match=r"0 .*\b2\b"):
        route(Scenario(chain, Traffic.of(0, 2, 1)))
