"""Files in and out: `load`, and one module for each format."""

from difffabric.formats.loading import load

__all__ = ["load"]
