"""Reads text and tables as people save them, and writes files without losing any."""

import codecs
import csv
import io
import json
import math
import os
import re
import tomllib
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from difffabric.errors import InputError, InputWarning, unknown

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

MAX_FILE_BYTES = 2**30
PathLike = str | os.PathLike[str]

_HEADER_LINES = 50  # how far down a table's header may lie
_FORMULA = r"[=+\-@\t\r]"  # what makes a spreadsheet evaluate a cell
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Row(NamedTuple):
    line: int
    fields: list[str]


@contextmanager
def at(path: PathLike, line: int | None = None) -> Iterator[None]:
    """Names the file and line in an `InputError` raised inside, unless it names a file already."""
    try:
        yield
    except InputError as error:
        if getattr(error, "placed", False):
            raise
        placed = InputError(f"{path}{f', line {line}' if line else ''}: {error}")
        placed.placed = True  # type: ignore[attr-defined]
        raise placed from None


def warn(text: str) -> None:
    warnings.warn(text, InputWarning, stacklevel=2)


def read_text(path: PathLike) -> str:
    """A file's text with plain line ends and spaces, whatever editor or terminal saved it."""
    with at(path):
        text = _decoded(_read_bytes(Path(path)))
    text = re.sub(r"\r*\n|\r", "\n", text) if "\r" in text else text
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|[\x1a\ufeff\u200b]", "", text)  # colours, stray marks
    text = re.sub(r"(?m)^```[\w-]* *$", "", text) if "```" in text else text  # pasted from a chat
    return text if text.isascii() else re.sub("[\xa0\u2009\u202f]", " ", text)


def _read_bytes(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise InputError("this is a folder; name a file in it")
        if (status := path.stat()).st_size <= MAX_FILE_BYTES:
            data = path.read_bytes() if path.is_file() else _read_pipe(path, status.st_ino)
            if len(data) <= MAX_FILE_BYTES:
                return data
        raise InputError(f"the file is over the limit of {MAX_FILE_BYTES / 2**20:,.0f} MiB")
    except FileNotFoundError:
        raise InputError("no such file") from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None


@lru_cache(maxsize=8)
def _read_pipe(path: Path, inode: int) -> bytes:
    """A pipe can be read only once, but its format is detected before it is parsed."""
    with path.open("rb") as pipe:
        return pipe.read(MAX_FILE_BYTES + 1)


def _decoded(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError("this is a workbook or an archive; save or unpack it as text or CSV")
    encoding = next((name for bom, name in _BOMS.items() if data.startswith(bom)), "utf-8")
    if encoding == "utf-8" and data[:200].count(0) > len(data[:200]) / 3:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text.rstrip("\0"):
        raise InputError("this is not a text file")
    return text.rstrip("\0")


def read_toml(path: PathLike) -> dict[str, Any]:
    text = read_text(path)
    with at(path):
        try:
            return tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            hint = 'text and quantities go in straight quotes, as in "400 Gbps"'
            raise InputError(f"not valid TOML: {error}; {hint}") from None


def read_json(path: PathLike) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        with at(path, getattr(error, "lineno", None)):
            raise InputError(f"not valid JSON: {getattr(error, 'msg', error)}") from None


def read_rows(path: PathLike) -> list[Row]:
    """The fields of each line of a file with no header, less blank lines and `#` comments."""
    return list(each_row(path))


def each_row(path: PathLike) -> Iterator[Row]:
    """As `read_rows`, but one at a time: a long file's fields take far more memory than it does."""
    lines = enumerate(re.finditer("(?m)^.*", read_text(path)), start=1)
    return (Row(line, fields) for line, match in lines if (fields := split(match[0])))


def split(line: str) -> list[str]:
    """Fields parted by blanks or semicolons, or by commas on a line that uses neither."""
    if not re.search(r'[,;"#/]', line):
        return line.split()
    line = re.sub(r"(?:^|\s)(?:#|//).*", "", line).strip()
    line = re.sub(r'^"([^"]*)"[,;]*$', r"\1", line)  # a sheet that holds each line in one cell
    by_comma = not re.search(r"[;\t]|\d +\d", line.replace(", ", ","))
    parting = r"\s;," if by_comma else r"\s;"
    fields = re.findall(rf'"([^"]*)"|([^{parting}]+)', line)
    return [field for quoted, bare in fields if (field := quoted.strip() or bare.strip(","))]


def number(text: str, whole: bool = False, decimal: str | None = None) -> float:
    """A finite number, with thousands marks or a decimal comma where they cannot be misread."""
    if re.fullmatch(r"\d{1,18}" if whole or decimal else r"\d{1,18}(\.\d+)?", text):
        return float(text)
    plain = unicodedata.normalize("NFKC", text).strip().replace("−", "-").lstrip("'")
    plain = re.sub(r"(?<=\d)[ '’](?=\d{3}(?!\d))", "", plain)
    if match := re.fullmatch(r"[+-]?[1-9]\d{0,2}([.,])\d{3}", plain):
        if decimal is None and whole == (match[1] == "."):
            meanings = f"{plain.replace(match[1], '')} or {float(plain.replace(',', '.')):g}"
            raise InputError(f"{text!r} can be read in two ways: write {meanings}")
        decimal = decimal or "."
    elif match := re.fullmatch(r"[+-]?\d{1,3}([.,])\d{3}(?:\1\d{3})+", plain):
        decimal = "." if match[1] == "," else ","
    else:
        decimal = "," if plain.rfind(",") > plain.rfind(".") else "."
    thousands = re.escape("," if decimal == "." else ".")
    try:
        value = float(re.sub(rf"(?<=\d){thousands}(?=\d{{3}}(?!\d))", "", plain).replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or (whole and not value.is_integer()):
        raise InputError(f"{text[:60]!r} is not a {'whole ' * whole}number")
    return value


def read_table(
    path: PathLike,
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, str] | None = None,
) -> "pd.DataFrame":
    """The known columns of a table, as stripped text, indexed by line number."""
    import pandas as pd

    known = {_spelling(name): name for name in (*required, *optional)}
    known |= {_spelling(alias): name for alias, name in (aliases or {}).items()}
    text = read_text(path)
    with at(path):
        line, delimiter, header = _header(text, known, required)
    with at(path, line):
        columns = _columns(header, known, required, path)
    body = "".join(text.split("\n", line)[line:])
    width = max(len(header), *(row.count(delimiter) + 1 for row in io.StringIO(body + "\n")))
    options: dict[str, Any] = {"dtype": str, "na_filter": False, "skip_blank_lines": False}
    try:
        cells = pd.read_csv(
            io.StringIO(body), sep=delimiter, names=range(width), skipinitialspace=True, **options
        )
    except pd.errors.ParserError:
        with at(path):
            raise InputError('a quotation mark (") is never closed') from None
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells.index = cells.index + line + 1
    first = cells[0].str.lower()
    repeats = (first == header[0].lower()) & (cells[len(header) - 1] == header[-1])
    cells = cells[(cells != "").any(axis=1) & ~first.str.match(r"#(?!\d)") & ~repeats]
    if (long := (cells.iloc[:, len(header) :] != "").any(axis=1)).any():
        with at(path, int(long.idxmax())):
            raise InputError(
                f"more cells than the header's {len(header)}; quote any that holds {delimiter!r}"
            )
    table = cells[list(columns)].rename(columns=columns)
    table = table.apply(lambda column: column.str.replace(rf"^'({_FORMULA})", r"\1", regex=True))
    table.attrs["path"] = str(path)
    return table


def _spelling(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).lower().replace("μ", "u")
    return re.sub(r"[\W_]", "", name)


def _header(
    text: str, known: Mapping[str, str], required: Sequence[str]
) -> tuple[int, str, list[str]]:
    """The line, delimiter and cells of the row that names the most known columns."""
    candidates = [
        (line, delimiter, [cell.strip() for cell in cells])
        for line, row in enumerate(text[:1_000_000].split("\n")[:_HEADER_LINES], start=1)
        for delimiter in ",;\t| "
        for cells in csv.reader([row[:100_000]], delimiter=delimiter, skipinitialspace=True)
    ]
    named = [len({known.get(_spelling(c)) for c in cells} - {None}) for *_, cells in candidates]
    if not any(named):
        wanted = ", ".join(required or dict.fromkeys(known.values()))
        raise InputError(f"no header: the first row must name the columns ({wanted})")
    return candidates[named.index(max(named))]


def _columns(
    header: list[str], known: Mapping[str, str], required: Sequence[str], path: PathLike
) -> dict[int, str]:
    columns = {i: known[_spelling(c)] for i, c in enumerate(header) if _spelling(c) in known}
    names = list(columns.values())
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two columns are {twice[0]!r}; remove one")
    unused = [name for name in dict.fromkeys(known.values()) if name not in names]
    others = [cell for i, cell in enumerate(header) if cell and i not in columns]
    for cell in others:
        if get_close_matches(cell.lower(), unused, cutoff=0.7):
            raise unknown("column", cell, unused)
    if missing := [name for name in required if name not in names]:
        raise InputError(f"no column {missing[0]!r}; the table needs {', '.join(required)}")
    if others:
        warn(f"{path}: ignoring the unknown columns {', '.join(map(repr, others))}")
    return columns


def numbers(
    table: "pd.DataFrame", column: str, default: float | None = None, whole: bool = False
) -> "np.ndarray":
    """A column of `read_table` as floats. `default` fills empty cells, or an absent column."""
    import numpy as np

    if column not in table:
        return np.full(len(table), default, float)
    cells = table[column]
    plain = cells.str.fullmatch(r"\d{1,18}" if whole else r"\d{1,18}(\.\d+)?").to_numpy(bool)
    values = np.empty(len(cells))
    values[plain] = cells[plain].astype(float)
    odd = cells[~plain]
    decimal = "," if odd.str.fullmatch(r"0,\d+|\d+,(\d{1,2}|\d{4,})|\d{4,},\d+").any() else None
    meanings = {"": default} if default is not None else {}
    for line, text in odd.drop_duplicates().items():
        if text not in meanings:
            with at(table.attrs.get("path", "the table"), line):  # type: ignore[arg-type]
                try:
                    meanings[text] = number(text, whole, decimal)
                except InputError as error:
                    raise InputError(f"{column}: {error if text else 'empty'}") from None
    values[~plain] = odd.map(meanings)
    return values


def claim(paths: Iterable[PathLike], force: bool = False) -> None:
    """Refuses, before any work is spent, files that exist already or cannot be written."""
    for path in map(Path, paths):
        with at(path):
            folder = next(each for each in path.absolute().parents if os.path.lexists(each))
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise InputError(f"cannot be written: {folder} is not a folder you can write in")
            if path.exists() and not path.is_file():
                raise InputError("exists, and is not a plain file; choose another --out")
            if path.exists() and not force:
                raise InputError("exists; choose another --out, or pass --force to replace it")


def write_bytes(path: PathLike, data: bytes, force: bool = False) -> None:
    """Writes the whole file or nothing, making its folder."""
    claim([path], force)
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    with at(path):
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(data)
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"cannot be written: {error.strerror}") from None


def write_text(path: PathLike, text: str, force: bool = False) -> None:
    write_bytes(path, text.encode(errors="replace"), force)


def write_csv(path: PathLike, table: "pd.DataFrame", force: bool = False) -> None:
    """A CSV file in which a spreadsheet takes no text for a formula."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and re.match(_FORMULA, cell) else cell

    safe = table.apply(lambda column: column.map(inert) if column.dtype.kind == "O" else column)
    write_text(path, safe.rename(columns=inert).to_csv(index=False, lineterminator="\n"), force)
