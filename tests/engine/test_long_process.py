"""A notebook or a script may compile more kernels in its life than Linux lets it map at once."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
from pathlib import Path
import jax.numpy as jnp
from difffabric.engine import compiling

def mappings():
    return Path("/proc/self/maps").read_text().count("\\n")

kernels = compiling.jit(lambda values: [jnp.cumsum(values[start:])[-1] for start in range(20)])
kernels(jnp.ones(20))
compiling._MOST_MAPPINGS = mappings() + 100
for size in range(21, 29):
    assert kernels(jnp.ones(size))[0] == size
    print(mappings() - compiling._MOST_MAPPINGS)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the limit is Linux's")
def test_old_programs_are_let_go_before_the_mappings_run_out():
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert max(map(int, printed.split())) < 100
