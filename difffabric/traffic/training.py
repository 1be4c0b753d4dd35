"""A transformer's training iteration, from its shape and its parallel degrees."""

import math
from collections import deque
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from typing import Any, Literal

import numpy as np

from difffabric.errors import InputError, unknown
from difffabric.fabric.topology import Fabric
from difffabric.traffic.collectives import Algorithm, expert_shares
from difffabric.traffic.exchanges import Exchange, Order, Placement, communicators
from difffabric.traffic.iteration import Moment, Recorder, Timeline
from difffabric.traffic.patterns import Hosts
from difffabric.traffic.workload import PHASE_US, Workload

VALUE_BYTES = 2  # of an activation or a parameter
MAX_LAYER_PASSES = 200_000  # layers × micro-batches
MAX_EXPERTS = 65_536

Direction = Literal["forward", "backward"]
Task = tuple[Direction, int]  # with its micro-batch


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """A model and how it is trained. GPUs beyond tensor × pipeline are data parallel."""

    layers: int
    hidden: int
    sequence: int
    parameters: float | None = None  # by default 4 hidden² a layer, and 8 hidden² for each MLP
    experts: int = 0  # of each layer; 0 is a dense model
    top_k: int = 2
    skew: float = 0.0  # the i-th most popular expert of a layer draws i^-skew of the tokens
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    expert_parallel: int = 1
    data_parallel: int | None = None  # by default, as many as the hosts allow
    order: Order = "tp-dp-pp"
    micro_batches: int = 1  # of each data-parallel replica, in one iteration
    micro_batch_size: int = 1  # in sequences
    schedule: Literal["1f1b", "gpipe"] = "1f1b"
    zero: int = 0
    algorithm: Algorithm = "ring"  # of the gradients' all-reduce
    overlap: bool = True  # gradients and parameters move while other layers compute
    buckets: int = 4  # into which a stage cuts them
    gradient_bytes: float = 4  # Megatron reduces in fp32, unless told otherwise
    sequence_parallel: bool = False  # each tensor-parallel rank passes on only its slice
    tflops: float = 400  # what a GPU delivers, not its peak
    seed: int = 0
    name: str = "training"

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not isinstance(value, bool):
                may_be_zero = name in ("experts", "skew", "zero", "seed")
                if not (0 < value < math.inf or (may_be_zero and value == 0)):
                    least = "0 or more" if may_be_zero else "above 0"
                    raise InputError(f"{name} must be {least}, not {value}")
        for name, known in (("schedule", ("1f1b", "gpipe")), ("algorithm", ("ring", "tree"))):
            if getattr(self, name) not in known:
                raise unknown(name, getattr(self, name), known)
        faults = {
            "zero must be 0, 1, 2 or 3": self.zero > 3,
            "ZeRO gathers and scatters on rings: a tree needs zero = 0": (
                self.zero and self.algorithm == "tree"
            ),
            "there are more pipeline stages than layers": self.pipeline_parallel > self.layers,
            "experts must be a multiple of expert_parallel": (
                max(self.experts, 1) % self.expert_parallel
            ),
            f"experts is over the limit of {MAX_EXPERTS:,}": self.experts > MAX_EXPERTS,
            "top_k is more than the experts": 0 < self.experts < self.top_k,
            "the parameters are fewer than attention alone needs, 4 × layers × hidden²": (
                self.mlp_parameters <= 0
            ),
            f"layers × micro_batches is over the limit of {MAX_LAYER_PASSES:,}": (
                self.layers * self.micro_batches > MAX_LAYER_PASSES
            ),
        }
        for fault, found in faults.items():
            if found:
                raise InputError(fault)

    def on(
        self, fabric: Fabric, hosts: Hosts | None = None, *, phase_us: float = PHASE_US, **nccl: Any
    ) -> Workload:
        """One iteration on these hosts, in rank order: by default the fabric's first.

        With `nccl=Nccl(...)` its collectives go as NCCL sends them. Otherwise they are plain, and
        take `pxn`, `queue_pairs` and `rounds`, as `Placement` has them.
        """
        degrees = self.tensor_parallel, self.pipeline_parallel, self.expert_parallel
        groups = communicators(self._hosts(fabric, hosts), *degrees, self.order)
        recorder = Recorder(Placement(fabric, groups, **nccl))
        inputs: dict[tuple[int, Task], Moment] = {}
        layers = np.array_split(np.arange(self.layers), self.pipeline_parallel)
        stages = [_Stage(self, recorder, i, own, inputs) for i, own in enumerate(layers)]
        while any(stage.tasks for stage in stages):
            for stage in stages:
                stage.work_while_able()
        end = recorder.join(*(stage.timeline.finish() for stage in stages))
        return recorder.workload(self.name, end, phase_us)

    def _hosts(self, fabric: Fabric, hosts: Hosts | None) -> Hosts:
        if self.data_parallel is None:
            return fabric.hosts if hosts is None else hosts
        gpus = self.tensor_parallel * self.pipeline_parallel * self.data_parallel
        hosts = fabric.hosts[:gpus] if hosts is None else hosts
        given = hosts if isinstance(hosts, int) else np.size(hosts)
        if given != gpus:
            raise InputError(f"tensor × pipeline × data is {gpus:,} GPUs, but there are {given:,}")
        return hosts

    @property
    def tokens(self) -> int:
        """Of one micro-batch."""
        return self.micro_batch_size * self.sequence

    @property
    def attention_parameters(self) -> float:
        return 4.0 * self.hidden**2

    @property
    def mlp_parameters(self) -> float:
        """Of one layer's MLP, or one expert. Embeddings are spread over the layers."""
        if self.parameters is None:
            return 8.0 * self.hidden**2
        return (self.parameters / self.layers - self.attention_parameters) / max(self.experts, 1)

    def forward_us(self) -> tuple[float, float]:
        """A GPU's time for one layer's attention, and for its MLP, on one micro-batch."""
        attention = 2 * self.attention_parameters + 4 * self.sequence * self.hidden
        mlp = 2 * self.mlp_parameters * (self.top_k if self.experts else 1)
        us_per_flop = self.tokens / (self.tensor_parallel * self.tflops * 1e6)
        return attention * us_per_flop, mlp * us_per_flop

    def shards(self) -> dict[str, float]:
        """A GPU's parameters in one layer, by the communicator that keeps them in step."""
        if not self.experts:
            whole = {"data": self.attention_parameters + self.mlp_parameters}
        else:
            own = self.mlp_parameters * self.experts / self.expert_parallel
            whole = {"data": self.attention_parameters, "expert data": own}
        return {name: count / self.tensor_parallel for name, count in whole.items()}

    def tasks(self, stage: int) -> list[Task]:
        """A stage's passes in order: some forwards to fill the pipeline, then one of each."""
        count = self.micro_batches
        ahead = count if self.schedule == "gpipe" else min(self.pipeline_parallel - stage, count)
        tasks: list[Task] = [("forward", i) for i in range(ahead)]
        for i in range(count):
            tasks.append(("backward", i))
            if i + ahead < count:
                tasks.append(("forward", i + ahead))
        return tasks


class _Stage:
    """Plays one pipeline stage's passes onto its timeline."""

    def __init__(
        self,
        job: TrainingJob,
        recorder: Recorder,
        index: int,
        layers: np.ndarray,
        inputs: dict[tuple[int, Task], Moment],  # when each stage's activations arrive
    ) -> None:
        self.job, self.index, self.inputs = job, index, inputs
        self.timeline = Timeline(recorder, index)
        self.tasks = deque(job.tasks(index))
        buckets = min(job.buckets, len(layers)) if job.overlap or job.zero == 3 else 1
        self.buckets = [each.tolist() for each in np.array_split(layers, buckets)]
        self.activation_bytes = job.tokens * job.hidden * VALUE_BYTES
        self._exchange = cache(self._named)
        self._routed = cache(self._dispatch_and_combine)

    def work_while_able(self) -> None:
        while self.tasks:
            task = self.tasks[0]
            source = self.index + (1 if task[0] == "backward" else -1)
            if self._is_stage(source) and (self.index, task) not in self.inputs:
                return
            self._work(*self.tasks.popleft())

    def _work(self, direction: Direction, micro_batch: int) -> None:
        job, backward = self.job, direction == "backward"
        gathers = job.zero == 3 or (job.zero > 0 and not backward and micro_batch == 0)
        reduces = backward and (job.zero >= 2 or micro_batch == job.micro_batches - 1)
        buckets = [each[::-1] for each in self.buckets[::-1]] if backward else self.buckets
        awaited = self._sync("all-gather", buckets[0]) if gathers else []
        if arrival := self.inputs.pop((self.index, (direction, micro_batch)), None):
            awaited.append(arrival)
        for bucket, following in zip_longest(buckets, buckets[1:]):
            self.timeline.wait(*awaited)
            awaited = self._sync("all-gather", following) if gathers and following else []
            for layer in bucket:
                self._layer(layer, backward)
            if not following:
                self._send(direction, micro_batch)
            if reduces:
                self._sync("reduce-scatter" if job.zero else "all-reduce", bucket)

    def _layer(self, layer: int, backward: bool) -> None:
        """Attention and the MLP each end in an all-reduce. Backward takes twice the arithmetic."""
        timeline = self.timeline
        attention_us, mlp_us = self.job.forward_us()
        blocks = [(attention_us, False), (mlp_us, self.job.experts > 0)]
        for us, routed in blocks[::-1] if backward else blocks:
            if routed:
                timeline.run(self._routed(layer)[0])
            timeline.compute(2 * us if backward else us)
            if routed:
                timeline.run(self._routed(layer)[1])
            timeline.run(self._exchange("all-reduce", "tensor", self.activation_bytes))

    def _send(self, direction: Direction, micro_batch: int) -> None:
        """Each tensor-parallel rank passes on the activations, or only its slice of them."""
        to = self.index + (1 if direction == "forward" else -1)
        if self._is_stage(to):
            slices = self.job.tensor_parallel if self.job.sequence_parallel else 1
            bytes = self.activation_bytes / slices
            arrival = self.timeline.launch(self._exchange("send", direction, bytes))
            self.inputs[to, (direction, micro_batch)] = arrival

    def _sync(self, kind: str, bucket: list[int]) -> list[Moment]:
        """Gather a bucket's parameters, or reduce its gradients. Gives what is still under way."""
        each = VALUE_BYTES if kind == "all-gather" else self.job.gradient_bytes
        exchanges = [
            self._exchange(kind, communicator, len(bucket) * parameters * each)
            for communicator, parameters in self.job.shards().items()
        ]
        if self.job.overlap:
            return [self.timeline.launch(exchange) for exchange in exchanges]
        for exchange in exchanges:
            self.timeline.run(exchange)
        return []

    def _named(self, kind: str, communicator: str, bytes: float) -> Exchange:
        algorithm = "ring" if communicator == "tensor" else self.job.algorithm
        name = f"{self.job.name}: {communicator} {kind}"
        return Exchange(name, kind, communicator, bytes, algorithm)

    def _dispatch_and_combine(self, layer: int) -> tuple[Exchange, Exchange]:
        """Tokens go to a layer's experts, whose popularity is the layer's own, and come back."""
        job = self.job
        bytes = self.activation_bytes * job.top_k / job.tensor_parallel
        seed = job.seed * job.layers + layer
        shares = expert_shares(job.expert_parallel, job.skew, job.experts, seed)
        return (
            Exchange(f"{job.name}: dispatch", "all-to-all", "expert", bytes, shares=shares),
            Exchange(f"{job.name}: combine", "all-to-all", "expert", bytes, shares=shares[:, None]),
        )

    def _is_stage(self, index: int) -> bool:
        return 0 <= index < self.job.pipeline_parallel
