"""Does the advice slow traffic that it was never shown?

    python experiments/tuning_safety.py --out DIR [--seeds FROM TO] [--nic NAME]... [--ns3 BINARY]

Each seed gives a fabric, today's setting, congested traffic to tune for, and five other workloads.
Those run under both settings on new marks and ECMP draws. With --ns3, they and the tuned traffic
also run there, where stock ns-3 can: under its own NIC, and without dependencies.
Each result is kept in DIR, and one that is there already is not made again.
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import difffabric
from difffabric import Scenario, Setting, Traffic, backend, batch, traffic
from difffabric.control.laws import law_of
from difffabric.engine.build import build, per_port, route
from difffabric.engine.padding import fitted, shared_size
from difffabric.fabric import fat_tree, leaf_spine, star
from difffabric.fabric.routing import NO_PORT
from difffabric.formats.ns3.run import run_ns3

NICS = ("connectx", "hpcc-ns3")
PRESETS = ("hpcc", "hpcc-paper-timers", "simai", "connectx", "sonic", "cumulus")
DRAWS, NS3_DRAWS, TOO_SLOW = 16, 3, 0.05


def random_fabric(random):
    options = {
        "gbps": random.choice([25.0, 100.0, 100.0, 200.0, 400.0]),
        "buffer_bytes": random.choice([8, 16, 32]) * 2**20,
    }
    kind = random.choice(["star", "leaf-spine", "leaf-spine", "leaf-spine", "fat tree"])
    if kind == "star":
        return star(int(random.integers(9, 16)), **options)
    if kind == "fat tree":
        return fat_tree(4, **options)
    leaves, spines = random.choice([2, 3, 4]), random.choice([1, 2, 2, 4])
    return leaf_spine(int(leaves), 4, spines=int(spines), **options)


def busy_traffic(random, hosts, bytes_a_ms):
    """An incast, an all-to-all, or both, of 1 to 4 ms at host speed."""
    size, order = random.uniform(1, 4) * bytes_a_ms, random.permutation(hosts)
    senders = order[1 : random.integers(6, hosts)]
    incast = traffic.incast(senders, int(order[0]), round(size / len(senders)))
    all_to_all = traffic.all_to_all(order[: random.integers(6, min(hosts, 12) + 1)], round(size))
    return [incast, all_to_all, Traffic.merge([incast, all_to_all])][random.integers(3)]


def congests(fabric, messages):
    """Whether some port must carry a third more than any host sends."""
    ports = route(Scenario(fabric, messages)).data
    message, hop = np.nonzero(ports != NO_PORT)
    load = np.bincount(ports[message, hop], messages.bytes[message], fabric.ports)
    return load.max() > 1.33 * load[fabric.is_nic].max()


def other_workloads(random, hosts, bytes_a_ms):
    """Five of seven families, none of them a guard's, of 0.3 to 12 ms at host speed."""

    def some(least, most):
        return random.permutation(hosts)[: random.integers(least, min(most, hosts) + 1)]

    def random_pairs(size):
        src = random.integers(hosts, size=(count := random.integers(4, 2 * hosts)))
        dst = (src + random.integers(1, hosts, count)) % hosts
        sizes = (size * random.uniform(0.05, 0.6, count)).round()
        return Traffic.of(
            src, dst, sizes, start_us=random.uniform(0, 300 * size / bytes_a_ms, count)
        )

    def poisson(size):
        load, duration_us = random.uniform(0.3, 0.8), 1000 * size / bytes_a_ms
        return traffic.poisson(
            hosts,
            round(size * load * hosts / 60),
            load=load,
            duration_us=duration_us,
            gbps=bytes_a_ms / 125_000,
            seed=int(random.integers(2**30)),
        )

    def parameter_server(size):
        servers, workers = np.split(some(5, 10), [random.integers(1, 3)])
        return traffic.parameter_server(
            workers, servers, round(size / 4 / len(workers)), iterations=2
        )

    def skewed_all_to_all(size):
        ranks = some(5, 10)
        src, dst = (each[~np.eye(len(ranks), dtype=bool)] for each in np.meshgrid(ranks, ranks))
        share = random.dirichlet(np.full(hosts, 2.0))[dst] * hosts / len(ranks)
        return Traffic.of(src, dst, (size * share / 2).round() + 1000)

    def staggered_writes(size):
        stores, writers = np.split(some(7, 14), [2])
        start_us = np.sort(random.uniform(0, 500 * size / bytes_a_ms, len(writers)))
        sizes = (2 * size / len(writers) * random.uniform(0.3, 1.7, len(writers))).round()
        return Traffic.of(writers, random.choice(stores, len(writers)), sizes, start_us=start_us)

    families = {
        "ring all-reduce": lambda size: traffic.all_reduce(some(4, 8), size / 2),
        "tree all-reduce": lambda size: traffic.all_reduce(
            some(4, 8), size / 2, algorithm="tree", rounds=4
        ),
        "parameter server": parameter_server,
        "Poisson arrivals": poisson,
        "random pairs": random_pairs,
        "skewed all-to-all": skewed_all_to_all,
        "staggered writes": staggered_writes,
    }
    sizes = bytes_a_ms * np.exp(random.uniform(np.log(0.3), np.log(12), 5))
    names = random.choice([*families], 5, replace=False).tolist()
    return {name: families[name](size) for name, size in zip(names, sizes, strict=True)}


def drawn(seed, nic):
    """The scenario to tune, and then the others."""
    random = np.random.default_rng(seed)
    fabric, preset = random_fabric(random), str(random.choice(PRESETS))
    size = len(fabric.hosts), 125_000 * fabric.host_gbps
    tries = (busy_traffic(random, *size) for _ in range(100))
    workloads = {"tuned for": next(each for each in tries if congests(fabric, each))}
    workloads |= other_workloads(random, *size)
    return [Scenario(fabric, each, preset, nic, name=name) for name, each in workloads.items()]


def in_the_model(scenarios, setting):
    """Each scenario's mean completion, today and under the setting."""
    models = [build(each.replace(ecmp_seed=n)) for each in scenarios for n in range(DRAWS)]
    size, forms = shared_size(models), [scenarios[0].setting, setting]
    runs = [
        batch.Run(fitted(model, size), per_port(scenarios[0], form, spelled_out=True), seed)
        for form in forms
        for seed, model in enumerate(models)
    ]
    times_us = [each.completion_us for each in batch.run_many(runs, law_of("sampled"))]
    return np.reshape(times_us, (2, -1, DRAWS)).astype(float).mean(axis=-1).T


def in_ns3(scenario, setting, binary, expected_us):
    def completion_us(setting, seed):
        with tempfile.TemporaryDirectory() as folder:
            run = run_ns3(scenario, setting, binary, Path(folder), expected_us, seed=seed)
        return run.completion_us

    with ThreadPoolExecutor(2) as pool:
        settings = [scenario.setting, setting] * NS3_DRAWS
        times_us = [*pool.map(completion_us, settings, np.repeat(range(NS3_DRAWS), 2).tolist())]
    return np.reshape(times_us, (-1, 2)).mean(axis=0)


def kept(path, make):
    if not path.exists():
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())


def rows(seed, nic, options):
    scenarios = drawn(seed, nic)

    def tuning():
        tuned = difffabric.tune(scenarios[0])
        found = {"keep": tuned.keep, "verdict": tuned.verdict, "seconds": tuned.seconds}
        times_us = in_the_model(scenarios, tuned.setting).tolist()
        return found | {"setting": tuned.setting.to_dict(), "times_us": times_us}

    found = kept(options.out / f"{nic}-{seed}.json", tuning)
    print(f"\n{nic} {seed}, {found['seconds']:.0f} s: {found['verdict']}")
    setting = Setting.from_dict(found["setting"])
    for scenario, (before_us, after_us) in zip(scenarios, found["times_us"], strict=True):
        row = {"nic": nic, "seed": seed, "keep": found["keep"], "traffic": scenario.name}
        row |= {"today_us": before_us, "model": after_us / before_us - 1}
        can_run = nic == "hpcc-ns3" and not scenario.traffic.has_dependencies
        if options.ns3 and can_run and not found["keep"]:
            before_us, after_us = kept(
                options.out / f"ns3-{seed}-{scenario.name}.json",
                lambda s=scenario, us=before_us: in_ns3(s, setting, options.ns3, us).tolist(),
            )
            row["ns-3"] = after_us / before_us - 1
        print(
            "   ",
            {k: round(v, 3) if isinstance(v, float) else v for k, v in row.items()},
            flush=True,
        )
        yield row


def summary(table):
    for nic, own in table.groupby("nic"):
        print(
            f"\n{nic}: keep on {own.groupby('seed')['keep'].all().sum()} of {own['seed'].nunique()}"
        )
        for where in own.filter(["model", "ns-3"]).dropna(axis=1, how="all"):
            advised = own[~own["keep"]].dropna(subset=where)
            tuned, others = (
                advised.query(f"traffic {op} 'tuned for'")[where] for op in ("==", "!=")
            )
            print(
                f"  {where}: tuned traffic {tuned.median():+.1%} at the median, worst "
                f"{tuned.max():+.1%}; {len(others)} others {others.median():+.1%}, worst "
                f"{others.max():+.1%}, {(others > TOO_SLOW).sum()} over {TOO_SLOW:.0%}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs=2, default=(20, 40), metavar=("FROM", "TO"))
    parser.add_argument("--nic", action="append", choices=NICS)
    parser.add_argument("--ns3", type=Path, help="HPCC's build/scratch/third")
    arguments = parser.parse_args()
    arguments.out.mkdir(exist_ok=True)
    backend.prepare()
    cases = [(seed, nic) for seed in range(*arguments.seeds) for nic in arguments.nic or NICS]
    summary(pd.DataFrame(row for case in cases for row in rows(*case, arguments)))
