"""`difffabric verify`. Set DIFFFABRIC_NS3 to HPCC's build/scratch/third to run the real one."""

import os
import sys

import numpy as np
import pandas as pd
import pytest
import small
from cli_support import run
from tuning_support import incast

from difffabric import InputError, Traffic
from difffabric.formats.ns3.run import run_ns3

TWO_OF_A_PAIR = Traffic.of([1, 2, 1], 0, [1000, 2000, 3000], start_us=[7, 0, 0])
ANSWERS = {
    "fct.txt": (
        "0b000101 0b000001 10001 100 1000 7000 5000 1\n"
        "0b000201 0b000001 10000 100 2000 0 20000 1\n"
        "0b000101 0b000001 10000 100 3000 0 30000 1\n"
    ),
    "pfc.txt": "1000 1 0 1 1\n1500 2 0 1 1\n2000 1 0 1 1\n4000 1 0 1 0\n3500 2 0 1 0\n",
    "qlen.txt": "time: 0\n5 1 9 9\ntime: 100000000\n5 1 70 0 20 0 10\n5 2 100\n",
}


def stand_in(folder, body):
    """A program in ns-3's place, for what the real one cannot be made to do."""
    path = folder / "third"
    path.write_text(f"#!{sys.executable}\n{body}\n")
    path.chmod(0o755)
    return path


def answering(folder, answers):
    return stand_in(folder, f"for k, v in {answers!r}.items(): open(k, 'w').write(v)")


def packet_run(binary, folder, **options):
    scenario = incast().replace(traffic=TWO_OF_A_PAIR)
    return run_ns3(scenario, scenario.setting, binary, folder, 30, **options)


def test_ns3s_files_are_read_as_our_figures(tmp_path):
    found = packet_run(answering(tmp_path, ANSWERS), tmp_path)
    assert found.finish_us.tolist() == [12, 20, 30]
    assert (found.paused_us, found.peak_queue_kb) == (3 + 2, 4)
    assert found.queue_delay_us == pytest.approx((20 * 2500 + 10 * 4500) * 0.1 / (6 * 1048))


def test_flows_that_never_finish_give_no_plausible_number(tmp_path):
    one_flow = ANSWERS | {"fct.txt": ANSWERS["fct.txt"].splitlines()[0]}
    found = packet_run(answering(tmp_path, one_flow), tmp_path)
    assert found.status.startswith("2 flows had not finished")
    assert np.isinf([found.completion_us, found.cost_us]).all()


def test_a_run_is_stopped_at_the_time_limit(tmp_path):
    found = packet_run(stand_in(tmp_path, "import time; time.sleep(60)"), tmp_path, limit_s=0.3)
    assert "time limit of 0.3 s" in found.status


def test_a_crash_is_reported_with_its_last_words(tmp_path):
    with pytest.raises(InputError, match=r"status 1 .*no libns3"):
        packet_run(stand_in(tmp_path, "raise SystemExit('no libns3')"), tmp_path)


def test_out_gets_a_whole_result_or_stays_as_it_was_and_never_loses_an_input(tmp_path):
    (source := tmp_path / "incast.toml").write_text(small.INCAST_TOML)
    out = tmp_path / "out"

    def verify(binary, source=source, *more):
        done = run("verify", source, "--ns3", binary, "--out", out, "--force", *more)
        return done, {each.name: each.read_bytes() for each in out.iterdir()}

    _, first = verify(answering(tmp_path, {"fct.txt": "", "pfc.txt": "", "mix.tr": "first"}))
    assert {"summary.json", "config.txt", "mix.tr"} < first.keys()
    assert not any(os.fsencode(tmp_path) in data for data in first.values())
    done, held = verify(stand_in(tmp_path, "raise SystemExit(3)"), source, "--setting", "simai")
    assert (done.code, held) == (2, first)

    binary = answering(tmp_path, {"fct.txt": "", "pfc.txt": ""})
    done, held = verify(binary, out / "config.txt")
    assert ("is an input" in done.err, held) == (True, first)
    assert verify(binary)[1].keys() == first.keys() - {"mix.tr"}


@pytest.mark.parametrize(
    ("case", "words"), [("rings-16", "no dependencies between flows"), ("incast-8", "no program")]
)
def test_what_cannot_be_run_is_refused_before_any_work(reference, tmp_path, case, words):
    done = run("verify", reference / case, "--ns3", tmp_path / "absent")
    assert done.code == 2
    assert words in done.err


@pytest.mark.skipif("DIFFFABRIC_NS3" not in os.environ, reason="DIFFFABRIC_NS3 names no binary")
def test_the_real_simulator_gives_the_references_own_run(reference, tmp_path):
    case = reference / "incast-32"
    options = "--ns3", os.environ["DIFFFABRIC_NS3"], "--out", tmp_path, "--json"
    found = run("verify", case / "config.txt", "--setting", "hpcc", *options).json
    known = pd.read_csv(case / "runs.csv").query("setting == 'hpcc' and seed == 1").iloc[0]
    for figure in ("completion_us", "queue_delay_us", "paused_us", "cost_us"):
        assert found["ns3"][figure] == pytest.approx(known[figure], rel=0.01)
    assert found["forecast"]["cost_us"] == pytest.approx(known["cost_us"], rel=0.15)
    assert len(pd.read_csv(tmp_path / "messages.csv")) == 32
