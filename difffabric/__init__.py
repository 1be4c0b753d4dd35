"""A differentiable fluid model of RoCE fabrics.

Names load on first use, so that importing the package, and `difffabric --help`, stay quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from difffabric.dcqcn.setting import Setting
    from difffabric.engine.simulate import simulate
    from difffabric.engine.sweep import sweep
    from difffabric.errors import InputError
    from difffabric.fabric.topology import Fabric
    from difffabric.formats.loading import load
    from difffabric.formats.sync_file import load_job
    from difffabric.report.accuracy import validate
    from difffabric.scenario import Scenario
    from difffabric.traffic.graph import Traffic
    from difffabric.tuning.tuner import tune

_HOMES = {
    "Fabric": "fabric.topology",
    "InputError": "errors",
    "Scenario": "scenario",
    "Setting": "dcqcn.setting",
    "Traffic": "traffic.graph",
    "load": "formats.loading",
    "load_job": "formats.sync_file",
    "simulate": "engine.simulate",
    "sweep": "engine.sweep",
    "tune": "tuning.tuner",
    "validate": "report.accuracy",
}
_PACKAGES = ("engine", "fabric", "sync", "traffic", "tuning")

__all__ = [
    "Fabric",
    "InputError",
    "Scenario",
    "Setting",
    "Traffic",
    "load",
    "load_job",
    "simulate",
    "sweep",
    "tune",
    "validate",
]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"difffabric.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'difffabric' has no attribute {name!r}")
    return getattr(import_module(f"difffabric.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
