import subprocess
import sys

IMPORTS = """
import os, sys
environment = dict(os.environ)
import difffabric
assert "jax" not in sys.modules and dict(os.environ) == environment

import jax
from jax._src import xla_bridge
environment, settings = dict(os.environ), dict(jax.config.values)
from difffabric import Scenario, Setting, load, simulate, sweep, tune, validate
assert not {"matplotlib", "flax"} & set(sys.modules), "only plots and sync may load these"
for name in difffabric.__all__:
    getattr(difffabric, name)
assert {name: jax.config.values[name] for name in settings} == settings
assert dict(os.environ) == environment
assert not xla_bridge.backends_are_initialized(), "too late to choose devices or join a job"
"""


def test_importing_changes_no_jax_setting_and_loads_neither_matplotlib_nor_flax():
    process = subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_use_cache_keeps_a_program_though_jax_has_compiled_others_before(tmp_path):
    script = f"""
import difffabric, jax
jax.jit(abs)(1.0)
assert difffabric.use_cache({str(tmp_path)!r}).samefile({str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(jax.numpy.cosh)(1.0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert list(tmp_path.glob("jit_cosh-*"))
