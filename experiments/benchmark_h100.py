"""The kernels of a step as XLA compiles it for an H100, which needs no GPU.

    pip install --no-deps --target DIR jax-cuda13-pjrt jax-cuda13-plugin    # of jaxlib's version
    PYTHONPATH=DIR python experiments/benchmark_h100.py [SCENARIO]

A kernel here is an instruction of the loop over steps that launches work on the device.
"""

import re
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import jax
import numpy as np
from jax.experimental import topologies

import difffabric
from difffabric.engine import compiling

WIDTH = 4096
# An H100 SXM, in the fields of XLA's GpuDeviceInfoProto.
CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 2**30,
    "memory_bandwidth": 3_350_000_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9}",
}
FREE = {"parameter", "get-tuple-element", "tuple", "constant", "bitcast", "opt-barrier"}


def h100():
    fields = " ".join(f"{name}: {value}" for name, value in CARD.items())
    config = f'platform_name: "CUDA" gpu_device_info {{{fields}}} dnn_version_info {{major: 9}}'
    found = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    return jax.NamedSharding(jax.sharding.Mesh(found.devices, "card"), jax.P())


def compiled_text(scenario):
    """Of runs under `WIDTH` settings, traced as on a machine with a GPU."""
    device, model = h100(), difffabric.build(scenario)

    def on_device(tree, *axes):
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((*axes, *leaf.shape), leaf.dtype, sharding=device),
            jax.eval_shape(lambda same: same, tree),
        )

    members = on_device((scenario.setting, np.int32(0)), WIDTH)
    with patch("jax.default_backend", return_value="gpu"):
        runs = jax.jit(jax.vmap(lambda *given: difffabric.run(*given), in_axes=(None, 0, 0)))
        lowered, options = runs.lower(on_device(model), *members), compiling.options()
    return lowered.compile(options | {"xla_gpu_autotune_level": 0}).as_text()


def step_instructions(text):
    """Of the loop body that holds the most."""
    bodies = (
        re.search(rf"^{re.escape(name)} .*?^}}", text, re.MULTILINE | re.DOTALL)[0]
        for name in set(re.findall(r"body=(%[\w.-]+)", text))
    )
    kinds = (re.findall(r"^ .*? = .*?[\]})] ([a-z-]+)\(", body, re.MULTILINE) for body in bodies)
    counts = (Counter(kind for kind in each if kind not in FREE) for each in kinds)
    return max(counts, key=lambda count: count["fusion"])


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    default = Path(__file__).parent.parent / "reference/all-to-all-16/scenario.toml"
    counts = step_instructions(compiled_text(difffabric.load([*sys.argv[1:], default][0])))
    print(f"{counts.total()} kernels, {counts['conditional']} of them conditionals: {dict(counts)}")
