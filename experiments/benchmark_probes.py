"""The measurements of benchmark.py. Each runs in a process of its own, and prints JSON."""

import json
import resource
import sys
import time
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import jax
import numpy as np

import difffabric
from difffabric import batch
from difffabric.control.knobs import KNOBS
from difffabric.engine import compiling
from difffabric.fabric import leaf_spine, star
from difffabric.formats.reference import read_case
from difffabric.traffic import incast, poisson

SETTINGS = 256
# What one core can do at best: two 8-lane vector operations and 32 bytes of L2 cache a cycle.
GHZ, OPERATIONS_A_CYCLE, BYTES_A_CYCLE = 2.6, 16, 32


def timed(function):
    began = time.perf_counter()
    answer = jax.block_until_ready(function())
    return time.perf_counter() - began, answer


def warm(function):
    """Seconds of a call, as the median of a second's worth and at least 5; and of compiling."""
    first_s, times = timed(function)[0], []
    while len(times) < 5 or sum(times) < 1:
        times.append(timed(function)[0])
    return median(times), first_s - median(times)


def peak_mib():
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def platform():
    return f"Python {sys.version.split()[0]}, jax {jax.__version__}, {jax.devices()[0].device_kind}"


def one_run(folder):
    case, seeds = read_case(Path(folder)), count()
    slots = len(difffabric.build(case.scenario).schedule.first)
    run_s, compile_s = warm(lambda: difffabric.simulate(case.scenario, seed=next(seeds)))
    results = [difffabric.simulate(case.scenario, seed=seed) for seed in range(3)]
    true_us = case.runs.query("setting == 'hpcc'")["completion_us"].mean()
    steps = np.mean([result.steps for result in results])
    return {
        "run_ms": 1000 * run_s,
        "compile_s": compile_s,
        "slots": slots,
        "steps": steps,
        "ns_a_slot_step": 1e9 * run_s / slots / steps,
        "completion_error": np.mean([result.completion_us for result in results]) / true_us - 1,
    }


def random_settings(scenario):
    """Log-uniform over the tuner's ranges."""
    draw, settings = np.random.default_rng(0), []
    knobs = [KNOBS[name] for name in scenario.nic.knobs if KNOBS[name].search]
    for _ in range(SETTINGS):
        values = {}
        for knob in knobs:
            low, high = np.array(knob.search) * (scenario.fabric.host_gbps / 100) ** knob.scales
            value = np.exp(draw.uniform(*np.log([low, high]))) if low else draw.uniform(low, high)
            values[knob.name] = float(knob.snap(value))
        values["kmin_kb"], values["kmax_kb"] = sorted((values["kmin_kb"], values["kmax_kb"]))
        settings.append(difffabric.Setting.from_dict(values))
    return settings


def sweep(folder):
    scenario = difffabric.load(Path(folder, "scenario.toml"))
    settings = random_settings(scenario)
    first_s, table = timed(lambda: difffabric.sweep(scenario, settings, results=True))
    sweep_s = min(timed(lambda: difffabric.sweep(scenario, settings))[0] for _ in range(2))
    return {
        "ms_a_setting": 1000 * sweep_s / SETTINGS,
        "compile_s": first_s - sweep_s,
        "mean_steps": np.mean([result.steps for result in table["result"]]),
    }


def vmapped(folder):
    """Seconds of CPU time, once compiled."""
    scenario = difffabric.load(Path(folder, "scenario.toml"))
    settings = random_settings(scenario)
    together = jax.jit(jax.vmap(lambda setting: difffabric.simulate(scenario, setting).cost_us))
    uses = {
        "vmap_s": partial(together, batch.stack(settings)),
        "sweep_s": partial(difffabric.sweep, scenario, settings),
    }
    times = {name: [] for name in uses}
    for name in [*uses] * 4:
        began = time.process_time()
        jax.block_until_ready(uses[name]())
        times[name].append(time.process_time() - began)
    least = {name: min(each) for name, each in times.items()}
    return least | {"over_sweep": least["vmap_s"] / least["sweep_s"]}


def cost_of(member, model):
    return difffabric.run(model, *member).cost_us


def wide(folder, width, order=None):
    """Random settings, so many under one `vmap`; a width of 1 takes them one after another."""
    scenario, width = difffabric.load(Path(folder)), int(width)
    if order == "any order":
        compiling.options().pop("xla_gpu_exclude_nondeterministic_ops", None)
    settings, count = batch.stack(random_settings(scenario)), 16 if width == 1 else width
    members = (batch.take(settings, np.arange(count) % SETTINGS), np.arange(count))
    costs = partial(batch.spread, cost_of, members, difffabric.build(scenario), width=width)
    (first_s, first), (again_s, again) = timed(costs), timed(costs)
    return {
        "runs_a_second": count / again_s,
        "compile_s": first_s - again_s,
        "repeats": np.array_equal(first, again),
        "first_cost_us": first[0],
    }


def a_step(example):
    """Of one run, on the default device."""
    scenario = difffabric.load(example)
    model = difffabric.build(scenario)
    timed(lambda: difffabric.run(model._replace(limit_us=0 * model.limit_us), scenario.setting))
    run_s, result = timed(lambda: difffabric.run(model, scenario.setting))
    return {"step_us": 1e6 * run_s / int(result.steps)}


def smooth_cost(scenario):
    return lambda setting: difffabric.simulate(scenario, setting, mode="smooth").cost_us


def gradient(folder):
    scenario = difffabric.load(Path(folder, "scenario.toml"))
    cost, slope = jax.jit(smooth_cost(scenario)), jax.jit(jax.grad(smooth_cost(scenario)))
    forward_s, _ = warm(lambda: cost(scenario.setting))
    slope_s, compile_s = warm(lambda: slope(scenario.setting))
    return {
        "forward_ms": 1000 * forward_s,
        "gradient_ms": 1000 * slope_s,
        "forward_runs": slope_s / forward_s,
        "compile_s": compile_s,
    }


def gradient_memory(megabytes):
    scenario = difffabric.Scenario(star(33), incast(range(1, 33), 0, 1e6 * float(megabytes)))
    program = jax.jit(jax.grad(smooth_cost(scenario))).lower(scenario.setting).compile()
    slope_s, _ = warm(lambda: program(scenario.setting))
    steps = int(difffabric.simulate(scenario, mode="smooth").steps)
    return {
        "steps": steps,
        "us_a_step": 1e6 * slope_s / steps,
        "program_mib": program.memory_analysis().temp_size_in_bytes / 2**20,
        "process_mib": peak_mib(),
    }


def end_to_end(make):
    """Loading and routing; then one run, apart from its compilation."""
    load_s, (scenario, model) = timed(lambda: (made := make(), difffabric.build(made)))
    lower = partial(jax.jit(difffabric.run).lower, model, scenario.setting)
    compile_s, program = timed(lambda: lower().compile(compiling.options()))
    run_s, result = timed(lambda: program(model, scenario.setting))
    if not result.finished:
        raise RuntimeError(f"{scenario.name} did not finish")
    memory = program.memory_analysis()
    return {
        "messages": len(scenario.traffic),
        "slots": len(model.schedule.first),
        "steps": int(result.steps),
        "load_s": load_s,
        "compile_s": compile_s,
        "run_s": run_s,
        "load_and_run_s": load_s + run_s,
        "program_mib": (memory.temp_size_in_bytes + memory.argument_size_in_bytes) / 2**20,
        "process_mib": peak_mib(),
    }


def whole(example, routing="ecmp"):
    def make():
        scenario = difffabric.load(example)
        return scenario.replace(fabric=scenario.fabric.replace(routing=routing))

    return end_to_end(make)


def grown(leaves):
    """Every host sends 1 MB to each of 16 others, drawn at random."""

    def make():
        fabric, draw = leaf_spine(int(leaves), 16, spines=16), np.random.default_rng(0)
        src = np.repeat(fabric.hosts, 16)
        dst = (src + draw.integers(1, len(fabric.hosts), len(src))) % len(fabric.hosts)
        return difffabric.Scenario(fabric, difffabric.Traffic.of(src, dst, 1e6))

    jax.devices()  # starting the back end is no part of loading
    return end_to_end(make)


def small_messages(count):
    """Messages of 10 kB among 16 hosts, at a third of their speed, until there are so many."""

    def make():
        duration_us = int(count) * 1e4 / (16 * 12_500 / 3)
        traffic = poisson(16, 1e4, load=1 / 3, duration_us=duration_us, gbps=100)
        return difffabric.Scenario(star(16), traffic)

    jax.devices()
    return end_to_end(make)


def step_bound(folder):
    """A step's operations, as XLA counts them, and the bytes of state that it reads and writes."""
    scenario = difffabric.load(Path(folder, "scenario.toml"))
    model = difffabric.build(scenario)
    src, dst = (end[model.schedule.first] for end in (scenario.traffic.src, scenario.traffic.dst))
    network, paths = difffabric.connect(scenario.fabric, src, dst, scenario.nic)
    state = difffabric.init(network, paths, scenario.setting)
    cost = jax.jit(difffabric.step).lower(network, state).cost_analysis()
    past = state.history
    lines = (past.marking, past.age_us, past.delivered, past.burst_bytes)
    rings = (state.queues.ring, state.queues.ring_tick, state.backlog.ring, *jax.tree.leaves(lines))
    touched = sum(x.nbytes for x in jax.tree.leaves(state)) - sum(ring.nbytes for ring in rings)
    operations, moved = (cost["flops"] + cost["transcendentals"]) / len(src), 2 * touched / len(src)
    return {
        "operations_a_slot": operations,
        "bytes_a_slot": moved,
        "bound_ns": max(operations / OPERATIONS_A_CYCLE, moved / BYTES_A_CYCLE) / GHZ,
        "measured_ns": one_run(folder)["ns_a_slot_step"],
    }


if __name__ == "__main__":
    probe, *arguments = sys.argv[1:]
    print(json.dumps(globals()[probe](*arguments), default=float))
