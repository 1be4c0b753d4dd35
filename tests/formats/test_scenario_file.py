import inspect
import re
import tomllib
from dataclasses import fields

import numpy as np
import pytest
import tomli_w
from format_support import ns3_folder
from hypothesis import given, settings
from hypothesis import strategies as st

from difffabric import InputError, Scenario, Setting, Traffic, examples, fabric, load, traffic
from difffabric.control.nic import Nic
from difffabric.fabric import CapacityChange
from difffabric.formats.scenario import fabric as scenario_fabric
from difffabric.formats.scenario import traffic as scenario_traffic
from difffabric.formats.scenario.nic import NicNumbers
from difffabric.traffic.collectives import expert_shares

STAR = '[fabric]\nkind = "star"\nhosts = 8\n'
INCAST = '[[traffic]]\nkind = "incast"\nsize = "1 MB"\n'
JOB = 'kind = "training"\nlayers = 2\nhidden = 64\nsequence = 64\n'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")

    def read(text, **files):
        for name, content in files.items():
            (folder / name).write_text(content)
        (folder / "case.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(folder / "case.toml")

    return read


def links(made):
    return made.kind.tolist(), np.c_[made.ends, made.gbps, made.delay_us].tolist()


def rows(messages):
    start_us = messages.earliest_start_us(np.ones(len(messages)))
    return np.c_[messages.src, messages.dst, messages.bytes, start_us].tolist()


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (
            'kind = "star"\nhosts = 3\nspeed = "25G"\ndelay = "500 ns"',
            fabric.star(3, gbps=25, delay_us=0.5),
        ),
        (
            'kind = "leaf-spine"\nleaves = 2\nhosts_per_leaf = 8\noversubscription = "2:1"\n'
            'uplink_speed = "50 GB/s"\ndual_homed = true',
            fabric.leaf_spine(2, 8, oversubscription=2, uplink_gbps=400, dual_homed=True),
        ),
        ('kind = "fat-tree"\nk = 4\npods = 2', fabric.fat_tree(4, pods=2)),
        (
            'kind = "gpu-cluster"\nservers = 2\nrails = false\nnvlink_speed = "450 GB/s"',
            fabric.gpu_cluster(2, rails=False, nvlink_gbps=3600),
        ),
        (
            'kind = "sites"\ndistance_km = 10\nspeed = "400G"\n'
            '[[fabric.site]]\nkind = "star"\nhosts = 2\ncopies = 2\n'
            '[[fabric.site]]\nkind = "fat-tree"\nk = 2',
            fabric.sites([fabric.star(2), fabric.star(2), fabric.fat_tree(2)], km=10, gbps=400),
        ),
        (
            'kind = "links"\nswitches = [2]\n'
            'links = [[0, 2, "100G", "1us"], [1, 2, "100G", "1us"]]',
            fabric.star(2),
        ),
    ],
)
def test_a_fabric_table_builds_what_python_builds(read, table, expected):
    assert links(read(f"{INCAST}[fabric]\n{table}").fabric) == links(expected)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (
            'kind = "incast", senders = 2, receiver = 1, stagger = "1 ms"',
            traffic.incast([0, 2], 1, 8000, stagger_us=1000),
        ),
        (
            'kind = "permutation", hosts = "1-7 every 2", shift = 1',
            traffic.permutation([1, 3, 5, 7], 8000, shift=1),
        ),
        ('kind = "all-reduce", algorithm = "Tree"', traffic.all_reduce(8, 8000, algorithm="tree")),
        (
            'kind = "all-gather", groups = ["0-2", [5, 4, 3]]',
            traffic.all_gather([[0, 1, 2], [5, 4, 3]], 8000),
        ),
        ('kind = "reduce-scatter", rounds = 2', traffic.reduce_scatter(8, 8000, rounds=2)),
        ('kind = "all-to-all", skew = 1', traffic.all_to_all(8, 8000, shares=expert_shares(8, 1))),
        (
            'kind = "all-to-all", hosts = 2, shares = ["25%", 0.75]',
            traffic.all_to_all(2, 8000, shares=[0.25, 0.75]),
        ),
        (
            'kind = "parameter-server", servers = 2, iterations = 2, compute = "5 us"',
            traffic.parameter_server(range(2, 8), [0, 1], 8000, iterations=2, compute_us=5),
        ),
        (
            'kind = "poisson", load = "30%", duration = "20 us"',
            traffic.poisson(8, 8000, load=0.3, duration_us=20),
        ),
        (
            'kind = "send", src = "1, 2", dst = 0, queue_pairs = 2',
            traffic.striped(traffic.incast(2, 0, 8000), 2),
        ),
    ],
)
def test_a_traffic_table_builds_what_python_builds(read, table, expected):
    assert rows(read(f'traffic = [{{{table}, size = "8 kB"}}]\n{STAR}').traffic) == rows(expected)


def test_every_argument_in_python_has_a_key():
    for table in scenario_fabric.KINDS.values():
        wanted = set(inspect.signature(getattr(table, "builder", fabric.sites)).parameters)
        assert wanted - {"fabrics"} <= set(table.model_fields)
    job = {each.name for each in fields(traffic.TrainingJob)}
    assert job <= set(scenario_traffic.KINDS["training"].model_fields)
    nic = {each.name for each in fields(Nic)} - {"name", "connectx", "preset"}
    assert nic <= set(NicNumbers.model_fields)


def test_tables_run_side_by_side_unless_one_follows_another(read):
    send = '[[traffic]]\nkind = "send"\nsrc = 0\ndst = 1\nsize = "1 B"\n'
    scenario = read(
        f'{STAR}{send}repeat = 2\ngap = "10 us"\n{send}after_previous = true\nstart = "5 us"\n'
        f'{send}start = "3 us"'
    )
    assert [row[3] for row in rows(scenario.traffic)] == [0, 11, 17, 3]


def test_traffic_beside_a_job_is_in_its_phases_too(read):
    scenario = read(f'{STAR}[[traffic]]\n{JOB}hosts = "4-7"\n{INCAST}senders = 3')
    ((_, phase),) = scenario.phases
    assert set(phase.src) == set(range(1, 8))


def test_files_are_found_beside_the_scenario(read):
    scenario = read(
        '[fabric]\ntopology = "net"\nbuffer = "2 MiB"\n[[traffic]]\nflows = "flows"\n'
        '[[traffic]]\nkind = "poisson"\nsizes = "sizes"\nload = 1\nduration = "1 us"',
        net="3 1 2\n0\n0 1 40Gbps 1us 0\n0 2 40Gbps 1us 0\n",
        flows="1\n2 1 3 100 5000 2.0\n",
        sizes="100 0\n200 100\n",
    )
    assert (scenario.fabric.buffer_bytes, scenario.name) == (2**21, "case")
    assert rows(scenario.traffic)[0] == [2, 1, 5000, 0]
    assert set(scenario.traffic.src) == {1, 2}
    assert scenario.traffic.bytes[1:].mean() == pytest.approx(150, rel=0.1)


def test_nccl_tests_output_is_traffic(read):
    ranks = "".join(f"#  Rank {i} Group 0 Pid 1 on node{i} device 0 [0x1] H100\n" for i in range(2))
    row = "1000000 250000 float sum -1 100.0 10.00 10.00 0 100.0 10.00 10.00 0\n"
    scenario = read(
        f'{STAR}[[traffic]]\nnccl_tests = "out"', out=f"# all_reduce_perf\n{ranks}{row}"
    )
    assert rows(scenario.traffic) == rows(traffic.all_reduce(2, 1e6))


def test_capacity_changes_name_links_by_their_ends(read):
    scenario = read(
        f'{INCAST}[fabric]\nkind = "leaf-spine"\nleaves = 2\nhosts_per_leaf = 1\n'
        '[[fabric.change]]\nat = "2 ms"\nlinks = [[2, 0]]\nshare = 0\n'
        '[[fabric.change]]\nat = "1 ms"\nlinks = "uplinks"\nshare = "50%"\n'
    )
    expected = CapacityChange(1000, (2, 3), 0.5), CapacityChange(2000, (0,), 0)
    assert scenario.fabric.schedule == expected


def test_the_nic_and_the_run_take_their_numbers(read):
    scenario = read(
        f'{STAR}nic = "hpcc-ns3"\n{INCAST}[nic]\nefficiency = "90%"\ncnp_delay = "55 us"\n'
        '[run]\nstep = "2 us"\ntime_limit = "1 s"\necmp_seed = 7'
    )
    assert scenario.nic == Nic.named("hpcc-ns3").replace(efficiency=0.9, cnp_delay_us=55)
    assert (scenario.step_us, scenario.limit_us, scenario.ecmp_seed) == (2, 1e6, 7)
    assert scenario.setting == Setting.preset("hpcc", scenario)


def test_a_setting_is_its_preset_then_its_files_then_its_knobs(read):
    scenario = read(
        f'{STAR}{INCAST}[setting]\nai_mbps = 7\nfile = "dump"\npreset = "cumulus"',
        dump="RPG_AI_RATE_P1 50\nRPG_TIME_RESET_P1 600\n",
    )
    expected = Setting.preset("cumulus", scenario).replace(increase_timer_us=600, ai_mbps=7)
    assert scenario.setting == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_as_windows_saves_it_and_in_any_case_is_the_same(read, encoding):
    text = '[Fabric]\r\nKind = "Star"\r\nHOSTS = "8"\r\n'
    text += '[Traffic]\r\nkind = "All To All"\r\nsize = "8kB"'
    assert rows(read(text.encode(encoding)).traffic) == rows(traffic.all_to_all(8, 8000))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'{STAR}sped = "1G"\n{INCAST}', r"line 4: fabric\.sped: .*did you mean 'speed'"),
        (f"{STAR}speed = 100\n{INCAST}", "line 4: .*needs a unit"),
        (f'{STAR}buffer = "32 Mb"\n{INCAST}', "line 4: .*in bits"),
        (f"{STAR}{INCAST}{INCAST}senders = 9", r"line 7: traffic\[2\]: .*9 hosts.*has 7"),
        (f'{STAR}{INCAST}senders = "3"', r"line 7: .*write 3 or \[3\]"),
        (f'{STAR}{INCAST}senders = "1-999999999"', "at most 65,536"),
        (f"{STAR}{INCAST}receiver = 8", "8 is none of the fabric's 8 hosts"),
        (f"{STAR}{INCAST}after_previous = true", "this is the first"),
        (f'{STAR}{INCAST}start = "2 h"', "from 0 to an hour"),
        (STAR + INCAST.replace("1 MB", "900 TB"), "over the limit of 3,600 s"),
        (STAR + INCAST.replace("incast", "incats"), "line 5: .*did you mean 'incast'"),
        (STAR + INCAST.replace("size", "bytes"), "did you mean 'size'"),
        (STAR + INCAST.replace("kind", "type"), "did you mean 'kind'"),
        (STAR + INCAST.replace("traffic", "trafic"), "line 4: .*did you mean 'traffic'"),
        (f'{STAR}[[traffic]]\nkind = "incast"', "line 4: .*size: this key is needed"),
        (f'{STAR}[[traffic]]\nmessages = "gone.csv"', "gone.csv: no such file"),
        (f"{STAR}{INCAST}[setting]\nkmin = 5", "line 8: .*did you mean 'kmin_kb'"),
        (f"{STAR}{INCAST}[setting]\npmax = 20", "line 8: setting.pmax: .*outside its range"),
        (f"{STAR}Hosts = 2\n{INCAST}", "'Hosts' is given twice"),
        (
            f"{STAR}[[fabric.change]]\nlinks = [[0, 1]]\nshare = 0\n{INCAST}",
            "line 4: .*no link joins",
        ),
        (f"format_version = 3\n{STAR}{INCAST}", "line 1: .*upgrade"),
        (STAR, "there is no traffic"),
        (INCAST, "fabric: give a `kind`"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


JUNK = st.sampled_from(
    [0, -1, 1, 3, 2**62, 0.5, np.nan, np.inf, True, "", "0 B", "1e300 s", "x", [], [[]], [-1], {}]
)


@settings(max_examples=120)
@given(st.data())
def test_any_value_under_any_key_loads_or_is_an_input_error(read, data):
    document = tomllib.loads(f"{STAR}[traffic]\n[nic]\n[run]\n[setting]\n")
    kind, table = data.draw(st.sampled_from(list(scenario_traffic.KINDS.items())))
    keys = [field.alias or name for name, field in table.model_fields.items()]
    needed = {"size": "1 kB", "src": 0, "dst": 1, "servers": 1, "load": 0.1, "duration": "9 us"}
    needed |= tomllib.loads(JOB)
    document["traffic"] = {key: needed[key] for key in keys if key in needed} | {"kind": kind}
    others = ["fabric.hosts", "fabric.change", "nic.payload", "run.step", "setting.file"]
    name, key = data.draw(st.sampled_from([*(f"traffic.{k}" for k in keys), *others])).split(".")
    document[name][key] = data.draw(JUNK)
    try:
        assert np.isfinite(read(tomli_w.dumps(document)).traffic.bytes).all()
    except InputError as error:
        assert "case.toml" in str(error) or key == "file"


def test_every_reference_case_loads_with_all_its_messages(reference):
    cases = sorted(reference.glob("**/scenario.toml"))
    assert len(cases) >= 20
    for case in cases:
        scenario, lines = load(case), case.with_name("messages.csv").read_text().splitlines()
        lasting = case.parent.parent.name.endswith(("connectx", "multipath", "classes", "lossy"))
        nic = "connectx" if lasting else "hpcc-ns3"
        assert (scenario.name, scenario.nic.name) == (case.parent.name, nic)
        assert scenario.traffic.bytes.tolist() == [int(line.split(",")[3]) for line in lines[1:]]
        assert scenario.traffic.has_paths == (scenario.fabric.routing == "ecmp")


@pytest.mark.parametrize(
    "name", [name for name in examples.catalog() if not examples.is_sync(name)]
)
def test_an_example_loads_and_is_as_large_as_its_name_says(name):
    scenario = load(name)
    assert scenario.name == name
    assert examples.path(name).read_text(encoding="utf-8").startswith("# ")
    if size := re.search(r"\d+$", name):
        assert len(set(scenario.traffic.src)) == int(size[0])
        assert scenario.phases


@pytest.fixture(scope="module")
def manual(reference):
    return (reference.parent / "docs" / "scenarios.md").read_text(encoding="utf-8")


def test_the_manuals_tables_load(read, manual):
    files = {"mlxconfig.txt": "RPG_AI_RATE_P1 50\n"}
    blocks = re.findall(r"```toml\n(.*?)```", manual, re.S)
    assert blocks
    for block in blocks:
        needed = {
            "[fabric]": '[fabric]\nkind = "gpu-cluster"\nservers = 8\n',
            "[[traffic]]": INCAST,
        }
        rest = "".join(text for table, text in needed.items() if table not in block)
        assert read(block + rest, **files).traffic.bytes.sum() > 0


def test_the_manual_names_every_kind_and_key(manual):
    kinds = scenario_fabric.KINDS | scenario_traffic.KINDS | scenario_traffic.FILES
    tables = [*kinds.values(), NicNumbers]
    keys = {field.alias or name for each in tables for name, field in each.model_fields.items()}
    assert [key for key in (*kinds, *keys) if not re.search(rf"[`.]{key}[`\]]", manual)] == []


def test_files_given_beside_a_scenario_stand_in_for_its_tables(tmp_path):
    ns3_folder(tmp_path)
    path, flows = tmp_path / "cluster.toml", tmp_path / "flow.txt"
    path.write_text('[fabric]\nkind = "star"\nhosts = 9\nbuffer = "8 MiB"\n')
    assert load(path, traffic=flows).traffic.bytes.tolist() == [4e6, 3e6]
    built = load(path, topology=tmp_path / "topology.txt", traffic=flows).fabric
    assert (len(built.hosts), built.buffer_bytes) == (3, 8 * 2**20)


KNOBS_WITH_UNITS = """[setting]
kmax_kb = "1.5 MB"
kmin_kb = { "100G" = "150 KiB" }
increase_timer_us = "0.055 ms"
hai_mbps = "1.2 Gb/s"
pmax = "5%"
g = "1/256"
rpg_min_dec_fac = "75%"
"""


def test_a_knob_may_carry_a_unit_in_a_scenario_and_in_a_settings_file(read, tmp_path):
    (tmp_path / "knobs.toml").write_text(KNOBS_WITH_UNITS)
    plain = read(STAR + INCAST)
    expected = plain.setting.replace(kmax_kb=1500, kmin_kb={"100G": 153.6}, increase_timer_us=55)
    expected = expected.replace(hai_mbps=1200, pmax=0.05, g=1 / 256, rpg_min_dec_fac=75)
    assert read(STAR + INCAST + KNOBS_WITH_UNITS).setting == expected
    assert load("incast", setting=tmp_path / "knobs.toml").setting == expected
    assert load("incast", setting=expected).setting == expected
    with pytest.raises(InputError, match=r"line 8: setting.kmin_kb: '1 Mb' is in bits"):
        read(STAR + INCAST + '[setting]\nkmin_kb = "1 Mb"\n')


def test_a_list_in_python_runs_side_by_side_as_tables_do(read):
    job = traffic.TrainingJob(layers=2, hidden=512, sequence=64).on(star := fabric.star(8))
    built = Scenario(star, [traffic.incast(7, 0, 1e6), job])
    table = '[[traffic]]\nkind = "training"\nlayers = 2\nhidden = 512\nsequence = 64\n'
    written = read(STAR + INCAST + table + "gradient_bytes = 4")
    assert built.traffic.queue_pair.tolist() == written.traffic.queue_pair.tolist()
    assert [weight for weight, _ in built.phases] == [weight for weight, _ in written.phases] != []


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: traffic.incast(4, 0, "4 MB"), "bytes takes plain numbers"),
        (lambda: fabric.star(8, gbps="100G"), "gbps takes a plain number"),
        (lambda: fabric.star(8, gbps=100e9), "check its unit"),
        (lambda: traffic.all_reduce(fabric.star(8), 1e6), "a count, or whole ids"),
        (lambda: Traffic.of(1.5, 0, 1), "whole host ids"),
        (lambda: Traffic.of([1, 2], [0, 0, 0], 1), "src 2, dst 3"),
        (lambda: Scenario(traffic.incast(4, 0, 1), fabric.star(8)), "a `Fabric`, then"),
        (lambda: Scenario(fabric.star(8), traffic.incast(4, 0, 1), {"pmax": 1}), "from_dict"),
    ],
)
def test_a_slip_in_python_is_named(build, message):
    with pytest.raises(InputError, match=message):
        build()
