"""A full disk, a damaged cache, two sweeps at once, and input past a limit."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import small
from cli_support import run

from difffabric import InputError, Scenario, Traffic, build
from difffabric.errors import InputWarning
from difffabric.fabric import star
from difffabric.sweeps.file import SweepFile, unpacked

ROWS = pd.DataFrame({"cost_us": [1234.5678, 2.0]})
posix = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and file locks")


@pytest.mark.parametrize(
    "arguments",
    [
        ["simulate", "incast", "--traffic", "a.csv", "--traffic", "b.csv"],
        ["tune", "incast", "--out=a", "--out=b"],
        ["sync", "train", "rlp-paper", "--seed", "1", "--seed", "2"],
    ],
)
def test_a_second_value_for_an_option_is_refused_not_dropped(arguments):
    outcome = run(*arguments)
    assert outcome.code == 2
    assert "is given more than once, but takes one value" in outcome.err


def test_a_step_too_short_to_hold_is_refused(tmp_path):
    (path := tmp_path / "s.toml").write_text(small.INCAST_TOML + '[run]\nstep = "1 ps"')
    outcome = run("simulate", path)
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert "the step must be from 0.01 to 100 us, not 1e-06" in outcome.err


def test_delays_too_long_for_the_buffer_are_refused():
    with pytest.raises(InputError, match="MiB of PFC headroom"):
        build(Scenario(star(64, delay_us=1e7), Traffic.of(0, 1, 1)))


@posix
def test_output_to_a_full_disk_is_one_message():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "difffabric", "--version"], stdout=full, stderr=subprocess.PIPE
        )
    assert done.returncode == 2
    assert done.stderr == b"error: the output cannot be written: No space left on device\n"


def test_a_sweep_is_refused_while_another_writes_its_file(tmp_path):
    with SweepFile(tmp_path / "rows.csv", "ab", force=False) as first:
        first.resume(), first.keep(ROWS)
        with pytest.raises(InputError, match="another command is writing to it now"):
            SweepFile(tmp_path / "rows.csv", "cd", force=True).resume()
    with SweepFile(tmp_path / "rows.csv", "ab", force=False) as again:
        assert unpacked(again.resume()).equals(ROWS)


@posix
def test_a_sweep_that_can_have_no_lock_does_not_start(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    with pytest.raises(InputError, match="No locks available"):
        SweepFile(tmp_path / "rows.csv", "ab", force=False).resume()


def test_a_sweep_on_a_full_disk_keeps_its_rows(tmp_path, monkeypatch):
    def full(self, data):
        raise OSError(28, "No space left on device")

    file = SweepFile(tmp_path / "rows.csv", "ab", force=False)
    file.resume(), file.keep(ROWS)
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(InputError, match=r"No space left.*rows so far are kept"):
        file.finish(ROWS)
    assert unpacked(next(file.folder.glob("*.npz")).read_bytes()).equals(ROWS)


def test_a_part_with_one_wrong_byte_is_not_believed(tmp_path):
    file = SweepFile(tmp_path / "rows.csv", "ab", force=False)
    file.keep(ROWS)
    part, number = next(file.folder.glob("*.npz")), ROWS["cost_us"].to_numpy()[:1].tobytes()
    part.write_bytes(part.read_bytes().replace(number, number[:6] + b"\x11" + number[7:]))
    with pytest.warns(InputWarning, match="damaged"):
        assert file.resume() is None


@pytest.mark.slow
def test_a_damaged_program_in_the_cache_is_replaced(tmp_path):
    (path := tmp_path / "s.toml").write_text(small.INCAST_TOML)
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}

    def simulate():
        command = [sys.executable, "-m", "difffabric", "simulate", path]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)

    first = simulate()
    largest = max((tmp_path / "cache").glob("*-cache"), key=lambda each: each.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    again = simulate()
    assert again.stdout == first.stdout
    assert again.stderr.count("warning") == 1 and "compiled again" in again.stderr
    assert largest.stat().st_size > 100


def test_thousands_of_sites_are_refused(tmp_path):
    fabric = 'kind = "sites"\ndistance_km = 1\nspeed = "100 Gbps"\n'
    site = 'site = [{kind = "star", hosts = 1, copies = 2000}]'
    (path := tmp_path / "s.toml").write_text(f"[fabric]\n{fabric}{site}")
    assert "2,000 sites is over the limit of 64" in run("simulate", path).err


def test_htsims_matrix_is_refused_by_name(tmp_path):
    (path := tmp_path / "perm.cm").write_text("Nodes 4\nConnections 1\n0->1 id 1 start 0 size 9\n")
    for arguments in (["incast", "--traffic", path], [path]):
        outcome = run("simulate", *arguments)
        assert outcome.code == 2 and "htsim's connection matrix" in outcome.err


@pytest.mark.parametrize("head", ["", "#  Rank 0 Pid 1 on a device 0\n", "RPG_AI_RATE_P1 "])
@pytest.mark.parametrize("unit", ["1,", ",", "1", "\n"])
def test_no_pattern_backtracks_over_a_long_run_of_one_thing(tmp_path, head, unit):
    """Each would take many minutes if one did."""
    (path := tmp_path / "run.log").write_text(f"{head}1{unit * 200_000}x")
    assert run("simulate", "incast", "--traffic", path).code == 2


def test_parquet_without_its_library_is_refused_before_any_run(tmp_path, monkeypatch):
    monkeypatch.setattr("difffabric.sweeps.file.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"difffabric\[parquet\]"):
        SweepFile(tmp_path / "rows.parquet", "ab", force=False)
