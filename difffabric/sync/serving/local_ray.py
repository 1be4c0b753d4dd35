"""Joining a Ray cluster, or starting one that no other machine can reach."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from difffabric.errors import InputError

_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """The `ray` module, connected. A connection that the caller has made is used and left open."""
    if find_spec("ray") is None:
        raise InputError("a real server needs Ray: pip install 'difffabric[ray]'")
    import ray

    if ray.is_initialized():
        yield ray
        return
    try:
        if address is None:
            _start_on_loopback(ray)
        else:
            _join(ray, address)
        yield ray
    finally:
        ray.shutdown()


def _join(ray: Any, address: str) -> None:
    if address == "local":
        raise InputError("to start Ray on this machine, give no address")
    try:
        ray.init(address, logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot join a Ray cluster at {address}: {error}") from None


def _start_on_loopback(ray: Any) -> None:
    """Ray has no argument for two of these.

    Unless clusters are turned off, it takes the machine's outside address in place of loopback.
    And with its dashboard and usage reports both off, it still starts the dashboard's process,
    which asks cloud providers' metadata addresses where it is running.
    """
    with (
        patch.dict(os.environ, _ENVIRONMENT),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called")  # each child execs at once
        ray.init(
            "local",
            num_cpus=0,  # workers ask for none, and Ray would start an idle process for each
            include_dashboard=False,
            object_store_memory=2**29,
            logging_level="ERROR",
            _node_ip_address="127.0.0.1",
        )
