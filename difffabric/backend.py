"""JAX's compilation cache and XLA's flags. The command sets them; the library only when asked."""

import gc
import glob
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

MAX_CACHE_BYTES = 2**30  # of our own folder; JAX drops what was used longest ago
_WORTH_KEEPING_S = 0.3  # of compiling
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # tracing makes millions, and at 700 takes a fifth longer
# With both, JAX 0.10, the last for Python 3.11, compiles a loop to one kernel as later ones do.
ONE_KERNEL = {
    "--xla_cpu_use_fusion_emitters": "false",
    "--xla_backend_extra_options": "xla_cpu_small_while_loop_byte_threshold=1000000000",
}
# What JAX warns of when it cannot read or write an entry, and the program's name.
CACHE_FAULT = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(.*?)'")


def use_cache(folder: str | os.PathLike[str] | None = None) -> Path:
    """Keep compiled programs on disk, as the command does, so that later processes start quickly.

    By default the folder is the command's own. Under Python 3.11 this also sets the XLA flags that
    make runs fast, which takes effect only before JAX's first computation. Gives the folder.
    """
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    _set_xla_flags()
    if not (folder := folder or os.environ.get("JAX_COMPILATION_CACHE_DIR")):
        folder = _cache_folder()
        jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
    compilation_cache.reset_cache()  # JAX looks for a cache only once
    compilation_cache.set_cache_dir(str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _WORTH_KEEPING_S)
    return Path(folder)


def prepare() -> None:
    """Sets JAX's variables before it is imported. Those that the user has set stand."""
    if "jax" in sys.modules:
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with suppress(OSError, RuntimeError):  # no home, or none to write in: run uncached
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(_cache_folder())
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", str(_WORTH_KEEPING_S))
    _set_xla_flags()


def _set_xla_flags() -> None:
    from importlib.metadata import version  # slow to import, and `--help` does without

    if flags := xla_flags(os.environ.get("XLA_FLAGS", ""), version("jax")):
        os.environ["XLA_FLAGS"] = flags


def lacks_xla_flags(jax_version: str) -> bool:
    given = os.environ.get("XLA_FLAGS", "").strip()
    return xla_flags(given, jax_version) != given


def xla_flags(given: str, jax_version: str) -> str:
    """The user's flags, and those that this JAX needs to be fast."""
    needed = ONE_KERNEL if jax_version.startswith("0.10.") else {}
    added = [f"{flag}={value}" for flag, value in needed.items() if flag not in given]
    return " ".join([given, *added]).strip()


def _cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "difffabric", "jax")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(folder)
    # JAX 0.10 writes nothing more once an entry lacks its time of use, as an interrupted one may.
    for entry in folder.glob("*-cache"):
        entry.with_name(entry.name.removesuffix("cache") + "atime").open("ab").close()
    return folder


def drop_program(name: str) -> None:
    """Forgets a program's entries. JAX never overwrites one, so a damaged one would stay."""
    if folder := os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        for path in Path(folder).glob(f"{glob.escape(name)}-*-cache"):
            with suppress(OSError):
                path.unlink()
