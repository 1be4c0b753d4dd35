import os
import warnings

import numpy as np
import pytest
from format_support import CONFIG, FLOWS, SAVED, TOPOLOGY, ns3_folder
from hypothesis import given
from hypothesis import strategies as st

import difffabric
from difffabric import Fabric, InputError, Traffic
from difffabric.engine.build import route
from difffabric.errors import InputWarning
from difffabric.fabric import star
from difffabric.fabric.topology import Kind
from difffabric.formats.detect import Format, detect
from difffabric.formats.ns3.flows import fct_text, flows_text, read_fct, read_flows
from difffabric.formats.ns3.topology import read_topology, topology_text

pytestmark = pytest.mark.filterwarnings("ignore::difffabric.errors.InputWarning")

RING = "4 0 4\n\n0 1 25Gbps 5us 0\n1 2 25Gbps 5us 0\n2 3 25Gbps 5us 0\n3 0 25Gbps 5us 0\n"


def load(folder, **files):
    return difffabric.load(ns3_folder(folder, **files))


def assert_is_the_clean_scenario(scenario):
    fabric, traffic, setting = scenario.fabric, scenario.traffic, scenario.setting.to_dict()
    assert fabric.ends.tolist() == [[0, 3], [1, 3], [2, 3]]
    assert (fabric.gbps.tolist(), fabric.delay_us.tolist()) == ([100] * 3, [1] * 3)
    assert (fabric.hosts.tolist(), fabric.buffer_bytes) == ([0, 1, 2], 12 * 2**20)
    assert (traffic.src.tolist(), traffic.bytes.tolist()) == ([1, 2], [4e6, 3e6])
    assert traffic.start_us.tolist() == [0, 10]
    wanted = {"g": 1 / 256, "ai_mbps": 20, "kmin_kb": 400, "kmax_kb": 1600, "window": 0}
    assert setting | wanted == setting
    assert scenario.nic.name == "hpcc-ns3"


@pytest.mark.parametrize("saved", SAVED)
def test_files_read_the_same_however_they_were_saved(tmp_path, saved):
    assert_is_the_clean_scenario(load(tmp_path, saved=SAVED[saved]))


@pytest.mark.parametrize(
    "files",
    [
        {"topology": TOPOLOGY.replace(" ", ";"), "flows": FLOWS.replace(" ", ";")},
        {"topology": TOPOLOGY.replace(" ", ","), "flows": FLOWS.replace(" ", ",")},
        {"flows": FLOWS.replace(" ", ";").replace(".", ",")},
        {"topology": TOPOLOGY.replace("100Gbps", "100G").replace("100Gb/s", "100 Gb/s")},
        {"topology": TOPOLOGY.replace("100Gbps", "12.5GB/s")},
        {"topology": TOPOLOGY + "\nFirst line: total node #, switch node #, link #\n"},
        {"flows": FLOWS.replace(" 100 ", " ").replace(" 200 ", " ")},  # ConWeave's
        {"flows": FLOWS.replace("4000000", "4e6")},
        {"flows": "".join(f'"{line}"\n' for line in FLOWS.splitlines())},
        {"config": CONFIG.replace("RP_TIMER 300", "RP_TIMER = 300  # as in production")},
        {"config": "{as run in May}\n" + CONFIG.replace("\n", " {0: off, 1: on; see #4}\n")},
        {"config": CONFIG.replace("RP_TIMER 300", "RP_TIMER 300{us}")},
        {"flows": FLOWS.replace("2\n", "2 {flows}\n", 1)},
    ],
)
def test_other_spellings_give_the_clean_result(tmp_path, files):
    assert_is_the_clean_scenario(load(tmp_path, **files))


@pytest.mark.parametrize("delay", ["1us", "1 us", "0.000001"])
@pytest.mark.parametrize("rate", ["100000000000.0", "100000000000", "1e+11"])
@pytest.mark.parametrize(
    "header",
    ["4 1 3", "4 1 1 3", "4 1 1 3 2", "4 1 1 3 100000000000 400000000000", "4 1 1 3 25G 100G 1 2"],
)
def test_ns3_datacenters_topology_is_read_with_no_config(tmp_path, header, rate, delay):
    links = "".join(f"{host} 3 {rate} {delay} 0\n" for host in range(3))
    ns3_folder(tmp_path, topology=f"{header}\n3\n{links}")
    fabric = difffabric.load(tmp_path / "topology.txt", traffic=tmp_path / "flow.txt").fabric
    assert (fabric.hosts.tolist(), fabric.ends.tolist()) == ([0, 1, 2], [[0, 3], [1, 3], [2, 3]])
    assert (fabric.gbps.tolist(), fabric.delay_us.tolist()) == ([100] * 3, [1] * 3)


def test_the_stop_time_counts_on_the_flow_files_clock(tmp_path):
    endless = FLOWS.replace("4000000", "1000000000000000")
    config = CONFIG + "SIMULATOR_STOP_TIME 2.07\n"
    assert load(tmp_path, config=config, flows=endless).limit_us == 70_000
    assert load(tmp_path, config=CONFIG + "SIMULATOR_STOP_TIME 40000000000000.00").limit_us is None


@pytest.mark.slow
def test_a_run_ends_at_the_stop_time_with_its_flows_unfinished(tmp_path):
    config = ns3_folder(
        tmp_path,
        flows="2\n1 0 3 100 1000000000000 0.13\n2 0 3 100 1000000000000 0.15\n",
        config=CONFIG + "SIMULATOR_STOP_TIME 0.2\n",
    )
    result = difffabric.simulate(difffabric.load(config))
    assert np.isinf(result.finish_us).all() and "70,000 us" in result.status
    line_bytes = 70_000 * 12_500 * 1.01  # ns-3's links run fast
    assert 0.3 * line_bytes < result.ports().set_index("port")["sent_bytes"]["3>0"] <= line_bytes


def test_ns3_rdmas_files_are_refused_by_name(tmp_path):
    config = "TOPOLOGY_FILE topology.txt\nFLOW_FILE flow.txt\nRP_TIMER 60\nKMIN 40\nKMAX 1000\n"
    with pytest.raises(InputError, match="line 4: KMIN is a key of ns3-rdma"):
        load(tmp_path, config=config)
    for times in ("2.0 9.5", "2 10", "0.001 0.5"):
        with pytest.raises(InputError, match=r"flow.txt, line 2: .*ns3-rdma"):
            load(tmp_path, flows=f"1\n1 0 3 5000 {times}\n")


def test_a_clean_config_gets_no_warning(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_is_the_clean_scenario(load(tmp_path))


def test_paths_count_from_the_folder_above_the_config_too(tmp_path):
    (tmp_path / "mix").mkdir()
    config = CONFIG.replace("_FILE ", "_FILE mix/")
    assert_is_the_clean_scenario(load(tmp_path / "mix", config=config))


def test_a_config_that_names_no_files_takes_them_as_arguments(tmp_path):
    config = ns3_folder(tmp_path, config=CONFIG.split("\n", 2)[2])
    files = {"topology": tmp_path / "topology.txt", "traffic": tmp_path / "flow.txt"}
    with pytest.raises(InputError, match=r"no TOPOLOGY_FILE.*--topology"):
        difffabric.load(config)
    with pytest.raises(InputError, match=r"no FLOW_FILE.*--traffic"):
        difffabric.load(config, topology=files["topology"])
    assert_is_the_clean_scenario(difffabric.load(config, **files))


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="no /dev/fd")  # noqa: PTH112
def test_a_file_can_be_a_pipe(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, FLOWS.encode())
    os.close(writer)
    scenario = difffabric.load(ns3_folder(tmp_path), traffic=f"/dev/fd/{reader}")
    os.close(reader)
    assert_is_the_clean_scenario(scenario)


def test_a_speed_that_the_maps_lack_gets_lines_that_mend_it(tmp_path):
    topology = TOPOLOGY.replace("100Gb/s", "400Gbps")
    with pytest.raises(InputError, match=r"400 Gb/s.*KMIN_MAP") as refusal:
        load(tmp_path, topology=topology)
    lines = str(refusal.value).partition("\n")[2]
    assert load(tmp_path, topology=topology, config=CONFIG + lines).setting.kmax_kb == 1600


def test_thresholds_out_of_proportion_are_kept_by_speed(tmp_path):
    topology = TOPOLOGY.replace("100Gb/s", "25Gbps")
    config = CONFIG.replace("25000000000 100 ", "25000000000 30 ")
    setting = load(tmp_path, topology=topology, config=config).setting
    assert setting.to_dict()["kmin_kb"] == {"25G": 30, "100G": 400}


def test_more_rows_than_the_count_are_refused_unless_it_picks_from_many(tmp_path):
    with pytest.raises(InputError, match=r"counts 2 flows, but there are 3.*--ignore surplus"):
        load(tmp_path, flows=FLOWS + "0 1 3 100 5 2\n")
    with pytest.warns(InputWarning, match="Ignored as asked"), difffabric.ignoring("surplus"):
        assert_is_the_clean_scenario(load(tmp_path, flows=FLOWS + "0 1 3 100 5 2\n"))
    with pytest.warns(InputWarning, match="counts 2 flows, but there are 257"):
        assert_is_the_clean_scenario(load(tmp_path, flows=FLOWS + "0 1 3 100 5 2\n" * 255))


def test_hosts_with_no_switch_reach_their_neighbours_and_no_others(tmp_path):
    neighbours = load(tmp_path, topology=RING, flows="1\n1 0 3 100 9000 0\n")
    assert neighbours.fabric.port_names[route(neighbours).data[0, 0]] == "1>0"
    with pytest.raises(InputError, match=r"route.* 2 .* 0\b"):
        difffabric.simulate(load(tmp_path, topology=RING))


@pytest.mark.parametrize(("mode", "name"), [(10, "HPCC-PINT"), (12, "no congestion")])
def test_another_algorithm_is_never_dcqcn_in_silence(tmp_path, mode, name):
    config = ns3_folder(tmp_path, config=CONFIG.replace("CC_MODE 1", f"CC_MODE {mode}"))
    with pytest.raises(InputError, match=f"line 3: CC_MODE {mode} selects {name}.*--as-dcqcn"):
        difffabric.load(config)
    assert f"CC_MODE {mode}" in difffabric.load(config, as_dcqcn=True).cautions[0]


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("RP_TIMR", {"config": CONFIG + "RP_TIMR 55\n"}, "line 19: .*write RP_TIMER"),
        ("WINDOW_SIZE", {"config": CONFIG + "WINDOW_SIZE 9000\n"}, "is unknown"),
        ("ENABLE_PFC", {"config": CONFIG + "ENABLE_PFC 0\n"}, "that simulator drops"),
        ("L2_ACK_INTERVAL", {"config": CONFIG + "L2_ACK_INTERVAL 64000\n"}, "every packet"),
        ("ERROR_RATE_PER_LINK", {"config": CONFIG + "ERROR_RATE_PER_LINK 0.1\n"}, "loss"),
        ("CC_MODE", {"config": CONFIG.replace("CC_MODE 1", "CC_MODE 10")}, "PINT"),
        ("error_rate", {"topology": TOPOLOGY.replace("s 0\n", "s 0.1\n")}, "line 3: .*loss"),
    ],
)
def test_what_is_not_modelled_is_refused_unless_ignored(tmp_path, name, files, message):
    config = ns3_folder(tmp_path, **files)
    with pytest.raises(InputError, match=f"{message}.*--ignore {name}"):
        difffabric.load(config)
    with pytest.warns(InputWarning, match="Ignored as asked"):
        scenario = difffabric.load(config, ignore=name)
    assert_is_the_clean_scenario(scenario)
    assert len(scenario.cautions) == 1


@pytest.mark.filterwarnings("error::difffabric.errors.InputWarning")
def test_what_cannot_bear_on_a_run_is_passed_over(tmp_path):
    more = "VOQ_MON_DETAIL_FILE a.txt\nENABLE_CWND_TRACE 1\nENABLE_DCP 0\nAsk Kim about these\n"
    assert_is_the_clean_scenario(load(tmp_path, config="RP_TIMER 1\n" + CONFIG + more))


@given(st.permutations(CONFIG.splitlines()))
def test_the_order_of_a_configs_keys_changes_nothing(tmp_path_factory, lines):
    assert_is_the_clean_scenario(load(tmp_path_factory.getbasetemp(), config="\n".join(lines)))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("flows", "2\n1", "3\n1", "counts 3 flows, but there are 2"),
        ("flows", "2\n1", "90000000\n1", "needs 1 to 20,000,000"),
        ("flows", FLOWS, "\n", "flow.txt: the file is empty"),
        ("flows", "2 0 3", "2 3 3", "node 3, which is none of the fabric's 3 hosts"),
        ("flows", "3000000 ", "", "line 3: 5 fields"),
        ("flows", "3000000", "3.000", "line 3: '3.000' can be read in two ways"),
        ("flows", "2.00001", "2000010", "over the limit of 3,600 s"),
        ("flows", "2.00001", "-1", "line 3: a flow cannot start at -1"),
        ("flows", "2\n2 0", "#N/A\n2 0", "line 2: '#N/A' is not a number"),
        ("flows", "2\n1 0", "2\n#N/A 0 3 1 5 2\n1 0", "line 2: '#N/A' is a spreadsheet's error"),
        ("config", "HAS_WIN 0", "SIMULATOR_STOP_TIME 1.5", "line 13: .*first flow's start, at 2 s"),
        ("topology", "4 1 3", "4 1 4", "counts 4 links, but there are 3"),
        ("topology", "4 1 3", "4 2 3", "counts 2 switches, but 1 ids"),
        ("topology", "4 1 3", "4000000000 1 3", "over the limit of 65,536"),
        ("topology", "4 1 3", "4 1 3000000000", "over the limit of 1,000,000"),
        ("topology", "1 3 100", "oops\n1 3 100", "line 4: .* 1 before this line"),
        ("topology", "2 3 100", "2 9 100", "line 5: there is no node 9"),
        ("topology", "0.000\n", "0.001\n", "line 5: .*loss on the wires"),
        ("topology", "100Gb/s", "100GB", "line 5: .*bits or bytes"),
        ("topology", "100Gb/s", "100", "line 5: .*needs a unit"),
        ("config", "HAS_WIN 0", "ERROR_RATE_PER_LINK 0.01", "line 13: .*loss on the wires"),
        ("config", "HAS_WIN 0", "LINK_DOWN 2000 1 2", "line 13: LINK_DOWN: no link joins 1 and 2"),
        ("config", "HAS_WIN 0", "LB_MODE 9", "other than ECMP"),
        ("config", "RP_TIMER 300", "RP_TIMER", "line 7: RP_TIMER: no value"),
        ("config", "RP_TIMER 300", "RP_TIMER 0", "line 7: .*outside its range"),
        ("config", "KMIN_MAP 2", "KMIN_MAP 3", "line 16: .*counts 3 speeds"),
        ("config", "flow.txt", "gone.txt", "gone.txt does not exist.*--traffic"),
    ],
)
def test_a_fault_gets_its_place_and_cause(tmp_path, file, old, new, message):
    clean = {"flows": FLOWS, "topology": TOPOLOGY, "config": CONFIG}[file]
    with pytest.raises(InputError, match=message):
        load(tmp_path, **{file: clean.replace(old, new)})


def test_simai_lists_its_nvswitches_first(tmp_path):
    links = "".join(f"{g} 2 2880Gbps 25ns 0\n{g} 3 200Gbps 0.0005ms 0\n" for g in (0, 1))
    (path := tmp_path / "H100").write_text(f"4 2 1 1 4 H100\n2 3\n{links}")
    fabric = read_topology(path)
    assert fabric.kind.tolist() == [Kind.HOST, Kind.HOST, Kind.NVSWITCH, Kind.SWITCH]
    assert fabric.host_gbps == 200


_LINKS = st.tuples(
    st.integers(0, 7), st.sampled_from([8, 9]), st.integers(1, 3200), st.integers(0, 9999)
)


@given(st.lists(_LINKS, min_size=1, max_size=12), st.booleans(), st.sampled_from(list(SAVED)))
def test_any_fabric_reads_back(tmp_path_factory, rows, nvlink, saved):
    links = [(a, b, gbps / 2, ns / 1000) for a, b, gbps, ns in rows]
    fabric = Fabric.of(links, switches=[8, 9], nvswitches=[8] * nvlink)
    (path := tmp_path_factory.getbasetemp() / "any").write_bytes(
        SAVED[saved](topology_text(fabric))
    )
    back = read_topology(path)
    assert detect(path) is Format.TOPOLOGY
    for column in ("kind", "ends", "gbps", "delay_us"):
        np.testing.assert_array_equal(getattr(back, column), getattr(fabric, column))


_FLOWS = st.tuples(st.integers(1, 999), st.integers(1, 2**32 - 1), st.integers(0, 10**9))


@given(st.lists(_FLOWS, min_size=1, max_size=12), st.sampled_from(list(SAVED)))
def test_any_flows_read_back(tmp_path_factory, rows, saved):
    src, size, start_ns = np.array(sorted(rows, key=lambda row: row[2])).T
    text = flows_text(Traffic.of(src, 0, size, start_us=start_ns / 1000), star(2))
    (path := tmp_path_factory.getbasetemp() / "any").write_bytes(SAVED[saved](text))
    back = read_flows(path)
    assert (back.src.tolist(), back.bytes.tolist()) == (src.tolist(), size.tolist())
    np.testing.assert_allclose(back.start_us, (start_ns - start_ns[0]) / 1000, atol=1e-3)


@pytest.mark.parametrize("file", ["topology", "flows", "config"])
@given(st.data())
def test_a_damaged_file_loads_or_is_refused_in_words(tmp_path_factory, file, data):
    clean = {"flows": FLOWS, "topology": TOPOLOGY, "config": CONFIG}[file]
    at, cut = data.draw(st.integers(0, len(clean))), data.draw(st.integers(0, 30))
    damaged = clean[:at] + data.draw(st.text('019 \n.,;-e"#G²', max_size=4)) + clean[at + cut :]
    folder = tmp_path_factory.getbasetemp()
    try:
        assert len(load(folder, **{file: damaged}).traffic) > 0
    except InputError as error:
        assert str(error).startswith(str(folder))


def test_the_fct_file_is_hpccs_on_the_flow_files_clock(tmp_path):
    text = fct_text(load(tmp_path).traffic, [0, 10], [700, 510], [340, 255.5])
    assert text.splitlines() == [
        "0b000201 0b000001 10000 200 3000000 2000010000 500000 255500",
        "0b000101 0b000001 10000 100 4000000 2000000000 700000 340000",
    ]
    (tmp_path / "fct.txt").write_text(text)
    assert read_fct(tmp_path / "fct.txt")[["src", "dst"]].to_numpy().tolist() == [[2, 0], [1, 0]]


def test_every_reference_config_is_its_scenario(reference):
    for config in reference.glob("*/config.txt"):
        theirs, ours = difffabric.load(config), difffabric.load(config.parent / "scenario.toml")
        assert theirs.setting == ours.setting
        assert theirs.fabric.buffer_bytes == ours.fabric.buffer_bytes
        assert sorted(theirs.traffic.bytes) == sorted(ours.traffic.bytes)


def test_every_sample_loads_with_the_files_that_it_asks_for(samples):
    simai = samples / "simai"
    gpus = next(simai.glob("AlibabaHPN*"))
    others = {
        Format.CONFIG: {"topology": gpus, "traffic": simai / "microAllReduce.txt"},
        Format.TOPOLOGY: {"traffic": samples / "hpcc/mix/flow.txt"},
        Format.FLOWS: {"topology": gpus},
        Format.WORKLOAD: {"topology": gpus},
    }
    folders = ("aicb", "astra-sim", "conweave", "hpcc", "simai")
    paths = [path for name in folders for path in (samples / name).rglob("*") if path.is_file()]
    assert paths
    for path in paths:
        if (form := detect(path)) is Format.SIZES:
            with pytest.raises(InputError, match="poisson"):
                difffabric.load(path)
        else:
            arguments = {} if path.match("mix/config.txt") else others[form]
            ignore = ("all_gpus", "pp") if path.name == "workload_analytical.txt" else ()
            assert len(difffabric.load(path, as_dcqcn=True, ignore=ignore, **arguments).traffic) > 0
