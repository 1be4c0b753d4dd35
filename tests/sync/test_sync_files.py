import gzip

import numpy as np
import pytest
from cli_support import run
from sync_support import blobs, tiny_job

from difffabric import InputError, load_job, sync
from difffabric.formats.sync.data import read_dataset, read_step_times
from difffabric.sync.env import data

IMAGES = np.arange(20 * 16, dtype=np.uint8).reshape(20, 4, 4)
LABELS = np.arange(20, dtype=np.uint8) % 2
STAR = '[fabric]\nkind = "star"\nhosts = 6\n'


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def job_from(folder, text):
    np.savez(folder / "blobs.npz", x=blobs()[0], y=blobs()[1])
    (folder / "job.toml").write_text(f'{text}\n[sync.task]\ndata = "blobs.npz"\nhidden = [5]\n')
    return load_job(folder / "job.toml")


def test_the_papers_example_trains_on_real_mnist():
    job = load_job("rlp-paper")
    mnist = job.task.data
    assert (mnist.x.shape, mnist.validation_x.shape) == ((4000, 14, 14), (1000, 14, 14))
    assert np.bincount([*mnist.y, *mnist.validation_y]).tolist() == [500] * 10
    assert (job.cluster.workers, job.cluster.step_ms, job.time_cap_ms) == (10, 4.8, 4000)


def test_a_fabric_job_takes_a_setting_and_another_count_of_workers():
    job = load_job("ps-on-fabric", setting="hpcc").with_workers(13)
    pulls = job.network.site.exchange
    assert job.network.setting.min_rate_mbps == 1000
    assert pulls.dst[:26:2].tolist() == [*range(2, 12), 2, 3, 4]
    assert set(pulls.bytes) == {1e6}


def test_a_transfer_is_the_models_size_unless_one_is_given(tmp_path):
    ideal = '[sync.network]\nkind = "ideal"\nspeed = "25 Gbps"\nlatency = "5 us"\n'
    assert job_from(tmp_path, ideal).network == sync.IdealNetwork(4 * (15 + 18), 25, 1, 0.005)
    assert job_from(tmp_path, ideal + 'size = "2 MB"').network.bytes == 2e6


def test_a_file_places_shards_workers_and_background_traffic(tmp_path):
    background = '[[background]]\nkind = "incast"\nreceiver = 5\nsenders = [0]\nsize = "1 MB"\n'
    network = '[sync.network]\nservers = [5]\nhosts = "1-2"\n'
    site = job_from(tmp_path, STAR + background + network).network.site
    assert (site.servers.tolist(), site.hosts.tolist()) == ([5], [1, 2])
    assert site.background.bytes.tolist() == [1e6]


def test_measured_times_set_the_count_of_workers(tmp_path):
    (tmp_path / "log.csv").write_text("Rank;Step;Time (s)\ngpu7;2;0,25\ngpu7;1;0,5\ngpu0;1;2\n")
    cluster = job_from(tmp_path, '[sync.cluster]\nmeasured = "log.csv"').cluster
    assert cluster.workers == 2
    np.testing.assert_equal(cluster.measured_ms, [[2000, np.nan], [500, 250]])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("worker,step_ms\n0,1\n1,0\n", "line 3: a step needs"),
        ("worker,step_ms\n0,fast\n", "line 2"),
        ("worker,step_ms,step_s\n0,1,1\n", "step_ms and step_s; remove one"),
        ("worker,step_ms\n", "needs rows"),
    ],
)
def test_a_bad_log_of_step_times_is_refused(tmp_path, text, complaint):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(InputError, match=complaint):
        read_step_times(tmp_path / "log.csv")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[sync.cluster]\nworker = 3", "line 2.*did you mean 'workers'"),
        ("[sync.cluster]\nstep = 3", "line 2: sync.cluster.step"),
        ("[sync.cluster]\nstragglers = 3", "line 1.*a sleep"),
        ('[sync.cluster]\nmeasured = "a.csv"\nstep = "1 ms"', "replace `step`"),
        ('[sync.network]\nkind = "idael"', "did you mean 'ideal'"),
        (STAR + '[sync.network]\nkind = "none"', 'needs kind = "fabric"'),
        (STAR + "[sync.network]\nservers = 6", "one for workers"),
        (STAR + "[sync.network]\nservers = [9]", "none of the fabric's 6 hosts"),
    ],
)
def test_a_bad_job_is_refused_with_its_place(tmp_path, text, complaint):
    with pytest.raises(InputError, match=complaint):
        job_from(tmp_path, text)


def test_npz_and_idx_files_give_the_same_data(tmp_path):
    train, test = slice(15), slice(15, None)
    arrays = {"x_train": IMAGES[train], "y_train": LABELS[train]}
    np.savez(tmp_path / "a.npz", **arrays, X_test=IMAGES[test], y_test=LABELS[test])
    for name, rows in [("train", train), ("t10k", test)]:
        (tmp_path / f"{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES[rows])))
        (tmp_path / f"{name}-labels.idx1-ubyte").write_bytes(idx(LABELS[rows]))
    from_npz, from_idx = read_dataset(tmp_path / "a.npz"), read_dataset(tmp_path)
    np.testing.assert_equal(tuple(from_npz), tuple(from_idx))
    assert from_idx.validation_x == pytest.approx(IMAGES[test] / IMAGES[train].max())
    alone = read_dataset(
        tmp_path / "train-images-idx3-ubyte.gz", tmp_path / "train-labels.idx1-ubyte"
    )
    assert (len(alone.y), len(alone.validation_y)) == (12, 3)


def test_damaged_or_pickled_data_is_refused(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}, {}]), y=[0, 1])
    np.savez(tmp_path / "unnamed.npz", IMAGES, LABELS)
    (tmp_path / "cut.idx").write_bytes(idx(IMAGES)[:-1])
    for files, complaint in [
        (["objects.npz"], "Python objects"),
        (["unnamed.npz"], "it holds arr_0, arr_1; it needs x and y"),
        (["cut.idx", "cut.idx"], "promises 320 bytes, but 319"),
        (["cut.idx"], "give `labels` too"),
        (["absent.npz"], "no such file"),
    ]:
        with pytest.raises(InputError, match=complaint):
            read_dataset(*(tmp_path / name for name in files))


@pytest.fixture
def plain_install(monkeypatch):
    """As without the extra `datasets`."""
    monkeypatch.setattr(data, "find_spec", lambda package: None)
    monkeypatch.setattr(data, "_bundled", data._bundled.__wrapped__)


def test_without_the_data_sets_an_example_names_the_pip_command(plain_install, tmp_path):
    refused = run("sync", "train", "rlp-paper", "--out", tmp_path)
    assert (refused.code, refused.out) == (2, "")
    assert "mnist is not installed: pip install 'difffabric[datasets]'" in refused.err


def test_ones_own_data_or_task_needs_no_data_set(plain_install, tmp_path):
    assert len(job_from(tmp_path, "").task.data.y) == 320
    (tmp_path / "bare.toml").write_text('[sync.network]\nkind = "ideal"\n')
    job = load_job(tmp_path / "bare.toml", task=tiny_job().task)
    assert job.network.bytes == 4 * (2 * 3 + 3)


@pytest.mark.parametrize("line", ['labels = "a.idx"', "tokens = false", "regression = true"])
def test_a_text_refuses_the_keys_of_other_data(tmp_path, line):
    (tmp_path / "a.txt").write_text("abcde" * 200)
    (tmp_path / "job.toml").write_text(f'[sync.task]\ndata = "a.txt"\n{line}\n')
    with pytest.raises(InputError, match=f"line 3.*remove `{line.split()[0]}`"):
        load_job(tmp_path / "job.toml")


@pytest.mark.parametrize(("stretches", "held_out"), [(2, 1), (100, 20), (2000, 64)])
def test_each_stretch_of_a_text_is_either_trained_on_or_held_out(stretches, held_out):
    text = "".join(map(chr, range(16 * stretches + 1)))
    split = sync.Dataset.of_text(text, 16)
    assert len(split.validation_x) == held_out
    assert sorted([*split.x[:, 0], *split.validation_x[:, 0]]) == [*range(0, len(text) - 1, 16)]
