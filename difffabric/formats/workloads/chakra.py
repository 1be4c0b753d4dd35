"""Chakra execution traces (MLCommons) as traffic, with collectives and sends matched across ranks.

As in ASTRA-sim, a node waits for its dependencies, and a rank does one thing at a time on
its CPU and one on its GPU. Each process group also runs one collective at a time.
"""

import heapq
import json
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np

from difffabric.errors import InputError, at, warn
from difffabric.fabric.topology import Fabric
from difffabric.files import PathLike
from difffabric.formats.workloads.chakra_files import Node, NodeType, rank_files, read_nodes
from difffabric.traffic.nccl import Nccl
from difffabric.traffic.patterns import Hosts, check_hosts, host_ids
from difffabric.traffic.replay import Operation, replay
from difffabric.traffic.training import TrainingJob
from difffabric.traffic.workload import Workload
from difffabric.unmodelled import not_modelled

_BARRIER = 9
_KINDS = {
    0: "all-reduce",
    1: "reduce",
    2: "all-gather",
    3: "gather",
    4: "scatter",
    5: "broadcast",
    6: "all-to-all",
    7: "reduce-scatter",
    8: "reduce-scatter",
    _BARRIER: "all-reduce",
}
_SIZED_BY_SHARE = ("all-gather", "gather")  # `comm_size` counts the input, which is one rank's
_EVERY_RANK = "give every rank's file"


_NEEDS = {  # to be sent
    NodeType.SEND: ("comm_dst", "comm_size"),
    NodeType.RECEIVE: ("comm_src",),
    NodeType.COLLECTIVE: ("comm_type",),
}


def read_trace(
    path: PathLike,
    fabric: Fabric,
    hosts: Hosts | None = None,
    nccl: Nccl | None = None,
    *,
    tflops: float = TrainingJob.tflops,
    dimensions: Sequence[int] = (),
) -> Workload:
    """The job whose files these are, with rank i on the i-th host: by default the fabric's.

    `path` is any rank's file, their folder, or their common `NAME`. If rank 0's file is alone,
    every host runs it, as in data parallelism. `tflops` times the nodes that only count their
    operations. `dimensions` are the sizes of those that `involved_dim` chooses from.
    """
    name, files = rank_files(Path(path))
    ids = host_ids(fabric.hosts if hosts is None else hosts).ravel()
    with at(path):
        check_hosts(ids, fabric)
        if len(ids) < len(files) or (hosts is not None and 1 < len(files) < len(ids)):
            raise InputError(f"the trace has {len(files):,} ranks, but {len(ids):,} hosts run it")
        if not tflops > 0:
            raise InputError(f"tflops must be above 0, not {tflops:g}")
        ranks = len(files) if files[1:] else len(ids)
        matcher = _Matcher(len(files), ranks, tflops, dimensions)
        for rank, file in enumerate(files):
            with at(file):
                matcher.add_rank(rank, read_nodes(file, len(files)))
        traffic = replay(matcher.operations(), ids, fabric, nccl or Nccl(), name)
    if len(files) == ranks:
        return Workload(traffic)
    caution = f"{name}: only rank 0 was recorded, so each of {ranks:,} hosts runs its trace"
    warn(caution)
    return Workload(traffic, cautions=(caution,))


class _Matcher:
    """Takes each rank's nodes in turn. With one file, all of the `ranks` run it."""

    def __init__(self, files: int, ranks: int, tflops: float, dimensions: Sequence[int]) -> None:
        if dimensions and math.prod(dimensions) != ranks:
            raise InputError(f"the product of the `dimensions` must be the {ranks:,} ranks")
        self._files, self._ranks, self._tflops, self._dimensions = files, ranks, tflops, dimensions
        self._operations: dict[Hashable, Operation] = {}
        self._listed: dict[str, list[int]] = {"": []}  # each group's ranks; none stands for all
        self._collectives: dict[str, Counter[int]] = defaultdict(Counter)  # by group and rank
        self._sent: Counter[tuple] = Counter()  # by sender, receiver and tag
        self._received: Counter[tuple] = Counter()
        self._ignored: set[str] = set()

    def add_rank(self, rank: int, nodes: Sequence[Node]) -> None:
        keys: dict[int, Hashable] = {}
        last_on: dict[Hashable, Hashable] = {}
        for node in nodes:
            if "process_group:init" in node.name:
                self._listed |= _groups(node)
        for node in _in_order(nodes):
            key, operation, resource = self._operation(rank, node)
            operation.after += [keys[each] for each in node.after if each in keys]
            if resource in last_on:
                operation.after.append(last_on[resource])
            if resource is not None:
                last_on[resource] = key
            keys[node.id], self._operations[key] = key, operation

    def operations(self) -> dict[Hashable, Operation]:
        for (src, dst, tag), count in self._received.items():
            if count > (sent := self._sent[src, dst, tag]):
                raise InputError(
                    f"rank {dst} receives {count:,} messages with tag {tag} from rank {src}, "
                    f"which sends it {sent:,}"
                )
        members = {group: self._members(group) for group in self._collectives}
        for operation in self._operations.values():
            if operation.kind in _KINDS.values():
                operation.ranks = members[operation.group]
                operation.bytes *= len(operation.ranks) if operation.kind in _SIZED_BY_SHARE else 1
        return self._operations

    def _operation(self, rank: int, node: Node) -> tuple[Hashable, Operation, Hashable | None]:
        """Its key, and what it occupies. Old traces type CPU calls as collectives too."""
        key, as_recorded = (rank, node.id), Operation(duration_us=node.duration_us)
        if node.type == NodeType.METADATA or node.attributes.get("is_cpu_op"):
            return key, as_recorded, "cpu"
        if node.type == NodeType.COMPUTE:
            return key, Operation(duration_us=node.duration_us or self._compute_us(node)), "gpu"
        if node.type not in _NEEDS:
            is_memory = node.type in (NodeType.MEM_LOAD_NODE, NodeType.MEM_STORE_NODE)
            if is_memory and node.attributes.get("tensor_size") and not node.duration_us:
                cause = f"node {node.id} has no time, and remote memory is not modelled"
                self._refuse(NodeType(node.type).name, cause, "give it `duration_micros`")
            return key, as_recorded, None

        node = self._with_peer(rank, node)
        has = node.attributes
        if missing := [name for name in _NEEDS[NodeType(node.type)] if name not in has]:
            cause = f"node {node.id} has no `{missing[0]}`, so it would send nothing"
            self._refuse(missing[0], cause, "add that to the trace")
            return key, as_recorded, None
        if node.type == NodeType.COLLECTIVE:
            return self._collective(rank, node)
        if node.type == NodeType.SEND:
            stream = rank, self._peer(node, "comm_dst"), has.get("comm_tag", 0)
            self._sent[stream] += 1
            send = Operation("send", stream[:2], _whole(node, "comm_size"), group="sends")
            return ("send", *stream, self._sent[stream]), send, None
        stream = self._peer(node, "comm_src"), rank, has.get("comm_tag", 0)
        self._received[stream] += 1
        return key, Operation(after=[("send", *stream, self._received[stream])]), None

    def _refuse(self, name: str, cause: str, way_on: str) -> None:
        if name not in self._ignored:
            not_modelled(name, cause, way_on)
            self._ignored.add(name)

    def _compute_us(self, node: Node) -> float:
        """Generated traces count a node's operations, and give it no time."""
        count = node.attributes.get("num_ops", 0)
        if not (isinstance(count, int | float) and 0 <= count < math.inf):
            raise InputError(f"node {node.id} needs a `num_ops` of 0 or more, not {count!r:.40}")
        return count / (self._tflops * 1e6)

    def _with_peer(self, rank: int, node: Node) -> Node:
        """PyTorch's converter names no peer, but a group of two leaves only one."""
        if node.type == NodeType.COLLECTIVE or (group := _group_name(node)) not in self._listed:
            return node
        ranks = self._listed[group] or range(self._files)
        if not group or len(ranks) != 2 or rank not in ranks:
            return node
        name = "comm_dst" if node.type == NodeType.SEND else "comm_src"
        return node._replace(attributes={name: sum(ranks) - rank} | node.attributes)

    def _group(self, rank: int, node: Node) -> str:
        """The one that it names; or else, as in ASTRA-sim, the ranks along its `involved_dim`."""
        involved = node.attributes.get("involved_dim", ())
        if not isinstance(involved, tuple):
            raise InputError(f"node {node.id} needs an `involved_dim` that is a list of booleans")
        involved = involved[: len(self._dimensions) or None]
        if (name := _group_name(node)) or all(involved):
            return name
        if len(involved) != len(self._dimensions):
            cause = f"node {node.id} has an `involved_dim`, but a trace lacks the dimensions' sizes"
            self._refuse("involved_dim", cause, "give each as `dimensions` in a [[traffic]] table")
            return name
        place = np.unravel_index(rank, self._dimensions, order="F")
        name = "/".join("*" if along else str(i) for along, i in zip(involved, place, strict=True))
        if name not in self._listed:
            grid = np.arange(self._ranks).reshape(self._dimensions, order="F")
            line = tuple(slice(None) if on else i for on, i in zip(involved, place, strict=True))
            self._listed[name] = np.sort(grid[line], axis=None).tolist()
        return name

    def _collective(self, rank: int, node: Node) -> tuple[Hashable, Operation, Hashable]:
        """The n-th collective of a group is the same one on all its ranks."""
        group, code = self._group(rank, node), node.attributes["comm_type"]
        if code not in _KINDS:
            raise InputError(f"node {node.id} has the `comm_type` {code!r:.40}, which Chakra lacks")
        self._collectives[group][rank] += 1
        key = "collective", group, (nth := self._collectives[group][rank])
        operation = self._operations.get(key) or Operation(_KINDS[code], group=group)
        if operation.kind != _KINDS[code]:
            raise InputError(
                f"collective {nth:,} of {_named(group)} is {_KINDS[code]} here, "
                f"but {operation.kind} on an earlier rank"
            )
        size = 1 if code == _BARRIER else _whole(node, "comm_size")
        operation.bytes = max(operation.bytes, size)
        return key, operation, ("group", group)

    def _peer(self, node: Node, name: str) -> int:
        if (peer := _whole(node, name)) >= self._files:
            raise InputError(f"node {node.id} names rank {peer}, which has no file: {_EVERY_RANK}")
        return peer

    def _members(self, group: str) -> tuple[int, ...]:
        counts, everyone = self._collectives[group], list(range(self._ranks))
        ranks = (self._listed[group] or everyone) if group in self._listed else sorted(counts)
        if self._files < self._ranks:
            if len(self._collectives) > 1 and group not in self._listed:
                raise InputError(f"one file does not say who is in {_named(group)}: {_EVERY_RANK}")
            if group in self._listed and ranks not in ([0], everyone):
                raise InputError(
                    f"{_named(group)} has {len(ranks):,} ranks, not all {self._ranks:,} hosts: "
                    f"{_EVERY_RANK}, or run it on as many hosts"
                )
            return tuple(ranks if group in self._listed else everyone)
        most = max(counts, key=counts.__getitem__)
        for rank in sorted({*ranks, *counts}):
            if rank >= self._files:
                raise InputError(f"{_named(group)} has rank {rank}, with no file: {_EVERY_RANK}")
            if rank not in ranks:
                raise InputError(
                    f"rank {rank} runs a collective of {_named(group)}, but is not in it"
                )
            if counts[rank] != counts[most]:
                raise InputError(
                    f"in {_named(group)}, rank {most} runs {counts[most]:,} collectives "
                    f"and rank {rank} runs {counts[rank]:,}"
                )
        return tuple(ranks)


def _in_order(nodes: Sequence[Node]) -> Iterator[Node]:
    """By id, as ASTRA-sim issues them, as far as their dependencies allow."""
    nodes = sorted(nodes, key=lambda node: node.id)
    place = {node.id: index for index, node in enumerate(nodes)}
    if len(place) < len(nodes):
        twice = Counter(node.id for node in nodes).most_common(1)[0][0]
        raise InputError(f"two nodes have the id {twice}")
    sorter = TopologicalSorter(
        {place[node.id]: [place[each] for each in node.after if each in place] for node in nodes}
    )
    try:
        sorter.prepare()
    except CycleError as error:
        circle = " waits for ".join(str(nodes[index].id) for index in error.args[1][:-9:-1])
        raise InputError(f"nodes wait for each other in a circle: {circle}") from None
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(index := heapq.heappop(ready))
        yield nodes[index]


def _group_name(node: Node) -> str:
    """ASTRA-sim's generator STAGE used to write `comm_group`."""
    return str(node.attributes.get("pg_name", node.attributes.get("comm_group", "")))


def _groups(node: Node) -> dict[str, list[int]]:
    """PyTorch lists them as JSON, inside the text of the node's inputs."""
    text = node.inputs[node.inputs.find("[{") : node.inputs.rfind("}]") + 2]
    try:
        listed: list[dict[str, Any]] = json.loads(text) if "[{" in text else []
        return {str(each["pg_name"]): [*map(int, each.get("ranks") or ())] for each in listed}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"node {node.id} does not list its process groups as JSON") from None


def _whole(node: Node, name: str) -> int:
    if not isinstance(value := node.attributes.get(name), int) or value < 0:
        raise InputError(f"node {node.id} needs a `{name}` of 0 or more, not {value!r:.40}")
    return value


def _named(group: str) -> str:
    return f"process group {group!r:.40}" if group else "the default process group"
