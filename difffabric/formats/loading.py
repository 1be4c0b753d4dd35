"""`load`: a scenario from whatever files a user has."""

import os
from collections.abc import Iterable
from pathlib import Path

from difffabric import examples
from difffabric.control.setting import Setting
from difffabric.errors import InputError, at, unknown, warn
from difffabric.files import PathLike
from difffabric.formats import settings
from difffabric.formats.detect import Format, detect, read_traffic_file
from difffabric.formats.ns3.config import Config
from difffabric.formats.ns3.flows import origin_s_of
from difffabric.formats.scenario.fabric import read_fabric_file
from difffabric.formats.scenario.file import read_scenario
from difffabric.scenario import MAX_TIME_US, Scenario
from difffabric.traffic.nccl import Nccl
from difffabric.traffic.workload import least_time_us
from difffabric.unmodelled import ignoring, names_of

_TRAFFIC = (Format.FLOWS, Format.MESSAGES, Format.WORKLOAD, Format.NCCL, Format.CHAKRA)
_FABRICS = (Format.TOPOLOGY, Format.CABLING)
_ADVICE = {
    **dict.fromkeys(
        _FABRICS, "add --traffic FILE (flows, messages, an AICB workload or nccl-tests output)"
    ),
    Format.HTSIM: "give that as --traffic after a scenario",
    Format.SIZES: 'name it as the `sizes` of a scenario\'s traffic of kind "poisson"',
    Format.SETTING: "give it with --setting or --current, after a scenario or a config",
    Format.UNKNOWN: "give a TOML scenario, an ns-3 config, or a name from `difffabric examples`",
} | dict.fromkeys(_TRAFFIC, "add --topology FILE, or give it as --traffic after a scenario")


def load(
    source: PathLike,
    *,
    topology: PathLike | None = None,
    traffic: PathLike | None = None,
    as_dcqcn: bool = False,
    setting: settings.Sources | None = None,
    nccl: Nccl | None = None,
    ignore: str | Iterable[str] = (),
) -> Scenario:
    """A scenario from a TOML file, a bundled example's name, or an HPCC or SimAI config.

    `topology` and `traffic` are files that supply or replace the source's own. `as_dcqcn` reads
    a config as DCQCN, whatever it selects. `setting` replaces the current setting: a `Setting`, a
    preset, a `setting.toml`, or dumps of a NIC and a switch. `nccl` replaces a scenario file's
    `[nccl]` table. `ignore` names what to go on without, of what the files say and the model lacks.
    """
    with ignoring(*names_of(ignore)) as left_out:
        scenario = _read(located(source), topology, traffic, as_dcqcn, nccl)
        scenario = settings.adopt(scenario, setting)
    return scenario.with_cautions(left_out)


def _read(
    path: Path,
    topology: PathLike | None,
    traffic: PathLike | None,
    as_dcqcn: bool,
    nccl: Nccl | None,
) -> Scenario:
    form = detect(path)
    if form is Format.SCENARIO:
        scenario = read_scenario(path, topology, traffic, nccl)
    elif form is Format.CONFIG:
        scenario = _from_config(Config(path, as_dcqcn), topology, traffic)
    elif form in _FABRICS and traffic and not topology:
        scenario = _from_parts(path, Path(traffic))
    elif form in _TRAFFIC and topology and not traffic:
        scenario = _from_parts(topology, path)
    else:
        with at(path):
            raise InputError(f"this is {form}; {_ADVICE[form]}")
    # Under a stop time, a flow too long to finish means "until the run stops".
    stops = form is Format.CONFIG and scenario.limit_us is not None
    least_us = least_time_us(scenario.traffic, scenario.fabric)
    if least_us > MAX_TIME_US and not stops:
        with at(traffic or path):
            raise InputError(
                f"the traffic needs {least_us / 1e6:,.0f} s or more, over the limit of "
                f"{MAX_TIME_US / 1e6:,.0f} s: check its units, or shorten it"
            )
    return scenario


def located(source: PathLike) -> Path:
    path, catalog = Path(source), examples.catalog()
    for file in (path, path / "scenario.toml", path / "config.txt"):
        if os.path.lexists(file) and not file.is_dir():
            return file
    if (name := str(source).lower()) in catalog:
        if examples.is_sync(name):
            raise InputError(f"the example {name!r} is for `difffabric sync`")
        return examples.path(name)
    if str(source) == path.stem and not os.path.lexists(path):
        raise unknown("example or file", str(source), catalog)
    return path


def _from_config(config: Config, topology: PathLike | None, traffic: PathLike | None) -> Scenario:
    for caution in (cautions := config.cautions()):
        warn(caution)
    with at(config.path):
        fabric = read_fabric_file(topology or config.file("TOPOLOGY_FILE", "--topology"))
        fabric = fabric.replace(buffer_bytes=config.buffer_bytes())
        setting = Setting.from_dict(config.knobs(fabric))
    work = read_traffic_file(traffic or config.file("FLOW_FILE", "--traffic"), fabric)
    name = config.path.resolve().parent.name if config.path.stem == "config" else config.path.stem
    origin_s = origin_s_of(work.traffic)
    limit_us, fabric = config.limit_us(origin_s), config.with_link_down(fabric, origin_s)
    return Scenario(
        fabric, work, setting, config.nic(), name=name, limit_us=limit_us, cautions=cautions
    )


def _from_parts(topology: PathLike, traffic: Path) -> Scenario:
    fabric = read_fabric_file(topology)
    is_real = fabric.names or detect(traffic) in (Format.NCCL, Format.CHAKRA)
    nic = "connectx" if is_real else "hpcc-ns3"
    return Scenario(fabric, read_traffic_file(traffic, fabric), nic=nic, name=traffic.stem)
