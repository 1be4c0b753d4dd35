import json
import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def pictures(notebook):
    outputs = (output for cell in code_cells(notebook) for output in cell.outputs)
    return sum("image/png" in output.get("data", ()) for output in outputs)


@each_notebook
def test_it_is_committed_run_from_top_to_bottom_with_pictures_and_no_local_path(path):
    notebook = nbformat.read(path, as_version=4)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert pictures(notebook) > 0
    words = json.dumps([cell.outputs for cell in cells])
    words = re.sub(r'"image/png": "[^"]*"', "", words)
    assert not re.findall(
        r"site-packages|ipykernel_\d+|(?<![\w/.<])/(?:home|root|tmp|Users)/", words
    )


@each_notebook
@pytest.mark.skipif(not os.environ.get("DIFFFABRIC_NOTEBOOKS"), reason="takes a quarter of an hour")
def test_it_runs_in_an_empty_folder_and_draws_its_pictures(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    committed = pictures(notebook)
    folder = {"metadata": {"path": tmp_path}}
    NotebookClient(notebook, timeout=900, kernel_name="python3", resources=folder).execute()
    assert pictures(notebook) == committed
