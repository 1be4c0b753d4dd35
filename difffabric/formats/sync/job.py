"""Synchronization jobs: TOML with a `[sync]` table, and the fabric's tables if it runs on one."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import optax
from pydantic import Field

from difffabric import examples
from difffabric.errors import InputError, unknown
from difffabric.files import PathLike, read_text
from difffabric.formats import settings
from difffabric.formats.scenario.fabric import read_fabric
from difffabric.formats.scenario.file import with_setting
from difffabric.formats.scenario.nic import read_nic
from difffabric.formats.scenario.tables import Section, Table
from difffabric.formats.scenario.traffic import read_traffic
from difffabric.formats.scenario.values import (
    Count,
    Hosts,
    Number,
    Share,
    Size,
    Speed,
    Time,
    Whole,
    Word,
    hosts_on,
)
from difffabric.formats.sync.data import read_dataset, read_step_times
from difffabric.sync.env.cluster import Cluster
from difffabric.sync.env.data import BUNDLED, CONTEXT, Dataset
from difffabric.sync.env.fabric_network import FabricNetwork
from difffabric.sync.env.job import Job
from difffabric.sync.env.network import IdealNetwork, Network, NoNetwork
from difffabric.sync.env.task import Task
from difffabric.unmodelled import ignoring, names_of

_FABRIC_TABLES = ("fabric", "nic", "setting", "background")


_OPTIMIZERS = {
    "sgd": optax.sgd,
    "momentum": partial(optax.sgd, momentum=0.9),
    "nesterov": partial(optax.sgd, momentum=0.9, nesterov=True),
    "adam": optax.adam,
    "adamw": partial(optax.adamw, b2=0.95, weight_decay=0.1),
}
_Optimizer = Annotated[Literal["sgd", "momentum", "nesterov", "adam", "adamw"], Word]


class _Top(Table):
    name: str | None = None
    ignore: str | tuple[str, ...] = ()


class _Sync(Table):
    time_cap_us: Time | None = Field(None, alias="time_cap")


class _Cluster(Table):
    workers: Count | None = None
    step_us: Time | None = Field(None, alias="step")
    jitter_us: Time | None = Field(None, alias="jitter")
    tail: Number | None = None
    speeds: tuple[Number, ...] | None = None
    stragglers: Whole | None = None
    straggler_chance: Share | None = None
    sleep_us: Time | None = Field(None, alias="sleep")
    sleep_jitter_us: Time | None = Field(None, alias="sleep_jitter")
    spell_slowdown: Number | None = None
    spell_us: Time | None = Field(None, alias="spell")
    between_spells_us: Time | None = Field(None, alias="between_spells")
    spells_together: bool | None = None
    between_failures_us: Time | None = Field(None, alias="between_failures")
    failure_us: Time | None = Field(None, alias="failure")
    measured: str | None = None
    server_us: Time | None = Field(None, alias="server")


class _Task(Table):
    data: str = "mnist"
    labels: str | None = None
    tokens: bool = False
    regression: bool = False
    pool: Count = 1
    model: Annotated[Literal["perceptron", "transformer"], Word] = "perceptron"
    context: Count | None = None
    layers: Count | None = None
    embedding: Count | None = None
    hidden: tuple[Count, ...] | None = None
    optimizer: _Optimizer = "sgd"
    learning_rate: Number | None = None
    batch: Count | None = None
    target_accuracy: Share | None = None
    target_loss: Number | None = None
    check_every: Count | None = None
    local_steps: Count | None = None
    inner_optimizer: _Optimizer | None = None
    inner_rate: Number | None = None


class _NoNetwork(Table):
    pass


class _Ideal(Table):
    bytes: Size | None = Field(None, alias="size")
    gbps: Speed | None = Field(None, alias="speed")
    shards: Count | None = None
    latency_us: Time | None = Field(None, alias="latency")


class _OnFabric(Table):
    bytes: Size | None = Field(None, alias="size")
    servers: Hosts = 1
    hosts: Hosts = None
    step_us: Time | None = Field(None, alias="step")
    ecmp_seed: Whole | None = None
    pause_us: Time = Field(0.0, alias="background_pause")


def load_job(
    source: PathLike,
    *,
    task: Task | None = None,
    setting: settings.Sources | None = None,
    ignore: str | Iterable[str] = (),
) -> Job:
    """A synchronization job from a TOML file or a bundled example's name.

    `task` replaces the file's, whose data is then not read, and sets a transfer's default size.
    `setting` replaces the fabric's DCQCN setting: a preset, a `setting.toml`, or device dumps.
    `ignore` names what to go on without, of what the files say and the model lacks.
    """
    top = Section.read(_located(source))
    with top.at():
        if "sync" not in top.values:
            raise InputError("a job needs a [sync] table; `difffabric examples rlp-paper` has one")
    given = top.parse(_Top, ("sync", *_FABRIC_TABLES))
    with ignoring(*names_of(ignore), *names_of(given.ignore)):
        return _job(top, given.name or top.path.stem, task, setting)


def _job(top: Section, name: str, task: Task | None, setting: settings.Sources | None) -> Job:
    sync = top.table("sync")
    options = _in_ms(sync.parse(_Sync, ("cluster", "task", "network")).given())
    cluster, task = _cluster(sync.table("cluster")), task or _task(sync.table("task"))
    network = _network(top, task)
    if setting:
        if not isinstance(network, FabricNetwork):
            raise InputError(f"{name} runs on no fabric, so a DCQCN setting has no effect on it")
        network = network.replace(setting=settings.read_setting(setting, network.scenario))
    with sync.at():
        return Job(cluster, task, network, name=name, **options)


def _located(source: PathLike) -> Path:
    path, name = Path(source), str(source).lower()
    if path.is_file():
        return path
    jobs = [each for each in examples.catalog() if examples.is_sync(each)]
    if name in jobs:
        return examples.path(name)
    if str(source) == path.stem and not os.path.lexists(path):
        raise unknown("synchronization example or file", str(source), jobs)
    return path


def _in_ms(given: dict[str, Any]) -> dict[str, Any]:
    times = {f"{k[:-3]}_ms": value / 1000 for k, value in given.items() if k.endswith("_us")}
    return {key: value for key, value in given.items() if not key.endswith("_us")} | times


def _cluster(section: Section) -> Cluster:
    table = section.parse(_Cluster)
    given = _in_ms(table.given("measured"))
    if table.measured is not None:
        with section.at("measured"):
            if given.keys() & {"step_ms", "jitter_ms"}:
                raise InputError("measured times replace `step` and `jitter`; remove those")
        measured_ms = read_step_times(section.file(table.measured))
        given = {"workers": len(measured_ms), "measured_ms": measured_ms} | given
    with section.at():
        return Cluster(**given)


def _data(section: Section, table: _Task) -> Dataset:
    file = section.file(table.data)
    if table.data.lower() in BUNDLED and not (table.labels or file.is_file()):
        if table.tokens or table.regression or table.context:
            raise InputError(f"{table.data} is read in one way; name a file of your own")
        return Dataset.named(table.data)
    if file.suffix.lower() == ".txt":
        for key in ("labels", "tokens", "regression"):
            if key in table.given():
                with section.at(key):
                    raise InputError(
                        "in a .txt file each character is a token, whose label is the next one; "
                        f"remove `{key}`"
                    )
        return Dataset.of_text(read_text(file), table.context or CONTEXT)
    if table.context:
        raise InputError("a context is for text; name a .txt file, or remove `context`")
    if not file.exists() and file.name == file.stem:
        raise unknown("data set or file", table.data, BUNDLED)
    labels = section.file(table.labels) if table.labels else None
    return read_dataset(file, labels, tokens=table.tokens, regression=table.regression)


def _task(section: Section) -> Task:
    table = section.parse(_Task)
    with section.at("data"):
        data = _data(section, table)
    with section.at():
        given = table.given("data", "labels", "tokens", "regression", "pool", "model", "context")
        if given.keys() >= {"target_accuracy", "target_loss"}:
            raise InputError("give target_accuracy or target_loss, not both")
        given |= {k: _OPTIMIZERS[given[k]] for k in given.keys() & {"optimizer", "inner_optimizer"}}
        if table.model == "transformer":
            make, stranger = Task.transformer, "hidden"
        else:
            make, stranger = Task.mlp, "layers"  # type: ignore[assignment]
        if stranger in given:
            raise InputError(f"a {table.model} has no `{stranger}`; remove it, or change `model`")
        return make(data.pooled(table.pool), **given)


def _network(top: Section, task: Task) -> Network:
    section = top.table("sync").table("network")
    section.values.setdefault("kind", "fabric" if "fabric" in top.values else "none")
    table = section.parse_kind(_KINDS, {})
    if not isinstance(table, _OnFabric):
        for key in top.values.keys() & set(_FABRIC_TABLES):
            with top.at(key):
                raise InputError('this table needs kind = "fabric" in [sync.network]; or remove it')
        if isinstance(table, _NoNetwork):
            return NoNetwork()
        with section.at():
            return IdealNetwork(**{"bytes": task.parameter_bytes} | _in_ms(table.given()))
    fabric, nic = read_fabric(top), read_nic(top)
    given: dict[str, Any] = {"bytes": task.parameter_bytes} | table.given(
        "servers", "hosts", "pause_us"
    )
    if "background" in top.values:
        given["background"] = read_traffic(top, fabric, key="background").traffic
    with section.at():
        servers = hosts_on(fabric, table.servers)
        network = FabricNetwork.of(
            fabric,
            servers=servers.tolist(),
            hosts=hosts_on(fabric, table.hosts, but=servers).tolist(),
            nic=nic,
            background_pause_ms=table.pause_us / 1000,
            **given,
        )
    return network.replace(setting=with_setting(top, network.scenario).setting)


_KINDS: dict[str, type[Table]] = {"none": _NoNetwork, "ideal": _Ideal, "fabric": _OnFabric}
