"""AICB workloads, in the order that SimAI plays them. `docs/workloads.md` lists what differs."""

import re
from functools import cache
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from difffabric.errors import InputError, at, unknown
from difffabric.fabric.topology import Fabric
from difffabric.files import PathLike
from difffabric.formats.text.rows import Row, is_data, read_rows
from difffabric.traffic.collectives import COLLECTIVES
from difffabric.traffic.exchanges import Exchange, Placement, communicators
from difffabric.traffic.iteration import Moment, Recorder, Timeline
from difffabric.traffic.patterns import Hosts, host_ids
from difffabric.traffic.training import MAX_LAYER_PASSES
from difffabric.traffic.workload import PHASE_US, Workload
from difffabric.units import natural, number
from difffabric.unmodelled import not_modelled

_FIELDS = 12
_GROUPS = {"": "tensor", "_EP": "expert", "_DP_EP": "expert data"}
_COLLECTIVES = {
    kind.replace("-", "").upper() + suffix: (kind, group)
    for kind in COLLECTIVES
    for suffix, group in _GROUPS.items()
}
_SKIPPED = ("NONE", "BROADCAST")  # SimAI sends nothing for a broadcast
_ALL_TENSOR = ("MODEL", "DISTRIBUTED_INFERENCE")  # policies with no data parallelism
_FIRST_OF_BATCH = "embedding_layer"


class _Pass(NamedTuple):
    compute_us: float
    collective: tuple[str, str, float] | None  # its kind, communicator and bytes
    overlaps: bool


class _Layer(NamedTuple):
    name: str
    forward: _Pass
    input_gradient: _Pass
    weight_gradient: _Pass
    update_us: float

    def passes(self, direction: str) -> list[_Pass]:
        backward = [self.input_gradient, self.weight_gradient]
        return backward if direction == "backward" else [self.forward]


def read_workload(
    path: PathLike,
    fabric: Fabric,
    hosts: Hosts | None = None,
    *,
    phase_us: float = PHASE_US,
    **nccl: Any,
) -> Workload:
    """One iteration on these hosts: by default the first that the file was written for.

    `nccl` is as `TrainingJob.on` takes it.
    """
    policy, header, layers = _read(path)
    ids = host_ids(fabric.hosts[: header.get("all_gpus") or None] if hosts is None else hosts)
    name, expert = Path(path).stem, header.get("ep", 1)
    tensor = header.get("model_parallel_npu_group", ids.size if policy in _ALL_TENSOR else 1)

    @cache
    def exchange(kind: str, communicator: str, bytes: float) -> Exchange:
        return Exchange(f"{name}: {communicator} {kind}", kind, communicator, bytes)

    def play(timeline: Timeline, direction: str, rows: range) -> None:
        for row in rows if direction == "forward" else reversed(rows):
            for compute_us, collective, overlaps in layers[row].passes(direction):
                timeline.compute(compute_us)
                if collective:
                    (timeline.launch if overlaps else timeline.run)(exchange(*collective))

    with at(path):
        _refuse_the_unmodelled(header, ids.size)
        stages, batches = _pipeline(header, layers, ids.size // max(tensor * expert, 1))
        recorder = Recorder(Placement(fabric, communicators(ids, tensor, stages, expert), **nccl))
        timelines = [Timeline(recorder, stage) for stage in range(stages)]
        before, after = range(batches[0].start), range(batches[-1].stop, len(layers))
        sweeps = [("forward", timelines, before, batches, after)]
        if policy != "DISTRIBUTED_INFERENCE":
            sweeps.append(("backward", timelines[::-1], after, batches[::-1], before))
        for direction, in_turn, first, middle, last in sweeps:
            arrivals: dict[range, Moment] = {}
            for timeline in in_turn:
                play(timeline, direction, first)
                for batch in middle:
                    timeline.wait(*[arrivals[batch]] if batch in arrivals else [])
                    play(timeline, direction, batch)
                    if timeline is not in_turn[-1]:
                        send = exchange("send", direction, header["pp_comm"])
                        arrivals[batch] = timeline.launch(send)
                play(timeline, direction, last)
        for timeline in timelines:
            timeline.finish()  # the update waits for every gradient
            timeline.compute(max(layer.update_us for layer in layers))
        ends = [timeline.finish() for timeline in timelines]
        return recorder.workload(name, recorder.join(*ends) if ends[1:] else ends[0], phase_us)


def _refuse_the_unmodelled(header: dict[str, int], gpus: int) -> None:
    if (header.get("all_gpus") or gpus) != gpus:
        cause = f"the workload was written for {header['all_gpus']:,} GPUs, but runs on {gpus:,}"
        not_modelled("all_gpus", cause, "give it that many hosts")
    if header.get("checkpoints", 0):
        not_modelled("checkpoints", "recomputation from checkpoints is not modelled")


def _pipeline(header: dict[str, int], layers: list[_Layer], most: int) -> tuple[int, list[range]]:
    """The number of stages, which must divide `most`, and the rows of each micro-batch.

    The rows are those of one stage. They hold `ga` like micro-batches, and a few more at each end.
    """
    stages, count, names = header.get("pp", 1), header.get("ga") or 1, [row.name for row in layers]
    first = _FIRST_OF_BATCH if _FIRST_OF_BATCH in names else names[0]
    starts = [row for row, name in enumerate(names) if name == first]
    start = starts[0]
    size = starts[len(starts) // count] - start if 1 < count <= len(starts) else len(names) - start
    end = start + count * size
    faults = {
        "too few GPUs, or some to spare": most % max(stages, 1) or not most,
        "no `pp_comm`, the bytes between them": not header.get("pp_comm"),
        f"rows that are not `ga` = {count:,} like micro-batches": (
            not size or end > len(names) or names[start : end - size] != names[start + size : end]
        ),
    }
    fault = next((fault for fault, found in faults.items() if found), None)
    if stages > 1 and not fault:
        return stages, [range(row, row + size) for row in range(start, end, size)]
    if stages > 1:
        not_modelled("pp", f"the workload has {stages:,} pipeline stages, but {fault}")
    return 1, [range(len(layers))]


def _read(path: PathLike) -> tuple[str, dict[str, int], list[_Layer]]:
    rows = read_rows(path)
    policy, counts = next((pair for pair in pairwise(rows) if is_data(pair[1])), (None, None))
    if not policy or not counts or is_data(policy) or len(counts.fields) != 1:
        with at(path):
            raise InputError("a workload starts with a line of degrees, then its number of rows")
    with at(path, policy.line):
        pairs = re.findall(r"([a-z_]+)\s*[:\s]\s*(-?\d\S*)", " ".join(policy.fields).lower())
        header = {key: natural(value) for key, value in pairs if key != "pp_comm"}
        header |= {key: round(_amount(value)) for key, value in pairs if key == "pp_comm"}
        if "model_parallel_npu_group" not in header and policy.fields[0].upper().startswith("HYB"):
            raise InputError("add the tensor-parallel degree, as `model_parallel_NPU_group: 8`")
    with at(path, counts.line):
        if not 0 < (count := natural(counts.fields[0])) <= MAX_LAYER_PASSES:
            raise InputError(
                f"the header counts {count:,} rows; it needs 1 to {MAX_LAYER_PASSES:,}"
            )
        if len(body := list(islice(rows, count))) < count:
            raise InputError(
                f"the header counts {count:,} rows, but there are {len(body):,}; correct one"
            )
        if more := sum(len(row.fields) == _FIELDS for row in rows):
            cause = f"the header counts {count:,} rows, so SimAI would leave out the last {more:,}"
            not_modelled("surplus", cause, "correct the count")
    return policy.fields[0].upper(), header, [_layer(path, row) for row in body]


def _layer(path: PathLike, row: Row) -> _Layer:
    with at(path, row.line):
        if len(row.fields) != _FIELDS:
            raise InputError(
                f"{len(row.fields)} fields, not {_FIELDS}: a name, a dependency, three times "
                "`compute_ns collective bytes`, and an update time"
            )
        fields = row.fields
        forward, inputs, weights = (_pass(fields[i : i + 3], i == 8) for i in (2, 5, 8))
        return _Layer(fields[0].lower(), forward, inputs, weights, _amount(fields[11]) / 1000)


def _pass(fields: list[str], of_weights: bool) -> _Pass:
    compute_ns, collective, bytes = fields
    compute_us, size = _amount(compute_ns) / 1000, _amount(bytes)
    if collective.upper() in _SKIPPED:
        return _Pass(compute_us, None, of_weights)
    if collective.upper() not in _COLLECTIVES:
        raise unknown("collective", collective, [*_SKIPPED, *_COLLECTIVES])
    kind, group = _COLLECTIVES[collective.upper()]
    group = "data" if of_weights and group == "tensor" else group
    return _Pass(compute_us, (kind, group, size), of_weights)


def _amount(text: str) -> float:
    if (value := number(text)) < 0:
        raise InputError(f"{text} must be 0 or more")
    return value
