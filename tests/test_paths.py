"""The manual's three paths run from their first line to their last, in a copy of their folder."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PATHS = Path(__file__).parent.parent / "docs" / "paths"
pytestmark = pytest.mark.slow


def follow(name, language, command, folder):
    """Runs the page's blocks as one program. Gives what it printed."""
    if (PATHS / name).is_dir():
        shutil.copytree(PATHS / name, folder, dirs_exist_ok=True)
    page = (PATHS / f"{name}.md").read_text(encoding="utf-8")
    (folder / "page").write_text("".join(re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)))
    on_path = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    ended = subprocess.run(
        [*command, "page"], cwd=folder, env=on_path, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_an_operator_gets_a_diagnosis_and_plans_in_their_own_names(tmp_path):
    follow("operator", "sh", ["bash", "-e"], tmp_path)
    findings = (tmp_path / "today" / "findings.csv").read_text()
    assert re.search(r"incast,leaf2\S*gpu8", findings)
    assert not json.loads((tmp_path / "tuned" / "summary.json").read_text())["keep"]
    for script in ("mlxconfig.sh", "way-back-mlxconfig.sh"):
        assert "mlxconfig -y -d mlx5_0 set" in (tmp_path / "plan-nics" / script).read_text()
    assert "leaf1" in (tmp_path / "plan-leaf1" / "plan.txt").read_text()


def test_a_researcher_descends_on_a_law_and_sets_it_beside_four(tmp_path):
    printed = follow("rate-law", "python", [sys.executable], tmp_path)
    costs = dict(re.findall(r"^(\w+) Result\(.*cost_us=([\d.]+)", printed, re.MULTILINE))
    assert list(costs) == ["aimd", "dcqcn", "dctcp", "timely", "hpcc"]
    assert float(costs["aimd"]) < 0.7 * float(re.search(r"cost_us=([\d.]+)", printed)[1])


def test_a_policy_for_ones_own_model_is_stored_and_reaches_the_target_on_ray(tmp_path):
    printed = follow("training", "python", [sys.executable], tmp_path)
    assert (tmp_path / "policy" / "policy.safetensors").exists()
    assert "released_nobody" in printed
