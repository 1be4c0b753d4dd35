"""The manual's `python` blocks run: in order, one namespace a page, in an empty folder."""

import re
import sys
from pathlib import Path
from textwrap import dedent
from types import ModuleType

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """Each block's code, after blank lines that make a traceback name the page's own line."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(r"^( *)```python\n(.*?)^\1```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(2)) + dedent(block[2]) for block in found]


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path, monkeypatch, reference):
    (tmp_path / "reference").symlink_to(reference)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, page.stem + "_page", module := ModuleType(page.stem + "_page"))
    for code in blocks(page):
        exec(compile(code, page, "exec"), vars(module))
