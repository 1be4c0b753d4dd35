import pytest

from difffabric.errors import InputError
from difffabric.formats.text.csv_table import numbers, read_table
from difffabric.formats.text.rows import split

CLEAN = "src,dst,bytes\n1,0,1500\n2,0,2500\n"


def table_of(tmp_path, content, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, ["src", "dst", "bytes"], ["start_us", "id"], **options)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le")),
        (CLEAN + "# café\n").encode("cp1252"),
        *(CLEAN.replace(",", mark) for mark in (";", "\t", " ", ", ", " | ")),
        CLEAN.upper(),
        CLEAN.replace("\n", ",,\n"),
        "Café run, bytes by host\n\n" + CLEAN,
        CLEAN + "#note\n## 3,0,5\n",
        "sep=;\n" + CLEAN.replace(",", ";"),
        "src,dst,bytes\n\n1,0,1500\n,,\n# note, with, many, commas\nsrc,dst,bytes\n2,0,2500",
        '"bytes","src","dst"\n"1,500","1","0"\n"2 500","2.0","0"\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    table = table_of(tmp_path, content)
    assert numbers(table, "src", whole=True).tolist() == [1, 2]
    assert numbers(table, "bytes", whole=True).tolist() == [1500, 2500]
    assert numbers(table, "start_us", default=7).tolist() == [7, 7]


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
        (CLEAN + "#N/A,0,5\n", "line 4: src: '#N/A' is not a whole number"),
        (CLEAN + "#REF!\n", "line 4: src: '#REF!'"),
        (b"PK\x03\x04rest", "workbook"),
        (CLEAN + "3,0,5\n" * 20 + "\0\1\2", "not a text file"),
        ("id,src,dst,bytes\na,1,0,5\nTotal,1,0,5\n", "line 3: this looks like a row of totals"),
    ],
)
def test_a_bad_table_gets_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as caught:
        table = table_of(tmp_path, content)
        [numbers(table, column, whole=True) for column in ("src", "bytes")]
    assert str(caught.value).count("table.csv") == 1


@pytest.mark.parametrize("name", ["#N/A", "#a1", "#7", "#"])
def test_a_row_whose_name_begins_with_a_hash_is_a_row(tmp_path, name):
    assert table_of(tmp_path, f"id,src,dst,bytes\n{name},1,0,5\n")["id"].tolist() == [name]


def test_a_header_alone_is_an_empty_table(tmp_path):
    assert len(numbers(table_of(tmp_path, "src,dst,bytes"), "src")) == 0


@pytest.mark.filterwarnings("error")
def test_an_unrelated_column_is_passed_over_in_silence(tmp_path):
    assert list(table_of(tmp_path, "src,dst,bytes,comment\n1,0,5,x\n")) == ["src", "dst", "bytes"]


def test_a_column_with_decimal_commas_settles_its_ambiguous_cells(tmp_path):
    table = table_of(tmp_path, "src;dst;bytes;Start (µs)\n1;0;5;0,5\n1;0;5;1,250\n")
    assert numbers(table, "start_us").tolist() == [0.5, 1.25]


def test_decimal_commas_in_any_column_make_a_point_a_thousands_mark(tmp_path):
    table = table_of(tmp_path, "src;dst;bytes;start_us\n1;0;1.500;1.200\n1;0;5;0,5\n")
    assert numbers(table, "bytes", whole=True).tolist() == [1500, 5]
    assert numbers(table, "start_us").tolist() == [1200, 0.5]


def test_a_list_of_two_is_no_decimal_comma(tmp_path):
    table = table_of(tmp_path, 'src,dst,bytes,start_us,id\n1,0,5,1.200,"0,1"\n', texts=["id"])
    assert numbers(table, "start_us").tolist() == [1.2]


@pytest.mark.parametrize(
    "line", ["1 0 0,5", "1\t0\t0,5\t", "1;0;0,5;;", '1,0,"0,5"', '1, 0, "0,5"', "1 0 0,5 # note"]
)
def test_rows_keep_a_decimal_comma_whatever_parts_them(line):
    assert split(line) == ["1", "0", "0,5"]
