"""Reads text as people save it, and writes files without losing any."""

import codecs
import json
import os
import re
import tomllib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from difffabric.errors import InputError, at
from difffabric.errors import warn as warn

if TYPE_CHECKING:
    import pandas as pd

MAX_FILE_BYTES = 2**30
PathLike = str | os.PathLike[str]

FORMULA = r"[=+\-@\t\r]"  # what makes a spreadsheet evaluate a cell
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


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
    text, nul, _ = text.rstrip("\0").partition("\0")
    if nul:
        line = text.count("\n") + 1
        raise InputError(f"this is not a text file: line {line} holds a NUL byte")
    return text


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
        return f"'{cell}" if isinstance(cell, str) and re.match(FORMULA, cell) else cell

    safe = table.apply(lambda column: column.map(inert) if column.dtype.kind == "O" else column)
    write_text(path, safe.rename(columns=inert).to_csv(index=False, lineterminator="\n"), force)
