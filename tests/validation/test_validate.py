"""`validate` on a made-up case whose truth is the model's own answer, off by known factors."""

import numpy as np
import pandas as pd
import pytest
import small
from cli_support import run

from difffabric import sweep, validate
from difffabric.engine.results import SCALARS
from difffabric.formats.reference import case_folders

SETTINGS = pd.DataFrame({"setting": list("abcde"), "kmax_kb": [450, 800, 1600, 3000, 6000]})


@pytest.fixture
def case(tmp_path):
    (folder := tmp_path / "made-up").mkdir()
    (folder / "scenario.toml").write_text(small.INCAST_TOML)
    SETTINGS.to_csv(folder / "settings.csv", index=False)
    runs = sweep(
        small.incast(),
        SETTINGS.set_index("setting").to_dict("index"),
        seeds=[1, 2, 3],
        results=True,
    )
    finish_us = {
        name: np.mean([result.finish_us for result in own["result"]], axis=0) / 0.8
        for name, own in runs.groupby("setting")
    }
    pd.DataFrame(finish_us).rename_axis("id")[::-1].to_csv(folder / "finish_us.csv")
    runs["completion_us"] /= np.repeat([1, 1.01, 0.98, 1.03, 0.9], 3)
    runs["queue_delay_us"] /= 1.25
    runs["peak_queue_kb"] *= 2
    runs["paused_us"] = np.repeat([0, 0, 0, 0.1, 500], 3)
    mean_cost = runs.groupby("setting")["cost_us"].transform("mean")
    order = mean_cost.rank(method="dense")
    # The order is kept, but that the cheapest setting is truly the dearest.
    runs["cost_us"] = np.where(order == 1, 100 * mean_cost, mean_cost)
    runs[["setting", "seed", *SCALARS]].to_csv(folder / "runs.csv", index=False)
    return folder


def test_the_figures_are_the_errors_that_were_put_in(case):
    figures = validate(case, modes="sampled").overall.set_index("mode").loc["sampled"]
    assert figures.dropna().to_dict() == pytest.approx(
        {
            "settings": 5,
            "unfinished": 0,
            "completion_error_median": 0.02,
            "completion_error_p90": 0.03 + 0.6 * (0.1 - 0.03),
            "cost_rank_correlation": 1 - 6 * (4**2 + 4 * 1) / (5 * (5**2 - 1)),
            "cost_error_median": 0,
            "cost_surprises": 1,
            "queue_delay_error_median": 0.25,
            "peak_queue_error_median": 0.5,
            "message_error_median": 0.2,
            "message_error_p90": 0.2,
            "paused_settings": 1,
            "pause_error_median": 1,
            "pauses_missed": 1,
            "pauses_invented": 0,
        },
        abs=1e-5,
    )


def test_the_command_takes_a_folder_of_cases_and_writes_its_tables(case, tmp_path):
    outcome = run("validate", tmp_path, "--mode", "sampled", "--out", tmp_path / "out", "--json")
    assert [row["case"] for row in outcome.json["cases"]] == ["made-up"]
    assert outcome.json["overall"][0]["queue_delay_error_median"] == pytest.approx(0.25)
    assert pd.read_csv(tmp_path / "out" / "settings.csv")["setting"].tolist() == list("abcde")
    assert "25.0%" in run("validate", case, "--mode", "sampled").out


def test_an_unfinished_run_is_infinitely_wrong_and_fails_the_command(case):
    (case / "scenario.toml").write_text(small.INCAST_TOML + '[run]\ntime_limit = "100 us"')
    figures = validate(case, modes="sampled").overall.iloc[0]
    assert (figures.unfinished, figures.completion_error_median) == (5, np.inf)
    outcome = run("validate", case, "--mode", "sampled")
    assert outcome.code == 1 and "did not finish" in outcome.err


def test_the_bundled_cases_are_the_default(reference):
    connectx = sorted((reference / "connectx").glob("*/"))
    assert case_folders() == sorted(c.parent for c in reference.glob("*/runs.csv")) + connectx
    assert case_folders("cx-moe-16")[0] in connectx
    assert case_folders("ps-8x2") == [reference / "ps-8x2"]


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("runs.csv", "\nb,", "\nz,", "runs.csv, line 5: settings.csv has no setting 'z'"),
        ("runs.csv", "seed,", "", "runs.csv"),
        ("settings.csv", "800", "300", "settings.csv, line 3: kmin_kb = 400 is above"),
        ("settings.csv", "\nb,", "\na,", "two settings are named 'a'"),
        ("finish_us.csv", "\n3,", "\n9,", "one row for each of the scenario's 4 message ids"),
    ],
)
def test_a_fault_in_a_case_is_placed(case, file, old, new, words):
    (case / file).write_text((case / file).read_text().replace(old, new))
    outcome = run("validate", case)
    assert outcome.code == 2 and words in outcome.err


def test_a_folder_with_no_case_is_refused(tmp_path):
    assert "holds no case" in run("validate", tmp_path).err
    assert "no such folder" in run("validate", tmp_path / "missing").err
