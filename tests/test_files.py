import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from difffabric import files
from difffabric.errors import InputError, InputWarning

CLEAN = "src,dst,bytes\n1,0,1500\n2,0,2500\n"


def table_of(tmp_path, content, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return files.read_table(path, ["src", "dst", "bytes"], ["start_us", "id"], **options)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32")),
        *(CLEAN.replace(",", mark) for mark in (";", "\t", " ", ", ", " | ")),
        CLEAN.upper(),
        CLEAN.replace("\n", ",,\n"),
        "Café run, bytes by host\n\n".encode("cp1252") + CLEAN.encode(),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "src,dst,bytes\n\n1,0,1500\n,,\n# note, with, many, commas\nsrc,dst,bytes\n2,0,2500",
        '"bytes","src","dst"\n"1,500","1","0"\n"2 500","2.0","0"\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    table = table_of(tmp_path, content)
    assert files.numbers(table, "src", whole=True).tolist() == [1, 2]
    assert files.numbers(table, "bytes", whole=True).tolist() == [1500, 2500]
    assert files.numbers(table, "start_us", default=7).tolist() == [7, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("1,0,1500\n", "no header"),
        ("src,dst\n1,0\n", "line 1: no column 'bytes'"),
        ("src,dst,btyes\n1,0,5\n", "did you mean 'bytes'"),
        ("src,dst,bytes,start_ms\n1,0,5,1\n", "did you mean 'start_us'"),
        ("src,dst,bytes,SRC\n1,0,5,1\n", "two columns are 'src'"),
        ("title\nsrc,dst,bytes\n\n1,0,1,500\n", "line 4: more cells"),
        ("src,dst,bytes\n1,0,5\n1,0,many\n", "line 3: bytes: 'many' is not a whole number"),
        ("src,dst,bytes\n1,0\n", "line 2: bytes: empty"),
        ("src;dst;bytes\n1;0;1.500\n", "two ways: write 1500 or 1.5"),
        ('src,dst,bytes\n1,0,"5\n', "never closed"),
        (b"PK\x03\x04rest", "workbook"),
        (b"src,dst,bytes\n\0\1\2", "not a text file"),
    ],
)
def test_a_bad_table_gets_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as caught:
        files.numbers(table_of(tmp_path, content), "bytes", whole=True)
    assert str(caught.value).count("table.csv") == 1


def test_a_header_alone_is_an_empty_table(tmp_path):
    assert len(files.numbers(table_of(tmp_path, "src,dst,bytes"), "src")) == 0


def test_an_unrelated_column_is_a_warning(tmp_path):
    with pytest.warns(InputWarning, match="'comment'"):
        table_of(tmp_path, "src,dst,bytes,comment\n1,0,5,x\n")


def test_a_column_with_decimal_commas_settles_its_ambiguous_cells(tmp_path):
    table = table_of(tmp_path, "src;dst;bytes;Start (µs)\n1;0;5;0,5\n1;0;5;1,250\n")
    assert files.numbers(table, "start_us").tolist() == [0.5, 1.25]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1,000,000", 1e6),
        ("1.000.000", 1e6),
        ("1'000'000", 1e6),
        ("1.234,5", 1234.5),
        ("1,234.5", 1234.5),
        ("0,005", 0.005),
        ("1.250", 1.25),
        ("1,6E+07", 1.6e7),
        ("−2", -2),
    ],
)
def test_numbers_as_people_type_them(text, value):
    assert files.number(text) == value


@pytest.mark.parametrize("text", ["1,250", "nan", "inf", "1,2,3", "", "1 2"])
def test_what_is_no_single_number_is_refused(text):
    with pytest.raises(InputError):
        files.number(text)


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_any_float_reads_back(value):
    assert files.number(repr(value)) == value


@pytest.mark.parametrize(
    "line", ["1 0 0,5", "1\t0\t0,5\t", "1;0;0,5;;", '1,0,"0,5"', '1, 0, "0,5"', "1 0 0,5 # note"]
)
def test_rows_keep_a_decimal_comma_whatever_parts_them(line):
    assert files.split(line) == ["1", "0", "0,5"]


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 1,024 MiB"):
        files.read_text(tmp_path / "big")


def test_earlier_results_stay_unless_forced(tmp_path):
    path = tmp_path / "new" / "result.txt"
    files.write_text(path, "first")
    with pytest.raises(InputError, match="--force"):
        files.write_text(path, "second")
    assert path.read_text() == "first"
    files.write_text(path, "second", force=True)
    assert path.read_text() == "second"
    with pytest.raises(InputError, match="not a folder"):
        files.claim([path / "below"])


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    path = tmp_path / "result.txt"
    path.write_text("old")

    def fill_the_disk(self, data):
        self.write_text("ne")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(path), "write_bytes", fill_the_disk)
    with pytest.raises(InputError, match="No space left"):
        files.write_text(path, "new", force=True)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_names_are_no_formulas_in_a_csv_and_read_back(tmp_path):
    frame = pd.DataFrame({"id": ["=1+1", "@a", "plain"], "src": [-1, 2, 3]})
    files.write_csv(tmp_path / "out.csv", frame)
    assert (tmp_path / "out.csv").read_text() == "id,src\n'=1+1,-1\n'@a,2\nplain,3\n"
    assert list(files.read_table(tmp_path / "out.csv", ["id", "src"])["id"]) == list(frame["id"])
