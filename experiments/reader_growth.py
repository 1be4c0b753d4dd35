"""Each reader's CPU time and memory at a usual size and at ten times that, and past its limit.

python experiments/reader_growth.py [READER...]

Every file is read in a process of its own, with 4 GB of address space. This needs Linux.
"""

import gzip
import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from google.protobuf import proto

from difffabric import InputError, load
from difffabric.fabric import gpu_cluster
from difffabric.formats.detect import read_traffic_file
from difffabric.formats.scenario.fabric import read_fabric_file
from difffabric.formats.settings_table import read_settings
from difffabric.formats.sync.data import read_step_times
from difffabric.formats.workloads.chakra_files import NodeType, message_types
from difffabric.formats.workloads.messages import read_sizes

CAP_BYTES = 4 * 10**9
FABRIC, INCAST = gpu_cluster(2), load("incast")


def cabling(rows):
    yield "device,port,peer,peer_port,speed"
    for i in range(rows // 2):
        yield f"leaf{i // 32},Ethernet{i % 32},gpu{i // 8},mlx5_{i % 8},400G"
        yield f"leaf{i // 32},Ethernet{32 + i % 32},spine{i % 32},Ethernet{i // 32},400G"


def topology(links):
    hosts = min(links, 60_000)
    yield from (f"{hosts + 1} 1 {links}", str(hosts))
    yield from (f"{i % hosts} {hosts} 100Gbps 1us 0" for i in range(links))


def flows(rows):
    yield str(rows)
    yield from (f"{i % 8} {8 + i % 8} 3 100 {1000 + i} {2 + i / 1e6:.6f}" for i in range(rows))


def messages(rows):
    yield "src,dst,bytes,start_us"
    yield from (f"{i % 8},{8 + i % 8},{1000 + i % 10**5},{i % 10**5}" for i in range(rows))


def waits(rows):
    """A last message waits for all others, in a quoted list."""
    yield "src,dst,bytes,after"
    yield from (f"{i % 8},{8 + i % 8},1000," for i in range(rows))
    yield f'0,8,1000,"{",".join(map(str, range(rows)))}"'


def sizes(rows):
    yield from (f"{1000 * i} {100 * i / rows}" for i in range(rows + 1))


def step_times(rows):
    yield "worker,step_ms"
    yield from (f"worker{i % 64},{10 + i % 997 / 10}" for i in range(rows))


def settings(rows):
    yield "kmin_kb,kmax_kb,ai_mbps"
    yield from (f"{100 + i % 900},{1600 + i % 1000},50" for i in range(rows))


def aicb(rows):
    yield from ("HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: 8", str(rows))
    for i in range(rows):
        yield f"layer{i} -1 1000 ALLREDUCE 1048576 1000 NONE 0 1000 ALLREDUCE 1048576 100"


def nccl_log(rows):
    """Tests of 20 sizes, with five lines of NCCL's log for each size."""
    for _ in range(rows // 20):
        yield "# Collective test starting: all_reduce_perf"
        for rank in range(16):
            yield f"#  Rank {rank} Group 0 Pid {100 + rank} on node{rank // 8} device 0 [0x1b] H100"
        for size in (2**power for power in range(10, 30)):
            yield from ["node0:100:100 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P"] * 5
            algbw = size / (time_us := 30 + size / 1e5) / 1e3
            figures = f"{time_us:.2f} {algbw:.2f} {algbw * 15 / 8:.2f} 0"
            yield f"{size} {size // 4} float sum -1 {figures} {figures}"


def scenario(tables):
    yield 'format_version = 2\n[fabric]\nkind = "star"\nhosts = 16'
    for i in range(tables):
        yield f'[[traffic]]\nkind = "send"\nsrc = {i % 8}\ndst = {8 + i % 8}\nsize = "1 MB"'


def chakra(nodes):
    """A chain of computation, in which each hundredth node is an all-reduce."""
    types = message_types()
    yield types["Metadata"]()
    sent = [{"name": "comm_type", "int64_val": 0}, {"name": "comm_size", "int64_val": 2**20}]
    for i in range(nodes):
        node = {"id": i + 1, "data_deps": [i] * (i > 0), "duration_micros": 10}
        kind = (
            {"type": NodeType.COMPUTE} if i % 100 else {"type": NodeType.COLLECTIVE, "attr": sent}
        )
        yield types["Node"](**node, **kind)


def traffic(path):
    return read_traffic_file(path, FABRIC)


class Reader(NamedTuple):
    content: Callable[[int], Iterator]
    read: Callable[[Path], object]
    usual: int
    past_limit: int | None = None


READERS = {
    "cabling": Reader(cabling, read_fabric_file, 4_096, 2_100_000),
    "topology": Reader(topology, read_fabric_file, 5_000, 1_100_000),
    "flows": Reader(flows, traffic, 50_000, 21_000_000),
    "messages": Reader(messages, traffic, 100_000, 21_000_000),
    "waits": Reader(waits, traffic, 20_000),
    "sizes": Reader(sizes, read_sizes, 5_000),
    "step-times": Reader(step_times, read_step_times, 100_000, 11_000_000),
    "settings": Reader(settings, lambda path: read_settings(path, INCAST), 200),
    "aicb": Reader(aicb, traffic, 1_000, 1_000_000),
    "nccl-log": Reader(nccl_log, traffic, 100),
    "scenario": Reader(scenario, load, 200),
    "chakra": Reader(chakra, traffic, 10_000, 5_100_000),
}


def write(name, size, folder):
    content = READERS[name].content(size)
    if name == "chakra":
        with gzip.open(path := folder / "job.0.et.gz", "wb", compresslevel=1) as file:
            for message in content:
                proto.serialize_length_prefixed(message, file)
    else:
        with (path := folder / name).open("w") as file:
            file.writelines(f"{line}\n" for line in content)
    return path


def measure(name, path):
    """CPU seconds, the growth of the process's peak memory in MB, and any refusal."""
    resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    began, refusal = time.process_time(), ""
    try:
        READERS[name].read(path)
    except InputError as error:
        refusal = str(error).removeprefix(str(path))
    grown_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kb
    return time.process_time() - began, grown_kb / 1000, refusal


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def at_size(name, size, repeats):
    with tempfile.TemporaryDirectory() as folder:
        path = apart(write, name, size, Path(folder))
        return min(apart(measure, name, path) for _ in range(repeats))


warnings.simplefilter("ignore")
for name in sys.argv[1:] or READERS:
    *_, usual, past_limit = READERS[name]
    (s, mb, refusal), (ten_s, ten_mb, ten_refusal) = (at_size(name, n * usual, 2) for n in (1, 10))
    print(
        f"{name}: {usual:,} take {s:.2f} s and {mb:.0f} MB; ten times as many, {ten_s / s:.1f} and "
        f"{ten_mb / mb:.1f} times that{refusal or ten_refusal}",
        flush=True,
    )
    if past_limit:
        s, mb, refusal = at_size(name, past_limit, 1)
        print(f"  {past_limit:,} take {s:.1f} s and {mb:.0f} MB{refusal or ', and are read'}")
