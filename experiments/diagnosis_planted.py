"""How often the diagnosis names a planted cause first, among harmless traffic on a small fabric."""

import argparse

import numpy as np
import pandas as pd

from difffabric import Scenario, Traffic, backend, diagnose, simulate
from difffabric.fabric import leaf_spine
from difffabric.fabric.topology import CapacityChange

CAUSES = ("incast", "ECMP collision", "slow link", "slow recovery")
LEAVES, SPINES = np.arange(16, 20), np.arange(20, 24)
QUICK = {"increase_timer_us": 55, "ai_mbps": 200, "hai_mbps": 1000}


def planted(cause, seed, nic="hpcc-ns3"):
    """The scenario, and the ports (by id) at which the cause lies.

    Every host sends one message to a host on another leaf, over a spine of its own, so that no two
    share a link. The cause changes a few messages, or one link.
    """
    random = np.random.default_rng([seed, CAUSES.index(cause)])
    fabric = leaf_spine(4, 4, spines=4, buffer_bytes=random.choice([4, 8, 32]) * 2**20)
    src, spine = np.arange(16), np.arange(16) % 4
    dst, size = (src + 4 * random.integers(1, 4)) % 16, random.uniform(4e6, 8e6, 16)
    start_us, knobs, one = random.uniform(0, 50, 16), QUICK, random.integers(16)
    on_leaf = np.flatnonzero((src // 4 == one // 4) & (src != one))
    others = random.permutation(np.setdiff1d(src, [one, dst[one]]))
    others = others[others // 4 != dst[one] // 4]
    last_hop = f"{LEAVES[dst[one] // 4]}>{dst[one]}"
    uplink = f"{LEAVES[one // 4]}>{SPINES[spine[one]]}"
    if cause == "incast":
        dst[others[: random.integers(4, 10)]] = dst[one]
        ports = [last_hop]
    elif cause == "ECMP collision":
        spine[random.permutation(on_leaf)[: random.integers(1, 4)]] = spine[one]
        ports = [uplink, f"{SPINES[spine[one]]}>{LEAVES[dst[one] // 4]}"]
    elif cause == "slow link":  # rated slower, or degraded during the run
        ports = [random.choice([uplink, last_hop])]
        link, share = fabric.port_names.index(ports[0]) // 2, random.uniform(0.2, 0.5)
        if random.random() < 0.5:
            fabric = fabric.replace(gbps=fabric.gbps * np.where(np.arange(32) == link, share, 1))
        else:
            fabric = fabric.replace(schedule=(CapacityChange(100.0, (link,), share),))
        ports.append(">".join(ports[0].split(">")[::-1]))
    else:  # a short burst makes a long message cut its rate, which then rises slowly
        burst = others[: random.integers(2, 5)]
        dst[burst], size[burst], size[one] = dst[one], 6e5, 2e7
        ports, knobs = [last_hop], {"increase_timer_us": random.integers(600, 1500), "ai_mbps": 5}
    there = np.column_stack([LEAVES[src // 4], SPINES[spine], LEAVES[dst // 4]])
    traffic = Traffic.of(src, dst, size, start_us=start_us, path=there, ack_path=there[:, ::-1])
    scenario = Scenario(fabric, traffic, nic=nic, name=f"{cause} {seed}")
    return scenario.replace(setting=scenario.setting.replace(**knobs)), ports


def named_first(cause, seed, nic="hpcc-ns3"):
    """The first finding's cause, and whether its port is where the cause was planted."""
    scenario, ports = planted(cause, seed, nic)
    findings = diagnose(simulate(scenario, seed=seed, record=True)).findings
    if not len(findings):
        return "nothing", False
    fabric = scenario.fabric
    return findings["cause"][0], fabric.port_names[
        fabric.port_labels.index(findings["port"][0])
    ] in ports


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(100, 105), metavar=("FROM", "TO"))
    seeds = range(*parser.parse_args().seeds)
    rows = [
        (nic, cause, seed, *named_first(cause, seed, nic))
        for nic in ("hpcc-ns3", "connectx")
        for cause in CAUSES
        for seed in seeds
    ]
    table = pd.DataFrame(rows, columns=["nic", "planted", "seed", "named", "at_its_port"])
    table["right"] = table["planted"] == table["named"]
    print(table[~(table["right"] & table["at_its_port"])].to_string(index=False))
    print(table.groupby(["planted", "nic"])[["right", "at_its_port"]].sum())
    print(f"The planted cause is named first in {table['right'].sum()} of {len(table)}.")


if __name__ == "__main__":
    backend.prepare()
    main()
