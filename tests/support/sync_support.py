"""Tiny jobs of one shape, so that the synchronization tests share their compiled code."""

from functools import cache, partial

import jax
import numpy as np

from difffabric import sync

WORKERS = 4
# These programs run for a moment, so they are not worth the time that optimizing them takes.
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@cache
def blobs():
    """Three overlapping clouds in the plane, one for each class."""
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=400)
    centres = np.array([[2.0, 0.0], [-1.0, 1.7], [-1.0, -1.7]])
    return centres[y] + rng.normal(size=(400, 2)), y


def tiny_job(network=None, target=1.0, cap_ms=60.0, rate=0.01, **cluster):
    """By default the target is out of reach, so a run lasts until the cap."""
    data = sync.Dataset.of(*blobs())
    task = sync.Task.mlp(data, (), learning_rate=rate, batch=4, target_accuracy=target)
    cluster = {"workers": WORKERS, "speeds": (1.0,) * WORKERS} | cluster
    return sync.Job(sync.Cluster(**cluster), task, network, cap_ms)


UNEVEN = {"speeds": (1.0, 0.83, 0.61, 0.19), "jitter_ms": 0.05}

JOB = """
[sync]
time_cap = "80 ms"
[sync.cluster]
workers = 4
jitter = "50 us"
speeds = [1, 0.83, 0.61, 0.19]
[sync.task]
data = "blobs.npz"
hidden = []
batch = 4
learning_rate = 0.002
target_accuracy = 0.85
"""


def job_file(folder, text=JOB):
    np.savez(folder / "blobs.npz", x=blobs()[0], y=blobs()[1])
    (folder / "job.toml").write_text(text)
    return folder / "job.toml"
