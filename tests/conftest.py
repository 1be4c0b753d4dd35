import os
from pathlib import Path

import pytest
from hypothesis import settings

from difffabric import backend

ROOT = Path(__file__).parent.parent
# Most of the tests' time is compilation, which their processes and later runs can share.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".jax_cache"))
backend.prepare()

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest go first: at the end one of them would keep the other cores idle."""
    items.sort(key=lambda item: item.path.name not in ("test_notebooks.py", "test_paths.py"))


@pytest.fixture
def on_cores():
    """For what holds on a CPU alone, on a machine that has an accelerator too."""
    import jax

    with jax.default_device("cpu"):
        yield


@pytest.fixture(scope="session")
def reference():
    """The folder of packet-level reference cases."""
    return ROOT / "reference"


@pytest.fixture(scope="session")
def samples():
    """Other projects' input files, where a copy lies beside the checkout."""
    folder = ROOT.parent / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("no folder of sample files beside the checkout")
    return folder
