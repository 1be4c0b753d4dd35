"""How the processes of a `jax.distributed` job meet, and what they tell each other.

Alone, a process just goes on.
"""

import os
import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self
from unittest.mock import patch

import jax
import numpy as np
from jax._src import clusters, distributed, lib
from jax.experimental.multihost_utils import broadcast_one_to_all, process_allgather

from difffabric.errors import InputError

_PATIENCE_S = 300  # for the other processes to start


class Place(NamedTuple):
    """A process's place in a job."""

    address: str  # HOST:PORT, at which rank 0 listens
    processes: int
    rank: int
    gpus: Sequence[int] | None = None  # of its machine's

    @classmethod
    def from_launcher(cls) -> Self:
        """As `jax.distributed.initialize` finds it, which would not tell the address in time."""
        given = os.environ.get("JAX_COORDINATOR_ADDRESS") or None
        detect: Any = clusters.ClusterEnv.auto_detect_unset_distributed_params
        try:
            place = cls(*detect(given, None, None, None, None, _PATIENCE_S))
        except (RuntimeError, ValueError) as error:
            raise InputError(f"--join auto could not read its job: {error}") from None
        if None in place[:3]:
            raise InputError(
                "--join auto found no Slurm, Open MPI or TPU job; start the command with srun or "
                "mpirun, or give RANK/COUNT@HOST:PORT"
            )
        return place


def join(place: Place) -> None:
    """Nothing is authenticated, so each process listens at one address: that towards rank 0."""
    # JAX's own default is to listen on every interface.
    listening = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or place.address
    own_address = _address_towards(place.address)
    if place.rank == 0:
        _check_free(listening)
    has_chosen = bool(os.environ.get("JAX_LOCAL_DEVICE_IDS"))
    jax.distributed.initialize(
        *place[:3],
        local_device_ids=None if has_chosen else place.gpus,
        cluster_detection_method="deactivate",
        initialization_timeout=_PATIENCE_S,
        coordinator_bind_address=listening,
    )
    sharing = _ranks_on_these_gpus(place) if place.gpus is None else []
    if len(sharing) > 1 and not has_chosen:  # or each would take them all
        for name in ("jax_cuda_visible_devices", "jax_rocm_visible_devices"):
            jax.config.update(name, str(sharing.index(place.rank)))
    # The CPU's transport would listen at the host name's address, and JAX has no option for it.
    transport = partial(lib._jax.make_gloo_tcp_collectives, hostname=own_address)
    with patch.object(lib._jax, "make_gloo_tcp_collectives", transport):
        # Connect now: later, a process that has waited half a minute for a slower one gives up.
        all_have(by_first(lambda: b"hello"))


def hand(count: int) -> np.ndarray:
    """This process's members, dealt like cards, since neighbours tend to take equally long.

    The last round wraps around, so that all hands are the same size.
    """
    processes = jax.process_count()
    return np.arange(jax.process_index(), count + -count % processes, processes) % count


def gathered(leaf: np.ndarray, count: int) -> np.ndarray:
    """Every process's answers for its `hand`, in the members' order."""
    if jax.process_count() == 1:
        return leaf
    hands = process_allgather(leaf)
    return hands.swapaxes(0, 1).reshape(len(hands) * len(leaf), *leaf.shape[1:])[:count]


def by_first(work: Callable[[], bytes | None]) -> bytes:
    """The first process does the work, and all get its answer or its `InputError`."""
    if jax.process_count() == 1:
        return work() or b""
    try:
        failed, answer = False, (work() if jax.process_index() == 0 else None) or b""
    except InputError as error:
        failed, answer = True, str(error).encode()
    failed, size = broadcast_one_to_all(np.array([failed, len(answer)])).tolist()
    padded = answer.ljust(1 << size.bit_length())  # so that few lengths compile
    answer = broadcast_one_to_all(np.frombuffer(padded, np.uint8)).tobytes()[:size]
    if failed:
        raise InputError(answer.decode())
    return answer


def first_says(number: int) -> int:
    """The first process's number, for a choice that all must make alike."""
    return int(by_first(lambda: b"%d" % number))


def all_have(value: bytes) -> bool:
    """Whether every process gave the same value, of one length."""
    mine = np.frombuffer(value, np.uint8)
    return jax.process_count() == 1 or bool((process_allgather(mine) == mine).all())


def _resolved(address: str) -> tuple[socket.AddressFamily, Any]:
    host, _, port = address.rpartition(":")
    family, *_, resolved = socket.getaddrinfo(host.strip("[]"), port)[0]
    return family, resolved


def _address_towards(address: str) -> str:
    try:
        family, resolved = _resolved(address)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(resolved)  # this only looks up the route
            return str(probe.getsockname()[0])
    except OSError as error:
        raise InputError(f"rank 0 cannot be reached at {address}: {error.strerror}") from None


def _check_free(address: str) -> None:
    """JAX would crash."""
    try:
        family, resolved = _resolved(address)
        socket.create_server(resolved, family=family).close()
    except OSError as error:
        raise InputError(
            f"rank 0 cannot listen at {address}: {error.strerror}; "
            "give an address of its own machine, and a free port"
        ) from None


def _ranks_on_these_gpus(place: Place) -> list[int]:
    """By the coordinator's store, since the first collective already takes the GPUs."""
    store: Any = distributed.global_state.client
    shown = [os.environ.get(f"{maker}_VISIBLE_DEVICES") for maker in ("CUDA", "ROCR", "HIP")]
    store.key_value_set(f"difffabric/{place.rank}", mine := repr((socket.gethostname(), shown)))
    return [
        rank
        for rank in range(place.processes)
        if store.blocking_key_value_get(f"difffabric/{rank}", 1000 * _PATIENCE_S) == mine
    ]
