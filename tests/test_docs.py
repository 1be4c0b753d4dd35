"""The manual's programs and commands run, in small forms: in order, a page at a time."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent
from types import ModuleType

import numpy as np
import optax
import pytest
import typer
from cli_support import run
from flax import nnx
from small_forms import SMALL, shrink, trace_gradients

import difffabric
from difffabric.cli import app
from difffabric.control.knobs import KNOBS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    """Each block's code, after blank lines that make a traceback name the page's own line."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(rf"^( *)```(?:{language})\n(.*?)^\1```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(2)) + dedent(block[2]) for block in found]


def commands(page):
    """The arguments of each `difffabric` in its shell blocks."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    found = [re.search(r"(?:^|\./run |srun .* )difffabric ([^>|;]*)", line) for line in lines]
    return [shlex.split(each[1], comments=True) for each in found if each]


def pages_with(find):
    """Those of `paths` run at full size, in `test_paths.py`."""
    pages = [page for page in PAGES if find(page) and page.parent.name != "paths"]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture
def folder(tmp_path, monkeypatch, reference):
    """The working folder, with the files that pages take the reader to have."""
    shrink(monkeypatch, tmp_path / "examples")
    folder = shutil.copytree(ROOT / "docs" / "paths" / "operator", tmp_path / "work")
    (folder / "reference").symlink_to(reference)
    for name in ("cluster", "degraded", "today", "planned"):
        (folder / f"{name}.toml").write_text(SMALL)
    (folder / "new.toml").write_text("[setting]\nkmin_kb = 100\n")
    (folder / "leaf2.json").write_bytes((folder / "leaf1.json").read_bytes())
    monkeypatch.chdir(folder)
    return folder


def readers_own(page):
    """The names that a page leaves to the reader's program."""
    if page.name != "sync.md":
        return {}
    x = np.random.default_rng(0).normal(size=(200, 3))
    return {
        **{
            "optax": optax,
            "x": x,
            "y": x.sum(axis=1),
            "MyModel": lambda r: nnx.Linear(3, 1, rngs=r),
        },
        **{"worker": 0, "now_ms": 1.0, "norm": 1.0, "overlap": 0.0, "step": 0, "gradient": 1.0},
        **{"pending": 0, "total": 0, "parameters": 0.0, "optimizer_step": np.negative},
        "send_parameters": lambda worker, step: None,
    }


@pages_with(lambda page: blocks(page, "python|py"))
@pytest.mark.slow
def test_the_programs_run(page, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, page.stem + "_page", module := ModuleType(page.stem + "_page"))
    vars(module).update(readers_own(page))
    if page.name == "gradients.md":  # the README and python.md compile theirs
        trace_gradients(monkeypatch, module.__name__)
    for code in blocks(page, "python|py"):
        if "server.arrived(" in code:  # a number there, and a function in an earlier block
            module.loss = 1.0
        exec(compile(code, page, "exec"), vars(module))


@pages_with(commands)
def test_the_parser_accepts_every_command(page):
    for arguments in commands(page):
        command = typer.main.get_command(app)
        while arguments and arguments[0] in getattr(command, "commands", ()):
            command, arguments = command.commands[arguments[0]], arguments[1:]
        assert not hasattr(command, "commands"), arguments
        command.make_context("difffabric", arguments)


def can_run(arguments):
    """Others need ns-3, a cluster or the reader's measurements, or take minutes and have tests."""
    others = {"verify", "--join", "calibrate", "counters", "traces/job.0.et", "validate", "sync"}
    return others.isdisjoint(arguments)


@pages_with(lambda page: any(map(can_run, commands(page))))
@pytest.mark.slow
def test_the_commands_run(page, folder):
    for arguments in filter(can_run, commands(page)):
        ended = run(*arguments)
        assert ended.code == 0, (arguments, ended.err)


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
