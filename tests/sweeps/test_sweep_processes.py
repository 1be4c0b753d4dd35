"""Sweeps in real processes: one that is killed, and two that share the work over loopback."""

import json
import os
import socket
import subprocess
import sys
import time

import pandas as pd
import pytest
import small

from difffabric import sweep

# The CPU's transport listens at the host name's address unless it is given another.
ON_LOOPBACK = """
from functools import partial
from jaxlib import _jax
from difffabric.cli import main
_jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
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
    while not list(tmp_path.glob("*.parts/*.parquet")):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    process.kill()
    process.wait()
    kept = sum(len(pd.read_parquet(part)) for part in tmp_path.glob("*.parts/*.parquet"))
    assert 0 < kept < runs and not out.exists()

    made = []
    sweep(small.incast(), seeds=runs, out=out, progress=made.append)
    assert len(made) == runs - kept
    expected = sweep(small.incast(), seeds=runs).assign(format_version=1)
    pd.testing.assert_frame_equal(pd.read_parquet(out), expected)
    assert not list(tmp_path.glob("*.parts"))


@pytest.mark.slow
def test_two_processes_give_the_rows_of_one_and_only_the_first_speaks(start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (elsewhere := tmp_path / "second").mkdir()
    arguments = ["--grid", "pmax=0.1:1:7", "--seeds", "5", "--out", "rows.csv", "--json", "--join"]
    first = start(ON_LOOPBACK, *arguments, f"0/2@127.0.0.1:{port}", JAX_NUM_CPU_DEVICES="2")
    second = start(
        ON_LOOPBACK, *arguments, f"1/2@127.0.0.1:{port}", folder=elsewhere, JAX_NUM_CPU_DEVICES="2"
    )
    (out, err), (silence, _) = first.communicate(timeout=300), second.communicate(timeout=300)
    assert (first.returncode, second.returncode) == (0, 0), err

    expected = sweep(small.incast(), grid={"pmax": [0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 1]}, seeds=5)
    assert json.loads(out)["runs"] == expected.to_dict("records")
    assert pd.read_csv(tmp_path / "rows.csv")["cost_us"].tolist() == pytest.approx(
        expected["cost_us"].tolist()
    )
    assert silence == "" and not list(elsewhere.iterdir())
