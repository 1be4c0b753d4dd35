"""What only the command line may set: JAX's compilation cache."""

import os
import sys
from contextlib import suppress
from pathlib import Path

MAX_CACHE_BYTES = 2**30


def prepare() -> None:
    """Sets JAX's variables before it is imported. Those that the user has set stand."""
    if "jax" in sys.modules:
        return
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with suppress(OSError, RuntimeError):  # no home, or none to write in: run uncached
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(_cache_folder())
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.3")


def _cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "difffabric", "jax")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(folder)
    trim(folder, MAX_CACHE_BYTES)
    return folder


def trim(folder: Path, max_bytes: int) -> None:
    """Drops the oldest compiled programs that do not fit."""
    kept_bytes = 0
    for path in sorted(folder.glob("*-cache"), key=lambda each: -each.stat().st_mtime):
        kept_bytes += path.stat().st_size
        if kept_bytes > max_bytes:
            path.unlink(missing_ok=True)
