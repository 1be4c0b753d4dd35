import ipaddress
import os
import signal
from unittest.mock import Mock

import jax
import numpy as np
import psutil
import pytest
from compiles import compilations
from sync_support import JOB, WORKERS, jit, job_file

from difffabric import InputError, load_job, sync
from difffabric.sync import Policy, Protocol, Server
from difffabric.sync.ray_server import Pool, pool
from difffabric.writing import write_csv

PLAIN = {"loss": 1.0, "norm": 1.0, "overlap": 0.0}
NOTHING = ([], 0, False)


@pytest.mark.slow
def test_a_server_answers_as_the_policy_does_in_the_simulation_and_compiles_first(job):
    job, policy = job.at_rate(0.3), Policy.load("general")
    state, step, log = jit(sync.reset)(job, jax.random.key(0)), jit(sync.step), []
    decide = jit(Policy.__call__)
    for _ in range(20):
        decision = decide(policy, state.ledger)
        log.append(jax.device_get((state.time_ms, state.ledger, decision)))
        state = step(job, state, decision)
    assert len({float(decision.weight) for *_, decision in log}) > 2
    server = policy.server(WORKERS, learning_rate=0.3)
    with compilations() as compiled:
        for now_ms, ledger, decision in log:
            facts = {"loss": ledger.losses[0], "norm": ledger.norm, "overlap": ledger.overlap}
            answer = server.arrived(int(ledger.sender), float(now_ms), **facts)
            released = np.flatnonzero(decision.release).tolist()
            assert answer[:2] == (released, pytest.approx(decision.weight, rel=1e-3))
    assert compiled == []
    with pytest.raises(InputError, match="the clock went"):
        server.arrived(0, 0.0, **PLAIN)


def test_the_answer_to_a_cancelled_step_counts_for_nothing():
    server = Server(Protocol.named("k-sync", 2), 3)
    old = server.step_of(2)
    server.arrived(0, 1, step=server.step_of(0), **PLAIN)
    assert server.arrived(0, 1, step=server.step_of(0), **PLAIN) == NOTHING  # sent twice
    assert server.arrived(1, 2, step=server.step_of(1), **PLAIN) == ([0, 1, 2], 0.5, True)
    assert server.arrived(2, 3, step=old, **PLAIN) == NOTHING
    assert server.arrived(2, 4, step=server.step_of(2), **PLAIN) == ([], 0.5, False)


def test_a_server_tells_when_each_spaced_release_begins():
    server = Server(lambda ledger: sync.Decision(ledger.idle & (ledger.busy == 0), spacing_ms=2), 3)
    assert [server.arrived(each, 10 + each, **PLAIN).release for each in range(3)][-1] == [0, 1, 2]
    assert [server.start_ms_of(each) for each in range(3)] == [12, 14, 16]


def test_a_barrier_opens_when_the_worker_that_it_waits_for_leaves_and_waits_for_one_that_joins():
    server = Server(Protocol.named("bsp-mean"), 3)
    server.arrived(0, 1, **PLAIN)
    server.arrived(2, 2, **PLAIN)
    assert server.leave(1, 3) == ([0, 2], 0, True)
    with pytest.raises(InputError, match="worker 1 has not joined, or has left"):
        server.arrived(1, 3, **PLAIN)
    assert server.join(7, 4) == ([7], 0, False)
    releases = [server.arrived(worker, 5, **PLAIN).release for worker in (0, 2, 7)]
    assert releases == [[], [], [0, 2, 7]]


def test_a_worker_that_timed_out_is_left_out_until_it_answers_and_then_holds_nobody_back():
    server = Server(Protocol.named("ssp", 2), 3, timeout_ms=10)
    releases = [server.arrived(w, 1 + n, **PLAIN).release for n, w in enumerate((0, 1, 0, 1))]
    assert releases == [[0], [1], [], []]
    assert server.expire(10) == NOTHING
    assert server.expire(11) == ([0, 1], 0, False)
    assert server.workers == [0, 1]
    assert server.arrived(2, 12, step=1, **PLAIN) == ([2], 0, False)
    assert server.arrived(0, 13, **PLAIN).release == [0]


def listening_addresses():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [each for p in processes if p.is_running() for each in p.net_connections()]
    addresses = [ipaddress.ip_address(s.laddr.ip) for s in sockets if s.status == "LISTEN"]
    return [getattr(address, "ipv4_mapped", None) or address for address in addresses]


@pytest.mark.slow
def test_on_ray_a_job_listens_on_loopback_alone_and_ends_though_a_worker_is_killed(
    tmp_path, monkeypatch
):
    pytest.importorskip("ray")
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray keeps a token there
    job = load_job(job_file(tmp_path)).with_workers(2).replace(time_cap_ms=1e4).at_rate(0.02)
    job = job.replace(cluster=job.cluster.replace(speeds=(1.0, 0.25)))
    job = job.replace(task=job.task.replace(check_every=4))
    with pool(job) as workers:

        def kill_one(pushes, score):
            if pushes == 4:
                assert score < job.task.target_accuracy
                os.kill(workers.process_ids[1], signal.SIGKILL)

        def spaced(ledger):
            return Protocol.named("bsp")(ledger)._replace(spacing_ms=5.0)

        served = workers.run(job, spaced, stretch=20, restarts=0, progress=kill_one)
        addresses = listening_addresses()
        commands = [" ".join(p.cmdline()) for p in psutil.Process().children(recursive=True)]
    assert addresses and all(address.is_loopback for address in addresses)
    assert not any("dashboard.py" in command for command in commands)
    assert (served.status, served.lost) == ("reached", 1)
    assert job.task.accuracy(served.params, job.task.init(jax.random.key(0))[1]) >= 0.85

    write_csv(tmp_path / "steps.csv", served.steps)
    measured = JOB.replace('workers = 4\njitter = "50 us"', 'measured = "steps.csv"')
    log_ms = load_job(job_file(tmp_path, measured)).cluster.measured_ms
    assert np.isfinite(log_ms).sum(axis=1).tolist() == [len(served.steps) - 2, 2]
    assert np.nanmin(log_ms[1]) > 0.8 * 4 * 20  # the injected straggler


@pytest.mark.parametrize(
    ("gpus", "variables"),
    [(0, {"JAX_PLATFORMS": "cpu"}), (0.25, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})],
)
def test_no_worker_takes_most_of_a_gpu_that_it_shares(job, gpus, variables):
    ray = Mock(**{"cluster_resources.return_value": {"GPU": 8}})
    Pool(ray, job, gpus)
    options = ray.remote.call_args.kwargs
    assert (options["num_gpus"], options["runtime_env"]) == (gpus, {"env_vars": variables})
