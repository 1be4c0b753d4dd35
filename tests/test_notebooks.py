"""The notebooks are stored as they ran, use public names alone, and still run in a small form."""

import ast
import io
import json
import re
from functools import cache
from importlib import import_module
from inspect import signature
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest
from matplotlib.figure import Figure
from small_forms import replace, shrink, trace_gradients

import difffabric

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
PACKAGES = ["difffabric", *(f"difffabric.{n}" for n in ("fabric", "traffic", "tuning", "sync"))]
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def pictures(cell):
    return sum("image/png" in output.get("data", ()) for output in cell["outputs"])


@each_notebook
def test_it_is_committed_run_from_top_to_bottom_with_pictures_and_no_local_path(path):
    cells = code_cells(path)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert any(map(pictures, cells))
    words = json.dumps([cell["outputs"] for cell in cells])
    words = re.sub(r'"image/png": "[^"]*"', "", words)
    assert not re.findall(
        r"site-packages|ipykernel_\d+|(?<![\w/.<])/(?:home|root|tmp|Users)/", words
    )


def private_names(code):
    """Of the package's, whether imported or reached by a dot."""
    used = set()
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            used |= {each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            used |= {f"{node.module}.{each.name}" for each in node.names}
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            used |= {f"{p}.{node.attr}" for p in PACKAGES if p in (owner, f"difffabric.{owner}")}
    public = {f"{p}.{name}" for p in PACKAGES for name in import_module(p).__all__}
    return {name for name in used - public if name.startswith("difffabric.")}


def test_a_private_name_is_found_however_it_is_reached():
    code = "import difffabric.units\nfrom difffabric.cli import main\ntuning.space, tuning.front"
    found = {"difffabric.units", "difffabric.cli.main", "difffabric.tuning.space"}
    assert private_names(code) == found


@each_notebook
def test_it_uses_only_public_names(path):
    assert not private_names("\n".join("".join(cell["source"]) for cell in code_cells(path)))


def run_cell(code, name, namespace):
    """Runs it and shows its last value, as Jupyter would. Gives the number of pictures drawn."""
    *first, last = ast.parse(code).body
    if isinstance(last, ast.Expr):
        last = ast.copy_location(ast.Assign([ast.Name("_", ast.Store())], last.value), last)
    module = ast.fix_missing_locations(ast.Module([*first, last], []))
    exec(compile(module, name, "exec"), namespace)
    value = namespace.pop("_", None)
    repr(value)
    getattr(value, "_repr_html_", str)()
    figures = [*map(plt.figure, plt.get_fignums()), *[value] * isinstance(value, Figure)]
    for figure in figures:
        figure.savefig(io.BytesIO(), dpi=20)
    plt.close("all")
    return len(figures)


def shrink_sync(monkeypatch):
    """Jobs are built, but each comparison is that of sync.md, and training gives the bundled
    policy. Either would compile for half a minute.
    """
    sync, compare, train = difffabric.sync, difffabric.sync.compare, difffabric.sync.train

    @cache
    def comparison(has_policy):
        job, policy = difffabric.load_job("rlp-paper"), sync.Policy.load("general")
        policies = policy if has_policy else None
        return compare(job, policies, episodes=8, baselines=["asp"], tuned=False)

    def compared(*arguments, **named):
        return comparison("policies" in signature(compare).bind(*arguments, **named).arguments)

    def trained(*arguments, **named):
        signature(train).bind(*arguments, **named)
        empty, answer = pd.DataFrame(), signature(train).return_annotation
        return answer((0,), (sync.Policy.load("general"),), (), empty, empty)

    replace(monkeypatch, compare, compared)
    replace(monkeypatch, train, trained)


@each_notebook
@pytest.mark.slow
def test_it_runs_in_an_empty_folder_and_draws_its_pictures(path, tmp_path, monkeypatch):
    shrink(monkeypatch, tmp_path / "examples")
    shrink_sync(monkeypatch)
    trace_gradients(monkeypatch, "notebook")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plt, "show", lambda: None)
    plt.switch_backend("agg")
    namespace = {"__name__": "notebook"}
    for cell in code_cells(path):
        name = f"{path.name}, In [{cell['execution_count']}]"
        assert run_cell("".join(cell["source"]), name, namespace) == pictures(cell), name
