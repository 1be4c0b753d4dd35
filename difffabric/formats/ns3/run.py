"""A run of the user's own build of HPCC's ns-3 simulator, read back as our figures."""

import math
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from difffabric.control.laws import nic_under
from difffabric.control.setting import Setting
from difffabric.engine.results import SCALARS, cost_us
from difffabric.errors import InputError
from difffabric.fabric.routing import FIRST_SOURCE_PORT
from difffabric.fabric.topology import Kind
from difffabric.files import PathLike
from difffabric.formats.ns3.export import attribute_defaults, ns3_files
from difffabric.formats.ns3.flows import flow_order, read_fct
from difffabric.scenario import Scenario
from difffabric.writing import write_text

FILES = ("config.txt", "topology.txt", "flow.txt", "trace.txt")
OUTPUTS = ("fct.txt", "pfc.txt", "qlen.txt", "mix.tr", "ns3.log")
_DUMP_US = 100_000  # how often ns-3 writes the counts of its queues' lengths
_TELEMETRY_GBPS = (25, 50, 100, 200, 400)
_WATCHED = 3  # queues are sampled for this many times the expected completion

_SAMPLE_US = 0.1  # how often ns-3 samples its queues


@dataclass(frozen=True)
class PacketRun:
    """Figures as a `Result` has them. One that ns-3 did not show is NaN."""

    status: str
    finish_us: np.ndarray
    completion_us: float
    queue_delay_us: float
    peak_queue_kb: float
    paused_us: float
    cost_us: float

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    def summary(self) -> dict[str, bool | str | float]:
        figures = {name: getattr(self, name) for name in SCALARS}
        return {"finished": self.finished, "status": self.status, **figures}


def check(scenario: Scenario, binary: PathLike) -> Path:
    """Refuses what stock ns-3 cannot run. Gives the binary's whole path."""
    if scenario.traffic.has_dependencies:
        raise InputError(
            f"{scenario.name} has messages that wait for others, and stock ns-3 has no "
            "dependencies between flows: verify one step of the traffic, such as an all-to-all"
        )
    if (scenario.fabric.kind == Kind.NVSWITCH).any() or scenario.fabric.schedule:
        raise InputError(
            "HPCC's ns-3 has no NVSwitches, and cannot change a link's capacity during a run: "
            "verify a fabric without them"
        )
    if scenario.traffic.fixed_gbps.any():
        raise InputError("HPCC's ns-3 has no flows of a fixed rate: verify traffic without them")
    if scenario.setting.law == "hpcc":
        _check_telemetry(scenario)
    if not len(flow_order(scenario.traffic)):
        raise InputError(f"no message of {scenario.name} crosses a link")
    path = Path(binary).absolute()
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise InputError(
            f"{binary} is no program: give the simulator that you built, build/scratch/third"
        )
    return path


def _check_telemetry(scenario: Scenario) -> None:
    fabric = scenario.fabric
    if odd := set(fabric.port_gbps[fabric.marks].tolist()) - set(_TELEMETRY_GBPS):
        raise InputError(
            f"ns-3's telemetry cannot report a port of {min(odd):g} Gb/s, "
            f"only {', '.join(map(str, _TELEMETRY_GBPS))}"
        )
    if not scenario.setting.window:
        raise InputError("ns-3's HPCC divides by its window: verify it with window = 1")


def run_ns3(
    scenario: Scenario,
    setting: Setting,
    binary: PathLike,
    folder: Path,
    expected_us: float,
    *,
    seed: int = 0,
    limit_s: float = 600,
) -> PacketRun:
    """Writes the input files in `folder`, and runs ns-3 there for at most `limit_s`.

    ns-3 writes its queue counts only at multiples of 100 ms, and sampling is slow. So the flows
    start shortly before such a time, and queues are sampled from there on.
    """
    program, traffic = check(scenario, binary), scenario.traffic
    watched_us = math.ceil(_WATCHED * expected_us)
    dump_us = math.ceil(watched_us / _DUMP_US) * _DUMP_US
    origin_us, start_us = dump_us - watched_us, np.maximum(traffic.start_us, traffic.gap_us)
    late = scenario.replace(traffic=traffic.replace(start_us=start_us + origin_us))
    stop_us = dump_us + 30 * watched_us
    files = ns3_files(late, setting, stop_us / 1e6)
    files["config.txt"] += f"QLEN_MON_START {1000 * origin_us}\nQLEN_MON_END {1000 * dump_us}\n"
    for name, text in files.items():
        write_text(folder / name, text, force=True)
    for name in OUTPUTS:
        (folder / name).unlink(missing_ok=True)

    in_time = _execute(program, folder, seed, attribute_defaults(setting), limit_s)
    finish_us = (
        _read_finishes(scenario, folder / "fct.txt", start_us) if in_time else start_us + np.inf
    )
    if missing := int(np.isinf(finish_us).sum()):
        status = f"{missing:,} flows had not finished after {(stop_us - origin_us) / 1e3:,.0f} ms"
        status = status if in_time else f"ns-3 was stopped at its time limit of {limit_s:g} s"
        return PacketRun(status, finish_us, np.inf, np.nan, np.nan, np.nan, np.inf)

    completion_us, paused_us = float(finish_us.max()), _read_paused_us(folder / "pfc.txt")
    byte_us, peak_kb = (
        _read_queues(folder / "qlen.txt") if completion_us <= watched_us else [np.nan] * 2
    )
    sizes, nic = traffic.bytes[flow_order(traffic)], nic_under(scenario.nic, setting.law)
    wait_us = byte_us / (sizes + np.ceil(sizes / nic.payload_bytes) * nic.header_bytes).sum()
    cost = cost_us(completion_us, wait_us, paused_us, len(scenario.fabric.hosts))
    return PacketRun("finished", finish_us, completion_us, float(wait_us), peak_kb, paused_us, cost)


def _execute(program: Path, folder: Path, seed: int, attributes: str, limit_s: float) -> bool:
    """False if it ran out of time. A build keeps its libraries one folder above its programs."""
    libraries = [os.environ.get("LD_LIBRARY_PATH"), str(program.resolve().parent.parent)]
    environment = os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
        "NS_GLOBAL_VALUE": f"RngRun={seed + 1}",
        "NS_ATTRIBUTE_DEFAULT": attributes,
    }
    with (folder / "ns3.log").open("wb") as log:
        try:
            ended = subprocess.run(
                [program, "config.txt"],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                timeout=limit_s,
            )
        except subprocess.TimeoutExpired:
            return False
        except OSError as error:
            raise InputError(f"{program} could not be run: {error.strerror}") from None
    if ended.returncode or not all((folder / name).exists() for name in ("fct.txt", "pfc.txt")):
        last = (folder / "ns3.log").read_text(errors="replace").strip().splitlines()[-3:]
        raise InputError(
            f"{program} ended with status {ended.returncode} and no results; it should be "
            f"HPCC's build/scratch/third. Its last words: {' / '.join(last)[-400:] or 'none'}"
        )
    return True


def _read_finishes(scenario: Scenario, path: Path, start_us: np.ndarray) -> np.ndarray:
    """ns-3 numbers each pair's flows as they start, in their source ports."""
    traffic, order = scenario.traffic, flow_order(scenario.traffic)
    flows = pd.DataFrame({"src": traffic.src[order], "dst": traffic.dst[order]})
    flows["sport"] = (FIRST_SOURCE_PORT + flows.groupby(["src", "dst"]).cumcount()) % 2**16
    keys = list(flows)
    took_ns = flows.merge(read_fct(path).drop_duplicates(keys), on=keys, how="left")["fct_ns"]
    finish_us = start_us.copy()
    finish_us[order] += took_ns.fillna(np.inf).to_numpy(float) / 1000
    return finish_us


def _read_paused_us(path: Path) -> float:
    """A row is `time_ns node kind port paused`; a pause may be repeated before its end."""
    since: dict[tuple[int, int], int] = {}
    total_ns = 0
    with path.open() as rows:
        for time_ns, node, _, port, paused in (map(int, row.split()) for row in rows):
            if paused:
                since.setdefault((node, port), time_ns)
            else:
                total_ns += time_ns - since.pop((node, port), time_ns)
    return total_ns / 1000


def _read_queues(path: Path) -> tuple[float, float]:
    """The integral of all switch queues, and their peak. A row is `node port`, then how many
    samples found 0, 1, 2... whole KB; the last dump holds all samples.
    """
    text = path.read_text() if path.exists() else ""
    rows = [np.array(row.split()[2:], float) for row in text.split("time:")[-1].splitlines()[1:]]
    if not rows:
        return np.nan, np.nan
    kb = sum((counts[1:] * (np.arange(1, len(counts)) + 0.5)).sum() for counts in rows)
    return float(1000 * kb * _SAMPLE_US), float(max(map(len, rows)) - 1)
