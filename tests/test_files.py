import pandas as pd
import pytest

from difffabric import files, writing
from difffabric.errors import InputError
from difffabric.formats.text.csv_table import read_table


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 1,024 MiB"):
        files.read_text(tmp_path / "big")


def test_earlier_results_stay_unless_forced(tmp_path):
    path = tmp_path / "new" / "result.txt"
    writing.write_text(path, "first")
    with pytest.raises(InputError, match="--force"):
        writing.write_text(path, "second")
    assert path.read_text() == "first"
    writing.write_text(path, "second", force=True)
    assert path.read_text() == "second"
    with pytest.raises(InputError, match="not a folder"):
        writing.claim([path / "below"])


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    path = tmp_path / "result.txt"
    path.write_text("old")

    def fill_the_disk(self, data):
        self.write_text("ne")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(path), "write_bytes", fill_the_disk)
    with pytest.raises(InputError, match="No space left"):
        writing.write_text(path, "new", force=True)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_disk_that_fills_half_way_leaves_every_old_file(tmp_path, monkeypatch):
    paths = [tmp_path / "a.txt", tmp_path / "b.txt"]
    writing.write_files(dict.fromkeys(paths, "old"))

    def room_for_one(self, data):
        if "b.txt" in self.name:
            raise OSError(28, "No space left on device")
        self.write_text(data.decode())

    monkeypatch.setattr(type(tmp_path), "write_bytes", room_for_one)
    with pytest.raises(InputError, match=r"b\.txt: cannot be written: No space left"):
        writing.write_files(dict.fromkeys(paths, "new"), force=True)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old", "old"]


def test_names_are_no_formulas_in_a_csv_and_read_back(tmp_path):
    frame = pd.DataFrame({"id": ["=1+1", "@a", "plain"], "src": [-1, 2, 3]})
    writing.write_csv(tmp_path / "out.csv", frame)
    assert (tmp_path / "out.csv").read_text() == "id,src\n'=1+1,-1\n'@a,2\nplain,3\n"
    assert list(read_table(tmp_path / "out.csv", ["id", "src"])["id"]) == list(frame["id"])


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
@pytest.mark.parametrize("word", ["plain", "café", "5 µs", "ÅÄÖ", "°C", "€", "“x”"])
def test_text_is_the_same_in_every_ordinary_encoding(tmp_path, encoding, word):
    for text in (f"src,dst,job\n0,1,{word}\n", "0 1 3 100 2000\n" * 20_000 + f"# {word}\n"):
        (tmp_path / "file").write_bytes(f"\x1b[1m{text}\x1b[0m".encode(encoding))
        assert files.read_text(tmp_path / "file") == text


@pytest.mark.parametrize("text", ["", "μs", "g = 1 # °C\n", "服务器1,узел\n"])
def test_short_utf8_is_never_taken_for_another_encoding(tmp_path, text):
    (tmp_path / "file").write_bytes(text.encode())
    assert files.read_text(tmp_path / "file") == text


@pytest.mark.parametrize(
    "data", [b"\x7fELF\2\1\1" + bytes(57), b"1,2\n" * 999 + b"\0,3", bytes(range(256))]
)
def test_a_binary_file_is_refused_as_such(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(InputError, match="not a text file"):
        files.read_text(tmp_path / "file")
