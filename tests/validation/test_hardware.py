"""The published experiments. `difffabric validate hardware` runs them all."""

import pandas as pd
import pytest
from cli_support import run

from difffabric import load
from difffabric.formats.reference import bundled
from difffabric.validation import hardware


def test_every_figure_has_a_scenario_that_loads_with_its_ports():
    figures = hardware.published_figures()
    assert set(figures["case"]) == {path.stem for path in bundled("hardware").glob("*.toml")}
    for case, rows in figures.groupby("case"):
        scenario = load(bundled("hardware") / f"{case}.toml")
        assert set(" ".join(rows["ports"]).split()) <= set(scenario.fabric.port_names)
        assert 1000 * rows["to_ms"].max() <= scenario.limit_us


@pytest.mark.parametrize(
    ("unit", "bound", "near", "far"),
    [
        ("Gb/s", "about", [86, 114], [84, 116, float("nan")]),
        ("KB", "about", [67, 149], [66, 151]),
        ("KB", "at most", [1, 149], [151, float("nan")]),
        ("Gb/s", "at least", [86, 999], [84]),
    ],
)
def test_a_figure_is_near_within_its_tolerance(unit, bound, near, far):
    table = pd.DataFrame({"forecast": near + far, "published": 100, "unit": unit, "bound": bound})
    assert hardware.is_met(table).tolist() == [True] * len(near) + [False] * len(far)


@pytest.mark.slow
def test_the_command_shows_the_published_figure_beside_ours(monkeypatch, tmp_path):
    figures = hardware.published_figures().query("case == 'hpcc-short-flow'")
    monkeypatch.setattr(hardware, "published_figures", lambda: figures)
    rows = run("validate", "hardware", "--json", "--out", tmp_path).json["hardware"]
    lowest, _, peak = (row["forecast"] for row in rows)
    assert lowest == pytest.approx(2, rel=0.5) and 230 / 1.5 < peak < 230 * 1.5
    assert pd.read_csv(tmp_path / "hardware.csv")["published"].tolist() == [2, 19, 230]
    assert "Li et al. 2019, fig. 9b" in run("validate", "hardware").out
