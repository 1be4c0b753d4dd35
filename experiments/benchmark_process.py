"""A fresh Python process on some cores, with its time and its peak memory."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Ended(NamedTuple):
    seconds: float
    peak_mib: float
    printed: bytes


def held_to(cores):
    """What a child process calls first. Only Linux can hold a process to its cores."""
    if hasattr(os, "sched_getaffinity"):
        return lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[cores])
    return None


def python(*arguments, tree=ROOT, cache=None, cores=slice(None), **variables):
    """On that tree's package, with that folder as its compilation cache, or with none."""
    variables["PYTHONPATH"] = os.pathsep.join([str(tree), os.environ.get("PYTHONPATH", "")])
    if cache:
        variables["JAX_COMPILATION_CACHE_DIR"] = str(cache)
    else:
        variables["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    command, began = [sys.executable, *arguments], time.perf_counter()
    options = {"env": os.environ | variables, "cwd": tree, "preexec_fn": held_to(cores)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as child:
        printed, (_, status, usage) = child.stdout.read(), os.wait4(child.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return Ended(time.perf_counter() - began, usage.ru_maxrss / unit, printed)
