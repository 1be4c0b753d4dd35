"""A differentiable fluid model of RoCE fabrics.

The public names are listed in `__init__.pyi`. They load on first use, so that importing the
package, and `difffabric --help`, stay quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
