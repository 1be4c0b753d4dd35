"""A differentiable fluid model of RoCE fabrics.

Begin with `load`, `simulate` and `tune`. The packages `fabric` and `traffic` build scenarios,
`tuning` has the tuner's parts, and `sync` is for parameter servers.
"""

import lazy_loader

# The names of `__init__.pyi` load on first use, so that importing, and `--help`, stay quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
