"""Which GPUs share a server, and what NVLink saves the network."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from difffabric.fabric.buffers import BYTES_PER_US_PER_GBPS
from difffabric.fabric.topology import Fabric
from difffabric.traffic.graph import NONE, Traffic


@dataclass(frozen=True, eq=False)
class Servers:
    """GPUs that NVLink joins form a server. A host with no NVLink is a server by itself."""

    server: Int[np.ndarray, " node"]
    rail: Int[np.ndarray, " node"]  # a GPU's place in its server
    gpu: Int[np.ndarray, "server rail"]  # padded with NONE
    nvlink_gbps: float

    @classmethod
    def of(cls, fabric: Fabric) -> Self:
        """The servers of a `Fabric`."""
        on_nvswitch = ~fabric.is_nic & ~fabric.marks
        inside, gpus = fabric.port_node[on_nvswitch], fabric.port_peer[on_nvswitch]
        links = coo_array((np.ones(len(gpus)), (inside, gpus)), (fabric.nodes, fabric.nodes))
        _, server = connected_components(links, directed=False)
        hosts = fabric.hosts[np.argsort(server[fabric.hosts], kind="stable")]
        rail = np.zeros(fabric.nodes, int)
        rail[hosts] = np.arange(len(hosts)) - np.searchsorted(server[hosts], server[hosts])
        gpu = np.full((server[hosts].max() + 1, rail.max() + 1), NONE)
        gpu[server[hosts], rail[hosts]] = hosts
        speeds = np.bincount(gpus, fabric.port_gbps[on_nvswitch], fabric.nodes)[hosts]
        return cls(server, rail, gpu, float(np.where(speeds > 0, speeds, np.inf).min()))

    def nvlink_us(self, bytes: float) -> float:
        """How long one GPU takes to send this much over NVLink."""
        return bytes / (self.nvlink_gbps * BYTES_PER_US_PER_GBPS)

    def by_server(self, groups: Int[np.ndarray, "group rank"]) -> Int[np.ndarray, "group server k"]:
        """Each group's GPUs by server. Where servers hold unequal shares, each GPU stands alone."""
        server = self.server[groups]
        first_of_server = np.empty_like(groups)
        for row, each in zip(first_of_server, server, strict=True):
            _, first, which = np.unique(each, return_index=True, return_inverse=True)
            row[:] = first[which]
        order = np.lexsort((self.rail[groups], first_of_server))
        groups, server = (np.take_along_axis(each, order, axis=1) for each in (groups, server))
        k = int((server[0] == server[0, 0]).sum())
        changes = server[:, 1:] != server[:, :-1]
        even = groups.shape[1] % k == 0 and (changes == (np.arange(1, groups.shape[1]) % k == 0))
        return groups.reshape(len(groups), -1, k if np.all(even) else 1)

    def relay(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        """Under PXN, the GPU whose NIC sends: the one in `src`'s server on `dst`'s rail."""
        relay = self.gpu[self.server[src], self.rail[dst]]
        return np.where((relay == NONE) | (self.server[src] == self.server[dst]), src, relay)


def pxn(traffic: Traffic, fabric: Fabric) -> Traffic:
    """Each message between servers sent by the NIC on its receiver's rail, as NCCL's PXN does.

    The hop over NVLink is pipelined with the slower network, and is taken to cost no time.
    """
    relay = Servers.of(fabric).relay(traffic.src, traffic.dst)
    has_path = (traffic.path != NONE).any(axis=1)
    return traffic.replace(src=np.where(has_path, traffic.src, relay))
