"""Sweeps in real processes: one that is killed, and two that share the work over loopback."""

import ipaddress
import json
import os
import re
import socket
import subprocess
import sys
import time

import pandas as pd
import pytest
import small

from difffabric import sweep
from difffabric.sweeps.file import unpacked

# Once it has joined, it says where it listens, and which GPUs it would take.
TELLING = """
import json, sys, jax, psutil
from difffabric.cli import cluster, main
def join(text, join=cluster.join):
    first = join(text)
    sockets = psutil.Process().net_connections()
    addresses = [each.laddr.ip for each in sockets if each.status == "LISTEN"]
    gpus = jax.config.values["jax_cuda_visible_devices"]
    print("joined:", json.dumps([addresses, gpus]), file=sys.stderr)
    return first
cluster.join = join
main()
"""
# Runs take milliseconds, so this one dawdles after each chunk, lest it finish before the kill.
DAWDLING = """
import time
from difffabric import backend
from difffabric.cli import main
backend.prepare()
from difffabric.sweeps.file import SweepFile
keep = SweepFile.keep
SweepFile.keep = lambda *given: keep(*given) or time.sleep(60)
main()
"""


@pytest.fixture
def start(tmp_path):
    """Starts `difffabric sweep` on a small incast, and ends whatever is left afterwards."""
    (tmp_path / "incast.toml").write_text(small.INCAST_TOML)
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment.setdefault("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    environment.pop("JAX_COORDINATOR_BIND_ADDRESS", None)
    started = []

    def start(script, *arguments, folder=tmp_path, **variables):
        command = [sys.executable, "-c", script, "sweep", tmp_path / "incast.toml", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=folder, env=environment | variables, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_a_killed_sweep_resumes_with_no_row_repeated_or_lost(start, tmp_path):
    runs, out = 10 * os.cpu_count(), tmp_path / "rows.parquet"
    process, deadline = start(DAWDLING, "--seeds", str(runs), "--out", out), time.monotonic() + 300
    while not list(tmp_path.glob("*.parts/*.npz")):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    process.kill()
    process.wait()
    kept = sum(len(unpacked(part.read_bytes())) for part in tmp_path.glob("*.parts/*.npz"))
    assert 0 < kept < runs and not out.exists()

    made = []
    sweep(small.incast(), seeds=runs, out=out, progress=made.append)
    assert len(made) == runs - kept
    expected = sweep(small.incast(), seeds=runs).assign(format_version=1)
    pd.testing.assert_frame_equal(pd.read_parquet(out), expected)
    assert not list(tmp_path.glob("*.parts"))


def gpus_if_on_loopback(err):
    listening, gpus = json.loads(re.search("joined: (.*)", err)[1])
    addresses = [getattr(a, "ipv4_mapped", None) or a for a in map(ipaddress.ip_address, listening)]
    assert addresses and all(address.is_loopback for address in addresses)
    return gpus


@pytest.mark.slow
def test_under_slurm_a_job_listens_only_at_the_address_of_its_first_node(start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "1"}
    job |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "3", "JAX_COORDINATOR_PORT": str(port)}
    process = start(TELLING, "--join", "auto", "--grid", "no-such-knob=1", **job)
    assert gpus_if_on_loopback(process.communicate(timeout=300)[1]) == "3"


def test_a_port_that_is_taken_gets_one_message(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        process = start(TELLING, "--join", f"0/2@127.0.0.1:{taken.getsockname()[1]}")
        err = process.communicate(timeout=300)[1]
    assert (process.returncode, "rank 0 cannot listen at 127.0.0.1" in err) == (2, True)


@pytest.mark.slow
def test_two_processes_give_the_rows_of_one_and_only_the_first_speaks(start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (elsewhere := tmp_path / "second").mkdir()
    arguments = ["--grid", "pmax=0.1:1:7", "--seeds", "5", "--out", "rows.csv", "--json", "--join"]
    first = start(TELLING, *arguments, f"0/2@127.0.0.1:{port}", JAX_NUM_CPU_DEVICES="2")
    second = start(
        TELLING, *arguments, f"1/2@127.0.0.1:{port}", folder=elsewhere, JAX_NUM_CPU_DEVICES="2"
    )
    (out, err), (silence, other_err) = (
        first.communicate(timeout=300),
        second.communicate(timeout=300),
    )
    assert (first.returncode, second.returncode) == (0, 0), err
    assert [gpus_if_on_loopback(each) for each in (err, other_err)] == ["0", "1"]

    expected = sweep(small.incast(), grid={"pmax": [0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 1]}, seeds=5)
    assert json.loads(out)["runs"] == expected.to_dict("records")
    assert pd.read_csv(tmp_path / "rows.csv")["cost_us"].tolist() == pytest.approx(
        expected["cost_us"].tolist()
    )
    assert silence == "" and not list(elsewhere.iterdir())
