"""The experiment that sets descent beside CMA-ES, which calls the tuner's inner functions."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

SCRIPT = Path(__file__).parents[2] / "experiments" / "tuning_optimizers.py"


@pytest.mark.slow
def test_it_gives_a_curve_for_each_method(tmp_path):
    options = ["incast-8", "--runs", "100", "--seeds", "1", "--out", tmp_path]
    subprocess.run([sys.executable, SCRIPT, *options], check=True)
    curves = pd.read_csv(tmp_path / "incast-8-fabric.csv")
    assert curves.groupby("method")["cost_us"].count().to_dict() == {"cma": 10, "descent": 10}
