"""The manual's `python` blocks run: in order, one namespace a page, in an empty folder."""

import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent
from types import ModuleType

import pytest

import difffabric
from difffabric.control.knobs import KNOBS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page):
    """Each block's code, after blank lines that make a traceback name the page's own line."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(r"^( *)```python\n(.*?)^\1```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(2)) + dedent(block[2]) for block in found]


WITH_CODE = [page for page in PAGES if blocks(page) and page.parent.name != "paths"]  # test_paths


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
@pytest.mark.slow
def test_the_snippets_run(page, tmp_path, monkeypatch, reference):
    (tmp_path / "reference").symlink_to(reference)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, page.stem + "_page", module := ModuleType(page.stem + "_page"))
    for code in blocks(page):
        exec(compile(code, page, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    for link in re.findall(r"\]\((?!https?:)([^) ]+)\)", page.read_text(encoding="utf-8")):
        name, _, heading = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.slow
def test_the_reference_site_builds_with_no_warning_and_describes_every_public_name(tmp_path):
    command = [sys.executable, "-m", "pdoc", "difffabric", "-o", tmp_path]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""
    packages = [getattr(difffabric, name) for name in ("fabric", "traffic", "tuning", "sync")]
    for module in (difffabric, *packages):
        page = (tmp_path / f"{module.__name__.replace('.', '/')}.html").read_text(encoding="utf-8")
        for name in module.__all__:
            if (named := getattr(module, name)) not in packages:
                assert f'id="{name}"' in page
                assert named.__doc__ and not named.__doc__.startswith(f"{name}("), name


def test_the_manual_gives_each_knob_as_the_table_of_knobs_does():
    text = (ROOT / "docs" / "model.md").read_text(encoding="utf-8")
    for knob in KNOBS.values():
        searched = "{:g} to {:g}".format(*knob.search) if knob.search else ""
        assert f"| `{knob.name}` | {knob.unit} | {knob.default:g} | {searched}" in text
        assert knob.meaning in text
