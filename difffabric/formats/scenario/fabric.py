"""A scenario's `[fabric]` table."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from difffabric import units
from difffabric.errors import InputError
from difffabric.fabric import builders
from difffabric.fabric.classes import TrafficClass, class_name
from difffabric.fabric.pfc import Pfc
from difffabric.fabric.topology import MAX_NODES, CapacityChange, Fabric, SlowReceiver
from difffabric.files import PathLike, read_text
from difffabric.formats.cabling import is_cabling, read_cabling
from difffabric.formats.ns3.topology import read_topology
from difffabric.formats.scenario.names import with_ids, with_names
from difffabric.formats.scenario.tables import Section, Table
from difffabric.formats.scenario.values import (
    Count,
    Factor,
    Ids,
    Number,
    Ratio,
    Share,
    Size,
    Speed,
    Time,
    Whole,
    spelling,
)
from difffabric.unmodelled import is_ignored


class _Shape(Table):
    builder: ClassVar[Callable[..., Fabric]]
    buffer_bytes: Size | None = Field(None, alias="buffer")

    def build(self, section: Section) -> Fabric:
        return type(self).builder(**self.given("buffer_bytes"))


class _Regular(_Shape):
    gbps: Speed | None = Field(None, alias="speed")
    delay_us: Time | None = Field(None, alias="delay")


class _Star(_Regular):
    builder = builders.star
    hosts: Count


class _FatTree(_Regular):
    builder = builders.fat_tree
    k: Count
    pods: Count | None = None
    oversubscription: Ratio | None = None


class _TwoTiers(_Regular):
    spines: Whole | None = None
    oversubscription: Ratio | None = None
    uplink_gbps: Speed | None = Field(None, alias="uplink_speed")
    dual_homed: bool | None = None


class _LeafSpine(_TwoTiers):
    builder = builders.leaf_spine
    leaves: Count
    hosts_per_leaf: Count


class _GpuCluster(_TwoTiers):
    builder = builders.gpu_cluster
    servers: Count
    gpus_per_server: Count | None = None
    nics_per_server: Count | None = None
    rails: bool | None = None
    servers_per_leaf: Count | None = None
    nvlink_gbps: Speed | None = Field(None, alias="nvlink_speed")


class _Links(_Shape):
    builder = Fabric.of
    links: list[tuple[Whole, Whole, Speed, Time]]
    switches: Ids | None = None
    nvswitches: Ids | None = None


class _TopologyFile(_Shape):
    topology: str

    def build(self, section: Section) -> Fabric:
        return read_fabric_file(section.file(self.topology))


class _CablingFile(_Shape):
    cabling: str
    delay_us: Time | None = Field(None, alias="delay")
    nvlink_gbps: Speed | None = Field(None, alias="nvlink_speed")
    dual_homed: bool | None = None

    def build(self, section: Section) -> Fabric:
        return read_cabling(section.file(self.cabling), **self.given("cabling", "buffer_bytes"))


class _Copies(Table):
    copies: Count = 1


class _Sites(_Shape):
    site: Any
    km: Number = Field(alias="distance_km")
    gbps: Speed = Field(alias="speed")
    links: Count | None = None

    def build(self, section: Section) -> Fabric:
        fabrics: list[Fabric] = []
        for site in section.tables("site"):
            copies = site.parse(_Copies, tuple(site.without("copies").values)).copies
            fabric = _shaped(site, "copies")
            if sum(each.nodes for each in fabrics) + copies * fabric.nodes > MAX_NODES:
                raise InputError(f"the sites have over {MAX_NODES:,} hosts and switches, the limit")
            fabrics += [fabric] * copies
        if self.buffer_bytes is None and len({each.buffer_bytes for each in fabrics}) > 1:
            raise InputError("all switches have the same buffer; give it once, in [fabric]")
        return builders.sites(fabrics, **self.given("site", "buffer_bytes"))


def _node_pairs(value: Any) -> Any:
    return None if spelling(value) == "uplinks" else value


class _Change(Table):
    at_us: Time = Field(0.0, alias="at")
    links: Annotated[list[tuple[Whole, Whole]] | None, BeforeValidator(_node_pairs)]
    share: Share

    def on(self, fabric: Fabric) -> CapacityChange:
        if self.links is None and not len(fabric.uplinks):
            raise InputError("the fabric has no link between switches")
        links = fabric.uplinks.tolist() if self.links is None else []
        ends = np.sort(fabric.ends, axis=1)
        for a, b in self.links or ():
            if not (found := np.flatnonzero((ends == sorted((a, b))).all(axis=1)).tolist()):
                raise InputError(f"no link joins {a} and {b}")
            links += found
        return CapacityChange(self.at_us, tuple(links), self.share)


class _Class(Table):
    name: Annotated[str, AfterValidator(class_name)]
    weight: Number | None = None
    lossless: bool | None = None
    drop_share: Factor | None = None
    strict: bool | None = None
    pause_share: Factor | None = None
    priority: Whole | None = None


class _SlowReceiver(Table):
    hosts: Ids
    gbps: Annotated[float, BeforeValidator(units.gbps)] = Field(alias="drain")
    from_us: Time | None = Field(None, alias="from")
    until_us: Time | None = Field(None, alias="until")


class _Pfc(Table):
    share: Factor | None = None
    threshold_bytes: Size | None = Field(None, alias="threshold")
    headroom_bytes: Size | None = Field(None, alias="headroom")
    resume_bytes: Size | None = Field(None, alias="resume")
    watchdog_us: Time | None = Field(None, alias="watchdog")


class _Ecn(Table):
    ecn_step_bytes: Annotated[Size, Field(ge=1)] | None = Field(None, alias="step")
    queue_bytes: Annotated[Size, Field(ge=1)] | None = Field(None, alias="queue_buffer")


KINDS: dict[str, type[_Shape]] = {
    "star": _Star,
    "leaf-spine": _LeafSpine,
    "fat-tree": _FatTree,
    "gpu-cluster": _GpuCluster,
    "sites": _Sites,
    "links": _Links,
}
# The keys that still hold when a topology file replaces the shape.
BESIDE_TOPOLOGY = ("routing", "buffer", "nic", "change", "pfc", "ecn", "class", "slow_receiver")


def read_fabric(top: Section, topology: PathLike | None = None) -> Fabric:
    """The `[fabric]` of a file, with its changes. A `topology` file replaces its shape."""
    section = top.table("fabric")
    if topology:
        kept = {k: v for k, v in section.values.items() if k in BESIDE_TOPOLOGY}
        section = replace(section, values=kept | {"topology": str(Path(topology).absolute())})
    fabric, changes = _shaped(section, "names", *{*BESIDE_TOPOLOGY} - {"buffer"}), []
    fabric = with_names(section.table("names"), fabric)
    fabric = fabric.replace(**section.table("ecn").parse(_Ecn).given())
    with section.at("routing"):
        fabric = fabric.replace(routing=spelling(str(section.values.get("routing", "ecmp"))))
    for change in section.tables("change"):
        with change.at():
            changes.append(with_ids(change, fabric).parse(_Change).on(fabric))
    with (table := section.table("pfc")).at():
        pfc = Pfc(**table.parse(_Pfc).given())
    pfc = replace(pfc, watchdog_us=None) if is_ignored("watchdog") else pfc
    fabric = _with_slow_receivers(section, _with_classes(section, fabric))
    return fabric.replace(schedule=tuple(sorted(changes, key=lambda change: change.at_us)), pfc=pfc)


def _with_classes(section: Section, fabric: Fabric) -> Fabric:
    classes: list[TrafficClass] = []
    for table in section.tables("class"):
        with table.at():
            classes.append(TrafficClass(**table.parse(_Class).given()))
            fabric = fabric.replace(classes=tuple(classes))
    return fabric


def _with_slow_receivers(section: Section, fabric: Fabric) -> Fabric:
    for table in section.tables("slow_receiver"):
        with table.at():
            given = with_ids(table, fabric).parse(_SlowReceiver)
            more = (SlowReceiver(host, **given.given("hosts")) for host in given.hosts)
            fabric = fabric.replace(slow_receivers=(*fabric.slow_receivers, *more))
    return fabric


def read_fabric_file(path: PathLike) -> Fabric:
    """An ns-3 topology, or a cabling table."""
    return read_cabling(path) if is_cabling(read_text(path)) else read_topology(path)


def _shaped(section: Section, *besides: str) -> Fabric:
    shape = section.parse_kind(
        KINDS, {"topology": _TopologyFile, "cabling": _CablingFile}, *besides
    )
    with section.at():
        fabric = shape.build(section)
        if shape.buffer_bytes is None:
            return fabric
        return fabric.replace(buffer_bytes=shape.buffer_bytes)
