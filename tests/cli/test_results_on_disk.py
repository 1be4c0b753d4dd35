"""What commands leave under `--out`: no absolute path, no earlier run's file, and every input."""

import os
from pathlib import Path

import pandas as pd
import pytest
import small
from cli_support import run

from difffabric.writing import RECORD


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in (tmp_path / "old", tmp_path / "new"):
        folder.mkdir()
        (folder / "scenario.toml").write_text(small.INCAST_TOML)
        (folder / "setting.toml").write_text("pmax = 0.5")
    return tmp_path / "old" / "scenario.toml"


@pytest.mark.parametrize("command", ["simulate", "sweep", "compare"])
def test_a_result_names_no_absolute_path(source, tmp_path, command):
    more = ["--setting", tmp_path / "new" / "setting.toml"]
    if command == "compare":
        more = [tmp_path / "new" / "scenario.toml", "--seeds", 2]
    assert run(command, source, *more, "--out", tmp_path / "out").code == 0
    written = {each.name: each.read_bytes() for each in (tmp_path / "out").iterdir()}
    assert written and not [name for name in written if os.fsencode(tmp_path) in written[name]]
    if command == "compare":
        names = pd.read_csv("out/comparison.csv")["variant"].tolist()
        assert names == ["old/scenario.toml", "new/scenario.toml"]


def test_a_run_with_no_diagnosis_leaves_none_of_an_earlier_ones(source, tmp_path):
    assert run("simulate", source, "--out", "out").code == 0
    (tmp_path / "out" / "notes.txt").write_text("mine")
    assert (tmp_path / "out" / "findings.csv").exists()
    done = run("simulate", source, "--out", "out", "--force", "--no-diagnosis", "--json")
    ours = {Path(each).name for each in done.json["written"]}
    assert "findings.csv" not in ours
    assert {each.name for each in (tmp_path / "out").iterdir()} == ours | {"notes.txt", RECORD}


def test_a_sweep_never_writes_over_its_table_of_settings(source, tmp_path):
    (table := tmp_path / "tried.csv").write_text("pmax\n0.1\n0.2\n")
    done = run("sweep", source, "--setting", table, "--out", "tried.csv", "--force")
    assert (done.code, "is an input" in done.err) == (2, True)
    assert table.read_text() == "pmax\n0.1\n0.2\n"


def test_an_answer_names_what_was_ignored_and_the_next_command_forgets_it(source, tmp_path):
    (tmp_path / "m.csv").write_text("src,dst,bytes,deadline\n1,0,1000,5\n")
    arguments = "sweep", source, "--traffic", "m.csv", "--json"
    assert "deadline" in run(*arguments, "--ignore", "deadline").json["ignored"][0]
    assert "--ignore deadline" in run(*arguments).err
    assert "ignored" not in run("sweep", source, "--json").json
