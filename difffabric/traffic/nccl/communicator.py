"""Where a communicator's ranks are, and how many channels NCCL gives it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Int

from difffabric.fabric.buffers import BYTES_PER_US_PER_GBPS
from difffabric.fabric.routing import ecmp_routes
from difffabric.fabric.topology import Fabric
from difffabric.traffic.nccl.options import Nccl
from difffabric.traffic.servers import Servers

_NIC_SHARE = 0.96  # NCCL plans with 48 GB/s for a NIC of 400 Gb/s
_WIDEST_PATH_GBPS = 480  # NCCL's search splits a faster NIC into several paths
_FAST_PATH_GBPS = 360  # above this, a few paths get four channels each


@dataclass(frozen=True, eq=False)
class Communicator:
    """Groups of ranks, all alike, that run the same collective side by side."""

    fabric: Fabric
    ranks: Int[np.ndarray, "group rank"]
    gpus: Int[np.ndarray, "group server gpu"]
    nics: Int[np.ndarray, "group server nic"]  # the hosts whose NICs those GPUs use

    @classmethod
    def of(cls, ranks: Int[np.ndarray, "group rank"], fabric: Fabric) -> Self:
        servers = Servers.of(fabric)
        gpus = servers.by_server(ranks)
        return cls(fabric, ranks, gpus, servers.nics_of(gpus))

    @property
    def size(self) -> int:
        return self.ranks.shape[1]

    @property
    def servers(self) -> int:
        return self.gpus.shape[1]

    @property
    def gpus_per_server(self) -> int:
        return self.gpus.shape[2]

    @property
    def nics_per_server(self) -> int:
        return self.nics.shape[2]

    @property
    def nic_bytes_per_us(self) -> float:
        return self.fabric.host_gbps * BYTES_PER_US_PER_GBPS

    @property
    def nvlink_bytes_per_us(self) -> float:
        return Servers.of(self.fabric).nvlink_gbps * BYTES_PER_US_PER_GBPS

    @property
    def paths(self) -> int:
        """The disjoint rings that NCCL's search finds: one for each NIC, as a rule."""
        return self.nics_per_server * math.ceil(self.fabric.host_gbps / _WIDEST_PATH_GBPS)

    @property
    def path_gbytes_s(self) -> float:
        """The bandwidth that NCCL expects of each path."""
        total = _NIC_SHARE * self.nic_bytes_per_us * self.nics_per_server
        return total / self.paths / 1000

    def channels(self, nccl: Nccl) -> int:
        """Each path is doubled, and a few fast ones twice (`graph/connect.cc`)."""
        count = 2 * self.paths
        if nccl.generation != "ampere" and 8 * self.path_gbytes_s > _FAST_PATH_GBPS and count < 16:
            count *= 2
        least = max(nccl.min_channels, min(nccl.min_ctas, nccl.max_ctas))
        return max(min(count, nccl.max_channels, nccl.max_ctas), least)

    @cached_property
    def wire_delay_us(self) -> float:
        """The mean delay of the links from one server to the next, one way."""
        src = self.nics[0, :, 0]
        ports = ecmp_routes(self.fabric, src, np.roll(src, -1), np.zeros_like(src)).data
        return float(np.append(self.fabric.port_delay_us, 0)[ports].sum(axis=1).mean())
