"""A folder gets all of a result's files or none, keeps no earlier run's, and loses no user's."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from difffabric import InputError
from difffabric.writing import RECORD, Folder

FIRST = {"plan.txt": "first", "way-back.sh": "first", "seed-1/policy": "first"}
SECOND = {"plan.txt": "second", "apply.sh": "second"}


def held(folder):
    files = (each for each in folder.rglob("*") if each.is_file() and each.name != RECORD)
    return {each.relative_to(folder).as_posix(): each.read_text() for each in files}


def forced(folder, **options):
    return Folder(folder, force=True, kin=["way-back*"], **options)


@pytest.fixture
def out(tmp_path):
    Folder(tmp_path / "out").write(FIRST)
    return tmp_path / "out"


def test_force_removes_the_earlier_result_wherever_it_was_moved_and_keeps_the_users_files(out):
    moved = shutil.copytree(out, out.with_name("moved"))
    mine = {"notes.txt": "mine", "way-back-by-hand.sh": "mine"}
    for name, text in mine.items():
        (moved / name).write_text(text)
    forced(moved).write(SECOND)
    assert held(moved) == SECOND | mine
    assert not (moved / "seed-1").exists()
    assert held(out) == FIRST


def test_without_force_another_commands_result_stays_and_an_earlier_one_is_refused(out):
    with pytest.raises(InputError, match=r"earlier run wrote way-back\.sh.*--force"):
        Folder(out, kin=["way-back*"]).write({"apply.sh": "second"})
    Folder(out).write({"table.csv": "other"})
    assert held(out) == FIRST | {"table.csv": "other"}
    forced(out).write(SECOND)
    assert held(out) == SECOND


@pytest.mark.parametrize("name", ["plan.txt", "way-back.sh", "apply.sh"])
def test_a_file_that_the_user_edited_or_made_is_neither_lost_nor_left_as_ours(out, name):
    (out / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name}.*move that away"):
        forced(out).write(SECOND)
    assert held(out) == FIRST | {name: "mine"}


def test_an_edited_file_that_is_not_in_the_way_becomes_the_users(out):
    (out / "seed-1/policy").write_text("mine")
    for _ in range(2):
        forced(out).write(SECOND)
    assert held(out) == SECOND | {"seed-1/policy": "mine"}


def test_an_input_is_never_replaced_or_removed(out):
    with pytest.raises(InputError, match=r"plan\.txt: is an input"):
        forced(out, inputs={(out / "plan.txt").resolve()}).write(SECOND)
    forced(out, inputs={(out / "way-back.sh").resolve()}).write(SECOND)
    assert held(out) == SECOND | {"way-back.sh": "first"}


@pytest.mark.parametrize("record", [None, "", "[]", '{"files": 1}'])
def test_with_no_record_a_file_that_may_be_stale_is_named_and_not_deleted(out, record):
    (out / RECORD).unlink() if record is None else (out / RECORD).write_text(record)
    with pytest.raises(InputError, match=r"may have left way-back\.sh"):
        forced(out).write(SECOND)
    assert held(out) == FIRST
    (out / "way-back.sh").unlink()
    forced(out).write(SECOND)
    assert held(out) == SECOND | {"seed-1/policy": "first"}


def test_a_record_reaches_no_file_outside_its_folder(out):
    (outside := out.with_name("outside.txt")).write_text("first")
    sha = json.loads((out / RECORD).read_text())["files"]["plan.txt"]
    files = dict.fromkeys(["plan.txt", "../outside.txt", str(outside)], sha)
    (out / RECORD).write_text(json.dumps({"files": files}))
    forced(out).write(SECOND)
    assert outside.read_text() == "first"


@pytest.mark.parametrize("mishap", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize(("step", "count"), [("write_bytes", 3), ("replace", 7)])
def test_a_failure_at_any_step_leaves_the_earlier_result(out, monkeypatch, mishap, step, count):
    real, record = getattr(Path, step), (out / RECORD).read_text()
    for failing in range(count):
        calls = iter(range(100))

        def fail_once(*arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise mishap
            return real(*arguments)

        monkeypatch.setattr(Path, step, fail_once)
        with pytest.raises((InputError, KeyboardInterrupt)):
            forced(out).write(SECOND)
        assert (held(out), (out / RECORD).read_text()) == (FIRST, record)


def test_a_killed_commands_drafts_are_cleared(out):
    (out / ".plan.txt.4711.new.tmp").write_text("ha")
    forced(out).write(SECOND)
    assert held(out) == SECOND
