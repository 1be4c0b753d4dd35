"""Fabrics and traffic that operators have, each with a result that follows from arithmetic."""

import tracemalloc

import numpy as np
import pytest
import small
from cli_support import run

from difffabric import Scenario, Traffic, traffic
from difffabric.engine.build import build
from difffabric.fabric import star


@pytest.mark.slow
def test_a_stated_pause_threshold_below_the_longest_queue_gives_pauses(tmp_path):
    def simulated(table):
        (path := tmp_path / "s.toml").write_text(small.INCAST_TOML + table)
        return run("simulate", path, "--no-diagnosis", "--json").json

    free, limited = simulated(""), simulated('[fabric.pfc]\nthreshold = "100 KB"')
    assert free["paused_us"] == 0 < limited["paused_us"]
    assert limited["peak_queue_kb"] == pytest.approx(4 * 100, rel=0.3)  # of each sender


def test_a_workers_share_for_its_own_server_crosses_no_link():
    made = traffic.parameter_server(4, [0, 1, 2, 3], 4e6)
    sent = np.bincount(made.src, made.bytes * made.crosses)
    assert sent.tolist() == [2 * 3 / 4 * 4e6] * 4


@pytest.mark.slow
def test_a_long_chain_of_messages_takes_little_memory():
    count = 15_000
    src = np.arange(count) % 4
    chain = Traffic.of(src, (src + 1) % 4, 1e4, after=[[], *([i] for i in range(count - 1))])
    tracemalloc.start()
    try:
        model = build(Scenario(star(4), chain, nic="hpcc-ns3"))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 5e7 and len(model.schedule.first) < 100  # connections
