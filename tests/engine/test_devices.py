"""What devices hold is by device: knobs by NIC, and a buffer by switch."""

import numpy as np
import pytest
import small

from difffabric import Scenario, Traffic, build, run
from difffabric.fabric import leaf_spine

pytestmark = pytest.mark.slow


def test_a_nic_with_a_floor_at_line_rate_alone_is_never_cut():
    scenario = small.incast(4e6)
    model, fabric = build(scenario), scenario.fabric
    alike = scenario.setting.by_nic(model.network.ports)
    np.testing.assert_allclose(run(model, alike).finish_us, run(model, scenario.setting).finish_us)
    floor_mbps = np.array(alike.min_rate_mbps)
    floor_mbps[fabric.port_names.index("3>5")] = 100_000
    finish_us = np.array(run(model, alike.replace(min_rate_mbps=floor_mbps)).finish_us)
    assert finish_us[2] < 0.3 * np.delete(finish_us, 2).min()


def test_only_the_switch_with_the_small_buffer_pauses():
    traffic = Traffic.of([1, 2, 3, 5, 6, 7], [0, 0, 0, 4, 4, 4], 2e6)
    scenario = Scenario(leaf_spine(2, 4, spines=1), traffic, "pfc-only")
    model, fabric = build(scenario), scenario.fabric
    buffer_bytes = np.array(model.network.buffer_bytes)
    buffer_bytes[0] = 2**21
    network = model.network.replace(buffer_bytes=buffer_bytes)
    paused_us = run(model._replace(network=network), scenario.setting).port_paused_us
    assert fabric.port_node[np.flatnonzero(paused_us)].tolist() == [1, 2, 3]
