"""Tables with a header, as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from difffabric.errors import InputError, at, meant, unknown
from difffabric.files import FORMULA, PathLike, read_text
from difffabric.formats.text.rows import SHEET_ERROR
from difffabric.units import IN_DOUBT, number
from difffabric.unmodelled import is_ignored, not_modelled

# What people write in a cell that has nothing to hold, and in one whose value they do not know.
NOTHING = r"(?i:[-–—]*|n/?a|n\.a\.|none|null|nil|nan|\(blank\))"
PLACEHOLDER = rf"{SHEET_ERROR}|[<(\[]?({NOTHING}|(?i:\?+|tb[acd]|todo|unknown|x{{3,}}))[>)\]]?"

_HEADER_LINES = 200  # how far down the header may lie
_COMMENT_MARKS = (";", "!", "-- ")  # before a word, besides `#` and `//`
_UNIT = (
    r"[nuμm]?s(?:ecs?)?|(?:nano|micro|milli)?seconds|[kmgt]b(?:it)?(?:ps|/s)|[kmgt]i?b|bytes"
    r"|[ck]?m|ft|feet|met(?:er|re)s"
)
_STEM_AND_UNIT = re.compile(rf"(?i)(?:(.*?[a-z])[\W_]*?(?:[\W_]|[\W_]in ))?({_UNIT})\W*")
_WHOLE_UNITS = ("b", "bytes", "mbps", "mb/s", "kbps")  # in which `400.000` is not 400
_TOTALS = (
    r"(.* )?((sub)?totals?|averages?|avg\.?)|sum"
    r"|summe|gesamt(ergebnis)?|mittelwert|durchschnitt|ø|moyenne|promedio|平均值?|[合总]计"
)
_STATISTICS = (
    r"mean|median|min(imum)?|max(imum)?|std\.?|st(d|andard)?\W*dev.*|count|overall|all( .*)?"
    r"|summary|p(50|9[059]+)|\d+%|(total|sum|average|avg|mean)[ _:(].*"
)
# Numbers that show which of point and comma is the decimal mark, and which the thousands mark.
_SHOWS_DECIMAL = (
    r"(0{0}\d+|\d+{0}(\d\d?|\d{{4,}})|\d{{4,}}{0}\d+"
    r"|\d{{1,3}}{1}\d{{3}}(({1}\d{{3}})+|({1}\d{{3}})*{0}\d+))( ?[a-zA-Zµμ%][a-zA-Z/]*)?"
)


class Column(NamedTuple):
    heading: str
    name: str  # empty if it is none that the reader knows
    unit: str | None
    rank: int  # of two columns for one name, that with the lower rank is read


class Extra(NamedTuple):
    """A column that the reader does not know."""

    heading: str
    cells: pd.Series  # those that hold something
    table: pd.DataFrame  # the known columns

    def says(self, words: str) -> bool:
        """Whether a word of its heading matches this pattern."""
        apart = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_\d]", " ", self.heading).lower()
        return re.search(rf"\b({words})\b", apart) is not None

    def has_numbers(self) -> bool:
        return bool(self.cells.str.match(r"[\[(']*[+-]?[.,]?\d").all())


def read_table(
    path: PathLike,
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, str] | None = None,
    texts: Collection[str] = (),
    *,
    with_units: Collection[str] = (),
    further: str = r"(?!)",
    bears: Callable[[Extra], bool] = Extra.has_numbers,
    most_rows: int | None = None,
) -> pd.DataFrame:
    """The known columns of a table, as stripped text, indexed by line number.

    `aliases` are other headings, the surest first. Columns in `texts` hold names or lists, which
    say nothing of the decimal mark. The heading of one in `with_units` may end in a unit. Headings
    that match `further` are kept as they are. Any other column is refused if it `bears` on the
    result, and is otherwise passed over.
    """
    text = read_text(path)
    with at(path):
        line, delimiter, columns = header_of(text, (*required, *optional), aliases, with_units)
        columns = [
            each._replace(name=each.heading) if re.fullmatch(further, each.heading) else each
            for each in columns
        ]
        if not any(each.name for each in columns):
            wanted = ", ".join(required) or f"such as {', '.join(optional[:5])}"
            raise InputError(f"no header: the first row must name the columns ({wanted})")
        if most_rows and text.count("\n") - text.count("\n\n") - line > most_rows:
            raise InputError(f"the table is over the limit of {most_rows:,} rows; split it")
    with at(path, line):
        read = _chosen(columns, required)
    cells = _cells(path, text, line, delimiter, columns, required)
    table = cells[list(read)].set_axis([each.name for each in read.values()], axis=1)
    with at(path, line):
        for place in (place for place in range(len(columns)) if place not in read):
            filled = cells[place][~cells[place].str.fullmatch(NOTHING)]
            extra = Extra(columns[place].heading, filled, table)
            if len(filled) and (place or extra.heading):  # pandas gives its index no heading
                _check_extra(extra, bears, [name for name in optional if name not in table])
    _refuse_totals(path, cells[0], [table[name] for name in required if name in texts])
    table.attrs = {
        "path": str(path),
        "decimal": _decimal([table[name] for name in table if name not in texts], delimiter),
        "required": required,
        "columns": {each.name: each for each in read.values()},
    }
    return table


def header_of(
    text: str,
    names: Sequence[str],
    aliases: Mapping[str, str] | None = None,
    with_units: Collection[str] = (),
) -> tuple[int, str, list[Column]]:
    """The line, delimiter and columns of the row that names the most of `names`."""
    headings = [*zip(names, names, strict=True), *(aliases or {}).items()]
    ranked = [(_spelling(h), (name, rank)) for rank, (h, name) in enumerate(headings)][::-1]
    plain, stems = dict(ranked), {h: each for h, each in ranked if each[0] in with_units}

    def column(cell: str) -> Column:
        parts = _STEM_AND_UNIT.fullmatch(unicodedata.normalize("NFKC", cell[:100]))
        if parts and (known := stems.get(_spelling(parts[1] or parts[2]))):
            unit = parts[2].lower() if cell.isupper() else parts[2]
            return Column(cell, known[0], unit, known[1])
        name, rank = plain.get(_spelling(cell), ("", 0))
        return Column(cell, name, None, rank + len(headings))

    best: tuple[float, int, str, list[Column]] = (-1, 1, ",", [])
    for line, row in enumerate(text[:1_000_000].split("\n")[:_HEADER_LINES], start=1):
        bare = re.sub(r"^\s*(#+|//) *(?=[^\W\d])", "", row[:100_000])  # NumPy's `# src dst`
        for delimiter in (each for each in ",;\t| " if each in bare or each == ","):
            cells = next(csv.reader([bare], delimiter=delimiter, skipinitialspace=True))
            columns = [column(cell.strip()) for cell in cells]
            score = len({each.name for each in columns} - {""}) - 0.5 * (len(bare) < len(row))
            if score > best[0]:
                best = score, line, delimiter, columns
    return best[1:]


def aliases_of(**headings: str) -> dict[str, str]:
    """From each name's other headings, parted by commas."""
    return {each.strip(): name for name, listed in headings.items() for each in listed.split(",")}


def without_point(names: pd.Series) -> pd.Series:
    """A spreadsheet or pandas may have saved the name 7 as `7.0`."""
    return names.str.replace(r"^(\d+)\.0$", r"\1", regex=True)


def numbers(
    table: pd.DataFrame, column: str, default: float | None = None, whole: bool = False
) -> np.ndarray:
    """A column of `read_table` as floats. `default` fills empty cells, or an absent column."""
    decimal = table.attrs["decimal"]
    return _values(table, column, default, whole, lambda text: number(text, whole, decimal))


def quantities(
    table: pd.DataFrame,
    column: str,
    read: Callable[[str, str | None], float],
    default: float | None = None,
    unit: str | None = None,
) -> np.ndarray:
    """The same, through a function of `units`. A unit is the cell's, the heading's, or `unit`."""
    if column not in table:
        return np.full(len(table), default, float)
    heading, cells = table.attrs["columns"][column].heading, table[column]
    unit = table.attrs["columns"][column].unit or unit
    if unit is None and len(bare := cells[cells.str.fullmatch(r"[\d.,]*[1-9][\d.,]*")]):
        with at(table.attrs["path"], bare.index[0]):
            cause = f"the {heading} {bare.iloc[0]!r} needs a unit"
            way_on = "give it in the heading, or in each cell"
            if default is None or column in table.attrs["required"]:
                raise InputError(f"{cause}; {way_on}")
            not_modelled(heading, cause, way_on)
    whole = (unit or "").lower() in _WHOLE_UNITS and _decimal([cells], ",") != "."

    def value(text: str) -> float:
        digits, rest = re.findall(r"([\d.,]*)(.*)", text, re.S)[0]
        if unit is None and digits and not text.strip("0.,"):
            return 0
        if re.fullmatch(r"\d+[.,]\d+", digits) and not re.match(r"[eE]|[ ']\d", rest):
            text = f"{number(digits, whole and not rest, table.attrs['decimal'])}{rest}"
        return read(text, unit)

    with at(table.attrs["path"], key=heading):
        scale = 0 if unit is None else read("1", unit)
    return _values(table, column, default, whole, value, scale)


def _values(
    table: pd.DataFrame,
    column: str,
    default: float | None,
    whole: bool,
    value: Callable[[str], float],
    scale: float = 1,
) -> np.ndarray:
    """Plain numbers are converted all at once, and each other text only once."""
    if column not in table:
        return np.full(len(table), default, float)
    cells = table[column]
    has_points = not whole and table.attrs["decimal"] in (None, ".")
    plain = cells.str.fullmatch(r"[0-9]{1,18}" + r"(\.[0-9]+)?" * has_points).to_numpy(bool)
    values = np.empty(len(cells))
    values[plain] = cells[plain].astype(float) * scale
    meanings = {}
    for line, text in cells[~plain].drop_duplicates().items():
        with at(table.attrs["path"], line, table.attrs["columns"][column].heading):
            if default is None and not text:
                raise InputError("empty")
            is_empty = default is not None and re.fullmatch(NOTHING, text)
            meanings[text] = default if is_empty else value(text)
    values[~plain] = cells[~plain].map(meanings)
    return values


def _spelling(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).lower().replace("μ", "u")
    return re.sub(r"[\W_]", "", name)


def _chosen(columns: list[Column], required: Sequence[str]) -> dict[int, Column]:
    """The column that is read for each name, by its place."""
    places: dict[str, int] = {}
    for place, each in sorted(enumerate(columns), key=lambda pair: pair[1].rank):
        if each.name and (each.name in required or not is_ignored(each.heading)):
            first = places.setdefault(each.name, place)
            if first != place and columns[first].rank == each.rank:
                both = f"{columns[first].heading} and {each.heading}"
                raise InputError(f"two columns are {each.name!r}: {both}; remove one")
    if missing := [name for name in required if name not in places]:
        for each in columns:
            if not each.name and meant(each.heading, missing):
                raise unknown("column", each.heading, missing)
        raise InputError(f"no column {missing[0]!r}; the table needs {', '.join(required)}")
    return {place: columns[place] for place in sorted(places.values())}


def _check_extra(extra: Extra, bears: Callable[[Extra], bool], unused: list[str]) -> None:
    heading = extra.heading or "unnamed"
    near = meant(heading, unused) if len(heading) > 3 else None
    if near or is_ignored(heading) or bears(extra):
        cause = f"the column {heading!r} is not read, and may bear on the result"
        hint = f" (did you mean {near!r}?)" if near and not is_ignored(heading) else ""
        not_modelled(heading, cause + hint, "give it a heading from the manual")


def _cells(
    path: PathLike,
    text: str,
    line: int,
    delimiter: str,
    columns: list[Column],
    required: Sequence[str],
) -> pd.DataFrame:
    """By line and place, less blank rows, comments, rules and repeats of the header."""
    body = unicodedata.normalize("NFC", "".join(text.split("\n", line)[line:]))
    marks = [mark for mark in _COMMENT_MARKS if delimiter not in mark and mark in body]
    if marks or "#" in body or "//" in body:
        # Ids and names may be `#1`, `#2`, but then all of them are.
        is_numbered = columns[0].name not in required and not re.search(r'(?m)^"?[^#"\n]', body)
        comment = r"#+[ \t]|//" if is_numbered else rf"(?!{SHEET_ERROR})#|//"
        comment += "".join(rf"|{mark} *\w" for mark in marks)
        body = re.sub(rf'(?m)^[ \t]*+"?(?:{comment}).*', "", body)
        body = re.sub(rf'(?m)[ \t]# [^"\n{delimiter.strip(" ")}]*+$', "", body)
    mark = re.escape(delimiter)
    body = re.sub(rf"(?m){mark}(?<!{mark}{mark})[ {mark}]*+$", "", body)
    try:
        cells = pd.read_csv(
            io.BytesIO(f"{delimiter.join('x' * len(columns))}\n{body}".encode()),
            sep=delimiter,
            header=None,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        ).iloc[1:]
    except pd.errors.ParserError as error:
        row = re.search(r"fields in line (\d+)", str(error))
        with at(path, row and line + int(row[1]) - 1):
            raise InputError(
                f"more cells than the header's {len(columns)}; quote any that holds {delimiter!r}"
                if row
                else 'a quotation mark (") is never closed'
            ) from None
    cells, lines = cells.fillna(""), np.arange(len(cells)) + line + 1
    if len(cells) < body.count("\n") + (body[-1:] not in "\n"):  # some cells have several lines
        breaks = sum(cells[place].str.count("\n").to_numpy() for place in cells)
        lines += np.cumsum(breaks) - breaks
    is_rule, is_header = np.ones((2, len(cells)), bool)
    for place, each in enumerate(columns):
        cells[place] = cells[place].str.strip().str.replace(rf"^'({FORMULA})", r"\1", regex=True)
        is_rule &= cells[place].str.fullmatch(r"[-=:+| ]*").to_numpy(bool)
        is_header &= (cells[place].str.lower() == each.heading.lower()).to_numpy(bool)
    return cells.set_axis(lines)[~(is_rule | is_header)]


def _refuse_totals(path: PathLike, first: pd.Series, names: list[pd.Series]) -> None:
    """Only the last row is suspect by its first cell: elsewhere an id or a setting may be `sum`."""
    suspects = [(first.tail(1), _TOTALS), *((each, f"{_TOTALS}|{_STATISTICS}") for each in names)]
    for cells, words in suspects:
        for line, cell in cells[cells.str.fullmatch(f"({words}):?", case=False)].items():
            with at(path, line):
                raise InputError(
                    f"this looks like a row of totals; remove it, or give {cell!r} another name"
                )


def _decimal(columns: list[pd.Series], delimiter: str) -> str | None:
    """The decimal mark that the table shows: beside `0,5` or `4.000.000`, `1.600` is 1600."""
    shown = [
        mark
        for mark, marks in ((".", (r"\.", ",")), (",", (",", r"\.")))
        if any(each.str.fullmatch(_SHOWS_DECIMAL.format(*marks)).any() for each in columns)
    ]
    if len(shown) == 1:
        return shown[0]
    # Spreadsheets part cells by semicolons where the comma is the decimal mark.
    return IN_DOUBT if shown or delimiter == ";" else None
