"""The manual's and the notebooks' programs at a size that CI can afford.

Their text runs as it is, through the real readers, checks, tuner, trainer and reports. Nearly all
of their time would go to compiling, so this also replaces whatever needs a program of its own and
has tests elsewhere: the library's own gradients, and the runs of a comparison's variants. The
figures that come out mean nothing.
"""

import shutil
import sys
from functools import partial, wraps
from inspect import signature

import jax
import jax.numpy as jnp
import numpy as np

import difffabric
from difffabric import batch, examples
from difffabric.batch import processes
from difffabric.batch.runs import Gradient
from difffabric.comparison.running import over_draws
from difffabric.engine.types import Outcome
from difffabric.tuning.evaluation import survey

LARGE = ("all-to-all", "storm", "dense-64", "moe-64")
# In their place: the jobs that the manual names, in the shape of `incast`, to share its programs.
SMALL = """
[fabric]
kind = "star"
hosts = 17

[[traffic]]
name = "MoE"
kind = "incast"
senders = "1-8"
size = "1 MB"

[[traffic]]
name = "checkpoint"
kind = "incast"
senders = "9-16"
size = "1 MB"
"""


def replace(monkeypatch, function, other):
    """Under every name that the package has for it."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "difffabric":
            for key in [key for key, value in vars(module).items() if value is function]:
                monkeypatch.setattr(module, key, other)


def override(monkeypatch, function, smaller):
    """`smaller` is shown a call's arguments by name, and gives those to use in their place."""

    @wraps(function)
    def call(*arguments, **named):
        bound = signature(function).bind(*arguments, **named)
        bound.arguments.update(smaller(bound.arguments))
        return function(*bound.args, **bound.kwargs)

    replace(monkeypatch, function, call)


def constant_gradients(loss, runs, law, by=("setting",)):
    def of(run):
        values = vars(run.model.network) | run._asdict() | {"law": law}
        slopes = {name: jax.tree.map(np.ones_like, values[name]) for name in by}
        return Gradient(1.0, Outcome.FINISHED, 1.0, slopes)

    return [*map(of, runs)]


def trace_gradients(monkeypatch, module):
    """A gradient of a function of this module is traced, which finds what JAX would refuse, and
    is then all ones.
    """

    def traced(transform, function, *options, **named):
        real = transform(function, *options, **named)
        if getattr(function, "__module__", None) != module:
            return real
        return lambda *given: jax.tree.map(jnp.ones_like, jax.eval_shape(real, *given))

    for name in ("grad", "value_and_grad"):
        monkeypatch.setattr(jax, name, partial(traced, getattr(jax, name)))


def shrink(monkeypatch, folder):
    """`folder` gets the smaller examples."""
    incast = difffabric.load("incast")
    shutil.copytree(examples.path("incast").parent, folder)
    for name in LARGE:
        (folder / f"{name}.toml").write_text(SMALL)
    monkeypatch.setattr(examples, "_FOLDER", folder)

    def tuning(given):
        # Guards come with the default conditions, and take a thousand runs.
        small = {"effort": 0.01, "conditions": given.get("conditions") or []}
        is_large = isinstance(each := given["scenario"], difffabric.Scenario) and (
            len(each.traffic) > len(incast.traffic)
        )
        return small | ({"scenario": incast} if is_large else {})

    def training(given):
        options = given.get("options", {}) | {"steps": 2, "batch_size": 1}
        return {"scenarios": [incast], "options": options}

    for function, smaller in {
        difffabric.tune: tuning,
        survey: lambda given: {"least": 1, "most": 1},
        difffabric.tuning.front: lambda given: {"effort": 0.01},
        difffabric.tuning.train_law: training,
        difffabric.tuning.train_controller: training,
        difffabric.sweep: lambda given: {"draws": 2},
        difffabric.sensitivity: lambda given: {"confirm": 1, "seeds": 2},
        over_draws: lambda given: {"scenario": incast, "mode": "sampled", "controller": None},
    }.items():
        override(monkeypatch, function, smaller)
    replace(monkeypatch, batch.gradients, constant_gradients)
    # There are no other machines.
    monkeypatch.setattr(processes.Place, "from_launcher", lambda: None)
    replace(monkeypatch, processes.join, lambda place: None)
